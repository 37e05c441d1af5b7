//! The aggregate phase: derives every figure, once, from the samples that were selected.

mod call_graph;
mod processes;
mod threads;
mod top;

use std::cmp::Reverse;

pub use call_graph::{CallGraph, derive, estimate, sampled_pairs};

use super::Options;
use super::evidence::Evidence;
use super::select::Selected;
use crate::model::{FunctionId, ProcessTotal, Spread, ThreadTotal};
use threads::Waiting;

pub struct Aggregated {
    pub(super) evidence: Evidence,
    pub(super) is_shown: Vec<bool>,
    /// Each row's own samples.
    pub(super) own: Vec<u64>,
    pub(super) graph: CallGraph,
    pub(super) by_process: ByProcess,
    pub(super) threads: Vec<ThreadTotal>,
    pub(super) waiting: Option<Waiting>,
}

/// Empty unless the spread over the processes was asked for.
#[derive(Default)]
pub struct ByProcess {
    pub totals: Vec<ProcessTotal>,
    /// By row.
    pub spreads: Vec<Option<Box<Spread>>>,
}

pub fn aggregate(selected: Selected, options: &Options) -> Aggregated {
    let Selected { mut evidence, is_shown } = selected;
    let graph = evidence.stated.graph.take().unwrap_or_else(|| derive(&evidence));
    let by_process = match std::mem::take(&mut evidence.stated.processes) {
        totals if !totals.is_empty() => {
            let spreads = evidence.rows.iter().map(|row| row.saved_spread.clone()).collect();
            ByProcess { totals, spreads }
        }
        _ if options.per_process => processes::spread(&evidence, &is_shown),
        _ => ByProcess::default(),
    };
    let (threads, waiting) = (threads::threads(&evidence), threads::waiting(&mut evidence));
    let aggregated = Aggregated {
        own: evidence.own_samples(),
        evidence,
        is_shown,
        graph,
        by_process,
        threads,
        waiting,
    };
    match options.narrowing.top {
        Some(most) => top::keep(aggregated, most),
        None => aggregated,
    }
}

impl Aggregated {
    /// The rows that are shown, in the order of a flat profile: by samples, then calls, then name.
    pub(super) fn by_self_time(&self) -> Vec<FunctionId> {
        let key = |id: FunctionId| {
            let row = &self.evidence.rows[id];
            (Reverse((self.own[id], row.count.from_others.unwrap_or(0))), row.name.as_str(), id)
        };
        let mut keys: Vec<_> =
            self.evidence.ids().filter(|&id| self.is_shown[id]).map(key).collect();
        keys.sort_unstable();
        keys.into_iter().map(|(.., id)| id).collect()
    }
}
