//! Interprets the x86-64 instructions that stubs are made of, and the plain integer ones that most
//! functions start with. That moves a thread out of a stub without single-stepping it.

use iced_x86::{
    Code, ConditionCode, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register,
};

use super::timing::{SYS_CLOCK_GETTIME, SYS_RT_SIGPROCMASK};
use crate::patch::cpu::{Cpu, Memory, Zeros};

const CARRY: u64 = 1;
const PARITY: u64 = 1 << 2;
const ADJUST: u64 = 1 << 4;
const ZERO: u64 = 1 << 6;
const SIGN: u64 = 1 << 7;
const OVERFLOW: u64 = 1 << 11;
const STATUS: u64 = CARRY | PARITY | ADJUST | ZERO | SIGN | OVERFLOW;
/// The DWARF number of each register, in the order of their encodings.
const DWARF: [usize; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

/// Whether a stub's copy of one of the program's instructions can be interpreted.
pub fn can_interpret(at: &Instruction) -> bool {
    // Other threads may watch any memory but the stack.
    let only_reads = matches!(
        at.mnemonic(),
        Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push | Mnemonic::Jmp | Mnemonic::Nop
    );
    let is_on_stack =
        at.mnemonic() == Mnemonic::Mov && matches!(at.memory_base(), Register::RSP | Register::RBP);
    // A stub makes a call of a push and a jump.
    at.mnemonic() == Mnemonic::Call
        || (at.op0_kind() != OpKind::Memory || only_reads || is_on_stack)
            && Step { at, cpu: Cpu::default(), memory: &mut Zeros }.run().is_some()
}

pub fn step(code: &[u8], cpu: &mut Cpu, memory: &mut dyn Memory) -> Option<()> {
    let at = Decoder::with_ip(64, code, cpu.pc, DecoderOptions::NONE).decode();
    let mut step = Step { at: &at, cpu: Cpu { pc: at.next_ip(), ..cpu.clone() }, memory };
    step.run()?;
    *cpu = step.cpu;
    Some(())
}

struct Step<'s> {
    at: &'s Instruction,
    cpu: Cpu,
    memory: &'s mut dyn Memory,
}

impl Step<'_> {
    fn run(&mut self) -> Option<()> {
        use Mnemonic::*;
        let at = self.at;
        if at.has_lock_prefix() {
            return None;
        }
        match at.mnemonic() {
            Nop | Pause | Endbr64 => {}
            Mov | Movzx => self.get(1).and_then(|value| self.set(0, value))?,
            Movsx | Movsxd => {
                self.get(1).and_then(|value| self.set(0, signed(value, self.size(1)) as u64))?
            }
            Lea => self.set(0, self.address(1, false)?)?,
            Push if at.stack_pointer_increment() == -8 => {
                let (value, top) = (self.get(0)?, self.register(Register::RSP)?.wrapping_sub(8));
                self.memory.store(top, 8, value)?;
                self.set_register(Register::RSP, top)?;
            }
            Pop if at.code() == Code::Pop_r64 => self.pop().and_then(|value| self.set(0, value))?,
            Ret if at.code() == Code::Retnq && !self.cpu.has_shadow_stack => {
                self.cpu.pc = self.pop()?
            }
            Jmp if at.is_jmp_short_or_near() => self.cpu.pc = at.near_branch_target(),
            Jmp if at.code() == Code::Jmp_rm64 => self.cpu.pc = self.get(0)?,
            Lahf => self.set_register(Register::AH, self.cpu.flags & STATUS & 0xff | 2)?,
            Sahf => self.set_flags(STATUS & 0xff, self.register(Register::AH)?),
            Add | Sub | Cmp | Inc | Dec | Neg | And | Or | Xor | Test => self.arithmetic()?,
            Shl | Shr | Sar => self.shift()?,
            Imul if at.op_count() > 1 => self.multiply()?,
            Cmpxchg if self.size(0) == 8 => {
                let (expected, found) = (self.register(Register::RAX)?, self.get(0)?);
                self.subtract(expected, found);
                match expected == found {
                    true => self.get(1).and_then(|value| self.set(0, value))?,
                    false => self.set_register(Register::RAX, found)?,
                }
            }
            Bsr if self.cpu.ticks.is_some() => self.set_highest_bit()?,
            Rdtsc => {
                let ticks = self.cpu.ticks?;
                self.set_register(Register::EAX, ticks)?;
                self.set_register(Register::EDX, ticks >> 32)?;
            }
            Syscall => self.syscall(self.cpu.ticks?)?,
            _ => self.conditional()?,
        }
        Some(())
    }

    /// Probes never pass 0, and read no flag afterwards.
    fn set_highest_bit(&mut self) -> Option<()> {
        let bit = self.get(1)?.checked_ilog2()?;
        self.set(0, bit.into())
    }

    /// A probe reads the clock, or asks whether it can read an argument.
    fn syscall(&mut self, nanoseconds: u64) -> Option<()> {
        const EFAULT: i64 = 14;
        let (number, pointer) =
            (self.register(Register::EAX)? as u32, self.register(Register::RSI)?);
        let result = match number {
            SYS_CLOCK_GETTIME => {
                self.memory.store(pointer, 8, nanoseconds / 1_000_000_000)?;
                self.memory.store(pointer + 8, 8, nanoseconds % 1_000_000_000).map(|()| 0)?
            }
            SYS_RT_SIGPROCMASK => -EFAULT,
            _ => return None,
        };
        self.set_register(Register::RAX, result as u64)
    }

    /// Runs `jcc`, `setcc` or `cmovcc`.
    fn conditional(&mut self) -> Option<()> {
        let number = (self.at.condition_code() as u8).checked_sub(ConditionCode::o as u8)?;
        let has = |flag| self.cpu.flags & flag != 0;
        let is_less = has(SIGN) != has(OVERFLOW);
        // The conditions come in pairs, of which the second is the opposite of the first.
        let conditions = [
            has(OVERFLOW),
            has(CARRY),
            has(ZERO),
            has(CARRY | ZERO),
            has(SIGN),
            has(PARITY),
            is_less,
            is_less || has(ZERO),
        ];
        let holds = conditions[usize::from(number / 2)] != (number % 2 == 1);
        match self.at.op_count() {
            _ if self.at.is_jcc_short_or_near() => {
                self.cpu.pc = if holds { self.at.near_branch_target() } else { self.cpu.pc }
            }
            1 if self.at.near_branch_target() == 0 => self.set(0, holds.into())?,
            2 => {
                let (kept, moved) = (self.get(0)?, self.get(1)?);
                self.set(0, if holds { moved } else { kept })?;
            }
            _ => return None,
        }
        Some(())
    }

    fn arithmetic(&mut self) -> Option<()> {
        use Mnemonic::*;
        let (mnemonic, carry, left) = (self.at.mnemonic(), self.cpu.flags, self.get(0)?);
        let right = if self.at.op_count() > 1 { self.get(1)? & mask(self.size(0)) } else { 1 };
        let result = match mnemonic {
            Add | Inc => {
                let sum = left.wrapping_add(right) & mask(self.size(0));
                self.set_status(sum, sum < left, (left ^ sum) & (right ^ sum), left ^ right ^ sum)
            }
            Sub | Cmp | Dec => self.subtract(left, right),
            Neg => self.subtract(0, left),
            And | Test => self.set_status(left & right, false, 0, 0),
            Or => self.set_status(left | right, false, 0, 0),
            _ => self.set_status(left ^ right, false, 0, 0),
        };
        if matches!(mnemonic, Inc | Dec) {
            self.set_flags(CARRY, carry);
        }
        if matches!(mnemonic, Cmp | Test) { Some(()) } else { self.set(0, result) }
    }

    fn subtract(&mut self, left: u64, right: u64) -> u64 {
        let difference = left.wrapping_sub(right) & mask(self.size(0));
        self.set_status(
            difference,
            left < right,
            (left ^ right) & (left ^ difference),
            left ^ right ^ difference,
        )
    }

    fn shift(&mut self) -> Option<()> {
        let size = Some(self.size(0)).filter(|&size| size >= 4)?;
        let (value, count) = (self.get(0)?, self.get(1)? as usize % (8 * size));
        if count == 0 {
            return self.set(0, value);
        }
        let (result, last_out) = match self.at.mnemonic() {
            Mnemonic::Shl => (value << count, value >> (8 * size - count)),
            Mnemonic::Shr => (value >> count, value >> (count - 1)),
            _ => ((signed(value, size) >> count) as u64, value >> (count - 1)),
        };
        let result = self.set_status(result & mask(size), last_out & 1 == 1, value ^ result, 0);
        self.set(0, result)
    }

    fn multiply(&mut self) -> Option<()> {
        let (size, first) = (self.size(0), self.at.op_count() - 2);
        let product = i128::from(signed(self.get(first)?, size))
            * i128::from(signed(self.get(first + 1)?, size));
        let is_too_large = product != signed(product as u64, size).into();
        let result = self.set_status(
            product as u64 & mask(size),
            is_too_large,
            if is_too_large { u64::MAX } else { 0 },
            0,
        );
        self.set(0, result)
    }

    /// The overflow flag is the sign of `overflows`, and the adjust flag is bit 4 of `carries`.
    fn set_status(&mut self, result: u64, carry: bool, overflows: u64, carries: u64) -> u64 {
        let is_negative = |value| signed(value, self.size(0)) < 0;
        let flags = [
            (CARRY, carry),
            (PARITY, (result as u8).count_ones().is_multiple_of(2)),
            (ADJUST, carries & ADJUST != 0),
            (ZERO, result == 0),
            (SIGN, is_negative(result)),
            (OVERFLOW, is_negative(overflows)),
        ];
        self.set_flags(STATUS, flags.iter().filter(|flag| flag.1).map(|flag| flag.0).sum());
        result
    }

    fn set_flags(&mut self, which: u64, values: u64) {
        self.cpu.flags = self.cpu.flags & !which | values & which;
    }

    fn pop(&mut self) -> Option<u64> {
        let top = self.register(Register::RSP)?;
        self.set_register(Register::RSP, top.wrapping_add(8))?;
        self.memory.load(top, 8)
    }

    fn size(&self, operand: u32) -> usize {
        match self.at.op_kind(operand) {
            OpKind::Register => self.at.op_register(operand).size(),
            _ => self.at.memory_size().size(),
        }
    }

    fn address(&self, operand: u32, with_segment: bool) -> Option<u64> {
        self.at.virtual_address(operand, 0, |register, _, _| match register {
            Register::FS if with_segment => Some(self.cpu.thread_pointer),
            Register::GS if with_segment => Some(self.cpu.gs_base),
            _ if register.is_segment_register() => Some(0),
            _ => self.register(register),
        })
    }

    fn get(&mut self, operand: u32) -> Option<u64> {
        match self.at.op_kind(operand) {
            OpKind::Register => self.register(self.at.op_register(operand)),
            OpKind::Memory => self.memory.load(self.address(operand, true)?, self.size(operand)),
            _ => self.at.try_immediate(operand).ok(),
        }
    }

    fn set(&mut self, operand: u32, value: u64) -> Option<()> {
        match self.at.op_kind(operand) {
            OpKind::Register => self.set_register(self.at.op_register(operand), value),
            _ => self.memory.store(
                self.address(operand, true)?,
                self.size(operand),
                value & mask(self.size(operand)),
            ),
        }
    }

    fn register(&self, register: Register) -> Option<u64> {
        let (index, shift) = place_of(register)?;
        Some(self.cpu.general[index] >> shift & mask(register.size()))
    }

    fn set_register(&mut self, register: Register, value: u64) -> Option<()> {
        let ((index, shift), size) = (place_of(register)?, register.size());
        // Writing 32 bits clears the upper half.
        let kept = if size >= 4 { 0 } else { self.cpu.general[index] & !(mask(size) << shift) };
        self.cpu.general[index] = kept | (value & mask(size)) << shift;
        Some(())
    }
}

/// Returns the index and the first bit of a general register, or of a part of one.
fn place_of(register: Register) -> Option<(usize, u32)> {
    let is_high_byte = (Register::AH..=Register::BH).contains(&register);
    register
        .is_gpr()
        .then(|| (DWARF[register.full_register().number()], if is_high_byte { 8 } else { 0 }))
}

fn mask(size: usize) -> u64 {
    u64::MAX >> (64 - 8 * size)
}

fn signed(value: u64, size: usize) -> i64 {
    ((value << (64 - 8 * size)) as i64) >> (64 - 8 * size)
}
