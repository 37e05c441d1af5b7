//! The file that ld.so writes for `LD_PROFILE`. W is the pointer size.
//!
//! ```text
//! "gmon", version 0x1ffff u32, 12 spare bytes
//! tag 0 u32, histogram
//! tag 1 u32, number of arcs u32, then for each: from W, to W, count u32
//! ```
//!
//! `from` and `to` are offsets from the histogram's low address, and a `from` of 0 is any caller
//! outside the library. Room for many more arcs follows, which we never touch.

use rustc_hash::FxHashSet;

use super::InputError;
use super::histogram::{self, FOUR_BYTE_BINS, Histogram};
use crate::bytes::{Bytes, Layout};
use crate::model::{Arc, CountSet, Counting, Finding, Recording, Region, Scope, Source};

const WHAT: &str = "this LD_PROFILE file";
const VERSION: u32 = 0x1ffff;
const HISTOGRAM_OFFSET: usize = 24;
/// ld.so links arcs with 16-bit indices. Past that, it loses track of them and appends copies.
const MAX_LINKED_ARCS: usize = 65_535;

pub fn recognise(bytes: &[u8]) -> bool {
    bytes.starts_with(b"gmon") && Layout::ALL.iter().any(|l| l.u32(bytes, 4) == Some(VERSION))
}

pub fn read(bytes: &Bytes) -> Result<Recording, InputError> {
    let (layout, histogram) = header(bytes)?;
    if histogram.data.end >= bytes.len() {
        return Err(InputError::Cut(WHAT, "the histogram"));
    }
    let seconds_per_sample = 1.0 / f64::from(histogram.rate);
    let scope = Scope::Library(Region::of_sole_object(histogram.range.clone()));
    let mut recording = Recording::of_histogram(Source::LdProfile, seconds_per_sample, scope);
    histogram.add_to(&mut recording, bytes, FOUR_BYTE_BINS);
    histogram::note_full_bins(&mut recording);
    let table = &bytes[histogram.data.end..];
    let arcs = read_arcs(table, layout, &histogram, &mut recording.findings)?;
    recording.findings.extend(repeats(&arcs));
    let counting = Counting::Plt { block: 4 * layout.word_size as u64 };
    recording.counts.push(CountSet { object: Region::SOLE_OBJECT, counting, arcs });
    Ok(recording)
}

/// The file does not give its word size, but only one makes the header agree with itself.
fn header(bytes: &[u8]) -> Result<(Layout, Histogram), InputError> {
    let in_order = Layout::ALL.into_iter().filter(|layout| layout.u32(bytes, 4) == Some(VERSION));
    let mut headers =
        in_order.filter_map(|l| Some((l, Histogram::parse(bytes, HISTOGRAM_OFFSET, l)?)));
    let sound = headers.find(|(_, histogram)| {
        let length = histogram.range.end.checked_sub(histogram.range.start);
        histogram.is_in_seconds && histogram.rate > 0 && length == Some(4 * histogram.bins)
    });
    sound.ok_or_else(|| match bytes.len() {
        ..64 => InputError::Cut(WHAT, "its header"),
        _ => InputError::Damaged(WHAT, "its range, bins and rate do not agree".into()),
    })
}

fn read_arcs(
    table: &[u8],
    layout: Layout,
    histogram: &Histogram,
    findings: &mut Vec<Finding>,
) -> Result<Vec<Arc>, InputError> {
    let word = layout.word_size;
    let size = 2 * word + 4;
    let mut head = [0; 8];
    head[..table.len().min(8)].copy_from_slice(&table[..table.len().min(8)]);
    if layout.u32(&head, 0) != Some(1) {
        return Err(match table.len() {
            ..4 => InputError::Cut(WHAT, "the arcs"),
            _ => InputError::Damaged(WHAT, "no arc table follows the histogram".into()),
        });
    }
    // The stored number goes on rising after the table is full.
    let claimed = u64::from(layout.u32(&head, 4).unwrap_or(0));
    let limit = (3 * 4 * histogram.bins / 100).clamp(50, 1 << 20);
    let length = 8 + claimed.min(limit) as usize * size;

    // A tool that trims trailing zeros also takes those of the last number.
    let padded;
    let table = match (table.get(..length), table.last()) {
        (Some(whole), _) => whole,
        (None, Some(1..)) if length - table.len() <= if claimed == 0 { 7 } else { 3 } => {
            findings.push(Finding::EndsWithinNumber);
            padded = [table, &[0; 7]].concat();
            &padded[..length]
        }
        _ => return Err(InputError::Cut(WHAT, "the arcs")),
    };
    let address = |offset: u64| histogram.range.start.wrapping_add(offset);
    let mut arcs = Vec::with_capacity(length / size);
    arcs.extend(table[8..].chunks_exact(size).filter_map(|arc| {
        let (from, to) = (layout.word(arc, 0)?, layout.word(arc, word)?);
        // While the program runs, the newest arcs may not be filled in yet.
        let count = layout.u32(arc, 2 * word).filter(|&count| count > 0)?.into();
        Some(Arc { from: (from != 0).then(|| address(from)), to: address(to), count })
    }));
    if claimed > limit {
        findings.push(Finding::ArcTableFull { limit });
    }
    Ok(arcs)
}

fn repeats(arcs: &[Arc]) -> Option<Finding> {
    let distinct: FxHashSet<_> = arcs.iter().map(|arc| (arc.from.unwrap_or(0), arc.to)).collect();
    let repeats = (arcs.len() - distinct.len()) as u64;
    let could_be_one_run = distinct.len() > MAX_LINKED_ARCS;
    (repeats > 0).then_some(Finding::RepeatedArcs { repeats, could_be_one_run })
}
