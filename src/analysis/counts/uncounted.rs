//! Adds the calls that the recorder could not see, as far as the machine code leaves no doubt.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::evidence::{Findings, Link, Location, Proof, own_samples};
use crate::analysis::row_table::RowTable;
use crate::analysis::symbolize::ArcsByCallee;
use crate::analysis::{Options, display};
use crate::elf::{Candidate, Code, CodeKind, References, Target};
use crate::model::{CallIndex, Counting, Doubt, Examples, Finding, FunctionId, Samples};

pub struct Completion<'c, 'r, 'a> {
    table: &'c mut RowTable<'r, 'a>,
    links: &'c mut Vec<Link>,
    set: &'c ArcsByCallee<'r, 'a>,
    /// `None` on a machine whose code we cannot read.
    references: Option<&'c References>,
    /// The links that there were at the start, by callee.
    recorded: CallIndex,
}

impl<'c, 'r, 'a> Completion<'c, 'r, 'a> {
    pub fn new(
        table: &'c mut RowTable<'r, 'a>,
        links: &'c mut Vec<Link>,
        set: &'c ArcsByCallee<'r, 'a>,
        references: Option<&'c References>,
    ) -> Self {
        let recorded = CallIndex::new(table.rows.len(), links, |link| Some(link.callee));
        Self { table, links, set, references, recorded }
    }

    /// Returns the rows with time that may have callers here, of which none is known.
    pub fn complete(
        &mut self,
        samples: &Samples<Location>,
        has_stacks: bool,
        options: &Options,
        findings: &mut Findings,
    ) -> Vec<FunctionId> {
        let own = own_samples(samples, self.table.rows.len());
        // Stacks show their callers themselves.
        let mut stuck = if has_stacks { Vec::new() } else { self.pass_time_upward(&own) };
        let mut partly_counted = Vec::new();
        if let Counting::Plt { .. } = self.set.counting {
            let counted = self.table.ids_in(self.set.object).filter(|&id| self.is_counted(id));
            partly_counted.extend(counted.filter(|&id| self.has_way_past_plt(id)));
        }
        // Only now is it known which functions ran.
        if !options.skips_possible_callers {
            self.add_possible_callers(&[&stuck[..], &partly_counted].concat());
        }
        partly_counted.sort_by_key(|&id| Reverse(own[id]));
        self.mark_lower_bounds(partly_counted, findings);

        // An exported function with no other way in was called from outside, as by `dlsym`.
        stuck.retain(|&id| {
            let is_exported =
                self.table.code(id).is_some_and(|code| self.set.control_flow.is_exported(code));
            !self.set.arcs.is_empty() && (!is_exported || self.has_way_past_plt(id))
        });
        stuck
    }

    fn add_possible_callers(&mut self, callees: &[FunctionId]) {
        for calls in self.uncounted_calls(callees).chunk_by(|a, b| a.0 == b.0) {
            let callee = calls[0].0;
            let mut known = FxHashSet::default();
            if self.is_counted(callee) {
                known.extend(self.recorded_callers(callee));
            }
            for &(_, caller) in calls.iter().filter(|(_, caller)| !known.contains(caller)) {
                self.links.push(Link::uncounted(Some(caller), callee, Proof::Possible, 0.0));
            }
        }
    }

    /// Whether another function can enter it uncounted. It need not be known to have run: one
    /// without samples or counted calls leaves no trace.
    fn has_way_past_plt(&self, id: FunctionId) -> bool {
        let control_flow = &self.set.control_flow;
        let binary = control_flow.binary;
        let Some((references, code)) = self.references.zip(self.table.code(id)) else {
            return false;
        };
        // What a resolver returns goes into a slot of the PLT.
        let is_resolver = |site| {
            binary.code_map().at(site).is_some_and(|taker| {
                control_flow.is_ifunc(taker)
                    && control_flow.is_exported(taker)
                    && !references.is_address_taken(binary, taker.start)
            })
        };
        let is_from_another = |candidate: Candidate| {
            binary.code_map().at(candidate.site).is_some_and(|part| {
                control_flow.owner(part) != code && control_flow.confirms(part, candidate)
            })
        };
        !references.address_takers(binary, code.start).all(is_resolver)
            || control_flow.candidates_for(references, code.start).any(is_from_another)
    }

    fn is_counted(&self, id: FunctionId) -> bool {
        self.table.rows[id].count.from_others.is_some()
    }

    fn recorded_callers(&self, id: FunctionId) -> impl Iterator<Item = FunctionId> {
        self.recorded.of(id).filter_map(|position| self.links[position].caller)
    }

    /// Follows time from callee to caller, and infers the caller wherever none was counted.
    /// Returns the functions at which the time is stuck.
    fn pass_time_upward(&mut self, own: &[u64]) -> Vec<FunctionId> {
        let object = self.set.object;
        let mut pending: Vec<_> =
            self.table.ids_in(object).rev().filter(|&id| own[id] > 0).collect();
        let mut has_time: FxHashSet<_> = pending.iter().copied().collect();
        let mut stuck = Vec::new();
        while let Some(id) = pending.pop() {
            if self.is_counted(id) {
                pending.extend(self.recorded_callers(id).filter(|&caller| has_time.insert(caller)));
                continue;
            }
            let Some(code) = self.table.code(id).filter(|code| code.kind != CodeKind::Plt) else {
                continue;
            };
            let Some((caller, site)) = self.only_caller(code) else {
                stuck.push(id);
                continue;
            };
            let caller = self.table.row(object, Some(caller));
            self.links
                .push(Link { site, ..Link::uncounted(Some(caller), id, Proof::Inferred, 1.0) });
            if has_time.insert(caller) {
                pending.push(caller);
            }
        }
        stuck
    }

    /// The one function that can have called `code`, and where it does.
    fn only_caller(&self, code: Code) -> Option<(Code, Option<u64>)> {
        let control_flow = &self.set.control_flow;
        let binary = control_flow.binary;
        if let Some(parent) = control_flow.cold_parent(code) {
            return Some((parent, None));
        }
        let (references, machine) = self.references.zip(binary.machine_code())?;
        if control_flow.is_exported(code) || references.is_address_taken(binary, code.start) {
            return None;
        }
        let mut only: Option<(Code, Option<u64>)> = None;
        for candidate in control_flow.candidates_for(references, code.start) {
            let site = candidate.site;
            let Some(part) = binary.code_map().at(site) else {
                // Code without a known start cannot be decoded, so it may well be a caller.
                if machine.contains(site) && !control_flow.is_padding(site, code.start) {
                    return None;
                }
                continue;
            };
            let caller = control_flow.owner(part);
            let is_new = caller != code && only.is_none_or(|(known, _)| known != caller);
            if is_new && control_flow.confirms(part, candidate) {
                if only.is_some() {
                    return None;
                }
                only = Some((caller, Some(site)));
            }
        }
        only
    }

    /// Each of the `wanted` functions, with the others that ran and that reach it in a way that
    /// ld.so does not count: directly, or through a slot that is filled at load time. Sorted.
    fn uncounted_calls(&self, wanted: &[FunctionId]) -> Vec<(FunctionId, FunctionId)> {
        let control_flow = &self.set.control_flow;
        let binary = control_flow.binary;
        let readable = self.references.zip(binary.machine_code());
        let Some((references, machine)) = readable.filter(|_| !wanted.is_empty()) else {
            return Vec::new();
        };
        let mut calls = FxHashSet::default();
        let mut consider = |callee: FunctionId, part: Code, candidate: Candidate| {
            if let Some(caller) = self.table.existing(self.set.object, control_flow.owner(part))
                && caller != callee
                && !calls.contains(&(callee, caller))
                && control_flow.confirms(part, candidate)
            {
                calls.insert((callee, caller));
            }
        };
        // By the address that a branch would name.
        let mut ways: FxHashMap<u64, (FunctionId, Target)> = FxHashMap::default();
        ways.reserve(wanted.len());
        for &id in wanted {
            let Some(Code { start: entry, .. }) = self.table.code(id) else { continue };
            let target = Target::Direct(entry);
            ways.insert(entry, (id, target));
            for slot in references.pointers_to(entry).filter(|&site| !binary.file.is_code(site)) {
                ways.insert(slot, (id, Target::Slot(slot)));
            }
            for site in machine.short_jump_sites(entry) {
                if let Some(part) = binary.code_map().at(site) {
                    consider(id, part, Candidate { site, target });
                }
            }
        }
        for stub in binary.code_map().stubs().filter(|stub| stub.is_eager) {
            if let Some(&(id, _)) = stub.relocation.target.and_then(|target| ways.get(&target)) {
                ways.entry(stub.start).or_insert((id, Target::Direct(stub.start)));
            }
        }
        // A popular function has callers all over, but few functions ran. So the search starts at
        // those.
        for part in self.code_that_ran() {
            for (site, target) in references.branches_in(part.addresses()) {
                if let Some(&(callee, target)) = ways.get(&target) {
                    consider(callee, part, Candidate { site, target });
                }
            }
        }
        let mut calls = Vec::from_iter(calls);
        calls.sort_unstable();
        calls
    }

    /// The functions that have rows, and their cold parts.
    fn code_that_ran(&self) -> impl Iterator<Item = Code> {
        let (object, control_flow) = (self.set.object, &self.set.control_flow);
        let code_map = control_flow.binary.code_map();
        let cold_parts = (control_flow.cold_parts().iter())
            .filter(move |&(_, &parent)| self.table.existing(object, parent).is_some())
            .filter_map(move |(&start, _)| code_map.at(start));
        let functions = self.table.ids_in(object).filter_map(|id| self.table.code(id));
        functions.chain(cold_parts).filter(move |&code| code_map.stub(code).is_none())
    }

    fn mark_lower_bounds(&mut self, ids: Vec<FunctionId>, findings: &mut Findings) {
        if ids.is_empty() {
            return;
        }
        for &id in &ids {
            self.table.rows[id].count.mark(Doubt::LowerBound);
        }
        let codes: Vec<_> = ids.iter().filter_map(|&id| self.table.code(id)).collect();
        let names =
            codes.into_iter().map(|code| display::of_code(self.set.control_flow.binary, code));
        findings.add(Finding::BypassedPlt { names: Examples::of(names) }, ids);
    }
}
