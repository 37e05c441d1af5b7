//! Finds the caller of each counted arc, and mends those that the recorder got wrong.

use std::ops::Range;

use super::shared_counters::SharedCounters;
use crate::analysis::evidence::{Link, Proof};
use crate::analysis::row_table::RowTable;
use crate::analysis::symbolize::ArcsByCallee;
use crate::elf::{Called, Code, Target, Transfer};
use crate::model::Counting;

/// Adds a link for each arc, and returns the counters that may hold another function's calls.
pub fn place_callers(
    table: &mut RowTable,
    set: &ArcsByCallee,
    links: &mut Vec<Link>,
) -> SharedCounters {
    let control_flow = &set.control_flow;
    let binary = control_flow.binary;
    let mut shared_counters = SharedCounters::default();
    links.reserve(set.arcs.len());
    for &(arc, callee) in &set.arcs {
        let from = arc.from.map(|from| binary.file.code_address(from));
        let site = from.map(|from| from.wrapping_sub(1));
        let mut link = Link::counted(None, callee, arc.count);
        match (set.counting, table.code(callee)) {
            (Counting::Plt { block }, Some(code)) => {
                let called = from.map_or(Called::Anything, |from| control_flow.called_before(from));
                shared_counters.check(control_flow, arc, code, called, block);
                // Whoever the arc belongs to, the function with the call site ran.
                link.caller = site.map(|site| table.row(set.object, binary.code_map().at(site)));
                // After a tail call the return address is still in the caller's caller.
                if let Called::Function(first) = called
                    && first != code
                    && let Some(jumper) = control_flow.last_jumper(first, code)
                {
                    link.caller = Some(table.row(set.object, Some(jumper)));
                    link.proof = Proof::Tail;
                } else {
                    link.site = site;
                }
            }
            (Counting::Prologue { bucket }, Some(code)) => {
                link.caller = from.map(|from| {
                    let bucket = from..from.saturating_add(bucket);
                    table.row(set.object, rounded_caller(table, set, bucket, arc.to, code))
                });
            }
            (_, None) => {
                link.caller = site.map(|site| table.row(set.object, binary.code_map().at(site)));
            }
        }
        links.push(link);
    }
    shared_counters
}

/// The caller whose return address lies somewhere in `bucket`, which can touch several functions.
fn rounded_caller(
    table: &RowTable,
    set: &ArcsByCallee,
    bucket: Range<u64>,
    to: u64,
    callee: Code,
) -> Option<Code> {
    let code_map = set.control_flow.binary.code_map();
    // Only gprof's own sums end at an entry, and they start at one too.
    if to == callee.start {
        return code_map.at(bucket.start);
    }
    let last_bytes_of_calls = bucket.start.saturating_sub(1)..bucket.end.saturating_sub(1);
    let mut touched = code_map.within(last_bytes_of_calls).map(|(code, _)| code);
    let first = touched.next()?;
    let Some(second) = touched.next() else { return Some(first) };
    let evidence = |&code: &Code| {
        let branches = set.control_flow.branches(code);
        let ending_here = || branches.iter().filter(|branch| bucket.contains(&branch.end()));
        (
            ending_here().any(|at| at.transfer == Transfer::Call(Target::Direct(callee.start))),
            ending_here().any(|at| matches!(at.transfer, Transfer::Call(_))),
            table.existing(set.object, code).is_some(),
            code.addresses().contains(&bucket.start),
        )
    };
    [first, second].into_iter().chain(touched).max_by_key(evidence)
}
