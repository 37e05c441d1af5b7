//! The counter values in a sample of `perf record -e '{a,b}:S'`. Each event of the group weighs
//! what its counter has gained since the last sample.
//!
//! ```text
//! group: how many, [time enabled], [time running], then for each: value, [ID], [lost]
//! alone: value, [time enabled], [time running], [ID], [lost]
//! ```
//!
//! linux-perf-event-reader neither gives these nor knows their length, so they are cut out for it.

use std::ops::Range;

use linux_perf_event_reader::SampleFormat;

use crate::bytes::Layout;

const TIMES: u64 = 0b11;
const ID: u64 = 1 << 2;
const GROUP: u64 = 1 << 3;
const LOST: u64 = 1 << 4;

pub struct Counters {
    /// Where they are in the sample.
    pub bytes: Range<usize>,
    /// Each with its event's ID.
    pub values: Vec<(u64, u64)>,
}

impl Counters {
    pub fn parse(body: &[u8], layout: Layout, fields: SampleFormat, format: u64) -> Option<Self> {
        let start = end_of_fixed_fields(fields);
        let word = |index: usize| layout.word(body, start + 8 * index);
        let [times, more] = [TIMES, ID | LOST].map(|bits| (format & bits).count_ones() as usize);
        let (members, first, to_id, each) = match format & GROUP {
            0 => (1, 0, 1 + times, 1 + times + more),
            _ => (word(0)? as usize, 1 + times, 1, 1 + more),
        };
        let value =
            |at: usize| Some((if format & ID == 0 { 0 } else { word(at + to_id)? }, word(at)?));
        let values =
            (0..members).map(|member| value(first + member * each)).collect::<Option<_>>()?;
        let end = start + 8 * (first + members * each);
        (end <= body.len()).then_some(Self { bytes: start..end, values })
    }
}

/// Where a sample's counters start, or else its chain of callers.
pub fn end_of_fixed_fields(fields: SampleFormat) -> usize {
    use SampleFormat as Field;
    let fixed = Field::IDENTIFIER | Field::IP | Field::TID | Field::TIME | Field::ADDR;
    let fixed = fixed | Field::ID | Field::STREAM_ID | Field::CPU | Field::PERIOD;
    8 * (fields & fixed).bits().count_ones() as usize
}
