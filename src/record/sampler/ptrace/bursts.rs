//! Samples threads fairly that run in short bursts, as a server's do.
//!
//! An interrupt from another CPU takes up to tens of microseconds to arrive, so it never finds a thread in
//! what that does first after a wake-up. On the thread's own CPU, our timer stops it at once. So the sampler
//! moves to the CPU of such a thread, and the others wait for their turn.

use super::thread::SampledThread;
use crate::record::kernel::{Kernel, Tid, Usage};

/// In longer bursts, the start has too small a share to matter.
const SHORT_BURST_NANOSECONDS: u64 = 500_000;
/// A thread is judged anew after this many bursts, or as much time.
const BURSTS_PER_VERDICT: u64 = 8;
/// A note is due if one part in this many of the CPU time is in bursts whose mean is shorter than this.
const PARTS_FOR_A_NOTE: u64 = 5;
const MICROSECONDS_FOR_A_NOTE: u64 = 200;

#[derive(Default)]
pub struct ThreadBursts {
    /// Its usage at the last verdict, with the timeslices that our own stops have added since.
    since: Usage,
    are_short: bool,
}

impl ThreadBursts {
    pub fn new(since: Usage) -> Self {
        Self { since, are_short: false }
    }

    /// A thread needs one timeslice to stop, and one to go on.
    pub fn discount_stop(&mut self) {
        self.since.timeslices += 2;
    }
}

#[derive(Default)]
pub struct Bursts {
    may_move: bool,
    shared_cpu: Option<u32>,
    /// Of this tick's threads with short bursts, the one with most unsampled time.
    neediest: Option<(i64, Tid)>,
    has_ticked: bool,
    /// The CPU time of all threads, and the part of their usage that was in short bursts.
    all_nanoseconds: u64,
    short: Usage,
}

impl Bursts {
    pub fn new(may_move: bool) -> Self {
        Self { may_move, ..Self::default() }
    }

    /// Takes in a thread whose usage has just been read.
    pub fn observe(&mut self, tid: Tid, thread: &mut SampledThread) {
        let (now, own) = (thread.ledger.seen, &mut thread.bursts);
        let ran = now.running.saturating_sub(own.since.running);
        let bursts = now.timeslices.saturating_sub(own.since.timeslices);
        if bursts >= BURSTS_PER_VERDICT || ran >= BURSTS_PER_VERDICT * SHORT_BURST_NANOSECONDS {
            *own = ThreadBursts { since: now, are_short: ran < bursts * SHORT_BURST_NANOSECONDS };
            self.all_nanoseconds += ran;
            if own.are_short {
                self.short.running += ran;
                self.short.timeslices += bursts;
            }
        }
        let is_active = own.are_short && thread.blocked_since != Some(now);
        self.neediest = self.neediest.max(is_active.then(|| (thread.ledger.balance(), tid)));
        self.has_ticked = true;
    }

    /// Whether a runnable thread should keep its time for a tick on its own CPU.
    pub fn should_wait(
        &self,
        kernel: &dyn Kernel,
        tid: Tid,
        thread: &SampledThread,
        max_unsampled_time: i64,
    ) -> bool {
        thread.bursts.are_short
            && thread.ledger.balance() < max_unsampled_time
            && self.shared_cpu.is_some_and(|ours| kernel.last_cpu(tid) != Some(ours))
    }

    /// Moves to the CPU for the next tick, once this one is over.
    pub fn follow(&mut self, kernel: &dyn Kernel) {
        if std::mem::take(&mut self.has_ticked) && self.may_move {
            let cpu = self.neediest.take().and_then(|(_, tid)| kernel.last_cpu(tid));
            if cpu != self.shared_cpu {
                self.shared_cpu = kernel.run_on(cpu).ok().and(cpu);
            }
        }
    }

    /// Returns the mean length of the short bursts, if they have a fair part of the time.
    pub fn doubtful_microseconds(&self) -> Option<u32> {
        let Usage { running, timeslices, .. } = self.short;
        let mean = running.checked_div(timeslices)? / 1000;
        (running * PARTS_FOR_A_NOTE >= self.all_nanoseconds && mean < MICROSECONDS_FOR_A_NOTE)
            .then_some(mean as u32)
    }
}
