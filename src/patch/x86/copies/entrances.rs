//! What a copy must know of the rest of its object: how control enters it, and who reads the flags that
//! it returns with.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::patch::branch::{Branch, Kind};
use crate::patch::landing_pads::LandingPads;
use crate::patch::survey::{MAX_TABLE_ENTRIES, Survey, within};
use crate::patch::x86::flags::{self, INCREMENTED};

pub struct Entrances {
    /// The addresses that control may reach other than by a direct branch within one function, sorted.
    targets: Vec<u64>,
    pub landing_pads: LandingPads,
    /// The functions after which a caller reads flags, and those that they jump to.
    pub returning_flags: FxHashSet<usize>,
}

impl Entrances {
    pub fn find(survey: &Survey) -> Self {
        let mut targets = Vec::from_iter(survey.targets.iter().copied().chain(cases(survey)));
        targets.sort_unstable();
        targets.dedup();
        Self {
            targets,
            landing_pads: LandingPads::find(survey),
            returning_flags: returning_flags(survey),
        }
    }

    pub fn targets_in(&self, range: Range<u64>) -> &[u64] {
        within(&self.targets, range)
    }
}

/// Any data whose address is taken may be a jump table, of any part of any function. It ends where its
/// entries make no sense, or where the next thing that is referred to starts.
fn cases(survey: &Survey) -> impl Iterator<Item = u64> {
    let file = &survey.binary.file;
    let ends = survey.taken.iter().copied().skip(1).chain([u64::MAX]);
    survey.taken.iter().zip(ends).flat_map(move |(&table, end)| {
        let entries = file.bytes_from(table).unwrap_or_default().as_chunks().0.iter();
        let entries = entries.take(MAX_TABLE_ENTRIES.min(((end - table) / 4) as usize));
        let targets =
            entries.map(move |&at| table.wrapping_add_signed(i32::from_le_bytes(at).into()));
        targets.take_while(|&target| file.is_code(target))
    })
}

/// The ABI lets no flag outlive a call, but hand-written code may agree otherwise within one object.
fn returning_flags(survey: &Survey) -> FxHashSet<usize> {
    let target_of = |branch: &Branch| survey.function_around(branch.direct_target()?);
    let is_read_after = |end| flags::are_read_at_once(survey, end, INCREMENTED);
    let calls = survey
        .branches
        .iter()
        .filter(|branch| branch.kind == Kind::Call && is_read_after(branch.end));
    let (mut pending, mut found) =
        (Vec::from_iter(calls.filter_map(target_of)), FxHashSet::default());
    while let Some(function) = pending.pop() {
        if found.insert(function) {
            let branches = &survey.branches[survey.functions[function].branches.clone()];
            pending.extend(branches.iter().filter_map(target_of));
            pending.extend(
                survey.functions[function]
                    .falls_through
                    .then_some(function + 1)
                    .filter(|&next| next < survey.functions.len()),
            );
        }
    }
    found
}
