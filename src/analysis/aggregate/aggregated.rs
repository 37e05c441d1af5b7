//! What the aggregate phase gives.

use std::cmp::Reverse;

use super::processes::ByProcess;
use super::threads::Waiting;
use crate::analysis::evidence::{CallGraph, Evidence};
use crate::model::{FunctionId, ThreadTotal};

pub struct Aggregated {
    pub(in crate::analysis) evidence: Evidence,
    pub(in crate::analysis) is_shown: Vec<bool>,
    /// Each row's own samples.
    pub(in crate::analysis) own: Vec<u64>,
    pub(in crate::analysis) graph: CallGraph,
    pub(in crate::analysis) by_process: ByProcess,
    pub(in crate::analysis) threads: Vec<ThreadTotal>,
    pub(in crate::analysis) waiting: Option<Waiting>,
}

impl Aggregated {
    /// The rows that are shown, in the order of a flat profile: by samples, then instructions,
    /// then calls, then name.
    pub(in crate::analysis) fn by_self_time(&self) -> Vec<FunctionId> {
        let key = |id: FunctionId| {
            let row = &self.evidence.rows[id];
            let instructions = row.instructions.as_ref().map_or(0, |own| own.count);
            (
                Reverse((self.own[id], instructions, row.count.from_others.unwrap_or(0))),
                row.name.as_str(),
                id,
            )
        };
        let mut keys = Vec::with_capacity(self.is_shown.len());
        keys.extend(self.evidence.ids().filter(|&id| self.is_shown[id]).map(key));
        keys.sort_unstable();
        keys.into_iter().map(|(.., id)| id).collect()
    }
}
