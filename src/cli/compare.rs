//! `soprof diff`, and its gates.

use std::mem::take;

use super::args::{DiffArgs, DiffFormat};
use super::console::Console;
use super::output::Output;
use super::signals;
use crate::analysis;
use crate::error::{Error, Result};
use crate::load::{self, Observer, Request};
use crate::model::{CallsChange, Diff, Growth, TotalChange};
use crate::report::{self, Format, Scale, diff_picture};

const OVER_THRESHOLD: u8 = 3;
const FORMATS: [(Format, DiffFormat); 4] = [
    (Format::Text, DiffFormat::Text),
    (Format::Json, DiffFormat::Json),
    (Format::Html, DiffFormat::Html),
    (Format::Flamegraph, DiffFormat::Flamegraph),
];

pub fn diff(args: DiffArgs, console: &Console) -> Result<u8> {
    let named = args.output.as_deref().and_then(Format::of_path);
    let named = FORMATS.iter().find(|known| Some(known.0) == named).map(|known| known.1);
    let format = args.format.or(named).unwrap_or(DiffFormat::Text);
    let paths = [args.old, args.new];
    signals::explain_lack_of_memory(&paths);
    let output = Output::new(args.output, &paths)?;
    let output =
        if args.format.is_some() { output } else { output.only(&FORMATS.map(|known| known.0))? };
    let mut request = args.selection.into_request();
    request.options.inlines = args.inlines;
    let load_both = |request: &Request| {
        let [old, new] = paths
            .clone()
            .map(|path| load::load(&Request { inputs: vec![path], ..request.clone() }, console));
        Ok::<_, Error>((old?, new?))
    };
    let mut pictured = request.clone();
    (pictured.options.merge_clones, pictured.options.narrowing.top) = (true, None);
    let mut narrowing = take(&mut request.options.narrowing);
    // A profile no longer has its threads and times, so they are selected as it is made.
    request.options.narrowing.threads = take(&mut narrowing.threads);
    request.options.narrowing.seconds = narrowing.seconds.take();
    let is_narrowed = narrowing.selects_samples() || request.options.narrowing.selects_samples();
    // As in a JSON report, so that clones fold the same way on both sides.
    request.options.locations = true;
    let (old, new) = load_both(&request)?;
    let diff = analysis::diff(old, new, &narrowing, is_narrowed)?;
    let has_picture = matches!(format, DiffFormat::Html | DiffFormat::Flamegraph);
    let sides = has_picture.then(|| load_both(&pictured)).transpose()?;
    console.end_progress();
    if args.fail_above_calls.is_some() && diff.calls.is_none() {
        return Err(Error::new(
            "--fail-above-calls: one of the two has no calls from `soprof run`",
        )
        .advise("Record both with `soprof run --library LIB`."));
    }
    let is_read = output.write(|out| match (format, &sides) {
        (DiffFormat::Json, _) => report::write_diff_json(&diff, out),
        (DiffFormat::Html, Some((old, new))) => diff_picture::write_page(&diff, [old, new], out),
        (_, Some((old, new))) => diff_picture::write_svg(&diff, [old, new], out),
        _ => report::write_diff(&diff, output.has_colour(), output.is_terminal(), out),
    })?;
    if is_read {
        console.notes(&diff.notes);
    }
    // The gate holds even if nobody read to the end, or `| head` would hide a regression.
    let time = args.fail_above.and_then(|limit| excess_time(&diff, limit, is_narrowed));
    if let (Some(limit), Some(noise), None) = (args.fail_above, diff.sampled.noise_percent(), &time)
        && noise > limit
    {
        console.remark(&format!(
            "The gate of {limit}% passed, but these runs have ±{noise:.0}% of sampling noise, so a \
             smaller change cannot fail it. Record for longer, or use --fail-above-calls."
        ));
    }
    let calls = args.fail_above_calls.and_then(|limit| excess_calls(diff.calls.as_ref()?, limit));
    let excesses = Vec::from_iter(time.into_iter().chain(calls));
    excesses.iter().for_each(|excess| console.remark(excess));
    Ok(if excesses.is_empty() { 0 } else { OVER_THRESHOLD })
}

fn excess_time(diff: &Diff, limit: f64, is_narrowed: bool) -> Option<String> {
    let grew = |change: &&TotalChange| {
        change.change_percent.is_none_or(|percent| percent > limit) && !change.within_noise
    };
    // Work can leave the code that is sampled. Under narrowing, the rest is not the question.
    let command = diff.command.as_ref().filter(|_| !is_narrowed);
    let totals = [(diff.what.label(), Some(&diff.sampled)), (Diff::COMMAND_LABEL, command)];
    let (label, change) =
        totals.into_iter().find_map(|(label, change)| Some((label, change.filter(grew)?)))?;
    let scale = Scale::of_diff(diff);
    let [old, new] = [change.old_seconds, change.new_seconds].map(|amount| scale.show(amount));
    let label = scale.words(label);
    Some(format!("{label} grew from {old} to {new}, which is more than {limit}% and beyond noise."))
}

fn excess_calls(calls: &CallsChange, limit: f64) -> Option<String> {
    let steepest =
        calls.steepest.iter().map(|(name, growth)| (format!("Calls to {name}"), *growth));
    let mut all = steepest.chain([("Counted calls".into(), calls.all)]);
    let (label, Growth { old, new }) = all.find(|(_, growth)| growth.percent() > limit)?;
    Some(format!("{label} grew from {old} to {new}, which is more than {limit}%."))
}
