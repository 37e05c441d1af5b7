//! Takes saved reports back to the evidence that they hold, and adds them up.

use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::call_graph;
use super::evidence::{
    CallCount, CallGraph, Evidence, Findings, Header, InstructionCount, Link, Location, Place,
    Proof, Row, Stated, add_counts,
};
use super::merge::{
    INSTRUCTIONS_IN_ONE, OTHER_OBJECT, Sampling, add_totals, cannot_add, other_sampling,
    other_timing,
};
use super::{join, notes};
use crate::elf::names;
use crate::error::{Error, Result};
use crate::model::{
    Call, CallRole, Finding, Function, FunctionId, FunctionKind, Inclusive, InstructionTotals,
    LineSamples, Note, NoteKind, Object, Origin, Profile, Sample, Samples, State, Task,
};

pub fn evidence(profile: Profile) -> Evidence {
    let has_stacks = profile.inclusive == Inclusive::Measured && !profile.stacks.is_empty();
    let (samples, saved_lines) = samples(&profile, has_stacks);
    let mut findings = Findings::default();
    for Note { kind, message, functions, minor } in profile.notes {
        findings.add(Finding::Saved { kind, message, is_minor: minor }, functions);
    }
    let Profile { functions, calls, .. } = profile;
    Evidence {
        header: Header {
            source: profile.source,
            clock: profile.clock,
            sampler: profile.sampler,
            bucket_milliseconds: 0,
            idle_samples: profile.idle_samples,
            idle_functions: 0,
            seconds_per_sample: profile.seconds_per_sample,
            unit: profile.unit,
            recorded_samples: profile.recorded_samples,
            total_samples: profile.total_samples,
            omitted_functions: profile.omitted_functions,
            inclusive: profile.inclusive,
            command: profile.command,
            cpu_seconds: profile.cpu_seconds,
            started: None,
            instructions: profile.instructions,
            timing: profile.timing,
            startup: profile.startup,
            objects: profile.objects,
        },
        tasks: vec![Task::default()],
        samples,
        has_stacks,
        sites: Vec::new(),
        starts_at_entry_points: calls.iter().any(|call| call.role == CallRole::EntryPoint),
        links: join::links(calls.iter().map(link).collect(), functions.len()),
        findings,
        has_lines: functions.iter().any(|function| function.lines.is_some()),
        is_from_report: true,
        saved_lines,
        stated: Stated {
            graph: Some(CallGraph {
                totals: functions.iter().map(|function| function.total_samples).collect(),
                cycles: functions.iter().map(|function| function.cycle).collect(),
                calls,
            }),
            processes: profile.processes,
            threads: profile.threads,
            line_totals: functions.iter().map(|function| function.line_totals.clone()).collect(),
            total_waiting: functions
                .iter()
                .map(|function| function.total_waiting_samples)
                .collect(),
        },
        rows: functions.into_iter().map(row).collect(),
    }
}

fn row(function: Function) -> Row {
    Row {
        kind: function.kind,
        name: function.name,
        symbol: function.symbol,
        aliases: function.aliases,
        object: function.object,
        address: function.address,
        size: function.size,
        file: function.file,
        line: function.line,
        unit: function.unit,
        source_name: function.source_name,
        stub_for: function.stub_for,
        count: CallCount {
            from_others: function.calls,
            from_itself: function.recursive_calls,
            is_doubted: !function.calls_exact,
            mark: function.doubt,
        },
        instructions: function.instructions.map(|count| {
            Box::new(InstructionCount {
                count,
                is_exact: function.instructions_exact != Some(false),
                calls_out: function.calls_out.unwrap_or(0),
                lines: function.line_counts.map(Vec::from),
                executed: Vec::new(),
            })
        }),
        latency: function.latency,
        saved_spread: function.per_process.or(function.per_thread),
    }
}

fn link(call: &Call) -> Link {
    let proof = match call.origin {
        _ if call.is_only_possible() => Proof::Possible,
        Origin::Counted => Proof::Counted,
        Origin::Indirect => Proof::Indirect,
        Origin::Tail => Proof::Tail,
        Origin::Inferred => Proof::Inferred,
        Origin::Sampled => Proof::Sampled,
    };
    let &Call { caller, callee, count, weight, line, .. } = call;
    Link { caller, callee, proof, count, weight, site: None, line }
}

/// The samples, and the lines that their places refer to.
fn samples(profile: &Profile, has_stacks: bool) -> (Samples<Location>, Vec<Box<[LineSamples]>>) {
    let mut saved_lines = Vec::new();
    let mut places = FxHashMap::default();
    // Without an index, a sample may be on any of the function's lines.
    let mut location = |row: FunctionId, line_index: Option<u32>| {
        let Some(lines) = &profile.functions[row].lines else {
            return Location { row, place: Place::Unknown };
        };
        let place = *places.entry((row, line_index)).or_insert_with(|| {
            saved_lines
                .push(line_index.map_or(lines.clone(), |at| [lines[at as usize].clone()].into()));
            Place::Saved(saved_lines.len() as u32 - 1)
        });
        Location { row, place }
    };
    let mut samples = Samples::default();
    if has_stacks {
        for stack in &profile.stacks {
            let unplaced = |&row: &FunctionId| Location { row, place: Place::Unknown };
            let mut frames: Vec<_> = stack.frames.iter().map(unplaced).collect();
            frames[0] = location(frames[0].row, stack.line_index);
            let state = if stack.waiting { State::Waiting } else { State::Running };
            samples.add_in(state, &frames, stack.samples);
        }
    } else {
        for function in &profile.functions {
            let Some(lines) = &function.lines else {
                samples.add(&[location(function.id, None)], function.self_samples);
                continue;
            };
            for (index, line) in (0..).zip(lines) {
                samples.add(&[location(function.id, Some(index))], line.samples);
            }
        }
    }
    (samples, saved_lines)
}

/// Each report is one process.
pub fn add_up(reports: Vec<(PathBuf, Profile)>) -> Result<Evidence> {
    let is_alone = reports.len() == 1;
    let mut parts = reports.into_iter().map(|(path, profile)| {
        let mut part = evidence(profile);
        part.tasks[0].input = path.display().to_string();
        if !is_alone {
            part = as_summand(part, &path)?;
        }
        Ok((path, part))
    });
    let (first_path, mut sum) = parts.next().ok_or_else(|| Error::new("there is no report"))??;
    for part in parts {
        let (path, part) = part?;
        if let Some(cause) = mismatch(&sum, &part) {
            return Err(cannot_add(&path, &first_path, &cause));
        }
        sum = append(sum, part, &path)?;
    }
    if is_alone {
        return Ok(sum);
    }
    if sum.header.total_samples > 0 {
        sum.findings.0.retain(|(finding, _)| !finding.is(NoteKind::NoSamples));
    }
    if let Some(finding) = notes::few_samples(&sum.header) {
        sum.findings.add(finding, Vec::new());
    }
    Ok(join_same_rows(sum))
}

/// Drops what the report says of itself alone, and refuses one whose figures would be lost so.
fn as_summand(mut part: Evidence, path: &Path) -> Result<Evidence> {
    const ROUNDING: f64 = 0.01;
    let stated = std::mem::take(&mut part.stated).graph.map(|graph| graph.totals);
    let derived = call_graph::derive(&part).totals;
    let is_cut = part.header.objects.iter().any(|object| object.omitted_samples.is_some());
    if is_cut || stated.iter().flatten().zip(derived).any(|(a, b)| (a - b).abs() > ROUNDING) {
        let cause = "it lacks rows that its totals rest on, so it cannot be added to others";
        return Err(Error::file(path, cause)
            .advise("Save it without --top or --focus, and give those to the sum."));
    }
    let findings = &mut part.findings.0;
    findings.retain(|(finding, _)| !finding.is(NoteKind::FewSamples));
    for (finding, _) in findings {
        let files = vec![path.display().to_string()];
        *finding = Finding::InFiles { files, finding: Box::new(finding.clone()) };
    }
    Ok(part)
}

fn mismatch(sum: &Evidence, part: &Evidence) -> Option<String> {
    fn sampling(Evidence { header, .. }: &Evidence) -> Sampling<'_> {
        (header.source, &header.clock, header.seconds_per_sample, &header.unit)
    }
    if let Some(cause) = other_sampling(sampling(sum), sampling(part)) {
        return Some(cause);
    }
    // A path must do where there is no build ID.
    let builds = |at: &Evidence| {
        let objects = at.header.objects.iter();
        Vec::from_iter(objects.map(|at| at.build_id.as_ref().unwrap_or(&at.path).clone()))
    };
    let has_samples = !sum.samples.list.is_empty() && !part.samples.list.is_empty();
    if is_histogram(&sum.header) && builds(sum) != builds(part) {
        Some(OTHER_OBJECT.into())
    } else if sum.header.instructions.is_some() != part.header.instructions.is_some() {
        Some(INSTRUCTIONS_IN_ONE.into())
    } else if has_samples && sum.starts_at_entry_points != part.starts_at_entry_points {
        Some("only one of the two was saved with --library".into())
    } else if has_samples && sum.has_stacks != part.has_stacks {
        Some("only one of the two has stacks".into())
    } else {
        other_timing(sum.header.timing, part.header.timing).map(Into::into)
    }
}

fn is_histogram(header: &Header) -> bool {
    header.inclusive == Inclusive::Estimated && !header.is_of_instructions()
}

/// Puts the rows of `part` after those of `sum`.
fn append(mut sum: Evidence, part: Evidence, path: &Path) -> Result<Evidence> {
    let (header, more) = (&mut sum.header, part.header);
    header.total_samples = add_totals(header.total_samples, more.total_samples, path)?;
    // Only these are sure to be missing from the sum as well.
    header.omitted_functions = header.omitted_functions.min(more.omitted_functions);
    header.cpu_seconds = header.cpu_seconds.zip(more.cpu_seconds).map(|(a, b)| a + b);
    header.recorded_samples = add_counts(header.recorded_samples, more.recorded_samples);
    header.idle_samples = add_counts(header.idle_samples, more.idle_samples);
    header.instructions =
        header.instructions.zip(more.instructions).map(|(a, b)| InstructionTotals {
            total: a.total.saturating_add(b.total),
            exact: a.exact && b.exact,
            covered_samples: a.covered_samples.saturating_add(b.covered_samples),
            uncovered_samples: a.uncovered_samples.saturating_add(b.uncovered_samples),
        });
    if let Some(more) = more.startup {
        header.startup.get_or_insert_default().add(more);
    }
    if let Some((ours, more)) = header.timing.as_mut().zip(more.timing) {
        ours.add(more);
    }
    header.sampler = header.sampler.filter(|&ours| Some(ours) == more.sampler);
    if header.command != more.command {
        header.command = None;
    }
    let objects: Vec<_> = more.objects.into_iter().map(|at| add_object(header, at)).collect();

    let (first_row, first_lines) = (sum.rows.len(), sum.saved_lines.len() as u32);
    let moved = |id: FunctionId| FunctionId::new(first_row + id.index());
    let stacks = sum.samples.stacks.graft(&part.samples.stacks, |Location { row, place }| {
        let place = match place {
            Place::Saved(index) => Place::Saved(first_lines + index),
            other => other,
        };
        Location { row: moved(row), place }
    });
    for sample in part.samples.list {
        let (stack, task) = (stacks[sample.stack.index()], sum.tasks.len() as u32 + sample.task);
        sum.samples.list.push(Sample { stack, task, ..sample });
    }
    for mut row in part.rows {
        row.timed_frames().for_each(|id| *id = moved(*id));
        sum.rows.push(Row { object: row.object.map(|object| objects[object]), ..row });
    }
    for link in part.links {
        sum.links.push(Link { caller: link.caller.map(moved), callee: moved(link.callee), ..link });
    }
    for (finding, rows) in part.findings.0 {
        sum.findings.add(finding, rows.into_iter().map(moved).collect());
    }
    sum.tasks.extend(part.tasks);
    sum.saved_lines.extend(part.saved_lines);
    sum.has_lines |= part.has_lines;
    sum.has_stacks |= part.has_stacks;
    sum.starts_at_entry_points |= part.starts_at_entry_points;
    Ok(sum)
}

/// Returns the ID of `object` in the sum.
fn add_object(sum: &mut Header, object: Object) -> usize {
    // Histograms are of one object, whatever path each knows it by.
    let is_same = |known: &Object| {
        known.build_id == object.build_id && (known.path == object.path || is_histogram(sum))
    };
    let Some(id) = sum.objects.iter().position(is_same) else {
        sum.objects.push(Object { id: sum.objects.len(), ..object });
        return sum.objects.len() - 1;
    };
    match (&mut sum.objects[id].startup, object.startup) {
        (Some(known), Some(more)) => known.add(*more),
        (known, more) => *known = known.take().or(more),
    }
    id
}

fn join_same_rows(evidence: Evidence) -> Evidence {
    let mut first_of = FxHashMap::default();
    let mut heads = Vec::new();
    for (id, row) in evidence.ids().zip(&evidence.rows) {
        // An address alone proves nothing in an object without a build ID.
        let symbol = row.symbol.as_deref().map(|symbol| names::parts(symbol).original);
        let is_inlined = row.kind == FunctionKind::Inlined;
        let declaration = is_inlined.then_some((&row.source_name, &row.file, row.line));
        let name = (row.address.is_none() && symbol.is_none()).then_some(&row.name);
        let identity =
            (row.object, row.kind, row.address, name, symbol, &row.stub_for, declaration);
        heads.push(*first_of.entry(identity).or_insert(id));
    }
    join::rows(evidence, &heads).0
}
