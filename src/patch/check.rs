//! What must hold for the plan of any file, for the tests and the fuzzer.

use std::path::Path;

use super::counters::FIRST_COUNTER;
use super::timers::MAX_TIMERS;
use super::{Options, Plan, Timing};
use crate::bytes::Bytes;
use crate::elf::{Architecture, Binary, Finder, Store};
use crate::model::Moved;

/// Returns the number of changes, if it has a plan.
pub fn check(content: &[u8]) -> Option<usize> {
    check_plan(content, [true, true, content.len() % 5 == 1]);
    check_plan(content, [false, false, true]);
    check_plan(content, [true, false, false])
}

fn check_plan(
    content: &[u8],
    [counts_calls, counts_instructions, is_timed]: [bool; 3],
) -> Option<usize> {
    let store = Store::default();
    let finder = Finder::local(&store);
    let bytes = store.hold(Bytes::read(content, |_| true).ok()?);
    let binary = Binary::new(Path::new("libx.so"), bytes, &finder).ok()?;
    let exports = binary.file.dynamic.exports().map(|(_, address)| address);
    let timing = Timing { timed: exports.zip(0..MAX_TIMERS).collect(), ..Timing::default() };
    let is_x86 = Architecture::of(&binary.file) == Some(Architecture::X86_64);
    let options = Options {
        counts_calls: counts_calls || !is_x86,
        timing: (is_timed && is_x86).then_some(&timing),
        is_alone: content.len() % 2 == 1,
        has_shadow_stacks: content.len() % 3 == 1,
        counts_instructions,
    };
    let plan = Plan::new(&binary, FIRST_COUNTER, options).ok()?;
    let place = -(plan.stub_bytes().next_multiple_of(4096) as i64);
    assert_eq!(plan.stubs_at(place, 0, 0).len() as u64, plan.stub_bytes());
    assert!(plan.moved.is_sorted_by_key(|moved| moved.offset));
    assert!(plan.frames.is_sorted_by(|a, b| a.end <= b.start));
    let changes: Vec<_> =
        plan.edits(place).map(|at| at.address..at.address + at.bytes().len() as u64).collect();
    assert!(changes.is_sorted_by(|a, b| a.end <= b.start), "{changes:x?}");
    assert!(
        changes.iter().all(|at| binary.file.is_code(at.start) && binary.file.is_code(at.end - 1))
    );
    // A handler must never be left at an instruction of which an edit has overwritten a part.
    let finds_its_edit = |at: &std::ops::Range<u64>| {
        plan.edit_displacing(at.end - 1).is_some_and(|edit| edit.address == at.start)
    };
    assert!(changes.iter().all(finds_its_edit));
    // Original code that runs after all must never come to the middle of an edit.
    let copies = &plan.copies;
    assert!(copies.leaders.is_sorted() && copies.entries.is_sorted() && copies.calls.is_sorted());
    assert!(copies.covered.is_sorted_by(|a, b| a.end <= b.start));
    for &address in copies.entries.iter().chain(&copies.calls) {
        assert!(!copies.is_covered(address.into()), "{address:#x}");
    }
    for &leader in &copies.leaders {
        match copies.copy_of(&plan.moved, leader.into()) {
            Some(copy) => assert_eq!(Moved::origin_of(&plan.moved, copy), Some(leader.into())),
            None => assert!(copies.is_entry(leader.into()), "{leader:#x} has no copy"),
        }
    }
    Some(changes.len())
}
