//! `--per-process`: how each function's own samples are spread over the inputs.
//! Inputs are read a second time, one by one, so memory depends on the rows alone.

use super::sum::position_of;
use crate::model::{Frame, Input, Profile, Recording, Spread};

#[derive(Clone, Copy)]
struct Running {
    min: u64,
    max: u64,
    sum: u64,
    worst: usize,
}

#[derive(Default)]
pub struct Spreads {
    rows: Vec<Running>,
}

impl Spreads {
    /// `input` is one of the recordings that were added up to `sum`.
    pub fn add(&mut self, profile: &mut Profile, sum: &Recording, name: String, input: &Recording) {
        let in_bins = input.bins.iter().map(|bin| {
            let position =
                sum.bins.binary_search_by_key(&(bin.address, bin.width), |b| (b.address, b.width));
            (position.ok(), bin.samples)
        });
        let objects: Vec<_> = input.objects.iter().map(|o| position_of(&sum.objects, o)).collect();
        let in_stacks = input.stacks.iter().map(|stack| {
            let in_sum =
                |frame: &Frame| Some(Frame { object: objects[frame.object as usize]?, ..*frame });
            let frames: Option<Vec<_>> = stack.frames.iter().map(in_sum).collect();
            let position =
                frames.and_then(|f| sum.stacks.binary_search_by(|s| s.frames.cmp(&f)).ok());
            (position, stack.samples)
        });
        let mut own = vec![0u64; profile.functions.len()];
        for (position, samples) in in_bins.chain(in_stacks) {
            if let Some(&leaf) = position.and_then(|at| profile.stacks[at].frames.first()) {
                own[leaf] = own[leaf].saturating_add(samples);
            }
        }
        self.rows.resize(own.len(), Running { min: u64::MAX, max: 0, sum: 0, worst: 0 });
        for (row, samples) in self.rows.iter_mut().zip(own) {
            if samples > row.max {
                (row.max, row.worst) = (samples, profile.inputs.len());
            }
            (row.min, row.sum) = (row.min.min(samples), row.sum.saturating_add(samples));
        }
        profile.inputs.push(Input { name, samples: input.total_samples().unwrap_or(0) });
    }

    pub fn finish(self, profile: &mut Profile) {
        for (function, row) in
            profile.functions.iter_mut().zip(self.rows).filter(|(_, r)| r.sum > 0)
        {
            function.per_process = Some(Box::new(Spread {
                min: row.min,
                mean: row.sum as f64 / profile.inputs.len() as f64,
                max: row.max,
                worst: profile.inputs[row.worst].name.clone(),
            }));
        }
    }
}
