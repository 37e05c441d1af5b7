//! Plans how to change an object's code so that it counts or times its calls. It touches no process.
//!
//! Branches are redirected to stubs that count, run any instructions that were displaced, and jump
//! on. No return address changes, so exceptions and unwinders work as before.
//!
//! `survey` decodes the object, `routing` decides where each branch should go, and `timing` which
//! functions get timing probes. A `backend`, which
//! is `x86` or `aarch64`, finds room for the jumps and encodes the stubs. `plan` joins the three.

mod aarch64;
mod backend;
mod branch;
#[cfg(any(test, fuzzing))]
pub mod check;
mod code;
pub mod counters;
mod cpu;
mod hook;
mod landing_pads;
mod machines;
mod plan;
mod routing;
mod survey;
#[cfg(test)]
mod tests;
pub mod timers;
mod timing;
mod x86;

pub use aarch64::{THREAD_WORD, thread_word};
pub use backend::Options;
pub use code::Edit;
pub use cpu::{Cpu, Memory};
pub use hook::Hook;
pub use machines::{interpret, reach};
pub use plan::{Function, Plan};
pub use timing::{Timing, TimingSettings};
pub use x86::Calibration;
pub use x86::constructors::Markers;
