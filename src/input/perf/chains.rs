//! The callers that are not in a sample's own call chain. linux-perf-event-reader gives neither kind.
//!
//! ```text
//! sample:   fixed fields, [n, n addresses], [size u32, raw data], [n, [index], n × (from, to, flags)]
//! deferred: cookie, n, n addresses
//! ```

use linux_perf_event_reader::{BranchSampleFormat, RecordParseInfo, SampleFormat};
use rustc_hash::FxHashMap;

use super::counters::end_of_fixed_fields;
use crate::bytes::Layout;
use crate::unwind::{Chain, ChainOrigin, Event, EventKind};

pub const DEFERRED_RECORD: u32 = 22;
/// In a call chain, a cookie follows this in place of the program's addresses.
const CONTEXT_USER_DEFERRED: u64 = -640_i64 as u64;
/// Intel's CPUs since Skylake keep this many calls in their last branch records.
const BRANCH_RECORDS: usize = 32;

/// Whether `perf record --call-graph lbr` has made the event.
pub fn has_branch_stacks(format: &RecordParseInfo) -> bool {
    format.sample_format.contains(SampleFormat::BRANCH_STACK)
        && format.branch_sample_format.contains(BranchSampleFormat::CALL_STACK)
}

/// Returns the words of the list whose length is at `start`, each item with this many of them.
fn list(
    body: &[u8],
    layout: Layout,
    start: usize,
    words: usize,
) -> Option<impl Iterator<Item = u64>> {
    let length = usize::try_from(layout.word(body, start)?).ok()?.checked_mul(8 * words)?;
    let bytes = body.get(start + 8..)?.get(..length)?;
    Some(bytes.chunks(8).filter_map(move |word| layout.word(word, 0)))
}

/// Adds what else the sample in `body` says of its callers to its `chain`.
pub fn complete(
    chain: &mut Chain,
    body: &[u8],
    layout: Layout,
    format: &RecordParseInfo,
) -> Option<()> {
    let mut start = end_of_fixed_fields(format.sample_format);
    if format.sample_format.contains(SampleFormat::CALLCHAIN) {
        let addresses = list(body, layout, start, 1)?;
        if let Some(cookie) = addresses.skip_while(|&at| at != CONTEXT_USER_DEFERRED).nth(1) {
            chain.origin = ChainOrigin::Deferred(cookie);
        }
        start += 8 + 8 * layout.word(body, start)? as usize;
    }
    if !has_branch_stacks(format) {
        return Some(());
    }
    if format.sample_format.contains(SampleFormat::RAW) {
        start += 4 + layout.u32(body, start)? as usize;
    }
    let has_index = format.branch_sample_format.contains(BranchSampleFormat::HW_INDEX);
    let (count, first) = (layout.word(body, start)?, start + if has_index { 16 } else { 8 });
    let branch = |index: usize, field: usize| layout.word(body, first + 24 * index + 8 * field);
    // The kernel may have left out where it interrupted the program. That is in the last callee.
    let innermost = chain.addresses.first().copied().or_else(|| branch(0, 1).filter(|_| count > 0));
    let calls = (0..count as usize).map(|index| branch(index, 0));
    chain.addresses = innermost.map(Some).into_iter().chain(calls).collect::<Option<_>>()?;
    chain.origin = ChainOrigin::BranchRecords;
    Some(())
}

pub fn deferred(body: &[u8], layout: Layout) -> Option<Chain> {
    let (addresses, cookie) = (list(body, layout, 8, 1)?.collect(), layout.word(body, 0)?);
    Some(Chain { ticks: 0, in_kernel: false, addresses, origin: ChainOrigin::Delivered(cookie) })
}

/// Holds samples back until their callers come, and weighs those that lack some.
#[derive(Default)]
pub struct Callers {
    /// The samples of each thread that wait. They all have one cookie.
    waiting: FxHashMap<u32, (u64, Vec<Event>)>,
    pub undelivered: u64,
    pub in_full_branch_records: u64,
}

impl Callers {
    /// Events must come in the order of their times.
    pub fn pass(&mut self, event: Event, take: &mut impl FnMut(Event)) {
        let EventKind::Chain(chain) = &event.kind else { return take(event) };
        match chain.origin {
            ChainOrigin::FramePointers => take(event),
            ChainOrigin::BranchRecords => {
                self.in_full_branch_records +=
                    if chain.addresses.len() > BRANCH_RECORDS { chain.ticks } else { 0 };
                take(event);
            }
            ChainOrigin::Deferred(cookie) => {
                if self.waiting.get(&event.tid).is_some_and(|(earlier, _)| *earlier != cookie) {
                    self.release(event.tid, None, take);
                }
                self.waiting.entry(event.tid).or_insert((cookie, Vec::new())).1.push(event);
            }
            ChainOrigin::Delivered(cookie) => {
                if self.waiting.get(&event.tid).is_some_and(|(awaited, _)| *awaited == cookie) {
                    self.release(event.tid, Some(&chain.addresses), take);
                }
            }
        }
    }

    pub fn finish(&mut self, take: &mut impl FnMut(Event)) {
        for tid in Vec::from_iter(self.waiting.keys().copied()) {
            self.release(tid, None, take);
        }
    }

    fn release(&mut self, tid: u32, delivered: Option<&[u64]>, take: &mut impl FnMut(Event)) {
        for mut event in self.waiting.remove(&tid).unwrap_or_default().1 {
            if let EventKind::Chain(chain) = &mut event.kind {
                match delivered {
                    // A sample in the program has its own instruction already.
                    Some(addresses) => {
                        chain.addresses.extend(addresses.iter().skip(chain.addresses.len()))
                    }
                    None => self.undelivered += chain.ticks,
                }
            }
            take(event);
        }
    }
}
