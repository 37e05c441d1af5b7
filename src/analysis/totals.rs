//! Time in callees: measured from stacks where there are any, else estimated as gprof does it.

use rustc_hash::FxHashMap;

use crate::model::{Call, CallIndex, FunctionId, Inclusive, Origin, Profile};

const UNSEEN: u32 = u32::MAX;

pub fn has_stacks(profile: &Profile) -> bool {
    profile.inclusive == Inclusive::Measured && !profile.stacks.is_empty()
}

/// Works out every total, every call's samples, and the cycles.
pub fn update(profile: &mut Profile) {
    if has_stacks(profile) {
        measure(profile, profile.calls.iter().any(|call| call.caller.is_none()));
    } else {
        propagate(profile);
    }
}

/// Replaces all figures by those of the stacks. A function or call counts once in each stack.
/// With `from_outside`, each stack's outermost function is shown as called from outside.
pub fn measure(profile: &mut Profile, from_outside: bool) {
    for function in &mut profile.functions {
        (function.self_samples, function.total_samples) = (0, 0.0);
    }
    let mut last_stack = vec![usize::MAX; profile.functions.len()];
    for (index, stack) in profile.stacks.iter().enumerate().filter(|(_, s)| !s.frames.is_empty()) {
        profile.functions[stack.frames[0]].self_samples += stack.samples;
        for &id in &stack.frames {
            if std::mem::replace(&mut last_stack[id], index) != index {
                profile.functions[id].total_samples += stack.samples as f64;
            }
        }
    }
    let lines: FxHashMap<_, _> = profile
        .calls
        .iter()
        .filter_map(|call| Some(((call.caller, call.callee), call.line?)))
        .collect();
    profile.calls = sampled_calls(profile, from_outside);
    for call in &mut profile.calls {
        call.line = lines.get(&(call.caller, call.callee)).copied();
    }
    mark_cycles(profile, &passing_calls(profile));
}

/// The calls between neighbouring frames.
pub fn sampled_calls(profile: &Profile, from_outside: bool) -> Vec<Call> {
    let mut calls = Vec::new();
    let mut known: FxHashMap<_, (usize, usize)> = FxHashMap::default();
    for (index, stack) in profile.stacks.iter().enumerate() {
        let callers = stack.frames.iter().skip(1).map(|&id| Some(id));
        for (caller, &callee) in callers.chain(from_outside.then_some(None)).zip(&stack.frames) {
            let (position, last_stack) = known.entry((caller, callee)).or_insert_with(|| {
                calls.push(Call::new(caller, callee, Origin::Sampled, 0.0));
                (calls.len() - 1, usize::MAX)
            });
            if std::mem::replace(last_stack, index) != index {
                calls[*position].samples += stack.samples as f64;
                calls[*position].weight += stack.samples as f64;
            }
        }
    }
    calls
}

/// Each function's calls to others that can carry time.
fn passing_calls(profile: &Profile) -> CallIndex {
    CallIndex::new(profile, |call| {
        call.caller.filter(|_| call.weight > 0.0 && !call.is_recursive())
    })
}

/// A callee's time goes to its callers by their weights. A cycle counts as one callee, and
/// calls within it pass nothing.
fn propagate(profile: &mut Profile) {
    let outgoing = passing_calls(profile);
    let Components { of: component, order, count } = mark_cycles(profile, &outgoing);
    let Profile { functions, calls, .. } = profile;
    let enters = |call: &Call| call.caller.is_none_or(|id| component[id] != component[call.callee]);
    let (mut entering, mut time) = (vec![0.0; count], vec![0.0; count]);
    for call in calls.iter().filter(|call| enters(call)) {
        entering[component[call.callee] as usize] += call.weight;
    }
    let share = |call: &Call, time: &[f64]| {
        let callee = component[call.callee] as usize;
        if enters(call) && call.weight > 0.0 {
            time[callee] * (call.weight / entering[callee])
        } else {
            0.0
        }
    };
    for id in order {
        let children: f64 = outgoing.of(id).map(|call| share(&calls[call], &time)).sum();
        functions[id].total_samples = functions[id].self_samples as f64 + children;
        time[component[id] as usize] += functions[id].total_samples;
    }
    for call in calls {
        call.samples = share(call, &time);
    }
}

/// The strongly connected components of the call graph.
struct Components {
    /// Each function's component.
    of: Vec<u32>,
    /// The functions by component, callees before their callers.
    order: Vec<FunctionId>,
    count: usize,
}

fn mark_cycles(profile: &mut Profile, outgoing: &CallIndex) -> Components {
    let components = components(profile, outgoing);
    for members in components.order.chunk_by(|&a, &b| components.of[a] == components.of[b]) {
        for &id in members {
            profile.functions[id].cycle = (members.len() > 1).then_some(components.of[id] + 1);
        }
    }
    components
}

/// Tarjan's algorithm, with a stack of its own because call chains get deep.
fn components(profile: &Profile, outgoing: &CallIndex) -> Components {
    let length = profile.functions.len();
    let mut found =
        Components { of: vec![UNSEEN; length], order: Vec::with_capacity(length), count: 0 };
    // A function's place in `open`, lowered to that of the earliest open function that it reaches.
    let mut lowest = vec![UNSEEN; length];
    let (mut open, mut path) = (Vec::new(), Vec::new());
    for root in profile.ids() {
        let mut entering = (lowest[root] == UNSEEN).then_some(root);
        loop {
            if let Some(id) = entering.take() {
                lowest[id] = open.len() as u32;
                path.push((id, open.len(), outgoing.of(id)));
                open.push(id);
            }
            let Some((id, place, calls)) = path.last_mut() else { break };
            let (id, place) = (*id, *place);
            let (caller, callee) = match calls.next().map(|call| profile.calls[call].callee) {
                Some(callee) if lowest[callee] == UNSEEN => {
                    entering = Some(callee);
                    continue;
                }
                Some(callee) => (id, callee),
                None => {
                    path.pop();
                    if lowest[id] as usize == place {
                        open[place..]
                            .iter()
                            .for_each(|&member| found.of[member] = found.count as u32);
                        found.order.extend(open.drain(place..));
                        found.count += 1;
                    }
                    (path.last().map_or(id, |(caller, ..)| *caller), id)
                }
            };
            if found.of[callee] == UNSEEN {
                lowest[caller] = lowest[caller].min(lowest[callee]);
            }
        }
    }
    found
}
