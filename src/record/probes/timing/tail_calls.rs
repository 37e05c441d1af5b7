//! A timed call can end in any function that it jumps to, through a PLT or a pointer. A probe that meets a
//! new target waits, while soprof puts probes there too and adds it to the list that the probe searches.

use std::collections::BTreeSet;
use std::io;

use super::threads::SlotFile;
use crate::elf::{Binary, Relocation};
use crate::patch::timers::{MAX_TARGETS, header};
use crate::record::kernel::Tid;
use crate::record::objects::with_binary;
use crate::record::probes::process::{Installed, Loaded, Process, State};
use crate::record::probes::state::{Counting, Tracer};

/// After this many failures to stop the threads, calls that go to the target stay untimed.
const MAX_ATTEMPTS: u32 = 50;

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
        let mut callees = Vec::new();
        for Loaded { code, module, .. } in &process.loaded {
            let plan = self
                .modules
                .has_timers(*module)
                .then(|| self.modules.plan(*module, self.kernel, tid, code));
            let Some(Ok(counted)) = plan else { continue };
            let resolve = |binary: &Binary| {
                let bias = counted.segments.bias(code)?;
                let imports = counted.plan.tail_imports.iter();
                callees.extend(
                    imports.filter_map(|&at| self.past_slot(process, tid, (binary, bias), at)),
                );
                Some(())
            };
            with_binary(self.kernel, tid, code, resolve);
        }
        self.follow(process, tid, callees);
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

    /// If `target` is in a PLT, returns where that leads.
    fn past_plt(&self, process: &Process, tid: Tid, target: u64) -> Option<u64> {
        let Loaded { code, .. } = process.loaded_at(target)?;
        with_binary(self.kernel, tid, code, |binary| {
            let address =
                binary.file.address_of_offset(code.offset + (target - code.addresses.start))?;
            let code_map = binary.code_map();
            code_map.is_in_stub(address).then_some(())?;
            let slot = code_map.stub(code_map.at(address)?)?.relocation;
            self.past_slot(process, tid, (binary, target.wrapping_sub(address)), slot)
        })?
    }

    /// Returns where a GOT slot of `binary` leads. Until ld.so has bound it, the name must tell. A wrong
    /// guess leaves one call untimed.
    fn past_slot(
        &self,
        process: &Process,
        tid: Tid,
        (binary, bias): (&Binary, u64),
        Relocation { slot, symbol, .. }: Relocation,
    ) -> Option<u64> {
        let is_bound = |&word: &u64| {
            process.loaded_at(word).is_some()
                && !binary.code_map().is_in_stub(word.wrapping_sub(bias))
        };
        let bound = self.kernel.read_word(tid, slot.wrapping_add(bias)).filter(is_bound);
        let name = binary.file.dynamic.name(symbol);
        let definition = |Loaded { code, .. }: &Loaded| {
            let find = |binary: &Binary| {
                let (_, address) = binary.file.dynamic.exports().find(|at| Some(at.0) == name)?;
                let first = binary.file.address_of_offset(code.offset)?;
                Some(code.addresses.start.wrapping_add(address.wrapping_sub(first)))
            };
            with_binary(self.kernel, tid, code, find)?.filter(|at| code.addresses.contains(at))
        };
        // ld.so searches the program first, which lies lowest, and maps each library below the last.
        let (program, libraries) = process.loaded.split_first()?;
        bound.or_else(|| [program].into_iter().chain(libraries.iter().rev()).find_map(definition))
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
