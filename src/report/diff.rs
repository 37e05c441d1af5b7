//! `soprof diff` as text and as JSON.

use std::io::{self, Write};

use anstyle::Style;
use serde_json::Value;

use super::columns::{BOLD, Columns, DIM, GREEN, RED};
use super::{Scale, json};
use crate::english::count;
use crate::escape::printable;
use crate::model::{CallsChange, Change, Diff, Growth, Presence, TotalChange};

/// Even within noise, so many of the largest changes are shown.
const LEAST_ROWS: usize = 5;
const MOST_ROWS: usize = 50;

/// A person gets only the rows that changed. A script gets all.
pub fn write(
    diff: &Diff,
    colour: bool,
    is_for_person: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut out, scale) = (Columns::new(out, colour), Scale::of_diff(diff));
    totals(diff).iter().try_for_each(|line| out.style(BOLD).line(line))?;
    if let Some(percent) = diff.sampled.noise_percent().filter(|_| is_for_person) {
        out.line(&scale.words(&format!(
            "These runs can show a change in total time of {percent:.1}% or more."
        )))?;
    }
    let (rows, folded) = if is_for_person {
        changed_rows(diff, MOST_ROWS)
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
    for change in rows {
        out.style(style(change));
        let (old, new) = (change.old, change.new);
        seconds(&mut out, &scale, old.self_seconds, new.self_seconds, change.self_within_noise);
        seconds(&mut out, &scale, old.total_seconds, new.total_seconds, change.total_within_noise);
        let calls = new.calls.map(|calls| calls.to_string()).unwrap_or_default();
        out.text(&format!("{calls:>10} {:>10}  ", calls_change(change)));
        out.text(&printable(&change.name)).line(presence(change))?;
    }
    left_out(diff, folded).iter().try_for_each(|sentence| out.line(sentence))?;
    out.end()?;
    out.line(" ~  within sampling noise: less than three standard deviations")?;
    out.flush()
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

/// At `most` so many, and the number of the others.
pub fn changed_rows(diff: &Diff, most: usize) -> (Vec<&Change>, usize) {
    let is_shown = |&(position, row): &(usize, &Change)| {
        let is_noise = row.self_within_noise && row.total_within_noise;
        !is_noise
            || row.calls_change.is_some_and(|by| by != 0)
            || position < LEAST_ROWS && row.self_change_seconds != 0.0
    };
    let rows: Vec<_> =
        diff.functions.iter().enumerate().filter(is_shown).map(|(_, row)| row).take(most).collect();
    let others = diff.functions.len() - rows.len();
    (rows, others)
}

pub fn left_out(diff: &Diff, folded: usize) -> Option<String> {
    let functions = (diff.omitted_functions + folded) as u64;
    let how = if folded > 0 { "changed less or not at all" } else { "changed less" };
    (functions > 0).then(|| format!("Left out: {} that {how}.", count(functions, "function")))
}

pub fn calls_change(change: &Change) -> String {
    change.calls_change.filter(|&by| by != 0).map(|by| format!("{by:+}")).unwrap_or_default()
}

pub fn presence(change: &Change) -> &'static str {
    match change.status {
        Presence::Both => "",
        Presence::New => "  (new)",
        Presence::Vanished => "  (vanished)",
    }
}

/// A line for each. That of the sampled time comes first.
pub fn totals(diff: &Diff) -> Vec<String> {
    let scale = &Scale::of_diff(diff);
    let command = diff.command.as_ref().map(|command| total(Diff::COMMAND_LABEL, scale, command));
    let calls = diff.calls.as_ref().map(|CallsChange { all, .. }| {
        let (Growth { old, new }, by) = (*all, i128::from(all.new) - i128::from(all.old));
        format!("Counted calls: {old} -> {new} ({by:+}, {:+.1}%)", all.percent())
    });
    [total(diff.what.label(), scale, &diff.sampled)]
        .into_iter()
        .chain(command)
        .chain(calls)
        .collect()
}

fn total(label: &str, scale: &Scale, change: &TotalChange) -> String {
    let &TotalChange { old_seconds: old, new_seconds: new, noise_seconds: noise, .. } = change;
    let percent = change.change_percent.map(|by| format!(", {by:+.1}%")).unwrap_or_default();
    let verdict = if change.within_noise { "within" } else { "beyond" };
    let (label, by) = (scale.words(label), scale.show_change(new - old));
    let [old, new, noise] = [old, new, noise].map(|amount| scale.show(amount));
    format!("{label}: {old} -> {new} ({by}{percent}), {verdict} the sampling noise of ±{noise}")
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
        (true, true) if change.calls_change.unwrap_or(0) == 0 => DIM,
        _ => Style::new(),
    }
}
