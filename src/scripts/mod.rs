//! The stacks of Python and R, read from a process's memory and placed among its native frames.
//!
//! Nothing here makes a system call. The memory is untrusted: each
//! object's type is checked, each walk is bounded, and one doubt discards the whole stack.

mod interpreter;
mod join;
mod memory;
mod python;
mod r;
#[cfg(any(test, fuzzing))]
pub mod staged;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use crate::model::NamedPlace;
pub use interpreter::{Hints, Interpreter, Loaded};
pub use join::{NativeFrame, NativeStack, join};
pub use memory::{Memory, Thread};

/// A stack with more frames than this is not read.
const MAX_FRAMES: usize = 4096;

/// What one interpreter was running in one thread.
#[derive(Debug, PartialEq)]
pub struct ScriptStack {
    pub interpreter: Arc<Loaded>,
    /// The innermost comes first. This is `None` if the interpreter's state made no sense.
    pub activations: Option<Vec<Activation>>,
}

/// The script's frames that run within one native frame of the interpreter.
#[derive(Debug, PartialEq)]
pub struct Activation {
    pub anchor: Anchor,
    /// The innermost comes first. They have no object yet.
    pub frames: Vec<NamedPlace>,
}

/// The evidence for which native frame an activation belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Anchor {
    /// This address lies within that frame.
    Address(u64),
    /// That frame is one of the evaluation loop, and has this pointer in a slot or a register.
    Pointer(u64),
}
