//! Follows a program through its events, and unwinds each sample as it comes.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::address_spaces::AddressSpaces;
use super::counts;
use super::events::{Event, EventKind, TimedCalls, Weight};
use super::files::{FileId, MappedFiles};
use super::pending::Pending;
use super::tally::Tally;
use super::tasks::Tasks;
use super::timings::CollectedTimings;
use super::walker::{Tables, Walk, Walker};
use crate::model::{
    CutPlace, ExactCounts, Frame, ObjectAddress, Obstacles, RecordedObject, Sample, StackId,
    Startup, State, Task,
};

const MAX_CUT_PLACES: usize = 100;

#[derive(Clone, Copy)]
struct UnwoundStack {
    stack: StackId,
    /// The last frame that was found of a truncated stack, and whether that is the innermost.
    cut: Option<(Frame, bool)>,
    lacks_script: bool,
}

pub struct Collector<F> {
    pub files: F,
    pub tally: Tally,
    pub lost_samples: u64,
    pub cut_samples: u64,
    /// Samples whose chain of frame pointers passed over a caller.
    pub gap_samples: u64,
    /// Samples in a script whose frames could not be placed among the native ones.
    pub unjoined_samples: u64,
    /// Sentences on why an interpreter's stacks were not read.
    pub unread_scripts: Vec<String>,
    /// Whether the portable sampler has taken over from perf.
    pub has_handed_over: bool,
    pub tables: Tables,
    pub obstacles: Obstacles,
    pub counts: Option<ExactCounts>,
    pub timings: CollectedTimings,
    pub startup: Option<Startup>,
    /// Sentences on how tracing has changed what the program did.
    pub interference: Vec<String>,
    /// The counted objects that were sampled in a second mapping, which has no probes.
    pub uncounted_copies: BTreeSet<u32>,
    /// The samples in original code that should have run as a copy.
    pub escapes: BTreeSet<ObjectAddress>,
    modules: Vec<FileId>,
    /// This is `None` unless calls are timed.
    pending: Option<Pending>,
    /// The samples whose stacks were truncated at each object and address.
    cut_places: FxHashMap<(u32, u64), u64>,
    /// Where each thread was last seen waiting.
    waits: FxHashMap<u32, UnwoundStack>,
    spaces: AddressSpaces,
    tasks: Tasks,
    /// The time of the first event.
    start: Option<u64>,
}

impl<'a, F: MappedFiles<'a>> Collector<F> {
    pub fn new(files: F) -> Self {
        Self {
            files,
            tally: Tally::default(),
            lost_samples: 0,
            cut_samples: 0,
            gap_samples: 0,
            unjoined_samples: 0,
            unread_scripts: Vec::new(),
            has_handed_over: false,
            tables: Tables::default(),
            obstacles: Obstacles::default(),
            counts: None,
            timings: CollectedTimings::default(),
            startup: None,
            pending: None,
            interference: Vec::new(),
            uncounted_copies: BTreeSet::new(),
            escapes: BTreeSet::new(),
            modules: Vec::new(),
            cut_places: FxHashMap::default(),
            waits: FxHashMap::default(),
            spaces: AddressSpaces::default(),
            tasks: Tasks::default(),
            start: None,
        }
    }

    /// Events must come in the order of their times.
    pub fn take(&mut self, Event { time, pid, tid, kind }: Event) {
        // perf gives the time 0 to what was there before it started.
        self.start = self.start.or((time > 0).then_some(time));
        match kind {
            EventKind::Sample(snapshot) => {
                let copy = snapshot
                    .registers
                    .as_ref()
                    .and_then(|at| self.spaces.uncounted_copy_at(pid, at.pc));
                if let Some(file) = copy.filter(|&file| self.files.is_file(file)) {
                    self.uncounted_copies.insert(self.files.object(file));
                }
                // In the kernel, a thread has the original address while it takes a signal.
                let pc =
                    snapshot.registers.as_ref().filter(|_| !snapshot.in_kernel).map(|at| at.pc);
                if let Some((file, address)) = pc.and_then(|pc| self.spaces.escape_at(pid, pc)) {
                    self.escapes.insert(ObjectAddress { object: self.files.object(file), address });
                }
                let walk = self.walker(pid, time).unwind(&snapshot);
                let unwound = self.intern(walk);
                let (running, waiting) = match snapshot.weight {
                    Weight::Running { ticks, queued } => (ticks, queued),
                    Weight::Blocked(ticks) => {
                        self.waits.insert(tid, unwound);
                        self.pending.iter_mut().for_each(|pending| pending.begin_wait(tid, time));
                        (0, ticks)
                    }
                };
                self.add(unwound, (pid, tid), time, State::Running, running);
                self.add(unwound, (pid, tid), time, State::Waiting, waiting);
            }
            EventKind::Chain(chain) => {
                let (frames, has_gap) = self.walker(pid, time).follow(&chain);
                let unwound = self.intern(Walk { frames, cut: None, lacks_script: false });
                self.gap_samples += if has_gap { chain.ticks } else { 0 };
                self.add(unwound, (pid, tid), time, State::Running, chain.ticks);
            }
            EventKind::StillWaiting(ticks) => {
                if let Some(&unwound) = self.waits.get(&tid) {
                    let sample = self.sample(unwound, (pid, tid), time, State::Waiting, ticks);
                    match &mut self.pending {
                        Some(pending) => pending.prolong_wait(tid, sample),
                        None => self.tally.add(sample),
                    }
                }
            }
            EventKind::Unmap(addresses) => self.spaces.unmap(pid, addresses),
            EventKind::Stubs(stubs) => self.spaces.add_stubs(pid, stubs),
            EventKind::StubsGone(start) => self.spaces.remove_stubs(pid, start),
            EventKind::Module(mapped) => self.modules.push(self.files.open(pid, time, &mapped)),
            EventKind::Counts(all) => {
                self.counts = Some(counts::place(*all, &self.modules, &mut self.files));
            }
            EventKind::Timings(totals) => self.timings.set_totals(*totals, |entry| {
                counts::address_of(entry, false, &self.modules, &mut self.files)
            }),
            EventKind::TimedCalls(calls) => self.add_timed_calls(&calls, (pid, tid), time),
            EventKind::Startup(so_far) => {
                let objects =
                    Vec::from_iter(self.modules.iter().map(|&file| self.files.object(file)));
                self.startup.insert(Startup::default()).add(*so_far, &objects);
            }
            EventKind::CallLog { until, threads } => {
                let settled = self.pending.get_or_insert_default().settle(until, threads);
                settled.into_iter().for_each(|sample| self.tally.add(sample));
            }
            EventKind::Interference(sentence) => self.interference.push(sentence),
            EventKind::NoScripts(sentence) => self.unread_scripts.push(sentence),
            EventKind::Handover { ticks, processes } => self.hand_over(ticks, &processes),
            EventKind::Map(mapped) => {
                if mapped.path.as_os_str() == RecordedObject::VDSO {
                    self.spaces.set_vdso_end(pid, mapped.addresses.end);
                }
                let file = self.files.open(pid, time, &mapped);
                self.spaces.map(pid, mapped.addresses, mapped.offset, file);
            }
            EventKind::Exec(name) => {
                self.spaces.exec(pid);
                self.tables.generated.exec(pid, time);
                self.tasks.rename(tid, name);
            }
            EventKind::Rename(name) => self.tasks.rename(tid, name),
            EventKind::Fork { parent_pid, parent_tid } => {
                self.spaces.fork(parent_pid, pid);
                if pid != parent_pid {
                    self.tables.generated.fork(parent_pid, pid, time);
                }
                self.tasks.fork(parent_tid, tid);
            }
            EventKind::Exit => {
                if self.spaces.exit(pid) {
                    self.tables.generated.forget(pid);
                }
                self.waits.remove(&tid);
                self.pending.iter_mut().for_each(|pending| pending.end_wait(tid));
                self.obstacles.ended_tasks += 1;
            }
            EventKind::ShortBursts(microseconds) => {
                self.obstacles.burst_microseconds = Some(microseconds)
            }
            EventKind::Throttled => self.obstacles.throttled = true,
            EventKind::Lost(count) => self.lost_samples = self.lost_samples.saturating_add(count),
        }
    }

    /// Returns all samples so far, sorted by stack.
    pub fn samples(&self) -> Vec<Sample> {
        self.tally.samples(self.pending.iter().flat_map(Pending::samples))
    }

    /// A sample's `task` is an index into these.
    pub fn tasks(&self) -> &[Task] {
        &self.tasks.sampled
    }

    pub fn living_processes(&self) -> usize {
        self.spaces.living()
    }

    /// Returns the places at which the most stacks were truncated.
    pub fn cut_places(&self) -> Vec<CutPlace> {
        let place = |(&(object, address), &samples)| CutPlace { object, address, samples };
        let mut places: Vec<_> = self.cut_places.iter().map(place).collect();
        places.sort_unstable_by_key(|place| (Reverse(place.samples), place.object, place.address));
        places.truncate(MAX_CUT_PLACES);
        places
    }

    /// A recording has one frequency, so perf's samples are thinned out to the new sampler's.
    fn hand_over(&mut self, ticks: u64, processes: &[(u32, usize)]) {
        self.has_handed_over = true;
        self.spaces.keep_only(processes);
        // What one sample has too little of goes to the next, so the sum is kept.
        let mut rest = ticks / 2;
        let mut thin = |weight: &mut u64| {
            (*weight, rest) = ((*weight + rest) / ticks, (*weight + rest) % ticks)
        };
        self.tally.reweigh(&mut thin);
        self.pending.iter_mut().for_each(|pending| pending.reweigh(&mut thin));
        let sums = [&mut self.lost_samples, &mut self.cut_samples, &mut self.unjoined_samples];
        sums.into_iter().chain(self.cut_places.values_mut()).for_each(|sum| *sum /= ticks);
    }

    fn add_timed_calls(&mut self, timed: &TimedCalls, (pid, tid): (u32, u32), time: u64) {
        let Self { files, spaces, tables, .. } = self;
        let spaces = &mut spaces.only(pid);
        for (addresses, offset, module) in timed.code.iter().cloned() {
            spaces.map(pid, addresses, offset, self.modules[module as usize]);
        }
        let unwind = |snapshot: &_| {
            let walk = Walker::new(files, spaces, tables, (pid, time)).unwind(snapshot);
            (walk.frames, walk.cut.is_some())
        };
        for call in self.timings.add(timed, (tid, self.start.unwrap_or(0)), unwind) {
            self.pending.get_or_insert_default().add_call(tid, call.times.clone().into());
        }
    }

    fn add(
        &mut self,
        unwound: UnwoundStack,
        (pid, tid): (u32, u32),
        time: u64,
        state: State,
        weight: u64,
    ) {
        if weight == 0 {
            return;
        }
        let sample = self.sample(unwound, (pid, tid), time, state, weight);
        match &mut self.pending {
            Some(pending) => pending.add(tid, time, sample),
            None => self.tally.add(sample),
        }
    }

    /// Also notes where its stack was truncated.
    fn sample(
        &mut self,
        unwound: UnwoundStack,
        (pid, tid): (u32, u32),
        time: u64,
        state: State,
        weight: u64,
    ) -> Sample {
        self.unjoined_samples += if unwound.lacks_script { weight } else { 0 };
        if let Some((last, is_innermost)) = unwound.cut {
            self.cut_samples += weight;
            if let Frame::Native { object, address } = last {
                let within = address.saturating_sub(u64::from(!is_innermost));
                *self.cut_places.entry((object, within)).or_default() += weight;
            }
        }
        let milliseconds = time.saturating_sub(self.start.unwrap_or(0)) / 1_000_000;
        let (task, time) =
            (self.tasks.index(pid, tid), milliseconds.try_into().unwrap_or(u32::MAX));
        Sample { stack: unwound.stack, task, time, state, call_microseconds: 0, weight }
    }

    fn walker(&mut self, pid: u32, time: u64) -> Walker<'_, F> {
        Walker::new(&mut self.files, &self.spaces, &mut self.tables, (pid, time))
    }

    fn intern(&mut self, Walk { frames, cut, lacks_script }: Walk) -> UnwoundStack {
        let stack = self.tally.stacks.intern(&frames).expect("a walk gives at least one frame");
        UnwoundStack { stack, cut: cut.map(|depth| (frames[depth - 1], depth == 1)), lacks_script }
    }
}
