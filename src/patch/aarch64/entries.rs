//! Chooses the instruction at each entry that makes way for a branch.

use super::encoding::RET;
use super::reading::{can_move, is_label, is_landing_mark, word_at};
use crate::elf::ElfFile;
use crate::model::Skip;
use crate::patch::survey::{Function, Survey};

#[derive(Clone, Copy)]
pub struct Entry {
    /// The landing mark that stays before it.
    pub mark: Option<u32>,
    pub address: u64,
    pub word: u32,
}

impl Entry {
    fn at(file: &ElfFile, start: u64) -> Option<Self> {
        let mark = Some(word_at(file, start)?).filter(|&word| is_landing_mark(word));
        let address = start + if mark.is_some() { 4 } else { 0 };
        Some(Self { mark, address, word: word_at(file, address)? })
    }

    pub fn choose(survey: &Survey, function: &Function) -> Result<Self, Skip> {
        let entry = Self::at(&survey.binary.file, function.range.start);
        let entry =
            entry.filter(|at| at.address + 4 <= function.range.end).ok_or(Skip::TooShort)?;
        if survey.has_entrance_in(function.range.start + 1..entry.address + 4)
            || is_label(entry.word)
        {
            return Err(Skip::JumpedInto);
        }
        if can_move(entry.word) { Ok(entry) } else { Err(Skip::Unmovable) }
    }
}

pub fn room_in_empty_function(file: &ElfFile, start: u64) -> Option<u64> {
    Entry::at(file, start).filter(|entry| entry.word == RET).map(|entry| entry.address)
}
