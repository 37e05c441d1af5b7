//! `gmon.out` in the BSD layouts, which newlib and embedded systems write. W is the pointer size.
//!
//! ```text
//! low W, high W, bytes in header and histogram u32
//! since 4.4BSD: version u32, samples per second u32, 12 spare bytes; else padding to W
//! bins × u16
//! for each arc: from W, to W, count W
//! ```

use super::histogram::Histogram;
use super::{InputError, gmon};
use crate::bytes::{Bytes, Layout};
use crate::model::{Arc, Recording};

const WHAT: &str = "this gmon.out in the BSD layout";
const VERSION: u32 = 0x0005_1879;
/// The old layout states none. gprof assumes the same.
const USUAL_RATE: u32 = 100;

pub fn recognise(bytes: &[u8]) -> bool {
    histogram(bytes).is_some()
}

/// There is no magic, so the old layout is known by bins that suit its range.
fn histogram(bytes: &[u8]) -> Option<Histogram> {
    let parse = |layout: Layout, is_new: bool| {
        let word = layout.word_size;
        let range = layout.word(bytes, 0)?..layout.word(bytes, word)?;
        let (length, end) = (range.end.checked_sub(range.start)?, layout.u32(bytes, 2 * word)?);
        let (start, rate) = match is_new {
            true if layout.u32(bytes, 2 * word + 4)? != VERSION => return None,
            true => (2 * word + 24, layout.u32(bytes, 2 * word + 8)?),
            false => (3 * word, USUAL_RATE),
        };
        let size = u64::from(end).checked_sub(start as u64)?;
        let suits_range = (length / 4..=length.saturating_add(64)).contains(&size)
            && (64..1 << 27).contains(&size)
            && !bytes.starts_with(b"\x7fELF");
        let data = start..end as usize;
        (size % 2 == 0 && (is_new || suits_range)).then_some(Histogram {
            range,
            bins: size / 2,
            rate,
            is_in_seconds: true,
            data,
            layout,
        })
    };
    let find = |is_new| Layout::ALL.into_iter().find_map(|layout| parse(layout, is_new));
    find(true).or_else(|| find(false))
}

pub fn read(bytes: &Bytes) -> Result<Recording, InputError> {
    let histogram = histogram(bytes).ok_or(InputError::Cut(WHAT, "its header"))?;
    let (layout, word) = (histogram.layout, histogram.layout.word_size);
    let records = bytes.get(histogram.data.end..).ok_or(InputError::Cut(WHAT, "its histogram"))?;
    let mut arcs = Vec::new();
    for record in records.chunks(3 * word) {
        let [from, to, count] = [0, word, 2 * word].map(|at| layout.word(record, at));
        let (to, count) = to.zip(count).ok_or(InputError::Cut(WHAT, "an arc"))?;
        arcs.extend((count > 0).then_some(Arc { from, to, count }));
    }
    gmon::recording_of(bytes, &[histogram], arcs, word)
}
