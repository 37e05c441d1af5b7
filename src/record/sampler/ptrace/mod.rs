//! The ptrace sampler, which users know as the portable one. At each tick it interrupts the threads
//! that are runnable, and copies their registers and stacks. A blocked thread is never woken, since
//! `/proc` says where it is.

mod bursts;
mod ledger;
mod maps;
mod pace;
mod scripts;
mod thread;
mod waits;

use rustc_hash::FxHashMap;

use crate::model::Clock;
use crate::record::interpreters::Interpreters;
use crate::record::kernel::{Kernel, RunState, Stop, Tid};
use crate::record::outbox::Outbox;
use crate::record::request::Sampling;
use crate::record::sanitizer;
use crate::record::tracer::{self, Origin, Thread};
use crate::unwind::{EventKind, Registers, Snapshot, Weight};
use bursts::Bursts;
use ledger::Ledger;
use maps::Maps;
use pace::Pace;
pub use pace::USUAL_FREQUENCY;
use thread::Reading;
pub use thread::SampledThread;

/// In a process with more threads, those that have not run for a while are looked at only when the
/// process has used CPU time that the others do not explain.
const FEW_THREADS: usize = 8;
const DORMANT_AFTER_NANOSECONDS: u64 = 50_000_000;
/// A thread can save up this many ticks for one sample.
const MAX_SAVED_TICKS: u64 = 16;
const MAX_INHERITED_TICKS: u64 = 4;
/// We need less than this from taking a thread's CPU to starting a tick.
const WAKING_NANOSECONDS: u64 = 100_000;
/// A tick counts as on time for this long.
const ON_TIME_NANOSECONDS: u64 = 150_000;

type Threads<P> = tracer::Threads<SampledThread, P>;

/// What a thread was doing at the tick that interrupted it.
///
/// Only `Running` shows where CPU time goes, because threads lose their CPUs at favourite places.
/// In the other cases the CPU time stays in the ledger for a later sample.
#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Running,
    Queued,
    Waiting,
}

struct Process {
    maps: Maps,
    /// The CPU time that its threads were seen to use.
    explained: u64,
}

/// What was copied from a stopped thread. The rest of the work waits until the thread runs again.
pub struct Capture {
    time: u64,
    /// Its weight is not known yet.
    snapshot: Snapshot,
    activity: Activity,
    has_checked_maps: bool,
}

pub struct PtraceSampler<'k> {
    kernel: &'k dyn Kernel,
    outbox: &'k Outbox<'k>,
    /// This is `None` if no script's stack is wanted.
    interpreters: Option<&'k Interpreters<'k>>,
    is_wall: bool,
    /// If so, threads run in short bursts only because of that.
    stops_at_syscalls: bool,
    pace: Pace,
    bursts: Bursts,
    processes: FxHashMap<Tid, Process>,
    /// The threads that are still to be looked at in this tick.
    due: Vec<Tid>,
    /// The CPU time of threads that ended between samples. New threads, which are mostly of the same
    /// kind, inherit it. Otherwise a program of brief tasks would seem to use none.
    orphaned: i64,
    has_leak_sanitizer: bool,
}

impl<'k> PtraceSampler<'k> {
    pub fn new(
        kernel: &'k dyn Kernel,
        outbox: &'k Outbox<'k>,
        interpreters: Option<&'k Interpreters<'k>>,
        frequency: u32,
        sampling: &Sampling,
    ) -> Self {
        Self {
            kernel,
            outbox,
            interpreters,
            is_wall: sampling.clock == Clock::Wall,
            // On the program's CPU, each look at the timers would lengthen a call.
            bursts: Bursts::new(sampling.latency.is_empty() && !sampling.startup),
            stops_at_syscalls: sampling.startup,
            pace: Pace::new(frequency, kernel.now()),
            processes: FxHashMap::default(),
            due: Vec::new(),
            orphaned: 0,
            has_leak_sanitizer: false,
        }
    }

    pub fn next_tick(&self) -> u64 {
        self.pace.next_tick
    }

    pub fn on_start<P>(&mut self, thread: &mut Thread<SampledThread, P>, tid: Tid, origin: Origin) {
        let usage = if let Origin::Found { .. } = origin { self.kernel.usage(tid) } else { None };
        let now = self.kernel.now();
        thread.sampling =
            SampledThread::new(Ledger::new(self.pace.period, usage.unwrap_or_default(), now), now);
        self.processes.entry(thread.pid).or_insert_with(|| Process::new(thread.pid));
    }

    /// A thread keeps its unsampled time across `execve`.
    pub fn on_exec<P>(&mut self, thread: &mut Thread<SampledThread, P>) {
        if self.processes.insert(thread.pid, Process::new(thread.pid)).is_none() {
            // This is the command's start, and what the process did before was soprof's work.
            return self.on_start(thread, thread.pid, Origin::Found { is_first: true });
        }
        let ledger = std::mem::take(&mut thread.sampling.ledger);
        thread.sampling = SampledThread::new(ledger, self.kernel.now());
    }

    /// `thread` is no longer among the `threads`.
    pub fn on_end<P>(
        &mut self,
        threads: &Threads<P>,
        thread: &mut Thread<SampledThread, P>,
        tid: Tid,
    ) {
        let now = self.kernel.now();
        self.add_wait(thread, tid, now);
        // After `execve`, the old leader's ID shows the usage of the thread that has replaced it.
        if !threads.contains(tid) {
            self.update_usage(thread, tid, now);
        }
        let most = (MAX_SAVED_TICKS * self.pace.interval) as i64;
        self.orphaned = (self.orphaned + thread.sampling.ledger.balance()).min(most);
        if threads.count_in(thread.pid) == 0 {
            self.processes.remove(&thread.pid);
        }
    }

    /// Returns `None` at the end of a tick, and while none is due.
    pub fn next_to_interrupt<P>(&mut self, threads: &mut Threads<P>) -> Option<Tid> {
        let is_new_tick = self.due.is_empty();
        if is_new_tick && !self.pace.tick(self.kernel.now()) {
            self.bursts.follow(self.kernel);
            return None;
        }
        self.charging(|this| {
            if is_new_tick {
                this.plan_tick(threads);
            }
            while let Some(tid) = this.due.pop() {
                if threads.get_mut(tid).is_some_and(|thread| this.look_at(thread, tid)) {
                    return Some(tid);
                }
            }
            this.bursts.follow(this.kernel);
            None
        })
    }

    /// Copies the thread's state if this is the stop that a tick asked for.
    pub fn on_stop<P>(
        &mut self,
        thread: &mut Thread<SampledThread, P>,
        tid: Tid,
        stop: Stop,
    ) -> Option<Capture> {
        // The tracer repeats an interrupt that a syscall stop has used up.
        let interrupt = thread
            .sampling
            .interrupt
            .take_if(|_| stop != Stop::Syscall)
            .filter(|_| stop == Stop::Interrupt)?;
        self.charging(|this| this.capture(thread, tid, interrupt))
    }

    /// Makes a sample of what [`Self::on_stop`] copied, once the thread runs again.
    pub fn after_resume<P>(
        &mut self,
        thread: &mut Thread<SampledThread, P>,
        tid: Tid,
        capture: Capture,
    ) {
        self.charging(|this| {
            // If the maps have changed, nothing shows whether that was before the copy or after it.
            if capture.has_checked_maps || !this.look_at_maps(thread.pid, tid) {
                let weight = this.weigh(&mut thread.sampling, capture.activity);
                this.send_sample(
                    (thread.pid, tid),
                    capture.time,
                    Snapshot { weight, ..capture.snapshot },
                );
            }
        });
    }

    /// Takes the time for which soprof has held a thread up out of its wall time.
    pub fn discount(&self, thread: &mut SampledThread, nanoseconds: u64) {
        thread.ledger.skip(nanoseconds);
    }

    /// Returns what the user should hear.
    pub fn finish<P>(&mut self, threads: &mut Threads<P>) -> Vec<String> {
        threads.iter_mut().for_each(|(tid, thread)| self.add_wait(thread, tid, self.kernel.now()));
        if let Some(microseconds) =
            self.bursts.doubtful_microseconds().filter(|_| !self.stops_at_syscalls)
        {
            self.outbox.send(0, 0, EventKind::ShortBursts(microseconds));
        }
        let sanitizer = self.has_leak_sanitizer.then(|| sanitizer::REMARK.into());
        self.pace.remark().into_iter().chain(sanitizer).collect()
    }

    /// Counts the CPU time of `work` toward the cost of sampling.
    fn charging<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.kernel.own_cpu_time();
        let result = work(self);
        self.pace.charge(self.kernel.own_cpu_time() - start);
        result
    }

    fn plan_tick<P>(&mut self, threads: &mut Threads<P>) {
        let now = self.kernel.now();
        // A process's clock is read first, so that its running threads cannot fall short of it.
        let crowded = self.processes.keys().filter(|&&pid| threads.count_in(pid) > FEW_THREADS);
        let mut used: FxHashMap<_, _> =
            crowded.filter_map(|&pid| Some((pid, self.kernel.process_cpu_time(pid)?))).collect();
        let mut dormant = Vec::new();
        for (tid, thread) in threads.iter_mut() {
            let SampledThread { last_active, state, .. } = thread.sampling;
            if now - last_active > DORMANT_AFTER_NANOSECONDS
                && state != RunState::Runnable
                && used.contains_key(&thread.pid)
            {
                dormant.push((tid, thread));
            } else if self.processes.contains_key(&thread.pid) {
                self.update_usage(thread, tid, now);
                self.bursts.observe(tid, &mut thread.sampling);
                self.due.push(tid);
            }
        }
        // A blocked thread needs next to no CPU time to move on to another wait.
        let margin = if self.is_wall { 0 } else { self.pace.period / 2 };
        used.retain(|pid, used| *used > self.processes[pid].explained + margin);
        for (tid, thread) in dormant {
            if now.saturating_sub(thread.sampling.ledger.settled()) > DORMANT_AFTER_NANOSECONDS {
                self.add_wait(thread, tid, now - self.pace.period);
            }
            if used.contains_key(&thread.pid) {
                self.update_usage(thread, tid, now);
                if thread.sampling.last_active == now {
                    self.add_wait(thread, tid, now - self.pace.period);
                    self.due.push(tid);
                }
            }
        }
        for (pid, used) in used {
            self.processes.entry(pid).and_modify(|at| at.explained = at.explained.max(used));
        }
    }

    fn update_usage<P>(&mut self, thread: &mut Thread<SampledThread, P>, tid: Tid, now: u64) {
        let Some(usage) = self.kernel.usage(tid) else { return };
        let ran = thread.sampling.update_usage(usage, now);
        self.processes.entry(thread.pid).and_modify(|process| process.explained += ran);
    }

    /// Returns whether the thread must be interrupted.
    fn look_at<P>(&mut self, thread: &mut Thread<SampledThread, P>, tid: Tid) -> bool {
        let sampled = &mut thread.sampling;
        if sampled.interrupt.is_some() {
            return false;
        }
        let (usage, max_unsampled_time) = (sampled.ledger.seen, self.max_unsampled_time());
        let has_not_moved = sampled.blocked_since == Some(usage) && usage.timeslices > 0;
        if !has_not_moved && sampled.update_state(self.kernel, tid) {
            self.outbox.send(thread.pid, tid, EventKind::Rename(sampled.name.clone()));
        }
        match sampled.state {
            // Stopping a thread again before it has had a CPU could keep it from ever getting on.
            RunState::Runnable if sampled.is_where_it_stopped() => {}
            RunState::Runnable
                if self.bursts.should_wait(self.kernel, tid, sampled, max_unsampled_time) => {}
            RunState::Runnable => {
                sampled.ledger.write_off_above(MAX_SAVED_TICKS * self.pace.interval);
                sampled.interrupt = Some(Reading { time: self.pace.last_tick, usage });
                sampled.blocked_since = None;
                return true;
            }
            RunState::Blocked if has_not_moved => self.add_wait(thread, tid, self.kernel.now()),
            RunState::Blocked if self.is_wall => drop(self.sample_blocked(thread, tid)),
            RunState::Blocked => sampled.blocked_since = Some(usage),
            RunState::Zombie => sampled.blocked_since = None,
        }
        false
    }

    /// Adds the time `until` then to the place where the thread was seen blocked, if it was.
    fn add_wait<P>(&self, thread: &mut Thread<SampledThread, P>, tid: Tid, until: u64) {
        if thread.sampling.blocked_since.is_some()
            && let ticks @ 1.. = thread.sampling.ledger.take_blocked(until)
            && self.is_wall
        {
            self.outbox.send(thread.pid, tid, EventKind::StillWaiting(ticks));
        }
    }

    fn sample_blocked<P>(&mut self, thread: &mut Thread<SampledThread, P>, tid: Tid) -> Option<()> {
        let (kernel, sampled) = (self.kernel, &mut thread.sampling);
        sampled.blocked_since = None;
        let (usage, position) = (kernel.usage(tid)?, kernel.blocked_position(tid)?);
        self.look_at_maps(thread.pid, tid);
        let mut values = [None; 32];
        values[usize::from(kernel.machine().stack_pointer().0)] = Some(position.stack_pointer);
        let registers = Registers { architecture: kernel.machine(), pc: position.pc, values };
        let snapshot = self.copy((thread.pid, tid), sampled, registers)?;
        // If the thread has run meanwhile, the stack may not fit the registers.
        sampled.blocked_since = Some(kernel.usage(tid).filter(|&now| now == usage)?);
        let weight = Weight::Blocked(sampled.ledger.take_blocked(kernel.now()));
        self.send_sample((thread.pid, tid), kernel.now(), Snapshot { weight, ..snapshot });
        Some(())
    }

    /// Copies the stacks of a thread that stands still.
    fn copy(
        &self,
        (pid, tid): (Tid, Tid),
        sampled: &mut SampledThread,
        registers: Registers,
    ) -> Option<Snapshot> {
        let (maps, &Registers { architecture, pc, ref values }) =
            (&self.processes.get(&pid)?.maps, &registers);
        let stack_pointer = values[usize::from(architecture.stack_pointer().0)]?;
        let stack = self.kernel.read(tid, stack_pointer, maps.stack_length(stack_pointer));
        let thread = crate::scripts::Thread {
            architecture,
            is_leader: tid == pid,
            pc,
            registers: values,
            stack_pointer,
            stack: &stack,
        };
        let scripts = sampled.script_hints.read(self.kernel, tid, &maps.interpreters, &thread);
        Some(Snapshot {
            weight: Weight::Blocked(0),
            in_kernel: false,
            registers: Some(registers),
            stack,
            scripts,
        })
    }

    /// Returns whether the process's maps have changed.
    fn look_at_maps(&mut self, pid: Tid, tid: Tid) -> bool {
        let Some(Process { maps, .. }) = self.processes.get_mut(&pid) else { return false };
        let changes = maps.look(self.kernel, tid, self.interpreters);
        self.has_leak_sanitizer |= maps.has_leak_sanitizer;
        let has_changed = !changes.is_empty();
        changes.into_iter().for_each(|change| self.outbox.send(pid, tid, change));
        has_changed
    }

    fn capture<P>(
        &mut self,
        thread: &mut Thread<SampledThread, P>,
        tid: Tid,
        interrupt: Reading,
    ) -> Option<Capture> {
        let now = self.kernel.now();
        self.update_usage(thread, tid, now);
        let (sampled, registers) = (&mut thread.sampling, self.kernel.registers(tid)?);
        sampled.bursts.discount_stop();
        let may_have_woken =
            sampled.note_stop(now) && interrupt.usage.timeslices != sampled.ledger.seen.timeslices;
        let activity = if waits::is_waiting(self.kernel, tid, &registers, may_have_woken) {
            Activity::Waiting
        } else if self.was_queued(&sampled.ledger, interrupt, now) {
            Activity::Queued
        } else {
            Activity::Running
        };
        if activity != Activity::Running && !self.is_wall {
            return None;
        }
        let has_checked_maps = self.processes.get(&thread.pid)?.maps.is_unsettled();
        if has_checked_maps {
            self.look_at_maps(thread.pid, tid);
        }
        let snapshot =
            self.copy((thread.pid, tid), &mut thread.sampling, registers.for_unwinding())?;
        // The sample must not seem older than the maps that it needs.
        Some(Capture { time: self.kernel.now(), snapshot, activity, has_checked_maps })
    }

    /// Whether the thread stands at a place that the scheduler chose, and not at a random one.
    fn was_queued(&self, ledger: &Ledger, interrupt: Reading, now: u64) -> bool {
        let (before, after) = (interrupt.usage, ledger.seen);
        // A thread that shares our CPU stands at a random place only if we took that CPU on time,
        // and kept it.
        let is_doubtful = match after.timeslices.saturating_sub(before.timeslices) {
            0 => false,
            1 => self.pace.lateness > ON_TIME_NANOSECONDS,
            _ => true,
        };
        after.queued.saturating_sub(before.queued) > now - interrupt.time + WAKING_NANOSECONDS
            || is_doubtful && ledger.balance() < self.max_unsampled_time()
    }

    /// Returns the unsampled CPU time, in nanoseconds, above which a possibly biased sample is better
    /// than losing that time.
    fn max_unsampled_time(&self) -> i64 {
        (MAX_SAVED_TICKS / 2 * self.pace.interval) as i64
    }

    fn weigh(&mut self, thread: &mut SampledThread, activity: Activity) -> Weight {
        let (ledger, now) = (&mut thread.ledger, self.kernel.now());
        if !std::mem::replace(&mut thread.was_sampled, true) {
            let share = self.orphaned.min((MAX_INHERITED_TICKS * self.pace.period) as i64);
            self.orphaned -= share;
            ledger.credit(share);
        }
        match activity {
            _ if !self.is_wall => ledger.take_running(),
            Activity::Running => ledger.take_ready(now),
            Activity::Queued => Weight::Running { ticks: 0, queued: ledger.take_queued(now) },
            Activity::Waiting => Weight::Blocked(ledger.take_blocked(now)),
        }
    }

    fn send_sample(&self, (pid, tid): (Tid, Tid), time: u64, snapshot: Snapshot) {
        if snapshot.weight != (Weight::Running { ticks: 0, queued: 0 }) {
            self.outbox.send_at(time, pid, tid, EventKind::Sample(Box::new(snapshot)));
        }
    }
}

impl Process {
    fn new(pid: Tid) -> Self {
        Self { maps: Maps::new(pid), explained: 0 }
    }
}
