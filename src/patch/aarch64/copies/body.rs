//! A function's instructions with the ways into them, and whether they can run as a copy.

use std::ops::Range;

use crate::elf::{Addressing, Target, aarch64_addressing, words};
use crate::model::Skip;
use crate::patch::aarch64::decode::*;
use crate::patch::branch::{Branch, Kind};
use crate::patch::landing_pads::LandingPads;
use crate::patch::routing::IndirectJump;
use crate::patch::survey::{Role, Survey, within};

/// A compiler jumps to a case within this many instructions of taking its base address.
const LONGEST_DISPATCH: usize = 16;

pub struct Entrances {
    landing_pads: LandingPads,
    /// The targets of the branches between functions, sorted. An address that is merely taken gets no
    /// detour, since it may be that of data.
    targets: Vec<u64>,
}

impl Entrances {
    pub fn find(survey: &Survey) -> Self {
        let mut targets = Vec::new();
        for function in &survey.functions {
            let all =
                survey.branches[function.branches.clone()].iter().filter_map(Branch::direct_target);
            targets.extend(all.filter(|target| !function.range.contains(target)));
        }
        targets.sort_unstable();
        targets.dedup();
        Self { landing_pads: LandingPads::find(survey), targets }
    }
}

pub struct Body {
    start: u64,
    pub words: Vec<u32>,
    /// By instruction: whether a direct branch within the function leads to it.
    is_label: Vec<bool>,
    /// By instruction: whether control comes to the original there.
    pub is_entry: Vec<bool>,
    /// Whether its indirect jumps may stay within it.
    pub dispatches: bool,
}

impl Body {
    /// The error says why it cannot be copied.
    pub fn new(survey: &Survey, entrances: &Entrances, index: usize) -> Result<Self, Skip> {
        let (function, file) = (&survey.functions[index], &survey.binary.file);
        let start = function.range.start;
        let words = Vec::from_iter(
            words(file.bytes_in(function.range.clone()), start).map(|(_, word)| word),
        );
        if words.is_empty() || function.is_undecodable {
            return Err(Skip::Undecodable);
        } else if entrances.landing_pads.unreadable.contains(&index) {
            return Err(Skip::JumpedInto);
        }
        let none = vec![false; words.len()];
        let mut body =
            Self { start, words, is_label: none.clone(), is_entry: none, dispatches: false };
        body.mark_ways_in(survey, entrances)?;
        let jumps = Vec::from_iter((0..body.words.len()).filter(|&at| body.is_computed_jump(at)));
        let is_tail_call = |&at: &usize| {
            classify_jump(survey, start, body.address(at), body.words[at]) == IndirectJump::TailCall
        };
        let has_cases = survey.has_target_in(start + 4..body.end());
        body.dispatches = !jumps.is_empty() && (has_cases || !jumps.iter().all(is_tail_call));

        let bases = Vec::from_iter((0..body.words.len()).filter_map(|at| body.base_of_cases(at)));
        let can_translate =
            |&at: &usize| !body.dispatches || jump_register(body.words[at]).is_some();
        // The kernel restarts a system call wrongly if its thread is moved for a signal.
        let can_copy = |&word: &u32| !is_system_call(word) && literal(word, 0).is_none();
        if !within(&survey.taken, start + 1..body.end()).iter().all(|taken| bases.contains(taken)) {
            Err(Skip::Undecodable)
        } else if !body.words.iter().all(can_copy)
            || !jumps.iter().all(can_translate)
            || body.splits_exclusive_access()
        {
            Err(Skip::Unmovable)
        } else {
            let mut entries = (0..body.words.len()).filter(|&at| body.is_entry[at]);
            entries.try_for_each(|entry| body.check_detour(entry, function.role)).map(|()| body)
        }
    }

    fn mark_ways_in(&mut self, survey: &Survey, entrances: &Entrances) -> Result<(), Skip> {
        let range = self.start..self.end();
        let from_outside = within(&entrances.targets, range.clone())
            .iter()
            .chain(entrances.landing_pads.within(range));
        for &address in from_outside.chain([&{ self.start }]) {
            let entry = self.index_of(address).ok_or(Skip::JumpedInto)?;
            self.is_entry[entry] = true;
        }
        for branch in Vec::from_iter((0..self.words.len()).filter_map(|at| self.branch(at))) {
            let inner = branch.direct_target().and_then(|target| self.index_of(target));
            if branch.kind != Kind::Call {
                inner.into_iter().for_each(|label| self.is_label[label] = true);
            } else if branch
                .direct_target()
                .is_some_and(|target| !survey.binary.file.is_code(target))
            {
                // Data that looks like a call must not get a detour after it.
                return Err(Skip::Undecodable);
            } else {
                inner
                    .into_iter()
                    .chain(self.index_of(branch.end))
                    .for_each(|entry| self.is_entry[entry] = true);
            }
        }
        Ok(())
    }

    fn check_detour(&self, entry: usize, role: Role) -> Result<(), Skip> {
        let detour = self.detour(entry);
        let word = *self.words.get(detour).ok_or(Skip::TooShort)?;
        if detour > entry
            && (self.is_entry[detour] || is_label(word) || is_call(word) && self.is_label[detour])
        {
            return Err(Skip::JumpedInto);
        }
        let Some(call) = self.branch(detour).filter(|branch| branch.kind == Kind::Call) else {
            return Ok(());
        };
        // The call's block runs nothing in the copy, and its `bl` overwrites the link register first.
        let needs_link = entry == 0 && role == Role::Callable
            || call.to == Target::Computed && as_jump(word).is_none();
        if needs_link || detour > entry && !is_mark(self.words[entry]) {
            Err(Skip::Unmovable)
        } else {
            Ok(())
        }
    }

    /// If the instruction takes an address that is used only to jump relative to it, returns that.
    fn base_of_cases(&self, index: usize) -> Option<u64> {
        let Addressing::Whole(base) = aarch64_addressing(self.words[index], self.address(index))?
        else {
            return None;
        };
        let mut derived = 1_u32 << (self.words[index] & 31);
        for &word in self.words[index + 1..].iter().take(LONGEST_DISPATCH) {
            let uses_it = derived >> (word >> 5 & 31) & 1 == 1;
            let accesses_memory = word & 0x0a00_0000 == 0x0800_0000;
            if branch_of(word, 0).is_some() || uses_it && accesses_memory {
                return (uses_it && jump_register(word).is_some()).then_some(base);
            }
            derived |= u32::from(uses_it && word >> 24 == 0x8b) << (word & 31);
        }
        None
    }

    /// A probe between an exclusive load and its store could make that fail for ever.
    fn splits_exclusive_access(&self) -> bool {
        let is_open = |is_open, &word: &u32| match word & 0x3f80_0000 == 0x0800_0000
            && (word >> 21 & 1 == 0 || word >> 31 == 1)
        {
            true => word >> 22 & 1 == 1,
            false => is_open,
        };
        self.blocks().any(|block| self.words[block].iter().fold(false, is_open))
    }

    pub fn address(&self, index: usize) -> u64 {
        self.start + 4 * index as u64
    }

    pub fn end(&self) -> u64 {
        self.address(self.words.len())
    }

    pub fn index_of(&self, address: u64) -> Option<usize> {
        let is_instruction =
            (self.start..self.end()).contains(&address) && address.is_multiple_of(4);
        is_instruction.then(|| (address - self.start) as usize / 4)
    }

    pub fn branch(&self, index: usize) -> Option<Branch> {
        branch_of(self.words[index], self.address(index))
    }

    pub fn is_computed_jump(&self, index: usize) -> bool {
        self.branch(index)
            .is_some_and(|branch| branch.kind == Kind::Jump && branch.to == Target::Computed)
    }

    /// Whether anything leads to it but the instruction before it and indirect jumps.
    pub fn is_reached(&self, index: usize) -> bool {
        self.is_label[index] || self.is_entry[index]
    }

    /// Returns the instruction that an entry's detour replaces. A landing pad must stay.
    pub fn detour(&self, entry: usize) -> usize {
        entry + usize::from(is_landing_pad(self.words[entry]))
    }

    /// Whether the call at the end of `block` is its detour too.
    pub fn is_counted_in_call(&self, block: &Range<usize>) -> bool {
        self.is_entry[block.start]
            && self.detour(block.start) == block.end - 1
            && is_call(self.words[block.end - 1])
    }

    /// Returns the basic blocks. A call ends one, since it may never return.
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let ends_block = |word| branch_of(word, 0).is_some() || is_return(word) || raises(word);
        let is_leader = move |&at: &usize| self.is_reached(at) || ends_block(self.words[at - 1]);
        let ends = (1..self.words.len()).filter(is_leader).chain([self.words.len()]);
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end))
    }
}
