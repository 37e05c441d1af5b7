//! One row for each function, or with `--line` for each of its lines.

use std::io::{self, Write};

use super::Style;
use crate::escape::printable;
use crate::model::{Clock, Function, Profile};

pub fn write(profile: &Profile, style: Style, out: &mut dyn Write) -> io::Result<()> {
    write_rows(profile, style, &mut csv::Writer::from_writer(out)).map_err(|error| {
        match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        }
    })
}

fn write_rows(
    profile: &Profile,
    style: Style,
    out: &mut csv::Writer<&mut dyn Write>,
) -> csv::Result<()> {
    let is_time = profile.unit.is_none();
    let mut header = vec![
        "name",
        "kind",
        "symbol",
        "object",
        "address",
        "file",
        "line",
        "self_samples",
        if is_time { "self_seconds" } else { "self_amount" },
        "self_percent",
        "total_samples",
        if is_time { "total_seconds" } else { "total_amount" },
        "inclusive",
        "calls",
        "calls_exact",
    ];
    if !profile.processes.is_empty() {
        header.extend(["min_samples", "mean_samples", "max_samples", "worst_input"]);
    }
    if profile.clock == Clock::Wall {
        header.extend(["waiting_samples", "total_waiting_samples"]);
    }
    out.write_record(&header)?;
    for function in &profile.functions {
        let lines = function.lines.as_deref().filter(|lines| style.lines && !lines.is_empty());
        let places: Vec<_> = match lines {
            Some(lines) => lines.iter().map(|line| (&line.file, line.line, line.samples)).collect(),
            None => vec![(&function.file, function.line, function.self_samples)],
        };
        for (position, (file, line, samples)) in places.into_iter().enumerate() {
            let mut row = vec![
                text(Some(&function.name)),
                word(function.kind),
                text(function.symbol.as_ref()),
                text(function.object.map(|object| &profile.objects[object].path)),
                or_blank(function.address.map(|address| format!("{address:#x}"))),
                text(file.as_ref()),
                or_blank(line),
                samples.to_string(),
                rounded(profile.amount(samples as f64)),
                rounded(profile.percent(samples as f64)),
            ];
            // Figures of the whole function stand once, so that every column can be summed.
            if position == 0 {
                row.extend(whole_function(profile, function));
            }
            row.resize(header.len(), String::new());
            out.write_record(row)?;
        }
    }
    Ok(out.flush()?)
}

fn whole_function(profile: &Profile, function: &Function) -> Vec<String> {
    let mut fields = vec![
        rounded(function.total_samples),
        rounded(profile.amount(function.total_samples)),
        word(profile.inclusive),
        or_blank(function.calls),
        or_blank(function.calls.map(|_| function.calls_exact)),
    ];
    if let Some(spread) = &function.per_process {
        fields.extend([
            spread.min.to_string(),
            rounded(spread.mean),
            spread.max.to_string(),
            text(Some(&spread.worst)),
        ]);
    } else if !profile.processes.is_empty() {
        fields.resize(fields.len() + 4, String::new());
    }
    let waiting = function.waiting_samples.iter().chain(&function.total_waiting_samples);
    fields.extend(waiting.map(u64::to_string));
    fields
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn text(value: Option<&String>) -> String {
    let value = printable(value.map_or("", String::as_str));
    let guard = if value.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{value}")
}

/// As the JSON report spells it.
fn word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn rounded(value: f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}
