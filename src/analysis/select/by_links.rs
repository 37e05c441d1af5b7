//! Selection where only counts connect the rows, so time must follow the links.

use std::collections::BTreeMap;
use std::mem::take;

use super::Selected;
use crate::analysis::evidence::{Evidence, Link, Location, Place, Proof};
use crate::analysis::join;
use crate::model::{CallIndex, FunctionId, FunctionKind, Sample, apportion, fraction};

/// Keeps the samples of the focus and of all that it calls. Its callers stay, to show the way
/// there.
pub fn focus(mut selected: Selected, is_focus: &[bool]) -> Selected {
    let Selected { evidence, is_shown } = &mut selected;
    let (caller, callee) = (|link: &Link| link.caller, |link: &Link| Some(link.callee));
    let is_below = reached(evidence, is_focus, caller, callee);
    let is_above = reached(evidence, is_focus, callee, caller);
    let samples = &mut evidence.samples;
    samples.list.retain(|sample| is_below[samples.stacks.innermost(sample.stack).row]);
    for id in evidence.ids() {
        is_shown[id] &= is_below[id] || is_above[id];
    }
    selected
}

/// The rows that links lead to from the `starts`, each link going from one end to the other.
fn reached(
    evidence: &Evidence,
    starts: &[bool],
    from: impl Fn(&Link) -> Option<FunctionId>,
    to: impl Fn(&Link) -> Option<FunctionId>,
) -> Vec<bool> {
    let leaving = CallIndex::new(starts.len(), &evidence.links, from);
    let mut is_reached = starts.to_vec();
    let mut pending: Vec<_> = evidence.ids().filter(|&id| starts[id]).collect();
    while let Some(id) = pending.pop() {
        let links = leaving.of(id).map(|position| &evidence.links[position]);
        for next in links.filter(|link| link.passes_time()).filter_map(&to) {
            if !is_reached[next] {
                is_reached[next] = true;
                pending.push(next);
            }
        }
    }
    is_reached
}

/// A row's callers with their weights. `None` is the outside.
type Callers = BTreeMap<Option<FunctionId>, f64>;

/// Gives the samples and the callees of each hidden function to its callers, by their shares.
/// The share of outside callers has no row to go to, so it is dropped.
pub fn hide(mut selected: Selected, is_hidden: &[bool]) -> Selected {
    let Selected { evidence, is_shown } = &mut selected;
    let mut callers = vec![Callers::new(); is_hidden.len()];
    // The rows that have, or had, each row among their callers.
    let mut callees = vec![Vec::new(); is_hidden.len()];
    for link in evidence.links.iter().filter(|link| link.passes_time()) {
        callers[link.callee].insert(link.caller, link.weight);
        if let Some(caller) = link.caller {
            callees[caller].push(link.callee);
        }
    }
    let mut samples = vec![Vec::new(); is_hidden.len()];
    for (location, &sample) in evidence.samples.innermost() {
        samples[location.row].push(sample);
    }

    for hidden in evidence.ids().filter(|&id| is_hidden[id]) {
        is_shown[hidden] = false;
        let mut heirs = Vec::from_iter(take(&mut callers[hidden]));
        // Rounding favours some, and should not depend on the order of the file.
        heirs.sort_by_key(|&(heir, _)| heir.map(|heir| &evidence.rows[heir].name));
        for (heir, sample) in deal(take(&mut samples[hidden]), &heirs) {
            let location = Location { row: heir, place: Place::Unknown };
            let stack = evidence.samples.stacks.push(None, location);
            samples[heir].push(Sample { stack, ..sample });
        }
        let whole: f64 = heirs.iter().map(|&(_, weight)| weight).sum();
        for callee in take(&mut callees[hidden]) {
            let Some(weight) = callers[callee].remove(&Some(hidden)) else { continue };
            if heirs.is_empty() {
                *callers[callee].entry(None).or_default() += weight;
            }
            for &(heir, share) in heirs.iter().filter(|&&(heir, _)| heir != Some(callee)) {
                *callers[callee].entry(heir).or_default() += fraction(weight * share, whole);
                if let Some(heir) = heir {
                    callees[heir].push(callee);
                }
            }
        }
    }
    evidence.samples.list = samples.concat();
    evidence.links = relink(evidence, is_hidden, callers);
    selected
}

/// Splits `samples` among the `heirs`, so that each gets its share of the whole and of every task.
fn deal(samples: Vec<Sample>, heirs: &[(Option<FunctionId>, f64)]) -> Vec<(FunctionId, Sample)> {
    let mut by_task: BTreeMap<(u32, u32), Sample> = BTreeMap::new();
    for sample in samples {
        by_task
            .entry((sample.task, sample.time))
            .or_insert(Sample { weight: 0, ..sample })
            .weight += sample.weight;
    }
    let weights: Vec<_> = heirs.iter().map(|&(_, weight)| weight).collect();
    let all = by_task.values().map(|sample| sample.weight).sum();
    let mut owed: Vec<_> = apportion(all, &weights).into_iter().map(|part| part as f64).collect();
    let mut dealt = Vec::new();
    for sample in by_task.into_values() {
        let parts = apportion(sample.weight, &owed);
        for ((&(heir, _), owed), weight) in heirs.iter().zip(&mut owed).zip(parts) {
            *owed -= weight as f64;
            if let (Some(heir), 1..) = (heir, weight) {
                dealt.push((heir, Sample { weight, ..sample }));
            }
        }
    }
    dealt
}

/// The links between rows that stay keep their counts. All weights are those in `callers`.
fn relink(evidence: &Evidence, is_hidden: &[bool], callers: Vec<Callers>) -> Vec<Link> {
    let stays =
        |link: &&Link| !is_hidden[link.callee] && link.caller.is_none_or(|id| !is_hidden[id]);
    let mut links: Vec<_> =
        evidence.links.iter().filter(stays).map(|&link| Link { weight: 0.0, ..link }).collect();
    for (callee, callers) in evidence.ids().zip(callers) {
        let is_inlined = evidence.rows[callee].kind == FunctionKind::Inlined;
        let proof = if is_inlined { Proof::Sampled } else { Proof::Inferred };
        for (caller, weight) in callers {
            links.push(Link::uncounted(caller, callee, proof, weight));
        }
    }
    join::links(links, is_hidden.len())
}
