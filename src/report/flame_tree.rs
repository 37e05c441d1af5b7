//! Stacks merged into the boxes of a flame graph.

use super::call_paths::{self, Step};
use crate::model::Profile;

pub struct FlameBox<F = Step> {
    pub frame: F,
    pub depth: usize,
    /// The samples to the left of it.
    pub offset: u64,
    pub samples: u64,
}

/// Each box, followed by the boxes of what it calls; and for each of the profile's stacks, the box
/// that it ends in.
pub fn of(profile: &Profile) -> (Vec<FlameBox>, Vec<usize>) {
    let (mut builder, mut ends) = (Builder::default(), vec![0; profile.stacks.len()]);
    for path in call_paths::of(profile) {
        builder.add(&path.frames, path.samples);
        if let Some((stack, &end)) = path.stack.zip(builder.open.last()) {
            ends[stack] = end;
        }
    }
    (builder.boxes, ends)
}

pub struct Builder<F> {
    pub boxes: Vec<FlameBox<F>>,
    /// Those of the last stack, outermost first.
    pub open: Vec<usize>,
    offset: u64,
}

impl<F> Default for Builder<F> {
    fn default() -> Self {
        Self { boxes: Vec::new(), open: Vec::new(), offset: 0 }
    }
}

impl<F: Clone + PartialEq> Builder<F> {
    /// Stacks must come in order.
    pub fn add(&mut self, frames: &[F], samples: u64) {
        let Self { boxes, open, offset } = self;
        let shared = open.iter().zip(frames).take_while(|&(&at, frame)| boxes[at].frame == *frame);
        open.truncate(shared.count());
        for (depth, frame) in frames.iter().enumerate().skip(open.len()) {
            open.push(boxes.len());
            boxes.push(FlameBox { frame: frame.clone(), depth, offset: *offset, samples: 0 });
        }
        open.iter().for_each(|&at| boxes[at].samples += samples);
        *offset += samples;
    }
}

/// What is left of a box, or of several, once the thin ones are folded.
#[derive(Clone, Copy)]
pub enum Folded {
    /// An index into the boxes.
    Kept(usize),
    Thin {
        boxes: u64,
    },
}

/// The boxes with fewer than `least` samples become one, after their wider neighbours.
pub fn fold<F>(boxes: &[FlameBox<F>], least: u64) -> Vec<FlameBox<Folded>> {
    #[derive(Default)]
    struct Level {
        next_offset: u64,
        thin_boxes: u64,
        thin_samples: u64,
    }
    let (mut folded, mut levels) = (Vec::new(), vec![Level::default()]);
    let close = |levels: &mut Vec<Level>, depth: usize, folded: &mut Vec<_>| {
        for (position, level) in
            levels.drain(depth..).enumerate().filter(|(_, at)| at.thin_boxes > 0)
        {
            let (frame, offset) = (Folded::Thin { boxes: level.thin_boxes }, level.next_offset);
            folded.push(FlameBox {
                frame,
                depth: depth + position,
                offset,
                samples: level.thin_samples,
            });
        }
    };
    for (index, &FlameBox { depth, samples, .. }) in boxes.iter().enumerate() {
        if depth >= levels.len() {
            continue;
        }
        close(&mut levels, depth + 1, &mut folded);
        let level = &mut levels[depth];
        if samples < least {
            level.thin_boxes += 1;
            level.thin_samples += samples;
        } else {
            let offset = level.next_offset;
            level.next_offset += samples;
            folded.push(FlameBox { frame: Folded::Kept(index), depth, offset, samples });
            levels.push(Level { next_offset: offset, ..Level::default() });
        }
    }
    close(&mut levels, 0, &mut folded);
    folded
}
