//! A stopped thread and its process's memory, as the stack walkers see them.

use std::ops::Range;

use crate::elf::Architecture;

/// One stack may take this many reads, and this many bytes. That ends any walk, whatever the memory holds.
const MAX_READS: u32 = 200_000;
const MAX_BYTES: usize = 16 << 20;
const LONGEST_TEXT: usize = 4096;

pub trait Memory {
    /// Returns `None` unless it can fill all of `buffer`.
    fn read(&mut self, address: u64, buffer: &mut [u8]) -> Option<()>;
}

pub struct Thread<'t> {
    pub architecture: Architecture,
    pub is_leader: bool,
    pub pc: u64,
    pub registers: &'t [Option<u64>],
    pub stack_pointer: u64,
    /// The copy starts at the stack pointer.
    pub stack: &'t [u8],
}

impl Thread<'_> {
    pub(super) fn stack_addresses(&self) -> Range<u64> {
        self.stack_pointer..self.stack_pointer.saturating_add(self.stack.len() as u64)
    }

    /// Returns the values in its registers and on its stack.
    pub(super) fn words(&self) -> impl Iterator<Item = u64> {
        self.registers.iter().flatten().copied().chain([self.pc]).chain(words(self.stack))
    }
}

pub(super) fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word))
}

/// Reads the fields of structures, each at an offset from an untrusted address.
pub(super) struct Reader<'m> {
    memory: &'m mut dyn Memory,
    reads_left: u32,
    bytes_left: usize,
}

impl<'m> Reader<'m> {
    pub fn new(memory: &'m mut dyn Memory) -> Self {
        Self { memory, reads_left: MAX_READS, bytes_left: MAX_BYTES }
    }

    /// Once this holds, every read fails, so a missing value says nothing.
    pub fn is_exhausted(&self) -> bool {
        self.reads_left == 0
    }

    pub fn array<const N: usize>(&mut self, base: u64, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(base, offset, &mut bytes).map(|()| bytes)
    }

    pub fn word(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.array(base, offset).map(u64::from_le_bytes)
    }

    pub fn int(&mut self, base: u64, offset: u64) -> Option<i32> {
        self.array(base, offset).map(i32::from_le_bytes)
    }

    pub fn byte(&mut self, base: u64, offset: u64) -> Option<u8> {
        self.array(base, offset).map(u8::from_le_bytes)
    }

    pub fn bytes(&mut self, base: u64, offset: u64, length: u64) -> Option<Vec<u8>> {
        let length = usize::try_from(length).ok()?;
        self.bytes_left = self.bytes_left.checked_sub(length)?;
        let mut bytes = vec![0; length];
        self.fill(base, offset, &mut bytes).map(|()| bytes)
    }

    /// Reads the bytes of a name or a path.
    pub fn text(&mut self, base: u64, offset: u64, length: u64) -> Option<Vec<u8>> {
        (length <= LONGEST_TEXT as u64).then(|| self.bytes(base, offset, length))?
    }

    fn fill(&mut self, base: u64, offset: u64, buffer: &mut [u8]) -> Option<()> {
        self.reads_left = self.reads_left.checked_sub(1)?;
        let address = base.checked_add(offset).filter(|_| base != 0)?;
        address.checked_add(buffer.len() as u64)?;
        self.memory.read(address, buffer)
    }
}
