//! What the probes know of one process.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::code;
use super::counters::Counters;
use super::eviction::{Eviction, Instruction};
use super::layout::Layout;
use super::modules::{Counted, Loader, ModuleId};
use crate::model::CopiedFunction;
use crate::patch::Edit;
use crate::record::kernel::{Kernel, ProgramId, Tid};
use crate::unwind::{FilePlace, MappedCode, Stubs};

/// An executable mapping of a file.
#[derive(Clone)]
pub struct Loaded {
    pub code: MappedCode,
    pub module: ModuleId,
    pub state: State,
}

/// How far the counting of a mapping has come.
#[derive(Clone, Default)]
pub enum State {
    #[default]
    Uncounted,
    Wanted,
    /// It has room for its stubs, and waits until all threads have counters that are large enough.
    Prepared(Installed),
    Counted(Installed),
}

#[derive(Clone)]
pub struct Installed {
    pub counted: Rc<Counted>,
    pub stubs: Stubs,
    /// The ELF addresses of the edits that were undone.
    pub restored: Vec<u64>,
    /// The targets of tail calls that its timing probes know, each with the function that it leads to.
    pub targets: Vec<(u64, u64)>,
}

impl Installed {
    /// Returns the ELF address of the stubs.
    pub fn place(&self) -> i64 {
        self.stubs.addresses.start.wrapping_sub(self.stubs.bias) as i64
    }

    /// Returns the edits that should be in the code.
    pub fn edits(&self) -> impl Iterator<Item = Edit> {
        self.counted.plan.edits(self.place()).filter(|edit| !self.restored.contains(&edit.address))
    }

    /// Returns the edit that keeps the instruction at the run-time `address` from running in place.
    pub fn edit_displacing(&self, address: u64) -> Option<Edit> {
        let edit = self.counted.plan.edit_displacing(address.wrapping_sub(self.stubs.bias))?;
        (!self.restored.contains(&edit.address)).then_some(*edit)
    }

    /// Whether the run-time `address` is in a function that has a copy.
    pub fn is_copied(&self, address: u64) -> bool {
        self.stubs.copies.function_at(address.wrapping_sub(self.stubs.bias)).is_some()
    }

    /// Whether a jump to such a copy covers the instruction at the run-time `address`.
    pub fn is_covered(&self, address: u64) -> bool {
        let (copies, address) = (&self.stubs.copies, address.wrapping_sub(self.stubs.bias));
        let is_restored = |function: &CopiedFunction| {
            self.restored.iter().any(|at| function.addresses.contains(at))
        };
        copies.is_covered(address) && !copies.function_at(address).is_some_and(is_restored)
    }

    pub fn is_intact(&self, kernel: &dyn Kernel, tid: Tid) -> bool {
        code::holds(kernel, tid, self.stubs.bias, self.edits(), Edit::bytes)
    }
}

/// The loader hook in one process.
#[derive(Clone)]
pub struct Hooked {
    pub loader: Rc<Loader>,
    pub stubs: Stubs,
}

impl Hooked {
    /// Interprets the hook until the thread has its registers back.
    pub fn run_to_end(&self, eviction: &mut Eviction) {
        let is_last = |pc: u64| {
            !self.stubs.contains(pc) || self.loader.hook.returns_at(pc - self.stubs.addresses.start)
        };
        eviction.run(false, |pc| if is_last(pc) { Instruction::Last } else { Instruction::Probe });
    }
}

/// How far ld.so is with the libraries that the program is linked with.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Linking {
    /// It may be loading audit modules first.
    #[default]
    NotBegun,
    Begun,
    Done,
}

#[derive(Default)]
pub struct Process {
    /// The mappings are in the order of their addresses.
    pub loaded: Vec<Loaded>,
    /// All executable mappings at the last look, from which the next can tell where to stop reading.
    pub executable: Vec<Range<u64>>,
    /// The stubs of objects that were closed. One that comes back to the same place gets them again.
    pub closed: Vec<Installed>,
    /// Room for the stubs of small objects, which was mapped with the hook or with other stubs.
    pub spare_code: Range<u64>,
    /// All that was mapped for stubs.
    pub mappings: Vec<Range<u64>>,
    pub counters: Option<Counters>,
    /// The address of the lifeline, which is the start of the arena.
    pub lifeline: u64,
    pub hook: Option<Hooked>,
    pub linking: Linking,
    /// The program, if only its own file decides which libraries it is linked with.
    pub plain_program: Option<ProgramId>,
    /// When it was forked, unless it has executed a program since.
    pub fork_time: Option<u64>,
    /// Whether a thread runs in its memory whose counters we cannot change.
    pub has_fixed_slots: bool,
    /// Whether more than one thread has run in its memory.
    pub has_had_threads: bool,
    /// Whether a thread of it was let go.
    pub has_escaped: bool,
    /// Whether a thread of it was found with a GS base that leads to no counters.
    pub uses_gs: bool,
    /// The process whose memory it shares, as after `vfork`.
    pub memory_owner: Option<Tid>,
    /// Whether a signal handler was started that may return into the stubs.
    pub has_handler_in_stubs: bool,
    /// The addresses that a signal handler may yet return to, if code may be changed while it runs.
    pub interrupted: Rc<FxHashSet<u64>>,
    /// How often in a row its threads could not be held.
    pub failed_holds: u32,
    /// Whether it was running before soprof came, and has no probes yet.
    pub is_being_joined: bool,
    pub is_being_left: bool,
}

impl Process {
    pub fn fork(&self, now: u64) -> Self {
        let settled = |loaded: &Loaded| match loaded.state {
            State::Counted(_) => loaded.clone(),
            _ => Loaded { state: State::Uncounted, ..loaded.clone() },
        };
        Self {
            loaded: self.loaded.iter().map(settled).collect(),
            executable: self.executable.clone(),
            closed: self.closed.clone(),
            spare_code: self.spare_code.clone(),
            mappings: self.mappings.clone(),
            counters: self.counters.as_ref().map(Counters::fork),
            hook: self.hook.clone(),
            fork_time: Some(now),
            has_fixed_slots: false,
            has_had_threads: false,
            has_escaped: false,
            interrupted: self.interrupted.clone(),
            is_being_joined: false,
            ..*self
        }
    }

    /// While one thread forks, soprof may map more for another. So the child keeps only what its own
    /// `layout` shows, and if that cannot be read, nothing that soprof would write to or unmap.
    pub fn keep_what_was_inherited(&mut self, layout: Option<&Layout>) {
        self.counters
            .iter_mut()
            .for_each(|counters| counters.keep_mappings(layout.map(|at| &at.arenas[..])));
        let is_code = |range: &Range<u64>| {
            layout.is_some_and(|all| {
                all.executable.iter().any(|at| at.start <= range.start && range.end <= at.end)
            })
        };
        self.mappings.retain(is_code);
        self.closed.clear();
        self.executable.clear();
        if !is_code(&self.spare_code) {
            self.spare_code = 0..0;
        }
        for Loaded { state, .. } in self.loaded.iter_mut().filter(|_| layout.is_some()) {
            if matches!(state, State::Counted(at) if !is_code(&at.stubs.addresses)) {
                *state = State::Uncounted;
            }
        }
    }

    pub fn set_counters(&mut self, counters: Counters) {
        (self.lifeline, self.counters) = (counters.first_page, Some(counters));
    }

    /// Returns the mapping that starts last at or before `address`.
    pub fn loaded_before(&self, address: u64) -> Option<&Loaded> {
        self.loaded[..self.loaded.partition_point(|at| at.code.addresses.start <= address)].last()
    }

    pub fn loaded_at(&self, address: u64) -> Option<&Loaded> {
        self.loaded_before(address).filter(|at| at.code.addresses.contains(&address))
    }

    /// Returns the place of a return address or of a function's entry.
    pub fn place(&self, address: u64) -> FilePlace {
        let Loaded { code, module, .. } = self.loaded_before(address)?;
        (address <= code.addresses.end)
            .then(|| (*module, code.offset + (address - code.addresses.start)))
    }

    pub fn note_interrupted(&mut self, pc: u64) {
        if self.place(pc).is_some() && !self.interrupted.contains(&pc) {
            Rc::make_mut(&mut self.interrupted).insert(pc);
        }
    }

    /// Returns its mappings, each with its offset and its module.
    pub fn code(&self) -> Vec<(Range<u64>, u64, ModuleId)> {
        self.loaded
            .iter()
            .map(|at| (at.code.addresses.clone(), at.code.offset, at.module))
            .collect()
    }

    /// Whether soprof can stop and find all threads that may run its stubs.
    pub fn can_be_held(&self) -> bool {
        !(self.has_escaped || self.has_fixed_slots || self.uses_gs || self.has_handler_in_stubs)
            && self.memory_owner.is_none()
    }

    pub fn installed(&self) -> impl Iterator<Item = &Installed> {
        self.loaded.iter().filter_map(|loaded| match &loaded.state {
            State::Counted(installed) => Some(installed),
            _ => None,
        })
    }

    pub fn installed_mut(&mut self) -> impl Iterator<Item = &mut Installed> {
        self.loaded.iter_mut().filter_map(|loaded| match &mut loaded.state {
            State::Counted(installed) => Some(installed),
            _ => None,
        })
    }

    pub fn stubs(&self) -> impl Iterator<Item = &Stubs> {
        self.installed()
            .map(|installed| &installed.stubs)
            .chain(self.hook.iter().map(|hook| &hook.stubs))
    }

    /// Leaves the objects alone that are not counted yet.
    pub fn give_up_pending(&mut self) {
        let pending = self.loaded.iter_mut().filter(|at| !matches!(at.state, State::Counted(_)));
        pending.for_each(|loaded| loaded.state = State::Uncounted);
    }

    pub fn has_wanted(&self) -> bool {
        self.loaded.iter().any(|loaded| matches!(loaded.state, State::Wanted))
    }

    pub fn has_prepared(&self) -> bool {
        self.loaded.iter().any(|loaded| matches!(loaded.state, State::Prepared(_)))
    }
}
