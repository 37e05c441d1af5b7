//! Plans how to change an object's code so that it counts its calls. It makes no system call.
//!
//! Branches are led to stubs that count, run any instructions that were displaced, and go on. No
//! return address changes, so exceptions and unwinders work as before.

mod aarch64;
mod branch;
#[cfg(any(test, fuzzing))]
pub mod check;
mod code;
pub mod counters;
mod hook;
mod survey;
#[cfg(test)]
mod tests;
mod x86;

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use crate::elf::{Architecture, Binary};
use crate::model::{Moved, Skip};
#[cfg(target_arch = "aarch64")]
pub use aarch64::{THREAD_WORD, thread_word};
use code::{Code, Edit};
use counters::Counters;
pub use hook::{HOOK_SIGNAL, Hook};
use survey::{Role, Survey};

/// A distance to data has 32 bits, and must reach from the stubs to all of the object.
const LARGEST_OBJECT: u64 = 1 << 30;

pub struct Plan {
    machine: Architecture,
    code: Code,
    /// The ELF addresses of the object's code.
    pub span: Range<u64>,
    pub moved: Arc<[Moved]>,
    /// Sorted: the offsets in the stubs at which those have a frame.
    pub framed: Arc<[Range<u32>]>,
    /// Sorted: the jumps that were put into padding, each with the address that leads there.
    pub hops: Arc<[(u64, u64)]>,
    pub counters: Counters,
    /// In the order of their addresses.
    pub functions: Vec<Function>,
    pub sites: Vec<Site>,
}

struct Written {
    code: Code,
    sites: Vec<Site>,
    counters: Counters,
}

pub struct Function {
    pub address: u64,
    pub skip: Option<Skip>,
    /// Some of its tail calls are not counted at the jump.
    pub hides_jumps: bool,
}

impl Function {
    /// With what its machine's plan has found beyond the survey.
    fn new(surveyed: &survey::Function, skip: Option<Skip>, hides_jumps: bool) -> Self {
        let skip = if let Role::Unsafe(reason) = surveyed.role { Some(reason) } else { skip };
        let is_opaque = surveyed.can_run_off_its_end || skip == Some(Skip::Undecodable);
        Self { address: surveyed.range.start, skip, hides_jumps: hides_jumps || is_opaque }
    }
}

/// An instruction with a counter.
pub struct Site {
    /// Its end, which for a call is the return address.
    pub end: u64,
    pub is_jump: bool,
    /// Whose calls the counter counts. Jumps that went elsewhere are in the thread's table.
    pub callee: Option<u64>,
    pub is_through_plt: bool,
    /// The dynamic symbol that it goes to, or 0.
    pub symbol: u32,
}

impl Plan {
    /// Its counters start at offset `first_counter` of each thread's. An error says why none of the
    /// object can be counted. If it `is_alone` in being counted, jumps out of it are not followed.
    pub fn new(binary: &Binary, first_counter: u32, is_alone: bool) -> Result<Self, &'static str> {
        let file = &binary.file;
        let machine = Architecture::of(file).ok_or("it is neither x86-64 nor AArch64 code")?;
        if file.dynamic.has_text_relocations() {
            return Err("ld.so changes its code too; build it with -fPIC");
        } else if file.section(".gopclntab").or(file.section(".note.go.buildid")).is_some() {
            return Err("Go's runtime cannot work with code that it does not know");
        } else if file.loads().any(|at| at.p_vaddr.saturating_add(at.p_memsz) > LARGEST_OBJECT) {
            return Err("it spans more than 1 GiB of addresses");
        }
        let (read, write): (survey::Reader, fn(&Survey, _) -> _) = match machine {
            Architecture::X86_64 => (x86::read, x86::write),
            Architecture::Aarch64 => (aarch64::read, aarch64::write),
        };
        let mut survey = Survey::new(binary, read);
        survey.plt.retain(|_, slot| !is_alone || slot.target.is_some());
        let counters = Counters::new(first_counter, survey.functions.len());
        let (Written { mut code, sites, counters }, functions) = write(&survey, counters);
        let ranges = file.instruction_ranges();
        let ends = || ranges.iter().flat_map(|range| [range.start, range.end]);
        let span = ends().min().unwrap_or(0)..ends().max().unwrap_or(0);
        if counters.end() > counters::THREAD_BYTES {
            return Err("there are too many functions and calls to count at once");
        } else if (span.end - span.start).saturating_add(code.here().into()) > reach(machine) {
            return Err("it has more code than a branch can span");
        }
        Ok(Self {
            machine,
            span,
            moved: take(&mut code.moved).into(),
            framed: take(&mut code.framed).into(),
            hops: take(&mut code.hops).into(),
            code,
            counters,
            functions,
            sites,
        })
    }

    pub fn stub_bytes(&self) -> u64 {
        self.code.bytes.len() as u64
    }

    /// The stubs, for a page with this ELF address, which may be negative, in a process whose first
    /// thread has its counters at `first_counters`.
    pub fn stubs_at(&self, place: i64, first_counters: u64) -> Vec<u8> {
        let mut bytes = self.code.linked_at(self.machine, place);
        if self.machine == Architecture::Aarch64 {
            bytes[aarch64::FIRST_COUNTERS as usize..][..8]
                .copy_from_slice(&first_counters.to_le_bytes());
        }
        bytes
    }

    /// The changes to the object's own code, in the order of their addresses.
    pub fn edits(&self, place: i64) -> impl Iterator<Item = Change> {
        self.code.edits.iter().map(move |edit: &Edit| edit.change(place))
    }
}

/// How far apart any byte of the code and any byte of its stubs may be.
pub fn reach(machine: Architecture) -> u64 {
    match machine {
        Architecture::X86_64 => x86::REACH,
        Architecture::Aarch64 => aarch64::REACH,
    }
}

/// A few bytes to write at an ELF address.
pub struct Change {
    pub address: u64,
    bytes: [u8; 6],
    length: u8,
}

impl Change {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}
