//! Adds the calls that the recorder could not see, as far as the machine code leaves no doubt.

use rustc_hash::FxHashSet;

use super::flow::{Candidate, ControlFlow};
use super::naming;
use super::rows::Rows;
use crate::elf::{Code, CodeKind};
use crate::model::{Call, CallIndex, Counting, Doubt, FunctionId, Note, NoteKind, Origin};
use crate::words::list;

pub fn complete(rows: &mut Rows, flow: &ControlFlow, counting: Counting) {
    let counted = CallIndex::by_callee(&rows.profile);
    let counted_rows = rows.profile.functions.len();
    let orphans = pass_time_upward(rows, flow, &counted);
    // Only now is it known which functions ran.
    for (id, code) in orphans {
        for caller in callers_that_ran(rows, flow, code) {
            rows.profile.calls.push(Call::new(Some(caller), id, Origin::Inferred, 0.0));
        }
    }
    if let Counting::Plt { .. } = counting {
        mark_partial_counts(rows, flow, &counted, counted_rows);
    }
}

/// Follows time from callee to caller, and infers the caller wherever none was counted.
/// Returns the functions at which the time is stuck.
fn pass_time_upward(
    rows: &mut Rows,
    flow: &ControlFlow,
    counted: &CallIndex,
) -> Vec<(FunctionId, Code)> {
    let mut has_time: Vec<bool> =
        rows.profile.functions.iter().map(|f| f.self_samples > 0).collect();
    let mut pending: Vec<_> = rows.profile.ids().rev().filter(|&id| has_time[id]).collect();
    let (mut orphans, mut callers) = (Vec::new(), Vec::new());
    while let Some(id) = pending.pop() {
        if rows.profile.functions[id].calls.is_some() {
            callers.extend(counted.of(id).filter_map(|call| rows.profile.calls[call].caller));
        } else if let Some(code) = rows.code(id).filter(|code| code.kind != CodeKind::Plt) {
            match only_caller(flow, code) {
                Some((caller, site)) => {
                    let caller = rows.row(0, Some(caller));
                    rows.profile.calls.push(Call::new(Some(caller), id, Origin::Inferred, 1.0));
                    site.inspect(|&site| rows.note_call_site(caller, id, site));
                    has_time.resize(rows.profile.functions.len(), false);
                    callers.push(caller);
                }
                None => orphans.push((id, code)),
            }
        }
        pending.extend(callers.drain(..).filter(|&id| !std::mem::replace(&mut has_time[id], true)));
    }
    orphans
}

/// The one function that can have called `code`, and where it does.
fn only_caller(flow: &ControlFlow, code: Code) -> Option<(Code, Option<u64>)> {
    let object = flow.object;
    if let Some(parent) = flow.cold_parent(code) {
        return Some((parent, None));
    }
    let is_exported = matches!(code.kind, CodeKind::Symbol(id) if object.symbols().is_exported(id));
    if is_exported || object.is_address_taken(code.start) {
        return None;
    }
    let mut only: Option<(Code, Option<u64>)> = None;
    for candidate in flow.direct_candidates(code.start) {
        let Some(part) = object.code_at(candidate.site) else {
            // Code without a known start cannot be decoded, so it may well be a caller.
            if object.is_in_instructions(candidate.site)
                && !flow.is_padding(candidate.site, code.start)
            {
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

/// The other functions that ran and that reach `code` without being counted.
fn callers_that_ran(rows: &Rows, flow: &ControlFlow, code: Code) -> Vec<FunctionId> {
    let mut seen = FxHashSet::default();
    let caller = |candidate: Candidate| {
        let part = flow.object.code_at(candidate.site)?;
        let owner = flow.owner(part);
        let id = rows.existing(0, owner).filter(|id| owner != code && !seen.contains(id))?;
        (flow.confirms(part, candidate) && seen.insert(id)).then_some(id)
    };
    flow.uncounted_candidates(code.start).into_iter().filter_map(caller).collect()
}

fn mark_partial_counts(
    rows: &mut Rows,
    flow: &ControlFlow,
    counted: &CallIndex,
    counted_rows: usize,
) {
    let mut partial = Vec::new();
    for id in rows.profile.ids().take(counted_rows) {
        let Some(code) = rows.profile.functions[id].calls.and_then(|_| rows.code(id)) else {
            continue;
        };
        let mut callers = callers_that_ran(rows, flow, code);
        if callers.is_empty() {
            continue;
        }
        let function = &mut rows.profile.functions[id];
        (function.doubt, function.calls_exact) = (Some(Doubt::LowerBound), false);
        partial.push((id, code));
        let known: FxHashSet<_> =
            counted.of(id).map(|call| rows.profile.calls[call].caller).collect();
        callers.retain(|&caller| !known.contains(&Some(caller)));
        let possible = |caller| Call::new(Some(caller), id, Origin::Inferred, 0.0);
        rows.profile.calls.extend(callers.into_iter().map(possible));
    }
    if partial.is_empty() {
        return;
    }
    partial.sort_by_key(|&(id, _)| std::cmp::Reverse(rows.profile.functions[id].self_samples));
    let message = format!(
        "Some calls to {} bypass the PLT, where ld.so counts. A count marked + is a lower bound, and \
         the counted callers are charged all of the time; `soprof record --stacks` measures it.",
        list(partial.iter().map(|&(_, code)| naming::of_code(flow.object, code)), 5)
    );
    let marked = partial.into_iter().map(|(id, _)| id).collect();
    rows.profile.notes.push(Note::new(NoteKind::PartialCounts, message).about(marked));
}
