//! `soprof annotate`: source and instructions with their samples beside them.

use std::io::{self, Write};

use super::columns::{BOLD, Columns, DIM, heat};
use super::{decimals, omission};
use crate::english::count;
use crate::escape::printable;
use crate::model::{Function, Listing, Profile};

pub fn write(profile: &Profile, colour: bool, out: &mut dyn Write) -> io::Result<()> {
    let mut out = Columns::new(out, colour);
    let listed = || profile.functions.iter().filter_map(|f| Some((f, f.listing.as_deref()?)));
    for (function, listing) in listed() {
        write_function(&mut out, profile, function, listing)?;
    }
    let samples: u64 = listed().map(|(function, _)| function.self_samples).sum();
    out.line(&format!(
        "Shown: {} with {samples} of {}. Percentages are of all samples.",
        count(listed().count() as u64, "function"),
        count(profile.total_samples, "sample")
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
    let own = function.self_samples as f64;
    out.style(BOLD).line(&format!(
        "{} in {}: {}, {:.*} s, {:.2}%",
        function.label(),
        printable(profile.object_name(function)),
        count(function.self_samples, "sample"),
        decimals(profile),
        profile.seconds(own),
        profile.percent(own)
    ))?;
    for remark in &listing.remarks {
        out.line(&printable(&String::from(remark.clone())))?;
    }
    for file in &listing.files {
        out.end()?;
        out.style(DIM).text(" samples       %    line  ").line(&printable(&file.path))?;
        let mut previous = None;
        for row in &file.rows {
            if previous.replace(row.line).is_some_and(|previous| previous + 1 < row.line) {
                out.style(DIM).spaces(21).line("...")?;
            }
            figures(out, profile, row.samples).number(row.line.into(), 8);
            out.text(if row.text.is_empty() { "" } else { "  " }).line(&printable(&row.text))?;
        }
    }
    if !listing.instructions.is_empty() {
        out.end()?;
        out.style(DIM).line(" samples       % address  instruction")?;
    }
    for row in &listing.instructions {
        match row.shares_bin && row.samples == 0 {
            true => out.spaces(7).left("\"", 9),
            false => figures(out, profile, row.samples),
        };
        out.text(&format!(" {:7x}  ", row.address));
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
    match samples {
        0 => out.spaces(16),
        _ => out.style(heat(percent)).number(samples, 8).text(" ").fixed(percent, 6, 2).text("%"),
    }
}
