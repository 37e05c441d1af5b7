//! Source files and lines, for functions, calls and samples.

use std::cmp::Reverse;
use std::path::Path;

use rustc_hash::FxHashMap;

use super::rows::CallSites;
use super::{Detail, Lines, Located};
use crate::elf::{Binary, names};
use crate::model::{Function, FunctionKind, LineSamples, Profile, Spot};

pub fn object_of<'r, 'a>(
    objects: &'r [Located<'a>],
    function: &Function,
) -> Option<&'r Binary<'a>> {
    objects[function.object?].get()
}

/// Where a source file is now, by `--source-map`.
pub fn remap(path: &str, detail: &Detail) -> String {
    let without_dot = |path: &'_ Path| path.strip_prefix(".").unwrap_or(path).to_owned();
    let moved = detail.source_map.iter().find_map(|(old, new)| {
        let rest = without_dot(Path::new(path));
        Some(new.join(rest.strip_prefix(without_dot(old)).ok().filter(|rest| rest.is_relative())?))
    });
    moved.map_or_else(|| path.to_owned(), |path| path.display().to_string())
}

/// Finds the instruction behind a sample.
#[derive(Default)]
pub struct Instructions {
    /// Those of the function last asked about. Samples come in the order of their addresses.
    starts: Vec<u64>,
    function: Option<u64>,
}

impl Instructions {
    /// The first instruction that starts in `spot`. A bin may begin with the tail of another,
    /// which cannot have been the sampled one and may be from another line.
    pub fn first_in(&mut self, object: &Binary, spot: Spot) -> u64 {
        let Some(code) = (spot.width > 1).then(|| object.code_map().at(spot.address)).flatten()
        else {
            return spot.address;
        };
        if self.function.replace(code.start) != Some(code.start) {
            self.starts.clear();
            if let Some(machine) = object.machine_code() {
                machine
                    .decode(code.addresses(), |instruction| self.starts.push(instruction.address));
            }
        }
        let next = self.starts.get(self.starts.partition_point(|&start| start < spot.address));
        next.copied()
            .filter(|start| start - spot.address < spot.width.into())
            .unwrap_or(spot.address)
    }
}

/// Looks up where functions are defined and where they call, and the names of Fortran procedures.
pub fn locate(profile: &mut Profile, objects: &[Located], call_sites: &CallSites, detail: &Detail) {
    let wants_locations = detail.locations || detail.merge_clones || detail.lines != Lines::No;
    for function in profile.functions.iter_mut().filter(|f| f.kind != FunctionKind::Plt) {
        let may_be_fortran = function.symbol.as_deref().is_some_and(names::may_be_fortran);
        let Some(address) = function.address.filter(|_| wants_locations || may_be_fortran) else {
            continue;
        };
        let Some(dwarf) = object_of(objects, function).and_then(Binary::dwarf) else { continue };
        let Some(frame) = dwarf.frames(address).pop() else { continue };
        if may_be_fortran {
            function.source_name = dwarf.scoped_name(address, &frame).map(String::into_boxed_str);
        }
        if wants_locations {
            let (file, line) = match dwarf.declaration(address, &frame) {
                (None, _) => (frame.file, frame.line),
                declared => declared,
            };
            (function.file, function.line) = (file.map(|file| remap(&file, detail)), line);
        }
    }
    if detail.lines == Lines::No {
        return;
    }
    for call in &mut profile.calls {
        // The address of a frame in unknown code may be anything.
        call.line = call
            .caller
            .filter(|&caller| profile.functions[caller].address.is_some())
            .and_then(|caller| {
                let site = *call_sites.by_call.get(&(caller, call.callee))?;
                object_of(objects, &profile.functions[caller])?.dwarf()?.frames(site).pop()?.line
            });
    }
}

/// Breaks each function's own samples down by the line of the innermost inlined frame.
pub fn break_down(profile: &mut Profile, objects: &[Located], detail: &Detail) {
    type Place<'d> = Option<(&'d str, u32)>;
    let mut by_place = vec![FxHashMap::<Place, Vec<usize>>::default(); profile.functions.len()];
    let mut instructions = Instructions::default();
    for (position, stack) in profile.stacks.iter().enumerate() {
        let Some(&leaf) = stack.frames.first() else { continue };
        let place = object_of(objects, &profile.functions[leaf])
            .and_then(|object| object.dwarf()?.line(instructions.first_in(object, stack.spot?)));
        by_place[leaf].entry(place).or_default().push(position);
    }
    for (function, places) in profile.functions.iter_mut().zip(by_place) {
        let total =
            |stacks: &[usize]| stacks.iter().map(|&at| profile.stacks[at].samples).sum::<u64>();
        let mut places: Vec<_> =
            places.into_iter().map(|(at, stacks)| (total(&stacks), at, stacks)).collect();
        places.sort_unstable_by_key(|&(samples, place, _)| (Reverse(samples), place));
        let mut lines = Vec::new();
        for (samples, place, stacks) in places {
            stacks.into_iter().for_each(|at| profile.stacks[at].line = Some(lines.len() as u32));
            let file = place.map(|(file, _)| remap(file, detail));
            lines.push(LineSamples { file, line: place.map(|(_, line)| line), samples });
        }
        function.lines = Some(lines.into());
    }
    reconcile(profile);
}

/// Makes each function's lines add up to its samples again after rows were merged or narrowed.
/// Samples inherited from a hidden function have no line.
pub fn reconcile(profile: &mut Profile) {
    for function in &mut profile.functions {
        let Some(mut lines) = function.lines.take().map(Vec::from) else { continue };
        let known: u64 = lines.iter().map(|line| line.samples).sum();
        let samples = function.self_samples.checked_sub(known).unwrap_or_else(|| {
            lines.clear();
            function.self_samples
        });
        match lines.iter_mut().find(|line| line.file.is_none()) {
            Some(unknown) => unknown.samples += samples,
            None if samples > 0 => lines.push(LineSamples { file: None, line: None, samples }),
            None => {}
        }
        function.lines = Some(lines.into());
    }
}
