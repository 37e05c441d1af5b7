//! Holds samples back until it is known how long the timed call took that each was taken in.

use rustc_hash::FxHashMap;

use super::events::{EndedCall, ThreadCalls};
use crate::model::{Sample, rounded_microseconds};

/// With more samples than this in a call that has not ended, its duration so far must do for them.
const MAX_SAMPLES: usize = 1 << 16;

#[derive(Default)]
pub struct Pending(FxHashMap<u32, Thread>);

#[derive(Default)]
struct Thread {
    /// Each has the time at which it was taken, and they are in that order.
    samples: Vec<(u64, Sample)>,
    /// When the thread was last seen to begin a wait, and the duration of the call around that.
    wait: (u64, u32),
    open_since: Option<u64>,
}

impl Pending {
    pub fn add(&mut self, tid: u32, time: u64, sample: Sample) {
        let samples = &mut self.0.entry(tid).or_default().samples;
        samples.insert(samples.partition_point(|at| at.0 <= time), (time, sample));
    }

    pub fn begin_wait(&mut self, tid: u32, time: u64) {
        self.0.entry(tid).or_default().wait = (time, 0);
    }

    /// The rest of a wait may be reported after its call has ended, so it goes by the wait's beginning.
    pub fn prolong_wait(&mut self, tid: u32, sample: Sample) {
        let (time, call_microseconds) = self.0.entry(tid).or_default().wait;
        self.add(tid, time, Sample { call_microseconds, ..sample });
    }

    pub fn add_call(&mut self, tid: u32, EndedCall { times: call, nanoseconds }: EndedCall) {
        let Some(Thread { samples, wait, .. }) = self.0.get_mut(&tid) else { return };
        let microseconds = rounded_microseconds(nanoseconds);
        let first = samples.partition_point(|at| at.0 < call.start);
        for (_, sample) in samples[first..].iter_mut().take_while(|at| at.0 <= call.end) {
            sample.call_microseconds = sample.call_microseconds.max(microseconds);
        }
        if call.contains(&wait.0) {
            wait.1 = wait.1.max(microseconds);
        }
    }

    /// Returns the samples that no later call can concern.
    pub fn settle(&mut self, until: u64, log: Vec<ThreadCalls>) -> Vec<Sample> {
        for ThreadCalls { tid, ended, open_since } in log {
            ended.into_iter().for_each(|call| self.add_call(tid, call));
            let Some((thread, start)) = self.0.get_mut(&tid).zip(open_since) else { continue };
            match thread.samples.len() {
                ..MAX_SAMPLES => thread.open_since = Some(start),
                _ => self.add_call(tid, (start.min(until)..until).into()),
            }
        }
        let mut settled = Vec::new();
        self.0.retain(|_, Thread { samples, wait, open_since }| {
            let end = open_since.take().map_or(until, |start| start.min(until));
            settled
                .extend(samples.drain(..samples.partition_point(|at| at.0 < end)).map(|at| at.1));
            !samples.is_empty() || wait.0 > 0
        });
        settled
    }

    /// The thread has ended.
    pub fn end_wait(&mut self, tid: u32) {
        self.0.entry(tid).and_modify(|thread| thread.wait = (0, 0));
    }

    pub fn reweigh(&mut self, mut change: impl FnMut(&mut u64)) {
        for thread in self.0.values_mut() {
            thread.samples.iter_mut().for_each(|(_, sample)| change(&mut sample.weight));
            thread.samples.retain(|(_, sample)| sample.weight > 0);
        }
    }

    pub fn samples(&self) -> impl Iterator<Item = Sample> {
        self.0.values().flat_map(|thread| thread.samples.iter().map(|at| at.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{StackTree, State};

    const MS: u64 = 1_000_000;

    fn sample(weight: u64) -> Sample {
        Sample::new((StackTree::default().push(None, ()), 0, 0, State::Running, 0), weight)
    }

    /// Returns the weight and the milliseconds of each sample that is settled.
    fn settle(
        pending: &mut Pending,
        until: u64,
        ended: &[[u64; 2]],
        open_since: Option<u64>,
    ) -> Vec<(u64, u32)> {
        let ended = ended.iter().map(|[start, end]| (start * MS..end * MS).into()).collect();
        let log =
            vec![ThreadCalls { tid: 1, ended, open_since: open_since.map(|start| start * MS) }];
        pending
            .settle(until * MS, log)
            .iter()
            .map(|at| (at.weight, at.call_microseconds / 1000))
            .collect()
    }

    #[test]
    fn a_sample_gets_the_longest_call_around_it_in_its_own_thread() {
        let mut pending = Pending::default();
        [1, 3, 11, 13, 21].into_iter().for_each(|time| pending.add(1, time * MS, sample(time)));
        assert_eq!(settle(&mut pending, 15, &[[2, 4], [12, 14]], Some(10)), [(1, 0), (3, 2)]);
        assert_eq!(settle(&mut pending, 40, &[[10, 20]], None), [(11, 10), (13, 10), (21, 0)]);
        pending.add(2, 45 * MS, sample(45));
        assert_eq!(settle(&mut pending, 50, &[[41, 49]], Some(42)), [(45, 0)]);
    }

    #[test]
    fn a_call_that_waited_for_soprof_keeps_all_its_samples_but_not_that_time() {
        let mut pending = Pending::default();
        [2, 29].into_iter().for_each(|time| pending.add(1, time * MS, sample(time)));
        pending.add_call(1, EndedCall { times: MS..30 * MS, nanoseconds: 4 * MS });
        assert_eq!(settle(&mut pending, 40, &[], None), [(2, 4), (29, 4)]);
    }

    #[test]
    fn a_wait_that_is_reported_late_stays_with_its_call() {
        let mut pending = Pending::default();
        pending.begin_wait(1, 5 * MS);
        assert_eq!(settle(&mut pending, 40, &[[4, 34]], None), []);
        pending.prolong_wait(1, sample(7));
        assert_eq!(settle(&mut pending, 50, &[], None), [(7, 30)]);
    }

    #[test]
    fn a_call_without_an_end_does_not_hold_samples_for_ever() {
        let mut pending = Pending::default();
        (0..MAX_SAMPLES as u64).for_each(|time| pending.add(1, time * MS, sample(1)));
        assert_eq!(settle(&mut pending, 70_000, &[], Some(0)), [(1, 70_000); MAX_SAMPLES]);
    }
}
