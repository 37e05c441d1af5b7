//! What the probes keep for the whole run, and for each thread.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::copies::Interruptions;
use super::doubts::Doubts;
use super::harvest::Harvest;
use super::modules::Modules;
use super::timing::Timers;
use crate::error::Error;
use crate::record::kernel::{Kernel, ProgramId};
use crate::record::outbox::Outbox;
use crate::record::tracer;

pub type Tracer<'k, S> = tracer::Tracer<'k, S, ProbedThread>;

#[derive(Default)]
pub struct ProbedThread {
    /// An index into its process's slots.
    pub(super) slot: Option<usize>,
    /// Whether it counts in its parent's slot, while that waits for it.
    pub(super) borrows_slot: bool,
    pub(super) interruptions: Interruptions,
    /// Where its timing probes may read, once that is known.
    pub(super) stack: Option<Range<u64>>,
}

/// The probe state that all traced processes share: plans, totals, timers and warnings. Its methods are
/// in the other files of this folder.
pub struct Counting<'k> {
    pub kernel: &'k dyn Kernel,
    pub outbox: &'k Outbox<'k>,
    pub modules: Modules,
    pub harvest: Harvest,
    pub timers: Option<Timers>,
    pub doubts: Doubts,
    /// Whether none of the program's own code has run under soprof yet, so that a request can be refused.
    pub can_refuse: bool,
    pub refusal: Option<Error>,
    /// These programs are known to link only the system's libraries, so they need no hook.
    pub uncounted_programs: FxHashSet<ProgramId>,
    pub has_leak_sanitizer: bool,
}
