//! What a report does not know, or doubts, as facts. `analysis::notes` puts them into words.

use std::ops::Range;
use std::path::PathBuf;

use super::{CpuTime, Source};

/// Some of a profile's samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub samples: u64,
    pub total: u64,
}

/// The first few of what may be very many, and costly to name.
#[derive(Clone, Debug, PartialEq)]
pub struct Examples<T> {
    pub first: Vec<T>,
    pub all: usize,
}

impl<T> Examples<T> {
    const MOST: usize = 6;

    pub fn of(items: impl ExactSizeIterator<Item = T>) -> Self {
        Self { all: items.len(), first: items.take(Self::MOST).collect() }
    }
}

/// A limit of the data. A `command` is the recorded one, if that is known.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    // Readers find these.
    ArcTableFull {
        limit: u64,
    },
    BinNearWrap,
    EndsWithinNumber,
    HighFrequency {
        rate: u64,
        usual_rate: u64,
    },
    MapCutShort,
    OtherBuildsLoaded {
        paths: Vec<String>,
    },
    RepeatedArcs {
        repeats: u64,
        could_be_one_run: bool,
    },
    SecondProfile,

    // The profile does not suit the ELF file.
    MisplacedArcs {
        object: String,
        arcs: u64,
        calls: u64,
    },
    RangeEndsElsewhere {
        program: PathBuf,
        range: Range<u64>,
    },
    SamplesOutsideCode {
        object: String,
        share: Share,
    },

    // Counts are missing or doubtful.
    BypassedPlt {
        names: Examples<String>,
    },
    CanFork,
    CanStartThreads,
    NoPltCalls {
        command: Option<Vec<String>>,
    },
    NoPrologueCalls,
    /// The functions that share each counter, most calls first.
    SharedCounters {
        groups: Examples<Vec<String>>,
    },
    UncountedClones,

    // Time is missing.
    CutStacks {
        share: Share,
    },
    FewSamples {
        samples: u64,
    },
    KernelNotSampled {
        cpu: CpuTime,
    },
    LostSamples {
        samples: u64,
    },
    NoSamples,
    NoSamplesInLibrary {
        command: Option<Vec<String>>,
    },
    NoSamplesInProgram {
        command: Option<Vec<String>>,
        own_library: Option<PathBuf>,
    },
    TimeOutsideLibrary {
        sampled_seconds: f64,
        cpu: CpuTime,
        command: Option<Vec<String>>,
    },

    // Names and lines are missing or doubtful.
    /// Each object with its problem.
    DebugData {
        problems: Vec<(String, String)>,
    },
    /// The names of each row that stands for several functions.
    FoldedFunctions {
        groups: Vec<Vec<String>>,
    },
    /// Each path with the reason.
    MissingObjects {
        objects: Vec<(String, String)>,
        share: Share,
    },
    NoLines {
        objects: Vec<String>,
    },
    Stripped {
        objects: Vec<String>,
        share: Share,
    },

    Unlike(Unlikeness),
    /// A note from a saved report, whose kind this release may not know.
    Saved {
        kind: String,
        message: String,
    },
    /// It holds for these among several inputs.
    InFiles {
        files: Vec<String>,
        finding: Box<Finding>,
    },
    InOldProfile(Box<Finding>),
    InNewProfile(Box<Finding>),
}

/// Why the two sides of a diff are hard to compare.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unlikeness {
    Recorders { old: Source, new: Source },
    InlinedRows,
    Narrowed,
}

impl Finding {
    /// The stable name of the note that it becomes.
    pub fn kind(&self) -> &str {
        use NoteKind as Kind;
        let kind = match self {
            Self::Saved { kind, .. } => return kind,
            Self::InFiles { finding, .. }
            | Self::InOldProfile(finding)
            | Self::InNewProfile(finding) => return finding.kind(),
            Self::ArcTableFull { .. } => Kind::ArcTableFull,
            Self::BinNearWrap => Kind::BinNearWrap,
            Self::BypassedPlt { .. } | Self::UncountedClones => Kind::PartialCounts,
            Self::CanFork | Self::SecondProfile => Kind::ForkedChild,
            Self::CanStartThreads => Kind::Threads,
            Self::CutStacks { .. } => Kind::CutStacks,
            Self::DebugData { .. } => Kind::DebugData,
            Self::EndsWithinNumber | Self::MapCutShort => Kind::Truncated,
            Self::FewSamples { .. } => Kind::FewSamples,
            Self::FoldedFunctions { .. } => Kind::SharedCode,
            Self::HighFrequency { .. } => Kind::HighFrequency,
            Self::KernelNotSampled { .. } | Self::TimeOutsideLibrary { .. } => Kind::TimeOutside,
            Self::LostSamples { .. } => Kind::LostSamples,
            Self::MisplacedArcs { .. }
            | Self::OtherBuildsLoaded { .. }
            | Self::RangeEndsElsewhere { .. }
            | Self::SamplesOutsideCode { .. } => Kind::StaleProfile,
            Self::MissingObjects { .. } => Kind::MissingObject,
            Self::NoLines { .. } => Kind::NoLines,
            Self::NoPltCalls { .. } | Self::NoPrologueCalls => Kind::NoCalls,
            Self::NoSamples | Self::NoSamplesInLibrary { .. } | Self::NoSamplesInProgram { .. } => {
                Kind::NoSamples
            }
            Self::RepeatedArcs { .. } => Kind::RepeatedRuns,
            Self::SharedCounters { .. } => Kind::SharedCounter,
            Self::Stripped { .. } => Kind::Stripped,
            Self::Unlike(_) => Kind::UnlikeProfiles,
        };
        kind.name()
    }

    pub fn is(&self, kind: NoteKind) -> bool {
        self.kind() == kind.name()
    }
}

/// The kinds that this release gives. A saved report may hold others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoteKind {
    ArcTableFull,
    BinNearWrap,
    CutStacks,
    DebugData,
    FewSamples,
    ForkedChild,
    HighFrequency,
    LostSamples,
    MissingObject,
    NoCalls,
    NoLines,
    NoSamples,
    PartialCounts,
    RepeatedRuns,
    SharedCode,
    SharedCounter,
    StaleProfile,
    Stripped,
    Threads,
    TimeOutside,
    Truncated,
    UnlikeProfiles,
}

impl NoteKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::ArcTableFull => "arc-table-full",
            Self::BinNearWrap => "bin-near-wrap",
            Self::CutStacks => "cut-stacks",
            Self::DebugData => "debug-data",
            Self::FewSamples => "few-samples",
            Self::ForkedChild => "forked-child",
            Self::HighFrequency => "high-frequency",
            Self::LostSamples => "lost-samples",
            Self::MissingObject => "missing-object",
            Self::NoCalls => "no-calls",
            Self::NoLines => "no-lines",
            Self::NoSamples => "no-samples",
            Self::PartialCounts => "partial-counts",
            Self::RepeatedRuns => "repeated-runs",
            Self::SharedCode => "shared-code",
            Self::SharedCounter => "shared-counter",
            Self::StaleProfile => "stale-profile",
            Self::Stripped => "stripped",
            Self::Threads => "threads",
            Self::TimeOutside => "time-outside",
            Self::Truncated => "truncated",
            Self::UnlikeProfiles => "unlike-profiles",
        }
    }
}
