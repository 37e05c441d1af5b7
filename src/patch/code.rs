//! The stubs' bytes, and the changes that lead to them. Neither knows yet where the stubs will be.

use std::ops::Range;

use super::x86::JUMP;
use super::{Change, aarch64};
use crate::elf::Architecture;
use crate::model::Moved;

#[derive(Default)]
pub struct Code {
    pub bytes: Vec<u8>,
    /// The positions of distances to the object.
    outward: Vec<u32>,
    pub moved: Vec<Moved>,
    pub framed: Vec<Range<u32>>,
    pub hops: Vec<(u64, u64)>,
    pub edits: Vec<Edit>,
}

/// A change to the object's own code.
pub struct Edit {
    /// The end of the bytes that it writes.
    pub end: u64,
    pub form: Form,
    /// An offset into the stubs.
    pub stub: u32,
}

#[derive(Clone, Copy)]
pub enum Form {
    /// The last four bytes of a branch.
    Displacement,
    Jump,
    /// In place of a call through a slot, and as long, so that the return address stays.
    PaddedCall,
    /// The same for a jump.
    PaddedJump,
    /// A short jump over so many bytes.
    Hop(i8),
    /// An AArch64 branch, still without its distance.
    Word(u32),
}

impl Edit {
    pub fn change(&self, place: i64) -> Change {
        let from_end = place + i64::from(self.stub) - self.end as i64;
        let [a, b, c, d] = (from_end as i32).to_le_bytes();
        let (bytes, length) = match self.form {
            Form::Displacement => ([a, b, c, d, 0, 0], 4),
            Form::Jump => ([JUMP, a, b, c, d, 0], 5),
            Form::PaddedCall => ([0x67, 0xe8, a, b, c, d], 6),
            Form::PaddedJump => ([0x67, JUMP, a, b, c, d], 6),
            Form::Hop(distance) => ([0xeb, distance as u8, 0, 0, 0, 0], 2),
            Form::Word(branch) => {
                let [a, b, c, d] = aarch64::shifted(branch, from_end + 4).to_le_bytes();
                ([a, b, c, d, 0, 0], 4)
            }
        };
        Change { address: self.end - u64::from(length), bytes, length }
    }
}

impl Code {
    pub fn here(&self) -> u32 {
        self.bytes.len() as u32
    }

    pub fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    pub fn number(&mut self, number: u32) -> &mut Self {
        self.put(&number.to_le_bytes())
    }

    /// What comes next holds a distance to the object, written as though the stubs were at 0.
    pub fn mark_outward(&mut self) -> &mut Self {
        self.outward.push(self.here());
        self
    }

    pub fn change_word(&mut self, position: u32, change: impl FnOnce(u32) -> u32) {
        change_word(&mut self.bytes, position, change);
    }

    /// What starts here stands for so many bytes at `origin`. Everywhere else in the stubs, a
    /// call has just been made.
    pub fn stand_for(&mut self, origin: u64, length: u64) -> &mut Self {
        let (offset, length) = (self.here(), length as u32);
        match self.moved.last_mut() {
            Some(last)
                if last.offset + last.length == offset
                    && last.origin + u64::from(last.length) == origin =>
            {
                last.length += length;
            }
            _ => self.moved.push(Moved { offset, length, origin }),
        }
        self
    }

    /// `place` must be a multiple of 4 KiB.
    pub fn linked_at(&self, machine: Architecture, place: i64) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for &position in &self.outward {
            change_word(&mut bytes, position, |word| match machine {
                Architecture::X86_64 => word.wrapping_sub(place as u32),
                Architecture::Aarch64 => aarch64::shifted(word, -place),
            });
        }
        bytes
    }
}

fn change_word(bytes: &mut [u8], position: u32, change: impl FnOnce(u32) -> u32) {
    let word: &mut [u8; 4] = bytes[position as usize..].first_chunk_mut().expect("it was put");
    *word = change(u32::from_le_bytes(*word)).to_le_bytes();
}
