//! Walks a copied stack by `.eh_frame`, or where that has nothing by `.debug_frame`.
//!
//! It follows every register and evaluates expressions, because signal frames, PLTs, ld.so's
//! resolver and realigned stacks need that. Without unwind data it follows the code to its return.
//! In a file it never falls back on frame pointers: a guess could name a wrong caller, where a truncated
//! stack is counted and reported.

use gimli::{
    AArch64, CfaRule, Encoding, EvaluationResult, Expression, Location, Reader, Register,
    RegisterRule, UnwindContext, UnwindExpression, Value, X86_64,
};
use rustc_hash::FxHashMap;

use super::FileId;
use super::events::{Registers, Snapshot};
use super::stack_effects::{self, Effects};
use crate::elf::Architecture;
use crate::elf::{Binary, Target, Transfer};
use crate::model::{RED_ZONE_BYTES, STUB_FRAME_BYTES, gadget};
use crate::scripts::NativeFrame;

/// A program's entry code has no caller, and often no unwind data to say so.
const ENTRY_CODE_BYTES: u64 = 128;
const MAX_EXPRESSION_STEPS: u32 = 100;

/// One frame's registers, and the stack that they point into.
#[derive(Clone)]
pub struct Cursor<'s> {
    registers: Registers,
    /// Whether the program counter is at an interrupted instruction and not a return address.
    pub is_interrupted: bool,
    stack: &'s [u8],
    pub stack_start: u64,
}

impl<'s> Cursor<'s> {
    pub fn new(snapshot: &'s Snapshot) -> Option<Self> {
        let registers = snapshot.registers.clone()?;
        let stack_start = registers.values[usize::from(registers.architecture.stack_pointer().0)]?;
        Some(Self { registers, is_interrupted: true, stack: &snapshot.stack, stack_start })
    }

    pub fn pc(&self) -> u64 {
        self.registers.pc
    }

    /// Returns an address within the instruction that this frame is at. A call can be a function's last.
    pub fn instruction(&self) -> u64 {
        self.pc().wrapping_sub(u64::from(!self.is_interrupted))
    }

    pub fn frame(&self) -> NativeFrame {
        let stack_pointer = self.register(self.architecture().stack_pointer()).unwrap_or(0);
        NativeFrame {
            instruction: self.instruction(),
            stack_pointer,
            registers: self.registers.values,
        }
    }

    pub fn move_to(&mut self, pc: u64) {
        self.registers.pc = pc;
    }

    /// Returns as x86-64's `ret` does.
    pub fn pop_return_address(&mut self) -> Option<()> {
        let top = self.register(X86_64::RSP)?;
        (self.registers.pc, self.is_interrupted) = (self.read(top)?, false);
        self.set_register(X86_64::RSP, top.checked_add(8));
        Some(())
    }

    pub fn link(&self) -> Option<u64> {
        self.register(AArch64::X30).filter(|_| self.architecture() == Architecture::Aarch64)
    }

    /// Returns as AArch64's `ret` does.
    pub fn follow_link(&mut self) -> Option<()> {
        self.registers.pc = Architecture::Aarch64.plain_address(self.register(AArch64::X30)?);
        self.is_interrupted = false;
        Some(())
    }

    pub fn pop_stub_frame(&mut self) -> Option<()> {
        let stack_pointer = self.architecture().stack_pointer();
        let (top, mut bytes) = (self.register(stack_pointer)?, RED_ZONE_BYTES);
        if self.architecture() == Architecture::Aarch64 {
            self.set_register(AArch64::X30, self.read(top.checked_add(8)?));
            bytes = STUB_FRAME_BYTES;
        }
        self.set_register(stack_pointer, top.checked_add(bytes));
        Some(())
    }

    /// Moves from a system call that the thread makes for soprof to the one that the program made.
    pub fn pop_gadget_frame(&mut self) -> Option<()> {
        let stack_pointer = self.architecture().stack_pointer();
        let top = self.register(stack_pointer)?;
        self.move_to(self.read(top.checked_add(gadget::RETURN_ADDRESS)?)?);
        self.set_register(stack_pointer, top.checked_add(gadget::FRAME_BYTES));
        Some(())
    }

    pub fn architecture(&self) -> Architecture {
        self.registers.architecture
    }

    pub fn top_of_stack(&self) -> Option<u64> {
        self.read(self.register(self.architecture().stack_pointer())?)
    }

    pub fn register(&self, register: Register) -> Option<u64> {
        *self.registers.values.get(usize::from(register.0))?
    }

    pub fn set_register(&mut self, register: Register, value: Option<u64>) {
        if let Some(slot) = self.registers.values.get_mut(usize::from(register.0)) {
            *slot = value;
        }
    }

    pub fn read(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.stack_start)?).ok()?;
        Some(u64::from_le_bytes(*self.stack.get(offset..)?.first_chunk()?))
    }
}

pub enum Unwound {
    /// The cursor is now at the caller.
    Caller,
    /// The cursor is at a caller that was found from the code alone. That holds if its address
    /// follows a call, and unwind data goes on from there.
    LikelyCaller,
    Outermost,
    /// There is a caller, but it cannot be found.
    Truncated,
}

struct Rules {
    cfa: CfaRule<usize>,
    registers: Vec<(Register, RegisterRule<usize>)>,
    is_signal_frame: bool,
    /// Which section its expressions lie in.
    is_from_debug_frame: bool,
}

#[derive(Default)]
pub struct Unwinder {
    context: Box<UnwindContext<usize>>,
    known: FxHashMap<(FileId, u64), Option<Rules>>,
    coroutine_bases: FxHashMap<(FileId, u64), bool>,
    start_routines: FxHashMap<(FileId, u64), bool>,
    paths_to_return: FxHashMap<(FileId, u64), Option<Effects>>,
    frame_sizes: FxHashMap<(FileId, u64), Option<u64>>,
}

impl Unwinder {
    /// Whether `address` is a function's entry that no call comes before. `makecontext` puts such
    /// an address at the bottom of a coroutine's stack, for its body to return to.
    pub fn is_coroutine_base(&mut self, file: FileId, binary: &Binary, address: u64) -> bool {
        *self.coroutine_bases.entry((file, address)).or_insert_with(|| {
            let unwind = binary.unwind();
            let is_entry = unwind.entry_at(address).is_some_and(|entry| {
                entry.initial_address() == address && !entry.is_signal_trampoline()
            });
            let Some(machine) = binary.machine_code().filter(|_| is_entry) else { return false };
            let Some(before) = unwind.entry_at(address.wrapping_sub(1)) else {
                return machine.apparent_call(address).is_none();
            };
            let mut ends_in_call = false;
            machine.decode(before.initial_address()..address, |instruction| {
                ends_in_call = matches!(instruction.transfer, Transfer::Call(_));
            });
            !ends_in_call
        })
    }

    fn rules(&mut self, file: FileId, binary: &Binary, address: u64) -> Option<&Rules> {
        let find = || rules_at(&mut self.context, Architecture::of(&binary.file)?, binary, address);
        self.known.entry((file, address)).or_insert_with(find).as_ref()
    }

    pub fn lacks_rules(&mut self, file: FileId, binary: &Binary, address: u64) -> bool {
        self.rules(file, binary, address).is_none()
    }

    /// Whether unwind data shows that the frame pointer is not this function's at `address`.
    pub fn lacks_frame(&mut self, file: FileId, binary: &Binary, address: u64) -> bool {
        let is_x86 = Architecture::of(&binary.file) == Some(Architecture::X86_64);
        self.rules(file, binary, address).is_some_and(|rules| match rules.cfa {
            _ if rules.is_signal_frame => true,
            CfaRule::RegisterAndOffset { register, .. } if is_x86 => register != X86_64::RBP,
            CfaRule::Expression(_) if is_x86 => binary.code_map().is_in_stub(address),
            _ => rules.registers.iter().all(|(register, _)| *register != AArch64::X29),
        })
    }

    /// Moves `cursor`, which is at `address` in `binary`, to its caller.
    pub fn step(
        &mut self,
        cursor: &mut Cursor,
        file: FileId,
        binary: &Binary,
        address: u64,
    ) -> Unwound {
        let architecture = cursor.registers.architecture;
        if Architecture::of(&binary.file) != Some(architecture) {
            return Unwound::Truncated;
        }
        let rules = (self.known.entry((file, address)))
            .or_insert_with(|| rules_at(&mut self.context, architecture, binary, address));
        let Some(rules) = rules else {
            let is_entry_code = address.wrapping_sub(binary.file.header.e_entry) < ENTRY_CODE_BYTES;
            let mut is_base = || {
                *self
                    .start_routines
                    .entry((file, address))
                    .or_insert_with(|| exits_after(binary, address))
            };
            if is_entry_code || !cursor.is_interrupted && is_base() {
                return Unwound::Outermost;
            }
            if architecture == Architecture::Aarch64 {
                return unwind_leaf(cursor, binary, address);
            }
            let path = self.paths_to_return.entry((file, address));
            return unwind_by_path(
                path.or_insert_with(|| path_to_return(cursor, binary, address)),
                cursor,
            );
        };
        // The kernel shows only the stack pointer of a blocked thread.
        if let CfaRule::RegisterAndOffset { register: X86_64::RBP, .. } = rules.cfa
            && architecture == Architecture::X86_64
            && cursor.register(X86_64::RBP).is_none()
        {
            let size = self.frame_sizes.entry((file, address));
            let size = *size.or_insert_with(|| stack_effects::below_frame_pointer(binary, address));
            let top =
                cursor.register(X86_64::RSP).zip(size).map(|(top, size)| top.wrapping_add(size));
            cursor.set_register(X86_64::RBP, top);
        }
        if rules.registers.contains(&(architecture.return_address(), RegisterRule::Undefined)) {
            return Unwound::Outermost;
        }
        match caller(cursor, rules, binary) {
            Some(caller) if caller.pc() == 0 => Unwound::Outermost,
            Some(caller) => {
                *cursor = caller;
                Unwound::Caller
            }
            None => Unwound::Truncated,
        }
    }
}

/// Whether a call, or the kernel's way into a signal handler, leaves this return address.
pub fn can_return_to(binary: &Binary, address: u64) -> bool {
    binary.machine_code().is_some_and(|code| code.may_follow_call(address))
        || binary.unwind().is_signal_return(address)
}

/// Whether a C library ends the process or the thread as soon as the call at `address` returns. That is
/// how it calls `main` and a thread's function, and musl has no unwind data to say so.
fn exits_after(binary: &Binary, address: u64) -> bool {
    const ROOM_FOR_A_MOVE_AND_A_CALL: u64 = 8;
    let (start, mut callees) = (address.saturating_add(1), Vec::new());
    if let Some(code) = binary.machine_code().filter(|_| !binary.file.is_program()) {
        let next = start..start.saturating_add(ROOM_FOR_A_MOVE_AND_A_CALL);
        code.decode(next, |instruction| callees.extend(instruction.transfer.target()));
    }
    let Some(&Target::Direct(callee)) = callees.first() else { return false };
    let mut exports = binary.file.dynamic.exports();
    exports.any(|(name, at)| at == callee && matches!(name, b"exit" | b"pthread_exit"))
}

fn path_to_return(cursor: &Cursor, binary: &Binary, address: u64) -> Option<Effects> {
    Effects::until_return(binary, address + u64::from(!cursor.is_interrupted))
}

/// Unwinds an AArch64 leaf function without unwind data, such as those in the vDSO.
fn unwind_leaf(cursor: &mut Cursor, binary: &Binary, address: u64) -> Unwound {
    let is_leaf = || {
        binary
            .code_map()
            .at(address)
            .is_some_and(|code| is_bare_leaf(binary.file.bytes_in(code.addresses())))
    };
    match cursor.is_interrupted && is_leaf() && cursor.follow_link().is_some() {
        true => Unwound::LikelyCaller,
        false => Unwound::Truncated,
    }
}

/// Whether AArch64 code leaves the stack pointer and the link register alone.
fn is_bare_leaf(code: &[u8]) -> bool {
    code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).all(|word| {
        let (first, base) = (word & 31, word >> 5 & 31);
        let is_call = word >> 26 == 0b100101 || word >> 21 & 0x7f7 == 0x6b1;
        let (is_branch, is_transfer) = (word >> 26 & 7 == 0b101, word >> 25 & 5 == 0b100);
        let moves_stack =
            word >> 23 & 0x7f == 0b010_0010 && first == 31 || is_transfer && base == 31;
        !is_call && !moves_stack && (is_branch || first != 30)
    })
}

fn unwind_by_path(path: &Option<Effects>, cursor: &mut Cursor) -> Unwound {
    let Some(effects) = path else { return Unwound::Truncated };
    let values = effects.apply(cursor.registers.values, |address| cursor.read(address));
    let (before, after) = (cursor.register(X86_64::RSP), values[usize::from(X86_64::RSP.0)]);
    cursor.registers.values = values;
    match cursor.pop_return_address() {
        Some(()) if after >= before => Unwound::LikelyCaller,
        _ => Unwound::Truncated,
    }
}

fn rules_at(
    context: &mut UnwindContext<usize>,
    architecture: Architecture,
    binary: &Binary,
    address: u64,
) -> Option<Rules> {
    let unwind = binary.unwind();
    let (entry, row, is_from_debug_frame);
    if let Some(found) = unwind.entry_at(address) {
        entry = found;
        row = entry.unwind_info_for_address(&unwind.frames, &unwind.bases, context, address);
        is_from_debug_frame = false;
    } else if binary.code_map().is_in_stub(address) {
        // lld and mold give their stubs no unwind data, but a stub has done nothing to the stack.
        return Some(rules_at_entry(architecture));
    } else {
        let debug = binary.debug_frames()?;
        entry = debug.entry_at(address)?;
        row = entry.unwind_info_for_address(&debug.frames, &debug.bases, context, address);
        is_from_debug_frame = true;
    }
    let row = row.ok()?;
    Some(Rules {
        cfa: row.cfa().clone(),
        registers: row.registers().cloned().collect(),
        is_signal_frame: entry.is_signal_trampoline(),
        is_from_debug_frame,
    })
}

/// Returns the rules that hold just after a call.
fn rules_at_entry(architecture: Architecture) -> Rules {
    let pushed = architecture.pushed_by_call();
    let registers = match pushed {
        0 => Vec::new(),
        _ => vec![(architecture.return_address(), RegisterRule::Offset(-pushed))],
    };
    let cfa = CfaRule::RegisterAndOffset { register: architecture.stack_pointer(), offset: pushed };
    Rules { cfa, registers, is_signal_frame: false, is_from_debug_frame: false }
}

fn caller<'s>(callee: &Cursor<'s>, rules: &Rules, binary: &Binary) -> Option<Cursor<'s>> {
    let architecture = callee.registers.architecture;
    let evaluate = |expression: UnwindExpression<usize>, cfa| {
        let expression = match rules.is_from_debug_frame {
            true => expression.get(&binary.debug_frames()?.frames),
            false => expression.get(&binary.unwind().frames),
        };
        evaluate(callee, expression.ok()?, cfa)
    };
    let cfa = match rules.cfa {
        CfaRule::RegisterAndOffset { register, offset } => {
            callee.register(register)?.wrapping_add_signed(offset)
        }
        CfaRule::Expression(expression) => evaluate(expression, None)?,
    };
    let mut caller = callee.clone();
    caller.set_register(architecture.stack_pointer(), Some(cfa));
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
                evaluate(place, Some(cfa)).and_then(|at| callee.read(at))
            }
            RegisterRule::ValExpression(value) => evaluate(value, Some(cfa)),
            _ => None,
        };
        caller.set_register(*register, value);
    }
    caller.registers.pc =
        architecture.plain_address(caller.register(architecture.return_address())?);
    caller.is_interrupted = rules.is_signal_frame;
    // Only a leaf that keeps its return address in a register may leave the stack as it is.
    let (before, after) = (
        callee.register(architecture.stack_pointer())?,
        caller.register(architecture.stack_pointer())?,
    );
    (after > before || rules.is_signal_frame || callee.is_interrupted && caller.pc() != callee.pc())
        .then_some(caller)
}

fn evaluate(cursor: &Cursor, expression: Expression<impl Reader>, cfa: Option<u64>) -> Option<u64> {
    let encoding = Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
    let mut evaluation = expression.evaluation(encoding);
    evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => break,
            // On x86-64 this column is the instruction pointer, which a PLT's rule depends on.
            EvaluationResult::RequiresRegister { register: X86_64::RA, .. }
                if cursor.registers.architecture == Architecture::X86_64 =>
            {
                evaluation.resume_with_register(Value::Generic(cursor.pc()))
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
