//! Stacks for the formats that are made of them: the real ones, or else estimates from call counts.
//!
//! A call graph can have exponentially many paths, so they are not listed. Instead each sample
//! walks up from its function, and at each step takes the caller that is furthest behind its share.
//! That keeps samples whole, keeps their total, and gives no more stacks than there are samples.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use crate::model::{FunctionId, Profile};

/// Beyond this many samples, several walk together.
const MAX_WALKS: u64 = 20_000;
/// All walks together take about this many steps at most; a stack that is too deep is cut.
const MAX_STEPS: u64 = 4_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Step {
    Function(FunctionId),
    /// Counts cannot tell the way through a cycle, so it is one frame above its members.
    Cycle(u32),
    /// Stands for the outer frames of a stack that was cut.
    Deeper,
    /// Stands inside the function that waited.
    Waiting,
}

impl Step {
    pub fn label(self, profile: &Profile) -> Cow<'_, str> {
        match self {
            Self::Function(id) => profile.functions[id].label(),
            Self::Cycle(number) => format!("<cycle {number}>").into(),
            Self::Deeper => "<more callers>".into(),
            Self::Waiting => "<waiting>".into(),
        }
    }

    pub fn function(self) -> Option<FunctionId> {
        if let Self::Function(id) = self { Some(id) } else { None }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct CallPath {
    /// Outermost first.
    pub frames: Vec<Step>,
    /// An index into the innermost function's lines.
    pub line: Option<u32>,
    pub samples: u64,
    /// Where known: each function's own line, innermost first.
    pub frame_lines: Vec<Option<u32>>,
    /// Its index in the profile's stacks, unless it is an estimate.
    pub stack: Option<usize>,
}

/// The stacks in order, so that those with the same outer frames are neighbours.
pub fn of(profile: &Profile) -> Vec<CallPath> {
    let real = profile.stacks.iter().enumerate().map(|(index, stack)| CallPath {
        stack: Some(index),
        frames: (stack.frames.iter().rev().map(|&id| Step::Function(id)))
            .chain(stack.waiting.then_some(Step::Waiting))
            .collect(),
        line: stack.line_index,
        samples: stack.samples,
        frame_lines: stack.frame_lines.clone(),
    });
    let mut stacks = if profile.stacks.is_empty() { estimate(profile) } else { real.collect() };
    stacks.sort_unstable();
    stacks
}

fn estimate(profile: &Profile) -> Vec<CallPath> {
    let shown = profile.shown_samples();
    let group = shown.div_ceil(MAX_WALKS).max(1);
    let walks =
        shown / group + profile.functions.iter().filter(|f| f.self_samples > 0).count() as u64;
    let max_depth = (MAX_STEPS / walks.max(1)).clamp(32, 2048) as usize;
    let mut callers = callers(profile);
    let mut stacks: FxHashMap<_, u64> = FxHashMap::default();
    for function in &profile.functions {
        let parts: Vec<_> = match &function.lines {
            Some(lines) => (0..).map(Some).zip(lines.iter().map(|line| line.samples)).collect(),
            None => vec![(None, function.self_samples)],
        };
        for (line, samples) in parts {
            for done in (0..samples).step_by(group as usize) {
                let samples = group.min(samples - done);
                let (mut frames, mut next) = (Vec::new(), Some(function.id));
                while let Some(id) = next.filter(|_| frames.len() < max_depth) {
                    let node = node(profile, id);
                    frames.push(Step::Function(id));
                    if let Step::Cycle(_) = node {
                        frames.push(node);
                    }
                    next = callers.get_mut(&node).and_then(|callers| callers.take(samples));
                }
                if next.is_some() {
                    frames.push(Step::Deeper);
                }
                frames.reverse();
                *stacks.entry((frames, line)).or_default() += samples;
            }
        }
    }
    stacks
        .into_iter()
        .map(|((frames, line), samples)| CallPath {
            frames,
            line,
            samples,
            frame_lines: Vec::new(),
            stack: None,
        })
        .collect()
}

/// What has callers to share its time: the function, or its cycle.
fn node(profile: &Profile, id: FunctionId) -> Step {
    profile.functions[id].cycle.map_or(Step::Function(id), Step::Cycle)
}

fn callers(profile: &Profile) -> FxHashMap<Step, Dealer> {
    let mut callers: FxHashMap<Step, Dealer> = FxHashMap::default();
    let mut unexplained: FxHashMap<Step, f64> = FxHashMap::default();
    for function in &profile.functions {
        *unexplained.entry(node(profile, function.id)).or_default() += function.total_samples;
    }
    for call in profile.calls.iter().filter(|call| call.samples > 0.0) {
        let callee = node(profile, call.callee);
        if let Some(caller) = call.caller.filter(|&caller| node(profile, caller) != callee) {
            callers.entry(callee).or_default().add(Some(caller), call.samples);
            *unexplained.entry(callee).or_default() -= call.samples;
        }
    }
    for (node, callers) in &mut callers {
        if unexplained[node] > 1e-6 {
            callers.add(None, unexplained[node]);
        }
    }
    callers
}

/// Deals samples out to callers in proportion, as Sainte-Laguë deals out seats.
#[derive(Default)]
struct Dealer {
    /// Each caller (`None` ends the stack) with its share and the samples that it has had.
    shares: Vec<(Option<FunctionId>, f64, u64)>,
    /// Positive floats sort as their bits do.
    due: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Dealer {
    fn add(&mut self, caller: Option<FunctionId>, share: f64) {
        self.due.push(Reverse(((0.5 / share).to_bits(), self.shares.len())));
        self.shares.push((caller, share, 0));
    }

    fn take(&mut self, samples: u64) -> Option<FunctionId> {
        let mut first = self.due.peek_mut()?;
        let Reverse((due, position)) = &mut *first;
        let (caller, share, had) = &mut self.shares[*position];
        *had = had.saturating_add(samples);
        *due = ((*had as f64 + 0.5) / *share).to_bits();
        *caller
    }
}
