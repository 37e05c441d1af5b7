//! The routine before a tail call, which lets the callee's probes end the call.

use iced_x86::code_asm::*;

use super::{KNOWN_TARGET, Result, SPARE, Writer, local, of_call, of_thread};
use crate::patch::timers::*;
use crate::patch::x86::routines::{OWNER, TARGET};

impl Writer {
    /// Notes in the call at this stack pointer that it goes on at `TARGET`.
    pub(super) fn pass_on(&mut self, done: CodeLabel) -> Result {
        let [mut search, mut compare, mut listed, mut known, mut unlisted] = self.labels();
        self.find_call(done)?;
        let a = &mut self.a;
        a.mov(rax, local(TARGET))?;
        a.cmp(local(OWNER), KNOWN_TARGET as i32)?;
        a.je(known)?;
        a.set_label(&mut search)?;
        a.mov(rax, local(TARGET))?;
        a.lea(rcx, ptr(self.targets))?;
        a.mov(edx, MAX_TARGETS)?;
        a.set_label(&mut compare)?;
        a.cmp(qword_ptr(rcx), rax)?;
        a.je(listed)?;
        a.cmp(qword_ptr(rcx), 0)?;
        a.je(unlisted)?;
        a.add(rcx, 16)?;
        a.dec(edx)?;
        a.jne(compare)?;
        a.jmp(done)?;

        // It asks only once.
        a.set_label(&mut unlisted)?;
        a.dec(local(OWNER))?;
        a.js(done)?;
        self.ask()?;
        let a = &mut self.a;
        a.jmp(search)?;
        a.set_label(&mut listed)?;
        a.mov(rax, qword_ptr(rcx + 8))?;
        a.set_label(&mut known)?;
        a.mov(of_call(call::TAIL_CALLEE), rax)
    }

    /// Waits until soprof has put probes into the target, and takes that time off the calls.
    fn ask(&mut self) -> Result {
        let [mut wait, mut answered, mut delay] = self.labels();
        self.a.mov(of_thread(header::ASKING_STUBS), rcx)?;
        self.read_clock()?;
        self.a.mov(local(SPARE), rax)?;
        self.a.mov(rax, local(TARGET))?;
        self.a.mov(of_thread(header::ASKED_TARGET), rax)?;
        self.bind(&mut wait)?;
        self.jump_if_soprof_is_gone(rax, answered)?;
        let a = &mut self.a;
        a.mov(dword_ptr(rax + shared::DOORBELL), 1)?;
        a.pause()?;
        a.cmp(of_thread(header::ASKED_TARGET), 0)?;
        a.jne(wait)?;
        a.set_label(&mut answered)?;
        a.mov(of_thread(header::ASKED_TARGET), 0)?;
        self.read_clock()?;
        let a = &mut self.a;
        a.sub(rax, local(SPARE))?;
        a.add(of_thread(header::WAITED), rax)?;
        a.mov(ecx, esi)?;
        a.set_label(&mut delay)?;
        a.add(qword_ptr(rcx + (header::START + call::START)).gs(), rax)?;
        a.sub(ecx, call::BYTES)?;
        a.jne(delay)
    }
}
