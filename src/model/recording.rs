//! What a recorder saw: addresses, before anything has a name.

use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Note, Source};

/// The deepest stack that an input may hold. Recorders stop at a few thousand frames.
pub const MAX_STACK_DEPTH: usize = 1 << 16;

/// One profile file, or the sum of several. It states how it was taken, so that analysis never
/// asks for its format.
#[derive(Clone, Debug)]
pub struct Recording {
    pub source: Source,
    pub seconds_per_sample: f64,
    pub scope: Scope,
    pub addresses: Addresses,
    /// How `arcs` were taken, if the recorder counts calls at all.
    pub counting: Option<Counting>,
    /// Empty if the file does not name its object. Bins and arcs belong to the first object.
    pub objects: Vec<RecordedObject>,
    pub bins: Vec<Bin>,
    pub arcs: Vec<Arc>,
    pub stacks: Vec<RecordedStack>,
    /// What the reader found wrong with the file.
    pub notes: Vec<Note>,
    pub command: Option<Vec<String>>,
    pub cpu: Option<CpuTime>,
    /// Samples that were taken but never reached the recorder.
    pub lost_samples: u64,
    /// Samples whose stack lacks its outer frames.
    pub cut_samples: u64,
}

impl Recording {
    pub fn new(source: Source, seconds_per_sample: f64, scope: Scope) -> Self {
        Self {
            source,
            seconds_per_sample,
            scope,
            addresses: Addresses::Elf,
            counting: None,
            objects: Vec::new(),
            bins: Vec::new(),
            arcs: Vec::new(),
            stacks: Vec::new(),
            notes: Vec::new(),
            command: None,
            cpu: None,
            lost_samples: 0,
            cut_samples: 0,
        }
    }

    /// `None` if the sum is too large to be real.
    pub fn total_samples(&self) -> Option<u64> {
        let in_stacks = self.stacks.iter().map(|stack| stack.samples);
        let mut samples = self.bins.iter().map(|bin| bin.samples).chain(in_stacks);
        samples.try_fold(0, u64::checked_add).filter(|&total| total <= super::Profile::MAX_COUNT)
    }
}

/// Where samples could fall. Time spent elsewhere left no trace.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    /// One library's executable segments, rounded out to pages.
    Library(Range<u64>),
    /// A program's own code.
    Program(Range<u64>),
    /// Every object in the process, but not the kernel.
    UserSpace,
    /// All CPU time.
    Everything,
}

/// What a frame's address is relative to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addresses {
    Elf,
    FileOffsets,
}

/// Who counted the calls, which decides what an arc can be trusted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counting {
    /// The PLT did. Arcs go from an exact return address to an entry, direct calls are not seen,
    /// and callees within one block of this many bytes share a counter.
    Plt { block: u64 },
    /// The callee did. Arcs end somewhere inside it, and their return address is rounded down to
    /// a bucket of this many bytes.
    Prologue { bucket: u64 },
}

/// A file that was mapped into the program.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RecordedObject {
    /// Where it was, or a name in brackets such as `[vdso]`.
    pub path: PathBuf,
    pub build_id: Option<String>,
    /// The copy that the recording keeps.
    pub copy: Option<PathBuf>,
    pub modified: Option<SystemTime>,
    pub mapping: Option<Mapping>,
}

impl RecordedObject {
    /// Stands for addresses in no file, such as those of code made at run time.
    pub const UNMAPPED: &str = "[unmapped]";
    pub const KERNEL: &str = "[kernel]";

    pub fn is_file(&self) -> bool {
        !self.path.as_os_str().as_encoded_bytes().starts_with(b"[")
    }
}

/// What the kernel said of an object's code: the only means to know a file without a build ID.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mapping {
    /// The part of the file that was mapped as code, if the file was loaded segment by segment.
    pub offsets: Option<Range<u64>>,
    pub inode: u64,
    pub deleted: bool,
}

/// Samples somewhere within `width` bytes.
#[derive(Clone, Copy, Debug)]
pub struct Bin {
    pub address: u64,
    pub width: u8,
    pub samples: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Arc {
    /// A return address, or `None` for a caller outside the object.
    pub from: Option<u64>,
    pub to: u64,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    /// An index into [`Recording::objects`].
    pub object: u32,
    pub address: u64,
}

#[derive(Clone, Debug)]
pub struct RecordedStack {
    /// The interrupted instruction, then return addresses. Never empty.
    pub frames: Vec<Frame>,
    pub samples: u64,
}

/// CPU seconds, as the kernel accounted them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CpuTime {
    pub user: f64,
    pub system: f64,
}

impl CpuTime {
    pub fn total(self) -> f64 {
        self.user + self.system
    }
}
