//! Adds up the threads' timers.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::threads::SlotFile;
use crate::model::{Bucket, Frame, Group, Latency, bucket_of, bucket_range};
use crate::patch::timers::{NEGATIVE_GROUP, TIMERS, UNREADABLE_GROUP, header, timer};
use crate::record::probes::process::Process;

#[derive(Clone, Default)]
pub struct Totals {
    by_timer: FxHashMap<u32, Total>,
    /// The ticks for which probes have waited for soprof.
    pub waited: u64,
}

/// All durations are in ticks.
#[derive(Clone, Default)]
struct Total {
    entered: u64,
    repeated: u64,
    ticks: u64,
    shortest: Option<u64>,
    histogram: BTreeMap<u32, u64>,
    /// Each has its calls and their ticks.
    groups: BTreeMap<u32, [u64; 2]>,
}

impl Totals {
    pub fn add_process(&mut self, process: &Process, timers: usize) {
        let Some(counters) = &process.counters else { return };
        for slot in &counters.slots {
            let waited = SlotFile(&*counters.arena.borrow().file, slot.offset).word(header::WAITED);
            self.waited = self.waited.saturating_add(waited);
        }
        for (slot, number) in
            counters.slots.iter().flat_map(|slot| (0..timers as u32).map(move |at| (slot, at)))
        {
            let (start, total) =
                (TIMERS + number * timer::BYTES, self.by_timer.entry(number).or_default());
            let mut add = |first: u64, words: &[u64]| {
                let offsets = (first as u32..).step_by(8);
                offsets
                    .zip(words)
                    .filter(|(_, word)| **word != 0)
                    .for_each(|(at, &word)| total.add(at, word));
            };
            counters.arena.borrow().file.read(
                slot.offset + u64::from(start),
                timer::STACK_COPIES.into(),
                &mut add,
            );
        }
    }

    pub fn expect_repeat(&mut self, timer: u32) {
        self.by_timer.entry(timer).or_default().repeated += 1;
    }

    /// The calls that are running count as untimed, and the maximum is only the minimum. The slowest
    /// calls put both right.
    pub fn latency(&self, timer: u32, seconds_per_tick: f64) -> Latency<Frame> {
        let Some(total) = self.by_timer.get(&timer) else { return Latency::default() };
        let seconds = |ticks: u64| ticks as f64 * seconds_per_tick;
        let middle = |bucket| {
            let range = bucket_range(bucket);
            range.start.midpoint(range.end - 1)
        };
        // Buckets of nanoseconds are the same on every machine, so recordings can be added.
        let bucket = |(&index, &calls): (&u32, &u64)| Bucket {
            seconds: middle(bucket_of((seconds(middle(index)) * 1e9).round() as u64)) as f64 / 1e9,
            calls,
        };
        let group = |(&bits, &[calls, ticks]): (&u32, &[u64; 2])| {
            let (min, max) = match bits {
                NEGATIVE_GROUP => Some((i64::MIN, -1)),
                UNREADABLE_GROUP.. => None,
                _ => Some(((1_u64 << bits >> 1) as i64, ((1_u64 << bits) - 1) as i64)),
            }
            .unzip();
            Group { min, max, calls, total_seconds: seconds(ticks) }
        };
        let calls = total.histogram.values().fold(0, |sum: u64, &calls| sum.saturating_add(calls));
        let shortest = seconds(total.shortest.unwrap_or(0));
        let mut latency = Latency {
            calls,
            untimed: total.entered.saturating_sub(total.repeated).saturating_sub(calls),
            total_seconds: seconds(total.ticks),
            min_seconds: shortest,
            max_seconds: shortest,
            histogram: total.histogram.iter().map(bucket).collect(),
            by: total.groups.iter().map(group).collect(),
            ..Latency::default()
        };
        latency.tidy();
        latency
    }
}

impl Total {
    /// The program can write to its timers, so no word is trusted.
    fn add(&mut self, offset: u32, word: u64) {
        let sum = match offset {
            timer::ENTERED => &mut self.entered,
            timer::TOTAL => &mut self.ticks,
            timer::SHORTEST => {
                return self.shortest = Some(self.shortest.unwrap_or(u64::MAX).min(!word));
            }
            timer::GROUPS..timer::SLOWEST => {
                let index = (offset - timer::GROUPS) / 8;
                &mut self.groups.entry(index / 2).or_default()[index as usize % 2]
            }
            timer::HISTOGRAM.. => self
                .histogram
                .entry(((offset - timer::HISTOGRAM) / 8).min(bucket_of(1 << 62)))
                .or_default(),
            _ => return,
        };
        *sum = sum.saturating_add(word);
    }
}
