//! From events (maps, tasks, registers and stack bytes) to samples with whole stacks. It makes no
//! system call, and the architecture is a value, so any host can unwind what any other recorded.

mod address_spaces;
mod collector;
mod counts;
mod events;
mod files;
mod frame_pointers;
mod generated;
mod map_line;
mod names;
mod pending;
mod perf_records;
mod stack_effects;
mod tally;
mod tasks;
#[cfg(test)]
pub mod tests;
mod timings;
mod unwinder;
mod walker;

pub use collector::Collector;
pub use events::{
    Chain, ChainOrigin, Counts, EndedCall, Event, EventKind, FileIdentity, FilePlace, MappedCode,
    Registers, Snapshot, Stubs, ThreadCalls, TimedCall, TimedCalls, Weight,
};
pub use files::{FileId, MappedFiles};
pub use map_line::MapLine;
pub use perf_records::PerfRecords;
