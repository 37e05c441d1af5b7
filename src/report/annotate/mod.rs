//! `soprof annotate`: source and instructions with their samples beside them.

mod excerpt;

use std::cmp::Reverse;
use std::io::{self, Write};

use super::columns::{BOLD, Columns, DIM, heat};
use super::views::shorten_name;
use super::{Scale, omission, units};
use crate::english::count;
use crate::escape::printable;
use crate::model::{CallFigures, Function, LinePointer, Listing, Profile, Remark, Source};
use crate::paths::base_name;
use excerpt::{Excerpt, HOTTEST_ROWS, hottest};

/// In a listing with more rows than this, the eye needs help to find the hottest.
const LONG_LISTING: usize = 60;
/// With more lines than this whose source is missing, only the hottest of them are shown.
const MAX_BARE_LINES: usize = 20;
const BRIEF_NAME: usize = 100;

#[derive(Clone, Copy)]
pub struct ListingStyle {
    pub colour: bool,
    /// Leads to the hottest rows, and leaves out cold ones and functions without code.
    pub is_brief: bool,
    /// Whether the user has named the functions.
    pub is_named: bool,
}

pub fn write(profile: &Profile, style: ListingStyle, out: &mut dyn Write) -> io::Result<()> {
    let mut out = Columns::new(out, style.colour);
    let all = || profile.functions.iter().filter_map(|f| Some((f, f.listing.as_deref()?)));
    let has_code = |listing: &Listing| {
        !listing.remarks.iter().any(|at| matches!(at, Remark::UnknownCode | Remark::NoScriptLines))
    };
    let only_code = style.is_brief && all().any(|(_, listing)| has_code(listing));
    let with_code = || all().filter(|(_, listing)| has_code(listing) || !only_code);
    // On a screen, the listings of libc and of templates would push the calling lines out of sight.
    let has_charges = all().any(|(at, listing)| at.moved_samples > 0 && has_text(listing));
    let only_callers = style.is_brief && !style.is_named && has_charges;
    let is_charged = |at: &Function| only_callers && at.charged_samples() < at.self_samples / 2;
    let listed = || with_code().filter(|(function, _)| !is_charged(function));
    let mut ordered = Vec::from_iter(listed());
    ordered.sort_by_cached_key(|(function, listing)| {
        let lines = profile.script_lines.iter().filter(|line| line.function == function.id);
        let samples = function.charged_samples().max(lines.map(|line| line.samples).sum());
        (!has_text(listing), Reverse(samples))
    });
    for (function, listing) in ordered {
        write_heading(&mut out, profile, function, style)?;
        write_listing(&mut out, profile, listing, style)?;
    }
    let samples: u64 = listed().map(|(function, _)| function.self_samples).sum();
    out.line(&format!(
        "Shown: {} with {} of {}. Percentages are of all {}.",
        count(listed().count() as u64, "function"),
        profile.recorded_samples.map_or(samples.to_string(), |_| units::samples(profile, samples)),
        units::samples(profile, profile.total_samples),
        if profile.is_of_instructions() { "counted instructions" } else { "samples" }
    ))?;
    if let callees @ 1.. = with_code().filter(|(function, _)| is_charged(function)).count() {
        let callees = count(callees as u64, "function");
        out.line(&format!(
            "Left out: {callees} that these lines call. `| less` or -o FILE gives all."
        ))?;
    }
    if listed().any(|(function, _)| function.instructions.is_some()) {
        out.line("Code with 0 executions never ran. A line without a figure has no code of its own here.")?;
    }
    omission(profile).into_iter().try_for_each(|sentence| out.line(&sentence))?;
    out.flush()
}

/// Whether it has more to read than line numbers.
fn has_text(listing: &Listing) -> bool {
    !listing.instructions.is_empty() || listing.lines().any(|(_, row)| !row.text.is_empty())
}

fn write_heading(
    out: &mut Columns,
    profile: &Profile,
    function: &Function,
    style: ListingStyle,
) -> io::Result<()> {
    let CallFigures { all, mark, .. } = function.call_figures;
    let called = all.filter(|_| profile.source == Source::Run && mark.is_none());
    let called = called.map(|calls| format!(", {}", count(calls, "call"))).unwrap_or_default();
    let instructions = function.instructions.filter(|_| !profile.is_of_instructions());
    let instructions =
        instructions.map(|all| format!(", {}", count(all, "instruction"))).unwrap_or_default();
    let own = function.self_samples as f64;
    let object =
        function.object.map(|_| format!(" in {}", printable(profile.object_name(function))));
    let object = object.unwrap_or_default();
    let counted = match (profile.recorded_samples, &profile.unit) {
        (None, None) => count(function.self_samples, "sample") + ", ",
        _ => String::new(),
    };
    out.style(BOLD).line(&format!(
        "{}{object}: {counted}{}, {:.2}%{called}{instructions}",
        if style.is_brief {
            shorten_name(&function.label(), BRIEF_NAME).into()
        } else {
            function.label()
        },
        match profile.is_of_instructions() {
            true => count(function.self_samples, "instruction"),
            false => Scale::of(profile).show(profile.amount(own)),
        },
        profile.percent(own)
    ))
}

fn write_listing(
    out: &mut Columns,
    profile: &Profile,
    listing: &Listing,
    ListingStyle { is_brief, is_named, .. }: ListingStyle,
) -> io::Result<()> {
    let is_long = listing.lines().count() + listing.instructions.len() > LONG_LISTING;
    let pointers = if is_long || is_brief { pointers(profile, listing) } else { Vec::new() };
    let is_cut = is_long && is_brief && !pointers.is_empty();
    let remarks = listing.remarks.iter().cloned().map(String::from);
    for sentence in pointers.into_iter().chain(remarks) {
        out.line(&printable(&sentence))?;
    }
    let mut excerpt =
        if is_cut { Excerpt::around_hottest(listing) } else { Excerpt::whole(listing) };
    let mut way_out = "`| less` or -o FILE gives all";
    if !is_named
        && excerpt
            .thin_out_missing_source(listing, if is_brief { HOTTEST_ROWS } else { MAX_BARE_LINES })
    {
        way_out = "--function NAME with `| less` or -o FILE gives all";
    }
    write_rows(out, profile, &excerpt)?;
    if let Some(sentence) = left_out(profile, listing, &excerpt, way_out) {
        out.end()?;
        out.style(DIM).line(&sentence)?;
    }
    out.end()
}

/// Sentences that say where the hottest rows are.
fn pointers(profile: &Profile, listing: &Listing) -> Vec<String> {
    let place = |at: &LinePointer| (format!("{}:{}", base_name(&at.path), at.line), at.samples);
    let [by_self, by_total] =
        [&listing.hottest, &listing.costliest].map(|line| line.as_ref().map(place));
    let instructions = hottest(listing.instructions.iter(), |row| row.samples);
    let instruction = instructions.first().map(|row| (format!("{:x}", row.address), row.samples));
    let sentence = |(what, found): (&str, Option<(String, u64)>)| {
        let (place, samples) = found?;
        let (amount, percent) = (units::samples(profile, samples), profile.percent(samples as f64));
        Some(format!("{what}: {place}, with {amount} ({percent:.2}%)."))
    };
    let all = [
        ("Hottest line", by_self),
        ("Hottest line with what it calls or inlines", by_total),
        ("Hottest instruction", instruction),
    ];
    all.into_iter().filter_map(sentence).collect()
}

/// Accounts for the self time of the rows that the `excerpt` lacks.
fn left_out(
    profile: &Profile,
    listing: &Listing,
    excerpt: &Excerpt,
    way_out: &str,
) -> Option<String> {
    let rest = |noun: &str, all: Vec<u64>, shown: Vec<u64>| {
        let samples = all.iter().sum::<u64>() - shown.iter().sum::<u64>();
        let rows = count((all.len() - shown.len()) as u64, noun);
        (all.len() > shown.len())
            .then(|| format!("{rows} with {:.2}%", profile.percent(samples as f64)))
    };
    let lines = rest(
        "line",
        listing.lines().map(|(_, row)| row.samples).collect(),
        excerpt.lines().map(|row| row.samples).collect(),
    );
    let instructions = rest(
        "instruction",
        listing.instructions.iter().map(|row| row.samples).collect(),
        excerpt.instructions().map(|row| row.samples).collect(),
    );
    let parts = Vec::from_iter(lines.into_iter().chain(instructions));
    (!parts.is_empty()).then(|| format!("Left out: {}. {way_out}.", parts.join(", ")))
}

fn write_rows(out: &mut Columns, profile: &Profile, excerpt: &Excerpt) -> io::Result<()> {
    let own_heading =
        if profile.recorded_samples.is_some() { "    self       %" } else { " samples       %" };
    let (lines, instructions) = (|| excerpt.lines(), || excerpt.instructions());
    let executions = CountColumn::new(
        "executions",
        lines().map(|row| row.executions).chain(instructions().map(|row| row.executions)),
    );
    let calls = CountColumn::new(
        "calls",
        lines().map(|row| row.calls).chain(instructions().map(|row| row.calls)),
    );
    let taken = CountColumn::new("taken", instructions().map(|row| row.taken));
    let (counts_heading, width) =
        (executions.heading() + &calls.heading(), executions.width + calls.width);
    // The column of totals is there only if some line has more than its own samples.
    let total_width = if lines().any(|row| row.total > Some(row.samples)) { 16 } else { 0 };
    let total_heading = &"   total       %"[..total_width];
    for file in &excerpt.files {
        out.end()?;
        out.style(DIM)
            .text(own_heading)
            .text(total_heading)
            .text(&counts_heading)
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
            dim_if_never_run(out, row.executions);
            out.text(&executions.cell(row.executions))
                .text(&calls.cell(row.calls))
                .number(row.line.into(), 8);
            out.text(if row.text.is_empty() { "" } else { "  " }).text(&printable(&row.text));
            match &row.inlined_at {
                Some(sites) => {
                    out.style(DIM).line(&format!("  (inlined at {})", printable(sites)))?
                }
                None => out.end()?,
            }
        }
    }
    for (position, stretch) in excerpt.stretches.iter().enumerate() {
        if position == 0 {
            out.end()?;
            out.style(DIM).text(own_heading).text(&counts_heading).text(&taken.heading());
            out.line(" address  instruction")?;
        } else {
            out.style(DIM).spaces(21 + width + taken.width).line("...")?;
        }
        for row in stretch {
            match row.shares_bin && row.samples == 0 {
                true => out.spaces(7).left("\"", 9),
                false => figures(out, profile, row.samples),
            };
            dim_if_never_run(out, row.executions);
            out.text(&executions.cell(row.executions)).text(&calls.cell(row.calls));
            out.text(&taken.cell(row.taken)).text(&format!(" {:7x}  ", row.address));
            let text = printable(&row.text);
            match &row.location {
                Some(place) => out.left(&text, 44).style(DIM).text("  ").line(&printable(place))?,
                None => out.line(&text)?,
            }
        }
    }
    Ok(())
}

/// It takes no room unless some row has a count.
struct CountColumn {
    title: &'static str,
    width: usize,
}

impl CountColumn {
    fn new(title: &'static str, counts: impl Iterator<Item = Option<u64>>) -> Self {
        let width =
            counts.flatten().max().map_or(0, |most| most.to_string().len().max(title.len()) + 2);
        Self { title, width }
    }

    fn heading(&self) -> String {
        format!("{:>1$}", if self.width > 0 { self.title } else { "" }, self.width)
    }

    fn cell(&self, count: Option<u64>) -> String {
        format!("{:>1$}", count.map(|count| count.to_string()).unwrap_or_default(), self.width)
    }
}

fn dim_if_never_run(out: &mut Columns, executions: Option<u64>) {
    if executions == Some(0) {
        out.style(DIM);
    }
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
