//! `soprof diff` as text and as JSON.

use std::cmp::Reverse;
use std::io::{self, Write};

use anstyle::Style;
use serde_json::Value;

use super::columns::{BOLD, Columns, DIM, GREEN, RED};
use super::units::duration;
use super::{Scale, diff_instructions, diff_latency, json, startup, views};
use crate::english::count;
use crate::escape::printable;
use crate::model::{CallsChange, Change, CostlyLine, CountMark, Diff, Presence, Runs, TotalChange};
use crate::paths::base_name;

/// Even within noise, this many of the largest changes are shown.
const MIN_ROWS: usize = 3;
const LONGEST_NAME: usize = 80;
const MAX_ROWS: usize = 40;
/// One change in self time moves the totals of all its callers, and the calls of all its callees. So
/// each of those kinds gets one row in this many.
const ROWS_PER_CONSEQUENCE: usize = 8;

/// A person gets only the rows that changed. A script gets all.
pub fn write(
    diff: &Diff,
    colour: bool,
    is_for_person: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut out, scale) = (Columns::new(out, colour), Scale::of_diff(diff));
    totals(diff).iter().try_for_each(|line| out.style(BOLD).line(line))?;
    // Next to exact counts, advice on the noise in time would only cast doubt on them.
    let explains_noise = is_for_person && diff.instructions.is_none();
    if let Some(percent) =
        diff.sampled.noise_percent().filter(|_| explains_noise && diff.is_sampled)
    {
        out.line(&scale.words(&format!(
            "These runs can show a change in total time of {percent:.1}% or more."
        )))?;
    }
    if explains_noise || diff.runs.show_spread() {
        out.line(&about_runs(diff))?;
    }
    if let Some(change) = &diff.instructions {
        diff_instructions::write(change, is_for_person, &mut out)?;
    }
    diff.latency.iter().try_for_each(|change| diff_latency::write(change, &mut out))?;
    for lines in small_tables(diff) {
        out.end()?;
        lines.iter().try_for_each(|line| out.line(line))?;
    }
    let (rows, folded) = if is_for_person {
        changed_rows(diff, MAX_ROWS)
    } else {
        (diff.functions.iter().collect(), 0)
    };
    out.end()?;
    out.line(&scale.words(
        "------- self seconds -------  ------- total seconds ------  ------- calls -------",
    ))?;
    out.line(
        "     old      new    change        old      new    change          new     change  name",
    )?;
    let width = if is_for_person { LONGEST_NAME } else { usize::MAX };
    let names = Vec::from_iter(rows.iter().map(|row| (printable(&row.name).into_owned(), width)));
    let fitted = views::fit_names(&names);
    for (change, name) in rows.into_iter().zip(&fitted.names) {
        out.style(style(change));
        let (old, new) = (change.old, change.new);
        seconds(&mut out, &scale, old.self_seconds, new.self_seconds, change.self_within_noise);
        seconds(&mut out, &scale, old.total_seconds, new.total_seconds, change.total_within_noise);
        let calls = calls(change, is_for_person);
        out.text(&format!("{calls:>10} {:>10}  ", calls_change(change)));
        out.text(name).line(presence(change))?;
    }
    for (number, name) in (1..).zip(fitted.numbered) {
        out.line(&format!("#{number} is {name}"))?;
    }
    left_out(diff, folded).iter().try_for_each(|sentence| out.line(sentence))?;
    out.end()?;
    out.line(match diff.runs.show_spread() {
        true => " ~  within noise: sampling explains it, or the spread between the runs does",
        false if !diff.is_sampled => " ~  unchanged. Totals are estimated from call counts.",
        false => " ~  within sampling noise: less than three standard deviations",
    })?;
    out.flush()
}

/// Returns the lines of the tables on start-up and on scripts, where the runs have those.
pub fn small_tables(diff: &Diff) -> impl Iterator<Item = Vec<String>> {
    diff.startup
        .iter()
        .map(startup::changes)
        .chain(diff.script_lines.as_ref().map(|_| script_lines(diff)))
}

fn script_lines(diff: &Diff) -> Vec<String> {
    let sides = diff.script_lines.iter().flat_map(|all| [("old", &all.old), ("new", &all.new)]);
    let row = |at: &CostlyLine| {
        let place = at
            .file
            .as_deref()
            .zip(at.line)
            .map(|(file, line)| format!("{}:{line} ", base_name(file)));
        format!(
            "{:>10}  {}",
            duration(at.total_seconds),
            printable(&(place.unwrap_or_default() + &at.name))
        )
    };
    let side = |(name, lines): (&str, &'_ Vec<CostlyLine>)| {
        Vec::from_iter(
            [format!("The costliest script lines, {name}")]
                .into_iter()
                .chain(lines.iter().map(row)),
        )
    };
    sides.filter(|(_, lines)| !lines.is_empty()).flat_map(side).collect()
}

/// Fields that end in `_seconds` end in `_amount` instead if they are not time.
pub fn write_json(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    fn renamed(value: Value) -> Value {
        let field =
            |(key, value): (String, _)| (key.replace("_seconds", "_amount"), renamed(value));
        match value {
            Value::Object(fields) => fields.into_iter().map(field).collect(),
            Value::Array(items) => items.into_iter().map(renamed).collect(),
            plain => plain,
        }
    }
    match diff.unit {
        Some(_) => json::write(&renamed(serde_json::to_value(diff)?), out),
        None => json::write(diff, out),
    }
}

/// Returns the rows that changed, of which at `most` this many are there for their self time, and the
/// number of the others.
pub fn changed_rows(diff: &Diff, most: usize) -> (Vec<&Change>, usize) {
    let mut room = [most, most / ROWS_PER_CONSEQUENCE, most / ROWS_PER_CONSEQUENCE];
    let kind = |row: &Change| {
        let has_other_calls = row.all_calls_change.is_some_and(|by| by != 0);
        [!row.self_within_noise, !row.total_within_noise, has_other_calls]
            .iter()
            .position(|&holds| holds)
    };
    let mut ranked = Vec::from_iter(diff.functions.iter().enumerate());
    ranked.sort_by_key(|(_, row)| {
        (kind(row) == Some(2)).then(|| Reverse(row.all_calls_change.map(i64::unsigned_abs)))
    });
    ranked.retain(|&(position, row)| match kind(row) {
        Some(kind) if room[kind] > 0 => {
            room[kind] -= 1;
            true
        }
        _ => position < MIN_ROWS && row.self_change_seconds != 0.0,
    });
    let rows = Vec::from_iter(ranked.into_iter().map(|(_, row)| row));
    let others = diff.functions.len() - rows.len();
    (rows, others)
}

pub fn left_out(diff: &Diff, folded: usize) -> Option<String> {
    let functions = (diff.omitted_functions + folded) as u64;
    (functions > 0).then(|| match folded {
        0 => format!("Left out: {} that changed less.", count(functions, "function")),
        _ => format!("Left out: {} with smaller or similar changes.", count(functions, "function")),
    })
}

pub fn about_runs(diff: &Diff) -> String {
    let Runs { old, new } = diff.runs;
    match diff.runs.show_spread() {
        true => format!("The figures are means of {old} old and {new} new runs."),
        false => {
            "With one run a side, the spread between runs is unknown. To measure it, record old/1, \
             old/2 and so on."
                .into()
        }
    }
}

/// Returns the new side's calls. A script would not expect a mark after them.
pub fn calls(change: &Change, with_mark: bool) -> String {
    let mark = change.new.mark.filter(|_| with_mark).map_or("", CountMark::symbol);
    change.new.all_calls().map(|calls| format!("{calls}{mark}")).unwrap_or_default()
}

pub fn calls_change(change: &Change) -> String {
    change.all_calls_change.filter(|&by| by != 0).map(|by| format!("{by:+}")).unwrap_or_default()
}

pub fn presence(change: &Change) -> &'static str {
    match change.status {
        Presence::Both => "",
        Presence::New => "  (new)",
        Presence::Vanished => "  (vanished)",
    }
}

/// A line for each. That of what the rows are ranked by comes first.
pub fn totals(diff: &Diff) -> Vec<String> {
    let command = diff.command.as_ref().map(|command| total(Diff::COMMAND_LABEL, diff, command));
    let calls = diff.calls.as_ref().map(|CallsChange { all, .. }| {
        format!(
            "Counted calls: {} -> {} ({:+}, {:+.1}%)",
            all.old,
            all.new,
            all.change(),
            all.percent()
        )
    });
    let sampled = diff.is_sampled.then(|| total(diff.what.label(), diff, &diff.sampled));
    let instructions = diff.instructions.as_ref().map(diff_instructions::total);
    [sampled, command, instructions, calls].into_iter().flatten().collect()
}

fn total(label: &str, diff: &Diff, change: &TotalChange) -> String {
    let (scale, noise_name) = (Scale::of_diff(diff), diff.noise_name());
    let &TotalChange { old_seconds: old, new_seconds: new, noise_seconds: noise, .. } = change;
    let percent = change.change_percent.map(|by| format!(", {by:+.1}%")).unwrap_or_default();
    let verdict = if change.within_noise { "within" } else { "beyond" };
    let (label, by) = (scale.words(label), scale.show_change(new - old));
    let [old, new, noise] = [old, new, noise].map(|amount| scale.show(amount));
    format!("{label}: {old} -> {new} ({by}{percent}), {verdict} the {noise_name} of ±{noise}")
}

fn seconds(out: &mut Columns, scale: &Scale, old: f64, new: f64, is_noise: bool) {
    let [old, new, by] = [old, new, new - old].map(|amount| scale.apply(amount));
    let (decimals, mark) = (scale.decimals, if is_noise { "~" } else { " " });
    out.text(&format!("{old:8.decimals$} {new:8.decimals$} {by:+9.decimals$}{mark}  "));
}

fn style(change: &Change) -> Style {
    match (change.self_within_noise, change.total_within_noise) {
        (false, _) if change.self_change_seconds > 0.0 => RED,
        (false, _) => GREEN,
        (true, true) if change.all_calls_change.unwrap_or(0) == 0 => DIM,
        _ => Style::new(),
    }
}
