//! The calls that soprof counted itself. They need no mending, only a check of those whose caller
//! is known by the return address alone.

use std::collections::BTreeMap;

use crate::analysis::display;
use crate::analysis::evidence::{Findings, Link, Proof};
use crate::analysis::row_table::RowTable;
use crate::elf::{Binary, Code};
use crate::model::{
    ArcKind, Doubt, ExactArc, ExactCounts, Examples, Finding, FunctionId, ObjectAddress, Skip,
};
use crate::paths::is_dynamic_linker;

/// One for each arc, unless its callee's file is missing.
pub fn links(table: &mut RowTable, counts: &ExactCounts) -> Vec<Link> {
    let mut links = Vec::with_capacity(counts.arcs.len());
    for arc in &counts.arcs {
        let Some(callee) = code_at(table, arc.to) else { continue };
        let (site, proof) = site_and_proof(table, arc, callee);
        let caller =
            code_at(table, ObjectAddress { address: site, ..arc.from }).map(|(_, code)| code);
        let site = caller.map(|_| site);
        let caller = Some(table.row(arc.from.object as usize, caller));
        let callee = table.row(arc.to.object as usize, Some(callee.1));
        // The calls from others and those from itself cannot be told apart.
        table.rows[callee].count.is_doubted |= proof == Proof::Indirect && caller == Some(callee);
        links.push(Link { proof, site, ..Link::counted(caller, callee, arc.count) });
    }
    links
}

type Found<'r, 'a> = (&'r Binary<'a>, Code);

fn code_at<'r, 'a>(table: &RowTable<'r, 'a>, spot: ObjectAddress) -> Option<Found<'r, 'a>> {
    let binary = table.binary(spot.object as usize)?;
    Some((binary, binary.code_map().at(spot.address)?))
}

/// An address within the calling instruction, and whether that went straight to the callee.
fn site_and_proof<'a>(
    table: &RowTable<'_, 'a>,
    arc: &ExactArc,
    callee: Found<'_, 'a>,
) -> (u64, Proof) {
    let (end, binary) = (arc.from.address, table.binary(arc.from.object as usize));
    let site = end.wrapping_sub(1);
    let code = binary.and_then(Binary::machine_code);
    match arc.kind {
        ArcKind::Call => (site, Proof::Counted),
        ArcKind::Tail => (site, Proof::Tail),
        ArcKind::Doubtful => (site, Proof::Indirect),
        // A signal handler or a coroutine returns to code that never called it.
        ArcKind::Return if code.is_some_and(|code| !code.may_follow_call(end)) => {
            (end, Proof::Counted)
        }
        ArcKind::Return => {
            let target = code.and_then(|code| code.apparent_call(end));
            let called = target.and_then(|address| {
                code_at(table, ObjectAddress { address, ..arc.from })
                    .filter(|at| at.1.start == address)
            });
            let is_straight = called.is_none_or(|called| leads_to(called, callee));
            (site, if is_straight { Proof::Counted } else { Proof::Indirect })
        }
    }
}

/// Whether `called` is `callee`, or a PLT stub that can be bound to it.
fn leads_to<'a>((binary, called): Found<'_, 'a>, (home, callee): Found<'_, 'a>) -> bool {
    let Some(stub) = binary.code_map().stub(called) else {
        return std::ptr::eq(binary, home) && called == callee;
    };
    let Some(wanted) = binary.code_map().naming(called).filter(|_| stub.relocation.symbol != 0)
    else {
        return std::ptr::eq(binary, home);
    };
    let is_it = |(name, address): (&[u8], u64)| {
        name == wanted.symbol
            && (address == callee.start
                || home.code_map().at(address).is_some_and(|at| home.code_map().is_ifunc(at)))
    };
    let naming = home.code_map().naming(callee);
    naming.is_some_and(|ours| ours.symbol == wanted.symbol || ours.aliases.contains(&wanted.symbol))
        || home.symbols().has_ifuncs() && home.file.dynamic.exports().any(is_it)
}

/// Marks the counts of skipped functions and of partly covered objects as lower bounds. The rows must
/// have their counts already.
pub fn mark_doubts(
    table: &mut RowTable,
    counts: &ExactCounts,
    links: &[Link],
    findings: &mut Findings,
) {
    let (skipped, ids) = named_by_reason(table, &counts.skipped);
    let coverage = &counts.coverage;
    let all = coverage.objects.iter().filter(|_| coverage.is_partial);
    let partial: Vec<_> = all.flat_map(|&object| table.ids_in(object as usize)).collect();
    for &id in ids.iter().chain(&partial) {
        let count = &mut table.rows[id].count;
        count.is_doubted = true;
        count.mark = count.from_others.map(|_| Doubt::LowerBound);
    }
    if !skipped.is_empty() || !coverage.failures.is_empty() {
        findings.add(Finding::NotCounted { failures: coverage.failures.clone(), skipped }, ids);
    }
    // ld.so jumps to each object's `_fini`, which is of no interest to anyone.
    let is_from_loader = |link: &Link| {
        let caller = link.caller.and_then(|id| table.binary(table.rows[id].object?));
        caller.is_some_and(|binary| is_dynamic_linker(&binary.name()))
    };
    let mut ids: Vec<FunctionId> = links
        .iter()
        .filter(|link| link.proof == Proof::Indirect && !is_from_loader(link))
        .map(|link| link.callee)
        .collect();
    ids.sort_unstable();
    ids.dedup();
    if !ids.is_empty() {
        findings.add(Finding::UncountedJumpers { names: names_of(table, &ids) }, ids);
    }
}

/// Returns the names of the functions that were `skipped`, and the rows of those that have one.
pub fn named_by_reason(
    table: &RowTable,
    skipped: &[(ObjectAddress, Skip)],
) -> (Vec<(Skip, Examples<String>)>, Vec<FunctionId>) {
    let mut by_reason: BTreeMap<Skip, Vec<(bool, Found)>> = BTreeMap::new();
    let mut ids = Vec::new();
    for &(entry, reason) in skipped {
        let Some(found) = code_at(table, entry) else { continue };
        let id = table.existing(entry.object as usize, found.1);
        by_reason.entry(reason).or_default().push((id.is_none(), found));
        ids.extend(id);
    }
    let name = |(reason, mut functions): (Skip, Vec<(bool, Found)>)| {
        // Those that are known to have run come first.
        functions.sort_by_key(|&(is_unseen, _)| is_unseen);
        let names = functions.into_iter().map(|(_, (binary, code))| display::of_code(binary, code));
        (reason, Examples::of(names))
    };
    (by_reason.into_iter().map(name).collect(), ids)
}

pub fn names_of(table: &RowTable, ids: &[FunctionId]) -> Examples<String> {
    let found = |&id: &FunctionId| Some((table.binary(table.rows[id].object?)?, table.code(id)?));
    let found = Vec::from_iter(ids.iter().filter_map(found));
    Examples::of(found.into_iter().map(|(binary, code)| display::of_code(binary, code)))
}
