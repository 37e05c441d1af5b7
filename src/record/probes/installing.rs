//! Starts counting in the objects that are wanted, and gives threads their counters.
//!
//! It takes three steps, during which the thread that has loaded the objects waits in the hook. That
//! thread maps room for stubs and counters. Then every thread moves to a slot that is large enough,
//! at its next stop. Only then is the code changed, so no stub ever counts outside a slot.

use std::io;
use std::rc::Rc;

use nix::libc;

use super::arena::Shape;
use super::code;
use super::layout::Layout;
use super::process::{Installed, Loaded, Process, State};
use super::state::{Counting, Tracer};
use super::thread_counters::{self, Kinship};
use crate::elf::Architecture;
use crate::paths::file_name;
use crate::record::kernel::registers::x86;
use crate::record::kernel::{RunState, Tid};
use crate::unwind::{EventKind, Stubs};

impl Counting<'_> {
    /// Plans the wanted objects and makes room for them. The thread `tid` must be stopped at its
    /// program's start or in the hook. If a signal comes between, the rest stays wanted.
    pub(super) fn prepare<S>(&mut self, tracer: &mut Tracer<S>, process: &mut Process, tid: Tid) {
        for index in 0..process.loaded.len() {
            if !matches!(process.loaded[index].state, State::Wanted) {
                continue;
            }
            match self.prepare_object(tracer, process, tid, index) {
                Ok(state) => process.loaded[index].state = state,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return,
                Err(error) => {
                    process.loaded[index].state = State::Uncounted;
                    self.doubts.fail(&file_name(&process.loaded[index].code.path), &error);
                }
            }
        }
    }

    pub(super) fn prepare_object<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        tid: Tid,
        index: usize,
    ) -> io::Result<State> {
        let loaded = &mut process.loaded[index];
        let counted = match self.modules.plan(loaded.module, self.kernel, tid, &loaded.code) {
            Ok(counted) => counted,
            Err(cause) => {
                self.doubts
                    .sentences
                    .insert(format!("{} was not counted: {cause}.", file_name(&loaded.code.path)));
                return Ok(State::Uncounted);
            }
        };
        // A copy of a file is counted as the first one.
        loaded.module = counted.module;
        let Some(bias) = counted.segments.bias(&loaded.code) else {
            self.give_up_mapping(loaded);
            return Ok(State::Uncounted);
        };
        let (plan, patched) = (&counted.plan, loaded.code.addresses.clone());
        self.enlarge_slots(tracer, process, tid, plan.counters.end())?;
        let is_back =
            |closed: &Installed| Rc::ptr_eq(&closed.counted, &counted) && closed.stubs.bias == bias;
        if let Some(position) = process.closed.iter().position(is_back) {
            return Ok(State::Prepared(Installed {
                restored: Vec::new(),
                ..process.closed.swap_remove(position)
            }));
        }
        let (near, bytes) = (
            plan.span.start.wrapping_add(bias)..plan.span.end.wrapping_add(bias),
            plan.stub_bytes(),
        );
        let start = match code::take_spare(self.kernel, &mut process.spare_code, &near, bytes) {
            Some(start) => start,
            None => {
                // Finding a place takes reading all the maps, so one mapping serves many small objects.
                let (layout, length) =
                    (Layout::read(self.kernel, tid)?, bytes.max(code::MIN_MAPPING));
                let start = code::map_near(&mut tracer.remote(tid)?, &layout, &near, length)?;
                process.spare_code = start + bytes..start + length;
                process.mappings.push(start..start + length);
                start
            }
        };
        let stubs = Stubs {
            addresses: start..start + bytes,
            patched: patched.start.min(near.start)..patched.end.max(near.end),
            bias,
            moved: plan.moved.clone(),
            frames: plan.frames.clone(),
            trampolines: plan.trampolines.clone(),
            copies: plan.copies.clone(),
        };
        let installed = Installed {
            counted: counted.clone(),
            stubs,
            restored: Vec::new(),
            targets: Vec::new(),
        };
        // On AArch64 a thread without a slot of its own counts here.
        let counters = process.counters.as_ref().expect("it has slots");
        let first_counters = counters.address_of(counters.slots.len() - 1);
        self.kernel.write(tid, start, &plan.stubs_at(installed.place(), bias, first_counters))?;
        if let Some(data) = plan.timing_data() {
            self.kernel.write(tid, start + data, &process.lifeline.to_le_bytes())?;
        }
        self.note_timing_probes(&counted);
        Ok(State::Prepared(installed))
    }

    /// Makes a slot for each thread with room for the counters up to `end`, unless they have that.
    fn enlarge_slots<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        tid: Tid,
        end: u64,
    ) -> io::Result<()> {
        if process.uses_gs || self.has_own_gs(process, tid) {
            return Err(io::Error::other("it uses the GS register itself"));
        }
        let counters = process.counters.as_mut().ok_or(io::Error::other("it has no counters"))?;
        if counters.shape.is_some_and(|shape| end <= shape.records) {
            return Ok(());
        } else if process.has_fixed_slots {
            return Err(io::Error::other("it has a thread whose counters cannot be enlarged"));
        }
        let functions = self.modules.counted.iter().map(|at| at.plan.functions.len() as u64).sum();
        let code_bytes = process.executable.iter().map(|range| range.end - range.start).sum();
        let threads = tracer.threads.count_in(tracer.threads[tid].pid);
        let remap = |arguments: &[u64]| tracer.remote(tid)?.syscall(libc::SYS_mremap, arguments);
        counters.add_slots(Shape::new(end, functions, code_bytes), threads, remap)
    }

    pub(super) fn has_own_gs(&self, process: &Process, tid: Tid) -> bool {
        let is_ours =
            |base| base == 0 || process.counters.iter().any(|at| at.offset_of(base).is_some());
        self.kernel.machine() == Architecture::X86_64
            && self.kernel.registers(tid).is_some_and(|at| !is_ours(at[x86::GS_BASE]))
    }

    /// Moves a stopped thread to an idle slot, if its own is too small.
    pub(super) fn equip<S>(&mut self, tracer: &mut Tracer<S>, process: &mut Process, tid: Tid) {
        let thread = &tracer.threads[tid].probes;
        if thread.borrows_slot
            || process.uses_gs
            || !process.counters.as_ref().is_some_and(|at| at.is_stale(thread.slot))
        {
            return;
        }
        if self.has_own_gs(process, tid) {
            return self.restore_everything(tracer, process, tid);
        }
        // A probe that has begun in one slot must not end in another.
        self.finish_probe(process, tid);
        let counters = process.counters.as_mut().expect("they are stale");
        let Some(slot) = counters.take_idle() else { return };
        match thread_counters::point_at(self.kernel, tid, counters.address_of(slot)) {
            Ok(()) => {
                let old = tracer.threads[tid].probes.slot.replace(slot);
                self.start_timers(tracer, process, tid, old);
            }
            Err(error) => {
                self.share_slot(tracer, process, tid, &crate::error::without_number(&error))
            }
        }
    }

    /// Gives a new thread a slot, before it has run. Until then it has that of its parent.
    pub(super) fn equip_new<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        tid: Tid,
        kinship: Kinship,
    ) {
        let Some((counters, shape)) =
            process.counters.as_mut().and_then(|at| at.shape.map(|shape| (at, shape)))
        else {
            return;
        };
        if kinship.suspends_parent || process.uses_gs {
            tracer.threads[tid].probes.borrows_slot = true;
            return;
        } else if kinship.shares_counters {
            return self.share_slot(
                tracer,
                process,
                tid,
                "it has no thread pointer of its own, as pthreads have",
            );
        }
        let remap = |arguments: &[u64]| tracer.remote(tid)?.syscall(libc::SYS_mremap, arguments);
        match if counters.has_idle() { Ok(()) } else { counters.add_slots(shape, 1, remap) } {
            Ok(()) => self.equip(tracer, process, tid),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            Err(error) => {
                self.share_slot(tracer, process, tid, &crate::error::without_number(&error))
            }
        }
    }

    /// Leaves a thread in the slot that it has inherited. The counts may race, and the slots can
    /// grow no more.
    fn share_slot<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        tid: Tid,
        cause: &str,
    ) {
        (tracer.threads[tid].probes.borrows_slot, process.has_fixed_slots) = (true, true);
        process.give_up_pending();
        // A thread that was killed meanwhile makes no more calls.
        if self.kernel.registers(tid).is_some() {
            self.doubts.add(format!(
                "A thread had to share its counters, so any count may be too low: {cause}."
            ));
        }
    }

    /// Changes the code of the prepared objects, once no thread has a slot that is too small. Returns
    /// false while some still do, and asks those to stop.
    pub(super) fn commit<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        pid: Tid,
    ) -> bool {
        let Some(counters) = &process.counters else { return true };
        let is_alive =
            |&tid: &Tid| self.kernel.run_state(tid).is_some_and(|at| at.0 != RunState::Zombie);
        let is_stale = |tid| {
            !tracer.threads[tid].probes.borrows_slot
                && counters.is_stale(tracer.threads[tid].probes.slot)
        };
        let mut threads = tracer.threads.tids_in(pid);
        let stale = Vec::from_iter(threads.extract_if(.., |tid| is_stale(*tid)).filter(is_alive));
        stale.iter().for_each(|&tid| tracer.interrupt(tid));
        let Some(&tid) = threads.first().filter(|_| stale.is_empty()) else { return false };
        for loaded in process.loaded.iter_mut().filter(|at| matches!(at.state, State::Prepared(_)))
        {
            let State::Prepared(installed) = std::mem::take(&mut loaded.state) else { continue };
            let result = code::apply(self.kernel, tid, installed.stubs.bias, || installed.edits());
            self.finish_commit(loaded, pid, installed, result);
        }
        true
    }

    pub(super) fn finish_commit(
        &mut self,
        loaded: &mut Loaded,
        pid: Tid,
        installed: Installed,
        result: io::Result<()>,
    ) {
        match result {
            Ok(()) => {
                self.outbox.send(pid, pid, EventKind::Stubs(installed.stubs.clone()));
                loaded.state = State::Counted(installed);
            }
            Err(error) => self.doubts.fail(&file_name(&loaded.code.path), &error),
        }
    }
}
