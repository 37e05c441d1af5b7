//! The tables on start-up, as cells that the screen and the page both lay out.

use super::units::{duration, grouped};
use super::{library_name, markup};
use crate::english::count;
use crate::escape::printable;
use crate::model::{Object, ObjectStartup, Profile, StartupChange, StartupPart, StartupTotals};
use crate::paths::base_name;

const MAX_CONSTRUCTORS: usize = 5;
const MAX_CHANGES: usize = 5;
/// A constructor is listed if it has one part in this many of all the time.
const PARTS_FOR_A_CONSTRUCTOR: f64 = 100.0;
const UNKNOWN: &str = "?";

/// Each row has a cell for each heading. The last two are text, and the others figures.
pub struct Table {
    pub headings: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

pub fn totals(all: StartupTotals) -> String {
    if all.programs == 0 {
        return "Nothing was measured.".into();
    }
    let programs = if all.programs > 1 {
        format!(", in {}", count(all.programs, "program"))
    } else {
        String::new()
    };
    format!(
        "{} before main and {} in dlopen{programs}.",
        duration(all.before_main_seconds),
        if all.dlopen_seconds > 0.0 { duration(all.dlopen_seconds) } else { "none".into() }
    )
}

/// The rows add up to all the time.
pub fn objects(profile: &Profile, most: usize) -> Table {
    let loaded = profile.loaded_objects();
    let (shown, rest) = loaded.split_at(if loaded.len() > most + 1 { most } else { loaded.len() });
    let known = |seconds: Option<f64>| seconds.map_or(UNKNOWN.into(), duration);
    let row = |&(object, at): &(&Object, &ObjectStartup)| {
        let times =
            if at.loads > 1 { format!(" ({} times)", grouped(at.loads)) } else { String::new() };
        vec![
            duration(at.seconds()),
            if at.loaded_by.is_some() { duration(at.map_seconds) } else { String::new() },
            known(at.relocate_seconds),
            known(at.init_seconds),
            grouped(at.relative_relocations),
            grouped(at.symbol_relocations),
            library_name(&object.path) + &times,
            at.loaded_by.as_deref().map(library_name).unwrap_or_default(),
        ]
    };
    let sum = |seconds: f64, label: String| {
        let blank = std::iter::repeat_n(String::new(), 5);
        Vec::from_iter([duration(seconds)].into_iter().chain(blank).chain([label, String::new()]))
    };
    let mut rows = Vec::from_iter(shown.iter().map(row));
    rows.extend(
        (!rest.is_empty()).then(|| {
            sum(rest.iter().map(|at| at.1.seconds()).sum(), format!("{} more", rest.len()))
        }),
    );
    rows.extend(
        profile
            .startup
            .filter(|all| all.programs > 0)
            .map(|all| sum(all.unattributed_seconds, "<unattributed>".into())),
    );
    Table {
        headings: &[
            "total",
            "map",
            "relocate",
            "init",
            "relative",
            "symbol",
            "object",
            "loaded by",
        ],
        rows,
    }
}

pub fn constructors(profile: &Profile) -> Table {
    let least = profile.startup.map_or(0.0, |all| all.seconds() / PARTS_FOR_A_CONSTRUCTOR);
    let loaded = profile.loaded_objects().into_iter();
    let mut all = Vec::from_iter(
        loaded.flat_map(|(object, at)| at.constructors.iter().map(move |one| (object, one))),
    );
    all.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let slowest = all
        .into_iter()
        .take(MAX_CONSTRUCTORS)
        .filter(|(_, constructor)| constructor.seconds >= least);
    let rows = slowest.map(|(object, constructor)| {
        let place = || format!("{}+{:#x}", base_name(&object.path), constructor.address);
        let label = constructor.name.clone().unwrap_or_else(place);
        vec![duration(constructor.seconds), printable(&label).into(), library_name(&object.path)]
    });
    Table { headings: &["time", "constructor", "in"], rows: rows.collect() }
}

/// Returns a heading, and a line for each total and for the objects that changed most.
pub fn changes(change: &StartupChange) -> Vec<String> {
    let line = |part: &StartupPart| {
        let by = part.new_seconds - part.old_seconds;
        let [old, new, by] = [
            duration(part.old_seconds),
            duration(part.new_seconds),
            format!("{}{}", if by < 0.0 { "-" } else { "+" }, duration(by.abs())),
        ];
        format!("{old:>10} {new:>10} {by:>10}  {}", printable(&part.name))
    };
    let parts = [&change.before_main, &change.dlopen]
        .into_iter()
        .chain(change.objects.iter().take(MAX_CHANGES));
    [format!("{:>10} {:>10} {:>10}  Start-up", "old", "new", "change")]
        .into_iter()
        .chain(parts.map(line))
        .collect()
}

/// Explains the columns, and any figure that is not known.
pub fn legend(table: &Table) -> String {
    let has_unknown = table.rows.iter().flatten().any(|cell| cell == UNKNOWN);
    let unknown = " ? could not be measured by itself.";
    format!(
        "Map includes the search. Relative and symbol are numbers of relocations.{}",
        if has_unknown { unknown } else { "" }
    )
}

/// Returns a part of the page, or nothing.
pub fn html(profile: &Profile) -> String {
    let Some(all) = profile.startup else { return String::new() };
    let objects = objects(profile, usize::MAX - 1);
    format!(
        "<details class=\"card\" id=\"startup\" open><summary>Start-up: {} <span class=\"hint\">{}</span></summary>\n{}{}</details>",
        totals(all),
        legend(&objects),
        constructors(profile).html(),
        objects.html()
    )
}

impl Table {
    pub fn html(&self) -> String {
        let cell = |tag: &str, (column, text): (usize, &str)| {
            let class = if column + 2 >= self.headings.len() { " class=\"left\"" } else { "" };
            format!("<{tag}{class}>{}", markup(text))
        };
        let headings =
            String::from_iter(self.headings.iter().copied().enumerate().map(|at| cell("th", at)));
        let row = |cells: &Vec<String>| {
            format!(
                "<tr>{}\n",
                String::from_iter(
                    cells.iter().map(String::as_str).enumerate().map(|at| cell("td", at))
                )
            )
        };
        let rows = String::from_iter(self.rows.iter().map(row));
        if rows.is_empty() { rows } else { format!("<table><tr>{headings}\n{rows}</table>\n") }
    }
}
