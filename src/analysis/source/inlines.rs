//! `--inlines`: gives inlined functions rows of their own, as if they had been called.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::lines::InstructionFinder;
use crate::analysis::evidence::{
    Evidence, Executed, InstructionCount, Link, Location, Place, Proof, Row, add_counts,
};
use crate::analysis::{Located, SourceMap, call_graph, display, join};
use crate::elf::{Binary, Dwarf, Instance, SourceFrame, Target, Transfer};
use crate::model::{Finding, FunctionId, FunctionKind};

pub fn expand(mut evidence: Evidence, objects: &[Located], source_map: &SourceMap) -> Evidence {
    let mut expander = Expander {
        rows: evidence.rows,
        objects,
        source_map,
        instructions: InstructionFinder::default(),
        chains: FxHashMap::default(),
        by_identity: FxHashMap::default(),
    };
    let samples = evidence.samples.rewrite(|frames| {
        let mut expanded = Vec::with_capacity(frames.len());
        for frame in frames {
            expander.expand(frame, &mut expanded);
        }
        expanded
    });
    // Even a histogram shows exactly how many samples lie in each copy of an inlined function.
    if !evidence.has_stacks {
        for ((caller, callee), weight) in call_graph::sampled_pairs(&samples, false) {
            evidence.links.push(Link::uncounted(caller, callee, Proof::Sampled, weight as f64));
        }
    }
    if evidence.header.instructions.is_some() {
        let mut links = Vec::new();
        for id in (0..expander.rows.len()).map(FunctionId::new) {
            expander.split_instructions(id, &mut links);
        }
        let called =
            Vec::from_iter(links.iter().filter(|at| at.count.is_some()).map(|at| at.callee));
        if !called.is_empty() {
            evidence.findings.add(Finding::InlinedCalls, called);
        }
        evidence.links.extend(links);
        evidence.links = join::links(evidence.links, expander.rows.len());
    }
    Evidence { rows: expander.rows, samples, ..evidence }
}

/// One place where a function is inlined, as far as it has run.
struct Inlined {
    caller: FunctionId,
    row: FunctionId,
    entry: Option<u64>,
    /// These include those of what is inlined into it.
    instructions: u64,
    /// How often its own code jumped back to its entry, which is no call.
    loops: u64,
}

struct Expander<'r, 'a> {
    rows: Vec<Row>,
    objects: &'r [Located<'a>],
    source_map: &'r SourceMap,
    instructions: InstructionFinder,
    /// The rows that are inlined at an address of a real function, innermost first.
    chains: FxHashMap<(FunctionId, u64), Vec<FunctionId>>,
    /// All copies of a function share a row.
    by_identity: FxHashMap<Identity, FunctionId>,
}

#[derive(PartialEq, Eq, Hash)]
struct Identity {
    object: Option<usize>,
    name: Option<String>,
    file: Option<String>,
    line: Option<u32>,
}

impl Expander<'_, '_> {
    /// Appends the functions that are inlined at `frame`, and then its own.
    fn expand(&mut self, frame: Location, frames: &mut Vec<Location>) {
        let Some((address, chain)) = self.chain(frame) else { return frames.push(frame) };
        let mut place = frame.place;
        for &row in chain.iter().chain([&frame.row]) {
            frames.push(Location { row, place });
            place = Place::Call(address);
        }
    }

    fn chain(&mut self, frame: Location) -> Option<(u64, &[FunctionId])> {
        let real = &self.rows[frame.row];
        let (object, binary) = (real.object, real.binary(self.objects)?);
        let (address, dwarf) = match frame.place {
            Place::Sampled(bin) => {
                let dwarf = binary.dwarf()?;
                (self.instructions.first_in(binary, bin), dwarf)
            }
            Place::Call(address) => (address, binary.dwarf()?),
            Place::Unknown | Place::Saved(_) => return None,
        };
        let key = (frame.row, address);
        if !self.chains.contains_key(&key) {
            let mut inlined = dwarf.frames(address);
            inlined.pop();
            let chain = inlined.iter().map(|at| self.row(object, dwarf, address, at)).collect();
            self.chains.insert(key, chain);
        }
        Some((address, &self.chains[&key]))
    }

    /// Moves the counted instructions of a real function to the functions that are inlined into it,
    /// and adds a link for each place where one is.
    fn split_instructions(&mut self, id: FunctionId, links: &mut Vec<Link>) {
        let real = &self.rows[id];
        let is_real = real.kind != FunctionKind::Inlined && real.instructions.is_some();
        let object = real.object;
        let Some(dwarf) = real.binary(self.objects).filter(|_| is_real).and_then(Binary::dwarf)
        else {
            return;
        };
        let Some(whole) = self.rows[id].instructions.take() else { return };
        let mut copies: BTreeMap<Option<Instance>, Inlined> = BTreeMap::new();
        let mut parts = BTreeMap::from([(id, Vec::new())]);
        // Code that never ran makes no row, so it comes last.
        let (ran, others): (Vec<&Executed>, Vec<_>) =
            whole.executed.iter().partition(|at| at.count > 0);
        for &executed in ran.into_iter().chain(others) {
            let Executed { instruction, count, taken } = executed;
            let (address, mut owner) = (instruction.address, id);
            for frame in dwarf.frames(address).iter().rev().skip(1) {
                if count == 0 && !copies.contains_key(&frame.instance) {
                    break;
                }
                let copy = copies.entry(frame.instance).or_insert_with(|| Inlined {
                    caller: owner,
                    row: self.row(object, dwarf, address, frame),
                    entry: dwarf.entry_address(address, frame),
                    instructions: 0,
                    loops: 0,
                });
                let is_loop = copy
                    .entry
                    .is_some_and(|at| instruction.transfer == Transfer::Jump(Target::Direct(at)));
                copy.instructions = copy.instructions.saturating_add(count);
                copy.loops = copy.loops.saturating_add(if is_loop { taken } else { 0 });
                owner = copy.row;
            }
            parts.entry(owner).or_default().push(executed);
        }
        for (row, executed) in parts {
            let calls_out = if row == id { whole.calls_out } else { 0 };
            let part =
                InstructionCount { calls_out, ..InstructionCount::of(executed, whole.is_exact) };
            join::add_instructions(&mut self.rows[row], part);
        }
        for Inlined { caller, row, entry, instructions, loops } in copies.into_values() {
            let index = entry.and_then(|at| {
                whole.executed.binary_search_by_key(&at, |at| at.instruction.address).ok()
            });
            let count = index.map(|index| whole.executed[index].count.saturating_sub(loops));
            let calls = &mut self.rows[row].count;
            calls.is_doubted |= count.is_some();
            match caller == row {
                true => calls.from_itself = calls.from_itself.saturating_add(count.unwrap_or(0)),
                false => calls.from_others = add_counts(calls.from_others, count),
            }
            links.push(Link {
                count,
                ..Link::uncounted(Some(caller), row, Proof::Inferred, instructions as f64)
            });
        }
    }

    fn row(
        &mut self,
        object: Option<usize>,
        dwarf: &Dwarf,
        address: u64,
        frame: &SourceFrame,
    ) -> FunctionId {
        let (file, line) = dwarf.declaration(address, frame);
        let symbol = frame.name.map(|name| String::from_utf8_lossy(name).into_owned());
        let source_name = display::source_name(dwarf, address, frame);
        let name = source_name.clone().or(symbol.clone());
        let identity = Identity { object, name, file: file.clone(), line };
        *self.by_identity.entry(identity).or_insert_with(|| {
            self.rows.push(Row {
                kind: FunctionKind::Inlined,
                name: "<unnamed>".into(),
                symbol,
                source_name: source_name.map(String::into_boxed_str),
                object,
                file: file.map(|file| self.source_map.apply(&file)),
                line,
                ..Row::default()
            });
            FunctionId::new(self.rows.len() - 1)
        })
    }
}
