//! What any sampler reports of a running program.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::elf::Architecture;
use crate::model::{
    Copies, Coverage, ExactArc, InstructionCounts, Moved, RecordedObject, Skip, Startup, Timings,
};
use crate::scripts::ScriptStack;

#[derive(Debug, PartialEq)]
pub struct Event {
    /// The time is in nanoseconds of the monotonic clock.
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub kind: EventKind,
}

#[derive(Debug, PartialEq)]
pub enum EventKind {
    Sample(Box<Snapshot>),
    Chain(Chain),
    /// The thread has waited for this many more ticks where it was last seen waiting.
    StillWaiting(u64),
    Map(MappedCode),
    Unmap(Range<u64>),
    /// soprof's own code is now in the process.
    Stubs(Stubs),
    /// The stubs that started at this address are gone with their object.
    StubsGone(u64),
    /// A file that [`EventKind::Counts`] may refer to. They are numbered from 0.
    Module(MappedCode),
    /// All the calls so far.
    Counts(Box<Counts>),
    /// The totals of all timed calls so far. A function's index is the number of its timer.
    Timings(Box<Timings<FilePlace>>),
    TimedCalls(Box<TimedCalls>),
    /// The times of loading so far. Its objects are modules.
    Startup(Box<Startup>),
    /// The slow calls of all threads, since the last such event and `until` that time.
    CallLog {
        until: u64,
        threads: Vec<ThreadCalls>,
    },
    /// A sentence on how tracing has changed what the program did.
    Interference(String),
    /// A sentence on why an interpreter's stacks are not read.
    NoScripts(String),
    /// The portable sampler takes over from perf.
    Handover {
        /// The portable sampler's period, as a multiple of perf's.
        ticks: u64,
        /// Each process that it follows, with the number of its threads.
        processes: Vec<(u32, usize)>,
    },
    /// The thread has become a new program, with this name.
    Exec(String),
    Rename(String),
    /// This makes a thread if the parent's process is the same, and otherwise a process.
    Fork {
        parent_pid: u32,
        parent_tid: u32,
    },
    Exit,
    /// This many samples were dropped.
    Lost(u64),
    /// The kernel skips samples for a while, because they come too fast.
    Throttled,
    /// Threads ran for only about this many microseconds at a time.
    ShortBursts(u32),
}

/// A thread at one tick of its clock.
#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub weight: Weight,
    pub in_kernel: bool,
    /// This is `None` once the thread has given up its user state.
    pub registers: Option<Registers>,
    /// The copy starts at the stack pointer.
    pub stack: Vec<u8>,
    /// One for each interpreter in the process whose stacks are read.
    pub scripts: Vec<ScriptStack>,
}

/// A sample of perf's without a copy of the stack.
#[derive(Debug, PartialEq)]
pub struct Chain {
    pub ticks: u64,
    pub in_kernel: bool,
    /// The interrupted instruction comes first, and then its callers.
    pub addresses: Vec<u64>,
    pub origin: ChainOrigin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChainOrigin {
    /// The kernel has found return addresses by frame pointers.
    FramePointers,
    /// The CPU has kept the addresses of the calls themselves, in its last branch records.
    BranchRecords,
    /// The callers come in a later chain, which has this cookie too.
    Deferred(u64),
    /// This is that later chain. It is no sample.
    Delivered(u64),
}

/// How many ticks a snapshot stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weight {
    /// The thread ran for `ticks`, and waited for a CPU for `queued` more.
    Running {
        ticks: u64,
        queued: u64,
    },
    Blocked(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Registers {
    pub architecture: Architecture,
    pub pc: u64,
    /// The index is the register's number in DWARF.
    pub values: [Option<u64>; 32],
}

#[derive(Clone, Debug, PartialEq)]
pub struct MappedCode {
    pub addresses: Range<u64>,
    /// Where in the file the first address is.
    pub offset: u64,
    /// The kernel gives a path, or a name such as `[vdso]` or `//anon`.
    pub path: PathBuf,
    pub identity: FileIdentity,
}

impl MappedCode {
    /// Returns the path without the kernel's remark that the file was deleted.
    pub fn plain_path(&self) -> &Path {
        let path = self.path.as_os_str().as_bytes();
        Path::new(OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)))
    }

    /// Whether it is neither a file nor the vdso.
    pub fn is_anonymous(&self) -> bool {
        let path = self.path.as_os_str().as_bytes();
        !path.starts_with(b"/") && path != RecordedObject::VDSO.as_bytes()
            || path.starts_with(b"//")
    }

    /// Whether it is `whole`, or what `mprotect` has left of that.
    pub fn is_within(&self, whole: &Self) -> bool {
        self.identity == whole.identity
            && whole.addresses.contains(&self.addresses.start)
            && self.offset.wrapping_sub(whole.offset)
                == self.addresses.start - whole.addresses.start
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileIdentity {
    BuildId(String),
    Inode { major: u32, minor: u32, inode: u64, generation: u64 },
}

/// The code that counts the calls of one object.
#[derive(Clone, Debug, PartialEq)]
pub struct Stubs {
    pub addresses: Range<u64>,
    /// The object's code that leads to them.
    pub patched: Range<u64>,
    /// What is added to the object's ELF addresses.
    pub bias: u64,
    /// In all other parts of the stubs, a call has just been made.
    pub moved: Arc<[Moved]>,
    /// The offsets at which a stub has a stack frame of its own, sorted.
    pub frames: Arc<[Range<u32>]>,
    /// Our jumps in the object's padding and unused code, sorted, each with the ELF address that leads there.
    pub trampolines: Arc<[(u64, u64)]>,
    pub copies: Arc<Copies>,
}

impl Stubs {
    /// For code that stands for none of the program's, and leaves the stack alone.
    pub fn plain(addresses: Range<u64>) -> Self {
        let (moved, frames, trampolines, copies) = Default::default();
        Self { addresses, patched: 0..0, bias: 0, moved, frames, trampolines, copies }
    }

    pub fn contains(&self, pc: u64) -> bool {
        self.addresses.contains(&pc) || self.before_trampoline(pc).is_some()
    }

    /// The address in the program's own code that `pc` stands for.
    pub fn origin(&self, pc: u64) -> Option<u64> {
        let moved = || Moved::origin_of(&self.moved, pc.checked_sub(self.addresses.start)?);
        Some(self.before_trampoline(pc).or_else(moved)?.wrapping_add(self.bias))
    }

    /// Whether `pc` is in the copy of a function.
    pub fn is_in_copy(&self, pc: u64) -> bool {
        self.copies.has_offset(pc.wrapping_sub(self.addresses.start))
    }

    /// If `pc` is in a probe within a function's copy, returns the address of the instruction after that.
    pub fn probed_instruction(&self, pc: u64) -> Option<u64> {
        let offset = pc.wrapping_sub(self.addresses.start);
        let is_in_function = self.copies.has_offset(offset) || self.copies.has_landing_at(offset);
        Some(
            Moved::next_origin(&self.moved, offset)
                .filter(|_| is_in_function)?
                .wrapping_add(self.bias),
        )
    }

    pub fn has_frame_at(&self, pc: u64) -> bool {
        let offset = pc.wrapping_sub(self.addresses.start) as u32;
        let next = self.frames.partition_point(|range| range.end <= offset);
        self.frames.get(next).is_some_and(|range| range.start <= offset)
    }

    /// If `pc` is at a trampoline, returns the ELF address that leads there.
    pub fn before_trampoline(&self, pc: u64) -> Option<u64> {
        let position =
            self.trampolines.binary_search_by_key(&pc.wrapping_sub(self.bias), |at| at.0);
        Some(self.trampolines[position.ok()?].1)
    }
}

/// A place in a module's file, or `None` in code that is in no file.
pub type FilePlace = Option<(u32, u64)>;

/// This is [`crate::model::ExactCounts`] with places in modules instead of addresses in objects.
#[derive(Debug, Default, PartialEq)]
pub struct Counts {
    pub arcs: Vec<ExactArc<FilePlace>>,
    pub skipped: Vec<(FilePlace, Skip)>,
    pub instructions: Option<InstructionCounts<FilePlace>>,
    pub coverage: Coverage,
}

/// Timed calls of one thread, with a copy of its stack.
#[derive(Debug, PartialEq)]
pub struct TimedCalls {
    /// The process's mappings, each with its offset and its module. The process itself may be gone.
    pub code: Vec<(Range<u64>, u64, u32)>,
    /// Where the copy starts.
    pub stack_pointer: u64,
    pub stack: Vec<u8>,
    /// The thread's registers, if the calls have not ended. Some may then have been left by `longjmp`.
    pub running: Option<Registers>,
    pub calls: Vec<TimedCall>,
}

#[derive(Debug, PartialEq)]
pub struct TimedCall {
    pub timer: u32,
    pub times: Range<u64>,
    pub arguments: [u64; 6],
    /// Those that unwinding needs, as they were at the function's entry.
    pub registers: Registers,
}

#[derive(Debug, PartialEq)]
pub struct ThreadCalls {
    pub tid: u32,
    pub ended: Vec<EndedCall>,
    /// When the outermost call began that has not ended.
    pub open_since: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub struct EndedCall {
    pub times: Range<u64>,
    /// Its duration, which is without any time in which it waited for soprof.
    pub nanoseconds: u64,
}

impl From<Range<u64>> for EndedCall {
    fn from(times: Range<u64>) -> Self {
        Self { nanoseconds: times.end.saturating_sub(times.start), times }
    }
}
