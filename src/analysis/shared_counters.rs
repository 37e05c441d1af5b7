//! ld.so keeps one counter for each call site and block of code, and gives it to whichever
//! function in the block is called first. This finds the counts that may be affected.

use std::collections::BTreeMap;

use super::flow::{Called, ControlFlow};
use super::naming;
use super::rows::Rows;
use crate::elf::{Binary, Code};
use crate::english::list;
use crate::model::{Arc, Doubt, Note, NoteKind};

/// How many blocks the note names. It lists the rows of all.
const NAMED_BLOCKS: usize = 6;

#[derive(Default)]
pub struct SharedCounters {
    /// By block: the calls in doubt, and the starts of the functions that they may belong to.
    blocks: BTreeMap<u64, (u64, Vec<u64>)>,
}

impl SharedCounters {
    pub fn check(
        &mut self,
        flow: &ControlFlow,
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
        let exported = flow.object.symbols().exported_in(start..start.saturating_add(block));
        let mut neighbours: Vec<u64> =
            exported.map(|(_, at)| at).filter(|&at| at != callee.start).collect();
        match called {
            _ if neighbours.is_empty() => return,
            Called::Anything => {}
            Called::Function(first) => {
                let reached = flow.reached_through_plt(first);
                let is_through_plt = arc
                    .from
                    .and_then(|from| flow.apparent_call(from))
                    .is_some_and(|target| flow.destination(target).1);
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

    pub fn report(self, rows: &mut Rows, object: &Binary) {
        let mut blocks: Vec<_> = self.blocks.into_values().collect();
        blocks.sort_by_key(|&(calls, _)| std::cmp::Reverse(calls));
        let codes = |starts: &[u64]| {
            starts.iter().filter_map(|&at| object.code_map().at(at)).collect::<Vec<_>>()
        };
        let all = blocks.iter().flat_map(|(_, starts)| codes(starts));
        let marked: Vec<_> = all.filter_map(|code| rows.existing(0, code)).collect();
        if marked.is_empty() {
            return;
        }
        for &id in &marked {
            let function = &mut rows.profile.functions[id];
            (function.doubt, function.calls_exact) =
                (function.doubt.or(Some(Doubt::SharedCounter)), false);
        }
        let group = |(position, (_, starts)): (usize, &(u64, Vec<u64>))| {
            let named = codes(starts).into_iter().filter(|_| position < NAMED_BLOCKS);
            named.map(|code| naming::of_code(object, code)).collect::<Vec<_>>().join(" with ")
        };
        let message = format!(
            "ld.so keeps one counter for functions that start close together, so a count marked * \
             may include or lack a neighbour's calls: {}. Rebuild with -falign-functions=32 to \
             part them.",
            list(blocks.iter().enumerate().map(group), NAMED_BLOCKS)
        );
        rows.profile.notes.push(Note::new(NoteKind::SharedCounter, message).about(marked));
    }
}
