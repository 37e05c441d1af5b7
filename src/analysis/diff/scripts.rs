//! The costliest lines of each side's scripts. An edit moves lines, and samples cannot tell which is
//! which, so the two sides are not matched.

use std::collections::BTreeMap;

use crate::model::{CostlyLine, CostlyLines, Line, Profile, Runs};

const MAX_LINES: usize = 5;

pub fn compare(profiles: &[Profile], runs: Runs) -> Option<CostlyLines> {
    let (old, new) = profiles.split_at(runs.old);
    let (old, new) = (costliest(old), costliest(new));
    (!old.is_empty() || !new.is_empty()).then_some(CostlyLines { old, new })
}

fn costliest(side: &[Profile]) -> Vec<CostlyLine> {
    let mut means: BTreeMap<_, f64> = BTreeMap::new();
    for run in side {
        for at in &run.script_lines {
            *means.entry((&at.line, &run.functions[at.function].name)).or_default() +=
                run.amount(at.samples as f64) / side.len() as f64;
        }
    }
    let mut means = Vec::from_iter(means);
    means.sort_by(|a, b| b.1.total_cmp(&a.1));
    let costly = |((place, name), total_seconds): ((&Option<Line>, &String), _)| {
        let (file, line) = place.clone().unzip();
        CostlyLine { name: name.clone(), file, line, total_seconds }
    };
    means.into_iter().take(MAX_LINES).map(costly).collect()
}
