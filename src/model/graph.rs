//! Tools for walking a call graph: finding a function's calls, and sharing samples out.

use super::{FunctionId, Profile};

/// For each function, the positions of some calls in a list of them.
pub struct CallIndex {
    starts: Vec<u32>,
    calls: Vec<u32>,
}

impl CallIndex {
    /// The calls that each function makes.
    pub fn by_caller(profile: &Profile) -> Self {
        Self::new(profile.functions.len(), &profile.calls, |call| call.caller)
    }

    /// The calls that each function receives.
    pub fn by_callee(profile: &Profile) -> Self {
        Self::new(profile.functions.len(), &profile.calls, |call| Some(call.callee))
    }

    /// Files each of `all` under the one of this many `functions` that `key` gives, if any.
    pub fn new<C>(functions: usize, all: &[C], key: impl Fn(&C) -> Option<FunctionId>) -> Self {
        let mut starts = vec![0; functions + 1];
        for id in all.iter().filter_map(&key) {
            starts[id] += 1;
        }
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let mut calls = vec![0; total as usize];
        for (position, call) in all.iter().enumerate().rev() {
            if let Some(id) = key(call) {
                starts[id] -= 1;
                calls[starts[id] as usize] = position as u32;
            }
        }
        Self { starts, calls }
    }

    pub fn of(&self, id: FunctionId) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator {
        let range = self.starts[id] as usize..self.starts[id.index() + 1] as usize;
        self.calls[range].iter().map(|&position| position as usize)
    }
}

/// `part` of `whole`, and 0 of nothing.
pub fn fraction(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// Splits `samples` into whole numbers in proportion to `weights`, losing none.
/// Each part is within 1 of its exact share. With no weight at all, the last part takes everything.
pub fn apportion(samples: u64, weights: &[f64]) -> Vec<u64> {
    let whole: f64 = weights.iter().sum();
    let (mut weight_so_far, mut given) = (0.0, 0);
    let mut parts = Vec::with_capacity(weights.len());
    for weight in weights {
        weight_so_far += weight;
        let due = ((samples as f64 * (weight_so_far / whole)).round() as u64).clamp(given, samples);
        parts.push(due - given);
        given = due;
    }
    if let Some(last) = parts.last_mut() {
        *last += samples - given;
    }
    parts
}
