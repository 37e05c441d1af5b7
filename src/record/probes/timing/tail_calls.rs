//! A timed call can end in any function that it jumps to, through a PLT or a pointer. A probe that meets a
//! new target waits, while soprof puts probes there too and adds it to the list that the probe searches.

use std::io;

use super::threads::SlotFile;
use crate::elf::Binary;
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
        let mut outdated = Vec::new();
        for question in &mut questions {
            question.callee =
                self.past_plt(process, tid, question.target).unwrap_or(question.target);
            outdated.extend(self.follow(process, tid, question.callee));
        }
        outdated.sort_unstable();
        outdated.dedup();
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

    /// Plans probes for the function at `callee`. Returns the index of its mapping if that lacks them.
    fn follow(&mut self, process: &Process, tid: Tid, callee: u64) -> Option<usize> {
        let index =
            process.loaded.iter().position(|loaded| loaded.code.addresses.contains(&callee))?;
        let Loaded { code, module, state } = &process.loaded[index];
        let offset = code.offset + (callee - code.addresses.start);
        let address =
            with_binary(self.kernel, tid, code, |binary| binary.file.address_of_offset(offset))??;
        let has_probes =
            matches!(state, State::Counted(at) if at.counted.plan.has_timing_probes(address));
        (!has_probes && self.modules.follow(*module, address, self.kernel, tid, code))
            .then_some(index)
    }

    /// If `target` is in a PLT, returns where that leads. Until ld.so has bound the slot, the name must
    /// tell. A wrong guess leaves one call untimed.
    fn past_plt(&self, process: &Process, tid: Tid, target: u64) -> Option<u64> {
        let Loaded { code, .. } =
            process.loaded_before(target).filter(|at| at.code.addresses.contains(&target))?;
        let (bound, name) = with_binary(self.kernel, tid, code, |binary| {
            let address =
                binary.file.address_of_offset(code.offset + (target - code.addresses.start))?;
            let code_map = binary.code_map();
            code_map.is_in_stub(address).then_some(())?;
            let (stub, bias) =
                (code_map.stub(code_map.at(address)?)?, target.wrapping_sub(address));
            let bound = self.kernel.read_word(tid, stub.relocation.slot.wrapping_add(bias));
            let name = binary.file.dynamic.name(stub.relocation.symbol).map(<[u8]>::to_vec);
            Some((bound.filter(|at| !code_map.is_in_stub(at.wrapping_sub(bias))), name))
        })??;
        let definition = |Loaded { code, .. }: &Loaded| {
            let find = |binary: &Binary| {
                let (_, address) =
                    binary.file.dynamic.exports().find(|at| Some(at.0) == name.as_deref())?;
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
