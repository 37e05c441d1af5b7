//! What loading the program and its libraries cost, on one screen.

use std::io;

use super::table::{self, Row};
use super::{Page, command_lines, note_text, path_lines, tree};
use crate::escape::printable;
use crate::model::{Note, NoteKind, constructor_depth};
use crate::report::call_paths::{self, CallPath};
use crate::report::startup::{self, Table};
use crate::report::{shorten, title};

const MAX_OBJECTS: usize = 10;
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
    if let Some((lines, samples)) = path_in_constructors(page) {
        page.out.end()?;
        page.heading(&format!("Hottest path in constructors ({})", page.time(samples as f64)))?;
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

/// Its lines and its samples. If the samples miss most of the time, it would point away from the cause.
fn path_in_constructors(page: &Page) -> Option<(Vec<String>, u64)> {
    let profile = page.profile;
    let within_constructor = |mut path: CallPath| {
        let frames = &profile.stacks[path.stack?].frames;
        let functions = frames.iter().map(|&id| &profile.functions[id]);
        let depth = constructor_depth(
            functions.map(|at| (at.object.map(|id| &profile.objects[id]), at.symbol.as_deref())),
        )?;
        path.frames.drain(..frames.len() - depth);
        Some(path)
    };
    let paths = call_paths::of(profile).into_iter().filter_map(within_constructor);
    let (steps, samples) = tree::hottest_path(profile, paths.collect());
    let is_waiting = profile.notes.iter().any(|at| at.kind == NoteKind::WaitingConstructors.name());
    Some((path_lines(page, &steps)?, samples))
        .filter(|_| samples >= MIN_PATH_SAMPLES && !is_waiting)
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
