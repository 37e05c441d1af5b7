//! Turns counted arcs into calls between rows, mending or doubting those that the recorder got
//! wrong.

use super::flow::{Called, ControlFlow};
use super::rows::Rows;
use super::shared_counters::SharedCounters;
use super::{callers, fold, samples};
use crate::bytes::reserve_large;
use crate::elf::{Code, CodeKind, RunningScan, Target, Transfer};
use crate::english::count;
use crate::model::{Arc, Call, Counting, FunctionId, Note, NoteKind, Origin, Recording};

/// Attributes a histogram and its arcs, and completes the call graph from the machine code.
pub fn attribute(rows: &mut Rows, recording: &Recording, counting: Counting) {
    let Some(object) = rows.object(0) else {
        samples::attribute_bins(rows, &recording.bins);
        return;
    };
    let flow = ControlFlow::new(object);
    let (shared_counters, references) = std::thread::scope(|scope| {
        let scan = object.machine_code().map(|machine| machine.start_scan(scope));
        (attribute_recorded(rows, &flow, recording, counting), scan.map(RunningScan::finish))
    });
    callers::complete(rows, &flow, references.as_ref(), counting);
    shared_counters.report(rows, object);
}

/// Each of the histogram and the arcs is evidence for the other, so what is certain comes first.
fn attribute_recorded(
    rows: &mut Rows,
    flow: &ControlFlow,
    recording: &Recording,
    counting: Counting,
) -> SharedCounters {
    let object = flow.object;
    let most_rows = object.symbols().len().min(recording.arcs.len() + recording.bins.len());
    reserve_large(&mut rows.profile.functions, most_rows);
    let callees = attribute_callees(rows, flow, recording, counting);
    let shared_bins = samples::attribute_bins(rows, &recording.bins);

    let mut shared_counters = SharedCounters::default();
    rows.profile.calls.reserve(recording.arcs.len());
    for (arc, callee) in recording.arcs.iter().zip(callees) {
        let Some((callee, code)) = callee else { continue };
        let from = arc.from.map(|from| object.file.code_address(from));
        let (caller, origin) = match (counting, code) {
            (Counting::Plt { block }, Some(code)) => {
                let called = from.map_or(Called::Anything, |from| flow.called_before(from));
                shared_counters.check(flow, arc, code, called, block);
                exact_caller(rows, flow, from, called, (callee, code))
            }
            (Counting::Prologue { bucket }, Some(code)) => {
                let caller = from.map(|from| {
                    rounded_caller(rows, flow, from..from.saturating_add(bucket), arc.to, code)
                });
                (caller.map(|caller| rows.row(0, caller)), Origin::Counted)
            }
            (_, None) => (
                from.map(|from| rows.row(0, object.code_map().at(from.wrapping_sub(1)))),
                Origin::Counted,
            ),
        };
        let call = Call::new(caller, callee, origin, arc.count as f64);
        rows.profile.calls.push(Call { count: Some(arc.count), ..call });
    }
    fold::join_calls(&mut rows.profile);
    fold::count_calls(&mut rows.profile);
    samples::attribute_shared_bins(rows, &recording.bins, shared_bins);
    shared_counters
}

/// Each arc's callee, or `None` for an arc that cannot be from this build.
fn attribute_callees(
    rows: &mut Rows,
    flow: &ControlFlow,
    recording: &Recording,
    counting: Counting,
) -> Vec<Option<(FunctionId, Option<Code>)>> {
    let object = flow.object;
    let has_ifuncs = object.symbols().has_ifuncs();
    let callee = |arc: &Arc| {
        let to = object.file.code_address(arc.to);
        let code = object.code_map().at(to);
        let is_sound = match (counting, code) {
            (Counting::Plt { .. }, Some(code)) if code.start == to => {
                object.code_map().stub(code).is_none()
            }
            // What an IFUNC picks need have neither a symbol nor an unwind range of its own.
            (Counting::Plt { .. }, _) => {
                has_ifuncs
                    && object.file.is_code(to)
                    && code.is_none_or(|code| code.kind == CodeKind::Unnamed)
            }
            (Counting::Prologue { .. }, _) => object.file.is_code(to),
        };
        is_sound.then_some(code)
    };
    let mut callees: Vec<_> = recording.arcs.iter().map(callee).collect();
    if callees.contains(&None) {
        // An old arc can end at some new function's entry by chance. It will not also follow a
        // call.
        let has_exact_sites =
            matches!(counting, Counting::Plt { .. }) && object.machine_code().is_some();
        for (arc, callee) in recording.arcs.iter().zip(&mut callees).filter(|_| has_exact_sites) {
            callee.take_if(|_| arc.from.is_some_and(|from| !flow.follows_call(from)));
        }
        let stale = || recording.arcs.iter().zip(&callees).filter(|(_, callee)| callee.is_none());
        let message = format!(
            "The code of {} has no place for {} with {}, so the profile is from another build, at \
             least in part. Those calls are left out, and any name or count here may be wrong: \
             delete the profile and record again.",
            object.name(),
            count(stale().count() as u64, "arc"),
            count(stale().fold(0, |calls: u64, (arc, _)| calls.saturating_add(arc.count)), "call"),
        );
        rows.profile.notes.retain(|note| !note.is(NoteKind::StaleProfile));
        rows.profile.notes.push(Note::new(NoteKind::StaleProfile, message));
    }
    callees.into_iter().map(|callee| callee.map(|code| (rows.row(0, code), code))).collect()
}

/// After a tail call the return address is still in the caller's caller, so the jumps must tell.
fn exact_caller(
    rows: &mut Rows,
    flow: &ControlFlow,
    return_address: Option<u64>,
    called: Called,
    (callee, code): (FunctionId, Code),
) -> (Option<FunctionId>, Origin) {
    let Some(site) = return_address.map(|address| address.wrapping_sub(1)) else {
        return (None, Origin::Counted);
    };
    // Whoever the arc belongs to, the function with the call site ran.
    let caller = rows.row(0, flow.object.code_map().at(site));
    if let Called::Function(first) = called
        && first != code
        && let Some(jumper) = flow.last_jumper(first, code)
    {
        return (Some(rows.row(0, Some(jumper))), Origin::Tail);
    }
    rows.note_call_site(caller, callee, site);
    (Some(caller), Origin::Counted)
}

/// The caller whose return address lies somewhere in `bucket`, which can touch several functions.
fn rounded_caller(
    rows: &Rows,
    flow: &ControlFlow,
    bucket: std::ops::Range<u64>,
    to: u64,
    callee: Code,
) -> Option<Code> {
    // Only gprof's own sums end at an entry, and they start at one too.
    if to == callee.start {
        return flow.object.code_map().at(bucket.start);
    }
    let last_bytes = (bucket.start.saturating_sub(1), bucket.end.saturating_sub(1));
    let mut touched =
        flow.object.code_map().within(last_bytes.0..last_bytes.1).map(|(code, _)| code);
    let first = touched.next()?;
    let Some(second) = touched.next() else { return Some(first) };
    let evidence = |&code: &Code| {
        let branches = flow.branches(code);
        let mut calls =
            branches.iter().filter(|at| bucket.contains(&at.end())).map(|at| at.transfer);
        (
            calls.clone().any(|flow| flow == Transfer::Call(Target::Direct(callee.start))),
            calls.any(|flow| matches!(flow, Transfer::Call(_))),
            rows.existing(0, code).is_some(),
            (code.start..code.end).contains(&bucket.start),
        )
    };
    [first, second].into_iter().chain(touched).max_by_key(evidence)
}
