//! The part of the call graph that is worth drawing.

use std::collections::BTreeMap;

use crate::english::count;
use crate::model::{Function, FunctionId, FunctionKind, Origin, Profile};

/// In a trimmed graph, a call with less than this percentage is drawn only if it is its callee's
/// heaviest.
const MIN_EDGE_PERCENT: f64 = 0.5;

pub struct Edge {
    pub caller: FunctionId,
    pub callee: FunctionId,
    pub samples: f64,
    pub count: Option<u64>,
    pub kind: EdgeKind,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EdgeKind {
    Direct,
    Inferred,
    /// It passes through functions that are not drawn, or may have by tail calls.
    Indirect,
}

pub struct HotGraph<'p> {
    pub nodes: Vec<&'p Function>,
    pub edges: Vec<Edge>,
    /// What was left out, if anything.
    pub remark: Option<String>,
}

impl<'p> HotGraph<'p> {
    pub fn new(profile: &'p Profile, most_nodes: usize) -> Self {
        // The marker that `--top` adds takes no function's place.
        let has_marker = profile.functions.iter().any(|f| f.kind == FunctionKind::Omitted);
        let most_nodes = most_nodes.saturating_add(has_marker.into());
        let nodes = hottest(profile, most_nodes);
        let mut is_drawn = vec![false; profile.functions.len()];
        nodes.iter().for_each(|node| is_drawn[node.id] = true);
        let mut edges = edges(profile, &is_drawn);

        let all_edges = edges.len();
        edges.sort_by(|a, b| b.samples.total_cmp(&a.samples));
        if all_edges > 2 * most_nodes || nodes.len() < profile.functions.len() {
            let mut has_caller = vec![false; profile.functions.len()];
            let mut spare = most_nodes;
            edges.retain(|edge| {
                let is_heaviest = edge.caller != edge.callee
                    && !std::mem::replace(&mut has_caller[edge.callee], true);
                let is_kept =
                    is_heaviest || spare > 0 && profile.percent(edge.samples) >= MIN_EDGE_PERCENT;
                spare -= usize::from(is_kept && !is_heaviest);
                is_kept
            });
        }
        let dropped = profile.functions.iter().filter(|function| !is_drawn[function.id]);
        let (functions, samples) =
            dropped.fold((0, 0), |(n, samples), f| (n + 1, samples + f.self_samples));
        let remark = (functions > 0 || edges.len() < all_edges).then(|| {
            format!(
                "Left out: {} with {:.1}% of the self time, and {} between those shown.",
                count(functions, "function"),
                profile.percent(samples as f64),
                count((all_edges - edges.len()) as u64, "light call")
            )
        });
        Self { nodes, edges, remark }
    }
}

fn hottest(profile: &Profile, most: usize) -> Vec<&Function> {
    let interest = if profile.stacks.is_empty() {
        interest_by_counts(profile)
    } else {
        interest_by_stacks(profile)
    };
    let mut nodes: Vec<_> = profile.functions.iter().collect();
    nodes.sort_by(|a, b| interest[b.id].total_cmp(&interest[a.id]));
    nodes.truncate(most);
    nodes.sort_by(|a, b| b.total_samples.total_cmp(&a.total_samples));
    nodes
}

/// A function's total. Totals do not pass around a cycle, so its entries and the callers of its hot
/// members get some credit too, or the picture would fall apart there.
fn interest_by_counts(profile: &Profile) -> Vec<f64> {
    const STEPS_UP: usize = 3;
    let mut interest: Vec<_> =
        profile.functions.iter().map(|function| function.total_samples).collect();
    let into_cycles =
        || profile.calls.iter().filter(|call| profile.functions[call.callee].cycle.is_some());
    into_cycles().for_each(|call| interest[call.callee] = interest[call.callee].max(call.samples));
    for call in (0..STEPS_UP).flat_map(|_| into_cycles()) {
        if let (Some(caller), Some(calls @ 1..)) =
            (call.caller, profile.functions[call.callee].calls)
        {
            let share = (call.weight / calls as f64).min(1.0);
            interest[caller] = interest[caller].max(0.9 * share * interest[call.callee]);
        }
    }
    interest
}

/// Real stacks can bridge a gap, so functions that only hand their time on to one callee give way
/// to those where it is spent or divides.
fn interest_by_stacks(profile: &Profile) -> Vec<f64> {
    let mut largest_call = vec![0.0f64; profile.functions.len()];
    for call in profile.calls.iter().filter(|call| !call.is_recursive()) {
        if let Some(caller) = call.caller {
            largest_call[caller] = largest_call[caller].max(call.samples);
        }
    }
    let interest =
        |f: &Function| f.total_samples - 0.99 * largest_call[f.id] + f.self_samples as f64;
    profile.functions.iter().map(interest).collect()
}

fn edges(profile: &Profile, is_drawn: &[bool]) -> Vec<Edge> {
    if profile.stacks.is_empty() {
        let calls =
            profile.calls.iter().filter(|call| is_drawn[call.callee] && !call.is_only_possible());
        let edges = calls.filter_map(|call| {
            let caller = call.caller.filter(|&caller| is_drawn[caller])?;
            let kind = match call.origin {
                Origin::Inferred => EdgeKind::Inferred,
                Origin::Indirect => EdgeKind::Indirect,
                _ => EdgeKind::Direct,
            };
            Some(Edge {
                caller,
                callee: call.callee,
                samples: call.samples,
                count: call.count,
                kind,
            })
        });
        return edges.collect();
    }
    let mut edges: BTreeMap<_, (Edge, usize)> = BTreeMap::new();
    for (index, stack) in profile.stacks.iter().enumerate() {
        let drawn: Vec<_> =
            stack.frames.iter().enumerate().filter(|&(_, &id)| is_drawn[id]).collect();
        for (&(inner, &callee), &(outer, &caller)) in drawn.iter().zip(drawn.iter().skip(1)) {
            let new = Edge { caller, callee, samples: 0.0, count: None, kind: EdgeKind::Direct };
            let (edge, last_stack) = edges.entry((caller, callee)).or_insert((new, usize::MAX));
            if std::mem::replace(last_stack, index) != index {
                edge.samples += stack.samples as f64;
            }
            if outer > inner + 1 {
                edge.kind = EdgeKind::Indirect;
            }
        }
    }
    edges.into_values().map(|(edge, _)| edge).collect()
}
