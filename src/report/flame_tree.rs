//! Stacks merged into the boxes of a flame graph.

use super::call_paths::{self, Step};
use crate::model::Profile;

pub struct FlameBox {
    pub frame: Step,
    pub depth: usize,
    /// The samples to the left of it.
    pub offset: u64,
    pub samples: u64,
}

/// Each box, followed by the boxes of what it calls.
pub fn boxes(profile: &Profile) -> Vec<FlameBox> {
    let mut boxes: Vec<FlameBox> = Vec::new();
    let mut open: Vec<usize> = Vec::new();
    let mut offset = 0;
    for stack in call_paths::of(profile) {
        let shared = open
            .iter()
            .zip(&stack.frames)
            .take_while(|&(&at, &frame)| boxes[at].frame == frame)
            .count();
        open.truncate(shared);
        for (depth, &frame) in stack.frames.iter().enumerate().skip(shared) {
            open.push(boxes.len());
            boxes.push(FlameBox { frame, depth, offset, samples: 0 });
        }
        open.iter().for_each(|&at| boxes[at].samples += stack.samples);
        offset += stack.samples;
    }
    boxes
}
