//! Projects the samples: a profile's stacks, and when they were seen.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::evidence::{Evidence, Location, NewIds, Place};
use super::source::line_totals::FrameLines;
use crate::model::{FunctionId, Moment, Samples, Stack, StackId, State, Task, Timeline};
use crate::paths::base_name;

const MAX_BUCKETS: u32 = 120;

/// Where the samples of each stack and state went in the list.
pub type Positions = FxHashMap<(StackId, State), usize>;

/// The stacks whose rows are all shown, sorted, with equal ones added up.
pub fn lay_out(
    samples: &Samples<Location>,
    new_ids: &NewIds,
    line_indices: &FxHashMap<(FunctionId, Place), u32>,
    mut lines: Option<&mut FrameLines>,
) -> (Vec<Stack>, Positions) {
    let mut weights: FxHashMap<(StackId, State), u64> = FxHashMap::default();
    for sample in &samples.list {
        *weights.entry((sample.stack, sample.state)).or_default() += sample.weight;
    }
    let mut all = Vec::new();
    for ((stack, state), weight) in weights {
        let locations = || samples.stacks.frames(stack);
        let Some(frames) = locations().map(|at| new_ids[at.row]).collect::<Option<Vec<_>>>() else {
            continue;
        };
        let line_index =
            line_indices.get(&(frames[0], samples.stacks.innermost(stack).place)).copied();
        let frame_lines = lines
            .as_mut()
            .map_or(Vec::new(), |lines| locations().map(|at| lines.number(at)).collect());
        let waiting = state == State::Waiting;
        all.push((
            Stack { frames, samples: weight, line_index, waiting, frame_lines },
            (stack, state),
        ));
    }
    fn key(stack: &Stack) -> (&[FunctionId], Option<u32>, bool, &[Option<u32>]) {
        (&stack.frames, stack.line_index, stack.waiting, &stack.frame_lines)
    }
    all.sort_unstable_by(|a, b| key(&a.0).cmp(&key(&b.0)));
    let (mut stacks, mut positions) = (Vec::<Stack>::new(), Positions::default());
    for (stack, origin) in all {
        match stacks.last_mut().filter(|last| key(last) == key(&stack)) {
            Some(equal) => equal.samples += stack.samples,
            None => stacks.push(stack),
        }
        positions.insert(origin, stacks.len() - 1);
    }
    (stacks, positions)
}

/// `None` if the samples have no times.
pub fn timeline(evidence: &Evidence, positions: &Positions) -> Option<Box<Timeline>> {
    let recorded = Some(evidence.header.bucket_milliseconds).filter(|&width| width > 0)?;
    let shown = || {
        evidence
            .samples
            .list
            .iter()
            .filter_map(|at| Some((at, *positions.get(&(at.stack, at.state))?)))
    };
    let buckets = shown().map(|(sample, _)| sample.time).max()? / recorded + 1;
    let width = recorded.saturating_mul(buckets.div_ceil(MAX_BUCKETS));
    let mut by_task = vec![0; evidence.tasks.len()];
    shown().for_each(|(sample, _)| by_task[sample.task as usize] += sample.weight);
    let mut tasks: Vec<_> = (0..by_task.len()).filter(|&task| by_task[task] > 0).collect();
    tasks.sort_by_key(|&task| Reverse(by_task[task]));
    let threads: FxHashMap<_, _> = tasks.iter().copied().zip(0..).collect();
    let mut sums: BTreeMap<_, u64> = BTreeMap::new();
    for (sample, stack) in shown() {
        *sums.entry((stack, threads[&(sample.task as usize)], sample.time / width)).or_default() +=
            sample.weight;
    }
    let has_one_input = evidence.tasks.iter().all(|task| task.input == evidence.tasks[0].input);
    let name = |Task { name, tid, input, .. }: &Task| {
        let thread = format!("{} ({})", name.as_deref().unwrap_or("?"), tid.unwrap_or(0));
        if has_one_input { thread } else { format!("{}: {thread}", base_name(input)) }
    };
    Some(Box::new(Timeline {
        threads: tasks.into_iter().map(|task| name(&evidence.tasks[task])).collect(),
        bucket_seconds: f64::from(width) / 1000.0,
        moments: sums
            .into_iter()
            .map(|((stack, thread, bucket), samples)| Moment { stack, thread, bucket, samples })
            .collect(),
    }))
}
