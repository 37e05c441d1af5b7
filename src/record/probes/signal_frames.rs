//! Finds where the signal handlers of a running process may return to, since no edit may cover such a place.
//!
//! A handler's frame can lie on any stack, also on one that no thread is on: a handler may switch to another
//! coroutine. So all memory is searched, while the process runs. Later signals pass through the tracer.

use std::cmp::Reverse;
use std::ops::Range;

use super::layout::Layout;
use super::process::Process;
use crate::record::kernel::registers::x86;
use crate::record::kernel::{Kernel, Tid};

/// Between two steps, soprof sees to the threads that have stopped.
const STEP_BYTES: u64 = 8 << 20;
const MAX_USED_BYTES: u64 = 1 << 30;
const MAX_STEPS: u32 = 1 << 15;
/// In a frame, the flags and the code segment follow the program counter.
const WORDS: usize = 3;

pub struct FrameSearch {
    tid: Tid,
    /// The smallest comes last and so is searched first, as stacks are small beside a heap.
    mappings: Vec<Range<u64>>,
    used_bytes: u64,
    steps: u32,
}

impl FrameSearch {
    pub fn new(tid: Tid, layout: Layout) -> Self {
        let mut mappings = layout.writable;
        mappings.sort_by_key(|mapping| Reverse(mapping.end - mapping.start));
        Self { tid, mappings, used_bytes: 0, steps: 0 }
    }

    /// Returns `None` once it is done. It also finds the frames of handlers that have returned.
    pub fn step(&mut self, kernel: &dyn Kernel, process: &mut Process) -> Option<()> {
        let Range { start, end } = self.mappings.pop()?;
        let rest = start.saturating_add(STEP_BYTES).min(end)..end;
        for pages in kernel.used_pages(self.tid, start..rest.start) {
            let bytes = kernel.read(
                self.tid,
                pages.start,
                (pages.end - pages.start) as usize + 8 * (WORDS - 1),
            );
            self.used_bytes += pages.end - pages.start;
            for found in
                memchr::memchr_iter(x86::CODE_SEGMENT_64 as u8, &bytes).filter(|at| at % 8 == 0)
            {
                let frame = found
                    .checked_sub(8 * (WORDS - 1))
                    .and_then(|at| bytes[at..].first_chunk::<{ 8 * WORDS }>());
                if let Some([pc, _, [_, 0, ..]]) = frame.map(|frame| frame.as_chunks::<8>().0) {
                    process.note_interrupted(u64::from_le_bytes(*pc));
                }
            }
        }
        self.mappings.extend((!rest.is_empty()).then_some(rest));
        self.steps += 1;
        (self.used_bytes < MAX_USED_BYTES && self.steps < MAX_STEPS).then_some(())
    }
}
