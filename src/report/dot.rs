//! The call graph for Graphviz, from blue through green to red by total time, as gprof2dot has it.

use std::io::{self, BufWriter, Write};

use super::hot_graph::{EdgeKind, HotGraph};
use super::{Style, how_totals_are_known, omission, shorten, title};
use crate::escape::printable;
use crate::model::{CountMark, Profile};

const MAX_NODES: usize = 80;
const LONGEST_LABEL: usize = 100;

pub fn write(profile: &Profile, style: Style, out: &mut dyn Write) -> io::Result<()> {
    let graph = HotGraph::new(profile, style.graph_nodes.unwrap_or(MAX_NODES));
    let caption = [shorten(&title(profile), LONGEST_LABEL), how_totals_are_known(profile).into()];
    let caption = caption.into_iter().chain(omission(profile)).chain(graph.remark.clone());
    let mut out = BufWriter::new(out);
    writeln!(out, "digraph profile {{")?;
    writeln!(
        out,
        "  graph [fontname=Helvetica, labelloc=t, nodesep=0.2, ranksep=0.3, label={}];",
        label(caption)
    )?;
    writeln!(
        out,
        "  node [fontname=Helvetica, shape=box, style=filled, fontcolor=white, width=0, height=0];"
    )?;
    writeln!(out, "  edge [fontname=Helvetica];")?;
    for function in &graph.nodes {
        let total = profile.percent(function.total_samples);
        let object = (profile.objects.len() > 1).then(|| profile.object_name(function).to_owned());
        let lines = object.into_iter().chain([
            shorten(&function.label(), LONGEST_LABEL),
            format!("{total:.2}%"),
            format!("({:.2}%)", profile.percent(function.self_samples as f64)),
        ]);
        // After `×`, the other marks would read as arithmetic.
        let doubt = function.call_figures.mark.map_or("", |_| CountMark::Doubted.symbol());
        let lines = lines.chain(function.calls.map(|calls| format!("{calls}×{doubt}")));
        let tip = label([shorten(&function.label(), 2000)].into_iter());
        writeln!(
            out,
            "  n{} [color=\"{}\", label={}, tooltip={tip}];",
            function.id.index(),
            temperature(total),
            label(lines)
        )?;
    }
    for edge in &graph.edges {
        let percent = profile.percent(edge.samples);
        let (line, how) = match edge.kind {
            EdgeKind::Direct => ("solid", edge.count.map(|count| format!("{count}×"))),
            EdgeKind::Inferred => ("dashed", Some("inferred".into())),
            EdgeKind::Indirect => ("dotted", edge.count.map(|count| format!("{count}×"))),
        };
        let time = (edge.samples > 0.0).then(|| format!("{percent:.2}%"));
        writeln!(
            out,
            "  n{} -> n{} [color=\"{colour}\", fontcolor=\"{colour}\", penwidth={:.2}, \
             style={line}, label={}];",
            edge.caller.index(),
            edge.callee.index(),
            (percent / 25.0).clamp(0.5, 4.0),
            label(time.into_iter().chain(how)),
            colour = temperature(percent)
        )?;
    }
    writeln!(out, "}}")?;
    out.flush()
}

/// A quoted label. Graphviz expands backslash escapes and character entities in one.
fn label(lines: impl Iterator<Item = String>) -> String {
    let escape = |line: String| {
        printable(&line).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("\"{}\"", lines.map(escape).collect::<Vec<_>>().join("\\n"))
}

fn temperature(percent: f64) -> String {
    let stops = [
        [13.0, 13.0, 115.0],
        [13.0, 120.0, 140.0],
        [10.0, 150.0, 10.0],
        [190.0, 150.0, 5.0],
        [255.0, 0.0, 0.0],
    ];
    let position = percent.clamp(0.0, 100.0) / 25.0;
    let below = (position as usize).min(3);
    let mix = |channel: usize| {
        let (low, high) = (stops[below][channel], stops[below + 1][channel]);
        (low + (high - low) * (position - below as f64)) as u8
    };
    format!("#{:02x}{:02x}{:02x}", mix(0), mix(1), mix(2))
}
