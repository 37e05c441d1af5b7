//! What planning must know of AArch64 instructions.

use std::ops::Range;

use super::encoding::{B, LINK, NOP, Register, SP};
use crate::elf::{
    Addressing, ElfFile, Target, Transfer, aarch64_addressing, aarch64_transfer, words,
};
use crate::patch::branch::{Branch, Kind};
use crate::patch::routing::IndirectJump;
use crate::patch::survey::{CodeReferences, FunctionFacts, Survey};

const BTI: u32 = 0xd503_241f;
const BTI_J: u32 = 0xd503_249f;
const PACIASP: u32 = 0xd503_233f;
const PACIBSP: u32 = 0xd503_237f;
/// An epilogue, or the reckoning of a case's address, is no longer than this.
const LOOK_BACK_BYTES: u64 = 128;

pub fn word_at(file: &ElfFile, address: u64) -> Option<u32> {
    words(file.bytes_in(address..address.saturating_add(4)), address).next().map(|(_, word)| word)
}

pub fn branch_of(word: u32, address: u64) -> Option<Branch> {
    let (kind, target) = match aarch64_transfer(word, address) {
        Transfer::Call(target) => (Kind::Call, target),
        Transfer::Jump(target @ Target::Direct(_)) if word & 0xfc00_0000 != B => {
            (Kind::Conditional, target)
        }
        Transfer::Jump(target) => (Kind::Jump, target),
        Transfer::Next => return None,
    };
    Some(Branch { end: address.wrapping_add(4), to: target, length: 4, kind, is_long: true })
}

/// The register of a `br` that authenticates nothing.
pub fn jump_register(word: u32) -> Option<Register> {
    (word & 0xffff_fc1f == 0xd61f_0000).then_some(Register(word >> 5 & 31))
}

/// Returns the `br` that goes where a `blr` does, if that can be had once the link register is set.
pub fn as_jump(call: u32) -> Option<u32> {
    Some(call & !(1 << 21))
        .filter(|&jump| jump_register(jump).is_some_and(|register| register != LINK))
}

pub fn is_call(word: u32) -> bool {
    branch_of(word, 0).is_some_and(|branch| branch.kind == Kind::Call)
}

/// Whether it is `bti`, which does nothing where no pointer has led to it.
pub fn is_mark(word: u32) -> bool {
    word & !0xc0 == BTI
}

/// With BTI, a call through a pointer must land on one of these.
pub fn is_landing_pad(word: u32) -> bool {
    is_mark(word) || word == PACIASP || word == PACIBSP
}

/// Whether a jump through a register may lead to it.
pub fn is_label(word: u32) -> bool {
    word & BTI_J == BTI_J && is_landing_pad(word)
}

pub fn is_return(word: u32) -> bool {
    word & 0xffff_f000 == 0xd65f_0000
}

/// `udf`, `svc`, `brk` and their like.
pub fn raises(word: u32) -> bool {
    word >> 16 == 0 || word >> 24 == 0xd4
}

pub fn is_system_call(word: u32) -> bool {
    word & 0xffe0_001f == super::encoding::SVC
}

/// The address that it loads from, if that is relative to its own.
pub fn literal(word: u32, address: u64) -> Option<u64> {
    let distance = i64::from((word << 8) as i32 >> 13) * 4;
    (word & 0x3b00_0000 == 0x1800_0000).then(|| address.wrapping_add_signed(distance))
}

/// Whether a stub can do what `word` does. A call's return address must stay what it is.
pub fn can_move(word: u32) -> bool {
    !is_call(word) && !raises(word) && literal(word, 0).is_none()
}

/// The pages that `adrp` has put into registers, in a walk through a function from start to end.
#[derive(Default)]
struct Pages {
    by_register: [Option<u64>; 32],
    /// A bit mask of the registers that `adrp` has set since the last branch.
    since_branch: u32,
}

impl Pages {
    /// Takes in the next instruction, and returns the address that it may complete.
    fn address_taken_by(&mut self, word: u32, address: u64) -> Option<u64> {
        let (target, source) = (word as usize & 31, word as usize >> 5 & 31);
        if branch_of(word, address).is_some() {
            self.since_branch = 0;
        }
        match aarch64_addressing(word, address)? {
            Addressing::Whole(whole) => Some(whole),
            Addressing::Page(page) => {
                self.by_register[target] = Some(page);
                self.since_branch |= 1 << target;
                None
            }
            Addressing::LowBits(low) => {
                let page = self.by_register[source];
                // Otherwise each later `add` to that register would seem to point into the page.
                if self.since_branch >> target & 1 == 1 {
                    self.by_register[target] = None;
                }
                Some(page? | low)
            }
        }
    }
}

pub fn function(
    file: &ElfFile,
    range: Range<u64>,
    references: &mut CodeReferences,
) -> FunctionFacts {
    let mut facts =
        FunctionFacts { is_decodable: range.start.is_multiple_of(4), ..FunctionFacts::default() };
    let mut pages = Pages::default();
    for (address, word) in words(file.bytes_in(range.clone()), range.start) {
        let branch = branch_of(word, address);
        // mold fills the room after a symbol without a size with zeros.
        if word != NOP && word != 0 {
            facts.falls_through = branch.is_none_or(|branch| branch.kind == Kind::Conditional)
                && !is_return(word)
                && (!raises(word) || is_system_call(word));
        }
        branch.into_iter().for_each(|branch| references.add_branch(branch, &range));
        // Code that reads itself holds data.
        facts.is_decodable &= literal(word, address).is_none_or(|data| !range.contains(&data));
        let taken = pages.address_taken_by(word, address);
        references.targets.extend(taken.filter(|&taken| file.is_code(taken)));
    }
    facts
}

/// For the indirect jump `word` at `address`, in the function at `start`.
pub fn classify_jump(survey: &Survey, start: u64, address: u64, word: u32) -> IndirectJump {
    let file = &survey.binary.file;
    let Some(register) = jump_register(word) else { return IndirectJump::Unknown };
    let is_switch = is_switch(file, start, address, register);
    survey.classify_jump(address, is_switch, || follows_epilogue(file, start, address))
}

/// The instructions that run straight into `address`, the nearest first.
fn before(file: &ElfFile, start: u64, address: u64) -> impl Iterator<Item = u32> {
    let bytes = file.bytes_in(start.max(address.saturating_sub(LOOK_BACK_BYTES))..address);
    let all = bytes.as_chunks().0.iter().rev().map(|&word| u32::from_le_bytes(word));
    all.take_while(|&word| {
        !is_return(word) && branch_of(word, 0).is_none_or(|at| at.kind == Kind::Conditional)
    })
}

/// Whether the jump through `register` at `address` adds an offset from a table to its target.
fn is_switch(file: &ElfFile, start: u64, address: u64, register: Register) -> bool {
    let last_use = before(file, start, address).take(8).find(|word| word & 31 == register.0);
    last_use.is_some_and(|word| word >> 24 == 0x8b)
}

/// Whether the code before `address` gives up a frame. clang before 15 does not put that in its
/// unwind data.
fn follows_epilogue(file: &ElfFile, start: u64, address: u64) -> bool {
    before(file, start, address).any(|word| {
        let (first, base, second) = (word & 31, word >> 5 & 31, word >> 10 & 31);
        let loads_pair = word & 0xfe40_0000 == 0xa840_0000;
        let pops = word & 0xffe0_0c00 == 0xf840_0400 || word & 0xffc0_0000 == 0xa8c0_0000;
        let adds = word >> 23 == 0x122 && first == SP.0;
        base == SP.0 && (adds || pops || loads_pair && [first, second].contains(&LINK.0))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADRP_X0: u32 = 0x9000_0000;
    const CBZ_X1: u32 = 0xb400_0041;

    fn add_to_x0(target: u32, number: u32) -> u32 {
        0x9100_0000 | number << 10 | target
    }

    fn taken(words: &[u32]) -> Vec<u64> {
        let mut pages = Pages::default();
        words.iter().filter_map(|&word| pages.address_taken_by(word, 0x5000)).collect()
    }

    #[test]
    fn a_page_lasts_until_its_register_is_surely_overwritten() {
        assert_eq!(taken(&[ADRP_X0, add_to_x0(0, 8), add_to_x0(0, 16)]), [0x5008]);
        assert_eq!(taken(&[ADRP_X0, add_to_x0(1, 8), add_to_x0(2, 16)]), [0x5008, 0x5010]);
        assert_eq!(taken(&[ADRP_X0, CBZ_X1, add_to_x0(0, 8), add_to_x0(0, 16)]), [0x5008, 0x5010]);
    }
}
