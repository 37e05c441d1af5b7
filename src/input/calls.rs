//! The counted calls in a recording folder: text, gzipped on disk.
//!
//! ```text
//! COUNT WAY OBJECT:ADDRESS OBJECT:ADDRESS     from the end of a call, to a function's entry
//! skip REASON OBJECT:ADDRESS                  a function whose entry was left alone
//! ```

use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::InputError;
use super::stacks::parse_spot;
use crate::model::{ExactArc, ExactCounts, Profile, Skip, Spot, Way};

const WAYS: [(Way, &str); 4] = [
    (Way::Call, "call"),
    (Way::Tail, "tail"),
    (Way::Return, "return"),
    (Way::Doubtful, "doubtful"),
];

pub fn write(counts: &ExactCounts, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(GzEncoder::new(out, Compression::fast()));
    let text = |spot: Spot| format!("{}:{:x}", spot.object, spot.address);
    for &ExactArc { from, to, way, count } in &counts.arcs {
        let (_, way) = WAYS.iter().find(|known| known.0 == way).expect("all are listed");
        writeln!(out, "{count} {way} {} {}", text(from), text(to))?;
    }
    for &(entry, reason) in &counts.skipped {
        writeln!(out, "skip {} {}", reason.name(), text(entry))?;
    }
    out.into_inner()?.try_finish()
}

/// The manifest has so many `objects`.
pub(super) fn read(bytes: &[u8], objects: usize) -> Result<ExactCounts, InputError> {
    let mut counts = ExactCounts::default();
    for (index, line) in bytes.split(|&byte| byte == b'\n').enumerate() {
        add_line(&mut counts, line, objects).ok_or_else(|| {
            InputError::Damaged("this file of calls", format!("line {} is not a count", index + 1))
        })?;
    }
    Ok(counts)
}

fn add_line(counts: &mut ExactCounts, line: &[u8], objects: usize) -> Option<()> {
    let spot = |field| parse_spot(field, objects);
    match Vec::from_iter(str::from_utf8(line).ok()?.split_ascii_whitespace().take(5))[..] {
        [] => {}
        ["skip", reason, entry] => {
            let reason = Skip::ALL.into_iter().find(|known| known.name() == reason)?;
            counts.skipped.push((spot(entry)?, reason));
        }
        [count, way, from, to] => {
            let count =
                count.parse().ok().filter(|count| (1..=Profile::MAX_COUNT).contains(count))?;
            let &(way, _) = WAYS.iter().find(|known| known.1 == way)?;
            counts.arcs.push(ExactArc { from: spot(from)?, to: spot(to)?, way, count });
        }
        _ => return None,
    }
    Some(())
}
