//! By the wall clock, a pool of 200 idle threads has 200 times the time of the one that works.
//! This takes their waiting out of the total.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Selected;
use super::by_stacks::keep_samples;
use crate::analysis::evidence::{Evidence, Findings};
use crate::analysis::{Names, display};
use crate::model::{Clock, Finding, FunctionId, Sample, State};

/// A thread is parked where it waits for this much of its time.
const PARKED: f64 = 0.9;
/// Threads that wait in these want to work.
const LOCKS: [&str; 4] = ["mutex_lock", "Mutex", "rwlock", "lll_lock_wait"];
/// Waiting in these is waiting for other threads.
const JOINS: [&str; 3] = ["pthread_join", "pthread_clockjoin", "thrd_join"];

/// The rows of a stack, from the innermost outward.
type Path = Vec<FunctionId>;

pub fn leave_out(selected: Selected) -> Selected {
    let evidence = &selected.evidence;
    if evidence.header.clock != Clock::Wall {
        return selected;
    }
    let idle = idle_tasks(evidence);
    let is_idle = |sample: &Sample| {
        // The wait in a timed call is what the user asks about.
        sample.state == State::Waiting
            && sample.call_microseconds == 0
            && idle.get(&sample.task) == Some(&path(evidence, sample))
    };
    let samples: Vec<_> = evidence.samples.list.iter().filter(|at| is_idle(at)).collect();
    if samples.is_empty() {
        return selected;
    }
    let weight: u64 = samples.iter().map(|sample| sample.weight).sum();
    let keys: FxHashSet<_> = samples.iter().map(|sample| sample.key()).collect();
    let name = |id: FunctionId| display::plain(&evidence.rows[id], Names::Short).into_owned();
    let places = BTreeSet::from_iter(idle.values().map(|path| name(path[0])));
    let mut by_outermost: FxHashMap<String, u64> = FxHashMap::default();
    for sample in samples {
        let outermost = idle[&sample.task].last().copied().map(name).unwrap_or_default();
        *by_outermost.entry(outermost).or_default() += sample.weight;
    }

    let mut selected = keep_samples(selected, |sample| !keys.contains(&sample.key()));
    let Evidence { header, findings, .. } = &mut selected.evidence;
    header.total_samples -= weight;
    header.idle_samples = Some(weight);
    header.idle_functions = selected.is_shown.iter().filter(|&&is_shown| !is_shown).count() as u64;
    let seconds = weight as f64 * header.seconds_per_sample;
    let (threads, places) = (idle.len() as u64, Vec::from_iter(places));
    findings.add(Finding::IdleThreads { threads, places, seconds }, Vec::new());
    forget_cut_stacks(findings, &by_outermost, header.total_samples);
    selected
}

/// A truncated stack that was left out makes no total too low.
fn forget_cut_stacks(findings: &mut Findings, by_outermost: &FxHashMap<String, u64>, total: u64) {
    findings.0.retain_mut(|(finding, _)| {
        let Finding::CutStacks { share, ends, .. } = finding else { return true };
        let idle = ends.extract_if(.., |end| by_outermost.contains_key(end));
        let idle = idle.map(|end| by_outermost[&end]).sum();
        (share.samples, share.total) = (share.samples.saturating_sub(idle).min(total), total);
        share.samples > 0
    });
}

fn path(evidence: &Evidence, sample: &Sample) -> Path {
    evidence.samples.stacks.frames(sample.stack).map(|frame| frame.row).collect()
}

/// Returns the idle pool threads, which are two or more that are blocked on the same stack. Returns
/// none if all other threads only wait for them.
fn idle_tasks(evidence: &Evidence) -> FxHashMap<u32, Path> {
    let passes = |path: &Path, names: &[&str]| {
        path.iter().any(|&id| names.iter().any(|name| evidence.rows[id].name.contains(name)))
    };
    let mut totals = vec![0; evidence.tasks.len()];
    let mut waits: FxHashMap<(u32, Path), u64> = FxHashMap::default();
    for sample in &evidence.samples.list {
        totals[sample.task as usize] += sample.weight;
        if sample.state == State::Waiting {
            *waits.entry((sample.task, path(evidence, sample))).or_default() += sample.weight;
        }
    }
    waits.retain(|&(task, _), &mut weight| weight as f64 >= PARKED * totals[task as usize] as f64);

    let mut pools: FxHashMap<Path, Vec<u32>> = FxHashMap::default();
    let mut joiners = FxHashSet::default();
    for (task, path) in waits.into_keys() {
        let thread = &evidence.tasks[task as usize];
        if passes(&path, &JOINS) {
            joiners.insert(task);
        } else if thread.tid != thread.pid && !passes(&path, &LOCKS) {
            pools.entry(path).or_default().push(task);
        }
    }
    let mut idle = FxHashMap::default();
    for (path, tasks) in pools.into_iter().filter(|(_, tasks)| tasks.len() > 1) {
        idle.extend(tasks.into_iter().map(|task| (task, path.clone())));
    }
    let mut others = (0..).zip(totals).filter(|&(task, all)| all > 0 && !idle.contains_key(&task));
    if others.all(|(task, _)| joiners.contains(&task)) { FxHashMap::default() } else { idle }
}
