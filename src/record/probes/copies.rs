//! Takes a thread out of a function's copy for a signal handler, and puts it back when that returns.
//!
//! The handler sees the original address, from which the original code can go on if it has to. Until
//! the thread is back, the rest of its basic block is taken off the counts, as a handler may never return.

use super::process::{Installed, Process};
use super::state::{Counting, Tracer};
use crate::elf::Architecture;
use crate::model::CodeEvent;
use crate::record::kernel::registers::x86;
use crate::record::kernel::{Position, Tid};
use crate::unwind::Stubs;

/// A handler that has not returned after this many stops at system calls is followed no further.
const MAX_STOPS_IN_HANDLER: u32 = 200;
const MAX_NESTED_HANDLERS: usize = 16;

/// The places that a thread's handlers will return to, the innermost last.
#[derive(Default)]
pub struct Interruptions {
    all: Vec<Interruption>,
    stops_left: u32,
}

#[derive(Clone, Copy)]
struct Interruption {
    /// This is what the handler sees.
    original: Position,
    /// This is where the thread really was.
    pc: u64,
    /// Whether the probe of the instruction's block had run.
    is_counted: bool,
}

impl Interruptions {
    /// The `stubs` are about to go, so handlers return to the original code.
    pub fn forget_within(&mut self, stubs: &Stubs) {
        self.all.retain(|at| !stubs.addresses.contains(&at.pc));
    }
}

impl Counting<'_> {
    /// The thread is about to take a signal. Nothing happens unless it is at an instruction of a copied
    /// function, in the copy or in place.
    pub(super) fn leave_copy<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        installed: &Installed,
        tid: Tid,
    ) {
        let (Some(registers), stubs) = (self.kernel.registers(tid), &installed.stubs) else {
            return;
        };
        let pc = registers.position().pc;
        let original = Position { pc: stubs.origin(pc).unwrap_or(pc), ..registers.position() };
        if !installed.is_copied(original.pc) {
            return;
        }
        let address = original.pc.wrapping_sub(stubs.bias);
        let is_counted = match stubs.addresses.contains(&pc) {
            true => stubs
                .copies
                .copy_of(&stubs.moved, address)
                .is_some_and(|at| at <= pc - stubs.addresses.start),
            false => stubs.copies.is_call(address),
        };
        self.kernel.set_registers(tid, &registers.at(original));
        self.kernel.move_fault_address(tid, pc, original.pc);
        self.count_rest_of_block(installed, original.pc, -i64::from(is_counted));
        let thread = &mut tracer.threads[tid];
        let Interruptions { all, stops_left } = &mut thread.probes.interruptions;
        all.drain(..all.len().saturating_sub(MAX_NESTED_HANDLERS));
        all.push(Interruption { original, pc, is_counted });
        (*stops_left, thread.follows_syscalls) = (MAX_STOPS_IN_HANDLER, true);
    }

    /// The thread has stopped at a system call.
    pub(super) fn follow_handler<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &Process,
        tid: Tid,
    ) {
        let thread = &mut tracer.threads[tid];
        let Interruptions { all, stops_left } = &mut thread.probes.interruptions;
        thread.follows_syscalls = !all.is_empty();
        let Some((&last, registers)) =
            all.last().and_then(|last| Some((last, self.kernel.registers(tid)?)))
        else {
            return;
        };
        let now = registers.position();
        let around = |pc| process.installed().find(|at| at.is_copied(pc));
        // Only `sigreturn` ends without the number of a call. On AArch64 no other can end in a copied
        // function, as those make none.
        if registers.machine == Architecture::Aarch64 || registers[x86::ORIG_RAX] == u64::MAX {
            let is_back = |at: &Interruption| {
                at.original.stack_pointer == now.stack_pointer
                    && [at.original.pc, at.pc].contains(&now.pc)
            };
            let found =
                all.iter().rposition(is_back).and_then(|position| all.drain(position..).next());
            // A handler can choose where to go on, and the kernel steps back to restart a system call.
            let elsewhere = || {
                let stubs = &around(now.pc)?.stubs;
                all.pop();
                let address = Some(now.pc.wrapping_sub(stubs.bias))
                    .filter(|&at| !stubs.copies.is_entry(at))?;
                let pc = stubs.addresses.start + stubs.copies.copy_of(&stubs.moved, address)?;
                Some(Interruption { original: now, pc, is_counted: true })
            };
            if let Some(Interruption { original, pc, is_counted }) = found.or_else(elsewhere)
                && let Some(installed) = around(original.pc)
            {
                self.kernel.set_registers(tid, &registers.at(Position { pc, ..now }));
                self.count_rest_of_block(installed, original.pc, is_counted.into());
            }
        }
        *stops_left -= 1;
        if *stops_left == 0 {
            all.clear();
            // A handler that has left by `longjmp` is higher up the stack, and will not come back.
            if let Some(installed) =
                around(last.original.pc).filter(|_| now.stack_pointer < last.original.stack_pointer)
                && installed.counted.plan.counts_instructions
            {
                let place =
                    installed.counted.place(last.original.pc.wrapping_sub(installed.stubs.bias));
                self.harvest.correct(place, CodeEvent::Escape, 1);
            }
        }
        thread.follows_syscalls = !all.is_empty();
    }

    fn count_rest_of_block(&mut self, installed: &Installed, pc: u64, count: i64) {
        let address = pc.wrapping_sub(installed.stubs.bias);
        if let Some(end) = installed.stubs.copies.end_of_block(address)
            && installed.counted.plan.counts_instructions
        {
            self.harvest.correct(
                installed.counted.place(address),
                CodeEvent::Block((end - address) as u32),
                count,
            );
        }
    }
}
