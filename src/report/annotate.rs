//! `soprof annotate`: source and instructions with their samples beside them.

use std::io::{self, Write};

use super::columns::{BOLD, Columns, DIM, heat};
use super::{Scale, omission, units};
use crate::english::count;
use crate::escape::printable;
use crate::model::{Function, Listing, Profile, Source};

pub fn write(profile: &Profile, colour: bool, out: &mut dyn Write) -> io::Result<()> {
    let mut out = Columns::new(out, colour);
    let listed = || profile.functions.iter().filter_map(|f| Some((f, f.listing.as_deref()?)));
    for (function, listing) in listed() {
        write_function(&mut out, profile, function, listing)?;
    }
    let samples: u64 = listed().map(|(function, _)| function.self_samples).sum();
    out.line(&format!(
        "Shown: {} with {} of {}. Percentages are of all samples.",
        count(listed().count() as u64, "function"),
        profile.recorded_samples.map_or(samples.to_string(), |_| units::samples(profile, samples)),
        units::samples(profile, profile.total_samples)
    ))?;
    omission(profile).into_iter().try_for_each(|sentence| out.line(&sentence))?;
    out.flush()
}

fn write_function(
    out: &mut Columns,
    profile: &Profile,
    function: &Function,
    listing: &Listing,
) -> io::Result<()> {
    let is_counted = profile.source == Source::Run && function.calls_exact;
    let called = function
        .calls
        .filter(|_| is_counted)
        .map(|calls| calls.saturating_add(function.recursive_calls));
    let called = called.map(|calls| format!(", {}", count(calls, "call"))).unwrap_or_default();
    let own = function.self_samples as f64;
    let object =
        function.object.map(|_| format!(" in {}", printable(profile.object_name(function))));
    let object = object.unwrap_or_default();
    let (counted, own_heading) = match profile.recorded_samples {
        Some(_) => (String::new(), "    self       %"),
        None if profile.unit.is_some() => (String::new(), " samples       %"),
        None => (count(function.self_samples, "sample") + ", ", " samples       %"),
    };
    out.style(BOLD).line(&format!(
        "{}{object}: {counted}{}, {:.2}%{called}",
        function.label(),
        Scale::of(profile).show(profile.amount(own)),
        profile.percent(own)
    ))?;
    let lines = listing.files.iter().flat_map(|file| &file.rows).map(|row| row.calls);
    let most_calls = lines.chain(listing.instructions.iter().map(|row| row.calls)).flatten().max();
    // The column is there only if some call was counted.
    let width = most_calls.map_or(0, |most| most.to_string().len().max(5) + 2);
    let calls_heading = format!("{:>width$}", if width > 0 { "calls" } else { "" });
    // So is that of totals, only if some line has more than its own samples.
    let mut rows = listing.files.iter().flat_map(|file| &file.rows);
    let total_width = if rows.any(|row| row.total > Some(row.samples)) { 16 } else { 0 };
    let total_heading = &"   total       %"[..total_width];
    let calls = |calls: Option<u64>| {
        format!("{:>width$}", calls.map(|at| at.to_string()).unwrap_or_default())
    };
    for remark in &listing.remarks {
        out.line(&printable(&String::from(remark.clone())))?;
    }
    let mut rows = listing.files.iter().flat_map(|file| &file.rows);
    if total_width > 0 && rows.any(|row| row.samples > 0 && row.total.is_none()) {
        out.line("A line without a total was inlined, and is in that of the calling line.")?;
    }
    for file in &listing.files {
        out.end()?;
        out.style(DIM)
            .text(own_heading)
            .text(total_heading)
            .text(&calls_heading)
            .text("    line  ")
            .line(&printable(&file.path))?;
        let mut previous = None;
        for row in &file.rows {
            if previous.replace(row.line).is_some_and(|previous| previous + 1 < row.line) {
                out.style(DIM).spaces(21 + total_width + width).line("...")?;
            }
            figures(out, profile, row.samples);
            if total_width > 0 {
                figures(out, profile, row.total.unwrap_or(0));
            }
            out.text(&calls(row.calls)).number(row.line.into(), 8);
            out.text(if row.text.is_empty() { "" } else { "  " }).line(&printable(&row.text))?;
        }
    }
    if !listing.instructions.is_empty() {
        out.end()?;
        out.style(DIM).text(own_heading).text(&calls_heading).line(" address  instruction")?;
    }
    for row in &listing.instructions {
        match row.shares_bin && row.samples == 0 {
            true => out.spaces(7).left("\"", 9),
            false => figures(out, profile, row.samples),
        };
        out.text(&calls(row.calls)).text(&format!(" {:7x}  ", row.address));
        match &row.location {
            Some(place) => {
                out.left(&printable(&row.text), 44).style(DIM).text("  ").line(&printable(place))?
            }
            None => out.line(&printable(&row.text))?,
        }
    }
    out.end()
}

fn figures<'p, 'w>(
    out: &'p mut Columns<'w>,
    profile: &Profile,
    samples: u64,
) -> &'p mut Columns<'w> {
    let percent = profile.percent(samples as f64);
    let figure = match profile.recorded_samples {
        Some(_) => units::brief(profile, samples as f64),
        None => samples.to_string(),
    };
    match samples {
        0 => out.spaces(16),
        _ => out
            .style(heat(percent))
            .text(&format!("{figure:>8}"))
            .text(" ")
            .fixed(percent, 6, 2)
            .text("%"),
    }
}
