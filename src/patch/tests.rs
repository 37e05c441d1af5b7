//! What must hold for the plan of any file. `tests/cli/counting.rs` runs the code.

use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;

use super::Plan;
use super::counters::RECORDS;
use crate::bytes::Bytes;
use crate::elf::{Binary, Finder, Store};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/x86_64/libsample.so");

/// Returns the number of changes, if it has a plan.
fn check(content: &[u8]) -> Option<usize> {
    let store = Store::default();
    let finder = Finder::local(&store);
    let bytes = store.hold(Bytes::read(content, |_| true).ok()?);
    let binary = Binary::new(Path::new("libx.so"), bytes, &finder).ok()?;
    let plan = Plan::new(&binary, RECORDS.end, false).ok()?;
    let place = -(plan.stub_bytes() as i64);
    assert_eq!(plan.stubs_at(place).len() as u64, plan.stub_bytes());
    assert!(plan.moved.is_sorted_by_key(|moved| moved.offset));
    let changes: Vec<_> =
        plan.edits(place).map(|at| at.address..at.address + at.bytes().len() as u64).collect();
    assert!(changes.is_sorted_by(|a, b| a.end <= b.start), "{changes:x?}");
    assert!(
        changes.iter().all(|at| binary.file.is_code(at.start) && binary.file.is_code(at.end - 1))
    );
    Some(changes.len())
}

#[test]
fn the_changes_to_a_real_library_lie_apart_and_in_its_code() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    let changes = check(&std::fs::read(libc).unwrap());
    assert_eq!(changes > Some(10_000), cfg!(target_arch = "x86_64"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn so_do_those_to_any_bytes(damage in vec((0..3000_usize, any::<u8>()), 1..200), in_code in any::<bool>()) {
        let mut content = std::fs::read(SAMPLE).unwrap();
        let code = crate::elf::ElfFile::parse(&content).unwrap().section(".text").unwrap().header.file_range().unwrap();
        for &(position, byte) in damage.iter().take(if in_code { 200 } else { 4 }) {
            content[if in_code { code.start + position % code.len() } else { position }] = byte;
        }
        prop_assert!(check(&content).is_some() || !in_code);
    }
}
