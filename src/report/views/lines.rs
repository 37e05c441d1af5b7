//! The summary's tables of the lines that the user can change: those of a script, and those by which a
//! library calls out of itself.

use super::hottest::is_unnamed;
use super::table::Row;
use super::{Page, names};
use crate::english::percent;
use crate::escape::printable;
use crate::model::{CallingLine, Function, FunctionId, Line, ScriptLine};
use crate::paths::base_name;
use crate::report::{library_name, shorten};

const MAX_CALLING_LINES: usize = 3;
const MAX_SCRIPT_LINES: usize = 5;
const MIN_NAME: usize = 4;
const MIN_WIDTH_FOR_LIBRARY: usize = 72;

/// The lines of the user's libraries that spend most time outside them.
pub fn calling(page: &Page) -> Vec<Row> {
    let profile = page.profile;
    let row = |line: &CallingLine| Row {
        name: profile.functions[line.caller].label().into(),
        tail: format!(" > {}", callee(page, line.callee)),
        remark: line.line.as_ref().map(place).unwrap_or_default(),
        ..figures(page, line.samples)
    };
    let costly = profile.calling_lines.iter().filter(|line| is_costly(page, line.samples));
    costly.take(MAX_CALLING_LINES).map(row).collect()
}

/// Also returns the heading of the names, which line up in two columns.
pub fn of_script(page: &Page) -> (String, Vec<Row>) {
    const HEADING: &str = "script line";
    let (profile, width) = (page.profile, page.screen.width);
    let costly = profile.script_lines.iter().filter(|line| is_costly(page, line.samples));
    let lines = Vec::from_iter(costly.take(MAX_SCRIPT_LINES));
    let labels =
        Vec::from_iter(lines.iter().map(|at| script_label(page, at.function, at.line.as_ref())));
    let column = labels.iter().map(|label| label.chars().count()).fold(HEADING.len(), usize::max);
    // An import has no native frames, so it cannot tell what a line has called.
    let has_native_frames = !profile.objects.is_empty();
    let row = |(line, label): (&ScriptLine, String)| {
        let share = percent(line.native_samples as f64, line.samples as f64);
        let native = line.native.map(|id| &profile.functions[id]);
        let library = profile.object_name(native.unwrap_or(&profile.functions[line.function]));
        match has_native_frames {
            true => Row {
                lead: format!("{label:column$}  {share:3.0}% "),
                name: native.map_or("the interpreter".into(), native_name),
                remark: if width < MIN_WIDTH_FOR_LIBRARY {
                    String::new()
                } else {
                    shorten(&library_name(library), width / 5 + 1)
                },
                ..figures(page, line.samples)
            },
            false => Row { lead: label, ..figures(page, line.samples) },
        }
    };
    let heading = if has_native_frames {
        format!("{HEADING:column$}  most of it in")
    } else {
        HEADING.into()
    };
    let caller = lines.first().and_then(|line| line.caller.as_ref()).map(|caller| Row {
        lead: format!("  from {}", script_label(page, caller.function, Some(&caller.line))),
        ..figures(page, caller.samples)
    });
    let mut rows = lines.into_iter().zip(labels).map(row);
    (heading, rows.next().into_iter().chain(caller).chain(rows).collect())
}

fn script_label(page: &Page, function: FunctionId, line: Option<&Line>) -> String {
    let (function, width) = (page.profile.functions[function].label(), page.screen.width);
    let Some((file, number)) = line else { return shorten(&function, width / 4) };
    let place = format!("{}:{number}", shorten(&printable(base_name(file)), width / 6));
    // The place says what the language is, and tells the function from others of its name.
    let name = function.split_once("::").map_or(&*function, |(_, name)| name);
    let name = name.split_once(" (").map_or(name, |(name, _)| name);
    let name = name.rsplit_once("<locals>.").map_or(name, |(_, name)| name);
    match (width / 4).saturating_sub(place.chars().count() + 1) {
        room @ MIN_NAME.. => format!("{place} {}", shorten(name, room)),
        _ => place,
    }
}

/// The next column has the library, with which an unnamed function's label starts.
fn native_name(function: &Function) -> String {
    let address = function.address.filter(|_| is_unnamed(function));
    address.map_or_else(|| function.label().into(), |address| format!("unnamed at {address:#x}"))
}

fn is_costly(page: &Page, samples: u64) -> bool {
    percent(samples as f64, page.profile.shown_samples() as f64) >= 1.0
}

fn figures(page: &Page, samples: u64) -> Row {
    let (figures, percent) = (
        vec![page.share(samples as f64), page.time(samples as f64)],
        page.profile.percent(samples as f64),
    );
    Row { figures, percent, ..Row::default() }
}

fn callee(page: &Page, id: FunctionId) -> String {
    names::shorten(&page.profile.functions[id].label(), page.screen.width * 3 / 10)
}

fn place((file, line): &Line) -> String {
    printable(&format!("{}:{line}", base_name(file))).into()
}
