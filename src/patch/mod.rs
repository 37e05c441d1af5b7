//! Plans how to change an x86-64 object's code so that it counts its calls. It makes no system call.
//!
//! A direct call or tail call gets a new displacement, to a stub with a counter of its own. All other
//! calls pass the callee's entry, where a jump leads to a stub that counts by return address and then
//! runs the instructions that the jump displaced. No return address changes, and no stub moves the
//! stack pointer, so exceptions and unwinders work as before.

mod branch;
#[cfg(any(test, fuzzing))]
pub mod check;
mod code;
pub mod counters;
mod flags;
mod padding;
mod regions;
mod routines;
mod sequences;
mod stubs;
mod survey;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use crate::elf::{Binary, Isa};
use crate::model::{Moved, Skip};
use code::{Code, Edit};
use counters::Counters;
pub use regions::room_in_empty_function;
pub use routines::{HOOK_SIGNAL, loader_hook};
use survey::{Role, Survey};

/// A displacement has 32 bits, and must reach from the object to its stubs.
const LARGEST_OBJECT: u64 = 1 << 30;

pub struct Plan {
    code: Code,
    pub moved: Arc<[Moved]>,
    /// Sorted: the jumps that were put into padding, each with the address that leads there.
    pub hops: Arc<[(u64, u64)]>,
    pub counters: Counters,
    /// In the order of their addresses.
    pub functions: Vec<Function>,
    pub sites: Vec<Site>,
}

pub struct Function {
    pub address: u64,
    pub skip: Option<Skip>,
    /// Some of its tail calls are not counted at the jump.
    pub hides_jumps: bool,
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
        if Isa::of(file) != Some(Isa::X86_64) || file.layout.word_size != 8 {
            return Err("it is not x86-64 code");
        } else if file.dynamic.has_text_relocations() {
            return Err("ld.so changes its code too; build it with -fPIC");
        } else if file.section(".gopclntab").or(file.section(".note.go.buildid")).is_some() {
            return Err("Go's runtime cannot work with code that it does not know");
        } else if file.loads().any(|at| at.p_vaddr.saturating_add(at.p_memsz) > LARGEST_OBJECT) {
            return Err("it spans more than 1 GiB of addresses");
        }
        let mut survey = Survey::new(binary);
        survey.plt.retain(|_, slot| !is_alone || slot.target.is_some());
        let layouts = regions::choose(&survey);
        let counters = Counters::new(first_counter, survey.functions.len());
        let (mut code, sites, counters) = stubs::write(&survey, &layouts, counters);
        if counters.end() > counters::THREAD_BYTES {
            return Err("there are too many functions and calls to count at once");
        }
        let describe = |(function, layout): (&survey::Function, &regions::Layout)| Function {
            address: function.range.start,
            skip: match function.role {
                Role::Unsafe(reason) => Some(reason),
                _ => layout.skip,
            },
            hides_jumps: layout.hides_jumps,
        };
        let functions = survey.functions.iter().zip(&layouts).map(describe).collect();
        let regions = layouts.iter().flat_map(regions::Layout::regions);
        let mut hops: Vec<_> = regions.filter_map(|at| Some((at.hop?, at.moved.start))).collect();
        hops.sort_unstable();
        Ok(Self {
            moved: std::mem::take(&mut code.moved).into(),
            hops: hops.into(),
            code,
            counters,
            functions,
            sites,
        })
    }

    pub fn stub_bytes(&self) -> u64 {
        self.code.bytes.len() as u64
    }

    /// The stubs, for a place with this ELF address. It may be negative.
    pub fn stubs_at(&self, place: i64) -> Vec<u8> {
        self.code.linked_at(place)
    }

    /// The changes to the object's own code, in the order of their addresses.
    pub fn edits(&self, place: i64) -> impl Iterator<Item = Change> {
        self.code.edits.iter().map(move |edit: &Edit| edit.change(place))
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
