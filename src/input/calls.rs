//! The counted calls in a recording folder: text, gzipped on disk.
//!
//! ```text
//! COUNT KIND OBJECT:ADDRESS OBJECT:ADDRESS    from the end of a call, to a function's entry
//! skip REASON OBJECT:ADDRESS                  a function whose entry was left alone
//! ```

use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::InputError;
use super::stacks::parse_spot;
use crate::model::{ArcKind, ExactArc, ExactCounts, ObjectAddress, Profile, Skip};

const KINDS: [(ArcKind, &str); 4] = [
    (ArcKind::Call, "call"),
    (ArcKind::Tail, "tail"),
    (ArcKind::Return, "return"),
    (ArcKind::Doubtful, "doubtful"),
];

pub fn write(counts: &ExactCounts, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(GzEncoder::new(out, Compression::fast()));
    let text = |spot: ObjectAddress| format!("{}:{:x}", spot.object, spot.address);
    for &ExactArc { from, to, kind, count } in &counts.arcs {
        let (_, kind) = KINDS.iter().find(|known| known.0 == kind).expect("all are listed");
        writeln!(out, "{count} {kind} {} {}", text(from), text(to))?;
    }
    for &(entry, reason) in &counts.skipped {
        writeln!(out, "skip {} {}", reason.name(), text(entry))?;
    }
    out.into_inner()?.try_finish()
}

/// The manifest has this many `objects`.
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
        ["skip", reason, entry] => counts.skipped.push((spot(entry)?, Skip::named(reason)?)),
        [count, kind, from, to] => {
            let count =
                count.parse().ok().filter(|count| (1..=Profile::MAX_COUNT).contains(count))?;
            let &(kind, _) = KINDS.iter().find(|known| known.1 == kind)?;
            counts.arcs.push(ExactArc { from: spot(from)?, to: spot(to)?, kind, count });
        }
        _ => return None,
    }
    Some(())
}
