//! Puts the probes into a process that was running already, and takes them out again.

use std::io;

use nix::libc;

use super::code;
use super::counters::Counters;
use super::layout::Layout;
use super::process::{Linking, Loaded, Process, State};
use super::signal_frames::FrameSearch;
use super::state::{Counting, Tracer};
use crate::error::{Error, Result};
use crate::record::kernel::Tid;
use crate::record::tracer::Held;
use crate::unwind::EventKind;

impl Counting<'_> {
    /// Makes all plans while the threads still run.
    pub(super) fn plan_attach<S>(
        &mut self,
        tracer: &Tracer<S>,
        pid: Tid,
    ) -> Result<(Process, FrameSearch)> {
        let mut process = Process {
            linking: Linking::Done,
            is_being_joined: true,
            has_had_threads: true,
            ..Process::default()
        };
        let refused = |cause: &dyn std::fmt::Display| Error::new(format!("--pid {pid}: {cause}"));
        let unreadable = |error: io::Error| refused(&format!("its maps cannot be read: {error}"));
        let (tid, _) = self.read_changes(tracer, &process, pid).map_err(unreadable)?;
        let layout = Layout::read(self.kernel, tid).map_err(unreadable)?;
        if !layout.arenas.is_empty() {
            return Err(refused(
                &"it still has the probes of an earlier soprof, which could not take them out",
            )
            .advise(
                "They do no harm, and --pid alone still works. To count or time calls, restart it.",
            ));
        }
        self.take_in(&mut process, pid, tid, &layout);
        let miss = self
            .modules
            .misses("The process has not loaded")
            .chain(self.modules.timed.misses())
            .next();
        let way_out =
            "Name what it has loaded by now. `soprof run --pid` alone shows what it runs.";
        if let Some(error) = self.refusal.take().or(miss.map(|miss| refused(&miss).advise(way_out)))
        {
            return Err(error);
        }
        self.plan_tail_calls(&process, tid);
        for Loaded { code, module, state } in &process.loaded {
            self.modules.loader(*module, self.kernel, tid, code);
            if let State::Wanted = state {
                let _ = self.modules.plan(*module, self.kernel, tid, code);
            }
        }
        Ok((process, FrameSearch::new(tid, layout)))
    }

    /// Fails with [`io::ErrorKind::Interrupted`] if it should be tried again, from where it has come to.
    pub(super) fn join<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        pid: Tid,
    ) -> io::Result<()> {
        let held = tracer.hold(pid).ok_or(io::ErrorKind::Interrupted)?;
        let (tid, layout) = (held.caller, Layout::read(self.kernel, held.caller)?);
        if !self.kernel.registers(tid).is_some_and(|registers| registers.is_64_bit()) {
            return Err(io::Error::other("it is a 32-bit program"));
        } else if held.threads.iter().any(|&tid| self.has_own_gs(process, tid)) {
            return Err(io::Error::other("it uses the GS register itself"));
        }
        self.note_closed(process, pid, tid, &layout);
        self.take_in(process, pid, tid, &layout);
        for &tid in &held.threads {
            tracer.threads[tid].probes.stack = Some(self.stack_of(tid, &layout));
            tracer.set_stop_at_exit(tid, tid == pid || self.timers.is_some());
        }
        if process.counters.is_none() {
            process
                .set_counters(Counters::create(&mut tracer.remote(tid)?, self.timers.is_some())?);
        }
        self.prepare(tracer, process, tid);
        held.threads.iter().for_each(|&tid| self.equip(tracer, process, tid));
        if process.has_wanted() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let loader = process.loaded.iter().find_map(|Loaded { code, module, .. }| {
            Some((self.modules.loader(*module, self.kernel, tid, code)?.ok()?, code.clone()))
        });
        if let Some((loader, code)) = loader {
            // The stubs have taken some of the free places.
            let layout = Layout::read(self.kernel, tid)?;
            self.install_hook(&mut tracer.remote(tid)?, process, pid, &layout, loader, &code)?;
        }
        self.commit_held(tracer, process, &held);
        process.is_being_joined = false;
        Ok(())
    }

    /// Fails as [`Self::join`] does.
    pub(super) fn leave<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        pid: Tid,
    ) -> io::Result<()> {
        if process.has_escaped || process.has_fixed_slots {
            return Err(io::Error::other("it has a thread that cannot be stopped"));
        }
        let held = tracer
            .hold(pid)
            .filter(|_| process.memory_owner.is_none())
            .ok_or(io::ErrorKind::Interrupted)?;
        let tid = held.caller;
        if !std::mem::replace(&mut process.is_being_left, true) {
            let layout = Layout::read(self.kernel, tid)?;
            self.note_closed(process, pid, tid, &layout);
            self.check_patches(process, tid);
        }
        process.give_up_pending();
        process.has_handler_in_stubs |= self.has_transfer_in_stubs(tracer, process, &held);
        for index in 0..process.loaded.len() {
            if let State::Counted(installed) = process.loaded[index].state.clone() {
                self.remove_probes(tracer, process, &held, &installed)
                    .then_some(())
                    .ok_or(io::ErrorKind::Interrupted)?;
                process.loaded[index].state = State::Uncounted;
            }
        }
        self.remove_hook(process, pid, &held);
        held.threads.iter().for_each(|&tid| _ = self.send_running_calls(tracer, process, tid));
        // Nothing leads to the stubs now, but a handler may yet return there.
        if process.has_handler_in_stubs {
            return Ok(());
        }
        for &tid in &held.threads {
            tracer.threads[tid].probes.borrows_slot = true;
            if !self.has_own_gs(process, tid) {
                self.kernel.set_gs_base(tid, 0);
            }
        }
        process.mappings.extend(process.counters.iter_mut().flat_map(Counters::take_mappings));
        let mut remote = tracer.remote(tid)?;
        while let Some(mapping) = process.mappings.last() {
            remote.syscall(libc::SYS_munmap, &[mapping.start, mapping.end - mapping.start])?;
            process.mappings.pop();
        }
        Ok(())
    }

    /// The function that the hook replaces is empty, so a thread in the hook goes to its start.
    fn remove_hook(&mut self, process: &mut Process, pid: Tid, held: &Held) {
        let Some(hook) = process.hook.clone() else { return };
        let (stubs, function) = (&hook.stubs, hook.loader.function.wrapping_add(hook.stubs.bias));
        let place = stubs.addresses.start.wrapping_sub(stubs.bias) as i64;
        code::revert(self.kernel, held.caller, stubs.bias, hook.loader.hook.edits(place));
        for &tid in &held.threads {
            if let Some(registers) =
                self.kernel.registers(tid).filter(|at| stubs.contains(at.position().pc))
            {
                let mut eviction = self.eviction(process, tid, registers);
                hook.run_to_end(&mut eviction);
                eviction.finish(function);
            }
        }
        self.outbox.send(pid, pid, EventKind::StubsGone(stubs.addresses.start));
        process.hook = None;
    }
}
