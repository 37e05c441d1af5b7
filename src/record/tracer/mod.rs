//! Follows a program's threads and processes with ptrace, and keeps that from showing: signals, job
//! control and system calls work as they do without it.
//!
//! The tracer measures nothing. It turns the kernel's stops into [`Event`]s, which its owner takes
//! from [`Tracer::poll`]. A thread stays stopped until the owner calls [`Tracer::resume`].

mod gadget;
mod holding;
mod remote;
mod restart;
mod storm;
pub mod syscall;
#[cfg(test)]
mod tests;
mod threads;
mod transfers;
mod wait;

use std::collections::BTreeSet;
use std::io;
use std::mem::take;

use nix::errno::Errno;

use super::kernel::{Kernel, Resume, Stop, Tid, TraceOptions};
use super::request::Exit;
use gadget::Gadgets;
pub use holding::Held;
pub use remote::Remote;
use restart::Context;
use syscall::Syscall;
pub use threads::{Thread, Threads};

/// Stops that are this close together are a burst, and the next is expected as soon.
const BURST_NANOSECONDS: u64 = 300_000;

pub enum Event<S, P> {
    Started {
        tid: Tid,
        origin: Origin,
    },
    /// The thread has become a new program. The other threads of its process have ended, and it has
    /// taken the leader's ID. A [`Self::Stopped`] follows.
    Exec {
        tid: Tid,
    },
    /// The thread waits for [`Tracer::resume`].
    Stopped {
        tid: Tid,
        stop: Stop,
    },
    /// The thread has left the table.
    Ended {
        tid: Tid,
        thread: Box<Thread<S, P>>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// The thread was running before we attached, and is not stopped. The first one need not be the
    /// leader, which may have ended.
    Found { is_first: bool },
    /// A thread of this process has made it. It has not run yet, and a [`Event::Stopped`] follows.
    Spawned { parent_pid: Tid },
}

pub struct Tracer<'k, S, P> {
    pub kernel: &'k dyn Kernel,
    pub threads: Threads<S, P>,
    /// The process that is recorded. All others are its descendants.
    root: Tid,
    /// The events of the stop that is being looked at.
    events: Vec<Event<S, P>>,
    exit: Option<Exit>,
    gadgets: Gadgets,
    /// When job control stopped the root, if it is still stopped.
    group_stop_time: Option<u64>,
    /// When the program caused its last two stops, the later one first.
    last_stops: [u64; 2],
    remarks: BTreeSet<String>,
    /// Sentences on how tracing has changed what the program did.
    pub interference: BTreeSet<String>,
}

impl<'k, S: Default, P: Default> Tracer<'k, S, P> {
    /// It traces nothing yet.
    pub fn new(kernel: &'k dyn Kernel, root: Tid) -> Self {
        let (threads, events, gadgets, remarks, interference) = Default::default();
        Self {
            kernel,
            threads,
            root,
            events,
            exit: None,
            gadgets,
            group_stop_time: None,
            last_stops: [0; 2],
            remarks,
            interference,
        }
    }

    /// Traces soprof's child before that executes the command. Its first event is [`Event::Exec`].
    pub fn of_child(kernel: &'k dyn Kernel, pid: Tid) -> Result<Self, Errno> {
        kernel.seize(pid)?;
        let mut tracer = Self::new(kernel, pid);
        tracer.threads.insert(pid, Thread { pid, ..Thread::default() });
        Ok(tracer)
    }

    pub fn attach(kernel: &'k dyn Kernel, pid: Tid) -> Result<(Self, Vec<Event<S, P>>), Errno> {
        let mut tracer = Self::new(kernel, pid);
        tracer.attach_to(pid).map(|found| (tracer, found))
    }

    /// Traces all threads of a process that is running, and returns an [`Event::Started`] for each.
    pub fn attach_to(&mut self, pid: Tid) -> Result<Vec<Event<S, P>>, Errno> {
        let mut refusal = Errno::ESRCH;
        // A thread can start another before it is traced, so look until none is new.
        loop {
            let known = self.threads.count_in(pid);
            for tid in self.kernel.threads_of(pid) {
                let origin = Origin::Found { is_first: self.threads.count_in(pid) == 0 };
                match self.kernel.seize(tid) {
                    Ok(()) => self.add(tid, pid, origin),
                    Err(errno) => refusal = errno,
                }
            }
            match self.threads.count_in(pid) {
                0 => return Err(refusal),
                all if all == known => return Ok(take(&mut self.events)),
                _ => {}
            }
        }
    }

    /// Returns how the root has ended, if it has ended while it was traced.
    pub fn exit(&self) -> Option<Exit> {
        self.exit
    }

    /// Whether the root's leader is traced. It is not if it was let go, or had ended before we attached.
    pub fn has_root(&self) -> bool {
        self.threads.contains(self.root)
    }

    /// Returns for how long job control has kept the root stopped.
    pub fn time_in_group_stop(&self) -> Option<u64> {
        self.group_stop_time.map(|since| self.kernel.now() - since)
    }

    /// Returns the events of the next stop, which end with its [`Event::Stopped`], or `None` if no
    /// thread has stopped. It waits only for a new thread's first stop.
    pub fn poll(&mut self) -> Option<Vec<Event<S, P>>> {
        let (tid, stop) = wait::next_stop(self.kernel, None, |_| false)?;
        self.on_stop(tid, stop);
        if !matches!(stop, Stop::Interrupt | Stop::Syscall) {
            self.last_stops = [self.kernel.now(), self.last_stops[0]];
        }
        Some(take(&mut self.events))
    }

    /// Whether the program is in a burst of stops. Falling asleep and waking then takes longer than
    /// waiting for the next: it makes a loop of signals twice as slow.
    pub fn is_in_burst(&self) -> bool {
        let [last, before] = self.last_stops;
        (self.kernel.now() - last).max(last - before) < BURST_NANOSECONDS
    }

    fn on_stop(&mut self, tid: Tid, stop: Stop) {
        match stop {
            Stop::Exited(status) => return self.on_exit(tid, status),
            Stop::Exec => self.on_exec(tid),
            // A new thread may stop before or after the one that made it.
            _ if !self.threads.contains(tid) => self.adopt(tid, None),
            _ => {}
        }
        let pid = self.threads[tid].pid;
        // The child comes first, while its parent cannot yet change or end.
        if stop == Stop::Clone
            && let Some(child) = self.kernel.event_tid(tid).filter(|&at| !self.threads.contains(at))
            && let Some(first_stop) = wait::await_stop(self.kernel, child)
        {
            self.adopt(child, Some(pid));
            self.on_stop(child, first_stop);
        }
        if pid == self.root {
            self.group_stop_time = (stop == Stop::Group).then(|| self.kernel.now());
        }
        self.threads[tid].stop = Some(stop);
        self.events.push(Event::Stopped { tid, stop });
    }

    fn add(&mut self, tid: Tid, pid: Tid, origin: Origin) {
        self.threads.insert(tid, Thread { pid, ..Thread::default() });
        self.events.push(Event::Started { tid, origin });
    }

    fn adopt(&mut self, tid: Tid, parent_pid: Option<Tid>) {
        let likely_pid = parent_pid.unwrap_or(self.root);
        let (pid, parent_pid) = match parent_pid {
            _ if self.kernel.has_thread(likely_pid, tid) => (likely_pid, likely_pid),
            Some(parent_pid) if self.kernel.has_thread(tid, tid) => (tid, parent_pid),
            _ => {
                let status = self.kernel.status(tid);
                let pid = status.map_or(tid, |status| status.pid);
                let of_status = status.filter(|_| pid == tid).map(|status| status.parent);
                (pid, parent_pid.or(of_status).unwrap_or(pid))
            }
        };
        self.add(tid, pid, Origin::Spawned { parent_pid });
    }

    fn end(&mut self, tid: Tid) {
        let Some(thread) = self.threads.remove(tid) else { return };
        if self.threads.count_in(thread.pid) == 0 {
            self.gadgets.forget(thread.pid);
        }
        self.events.push(Event::Ended { tid, thread: Box::new(thread) });
    }

    fn on_exit(&mut self, tid: Tid, status: Exit) {
        self.end(tid);
        if tid == self.root {
            self.exit.get_or_insert(status);
        }
        self.events.push(Event::Stopped { tid, stop: Stop::Exited(status) });
    }

    /// Whichever thread called `execve` now has the leader's ID. The kernel never reports the old
    /// leader's end.
    fn on_exec(&mut self, pid: Tid) {
        self.kernel.acknowledge_exec(pid);
        let former = self.kernel.event_tid(pid).unwrap_or(pid);
        self.gadgets.forget(pid);
        let Thread { sampling, probes, options, .. } =
            self.threads.remove(former).unwrap_or_default();
        if self.threads.count_in(pid) > 0 {
            self.threads.tids_in(pid).into_iter().for_each(|tid| self.end(tid));
        }
        self.threads.insert(pid, Thread { pid, sampling, probes, options, ..Thread::default() });
        self.events.push(Event::Exec { tid: pid });
        if self.kernel.runs_set_id_program(pid) {
            self.remarks.insert(format!(
                "{} is set-ID, and does not get its privileges while soprof traces it.",
                self.kernel.program(pid).unwrap_or("A program".into()).display()
            ));
        }
    }
}

impl<'k, S, P> Tracer<'k, S, P> {
    /// Asks a thread to stop. The request is used up by its next stop, of whatever kind.
    pub fn interrupt(&mut self, tid: Tid) {
        if self
            .threads
            .get_mut(tid)
            .is_some_and(|thread| !std::mem::replace(&mut thread.is_interrupt_due, true))
        {
            self.kernel.interrupt(tid);
        }
    }

    /// Lets a stopped thread go on as it would have without us. One that has ended is passed on to
    /// its parent, and only then vanishes from `/proc`.
    ///
    /// A thread in a storm of signals is let go. It then leaves the table, and is returned.
    pub fn resume(&mut self, tid: Tid) -> Option<Thread<S, P>> {
        let Self { kernel, threads, gadgets, interference, .. } = self;
        let Some(thread) = threads.get_mut(tid) else {
            kernel.reap(tid);
            return None;
        };
        let (pid, stop) =
            (thread.pid, thread.stop.take().expect("only a stopped thread is resumed"));
        let was_interrupted = take(&mut thread.is_interrupt_due);
        // A syscall stop uses up an interrupt that may have cut the call short. The restart acts
        // only at an interrupt's own stop, so ask again.
        if stop == Stop::Syscall && was_interrupted {
            thread.is_interrupt_due = true;
            kernel.interrupt(tid);
        }
        let mut context = Context {
            kernel: *kernel,
            tid,
            was_interrupted,
            gadget: &mut || gadgets.get(*kernel, pid, tid).ok(),
            report: &mut |sentence| interference.extend([sentence]),
        };
        let follows_syscalls = thread.restart.on_stop(&mut context, stop);
        let signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
        let is_in_syscall = || Syscall::of(*kernel, tid).is_some();
        let how = match stop {
            Stop::Group => Resume::Listen,
            _ if follows_syscalls => Resume::UntilSyscall,
            Stop::Signal(_) if thread.signal_rate.is_storm(*kernel, pid, tid, is_in_syscall) => {
                Resume::Detach
            }
            _ if thread.follows_syscalls => Resume::UntilSyscall,
            _ => Resume::Continue,
        };
        kernel.resume(tid, how, signal);
        if how != Resume::Detach {
            return None;
        }
        interference.insert(format!(
            "A thread got signals faster than it can take them while it is traced, at most {} a \
             second, so soprof stopped tracing it and what it starts.",
            storm::MAX_SIGNALS_A_SECOND
        ));
        threads.remove(tid)
    }

    /// Keeps a thread that has stopped for a signal from taking it.
    pub fn suppress_signal(&mut self, tid: Tid) {
        self.threads[tid].stop = Some(Stop::Interrupt);
    }

    /// Chooses whether a stopped thread makes a [`Stop::Exiting`]. A new one does as its parent does.
    pub fn set_stop_at_exit(&mut self, tid: Tid, stops_at_exit: bool) {
        self.threads[tid].options = TraceOptions { stops_at_exit, ..TraceOptions::default() };
        self.kernel.set_options(tid, self.threads[tid].options);
    }

    /// Prepares to make system calls in a stopped thread.
    pub fn remote(&mut self, tid: Tid) -> io::Result<Remote<'_>> {
        let thread = &mut self.threads[tid];
        let gadget = self.gadgets.get(self.kernel, thread.pid, tid)?;
        Remote::new(self.kernel, tid, &mut thread.stop, thread.options, gadget)
    }

    /// Runs a thread from its [`Event::Exec`] to the end of `execve`, before which it can make no
    /// other system call.
    pub fn finish_exec(&mut self, tid: Tid) -> io::Result<()> {
        remote::run_to_syscall_stop(self.kernel, tid, &mut self.threads[tid].stop).map(drop)
    }

    /// Whether no system call is waiting to be mended. The kernel lets go of all that a thread traces
    /// when that thread ends.
    pub fn can_detach(&self) -> bool {
        !self
            .threads
            .iter()
            .any(|(_, thread)| thread.is_interrupt_due || thread.restart.awaits_stop())
    }

    /// Takes soprof's code out of the processes. A thread that is finishing a transfer needs it, and
    /// goes on by itself.
    pub fn clean_up(&mut self) {
        let is_in_use =
            |pid| self.threads.iter().any(|(_, at)| at.pid == pid && at.restart.uses_gadget());
        self.gadgets.remove_all(self.kernel, is_in_use);
    }

    /// Returns what the user should hear.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        self.remarks.iter().cloned()
    }
}
