//! `--startup`: measures what loading each object costs. It watches ld.so's system calls, and puts a
//! marker before each constructor. `loading.rs` says what the time between those was.

mod clock;
mod files;
mod loading;
mod syscalls;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use nix::libc;
use rustc_hash::FxHashMap;

use super::kernel::mapped_file::Version;
use super::kernel::{Kernel, Stop, Tid};
use super::objects::with_binary;
use super::outbox::Outbox;
use super::tracer::Tracer;
use super::tracer::syscall::Syscall;
use crate::error::without_number;
use crate::model::{Startup, StartupTotals};
use crate::patch::Markers;
use crate::paths::file_name;
use crate::unwind::{EventKind, FileIdentity, MapLine, Stubs};
use clock::Clock;
use files::File;
use loading::{Loads, Object, StartupCosts, Step};
use syscalls::LoaderCalls;

/// The size of the mapping for markers, which is enough for 170,000 constructors.
const MARKER_AREA_BYTES: u64 = 8 << 20;
const MAX_CALIBRATIONS: usize = 1000;

#[derive(Clone)]
struct Process {
    /// Where ld.so's code is.
    loader: Range<u64>,
    marker_area: Range<u64>,
    next_markers: u64,
}

#[derive(Default)]
struct Thread {
    clock: Clock,
    calls: LoaderCalls,
    loads: Loads,
}

pub struct StartupTimer<'k> {
    kernel: &'k dyn Kernel,
    outbox: &'k Outbox<'k>,
    processes: FxHashMap<Tid, Process>,
    threads: FxHashMap<Tid, Thread>,
    costs: StartupCosts,
    /// The index of each file in `costs`, which is also its number as a module.
    indices: FxHashMap<(FileIdentity, Option<Version>), usize>,
    programs: u64,
    /// A marker's system call does nothing, so its duration is what a stop costs.
    stop_nanoseconds: Vec<u64>,
    failures: BTreeSet<String>,
}

impl<'k> StartupTimer<'k> {
    pub fn new(kernel: &'k dyn Kernel, outbox: &'k Outbox<'k>) -> Self {
        let (processes, threads, costs, indices, stop_nanoseconds, failures) = Default::default();
        Self {
            kernel,
            outbox,
            processes,
            threads,
            costs,
            indices,
            programs: 0,
            stop_nanoseconds,
            failures,
        }
    }

    pub fn on_spawn<S, P>(&mut self, tracer: &mut Tracer<S, P>, tid: Tid, parent_pid: Tid) {
        let Some(parent) = self.processes.get(&parent_pid).cloned() else { return };
        if tracer.threads[tid].pid == tid {
            self.processes.insert(tid, parent);
        }
        self.threads.insert(tid, Thread::default());
        tracer.threads[tid].follows_syscalls = true;
    }

    pub fn on_exec<S, P>(&mut self, tracer: &mut Tracer<S, P>, pid: Tid) {
        self.on_end(pid, Some(pid));
        if let Err(error) = self.start_program(tracer, pid) {
            let program = self.kernel.program(pid).unwrap_or_default();
            self.failures.insert(format!(
                "The start of {} was not measured: {}.",
                file_name(&program),
                without_number(&error)
            ));
        }
    }

    /// `process` is the one that ends with the thread.
    pub fn on_end(&mut self, tid: Tid, process: Option<Tid>) {
        if let Some(mut thread) = self.threads.remove(&tid) {
            thread.loads.step(Step::Ended, &mut self.costs, &|_| None);
        }
        process.iter().for_each(|pid| _ = self.processes.remove(pid));
    }

    pub fn on_stop(&mut self, pid: Tid, tid: Tid, stop: Stop) {
        let (kernel, now) = (self.kernel, self.kernel.now());
        let Some(mut thread) = self.threads.remove(&tid) else { return };
        // Reading the registers waits until the thread is off its CPU, and only then is its usage exact.
        let call = Syscall::of(kernel, tid).filter(|_| stop == Stop::Syscall);
        let span = thread.clock.stop(now, kernel.usage(tid).unwrap_or_default(), || {
            kernel.status(tid).map_or(0, |status| status.voluntary_switches)
        });
        let place = call.map_or(0, |call| call.returning().position().pc);
        let Process { loader, marker_area, .. } = &self.processes[&pid];
        let (is_marker, is_entry) =
            (marker_area.contains(&place), call.is_some_and(|at| at.is_entry()));
        if is_marker && !is_entry {
            self.stop_nanoseconds.extend(
                (self.stop_nanoseconds.len() < MAX_CALIBRATIONS).then_some(span.nanoseconds),
            );
        } else {
            thread.loads.pending += span;
        }
        let step = match call {
            Some(_) if is_marker && is_entry => Some(Step::Marker(place)),
            Some(call) if loader.contains(&place) => thread.calls.interpret(
                &call,
                |address| kernel.read(tid, address, libc::PATH_MAX as usize),
                |start| {
                    let maps = kernel.maps(tid);
                    self.add_object(
                        pid,
                        tid,
                        &MapLine::parse_all(&maps).find(|line| line.addresses.contains(&start))?,
                        start,
                    )
                },
            ),
            _ => None,
        };
        let finished = step.and_then(|step| {
            thread.loads.step(step, &mut self.costs, &|address| kernel.read_word(tid, address))
        });
        if let Some((file, bias)) = finished {
            self.remove_markers(tid, file, bias);
        }
        self.threads.insert(tid, thread);
    }

    pub fn on_resume(&mut self, tid: Tid) {
        self.threads.entry(tid).and_modify(|thread| thread.clock.resume(self.kernel.now()));
    }

    /// Sends all figures so far.
    pub fn report(&mut self) {
        self.stop_nanoseconds.sort_unstable();
        // A stop costs more at times, as when the two threads share a CPU. It is better to take too little off.
        let per_stop =
            self.stop_nanoseconds.get(self.stop_nanoseconds.len() / 10).copied().unwrap_or(0);
        let StartupCosts { files, before_main, in_dlopen, unattributed } = &self.costs;
        let loaded = (0..).zip(files).filter(|(_, file)| file.costs.loads > 0);
        let objects = Vec::from_iter(loaded.map(|(module, file)| (module, file.figures(per_stop))));
        let [before, after, unattributed_seconds] =
            [before_main, in_dlopen, unattributed].map(|span| span.seconds(per_stop));
        // No part can be below 0, so the whole is made from the parts.
        let parts = unattributed_seconds + objects.iter().map(|at| at.1.seconds()).sum::<f64>();
        let dlopen_seconds = if after > 0.0 { parts * after / (before + after) } else { 0.0 };
        let totals = StartupTotals {
            before_main_seconds: parts - dlopen_seconds,
            dlopen_seconds,
            unattributed_seconds,
            programs: self.programs,
        };
        let failures = self.failures.iter().cloned().collect();
        self.outbox.send(0, 0, EventKind::Startup(Box::new(Startup { totals, objects, failures })));
    }

    fn start_program<S, P>(&mut self, tracer: &mut Tracer<S, P>, pid: Tid) -> io::Result<()> {
        let unfit = |cause: &str| io::Error::other(cause);
        let registers = self
            .kernel
            .registers(pid)
            .filter(|at| at.is_64_bit())
            .ok_or(unfit("it is a 32-bit program"))?;
        let maps = self.kernel.maps(pid);
        let lines = Vec::from_iter(MapLine::parse_all(&maps).filter(|line| line.inode != 0));
        let code = lines.iter().find(|line| line.addresses.contains(&registers.position().pc));
        let code = code.ok_or(unfit("its memory cannot be read"))?;
        let [program, loader] = [false, true]
            .map(|is_loader| lines.iter().find(|at| (at.inode == code.inode) == is_loader));
        let (program, loader) =
            program.zip(loader).ok_or(unfit("it has no dynamic loader, or is one itself"))?;
        let is_glibc =
            self.file(pid, pid, loader).is_some_and(|file| self.costs.files[file].is_glibc_loader);
        is_glibc.then_some(()).ok_or(unfit("its loader is not glibc's"))?;

        tracer.finish_exec(pid)?;
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_EXEC, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let arguments = [0, MARKER_AREA_BYTES, access as u64, flags as u64, u64::MAX];
        let start = tracer.remote(pid)?.syscall(libc::SYS_mmap, &arguments)?;
        let marker_area = start..start + MARKER_AREA_BYTES;
        self.outbox.send(pid, pid, EventKind::Stubs(Stubs::plain(marker_area.clone())));
        self.processes.insert(
            pid,
            Process { loader: code.addresses.clone(), marker_area, next_markers: start },
        );
        let objects =
            [program, loader].map(|line| self.add_object(pid, pid, line, line.addresses.start));
        let loads = Loads::of_program(objects.into_iter().flatten().collect(), &mut self.costs);
        self.threads.insert(pid, Thread { loads, ..Thread::default() });
        self.programs += 1;
        tracer.threads[pid].follows_syscalls = true;
        Ok(())
    }

    fn file(&mut self, pid: Tid, tid: Tid, line: &MapLine) -> Option<usize> {
        let code = line.as_code();
        let key = (code.identity.clone(), self.kernel.mapped_version(tid, &code));
        if !self.indices.contains_key(&key) {
            self.costs.files.push(with_binary(self.kernel, tid, &code, File::of)?);
            self.indices.insert(key.clone(), self.costs.files.len() - 1);
            self.outbox.send(pid, pid, EventKind::Module(code));
        }
        Some(self.indices[&key])
    }

    /// `start` is where the file's first page is. Returns `None` for a file that is no object, such as ld.so's cache.
    fn add_object(&mut self, pid: Tid, tid: Tid, line: &MapLine, start: u64) -> Option<Object> {
        let name = file_name(&line.as_code().path).into_owned();
        let Some(file) = self.file(pid, tid, line) else {
            self.failures.extend((name != "ld.so.cache").then(|| {
                format!("{name} has no code or cannot be read, so its time is unattributed.")
            }));
            return None;
        };
        let bias = start.wrapping_sub(self.costs.files[file].first_page);
        let markers = self.add_markers(pid, tid, file, bias).unwrap_or_else(|error| {
            let cause = without_number(&error);
            self.failures.insert(format!("The constructors of {name} were not timed: {cause}."));
            None
        });
        Some(Object { file, bias, markers, is_relocated: false })
    }

    /// No constructor of the object can be running yet. After either write, ld.so would run each once.
    fn add_markers(
        &mut self,
        pid: Tid,
        tid: Tid,
        file: usize,
        bias: u64,
    ) -> io::Result<Option<Markers>> {
        let (kernel, File { init_array, has_own_init_function, .. }) =
            (self.kernel, &self.costs.files[file]);
        let Some((array, size)) = *init_array else {
            return if *has_own_init_function {
                Err(io::Error::other("it has only a DT_INIT function"))
            } else {
                Ok(None)
            };
        };
        let Some(Process { marker_area, next_markers, .. }) = self.processes.get_mut(&pid) else {
            return Ok(None);
        };
        let markers =
            Markers { start: *next_markers, constructors: (size.value / 8).min(MARKER_AREA_BYTES) };
        if markers.end() > marker_area.end {
            return Err(io::Error::other("the process has run too many constructors"));
        } else if [array, size]
            .iter()
            .any(|at| kernel.read_word(tid, at.address.wrapping_add(bias)) != Some(at.value))
        {
            return Err(io::Error::other("its memory differs from its file"));
        }
        *next_markers = markers.end();
        kernel.write(tid, markers.start, &markers.bytes(array.value.wrapping_add(bias)))?;
        kernel.write(
            tid,
            array.address.wrapping_add(bias),
            &markers.start.wrapping_sub(bias).to_le_bytes(),
        )?;
        kernel.write(tid, size.address.wrapping_add(bias), &markers.array_bytes().to_le_bytes())?;
        Ok(Some(markers))
    }

    /// If this fails, the markers stay and do no harm.
    fn remove_markers(&self, tid: Tid, file: usize, bias: u64) {
        for entry in
            self.costs.files[file].init_array.into_iter().flat_map(|(array, size)| [size, array])
        {
            let _ = self.kernel.write(
                tid,
                entry.address.wrapping_add(bias),
                &entry.value.to_le_bytes(),
            );
        }
    }
}
