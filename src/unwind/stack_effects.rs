//! What x86-64 code does to its stack, for where unwind data cannot tell.
//!
//! Code leaves the stack the same way whichever path it takes. So any one path from an instruction
//! to a return shows where the return address is, and how the saved registers come back.

use std::collections::VecDeque;

use iced_x86::{
    Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use rustc_hash::FxHashMap;

use crate::elf::Binary;

const MAX_INSTRUCTIONS: usize = 50_000;
/// The registers are in the order of their numbers in DWARF.
const REGISTERS: [Register; 16] = {
    use Register::*;
    [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15]
};
const RBP: usize = 6;
const RSP: usize = 7;
/// A bit for each register that a call may change.
const CALLER_SAVED: u16 = 0b1111_0011_0111;

type Values = [Option<u64>; 32];

/// A register's value plus an offset.
#[derive(Clone, Copy)]
struct Sum(usize, i64);

#[derive(Clone, Copy)]
enum Effect {
    Set(usize, Sum),
    Mask(usize, u64),
    Load(usize, Sum),
    Store(Option<usize>, Sum),
    /// A bit for each register whose value is no longer known.
    Forget(u16),
}

/// The effects of one path through the code.
pub struct Effects(Vec<Effect>);

impl Effects {
    /// Returns the effects from `start` until the return address is on top of the stack.
    pub fn until_return(binary: &Binary, start: u64) -> Option<Self> {
        let has_unwind_data = |address| binary.unwind().entry_at(address);
        let leaves = |instruction: &Instruction| {
            let is_tail_call = || {
                let target = instruction.near_branch_target();
                binary.code_map().is_in_stub(target)
                    || has_unwind_data(target).is_some_and(|at| at.initial_address() == target)
            };
            instruction.code() == Code::Retnq
                || instruction.flow_control() == FlowControl::UnconditionalBranch && is_tail_call()
        };
        Self::of_path(binary, start, leaves, |address| has_unwind_data(address).is_none())
    }

    /// A call may never return, so the path with the fewest is taken.
    fn of_path(
        binary: &Binary,
        start: u64,
        is_goal: impl Fn(&Instruction) -> bool,
        is_inside: impl Fn(u64) -> bool,
    ) -> Option<Self> {
        let code = binary.machine_code()?;
        let mut came_from = FxHashMap::default();
        let mut pending = VecDeque::from([(start, None::<Instruction>)]);
        while let Some((address, previous)) = pending.pop_front() {
            if came_from.len() > MAX_INSTRUCTIONS {
                return None;
            }
            if came_from.contains_key(&address) || !is_inside(address) {
                continue;
            }
            let Some(instruction) = code.x86_at(address) else { continue };
            // What follows a call that does not return is padding, or the next function.
            let is_gap = matches!(instruction.mnemonic(), Mnemonic::Endbr64)
                || instruction.mnemonic() == Mnemonic::Nop && instruction.len() > 1;
            if is_gap && previous.is_some_and(|at| at.mnemonic() == Mnemonic::Call) {
                continue;
            }
            came_from.insert(address, previous);
            if is_goal(&instruction) {
                let path = std::iter::successors(previous, |at| came_from[&at.ip()]);
                return Some(Self::of(Vec::from_iter(path).iter().rev()));
            }
            let onward = (instruction.next_ip(), Some(instruction));
            let away = (instruction.near_branch_target(), Some(instruction));
            match instruction.flow_control() {
                FlowControl::Next => pending.push_front(onward),
                FlowControl::Call | FlowControl::IndirectCall => pending.push_back(onward),
                FlowControl::UnconditionalBranch => pending.push_front(away),
                FlowControl::ConditionalBranch => {
                    // Returns are mostly further on, so that way is tried first.
                    let ways = if away.0 > onward.0 { [onward, away] } else { [away, onward] };
                    ways.into_iter().for_each(|way| pending.push_front(way));
                }
                _ => {}
            }
        }
        None
    }

    fn of<'i>(path: impl Iterator<Item = &'i Instruction>) -> Self {
        let (mut effects, mut factory) = (Vec::new(), InstructionInfoFactory::new());
        for instruction in path {
            match (understood(instruction), effects.last_mut()) {
                (Some(known), _) => effects.extend(known),
                (None, Some(Effect::Forget(all))) => *all |= written(instruction, &mut factory),
                (None, _) => effects.push(Effect::Forget(written(instruction, &mut factory))),
            }
        }
        Self(effects)
    }

    pub fn apply(&self, mut values: Values, read: impl Fn(u64) -> Option<u64>) -> Values {
        let mut stored = FxHashMap::default();
        for &effect in &self.0 {
            let sum = |Sum(base, offset)| Some(values[base]?.wrapping_add_signed(offset));
            match effect {
                Effect::Set(to, from) => values[to] = sum(from),
                Effect::Mask(to, mask) => values[to] = values[to].map(|value| value & mask),
                Effect::Load(to, from) => {
                    values[to] = sum(from).and_then(|at| *stored.entry(at).or_insert(read(at)));
                }
                Effect::Store(from, to) => {
                    stored.extend(sum(to).map(|at| (at, from.and_then(|from| values[from]))));
                }
                Effect::Forget(all) => {
                    (0..16).filter(|at| all >> at & 1 == 1).for_each(|at| values[at] = None);
                }
            }
        }
        values
    }
}

/// How far the stack pointer is below the frame pointer at the instruction that holds `address`.
/// `None` if the function's frame has no fixed size.
pub fn below_frame_pointer(binary: &Binary, address: u64) -> Option<u64> {
    let function = binary.unwind().entry_at(address)?;
    let (code, start) = (binary.machine_code()?, function.initial_address());
    let all = std::iter::successors(code.x86_at(start), |at| code.x86_at(at.next_ip()));
    let resizes = |at: Instruction| {
        at.op0_register() == Register::RSP
            && (at.mnemonic() == Mnemonic::And
                || at.mnemonic() == Mnemonic::Sub && at.op1_kind() == OpKind::Register)
    };
    if all.take_while(|at| function.contains(at.ip())).any(resizes) {
        return None;
    }
    let is_there = |at: &Instruction| (at.ip()..at.next_ip()).contains(&address);
    let effects = Effects::of_path(binary, start, is_there, |at| function.contains(at))?;
    let mut values = [None; 32];
    values[RSP] = Some(1 << 40);
    let values = effects.apply(values, |_| None);
    values[RBP]?.checked_sub(values[RSP]?)
}

fn number(register: Register) -> Option<usize> {
    REGISTERS.iter().position(|&known| known == register)
}

/// The effects of the instructions that prologues and epilogues are made of.
fn understood(at: &Instruction) -> Option<Vec<Effect>> {
    use Effect::*;
    let (first, second) = (number(at.op0_register()), number(at.op1_register()));
    let memory = || {
        let is_plain = at.memory_index() == Register::None && !at.has_segment_prefix();
        let base = number(at.memory_base()).filter(|_| is_plain)?;
        Some(Sum(base, at.memory_displacement64() as i64))
    };
    let immediate = || at.try_immediate(1).ok().map(|value| value as i64);
    let (top, move_top) = (Sum(RSP, 0), |by| Set(RSP, Sum(RSP, by)));
    Some(match at.mnemonic() {
        Mnemonic::Call => vec![Forget(CALLER_SAVED)],
        Mnemonic::Push | Mnemonic::Pushfq => vec![Store(first, Sum(RSP, -8)), move_top(-8)],
        Mnemonic::Pop => vec![Load(first.filter(|&to| to != RSP)?, top), move_top(8)],
        Mnemonic::Popfq => vec![move_top(8)],
        Mnemonic::Leave => vec![Set(RSP, Sum(RBP, 0)), Load(RBP, top), move_top(8)],
        Mnemonic::Add => vec![Set(first?, Sum(first?, immediate()?))],
        Mnemonic::Sub => vec![Set(first?, Sum(first?, immediate()?.wrapping_neg()))],
        Mnemonic::And => vec![Mask(first?, immediate()? as u64)],
        Mnemonic::Lea => vec![Set(first?, memory()?)],
        Mnemonic::Mov => vec![match (at.op0_kind(), at.op1_kind()) {
            (OpKind::Memory, _) => Store(second, memory()?),
            (_, OpKind::Memory) => Load(first?, memory()?),
            _ => Set(first?, Sum(second?, 0)),
        }],
        _ => return None,
    })
}

/// A bit for each register that `instruction` may write to.
fn written(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> u16 {
    let used = factory.info(instruction).used_registers().iter();
    let changed = used.filter(|at| !matches!(at.access(), OpAccess::Read | OpAccess::CondRead));
    changed.filter_map(|at| number(at.register().full_register())).fold(0, |all, at| all | 1 << at)
}
