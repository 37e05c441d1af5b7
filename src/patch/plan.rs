//! The plan for one object: its stubs, the edits that lead to them, and what their counters count.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use super::backend::{Backend, Options, Outcome};
use super::code::{Code, Edit};
use super::counters::{COUNTERS_END, Counters};
use super::machines::backend;
use super::survey::{self, Role, Survey};
use crate::elf::{Architecture, Binary, Relocation};
use crate::model::{Copies, Moved, Skip};

/// A displacement to data has 32 bits, and must reach from the stubs to all of the object.
const LARGEST_OBJECT: u64 = 1 << 30;

pub struct Plan {
    backend: &'static dyn Backend,
    code: Code,
    /// The ELF addresses of the object's code.
    pub span: Range<u64>,
    pub moved: Arc<[Moved]>,
    /// The offsets at which a stub has a stack frame of its own, sorted.
    pub frames: Arc<[Range<u32>]>,
    /// The long jumps that were put into padding, each with the address that leads to it, sorted.
    pub trampolines: Arc<[(u64, u64)]>,
    pub copies: Arc<Copies>,
    pub counters: Counters,
    pub counts_calls: bool,
    pub counts_instructions: bool,
    /// The functions are in the order of their addresses.
    pub functions: Vec<Function>,
    /// The GOT slots through which functions with timing probes tail-call targets known only at run time.
    pub tail_slots: Vec<Relocation>,
}

pub struct Function {
    pub address: u64,
    /// The address of the jump to its entry stub, if it has one.
    pub entry: Option<u64>,
    /// Why its entry was left alone.
    pub skip: Option<Skip>,
    /// Whether some of its tail calls are not counted at the jump.
    pub has_uncounted_tail_calls: bool,
    /// Why its instructions are not counted, if they should be.
    pub uncopied: Option<Skip>,
    pub has_timing_probes: bool,
    pub has_untimed_exits: bool,
}

impl Function {
    fn new(surveyed: &survey::Function, outcome: Outcome) -> Self {
        let skip =
            if let Role::Unsafe(reason) = surveyed.role { Some(reason) } else { outcome.skip };
        let is_opaque = surveyed.falls_through || skip == Some(Skip::Undecodable);
        let has_uncounted_tail_calls = outcome.has_uncounted_tail_calls || is_opaque;
        let Outcome { entry, uncopied, has_timing_probes, has_untimed_exits, .. } = outcome;
        Self {
            address: surveyed.range.start,
            entry,
            skip,
            has_uncounted_tail_calls,
            uncopied,
            has_timing_probes,
            has_untimed_exits,
        }
    }
}

impl Plan {
    /// The plan's counters start at offset `first_counter` of each thread's. An error says why
    /// none of the object can be counted.
    pub fn new(
        binary: &Binary,
        first_counter: u32,
        options: Options,
    ) -> Result<Self, &'static str> {
        let file = &binary.file;
        let backend =
            backend(Architecture::of(file).ok_or("it is neither x86-64 nor AArch64 code")?);
        if file.dynamic.has_text_relocations() {
            return Err("ld.so changes its code too; build it with -fPIC");
        } else if file.section(".gopclntab").or(file.section(".note.go.buildid")).is_some() {
            return Err("Go's runtime cannot work with code that it does not know");
        } else if file.loads().any(|at| at.p_vaddr.saturating_add(at.p_memsz) > LARGEST_OBJECT) {
            return Err("it spans more than 1 GiB of addresses");
        }
        let mut survey = Survey::new(binary, |range, found| backend.decode(file, range, found));
        survey.plt.retain(|_, slot| {
            !options.is_alone || options.timing.is_some() || slot.target.is_some()
        });
        let blocks = if options.counts_calls { survey.functions.len() } else { 0 };
        let mut counters = Counters::new(first_counter, blocks);
        let (mut code, outcomes) = backend.write_stubs(&survey, &mut counters, options);
        code.edits.iter_mut().for_each(|edit| edit.remember_original(file));
        let ranges = file.instruction_ranges();
        let ends = || ranges.iter().flat_map(|range| [range.start, range.end]);
        let span = ends().min().unwrap_or(0)..ends().max().unwrap_or(0);
        if counters.end() > COUNTERS_END {
            return Err("there is too much code to count at once");
        } else if (span.end - span.start).saturating_add(code.here().into()) > backend.reach() {
            return Err("it has more code than a branch can span");
        }
        let probed = (0..outcomes.len()).filter(|&index| outcomes[index].has_timing_probes);
        let mut tail_slots = Vec::from_iter(probed.flat_map(|index| survey.tail_slots(index)));
        tail_slots.sort_by_key(|at| at.slot);
        tail_slots.dedup_by_key(|at| at.slot);
        let functions = survey.functions.iter().zip(outcomes);
        Ok(Self {
            backend,
            span,
            moved: take(&mut code.moved).into(),
            frames: take(&mut code.frames).into(),
            trampolines: take(&mut code.trampolines).into(),
            copies: take(&mut code.copies).into(),
            code,
            counters,
            counts_calls: options.counts_calls,
            counts_instructions: options.counts_instructions,
            functions: functions
                .map(|(surveyed, outcome)| Function::new(surveyed, outcome))
                .collect(),
            tail_slots,
        })
    }

    pub fn stub_bytes(&self) -> u64 {
        self.code.bytes.len() as u64
    }

    /// Returns the stubs, linked for the page at the ELF address `place`, which may be negative.
    /// `first_counters` is the address of the counters of the process's first thread.
    pub fn stubs_at(&self, place: i64, bias: u64, first_counters: u64) -> Vec<u8> {
        let mut bytes = self.code.linked(bias, |word| self.backend.shift(word, -place));
        self.backend.set_first_counters(&mut bytes, first_counters);
        bytes
    }

    /// Returns the offset at which the timing probes expect the address of the arena. The targets of tail
    /// calls follow, each with the function that it leads to.
    pub fn timing_data(&self) -> Option<u64> {
        self.code.timing_data.map(u64::from)
    }

    pub fn has_timing_probes(&self, address: u64) -> bool {
        self.function_around(address).is_some_and(|function| function.has_timing_probes)
    }

    /// If the edits keep a thread from going on at `address`, returns the offset in the stubs where it can.
    pub fn stub_for(&self, address: u64) -> Option<u64> {
        if self.copies.is_covered(address) {
            return self.copies.copy_of(&self.moved, address);
        }
        self.edit_displacing(address).filter(|edit| edit.address != address)?;
        self.code.labels.get(&address).map(|&offset| offset.into())
    }

    /// Returns the edit that keeps the instruction at `address` from running in place, if one does.
    pub fn edit_displacing(&self, address: u64) -> Option<&Edit> {
        let before =
            &self.code.edits[..self.code.edits.partition_point(|edit| edit.address <= address)];
        before.last().filter(|edit| edit.displaces(address))
    }

    /// Returns the last function that starts at or before `address`.
    pub fn function_around(&self, address: u64) -> Option<&Function> {
        self.functions[..self.functions.partition_point(|at| at.address <= address)].last()
    }

    /// Returns the edits to the object's own code, in the order of their addresses.
    pub fn edits(&self, place: i64) -> impl Iterator<Item = Edit> {
        self.code.edits.iter().map(move |edit| edit.linked(|word| self.backend.shift(word, place)))
    }
}

#[cfg(test)]
impl Plan {
    /// Returns a plan without code, whose counters start at `first_counter`.
    pub fn of_counters(
        first_counter: u32,
        functions: Vec<Function>,
        sites: Vec<super::counters::Site>,
    ) -> Self {
        let mut counters = Counters::new(first_counter, functions.len());
        sites.into_iter().for_each(|site| _ = counters.add_site(site));
        let (code, span, moved, frames, trampolines, copies) = Default::default();
        let backend = backend(Architecture::X86_64);
        Self {
            backend,
            code,
            span,
            moved,
            frames,
            trampolines,
            copies,
            counters,
            counts_calls: true,
            counts_instructions: false,
            functions,
            tail_slots: Vec::new(),
        }
    }
}
