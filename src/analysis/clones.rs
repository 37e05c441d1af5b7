//! `--merge-clones`: counts the compiler's copies and parts of a function as that function.

use rustc_hash::{FxHashMap, FxHashSet};

use super::fold;
use crate::elf::names;
use crate::model::{
    Call, CallIndex, Doubt, Function, FunctionId, FunctionKind, Note, NoteKind, Profile,
};

pub fn merge(profile: &mut Profile) {
    let mut families: FxHashMap<_, Vec<&Function>> = FxHashMap::default();
    for function in profile.functions.iter().filter(|f| f.kind == FunctionKind::Function) {
        if let Some(symbol) = &function.symbol {
            let original = names::parts(symbol).original;
            families.entry((function.object, original)).or_default().push(function);
            // A clone is named after one of the function's symbols, not always the best known.
            for alias in function.aliases.iter().filter(|alias| !alias.contains('.')) {
                families.entry((function.object, alias)).or_default().push(function);
            }
        }
    }
    let is_clone =
        |f: &Function| f.symbol.as_deref().is_some_and(|s| names::parts(s).clone.is_some());
    let mut into: Vec<_> = profile.ids().collect();
    for family in families.values() {
        for clone in family.iter().filter(|f| is_clone(f)) {
            let is_kin = |other: &Function| match (&clone.file, &other.file) {
                (Some(ours), Some(theirs)) if ours != theirs => false,
                _ => other.unit.is_none() || clone.unit.is_none() || other.unit == clone.unit,
            };
            // A static function of the same file is closer kin than an exported one.
            let kin = family
                .iter()
                .filter(|other| is_kin(other) && (!is_clone(other) || other.unit == clone.unit));
            let head =
                kin.min_by_key(|other| (is_clone(other), other.unit != clone.unit, other.address));
            into[clone.id] = head.map_or(clone.id, |head| head.id);
        }
    }
    for id in profile.ids() {
        into[id] = into[into[id]];
    }
    reconcile_counts(profile, &into);
    fold::merge(profile, &into);
    note_lower_bounds(profile);
    for function in &mut profile.functions {
        if let Some(symbol) =
            function.symbol.as_mut().filter(|_| function.kind == FunctionKind::Function)
        {
            symbol.truncate(names::parts(symbol).original.len());
        }
    }
}

/// Prepares the calls into each family of clones for being calls into one function.
fn reconcile_counts(profile: &mut Profile, into: &[FunctionId]) {
    let Profile { functions, calls, .. } = &*profile;
    let enters = |call: &Call| call.caller.is_none_or(|caller| into[caller] != into[call.callee]);
    let by_family = CallIndex::new(profile, |call| enters(call).then_some(into[call.callee]));
    let is_part =
        |call: &Call| functions[call.callee].symbol.as_ref().is_some_and(|s| s.contains(".part."));
    let (mut repeated, mut weights, mut partial) = (Vec::new(), Vec::new(), Vec::new());
    for head in profile.ids() {
        let entering = || by_family.of(head).map(|position| (position, &calls[position]));
        if entering().all(|(_, call)| call.callee == head) {
            continue;
        }
        // A function jumps to its own second half, and -pg books that as one more call by its
        // caller.
        let callers: FxHashSet<_> =
            entering().filter(|(_, call)| call.callee == head).map(|(_, c)| c.caller).collect();
        let known = repeated.len();
        repeated.extend(
            entering()
                .filter(|(_, c)| c.count.is_some() && is_part(c) && callers.contains(&c.caller))
                .map(|(at, _)| at),
        );
        let counted: f64 =
            entering().filter_map(|(_, call)| call.count).map(|count| count as f64).sum();
        if repeated.len() > known
            || counted > 0.0 && entering().any(|(_, call)| call.count.is_none())
        {
            partial.push(head);
        }
        // Calls to different clones differ in cost, so each caller keeps the time that it had.
        let time: f64 = entering().map(|(_, call)| call.samples).sum();
        if time > 0.0 && entering().all(|(_, call)| functions[call.callee].cycle.is_none()) {
            let weight =
                |call: &Call| (counted.max(1.0) * call.samples / time).max(call.weight.min(1e-9));
            weights.extend(entering().map(|(position, call)| (position, weight(call))));
        }
    }
    weights.into_iter().for_each(|(position, weight)| profile.calls[position].weight = weight);
    for position in repeated {
        let call = &mut profile.calls[position];
        let calls = &mut profile.functions[call.callee].calls;
        *calls = calls.map(|calls| calls.saturating_sub(call.count.take().unwrap_or(0)));
    }
    for head in partial {
        let function = &mut profile.functions[head];
        (function.doubt, function.calls_exact) = (Some(Doubt::LowerBound), false);
    }
}

fn note_lower_bounds(profile: &mut Profile) {
    let marked =
        profile.functions.iter().filter(|function| function.doubt == Some(Doubt::LowerBound));
    let marked: Vec<_> = marked.map(|function| function.id).collect();
    match profile.notes.iter_mut().find(|note| note.is(NoteKind::PartialCounts)) {
        Some(note) => note.functions.extend(marked),
        None if marked.is_empty() => {}
        None => {
            let message = "A count marked + is a lower bound: the calls to some of the function's \
                           clones were not counted, or cannot be told from its own. Without \
                           --merge-clones each has its row.";
            profile.notes.push(Note::new(NoteKind::PartialCounts, message).about(marked));
        }
    }
}
