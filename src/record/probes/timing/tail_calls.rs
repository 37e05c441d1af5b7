//! A timed call can end in any function that it jumps to, through a PLT or a pointer. A probe that meets a
//! new target waits, while soprof puts probes there too and adds it to the list that the probe searches.

use std::collections::BTreeSet;
use std::io;

use super::matching::versions;
use super::threads::SlotFile;
use crate::elf::{Binary, Relocation};
use crate::patch::timers::{MAX_TARGETS, header};
use crate::record::kernel::Tid;
use crate::record::objects::with_binary;
use crate::record::probes::process::{Installed, Loaded, Process, State};
use crate::record::probes::state::{Counting, Tracer};

/// After this many failures to stop the threads, calls that go to the target stay untimed.
const MAX_ATTEMPTS: u32 = 50;
/// Tail calls are planned ahead through this many objects, as from `operator delete` on to `free`.
const PLANNED_HOPS: u32 = 3;

struct Question {
    slot_offset: u64,
    target: u64,
    /// An address in the stubs that ask.
    stubs: u64,
    /// The function that the target leads to.
    callee: u64,
}

impl Counting<'_> {
    /// A question that cannot be answered yet stays, and its thread rings again.
    pub fn answer_probes<S>(&mut self, tracer: &mut Tracer<S>, process: &mut Process, pid: Tid) {
        let Some(arena) = process.counters.as_ref().map(|counters| counters.arena.clone()) else {
            return;
        };
        let slots = process.counters.iter().flat_map(|counters| &counters.slots);
        let asked = slots.filter_map(|slot| {
            let arena = arena.borrow();
            let file = SlotFile(&*arena.file, slot.offset);
            let target = Some(file.word(header::ASKED_TARGET)).filter(|&target| target != 0)?;
            Some(Question {
                slot_offset: slot.offset,
                target,
                stubs: file.word(header::ASKING_STUBS),
                callee: target,
            })
        });
        let mut questions = Vec::from_iter(asked);
        if questions.is_empty() || process.has_wanted() || process.has_prepared() {
            return;
        }
        let Ok((tid, _)) = self.read_changes(tracer, process, pid) else { return };
        for question in &mut questions {
            question.callee =
                self.past_plt(process, tid, question.target).unwrap_or(question.target);
        }
        let outdated = self.follow(process, tid, questions.iter().map(|at| at.callee).collect());
        let learn = |this: &Self, process: &mut Process| {
            for Question { target, stubs, callee, .. } in &questions {
                if let Some(asking) =
                    process.installed_mut().find(|at| at.stubs.addresses.contains(stubs))
                {
                    let _ = this.add_target(asking, tid, (*target, *callee));
                }
            }
        };
        process.failed_holds += 1;
        if !outdated.is_empty() && process.can_be_held() && process.failed_holds <= MAX_ATTEMPTS {
            let is_done = self.replace_probes(tracer, process, pid, &outdated, learn);
            if !is_done {
                return;
            }
        }
        learn(self, process);
        process.failed_holds = 0;
        for question in questions {
            SlotFile(&*arena.borrow().file, question.slot_offset).write(header::ASKED_TARGET, &[0]);
        }
    }

    /// Makes the plans for the imports that timed functions tail-call. Planning the C library takes many
    /// milliseconds, and a thread that waits for it may hold a lock, as on its way to `pthread_mutex_unlock`.
    pub fn plan_tail_calls(&mut self, process: &Process, tid: Tid) {
        let mut known = BTreeSet::new();
        for _ in 0..PLANNED_HOPS {
            let mut callees = self.tail_callees(process, tid);
            callees.retain(|&callee| known.insert(callee));
            if callees.is_empty() {
                return;
            }
            self.follow(process, tid, callees);
        }
    }

    /// Returns the functions that the plans so far may tail-call through their GOT slots.
    fn tail_callees(&mut self, process: &Process, tid: Tid) -> Vec<u64> {
        let mut callees = Vec::new();
        for Loaded { code, module, .. } in &process.loaded {
            if !self.modules.needs_timing_probes(*module) {
                continue;
            }
            let plan = self.modules.plan(*module, self.kernel, tid, code).ok();
            let Some(counted) = plan.filter(|at| !at.plan.tail_slots.is_empty()) else { continue };
            let resolve = |binary: &Binary| {
                let (bias, slots) = (counted.segments.bias(code)?, counted.plan.tail_slots.iter());
                callees
                    .extend(slots.flat_map(|&at| self.past_slot(process, tid, (binary, bias), at)));
                Some(())
            };
            with_binary(self.kernel, tid, code, resolve);
        }
        callees
    }

    /// Plans probes for the functions at `callees`. Returns the indices of the mappings that lack them.
    fn follow(&mut self, process: &Process, tid: Tid, callees: Vec<u64>) -> Vec<usize> {
        let unprobed = |callee: u64| {
            let index = process.loaded.iter().position(|at| at.code.addresses.contains(&callee))?;
            let Loaded { code, state, .. } = &process.loaded[index];
            let offset = code.offset + (callee - code.addresses.start);
            let address =
                with_binary(self.kernel, tid, code, |at| at.file.address_of_offset(offset))??;
            let has_probes =
                matches!(state, State::Counted(at) if at.counted.plan.has_timing_probes(address));
            (!has_probes).then_some((index, address))
        };
        let mut wanted = Vec::from_iter(callees.into_iter().filter_map(unprobed));
        for &(index, address) in &wanted {
            self.modules.follow(process.loaded[index].module, address);
        }
        wanted.retain(|&(index, address)| {
            let Loaded { code, module, .. } = &process.loaded[index];
            let plan = self.modules.plan(*module, self.kernel, tid, code);
            plan.is_ok_and(|at| at.plan.has_timing_probes(address))
        });
        Vec::from_iter(BTreeSet::from_iter(wanted.into_iter().map(|(index, _)| index)))
    }

    /// If `target` is in a PLT, returns where that leads. A wrong guess leaves one call untimed.
    fn past_plt(&self, process: &Process, tid: Tid, target: u64) -> Option<u64> {
        let Loaded { code, .. } = process.loaded_at(target)?;
        with_binary(self.kernel, tid, code, |binary| {
            let address =
                binary.file.address_of_offset(code.offset + (target - code.addresses.start))?;
            let code_map = binary.code_map();
            code_map.is_in_stub(address).then_some(())?;
            let slot = code_map.stub(code_map.at(address)?)?.relocation;
            self.past_slot(process, tid, (binary, target.wrapping_sub(address)), slot)
                .first()
                .copied()
        })?
    }

    /// Returns where a GOT slot of `binary` may lead. Until ld.so has bound it, the name must tell, and that
    /// can stand for several versions of a symbol, or for all that an IFUNC picks from.
    fn past_slot(
        &self,
        process: &Process,
        tid: Tid,
        (binary, bias): (&Binary, u64),
        Relocation { slot, symbol, .. }: Relocation,
    ) -> Vec<u64> {
        let is_bound = |&word: &u64| {
            process.loaded_at(word).is_some()
                && !binary.code_map().is_in_stub(word.wrapping_sub(bias))
        };
        if let Some(bound) = self.kernel.read_word(tid, slot.wrapping_add(bias)).filter(is_bound) {
            return vec![bound];
        }
        let Some(name) = binary.file.dynamic.name(symbol).filter(|name| !name.is_empty()) else {
            return Vec::new();
        };
        let in_mapping = |Loaded { code, .. }: &Loaded| {
            let find = |binary: &Binary| {
                let bias =
                    code.addresses.start.wrapping_sub(binary.file.address_of_offset(code.offset)?);
                let all = definitions(binary, name).into_iter().map(|at| at.wrapping_add(bias));
                Some(Vec::from_iter(all.filter(|at| code.addresses.contains(at))))
            };
            with_binary(self.kernel, tid, code, find)?.filter(|all| !all.is_empty())
        };
        // ld.so searches the program first, which lies lowest, and maps each library below the last.
        let (program, libraries) = (process.loaded.iter().take(1), process.loaded.iter().skip(1));
        program.chain(libraries.rev()).find_map(in_mapping).unwrap_or_default()
    }

    /// The key comes last, since other threads may be searching the list.
    pub fn add_target(
        &self,
        installed: &mut Installed,
        tid: Tid,
        (target, callee): (u64, u64),
    ) -> io::Result<()> {
        let Installed { counted, stubs, targets, .. } = installed;
        let has_room =
            targets.len() < MAX_TARGETS as usize && targets.iter().all(|known| known.0 != target);
        let Some(data) = counted.plan.timing_data().filter(|_| has_room) else { return Ok(()) };
        let address = stubs.addresses.start + data + 8 + 16 * targets.len() as u64;
        targets.push((target, callee));
        self.kernel.write(tid, address + 8, &callee.to_le_bytes())?;
        self.kernel.write(tid, address, &target.to_le_bytes())
    }
}

/// Returns the exports called `name`, followed by the implementations of any that are IFUNCs.
fn definitions(binary: &Binary, name: &[u8]) -> Vec<u64> {
    let exports = binary.file.dynamic.exports().filter(|at| at.0 == name);
    let entries = Vec::from_iter(exports.map(|(_, address)| address));
    let resolvers = entries.iter().filter_map(|&entry| {
        binary.code_map().at(entry).filter(|&code| binary.code_map().is_ifunc(code))
    });
    entries.iter().copied().chain(resolvers.flat_map(|code| versions(binary, code))).collect()
}
