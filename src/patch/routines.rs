//! The code that runs inside the program and is the same for all functions.
//!
//! Stubs save registers in the red zone, which is free at a call or a tail call, and which signal
//! handlers step over. Counters belong to one thread, so only a handler can come between two
//! instructions: each count is one instruction, and needs no lock.

use std::ops::Range;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::code::{Code, JUMP};
use super::counters::*;
use super::regions::ENDBR64;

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
const CACHE: i8 = -72;
const RSI: i8 = -80;

/// `mov [rsp+n], rax` and its like, each still without its `n`.
const STORE_RAX: [u8; 4] = [0x48, 0x89, 0x44, 0x24];
const LOAD_RAX: [u8; 4] = [0x48, 0x8b, 0x44, 0x24];
const STORE_RCX: [u8; 4] = [0x48, 0x89, 0x4c, 0x24];
const LOAD_RCX: [u8; 4] = [0x48, 0x8b, 0x4c, 0x24];
/// `lahf; seto al`, and `add al, 127; sahf`. They are much faster than `pushf` and `popf`.
const FLAGS_TO_AX: [u8; 4] = [0x9f, 0x0f, 0x90, 0xc0];
const FLAGS_FROM_AX: [u8; 3] = [0x04, 0x7f, 0x9e];
/// `inc qword gs:[rax+24]`
const COUNT_IN_RECORD: [u8; 5] = [0x65, 0x48, 0xff, 0x40, 24];
const JUMP_IF_NOT_EQUAL: [u8; 2] = [0x0f, 0x85];

/// Where a thread keeps the records of one function or jump.
#[derive(Clone, Copy)]
pub struct Owner {
    pub counter: u32,
    pub cache: u32,
}

/// What is left to write of a count by record: the way to the table, for when the cache misses.
pub struct Miss {
    owner: Owner,
    /// The positions of the displacements that lead to it.
    branches: Vec<u32>,
    onward: u32,
    routine: u32,
}

impl Miss {
    pub fn write(self, code: &mut Code) {
        self.branches.into_iter().for_each(|position| code.aim_here(position));
        for (place, offset) in [(OWNER, self.owner.counter), (CACHE, self.owner.cache)] {
            code.on_stack([0x48, 0xc7, 0x44, 0x24], place).number(offset); // mov qword [rsp+n], n
        }
        code.put(&[0x48, 0x8d, 0x05]).to_stub(self.onward); // lea rax, [rip+n]
        code.put(&[JUMP]).to_stub(self.routine);
    }
}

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

    /// Counts a call by its return address.
    pub fn count_entry(self, code: &mut Code, owner: Owner, keeps_flags: bool) -> Miss {
        let branches = vec![code.on_stack(STORE_RAX, RAX).save(keeps_flags).look_in(owner.cache)];
        let onward = code.put(&COUNT_IN_RECORD).here();
        code.restore(keeps_flags);
        Miss { owner, branches, onward, routine: self.record_call }
    }

    /// Records where a jump goes, if that may be an entry that counts. `load_target` must put the
    /// place in rax. A jump by way of the `plt`, of which these are the addresses, keeps no flags.
    pub fn record_jump(
        self,
        code: &mut Code,
        owner: Owner,
        plt: Option<Range<u64>>,
        load_target: impl FnOnce(&mut Code),
    ) -> Miss {
        let keeps_flags = plt.is_none();
        load_target(code.on_stack(STORE_RAX, RAX));
        code.on_stack(STORE_RAX, TARGET).save(keeps_flags).on_stack(LOAD_RAX, TARGET);
        // A slot that is not bound yet leads back into the PLT.
        let unbound = plt.map(|plt| {
            code.put(&[0x48, 0x8d, 0x0d]).to_object(plt.end - 1, 0); // lea rcx, [rip+n]
            code.put(&[0x48, 0x29, 0xc1]); // sub rcx, rax
            code.put(&[0x48, 0x81, 0xf9]).number((plt.end - plt.start) as u32); // cmp rcx, n
            code.put(&[0x0f, 0x82]).to_later() // jb
        });
        // An entry that counts starts with a jump, after any `endbr64`.
        code.put(&[0x8b, 0x08, 0x81, 0xf9]).put(&ENDBR64); // mov ecx, [rax]; cmp ecx, ENDBR64
        code.put(&[0x75, 0x03, 0x8a, 0x48, 0x04]); // jne +3; mov cl, [rax+4]
        code.put(&[0x80, 0xc9, 0x02, 0x80, 0xf9, 0xeb]); // or cl, 2; cmp cl, 0xeb
        let elsewhere = code.put(&JUMP_IF_NOT_EQUAL).to_later();
        unbound.into_iter().for_each(|position| code.aim_here(position));
        let other_caller = code.look_in(owner.cache);
        code.on_stack(LOAD_RCX, TARGET).put(&[0x65, 0x48, 0x39, 0x48, 16]); // cmp gs:[rax+16], rcx
        let other_target = code.put(&JUMP_IF_NOT_EQUAL).to_later();
        let onward = code.put(&COUNT_IN_RECORD).here();
        code.aim_here(elsewhere);
        code.restore(keeps_flags);
        Miss {
            owner,
            branches: vec![other_caller, other_target],
            onward,
            routine: self.record_jump,
        }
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

    /// After rax has been saved.
    fn save(&mut self, keeps_flags: bool) -> &mut Self {
        if keeps_flags {
            self.put(&FLAGS_TO_AX).on_stack(STORE_RAX, FLAGS);
        }
        self.on_stack(STORE_RCX, RCX)
    }

    fn restore(&mut self, keeps_flags: bool) {
        if keeps_flags {
            self.on_stack(LOAD_RAX, FLAGS).put(&FLAGS_FROM_AX);
        }
        self.on_stack(LOAD_RCX, RCX).on_stack(LOAD_RAX, RAX);
    }

    /// Puts the cached record into rax. Jumps, by the displacement whose position is returned, if
    /// that is another caller's.
    fn look_in(&mut self, cache: u32) -> u32 {
        self.put(&[0x48, 0x8b, 0x0c, 0x24]); // mov rcx, [rsp]
        self.put(&[0x89, 0xc8, 0x83, 0xe0, CACHE_MASK]); // mov eax, ecx; and eax, CACHE_MASK
        self.put(&[0x65, 0x8b, 0x80]).number(cache); // mov eax, gs:[rax+n]
        self.put(&[0x65, 0x48, 0x39, 0x08]); // cmp gs:[rax], rcx
        self.put(&JUMP_IF_NOT_EQUAL).to_later()
    }
}

/// Finds or makes a record, counts in it, and caches it. It takes where to go on in rax. Calls enter
/// at its start, and jumps at the offset that is returned.
fn table_routine() -> Result<(Vec<u8>, u32), IcedError> {
    const SCRAMBLE: i32 = 0x61c8_8647;
    // For the handlers that take a record between our check and our own taking.
    const SPARE_BYTES: u32 = 4096;
    let local = |offset: i8| qword_ptr(rsp + i32::from(offset));
    let field = |offset: i32| qword_ptr(rsi + offset).gs();
    let (entry, taken) = (dword_ptr(rdx + TABLE).gs(), dword_ptr(TAKEN).gs());
    let mut a = CodeAssembler::new(64)?;
    let [mut jump, mut probe, mut hit, mut done, mut next, mut new, mut full] =
        [(); 7].map(|()| a.create_label());

    a.mov(local(TARGET), 0)?;
    a.set_label(&mut jump)?;
    a.mov(local(ONWARD), rax)?;
    a.mov(local(RDX), rdx)?;
    a.mov(local(RSI), rsi)?;
    a.mov(rcx, ptr(rsp))?;
    a.imul_3(edx, ecx, SCRAMBLE)?;
    a.add(rdx, local(TARGET))?;
    a.add(rdx, local(OWNER))?;
    a.imul_3(edx, edx, SCRAMBLE)?;
    a.shr(edx, 32 - TABLE_BITS)?;
    a.shl(edx, 2)?;
    a.mov(local(PROBES_LEFT), PROBES)?;
    a.set_label(&mut probe)?;
    a.mov(esi, entry)?;
    a.test(esi, esi)?;
    a.je(new)?;
    for (offset, value) in [(0, 0), (8, OWNER), (16, TARGET)] {
        a.mov(rax, local(value))?;
        a.cmp(field(offset), rax)?;
        a.jne(next)?;
    }
    a.set_label(&mut hit)?;
    a.inc(field(24))?;
    a.and(ecx, i32::from(CACHE_MASK))?;
    a.add(rcx, local(CACHE))?;
    a.mov(dword_ptr(rcx).gs(), esi)?;
    a.set_label(&mut done)?;
    a.mov(rdx, local(RDX))?;
    a.mov(rsi, local(RSI))?;
    a.notrack().jmp(local(ONWARD))?;

    a.set_label(&mut next)?;
    a.add(edx, 4)?;
    a.dec(local(PROBES_LEFT))?;
    a.jne(probe)?;
    // A record that loses its entry in the table is made again, and the two add up. It is whole
    // before anything points to it.
    a.set_label(&mut new)?;
    a.cmp(taken, RECORDS.end - RECORDS.start - SPARE_BYTES)?;
    a.jae(full)?;
    a.mov(esi, RECORD_BYTES as u32)?;
    a.xadd(taken, esi)?;
    a.add(esi, RECORDS.start)?;
    for (offset, value) in [(0, 0), (8, OWNER), (16, TARGET)] {
        a.mov(rax, local(value))?;
        a.mov(field(offset), rax)?;
    }
    a.mov(entry, esi)?;
    a.jmp(hit)?;
    // A call is then counted without its caller, and a jump is noted as lost.
    a.set_label(&mut full)?;
    a.mov(rsi, local(OWNER))?;
    a.cmp(local(TARGET), 0)?;
    a.mov(eax, LOST_JUMPS)?;
    a.cmovne(esi, eax)?;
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
