//! Counts and times calls in a traced program. It changes each chosen object as soon as that is mapped,
//! and gives each thread counters of its own.
//!
//! This file takes the tracer's events. `loading` follows the loader, `installing` changes the code,
//! `signals` and `copies` hide soprof's code from handlers, `restoring` takes it out again for those,
//! `checks` looks for missed calls, and `harvest` adds up. `live` changes code that is running, which
//! `attaching` and `timing` need. `reporting` has the results.

mod arena;
mod attaching;
mod checks;
mod code;
mod copies;
mod counters;
mod doubts;
mod eviction;
mod harvest;
mod installing;
mod layout;
mod live;
mod loading;
mod modules;
mod process;
mod reporting;
mod restoring;
mod signal_frames;
mod signals;
mod state;
mod thread_counters;
mod timing;

use std::io;

use rustc_hash::FxHashMap;

use super::kernel::{Kernel, RunState, Stop, Tid};
use super::outbox::Outbox;
use super::request::Sampling;
use crate::error::Result;
use crate::unwind::EventKind;
use layout::Layout;
use modules::Modules;
use process::{Hooked, Process};
use signal_frames::FrameSearch;
pub use state::ProbedThread;
use state::{Counting, Tracer};
use thread_counters::Kinship;
use timing::Timers;

/// The loader hook cannot wake soprof, so it is polled. Its requests come in bursts, and the pause
/// between polls is this part of the time since the last.
const PART_OF_QUIET_TIME: u64 = 16;
const LONGEST_PAUSE_NANOSECONDS: u64 = 2_000_000;

pub struct Probes<'k> {
    counting: Counting<'k>,
    processes: FxHashMap<Tid, Process>,
    /// When a program last started, or a loader hook last waited.
    last_request: u64,
    /// Whether the probes are to be taken out at the end.
    is_attached: bool,
    is_leaving: bool,
    frame_search: Option<FrameSearch>,
}

impl<'k> Probes<'k> {
    pub fn new(kernel: &'k dyn Kernel, outbox: &'k Outbox<'k>, sampling: &Sampling) -> Self {
        let (harvest, doubts, uncounted_programs) = Default::default();
        let mut counting = Counting {
            kernel,
            outbox,
            modules: Modules::new(sampling),
            harvest,
            timers: (!sampling.latency.is_empty()).then(|| Timers::new(kernel, sampling)),
            doubts,
            can_refuse: true,
            refusal: None,
            uncounted_programs,
            has_leak_sanitizer: false,
        };
        // The first log tells the collector to hold samples back.
        counting.read_timers(std::iter::empty());
        let (processes, last_request) = (FxHashMap::default(), kernel.now());
        Self {
            counting,
            processes,
            last_request,
            is_attached: sampling.pid.is_some(),
            is_leaving: false,
            frame_search: None,
        }
    }

    /// Plans the probes for a process that is running.
    pub fn plan_attach<S>(&mut self, tracer: &Tracer<S>, pid: Tid) -> Result<()> {
        let (process, search) = self.counting.plan_attach(tracer, pid)?;
        self.processes.insert(pid, process);
        (self.frame_search, self.counting.can_refuse) = (Some(search), false);
        Ok(())
    }

    /// Does a part of what remains before [`Self::attach`], and returns `None` after the last.
    pub fn prepare_attach(&mut self, pid: Tid) -> Option<()> {
        let process = self.processes.get_mut(&pid).filter(|at| at.is_being_joined)?;
        self.frame_search.as_mut()?.step(self.counting.kernel, process)
    }

    /// Puts those probes in. The threads stay stopped until the tracer has reported that. It fails with
    /// [`io::ErrorKind::Interrupted`] if it should then be tried again.
    pub fn attach<S>(&mut self, tracer: &mut Tracer<S>, pid: Tid) -> io::Result<()> {
        let Some(process) = self.processes.get_mut(&pid).filter(|at| at.is_being_joined) else {
            return Ok(());
        };
        self.counting.join(tracer, process, pid)?;
        let doubts = &self.counting.doubts;
        match doubts.sentences.first().filter(|_| process.installed().next().is_none()) {
            Some(sentence) => Err(io::Error::other(
                sentence.split_once(": ").map_or(&**sentence, |at| at.1).trim_end_matches('.'),
            )),
            None => Ok(()),
        }
    }

    /// Returns a process that soprof has joined, or a descendant, if one still has probes.
    pub fn next_to_leave(&self) -> Option<Tid> {
        // A child in its parent's memory keeps the parent from stopping.
        let next = self.processes.iter().max_by_key(|(_, process)| process.memory_owner.is_some());
        next.filter(|_| self.is_attached).map(|(&pid, _)| pid)
    }

    /// Takes the probes out of a process, as [`Self::attach`] puts them in.
    pub fn leave<S>(&mut self, tracer: &mut Tracer<S>, pid: Tid) -> io::Result<()> {
        self.is_leaving = true;
        let Some(process) = self.processes.get_mut(&pid) else { return Ok(()) };
        if process.counters.is_some() { self.counting.leave(tracer, process, pid) } else { Ok(()) }
    }

    /// Returns why the command was ended before any of its own code ran, if it was.
    pub fn take_refusal(&mut self) -> Option<crate::error::Error> {
        self.counting.refusal.take()
    }

    pub fn on_exec<S>(&mut self, tracer: &mut Tracer<S>, pid: Tid) {
        self.end_process(pid);
        tracer.threads[pid].probes = ProbedThread::default();
        let process =
            (!self.is_leaving).then(|| self.counting.start_program(tracer, pid)).flatten();
        if self.counting.refusal.is_some() {
            return self.counting.kernel.kill(pid);
        }
        self.counting.can_refuse &= process.as_ref().is_some_and(|process| process.hook.is_some());
        tracer.set_stop_at_exit(pid, process.is_some());
        if let Some(mut process) = process {
            // The program itself may be wanted.
            self.counting.prepare(tracer, &mut process, pid);
            self.counting.equip(tracer, &mut process, pid);
            if process.has_prepared() {
                self.counting.commit(tracer, &mut process, pid);
            }
            self.processes.insert(pid, process);
            self.last_request = self.counting.kernel.now();
        }
    }

    pub fn on_spawn<S>(&mut self, tracer: &mut Tracer<S>, tid: Tid, parent_pid: Tid) {
        let (kernel, pid) = (self.counting.kernel, tracer.threads[tid].pid);
        if tid == pid {
            // The ID may have been that of a process which was let go.
            self.end_process(pid);
        }
        let Some(parent) = self.processes.get_mut(if tid == pid { &parent_pid } else { &pid })
        else {
            return;
        };
        let kinship = Kinship::of(kernel, pid, tid);
        tracer.set_stop_at_exit(
            tid,
            parent.counters.is_some()
                && if tid == pid { !kinship.shares_memory } else { self.counting.timers.is_some() },
        );
        parent.has_had_threads |= kinship.shares_memory && !kinship.suspends_parent;
        if tid != pid {
            return self.counting.equip_new(tracer, parent, tid, kinship);
        }
        parent.has_fixed_slots |= kinship.shares_memory && !kinship.suspends_parent;
        let mut child = parent.fork(kernel.now());
        if parent.has_had_threads && !kinship.shares_memory && parent.counters.is_some() {
            child.keep_what_was_inherited(Layout::read(kernel, pid).ok().as_ref());
        }
        child
            .stubs()
            .for_each(|stubs| self.counting.outbox.send(pid, pid, EventKind::Stubs(stubs.clone())));
        if kinship.shares_memory {
            child.memory_owner = child.memory_owner.or(Some(parent_pid));
        } else {
            child.memory_owner = None;
            self.give_request_word(&mut child, pid);
        }
        self.counting.equip_new(tracer, &mut child, tid, kinship);
        self.processes.insert(pid, child);
    }

    /// A forked process's hook would otherwise ask in its parent's name.
    fn give_request_word(&mut self, child: &mut Process, pid: Tid) {
        let Process { counters: Some(counters), hook: Some(Hooked { loader, stubs, .. }), .. } =
            child
        else {
            return;
        };
        counters.request_word = counters.arena.borrow_mut().take_word();
        let pointer = stubs.addresses.start + loader.hook.request_pointer();
        let is_given = counters.request_address().is_some_and(|word| {
            self.counting.kernel.write(pid, pointer, &word.to_le_bytes()).is_ok()
        });
        if !is_given && let Some(word) = counters.request_word.take() {
            counters.arena.borrow_mut().give_back_word(word);
        }
        if !is_given
            && self.counting.modules.is_choosy()
            && self.counting.kernel.registers(pid).is_some()
        {
            let sentence = "Libraries that a forked process opened were not counted, as it is not dumpable, \
                            or as its program has over 1,000 processes.";
            self.counting.doubts.add(sentence.into());
        }
    }

    pub fn on_stop<S>(&mut self, tracer: &mut Tracer<S>, tid: Tid) {
        let Some(pid) = tracer.threads.get_mut(tid).map(|thread| thread.pid) else { return };
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let waits_in_hook = |Hooked { loader, stubs, .. }: &Hooked| {
            let registers = self.counting.kernel.registers(tid);
            registers.is_some_and(|at| {
                loader.hook.waits_at(at.position().pc.wrapping_sub(stubs.addresses.start))
            })
        };
        let is_interrupted = tracer.threads[tid].stop() == Some(Stop::Interrupt);
        if let Some(owner) = process.memory_owner
            && is_interrupted
            && process.hook.as_ref().is_some_and(waits_in_hook)
        {
            return self.give_up_for_child(owner);
        }
        if is_interrupted
            && process.counters.as_ref().is_some_and(|counters| counters.is_requested())
            && process.has_wanted()
            && process.hook.as_ref().is_some_and(waits_in_hook)
        {
            self.counting.prepare(tracer, process, tid);
            self.counting.equip(tracer, process, tid);
            if !process.has_wanted() {
                Self::go_on(&mut self.counting, tracer, process, pid);
            }
            self.last_request = self.counting.kernel.now();
        }
        self.counting.equip(tracer, process, tid);
        match tracer.threads[tid].stop() {
            Some(Stop::Signal(signal)) => self.counting.on_signal(tracer, process, tid, signal),
            Some(Stop::Syscall) => self.counting.follow_handler(tracer, process, tid),
            Some(Stop::Exiting) if process.counters.is_some() => {
                self.counting.send_running_calls(tracer, process, tid);
                if tid == pid {
                    self.counting.check_at_exit(tracer, process, pid);
                }
            }
            _ => {}
        }
    }

    /// A child has opened a library in the memory of its `parent`, which may be unable to stop.
    fn give_up_for_child(&mut self, parent: Tid) {
        if let Some(process) = self.processes.get_mut(&parent).filter(|at| at.has_wanted()) {
            process.give_up_pending();
            let sentence =
                "A library was not counted, as a child opened it in its parent's memory.";
            self.counting.doubts.add(sentence.into());
        }
    }

    /// `is_last` says that no thread of the process is traced any more.
    pub fn on_end(&mut self, thread: &ProbedThread, pid: Tid, is_last: bool) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        if let Some(slot) = thread.slot {
            self.counting.stop_timers(process, pid, slot);
            process.counters.iter_mut().for_each(|counters| counters.make_idle(slot));
        }
        if is_last && !process.has_escaped {
            self.end_process(pid);
        }
    }

    /// A thread of the process is no longer traced. It keeps its slot, and so does all that it starts.
    pub fn on_escape(&mut self, pid: Tid) {
        let Some(process) = self.processes.get_mut(&pid).filter(|at| at.counters.is_some()) else {
            return;
        };
        (process.has_escaped, process.has_fixed_slots) = (true, true);
        self.counting.doubts.add(
            "A thread that was no longer traced may have made calls that were not counted.".into(),
        );
    }

    /// The process has ended, or soprof has left it.
    pub fn end_process(&mut self, pid: Tid) {
        let (Some(mut process), counting) = (self.processes.remove(&pid), &mut self.counting)
        else {
            return;
        };
        counting.harvest.read(&mut process, &counting.modules.counted);
        counting.read_slow_calls(&mut process, pid, false);
        counting
            .timers
            .iter_mut()
            .for_each(|timers| timers.end_process(&process, &counting.modules.timed));
    }

    fn poll_timers<S>(&mut self, tracer: &mut Tracer<S>) {
        let Some(timers) = &self.counting.timers else { return };
        if self.counting.kernel.now() >= timers.next_reading {
            self.counting.read_timers(self.processes.iter_mut());
        }
        let counters = self.processes.values().filter_map(|process| process.counters.as_ref());
        if counters.filter(|counters| counters.arena.borrow().take_doorbell()).count() > 0 {
            for (&pid, process) in &mut self.processes {
                self.counting.answer_probes(tracer, process, pid);
            }
            self.last_request = self.counting.kernel.now();
        }
    }

    /// Serves the loader hooks and the timing probes that wait.
    pub fn poll<S>(&mut self, tracer: &mut Tracer<S>) {
        self.poll_timers(tracer);
        for (&pid, process) in &mut self.processes {
            if process.counters.as_ref().is_some_and(|counters| counters.is_requested()) {
                if !process.has_wanted() && !process.has_prepared() {
                    self.counting.on_loader_event(tracer, process, pid);
                }
                if self.counting.refusal.is_some() {
                    return self.counting.kernel.kill(pid);
                }
                Self::go_on(&mut self.counting, tracer, process, pid);
                self.last_request = self.counting.kernel.now();
            }
        }
        // A process without a word of its own asks in its parent's name.
        for (&pid, process) in &self.processes {
            let Some(counters) = process.counters.as_ref().filter(|at| at.request_word.is_none())
            else {
                continue;
            };
            counters.arena.borrow().clear_free_words();
            let owner = process.memory_owner.and_then(|owner| self.processes.get(&owner));
            if owner.is_some_and(Process::has_wanted) {
                tracer.threads.tids_in(pid).into_iter().for_each(|tid| tracer.interrupt(tid));
            }
        }
    }

    /// Takes the next step for a process whose hook waits, and lets that go on after the last.
    fn go_on<S>(counting: &mut Counting, tracer: &mut Tracer<S>, process: &mut Process, pid: Tid) {
        if process.has_escaped {
            // The thread in the hook may be one that cannot be stopped.
            process.give_up_pending();
        } else if process.has_wanted() {
            // The thread in the hook spins, so it is one of those that are runnable.
            let threads = tracer.threads.tids_in(pid);
            let is_runnable = |&tid: &Tid| {
                threads.len() == 1
                    || counting.kernel.run_state(tid).is_some_and(|at| at.0 == RunState::Runnable)
            };
            return threads
                .iter()
                .copied()
                .filter(is_runnable)
                .for_each(|tid| tracer.interrupt(tid));
        } else if process.has_prepared() && !counting.commit(tracer, process, pid) {
            return;
        }
        process.counters.iter().for_each(|counters| counters.answer());
    }

    /// Returns when [`Self::poll`] is due, unless nothing can wait.
    pub fn next_poll(&self) -> Option<u64> {
        let now = self.counting.kernel.now();
        let pause = ((now - self.last_request) / PART_OF_QUIET_TIME).min(LONGEST_PAUSE_NANOSECONDS);
        self.processes
            .values()
            .any(|at| {
                (at.hook.is_some() || self.counting.timers.is_some()) && at.counters.is_some()
            })
            .then_some(now + pause)
    }
}
