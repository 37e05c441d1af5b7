//! The stacks in a recording folder: text, gzipped on disk, with one line for each.
//!
//! ```text
//! SAMPLES@TASK:TIME,SAMPLES@TASK:TIME,... OBJECT:ADDRESS OBJECT:ADDRESS ...
//! ```
//!
//! TASK and OBJECT index the manifest's lists, TIME is in milliseconds, and ADDRESS is hexadecimal.
//! A `w` after TIME marks waiting. The interrupted instruction comes first, and return addresses
//! follow. Version 1 has neither tasks nor times, so there a line starts with SAMPLES alone.

use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::InputError;
use crate::model::{Bin, Frame, MAX_STACK_DEPTH, Sample, Samples, Spot, StackId, StackTree, State};

/// `samples` must be sorted by stack.
pub fn write(stacks: &StackTree<Frame>, samples: &[Sample], out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(GzEncoder::new(out, Compression::new(3)));
    for same_stack in samples.chunk_by(|a, b| a.stack == b.stack) {
        for (position, Sample { weight, task, time, state, .. }) in same_stack.iter().enumerate() {
            let comma = if position > 0 { "," } else { "" };
            let state = if *state == State::Waiting { "w" } else { "" };
            write!(out, "{comma}{weight}@{task}:{time}{state}")?;
        }
        for frame in stacks.frames(same_stack[0].stack) {
            let (Frame::Native { object, address }
            | Frame::Range { object, bin: Bin { address, .. } }) = frame;
            write!(out, " {object}:{address:x}")?;
        }
        writeln!(out)?;
    }
    out.into_inner()?.try_finish()
}

/// The manifest has so many `objects` and `tasks`.
pub(super) fn read(
    bytes: &[u8],
    objects: usize,
    tasks: usize,
) -> Result<Samples<Frame>, InputError> {
    let mut samples = Samples::default();
    let lines = bytes.split(|&byte| byte == b'\n').enumerate().filter(|(_, line)| !line.is_empty());
    for (index, line) in lines {
        add_line(&mut samples, line, objects, tasks).ok_or_else(|| {
            InputError::Damaged("this file of stacks", format!("line {} is not a stack", index + 1))
        })?;
    }
    Ok(samples)
}

fn add_line(samples: &mut Samples<Frame>, line: &[u8], objects: usize, tasks: usize) -> Option<()> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let counts = fields.next()?;
    let frames = fields.take(MAX_STACK_DEPTH + 1).map(|field| parse_frame(field, objects));
    let frames = frames.collect::<Option<Vec<_>>>().filter(|all| all.len() <= MAX_STACK_DEPTH)?;
    let stack = samples.stacks.intern(&frames)?;
    for count in counts.split(',') {
        samples.list.push(parse_sample(count, stack, tasks)?);
    }
    Some(())
}

fn parse_frame(field: &str, objects: usize) -> Option<Frame> {
    parse_spot(field, objects).map(|Spot { object, address }| Frame::Native { object, address })
}

pub(super) fn parse_spot(field: &str, objects: usize) -> Option<Spot> {
    let (object, address) = field.split_once(':')?;
    let address = u64::from_str_radix(address, 16).ok()?;
    Some(Spot { object: parse_index(object, objects)?, address })
}

fn parse_sample(field: &str, stack: StackId, tasks: usize) -> Option<Sample> {
    let (weight, place) = field.split_once('@').unwrap_or((field, "0:0"));
    let (task, time) = place.split_once(':')?;
    let weight = weight.parse().ok().filter(|&weight| weight > 0)?;
    let (time, state) =
        time.strip_suffix('w').map_or((time, State::Running), |at| (at, State::Waiting));
    Some(Sample { stack, task: parse_index(task, tasks)?, time: time.parse().ok()?, state, weight })
}

fn parse_index(text: &str, length: usize) -> Option<u32> {
    text.parse().ok().filter(|&index| (index as usize) < length)
}
