//! Plain data. A [`Recording`] holds addresses; a [`Profile`] holds names.

mod diff;
mod graph;
mod listing;
mod note;
mod profile;
mod recording;

pub use diff::{Change, Diff, Figures, Presence};
pub use graph::{CallIndex, apportion};
pub use listing::{InstructionRow, Listing, SourceFile, SourceRow};
pub use note::{Note, NoteKind};
pub use profile::{
    Call, Doubt, Function, FunctionId, FunctionKind, Inclusive, Input, LineSamples, Object, Origin,
    Profile, SCHEMA, Source, Spot, Spread, Stack,
};
pub use recording::{
    Addresses, Arc, Bin, Counting, CpuTime, Frame, MAX_STACK_DEPTH, Mapping, RecordedObject,
    RecordedStack, Recording, Scope,
};
