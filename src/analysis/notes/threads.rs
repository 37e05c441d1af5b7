//! Threads that waste their CPUs: they spin, or their team has divided its work unevenly.

use std::collections::BTreeMap;

use crate::analysis::evidence::{Evidence, Location, Place};
use crate::analysis::{Located, Names, display};
use crate::elf::SourceFrame;
use crate::english::percent;
use crate::model::{
    Bin, Finding, FunctionId, FunctionKind, Imbalance, Runtime, Sample, State, UsersLine,
    is_standard_header,
};
use crate::paths::base_name;

/// Even a balanced job spins for a few percent, when another program takes a CPU from one of its threads.
const MIN_SPINNING_PERCENT: f64 = 10.0;
/// The busiest thread must have this many times the mean of the work, and that beyond sampling noise.
const MIN_EXCESS: f64 = 1.15;
const DEVIATIONS: f64 = 3.0;
/// The work that the team waits for must have so much of all the time.
const MIN_EXCESS_PERCENT: f64 = 2.0;

/// A member of a team has one part in this many of the CPU time of the busiest, at work or spinning.
const PARTS_OF_BUSIEST: u64 = 20;

/// The work of each thread of a team, by the function that it is in.
type Team = BTreeMap<u32, BTreeMap<FunctionId, u64>>;

/// The samples of a team's busiest thread in one function, beside the mean of all its threads.
struct Excess {
    threads: u64,
    task: u32,
    function: FunctionId,
    samples: f64,
    mean: f64,
}

impl Excess {
    fn compare(&self, other: &Self) -> std::cmp::Ordering {
        (self.samples - self.mean).total_cmp(&(other.samples - other.mean))
    }
}

pub fn spinning(evidence: &Evidence, own: &[u64]) -> Option<(Finding, Vec<FunctionId>)> {
    let rows = Vec::from_iter(spinning_rows(evidence));
    let share = spinning_percent(evidence, own);
    let most = rows.iter().max_by_key(|&&id| own[id]).filter(|_| share >= MIN_SPINNING_PERCENT)?;
    let runtime = |object: usize| Runtime::of(&evidence.header.objects[object].path);
    // UCX has no say in how the MPI above it waits.
    let above = (0..evidence.header.objects.len())
        .filter_map(runtime)
        .find(|at| matches!(at, Runtime::Mpich | Runtime::OpenMpi));
    let runtime = runtime(evidence.rows[*most].object?)?;
    Some((
        Finding::Spinning {
            percent: share,
            runtime: above.filter(|_| runtime == Runtime::Ucx).unwrap_or(runtime),
        },
        rows,
    ))
}

pub fn imbalance(
    evidence: &Evidence,
    own: &[u64],
    objects: &[Located],
) -> Option<(Finding, Vec<FunctionId>)> {
    let worst = teams(evidence)
        .into_values()
        .filter_map(|team| worst_in(&team, evidence.header.total_samples));
    let Excess { threads, task, function, samples, mean } = worst.max_by(Excess::compare)?;
    let imbalance = Imbalance {
        threads,
        function: display::plain(&evidence.rows[function], Names::Short).into_owned(),
        line: hottest_line(evidence, objects, task, function),
        tid: evidence.tasks[task as usize].tid?,
        seconds: evidence.header.amount(samples),
        mean_seconds: evidence.header.amount(mean),
        spinning_percent: spinning_percent(evidence, own),
    };
    Some((Finding::Imbalance(imbalance), vec![function]))
}

/// The innermost frame outside the standard libraries, whose work a sample is.
fn working_frame(evidence: &Evidence, is_standard: &[bool], sample: &Sample) -> Option<Location> {
    let mut frames = evidence.samples.stacks.frames(sample.stack);
    frames.find(|frame| !is_standard[frame.row]).filter(|_| sample.state == State::Running)
}

/// Where `task` works most in `function`. The compiler makes a function of each parallel region and
/// inlines the user's own into it, so the name alone says little.
fn hottest_line(
    evidence: &Evidence,
    objects: &[Located],
    task: u32,
    function: FunctionId,
) -> Option<UsersLine> {
    let dwarf = evidence.rows[function].binary(objects)?.dwarf()?;
    let is_standard = evidence.standard_rows();
    let mut by_address: BTreeMap<u64, u64> = BTreeMap::new();
    for sample in evidence.samples.list.iter().filter(|sample| sample.task == task) {
        let frame = working_frame(evidence, &is_standard, sample).filter(|at| at.row == function);
        if let Some(Place::Call(address) | Place::Sampled(Bin { address, .. })) =
            frame.map(|at| at.place)
        {
            *by_address.entry(address).or_default() += sample.weight;
        }
    }
    let users_line = |address| {
        let frames = dwarf.frames(address);
        let is_users =
            |frame: &SourceFrame| frame.file.as_ref().is_some_and(|at| !is_standard_header(at));
        let depth = frames.iter().position(is_users)?;
        let (frame, is_inlined) = (&frames[depth], depth + 1 < frames.len());
        Some(UsersLine {
            file: base_name(frame.file.as_ref()?).into(),
            line: frame.line?,
            inlined: is_inlined.then(|| display::of_frame(dwarf, address, frame)).flatten(),
        })
    };
    let mut by_line: BTreeMap<UsersLine, u64> = BTreeMap::new();
    for (address, samples) in by_address {
        if let Some(line) = users_line(address) {
            *by_line.entry(line).or_default() += samples;
        }
    }
    by_line.into_iter().max_by_key(|&(_, samples)| samples).map(|(line, _)| line)
}

fn spinning_rows(evidence: &Evidence) -> impl Iterator<Item = FunctionId> {
    evidence.ids().filter(|&id| evidence.rows[id].kind == FunctionKind::Spinning)
}

fn spinning_percent(evidence: &Evidence, own: &[u64]) -> f64 {
    let samples = spinning_rows(evidence).map(|id| own[id] as f64).sum();
    percent(samples, evidence.header.total_samples as f64)
}

/// A team is the threads of one process that have been in an OpenMP runtime. Serial code is in none.
fn teams(evidence: &Evidence) -> BTreeMap<(&str, Option<u32>), Team> {
    let is_runtime = Vec::from_iter(
        evidence
            .header
            .objects
            .iter()
            .map(|at| Runtime::of(&at.path).is_some_and(Runtime::is_openmp)),
    );
    let mut teams: BTreeMap<_, Team> = BTreeMap::new();
    if !is_runtime.contains(&true) || evidence.header.unit.is_some() {
        return teams;
    }
    let is_in_runtime =
        |row: FunctionId| evidence.rows[row].object.is_some_and(|object| is_runtime[object]);
    let is_standard = evidence.standard_rows();
    let mut presence: BTreeMap<u32, u64> = BTreeMap::new();
    for sample in &evidence.samples.list {
        let rows = || evidence.samples.stacks.frames(sample.stack).map(|frame| frame.row);
        let task = &evidence.tasks[sample.task as usize];
        if rows().any(is_in_runtime) {
            *presence.entry(sample.task).or_default() +=
                if sample.state == State::Running { sample.weight } else { 0 };
            let work =
                teams.entry((&*task.input, task.pid)).or_default().entry(sample.task).or_default();
            let function = working_frame(evidence, &is_standard, sample).map(|frame| frame.row);
            if let Some(row) = function.filter(|&row| !is_in_runtime(row)) {
                *work.entry(row).or_default() += sample.weight;
            }
        }
    }
    // A thread that was in one short region is no member of the team that did the rest.
    for team in teams.values_mut() {
        let most = team.keys().map(|task| presence[task]).max().unwrap_or(0);
        team.retain(|task, _| presence[task] * PARTS_OF_BUSIEST >= most);
    }
    teams
}

fn worst_in(team: &Team, all_samples: u64) -> Option<Excess> {
    let total = |work: &BTreeMap<FunctionId, u64>| work.values().sum::<u64>() as f64;
    let (&task, work) = team.iter().max_by(|a, b| total(a.1).total_cmp(&total(b.1)))?;
    let (most, size) = (total(work), team.len() as f64);
    let mean = team.values().map(total).sum::<f64>() / size;
    let is_real = most >= MIN_EXCESS * mean
        && most - mean > DEVIATIONS * most.sqrt()
        && percent((most - mean) * size, all_samples as f64) >= MIN_EXCESS_PERCENT;
    let mean_in =
        |row| team.values().filter_map(|other| other.get(&row)).sum::<u64>() as f64 / size;
    let excess = |(&function, &samples): (_, &u64)| Excess {
        threads: team.len() as u64,
        task,
        function,
        samples: samples as f64,
        mean: mean_in(function),
    };
    work.iter().map(excess).max_by(Excess::compare).filter(|_| is_real)
}
