//! Source references, which R keeps only if it is asked to.

use std::path::Path;

use rustc_hash::FxHashMap;

use super::objects::{BYTECODE, CAR, CDR, ELEMENTS, Heap, INTEGERS, LENGTH, LIST};

/// The compiler puts the tables of locations last among a function's constants.
const MAX_TABLES: u64 = 4;
const INSTRUCTION_BYTES: u64 = 8;

/// A range of a source file.
pub struct Span {
    pub file: String,
    /// Each is a line and a byte in it.
    pub first: (u32, u32),
    pub last: (u32, u32),
}

impl Span {
    pub fn contains(&self, inner: &Self) -> bool {
        self.first <= inner.first && inner.last <= self.last && self.file == inner.file
    }
}

/// The path of each source file that this stack has led to.
#[derive(Default)]
pub struct Sources(FxHashMap<u64, Option<String>>);

impl Sources {
    pub fn span(&mut self, heap: &mut Heap, reference: u64) -> Option<Span> {
        let mut position =
            |index| heap.integer(reference, index).zip(heap.integer(reference, index + 1));
        let (first, last) = (position(0)?, position(2)?);
        let source = heap.attribute(reference, "srcfile")?;
        let file = self.0.entry(source).or_insert_with(|| path_of(heap, source)).clone()?;
        Some(Span { file, first, last })
    }
}

/// What R's prompt has read has no file, and its lines count from each statement.
fn path_of(heap: &mut Heap, source: u64) -> Option<String> {
    let mut text = |name| heap.variable(source, name).and_then(|value| heap.first_string(value));
    let name = text("filename").filter(|name| !name.is_empty())?;
    let folder = text("wd").filter(|_| !name.starts_with(['<', '~'])).unwrap_or_default();
    Some(Path::new(&folder).join(name).display().to_string())
}

/// Returns the index of the instruction that the variable at `pc_address` points to, if that is in `body`.
pub fn instruction_index(heap: &mut Heap, body: u64, pc_address: u64) -> Option<u64> {
    let code = heap.field(body, BYTECODE, CAR)?;
    let offset = heap.reader.word(pc_address, 0)?.checked_sub(code.checked_add(ELEMENTS)?)?;
    (offset / 4 < heap.field(code, INTEGERS, LENGTH)?).then_some(offset / INSTRUCTION_BYTES)
}

pub fn reference_in_bytecode(heap: &mut Heap, body: u64, instruction: u64) -> Option<u64> {
    let constants = heap.field(body, BYTECODE, CDR)?;
    let count = heap.field(constants, LIST, LENGTH)?;
    let table = (count.saturating_sub(MAX_TABLES)..count).rev().find_map(|index| {
        let constant = heap.element(constants, LIST, index).filter(|&at| heap.is(at, INTEGERS))?;
        let class = heap.attribute(constant, "class")?;
        (heap.first_string(class)? == "srcrefsIndex").then_some(constant)
    })?;
    let index = heap.integer(table, instruction)?;
    heap.element(constants, LIST, index.into())
}
