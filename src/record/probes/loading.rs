//! Hooks a new program's loader, and keeps up with what that loads and closes.

use std::io;
use std::rc::Rc;

use super::code;
use super::counters::Counters;
use super::layout::Layout;
use super::modules::{Loader, ModuleId};
use super::process::{Hooked, Linking, Loaded, Process, State};
use super::state::{Counting, Tracer};
use crate::error::Error;
use crate::paths::file_name;
use crate::record::kernel::{ProgramId, Tid};
use crate::record::objects::with_binary;
use crate::record::tracer::Remote;
use crate::unwind::{EventKind, MappedCode, Stubs};

/// These are the states of glibc's list of objects.
const RT_CONSISTENT: u32 = 0;
const RT_ADD: u32 = 1;

impl Counting<'_> {
    /// Prepares a process whose only thread is stopped at the end of `execve`. Returns `None` if
    /// nothing in it can come to be counted.
    pub(super) fn start_program<S>(&mut self, tracer: &mut Tracer<S>, pid: Tid) -> Option<Process> {
        let program = if self.modules.is_choosy() { None } else { self.plain_program(pid) };
        if program.is_some_and(|program| self.uncounted_programs.contains(&program)) {
            return None;
        }
        self.kernel.registers(pid).filter(|registers| registers.is_64_bit())?;
        let mut process = Process { plain_program: program, ..Process::default() };
        if let Err(error) = self.hook_loader(tracer, &mut process, pid) {
            let program = self.kernel.program(pid);
            self.doubts.fail(&program.as_deref().map_or("a process".into(), file_name), &error);
            return None;
        }
        process.counters.is_some().then_some(process)
    }

    /// Returns the process's program, unless its environment can change what ld.so loads.
    fn plain_program(&self, pid: Tid) -> Option<ProgramId> {
        let environment = self.kernel.environment(pid)?;
        let is_plain =
            !environment.split(|&byte| byte == 0).any(|variable| variable.starts_with(b"LD_"));
        self.kernel.program_id(pid).filter(|_| is_plain)
    }

    fn hook_loader<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        pid: Tid,
    ) -> io::Result<()> {
        let layout = Layout::read(self.kernel, pid)?;
        self.take_in(process, pid, pid, &layout);
        // The kernel has mapped the program and its loader. That can be the program itself.
        let program = self.kernel.program(pid).unwrap_or_default();
        let mut candidates = Vec::from_iter(&process.loaded);
        candidates.sort_by_key(|loaded| loaded.code.path == program);
        let loader = candidates.first().and_then(|Loaded { code, module, .. }| {
            let loader = self.modules.loader(*module, self.kernel, pid, code)?;
            // A static PIE can pass for a library.
            (loader.is_ok() || code.path != program).then_some((loader, code.clone()))
        });
        if loader.is_none() && !process.has_wanted() {
            return Ok(());
        }
        tracer.finish_exec(pid)?;
        let mut remote = tracer.remote(pid)?;
        process.set_counters(Counters::create(&mut remote, self.timers.is_some())?);
        let (loader, code) = match loader {
            Some((Ok(loader), code)) => (loader, code),
            Some((Err(cause), code)) => {
                let (name, program) = (file_name(&code.path), file_name(&program));
                self.doubts.add(format!("The libraries of {program} were not counted, as {name} cannot be watched: {cause}."));
                return Ok(());
            }
            None => return Ok(()),
        };
        self.install_hook(&mut remote, process, pid, &layout, loader, &code)
    }

    pub(super) fn install_hook(
        &self,
        remote: &mut Remote,
        process: &mut Process,
        pid: Tid,
        layout: &Layout,
        loader: Rc<Loader>,
        code: &MappedCode,
    ) -> io::Result<()> {
        let bias = loader
            .segments
            .bias(code)
            .ok_or(io::Error::other("its loader is mapped in an unusual way"))?;
        let start = code::map_near(remote, layout, &code.addresses, code::MIN_MAPPING)?;
        process.mappings.push(start..start + code::MIN_MAPPING);
        let request = process.counters.as_ref().and_then(Counters::request_address);
        let bytes = loader.hook.bytes(process.lifeline, request.unwrap_or_default());
        self.kernel.write(remote.tid, start, &bytes)?;
        code::apply(self.kernel, remote.tid, bias, || {
            loader.hook.edits(start.wrapping_sub(bias) as i64)
        })?;
        let stubs = Stubs {
            bias,
            frames: loader.hook.frames().into(),
            ..Stubs::plain(start..start + bytes.len() as u64)
        };
        self.outbox.send(pid, pid, EventKind::Stubs(stubs.clone()));
        process.spare_code = stubs.addresses.end..start + code::MIN_MAPPING;
        process.hook = Some(Hooked { loader, stubs });
        Ok(())
    }

    /// Finds out what has changed, while a thread of the process waits in the loader hook.
    pub(super) fn on_loader_event<S>(
        &mut self,
        tracer: &Tracer<S>,
        process: &mut Process,
        pid: Tid,
    ) {
        let state = process.hook.as_ref().and_then(|Hooked { loader, stubs, .. }| {
            Some(self.kernel.read_word(pid, loader.state?.wrapping_add(stubs.bias))? as u32)
        });
        // glibc calls the hook again when its change is complete.
        if process.linking == Linking::Done && state.is_some_and(|state| state != RT_CONSISTENT) {
            return;
        }
        // Other loaders than glibc's call the hook first when they have loaded everything.
        if process.linking == Linking::NotBegun && state.is_none() {
            process.linking = Linking::Begun;
        }
        match self.read_changes(tracer, process, pid) {
            Ok((tid, layout)) => {
                self.note_closed(process, pid, tid, &layout);
                self.take_in(process, pid, tid, &layout);
                let is_new = |at: &Loaded| {
                    matches!(at.state, State::Wanted) && self.modules.has_timed_functions(at.module)
                };
                if process.linking == Linking::Begun || process.loaded.iter().any(is_new) {
                    self.plan_tail_calls(process, tid);
                }
            }
            Err(error) => self.doubts.fail("a process", &error),
        }
        process.linking = match (process.linking, state) {
            (Linking::NotBegun, Some(RT_ADD)) => Linking::Begun,
            (Linking::Begun, None | Some(RT_CONSISTENT)) => {
                self.on_linked(process, pid);
                self.can_refuse = false;
                Linking::Done
            }
            (unchanged, _) => unchanged,
        };
    }

    /// Without names, a program that neither links nor can open anything to count is left alone from now on.
    fn on_linked(&mut self, process: &mut Process, pid: Tid) {
        let has_counted = process.has_wanted() || process.installed().next().is_some();
        if self.modules.is_choosy()
            || has_counted
            || process.loaded.iter().any(|at| {
                self.modules.opens_libraries(at.module, self.kernel, pid, &at.code) == Some(true)
            })
        {
            return;
        }
        // This cuts the lifeline, so the hook never waits again.
        process.counters = None;
        let program = self.kernel.program(pid);
        let code =
            process.loaded.iter().map(|at| &at.code).find(|at| Some(&at.path) == program.as_ref());
        let has_search_path =
            |code| with_binary(self.kernel, pid, code, |at| at.file.dynamic.has_search_path());
        if process.plain_program.is_some() && code.and_then(has_search_path) == Some(false) {
            self.uncounted_programs.extend(process.plain_program);
        }
    }

    /// Also returns a thread through which the process's memory can be reached.
    pub(super) fn read_changes<S>(
        &self,
        tracer: &Tracer<S>,
        process: &Process,
        pid: Tid,
    ) -> io::Result<(Tid, Layout)> {
        // A leader that has ended has no memory.
        let others = std::iter::once_with(|| tracer.threads.tids_in(pid)).flatten();
        let with_status =
            |tid| Some((tid, self.kernel.status(tid).filter(|status| !status.is_zombie)?));
        let (tid, status) = [pid]
            .into_iter()
            .chain(others)
            .find_map(with_status)
            .ok_or(nix::errno::Errno::ESRCH)?;
        Ok((tid, Layout::read_changes(self.kernel, tid, &process.executable, status.code_bytes)?))
    }

    pub(super) fn note_closed(
        &mut self,
        process: &mut Process,
        pid: Tid,
        tid: Tid,
        layout: &Layout,
    ) {
        let is_mapped = |whole: &MappedCode| {
            let first =
                layout.code.partition_point(|code| code.addresses.start < whole.addresses.start);
            let mut within = layout.code[first..]
                .iter()
                .take_while(|at| at.addresses.start < whole.addresses.end);
            whole.addresses.end > layout.end || within.any(|code| code.is_within(whole))
        };
        // A program that wants huge pages moves its code to other memory at the same addresses.
        let has_moved =
            |state: &State| matches!(state, State::Counted(at) if at.is_intact(self.kernel, tid));
        let is_closed: Vec<_> =
            process.loaded.iter().map(|at| !is_mapped(&at.code) && !has_moved(&at.state)).collect();
        if !is_closed.contains(&true) {
            return;
        }
        self.harvest.read(process, &self.modules.counted);
        self.read_slow_calls(process, pid, false);
        let mut is_closed = is_closed.into_iter();
        for loaded in process.loaded.extract_if(.., |_| is_closed.next() == Some(true)) {
            if let State::Counted(installed) = loaded.state {
                self.outbox.send(pid, pid, EventKind::StubsGone(installed.stubs.addresses.start));
                process.closed.push(installed);
            }
        }
    }

    /// Adds the mappings that are new to the process, and decides which of them are wanted.
    pub(super) fn take_in(&mut self, process: &mut Process, pid: Tid, tid: Tid, layout: &Layout) {
        self.has_leak_sanitizer |= layout.has_leak_sanitizer;
        process.executable.clone_from(&layout.executable);
        let is_known = |code: &MappedCode| {
            process.loaded_before(code.addresses.start).is_some_and(|known| {
                code.is_within(&known.code)
                    || matches!(known.state, State::Counted(_))
                        && known.code.addresses.contains(&code.addresses.start)
            })
        };
        let new = Vec::from_iter(layout.code.iter().filter(|code| !is_known(code)));
        self.modules.note_names(&new);
        let mut last_wanted = None;
        for code in new {
            let (module, is_new) = self.modules.identify(self.kernel, tid, code);
            if is_new {
                self.outbox.send(pid, pid, EventKind::Module(code.clone()));
                self.find_timed(module, tid, code);
            }
            let mut state = State::Uncounted;
            let is_shared = layout.shared.contains(&code.addresses.start);
            let is_library = match process.linking {
                Linking::NotBegun => false,
                Linking::Begun => true,
                // A JIT compiler may keep its code in a file too.
                Linking::Done => {
                    !is_shared
                        && self.modules.opens_libraries(module, self.kernel, tid, code).is_some()
                }
            };
            // An object with several segments of code is changed once.
            if self.modules.is_wanted(module, is_library)
                && last_wanted
                    .replace((module, code.offset))
                    .is_none_or(|last| last.0 != module || last.1 >= code.offset)
            {
                state = State::Wanted;
            }
            let mut loaded = Loaded { code: code.clone(), module, state };
            // Writing to a shared mapping would change the file.
            if is_shared {
                self.give_up_mapping(&mut loaded);
            }
            let position =
                process.loaded.partition_point(|at| at.code.addresses.start < code.addresses.start);
            process.loaded.insert(position, loaded);
        }
    }

    fn find_timed(&mut self, module: ModuleId, tid: Tid, code: &MappedCode) {
        let Some(timers) = &self.timers else { return };
        match self.modules.find_timed(module, timers.settings, self.kernel, tid, code) {
            Ok(()) => {}
            Err(too_many) if self.can_refuse => {
                let advice = "Narrow the pattern: ^name$ matches only that name.";
                self.refusal.get_or_insert(Error::new(too_many).advise(advice));
            }
            Err(too_many) => {
                _ = self.doubts.of_timing.insert(format!("{too_many}, so none of those were."))
            }
        }
    }

    /// Leaves a mapping alone that ld.so has not made, or that was noticed too late.
    pub(super) fn give_up_mapping(&mut self, loaded: &mut Loaded) {
        if let State::Wanted = loaded.state {
            loaded.state = State::Uncounted;
            self.doubts.add(crate::model::Coverage::second_mapping(&file_name(&loaded.code.path)));
        }
    }
}
