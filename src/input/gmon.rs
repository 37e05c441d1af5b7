//! `gmon.out` from a program built with `-pg`, and gprof's `gmon.sum`. W is the pointer size.
//!
//! ```text
//! "gmon", version 1 u32, 12 spare bytes, then records in any order:
//! tag 0 u8, histogram
//! tag 1 u8, from W, to W, count u32
//! tag 2 u8, number of blocks u32, then for each: address W, count W
//! ```

use std::ops::Range;

use super::InputError;
use super::histogram::{self, Histogram};
use crate::bytes::{Bytes, Layout};
use crate::model::{Arc, CountSet, Counting, Recording, Region, Scope, Source};

const WHAT: &str = "this gmon.out";
const FIRST_RECORD: usize = 20;

pub fn recognise(bytes: &[u8]) -> bool {
    bytes.starts_with(b"gmon")
}

pub fn read(bytes: &Bytes) -> Result<Recording, InputError> {
    if bytes.len() <= FIRST_RECORD {
        return Err(InputError::Cut(WHAT, "its header"));
    }
    // The file does not give its word size. A histogram's unit shows it, or else only a full parse.
    let has_unit = |&layout: &Layout| {
        Histogram::parse(bytes, FIRST_RECORD + 1, layout).is_some_and(|found| found.is_in_seconds)
    };
    let mut layouts: Vec<_> = Layout::ALL.into();
    layouts.retain(|layout| layout.u32(bytes, 4) == Some(1));
    if layouts.iter().any(has_unit) {
        layouts.retain(has_unit);
    }
    let attempts = layouts.into_iter().map(|layout| read_records(bytes, layout));
    attempts
        .reduce(|first, second| first.or_else(|error| second.map_err(|_| error)))
        .unwrap_or_else(|| Err(InputError::Damaged(WHAT, "its version is not 1".into())))
}

fn read_records(bytes: &Bytes, layout: Layout) -> Result<Recording, InputError> {
    let word = layout.word_size;
    let (mut histograms, mut arcs) = (Vec::new(), Vec::new());
    let mut offset = FIRST_RECORD;
    while let Some(&tag) = bytes.get(offset) {
        let record = &bytes[offset + 1..];
        offset = match tag {
            0 => {
                let histogram = Histogram::parse(bytes, offset + 1, layout)
                    .filter(|histogram| histogram.data.end <= bytes.len())
                    .ok_or(InputError::Cut(WHAT, "a histogram"))?;
                let end = histogram.data.end;
                histograms.push(histogram);
                end
            }
            1 => {
                let count = layout.u32(record, 2 * word).ok_or(InputError::Cut(WHAT, "an arc"))?;
                if let (from, Some(to), 1..) =
                    (layout.word(record, 0), layout.word(record, word), count)
                {
                    arcs.push(Arc { from, to, count: count.into() });
                }
                offset + 1 + 2 * word + 4
            }
            2 => (layout.u32(record, 0))
                .and_then(|blocks| (blocks as usize).checked_mul(2 * word)?.checked_add(offset + 5))
                .filter(|&end| end <= bytes.len())
                .ok_or(InputError::Cut(WHAT, "a table of basic blocks"))?,
            _ => {
                let cause = format!("the record at byte {offset} has the unknown tag {tag}");
                return Err(InputError::Damaged(WHAT, cause));
            }
        };
    }
    recording_of(bytes, &histograms, arcs, word)
}

pub(super) fn recording_of(
    bytes: &Bytes,
    histograms: &[Histogram],
    arcs: Vec<Arc>,
    word: usize,
) -> Result<Recording, InputError> {
    let nowhere = Scope::Program(Region::of_sole_object(0..0));
    let mut recording = Recording::of_histogram(Source::Gmon, 0.01, nowhere);
    let counting = Counting::Prologue { bucket: 2 * word as u64 };
    recording.counts.push(CountSet { object: Region::SOLE_OBJECT, counting, arcs });
    add_histograms(&mut recording, bytes, histograms)?;
    Ok(recording)
}

fn add_histograms(
    recording: &mut Recording,
    bytes: &Bytes,
    histograms: &[Histogram],
) -> Result<(), InputError> {
    let Some(first) = histograms.first() else { return Ok(()) };
    let mut covered = first.range.clone();
    for histogram in histograms {
        if histogram.rate == 0 || histogram.rate != first.rate {
            return Err(InputError::Damaged(
                WHAT,
                "its sampling rate is 0, or not constant".into(),
            ));
        }
        let scale = scale(&histogram.range, histogram.bins).ok_or_else(|| {
            InputError::Damaged(WHAT, "a histogram's range does not fit its bins".into())
        })?;
        histogram.add_to(recording, bytes, scale);
        covered = covered.start.min(histogram.range.start)..covered.end.max(histogram.range.end);
    }
    histogram::note_full_bins(recording);
    recording.seconds_per_sample = 1.0 / f64::from(first.rate);
    recording.scope = Scope::Program(Region::of_sole_object(covered));
    Ok(())
}

/// The scale that the sampler used. The file omits it, and it must be recomputed to the last bit:
/// spreading the bins evenly, as gprof does, moves samples into the function before.
fn scale(range: &Range<u64>, bins: u64) -> Option<u64> {
    let length = range.end.checked_sub(range.start)?;
    if 2 * bins >= length {
        return Some(1 << 16);
    }
    Some(((2 * bins) as f32 / length as f32 * 65536.0) as u64).filter(|&scale| scale > 0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_scale_is_the_one_that_glibc_used() {
        for (length, bins, scale) in [
            (0x1270, 1180, 32768),
            (0x1b48, 1748, 32805),
            (0x1454, 1304, 32843),
            (0x62ce8, 101180, 32768),
        ] {
            assert_eq!(super::scale(&(0..length), bins), Some(scale));
        }
    }
}
