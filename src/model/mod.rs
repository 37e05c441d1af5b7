//! Plain data. A [`Recording`] holds addresses; a [`Profile`] holds names and figures.

mod advice;
mod call;
mod copies;
mod diff;
mod exact_counts;
mod figures;
mod finding;
mod function;
mod graph;
mod installations;
mod instruction_counts;
mod latency;
mod listing;
mod measure;
mod noise;
mod note_kind;
mod profile;
mod recording;
mod runtime;
mod samples;
mod standard_code;
mod startup;
mod timeline;

pub use advice::{Imbalance, PltCost, Saving, UsersLine};
pub use call::{Call, CallRole, CallSite, CallingLine, Origin, ScriptCaller, ScriptLine};
pub use copies::{CopiedFunction, Copies};
pub use diff::{
    CallsChange, Change, CostlyLine, CostlyLines, Diff, Figures, FunctionGrowth, Growth,
    InstructionsChange, LatencyChange, LatencyFigures, LineGrowth, Presence, Runs, SampledTime,
    StartupChange, StartupPart, TotalChange,
};
pub use exact_counts::{
    ArcKind, Coverage, ExactArc, ExactCounts, Moved, ObjectAddress, RED_ZONE_BYTES,
    STUB_FRAME_BYTES, Skip, gadget,
};
pub use figures::{CallFigures, CountMark, Cycle, PerCall, ProfileFigures};
pub use finding::{Examples, Finding, Rerun, Share, Shortfall, UnknownCause, Unlikeness};
pub use function::{Doubt, Function, FunctionId, FunctionKind, LineCount, LineSamples, Spread};
pub use graph::{CallIndex, apportion, fraction};
pub use installations::Installations;
pub use instruction_counts::{CodeCounter, CodeEvent, InstructionCounts};
pub use latency::{
    Argument, Bucket, Group, HISTOGRAM_BITS, Latency, Percentiles, SLOW_MICROSECONDS,
    SLOWEST_CALLS, SlowCall, TimedFunction, TimingMethod, Timings, bucket_of, bucket_range,
    rounded_microseconds,
};
pub use listing::{InstructionRow, Line, LinePointer, Listing, Remark, SourceFile, SourceRow};
pub use measure::{Clock, Unit};
pub use noise::{Measured, noise};
pub use note_kind::NoteKind;
pub use profile::{
    Inclusive, InstructionTotals, Note, Object, ProcessTotal, Profile, SCHEMA, Sampler, Source,
    Stack, ThreadTotal,
};
pub use recording::{
    Addresses, Arc, Bin, CountSet, Counting, CpuTime, CutPlace, Frame, MAX_STACK_DEPTH, Mapping,
    NamedPlace, Obstacles, RecordedObject, Recording, Region, Scope, Task,
};
pub use runtime::Runtime;
pub use samples::{Sample, SampleKey, Samples, StackId, StackTree, State};
pub use standard_code::{
    is_standard_code, is_standard_header, is_standard_library, is_standard_template,
};
pub use startup::{Constructor, ObjectStartup, Startup, StartupTotals, constructor_depth};
pub use timeline::{Moment, Timeline};
