//! The part of `soprof diff` that is about counted instructions.

use std::io;

use super::columns::{Columns, DIM, GREEN, RED};
use crate::english::count;
use crate::escape::printable;
use crate::model::{Growth, InstructionsChange};

/// A person gets at most this many functions, and this many lines of each.
const MAX_FUNCTIONS: usize = 10;
const MAX_LINES: usize = 3;

/// A function, or one of the lines of the function above it.
pub struct Row {
    pub instructions: Growth,
    pub name: String,
    pub is_line: bool,
}

pub fn total(change: &InstructionsChange) -> String {
    let (Growth { old, new }, all) = (change.all, change.all);
    let covered = match change.old_covered_percent.zip(change.new_covered_percent) {
        Some((old, new)) => {
            format!("in code that has {old:.0}% of the old CPU time and {new:.0}% of the new")
        }
        None => "with too few samples to tell their share of the time".into(),
    };
    let doubt = if change.exact { "" } else { "; both are lower bounds" };
    format!(
        "Counted instructions: {old} -> {new} ({:+}, {:+.3}%), {covered}{doubt}",
        all.change(),
        all.percent()
    )
}

/// Also returns a sentence on the functions that are left out.
pub fn rows(change: &InstructionsChange, is_for_person: bool) -> (Vec<Row>, Option<String>) {
    let [functions, lines] =
        if is_for_person { [MAX_FUNCTIONS, MAX_LINES] } else { [usize::MAX; 2] };
    let mut rows = Vec::new();
    for function in change.functions.iter().take(functions) {
        rows.push(Row {
            instructions: function.instructions,
            name: function.name.clone(),
            is_line: false,
        });
        rows.extend(function.lines.iter().take(lines).map(|at| Row {
            instructions: at.instructions,
            name: format!(
                "{}:{}{}",
                at.file,
                at.line,
                if at.instructions.new == 0 { " (old)" } else { "" }
            ),
            is_line: true,
        }));
    }
    let rest = (change.functions.len().saturating_sub(functions) + change.omitted_functions) as u64;
    (
        rows,
        (rest > 0).then(|| {
            format!("Left out: {} whose instructions changed less.", count(rest, "function"))
        }),
    )
}

pub fn write(
    change: &InstructionsChange,
    is_for_person: bool,
    out: &mut Columns,
) -> io::Result<()> {
    let (rows, left_out) = rows(change, is_for_person);
    if rows.is_empty() {
        return Ok(());
    }
    out.end()?;
    out.line("---------------- instructions --------------")?;
    out.line("           old            new         change  function, and its lines")?;
    for Row { instructions, name, is_line } in rows {
        let (Growth { old, new }, by) = (instructions, instructions.change());
        let style = if is_line {
            DIM
        } else if by > 0 {
            RED
        } else {
            GREEN
        };
        out.style(style).text(&format!("{old:14} {new:14} {by:+14}  ")).spaces(if is_line {
            2
        } else {
            0
        });
        out.line(&printable(&name))?;
    }
    left_out.iter().try_for_each(|sentence| out.line(sentence))
}
