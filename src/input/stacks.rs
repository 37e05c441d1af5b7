//! The stacks of `soprof record --stacks`: text, gzipped on disk, with one line for each.
//!
//! ```text
//! SAMPLES OBJECT:ADDRESS OBJECT:ADDRESS ...
//! ```
//!
//! OBJECT indexes the manifest's objects and ADDRESS is a hexadecimal ELF address. The interrupted
//! instruction comes first, and return addresses follow.

use super::InputError;
use crate::model::{Frame, MAX_STACK_DEPTH, Samples};

pub(super) fn read(bytes: &[u8], objects: usize) -> Result<Samples<Frame>, InputError> {
    let mut samples = Samples::default();
    let lines = bytes.split(|&byte| byte == b'\n').enumerate().filter(|(_, line)| !line.is_empty());
    for (index, line) in lines {
        let (frames, weight) = parse_line(line, objects).ok_or_else(|| {
            InputError::Damaged("this file of stacks", format!("line {} is not a stack", index + 1))
        })?;
        samples.add(&frames, weight);
    }
    Ok(samples)
}

fn parse_line(line: &[u8], objects: usize) -> Option<(Vec<Frame>, u64)> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let samples = fields.next()?.parse().ok().filter(|&samples| samples > 0)?;
    let frame = |field: &str| {
        let (object, address) = field.split_once(':')?;
        let object = object.parse().ok().filter(|&object| (object as usize) < objects)?;
        Some(Frame::Native { object, address: u64::from_str_radix(address, 16).ok()? })
    };
    let frames: Vec<_> = fields.take(MAX_STACK_DEPTH + 1).map(frame).collect::<Option<_>>()?;
    (1..=MAX_STACK_DEPTH).contains(&frames.len()).then_some((frames, samples))
}
