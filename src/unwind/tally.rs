//! Counts samples by stack, task and time, in memory that does not grow with the length of the run.

use std::mem::take;

use rustc_hash::FxHashMap;

use crate::model::{Frame, Sample, SampleKey, StackTree};

const FIRST_BUCKET_MILLISECONDS: u32 = 10;
/// With more counters than this, time buckets are widened.
const MAX_COUNTERS: usize = 1 << 19;

pub struct Tally {
    pub stacks: StackTree<Frame>,
    pub bucket_milliseconds: u32,
    counters: FxHashMap<SampleKey, u64>,
    most_counters: usize,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            stacks: StackTree::default(),
            bucket_milliseconds: FIRST_BUCKET_MILLISECONDS,
            counters: FxHashMap::default(),
            most_counters: MAX_COUNTERS,
        }
    }
}

impl Tally {
    pub fn add(&mut self, sample: Sample) {
        if sample.weight > 0 {
            self.count(sample);
        }
        // Once one bucket holds the whole run, only its many stacks and tasks are to blame.
        while self.counters.len() > self.most_counters
            && self.bucket_milliseconds <= sample.time / 2
        {
            self.bucket_milliseconds *= 2;
            for (key, weight) in take(&mut self.counters) {
                self.count(Sample::new(key, weight));
            }
        }
    }

    /// Changes each weight, in the order of the stacks.
    pub fn reweigh(&mut self, mut change: impl FnMut(&mut u64)) {
        let samples = self.samples(std::iter::empty());
        self.counters.clear();
        for mut sample in samples {
            change(&mut sample.weight);
            self.add(sample);
        }
    }

    fn count(&mut self, sample: Sample) {
        *self.counters.entry(self.in_bucket(sample).key()).or_default() += sample.weight;
    }

    fn in_bucket(&self, sample: Sample) -> Sample {
        Sample { time: sample.time - sample.time % self.bucket_milliseconds, ..sample }
    }

    /// Returns the samples and some `more`, sorted by stack, task and time.
    pub fn samples(&self, more: impl Iterator<Item = Sample>) -> Vec<Sample> {
        let counted = self.counters.iter().map(|(&key, &weight)| Sample::new(key, weight));
        let mut samples = Vec::from_iter(counted.chain(more.map(|sample| self.in_bucket(sample))));
        samples.sort_unstable_by_key(Sample::key);
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_widen_as_the_run_grows_and_no_sample_is_lost() {
        let mut tally = Tally { most_counters: 100, ..Tally::default() };
        for time in 0..100_000 {
            let frame = Frame::Native { object: 0, address: u64::from(time % 3) };
            let stack = tally.stacks.push(None, frame);
            tally.add(Sample::new((stack, 0, time, Default::default(), 0), 1));
        }
        let samples = tally.samples(std::iter::empty());
        assert_eq!((tally.bucket_milliseconds, samples.len()), (5120, 60));
        for bucket in (0..97_280).step_by(5120) {
            let in_bucket = samples.iter().filter(|sample| sample.time == bucket);
            assert_eq!(in_bucket.map(|sample| sample.weight).sum::<u64>(), 5120);
        }
        assert_eq!(samples.iter().map(|sample| sample.weight).sum::<u64>(), 100_000);
    }
}
