//! Total time by line. Each frame of a stack is on one of its function's own lines, and on a line of
//! each function that is inlined there.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::lines::{inline_chain, users_line};
use crate::analysis::evidence::{CountedSite, Location, Place, add_counts};
use crate::analysis::{Located, SourceMap};
use crate::model::{CallSite, Function, FunctionId, Line, LineSamples, Samples};

/// The total of a line of inlined code, within one function.
#[derive(Default)]
pub struct InlinedLine {
    pub samples: u64,
    /// The function's own lines that it is inlined at, each with its part of the samples.
    pub sites: BTreeMap<Line, u64>,
}

pub type InlinedLines = BTreeMap<Line, InlinedLine>;

/// Finds the lines of frames. It is given rows, and answers in terms of `functions`.
pub struct FrameLines<'f, 'a> {
    pub functions: &'f [Function],
    /// By row.
    pub ids: &'f [Option<FunctionId>],
    pub objects: &'f [Located<'a>],
    pub saved_lines: &'f [Box<[LineSamples]>],
    pub source_map: &'f SourceMap,
    /// Whether inlined functions have frames of their own in the stacks.
    pub has_inlined_frames: bool,
    pub known: FxHashMap<Location, Vec<Line>>,
}

impl FrameLines<'_, '_> {
    /// Returns the innermost line first, and the function's own last.
    pub fn chain(&mut self, frame: Location) -> &[Line] {
        let find = || {
            let function = &self.functions[self.ids[frame.row]?];
            let address = match frame.place {
                Place::Sampled(bin) => bin.address,
                Place::Call(address) => address,
                Place::Saved(index) => {
                    let [only] = &*self.saved_lines[index as usize] else { return None };
                    return Some(vec![only.file.clone().zip(only.line)?]);
                }
                Place::Unknown => return None,
            };
            Some(inline_chain(
                function,
                self.objects.get(function.object?)?.binary()?,
                address,
                self.source_map,
            ))
        };
        self.known.entry(frame).or_insert_with(|| find().unwrap_or_default())
    }

    fn line(&mut self, frame: Location) -> Option<&Line> {
        self.chain(frame).last()
    }

    /// Returns the innermost line that the user can change, if that is inlined code.
    fn inlined_line(&mut self, frame: Location) -> Option<Line> {
        let chain = self.chain(frame);
        users_line(chain)
            .filter(|&line| !chain.last().is_some_and(|own| std::ptr::eq(own, line)))
            .cloned()
    }

    /// `None` also for a line in another file than the function's.
    pub fn number(&mut self, frame: Location) -> Option<u32> {
        let home = self.functions[self.ids[frame.row]?].file.as_ref()?;
        self.line(frame).filter(|(file, _)| file == home).map(|&(_, line)| line)
    }

    /// For each function that is `wanted`, most samples first. A line counts once in a stack.
    pub fn totals(
        &mut self,
        samples: &Samples<Location>,
        wanted: &[bool],
    ) -> Vec<(FunctionId, Box<[LineSamples]>)> {
        if !wanted.contains(&true) {
            return Vec::new();
        }
        // Each line has its sum, and the stack that it was last counted in.
        let mut sums: Vec<BTreeMap<Line, _>> = vec![BTreeMap::new(); self.functions.len()];
        for (stack, weight) in samples.by_stack() {
            for frame in samples.stacks.frames(stack) {
                let Some(id) = self.ids[frame.row].filter(|&id| wanted[id]) else { continue };
                let Some(line) = self.line(frame) else { continue };
                match sums[id].get_mut(line) {
                    Some((_, counted_in)) if *counted_in == stack => {}
                    Some(sum) => *sum = (sum.0 + weight, stack),
                    None => drop(sums[id].insert(line.clone(), (weight, stack))),
                }
            }
        }
        let sorted = |sums: BTreeMap<Line, (u64, _)>| {
            let lines = sums.into_iter().map(|((file, line), (samples, _))| LineSamples {
                file: Some(file),
                line: Some(line),
                samples,
            });
            let mut lines: Box<[_]> = lines.collect();
            lines.sort_by_key(|line| Reverse(line.samples));
            lines
        };
        (0..)
            .map(FunctionId::new)
            .zip(sums.into_iter().map(sorted))
            .filter(|&(id, _)| wanted[id])
            .collect()
    }

    /// By function, for those that are `wanted`. A line counts once in a stack.
    pub fn inlined_totals(
        &mut self,
        samples: &Samples<Location>,
        wanted: &[bool],
    ) -> FxHashMap<FunctionId, InlinedLines> {
        let mut totals: FxHashMap<FunctionId, InlinedLines> = FxHashMap::default();
        let mut seen = FxHashSet::default();
        for (stack, weight) in samples.by_stack() {
            seen.clear();
            for frame in samples.stacks.frames(stack) {
                let Some(id) = self.ids[frame.row].filter(|&id| wanted[id]) else { continue };
                let Some((own, inlined)) = self.chain(frame).split_last() else { continue };
                for line in inlined.iter().filter(|&line| seen.insert((id, line.clone()))) {
                    let total = totals.entry(id).or_default().entry(line.clone()).or_default();
                    total.samples += weight;
                    *total.sites.entry(own.clone()).or_default() += weight;
                }
            }
        }
        totals
    }

    /// A pair of functions counts once in a stack, at its innermost call, so that its sites add up.
    pub fn call_sites(
        &mut self,
        samples: &Samples<Location>,
        counted: &[CountedSite],
    ) -> Vec<CallSite> {
        let mut sites: BTreeMap<_, (u64, Option<u64>)> = BTreeMap::new();
        let mut seen = FxHashSet::default();
        for (stack, weight) in samples.by_stack() {
            seen.clear();
            let frames = || samples.stacks.frames(stack);
            for (inner, outer) in frames().zip(frames().skip(1)) {
                if let Some(pair) =
                    self.ids[outer.row].zip(self.ids[inner.row]).filter(|&pair| seen.insert(pair))
                {
                    let inlined =
                        if self.has_inlined_frames { None } else { self.inlined_line(outer) };
                    sites.entry((pair, self.number(outer), inlined)).or_default().0 += weight;
                }
            }
        }
        for site in counted {
            if let Some(pair) = self.ids[site.caller].zip(self.ids[site.callee]) {
                let frame = Location { row: site.caller, place: Place::Call(site.address) };
                let (_, count) =
                    sites.entry((pair, self.number(frame), self.inlined_line(frame))).or_default();
                *count = add_counts(*count, Some(site.count));
            }
        }
        let site = |(((caller, callee), line, inlined), (samples, count))| CallSite {
            caller,
            callee,
            line,
            inlined,
            samples,
            count,
        };
        sites.into_iter().map(site).collect()
    }
}
