//! The code that runs inside the program and is the same for all functions.
//!
//! Stubs save registers in the red zone, which is free at a call or a tail call, and which signal
//! handlers step over. Counters belong to one thread, so only a handler can come between two
//! instructions: each change to them is one instruction, and needs no lock.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::code::{Code, JUMP};
use super::counters::{LOST_JUMPS, PAIR_MASK, PROBES, RECORD_BYTES, TABLE_BITS};

/// SIGURG. It is ignored by default, so the hook does no harm once soprof has gone.
pub const HOOK_SIGNAL: i32 = 23;

// Offsets from the stack pointer.
const RAX: i8 = -8;
const RCX: i8 = -16;
const FLAGS: i8 = -24;
const OWNER: i8 = -32;
const ONWARD: i8 = -40;
const TARGET: i8 = -48;
const RDX: i8 = -56;
const PROBES_LEFT: i8 = -64;

/// `mov [rsp+n], rax` and its like, each still without its `n`.
const STORE_RAX: [u8; 4] = [0x48, 0x89, 0x44, 0x24];
const LOAD_RAX: [u8; 4] = [0x48, 0x8b, 0x44, 0x24];
const STORE_RCX: [u8; 4] = [0x48, 0x89, 0x4c, 0x24];
const LOAD_RCX: [u8; 4] = [0x48, 0x8b, 0x4c, 0x24];
/// `lahf; seto al`, and `add al, 127; sahf`. They are much faster than `pushf` and `popf`.
const FLAGS_TO_AX: [u8; 4] = [0x9f, 0x0f, 0x90, 0xc0];
const FLAGS_FROM_AX: [u8; 3] = [0x04, 0x7f, 0x9e];
const JUMP_IF_NOT_EQUAL: [u8; 2] = [0x0f, 0x85];

/// The offsets of the two ways into the table, in an object's stubs.
#[derive(Clone, Copy)]
pub struct Routines {
    record_call: u32,
    record_jump: u32,
}

impl Routines {
    /// `code` must be empty.
    pub fn write(code: &mut Code) -> Self {
        let (bytes, record_jump) = table_routine().expect("it is valid code");
        code.put(&bytes);
        Self { record_call: 0, record_jump }
    }

    /// Counts a call by its return address. The rare case is left to [`Self::finish_entry`], which
    /// needs what this returns.
    pub fn count_entry(code: &mut Code, block: u32, keeps_flags: bool) -> (u32, u32) {
        code.on_stack(STORE_RAX, RAX).save(keeps_flags);
        code.put(&[0x89, 0xc8, 0x83, 0xe0, PAIR_MASK]); // mov eax, ecx; and eax, PAIR_MASK
        code.put(&[0x65, 0x48, 0x39, 0x88]).number(block + 16); // cmp gs:[rax+n], rcx
        let miss = code.put(&JUMP_IF_NOT_EQUAL).to_later();
        code.put(&[0x65, 0x48, 0xff, 0x80]).number(block + 24); // inc qword gs:[rax+n]
        let onward = code.here();
        code.restore(keeps_flags);
        (miss, onward)
    }

    pub fn finish_entry(self, code: &mut Code, block: u32, (miss, onward): (u32, u32)) {
        code.aim_here(miss);
        let position = code.go_to_table(block, self.record_call);
        code.aim(position, onward);
    }

    /// Records where a jump goes. `load_target` must put that in rax.
    pub fn record_jump(self, code: &mut Code, counter: u32, load_target: impl FnOnce(&mut Code)) {
        load_target(code.on_stack(STORE_RAX, RAX));
        let onward =
            code.on_stack(STORE_RAX, TARGET).save(true).go_to_table(counter, self.record_jump);
        code.aim_here(onward);
        code.restore(true);
    }

    pub fn increment(code: &mut Code, counter: u32, keeps_flags: bool) {
        if keeps_flags {
            code.on_stack(STORE_RAX, RAX).put(&FLAGS_TO_AX);
        }
        code.put(&[0x65, 0x48, 0xff, 0x04, 0x25]).number(counter); // inc qword gs:[n]
        if keeps_flags {
            code.put(&FLAGS_FROM_AX).on_stack(LOAD_RAX, RAX);
        }
    }

    /// Jumps, by the displacement whose position is returned, unless `slot` holds `expected`. It
    /// changes the flags, and r11 unless it `keeps_r11`, as ld.so's resolver would.
    pub fn check_slot(code: &mut Code, slot: u64, expected: u64, keeps_r11: bool) -> u32 {
        if keeps_r11 {
            code.on_stack([0x4c, 0x89, 0x5c, 0x24], RAX); // mov [rsp+n], r11
        }
        code.put(&[0x4c, 0x8d, 0x1d]).to_object(expected, 0); // lea r11, [rip+n]
        code.put(&[0x4c, 0x39, 0x1d]).to_object(slot, 0); // cmp [rip+n], r11
        if keeps_r11 {
            code.on_stack([0x4c, 0x8b, 0x5c, 0x24], RAX); // mov r11, [rsp+n]
        }
        code.put(&JUMP_IF_NOT_EQUAL).to_later()
    }

    /// The first half of a call that ended at `end`, and now has moved.
    pub fn push_return_address(code: &mut Code, start: u64, end: u64) {
        code.stand_for(start, 1).on_stack(STORE_RAX, RCX);
        code.stand_for(start, 1).put(&[0x48, 0x8d, 0x05]).to_object(end, 0); // lea rax, [rip+n]
        code.stand_for(start, 1).put(&[0x50]).on_stack(LOAD_RAX, RAX); // push rax
    }
}

impl Code {
    fn on_stack(&mut self, instruction: [u8; 4], offset: i8) -> &mut Self {
        self.put(&instruction).put(&[offset as u8])
    }

    /// After rax has been saved. It leaves the return address in rcx.
    fn save(&mut self, keeps_flags: bool) -> &mut Self {
        if keeps_flags {
            self.put(&FLAGS_TO_AX).on_stack(STORE_RAX, FLAGS);
        }
        self.on_stack(STORE_RCX, RCX).put(&[0x48, 0x8b, 0x0c, 0x24]) // mov rcx, [rsp]
    }

    fn restore(&mut self, keeps_flags: bool) {
        if keeps_flags {
            self.on_stack(LOAD_RAX, FLAGS).put(&FLAGS_FROM_AX);
        }
        self.on_stack(LOAD_RCX, RCX).on_stack(LOAD_RAX, RAX);
    }

    /// Returns the position of the displacement to where the routine is to go on.
    fn go_to_table(&mut self, owner: u32, routine: u32) -> u32 {
        self.on_stack([0x48, 0xc7, 0x44, 0x24], OWNER).number(owner); // mov qword [rsp+n], owner
        let onward = self.put(&[0x48, 0x8d, 0x05]).to_later(); // lea rax, [rip+n]
        self.put(&[JUMP]).to_stub(routine);
        onward
    }
}

/// It takes the return address in rcx, and where to go on in rax. Calls enter at its start, and
/// jumps at the offset that is returned.
fn table_routine() -> Result<(Vec<u8>, u32), IcedError> {
    const SCRAMBLE: i32 = 0x61c8_8647;
    let local = |offset: i8| qword_ptr(rsp + i32::from(offset));
    let field = |offset: i32| qword_ptr(rdx + offset).gs();
    let mut a = CodeAssembler::new(64)?;
    let [mut jump, mut hash, mut probe, mut hit, mut done, mut other, mut next] =
        [(); 7].map(|()| a.create_label());
    // Writes the return address into `key` if that is free, and else goes to `taken`.
    let claim = |a: &mut CodeAssembler, key: AsmMemoryOperand, taken: CodeLabel| {
        a.xor(eax, eax)?;
        a.cmp(key, rax)?;
        a.jne(taken)?;
        a.cmpxchg(key, rcx)?;
        a.jne(taken)
    };

    a.mov(local(ONWARD), rax)?;
    a.mov(local(RDX), rdx)?;
    a.mov(local(TARGET), 0)?;
    a.mov(edx, ecx)?;
    a.and(edx, i32::from(PAIR_MASK))?;
    a.add(rdx, local(OWNER))?;
    claim(&mut a, field(16), hash)?;
    a.inc(field(24))?;
    a.jmp(done)?;

    a.set_label(&mut jump)?;
    a.mov(local(ONWARD), rax)?;
    a.mov(local(RDX), rdx)?;
    a.set_label(&mut hash)?;
    a.imul_3(edx, ecx, SCRAMBLE)?;
    a.add(rdx, local(TARGET))?;
    a.add(rdx, local(OWNER))?;
    a.imul_3(edx, edx, SCRAMBLE)?;
    a.shr(edx, 32 - TABLE_BITS)?;
    a.shl(edx, RECORD_BYTES.ilog2())?;
    a.mov(local(PROBES_LEFT), PROBES as i32)?;
    a.set_label(&mut probe)?;
    a.cmp(field(0), rcx)?;
    a.jne(other)?;
    for (offset, value) in [(8, OWNER), (16, TARGET)] {
        a.mov(rax, local(value))?;
        a.cmp(field(offset), rax)?;
        a.jne(next)?;
    }
    a.set_label(&mut hit)?;
    a.inc(field(24))?;
    a.set_label(&mut done)?;
    a.mov(rdx, local(RDX))?;
    a.notrack().jmp(local(ONWARD))?;

    // A handler that meets a record half written passes it by, since the owner comes last.
    a.set_label(&mut other)?;
    claim(&mut a, field(0), next)?;
    for (offset, value) in [(16, TARGET), (8, OWNER)] {
        a.mov(rax, local(value))?;
        a.mov(field(offset), rax)?;
    }
    a.jmp(hit)?;
    a.set_label(&mut next)?;
    a.add(edx, RECORD_BYTES as i32)?;
    a.dec(local(PROBES_LEFT))?;
    a.jne(probe)?;
    // With no room in the table, a call is counted without its caller. A jump is noted as lost.
    a.mov(rdx, local(OWNER))?;
    a.cmp(local(TARGET), 0)?;
    a.mov(eax, LOST_JUMPS)?;
    a.cmovne(edx, eax)?;
    a.inc(field(0))?;
    a.jmp(done)?;

    let options = iced_x86::BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS;
    let assembled = a.assemble_options(0, options)?;
    let record_jump = assembled.label_ip(&jump)? as u32;
    Ok((assembled.inner.code_buffer, record_jump))
}

/// Stands in for the empty function that ld.so calls whenever its list of objects changes. It sends
/// its thread [`HOOK_SIGNAL`] with all others blocked, which stops it for the tracer.
pub fn loader_hook() -> Vec<u8> {
    const RT_SIGPROCMASK: i32 = 14;
    const GETPID: i32 = 39;
    const GETTID: i32 = 186;
    const TGKILL: i32 = 234;
    const SIG_SETMASK: i32 = 2;
    let write = || {
        let mut a = CodeAssembler::new(64)?;
        let system_call =
            |a: &mut CodeAssembler, number| a.mov(eax, number).and_then(|()| a.syscall());
        let swap_mask = |a: &mut CodeAssembler| {
            a.mov(edi, SIG_SETMASK)?;
            a.lea(rsi, ptr(rsp - 72))?;
            a.mov(rdx, rsi)?;
            a.mov(r10d, 8)?;
            system_call(a, RT_SIGPROCMASK)
        };
        // The tracer uses the first word below the stack pointer.
        let saved = || [rax, rcx, rdx, rsi, rdi, r10, r11].into_iter().zip(2..);
        saved().try_for_each(|(register, place)| a.mov(ptr(rsp - 8 * place), register))?;
        a.mov(qword_ptr(rsp - 72), !(1 << (HOOK_SIGNAL - 1)))?;
        swap_mask(&mut a)?;
        system_call(&mut a, GETPID)?;
        a.mov(edi, eax)?;
        system_call(&mut a, GETTID)?;
        a.mov(esi, eax)?;
        a.mov(edx, HOOK_SIGNAL)?;
        system_call(&mut a, TGKILL)?;
        swap_mask(&mut a)?;
        saved().try_for_each(|(register, place)| a.mov(register, ptr(rsp - 8 * place)))?;
        a.ret()?;
        a.assemble(0)
    };
    write().expect("it is valid code")
}
