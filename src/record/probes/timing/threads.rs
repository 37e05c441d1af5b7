//! Sets up each thread's timers, and reads its slow calls while it runs.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Timers;
use super::clock::Moment;
use crate::elf::Architecture::X86_64;
use crate::model::{SLOW_MICROSECONDS, SLOWEST_CALLS};
use crate::patch::timers::*;
use crate::record::kernel::registers::x86;
use crate::record::kernel::{self, Kernel, SharedFile, Tid};
use crate::record::probes::layout::Layout;
use crate::record::probes::process::Process;
use crate::record::probes::state::{Counting, Tracer};
use crate::unwind::{EndedCall, EventKind, Registers, ThreadCalls, TimedCall, TimedCalls};

/// The log holds the calls of many times this long.
const BETWEEN_READINGS_NANOSECONDS: u64 = 10_000_000;
const MAX_STACK_BYTES: u64 = 1 << 20;
const CALL_WORDS: usize = call::BYTES as usize / 8;
const LOG_ENTRY_WORDS: usize = LOG_ENTRY_BYTES as usize / 8;

/// What soprof keeps for the timers in one slot.
#[derive(Default)]
pub struct SlotTimers {
    tid: Option<Tid>,
    /// These are the header's words when they were read last.
    logged: u64,
    captured: u64,
    /// The start of each of the slowest calls that was seen, by the offset of its record.
    seen: FxHashMap<u32, u64>,
}

/// One slot of an arena's file.
pub(super) struct SlotFile<'f>(pub &'f dyn SharedFile, pub u64);

impl SlotFile<'_> {
    fn words(&self, offset: u32, count: usize) -> Vec<u64> {
        self.0.words(self.1 + u64::from(offset), count)
    }

    pub fn word(&self, offset: u32) -> u64 {
        self.words(offset, 1)[0]
    }

    /// A slot that cannot be written has no timed calls.
    pub fn write(&self, offset: u32, words: &[u64]) {
        let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        let _ = self.0.write(self.1 + u64::from(offset), &bytes);
    }

    fn calls(&self, offset: u32, count: usize) -> Vec<Call> {
        self.words(offset, count * CALL_WORDS).as_chunks().0.iter().copied().map(Call).collect()
    }

    /// The outermost comes first.
    fn open_calls(&self) -> Vec<Call> {
        let top = self.word(header::TOP) % u64::from(SHADOW_STACK_BYTES);
        self.calls(header::START + call::BYTES, top as usize / call::BYTES as usize)
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Call([u64; CALL_WORDS]);

impl Call {
    fn get(&self, field: u32) -> u64 {
        self.0[field as usize / 8]
    }

    /// An exception or `longjmp` may have left it, and then its return address is soon written over.
    fn may_be_open(&self, kernel: &dyn Kernel, tid: Tid) -> bool {
        let word = kernel.read_word(tid, self.get(call::STACK_POINTER));
        word.is_none_or(|word| word == self.get(call::RETURN_ADDRESS))
    }

    fn timed(&self, times: Range<u64>) -> TimedCall {
        let mut values = [None; 32];
        values[usize::from(X86_64.stack_pointer().0)] = Some(self.get(call::STACK_POINTER));
        values[usize::from(gimli::X86_64::RBP.0)] = Some(self.get(call::FRAME_POINTER));
        TimedCall {
            timer: self.get(call::TIMER) as u32 / timer::BYTES,
            times,
            arguments: std::array::from_fn(|index| self.get(call::ARGUMENTS + 8 * index as u32)),
            registers: Registers { architecture: X86_64, pc: self.get(call::FUNCTION), values },
        }
    }
}

impl Counting<'_> {
    /// A stopped thread has got a new slot. Its calls that have not ended come with it from the `old` one.
    pub fn start_timers<S>(
        &mut self,
        tracer: &mut Tracer<S>,
        process: &mut Process,
        tid: Tid,
        old: Option<usize>,
    ) {
        let Some(now) = self.timers.as_ref().map(|timers| timers.clock.read(self.kernel)) else {
            return;
        };
        let thread = &mut tracer.threads[tid];
        old.into_iter().for_each(|old| self.stop_timers(process, thread.pid, old));
        if thread.probes.stack.is_none() {
            thread.probes.stack =
                Layout::read(self.kernel, tid).ok().map(|layout| self.stack_of(tid, &layout));
        }
        let Some((counters, new)) = process.counters.as_mut().zip(thread.probes.slot) else {
            return;
        };
        counters.slots[new].timers.tid = Some(tid);
        let arena = counters.arena.borrow();
        let [old, file] =
            [old, Some(new)].map(|slot| Some(SlotFile(&*arena.file, counters.slots[slot?].offset)));
        let (Some(file), open) = (file, old.map(|old| old.open_calls()).unwrap_or_default()) else {
            return;
        };
        file.write(
            header::START + call::BYTES,
            &Vec::from_iter(open.iter().flat_map(|call| call.0)),
        );
        file.write(header::TOP, &[open.len() as u64 * u64::from(call::BYTES)]);
        let Range { start, end } = thread.probes.stack.clone().unwrap_or_default();
        let mark = u64::from(tid) << 48 | u64::from(thread.pid) << 16;
        // The rate is not exact yet, and no call must be missed.
        let slow_ticks = 0.99 * f64::from(SLOW_MICROSECONDS) * 1000.0 / now.nanoseconds_per_tick;
        file.write(header::MARK, &[mark, start, end, slow_ticks as u64]);
    }

    /// Returns the addresses that stay a stopped thread's stack for as long as it lives.
    pub fn stack_of(&self, tid: Tid, layout: &Layout) -> Range<u64> {
        let registers = self.kernel.registers(tid);
        registers.map_or(0..0, |at| layout.own_stack(at.position().stack_pointer, at[x86::FS_BASE]))
    }

    /// The slot's thread has left it.
    pub fn stop_timers(&mut self, process: &mut Process, pid: Tid, slot: usize) {
        self.read_slot(process, pid, slot, false);
        process.counters.iter_mut().for_each(|counters| counters.slots[slot].timers.tid = None);
    }

    /// Reads the slow calls of all `processes`, and sends their log.
    pub fn read_timers<'p>(&mut self, processes: impl Iterator<Item = (&'p Tid, &'p mut Process)>) {
        let until = self.kernel.now();
        processes.for_each(|(&pid, process)| self.read_slow_calls(process, pid, true));
        let Some(timers) = &mut self.timers else { return };
        self.outbox.send(
            0,
            0,
            EventKind::CallLog { until, threads: std::mem::take(&mut timers.log) },
        );
        timers.next_reading =
            until + BETWEEN_READINGS_NANOSECONDS.max(20 * (self.kernel.now() - until));
    }

    pub fn read_slow_calls(&mut self, process: &mut Process, pid: Tid, with_open: bool) {
        let slots = process.counters.as_ref().map_or(0, |counters| counters.slots.len());
        (0..slots).for_each(|slot| self.read_slot(process, pid, slot, with_open));
    }

    fn read_slot(&mut self, process: &mut Process, pid: Tid, index: usize, with_open: bool) {
        let Some((timers, counters)) = self.timers.as_mut().zip(process.counters.as_mut()) else {
            return;
        };
        let (arena, slot) = (counters.arena.borrow(), &mut counters.slots[index]);
        let Some(tid) = slot.timers.tid else { return };
        let (file, now) = (SlotFile(&*arena.file, slot.offset), timers.clock.read(self.kernel));
        // A probe logs a call before it takes that off the shadow stack, so in this order none is missed.
        let is_open = |at: &Call| at.may_be_open(self.kernel, tid);
        let open = with_open.then(|| file.open_calls().into_iter().find(is_open)).flatten();
        let ended = timers.read_log(&file, &mut slot.timers, now);
        if open.is_some() || !ended.is_empty() {
            let open_since = open.map(|at| now.time_of(at.get(call::ENTRY_TIME)));
            timers.log.push(ThreadCalls { tid, ended, open_since });
        }
        let slowest = timers.read_slowest(&file, &mut slot.timers, self.modules.timed.all.len());
        drop(arena);
        for (record, stack) in slowest {
            let calls = vec![
                record.timed(now.times_of(record.get(call::START), record.get(call::DURATION))),
            ];
            let stack_pointer = record.get(call::STACK_POINTER);
            let timed =
                TimedCalls { code: process.code(), stack_pointer, stack, running: None, calls };
            self.outbox.send(pid, tid, EventKind::TimedCalls(Box::new(timed)));
        }
    }

    /// A thread goes back to the entry of `function`, whose probe has taken a tail call as arrived.
    pub fn repeat_tail_call(
        &self,
        process: &Process,
        registers: &kernel::Registers,
        function: u64,
    ) -> Option<()> {
        let counters = process.counters.as_ref().filter(|_| self.timers.is_some())?;
        let arena = counters.arena.borrow();
        let file = SlotFile(&*arena.file, counters.offset_of(registers[x86::GS_BASE])?);
        let mut open = file.open_calls();
        open.pop_if(|own| own.get(call::FUNCTION) == function);
        open.last()
            .filter(|at| at.get(call::STACK_POINTER) == registers.position().stack_pointer)?;
        file.write(
            header::START + open.len() as u32 * call::BYTES + call::TAIL_CALLEE,
            &[function],
        );
        Some(())
    }

    /// Sends the calls that a stopped thread is in. It is about to end, or soprof is about to leave.
    pub fn send_running_calls<S>(
        &mut self,
        tracer: &Tracer<S>,
        process: &Process,
        tid: Tid,
    ) -> Option<()> {
        let (thread, counters) = (&tracer.threads[tid], process.counters.as_ref()?);
        let now = self.timers.as_ref()?.clock.read(self.kernel);
        let arena = counters.arena.borrow();
        let file = SlotFile(&*arena.file, counters.slots[thread.probes.slot?].offset);
        let mut open = Some(file.open_calls()).filter(|open| !open.is_empty())?;
        open.retain(|at| at.may_be_open(self.kernel, tid));
        let registers = self.kernel.registers(tid)?;
        file.write(header::TOP, &[0]);
        let stack_pointer = registers.position().stack_pointer;
        let stack = self.kernel.read(tid, stack_pointer, MAX_STACK_BYTES as usize);
        let so_far = |at: &Call| now.ticks.saturating_sub(at.get(call::START));
        let calls = open
            .iter()
            .map(|at| at.timed(now.times_of(at.get(call::ENTRY_TIME), so_far(at))))
            .collect();
        let timed = TimedCalls {
            code: process.code(),
            stack_pointer,
            stack,
            running: Some(registers.for_unwinding()),
            calls,
        };
        self.outbox.send(thread.pid, tid, EventKind::TimedCalls(Box::new(timed)));
        Some(())
    }
}

impl Timers {
    fn read_log(&mut self, file: &SlotFile, slot: &mut SlotTimers, now: Moment) -> Vec<EndedCall> {
        let (entries, end) = (u64::from(LOG_ENTRIES), file.word(header::LOGGED));
        let unread = std::mem::replace(&mut slot.logged, end);
        let (mut next, mut words) = (unread.max(end.saturating_sub(entries)), Vec::new());
        let first = next;
        while next < end {
            let count = (end - next).min(entries - next % entries);
            words.extend(file.words(
                LOG + LOG_ENTRY_BYTES * (next % entries) as u32,
                LOG_ENTRY_WORDS * count as usize,
            ));
            next += count;
        }
        // The thread may have come round the ring meanwhile.
        let oldest_whole =
            if first < end { (file.word(header::LOGGED) + 1).saturating_sub(entries) } else { 0 };
        self.has_lost_log |= unread < oldest_whole;
        let whole = words
            .as_chunks::<LOG_ENTRY_WORDS>()
            .0
            .iter()
            .skip(oldest_whole.saturating_sub(first) as usize);
        let ended = |&[start, end, ticks, _]: &[u64; _]| EndedCall {
            times: now.times_of(start, end.saturating_sub(start)),
            nanoseconds: (ticks as f64 * now.nanoseconds_per_tick) as u64,
        };
        whole.map(ended).collect()
    }

    /// Returns the new records that are among the slowest of all threads, each with its copy of the stack.
    fn read_slowest(
        &mut self,
        file: &SlotFile,
        slot: &mut SlotTimers,
        timers: usize,
    ) -> Vec<(Call, Vec<u8>)> {
        let (captured, mut found) = (file.word(header::CAPTURED), Vec::new());
        if std::mem::replace(&mut slot.captured, captured) == captured {
            return found;
        }
        self.slowest.resize(timers, Vec::new());
        for (slowest, start) in
            self.slowest.iter_mut().zip((TIMERS..).step_by(timer::BYTES as usize))
        {
            for (record, index) in
                file.calls(start + timer::SLOWEST, SLOWEST_CALLS).into_iter().zip(0..)
            {
                let (offset, duration) =
                    (start + timer::SLOWEST + index * call::BYTES, record.get(call::DURATION));
                let least = if slowest.len() < SLOWEST_CALLS { 0 } else { slowest[0] };
                if duration <= least || slot.seen.get(&offset) == Some(&record.get(call::START)) {
                    continue;
                }
                let length =
                    record.get(call::COPIED_BYTES).min(STACK_COPY_BYTES.into()) as usize / 8;
                let stack =
                    file.words(start + timer::STACK_COPIES + index * STACK_COPY_BYTES, length);
                // If the thread has replaced it meanwhile, the next reading finds the new one.
                if file.calls(offset, 1) == [record] {
                    slot.seen.insert(offset, record.get(call::START));
                    slowest.insert(slowest.partition_point(|&other| other < duration), duration);
                    slowest.drain(..slowest.len().saturating_sub(SLOWEST_CALLS));
                    found.push((record, stack.into_iter().flat_map(u64::to_le_bytes).collect()));
                }
            }
        }
        found
    }
}
