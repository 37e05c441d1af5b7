//! Is this the ELF file that was recorded? Most profiles name none, so their range must tell.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use crate::elf::{Binary, ControlFlow};
use crate::english::span;
use crate::error::{Error, Result};
use crate::model::{
    Bin, Counting, Finding, Frame, Mapping, Recording, Region, Samples, Scope, Source,
};

/// The recording machine's page size is not stored, so any from 4 KiB to 256 KiB will do.
fn is_rounded_out(code: &Range<u64>, pages: &Range<u64>) -> bool {
    (12..=18).map(|bits| 1u64 << bits).any(|page| {
        code.start / page * page == pages.start
            && code.end.checked_next_multiple_of(page) == Some(pages.end)
    })
}

/// Whether the kernel would map the code of `binary` as the profile says that it did.
pub fn fits_mapping(binary: &Binary, mapping: &Mapping) -> bool {
    let fits = |offsets| binary.file.code_offsets().any(|code| is_rounded_out(&code, offsets));
    mapping.offsets.as_ref().is_none_or(fits)
}

/// Whether most of the return addresses in the object `index` follow a call in `binary`.
/// In another build of it, hardly any would.
pub fn fits_return_addresses(binary: &Binary, recording: &Recording, index: usize) -> bool {
    const ENOUGH: usize = 32;
    let Samples { stacks, list } = &recording.samples;
    let mut offsets = BTreeSet::new();
    for frame in list.iter().flat_map(|sample| stacks.frames(sample.stack).skip(1)) {
        if let Frame::Native { object, address } = frame
            && object as usize == index
        {
            offsets.insert(address);
        }
        if offsets.len() == ENOUGH {
            break;
        }
    }
    let control_flow = ControlFlow::new(binary);
    // Code without a known start cannot be decoded, so it gets the benefit of the doubt.
    let follows_call = |&&offset: &&u64| {
        let site = binary.file.address_of_offset(offset.wrapping_sub(1));
        site.is_some_and(|site| {
            // pprof's recorders may have stepped back into the call already.
            binary.code_map().at(site).is_none()
                || control_flow.follows_call(site + 1)
                || recording.source == Source::Pprof && control_flow.follows_call(site + 2)
        })
    };
    binary.machine_code().is_none()
        || 2 * offsets.iter().filter(follows_call).count() >= offsets.len()
}

/// Checks the histogram at `path` against `binary`, and makes its addresses ELF addresses.
pub fn check_range(mut recording: Recording, path: &Path, binary: &Binary) -> Result<Recording> {
    let code = binary.file.code_range();
    let name = binary.path.display();
    let word_size = match recording.counts.first().map(|set| set.counting) {
        Some(Counting::Plt { block }) => block / 4,
        Some(Counting::Prologue { bucket }) => bucket / 2,
        None => return Ok(recording),
    };
    let is_same_class = word_size == binary.file.layout.word_size as u64;
    let refuse = |what: &str, range: &Range<u64>| {
        let cause = format!(
            "not a profile of {name}: it covers {} of a {}-bit {what}, but that has {}-bit code \
             at {}",
            span(range),
            8 * word_size,
            8 * binary.file.layout.word_size,
            span(&code),
        );
        let advice = format!(
            "Give the very {what} that was recorded. If it was rebuilt since, delete the profile \
             and record again."
        );
        Err(Error::file(path, cause).advise(advice))
    };
    match recording.scope.clone() {
        Scope::Library(Region { addresses: range, .. })
            if !(is_same_class && is_rounded_out(&code, &range)) =>
        {
            refuse("library", &range)
        }
        Scope::Program(Region { addresses: mut range, .. }) if !range.is_empty() => {
            // Before glibc 2.27 a PIE wrote run-time addresses, starting at its entry point.
            let entry = binary.file.header.e_entry & !3;
            let bias = range.start.wrapping_sub(entry);
            if !binary.file.has_fixed_addresses() && range.start >= code.end && bias % 4096 == 0 {
                range = entry..range.end.wrapping_sub(bias);
                shift(&mut recording, bias);
                recording.scope = Scope::Program(Region::of_sole_object(range.clone()));
            }
            if !is_same_class || range.start >= code.end || range.end <= code.start {
                return refuse("program", &range);
            }
            // A program may choose its own range, so this is only a doubt.
            if !(code.start..code.end.saturating_add(8)).contains(&range.end)
                || binary.symbols().end_of_text.is_some_and(|end| end.div_ceil(4) != range.end / 4)
            {
                let program = binary.path.clone();
                recording.findings.push(Finding::RangeEndsElsewhere { program, range });
            }
            Ok(recording)
        }
        _ => Ok(recording),
    }
}

fn shift(recording: &mut Recording, bias: u64) {
    recording.samples = recording.samples.map(|frame| match frame {
        Frame::Range { object, bin } => {
            Frame::Range { object, bin: Bin { address: bin.address.wrapping_sub(bias), ..bin } }
        }
        other => other,
    });
    for arc in recording.counts.iter_mut().flat_map(|set| &mut set.arcs) {
        arc.from = arc.from.map(|from| from.wrapping_sub(bias));
        arc.to = arc.to.wrapping_sub(bias);
    }
}
