//! Plans for real and damaged files. `tests/cli/counting.rs` and `tests/aarch64` run the code.

use proptest::collection::vec;
use proptest::prelude::*;

use super::check::check;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples");

#[test]
fn the_changes_to_a_real_library_lie_apart_and_in_its_code() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    let changes = check(&std::fs::read(libc).unwrap());
    assert!(changes > Some(5000));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn so_do_those_to_any_bytes(damage in vec((0..3000_usize, any::<u8>()), 1..200), in_code in any::<bool>(), machine in "x86_64|aarch64") {
        let mut content = std::fs::read(format!("{SAMPLES}/{machine}/libsample.so")).unwrap();
        let code = crate::elf::ElfFile::parse(&content).unwrap().section(".text").unwrap().header.file_range().unwrap();
        for &(position, byte) in damage.iter().take(if in_code { 200 } else { 4 }) {
            content[if in_code { code.start + position % code.len() } else { position }] = byte;
        }
        prop_assert!(check(&content).is_some() || !in_code);
    }
}
