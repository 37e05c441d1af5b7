//! The call tree, from the top down.

use std::cmp::Reverse;
use std::io;

use rustc_hash::FxHashMap;

use super::Page;
use super::table::{self, Row};
use crate::escape::printable;
use crate::model::{FunctionId, FunctionKind, Profile};
use crate::report::call_paths::{self, CallPath, Step};
use crate::report::{how_totals_are_known, omission, title};

/// Of what is shown. A smaller branch is folded with its like.
const MIN_SHARE: f64 = 0.01;
/// A frame passes time on if one callee has this much of it.
const PASSED_SHARE: f64 = 0.98;
/// Fewer such frames in a row keep their own lines.
const MIN_FOLDED: usize = 3;
const ROOT: usize = 0;

struct Node {
    step: Step,
    total: u64,
    own: u64,
    is_recursive: bool,
    /// A script's function, which says more than the interpreter's frames around it.
    is_generated: bool,
    /// Whether it is a timed function or lies below one, where each frame may be why a call was slow.
    is_timed: bool,
    /// Whether it is the user's function from which time goes to another library, such as a wait.
    calls_out: bool,
    /// Most samples first.
    children: Vec<usize>,
}

/// A function that is called again further in goes on from its outermost call. An interpreter's
/// does not if a script's function lies between, which would be lost so.
fn build(profile: &Profile, paths: Vec<CallPath>) -> Vec<Node> {
    let is_generated =
        |step: Step| step.function().is_some_and(|id| profile.functions[id].kind.is_of_runtime());
    let node = |step: Step| Node {
        step,
        total: 0,
        own: 0,
        is_recursive: false,
        is_generated: is_generated(step),
        is_timed: step.function().is_some_and(|id| profile.functions[id].latency.is_some()),
        calls_out: step.function().is_some_and(|id| profile.functions[id].moved_samples > 0),
        children: Vec::new(),
    };
    let mut nodes = vec![node(Step::Deeper)];
    let mut by_parent: FxHashMap<(usize, Step), usize> = FxHashMap::default();
    for path in paths {
        let mut open = vec![ROOT];
        let mut depths: FxHashMap<Step, usize> = FxHashMap::default();
        let mut script_depth = 0;
        for step in path.frames {
            let is_open =
                |&depth: &usize| open.get(depth).is_some_and(|&at| nodes[at].step == step);
            let again = depths.get(&step).copied().filter(is_open);
            let again = again.filter(|&depth| depth > script_depth || is_generated(step));
            if is_generated(step) {
                script_depth = again.unwrap_or(open.len());
            }
            if let Some(depth) = again {
                open.truncate(depth + 1);
                nodes[open[depth]].is_recursive = true;
                continue;
            }
            let (parent, new) = (open[open.len() - 1], nodes.len());
            let child = *by_parent.entry((parent, step)).or_insert(new);
            if child == new {
                nodes.push(node(step));
                nodes[new].is_timed |= nodes[parent].is_timed;
                nodes[parent].children.push(new);
            }
            depths.insert(step, open.len());
            open.push(child);
        }
        open.iter().for_each(|&at| nodes[at].total += path.samples);
        nodes[open[open.len() - 1]].own += path.samples;
    }
    let totals: Vec<_> = nodes.iter().map(|node| node.total).collect();
    for node in &mut nodes {
        node.children.retain(|&child| totals[child] > 0);
        node.children.sort_by_key(|&child| Reverse(totals[child]));
    }
    nodes
}

/// It takes the costliest callee for as long as that outweighs the function itself, and returns the
/// samples at its end too.
pub fn hottest_path(profile: &Profile, paths: Vec<CallPath>) -> (Vec<Step>, u64) {
    let is_ours = |id: FunctionId| profile.functions[id].kind == FunctionKind::Overhead;
    let nodes = build(profile, paths);
    let costliest = |node: &&Node| {
        let mut children = node.children.iter().map(|&child| &nodes[child]);
        let child = children.find(|child| !child.step.function().is_some_and(is_ours))?;
        (child.total > node.own && child.total * 20 >= nodes[ROOT].total).then_some(child)
    };
    let path: Vec<_> = std::iter::successors(Some(&nodes[ROOT]), costliest).skip(1).collect();
    let in_script = path.iter().rposition(|node| node.is_generated).unwrap_or(0);
    let shown = path[..in_script].iter().filter(|node| node.is_generated).chain(&path[in_script..]);
    (shown.map(|node| node.step).collect(), path.last().map_or(0, |node| node.total))
}

pub fn write(page: &mut Page) -> io::Result<()> {
    let (profile, nodes) = (page.profile, build(page.profile, call_paths::of(page.profile)));
    let mut rows = Vec::new();
    let mut pending = entries(&nodes, ROOT, None);
    while let Some((entry, lead, indent)) = pending.pop() {
        // A deep branch starts again at the left, and says how deep it is. So its names have room.
        let (levels, most) = (lead.chars().count() / 2, page.screen.width / 10);
        let lead = match levels.saturating_sub(1) / most * most {
            0 => lead,
            skipped => format!(
                "{:<4}{}",
                format!("+{skipped}"),
                String::from_iter(lead.chars().skip(2 * skipped))
            ),
        };
        let (total, own, name, tail) = match entry {
            Entry::Small { branches, total } => {
                (total, 0, format!("{branches} more"), String::new())
            }
            Entry::Node(first) => {
                let run = pass_through_chain(&nodes, first);
                let folded = if run.len() > MIN_FOLDED { run.len() - 1 } else { 0 };
                let (node, last) = (&nodes[first], run[folded]);
                let mark = if node.is_recursive { " ↻" } else { "" };
                let name = node.step.label(profile).into_owned();
                if folded > 0 {
                    pending.push((Entry::Node(last), format!("{indent}└ "), format!("{indent}  ")));
                    (node.total, 0, name, format!(" and {} more frames", folded - 1))
                } else {
                    pending.extend(entries(&nodes, first, Some(&indent)));
                    (node.total, node.own, name, mark.into())
                }
            }
        };
        let own_share = if own > 0 { page.share(own as f64) } else { String::new() };
        let figures = vec![page.total_share(total as f64), own_share, page.time(total as f64)];
        rows.push(Row {
            figures,
            lead,
            name,
            tail,
            percent: profile.percent(own as f64),
            ..Row::default()
        });
    }
    page.heading(&printable(&title(profile)))?;
    omission(profile).iter().try_for_each(|sentence| page.paragraph(sentence))?;
    page.out.end()?;
    table::write(page, &["total", "self", &page.time_heading(), "function", ""], &rows)?;
    page.out.end()?;
    let mut legend = how_totals_are_known(profile).to_owned();
    if rows.iter().any(|row| row.tail.contains('↻')) {
        legend += " ↻ is called again further in; those calls are added to this one.";
    }
    if rows.iter().any(|row| row.lead.starts_with('+')) {
        legend += " +N stands for N more levels.";
    }
    page.small_print(&legend)
}

enum Entry {
    Node(usize),
    Small { branches: usize, total: u64 },
}

/// What hangs under `parent`, the last first. Each has what leads its line and its children's lines.
fn entries(nodes: &[Node], parent: usize, indent: Option<&str>) -> Vec<(Entry, String, String)> {
    let children = &nodes[parent].children;
    let least = MIN_SHARE * nodes[ROOT].total as f64;
    let (large, small) =
        children.split_at(children.partition_point(|&at| nodes[at].total as f64 >= least));
    let total = small.iter().map(|&at| nodes[at].total).sum();
    let rest = (!small.is_empty()).then_some(Entry::Small { branches: small.len(), total });
    let all = large.iter().map(|&at| Entry::Node(at)).chain(rest);
    let with_lines = |(position, entry)| match indent {
        None => (entry, String::new(), String::new()),
        Some(indent) if position == 0 => (entry, format!("{indent}└ "), format!("{indent}  ")),
        Some(indent) => (entry, format!("{indent}├ "), format!("{indent}│ ")),
    };
    all.rev().enumerate().map(with_lines).collect()
}

/// Returns `first` and its chain of callees that keep nearly all of its time. The chain ends at a
/// script frame, a timed function or a call out of the library.
fn pass_through_chain(nodes: &[Node], first: usize) -> Vec<usize> {
    let least = PASSED_SHARE * nodes[first].total as f64;
    let next = |&at: &usize| {
        let child = *nodes[at].children.first()?;
        (nodes[child].total as f64 >= least
            && (at == first
                || !(nodes[at].is_generated || nodes[at].is_timed || nodes[at].calls_out)))
            .then_some(child)
    };
    std::iter::successors(Some(first), next).collect()
}
