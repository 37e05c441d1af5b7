//! Which functions get timing probes.
//!
//! A call ends at a `ret` with the stack pointer that it began with. After a tail call, that is in another
//! function. So each function that a timed one jumps to is *followed*: it gets probes too, but no timer.

use rustc_hash::FxHashMap;

use super::branch::{Branch, Kind};
use super::survey::Survey;
use crate::elf::{Relocation, Target};
use crate::model::Argument;

/// A web of tail calls is followed ahead of time only up to this size.
const MAX_FUNCTIONS: usize = 512;

/// What all timing probes of a run have in common.
#[derive(Clone, Copy, Default)]
pub struct TimingSettings {
    /// Whether ticks are those of the time stamp counter, and not the kernel's nanoseconds.
    pub reads_counter: bool,
    pub by: Option<Argument>,
}

/// What is timed in one object.
#[derive(Clone, Default)]
pub struct Timing {
    pub settings: TimingSettings,
    /// The entry of each timed function, with the number of its timer.
    pub timed: Vec<(u64, u32)>,
    /// The addresses that tail calls were seen to go to.
    pub followed: Vec<u64>,
}

/// The functions with timing probes, by their indices, each with its timer if it has one.
pub type Probed = FxHashMap<usize, Option<u32>>;

impl Survey<'_, '_> {
    pub fn probed_functions(&self, timing: &Timing) -> Probed {
        let timed = timing.timed.iter();
        let timed =
            timed.filter_map(|&(entry, timer)| Some((self.function_at(entry)?, Some(timer))));
        let followed =
            timing.followed.iter().filter_map(|&at| Some((self.function_around(at)?, None)));
        let mut probed: Probed = followed.chain(timed).collect();
        let mut pending = Vec::from_iter(probed.keys().copied());
        while let Some(function) = pending.pop() {
            for next in self.successors(function) {
                if probed.len() < MAX_FUNCTIONS && !probed.contains_key(&next) {
                    probed.insert(next, None);
                    pending.push(next);
                }
            }
        }
        probed
    }

    /// Returns the GOT slots through which the function at `index` makes tail calls to imports,
    /// IFUNCs and pointers, whose targets are known only at run time.
    pub fn tail_slots(&self, index: usize) -> impl Iterator<Item = Relocation> {
        let slots = self.jumps(index).filter_map(|jump| self.slot_of(jump));
        slots.filter(|slot| slot.symbol == 0 || slot.target.is_none())
    }

    fn jumps(&self, index: usize) -> impl Iterator<Item = &Branch> {
        let branches = &self.branches[self.functions[index].branches.clone()];
        branches.iter().filter(|at| at.kind != Kind::Call)
    }

    fn slot_of(&self, jump: &Branch) -> Option<Relocation> {
        match jump.to {
            Target::Direct(target) => self.plt.get(&target).copied(),
            Target::Slot(slot) => self.slots.get(&slot).copied(),
            Target::Computed => None,
        }
    }

    /// Returns the functions and fragments in which a call to `index` may go on.
    fn successors(&self, index: usize) -> impl Iterator<Item = usize> {
        let function = &self.functions[index];
        let targets = self
            .jumps(index)
            .filter_map(|jump| self.slot_of(jump).map_or(jump.direct_target(), |slot| slot.target));
        let next = function.falls_through.then_some(function.range.end);
        let fragments =
            (0..self.functions.len()).filter(move |&at| self.functions[at].owner == Some(index));
        targets.chain(next).filter_map(|target| self.function_around(target)).chain(fragments)
    }
}
