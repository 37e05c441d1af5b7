//! The routine at a function's entry, which puts its call on the shadow stack.

use iced_x86::code_asm::*;

use super::{RCX, Result, SYS_RT_SIGPROCMASK, Writer, local, of_call, of_thread, return_address};
use crate::model::Argument;
use crate::patch::timers::*;
use crate::patch::x86::routines::{OWNER, RDX, RSI, TARGET};

const EINVAL: i32 = 22;

impl Writer {
    /// `TARGET` is the function. A call at the same stack pointer is over, unless this is its tail call.
    pub(super) fn enter(&mut self, done: CodeLabel) -> Result {
        let [mut push, mut owned] = self.labels();
        self.fingerprint()?;
        let drop = self.find_call(push)?;
        let a = &mut self.a;
        a.mov(rax, local(TARGET))?;
        a.cmp(of_call(call::TAIL_CALLEE), rax)?;
        a.jne(drop)?;
        a.cmp(of_call(call::FINGERPRINT), rcx)?;
        a.jne(drop)?;
        a.mov(of_call(call::TAIL_CALLEE), 0)?;

        a.set_label(&mut push)?;
        a.mov(rax, local(OWNER))?;
        a.test(eax, eax)?;
        a.js(done)?;
        a.inc(qword_ptr(rax + (TIMERS + timer::ENTERED)).gs())?;
        a.cmp(esi, SHADOW_STACK_BYTES - call::BYTES)?;
        a.jae(done)?;
        a.add(esi, call::BYTES)?;
        let arguments = |index: u32| call::ARGUMENTS + 8 * index;
        // The stack pointer comes first. If an untraced handler makes a call meanwhile, none ends here.
        for (field, register) in [
            (call::STACK_POINTER, rdx),
            (call::TIMER, rax),
            (call::FINGERPRINT, rcx),
            (call::FRAME_POINTER, rbp),
            (arguments(0), rdi),
            (arguments(4), r8),
            (arguments(5), r9),
        ] {
            a.mov(of_call(field), register)?;
        }
        for (field, source) in [
            (call::RETURN_ADDRESS, return_address()),
            (call::FUNCTION, local(TARGET)),
            (arguments(1), local(RSI)),
            (arguments(2), local(RDX)),
            (arguments(3), local(RCX)),
        ] {
            a.mov(rax, source)?;
            a.mov(of_call(field), rax)?;
        }
        a.mov(of_call(call::TAIL_CALLEE), 0)?;
        // The table is mostly only read, so that threads do not fight over its cache lines.
        self.find_owner()?;
        self.a.cmp(qword_ptr(rax), rdx)?;
        self.a.je(owned)?;
        self.a.mov(qword_ptr(rax), rdx)?;
        self.bind(&mut owned)?;
        self.settings.by.map_or(Ok(()), |argument| self.choose_group(argument))?;
        self.read_clock()?;
        self.a.mov(of_call(call::ENTRY_TIME), rax)?;
        self.a.mov(of_call(call::START), rax)
    }

    fn choose_group(&mut self, argument: Argument) -> Result {
        let [mut chosen] = self.labels();
        let value = of_call(call::ARGUMENTS + 8 * u32::from(argument.index));
        if argument.is_pointer {
            self.a.mov(ecx, UNREADABLE_GROUP)?;
            self.jump_if_unreadable(value, chosen)?;
            self.a.mov(rax, value)?;
            self.a.movsxd(rax, dword_ptr(rax))?;
        } else {
            self.a.mov(rax, value)?;
        }
        let a = &mut self.a;
        a.mov(ecx, NEGATIVE_GROUP)?;
        a.test(rax, rax)?;
        a.js(chosen)?;
        a.lea(rax, ptr(rax + rax + 1))?;
        a.bsr(rcx, rax)?;
        a.set_label(&mut chosen)?;
        a.shl(ecx, 4)?;
        a.mov(dword_ptr(rsi + (header::START + call::GROUP)).gs(), ecx)
    }

    /// Falls through if 32 bits can be read at `pointer`. Outside the thread's stack only the kernel knows.
    /// `rt_sigprocmask` reads its eight bytes first, and then refuses an unknown operation.
    fn jump_if_unreadable(&mut self, pointer: AsmMemoryOperand, label: CodeLabel) -> Result {
        let [mut elsewhere, mut ask, mut readable] = self.labels();
        self.jump_if_soprof_is_gone(rax, label)?;
        let a = &mut self.a;
        a.mov(rax, pointer)?;
        a.cmp(rsp, of_thread(header::STACK_START))?;
        a.jb(elsewhere)?;
        a.cmp(rax, rsp)?;
        a.jb(elsewhere)?;
        a.mov(rdx, of_thread(header::STACK_END))?;
        a.sub(rdx, rax)?;
        a.jb(elsewhere)?;
        a.cmp(rdx, 4)?;
        a.jae(readable)?;
        a.set_label(&mut elsewhere)?;
        a.test(al, 3)?;
        a.jne(ask)?;
        a.and(rax, -8)?;
        self.bind(&mut ask)?;
        self.syscall(SYS_RT_SIGPROCMASK, u32::MAX)?;
        self.a.cmp(rax, -EINVAL)?;
        self.a.jne(label)?;
        self.bind(&mut readable)
    }
}
