//! The last phase: lays the shown rows out as a [`Profile`], in the order that reports rely on.

use std::collections::BTreeMap;
use std::mem::take;

use rustc_hash::FxHashMap;

use super::aggregate::Aggregated;
use super::evidence::{Findings, Location, NewIds, Place, Row};
use super::source::line_totals::FrameLines;
use super::source::lines::{self, LineTable, Places};
use super::source::listing::{self, ExecutedByFunction, Material};
use super::{Located, Options, charges, notes, scripts, stacks};
use crate::elf::is_system_path;
use crate::model::{Call, Function, FunctionId, FunctionKind, Note, Profile, SCHEMA, Samples};

pub fn project(mut aggregated: Aggregated, objects: &[Located], options: &Options) -> Profile {
    // The calls have replaced them, and a large profile can use the room.
    aggregated.evidence.links = Vec::new();
    let order = aggregated.by_self_time();
    let mut new_ids = vec![None; aggregated.evidence.rows.len()];
    for (position, &id) in order.iter().enumerate() {
        new_ids[id] = Some(FunctionId::new(position));
    }
    let dropped = aggregated.evidence.rows.iter().zip(&new_ids).filter(|(_, id)| id.is_none());
    let dropped = dropped.filter(|(row, _)| row.kind != FunctionKind::Omitted).count() as u64;
    let (mut functions, executed) = functions(&mut aggregated, &order, &new_ids);
    let Aggregated { evidence, graph, by_process, threads, .. } = aggregated;

    let charges = charges::charge(&evidence, &new_ids, &mut functions);
    let mut line_indices = FxHashMap::default();
    let lined = if evidence.has_lines { functions.len() } else { options.hottest_lines };
    let places =
        if lined > 0 { places(&evidence.samples, &new_ids, functions.len()) } else { Vec::new() };
    let busy_objects = busy_objects(&functions, evidence.header.total_samples);
    for (function, places) in functions.iter_mut().zip(&places).take(lined) {
        let binary = function.object.and_then(|object| objects.get(object)?.binary());
        // The debug data of the system's libraries is large and compressed.
        let is_slight = !busy_objects.contains(&function.object);
        if !evidence.has_lines && is_slight && binary.is_some_and(|at| is_system_path(&at.path)) {
            continue;
        }
        let LineTable { lines, indices } =
            lines::break_down(places, function, binary, &evidence.saved_lines, options);
        function.lines = Some(lines.into());
        function.users_line = binary
            .and_then(|at| lines::hottest_users_line(places, function, at, &options.source_map))
            .map(Box::new);
        line_indices.extend(indices.into_iter().map(|(at, index)| ((function.id, at), index)));
    }
    let source_map = &options.source_map;
    let mut lines = FrameLines {
        functions: &functions,
        ids: &new_ids,
        objects,
        saved_lines: &evidence.saved_lines,
        source_map,
        has_inlined_frames: options.inlines,
        known: FxHashMap::default(),
    };
    let calling_lines =
        if lined > 0 { charges::calling_lines(charges, &mut lines) } else { Vec::new() };
    let script_lines = scripts::costliest_lines(&evidence.samples, &mut lines);
    let (mut stacks, mut call_sites, mut timeline) = (Vec::new(), Vec::new(), None);
    if evidence.has_stacks {
        let frame_lines = options.frame_lines.then_some(&mut lines);
        let positions;
        (stacks, positions) =
            stacks::lay_out(&evidence.samples, &new_ids, &line_indices, frame_lines);
        timeline = options.timeline.then(|| stacks::timeline(&evidence, &positions)).flatten();
    }
    let can_list = evidence.has_lines && !evidence.is_from_report;
    let mut inlined = FxHashMap::default();
    let is_chosen =
        if can_list { listing::choose(&functions, &script_lines, options) } else { Vec::new() };
    if evidence.has_stacks && can_list {
        inlined = lines.inlined_totals(&evidence.samples, &is_chosen);
        call_sites = lines.call_sites(&evidence.samples, &evidence.sites);
    }
    if evidence.has_stacks && !evidence.is_from_report {
        // A script's lines take no debug data.
        let is_wanted =
            Vec::from_iter(functions.iter().map(|at| can_list || at.kind == FunctionKind::Script));
        for (id, totals) in lines.totals(&evidence.samples, &is_wanted) {
            functions[id].line_totals = Some(totals);
        }
    }
    if can_list {
        let material = Material {
            is_chosen: &is_chosen,
            places: &places,
            executed: &executed,
            inlined,
            sites: &evidence.sites,
            started: evidence.header.started,
        };
        listing::add(&mut functions, material, objects, options);
    }

    let mut calls = calls(graph.calls, &new_ids);
    // Without stacks, calls keep the order of their file, which sprof's layout shows.
    if evidence.has_stacks {
        calls.sort_unstable_by_key(|call| (call.callee, call.caller));
    }
    let mut findings = evidence.findings;
    for finding in notes::about_debug_data(&functions, objects, options) {
        findings.add(finding, Vec::new());
    }
    let header = evidence.header;
    let shown_samples: u64 = functions.iter().map(|function| function.self_samples).sum();
    Profile {
        schema: SCHEMA,
        source: header.source,
        clock: header.clock,
        sampler: header.sampler,
        seconds_per_sample: header.seconds_per_sample,
        unit: header.unit,
        recorded_samples: header.recorded_samples,
        total_samples: header.total_samples,
        omitted_samples: header.total_samples - shown_samples,
        omitted_functions: header.omitted_functions.saturating_add(dropped - header.idle_functions),
        idle_samples: header.idle_samples,
        inclusive: header.inclusive,
        command: header.command,
        cpu_seconds: header.cpu_seconds,
        instructions: header.instructions,
        timing: header.timing,
        startup: header.startup,
        objects: header.objects,
        functions,
        calls,
        notes: worded(findings, &new_ids),
        stacks,
        call_sites,
        calling_lines,
        script_lines,
        is_from_report: evidence.is_from_report,
        timeline,
        threads,
        processes: by_process.totals,
        figures: Default::default(),
    }
}

/// Moves the rows of `order` out, each with its figures. Cycles are numbered as they first appear.
/// Also returns the functions' counted instructions.
fn functions(
    aggregated: &mut Aggregated,
    order: &[FunctionId],
    new_ids: &NewIds,
) -> (Vec<Function>, ExecutedByFunction) {
    let Aggregated { evidence, own, graph, by_process, waiting, .. } = aggregated;
    let is_by_thread = by_process.totals.iter().any(|at| at.tid.is_some());
    let mut cycle_numbers = FxHashMap::default();
    let mut functions = Vec::with_capacity(order.len());
    let mut executed = ExecutedByFunction::default();
    let shown_part = |frames: Vec<FunctionId>| {
        let shown = Vec::from_iter(frames.iter().map_while(|&id| new_ids[id]));
        let is_cut = shown.len() < frames.len();
        (shown, is_cut)
    };
    for &id in order {
        let mut row: Row = take(&mut evidence.rows[id]);
        let new_id = FunctionId::new(functions.len());
        executed.extend(row.instructions.as_mut().map(|own| (new_id, take(&mut own.executed))));
        let mut spread = by_process.spreads.get_mut(id.index()).and_then(Option::take);
        let next_cycle = cycle_numbers.len() as u32 + 1;
        functions.push(Function {
            id: new_id,
            kind: row.kind,
            name: row.name,
            symbol: row.symbol,
            aliases: row.aliases,
            object: row.object,
            address: row.address,
            size: row.size,
            file: row.file,
            line: row.line,
            self_samples: own[id],
            total_samples: graph.totals[id],
            waiting_samples: waiting.as_ref().map(|waiting| waiting.own[id]),
            total_waiting_samples: waiting.as_ref().map(|waiting| waiting.totals[id]),
            calls: row.count.from_others,
            recursive_calls: row.count.from_itself,
            calls_exact: !row.count.is_doubted,
            cycle: graph.cycles[id].map(|cycle| *cycle_numbers.entry(cycle).or_insert(next_cycle)),
            doubt: row.count.mark,
            instructions: row.instructions.as_ref().map(|own| own.count),
            instructions_exact: row.instructions.as_ref().map(|own| own.is_exact),
            calls_out: row.instructions.as_ref().map(|own| own.calls_out),
            line_counts: row.instructions.and_then(|own| own.lines).map(Vec::into_boxed_slice),
            unit: row.unit,
            source_name: row.source_name,
            stub_for: row.stub_for,
            lines: None,
            line_totals: evidence.stated.line_totals.get_mut(id.index()).and_then(Option::take),
            per_process: spread.take_if(|_| !is_by_thread),
            per_thread: spread,
            latency: row.latency.map(|latency| latency.with_frames(shown_part).into()),
            users_line: None,
            listing: None,
            call_figures: Default::default(),
            moved_samples: 0,
        });
    }
    (functions, executed)
}

/// Where the own samples of each of this many `functions` are.
fn places(samples: &Samples<Location>, new_ids: &NewIds, functions: usize) -> Vec<Places> {
    let mut places = vec![BTreeMap::<Place, u64>::new(); functions];
    for (location, sample) in samples.innermost() {
        if let Some(id) = new_ids[location.row] {
            *places[id].entry(location.place).or_default() += sample.weight;
        }
    }
    places.into_iter().map(Vec::from_iter).collect()
}

fn calls(calls: Vec<Call>, new_ids: &NewIds) -> Vec<Call> {
    let renumber = |call: Call| {
        let caller = match call.caller {
            Some(caller) => Some(new_ids[caller]?),
            None => None,
        };
        Some(Call { caller, callee: new_ids[call.callee]?, ..call })
    };
    calls.into_iter().filter_map(renumber).collect()
}

fn worded(findings: Findings, new_ids: &NewIds) -> Vec<Note> {
    let note = |(finding, rows): (_, Vec<FunctionId>)| {
        let mut functions: Vec<_> = rows.into_iter().filter_map(|id| new_ids[id]).collect();
        functions.sort_unstable();
        functions.dedup();
        notes::note(&finding, functions)
    };
    findings.0.into_iter().map(note).collect()
}

/// Returns the objects that contain the hottest function, or any function with a tenth of the samples.
fn busy_objects(functions: &[Function], total_samples: u64) -> Vec<Option<usize>> {
    let hottest = functions.iter().find(|function| function.is_code());
    let large = functions.iter().take(10).filter(|at| at.self_samples >= total_samples / 10);
    hottest.into_iter().chain(large).map(|function| function.object).collect()
}
