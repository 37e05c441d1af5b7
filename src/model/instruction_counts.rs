//! How often each instruction of the counted objects has run, as `soprof run --instructions` records it.

use super::{ObjectAddress, Skip};

/// `P` is how a place in code is given.
#[derive(Clone, Debug, PartialEq)]
pub struct InstructionCounts<P = ObjectAddress> {
    pub counters: Vec<CodeCounter<P>>,
    /// The functions that did not run as copies, or not all the time.
    pub uncopied: Vec<(P, Skip)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CodeCounter<P = ObjectAddress> {
    pub place: P,
    pub event: CodeEvent,
    /// This is negative for the rest of a block that a signal has kept from running.
    pub count: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CodeEvent {
    /// The instructions in this many bytes have run. The counts of blocks that overlap add up.
    Block(u32),
    /// The conditional branch was not taken.
    NotTaken,
    /// The original code has run, which counts nothing.
    Escape,
}

impl<P> Default for InstructionCounts<P> {
    fn default() -> Self {
        Self { counters: Vec::new(), uncopied: Vec::new() }
    }
}

impl<P> InstructionCounts<P> {
    pub fn with_places<Q>(self, mut convert: impl FnMut(P) -> Q) -> InstructionCounts<Q> {
        let counter = |CodeCounter { place, event, count }| CodeCounter {
            place: convert(place),
            event,
            count,
        };
        let counters = self.counters.into_iter().map(counter).collect();
        InstructionCounts {
            counters,
            uncopied: self.uncopied.into_iter().map(|(at, why)| (convert(at), why)).collect(),
        }
    }
}

impl InstructionCounts {
    pub fn add(&mut self, other: Self) {
        self.counters.extend(other.counters);
        self.uncopied.extend(other.uncopied);
    }

    /// Sorts everything, and leaves one of each.
    pub fn tidy(&mut self) {
        self.counters.sort_unstable();
        self.counters.dedup_by(|later, first| {
            let is_same = (later.place, later.event) == (first.place, first.event);
            first.count = first.count.saturating_add(if is_same { later.count } else { 0 });
            is_same
        });
        self.counters.retain(|counter| counter.count != 0);
        self.uncopied.sort_unstable();
        self.uncopied.dedup();
    }
}
