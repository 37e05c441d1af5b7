//! The plan for x86-64, where a jump takes five bytes and so displaces several instructions.
//!
//! A direct call or tail call gets a new displacement, to a stub with a counter of its own. All other
//! calls pass the callee's entry, where a jump leads to a stub that counts by return address. Stubs
//! reach a thread's counters through the GS register, and never move the stack pointer.

mod assembling;
mod flags;
mod padding;
mod reading;
mod regions;
mod routines;
mod sequences;
mod stubs;

use super::counters::Counters;
use super::survey::Survey;
use super::{Function, Written};
pub use assembling::JUMP;
pub use reading::read;
pub use regions::room_in_empty_function;
pub use routines::loader_hook;

/// A displacement has 32 bits. From this near an object's code, it reaches all of the object.
pub const REACH: u64 = 900 << 20;
pub const RET: u8 = 0xc3;

pub fn write(survey: &Survey, counters: Counters) -> (Written, Vec<Function>) {
    let layouts = regions::choose(survey);
    let mut written = stubs::write(survey, &layouts, counters);
    let regions = layouts.iter().flat_map(regions::Layout::regions);
    written.code.hops = regions.filter_map(|at| Some((at.hop?, at.moved.start))).collect();
    written.code.hops.sort_unstable();
    let functions = survey.functions.iter().zip(&layouts);
    let functions =
        functions.map(|(at, layout)| Function::new(at, layout.skip, layout.hides_jumps));
    (written, functions.collect())
}
