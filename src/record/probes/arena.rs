//! The memory that a program shares with soprof. It is a file that soprof keeps open, so the counts
//! outlive the program however that ends, and only the pages that a thread touches take room.
//!
//! A program and its forks have one arena. The first page holds the lifeline and a request word for
//! each process, which its loader hook sets. Each thread's counters are a slot after that. A process
//! maps only as much of the file as its own threads need.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;

use rustc_hash::FxHashMap;

use super::timing::SlotTimers;
use crate::patch::counters::{NEXT_RECORD, Record};
use crate::patch::timers::shared;
use crate::record::kernel::SharedFile;
use crate::record::kernel::host::page_size;

pub const FILE_NAME: &CStr = c"soprof-counters";
/// The file is sparse, and grows by this much at a time.
pub const FILE_STEP: u64 = 64 << 20;
/// The request words come before this one.
const DOORBELL: usize = shared::DOORBELL as usize / 4;
const MIN_RECORDS: u64 = 4096;
const MAX_RECORDS: u64 = 1 << 18;
/// Room for the counters of some later plugin spares the threads a move to larger slots.
const COUNTERS_STEP: u64 = 16 << 10;

/// The offsets in a slot at which its records start and end.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    pub records: u64,
    pub end: u64,
}

impl Shape {
    /// Counters end at `counters_end`. The `functions` that are counted, and all the `code_bytes`
    /// that may call them, decide how many callers there is room for.
    pub fn new(counters_end: u64, functions: u64, code_bytes: u64) -> Self {
        let records = counters_end.next_multiple_of(COUNTERS_STEP);
        let count = (MIN_RECORDS + 4 * functions + code_bytes / 512).min(MAX_RECORDS);
        Self {
            records,
            end: (records + count * Record::BYTES).next_multiple_of(page_size() as u64),
        }
    }
}

/// One thread's counters. A later thread of the same process goes on counting in them.
pub struct Slot {
    pub offset: u64,
    pub shape: Shape,
    /// A thread may be running while its counters are read, so they are never reset. This holds the
    /// values that were read last, by their offsets.
    pub already_read: FxHashMap<u64, u64>,
    pub timers: SlotTimers,
}

impl Slot {
    pub fn end(&self) -> u64 {
        self.offset + self.shape.end
    }
}

pub struct Arena {
    pub file: Box<dyn SharedFile>,
    length: u64,
    /// The end of each slot that is taken, by its offset.
    taken: BTreeMap<u64, u64>,
    /// Which words of the first page are taken. The first is the lifeline.
    words: Vec<bool>,
}

impl Arena {
    /// The file must have [`FILE_STEP`] bytes.
    pub fn new(file: Box<dyn SharedFile>, has_timers: bool) -> Self {
        let owners = has_timers.then_some((shared::OWNERS.into(), shared::END.into()));
        Self { file, length: FILE_STEP, taken: owners.into_iter().collect(), words: vec![true] }
    }

    /// Returns whether a timing probe has waited for soprof since the last time.
    pub fn take_doorbell(&self) -> bool {
        let has_rung = self.file.word(DOORBELL) != 0;
        if has_rung {
            self.file.clear_word(DOORBELL);
        }
        has_rung
    }

    /// Returns the index of a request word, unless all are taken.
    pub fn take_word(&mut self) -> Option<usize> {
        let index = self.words.iter().position(|&is_taken| !is_taken).unwrap_or(self.words.len());
        (index < DOORBELL).then_some(())?;
        self.words.resize(self.words.len().max(index + 1), false);
        self.words[index] = true;
        Some(index)
    }

    pub fn give_back_word(&mut self, index: usize) {
        self.file.clear_word(index);
        self.words[index] = false;
    }

    /// Lets any hook go on that asks through the word of a process which has ended.
    pub fn clear_free_words(&self) {
        let free = self.words.iter().enumerate().filter(|(_, is_taken)| !**is_taken);
        free.for_each(|(index, _)| self.file.clear_word(index));
    }

    /// Takes the first place that is large enough, which keeps the mappings small.
    pub fn take_slot(&mut self, shape: Shape) -> io::Result<Slot> {
        let mut offset = page_size() as u64;
        for (&start, &end) in &self.taken {
            if offset + shape.end <= start {
                break;
            }
            offset = end;
        }
        let slot = Slot {
            offset,
            shape,
            already_read: FxHashMap::default(),
            timers: SlotTimers::default(),
        };
        if slot.end() > self.length {
            self.file.set_length(slot.end().next_multiple_of(FILE_STEP))?;
            self.length = slot.end().next_multiple_of(FILE_STEP);
        }
        let header = [shape.records, shape.end].map(|offset| (offset as u32).to_le_bytes());
        self.file.write(offset + u64::from(NEXT_RECORD), header.as_flattened())?;
        self.taken.insert(offset, slot.end());
        Ok(slot)
    }

    /// A slot that cannot be emptied stays taken.
    pub fn give_back_slot(&mut self, slot: &Slot) {
        if self.file.clear(slot.offset, slot.shape.end).is_ok() {
            self.taken.remove(&slot.offset);
        }
    }
}
