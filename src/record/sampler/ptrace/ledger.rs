//! How many ticks a sample stands for. Ticks come by the wall clock, and not always on time, so a
//! sample is weighed by the time that its thread has used since the last.

use crate::record::kernel::Usage;
use crate::unwind::Weight;

/// Holds a thread's time that no sample stands for yet. Rounding can make that negative.
#[derive(Default)]
pub struct Ledger {
    period: i64,
    pub seen: Usage,
    running: i64,
    queued: i64,
    /// The wall time up to this moment is accounted for.
    settled: i64,
}

impl Ledger {
    pub fn new(period: u64, seen: Usage, now: u64) -> Self {
        Self { period: period as i64, seen, running: 0, queued: 0, settled: now as i64 }
    }

    /// Returns for how long the thread has run since it was last seen.
    pub fn update(&mut self, usage: Usage) -> u64 {
        let ran = usage.running.saturating_sub(self.seen.running);
        self.running += ran as i64;
        self.queued += usage.queued.saturating_sub(self.seen.queued) as i64;
        self.seen = usage;
        ran
    }

    pub fn credit(&mut self, nanoseconds: i64) {
        self.running += nanoseconds;
    }

    pub fn balance(&self) -> i64 {
        self.running
    }

    pub fn skip(&mut self, nanoseconds: u64) {
        self.settled += nanoseconds as i64;
    }

    pub fn settled(&self) -> u64 {
        self.settled as u64
    }

    /// A long stretch that nobody watched must not go to the one place where it is seen next.
    pub fn write_off_above(&mut self, nanoseconds: u64) {
        self.running = self.running.min(nanoseconds as i64);
        self.queued = self.queued.min(nanoseconds as i64);
    }

    /// Returns the weight of a sample by CPU time.
    pub fn take_running(&mut self) -> Weight {
        Weight::Running { ticks: take_ticks(&mut self.running, self.period), queued: 0 }
    }

    /// Returns the ticks up to `now` for a thread that is blocked. They include its waits for a CPU
    /// after earlier wake-ups, which must not be charged again to the code that runs next.
    pub fn take_blocked(&mut self, now: u64) -> u64 {
        self.queued = 0;
        self.take_elapsed(now)
    }

    /// Returns the ticks of the wall clock up to `now`.
    fn take_elapsed(&mut self, now: u64) -> u64 {
        let mut elapsed = now as i64 - self.settled;
        let ticks = take_ticks(&mut elapsed, self.period);
        self.settled = now as i64 - elapsed;
        ticks
    }

    /// Returns the weight of a wall-clock sample of a runnable thread.
    pub fn take_ready(&mut self, now: u64) -> Weight {
        let queued = self.take_queued(now);
        Weight::Running { ticks: self.take_elapsed(now), queued }
    }

    /// Returns the ticks up to `now` in which the thread waited for a CPU.
    pub fn take_queued(&mut self, now: u64) -> u64 {
        let elapsed = now as i64 - self.settled + self.period / 2;
        let ticks = (self.queued.min(elapsed) / self.period).max(0);
        self.queued -= ticks * self.period;
        self.settled += ticks * self.period;
        ticks as u64
    }
}

/// Rounds to the nearest tick, and leaves the rest in `balance`.
fn take_ticks(balance: &mut i64, period: i64) -> u64 {
    let ticks = ((*balance + period / 2) / period).max(0);
    *balance -= ticks * period;
    ticks as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks every 130 ns at a thread that gets a third of a CPU, with ticks of 100 ns.
    fn totals(take: impl Fn(&mut Ledger, u64) -> Weight) -> (u64, u64) {
        let mut ledger = Ledger::new(100, Usage::default(), 0);
        (1..=3000).map(|step| step * 130).fold((0, 0), |(all_running, all_queued), now| {
            ledger.update(Usage { running: now / 3, queued: now - now / 3, timeslices: 0 });
            let Weight::Running { ticks, queued } = take(&mut ledger, now) else { panic!() };
            (all_running + ticks, all_queued + queued)
        })
    }

    #[test]
    fn a_busy_machine_and_late_ticks_do_not_change_the_time() {
        assert_eq!(totals(|ledger, _| ledger.take_running()), (1300, 0));
        let (running, queued) = totals(Ledger::take_ready);
        assert!(running + queued == 3900 && running.abs_diff(1300) < 20, "{running}");
    }
}
