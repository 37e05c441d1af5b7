//! The views for people: `summary`, `tree`, `callers`, `latency` and `startup`. They fit a screen's width.

mod callers;
mod hottest;
mod latency;
mod lines;
mod names;
mod startup;
mod summary;
mod table;
mod tree;

use std::io::{self, Write};

use super::call_paths::Step;
use super::columns::{BOLD, Columns, DIM};
use super::units::grouped;
use super::{Format, units};
use crate::escape::printable;
use crate::model::{
    CallFigures, CountMark, Function, FunctionId, Inclusive, Note, NoteKind, Profile,
};

/// What a view must know of its reader.
#[derive(Clone, Debug)]
pub struct Screen {
    pub width: usize,
    pub colour: bool,
    /// The words that name the profile on a command line, for the commands that are suggested.
    pub inputs: String,
    /// The same without the options that narrow it.
    pub paths: String,
    /// The functions whose callers or timed calls are wanted. If there are none, the hottest are taken.
    pub focus: Vec<FunctionId>,
    /// How many callers and callees, or slowest calls, each of those gets.
    pub most_calls: Option<usize>,
    /// A sentence that says which part of a job the profile is of.
    pub scope: Option<String>,
}

impl Default for Screen {
    fn default() -> Self {
        Self {
            width: 100,
            colour: false,
            inputs: String::new(),
            paths: String::new(),
            focus: Vec::new(),
            most_calls: None,
            scope: None,
        }
    }
}

pub use callers::sites as call_sites;
pub use hottest::time_per_call;
pub use names::{fit as fit_names, shorten as shorten_name};
pub use summary::{MAX_FUNCTIONS as SUMMARY_ROWS, imbalance};

pub fn write(
    profile: &Profile,
    format: Format,
    screen: &Screen,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut page = Page { out: Columns::new(out, screen.colour), profile, screen };
    match format {
        Format::Tree => tree::write(&mut page)?,
        Format::Callers => callers::write(&mut page)?,
        Format::Latency => latency::write(&mut page)?,
        Format::Startup => startup::write(&mut page)?,
        Format::Summary => summary::write(&mut page)?,
        _ => unreachable!("{format:?} is not a view"),
    }
    page.out.flush()
}

/// Returns the notes that a view with a place for notes does not show.
pub fn notes_left_out<'p>(profile: &'p Profile, format: Format, screen: &Screen) -> Vec<&'p Note> {
    match format {
        Format::Latency => profile.notes.iter().filter(|note| !latency::is_shown(note)).collect(),
        Format::Startup => profile.notes.iter().filter(|note| !startup::is_shown(note)).collect(),
        _ => summary::notes_left_out(profile, screen),
    }
}

fn note_text(note: &Note, message: &str) -> String {
    printable(&format!("Note ({}): {message}", note.kind)).into_owned()
}

/// The gravest first. Those that touch next to no time are left out unless `with_minor`.
pub fn notes_in_order(notes: &[Note], with_minor: bool) -> Vec<&Note> {
    let mut notes: Vec<_> = notes.iter().filter(|note| with_minor || !note.minor).collect();
    notes.sort_by_key(|note| NoteKind::rank(&note.kind));
    notes
}

/// Lines of at most `width` characters. All but the first are indented.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let options = textwrap::Options::new(width)
        .subsequent_indent("  ")
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(String::from).collect()
}

/// A call path in a line or two. It loses frames from its outer end until it fits.
fn path_lines(page: &Page, steps: &[Step]) -> Option<Vec<String>> {
    const MAX_LINES: usize = 2;
    let width = page.screen.width;
    // A run of addresses would push the names off the lines, so only its last is spelled out.
    let is_address = |index: usize| {
        let function = steps.get(index).and_then(|step| step.function());
        function.is_some_and(|id| hottest::is_unnamed(&page.profile.functions[id]))
    };
    let label = |(index, step): (usize, &Step)| match is_address(index) && is_address(index + 1) {
        true => "…".into(),
        false => names::shorten(&step.label(page.profile), width / 2).replace(' ', "\u{a0}"),
    };
    let mut labels = Vec::from_iter(steps.iter().enumerate().map(label));
    labels.dedup_by(|next, label| next == label && label == "…");
    let from = |first: usize| {
        let text =
            format!("  {}{}", if first > 0 { "… > " } else { "" }, labels[first..].join(" > "));
        wrap(&text, width)
    };
    let start = labels
        .iter()
        .position(|label| label == "main")
        .unwrap_or(0)
        .max(labels.len().saturating_sub(width));
    let lines = (start..labels.len())
        .filter(|&first| first == 0 || labels[first] != "…")
        .map(from)
        .find(|lines| lines.len() <= MAX_LINES)?;
    Some(lines.iter().map(|line| line.replace('\u{a0}', " ")).collect())
}

/// Returns the lines that suggest these commands, each with its purpose if there is room.
fn command_lines(commands: Vec<(String, &str)>, width: usize) -> Vec<String> {
    let column = commands.iter().map(|(command, _)| command.chars().count()).max().unwrap_or(0);
    let line = |(command, purpose): (String, &str)| match column + 20 <= width {
        true => format!("  {command:column$}  # {purpose}"),
        false => format!("  {command}"),
    };
    ["Next:".into()].into_iter().chain(commands.into_iter().map(line)).collect()
}

struct Page<'p> {
    out: Columns<'p>,
    profile: &'p Profile,
    screen: &'p Screen,
}

impl Page<'_> {
    fn heading(&mut self, text: &str) -> io::Result<()> {
        self.out.style(BOLD).line(&super::shorten(text, self.screen.width))
    }

    fn paragraph(&mut self, text: &str) -> io::Result<()> {
        wrap(text, self.screen.width).iter().try_for_each(|line| self.out.line(line))
    }

    fn small_print(&mut self, text: &str) -> io::Result<()> {
        wrap(text, self.screen.width).iter().try_for_each(|line| self.out.style(DIM).line(line))
    }

    fn share(&self, samples: f64) -> String {
        format!("{:.1}%", self.profile.percent(samples))
    }

    /// A share with what was called, which is an estimate where there are no stacks.
    fn total_share(&self, samples: f64) -> String {
        format!("{}{}", self.estimate_mark(), self.share(samples))
    }

    fn estimate_mark(&self) -> &'static str {
        if self.profile.inclusive == Inclusive::Estimated { "~" } else { "" }
    }

    fn time(&self, samples: f64) -> String {
        units::brief(self.profile, samples)
    }

    /// The heading of a column of [`Self::time`].
    fn time_heading(&self) -> String {
        self.profile
            .unit
            .as_ref()
            .map_or("time".into(), |unit| super::shorten(&printable(&unit.name), 16))
    }
}

/// Its calls from others and from itself, marked if they are in doubt.
fn calls_of(function: &Function) -> String {
    let CallFigures { all, mark, .. } = function.call_figures;
    all.map(|calls| grouped(calls) + mark.map_or("", CountMark::symbol)).unwrap_or_default()
}
