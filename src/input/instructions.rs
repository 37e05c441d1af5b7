//! The counted instructions in a recording folder: text, gzipped on disk.
//!
//! ```text
//! COUNT block OBJECT:ADDRESS BYTES    the instructions in those bytes ran; lines add up, also below 0
//! COUNT not-taken OBJECT:ADDRESS      a conditional branch fell through
//! COUNT escape OBJECT:ADDRESS         original code ran, uncounted
//! skip REASON OBJECT:ADDRESS          a function that did not run as a copy, or not all the time
//! ```

use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::InputError;
use super::stacks::parse_spot;
use crate::model::{CodeCounter, CodeEvent, InstructionCounts, ObjectAddress, Profile, Skip};

/// `escapes` are those that samples have shown.
pub fn write(
    counts: &InstructionCounts,
    escapes: impl Iterator<Item = ObjectAddress>,
    out: impl Write,
) -> io::Result<()> {
    let mut out = BufWriter::new(GzEncoder::new(out, Compression::fast()));
    let escapes = escapes.map(|place| CodeCounter { place, event: CodeEvent::Escape, count: 1 });
    for CodeCounter { place: ObjectAddress { object, address }, event, count } in
        counts.counters.iter().copied().chain(escapes)
    {
        match event {
            CodeEvent::Block(bytes) => writeln!(out, "{count} block {object}:{address:x} {bytes}")?,
            CodeEvent::NotTaken => writeln!(out, "{count} not-taken {object}:{address:x}")?,
            CodeEvent::Escape => writeln!(out, "{count} escape {object}:{address:x}")?,
        }
    }
    for &(ObjectAddress { object, address }, reason) in &counts.uncopied {
        writeln!(out, "skip {} {object}:{address:x}", reason.name())?;
    }
    out.into_inner()?.try_finish()
}

/// The manifest has this many `objects`.
pub(super) fn read(bytes: &[u8], objects: usize) -> Result<InstructionCounts, InputError> {
    let (mut counts, mut room) = (InstructionCounts::default(), MAX_BYTES);
    for (index, line) in bytes.split(|&byte| byte == b'\n').enumerate() {
        add_line(&mut counts, line, objects, &mut room).ok_or_else(|| {
            InputError::Damaged(
                "this file of instructions",
                format!("line {} is not a count", index + 1),
            )
        })?;
    }
    Ok(counts)
}

/// No program runs more code than this, and each byte of a block is decoded.
const MAX_BYTES: u32 = 1 << 30;

fn add_line(
    counts: &mut InstructionCounts,
    line: &[u8],
    objects: usize,
    room: &mut u32,
) -> Option<()> {
    let spot = |field| parse_spot(field, objects);
    let (count, place, event) =
        match Vec::from_iter(str::from_utf8(line).ok()?.split_ascii_whitespace().take(5))[..] {
            [] => return Some(()),
            ["skip", reason, entry] => {
                counts.uncopied.push((spot(entry)?, Skip::named(reason)?));
                return Some(());
            }
            [count, "block", place, bytes] => {
                let bytes = bytes.parse().ok()?;
                *room = room.checked_sub(bytes)?;
                (count, place, CodeEvent::Block(bytes))
            }
            [count, "not-taken", place] => (count, place, CodeEvent::NotTaken),
            [count, "escape", place] => (count, place, CodeEvent::Escape),
            _ => return None,
        };
    let count =
        count.parse().ok().filter(|count: &i64| count.unsigned_abs() <= Profile::MAX_COUNT)?;
    counts.counters.push(CodeCounter { place: spot(place)?, event, count });
    Some(())
}
