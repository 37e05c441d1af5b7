//! Source text and instructions with their samples, for `annotate` and the HTML report.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::SystemTime;

use rustc_hash::FxHashMap;

use super::instructions::{add_calls, add_instructions};
use super::line_totals::{InlinedLine, InlinedLines};
use super::lines::{Places, inline_chain};
use super::texts::SourceTexts;
use crate::analysis::evidence::{CountedSite, Executed, Place};
use crate::analysis::{Located, Options, SourceMap, matching};
use crate::elf::Binary;
use crate::english::{list, percent};
use crate::model::{
    Bin, Function, FunctionId, FunctionKind, Line, LinePointer, Listing, Remark, ScriptLine,
    SourceFile, SourceRow, is_standard_header,
};
use crate::paths::base_name;

/// Lines shown on either side of one with samples or counts.
const CONTEXT: u32 = 3;
/// A function up to this many lines long is shown whole.
const SHORT_FUNCTION: u32 = 60;

/// Returns which of the `functions`, which come hottest first, get a listing.
pub fn choose(functions: &[Function], script_lines: &[ScriptLine], options: &Options) -> Vec<bool> {
    let Some(listings) = &options.listings else { return vec![false; functions.len()] };
    if let Some(pattern) = &listings.pattern {
        let matches = |at: &Function| {
            matching::matches(std::slice::from_ref(pattern), &at.name, &at.symbol, &at.aliases)
        };
        return functions.iter().map(matches).collect();
    }
    let mut is_chosen = vec![false; functions.len()];
    let mut choose_by = |samples: &dyn Fn(&Function) -> u64| {
        let all: f64 = functions.iter().map(|at| samples(at) as f64).sum();
        let mut ranked = Vec::from_iter(functions);
        ranked.sort_by_key(|at| Reverse(samples(at)));
        let hottest =
            ranked.iter().find(|at| at.is_code()).or(ranked.first()).map_or(0, |at| samples(at));
        for function in ranked.into_iter().take(listings.most).filter(|at| samples(at) > 0) {
            let share = percent(samples(function) as f64, all);
            is_chosen[function.id] |=
                samples(function) >= hottest || share >= listings.least_percent;
        }
    };
    choose_by(&Function::charged_samples);
    // Who names a library cannot change the code outside it, but a page has room for that too.
    if options.narrowing.libraries.is_empty() || listings.least_percent == 0.0 {
        choose_by(&|function| function.self_samples);
    }
    // A job that is too brief for samples still has its counts.
    choose_by(&|function| function.instructions.filter(|_| function.is_code()).unwrap_or(0));
    let mut of_script = vec![0; functions.len()];
    script_lines.iter().for_each(|line| of_script[line.function] += line.samples);
    choose_by(&|function| of_script[function.id]);
    // On a page, each step of the way through a script can be looked at.
    if listings.least_percent == 0.0 {
        choose_by(&|at| if at.kind == FunctionKind::Script { at.total_samples as u64 } else { 0 });
    }
    is_chosen
}

pub type ExecutedByFunction = FxHashMap<FunctionId, Vec<Executed>>;

/// What the listings are made from, besides the functions' own lines.
pub struct Material<'m> {
    pub is_chosen: &'m [bool],
    /// By function.
    pub places: &'m [Places],
    pub executed: &'m ExecutedByFunction,
    pub inlined: FxHashMap<FunctionId, InlinedLines>,
    pub sites: &'m [CountedSite],
    pub started: Option<SystemTime>,
}

pub fn add(
    functions: &mut [Function],
    mut material: Material,
    objects: &[Located],
    options: &Options,
) {
    let Some(listings) = &options.listings else { return };
    let mut texts = listings.source.then(|| SourceTexts::new(material.started));
    for (function, places) in functions.iter_mut().zip(material.places) {
        if !material.is_chosen[function.id] {
            continue;
        }
        let mut bins = BTreeMap::new();
        for &(place, samples) in places {
            match place {
                Place::Sampled(bin) => *bins.entry(bin).or_default() += samples,
                Place::Call(address) => {
                    *bins.entry(Bin { address, width: 1 }).or_default() += samples
                }
                Place::Unknown | Place::Saved(_) => {}
            }
        }
        let mut listing = Listing::default();
        let binary = function.object.and_then(|object| objects[object].binary());
        let executed = material.executed.get(&function.id).map_or(&[][..], Vec::as_slice);
        let binary = binary
            .filter(|_| function.address.is_some() || !bins.is_empty() || !executed.is_empty());
        if function.instructions_exact == Some(false) {
            listing.remarks.push(Remark::LowCounts);
        }
        let sites = sites_in(function, material.sites);
        let inlined = material.inlined.remove(&function.id).unwrap_or_default();
        let mut lines = function.lines.iter().chain(&function.line_totals).flatten();
        if binary.is_some() || lines.any(|at| at.line.is_some()) {
            add_source(
                &mut listing,
                function,
                binary,
                sites,
                inlined,
                texts.as_mut(),
                &options.source_map,
            );
        } else if function.kind == FunctionKind::Script {
            listing.remarks.push(Remark::NoScriptLines);
        } else {
            listing.remarks.push(Remark::UnknownCode);
        }
        if let Some(binary) = binary.filter(|_| listings.instructions) {
            add_instructions(&mut listing, function, binary, &bins, executed);
            add_calls(&mut listing.instructions, sites);
        } else if listing.files.is_empty() && binary.and_then(Binary::machine_code).is_some() {
            listing.remarks.push(Remark::OnlyInstructions);
        }
        add_pointers(&mut listing, function);
        function.listing = Some(Box::new(listing));
    }
}

fn add_pointers(listing: &mut Listing, function: &Function) {
    listing.hottest = function.lines.iter().flatten().find_map(|at| {
        Some(LinePointer { path: at.file.clone()?, line: at.line?, samples: at.samples })
    });
    // An inlined line that has nearly all of its site's time says more than the site does.
    let weight = |row: &SourceRow| {
        row.total.map(|total| total + if row.inlined_at.is_some() { total / 8 } else { 0 })
    };
    let costliest = listing.lines().min_by_key(|(file, row)| {
        (row.total.is_none(), is_standard_header(&file.path), Reverse(weight(row)))
    });
    let costliest = costliest.and_then(|(file, row)| {
        Some(LinePointer { path: file.path.clone(), line: row.line, samples: row.total? })
    });
    listing.costliest =
        costliest.filter(|line| line.samples > listing.hottest.as_ref().map_or(0, |at| at.samples));
}

fn sites_in<'s>(function: &Function, all: &'s [CountedSite]) -> &'s [CountedSite] {
    let Some(((object, start), size)) = function.object.zip(function.address).zip(function.size)
    else {
        return &[];
    };
    let position =
        |address| all.partition_point(|site| (site.object, site.address) < (object, address));
    &all[position(start)..position(start.saturating_add(size))]
}

fn add_source(
    listing: &mut Listing,
    function: &Function,
    binary: Option<&Binary>,
    sites: &[CountedSite],
    mut inlined: InlinedLines,
    mut texts: Option<&mut SourceTexts>,
    source_map: &SourceMap,
) {
    let mut calls: BTreeMap<Line, u64> = BTreeMap::new();
    for site in sites {
        let chain = binary
            .map(|at| inline_chain(function, at, site.address, source_map))
            .unwrap_or_default();
        if let [innermost, .., own] = &chain[..] {
            inlined.entry(innermost.clone()).or_default().sites.entry(own.clone()).or_default();
        }
        if let Some(innermost) = chain.into_iter().next() {
            let all = calls.entry(innermost).or_default();
            *all = all.saturating_add(site.count);
        }
    }
    let of_inlined = inlined.iter().map(|((file, line), total)| ((&**file, *line), total.samples));
    let of_own = function.line_totals.iter().flatten();
    let of_own = of_own.filter_map(|at| Some((at.file.as_deref().zip(at.line)?, at.samples)));
    // A line is both where a function is inlined into itself.
    let mut totals = BTreeMap::new();
    for (line, samples) in of_inlined.chain(of_own).filter(|&(_, samples)| samples > 0) {
        totals.entry(line).and_modify(|total| *total = samples.max(*total)).or_insert(samples);
    }
    let mut files: Vec<(&str, BTreeMap<u32, u64>)> = Vec::new();
    files.extend(function.file.as_deref().map(|file| (file, BTreeMap::new())));
    let mut without_line = 0;
    let sampled =
        function.lines.iter().flatten().map(|at| (at.file.as_deref().zip(at.line), at.samples));
    let counted = function.line_counts.iter().flatten();
    let executions = BTreeMap::from_iter(counted.map(|at| ((&*at.file, at.line), at.executions)));
    let others = calls.keys().map(|(file, line)| (&**file, *line));
    let others = others.chain(totals.keys().chain(executions.keys()).copied());
    for (place, samples) in sampled.chain(others.map(|place| (Some(place), 0))) {
        let Some((file, line)) = place else {
            without_line += samples;
            continue;
        };
        let position = files.iter().position(|&(known, _)| known == file).unwrap_or_else(|| {
            files.push((file, BTreeMap::new()));
            files.len() - 1
        });
        *files[position].1.entry(line).or_default() += samples;
    }
    if let Some(binary) = binary.filter(|_| files.is_empty()) {
        listing.remarks.push(Remark::NoLineNumbers { object: binary.name().into() });
    } else if without_line > 0 {
        listing.remarks.push(Remark::SamplesWithoutLine(without_line));
    }
    for (path, samples) in files {
        let text = texts.as_mut().and_then(|all| all.get(path, binary, &mut listing.remarks));
        let line_text = |line: u32| text?.line(line);
        let mut shown: BTreeSet<u32> = samples.keys().copied().collect();
        let near = samples
            .keys()
            .flat_map(|line| line.saturating_sub(CONTEXT)..=line.saturating_add(CONTEXT));
        let own = (function.file.as_deref() == Some(path))
            .then(|| own_lines(function, binary, source_map));
        shown.extend(
            near.chain(own.flatten().into_iter().flatten())
                .filter(|&line| line_text(line).is_some()),
        );
        let row = |line: u32| SourceRow {
            line,
            samples: samples.get(&line).copied().unwrap_or(0),
            total: totals.get(&(path, line)).copied(),
            calls: calls.get(&(path.into(), line)).copied(),
            executions: executions.get(&(path, line)).copied(),
            inlined_at: inlined.get(&(path.into(), line)).map(|total| sites_in_words(total, path)),
            text: line_text(line).unwrap_or_default(),
        };
        if !shown.is_empty() {
            listing
                .files
                .push(SourceFile { path: path.into(), rows: shown.into_iter().map(row).collect() });
        }
    }
}

/// The costliest come first. A file is named only if it is not that at `path`.
fn sites_in_words(line: &InlinedLine, path: &str) -> String {
    let mut sites = Vec::from_iter(&line.sites);
    sites.sort_by_key(|&(_, &samples)| Reverse(samples));
    let file = sites.first().map(|((file, _), _)| file).filter(|&file| file != path);
    let numbers = list(sites.iter().map(|((_, number), _)| number), 3);
    format!("{}{numbers}", file.map(|file| format!("{}:", base_name(file))).unwrap_or_default())
}

/// From the function's first line to its last if it is short, else just the first.
fn own_lines(
    function: &Function,
    binary: Option<&Binary>,
    source_map: &SourceMap,
) -> Option<RangeInclusive<u32>> {
    let first = function.line?;
    let last = function.address.zip(function.size).and_then(|(start, size)| {
        let dwarf = binary?.dwarf()?;
        // Inlined code has lines anywhere, so only the outermost frames count.
        let addresses = dwarf.line_starts(start..start.saturating_add(size)).take(1000);
        let frames = addresses.filter_map(|address| dwarf.frames(address).pop());
        frames
            .filter(|frame| frame.file.as_deref().map(|f| source_map.apply(f)) == function.file)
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
