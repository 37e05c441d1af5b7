//! `soprof annotate`: source and instructions with their samples beside them.

use std::io::{self, Write};

use super::page::{BOLD, DIM, Page, heat};
use super::{decimals, omission};
use crate::model::{Function, Listing, Profile};
use crate::words::{count, printable};

pub fn write(profile: &Profile, colour: bool, out: &mut dyn Write) -> io::Result<()> {
    let mut page = Page::new(out, colour);
    let listed = || profile.functions.iter().filter_map(|f| Some((f, f.listing.as_deref()?)));
    for (function, listing) in listed() {
        write_function(&mut page, profile, function, listing)?;
    }
    let samples: u64 = listed().map(|(function, _)| function.self_samples).sum();
    page.line(&format!(
        "Shown: {} with {samples} of {}. Percentages are of all samples.",
        count(listed().count() as u64, "function"),
        count(profile.total_samples, "sample")
    ))?;
    omission(profile).into_iter().try_for_each(|sentence| page.line(&sentence))?;
    page.flush()
}

fn write_function(
    page: &mut Page,
    profile: &Profile,
    function: &Function,
    listing: &Listing,
) -> io::Result<()> {
    let own = function.self_samples as f64;
    page.style(BOLD).line(&format!(
        "{} in {}: {}, {:.*} s, {:.2}%",
        function.label(),
        printable(profile.object_name(function)),
        count(function.self_samples, "sample"),
        decimals(profile),
        profile.seconds(own),
        profile.percent(own)
    ))?;
    listing.remarks.iter().try_for_each(|remark| page.line(&printable(remark)))?;
    for file in &listing.files {
        page.end()?;
        page.style(DIM).text(" samples       %    line  ").line(&printable(&file.path))?;
        let mut previous = None;
        for row in &file.rows {
            if previous.replace(row.line).is_some_and(|previous| previous + 1 < row.line) {
                page.style(DIM).spaces(21).line("...")?;
            }
            figures(page, profile, row.samples).number(row.line.into(), 8);
            page.text(if row.text.is_empty() { "" } else { "  " }).line(&printable(&row.text))?;
        }
    }
    if !listing.instructions.is_empty() {
        page.end()?;
        page.style(DIM).line(" samples       % address  instruction")?;
    }
    for row in &listing.instructions {
        match row.shares_bin && row.samples == 0 {
            true => page.spaces(7).left("\"", 9),
            false => figures(page, profile, row.samples),
        };
        page.text(&format!(" {:7x}  ", row.address));
        match &row.location {
            Some(place) => page
                .left(&printable(&row.text), 44)
                .style(DIM)
                .text("  ")
                .line(&printable(place))?,
            None => page.line(&printable(&row.text))?,
        }
    }
    page.end()
}

fn figures<'p, 'w>(page: &'p mut Page<'w>, profile: &Profile, samples: u64) -> &'p mut Page<'w> {
    let percent = profile.percent(samples as f64);
    match samples {
        0 => page.spaces(16),
        _ => page.style(heat(percent)).number(samples, 8).text(" ").fixed(percent, 6, 2).text("%"),
    }
}
