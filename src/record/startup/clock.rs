//! A thread's own time between two stops, without the time for which the tracer has held it.

use std::ops::AddAssign;

use crate::record::kernel::Usage;

/// Each stop costs the thread a few microseconds in the kernel. That is known only at the end, so the stops are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    pub nanoseconds: u64,
    pub stops: u64,
}

impl Span {
    pub fn seconds(self, nanoseconds_per_stop: u64) -> f64 {
        self.without_stops(nanoseconds_per_stop).nanoseconds as f64 / 1e9
    }

    pub fn without_stops(self, nanoseconds_per_stop: u64) -> Self {
        let nanoseconds = self.nanoseconds.saturating_sub(self.stops * nanoseconds_per_stop);
        Self { nanoseconds, stops: 0 }
    }
}

impl AddAssign for Span {
    fn add_assign(&mut self, more: Self) {
        self.nanoseconds += more.nanoseconds;
        self.stops += more.stops;
    }
}

#[derive(Default)]
pub struct Clock {
    at_last_stop: Usage,
    resumed: Option<u64>,
    /// The voluntary switches that the thread would have if it had only stopped since they were last read.
    switches: u64,
}

impl Clock {
    pub fn resume(&mut self, now: u64) {
        self.resumed = Some(now);
    }

    /// Returns the time since the thread was resumed. Its CPU time is exact, while the wall clock also has
    /// the time that either side took to wake. So that is used only if the thread has slept, as for a disk.
    /// `read_switches` is slow, and needed only if the thread has left its CPU.
    pub fn stop(&mut self, now: u64, usage: Usage, read_switches: impl FnOnce() -> u64) -> Span {
        let (before, resumed) =
            (std::mem::replace(&mut self.at_last_stop, usage), self.resumed.take());
        let without_sleep = self.switches + 1;
        let has_kept_its_cpu = resumed.is_some() && usage.timeslices == before.timeslices + 1;
        self.switches = if has_kept_its_cpu { without_sleep } else { read_switches() };
        let Some(resumed) = resumed else { return Span::default() };
        let running = usage.running.saturating_sub(before.running);
        let elapsed = (now - resumed).saturating_sub(usage.queued.saturating_sub(before.queued));
        // A kernel without scheduler statistics leaves only the wall clock.
        let has_slept = self.switches > without_sleep || usage.timeslices == 0;
        Span { nanoseconds: if has_slept { running.max(elapsed) } else { running }, stops: 1 }
    }
}
