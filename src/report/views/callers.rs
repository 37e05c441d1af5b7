//! For each function asked about: who calls it and what it calls, with time, counts and call sites.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use super::hottest::{is_named, is_unnamed};
use super::table::{self, Row};
use super::{Page, calls_of, grouped, names};
use crate::english::list;
use crate::escape::printable;
use crate::model::{
    Call, CallIndex, CallSite, Function, FunctionId, FunctionKind, Origin, Profile,
};
use crate::paths::base_name;
use crate::report::{how_totals_are_known, omission};

const UNASKED_FUNCTIONS: usize = 3;
const MAX_FUNCTIONS: usize = 20;
const MAX_ROWS: usize = 10;

pub fn write(page: &mut Page) -> io::Result<()> {
    let profile = page.profile;
    let mut chosen: Vec<_> = page.screen.focus.iter().map(|&id| &profile.functions[id]).collect();
    chosen.sort_by(|a, b| b.total_samples.total_cmp(&a.total_samples));
    if chosen.is_empty() {
        chosen.extend(profile.functions.iter().filter(|at| at.kind != FunctionKind::Overhead));
        // Rows such as `<kernel>` come after the functions that have samples.
        chosen.sort_by_key(|at| Reverse(if at.is_code() { at.charged_samples() } else { 0 }));
        chosen.truncate(UNASKED_FUNCTIONS);
    }
    let (incoming, outgoing) = (CallIndex::by_callee(profile), CallIndex::by_caller(profile));
    for function in chosen.iter().take(MAX_FUNCTIONS) {
        heading(page, function)?;
        let calls =
            |index: &CallIndex| index.of(function.id).map(|at| &profile.calls[at]).collect();
        side(page, "called by", calls(&incoming), |call| call.caller)?;
        under(page, function)?;
        side(page, "calls", calls(&outgoing), |call| Some(call.callee))?;
        page.out.end()?;
    }
    if let more @ 1.. = chosen.len().saturating_sub(MAX_FUNCTIONS) {
        page.paragraph(&format!("{more} more functions match, with smaller totals."))?;
    }
    omission(profile).iter().try_for_each(|sentence| page.paragraph(sentence))?;
    page.small_print(&format!("{} Shares are of all samples.", how_totals_are_known(profile)))
}

fn heading(page: &mut Page, function: &Function) -> io::Result<()> {
    page.heading(&names::shorten(&function.label(), page.screen.width))?;
    let mut facts = vec![
        format!(
            "total {} ({})",
            page.total_share(function.total_samples),
            page.time(function.total_samples)
        ),
        format!("self {}", page.share(function.self_samples as f64)),
    ];
    facts.extend(function.calls.map(|_| format!("calls {}", calls_of(function))));
    facts.extend(function.object.map(|_| format!("in {}", page.profile.object_name(function))));
    page.paragraph(&printable(&format!("  {}", facts.join(", "))))?;
    let definition = function.file.as_deref().zip(function.line);
    let places = [("hottest line", function.hottest_line()), ("defined at", definition)];
    let places = Vec::from_iter(places.into_iter().filter_map(|(what, place)| {
        place.map(|(file, line)| format!("{what} {}:{line}", base_name(file)))
    }));
    if places.is_empty() {
        return Ok(());
    }
    page.paragraph(&printable(&format!("  {}", places.join(", "))))
}

/// `other` gives the far end of a call.
fn side(
    page: &mut Page,
    title: &str,
    mut calls: Vec<&Call>,
    other: fn(&Call) -> Option<FunctionId>,
) -> io::Result<()> {
    calls.sort_by(|a, b| b.samples.total_cmp(&a.samples).then(b.count.cmp(&a.count)));
    let usual = if calls.len() > MAX_ROWS + 1 { MAX_ROWS } else { usize::MAX };
    let rest = calls.split_off(page.screen.most_calls.unwrap_or(usual).min(calls.len()));
    let row = |call: &&Call| Row {
        name: other(call)
            .map_or("<outside>".into(), |id| page.profile.functions[id].label().into()),
        tail: how(call).into(),
        remark: sites(page.profile, call),
        ..figures(page, call.samples, call.count)
    };
    let mut rows: Vec<_> = calls.iter().map(row).collect();
    if !rest.is_empty() {
        let count = rest.iter().filter_map(|call| call.count).reduce(u64::saturating_add);
        let samples = rest.iter().map(|call| call.samples).sum();
        rows.push(Row { name: format!("{} more", rest.len()), ..figures(page, samples, count) });
    }
    write_table(page, [title, "at"], &rows)
}

/// A reader who asks for a caller must be able to tell which function it is.
fn write_table(page: &mut Page, [name, remark]: [&str; 2], rows: &[Row]) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let numbered =
        table::write(page, &["total", &page.time_heading(), "count", name, remark], rows)?;
    (1..)
        .zip(numbered)
        .try_for_each(|(number, whole)| page.small_print(&format!("#{number} is {whole}")))
}

/// The nearest functions further out that say more than the caller: those of a script, whose calls
/// all come from its interpreter, or else the named ones beyond unnamed callers.
fn under(page: &mut Page, function: &Function) -> io::Result<()> {
    let profile = page.profile;
    let mut totals: BTreeMap<FunctionId, u64> = BTreeMap::new();
    for stack in &profile.stacks {
        let outer = stack.frames.iter().skip_while(|&&id| id != function.id).skip(1);
        let mut outer = outer.map(|&id| &profile.functions[id]).peekable();
        let script = outer.clone().enumerate().find(|(_, caller)| caller.kind.is_of_runtime());
        // A script's function that is the caller has its row above.
        let script = script.filter(|at| at.0 > 0 || at.1.kind == FunctionKind::Jit).map(|at| at.1);
        let named = outer.next_if(|at| is_unnamed(at)).and_then(|_| outer.find(|at| is_named(at)));
        if let Some(nearest) = script.or(named) {
            *totals.entry(nearest.id).or_default() += stack.samples;
        }
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|&(_, samples)| Reverse(samples));
    let rest = totals.split_off(totals.len().min(MAX_ROWS));
    let row = |(id, samples): (FunctionId, u64)| Row {
        name: profile.functions[id].label().into(),
        remark: printable(base_name(profile.functions[id].file.as_deref().unwrap_or(""))).into(),
        ..figures(page, samples as f64, None)
    };
    let mut rows = Vec::from_iter(totals.into_iter().map(row));
    if !rest.is_empty() {
        let samples = rest.iter().map(|&(_, samples)| samples as f64).sum();
        rows.push(Row { name: format!("{} more", rest.len()), ..figures(page, samples, None) });
    }
    write_table(page, ["under", "in"], &rows)
}

fn figures(page: &Page, samples: f64, count: Option<u64>) -> Row {
    let time = if samples > 0.0 {
        [page.total_share(samples), page.time(samples)]
    } else {
        Default::default()
    };
    let figures = time.into_iter().chain([count.map(grouped).unwrap_or_default()]).collect();
    Row { figures, percent: page.profile.percent(samples), ..Row::default() }
}

fn how(call: &Call) -> &'static str {
    match call.origin {
        _ if call.is_only_possible() => " (perhaps)",
        Origin::Tail => " (tail call)",
        Origin::Indirect => " <indirect>",
        Origin::Inferred => " (inferred)",
        Origin::Counted | Origin::Sampled => "",
    }
}

/// Returns the lines that make the call, the costliest first. If that one is inlined code, it also
/// says where the caller has that.
pub fn sites(profile: &Profile, call: &Call) -> String {
    let Some(home) = call.caller.and_then(|id| profile.functions[id].file.as_deref()) else {
        return String::new();
    };
    let mut sites = Vec::from_iter(profile.sites_of(call));
    sites.sort_by_key(|site| Reverse((site.samples, site.count)));
    let inlined = sites.first().and_then(|site| site.inlined.as_ref());
    let (alike, others): (Vec<&CallSite>, _) =
        sites.iter().partition(|site| site.inlined.as_ref() == inlined);
    let mut lines = Vec::from_iter(alike.iter().filter_map(|site| site.line));
    if lines.is_empty() && inlined.is_none() {
        lines.extend(call.line);
    }
    let (own_file, own_lines) = (base_name(home), list(lines.iter(), 3));
    let mut text = match inlined {
        None if lines.is_empty() => return String::new(),
        None => format!("{own_file}:{own_lines}"),
        Some((file, line)) if lines.is_empty() => format!("{}:{line}", base_name(file)),
        Some((file, line)) if file == home => format!("{own_file}:{line} inlined at {own_lines}"),
        Some((file, line)) => {
            format!("{}:{line} inlined at {own_file}:{own_lines}", base_name(file))
        }
    };
    if !others.is_empty() {
        text += &format!(", +{} more", others.len());
    }
    printable(&text).into()
}
