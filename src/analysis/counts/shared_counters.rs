//! ld.so keeps one counter for each call site and block of code, and gives it to whichever
//! function in the block is called first. This finds the counts that may be affected.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::analysis::evidence::Findings;
use crate::analysis::name;
use crate::analysis::row_table::RowTable;
use crate::analysis::symbolize::ArcsByCallee;
use crate::elf::{Called, Code, ControlFlow};
use crate::model::{Arc, Doubt, Examples, Finding};

#[derive(Default)]
pub struct SharedCounters {
    /// By block: the calls in doubt, and the starts of the functions that they may belong to.
    blocks: BTreeMap<u64, (u64, Vec<u64>)>,
}

impl SharedCounters {
    pub fn check(
        &mut self,
        control_flow: &ControlFlow,
        arc: &Arc,
        callee: Code,
        called: Called,
        block: u64,
    ) {
        // One call is the first, so it is the callee's own.
        if arc.count < 2 {
            return;
        }
        let start = callee.start / block * block;
        let exported =
            control_flow.binary.symbols().exported_in(start..start.saturating_add(block));
        let mut neighbours: Vec<u64> =
            exported.map(|(_, at)| at).filter(|&at| at != callee.start).collect();
        match called {
            _ if neighbours.is_empty() => return,
            Called::Anything => {}
            Called::Function(first) => {
                let reached = control_flow.reached_through_plt(first);
                let is_through_plt = arc
                    .from
                    .and_then(|from| control_flow.apparent_call(from))
                    .is_some_and(|target| control_flow.destination(target).1);
                neighbours
                    .retain(|&at| reached.contains(&at) || at == first.start && is_through_plt);
            }
            Called::Ifunc | Called::Unknown => return,
        }
        if !neighbours.is_empty() {
            let (calls, sharers) = self.blocks.entry(start).or_default();
            *calls = calls.saturating_add(arc.count);
            sharers.extend(neighbours.into_iter().chain([callee.start]));
            sharers.sort_unstable();
            sharers.dedup();
        }
    }

    pub fn mark(self, table: &mut RowTable, set: &ArcsByCallee, findings: &mut Findings) {
        let binary = set.control_flow.binary;
        let mut blocks: Vec<_> = self.blocks.into_values().collect();
        blocks.sort_by_key(|&(calls, _)| Reverse(calls));
        let codes = |starts: Vec<u64>| starts.into_iter().filter_map(|at| binary.code_map().at(at));
        let groups: Vec<Vec<_>> = blocks.into_iter().map(|(_, at)| codes(at).collect()).collect();
        let sharers = groups.iter().flatten();
        let marked: Vec<_> = sharers.filter_map(|&code| table.existing(set.object, code)).collect();
        if marked.is_empty() {
            return;
        }
        for &id in &marked {
            let count = &mut table.rows[id].count;
            count.mark(count.mark.unwrap_or(Doubt::SharedCounter));
        }
        let names = |group: &Vec<Code>| group.iter().map(|&at| name::of_code(binary, at)).collect();
        findings.add(
            Finding::SharedCounters { groups: Examples::of(groups.iter().map(names)) },
            marked,
        );
    }
}
