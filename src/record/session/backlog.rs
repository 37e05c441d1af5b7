//! The messages that wait for the collector. They hold copies of stacks, so their size is bounded.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use crate::model::CpuTime;
use crate::unwind::{Event, EventKind};

const MAX_BYTES: usize = 48 << 20;

pub enum Message {
    /// The events come from all CPUs, in no order. None from before `complete_until` is still to come.
    Round { events: Vec<Event>, complete_until: u64 },
    Ended {
        cpu: Option<CpuTime>,
        /// Whether no process should be left.
        is_command: bool,
    },
}

pub struct Backlog {
    sender: mpsc::Sender<(Message, usize)>,
    bytes: Arc<AtomicUsize>,
}

impl Backlog {
    /// Also returns the collector's end.
    pub fn new() -> (Self, impl Iterator<Item = Message>) {
        let ((sender, receiver), bytes) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)));
        let backlog = Self { sender, bytes: bytes.clone() };
        let take = move |(message, size)| {
            bytes.fetch_sub(size, Ordering::Relaxed);
            message
        };
        (backlog, receiver.into_iter().map(take))
    }

    pub fn is_full(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) >= MAX_BYTES
    }

    /// If the collector has failed, the command still runs to its end.
    pub fn add(&self, message: Message) {
        let size = match &message {
            Message::Round { events, .. } => events.iter().map(bytes_of).sum(),
            Message::Ended { .. } => 0,
        };
        self.bytes.fetch_add(size, Ordering::Relaxed);
        let _ = self.sender.send((message, size));
    }
}

fn bytes_of(event: &Event) -> usize {
    size_of::<Event>()
        + match &event.kind {
            EventKind::Sample(snapshot) => size_of_val(&**snapshot) + snapshot.stack.capacity(),
            EventKind::TimedCalls(calls) => calls.stack.capacity(),
            _ => 0,
        }
}
