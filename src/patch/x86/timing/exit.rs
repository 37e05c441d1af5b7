//! The routine before a `ret`, which adds the call's duration to its timer.

use iced_x86::code_asm::*;

use super::{KEPT, Result, SPARE, Writer, local, of_call, of_thread, return_address};
use crate::model::{HISTOGRAM_BITS, RED_ZONE_BYTES};
use crate::patch::timers::*;
use crate::patch::x86::routines::{OWNER, TARGET};

/// The timer's offset is in rdx.
fn of_timer(field: u32) -> AsmMemoryOperand {
    qword_ptr(rdx + (TIMERS + field)).gs()
}

/// The same for a field that is further on by rcx.
fn of_timer_at_rcx(field: u32) -> AsmMemoryOperand {
    qword_ptr(rdx + rcx + (TIMERS + field)).gs()
}

impl Writer {
    /// Ends all calls at this stack pointer. There are several if one timed function has jumped to another.
    pub(super) fn leave(&mut self, done: CodeLabel) -> Result {
        let [mut again, mut ours, mut next] = self.labels();
        self.find_call(done)?;
        self.read_clock()?;
        self.a.mov(local(TARGET), rax)?;
        self.a.lea(rdx, return_address())?;
        self.bind(&mut again)?;
        self.find_owner()?;
        let a = &mut self.a;
        a.xor(rdx, qword_ptr(rax))?;
        a.je(ours)?;
        a.shl(rdx, 16)?;
        a.je(next)?;
        self.bind(&mut ours)?;
        self.fingerprint()?;
        let a = &mut self.a;
        a.cmp(of_call(call::FINGERPRINT), rcx)?;
        a.jne(next)?;
        a.mov(rax, local(TARGET))?;
        a.sub(rax, of_call(call::START))?;
        a.js(next)?;
        a.mov(edx, dword_ptr(rsi + (header::START + call::TIMER)).gs())?;
        self.add_duration()?;
        self.log_if_slow()?;
        self.a.cmp(rax, of_timer(timer::THRESHOLD))?;
        self.a.jbe(next)?;
        self.capture()?;

        self.bind(&mut next)?;
        let a = &mut self.a;
        a.sub(esi, call::BYTES)?;
        a.je(done)?;
        a.lea(rdx, return_address())?;
        a.cmp(of_call(call::STACK_POINTER), rdx)?;
        a.je(again)
    }

    /// This and the next two take the duration in rax and the timer in rdx.
    fn add_duration(&mut self) -> Result {
        let [mut longer] = self.labels();
        let a = &mut self.a;
        a.mov(local(SPARE), rax)?;
        a.add(of_timer(timer::TOTAL), rax)?;
        if self.settings.by.is_some() {
            a.mov(ecx, dword_ptr(rsi + (header::START + call::GROUP)).gs())?;
            a.inc(of_timer_at_rcx(timer::GROUPS))?;
            a.add(of_timer_at_rcx(timer::GROUPS + 8), rax)?;
        }
        a.mov(rcx, rax)?;
        a.xor(rcx, -1)?;
        a.cmp(rcx, of_timer(timer::SHORTEST))?;
        a.jbe(longer)?;
        a.mov(of_timer(timer::SHORTEST), rcx)?;
        // The bucket is as in `model::bucket_of`.
        a.set_label(&mut longer)?;
        a.mov(rcx, rax)?;
        a.or(rcx, 1 << HISTOGRAM_BITS)?;
        a.bsr(rcx, rcx)?;
        a.sub(ecx, HISTOGRAM_BITS)?;
        a.shr(rax, cl)?;
        a.shl(ecx, HISTOGRAM_BITS)?;
        a.add(ecx, eax)?;
        a.inc(qword_ptr(rdx + rcx * 8 + (TIMERS + timer::HISTOGRAM)).gs())?;
        a.mov(rax, local(SPARE))
    }

    fn log_if_slow(&mut self) -> Result {
        let [mut fast] = self.labels();
        let a = &mut self.a;
        a.cmp(rax, of_thread(header::SLOW_TICKS))?;
        a.jb(fast)?;
        a.mov(rcx, of_thread(header::LOGGED))?;
        a.and(ecx, LOG_ENTRIES - 1)?;
        a.shl(ecx, LOG_ENTRY_BYTES.ilog2())?;
        let words = [of_call(call::ENTRY_TIME), local(TARGET), local(SPARE)];
        for (offset, ticks) in (LOG..).step_by(8).zip(words) {
            a.mov(rax, ticks)?;
            a.mov(qword_ptr(rcx + offset).gs(), rax)?;
        }
        a.inc(of_thread(header::LOGGED))?;
        a.mov(rax, local(SPARE))?;
        self.bind(&mut fast)
    }

    /// Puts the call in the place of the fastest among the slowest.
    fn capture(&mut self) -> Result {
        let of_record = |field: u32| of_timer_at_rcx(timer::SLOWEST + field);
        let [mut compare, mut slower] = self.labels();
        self.a.mov(rcx, of_timer(timer::FASTEST))?;
        self.a.mov(of_record(call::DURATION), 0)?;
        for field in (0..call::COPIED_BYTES).step_by(8) {
            self.a
                .mov(rax, of_call(if field == call::START { call::ENTRY_TIME } else { field }))?;
            self.a.mov(of_record(field), rax)?;
        }
        self.a.mov(local(OWNER), rsi)?;
        self.copy_stack()?;
        let a = &mut self.a;
        a.mov(rcx, of_timer(timer::FASTEST))?;
        a.mov(of_record(call::COPIED_BYTES), rsi)?;
        a.mov(rsi, local(OWNER))?;
        a.mov(rax, local(SPARE))?;
        a.mov(of_record(call::DURATION), rax)?;
        a.inc(of_thread(header::CAPTURED))?;

        a.mov(ecx, (SLOWEST_CALLS - 1) * call::BYTES)?;
        a.set_label(&mut compare)?;
        a.cmp(of_record(call::DURATION), rax)?;
        a.ja(slower)?;
        a.mov(rax, of_record(call::DURATION))?;
        a.mov(of_timer(timer::FASTEST), rcx)?;
        a.set_label(&mut slower)?;
        a.sub(ecx, call::BYTES)?;
        a.jae(compare)?;
        a.mov(of_timer(timer::THRESHOLD), rax)
    }

    /// Copies the stack for the record at rcx, and puts the number of bytes in rsi. Of a coroutine's or a
    /// handler's own stack, only the rest of the page is known to be there.
    fn copy_stack(&mut self) -> Result {
        let [mut bounded, mut copy, mut copied] = self.labels();
        let end = local(KEPT[0]);
        let a = &mut self.a;
        a.imul_3(ecx, ecx, (STACK_COPY_BYTES / call::BYTES) as i32)?;
        a.lea(rsi, return_address())?;
        a.lea(rax, ptr(rsi + 4096))?;
        a.and(rax, -4096)?;
        a.cmp(rsi, of_thread(header::STACK_START))?;
        a.jb(bounded)?;
        a.cmp(rax, of_thread(header::STACK_END))?;
        a.cmovb(rax, of_thread(header::STACK_END))?;
        a.set_label(&mut bounded)?;
        a.sub(rax, rsi)?;
        a.mov(esi, STACK_COPY_BYTES)?;
        a.cmp(rax, rsi)?;
        a.cmova(rax, rsi)?;
        a.and(rax, -8)?;
        a.mov(end, rax)?;
        a.xor(esi, esi)?;
        a.set_label(&mut copy)?;
        a.cmp(rsi, end)?;
        a.jae(copied)?;
        // soprof cuts the copy short in this way when it interprets the probe.
        self.jump_if_soprof_is_gone(rax, copied)?;
        let a = &mut self.a;
        a.mov(rax, qword_ptr(rsp + rsi + RED_ZONE_BYTES))?;
        a.mov(of_timer_at_rcx(timer::STACK_COPIES), rax)?;
        a.add(ecx, 8)?;
        a.add(esi, 8)?;
        a.jmp(copy)?;
        self.bind(&mut copied)
    }
}
