//! What a report does not know, or doubts, as facts. `analysis::notes` puts them into words.

use std::ops::Range;
use std::path::PathBuf;

use super::{Clock, CpuTime, Growth, Imbalance, NoteKind, PltCost, Runtime, Saving, Skip, Source};

/// Some of a profile's samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub samples: u64,
    pub total: u64,
    /// Then they are sums of weights, and no numbers of samples.
    pub is_weighed: bool,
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

/// How to record the same thing again.
#[derive(Clone, Debug, PartialEq)]
pub struct Rerun {
    /// What goes before `soprof`.
    pub launcher: Vec<String>,
    pub command: Option<Vec<String>>,
    pub source: Source,
    /// See [`super::Recording::options`].
    pub options: Vec<String>,
}

/// The likely reason why samples fall short of the CPU time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortfall {
    ExecuteOnly,
    TooFast,
    BriefTasks { tasks: u64, frequency: u64 },
    BriefBursts { frequency: u64 },
    Unexplained,
}

/// Why code has no row of its own.
#[derive(Clone, Debug, PartialEq)]
pub enum UnknownCause {
    ClosedOrGenerated,
    Anonymous,
    NotInProfile,
    UnreadVdso,
    NoSymbol { object: String },
}

/// A limit of the data.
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
    LoadedTwice,
    TimerTaken {
        program: String,
    },
    Unfinished,
    OtherEvents {
        shown: String,
        /// Each has its name, and its size in words.
        others: Vec<(String, String)>,
    },
    /// A file of folded stacks is a comparison.
    TwoCounts,
    /// A pprof profile's pattern for frames to drop cannot be compiled.
    UnusablePattern,
    /// These samples' deferred call chains are not in the perf.data.
    UndeliveredChains {
        share: Share,
    },
    /// These samples' call stacks fill the CPU's last branch records.
    FullBranchRecords {
        share: Share,
    },
    NoCallers,
    /// These lack a caller, because some function kept no frame pointer.
    LostCallers {
        share: Share,
    },
    /// A perf map that was not used, with the reason.
    DistrustedMap {
        path: String,
        reason: String,
    },
    /// With the files that its child processes wrote.
    NoTimerSamples {
        siblings: Vec<String>,
    },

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
        command: Rerun,
    },
    NoPrologueCalls,
    /// The functions that share each counter, most calls first.
    SharedCounters {
        groups: Examples<Vec<String>>,
    },
    UncountedClones,
    NotCounted {
        failures: Vec<String>,
        skipped: Vec<(Skip, Examples<String>)>,
    },
    UncountedInstructions {
        /// The functions that were left alone, by the reason.
        skipped: Vec<(Skip, Examples<String>)>,
        /// The samples in the counted objects that no count covers.
        share: Share,
        /// The functions that have also run uncounted.
        escaped: Examples<String>,
    },
    NotTimed {
        failures: Vec<String>,
        /// The calls whose end was not seen.
        calls: u64,
    },
    InlinedCalls,
    UncountedJumpers {
        names: Examples<String>,
    },
    UnknownJumpers {
        names: Examples<String>,
    },
    UnplacedTime {
        names: Examples<String>,
        share: Share,
    },

    // Time is missing.
    CutStacks {
        share: Share,
        /// The functions where most of them end.
        ends: Vec<String>,
        /// Whether the portable sampler, which copies more of each stack, is yet to be tried.
        can_copy_more: bool,
    },
    Interference {
        sentences: Vec<String>,
    },
    StartupUnmeasured {
        sentences: Vec<String>,
    },
    SelfLookups {
        objects: Vec<Saving>,
        /// Whether many are of variables, which `-Bsymbolic-functions` leaves as they are.
        has_data: bool,
    },
    PltCalls {
        object: String,
        cost: PltCost,
    },
    TlsCalls {
        object: String,
        percent: f64,
    },
    Spinning {
        percent: f64,
        runtime: Runtime,
    },
    Imbalance(Imbalance),
    SearchPath {
        probes: u64,
        seconds: f64,
    },
    UnusedLibraries {
        objects: Vec<Saving>,
    },
    UnreadScripts {
        sentences: Vec<String>,
    },
    UnjoinedStacks {
        share: Share,
    },
    /// R has kept no source references.
    NoScriptLines,
    IdleThreads {
        threads: u64,
        /// The functions that they waited in.
        places: Vec<String>,
        seconds: f64,
    },
    /// `--time` asks for a range that the buckets are too wide for.
    CoarseTimes {
        bucket_seconds: f64,
    },
    /// The calls that `--slower-than` keeps spent most of their time off the CPU.
    WaitingCalls {
        seconds: f64,
        sampled_seconds: f64,
    },
    /// What another thread did for this part of the time in which slow calls waited, and seldom otherwise.
    Meanwhile {
        percent: f64,
        /// Whether `percent` is of the waits for locks alone.
        is_for_lock: bool,
        tid: u32,
        name: Option<String>,
        /// The outermost function comes first.
        path: Vec<String>,
    },
    /// Constructors spent most of their time off the CPU.
    WaitingConstructors {
        seconds: f64,
        sampled_seconds: f64,
    },
    /// The portable sampler met threads that run only for about this long at a time.
    FrequentWakeups {
        microseconds: u32,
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
    UnsampledTime {
        sampled_seconds: f64,
        cpu_seconds: f64,
        cause: Shortfall,
        command: Rerun,
    },
    NoSamples {
        cpu_seconds: Option<f64>,
    },
    NoSamplesInLibrary {
        command: Rerun,
    },
    NoSamplesInProgram {
        command: Rerun,
        own_library: Option<PathBuf>,
    },
    TimeOutsideLibrary {
        sampled_seconds: f64,
        cpu: CpuTime,
        command: Rerun,
    },

    // Names and lines are missing or doubtful.
    /// Each object with its problem.
    DebugData {
        problems: Vec<(String, String)>,
    },
    /// The names of each row that stands for several functions.
    FoldedFunctions {
        groups: Vec<Vec<String>>,
        /// Exported C functions that were folded look just like aliases.
        may_be_aliases: bool,
    },
    /// Each path with the reason.
    MissingObjects {
        objects: Vec<(String, String)>,
        share: Share,
    },
    UnknownCode {
        causes: Vec<(UnknownCause, Share)>,
    },
    NoLines {
        objects: Vec<String>,
    },
    Stripped {
        objects: Vec<String>,
        share: Share,
    },

    Unlike(Unlikeness),
    /// The new side of a diff has more calls from counted instructions to other code.
    MoreCallsOut {
        calls: Growth,
        callers: Examples<String>,
    },
    /// A note from a saved report, whose kind this release may not know.
    Saved {
        kind: String,
        message: String,
        is_minor: bool,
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
#[derive(Clone, Debug, PartialEq)]
pub enum Unlikeness {
    Recorders { old: Source, new: Source },
    Clocks { old: Clock, new: Clock },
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
            Self::OtherEvents { .. } | Self::TwoCounts => Kind::OtherEvents,
            Self::UnusablePattern => Kind::UndroppedFrames,
            Self::NoCallers
            | Self::LostCallers { .. }
            | Self::UndeliveredChains { .. }
            | Self::FullBranchRecords { .. } => Kind::LostCallers,
            Self::DistrustedMap { .. } => Kind::DistrustedMap,
            Self::CutStacks { .. } => Kind::CutStacks,
            Self::CoarseTimes { .. } => Kind::CoarseTimes,
            Self::IdleThreads { .. } => Kind::IdleThreads,
            Self::Interference { .. } => Kind::Interference,
            Self::StartupUnmeasured { .. } => Kind::StartupUnmeasured,
            Self::SelfLookups { .. } => Kind::SelfLookups,
            Self::PltCalls { .. } => Kind::PltCalls,
            Self::TlsCalls { .. } => Kind::TlsCalls,
            Self::Spinning { .. } => Kind::Spinning,
            Self::Imbalance(_) => Kind::Imbalance,
            Self::SearchPath { .. } => Kind::SearchPath,
            Self::UnusedLibraries { .. } => Kind::UnusedLibrary,
            Self::UnreadScripts { .. } => Kind::UnreadScripts,
            Self::UnjoinedStacks { .. } => Kind::UnjoinedStacks,
            Self::NoScriptLines => Kind::NoScriptLines,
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
            Self::NoSamples { .. }
            | Self::NoTimerSamples { .. }
            | Self::NoSamplesInLibrary { .. }
            | Self::NoSamplesInProgram { .. } => Kind::NoSamples,
            Self::RepeatedArcs { .. } => Kind::RepeatedRuns,
            Self::SharedCounters { .. } => Kind::SharedCounter,
            Self::Stripped { .. } => Kind::Stripped,
            Self::LoadedTwice => Kind::LoadedTwice,
            Self::TimerTaken { .. } | Self::Unfinished | Self::UnsampledTime { .. } => {
                Kind::UnsampledTime
            }
            Self::UnknownCode { .. } => Kind::UnknownCode,
            Self::UncountedJumpers { .. } | Self::UnknownJumpers { .. } => Kind::TailCalls,
            Self::NotCounted { .. } => Kind::NotCounted,
            Self::UncountedInstructions { .. } => Kind::UncountedInstructions,
            Self::NotTimed { .. } => Kind::NotTimed,
            Self::WaitingCalls { .. } => Kind::WaitingCalls,
            Self::Meanwhile { .. } => Kind::Meanwhile,
            Self::WaitingConstructors { .. } => Kind::WaitingConstructors,
            Self::FrequentWakeups { .. } => Kind::FrequentWakeups,
            Self::InlinedCalls => Kind::InlinedCalls,
            Self::MoreCallsOut { .. } => Kind::CallsOut,
            Self::UnplacedTime { .. } => Kind::PartialTotals,
            Self::Unlike(_) => Kind::UnlikeProfiles,
        };
        kind.name()
    }

    /// Whether it touches under 1% of the time.
    pub fn is_minor(&self) -> bool {
        match self {
            Self::CutStacks { share, .. }
            | Self::LostCallers { share }
            | Self::UnjoinedStacks { share }
            | Self::UndeliveredChains { share }
            | Self::FullBranchRecords { share }
            | Self::Stripped { share, .. } => share.samples < share.total.div_ceil(100),
            // An IFUNC's resolver runs once, before the program does.
            Self::NotCounted { failures, skipped } => {
                failures.is_empty() && skipped.iter().all(|(why, _)| *why == Skip::RunsEarly)
            }
            Self::UncountedInstructions { share, escaped, .. } => {
                escaped.all == 0 && share.samples < share.total.div_ceil(100).max(1)
            }
            Self::InlinedCalls => true,
            Self::Saved { is_minor, .. } => *is_minor,
            Self::InFiles { finding, .. }
            | Self::InOldProfile(finding)
            | Self::InNewProfile(finding) => finding.is_minor(),
            _ => false,
        }
    }

    pub fn is(&self, kind: NoteKind) -> bool {
        self.kind() == kind.name()
    }
}
