//! Writes a function's copy, with the stubs that only the copy uses.

use std::ops::Range;

use super::body::Body;
use crate::elf::{Addressing, aarch64_addressing};
use crate::model::{CopiedFunction, STUB_FRAME_BYTES};
use crate::patch::aarch64::assembling::branch_to_stub;
use crate::patch::aarch64::decode::{as_jump, jump_register, word_at};
use crate::patch::aarch64::encoding::*;
use crate::patch::aarch64::stubs::{Writer, call};
use crate::patch::branch::{Branch, Kind};
use crate::patch::counters::Probe;
use crate::patch::routing::Route;
use crate::patch::survey::Role;

/// `tbz` reaches 32 KiB, and no instruction's copy has more than 160 bytes with its probes.
const MAX_WORDS_IN_REACH: usize = 200;
const LONGEST_PLT_STUB: u64 = 24;

struct Copier<'c, 's, 'a> {
    writer: &'c mut Writer<'s, 'a>,
    index: usize,
    body: &'c Body,
    /// For each instruction: the offset of its block's probe if it starts one, or else its own.
    labels: Vec<u32>,
    /// For each instruction: the offset of its own copy.
    offsets: Vec<u32>,
    /// The branches that wait for a label, each with an instruction's index.
    forward: Vec<(u32, usize)>,
    /// The positions of the branches to the stubs of tail calls, each with an instruction's index.
    tail_calls: Vec<(u32, usize, Route)>,
    /// The offset of the landing for the second instruction, and that of its counter.
    first_landing: (u32, u32),
}

impl Writer<'_, '_> {
    pub fn write_copy(&mut self, index: usize, body: &Body) {
        let (labels, offsets) = (vec![0; body.words.len()], vec![0; body.words.len()]);
        let (forward, tail_calls, first_landing) = Default::default();
        let mut copier = Copier {
            writer: self,
            index,
            body,
            labels,
            offsets,
            forward,
            tail_calls,
            first_landing,
        };
        let landings = copier.write_landings();
        let start = copier.writer.code.here();
        copier.write_blocks();
        let function =
            CopiedFunction::new(body.address(0)..body.end(), start..copier.writer.code.here());
        copier
            .writer
            .code
            .copies
            .functions
            .push(CopiedFunction { landings: landings.clone(), ..function });
        for (landing, &offset) in landings.step_by(8).zip(&copier.offsets[1..]) {
            copier.writer.code.bind_branch(landing + 4, offset);
        }
        copier.write_stubs();
        self.labels[index] = start;
    }
}

impl Copier<'_, '_, '_> {
    /// Returns a probe for the instructions of a block from `first` on.
    fn probe(&self, first: usize, block: &Range<usize>) -> Probe {
        let mut probe = Probe::of_block(self.body.address(first)..self.body.address(block.end));
        let branch =
            self.body.branch(block.end - 1).filter(|branch| branch.kind != Kind::Conditional);
        let binary = self.writer.survey.binary;
        if let Some(stub) =
            branch.and_then(|at| at.direct_target()).filter(|&at| binary.code_map().is_in_stub(at))
        {
            let is_last = |offset: &u64| {
                word_at(&binary.file, stub + offset - 4).and_then(jump_register).is_some()
            };
            let bytes = (4..=LONGEST_PLT_STUB).step_by(4).find(is_last).unwrap_or(0);
            (probe.stub, probe.stub_bytes) = (stub as u32, bytes as u8);
        }
        probe
    }

    fn count(&mut self, probe: Probe) {
        let (counter, routine) =
            (self.writer.counters.add_probe(probe), self.writer.routines.increment);
        self.writer.code.in_frame(|code| call(code, routine, counter));
    }

    /// Any instruction but the first may be the target of an indirect jump. So each gets a counter for
    /// the rest of its block, and a landing of the same size that closes the jump's frame.
    fn write_landings(&mut self) -> Range<u32> {
        let start = self.writer.code.here();
        self.first_landing = (start, self.writer.counters.end() as u32);
        for block in self.body.blocks().filter(|_| self.body.dispatches) {
            for index in block.clone().filter(|&index| index > 0) {
                let probe = match self.body.is_counted_in_call(&block) {
                    true => Probe::of_block(0..0),
                    false => self.probe(index, &block),
                };
                self.writer.counters.add_probe(probe);
                let (code, landing) = (&mut self.writer.code, start + 8 * (index as u32 - 1));
                code.number(pop_pair([X16, LINK], STUB_FRAME_BYTES as i32))
                    .frames
                    .push(landing..landing + 4);
                code.map_to_original(self.body.address(index), 4).number(B);
            }
        }
        start..self.writer.code.here()
    }

    fn write_blocks(&mut self) {
        let (body, mut follows_conditional) = (self.body, false);
        for block in body.blocks() {
            let (address, mut probe) = (body.address(block.start), self.probe(block.start, &block));
            match follows_conditional {
                true if body.is_reached(block.start) => {
                    self.count(Probe::of_fall_through(address, 4))
                }
                true => probe.branch_bytes = 4,
                false => {}
            }
            follows_conditional =
                body.branch(block.end - 1).is_some_and(|at| at.kind == Kind::Conditional);
            let start = self.writer.code.here();
            self.writer.code.copies.leaders.push(address as u32);
            if body.is_counted_in_call(&block) {
                self.offsets[block.clone()].fill(start);
                self.writer.code.branch_from_probe(body.address(block.end - 1));
            } else {
                self.count(probe);
                block.clone().for_each(|index| self.write_instruction(index));
            }
            self.labels[block.clone()].copy_from_slice(&self.offsets[block.clone()]);
            self.labels[block.start] = start;
        }
        if follows_conditional {
            self.count(Probe::of_fall_through(body.end(), 4));
        }
        self.writer.code.branch_to_object(body.end());
        for (position, target) in self.forward.drain(..) {
            self.writer.code.bind_branch(position, self.labels[target]);
        }
    }

    fn write_instruction(&mut self, index: usize) {
        let (address, word, code) =
            (self.body.address(index), self.body.words[index], &mut self.writer.code);
        self.offsets[index] = code.here();
        let register = Register(word & 31);
        match (self.body.branch(index), aarch64_addressing(word, address)) {
            (Some(Branch { kind: Kind::Call, .. }), _) => {
                code.copies.calls.push(address as u32);
                code.branch_to_object(address);
            }
            (Some(jump), _) => self.write_jump(index, &jump),
            (_, Some(Addressing::Page(page))) => {
                _ = code.map_to_original(address, 4).page_of_object(register, page)
            }
            (_, Some(Addressing::Whole(whole))) if register != ZERO => {
                code.map_to_original(address, 4).page_of_object(register, whole);
                code.number(add_number(register, register, whole as u32 & 0xfff));
            }
            _ => _ = code.map_to_original(address, 4).number(word),
        }
    }

    fn write_jump(&mut self, index: usize, jump: &Branch) {
        let (address, word) = (jump.start(), self.body.words[index]);
        if let Some(register) = jump_register(word).filter(|_| self.body.dispatches) {
            self.write_translation(register);
        }
        let inner = jump.direct_target().and_then(|target| self.body.index_of(target));
        let route = if inner.is_some() { None } else { self.writer.route(self.index, jump, word) };
        let code = self.writer.code.map_to_original(address, 4);
        if let (Kind::Conditional, Some(target)) = (jump.kind, jump.direct_target()) {
            let without_distance = shifted(word, address.wrapping_sub(target) as i64);
            if let Some(label) = inner.filter(|_| self.body.words.len() <= MAX_WORDS_IN_REACH) {
                return self.forward.push((code.forward_branch(without_distance), label));
            }
            code.words(&[shifted(without_distance, 8), shifted(B, 8)]);
        }
        match (inner, route, jump.direct_target()) {
            (Some(label), ..) => self.forward.push((code.forward_branch(B), label)),
            (_, Some(route), _) => self.tail_calls.push((code.forward_branch(B), index, route)),
            (_, _, Some(target)) => code.branch_from_probe(target),
            _ => _ = code.number(word),
        }
    }

    /// Makes a jump through `register` go to its target's landing. If that has none, it falls through.
    fn write_translation(&mut self, register: Register) {
        let (first, (landing, counter)) = (self.body.address(1), self.first_landing);
        let (bytes, increment) = ((self.body.end() - first) as u32, self.writer.routines.increment);
        self.writer.code.in_frame(|code| {
            code.number(copy(X16, register)).page_of_object(LINK, first);
            code.words(&[add_number(LINK, LINK, first as u32 & 0xfff), subtract(X16, X16, LINK)]);
            let is_far = code.number(shift_right(LINK, X16, 32)).forward_branch(if_not_zero(LINK));
            let is_misaligned =
                code.number(add(LINK, ZERO, X16, 62)).forward_branch(if_not_zero(LINK));
            code.words(&set_32(LINK, bytes))
                .words(&[subtract(LINK, X16, LINK), shift_right(LINK, LINK, 63)]);
            let is_beyond = code.forward_branch(if_zero(LINK));
            code.words(&set_32(LINK, counter))
                .number(add(X16, LINK, X16, 1))
                .word_to_stub(BL, increment);
            code.address_of_stub(LINK, i64::from(landing) - i64::from(counter));
            code.words(&[add(LINK, LINK, X16, 0), jump(LINK)]);
            for position in [is_far, is_misaligned, is_beyond] {
                code.bind_branch_here(position);
            }
        });
    }

    fn write_stubs(&mut self) {
        let body = self.body;
        for (position, index, route) in std::mem::take(&mut self.tail_calls) {
            let jump = Branch { kind: Kind::Jump, ..body.branch(index).expect("it is a branch") };
            self.writer.code.bind_branch_here(position);
            self.writer.relocate_branch(Some(route), &jump, body.words[index]);
        }
        for block in body.blocks() {
            if body.is_entry[block.start] {
                self.write_detour(&block);
            }
            let Some(branch) = body.branch(block.end - 1).filter(|at| at.kind == Kind::Call) else {
                continue;
            };
            let word = body.words[block.end - 1];
            let route = self.writer.route(self.index, &branch, word);
            if route.is_some() || body.is_counted_in_call(&block) {
                self.writer.redirect_here(branch.start(), BL);
                if body.is_counted_in_call(&block) {
                    self.count(self.probe(block.start, &block));
                }
                self.writer.relocate_branch(route, &branch, as_jump(word).unwrap_or(word));
            }
        }
    }

    fn write_detour(&mut self, block: &Range<usize>) {
        let (entry, detour) = (block.start, self.body.detour(block.start));
        let addresses = (entry..=detour).map(|index| self.body.address(index) as u32);
        self.writer.code.copies.entries.extend(addresses);
        if self.body.is_counted_in_call(block) {
            return;
        }
        let (start, address) = (self.writer.code.here(), self.body.address(detour));
        if entry == 0 && self.writer.survey.functions[self.index].role == Role::Callable {
            self.writer.count_entry(self.index);
            self.writer.outcomes[self.index].entry = Some(address);
        }
        // The landing pad has run in place, and may have signed the return address.
        if detour > entry {
            self.count(self.probe(entry, block));
        }
        let code = &mut self.writer.code;
        let has_stub = code.here() > start;
        if has_stub {
            code.word_to_stub(B, self.labels[detour]);
        }
        code.edits.push(branch_to_stub(
            B,
            address,
            if has_stub { start } else { self.labels[detour] },
        ));
    }
}
