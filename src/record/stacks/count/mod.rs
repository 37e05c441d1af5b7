//! Counts calls in a traced program. It changes each chosen object as soon as that is mapped, and
//! gives each thread counters of its own.

mod arena;
mod harvest;
mod modules;
mod process;
mod remote;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::mem::take;
use std::os::unix::fs::FileExt;
use std::{io, process::id as own_pid};

use nix::libc::{self, user_regs_struct};
use rustc_hash::FxHashMap;

use super::kernel;
use super::trace::{Client, Origin, Status, Tracee};
use crate::capture::{Counts, Event, EventKind};
use crate::error::without_number;
use crate::model::Coverage;
use crate::patch::HOOK_SIGNAL;
use crate::paths::file_name;
use arena::{Arena, SHARED, Slot};
use harvest::Harvest;
use modules::Modules;
use process::{Layout, Loaded, Process};
use remote::Remote;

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
            self.tell(own_pid(), EventKind::Counts(Box::new(counts)));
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
        let unseen = self.modules.never_seen();
        self.failures.extend(unseen.map(|name| format!("The command never loaded {name}.")));
        self.report();
        let is_idle = self.modules.counted.is_empty() && self.failures.is_empty();
        let hint = "No calls were counted, as the command links no library of your own. To count \
                    those of any library, plugin or program, name it with --library.";
        Vec::from_iter(is_idle.then(|| hint.into()))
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

    /// Brings a process up to date with what it has loaded. Its thread is at the program's start, or
    /// in our hook.
    fn look(&mut self, tracee: Tracee, pid: u32, is_start: bool) {
        let mut layout = Layout::read(tracee.0);
        let is_gone =
            |loaded: &Loaded| !layout.code.iter().any(|code| code.is_within(&loaded.code));
        if self.processes[&pid].loaded.iter().any(is_gone) {
            self.read_counters(pid);
        }
        let mut process = self.processes.remove(&pid).expect("it has a thread");
        let gone: Vec<_> = process.loaded.extract_if(.., |loaded| is_gone(loaded)).collect();
        let program = is_start.then(|| fs::read_link(format!("/proc/{pid}/exe")).ok()).flatten();
        let (is_linking, mut wanted, mut hook) =
            (!is_start && !process.is_linked, Vec::new(), None);
        for code in layout.code.clone() {
            if process.loaded.iter().any(|known| code.is_within(&known.code)) {
                continue;
            }
            let (module, is_new) = self.modules.identify(tracee.0, &code);
            if is_new {
                self.tell(pid, EventKind::Module(code.clone()));
            }
            // ld.so can be the program too.
            if is_start
                && (program.as_ref() != Some(&code.path)
                    || file_name(&code.path).starts_with("ld-"))
            {
                hook = hook.or(self.modules.room_for_hook(module, tracee.0, &code));
            }
            // An object with several segments of code is changed once.
            let is_again = wanted.last().is_some_and(|&at: &usize| {
                let last = &process.loaded[at];
                last.module == module && last.code.offset < code.offset
            });
            if self.modules.is_wanted(module, is_linking) && !is_again {
                wanted.push(process.loaded.len());
            }
            process.is_linked |= is_linking;
            process.loaded.push(Loaded { code, module, stubs: None });
        }
        let gone =
            Vec::from_iter(gone.into_iter().filter_map(|loaded| Some(loaded.stubs?.addresses)));
        if hook.is_some() || !wanted.is_empty() || !gone.is_empty() {
            let changed = Remote::new(tracee, layout.vdso).and_then(|mut remote| {
                for stubs in gone {
                    self.tell(pid, EventKind::StubsGone(stubs.start));
                    remote.call(libc::SYS_munmap, [stubs.start, stubs.end - stubs.start])?;
                }
                self.prepare(
                    &mut remote,
                    (tracee, pid),
                    &mut process,
                    &mut layout,
                    hook,
                    !wanted.is_empty(),
                )?;
                for index in wanted {
                    self.install(&remote, (tracee, pid), &mut layout, &mut process.loaded[index]);
                }
                Ok(())
            });
            if let Err(error) = changed {
                self.fail(tracee, "a process", &error);
            }
        }
        process.loaded.sort_by_key(|loaded| loaded.code.addresses.start);
        self.processes.insert(pid, process);
    }

    /// A process needs its counters before it has a second thread, if it may ever load what is wanted.
    fn prepare(
        &mut self,
        remote: &mut Remote,
        (tracee, pid): (Tracee, u32),
        process: &mut Process,
        layout: &mut Layout,
        hook: Option<u64>,
        has_wanted: bool,
    ) -> io::Result<()> {
        if Status::read(tracee.0).is_some_and(|status| status.has_shadow_stack()) {
            return Err(io::Error::other("it has a shadow stack"));
        }
        if process.arena.is_none() && (has_wanted || self.modules.has_names()) {
            if process.threads > 1 {
                return Err(io::Error::other(
                    "it had started threads; name the library with --library",
                ));
            }
            process.arena = Some(self.arena.map(remote, pid, layout.vdso.unwrap_or(0))?);
            remote.registers.gs_base = self.give_slot(tracee, process).unwrap_or(0);
        }
        if let Some(room) = hook {
            let stubs = process::install_hook(remote, layout, room)?;
            self.tell(pid, EventKind::Stubs(stubs.clone()));
            process.hook = Some((stubs, room));
        }
        Ok(())
    }

    fn install(
        &mut self,
        remote: &Remote,
        (tracee, pid): (Tracee, u32),
        layout: &mut Layout,
        loaded: &mut Loaded,
    ) {
        let name = file_name(&loaded.code.path);
        match self.modules.plan(loaded.module, tracee.0, &loaded.code) {
            Ok(counted) => match process::install(remote, layout, &counted, &loaded.code) {
                Ok(stubs) => self.tell(pid, EventKind::Stubs(loaded.stubs.insert(stubs).clone())),
                Err(error) => self.fail(tracee, &name, &error),
            },
            Err(cause) => drop(self.failures.insert(format!("{name} was not counted: {cause}."))),
        }
    }

    fn fail(&mut self, tracee: Tracee, what: &str, error: &io::Error) {
        // One that was killed meanwhile makes no more calls.
        if tracee.registers().is_some() {
            self.is_partial = true;
            self.failures.insert(format!(
                "Calls in {what} were not counted, as its code could not be changed: {}.",
                without_number(error)
            ));
        }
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
                self.look(tracee, pid, true);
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
                self.look(tracee, pid, false);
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
