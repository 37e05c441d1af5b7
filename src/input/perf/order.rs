//! Puts events into the order of their times. perf writes them one CPU after the other.

use crate::unwind::{Event, EventKind};

/// Some tools mark no rounds. Then the older half of this many bytes of events is let through.
const MAX_BYTES: usize = 128 << 20;

#[derive(Default)]
pub struct Order {
    pending: Vec<Event>,
    bytes: usize,
    latest: u64,
    /// `latest` at the end of the last round.
    settled: u64,
}

impl Order {
    pub fn add(&mut self, event: Event, take: impl FnMut(Event)) {
        self.latest = self.latest.max(event.time);
        self.bytes += size(&event);
        self.pending.push(event);
        if self.bytes > MAX_BYTES {
            self.release(|pending| pending.len().div_ceil(2), take);
        }
    }

    pub fn end_round(&mut self, take: impl FnMut(Event)) {
        let until = std::mem::replace(&mut self.settled, self.latest);
        self.release(|pending| pending.partition_point(|event| event.time <= until), take);
    }

    pub fn finish(mut self, take: impl FnMut(Event)) {
        self.release(<[Event]>::len, take);
    }

    fn release(&mut self, ready: impl FnOnce(&[Event]) -> usize, mut take: impl FnMut(Event)) {
        self.pending.sort_by_key(|event| event.time);
        for event in self.pending.drain(..ready(&self.pending)) {
            self.bytes -= size(&event);
            take(event);
        }
    }
}

fn size(event: &Event) -> usize {
    size_of::<Event>()
        + match &event.kind {
            EventKind::Sample(snapshot) => size_of_val(&**snapshot) + snapshot.stack.len(),
            EventKind::Chain(chain) => size_of_val(&chain.addresses[..]),
            _ => 0,
        }
}
