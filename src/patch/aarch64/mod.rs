//! The plan for AArch64. A branch fits in place of any instruction, so only that one moves.
//!
//! A direct call or tail call goes to a stub with a counter of its own. All other calls are counted
//! at the callee's entry, by return address. A stub builds a small frame and calls a shared routine,
//! because all of them must fit within a branch's reach of the object.

mod assembling;
mod encoding;
mod entries;
mod reading;
mod routines;
mod stubs;

use super::counters::Counters;
use super::survey::{Role, Survey};
use super::{Function, Written};
pub use encoding::{B, RET, shifted};
use entries::Entry;
pub use entries::room_in_empty_function;
pub use reading::read;
pub use routines::{FIRST_COUNTERS, loader_hook};
#[cfg(target_arch = "aarch64")]
pub use routines::{THREAD_WORD, thread_word};

/// Of a branch.
pub const REACH: u64 = (128 << 20) - 4;

pub fn write(survey: &Survey, counters: Counters) -> (Written, Vec<Function>) {
    let choices: Vec<_> = (survey.functions.iter())
        .map(|function| (function.role == Role::Callable).then(|| Entry::choose(survey, function)))
        .collect();
    let entries: Vec<_> = choices.iter().map(|&choice| choice?.ok()).collect();
    let (written, hides_jumps) = stubs::write(survey, &entries, counters);
    let functions = survey.functions.iter().zip(choices).zip(hides_jumps);
    let functions = functions.map(|((function, choice), hides_jumps)| {
        Function::new(function, choice.and_then(Result::err), hides_jumps)
    });
    (written, functions.collect())
}
