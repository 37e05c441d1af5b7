//! Times calls. `matching` finds the functions, `threads` sets up and reads each thread's timers, `totals`
//! adds those up, and `tail_calls` answers a probe that has met a new target.

mod clock;
mod cost;
mod matching;
mod tail_calls;
mod threads;
mod totals;

use super::modules::Counted;
use super::process::Process;
use super::state::Counting;
use crate::model::{Skip, TimedFunction, TimingMethod, Timings};
use crate::patch::TimingSettings;
use crate::record::kernel::Kernel;
use crate::record::request::Sampling;
use crate::unwind::{FilePlace, ThreadCalls};
use clock::Clock;
use matching::Function;
pub use matching::TimedFunctions;
pub use threads::SlotTimers;
use totals::Totals;

/// What is known of the timed calls of a whole run.
pub struct Timers {
    pub clock: Clock,
    pub settings: TimingSettings,
    probe_seconds: Option<f64>,
    /// The totals of the processes that have ended.
    ended: Totals,
    /// For each timer, the ticks of the slowest calls that were sent, the fastest first.
    slowest: Vec<Vec<u64>>,
    /// What the next [`crate::unwind::EventKind::CallLog`] will hold.
    log: Vec<ThreadCalls>,
    has_lost_log: bool,
    /// When all threads' timers are to be read again.
    pub next_reading: u64,
}

impl Counting<'_> {
    /// Notes which of an object's timed functions its plan has probes for.
    pub fn note_timing_probes(&mut self, counted: &Counted) {
        for &(entry, timer) in &counted.timed {
            let planned = counted.plan.function_around(entry).filter(|at| at.address == entry);
            let Function { name, has_probes, .. } = &mut self.modules.timed.all[timer as usize];
            *has_probes |= planned.is_some_and(|at| at.entry.is_some());
            self.doubts.of_timing.extend(match planned {
                Some(at) if at.entry.is_some() => at
                    .has_untimed_exits
                    .then(|| format!("Some returns of {name} have no room for a probe.")),
                _ => {
                    let cause = planned.and_then(|at| at.skip).unwrap_or(Skip::NoClearEntry);
                    Some(format!("{name} was not timed: {}.", cause.why_not_patched()))
                }
            });
        }
    }
}

impl Timers {
    pub fn new(kernel: &dyn Kernel, sampling: &Sampling) -> Self {
        let clock = Clock::new(kernel);
        let settings = TimingSettings { reads_counter: clock.reads_counter, by: sampling.by };
        Self {
            probe_seconds: cost::of_probes(settings),
            clock,
            settings,
            ended: Totals::default(),
            slowest: Vec::new(),
            log: Vec::new(),
            has_lost_log: false,
            next_reading: 0,
        }
    }

    pub fn end_process(&mut self, process: &Process, functions: &TimedFunctions) {
        self.ended.add_process(process, functions.all.len());
    }

    /// The entry of this timer's function will count a call that it has counted already.
    pub fn expect_repeat(&mut self, timer: u32) {
        self.ended.expect_repeat(timer);
    }

    /// Returns the totals so far, with these `failures` and any of its own.
    pub fn report<'p>(
        &self,
        kernel: &dyn Kernel,
        processes: impl Iterator<Item = &'p Process>,
        functions: &TimedFunctions,
        mut failures: Vec<String>,
    ) -> Timings<FilePlace> {
        let mut totals = self.ended.clone();
        processes.for_each(|process| totals.add_process(process, functions.all.len()));
        let seconds_per_tick = self.clock.read(kernel).nanoseconds_per_tick / 1e9;
        let timed = functions.all.iter().zip(0..).map(|(function, timer)| {
            let latency = totals.latency(timer, seconds_per_tick);
            let is_listed =
                function.is_named && function.has_probes || latency.calls + latency.untimed > 0;
            TimedFunction { entry: function.entry.filter(|_| is_listed), latency }
        });
        failures.extend(self.has_lost_log.then(|| {
            "Slow calls came faster than they were read, so --slower-than misses some samples."
                .into()
        }));
        let method = TimingMethod {
            probe_seconds: self.probe_seconds,
            patching_seconds: (totals.waited > 0)
                .then_some(totals.waited as f64 * seconds_per_tick),
            by: self.settings.by,
        };
        Timings { method, functions: timed.collect(), failures }
    }
}
