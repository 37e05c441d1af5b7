//! Charges the time that the user's libraries spend outside themselves, as in libc, to their calling
//! lines. Those are the lines that a maintainer can change. No self time is moved.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::evidence::{Evidence, Location, NewIds};
use super::source::line_totals::FrameLines;
use super::source::lines::users_line;
use crate::model::{CallingLine, Function, FunctionId, FunctionKind, Source};

/// Calls out of the library are reported only if they take at least 1/N of the time.
const MIN_SHARE_DIVISOR: u64 = 10;
/// Finding the line of a call takes debug data, so that is done for this many of the costliest only.
const MAX_PLACES: usize = 100;

/// The samples outside the libraries, by the innermost frame within them and by what that calls.
pub type Charges = Vec<((Location, FunctionId), u64)>;

/// The libraries are those of `--library`, or else those whose calls `soprof run` has counted.
/// This sets each function's `moved_samples`.
pub fn charge(evidence: &Evidence, new_ids: &NewIds, functions: &mut [Function]) -> Charges {
    let mut is_own =
        Vec::from_iter(evidence.header.objects.iter().map(|object| object.is_selected));
    if !is_own.contains(&true) && evidence.header.source == Source::Run {
        let counted = functions.iter().filter(|function| function.calls.is_some());
        counted.filter_map(|function| function.object).for_each(|object| is_own[object] = true);
    }
    if !is_own.contains(&true) || !evidence.has_stacks {
        return Charges::new();
    }
    let is_inside =
        |function: &Function| function.is_code() && function.object.is_some_and(|at| is_own[at]);
    let (mut charges, mut moved) = (FxHashMap::default(), vec![0; functions.len()]);
    for (stack, weight) in evidence.samples.by_stack() {
        let frames = evidence.samples.stacks.frames(stack);
        let mut frames = frames.map_while(|frame| Some((frame, &functions[new_ids[frame.row]?])));
        let Some((_, innermost)) = frames.next().filter(|(_, function)| !is_inside(function))
        else {
            continue;
        };
        let mut callee = innermost;
        for (frame, function) in frames {
            if callee.kind == FunctionKind::Overhead {
                break;
            } else if is_inside(function) {
                *charges.entry((frame, callee.id)).or_default() += weight;
                moved[function.id] += weight as i64;
                moved[innermost.id] -= weight as i64;
                break;
            }
            callee = function;
        }
    }
    let kept: u64 = functions.iter().map(|function| function.self_samples).sum();
    if charges.values().sum::<u64>() < kept.div_ceil(MIN_SHARE_DIVISOR) {
        return Charges::new();
    }
    functions.iter_mut().zip(moved).for_each(|(function, moved)| function.moved_samples = moved);
    Vec::from_iter(charges)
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
