//! Counted stacks that share their outer frames, so memory grows with code paths and not with time.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use rustc_hash::FxHashMap;

use crate::model::Frame;

const ROOT: u32 = u32::MAX;

#[derive(Default)]
pub struct Tree {
    children: FxHashMap<(u32, Frame), u32>,
    /// Each node's parent, frame and own samples.
    nodes: Vec<(u32, Frame, u64)>,
}

impl Tree {
    pub fn add(&mut self, frames: &[Frame]) {
        let leaf = frames.iter().rev().fold(ROOT, |parent, &frame| {
            *self.children.entry((parent, frame)).or_insert_with(|| {
                self.nodes.push((parent, frame, 0));
                self.nodes.len() as u32 - 1
            })
        });
        self.nodes[leaf as usize].2 += 1;
    }

    /// In the format that `input::stacks` reads.
    pub fn write(&self, file: &mut File) -> io::Result<()> {
        let mut out = BufWriter::new(GzEncoder::new(file, Compression::new(3)));
        for leaf in self.nodes.iter().filter(|&&(.., samples)| samples > 0) {
            write!(out, "{}", leaf.2)?;
            for (_, frame, _) in
                std::iter::successors(Some(leaf), |(parent, ..)| self.nodes.get(*parent as usize))
            {
                if let Frame::Native { object, address } = frame {
                    write!(out, " {object}:{address:x}")?;
                }
            }
            writeln!(out)?;
        }
        out.into_inner()?.try_finish()
    }
}
