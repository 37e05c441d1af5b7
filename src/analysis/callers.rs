//! Adds the calls that the recorder could not see, as far as the machine code leaves no doubt.

use rustc_hash::{FxHashMap, FxHashSet};

use super::flow::{Candidate, ControlFlow};
use super::naming;
use super::rows::Rows;
use crate::elf::{Code, CodeKind, References, Target};
use crate::english::list;
use crate::model::{Call, CallIndex, Counting, Doubt, FunctionId, Note, NoteKind, Origin};

pub fn complete(
    rows: &mut Rows,
    flow: &ControlFlow,
    references: Option<&References>,
    counting: Counting,
) {
    let counted = CallIndex::by_callee(&rows.profile);
    let orphans = pass_time_upward(rows, flow, references, &counted);
    // Only now is it known which functions ran.
    let codes: Vec<_> = rows.profile.ids().map(|id| rows.code(id)).collect();
    let is_countable = |id: FunctionId| {
        matches!(counting, Counting::Plt { .. }) && rows.profile.functions[id].calls.is_some()
    };
    let wanted = orphans.into_iter().chain(rows.profile.ids().filter(|&id| is_countable(id)));
    let uncounted = uncounted_calls(rows, flow, references, &codes, wanted);
    let mut partial = Vec::new();
    for calls in uncounted.chunk_by(|a, b| a.0 == b.0) {
        let callee = calls[0].0;
        let mut known = FxHashSet::default();
        if rows.profile.functions[callee].calls.is_some() {
            partial.extend(codes[callee].map(|code| (callee, code)));
            known.extend(counted.of(callee).filter_map(|call| rows.profile.calls[call].caller));
        }
        let possible = calls.iter().filter(|(_, caller)| !known.contains(caller));
        rows.profile.calls.extend(
            possible.map(|&(_, caller)| Call::new(Some(caller), callee, Origin::Inferred, 0.0)),
        );
    }
    mark_partial_counts(rows, flow, partial);
}

/// Follows time from callee to caller, and infers the caller wherever none was counted.
/// Returns the functions at which the time is stuck.
fn pass_time_upward(
    rows: &mut Rows,
    flow: &ControlFlow,
    references: Option<&References>,
    counted: &CallIndex,
) -> Vec<FunctionId> {
    let mut has_time: Vec<bool> =
        rows.profile.functions.iter().map(|f| f.self_samples > 0).collect();
    let mut pending: Vec<_> = rows.profile.ids().rev().filter(|&id| has_time[id]).collect();
    let (mut orphans, mut callers) = (Vec::new(), Vec::new());
    while let Some(id) = pending.pop() {
        if rows.profile.functions[id].calls.is_some() {
            callers.extend(counted.of(id).filter_map(|call| rows.profile.calls[call].caller));
        } else if let Some(code) = rows.code(id).filter(|code| code.kind != CodeKind::Plt) {
            match only_caller(flow, references, code) {
                Some((caller, site)) => {
                    let caller = rows.row(0, Some(caller));
                    rows.profile.calls.push(Call::new(Some(caller), id, Origin::Inferred, 1.0));
                    site.inspect(|&site| rows.note_call_site(caller, id, site));
                    has_time.resize(rows.profile.functions.len(), false);
                    callers.push(caller);
                }
                None => orphans.push(id),
            }
        }
        pending.extend(callers.drain(..).filter(|&id| !std::mem::replace(&mut has_time[id], true)));
    }
    orphans
}

/// The one function that can have called `code`, and where it does.
fn only_caller(
    flow: &ControlFlow,
    references: Option<&References>,
    code: Code,
) -> Option<(Code, Option<u64>)> {
    let object = flow.object;
    if let Some(parent) = flow.cold_parent(code) {
        return Some((parent, None));
    }
    let (references, machine) = references.zip(object.machine_code())?;
    let is_exported = matches!(code.kind, CodeKind::Symbol(id) if object.symbols().is_exported(id));
    if is_exported || references.is_address_taken(object, code.start) {
        return None;
    }
    let mut only: Option<(Code, Option<u64>)> = None;
    for candidate in flow.candidates_for(references, code.start) {
        let Some(part) = object.code_map().at(candidate.site) else {
            // Code without a known start cannot be decoded, so it may well be a caller.
            if machine.contains(candidate.site) && !flow.is_padding(candidate.site, code.start) {
                return None;
            }
            continue;
        };
        let caller = flow.owner(part);
        let is_other = caller != code && only.is_none_or(|(known, _)| known != caller);
        if is_other
            && flow.confirms(part, candidate)
            && only.replace((caller, Some(candidate.site))).is_some()
        {
            return None;
        }
    }
    only
}

/// Each of the `wanted` functions, with the others that ran and that reach it in a way that ld.so
/// does not count: directly, or through a slot that is filled at load time. Sorted.
fn uncounted_calls(
    rows: &Rows,
    flow: &ControlFlow,
    references: Option<&References>,
    codes: &[Option<Code>],
    wanted: impl Iterator<Item = FunctionId>,
) -> Vec<(FunctionId, FunctionId)> {
    let object = flow.object;
    let Some((references, machine)) = references.zip(object.machine_code()) else {
        return Vec::new();
    };
    let mut calls = FxHashSet::default();
    let mut consider = |callee: FunctionId, part: Code, candidate: Candidate| {
        if let Some(caller) = rows.existing(0, flow.owner(part))
            && caller != callee
            && !calls.contains(&(callee, caller))
            && flow.confirms(part, candidate)
        {
            calls.insert((callee, caller));
        }
    };
    let mut ways: FxHashMap<u64, (FunctionId, Target)> = FxHashMap::default();
    ways.reserve(codes.len());
    for (id, entry) in wanted.filter_map(|id| Some((id, codes[id]?.start))) {
        ways.insert(entry, (id, Target::Direct(entry)));
        let slots = references.pointers_to(entry).filter(|&site| !object.file.is_code(site));
        slots.for_each(|slot| _ = ways.insert(slot, (id, Target::Slot(slot))));
        for site in machine.short_jump_sites(entry) {
            object.code_map().at(site).inspect(|&part| {
                consider(id, part, Candidate { site, target: Target::Direct(entry) })
            });
        }
    }
    for stub in object.code_map().eager_stubs() {
        if let Some(&(id, _)) = stub.relocation.target.and_then(|target| ways.get(&target)) {
            ways.entry(stub.start).or_insert((id, Target::Direct(stub.start)));
        }
    }
    // A popular function has callers all over, but few functions ran. So the search starts at
    // those.
    let cold_parts =
        flow.cold_parts().iter().filter(|&(_, &parent)| rows.existing(0, parent).is_some());
    let cold_parts = cold_parts.filter_map(|(&start, _)| object.code_map().at(start));
    for part in codes
        .iter()
        .flatten()
        .copied()
        .chain(cold_parts)
        .filter(|&code| object.code_map().stub(code).is_none())
    {
        for (site, target) in references.branches_in(part.start..part.end) {
            ways.get(&target)
                .inspect(|&&(callee, target)| consider(callee, part, Candidate { site, target }));
        }
    }
    let mut calls = Vec::from_iter(calls);
    calls.sort_unstable();
    calls
}

fn mark_partial_counts(rows: &mut Rows, flow: &ControlFlow, mut partial: Vec<(FunctionId, Code)>) {
    for &(id, _) in &partial {
        let function = &mut rows.profile.functions[id];
        (function.doubt, function.calls_exact) = (Some(Doubt::LowerBound), false);
    }
    if partial.is_empty() {
        return;
    }
    partial.sort_by_key(|&(id, _)| std::cmp::Reverse(rows.profile.functions[id].self_samples));
    let message = format!(
        "Some calls to {} bypass the PLT, where ld.so counts. A count marked + is a lower bound, \
         and the counted callers are charged all of the time; `soprof record --stacks` measures \
         it.",
        list(partial.iter().map(|&(_, code)| naming::of_code(flow.object, code)), 5)
    );
    let marked = partial.into_iter().map(|(id, _)| id).collect();
    rows.profile.notes.push(Note::new(NoteKind::PartialCounts, message).about(marked));
}
