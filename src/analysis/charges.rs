//! Charges the time that the user's libraries spend outside themselves, as in libc, to their calling
//! lines. Those are the lines that a maintainer can change. No self time is moved.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use rustc_hash::FxHashMap;

use super::evidence::{Evidence, Location, NewIds};
use super::source::line_totals::FrameLines;
use super::source::lines::users_line;
use crate::elf::is_system_path;
use crate::model::{
    CallingLine, Function, FunctionId, FunctionKind, Installations, Object, Source,
    is_standard_library, is_standard_template,
};

/// Calls out of the library are reported only if they take at least 1/N of the time.
const MIN_SHARE_DIVISOR: u64 = 10;
/// Finding the line of a call takes debug data, so that is done for this many of the costliest only.
const MAX_PLACES: usize = 100;

/// The samples outside the libraries, by the innermost frame within them and by what that calls.
pub type Charges = Vec<((Location, FunctionId), u64)>;

/// This also sets each function's `moved_samples`.
pub fn charge(evidence: &Evidence, new_ids: &NewIds, functions: &mut [Function]) -> Charges {
    let Some(owners) = owners(evidence, functions) else { return Charges::new() };
    let owner = |function: &Function| match function.object {
        Some(object) if function.is_code() => owners[object],
        _ => Owner::Caller,
    };
    let is_template =
        Vec::from_iter(functions.iter().map(|at| is_standard_template(at.symbol.as_deref())));
    let (mut charges, mut moved) = (FxHashMap::default(), vec![0; functions.len()]);
    for (stack, weight) in evidence.samples.by_stack() {
        let frames = || {
            let frames = evidence.samples.stacks.frames(stack);
            let shown = frames.map_while(|frame| Some((frame, &functions[new_ids[frame.row]?])));
            shown.take_while(|(_, at)| {
                !matches!(at.kind, FunctionKind::Overhead | FunctionKind::Spinning)
            })
        };
        let owned = || frames().enumerate().filter(|(_, (_, at))| owner(at) != Owner::Caller);
        // A thread can start in a template, and then nothing further out is the user's.
        let charged = owned().find(|(_, (_, at))| !is_template[at.id]).or(owned().next());
        if let Some((depth @ 1.., (frame, function))) = charged
            && owner(function) == Owner::User
            && let Some(((_, innermost), (_, callee))) =
                frames().next().zip(frames().nth(depth - 1))
        {
            *charges.entry((frame, callee.id)).or_default() += weight;
            moved[function.id] += weight as i64;
            moved[innermost.id] -= weight as i64;
        }
    }
    let kept: u64 = functions.iter().map(|function| function.self_samples).sum();
    if charges.values().sum::<u64>() < kept.div_ceil(MIN_SHARE_DIVISOR) {
        return Charges::new();
    }
    functions.iter_mut().zip(moved).for_each(|(function, moved)| function.moved_samples = moved);
    Vec::from_iter(charges)
}

/// Who answers for the time in an object.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    User,
    Caller,
    /// It may be the library that the user wants to know about, so its time stays where it is.
    Other,
}

/// By object. The user's are those of `--library`, or else those whose calls `soprof run` has
/// counted. If it has counted none, only the time in standard libraries is charged.
fn owners(evidence: &Evidence, functions: &[Function]) -> Option<Vec<Owner>> {
    let (objects, is_run) = (&evidence.header.objects, evidence.header.source == Source::Run);
    if !evidence.has_stacks {
        return None;
    }
    let mut is_own = Vec::from_iter(objects.iter().map(|object| object.is_selected));
    if !is_own.contains(&true) && is_run {
        let counted = functions.iter().filter(|function| function.calls.is_some());
        counted.filter_map(|function| function.object).for_each(|object| is_own[object] = true);
    }
    if is_own.contains(&true) {
        return Some(
            is_own.iter().map(|&own| if own { Owner::User } else { Owner::Caller }).collect(),
        );
    }
    let mut installations = Installations::default();
    objects.iter().for_each(|object| installations.add(Path::new(&object.path)));
    let guess = |object: &Object| match Path::new(&object.path) {
        _ if is_standard_library(object) => Owner::Caller,
        path if is_system_path(path) || installations.contain(path) => Owner::Other,
        _ => Owner::User,
    };
    // A script's lines have a table of their own.
    let has_script = functions.iter().any(|function| function.kind.is_of_runtime());
    (is_run && !has_script).then(|| objects.iter().map(guess).collect())
}

/// Returns the costliest lines first.
pub fn calling_lines(mut charges: Charges, lines: &mut FrameLines) -> Vec<CallingLine> {
    charges.sort_by_key(|&((frame, callee), samples)| (Reverse(samples), frame.row, callee));
    let mut by_line: BTreeMap<_, u64> = BTreeMap::new();
    for ((frame, callee), samples) in charges.into_iter().take(MAX_PLACES) {
        let (caller, line) = (lines.ids[frame.row], users_line(lines.chain(frame)).cloned());
        *by_line.entry((caller, line, callee)).or_default() += samples;
    }
    let calling_line = |((caller, line, callee), samples): ((Option<_>, _, _), _)| {
        Some(CallingLine { caller: caller?, line, callee, samples })
    };
    let mut all = Vec::from_iter(by_line.into_iter().filter_map(calling_line));
    all.sort_by_key(|line| Reverse(line.samples));
    all
}
