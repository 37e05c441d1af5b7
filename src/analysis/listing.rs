//! Source text and instructions with their samples, for `annotate` and the HTML report.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use regex::Regex;
use rustc_hash::FxHashMap;

use super::lines::{Instructions, object_of, remap};
use super::{Detail, Located, naming, narrow, order};
use crate::bytes::Bytes;
use crate::elf::{Binary, Code, Target};
use crate::model::{Function, InstructionRow, Listing, Profile, SourceFile, SourceRow, Spot};
use crate::paths::base_name;

/// Lines shown on either side of one with samples.
const CONTEXT: u32 = 3;
/// A function up to this many lines long is shown whole.
const SHORT_FUNCTION: u32 = 60;
/// Longer lines of source are cut.
const MAX_LINE: usize = 400;

/// Which functions get a listing, and what is in it.
#[derive(Clone, Debug)]
pub struct Listings {
    /// Without a pattern, the hottest functions do.
    pub pattern: Option<Regex>,
    pub most: usize,
    /// A function with less than this percentage of the samples is not among the hottest.
    pub least_percent: f64,
    pub source: bool,
    pub instructions: bool,
}

pub fn add(profile: &mut Profile, objects: &[Located], listings: &Listings, detail: &Detail) {
    let mut wanted = order::by_self_time(profile);
    if let Some(pattern) = &listings.pattern {
        let matches = narrow::matching(profile, pattern);
        wanted.retain(|&id| matches[id]);
    } else {
        let hottest = wanted.first().map_or(0, |&id| profile.functions[id].self_samples);
        wanted.retain(|&id| {
            let samples = profile.functions[id].self_samples;
            samples > 0
                && (samples == hottest || profile.percent(samples as f64) >= listings.least_percent)
        });
        wanted.truncate(listings.most);
    }
    let mut spots: FxHashMap<_, BTreeMap<Spot, u64>> =
        wanted.iter().map(|&id| (id, BTreeMap::new())).collect();
    for stack in &profile.stacks {
        if let (Some(spot), Some(spots)) =
            (stack.spot, stack.frames.first().and_then(|id| spots.get_mut(id)))
        {
            *spots.entry(spot).or_default() += stack.samples;
        }
    }
    for (id, spots) in spots {
        let function = &profile.functions[id];
        let mut listing = Listing::default();
        match object_of(objects, function)
            .filter(|_| function.address.is_some() || !spots.is_empty())
        {
            Some(object) => {
                add_source(&mut listing, function, object, listings.source, detail);
                if listings.instructions {
                    add_instructions(&mut listing, function, object, &spots);
                }
            }
            None => listing.remarks.push("The code behind this row is not known.".into()),
        }
        profile.functions[id].listing = Some(Box::new(listing));
    }
}

fn add_source(
    listing: &mut Listing,
    function: &Function,
    object: &Binary,
    with_text: bool,
    detail: &Detail,
) {
    let mut files: Vec<(&str, BTreeMap<u32, u64>)> = Vec::new();
    files.extend(function.file.as_deref().map(|file| (file, BTreeMap::new())));
    let mut without_line = 0;
    for sampled in function.lines.iter().flatten() {
        let Some((file, line)) = sampled.file.as_deref().zip(sampled.line) else {
            without_line += sampled.samples;
            continue;
        };
        let position = files.iter().position(|&(known, _)| known == file).unwrap_or_else(|| {
            files.push((file, BTreeMap::new()));
            files.len() - 1
        });
        *files[position].1.entry(line).or_default() += sampled.samples;
    }
    if files.is_empty() {
        listing.remarks.push(format!(
            "{} has no line numbers for this code. Build it with -g, or install its debug package.",
            object.name()
        ));
    } else if without_line > 0 {
        listing.remarks.push(format!("Samples without a line: {without_line}."));
    }
    for (path, samples) in files {
        let text = if with_text { read_source(path, object, &mut listing.remarks) } else { None };
        let text: Vec<&[u8]> =
            text.iter().flat_map(|text| text.split_inclusive(|&b| b == b'\n')).collect();
        let mut shown: BTreeSet<u32> = samples.keys().copied().collect();
        let near = samples
            .keys()
            .flat_map(|line| line.saturating_sub(CONTEXT)..=line.saturating_add(CONTEXT));
        let own =
            (function.file.as_deref() == Some(path)).then(|| own_lines(function, object, detail));
        shown.extend(
            near.chain(own.flatten().into_iter().flatten())
                .filter(|&n| (1..=text.len()).contains(&(n as usize))),
        );
        let row = |line: u32| {
            let text = (line as usize)
                .checked_sub(1)
                .and_then(|at| text.get(at))
                .copied()
                .unwrap_or_default();
            let text = String::from_utf8_lossy(text[..text.len().min(MAX_LINE)].trim_ascii_end());
            SourceRow {
                line,
                samples: samples.get(&line).copied().unwrap_or(0),
                text: expand_tabs(&text),
            }
        };
        if !shown.is_empty() {
            listing
                .files
                .push(SourceFile { path: path.into(), rows: shown.into_iter().map(row).collect() });
        }
    }
}

/// From the function's first line to its last if it is short, else just the first.
fn own_lines(function: &Function, object: &Binary, detail: &Detail) -> Option<RangeInclusive<u32>> {
    let first = function.line?;
    let last = function.address.zip(function.size).and_then(|(start, size)| {
        let dwarf = object.dwarf()?;
        // Inlined code has lines anywhere, so only the outermost frames count.
        let addresses = dwarf.line_starts(start..start.saturating_add(size)).take(1000);
        let frames = addresses.filter_map(|address| dwarf.frames(address).pop());
        frames
            .filter(|frame| frame.file.as_deref().map(|f| remap(f, detail)) == function.file)
            .filter_map(|f| f.line)
            .max()
    });
    Some(
        first
            ..=last
                .filter(|&last| last >= first && last - first <= SHORT_FUNCTION)
                .unwrap_or(first),
    )
}

fn read_source(path: &str, object: &Binary, remarks: &mut Vec<String>) -> Option<Bytes> {
    // A relative path is from wherever the compiler ran, which is often the library's folder.
    let places = [PathBuf::from(path), object.path.with_file_name("").join(path)];
    let Some((place, text)) =
        places.iter().find_map(|place| Some((place, Bytes::map(place).ok()?)))
    else {
        remarks.push(format!(
            "The source file {path} was not found. Say where it is with --source-map OLD=NEW."
        ));
        return None;
    };
    let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
    if modified(place)
        .zip(object.built.or_else(|| modified(&object.location)))
        .is_some_and(|(source, built)| source > built)
    {
        remarks
            .push(format!("{path} is newer than {}, so its lines may have moved.", object.name()));
    }
    Some(text)
}

fn expand_tabs(text: &str) -> String {
    let mut pieces = text.split('\t');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        expanded.extend(std::iter::repeat_n(' ', 8 - expanded.chars().count() % 8));
        expanded += piece;
    }
    expanded
}

fn add_instructions(
    listing: &mut Listing,
    function: &Function,
    object: &Binary,
    spots: &BTreeMap<Spot, u64>,
) {
    let Some(machine) = object.machine_code() else {
        listing.remarks.push("Instructions are shown for x86-64, i386 and AArch64 only.".into());
        return;
    };
    // Merged clones and inlined functions lie in several places.
    let addresses = function.address.into_iter().chain(spots.keys().map(|spot| spot.address));
    let codes: BTreeMap<u64, Code> =
        addresses.filter_map(|at| object.code_map().at(at)).map(|c| (c.start, c)).collect();
    let rows = &mut listing.instructions;
    let mut last_location = None;
    for &code in codes.values() {
        let mut texts = machine.disassemble(code.addresses()).into_iter();
        machine.decode(code.addresses(), |instruction| {
            let mut text = texts.next().unwrap_or_default();
            if let Some(Target::Direct(target)) = instruction.transfer.target()
                && let Some(other) = object.code_map().at(target).filter(|&other| other != code)
            {
                let suffix = if object.code_map().stub(other).is_some() { "@plt" } else { "" };
                text += &format!(" <{}{suffix}>", naming::of_code(object, other));
            }
            let location = object.dwarf().and_then(|dwarf| dwarf.line(instruction.address));
            let changed =
                location.filter(|_| std::mem::replace(&mut last_location, location) != location);
            let location = changed.map(|(file, line)| format!("{}:{line}", base_name(file)));
            rows.push(InstructionRow {
                address: instruction.address,
                text,
                samples: 0,
                shares_bin: false,
                location,
            });
        });
    }
    let mut instructions = Instructions::default();
    for (&spot, &samples) in spots {
        let address = instructions.first_in(object, spot);
        let Some(first) = rows.partition_point(|row| row.address <= address).checked_sub(1) else {
            continue;
        };
        rows[first].samples += samples;
        let end = spot.address.saturating_add(spot.width.into());
        rows[first + 1..]
            .iter_mut()
            .take_while(|row| row.address < end)
            .for_each(|row| row.shares_bin = true);
    }
    if spots.keys().any(|spot| spot.width > 1) {
        listing.remarks.push(
            "Samples are kept in bins of 4 bytes, and a bin can span several instructions. Its \
             samples stand at the first, and those marked \" may have taken any of them."
                .into(),
        );
    }
}
