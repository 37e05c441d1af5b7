//! Finds room in a function's original code for the jumps to its copy.
//!
//! A jump may cover the instructions after its own, as long as nothing else leads to them. Where five
//! bytes are not to be had, a short jump leads to a trampoline. That lies in padding, or in instructions
//! near by that are covered for its sake, with a *guard* in front that leads to their copy.

use std::ops::Range;

use iced_x86::{Code, Instruction, Register};

use super::body::{Body, enters_kernel};
use crate::patch::x86::assembling::{JUMP_BYTES, SHORT_JUMP_BYTES};
use crate::patch::x86::decode::{ends_flow, is_call, is_padding};
use crate::patch::x86::interpreter::can_interpret;
use crate::patch::x86::padding::Padding;

#[derive(Clone, Copy)]
pub struct Detour {
    pub address: u32,
    /// The instruction whose copy it leads to. That is its own, or an `endbr64` before it.
    pub entry: u32,
    /// Where the long jump is, if there is room only for a short one.
    pub trampoline: Option<u32>,
    pub is_guard: bool,
}

pub struct Detours {
    /// These are in the order of their addresses.
    pub all: Vec<Detour>,
    /// The instructions that do not run in place any more, in order. Each detour's first is among them.
    pub covered: Vec<Range<u32>>,
}

/// Which instructions a jump may cover.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Tolerance {
    /// Those through which soprof can move a thread that takes a signal.
    Interpretable,
    AllButCalls,
    /// A call that is covered pushes its return address by hand, and its return is mispredicted.
    All,
}

/// Returns `None` if there is no room at some entry.
pub fn place(body: &Body, moves_calls: bool, padding: &mut Padding) -> Option<Detours> {
    use Tolerance::*;
    let is_covered = vec![false; body.code.len()];
    let mut placer =
        Placer { body, padding, is_reserved: is_covered.clone(), is_covered, detours: Vec::new() };
    let wanted =
        (0..body.code.len()).filter(|&at| body.reach[at].is_entry || body.reach[at].is_target);
    let mut hard =
        Vec::from_iter(wanted.filter(|&entry| placer.try_long(entry, Interpretable).is_none()));
    for first in Vec::from_iter(hard.iter().map(|&entry| placer.first_free(entry))) {
        placer
            .is_reserved
            .iter_mut()
            .skip(first)
            .take(2)
            .for_each(|is_reserved| *is_reserved = true);
    }
    hard.sort_by_key(|&entry| !body.reach[entry].is_entry);
    for entry in hard {
        // Copies reach a mere target directly, so a detour there is not worth a price.
        let most = match body.reach[entry].is_entry {
            true if moves_calls => All,
            true => AllButCalls,
            false => Interpretable,
        };
        let mut tolerances =
            [Interpretable, AllButCalls, All].into_iter().filter(|&tolerance| tolerance <= most);
        let placed = tolerances.find_map(|tolerance| {
            placer.try_long(entry, tolerance).or_else(|| placer.try_short(entry, tolerance))
        });
        if body.reach[entry].is_entry {
            placed?;
        }
    }
    Some(placer.finish())
}

struct Placer<'p> {
    body: &'p Body<'p>,
    padding: &'p mut Padding,
    is_covered: Vec<bool>,
    /// Which instructions are kept for detours that have no place yet.
    is_reserved: Vec<bool>,
    detours: Vec<Detour>,
}

impl Placer<'_> {
    /// With IBT, a branch through a pointer must land on `endbr64`.
    fn first_free(&self, entry: usize) -> usize {
        let is_alone = self.body.reach.get(entry + 1).is_some_and(|next| !next.is_any());
        entry + usize::from(self.body.code[entry].code() == Code::Endbr64 && is_alone)
    }

    /// Returns the instructions from `first` on that make room for this many `bytes`, with any padding
    /// after the function.
    fn room(&self, first: usize, bytes: u64, tolerance: Tolerance) -> Option<Range<usize>> {
        let end = self.body.code[first].ip() + bytes;
        for (index, at) in self.body.code.iter().enumerate().skip(first) {
            let is_hard =
                || tolerance == Tolerance::Interpretable && !is_padding(at) && !can_interpret(at);
            if self.is_covered[index]
                || enters_kernel(at) && !is_padding(at)
                || is_call(at) && !(tolerance == Tolerance::All && can_push_by_hand(at))
                || index > first && (self.body.reach[index].is_any() || is_hard())
            {
                return None;
            } else if at.next_ip() >= end {
                return Some(first..index + 1);
            }
        }
        self.padding.has(self.body.end()..end).then_some(first..self.body.code.len())
    }

    fn cover(&mut self, run: Range<usize>, bytes: u64) {
        self.padding.take(self.body.end()..self.body.code[run.start].ip() + bytes);
        self.is_covered[run].fill(true);
    }

    fn add(&mut self, first: usize, entry: usize, trampoline: Option<u64>, is_guard: bool) {
        let [address, entry] = [first, entry].map(|index| self.body.code[index].ip() as u32);
        self.detours.push(Detour {
            address,
            entry,
            trampoline: trampoline.map(|at| at as u32),
            is_guard,
        });
    }

    fn try_long(&mut self, entry: usize, tolerance: Tolerance) -> Option<()> {
        let first = self.first_free(entry);
        self.cover(self.room(first, JUMP_BYTES, tolerance)?, JUMP_BYTES);
        self.add(first, entry, None, false);
        Some(())
    }

    fn try_short(&mut self, entry: usize, tolerance: Tolerance) -> Option<()> {
        let first = self.first_free(entry);
        let (run, end) = (
            self.room(first, SHORT_JUMP_BYTES, tolerance)?,
            self.body.code[first].ip() + SHORT_JUMP_BYTES,
        );
        // The trampoline could take the padding that the jump itself needs.
        (end <= self.body.end()).then_some(())?;
        self.is_covered[run.clone()].fill(true);
        let trampoline =
            self.padding.take_near(end).or_else(|| self.make_trampoline(first, end, tolerance));
        self.is_covered[run].fill(trampoline.is_some());
        self.add(first, entry, Some(trampoline?), false);
        Some(())
    }

    /// Covers instructions within the reach of a short jump that is at the index `near` and ends at `from`.
    fn make_trampoline(&mut self, near: usize, from: u64, tolerance: Tolerance) -> Option<u64> {
        let (code, reach) = (&self.body.code, &self.body.reach);
        let is_within = |&index: &usize| {
            (from.saturating_sub(128)..from + 127 - JUMP_BYTES).contains(&code[index].ip())
        };
        let hosts =
            (near..code.len()).take_while(is_within).chain((0..near).rev().take_while(is_within));
        let choice = |first: usize| {
            let is_dead = first > 0
                && !reach[first].is_any()
                && (self.is_covered[first - 1]
                    || ends_flow(&code[first - 1]) && is_padding(&code[first]));
            let is_hard = is_dead
                && tolerance == Tolerance::Interpretable
                && !is_padding(&code[first])
                && !can_interpret(&code[first]);
            let is_spoken_for = reach[first].is_entry
                || reach[first].is_target
                || first > 0 && code[first - 1].code() == Code::Endbr64;
            let bytes = if is_dead { JUMP_BYTES } else { 2 * JUMP_BYTES };
            let run =
                (!is_hard && !is_spoken_for).then(|| self.room(first, bytes, tolerance))??;
            (!self.is_reserved[run.clone()].contains(&true)).then_some((run, bytes))
        };
        let (run, bytes) = hosts.filter_map(choice).next()?;
        let first = run.start;
        self.cover(run, bytes);
        if bytes > JUMP_BYTES {
            self.add(first, first, None, true);
        }
        Some(self.body.code[first].ip() + bytes - JUMP_BYTES)
    }

    fn finish(mut self) -> Detours {
        self.detours.sort_unstable_by_key(|detour| detour.address);
        let mut covered = Vec::<Range<u32>>::new();
        for (at, _) in
            self.body.code.iter().zip(self.is_covered).filter(|(_, is_covered)| *is_covered)
        {
            let (start, end) = (at.ip() as u32, at.next_ip() as u32);
            match covered.last_mut().filter(|last| last.end == start) {
                Some(last) => last.end = end,
                None => covered.push(start..end),
            }
        }
        Detours { all: self.detours, covered }
    }
}

impl Detours {
    pub fn covers(&self, address: u64) -> bool {
        let next = self.covered.partition_point(|range| u64::from(range.end) <= address);
        self.covered.get(next).is_some_and(|range| u64::from(range.start) <= address)
    }

    /// Returns the addresses at which the original code cannot be entered, in order.
    pub fn unfit(&self) -> impl Iterator<Item = Range<u32>> {
        self.covered.iter().flat_map(|range| {
            let first = self.all.partition_point(|detour| detour.address < range.start);
            let detours = self.all[first..]
                .iter()
                .map(|detour| detour.address)
                .take_while(|&at| at < range.end);
            let ends = detours.chain([range.end]);
            ends.scan(range.start, |start, end| Some(std::mem::replace(start, end + 1)..end))
                .filter(|part| !part.is_empty())
        })
    }
}

/// The return address is pushed before the target is read, so that must not depend on the stack pointer.
fn can_push_by_hand(call: &Instruction) -> bool {
    ![call.memory_base(), call.op0_register()].contains(&Register::RSP)
}
