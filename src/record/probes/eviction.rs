//! Moves a stopped thread out of soprof's code, by interpreting the instructions that are left.
//!
//! Single-stepping would leave the trap flag set if soprof were killed, and the signal would have to
//! be held back meanwhile. Here the thread does not run at all, and is in a valid state at each moment.

use rustc_hash::FxHashMap;

use crate::elf::Architecture;
use crate::patch::{self, Cpu, Memory};
use crate::record::kernel::registers::x86;
use crate::record::kernel::{Kernel, Position, Registers, Tid};

/// After this many displaced instructions, emulation stops at the next patched one. That bounds a loop
/// which lies inside a stub.
const ENOUGH_STEPS: u32 = 200;
const MAX_STEPS: u32 = 5000;
/// A probe keeps its data this near the stack pointer.
const PROBE_STACK_BYTES: u64 = 256;
/// A displaced instruction may write this near the stack pointer. Other threads may watch the rest.
const OWN_STACK_BYTES: u64 = 4096;

/// What kind of instruction is at an address.
#[derive(Clone, Copy)]
pub enum Instruction {
    /// It is soprof's own, and has no effect that the program can see.
    Probe,
    /// It does the work of one of the program's. If that `is_patched` itself, the thread can go there.
    Displaced { is_patched: bool },
    /// The thread should stop here.
    Last,
}

pub struct Eviction<'k> {
    kernel: &'k dyn Kernel,
    tid: Tid,
    pub registers: Registers,
    /// What probes have stored on the stack. The thread never needs it, and it may not even fit.
    scratch: FxHashMap<u64, u8>,
    is_in_probe: bool,
    /// What the timing probes' clock reads.
    pub ticks: Option<u64>,
    /// Whether a probe could not write to the thread's counters.
    pub has_lost_counters: bool,
}

impl<'k> Eviction<'k> {
    pub fn new(kernel: &'k dyn Kernel, tid: Tid, registers: Registers) -> Self {
        Self {
            kernel,
            tid,
            registers,
            scratch: FxHashMap::default(),
            is_in_probe: false,
            ticks: None,
            has_lost_counters: false,
        }
    }

    /// Makes probes read 0 from the word at `address`.
    pub fn pretend_zero(&mut self, address: u64) {
        self.scratch.extend((address..address + 4).map(|at| (at, 0)));
    }

    /// Interprets instructions until one is the last, or cannot be interpreted. The thread gets the
    /// registers only by [`Self::finish`].
    pub fn run(&mut self, has_shadow_stack: bool, instruction_at: impl Fn(u64) -> Instruction) {
        let (machine, is_x86) =
            (self.registers.machine, self.registers.machine == Architecture::X86_64);
        let mut cpu = Cpu {
            pc: self.registers.position().pc,
            general: self.registers.for_unwinding().values.map(Option::unwrap_or_default),
            flags: self.registers[x86::FLAGS],
            gs_base: self.registers[x86::GS_BASE],
            has_shadow_stack,
            ticks: None,
            thread_pointer: if is_x86 {
                self.registers[x86::FS_BASE]
            } else {
                self.kernel.thread_pointer(self.tid).unwrap_or(0)
            },
        };
        let mut own_steps = 0;
        for steps in 0.. {
            self.is_in_probe = match instruction_at(cpu.pc) {
                Instruction::Probe if steps < 2 * MAX_STEPS => true,
                Instruction::Displaced { is_patched }
                    if steps < MAX_STEPS && (!is_patched || own_steps < ENOUGH_STEPS) =>
                {
                    own_steps += 1;
                    false
                }
                _ => return,
            };
            cpu.ticks = self.ticks.filter(|_| self.is_in_probe);
            let code = self.kernel.read(self.tid, cpu.pc, 15);
            if patch::interpret(machine, &code, !self.is_in_probe, &mut cpu, self).is_none() {
                return;
            }
            let general = self.registers.with_general(&cpu.general);
            self.registers = general.at(Position { pc: cpu.pc, ..general.position() });
            if is_x86 {
                self.registers[x86::FLAGS] = cpu.flags;
            }
        }
    }

    pub fn pc(&self) -> u64 {
        self.registers.position().pc
    }

    /// Puts the thread at `pc`, with the registers that the instructions have left.
    pub fn finish(&self, pc: u64) {
        self.kernel.set_registers(
            self.tid,
            &self.registers.at(Position { pc, ..self.registers.position() }),
        );
    }

    fn distance_from_stack(&self, address: u64) -> u64 {
        address.abs_diff(self.registers.position().stack_pointer)
    }
}

impl Memory for Eviction<'_> {
    fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        let (mut bytes, real) = ([0; 8], self.kernel.read(self.tid, address, size));
        for (index, byte) in bytes[..size].iter_mut().enumerate() {
            let stored =
                self.scratch.get(&address.wrapping_add(index as u64)).filter(|_| self.is_in_probe);
            // A probe goes on whatever it reads. If the address is the program's, that faults next.
            *byte = stored.or(real.get(index)).copied().or(self.is_in_probe.then_some(1))?;
        }
        Some(u64::from_le_bytes(bytes))
    }

    fn store(&mut self, address: u64, size: usize, value: u64) -> Option<()> {
        let bytes = &value.to_le_bytes()[..size];
        if self.is_in_probe && self.distance_from_stack(address) <= PROBE_STACK_BYTES {
            self.scratch.extend((address..).zip(bytes.iter().copied()));
            return Some(());
        }
        // We can write even to a guard page, but cannot read it.
        let is_writable = self.kernel.read(self.tid, address, size).len() == size;
        if self.is_in_probe {
            self.has_lost_counters |=
                !is_writable || self.kernel.write(self.tid, address, bytes).is_err();
            return Some(());
        }
        (is_writable && self.distance_from_stack(address) <= OWN_STACK_BYTES).then_some(())?;
        // If soprof dies after the store, the thread only makes the same store again.
        self.finish(self.pc());
        self.kernel.write(self.tid, address, bytes).ok()
    }
}
