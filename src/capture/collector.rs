//! Follows a program through its events, and unwinds each sample as it comes.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::address_spaces::AddressSpaces;
use super::counts;
use super::events::{Event, EventKind, MappedCode, Snapshot, Weight};
use super::tally::Tally;
use super::tasks::Tasks;
use super::unwinder::{self, Cursor, Unwinder, Unwound};
use crate::elf::Binary;
use crate::model::{
    CutPlace, ExactCounts, Frame, Obstacles, RecordedObject, Sample, StackId, State, Task,
};

const MOST_FRAMES: usize = 4096;
const MOST_CUT_PLACES: usize = 100;

/// The same for all mappings of one file.
pub type FileId = usize;

/// Where the content of mapped files comes from.
pub trait MappedFiles<'a> {
    /// Hears of each mapping, before the program can delete or rebuild the file.
    fn open(&mut self, pid: u32, time: u64, mapped: &MappedCode) -> FileId;

    /// Stands for code in no file, such as [`RecordedObject::KERNEL`].
    fn without_file(&mut self, name: &'static str) -> FileId;

    /// Makes `file` one of the recording's objects, because a stack touches it. Returns its index.
    fn object(&mut self, file: FileId) -> u32;

    /// Whether it stands for a file, readable or not.
    fn is_file(&self, file: FileId) -> bool;

    /// Only after [`Self::object`].
    fn binary(&self, file: FileId) -> Option<&Binary<'a>>;
}

#[derive(Clone, Copy)]
struct Walked {
    stack: StackId,
    is_cut: bool,
}

pub struct Collector<F> {
    pub files: F,
    pub tally: Tally,
    pub lost_samples: u64,
    pub cut_samples: u64,
    pub obstacles: Obstacles,
    pub counts: Option<ExactCounts>,
    modules: Vec<FileId>,
    /// By object and address: the samples whose stacks were cut there.
    cut_places: FxHashMap<(u32, u64), u64>,
    /// Where each thread was last seen waiting.
    waits: FxHashMap<u32, Walked>,
    spaces: AddressSpaces,
    tasks: Tasks,
    unwinder: Unwinder,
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
            obstacles: Obstacles::default(),
            counts: None,
            modules: Vec::new(),
            cut_places: FxHashMap::default(),
            waits: FxHashMap::default(),
            spaces: AddressSpaces::default(),
            tasks: Tasks::default(),
            unwinder: Unwinder::default(),
            start: None,
        }
    }

    /// Events must come in the order of their times.
    pub fn take(&mut self, Event { time, pid, tid, kind }: Event) {
        let start = *self.start.get_or_insert(time);
        let milliseconds = (time.saturating_sub(start) / 1_000_000).try_into().unwrap_or(u32::MAX);
        match kind {
            EventKind::Sample(snapshot) => {
                let walked = self.walk(pid, &snapshot);
                let (running, waiting) = match snapshot.weight {
                    Weight::Running { ticks, queued } => (ticks, queued),
                    Weight::Blocked(ticks) => {
                        self.waits.insert(tid, walked);
                        (0, ticks)
                    }
                };
                self.add(walked, (pid, tid), milliseconds, State::Running, running);
                self.add(walked, (pid, tid), milliseconds, State::Waiting, waiting);
            }
            EventKind::StillWaiting(ticks) => {
                if let Some(&walked) = self.waits.get(&tid) {
                    self.add(walked, (pid, tid), milliseconds, State::Waiting, ticks);
                }
            }
            EventKind::Unmap(addresses) => self.spaces.unmap(pid, addresses),
            EventKind::Stubs(stubs) => self.spaces.add_stubs(pid, stubs),
            EventKind::StubsGone(start) => self.spaces.remove_stubs(pid, start),
            EventKind::Module(mapped) => self.modules.push(self.files.open(pid, time, &mapped)),
            EventKind::Counts(all) => {
                self.counts = Some(counts::place(*all, &self.modules, &mut self.files));
            }
            EventKind::Map(mapped) => {
                let file = self.files.open(pid, time, &mapped);
                self.spaces.map(pid, mapped.addresses, mapped.offset, file);
            }
            EventKind::Exec(name) => {
                self.spaces.exec(pid);
                self.tasks.rename(tid, name);
            }
            EventKind::Rename(name) => self.tasks.rename(tid, name),
            EventKind::Fork { parent_pid, parent_tid } => {
                self.spaces.fork(parent_pid, pid);
                self.tasks.fork(parent_tid, tid);
            }
            EventKind::Exit => {
                self.spaces.exit(pid);
                self.waits.remove(&tid);
                self.obstacles.ended_tasks += 1;
            }
            EventKind::Throttled => self.obstacles.throttled = true,
            EventKind::Lost(count) => self.lost_samples += count,
        }
    }

    /// What a sample's `task` is an index into.
    pub fn tasks(&self) -> &[Task] {
        &self.tasks.sampled
    }

    pub fn living_processes(&self) -> usize {
        self.spaces.living()
    }

    /// Those with the most samples.
    pub fn cut_places(&self) -> Vec<CutPlace> {
        let place = |(&(object, address), &samples)| CutPlace { object, address, samples };
        let mut places: Vec<_> = self.cut_places.iter().map(place).collect();
        places.sort_unstable_by_key(|place| (Reverse(place.samples), place.object, place.address));
        places.truncate(MOST_CUT_PLACES);
        places
    }

    fn add(
        &mut self,
        walked: Walked,
        (pid, tid): (u32, u32),
        time: u32,
        state: State,
        weight: u64,
    ) {
        if weight == 0 {
            return;
        }
        let task = self.tasks.index(pid, tid);
        self.tally.add(Sample { stack: walked.stack, task, time, state, weight });
        if walked.is_cut {
            self.cut_samples += weight;
            let frames = self.tally.stacks.frames(walked.stack).enumerate();
            if let Some((depth, Frame::Native { object, address })) = frames.last() {
                let within = address.saturating_sub(u64::from(depth > 0));
                *self.cut_places.entry((object, within)).or_default() += weight;
            }
        }
    }

    fn walk(&mut self, pid: u32, snapshot: &Snapshot) -> Walked {
        let mut frames = Vec::new();
        if snapshot.in_kernel {
            frames.push(self.frame_without_file(RecordedObject::KERNEL));
        }
        let mut is_cut = false;
        // During exec and exit, the user registers belong to no program.
        if let Some(cursor) = Cursor::new(snapshot)
            && (!snapshot.in_kernel || self.spaces.find(pid, cursor.pc()).is_some())
        {
            is_cut = !self.unwind(pid, cursor, &mut frames);
        }
        let stack = self.tally.stacks.intern(&frames).unwrap_or_else(|| {
            let unmapped = self.frame_without_file(RecordedObject::UNMAPPED);
            self.tally.stacks.push(None, unmapped)
        });
        Walked { stack, is_cut }
    }

    fn frame_without_file(&mut self, name: &'static str) -> Frame {
        let file = self.files.without_file(name);
        Frame::Native { object: self.files.object(file), address: 0 }
    }

    /// Moves a cursor in soprof's own code to the program's. Returns false if the stack ends there.
    fn leave_stubs(&mut self, pid: u32, cursor: &mut Cursor, frames: &mut Vec<Frame>) -> bool {
        let Some(stubs) = self.spaces.stubs_at(pid, cursor.pc()) else { return true };
        if let Some(origin) = stubs.origin(cursor.pc()) {
            cursor.move_to(origin);
            return true;
        }
        frames.push(self.frame_without_file(RecordedObject::OVERHEAD));
        cursor.pop_return_address().is_some()
    }

    /// Returns whether the outermost frame was reached.
    fn unwind(&mut self, pid: u32, mut cursor: Cursor, frames: &mut Vec<Frame>) -> bool {
        let mut follows_signal = false;
        // The frames after so many were worked out from the code, and are not confirmed yet.
        let mut certain = None;
        while frames.len() < MOST_FRAMES {
            if cursor.is_interrupted && !self.leave_stubs(pid, &mut cursor, frames) {
                break;
            }
            follows_signal &= cursor.is_interrupted;
            let Some((file, offset)) = self.spaces.find(pid, cursor.instruction()) else { break };
            let object = self.files.object(file);
            // Readers step back one byte from every frame but the first and those after a signal.
            let step_back = u64::from(!frames.is_empty() && !follows_signal);
            let Some(binary) = self.files.binary(file) else {
                // The offset lets a report name it, once the user has found the file.
                let address = if self.files.is_file(file) { offset + step_back } else { 0 };
                frames.push(Frame::Native { object, address });
                break;
            };
            let Some(address) = binary.file.address_of_offset(offset) else {
                frames.push(Frame::Native { object, address: 0 });
                break;
            };
            if certain.is_some() && !unwinder::can_return_to(binary, address + 1) {
                break;
            }
            if !cursor.is_interrupted && self.unwinder.is_planted_return(file, binary, address + 1)
            {
                frames.push(Frame::Native { object, address: address + 1 + step_back });
                return true;
            }
            frames.push(Frame::Native { object, address: address + step_back });
            match self.unwinder.step(&mut cursor, file, binary, address) {
                Unwound::Caller => certain = None,
                Unwound::LikelyCaller => certain = certain.or(Some(frames.len())),
                Unwound::Outermost => return true,
                Unwound::Cut => break,
            }
            follows_signal = cursor.is_interrupted;
        }
        frames.truncate(certain.unwrap_or(usize::MAX));
        false
    }
}
