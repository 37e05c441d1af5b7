//! Joins rows into one, and equal calls into one.

use super::{order, totals};
use crate::model::{CallIndex, FunctionId, Profile};

/// Leaves one call for each caller and callee, where the first of them stood.
pub fn join_calls(profile: &mut Profile) {
    let incoming = CallIndex::by_callee(profile);
    let outside = profile.functions.len();
    // For each caller: the callee last seen with it, and that call's position.
    let mut latest = vec![None; outside + 1];
    let mut is_joined = vec![false; profile.calls.len()];
    for callee in profile.ids() {
        for position in incoming.of(callee) {
            let call = profile.calls[position].clone();
            match &mut latest[call.caller.map_or(outside, FunctionId::index)] {
                Some((known, first)) if *known == callee => {
                    let first = &mut profile.calls[*first as usize];
                    first.origin = first.origin.min(call.origin);
                    first.count = add(first.count, call.count);
                    first.samples += call.samples;
                    first.weight += call.weight;
                    is_joined[position] = true;
                }
                slot => *slot = Some((callee, position as u32)),
            }
        }
    }
    let mut is_joined = is_joined.into_iter();
    profile.calls.retain(|_| is_joined.next() == Some(false));
}

fn add(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.or(b).map(|_| a.unwrap_or(0).saturating_add(b.unwrap_or(0)))
}

/// Sets each function's counts from the calls to it.
pub fn count_calls(profile: &mut Profile) {
    for call in &profile.calls {
        let callee = &mut profile.functions[call.callee];
        match call.is_recursive() {
            true => callee.recursive_calls = call.count.unwrap_or(0),
            false => callee.calls = add(callee.calls, call.count),
        }
    }
}

/// Merges each row into `into[row]`, which must be its own target.
pub fn merge(profile: &mut Profile, into: &[FunctionId]) {
    if profile.ids().all(|id| into[id] == id) {
        return;
    }
    for id in profile.ids().filter(|&id| into[id] != id) {
        let part = std::mem::take(&mut profile.functions[id]);
        let whole = &mut profile.functions[into[id]];
        whole.self_samples += part.self_samples;
        whole.calls = add(whole.calls, part.calls);
        whole.recursive_calls = whole.recursive_calls.saturating_add(part.recursive_calls);
        whole.calls_exact &= part.calls_exact;
        whole.doubt = whole.doubt.max(part.doubt);
        whole.lines = whole.lines.take().zip(part.lines).map(|(a, b)| [a, b].concat().into());
        whole.per_process = None;
    }
    // Going from one part of a function to another is no call.
    profile.calls.retain_mut(|call| {
        let was_recursive = call.is_recursive();
        (call.caller, call.callee) = (call.caller.map(|id| into[id]), into[call.callee]);
        let is_internal = call.is_recursive() && !was_recursive;
        if let (true, Some(count)) = (is_internal, call.count) {
            let calls = &mut profile.functions[call.callee].calls;
            *calls = calls.map(|calls| calls.saturating_sub(count)).filter(|&calls| calls > 0);
        }
        !is_internal
    });
    join_calls(profile);
    for stack in &mut profile.stacks {
        stack.frames.dedup_by(|outer, inner| outer != inner && into[*outer] == into[*inner]);
        stack.frames.iter_mut().for_each(|id| *id = into[*id]);
    }
    for note in &mut profile.notes {
        note.functions.iter_mut().for_each(|id| *id = into[*id]);
    }
    order::retain(profile, |id| into[id] == id);
    totals::update(profile);
}
