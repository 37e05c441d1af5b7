//! The code that tells soprof when ld.so has loaded or closed an object.

use std::ops::Range;

use super::code::{Edit, Form};
use super::{Change, aarch64, x86};
use crate::elf::{Architecture, Binary};

/// SIGURG. It is ignored by default, so the hook does no harm once soprof has gone.
pub const HOOK_SIGNAL: i32 = 23;

/// Stands in for the empty function that ld.so calls whenever its list of objects changes. It sends
/// its thread [`HOOK_SIGNAL`] with all others blocked, which stops it for the tracer.
pub struct Hook {
    machine: Architecture,
    pub bytes: Vec<u8>,
    /// See [`super::Plan::framed`].
    pub framed: Vec<Range<u32>>,
}

impl Hook {
    pub fn new(machine: Architecture) -> Self {
        let (bytes, framed) = match machine {
            Architecture::X86_64 => (x86::loader_hook(), Vec::new()),
            Architecture::Aarch64 => {
                let code = aarch64::loader_hook();
                (code.bytes, code.framed)
            }
        };
        Self { machine, bytes, framed }
    }

    /// Where a jump fits into the function at `entry`, if that only returns.
    pub fn room_in(binary: &Binary, entry: u64) -> Option<u64> {
        match Architecture::of(&binary.file)? {
            Architecture::X86_64 => x86::room_in_empty_function(binary, entry),
            Architecture::Aarch64 => aarch64::room_in_empty_function(&binary.file, entry),
        }
    }

    /// Leads from `room` to the hook at `place`.
    pub fn jump(&self, room: u64, place: u64) -> Change {
        let (form, length) = match self.machine {
            Architecture::X86_64 => (Form::Jump, 5),
            Architecture::Aarch64 => (Form::Word(aarch64::B), 4),
        };
        Edit { end: room + length, form, stub: 0 }.change(place as i64)
    }

    /// What undoes that jump.
    pub fn return_instruction(machine: Architecture) -> Vec<u8> {
        match machine {
            Architecture::X86_64 => vec![x86::RET],
            Architecture::Aarch64 => aarch64::RET.to_le_bytes().into(),
        }
    }
}
