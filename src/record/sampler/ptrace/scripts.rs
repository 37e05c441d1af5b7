//! Reads the script's stack of a thread that stands still.
//!
//! A stack leads to hundreds of small objects, and a system call for each would cost more than all else.
//! They are mostly those of the thread's last sample, so one call fetches the blocks that it needed.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::record::kernel::{Kernel, Tid};
use crate::scripts::{Hints, Loaded, Memory, ScriptStack, Thread};

const BLOCK_BYTES: usize = 1024;
/// One system call takes at most this many ranges.
const MAX_FETCHED: usize = 1024;

#[derive(Default)]
pub struct ScriptHints {
    /// The addresses of the blocks that the thread's last sample has read.
    blocks: Vec<u64>,
    of_interpreters: Vec<Hints>,
}

impl ScriptHints {
    pub fn read(
        &mut self,
        kernel: &dyn Kernel,
        tid: Tid,
        interpreters: &[Arc<Loaded>],
        thread: &Thread,
    ) -> Vec<ScriptStack> {
        if interpreters.is_empty() {
            return Vec::new();
        }
        let bytes = kernel.read_ranges(tid, &joined(&self.blocks));
        let fetched = self.blocks.iter().zip(0..bytes.len() / BLOCK_BYTES);
        let blocks =
            fetched.map(|(&address, index)| (address, Block { index, is_used: false })).collect();
        let mut memory = Blocks { kernel, tid, thread, bytes, blocks, last: None };
        self.of_interpreters.resize_with(interpreters.len(), Hints::default);
        let each = interpreters.iter().zip(&mut self.of_interpreters);
        let stacks = each.map(|(loaded, hints)| loaded.read(&mut memory, thread, hints)).collect();
        let used = memory.blocks.iter().filter(|(_, block)| block.is_used);
        self.blocks = used.map(|(&address, _)| address).take(MAX_FETCHED).collect();
        self.blocks.sort_unstable();
        stacks
    }
}

/// The kernel's work is mostly for each range, and not for each byte.
fn joined(blocks: &[u64]) -> Vec<Range<u64>> {
    let runs = blocks.chunk_by(|&a, &b| a + BLOCK_BYTES as u64 == b);
    runs.map(|run| run[0]..run[0] + (run.len() * BLOCK_BYTES) as u64).collect()
}

struct Block {
    index: usize,
    is_used: bool,
}

struct Blocks<'b> {
    kernel: &'b dyn Kernel,
    tid: Tid,
    /// Its stack is copied already.
    thread: &'b Thread<'b>,
    bytes: Vec<u8>,
    blocks: FxHashMap<u64, Block>,
    /// The address and the index of the block that was read last, which is mostly the next one too.
    last: Option<(u64, usize)>,
}

impl Blocks<'_> {
    /// Returns at least one byte.
    fn bytes_from(&mut self, address: u64) -> Option<&[u8]> {
        let on_stack =
            self.thread.stack.get(address.wrapping_sub(self.thread.stack_pointer) as usize..);
        if let Some(bytes @ [_, ..]) = on_stack {
            return Some(bytes);
        }
        let offset = address as usize % BLOCK_BYTES;
        let start = address - offset as u64;
        let index = match self.last {
            Some((last, index)) if last == start => index,
            _ => self.fetch(start)?,
        };
        self.last = Some((start, index));
        Some(&self.bytes[index * BLOCK_BYTES..][offset..BLOCK_BYTES])
    }

    fn fetch(&mut self, start: u64) -> Option<usize> {
        let block = match self.blocks.entry(start) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let (bytes, index) = (
                    self.kernel.read(self.tid, start, BLOCK_BYTES),
                    self.bytes.len() / BLOCK_BYTES,
                );
                self.bytes.extend(Some(bytes).filter(|bytes| bytes.len() == BLOCK_BYTES)?);
                new.insert(Block { index, is_used: true })
            }
        };
        block.is_used = true;
        Some(block.index)
    }
}

impl Memory for Blocks<'_> {
    fn read(&mut self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let mut filled = 0;
        while filled < buffer.len() {
            let bytes = self.bytes_from(address + filled as u64)?;
            let length = bytes.len().min(buffer.len() - filled);
            buffer[filled..][..length].copy_from_slice(&bytes[..length]);
            filled += length;
        }
        Some(())
    }
}
