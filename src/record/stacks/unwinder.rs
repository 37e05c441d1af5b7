//! Walks a copied stack by `.eh_frame`.
//!
//! It follows every register and evaluates expressions, because signal frames, PLTs, ld.so's
//! resolver and realigned stacks need that. It never falls back on frame pointers: a guess could
//! name a wrong caller, where a cut stack is counted and reported.

use gimli::{
    CfaRule, Encoding, EvaluationResult, Location, Register, RegisterRule, UnwindContext,
    UnwindExpression, Value,
};
use rustc_hash::FxHashMap;

use super::events::Sample;
use crate::elf::Binary;

#[cfg(target_arch = "x86_64")]
mod machine {
    /// The kernel's bits for ax to ip, and r8 to r15.
    pub const SAMPLED_REGISTERS: u64 = 0xff_01ff;
    /// Where each DWARF register is among the sampled ones.
    pub const DWARF_ORDER: [usize; 16] = [0, 3, 2, 1, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16];
    pub const SAMPLED_PC: usize = 8;
    pub const SP: u16 = 7;
    pub const RETURN_ADDRESS: u16 = 16;
    /// What a call leaves on the stack.
    pub const PUSHED_BY_CALL: i64 = 8;
    pub const ADDRESS_BITS: u64 = u64::MAX;
}

#[cfg(target_arch = "aarch64")]
mod machine {
    /// The kernel's bits for x0 to x30, sp and pc.
    pub const SAMPLED_REGISTERS: u64 = (1 << 33) - 1;
    pub const DWARF_ORDER: std::ops::Range<usize> = 0..32;
    pub const SAMPLED_PC: usize = 32;
    pub const SP: u16 = 31;
    pub const RETURN_ADDRESS: u16 = 30;
    pub const PUSHED_BY_CALL: i64 = 0;
    /// The bits above hold a pointer's authentication code.
    pub const ADDRESS_BITS: u64 = (1 << 48) - 1;
}

pub use machine::SAMPLED_REGISTERS;
use machine::*;

/// A program's entry code has no caller, and often no unwind data to say so.
const ENTRY_CODE_BYTES: u64 = 128;
const MOST_EXPRESSION_STEPS: u32 = 100;

/// One frame's registers, and the stack that they point into.
#[derive(Clone)]
pub struct Cursor<'s> {
    pub pc: u64,
    /// Whether `pc` is an interrupted instruction and not a return address.
    pub is_interrupted: bool,
    registers: [Option<u64>; 32],
    stack: &'s [u8],
    stack_start: u64,
}

impl<'s> Cursor<'s> {
    pub fn new(sample: &'s Sample) -> Option<Self> {
        let mut registers = [None; 32];
        for (register, sampled) in registers.iter_mut().zip(DWARF_ORDER) {
            *register = sample.registers.get(sampled).copied();
        }
        let (pc, stack_start) = (*sample.registers.get(SAMPLED_PC)?, registers[usize::from(SP)]?);
        Some(Self { pc, is_interrupted: true, registers, stack: &sample.stack, stack_start })
    }

    fn register(&self, register: Register) -> Option<u64> {
        *self.registers.get(usize::from(register.0))?
    }

    fn read(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.stack_start)?).ok()?;
        Some(u64::from_ne_bytes(*self.stack.get(offset..)?.first_chunk()?))
    }
}

pub enum Step {
    /// The cursor is now at the caller.
    Caller,
    Outermost,
    /// There is a caller, but it cannot be found.
    Cut,
}

struct Rules {
    cfa: CfaRule<usize>,
    registers: Vec<(Register, RegisterRule<usize>)>,
    is_signal_frame: bool,
}

#[derive(Default)]
pub struct Unwinder {
    context: Box<UnwindContext<usize>>,
    known: FxHashMap<(usize, u64), Option<Rules>>,
}

impl Unwinder {
    /// Moves `cursor`, which is at `address` in `object`, to its caller. `key` names the object.
    pub fn step(&mut self, cursor: &mut Cursor, key: usize, object: &Binary, address: u64) -> Step {
        let rules = self
            .known
            .entry((key, address))
            .or_insert_with(|| rules_at(&mut self.context, object, address));
        let Some(rules) = rules else {
            let is_entry_code = address.wrapping_sub(object.file.header.e_entry) < ENTRY_CODE_BYTES;
            return if is_entry_code { Step::Outermost } else { Step::Cut };
        };
        if rules.registers.contains(&(Register(RETURN_ADDRESS), RegisterRule::Undefined)) {
            return Step::Outermost;
        }
        match caller(cursor, rules, object) {
            Some(Cursor { pc: 0, .. }) => Step::Outermost,
            Some(caller) => {
                *cursor = caller;
                Step::Caller
            }
            None => Step::Cut,
        }
    }
}

fn rules_at(context: &mut UnwindContext<usize>, object: &Binary, address: u64) -> Option<Rules> {
    let unwind = object.unwind();
    let Some(entry) = unwind.entry_at(address) else {
        // lld and mold give their stubs no unwind data, but a stub has done nothing to the stack.
        let pushed = (Register(RETURN_ADDRESS), RegisterRule::Offset(-PUSHED_BY_CALL));
        return object.code_map().is_in_stub(address).then(|| Rules {
            cfa: CfaRule::RegisterAndOffset { register: Register(SP), offset: PUSHED_BY_CALL },
            registers: Vec::from_iter((PUSHED_BY_CALL > 0).then_some(pushed)),
            is_signal_frame: false,
        });
    };
    let row =
        entry.unwind_info_for_address(&unwind.frames, &unwind.bases, context, address).ok()?;
    let registers = row.registers().cloned().collect();
    Some(Rules { cfa: row.cfa().clone(), registers, is_signal_frame: entry.is_signal_trampoline() })
}

fn caller<'s>(callee: &Cursor<'s>, rules: &Rules, object: &Binary) -> Option<Cursor<'s>> {
    let cfa = match rules.cfa {
        CfaRule::RegisterAndOffset { register, offset } => {
            callee.register(register)?.wrapping_add_signed(offset)
        }
        CfaRule::Expression(expression) => evaluate(callee, object, expression, None)?,
    };
    let mut caller = callee.clone();
    caller.registers[usize::from(SP)] = Some(cfa);
    for (register, rule) in &rules.registers {
        let value = match *rule {
            // An epilogue has popped it already, though the rule still names its old place.
            RegisterRule::Offset(offset)
                if cfa.wrapping_add_signed(offset) < callee.stack_start =>
            {
                callee.register(*register)
            }
            RegisterRule::Offset(offset) => callee.read(cfa.wrapping_add_signed(offset)),
            RegisterRule::ValOffset(offset) => Some(cfa.wrapping_add_signed(offset)),
            RegisterRule::Register(other) => callee.register(other),
            RegisterRule::SameValue => callee.register(*register),
            RegisterRule::Expression(place) => {
                evaluate(callee, object, place, Some(cfa)).and_then(|at| callee.read(at))
            }
            RegisterRule::ValExpression(value) => evaluate(callee, object, value, Some(cfa)),
            _ => None,
        };
        if let Some(slot) = caller.registers.get_mut(usize::from(register.0)) {
            *slot = value;
        }
    }
    caller.pc = caller.register(Register(RETURN_ADDRESS))? & ADDRESS_BITS;
    caller.is_interrupted = rules.is_signal_frame;
    // Only a leaf that keeps its return address in a register may leave the stack as it is.
    let (before, after) = (callee.register(Register(SP))?, caller.register(Register(SP))?);
    (after > before || rules.is_signal_frame || callee.is_interrupted && caller.pc != callee.pc)
        .then_some(caller)
}

fn evaluate(
    cursor: &Cursor,
    object: &Binary,
    expression: UnwindExpression<usize>,
    cfa: Option<u64>,
) -> Option<u64> {
    let encoding = Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
    let mut evaluation = expression.get(&object.unwind().frames).ok()?.evaluation(encoding);
    evaluation.set_max_iterations(MOST_EXPRESSION_STEPS);
    cfa.inspect(|&cfa| evaluation.set_initial_value(cfa));
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => break,
            // On x86-64 this column is the instruction pointer, which a PLT's rule depends on.
            EvaluationResult::RequiresRegister { register: Register(RETURN_ADDRESS), .. }
                if PUSHED_BY_CALL > 0 =>
            {
                evaluation.resume_with_register(Value::Generic(cursor.pc))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic(cursor.register(register)?))
            }
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(Value::Generic(cursor.read(address)?))
            }
            _ => return None,
        };
    }
    match evaluation.as_result().first()?.location {
        Location::Address { address } => Some(address),
        _ => None,
    }
}
