//! The stubs' bytes, and the changes that lead to them. Neither knows yet where the stubs will be.

use super::Change;
use crate::model::Moved;

pub const JUMP: u8 = 0xe9;

#[derive(Default)]
pub struct Code {
    pub bytes: Vec<u8>,
    /// The positions of displacements into the object, written as though the stubs were at 0.
    outward: Vec<u32>,
    pub moved: Vec<Moved>,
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
}

impl Edit {
    pub fn change(&self, place: i64) -> Change {
        let [a, b, c, d] = ((place + i64::from(self.stub) - self.end as i64) as i32).to_le_bytes();
        let (bytes, length) = match self.form {
            Form::Displacement => ([a, b, c, d, 0, 0], 4),
            Form::Jump => ([JUMP, a, b, c, d, 0], 5),
            Form::PaddedCall => ([0x67, 0xe8, a, b, c, d], 6),
            Form::PaddedJump => ([0x67, JUMP, a, b, c, d], 6),
            Form::Hop(distance) => ([0xeb, distance as u8, 0, 0, 0, 0], 2),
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

    /// A displacement to an ELF address, in an instruction that has so many `more` bytes after it.
    pub fn reach_object(&mut self, address: u64, more: usize) -> &mut Self {
        self.outward.push(self.here());
        self.number((address as u32).wrapping_sub(self.here() + 4 + more as u32))
    }

    /// A displacement to an offset in the stubs.
    pub fn reach_stub(&mut self, offset: u32) -> &mut Self {
        self.number(offset.wrapping_sub(self.here() + 4))
    }

    /// A displacement for [`Self::aim`] to fill in. Returns its position.
    pub fn reach_later(&mut self) -> u32 {
        self.number(0).here() - 4
    }

    pub fn aim(&mut self, position: u32, offset: u32) {
        let distance = offset.wrapping_sub(position + 4).to_le_bytes();
        self.bytes[position as usize..][..4].copy_from_slice(&distance);
    }

    pub fn aim_here(&mut self, position: u32) {
        self.aim(position, self.here());
    }

    /// What starts here stands for so many bytes at `origin`. Everywhere else in the stubs, the
    /// return address is on top of the stack.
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

    pub fn linked_at(&self, place: i64) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for &position in &self.outward {
            let field: &mut [u8; 4] =
                bytes[position as usize..].first_chunk_mut().expect("it was put");
            *field = u32::from_le_bytes(*field).wrapping_sub(place as u32).to_le_bytes();
        }
        bytes
    }
}
