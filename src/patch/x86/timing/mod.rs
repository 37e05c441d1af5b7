//! The routines behind the timing probes: at a function's entry, before a `ret`, and before a tail call.
//!
//! Each takes where to go on in rax, and keeps all registers and flags. Within them, rsi is the offset of a
//! call on the shadow stack. They read the program's memory only where that is known to be mapped, and
//! only while soprof lives.

mod entry;
mod exit;
mod tail_call;

use iced_x86::code_asm::*;
use iced_x86::{BlockEncoderOptions, IcedError};

use super::routines::{CONTINUATION, FLAGS, LIFELINE_BITS, R11, RAX, RDX, RSI};
use crate::model::RED_ZONE_BYTES;
use crate::patch::counters::HASH_MULTIPLIER;
use crate::patch::timers::*;
use crate::patch::timing::TimingSettings;

type Result<T = ()> = std::result::Result<T, IcedError>;

/// A probe passes these in `OWNER`. At an entry it is otherwise the offset of the timer.
pub const NO_TIMER: u32 = u32::MAX;
pub const KNOWN_TARGET: u32 = 0;
pub const UNKNOWN_TARGET: u32 = 1;

pub const SYS_RT_SIGPROCMASK: u32 = 14;
pub const SYS_CLOCK_GETTIME: u32 = 228;
const CLOCK_MONOTONIC: u32 = 1;

const RCX: i8 = -72;
/// A system call keeps rdi, r10, rcx and rsi here.
const KEPT: [i8; 4] = [-80, -88, -96, -104];
const TIMESPEC: i8 = -120;
const SPARE: i8 = -128;

/// The offsets are in the stubs.
#[derive(Clone, Copy)]
pub struct Routines {
    pub entry: u32,
    pub exit: u32,
    pub tail_call: u32,
    /// The address of the arena is to be put here. The targets of tail calls follow, each with the
    /// function that it leads to.
    pub data: u32,
}

/// Returns the code and its data, for the offset `start`.
pub fn routines(settings: TimingSettings, start: u32) -> Result<(Vec<u8>, Routines)> {
    let mut a = CodeAssembler::new(64)?;
    let [mut entry, mut exit, mut tail_call, mut arena, mut targets] =
        [(); 5].map(|()| a.create_label());
    let mut writer = Writer { a, settings, arena, targets };
    writer.routine(&mut entry, Writer::enter)?;
    writer.routine(&mut exit, Writer::leave)?;
    writer.routine(&mut tail_call, Writer::pass_on)?;
    let mut a = writer.a;
    a.set_label(&mut arena)?;
    a.dq(&[0])?;
    a.set_label(&mut targets)?;
    a.dq(&[0; 2 * MAX_TARGETS as usize])?;
    let assembled =
        a.assemble_options(start.into(), BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
    let offset = |label| assembled.label_ip(&label).map(|offset| offset as u32);
    let routines = Routines {
        entry: offset(entry)?,
        exit: offset(exit)?,
        tail_call: offset(tail_call)?,
        data: offset(arena)?,
    };
    Ok((assembled.inner.code_buffer, routines))
}

fn local(offset: i8) -> AsmMemoryOperand {
    qword_ptr(rsp + i32::from(offset))
}

fn return_address() -> AsmMemoryOperand {
    qword_ptr(rsp + RED_ZONE_BYTES)
}

fn of_thread(offset: u32) -> AsmMemoryOperand {
    qword_ptr(offset).gs()
}

fn of_call(field: u32) -> AsmMemoryOperand {
    qword_ptr(rsi + (header::START + field)).gs()
}

struct Writer {
    a: CodeAssembler,
    settings: TimingSettings,
    arena: CodeLabel,
    targets: CodeLabel,
}

impl Writer {
    fn labels<const N: usize>(&mut self) -> [CodeLabel; N] {
        [(); N].map(|()| self.a.create_label())
    }

    /// An instruction takes only one label, and this one takes no room.
    fn bind(&mut self, label: &mut CodeLabel) -> Result {
        self.a.set_label(label)?;
        self.a.zero_bytes()
    }

    /// The `body` starts with the innermost call in rsi and the program's stack pointer in rdx, and ends
    /// with the innermost call in rsi.
    fn routine(
        &mut self,
        label: &mut CodeLabel,
        body: fn(&mut Self, CodeLabel) -> Result,
    ) -> Result {
        let saved = [(rdx, RDX), (rsi, RSI), (rcx, RCX)];
        let [mut done] = self.labels();
        self.bind(label)?;
        let a = &mut self.a;
        a.mov(local(CONTINUATION), rax)?;
        saved.iter().try_for_each(|&(register, place)| a.mov(local(place), register))?;
        a.lahf()?;
        a.seto(al)?;
        a.mov(local(FLAGS), rax)?;
        a.mov(rsi, of_thread(header::TOP))?;
        a.lea(rdx, return_address())?;
        body(self, done)?;
        self.bind(&mut done)?;
        let a = &mut self.a;
        a.mov(of_thread(header::TOP), rsi)?;
        a.mov(rax, local(FLAGS))?;
        a.add(al, 127)?;
        a.sahf()?;
        a.mov(rax, local(RAX))?;
        saved.iter().try_for_each(|&(register, place)| a.mov(register, local(place)))?;
        a.notrack().jmp(local(CONTINUATION))
    }

    /// Drops the calls that an exception or `longjmp` has left, which lie lower on the stack. It falls
    /// through if the next has this stack pointer. Returns the label that drops that one too.
    fn find_call(&mut self, none: CodeLabel) -> Result<CodeLabel> {
        let [mut drop, mut look] = self.labels();
        let a = &mut self.a;
        a.jmp(look)?;
        a.set_label(&mut drop)?;
        a.sub(esi, call::BYTES)?;
        a.set_label(&mut look)?;
        a.test(esi, esi)?;
        a.je(none)?;
        a.cmp(of_call(call::STACK_POINTER), rdx)?;
        a.ja(none)?;
        a.jb(drop)?;
        Ok(drop)
    }

    /// Coroutines can take turns on one stack, so a stack pointer alone does not tell a call. The
    /// result is in rcx.
    fn fingerprint(&mut self) -> Result {
        self.a.mov(rcx, return_address())?;
        [rbx, rbp, r12, r13, r14, r15]
            .into_iter()
            .try_for_each(|register| self.a.lea(rcx, ptr(register + rcx * 2)))
    }

    /// Marks the stack pointer in rdx as this thread's, and puts the address of its owner in rax.
    fn find_owner(&mut self) -> Result {
        let a = &mut self.a;
        a.xor(rdx, of_thread(header::MARK))?;
        a.imul_3(eax, edx, HASH_MULTIPLIER as i32)?;
        a.shr(eax, 32 - shared::OWNER_BITS)?;
        a.shl(eax, 3)?;
        a.add(rax, ptr(self.arena))?;
        a.add(rax, shared::OWNERS as i32)
    }

    /// Changes `scratch`.
    fn jump_if_soprof_is_gone(&mut self, scratch: AsmRegister64, label: CodeLabel) -> Result {
        self.a.mov(scratch, ptr(self.arena))?;
        self.a.test(dword_ptr(scratch), LIFELINE_BITS)?;
        self.a.je(label)
    }

    /// Makes a call whose second argument is in rax. It changes only rax and rdx.
    fn syscall(&mut self, number: u32, first: u32) -> Result {
        let (a, kept) =
            (&mut self.a, || [rdi, r10, rcx, rsi].into_iter().zip(KEPT).chain([(r11, R11)]));
        kept().try_for_each(|(register, place)| a.mov(local(place), register))?;
        a.mov(edi, first)?;
        a.mov(rsi, rax)?;
        a.xor(edx, edx)?;
        a.mov(r10d, 8)?;
        a.mov(eax, number)?;
        a.syscall()?;
        kept().try_for_each(|(register, place)| a.mov(register, local(place)))
    }

    /// Puts the ticks in rax, and changes rdx.
    fn read_clock(&mut self) -> Result {
        if self.settings.reads_counter {
            self.a.rdtsc()?;
            self.a.shl(rdx, 32)?;
            return self.a.or(rax, rdx);
        }
        self.a.lea(rax, local(TIMESPEC))?;
        self.syscall(SYS_CLOCK_GETTIME, CLOCK_MONOTONIC)?;
        self.a.imul_3(rax, local(TIMESPEC), 1_000_000_000)?;
        self.a.add(rax, local(TIMESPEC + 8))
    }
}
