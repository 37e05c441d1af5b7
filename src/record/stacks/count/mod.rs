//! Counts calls in a traced program. It changes each chosen object as soon as that is mapped, and
//! gives each thread counters of its own.

mod arena;
mod harvest;
mod loading;
mod modules;
mod process;
mod remote;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::mem::take;
use std::os::unix::fs::FileExt;

use nix::libc::{self, user_regs_struct};
use rustc_hash::FxHashMap;

use super::kernel;
use super::trace::{Client, Origin, Status, Tracee, sanitizer};
use crate::capture::{Counts, Event, EventKind};
use crate::error::without_number;
use crate::model::Coverage;
use crate::patch::HOOK_SIGNAL;
use arena::{Arena, SHARED, Slot};
use harvest::Harvest;
use loading::Occasion;
use modules::Modules;
use process::Process;

const CODE_SEGMENT_64: u64 = 0x33;
const RETURN: u8 = 0xc3;

struct Thread {
    pid: u32,
    slot: Option<Slot>,
}

pub struct Counter {
    arena: Arena,
    modules: Modules,
    processes: FxHashMap<u32, Process>,
    threads: FxHashMap<Tracee, Thread>,
    harvest: Harvest,
    events: Vec<Event>,
    is_partial: bool,
    has_leak_sanitizer: bool,
    failures: BTreeSet<String>,
}

impl Counter {
    /// With no `libraries`, it takes those of the user's own that a program is linked with. An error
    /// says why nothing can be counted.
    pub fn new(libraries: &[OsString]) -> Result<Self, String> {
        let arena = Arena::new().map_err(|error| {
            format!("there is no room for counters: {}", without_number(&error))
        })?;
        Ok(Self {
            arena,
            modules: Modules::new(libraries),
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            harvest: Harvest::default(),
            events: Vec::new(),
            is_partial: false,
            has_leak_sanitizer: false,
            failures: BTreeSet::new(),
        })
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        take(&mut self.events)
    }

    /// Adds an event with all the counts so far.
    pub fn report(&mut self) {
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            self.read_counters(pid);
        }
        let plans = &self.modules.counted;
        let coverage = Coverage {
            objects: plans.iter().map(|counted| counted.module).collect(),
            is_partial: self.is_partial,
            failures: self.failures.iter().cloned().collect(),
        };
        if coverage != Coverage::default() {
            let skipped = plans.iter().flat_map(|counted| counted.skipped()).collect();
            let counts = Counts { arcs: self.harvest.arcs(plans), skipped, coverage };
            self.tell(0, EventKind::Counts(Box::new(counts)));
        }
    }

    /// Returns what the user should hear.
    pub fn finish(&mut self) -> Vec<String> {
        // Processes that run on must not go on signalling themselves.
        for (pid, process) in &self.processes {
            if let Some((_, room)) = process.hook
                && let Ok(memory) = File::options().write(true).open(format!("/proc/{pid}/mem"))
            {
                let _ = memory.write_all_at(&[RETURN], room);
            }
        }
        self.failures.extend(self.modules.misses());
        self.report();
        let is_idle = self.modules.counted.is_empty() && self.failures.is_empty();
        let hint = "No calls were counted, as the command links no library of your own. To count \
                    those of any library, plugin or program, name it with --library.";
        let remarks = [(self.has_leak_sanitizer, sanitizer::REMARK), (is_idle, hint)];
        remarks.into_iter().filter(|remark| remark.0).map(|remark| remark.1.into()).collect()
    }

    fn tell(&mut self, pid: u32, kind: EventKind) {
        self.events.push(Event { time: kernel::now(), pid, tid: pid, kind });
    }

    fn read_counters(&mut self, pid: u32) {
        let threads = self.threads.values().filter(|thread| thread.pid == pid);
        for slot in threads.filter_map(|thread| thread.slot) {
            self.harvest.read(&self.arena, slot, &self.processes[&pid], &self.modules.counted);
        }
    }

    /// Returns the value for its GS base.
    fn give_slot(&mut self, tracee: Tracee, process: &Process) -> Option<u64> {
        let (view, thread) = (process.arena?, self.threads.get_mut(&tracee)?);
        let slot = *thread.slot.insert(self.arena.take(view));
        if slot == SHARED {
            self.is_partial = true;
            let failure = "Some threads had to share counters, so any count may be too low. Run \
                           fewer at once, or raise `ulimit -v` and `ulimit -f`.";
            self.failures.insert(failure.into());
        }
        Some(view.address_of(slot))
    }
}

impl Client for Counter {
    fn started(&mut self, tracee: Tracee, pid: u32, origin: Origin) {
        if let Origin::Exec { former } = origin {
            self.ended(former);
        }
        self.threads.insert(tracee, Thread { pid, slot: None });
        let Origin::Spawned { parent_pid } = origin else {
            self.processes.insert(pid, Process { threads: 1, ..Process::default() });
            // Until `execve` has returned, the thread can make no other system call.
            if remote::to_system_call(tracee).is_some_and(|at| at.cs == CODE_SEGMENT_64) {
                self.look(tracee, pid, Occasion::Start);
            }
            return;
        };
        let mut process = self.processes.remove(&pid).unwrap_or_else(|| {
            let parent = self.processes.get(&parent_pid).cloned().unwrap_or_default();
            parent.stubs().for_each(|stubs| self.tell(pid, EventKind::Stubs(stubs.clone())));
            Process { threads: 0, ..parent }
        });
        process.threads += 1;
        if let Some((gs_base, registers)) = self.give_slot(tracee, &process).zip(tracee.registers())
        {
            tracee.set_registers(user_regs_struct { gs_base, ..registers });
        }
        self.processes.insert(pid, process);
    }

    fn signalled(&mut self, tracee: Tracee, signal: i32) -> i32 {
        let (Some(&Thread { pid, .. }), Some(at)) = (self.threads.get(&tracee), tracee.registers())
        else {
            return signal;
        };
        let process = &self.processes[&pid];
        let is_in_stubs = |pc| process.stubs().any(|stubs| stubs.contains(pc));
        if process.hook.as_ref().is_some_and(|(hook, _)| hook.addresses.contains(&at.rip)) {
            if signal == HOOK_SIGNAL && at.orig_rax == libc::SYS_tgkill as u64 {
                self.look(tracee, pid, Occasion::Hook);
                return 0;
            }
        } else if is_in_stubs(at.rip)
            && Status::read(tracee.0).is_some_and(|it| it.has_handler(signal))
        {
            return remote::step_out(tracee, signal, is_in_stubs);
        }
        signal
    }

    fn ended(&mut self, tracee: Tracee) {
        let Some(Thread { pid, slot }) = self.threads.remove(&tracee) else { return };
        let process = self.processes.get_mut(&pid).expect("it had a thread");
        if let Some(slot) = slot {
            self.harvest.read(&self.arena, slot, process, &self.modules.counted);
            if self.arena.give_back(slot) {
                self.harvest.forget(slot);
            }
        }
        process.threads -= 1;
        if process.threads == 0 {
            self.processes.remove(&pid);
        }
    }
}
