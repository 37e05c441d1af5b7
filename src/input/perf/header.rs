//! What a perf.data says of itself: its events, its machine and its build IDs. linux-perf-data
//! allocates whatever a count in the file asks for, so those are checked first.

use std::io::Cursor;

use linux_perf_data::{Feature, PerfFile, PerfFileReader};

use super::WHAT;
use super::framing::{ATTRIBUTES, Framing};
use crate::bytes::Layout;
use crate::input::InputError;

const FEATURE: u32 = 80;
const FEATURE_BITS: usize = 72;
const MAX_UNNAMED_EVENTS: usize = 1000;
const MAX_FEATURE_BYTES: usize = 256 << 20;

pub fn read(framing: &Framing) -> Result<PerfFile, InputError> {
    let damaged = |error: linux_perf_data::Error| InputError::Damaged(WHAT, error.to_string());
    let file = if framing.is_pipe {
        PerfFileReader::parse_pipe(&pipe_header(framing)?[..]).map_err(damaged)?.perf_file
    } else {
        let features = checked_features(framing)?;
        match features.iter().any(|&(feature, _)| feature == Feature::EVENT_DESC) {
            true => {
                PerfFileReader::parse_file(Cursor::new(&framing.bytes[..]))
                    .map_err(damaged)?
                    .perf_file
            }
            false => {
                let header = as_pipe_header(framing, &features).ok_or_else(undescribed)?;
                PerfFileReader::parse_pipe(&header[..]).map_err(damaged)?.perf_file
            }
        }
    };
    if file.features().has_feature(Feature::DIR_FORMAT) {
        return Err(InputError::PerfFolder);
    }
    Ok(file)
}

fn pipe_header(framing: &Framing) -> Result<Vec<u8>, InputError> {
    let mut header = framing.bytes[..16].to_vec();
    for record in framing.stored() {
        let record = record?;
        if let (FEATURE, Some(number)) = (record.kind, framing.layout.word(record.body, 0)) {
            check_feature(Feature(number as u32), &record.body[8..], framing.layout)?;
        }
        if [ATTRIBUTES, FEATURE].contains(&record.kind) {
            header.extend(record.whole);
        }
    }
    Ok(header)
}

fn undescribed() -> InputError {
    InputError::Damaged(WHAT, "it does not describe its events".into())
}

/// linux-perf-data finds the IDs of events without names only in a pipe. So this puts a file's events
/// and `features` into records, as far as they fit into one.
fn as_pipe_header(framing: &Framing, features: &[(Feature, &[u8])]) -> Option<Vec<u8>> {
    let Framing { bytes, layout, .. } = *framing;
    let section = |table: &[u8], at: usize| {
        bytes.get(layout.word(table, at)? as usize..)?.get(..layout.word(table, at + 8)? as usize)
    };
    let number = |value: u64, size: usize| match layout.big_endian {
        true => value.to_be_bytes()[8 - size..].to_vec(),
        false => value.to_le_bytes()[..size].to_vec(),
    };
    let record = |kind: u32, first: &[u8], second: &[u8]| {
        let size = u16::try_from(8 + first.len() + second.len()).ok()?;
        Some(
            [&number(kind.into(), 4), &number(0, 2), &number(size.into(), 2), first, second]
                .concat(),
        )
    };
    let mut header = [&bytes[..8], &number(16, 8)].concat();
    // Each event's attributes are followed by the offset and size of its IDs.
    let size = usize::try_from(layout.word(bytes, 16)?).ok().filter(|&size| size > 16)?;
    for entry in section(bytes, 24)?.chunks_exact(size).take(MAX_UNNAMED_EVENTS) {
        header.extend(record(ATTRIBUTES, &entry[..size - 16], section(entry, size - 16)?)?);
    }
    for &(Feature(feature), content) in features {
        header.extend(record(FEATURE, &number(feature.into(), 8), content).unwrap_or_default());
    }
    Some(header)
}

fn checked_features<'b>(framing: &Framing<'b>) -> Result<Vec<(Feature, &'b [u8])>, InputError> {
    let Framing { bytes, layout, tail, .. } = *framing;
    let is_set = |&bit: &u32| {
        let word = layout.word(bytes, FEATURE_BITS + 8 * (bit as usize / 64));
        word.is_some_and(|word| word >> (bit % 64) & 1 == 1)
    };
    let mut features = Vec::new();
    for (position, feature) in (0..256).filter(is_set).map(Feature).enumerate() {
        let word = |at| layout.word(tail, 16 * position + at).map(|word| word as usize);
        let section = || bytes.get(word(0)?..)?.get(..word(8)?);
        let section = section().ok_or(InputError::Cut(WHAT, "the tables at its end"))?;
        check_feature(feature, section, layout)?;
        features.push((feature, section));
    }
    match features.iter().map(|(_, section)| section.len()).sum() {
        ..=MAX_FEATURE_BYTES => Ok(features),
        _ => Err(InputError::Limit("the tables at its end are over 256 MiB".into())),
    }
}

fn check_feature(feature: Feature, section: &[u8], layout: Layout) -> Result<(), InputError> {
    let number = |at: usize| layout.u32(section, at).map(|number| number as usize);
    let holds_its_events = || {
        let (mut at, attributes) = (8, number(4)?);
        for _ in 0..number(0)? {
            number(at + 4).filter(|&size| size == attributes && size % 8 == 0)?;
            let (ids, name) = (number(at + attributes)?, number(at + attributes + 4)?);
            at += attributes + 8 + name + 8 * ids;
        }
        Some(at <= section.len())
    };
    let is_sound = match feature {
        Feature::EVENT_DESC => holds_its_events() == Some(true),
        Feature::CMDLINE => number(0).is_some_and(|words| words <= section.len() / 4),
        _ => true,
    };
    let damaged =
        || InputError::Damaged(WHAT, format!("its table {feature} holds less than it says"));
    is_sound.then_some(()).ok_or_else(damaged)
}
