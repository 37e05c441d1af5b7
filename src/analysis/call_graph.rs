//! Time in callees: measured from stacks where there are any, else estimated as gprof does it.
//! Several phases ask for it, each on the evidence that it has.

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

use super::evidence::{CallGraph, Evidence, Link, Location, Proof};
use crate::model::{
    Call, CallIndex, CallRole, FunctionId, FunctionKind, Origin, Samples, StackId, fraction,
};

pub fn derive(evidence: &Evidence) -> CallGraph {
    if evidence.has_stacks { measure(evidence) } else { estimate(evidence) }
}

/// A function or a call counts once in each stack. Samples and counts meet on the pair of caller
/// and callee, and neither changes the other.
fn measure(evidence: &Evidence) -> CallGraph {
    let totals = measured_totals(&evidence.samples, evidence.rows.len());
    let totals: Vec<_> = totals.into_iter().map(|total| total as f64).collect();
    let mut links: FxHashMap<_, _> =
        evidence.links.iter().map(|link| ((link.caller, link.callee), link)).collect();
    let mut calls = Vec::new();
    for (pair, weight) in sampled_pairs(&evidence.samples, evidence.starts_at_entry_points) {
        let mut call = sampled_call(pair, weight);
        if let Some(link) = links.remove(&pair) {
            call.line = link.line;
            call.count = link.count;
            if link.count.is_some() {
                call.origin = origin(link.proof);
            }
        }
        calls.push(call);
    }
    // The marker for omitted frames stands for many functions, so a way through it is no cycle.
    let is_marker = |id: FunctionId| evidence.rows[id].kind == FunctionKind::Omitted;
    let edges = calls.iter().filter_map(|call| Some((call.caller?, call.callee)));
    let groups = components(totals.len(), edges.filter(|&(caller, _)| !is_marker(caller)));

    let unsampled = links.into_values().filter(|link| link.count.is_some());
    calls.extend(unsampled.map(|link| Call { weight: 0.0, ..call(link, 0.0) }));
    CallGraph { cycles: cycles(&groups, totals.len()), totals, calls }
}

/// For each of this many `rows`, the samples whose stack holds it.
pub fn measured_totals(samples: &Samples<Location>, rows: usize) -> Vec<u64> {
    let mut totals = vec![0; rows];
    let mut counted_in: Vec<Option<StackId>> = vec![None; rows];
    for (stack, weight) in samples.by_stack() {
        for Location { row, .. } in samples.stacks.frames(stack) {
            if counted_in[row] != Some(stack) {
                counted_in[row] = Some(stack);
                totals[row] += weight;
            }
        }
    }
    totals
}

/// A caller, or the outside, and a callee.
type Pair = (Option<FunctionId>, FunctionId);

/// Each pair of neighbouring frames, with the samples of the stacks that hold it. With
/// `from_outside`, the outermost frame pairs with the outside.
pub fn sampled_pairs(samples: &Samples<Location>, from_outside: bool) -> Vec<(Pair, u64)> {
    let stacks = &samples.stacks;
    // Each pair with its samples, and the stack that it was last counted in.
    let mut pairs: Vec<(Pair, u64, Option<StackId>)> = Vec::new();
    let mut by_pair: FxHashMap<Pair, usize> = FxHashMap::default();
    let mut by_part = stacks.table(None);
    for (stack, weight) in samples.by_stack() {
        for part in stacks.parts(stack).filter(|&part| from_outside || stacks.outer(part).is_some())
        {
            let position = *by_part[part.index()].get_or_insert_with(|| {
                let caller = stacks.outer(part).map(|outer| stacks.innermost(outer).row);
                *by_pair.entry((caller, stacks.innermost(part).row)).or_insert_with_key(|&pair| {
                    pairs.push((pair, 0, None));
                    pairs.len() - 1
                })
            });
            let (_, samples, counted_in) = &mut pairs[position];
            if *counted_in != Some(stack) {
                *counted_in = Some(stack);
                *samples += weight;
            }
        }
    }
    pairs.into_iter().map(|(pair, samples, _)| (pair, samples)).collect()
}

pub fn sampled_call((caller, callee): Pair, weight: u64) -> Call {
    let link = Link::uncounted(caller, callee, Proof::Sampled, weight as f64);
    let role = if caller.is_none() { CallRole::EntryPoint } else { CallRole::Plain };
    Call { role, ..call(&link, weight as f64) }
}

pub fn estimate(evidence: &Evidence) -> CallGraph {
    share_out(evidence.own_samples(), &evidence.links)
}

/// A callee's time goes to its callers by their weights. A cycle counts as one callee, and calls
/// within it pass nothing. There is one call for each link, in the same order.
pub fn share_out(own: Vec<u64>, links: &[Link]) -> CallGraph {
    let rows = own.len();
    let passing = || links.iter().filter(|link| link.passes_time());
    let groups = components(rows, passing().filter_map(|link| Some((link.caller?, link.callee))));
    let mut group_of = vec![0; rows];
    for (group, members) in groups.iter().enumerate() {
        for member in members {
            group_of[member.index()] = group;
        }
    }
    let enters = |link: &Link| {
        link.passes_time() && link.caller.is_none_or(|id| group_of[id] != group_of[link.callee])
    };
    let mut entering_weight = vec![0.0; groups.len()];
    for link in links.iter().filter(|link| enters(link)) {
        entering_weight[group_of[link.callee]] += link.weight;
    }
    let charge = |link: &Link, group_time: &[f64]| {
        let group = group_of[link.callee];
        let share = if enters(link) { fraction(link.weight, entering_weight[group]) } else { 0.0 };
        group_time[group] * share
    };

    let outgoing = CallIndex::new(rows, links, |link| link.caller);
    let mut totals: Vec<_> = own.into_iter().map(|own| own as f64).collect();
    let mut group_time = vec![0.0; groups.len()];
    for id in groups.iter().flatten().map(|member| FunctionId::new(member.index())) {
        totals[id] += outgoing.of(id).map(|at| charge(&links[at], &group_time)).sum::<f64>();
        group_time[group_of[id]] += totals[id];
    }
    let calls = links.iter().map(|link| call(link, charge(link, &group_time))).collect();
    CallGraph { cycles: cycles(&groups, rows), totals, calls }
}

fn call(link: &Link, samples: f64) -> Call {
    let &Link { caller, callee, proof, count, weight, line, .. } = link;
    let role = if proof == Proof::Possible { CallRole::Possible } else { CallRole::Plain };
    Call {
        caller,
        callee,
        origin: origin(proof),
        count,
        samples,
        weight,
        role,
        line,
        instructions: 0.0,
    }
}

fn origin(proof: Proof) -> Origin {
    match proof {
        Proof::Counted => Origin::Counted,
        Proof::Indirect => Origin::Indirect,
        Proof::Tail => Origin::Tail,
        Proof::Inferred | Proof::Possible => Origin::Inferred,
        Proof::Sampled => Origin::Sampled,
    }
}

/// The groups of rows that reach each other, callees before their callers. Kosaraju's algorithm
/// does not recurse, and call chains get deep.
fn components(
    rows: usize,
    edges: impl Iterator<Item = (FunctionId, FunctionId)>,
) -> Vec<Vec<NodeIndex>> {
    let mut graph = DiGraph::<(), ()>::with_capacity(rows, rows);
    for _ in 0..rows {
        graph.add_node(());
    }
    for (caller, callee) in edges {
        graph.add_edge(NodeIndex::new(caller.index()), NodeIndex::new(callee.index()), ());
    }
    kosaraju_scc(&graph)
}

fn cycles(groups: &[Vec<NodeIndex>], rows: usize) -> Vec<Option<u32>> {
    let mut cycles = vec![None; rows];
    for (number, members) in (1..).zip(groups.iter().filter(|members| members.len() > 1)) {
        for member in members {
            cycles[member.index()] = Some(number);
        }
    }
    cycles
}
