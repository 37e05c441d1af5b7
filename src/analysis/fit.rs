//! Is this the ELF file that was recorded? Most profiles name none, so their range must tell.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use super::flow::ControlFlow;
use crate::elf::Binary;
use crate::english::span;
use crate::error::{Error, Result};
use crate::model::{Counting, Mapping, Note, NoteKind, Recording, Scope};

/// The recording machine's page size is not stored, so any from 4 KiB to 256 KiB will do.
fn is_rounded_out(code: &Range<u64>, pages: &Range<u64>) -> bool {
    (12..=18).map(|bits| 1u64 << bits).any(|page| {
        code.start / page * page == pages.start
            && code.end.checked_next_multiple_of(page) == Some(pages.end)
    })
}

/// Whether the kernel would map the code of `object` as the profile says that it did.
pub fn fits_mapping(object: &Binary, mapping: &Mapping) -> bool {
    let fits = |offsets| object.file.code_offsets().any(|code| is_rounded_out(&code, offsets));
    mapping.offsets.as_ref().is_none_or(fits)
}

/// Whether most of the return addresses in the object `index` follow a call in `object`.
/// In another build of it, hardly any would.
pub fn fits_return_addresses(object: &Binary, recording: &Recording, index: usize) -> bool {
    const ENOUGH: usize = 32;
    let frames = recording.stacks.iter().flat_map(|stack| &stack.frames[1..]);
    let mut offsets = BTreeSet::new();
    for frame in frames.filter(|frame| frame.object as usize == index) {
        if offsets.insert(frame.address) && offsets.len() == ENOUGH {
            break;
        }
    }
    let flow = ControlFlow::new(object);
    // Code without a known start cannot be decoded, so it gets the benefit of the doubt.
    let follows_call = |&&offset: &&u64| {
        let site = object.file.address_of_offset(offset.wrapping_sub(1));
        site.is_some_and(|site| object.code_map().at(site).is_none() || flow.follows_call(site + 1))
    };
    object.machine_code().is_none()
        || 2 * offsets.iter().filter(follows_call).count() >= offsets.len()
}

/// Checks the recording at `path` against `object`, and makes its addresses ELF addresses.
pub fn fit(recording: &mut Recording, path: &Path, object: &Binary) -> Result<()> {
    let code = object.file.code_range();
    let name = object.path.display();
    let word_size = match recording.counting {
        Some(Counting::Plt { block }) => block / 4,
        Some(Counting::Prologue { bucket }) => bucket / 2,
        None => return Ok(()),
    };
    let is_same_class = word_size == object.file.layout.word_size as u64;
    let refuse = |what: &str, range: &Range<u64>| {
        let cause = format!(
            "not a profile of {name}: it covers {} of a {}-bit {what}, but that has {}-bit code \
             at {}",
            span(range),
            8 * word_size,
            8 * object.file.layout.word_size,
            span(&code),
        );
        let advice = format!(
            "Give the very {what} that was recorded. If it was rebuilt since, delete the profile \
             and record again."
        );
        Err(Error::file(path, cause).advise(advice))
    };
    match recording.scope.clone() {
        Scope::Library(range) if !(is_same_class && is_rounded_out(&code, &range)) => {
            refuse("library", &range)
        }
        Scope::Program(mut range) if !range.is_empty() => {
            // Before glibc 2.27 a PIE wrote run-time addresses, starting at its entry point.
            let entry = object.file.header.e_entry & !3;
            let bias = range.start.wrapping_sub(entry);
            if !object.file.has_fixed_addresses() && range.start >= code.end && bias % 4096 == 0 {
                range = entry..range.end.wrapping_sub(bias);
                shift(recording, bias);
                recording.scope = Scope::Program(range.clone());
            }
            if !is_same_class || range.start >= code.end || range.end <= code.start {
                return refuse("program", &range);
            }
            // A program may choose its own range, so this is only a doubt.
            if !(code.start..code.end.saturating_add(8)).contains(&range.end)
                || object.symbols().end_of_text.is_some_and(|end| end.div_ceil(4) != range.end / 4)
            {
                let message = format!(
                    "The profile covers {}, which is not where the code of {name} ends. If the \
                     program was rebuilt since, every name here may be wrong: run it again.",
                    span(&range)
                );
                recording.notes.push(Note::new(NoteKind::StaleProfile, message));
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

fn shift(recording: &mut Recording, bias: u64) {
    for bin in &mut recording.bins {
        bin.address = bin.address.wrapping_sub(bias);
    }
    for arc in &mut recording.arcs {
        arc.from = arc.from.map(|from| from.wrapping_sub(bias));
        arc.to = arc.to.wrapping_sub(bias);
    }
}
