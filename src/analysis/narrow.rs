//! `--library`, `--focus`, `--hide` and `--top`. What they leave out is counted, never lost.

use std::path::Path;

use regex::Regex;
use rustc_hash::FxHashMap;

use super::{fold, order, totals};
use crate::english::list;
use crate::error::{Error, Result};
use crate::model::{Call, CallIndex, FunctionId, FunctionKind, Origin, Profile, Stack, apportion};
use crate::paths::{base_name, is_library_name};

#[derive(Clone, Debug, Default)]
pub struct Narrowing {
    pub library: Option<String>,
    pub focus: Option<Regex>,
    pub hide: Option<Regex>,
    pub top: Option<usize>,
}

pub fn apply(profile: &mut Profile, narrowing: &Narrowing) -> Result<()> {
    let rows_before = profile.functions.len();
    let has_stacks = totals::has_stacks(profile);
    if let Some(library) = &narrowing.library {
        let is_wanted = library_objects(profile, library)?;
        let rows =
            profile.functions.iter().map(|f| f.object.is_some_and(|object| is_wanted[object]));
        let in_library: Vec<bool> = rows.collect();
        if has_stacks {
            edit_stacks(profile, true, |frames| {
                frames
                    .truncate(frames.iter().rposition(|&id| in_library[id]).map_or(0, |at| at + 1));
            });
        }
    }
    if let Some(pattern) = &narrowing.focus {
        let is_focus = matching(profile, pattern);
        match has_stacks {
            true => edit_stacks(profile, false, |frames| {
                frames.truncate(if frames.iter().any(|&id| is_focus[id]) {
                    frames.len()
                } else {
                    0
                });
            }),
            false => focus_on_calls(profile, &is_focus),
        }
    }
    if let Some(pattern) = &narrowing.hide {
        let is_hidden = matching(profile, pattern);
        match has_stacks {
            true => edit_stacks(profile, false, |frames| frames.retain(|&id| !is_hidden[id])),
            false => hide_in_calls(profile, &is_hidden),
        }
    }
    if let Some(top) = narrowing.top {
        let mut is_top = vec![false; profile.functions.len()];
        order::by_self_time(profile).into_iter().take(top).for_each(|id| is_top[id] = true);
        order::retain(profile, |id| is_top[id]);
    }
    let shown: u64 = profile.functions.iter().map(|function| function.self_samples).sum();
    profile.omitted_samples = profile.total_samples.saturating_sub(shown);
    let dropped = (rows_before - profile.functions.len()) as u64;
    profile.omitted_functions = profile.omitted_functions.saturating_add(dropped);
    Ok(())
}

/// Which rows `pattern` finds, by their name or any of their symbols.
pub fn matching(profile: &Profile, pattern: &Regex) -> Vec<bool> {
    let names =
        profile.functions.iter().map(|f| [&f.name].into_iter().chain(&f.symbol).chain(&f.aliases));
    names.map(|mut names| names.any(|name| pattern.is_match(name))).collect()
}

fn library_objects(profile: &Profile, library: &str) -> Result<Vec<bool>> {
    let real = |path: &str| Path::new(path).canonicalize().ok();
    let same_file = real(library).filter(|_| library.contains('/'));
    let by = |is_it: &dyn Fn(&str) -> bool| {
        let wanted: Vec<bool> = profile.objects.iter().map(|object| is_it(&object.path)).collect();
        wanted.contains(&true).then_some(wanted)
    };
    by(&|path| path == library || same_file.is_some() && real(path) == same_file)
        .or_else(|| by(&|path| is_library_name(base_name(path), base_name(library))))
        .ok_or_else(|| {
            let objects = list(profile.objects.iter().map(|object| base_name(&object.path)), 30);
            Error::new(format!("--library {library}: the profile has no samples in or under it"))
                .advise(format!("It has {objects}."))
        })
}

/// Changes every stack, and measures again. One that is left without frames is omitted.
fn edit_stacks(profile: &mut Profile, from_outside: bool, edit: impl Fn(&mut Vec<FunctionId>)) {
    for stack in &mut profile.stacks {
        let leaf = stack.frames.first().copied();
        edit(&mut stack.frames);
        match stack.frames.first() {
            None => *stack = Stack::default(),
            Some(&new_leaf) if Some(new_leaf) != leaf => stack.spot = None,
            _ => {}
        }
    }
    totals::measure(
        profile,
        from_outside || profile.calls.iter().any(|call| call.caller.is_none()),
    );
    let has_time: Vec<bool> = profile.functions.iter().map(|f| f.total_samples > 0.0).collect();
    order::retain(profile, |id| has_time[id]);
}

/// Keeps the samples of the focus and of all that it calls. Its callers stay, to show the way
/// there.
fn focus_on_calls(profile: &mut Profile, is_focus: &[bool]) {
    let closure = |index: CallIndex, other_end: fn(&Call) -> Option<FunctionId>| {
        let mut reached = is_focus.to_vec();
        let mut pending: Vec<_> = profile.ids().filter(|&id| is_focus[id]).collect();
        while let Some(id) = pending.pop() {
            let calls = index.of(id).map(|call| &profile.calls[call]);
            let others = calls.filter(|call| !call.is_only_possible()).filter_map(other_end);
            pending.extend(others.filter(|&id| !std::mem::replace(&mut reached[id], true)));
        }
        reached
    };
    let is_below = closure(CallIndex::by_caller(profile), |call| Some(call.callee));
    let is_above = closure(CallIndex::by_callee(profile), |call| call.caller);
    for function in profile.functions.iter_mut().filter(|function| !is_below[function.id]) {
        function.self_samples = 0;
    }
    for stack in &mut profile.stacks {
        if stack.frames.first().is_some_and(|&leaf| !is_below[leaf]) {
            *stack = Stack::default();
        }
    }
    totals::update(profile);
    order::retain(profile, |id| is_below[id] || is_above[id]);
}

/// Gives the samples and the callees of each hidden function to its callers, by their shares.
/// The share of outside callers has no row to go to, so it is omitted.
fn hide_in_calls(profile: &mut Profile, is_hidden: &[bool]) {
    // Each function's callers with their weights, and the functions that may have it as one.
    let mut callers = vec![FxHashMap::<Option<FunctionId>, f64>::default(); is_hidden.len()];
    let mut callees = vec![Vec::new(); is_hidden.len()];
    for call in profile.calls.iter().filter(|call| call.weight > 0.0 && !call.is_recursive()) {
        *callers[call.callee].entry(call.caller).or_default() += call.weight;
        call.caller.inspect(|&caller| callees[caller].push(call.callee));
    }
    for hidden in profile.ids().filter(|&id| is_hidden[id]) {
        let mut heirs: Vec<_> = std::mem::take(&mut callers[hidden]).into_iter().collect();
        heirs.sort_by_key(|&(heir, _)| heir.map(|heir| &profile.functions[heir].name));
        let weights: Vec<f64> = heirs.iter().map(|&(_, weight)| weight).collect();
        let samples = std::mem::take(&mut profile.functions[hidden].self_samples);
        for (&(heir, _), part) in heirs.iter().zip(apportion(samples, &weights)) {
            heir.inspect(|&heir| profile.functions[heir].self_samples += part);
        }
        let whole: f64 = weights.iter().sum();
        for callee in std::mem::take(&mut callees[hidden]) {
            let Some(weight) = callers[callee].remove(&Some(hidden)) else { continue };
            if heirs.is_empty() {
                *callers[callee].entry(None).or_default() += weight;
            }
            for &(heir, share) in heirs.iter().filter(|&&(heir, _)| heir != Some(callee)) {
                *callers[callee].entry(heir).or_default() += weight * share / whole;
                heir.inspect(|&heir| callees[heir].push(callee));
            }
        }
    }
    profile.calls.iter_mut().for_each(|call| call.weight = 0.0);
    for (callee, callers) in profile.ids().zip(callers) {
        let mut callers: Vec<_> = callers.into_iter().collect();
        callers.sort_by_key(|&(caller, _)| caller);
        let is_inlined = profile.functions[callee].kind == FunctionKind::Inlined;
        let origin = if is_inlined { Origin::Sampled } else { Origin::Inferred };
        let inherited = |(caller, weight)| Call::new(caller, callee, origin, weight);
        profile.calls.extend(callers.into_iter().map(inherited));
    }
    fold::join_calls(profile);
    order::retain(profile, |id| !is_hidden[id]);
    totals::update(profile);
}
