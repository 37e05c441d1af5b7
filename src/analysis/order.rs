//! Drops and sorts rows, and renumbers everything that refers to them.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::model::{FunctionId, Profile, Stack};

/// Drops the other rows with their calls and frames. Their own samples are gone with them.
pub fn retain(profile: &mut Profile, keep: impl Fn(FunctionId) -> bool) {
    let kept: Vec<_> = profile.ids().filter(|&id| keep(id)).collect();
    rearrange(profile, &kept);
}

/// The rows in the order of a flat profile: by samples, then calls, then name.
pub fn by_self_time(profile: &Profile) -> Vec<FunctionId> {
    let functions = profile.functions.iter();
    let mut keys: Vec<_> = functions
        .map(|f| (Reverse((f.self_samples, f.calls.unwrap_or(0))), &f.name, f.id))
        .collect();
    keys.sort_unstable();
    keys.into_iter().map(|(.., id)| id).collect()
}

/// Puts the profile in the form that reports rely on.
pub fn finish(profile: &mut Profile) {
    rearrange(profile, &by_self_time(profile));
    let mut numbers = FxHashMap::default();
    for cycle in profile.functions.iter_mut().filter_map(|function| function.cycle.as_mut()) {
        let next = numbers.len() as u32 + 1;
        *cycle = *numbers.entry(*cycle).or_insert(next);
    }
    for note in &mut profile.notes {
        note.functions.sort_unstable();
        note.functions.dedup();
    }
    profile.stacks.retain(|stack| stack.samples > 0);
    profile.stacks.sort_unstable_by(|a, b| (&a.frames, a.line).cmp(&(&b.frames, b.line)));
    profile.stacks.dedup_by(|next, kept| {
        let is_same = (&next.frames, next.line) == (&kept.frames, kept.line);
        kept.samples += if is_same { next.samples } else { 0 };
        is_same
    });
    // Counted calls keep the order of their file, which sprof's layout shows.
    if !profile.stacks.is_empty() {
        profile.calls.sort_unstable_by_key(|call| (call.callee, call.caller));
    }
}

/// Leaves the rows of `order`, in that order.
fn rearrange(profile: &mut Profile, order: &[FunctionId]) {
    let mut new_ids = vec![None; profile.functions.len()];
    for (position, &id) in order.iter().enumerate() {
        new_ids[id] = Some(FunctionId::new(position));
    }
    let renumber = |id: &mut FunctionId| new_ids[*id].map(|new| *id = new).is_some();

    // Rows are large, so they are swapped into place and not copied.
    let mut ids = new_ids.iter();
    profile
        .functions
        .retain_mut(|function| ids.next().copied().flatten().map(|id| function.id = id).is_some());
    for position in 0..profile.functions.len() {
        while profile.functions[position].id.index() != position {
            let home = profile.functions[position].id.index();
            profile.functions.swap(position, home);
        }
    }
    profile
        .calls
        .retain_mut(|call| renumber(&mut call.callee) && call.caller.as_mut().is_none_or(renumber));
    for note in &mut profile.notes {
        note.functions.retain_mut(renumber);
    }
    for stack in &mut profile.stacks {
        match stack.frames.first() {
            Some(&leaf) if new_ids[leaf].is_some() => stack.frames.retain_mut(renumber),
            _ => *stack = Stack::default(),
        }
    }
}
