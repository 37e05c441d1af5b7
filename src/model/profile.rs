//! The finished figures that every report is made from. Serialised, they are the JSON report.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::{
    Call, CallSite, CallingLine, Clock, Function, FunctionId, Latency, ObjectStartup,
    ProfileFigures, ScriptLine, StartupTotals, Timeline, TimingMethod, Unit,
};
use crate::english::percent;
use crate::paths::base_name;

/// The version of the JSON report. Fields may be added without changing it.
pub const SCHEMA: u32 = 1;

/// Functions with their time, the calls between them, and what is doubtful about either.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    pub(crate) schema: u32,
    /// The recorder.
    pub source: Source,
    #[serde(default)]
    pub(crate) clock: Clock,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sampler: Option<Sampler>,
    /// The time that one sample stands for. It is CPU time, unless `soprof run` had `--wall`.
    /// It is 0 for an imported profile whose values are not time.
    pub seconds_per_sample: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unit: Option<Unit>,
    /// See [`super::Recording::recorded_samples`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) recorded_samples: Option<u64>,
    /// Every sample in the input: the functions' own samples plus the omitted ones.
    pub total_samples: u64,
    /// Samples that narrowing options left out.
    #[serde(default)]
    pub omitted_samples: u64,
    #[serde(default)]
    pub(crate) omitted_functions: u64,
    /// The waiting of idle threads, which is no part of `total_samples`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) idle_samples: Option<u64>,
    /// How time in callees was found.
    pub inclusive: Inclusive,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) command: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) cpu_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) instructions: Option<InstructionTotals>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) timing: Option<TimingMethod>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) startup: Option<StartupTotals>,
    /// The ELF files that the functions lie in.
    pub objects: Vec<Object>,
    /// The functions that ran, most samples first. A function's `id` is its index.
    pub functions: Vec<Function>,
    /// The call graph's edges.
    pub calls: Vec<Call>,
    /// What the reader should know before trusting the figures.
    pub notes: Vec<Note>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) stacks: Vec<Stack>,
    /// With lines and stacks, sorted by caller and callee.
    #[serde(skip)]
    pub(crate) call_sites: Vec<CallSite>,
    /// The costliest comes first. There are none if little time is outside the user's libraries.
    #[serde(skip)]
    pub(crate) calling_lines: Vec<CallingLine>,
    /// The costliest comes first. No sample is in two.
    #[serde(skip)]
    pub(crate) script_lines: Vec<ScriptLine>,
    /// Whether it was made from saved reports, which hold no code.
    #[serde(skip)]
    pub(crate) is_from_report: bool,
    #[serde(skip)]
    pub(crate) timeline: Option<Box<Timeline>>,
    /// Where the recorder tells them apart. Most samples first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) threads: Vec<ThreadTotal>,
    /// Filled in if the spread over the processes was asked for.
    #[serde(rename = "inputs", default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) processes: Vec<ProcessTotal>,
    #[serde(skip)]
    pub(crate) figures: ProfileFigures,
}

impl Profile {
    /// The function with the most self time, passing over rows such as `<kernel>`.
    pub(crate) fn hottest_function(&self) -> Option<&Function> {
        self.functions.iter().find(|at| at.is_code()).filter(|at| at.self_samples > 0)
    }

    /// The function to look at first: the hottest, once time is charged to the user's libraries.
    pub(crate) fn leading_function(&self) -> Option<&Function> {
        let code = self.functions.iter().filter(|at| at.is_code() && at.charged_samples() > 0);
        code.min_by_key(|function| Reverse(function.charged_samples()))
    }

    /// The functions whose calls were timed, with most time first.
    pub(crate) fn timed_functions(&self) -> Vec<(&Function, &Latency)> {
        let mut timed = Vec::from_iter(
            self.functions.iter().filter_map(|at| Some((at, at.latency.as_deref()?))),
        );
        timed.sort_by(|a, b| {
            b.1.seconds_in_calls_from(0.0).total_cmp(&a.1.seconds_in_calls_from(0.0))
        });
        timed
    }

    /// The objects whose loading was timed, with the costliest first.
    pub(crate) fn loaded_objects(&self) -> Vec<(&Object, &ObjectStartup)> {
        let mut loaded =
            Vec::from_iter(self.objects.iter().filter_map(|at| Some((at, at.startup.as_deref()?))));
        loaded.sort_by(|a, b| b.1.seconds().total_cmp(&a.1.seconds()));
        loaded
    }

    /// The objects that have rows, each with its self time.
    pub(crate) fn samples_by_object(&self) -> impl Iterator<Item = (&Object, u64)> {
        let all = self.objects.iter().zip(&self.figures.by_object);
        all.filter_map(|(object, &samples)| Some((object, samples?)))
    }

    /// Whether its `processes` are threads.
    pub(crate) fn is_by_thread(&self) -> bool {
        self.processes.iter().any(|at| at.tid.is_some())
    }

    pub(crate) fn can_be_annotated(&self) -> bool {
        !self.is_from_report && self.source != Source::Folded
    }

    /// Whether its samples are the counted instructions, as with `--event instructions`.
    pub(crate) fn is_of_instructions(&self) -> bool {
        self.instructions.is_some() && self.unit.is_some()
    }

    /// The most samples or calls that a profile may hold: an `f64` counts exactly up to here.
    pub(crate) const MAX_COUNT: u64 = 1 << 53;

    /// In seconds, or else in its unit.
    pub(crate) fn amount(&self, samples: f64) -> f64 {
        samples * self.unit.as_ref().map_or(self.seconds_per_sample, |unit| unit.per_sample)
    }

    /// The mean amount that the recorder booked at a time, which sampling noise depends on.
    pub(crate) fn period(&self) -> f64 {
        if self.is_of_instructions() {
            return 0.0;
        }
        let mean = |recorded: u64| self.total_samples as f64 / recorded.max(1) as f64;
        self.amount(self.recorded_samples.map_or(1.0, mean))
    }

    /// How many samples the recorder took, unless the input gives only their weights.
    pub(crate) fn sample_count(&self) -> Option<u64> {
        match self.recorded_samples {
            Some(recorded) => (self.source == Source::Perf).then_some(recorded),
            None => Some(self.total_samples),
        }
    }

    /// The samples that narrowing has left.
    pub(crate) fn shown_samples(&self) -> u64 {
        self.total_samples.saturating_sub(self.omitted_samples)
    }

    pub(crate) fn has_fractions(&self) -> bool {
        self.unit.as_ref().is_some_and(|unit| unit.per_sample < 1.0)
    }

    pub(crate) fn percent(&self, samples: f64) -> f64 {
        percent(samples, self.total_samples as f64)
    }

    /// The file name of the object that `function` lies in.
    pub(crate) fn object_name(&self, function: &Function) -> &str {
        function.object.map_or("", |object| base_name(&self.objects[object].path))
    }

    pub(crate) fn sites_of(&self, call: &Call) -> &[CallSite] {
        let pair = |site: &CallSite| (Some(site.caller), site.callee);
        let first = self.call_sites.partition_point(|site| pair(site) < (call.caller, call.callee));
        let length = self.call_sites[first..]
            .partition_point(|site| pair(site) == (call.caller, call.callee));
        &self.call_sites[first..][..length]
    }

    pub(crate) fn ids(&self) -> impl DoubleEndedIterator<Item = FunctionId> + use<> {
        (0..self.functions.len()).map(FunctionId::new)
    }
}

/// The kind of file that a profile was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Source {
    /// ld.so's `LD_PROFILE`.
    LdProfile,
    /// The `gmon.out` of a program built with `-pg`.
    Gmon,
    /// gperftools' CPU profiler.
    Gperftools,
    /// `soprof record --stacks`.
    Stacks,
    /// `soprof run`.
    Run,
    /// `perf record`.
    Perf,
    /// Anything that writes pprof's format.
    Pprof,
    /// Anything that writes folded stacks.
    Folded,
    /// R's `Rprof`.
    Rprof,
}

impl Source {
    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::LdProfile => "LD_PROFILE data",
            Self::Gmon => "gmon.out data",
            Self::Gperftools => "gperftools data",
            Self::Stacks => "sampled stacks",
            Self::Run => "soprof run data",
            Self::Perf => "perf data",
            Self::Pprof => "pprof data",
            Self::Folded => "folded stacks",
            Self::Rprof => "Rprof data",
        }
    }
}

/// What took the stacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sampler {
    /// The kernel, by `perf_event_open`.
    #[default]
    Perf,
    /// soprof, by `ptrace`.
    Portable,
}

/// How the time in a function's callees was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Inclusive {
    /// From call counts, assuming that all calls to a function cost the same.
    Estimated,
    /// From real stacks.
    Measured,
}

/// An ELF file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Object {
    /// Its index in [`Profile::objects`].
    pub id: usize,
    /// Its path, or a name in brackets such as `[kernel]`.
    pub path: String,
    /// Its build ID, in hexadecimal.
    pub build_id: Option<String>,
    /// The own samples of its rows that `--top` left out, if it left out any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) omitted_samples: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) startup: Option<Box<ObjectStartup>>,
    /// Whether `--library` names it.
    #[serde(skip)]
    pub(crate) is_selected: bool,
}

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
    /// It touches under 1% of the time.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) minor: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<FunctionId>,
    pub samples: u64,
    /// An index into the innermost function's `lines`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line_index: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub waiting: bool,
    /// For the exports that have room for it: each frame's own line.
    #[serde(skip)]
    pub frame_lines: Vec<Option<u32>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThreadTotal {
    pub pid: u32,
    pub tid: u32,
    pub name: Option<String>,
    /// Those that were selected.
    pub samples: u64,
    /// By the wall clock: the part of them that was off the CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_samples: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessTotal {
    pub name: String,
    /// `None` for an input that does not tell its processes apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// With `--per-thread`, each is a thread.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tid: Option<u32>,
    pub samples: u64,
}

/// The instructions that `soprof run --instructions` counted, before any narrowing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InstructionTotals {
    pub total: u64,
    /// False where a note says that counted code has also run uncounted.
    pub exact: bool,
    /// The samples of CPU time in the counted code.
    pub covered_samples: u64,
    /// Those in all other code but soprof's own.
    pub uncovered_samples: u64,
}
