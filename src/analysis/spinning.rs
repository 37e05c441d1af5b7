//! Sets the time apart in which a parallel runtime waits on a CPU. Such a sample ends in a row of its own.
//!
//! Only a runtime's own code can spin. So whatever it calls that may be work, such as a task, a
//! kernel of linear algebra or `memcpy`, is left as it is.

use std::borrow::Cow;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Located;
use crate::elf::{Binary, Code, is_counter_reader, is_hint_function, spin_loops};
use crate::model::{
    Frame, FunctionKind, NamedPlace, RecordedObject, Recording, Runtime, Sample, Source, State,
};
use crate::paths::file_name;

/// MPI polls without a hint. Each of these asks all transports for news, and is called until there is some.
const PROGRESS_FUNCTIONS: [&str; 5] = [
    "opal_progress",
    "ucp_worker_progress",
    "MPIDI_CH3I_Progress",
    "MPIDI_progress_test",
    "MPID_Progress_wait",
];
/// A waiting loop reads the time through these, to know when to give up.
const CLOCKS: [&str; 3] = ["clock_gettime", "gettimeofday", "opal_timer_"];

/// A function, as its object and its start.
type Function = (u32, u64);

pub fn set_apart<'r>(recording: Cow<'r, Recording>, objects: &[Located]) -> Cow<'r, Recording> {
    let runtimes =
        Vec::from_iter(recording.objects.iter().map(|at| Runtime::of(&at.path.to_string_lossy())));
    // An import's self times stay those that its own tool shows.
    if recording.source != Source::Run || runtimes.iter().all(Option::is_none) {
        return recording;
    }
    let mut judge = Judge {
        recorded: &recording.objects,
        objects,
        runtimes,
        loops: FxHashMap::default(),
        polling: FxHashSet::default(),
    };
    for (stack, _) in recording.samples.by_stack() {
        judge.learn_polling(&Vec::from_iter(recording.samples.stacks.frames(stack)));
    }
    let mut names = recording.names.clone();
    // A thread that sleeps in such a loop does not spin.
    let mut samples = recording.samples.only(State::Running).rewrite(|mut frames| {
        let Some((depth, object, address)) = judge.waiting_frame(&frames) else { return frames };
        let name = format!("<spinning in {}>", file_name(&recording.objects[object as usize].path));
        let place = NamedPlace {
            object: Some(object),
            kind: FunctionKind::Spinning,
            name,
            ..NamedPlace::default()
        };
        let index = names.iter().rposition(|known| *known == place).unwrap_or_else(|| {
            names.push(place);
            names.len() - 1
        });
        // The frame is now a caller, from whose address a reader steps back.
        frames.splice(
            ..=depth,
            [Frame::Named(index as u32), Frame::Native { object, address: address + 1 }],
        );
        frames
    });
    let waiting = recording.samples.only(State::Waiting);
    let stacks = samples.stacks.graft(&waiting.stacks, |frame| frame);
    samples.list.extend(
        waiting.list.iter().map(|&sample| Sample { stack: stacks[sample.stack.index()], ..sample }),
    );
    Cow::Owned(Recording { samples, names, ..recording.into_owned() })
}

struct Judge<'j, 'a> {
    recorded: &'j [RecordedObject],
    objects: &'j [Located<'a>],
    runtimes: Vec<Option<Runtime>>,
    loops: FxHashMap<Function, Vec<Range<u64>>>,
    /// The functions of MPI whose own code does nothing but ask for news.
    polling: FxHashSet<Function>,
}

impl<'j, 'a> Judge<'j, 'a> {
    /// Records the MPI polling functions in `frames`: each progress function, the transport function
    /// that it calls, and for UCX its caller in MPI.
    fn learn_polling(&mut self, frames: &[Frame]) {
        let of_mpi = |depth: usize| {
            let (object, _, _, code) = self.code(*frames.get(depth)?, depth)?;
            self.runtimes[object as usize]
                .filter(|runtime| runtime.is_mpi())
                .map(|runtime| ((object, code.start), runtime))
        };
        let mut found = Vec::new();
        for depth in (0..frames.len()).filter(|&depth| of_mpi(depth).is_some()) {
            if self
                .symbol(frames[depth], depth)
                .is_some_and(|name| PROGRESS_FUNCTIONS.contains(&name))
            {
                let caller = of_mpi(depth).filter(|at| at.1 == Runtime::Ucx).and(of_mpi(depth + 1));
                found.extend(
                    [of_mpi(depth), depth.checked_sub(1).and_then(of_mpi), caller]
                        .into_iter()
                        .flatten(),
                );
            }
        }
        self.polling.extend(found.into_iter().map(|(function, _)| function));
    }

    /// Returns the depth, the object and the address of the frame that waits.
    fn waiting_frame(&mut self, frames: &[Frame]) -> Option<(usize, u32, u64)> {
        let depth =
            (0..frames.len()).find(|&depth| !self.only_passes_time(frames[depth], depth))?;
        let (object, address, binary, code) = self.code(frames[depth], depth)?;
        self.runtimes[object as usize]?;
        let loops =
            self.loops.entry((object, code.start)).or_insert_with(|| spin_loops(binary, code));
        let is_in_loop = loops
            .get(loops.partition_point(|at| at.end <= address))
            .is_some_and(|at| at.start <= address);
        (is_in_loop || self.polling.contains(&(object, code.start)))
            .then_some((depth, object, address))
    }

    /// Whether a waiting loop that calls this frame is still only waiting.
    fn only_passes_time(&self, frame: Frame, depth: usize) -> bool {
        let Frame::Native { object, .. } = frame else { return false };
        let path = self.recorded[object as usize].path.as_os_str();
        let is_clock = |name: &str| CLOCKS.iter().any(|clock| name.contains(clock));
        path == RecordedObject::KERNEL
            || path == RecordedObject::VDSO
            || self.symbol(frame, depth).is_some_and(is_clock)
            || self.code(frame, depth).is_some_and(|(_, _, binary, code)| {
                is_counter_reader(binary, code)
                    || is_hint_function(binary, code) && spin_loops(binary, code).is_empty()
            })
    }

    /// Also returns the frame's object, and an address within its instruction.
    fn code(&self, frame: Frame, depth: usize) -> Option<(u32, u64, &'j Binary<'a>, Code)> {
        let Frame::Native { object, address } = frame else { return None };
        let (binary, address) =
            (self.objects[object as usize].binary()?, address.checked_sub(u64::from(depth > 0))?);
        Some((object, address, binary, binary.code_map().at(address)?))
    }

    fn symbol(&self, frame: Frame, depth: usize) -> Option<&'a str> {
        let (_, _, binary, code) = self.code(frame, depth)?;
        str::from_utf8(binary.code_map().naming(code)?.symbol).ok()
    }
}
