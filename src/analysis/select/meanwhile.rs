//! What another thread did while slow calls waited. If it does that at no other time, it is likely
//! to hold what they wait for.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::evidence::{Evidence, Location, Place, Row};
use crate::english::percent;
use crate::model::{Finding, FunctionId, FunctionKind, Sample, StackId, State};

/// With fewer samples, a coincidence is too likely.
const MIN_SAMPLES: f64 = 5.0;
/// The activity must be this many times as frequent during the waits as otherwise.
const MIN_RATIO: f64 = 3.0;
const MAX_FRAMES: usize = 3;
/// Parts of the names of the functions that take a lock, and how far out from the wait they can be. Unlike
/// the list in `idle`, this one has semaphores, which are also what an idle pool waits on.
const LOCKS: [&str; 4] = ["mutex", "Mutex", "rwlock", "sem_wait"];
const LOCK_DEPTH: usize = 4;

/// A process, as its input and its ID, and the start of a time bucket.
type Moment<'e> = (&'e str, Option<u32>, u32);

/// The samples of one function or call site.
#[derive(Clone, Copy, Default)]
struct Activity {
    during: u64,
    otherwise: u64,
}

/// The holder of a lock may be in a slow call too, and wait for something else. So waits for locks are
/// explained first, by themselves.
pub fn find(evidence: &Evidence, is_slow: impl Fn(&Sample) -> bool) -> Option<Finding> {
    let is_lock = |row: &Row| LOCKS.iter().any(|part| row.name.contains(part));
    let locks = Vec::from_iter(evidence.rows.iter().map(is_lock));
    let is_at_lock = |sample: &Sample| {
        evidence.samples.stacks.frames(sample.stack).take(LOCK_DEPTH).any(|frame| locks[frame.row])
    };
    explain(evidence, &|at| is_slow(at) && is_at_lock(at), true)
        .or_else(|| explain(evidence, &is_slow, false))
}

fn explain(
    evidence: &Evidence,
    is_slow: &dyn Fn(&Sample) -> bool,
    is_for_lock: bool,
) -> Option<Finding> {
    let (samples, stacks) = (&evidence.samples.list, &evidence.samples.stacks);
    let moment = |sample: &Sample| -> Moment {
        let task = &evidence.tasks[sample.task as usize];
        (&task.input, task.pid, sample.time)
    };
    let is_ours =
        |at: &Sample| evidence.rows[stacks.innermost(at.stack).row].kind == FunctionKind::Overhead;
    let waits =
        || samples.iter().filter(|at| is_slow(at) && at.state == State::Waiting && !is_ours(at));
    let mut waiting: FxHashMap<Moment, u64> = FxHashMap::default();
    for sample in waits() {
        let longest = waiting.entry(moment(sample)).or_default();
        *longest = sample.weight.max(*longest);
    }
    let waited = waiting.values().sum::<u64>() as f64;
    if waited < MIN_SAMPLES {
        return None;
    }
    let other_moments = FxHashSet::from_iter(samples.iter().map(moment)).len() - waiting.len();
    if other_moments == 0 {
        return None;
    }

    // A thread that waits in the same way is one more victim.
    let blocked_in = FxHashSet::from_iter(waits().map(|at| stacks.innermost(at.stack).row));
    let blocked = FxHashSet::from_iter(waits().map(|at| (at.task, at.time)));
    let others = || {
        samples.iter().filter(|at| {
            let is_victim =
                at.state == State::Waiting && blocked_in.contains(&stacks.innermost(at.stack).row);
            !is_victim && !blocked.contains(&(at.task, at.time))
        })
    };
    let is_standard = evidence.standard_rows();
    let activities_of = |stack: StackId| {
        let frames = stacks.frames(stack).filter(|frame| !is_standard[frame.row]);
        FxHashSet::from_iter(frames.map(|frame| match frame.place {
            Place::Call(_) => frame,
            _ => Location { place: Place::Unknown, ..frame },
        }))
    };
    let mut activities: FxHashMap<Location, Activity> = FxHashMap::default();
    for sample in others() {
        let is_during = waiting.contains_key(&moment(sample));
        for location in activities_of(sample.stack) {
            let Activity { during, otherwise } = activities.entry(location).or_default();
            *(if is_during { during } else { otherwise }) += sample.weight;
        }
    }
    let excess = |(location, Activity { during, otherwise }): (Location, Activity)| {
        let by_chance = otherwise as f64 * waiting.len() as f64 / other_moments as f64;
        let excess = during as f64 - by_chance;
        let stands_out =
            during as f64 >= MIN_RATIO * by_chance && excess >= MIN_SAMPLES.max(waited / 2.0);
        stands_out.then_some((excess as u64, location))
    };
    let (_, location) = activities.into_iter().filter_map(excess).max()?;

    let mut witnesses: BTreeMap<(u32, Vec<FunctionId>), u64> = BTreeMap::new();
    for sample in others().filter(|at| waiting.contains_key(&moment(at))) {
        if activities_of(sample.stack).contains(&location) {
            let path = users_path(evidence, &is_standard, sample.stack);
            *witnesses.entry((sample.task, path)).or_default() += sample.weight;
        }
    }
    let all = witnesses.values().sum::<u64>() as f64;
    let ((task, path), _) = witnesses.into_iter().max_by_key(|&(_, samples)| samples)?;
    Some(Finding::Meanwhile {
        percent: percent(all, waited).min(100.0),
        is_for_lock,
        tid: evidence.tasks[task as usize].tid?,
        name: evidence.tasks[task as usize].name.clone(),
        path: path.into_iter().map(|row| evidence.rows[row].name.clone()).collect(),
    })
}

/// The last few functions of the user's, and the standard one that they call. The outermost comes first.
fn users_path(evidence: &Evidence, is_standard: &[bool], stack: StackId) -> Vec<FunctionId> {
    let rows = Vec::from_iter(evidence.samples.stacks.frames(stack).map(|frame| frame.row));
    let (inner, outer) = rows.split_at(rows.iter().take_while(|&&row| is_standard[row]).count());
    let users = outer.iter().filter(|&&row| !is_standard[row]).take(MAX_FRAMES);
    let mut path = Vec::from_iter(inner.last().into_iter().chain(users).copied());
    path.reverse();
    path
}
