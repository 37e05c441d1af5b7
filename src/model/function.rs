//! One row of a profile.

use std::borrow::Cow;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

#[cfg(doc)]
use super::Profile;
use super::{CallFigures, CountMark, Latency, Line, Listing};
use crate::escape::printable;

/// Indexes [`Profile::functions`].
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct FunctionId(u32);

impl FunctionId {
    pub(crate) fn new(index: usize) -> Self {
        Self(index as u32)
    }

    /// The position in [`Profile::functions`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

macro_rules! index_by_function {
    ($($table:ty),*) => {$(
        impl<T> Index<FunctionId> for $table {
            type Output = T;

            fn index(&self, id: FunctionId) -> &T {
                &self[id.index()]
            }
        }

        impl<T> IndexMut<FunctionId> for $table {
            fn index_mut(&mut self, id: FunctionId) -> &mut T {
                &mut self[id.index()]
            }
        }
    )*};
}
index_by_function!([T], Vec<T>);

/// One row of a report.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Function {
    /// Its place in [`Profile::functions`].
    pub id: FunctionId,
    /// What sort of code it is.
    pub kind: FunctionKind,
    /// A name that no other row has. It comes from a file, so treat it as untrusted text.
    pub name: String,
    /// The raw symbol, without a version suffix.
    pub symbol: Option<String>,
    /// Other symbols at the same address.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// An index into [`Profile::objects`].
    pub object: Option<usize>,
    /// The ELF address of its entry.
    pub address: Option<u64>,
    /// Its length in bytes.
    pub size: Option<u64>,
    /// The source file that defines it.
    pub file: Option<String>,
    /// The line that defines it.
    pub line: Option<u32>,
    /// Samples in its own instructions.
    pub self_samples: u64,
    /// Samples in it and in what it calls.
    pub total_samples: f64,
    /// By the wall clock: the part of `self_samples` that was off the CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) waiting_samples: Option<u64>,
    /// The same for `total_samples`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) total_waiting_samples: Option<u64>,
    /// Counted calls from other functions, or `None` if none were counted.
    pub calls: Option<u64>,
    /// Counted calls from itself.
    #[serde(default)]
    pub recursive_calls: u64,
    /// False where a note doubts `calls`.
    pub calls_exact: bool,
    /// The number, from 1, of the cycle of mutually recursive functions that it is in.
    pub cycle: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) doubt: Option<Doubt>,
    /// The instructions that it ran itself, where they were counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) instructions: Option<u64>,
    /// False where `instructions` is a lower bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) instructions_exact: Option<bool>,
    /// Its calls to code whose instructions were not counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) calls_out: Option<u64>,
    /// The source file that the symbol table gives for a static function.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unit: Option<Box<str>>,
    /// The name in the source, where only debug data can tell it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) source_name: Option<Box<str>>,
    /// The symbol that a PLT stub leads to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stub_for: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) lines: Option<Box<[LineSamples]>>,
    /// With stacks: its own lines, each with all that it calls or inlines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) line_totals: Option<Box<[LineSamples]>>,
    /// With counted instructions: each line that has code, by file and number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) line_counts: Option<Box<[LineCount]>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) per_process: Option<Box<Spread>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) per_thread: Option<Box<Spread>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) latency: Option<Box<Latency>>,
    /// The line to show in place of a hottest line that is in a standard header.
    #[serde(skip)]
    pub(crate) users_line: Option<Box<Line>>,
    #[serde(skip)]
    pub(crate) listing: Option<Box<Listing>>,
    #[serde(skip)]
    pub(crate) call_figures: CallFigures,
    /// What it gains or loses when time outside the user's libraries is charged to their calling lines.
    #[serde(skip)]
    pub(crate) moved_samples: i64,
}

impl Function {
    /// The name as a report prints it.
    pub(crate) fn label(&self) -> Cow<'_, str> {
        let name = printable(&self.name);
        if self.kind == FunctionKind::Inlined && !name.contains(" (inlined)") {
            return Cow::Owned(format!("{name} (inlined)"));
        }
        name
    }

    /// Whether it stands for one function, unlike `<kernel>`, `<overhead>` or a PLT stub.
    pub(crate) fn is_code(&self) -> bool {
        use FunctionKind::{Function, Inlined, Jit, Script, Unnamed};
        matches!(self.kind, Function | Inlined | Jit | Script | Unnamed)
    }

    /// The file and line with most of its own samples, if its lines were read. Code from a standard
    /// header counts for the line that inlines it.
    pub(crate) fn hottest_line(&self) -> Option<(&str, u32)> {
        match self.users_line.as_deref() {
            Some((file, line)) => Some((file, *line)),
            None => self.lines.iter().flatten().find_map(|at| at.file.as_deref().zip(at.line)),
        }
    }

    /// What follows its count of instructions.
    pub(crate) fn instructions_mark(&self) -> &'static str {
        if self.instructions_exact == Some(false) { CountMark::LowerBound.symbol() } else { "" }
    }

    pub(crate) fn spread(&self) -> Option<&Spread> {
        self.per_process.as_deref().or(self.per_thread.as_deref())
    }

    /// The spread by which an imbalance is judged.
    pub(crate) fn charged_spread(&self) -> Option<&Spread> {
        self.spread().map(|own| own.charged.as_deref().unwrap_or(own))
    }

    pub(crate) fn charged_samples(&self) -> u64 {
        self.self_samples.saturating_add_signed(self.moved_samples)
    }

    pub(crate) fn children_samples(&self) -> f64 {
        (self.total_samples - self.self_samples as f64).max(0.0)
    }
}

/// What sort of code a row stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FunctionKind {
    /// A function with a symbol.
    #[default]
    Function,
    /// A PLT stub, or the PLT's header.
    Plt,
    /// A function known only from its unwind range.
    Unnamed,
    /// A function that the compiler copied into its callers.
    Inlined,
    /// Whatever is left.
    Unknown,
    /// Stands in a stack for frames that `--top` left out. It has no time of its own.
    Omitted,
    /// The code that soprof put into the program to count its calls.
    Overhead,
    /// Code that was made at run time, and named in the process's perf map.
    Jit,
    /// A function of Python or R. Its own time is what the interpreter spends on its lines.
    Script,
    /// The time in which a parallel runtime waits without giving up its CPU.
    Spinning,
}

impl FunctionKind {
    /// Whether it is a function of a language with a runtime, whose own frames lie around it.
    pub(crate) fn is_of_runtime(self) -> bool {
        matches!(self, Self::Jit | Self::Script)
    }
}

/// Why one function's call count is marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Doubt {
    LowerBound,
    SharedCounter,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LineSamples {
    pub file: Option<String>,
    pub line: Option<u32>,
    pub samples: u64,
}

/// What has run of one source line, within one function.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LineCount {
    pub file: String,
    pub line: u32,
    pub instructions: u64,
    /// The count of its busiest instruction, summed over the places where it is inlined.
    pub executions: u64,
}

/// A function's own samples over the processes, or the threads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub min: u64,
    pub mean: f64,
    pub max: u64,
    /// The name of the process that had `max`.
    pub worst: String,
    /// With stacks: the same for its total.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total: Option<Box<Spread>>,
    /// The same once the time in standard libraries is charged to their callers, if that differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub charged: Option<Box<Spread>>,
}
