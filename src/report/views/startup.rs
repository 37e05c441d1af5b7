//! What loading the program and its libraries cost, on one screen.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use super::table::{self, Row};
use super::{Page, command_lines, note_text, path_lines, tree};
use crate::escape::printable;
use crate::model::{Function, Note, NoteKind, Profile, constructor_depth, is_standard_code};
use crate::report::call_paths::{self, CallPath, Step};
use crate::report::startup::{self, Table};
use crate::report::{shorten, title};

const MAX_OBJECTS: usize = 10;
const MAX_PATHS: usize = 3;
const MIN_PATH_PART: f64 = 0.05;
const MIN_PATH_SAMPLES: u64 = 5;
/// On a narrower screen, the names need the room of the numbers of relocations.
const MIN_WIDTH_FOR_COUNTS: usize = 96;
const COUNT_COLUMNS: std::ops::Range<usize> = 4..6;

pub fn is_shown(note: &Note) -> bool {
    use NoteKind::*;
    [Interference, StartupUnmeasured, WaitingConstructors, SelfLookups, SearchPath, UnusedLibrary]
        .iter()
        .any(|kind| kind.name() == note.kind)
}

pub fn write(page: &mut Page) -> io::Result<()> {
    let (profile, inputs) = (page.profile, printable(&page.screen.inputs));
    page.heading(&printable(&title(profile)))?;
    page.paragraph(&profile.startup.map_or("Loading was not timed.".into(), startup::totals))?;
    let mut objects = startup::objects(profile, MAX_OBJECTS);
    let legend = startup::legend(&objects);
    if page.screen.width < MIN_WIDTH_FOR_COUNTS {
        objects.rows.iter_mut().for_each(|row| row[COUNT_COLUMNS].fill(String::new()));
    }
    if !objects.rows.is_empty() {
        write_table(page, objects)?;
        page.small_print(&legend)?;
    }
    write_table(page, startup::constructors(profile))?;
    for (rank, (steps, samples)) in paths_in_constructors(profile).into_iter().enumerate() {
        let Some(lines) = path_lines(page, &steps) else { continue };
        let which = if rank == 0 { "Hottest path in constructors" } else { "Next hottest" };
        page.out.end()?;
        page.heading(&format!("{which} ({})", page.time(samples as f64)))?;
        lines.iter().try_for_each(|line| page.out.line(line))?;
    }
    for note in profile.notes.iter().filter(|note| is_shown(note)) {
        page.out.end()?;
        page.paragraph(&note_text(note, &note.message))?;
    }
    page.out.end()?;
    let commands = vec![
        (format!("soprof{inputs}"), "the samples"),
        (format!("soprof -o report.html{inputs}"), "all objects"),
    ];
    command_lines(commands, page.screen.width).iter().try_for_each(|line| page.out.line(line))
}

/// Returns the hottest paths with their samples. Each constructor can have one on a CPU and one that waits.
fn paths_in_constructors(profile: &Profile) -> Vec<(Vec<Step>, u64)> {
    let mut groups: BTreeMap<_, Vec<CallPath>> = BTreeMap::new();
    for path in call_paths::of(profile).into_iter().filter_map(|at| within_constructor(profile, at))
    {
        let is_waiting = path.frames.last() == Some(&Step::Waiting);
        groups.entry((path.frames.first().copied(), is_waiting)).or_default().push(path);
    }
    let timed: f64 =
        profile.objects.iter().filter_map(|at| at.startup.as_ref()?.init_seconds).sum();
    let mut paths =
        Vec::from_iter(groups.into_values().map(|group| tree::hottest_path(profile, group)));
    // The samples may miss most of the time, and then a slight path would point away from the cause.
    paths.retain(|&(_, samples)| {
        samples >= MIN_PATH_SAMPLES && profile.amount(samples as f64) >= MIN_PATH_PART * timed
    });
    paths.sort_by_key(|&(_, samples)| Reverse(samples));
    paths.truncate(MAX_PATHS);
    paths
}

/// Keeps the frames from the constructor on. Of standard code it keeps only the function that was called,
/// since its internals would push the user's functions off the line.
fn within_constructor(profile: &Profile, mut path: CallPath) -> Option<CallPath> {
    let object_of = |function: &Function| function.object.map(|id| &profile.objects[id]);
    let frames = &profile.stacks[path.stack?].frames;
    let functions = frames.iter().map(|&id| &profile.functions[id]);
    let depth = constructor_depth(functions.map(|at| (object_of(at), at.symbol.as_deref())))?;
    path.frames.drain(..frames.len() - depth);
    let is_standard = |step: &Step| {
        let function = step.function().map(|id| &profile.functions[id]);
        function.is_some_and(|at| is_standard_code(at.kind, object_of(at), at.symbol.as_deref()))
    };
    path.frames.dedup_by(|callee, caller| is_standard(caller) && is_standard(callee));
    Some(path)
}

fn write_table(page: &mut Page, Table { headings, rows }: Table) -> io::Result<()> {
    let width = page.screen.width;
    let row = |mut figures: Vec<String>| {
        let (remark, name) = (figures.pop().unwrap_or_default(), figures.pop().unwrap_or_default());
        // The start of a library's name says most, and the table would keep its end.
        Row {
            figures,
            name: shorten(&name, width * 3 / 10),
            remark: shorten(&remark, width / 6),
            ..Row::default()
        }
    };
    if !rows.is_empty() {
        page.out.end()?;
        table::write(page, headings, &Vec::from_iter(rows.into_iter().map(row)))?;
    }
    Ok(())
}
