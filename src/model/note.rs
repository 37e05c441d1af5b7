//! What a report does not know, or doubts.

use serde::{Deserialize, Serialize};

use super::FunctionId;

/// A limit of the data, with its cause and its cure. A profile has at most one of each kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Note {
    /// A stable name, such as `few-samples`.
    pub kind: String,
    /// A sentence or two for the reader.
    pub message: String,
    /// The rows that it concerns.
    #[serde(default)]
    pub functions: Vec<FunctionId>,
}

impl Note {
    pub(crate) fn new(kind: NoteKind, message: impl Into<String>) -> Self {
        Self { kind: kind.name().to_owned(), message: message.into(), functions: Vec::new() }
    }

    pub(crate) fn about(self, functions: Vec<FunctionId>) -> Self {
        Self { functions, ..self }
    }

    pub(crate) fn is(&self, kind: NoteKind) -> bool {
        self.kind == kind.name()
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
