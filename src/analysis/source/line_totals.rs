//! Total time by line: each frame of a stack is on one of its function's own lines.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::lines::own_line;
use crate::analysis::evidence::{CountedSite, Location, Place, add_counts};
use crate::analysis::{Located, SourceMap};
use crate::model::{CallSite, Function, FunctionId, LineSamples, Samples};

type Line = (String, u32);

/// Finds the lines of frames. It is given rows, and answers in terms of `functions`.
pub struct FrameLines<'f, 'a> {
    pub functions: &'f [Function],
    /// By row.
    pub ids: &'f [Option<FunctionId>],
    pub objects: &'f [Located<'a>],
    pub saved_lines: &'f [Box<[LineSamples]>],
    pub source_map: &'f SourceMap,
    pub known: FxHashMap<Location, Option<Line>>,
}

impl FrameLines<'_, '_> {
    fn line(&mut self, frame: Location) -> Option<&Line> {
        let find = || {
            let function = &self.functions[self.ids[frame.row]?];
            let address = match frame.place {
                Place::Sampled(bin) => bin.address,
                Place::Call(address) => address,
                Place::Saved(index) => {
                    let [only] = &*self.saved_lines[index as usize] else { return None };
                    return only.file.clone().zip(only.line);
                }
                Place::Unknown => return None,
            };
            let (file, line) =
                own_line(function, self.objects.get(function.object?)?.binary()?, address)?;
            Some((self.source_map.apply(&file), line))
        };
        self.known.entry(frame).or_insert_with(find).as_ref()
    }

    /// `None` also for a line in another file than the function's.
    pub fn number(&mut self, frame: Location) -> Option<u32> {
        let home = self.functions[self.ids[frame.row]?].file.as_ref()?;
        self.line(frame).filter(|(file, _)| file == home).map(|&(_, line)| line)
    }

    /// By function, most samples first. A line counts once in a stack.
    pub fn totals(&mut self, samples: &Samples<Location>) -> Vec<Box<[LineSamples]>> {
        // Each line has its sum, and the stack that it was last counted in.
        let mut sums: Vec<BTreeMap<Line, _>> = vec![BTreeMap::new(); self.functions.len()];
        for (stack, weight) in samples.by_stack() {
            for frame in samples.stacks.frames(stack) {
                let Some((id, line)) = self.ids[frame.row].zip(self.line(frame)) else { continue };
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
        sums.into_iter().map(sorted).collect()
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
                    sites.entry((pair, self.number(outer))).or_default().0 += weight;
                }
            }
        }
        for site in counted {
            if let Some(pair) = self.ids[site.caller].zip(self.ids[site.callee]) {
                let line =
                    self.number(Location { row: site.caller, place: Place::Call(site.address) });
                let (_, count) = sites.entry((pair, line)).or_default();
                *count = add_counts(*count, Some(site.count));
            }
        }
        let site = |(((caller, callee), line), (samples, count))| CallSite {
            caller,
            callee,
            line,
            samples,
            count,
        };
        sites.into_iter().map(site).collect()
    }
}
