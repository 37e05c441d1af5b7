//! The merge phase: adds recordings up as they are read.

use std::mem::{discriminant, take};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::Detail;
use super::evidence::add_counts;
use crate::english::span;
use crate::error::{Error, Result};
use crate::model::{
    Arc, Clock, CountSet, CpuTime, CutPlace, Finding, NamedPlace, Profile, RecordedObject,
    Recording, Sample, SampleKey, Sampler, Samples, Scope, Source, Task, TimingMethod, Timings,
    Unit,
};

pub struct Merger {
    detail: Detail,
    /// The first input's path, and the sum of all but the inputs' weights and arcs.
    sum: Option<(PathBuf, Recording)>,
    inputs: usize,
    total_samples: u64,
    weights: FxHashMap<SampleKey, u64>,
    names: FxHashMap<NamedPlace, u32>,
    counts: Vec<CountSum>,
    /// The first finding of each kind, and all the files that had one.
    findings: Vec<(Finding, Vec<String>)>,
}

/// One input's arcs stay as they are, because sprof's layout shows their order.
struct CountSum {
    first: CountSet,
    later: Option<FxHashMap<(Option<u64>, u64), u64>>,
}

impl Merger {
    pub fn new(detail: Detail) -> Self {
        Self {
            detail,
            sum: None,
            inputs: 0,
            total_samples: 0,
            weights: FxHashMap::default(),
            names: FxHashMap::default(),
            counts: Vec::new(),
            findings: Vec::new(),
        }
    }

    pub fn add(&mut self, path: &Path, mut input: Recording) -> Result<()> {
        if let Some((_, sum)) = &mut self.sum {
            let factor = match_rate(sum, &input);
            self.weights
                .values_mut()
                .chain([&mut self.total_samples])
                .for_each(|at| *at = at.saturating_mul(factor));
            match_rate(&mut input, sum);
        }
        self.total_samples = add_totals(self.total_samples, input.samples.total(), path)?;
        self.inputs += 1;
        for finding in take(&mut input.findings) {
            self.add_finding(path, finding);
        }
        let counts = take(&mut input.counts);
        let sum = match &mut self.sum {
            Some((first_path, sum)) => {
                if let Some(cause) = mismatch(sum, &self.counts, &input, &counts) {
                    return Err(cannot_add(path, first_path, &cause));
                }
                add_properties(sum, &input);
                sum
            }
            None => &mut self.sum.insert((path.to_owned(), properties(&input))).1,
        };
        let objects: Vec<_> = input.objects.iter().map(|object| add_object(sum, object)).collect();
        let renumbered =
            |&place: &CutPlace| CutPlace { object: objects[place.object as usize], ..place };
        sum.cut_places.extend(input.cut_places.iter().map(renumbered));
        if let Some(more) = input.exact_counts {
            sum.exact_counts.get_or_insert_default().add(more, &objects);
        }
        if let Some(more) = input.startup {
            sum.startup.get_or_insert_default().add(more, &objects);
        }
        let add_name = |name: NamedPlace| {
            let name = NamedPlace { object: name.object.map(|at| objects[at as usize]), ..name };
            *self.names.entry(name).or_insert_with_key(|name| {
                sum.names.push(name.clone());
                sum.names.len() as u32 - 1
            })
        };
        let names: Vec<_> = input.names.into_iter().map(add_name).collect();
        if let Some((timings, more)) = sum.timings.as_mut().zip(input.timings) {
            timings.add(more, &objects, &names);
        }
        let stacks =
            sum.samples.stacks.graft(&input.samples.stacks, |at| at.renumbered(&objects, &names));

        let keeps_tasks =
            self.detail >= Detail::Inputs || input.tasks.iter().any(|task| task.tid.is_some());
        let tasks: Vec<_> = match keeps_tasks {
            true => input.tasks.into_iter().map(|task| add_task(sum, path, task)).collect(),
            false => vec![unknown_task(sum); input.tasks.len()],
        };
        for sample in input.samples.list {
            let time = if self.detail == Detail::Times { sample.time } else { 0 };
            let (stack, task) = (stacks[sample.stack.index()], tasks[sample.task as usize]);
            let key = Sample { stack, task, time, ..sample }.key();
            *self.weights.entry(key).or_default() += sample.weight;
        }
        for set in counts {
            self.add_counts(CountSet { object: objects[set.object as usize], ..set });
        }
        Ok(())
    }

    fn add_finding(&mut self, path: &Path, finding: Finding) {
        let file = path.display().to_string();
        match self.findings.iter_mut().find(|(known, _)| known.kind() == finding.kind()) {
            // Of one kind there is one note, and it must be true of each file that it names.
            Some((known, files)) => {
                files.extend((discriminant(known) == discriminant(&finding)).then_some(file))
            }
            None => self.findings.push((finding, vec![file])),
        }
    }

    fn add_counts(&mut self, set: CountSet) {
        let is_same = |sum: &&mut CountSum| {
            (sum.first.object, sum.first.counting) == (set.object, set.counting)
        };
        match self.counts.iter_mut().find(is_same) {
            Some(sum) => add_arcs(sum.later.get_or_insert_default(), &set.arcs),
            None => self.counts.push(CountSum { first: set, later: None }),
        }
    }

    /// The sum, in an order that does not depend on that of the inputs' samples.
    pub fn finish(self) -> Option<Recording> {
        let (_, mut sum) = self.sum?;
        let Samples { stacks, list } = &mut sum.samples;
        list.extend(self.weights.into_iter().map(|(key, weight)| Sample::new(key, weight)));
        list.sort_unstable_by(|a, b| match a.stack == b.stack {
            true => a.key().cmp(&b.key()),
            false => stacks.frames(a.stack).cmp(stacks.frames(b.stack)),
        });
        for CountSum { first: mut set, later } in self.counts {
            if let Some(mut all) = later {
                add_arcs(&mut all, &set.arcs);
                set.arcs =
                    all.into_iter().map(|((from, to), count)| Arc { from, to, count }).collect();
                set.arcs.sort_unstable_by_key(|arc| (arc.from, arc.to));
            }
            sum.counts.push(set);
        }
        for (finding, files) in self.findings {
            sum.findings.push(match self.inputs {
                1 => finding,
                _ => Finding::InFiles { files, finding: Box::new(finding) },
            });
        }
        Some(sum)
    }
}

/// One rank of a job may run Python, and so get the portable sampler, while another keeps perf. Gives
/// `coarse` the other's rate if that is a multiple of its own, and returns the factor.
fn match_rate(coarse: &mut Recording, fine: &Recording) -> u64 {
    let ratio = coarse.seconds_per_sample / fine.seconds_per_sample;
    let are_mixed = coarse.sampler == Some(Sampler::Portable) && fine.sampler != coarse.sampler;
    if coarse.source != Source::Run
        || !are_mixed
        || ratio < 2.0
        || (ratio - ratio.round()).abs() > 1e-9
    {
        return 1;
    }
    let Recording { samples, cut_places, lost_samples, cut_samples, unjoined_samples, .. } = coarse;
    let weights = samples
        .list
        .iter_mut()
        .map(|at| &mut at.weight)
        .chain(cut_places.iter_mut().map(|at| &mut at.samples));
    let factor = ratio.round() as u64;
    weights
        .chain([lost_samples, cut_samples, unjoined_samples])
        .for_each(|at| *at = at.saturating_mul(factor));
    coarse.seconds_per_sample = fine.seconds_per_sample;
    factor
}

fn add_task(sum: &mut Recording, path: &Path, task: Task) -> u32 {
    sum.tasks.push(Task { input: path.display().to_string(), ..task });
    sum.tasks.len() as u32 - 1
}

/// The one task for all samples of which nothing is kept.
fn unknown_task(sum: &mut Recording) -> u32 {
    let known = sum.tasks.iter().position(|task| *task == Task::default());
    known.map_or_else(|| add_task(sum, Path::new(""), Task::default()), |index| index as u32)
}

fn add_arcs(sum: &mut FxHashMap<(Option<u64>, u64), u64>, arcs: &[Arc]) {
    for arc in arcs {
        let count = sum.entry((arc.from, arc.to)).or_default();
        *count = count.saturating_add(arc.count);
    }
}

/// `recording` without its objects, tasks, samples, counts, timed calls and findings.
fn properties(recording: &Recording) -> Recording {
    Recording {
        scope: recording.scope.clone(),
        clock: recording.clock.clone(),
        unit: recording.unit.clone(),
        names: Vec::new(),
        command: recording.command.clone(),
        launcher: recording.launcher.clone(),
        options: recording.options.clone(),
        objects: Vec::new(),
        tasks: Vec::new(),
        samples: Samples::default(),
        counts: Vec::new(),
        exact_counts: None,
        timings: recording.timings.as_ref().map(|all| Timings {
            method: TimingMethod { patching_seconds: None, ..all.method },
            functions: Vec::new(),
            failures: Vec::new(),
        }),
        startup: None,
        findings: Vec::new(),
        cut_places: Vec::new(),
        ..*recording
    }
}

fn add_properties(sum: &mut Recording, input: &Recording) {
    if input.scope == Scope::UserSpace {
        sum.scope = Scope::UserSpace;
    }
    sum.cpu = (sum.cpu.zip(input.cpu))
        .map(|(a, b)| CpuTime { user: a.user + b.user, system: a.system + b.system });
    sum.started = sum.started.into_iter().chain(input.started).min();
    sum.sampler = sum.sampler.filter(|&ours| Some(ours) == input.sampler);
    let buckets = [sum.bucket_milliseconds, input.bucket_milliseconds];
    sum.bucket_milliseconds = if buckets.contains(&0) { 0 } else { buckets[0].max(buckets[1]) };
    sum.recorded_samples = add_counts(sum.recorded_samples, input.recorded_samples);
    sum.lost_samples = sum.lost_samples.saturating_add(input.lost_samples);
    sum.cut_samples = sum.cut_samples.saturating_add(input.cut_samples);
    sum.unjoined_samples = sum.unjoined_samples.saturating_add(input.unjoined_samples);
    let (ours, theirs) = (&mut sum.obstacles, input.obstacles);
    ours.ended_tasks = ours.ended_tasks.saturating_add(theirs.ended_tasks);
    ours.throttled |= theirs.throttled;
    ours.execute_only |= theirs.execute_only;
    ours.burst_microseconds = ours.burst_microseconds.or(theirs.burst_microseconds);
    if sum.command != input.command {
        sum.command = None;
    }
}

/// Returns the index of `object` in the sum.
fn add_object(sum: &mut Recording, object: &RecordedObject) -> u32 {
    // Histograms are of one object, whatever path each knows it by.
    if let Some(region) = sum.scope.region()
        && let Some(known) = sum.objects.get_mut(region.object as usize)
    {
        if known.is_given() {
            known.clone_from(object);
        }
        return region.object;
    }
    // Copies and inodes differ by rank and by host.
    let mapped = |object: &RecordedObject| object.mapping.clone().map(|m| (m.offsets, m.deleted));
    let is_same = |known: &RecordedObject| {
        known.path.as_os_str() == object.path.as_os_str()
            && is_same_build(known, object)
            && known.addresses == object.addresses
            && mapped(known) == mapped(object)
    };
    let index = sum.objects.iter().position(is_same).unwrap_or_else(|| {
        sum.objects.push(object.clone());
        sum.objects.len() - 1
    });
    index as u32
}

fn is_same_build(a: &RecordedObject, b: &RecordedObject) -> bool {
    (&a.build_id, a.checksum) == (&b.build_id, b.checksum)
}

fn mismatch(
    sum: &Recording,
    sum_counts: &[CountSum],
    input: &Recording,
    input_counts: &[CountSet],
) -> Option<String> {
    fn sampling(recording: &Recording) -> Sampling<'_> {
        (recording.source, &recording.clock, recording.seconds_per_sample, &recording.unit)
    }
    if let Some(cause) = other_sampling(sampling(sum), sampling(input)) {
        return Some(cause);
    }
    if let Some(path) = counted_in_only_one(sum, input) {
        return Some(format!("only one of them has the calls in {} counted", path.display()));
    }
    let has_instructions = |at: &Recording| Some(at.exact_counts.as_ref()?.instructions.is_some());
    if has_instructions(sum).zip(has_instructions(input)).is_some_and(|(a, b)| a != b) {
        return Some(INSTRUCTIONS_IN_ONE.into());
    }
    let timing = |at: &Recording| at.timings.as_ref().map(|all| all.method);
    if let Some(cause) = other_timing(timing(sum), timing(input)) {
        return Some(cause.into());
    }
    let (ours, theirs) = sum.scope.region().zip(input.scope.region())?;
    if let Scope::Program(_) = sum.scope
        && ours != theirs
        && !(ours.addresses.is_empty() || theirs.addresses.is_empty())
    {
        let (ours, theirs) = (span(&ours.addresses), span(&theirs.addresses));
        return Some(format!("it is from another program, with code at {theirs}, not {ours}"));
    }
    let (a, b) = (&sum.objects[ours.object as usize], &input.objects[theirs.object as usize]);
    let is_counted_alike = sum_counts
        .iter()
        .map(|sum| sum.first.counting)
        .eq(input_counts.iter().map(|set| set.counting));
    let is_same = is_counted_alike && (a.is_given() || b.is_given() || is_same_build(a, b));
    (!is_same).then(|| OTHER_OBJECT.into())
}

/// An object that ran in both. Its counts would not go with its time.
fn counted_in_only_one<'r>(a: &'r Recording, b: &'r Recording) -> Option<&'r Path> {
    let counted = |recording: &'r Recording| {
        let objects = recording.exact_counts.iter().flat_map(|counts| &counts.coverage.objects);
        objects.map(|&object| &recording.objects[object as usize].path)
    };
    let find = |one, other: &'r Recording| {
        counted(one).find(|&path| {
            other.objects.iter().any(|at| at.path == *path) && counted(other).all(|at| at != path)
        })
    };
    find(a, b).or_else(|| find(b, a)).map(PathBuf::as_path)
}

pub(super) const INSTRUCTIONS_IN_ONE: &str = "only one of them has its instructions counted";
pub(super) const OTHER_OBJECT: &str =
    "it is from another library or program, or another build of it";

/// A recorder, its clock, and what a sample stands for: seconds, or else a unit.
pub(super) type Sampling<'r> = (Source, &'r Clock, f64, &'r Option<Unit>);

/// Why samples from `theirs` cannot join `ours`.
pub(super) fn other_sampling(ours: Sampling, theirs: Sampling) -> Option<String> {
    if ours.0 != theirs.0 {
        return Some(format!("it holds {}, not {}", theirs.0.description(), ours.0.description()));
    }
    if ours.1 != theirs.1 {
        return Some(format!("it is of {}, not {}", theirs.1.description(), ours.1.description()));
    }
    if ours.3 != theirs.3 {
        return Some("it was sampled with another period".into());
    }
    let [our_rate, their_rate] = [ours.2, theirs.2].map(|seconds| seconds.recip().round());
    (ours.2 != theirs.2).then(|| format!("it was sampled at {their_rate} Hz, not {our_rate} Hz"))
}

pub(super) fn other_timing(
    ours: Option<TimingMethod>,
    theirs: Option<TimingMethod>,
) -> Option<&'static str> {
    match (ours, theirs) {
        (None, None) => None,
        (Some(ours), Some(theirs)) => {
            (ours.by != theirs.by).then_some("their calls are not grouped by the same argument")
        }
        _ => Some("only one of them has its calls timed"),
    }
}

pub(super) fn cannot_add(path: &Path, first: &Path, cause: &str) -> Error {
    Error::file(path, format!("cannot be added to {}: {cause}", first.display()))
        .advise("Report on them one at a time, or compare them with `soprof diff`.")
}

/// The samples so far, and those in the file at `path`.
pub(super) fn add_totals(so_far: u64, more: u64, path: &Path) -> Result<u64> {
    so_far.checked_add(more).filter(|&total| total <= Profile::MAX_COUNT).ok_or_else(|| {
        Error::file(path, "it has more samples than any real profile, so it is damaged")
            .advise("Copy or make the file again.")
    })
}
