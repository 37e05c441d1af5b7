//! The histogram that LD_PROFILE files and gmon.out share. W is the pointer size.
//!
//! ```text
//! low W, high W, bins u32, samples per second u32, "seconds" in 15 bytes, "s", bins × u16
//! ```

use std::ops::Range;

use crate::bytes::{Bytes, Layout};
use crate::model::{Bin, Finding, Frame, Recording, Region};

/// The scale at which every bin is 4 bytes wide.
pub const FOUR_BYTE_BINS: u64 = 1 << 15;
/// A bin this full may be about to wrap, so its neighbours may have.
const NEARLY_FULL: u64 = 60_000;

pub struct Histogram {
    pub range: Range<u64>,
    pub bins: u64,
    pub rate: u32,
    pub is_in_seconds: bool,
    /// Where the bins lie in the file, which may be shorter.
    pub data: Range<usize>,
    pub layout: Layout,
}

impl Histogram {
    pub fn parse(bytes: &[u8], offset: usize, layout: Layout) -> Option<Self> {
        let word = layout.word_size;
        let header = bytes.get(offset..)?.get(..2 * word + 24)?;
        let bins = layout.u32(header, 2 * word)?;
        let start = offset + header.len();
        Some(Self {
            range: layout.word(header, 0)?..layout.word(header, word)?,
            bins: bins.into(),
            rate: layout.u32(header, 2 * word + 4)?,
            is_in_seconds: header[2 * word + 8..].starts_with(b"seconds"),
            data: start..start.saturating_add((bins as usize).saturating_mul(2)),
            layout,
        })
    }

    /// Adds the bins that have samples. Bin `i` starts at `low + 2 * ceil(i * 65536 / scale)`.
    pub fn add_to(&self, recording: &mut Recording, bytes: &Bytes, scale: u64) {
        const STRIDE: usize = 64;
        let start_of = |bin: u64| 2 * (bin << 16).div_ceil(scale);
        let mut next = 0;
        for part in bytes.data_within(self.data.clone()) {
            // A bin can straddle the edge of a hole.
            let first = ((part.start - self.data.start) / 2).max(next);
            next = (part.end - self.data.start).div_ceil(2);
            let data = &bytes[self.data.clone()][2 * first..2 * next];
            for (stride, chunk) in data.chunks(2 * STRIDE).enumerate() {
                if chunk.iter().fold(0, |any, byte| any | byte) == 0 {
                    continue;
                }
                let counts = (0..STRIDE).map_while(|within| self.layout.u16(chunk, 2 * within));
                for (within, samples) in counts.enumerate().filter(|&(_, samples)| samples > 0) {
                    let bin = (first + stride * STRIDE + within) as u64;
                    let bin = Bin {
                        address: self.range.start.wrapping_add(start_of(bin)),
                        width: (start_of(bin + 1) - start_of(bin)).min(255) as u8,
                    };
                    let frame = Frame::Range { object: Region::SOLE_OBJECT, bin };
                    recording.samples.add(&[frame], samples.into());
                }
            }
            bytes.release(data);
        }
    }
}

pub fn note_full_bins(recording: &mut Recording) {
    if recording.samples.list.iter().any(|sample| sample.weight >= NEARLY_FULL) {
        recording.findings.push(Finding::BinNearWrap);
    }
}
