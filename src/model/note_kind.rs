//! The stable names of notes, and how grave each is.

/// The kinds that this release gives. A saved report may hold others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoteKind {
    ArcTableFull,
    BinNearWrap,
    CallsOut,
    CoarseTimes,
    CutStacks,
    DebugData,
    DistrustedMap,
    FewSamples,
    ForkedChild,
    FrequentWakeups,
    HighFrequency,
    IdleThreads,
    Imbalance,
    InlinedCalls,
    Interference,
    LoadedTwice,
    LostCallers,
    LostSamples,
    MissingObject,
    NoCalls,
    NoLines,
    NoSamples,
    NoScriptLines,
    NotCounted,
    NotTimed,
    OtherEvents,
    PartialCounts,
    PartialTotals,
    PltCalls,
    RepeatedRuns,
    SearchPath,
    SelfLookups,
    SharedCode,
    SharedCounter,
    Spinning,
    StaleProfile,
    StartupUnmeasured,
    Stripped,
    TailCalls,
    Threads,
    TimeOutside,
    TlsCalls,
    Truncated,
    UncountedInstructions,
    UndroppedFrames,
    UnjoinedStacks,
    UnknownCode,
    UnlikeProfiles,
    UnreadScripts,
    UnsampledTime,
    UnusedLibrary,
    WaitingCalls,
    WaitingConstructors,
}

impl NoteKind {
    /// From those that can make a report wrong, by those that leave time out, to those that leave
    /// detail out. The rest come after them.
    const GRAVEST_FIRST: [Self; 32] = {
        use NoteKind::*;
        [
            StaleProfile,
            Interference,
            NoSamples,
            UnlikeProfiles,
            MissingObject,
            Truncated,
            LoadedTwice,
            RepeatedRuns,
            ArcTableFull,
            BinNearWrap,
            ForkedChild,
            WaitingCalls,
            WaitingConstructors,
            NotTimed,
            StartupUnmeasured,
            Imbalance,
            Spinning,
            UnsampledTime,
            TimeOutside,
            FrequentWakeups,
            LostSamples,
            FewSamples,
            LostCallers,
            CutStacks,
            UnjoinedStacks,
            UnreadScripts,
            NoScriptLines,
            PartialTotals,
            DistrustedMap,
            UnknownCode,
            UncountedInstructions,
            NotCounted,
        ]
    };

    /// Whether a report can have such a note although the recording's first summary had none.
    pub fn may_be_new(name: &str) -> bool {
        use NoteKind::*;
        [StaleProfile, MissingObject, DebugData, NoLines, CoarseTimes, WaitingCalls]
            .iter()
            .any(|kind| kind.name() == name)
    }

    /// The lower, the graver.
    pub fn rank(name: &str) -> usize {
        Self::GRAVEST_FIRST.iter().position(|kind| kind.name() == name).unwrap_or(usize::MAX)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ArcTableFull => "arc-table-full",
            Self::BinNearWrap => "bin-near-wrap",
            Self::CallsOut => "calls-out",
            Self::CoarseTimes => "coarse-times",
            Self::CutStacks => "cut-stacks",
            Self::DebugData => "debug-data",
            Self::DistrustedMap => "distrusted-map",
            Self::FewSamples => "few-samples",
            Self::ForkedChild => "forked-child",
            Self::FrequentWakeups => "frequent-wakeups",
            Self::HighFrequency => "high-frequency",
            Self::IdleThreads => "idle-threads",
            Self::Imbalance => "imbalance",
            Self::InlinedCalls => "inlined-calls",
            Self::Interference => "interference",
            Self::LoadedTwice => "loaded-twice",
            Self::LostCallers => "lost-callers",
            Self::LostSamples => "lost-samples",
            Self::MissingObject => "missing-object",
            Self::NoCalls => "no-calls",
            Self::NoLines => "no-lines",
            Self::NoSamples => "no-samples",
            Self::NoScriptLines => "no-script-lines",
            Self::NotCounted => "not-counted",
            Self::NotTimed => "not-timed",
            Self::OtherEvents => "other-events",
            Self::PartialCounts => "partial-counts",
            Self::PartialTotals => "partial-totals",
            Self::PltCalls => "plt-calls",
            Self::RepeatedRuns => "repeated-runs",
            Self::SearchPath => "search-path",
            Self::SelfLookups => "self-lookups",
            Self::SharedCode => "shared-code",
            Self::SharedCounter => "shared-counter",
            Self::Spinning => "spinning",
            Self::StaleProfile => "stale-profile",
            Self::StartupUnmeasured => "startup-unmeasured",
            Self::Stripped => "stripped",
            Self::TailCalls => "tail-calls",
            Self::Threads => "threads",
            Self::TimeOutside => "time-outside",
            Self::TlsCalls => "tls-calls",
            Self::Truncated => "truncated",
            Self::UncountedInstructions => "uncounted-instructions",
            Self::UndroppedFrames => "undropped-frames",
            Self::UnjoinedStacks => "unjoined-stacks",
            Self::UnknownCode => "unknown-code",
            Self::UnlikeProfiles => "unlike-profiles",
            Self::UnreadScripts => "unread-scripts",
            Self::UnsampledTime => "unsampled-time",
            Self::UnusedLibrary => "unused-library",
            Self::WaitingCalls => "waiting-calls",
            Self::WaitingConstructors => "waiting-constructors",
        }
    }
}
