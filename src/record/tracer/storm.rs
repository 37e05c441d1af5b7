//! Notices a thread that gets signals faster than it can take them under a tracer.
//!
//! Each signal stops a traced thread for some microseconds. A timer with a shorter interval keeps it
//! from ever getting on, so such a thread is let go.

use crate::record::kernel::{Kernel, Position, SignalSource, Tid};

pub const MAX_SIGNALS_A_SECOND: u64 = 10_000;
/// A burst that is shorter than this is no storm.
const WINDOW_NANOSECONDS: u64 = 200_000_000;
/// Only one signal in this many is looked at, which keeps the others cheap.
const STRIDE: u64 = 16;
/// A thread that is at the same instruction at this many looks in a row makes no progress.
const LOOKS_WITHOUT_PROGRESS: u64 = 8;

#[derive(Default)]
pub struct SignalRate {
    signals: u64,
    window_start: u64,
    /// The thread's CPU time at the start of the window.
    running: u64,
    /// The signals in this window that the thread's own process has not caused.
    foreign: u64,
    last_position: Option<Position>,
    looks_at_last_position: u64,
}

impl SignalRate {
    /// Counts a signal that the thread is about to take, and returns whether it is in a storm.
    /// `is_in_syscall` says whether the thread is on its way out of a system call.
    pub fn is_storm(
        &mut self,
        kernel: &dyn Kernel,
        pid: Tid,
        tid: Tid,
        is_in_syscall: impl FnOnce() -> bool,
    ) -> bool {
        self.signals += 1;
        if !self.signals.is_multiple_of(STRIDE) {
            return false;
        }
        // A program that raises its own signals cannot outrun itself.
        let is_own = |source| source == SignalSource::Fault || source == SignalSource::Process(pid);
        if kernel.signal_source(tid).is_none_or(is_own) {
            return false;
        }
        self.foreign += STRIDE;
        let position = kernel.registers(tid).map(|at| at.position()).filter(|_| !is_in_syscall());
        let has_stayed =
            position.is_some() && std::mem::replace(&mut self.last_position, position) == position;
        self.looks_at_last_position = if has_stayed { self.looks_at_last_position + 1 } else { 0 };
        let elapsed = kernel.now() - self.window_start;
        if elapsed < WINDOW_NANOSECONDS {
            return false;
        }
        let signals = std::mem::take(&mut self.foreign);
        let running = kernel.usage(tid).map_or(0, |usage| usage.running);
        let ran = running.saturating_sub(std::mem::replace(&mut self.running, running));
        self.window_start += elapsed;
        let exceeds = |rate: u64, time: u64| signals * 1_000_000_000 > rate.saturating_mul(time);
        // On a slow machine, the stops themselves keep the rate below the limit. A tight loop also stays
        // at one instruction, but has much CPU time between its signals.
        exceeds(MAX_SIGNALS_A_SECOND, elapsed)
            || self.looks_at_last_position >= LOOKS_WITHOUT_PROGRESS
                && exceeds(MAX_SIGNALS_A_SECOND, ran)
                && exceeds(MAX_SIGNALS_A_SECOND / 10, elapsed)
    }
}
