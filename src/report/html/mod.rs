//! The interactive report: one file that works offline. The page's scripts build every view from
//! the data embedded here, and put names into the document only as text.

mod picture;
mod timed;

use std::io::{self, Write};

use serde_json::{Value, json};

use super::call_paths::Step;
use super::hot_graph::HotGraph;
use super::{Scale, Style, flame_tree, how_totals_are_known, json, markup, omission, title, views};
use crate::escape::printable;
use crate::model::{CallFigures, Clock, CountMark, Function, Moment, Profile, Source, Timeline};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("style.css");
const SCRIPTS: [&str; 12] = [
    include_str!("core.js"),
    include_str!("state.js"),
    include_str!("search.js"),
    include_str!("filter.js"),
    include_str!("table.js"),
    include_str!("source.js"),
    include_str!("detail.js"),
    include_str!("flame.js"),
    include_str!("tree.js"),
    include_str!("graph.js"),
    include_str!("latency.js"),
    include_str!("main.js"),
];
/// More than this many boxes cannot be read on a screen.
const MAX_NODES: usize = 36;
/// The layout takes seconds beyond this many.
const MAX_NODES_ON_REQUEST: usize = 100;
const MAX_FLAME_BOXES: usize = 200_000;

pub fn write(profile: &Profile, style: Style, out: &mut dyn Write) -> io::Result<()> {
    // The template is split first, so that no inserted text is searched for placeholders.
    for (position, piece) in PAGE.split("@@").enumerate() {
        match piece {
            _ if position % 2 == 0 => out.write_all(piece.as_bytes())?,
            "title" => out.write_all(markup(&title(profile)).as_bytes())?,
            "style" => out.write_all(STYLE.as_bytes())?,
            "startup" => out.write_all(super::startup::html(profile).as_bytes())?,
            "data" => out.write_all(&json::for_script(&data(profile, style))?)?,
            _ => out.write_all(SCRIPTS.join("\n").as_bytes())?,
        }
    }
    Ok(())
}

/// The `ReportData` that `core.js` describes.
fn data(profile: &Profile, style: Style) -> Value {
    let notes = views::notes_in_order(&profile.notes, false)
        .into_iter()
        .map(|note| json!({"kind": printable(&note.kind), "message": printable(&note.message)}));
    let calls = profile.calls.iter().map(|call| {
        let origin = if call.is_only_possible() { json!("possible") } else { json!(call.origin) };
        json!([
            call.caller,
            call.callee,
            call.count,
            call.samples,
            origin,
            views::call_sites(profile, call)
        ])
    });
    let most_nodes = style.graph_nodes.map_or(MAX_NODES, |nodes| nodes.min(MAX_NODES_ON_REQUEST));
    let (boxes, ends) = flame_tree::of(profile);
    let is_whole = boxes.len() <= MAX_FLAME_BOXES;
    let scale = Scale::of(profile);
    let mut data = json!({
        "source": profile.source.description(),
        "inclusive": profile.inclusive,
        "howKnown": how_totals_are_known(profile),
        "omission": omission(profile),
        "secondsPerSample": scale.apply(profile.amount(1.0)),
        "decimals": scale.decimals,
        "totalSamples": profile.total_samples,
        "shownSamples": profile.total_samples - profile.omitted_samples,
        "cpuSeconds": profile.cpu_seconds,
        "waitingSamples": (profile.clock == Clock::Wall).then_some(profile.figures.waiting),
        "leading": profile.leading_function().map(|function| function.id),
        "objects": profile.objects.iter().map(|object| printable(&object.path)).collect::<Vec<_>>(),
        "notes": notes.collect::<Vec<_>>(),
        "functions": profile.functions.iter().map(|at| function(profile, at)).collect::<Vec<_>>(),
        "calls": calls.collect::<Vec<_>>(),
        "flame": flame(profile, boxes),
        "graph": picture::of(profile, &HotGraph::new(profile, most_nodes)),
    });
    if profile.objects.iter().any(|object| object.omitted_samples.is_some()) {
        let shares = profile.samples_by_object().map(|(object, samples)| (object.id, samples));
        data["objectShares"] = json!(shares.collect::<Vec<_>>());
    }
    if profile.unit.is_some() {
        data["unit"] = json!(scale.name);
        data["event"] = json!(printable(profile.clock.name()));
    }
    if let Some(samples) = profile.sample_count().filter(|_| profile.source != Source::Folded) {
        data["sampleCount"] = json!(samples);
    }
    if profile.unit.is_none() && profile.recorded_samples.is_none() {
        data["hertz"] = json!(profile.seconds_per_sample.recip().round());
    }
    if let Some(sentence) = views::imbalance(profile) {
        data["ranks"] = json!(printable(&sentence));
    }
    if let Some(timing) = timed::data(profile) {
        data["timing"] = timing;
    }
    if is_whole && !profile.stacks.is_empty() {
        data["timeline"] = timeline(profile, &ends);
    }
    data
}

/// `ends` has the box that each stack ends in. Without times, all is in one bucket and thread.
fn timeline(profile: &Profile, ends: &[usize]) -> Value {
    let whole = profile.stacks.iter().zip(0..).map(|(at, stack)| Moment {
        stack,
        thread: 0,
        bucket: 0,
        samples: at.samples,
    });
    let timeline = profile
        .timeline
        .as_deref()
        .cloned()
        .unwrap_or_else(|| Timeline { moments: whole.collect(), ..Timeline::default() });
    let moments =
        timeline.moments.iter().map(|at| json!([ends[at.stack], at.thread, at.bucket, at.samples]));
    json!({
        "threads": timeline.threads.iter().map(|name| printable(name)).collect::<Vec<_>>(),
        "bucketSeconds": timeline.bucket_seconds,
        "moments": moments.collect::<Vec<_>>(),
    })
}

fn function(profile: &Profile, function: &Function) -> Value {
    let CallFigures { all, mark, .. } = function.call_figures;
    let place = function.file.as_deref().map(|file| match function.line {
        Some(line) => format!("{}:{line}", printable(file)),
        None => printable(file).into_owned(),
    });
    let mut row = json!({
        "name": function.label(),
        "kind": function.kind,
        "object": function.object,
        "self": function.self_samples,
        "total": function.total_samples,
        "waiting": function.waiting_samples,
        "calls": all,
        "mark": mark.map(CountMark::symbol),
        "instructions": function.instructions,
        "hasLowCounts": function.instructions_exact.filter(|&is_exact| !is_exact).map(|_| true),
        "isRecursive": (function.recursive_calls > 0).then_some(true),
        "perCall": views::time_per_call(profile, function),
        "cycle": function.cycle,
        "place": place,
        "spread": function.spread(),
        "listing": function.listing,
    });
    if let Value::Object(fields) = &mut row {
        fields.retain(|_, value| !value.is_null());
    }
    row
}

/// Each box as its function or label, its depth, its offset and its samples.
fn flame(profile: &Profile, mut boxes: Vec<flame_tree::FlameBox>) -> Vec<Value> {
    let mut least = 1;
    while boxes.len() > MAX_FLAME_BOXES {
        least *= 2;
        boxes.retain(|flame| flame.samples >= least);
    }
    let describe = |flame: flame_tree::FlameBox| {
        let what = match flame.frame {
            Step::Function(id) => json!(id),
            other => json!(other.label(profile)),
        };
        json!([what, flame.depth, flame.offset, flame.samples])
    };
    boxes.into_iter().map(describe).collect()
}
