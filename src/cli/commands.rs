//! The commands that report. Each returns its exit status.

use std::path::Path;

use super::args::{AnnotateArgs, DiffArgs, DiffFormat, ReportArgs};
use super::console::Console;
use super::output::Output;
use crate::analysis::{self, Lines, Listings};
use crate::error::{Error, Result};
use crate::load::{self, Observer, Request};
use crate::model::{CallsChange, Diff, Growth, Inclusive, TotalChange};
use crate::report::{self, Format, Style};

const OVER_THRESHOLD: u8 = 3;

pub fn report(args: ReportArgs, console: &Console) -> Result<u8> {
    let path = args.profile.output.clone();
    let is_sprof =
        std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("sprof"));
    let format = (args.format.or_else(|| Format::of_path(path.as_ref()?))).unwrap_or(if is_sprof {
        Format::Sprof
    } else {
        Format::Text
    });
    let source = !args.profile.no_source;
    let mut request = args.profile.into_request();
    request.options.per_process = args.per_process;
    request.options.locations = format.shows_locations();
    request.options.lines = match (args.line, format.shows_lines()) {
        (true, _) => Lines::Wanted,
        (_, true) => Lines::WhereKnown,
        _ => Lines::No,
    };
    request.options.listings = (format == Format::Html).then_some(Listings {
        pattern: None,
        most: 500,
        least_percent: 0.0,
        source,
        instructions: false,
    });

    let output = Output::new(path, &request.inputs)?;
    if format == Format::Pprof && output.is_terminal() {
        return Err(Error::new("the pprof format is binary, so it is not written to a terminal")
            .advise("Give -o profile.pb.gz, or redirect the output."));
    }
    crate::bytes::prepare_heap();
    let profile = load::load(&request, console)?;
    let is_default = !(args.flat_profile || args.graph || args.call_pairs);
    let style = Style {
        flat: args.flat_profile || is_default,
        graph: args.graph || is_default,
        pairs: args.call_pairs,
        lines: args.line,
        colour: output.has_colour(),
        graph_nodes: request.options.narrowing.top,
    };
    console.end_progress();
    if output.write(|out| report::write(&profile, format, style, out))? {
        console.notes(&profile.notes);
        // These formats have no place to say it themselves.
        if matches!(format, Format::Folded | Format::Csv | Format::Sprof)
            && let Some(sentence) = report::omission(&profile)
        {
            console.remark(&sentence);
        }
        if format == Format::Folded && profile.inclusive == Inclusive::Estimated {
            console.remark(report::how_totals_are_known(&profile));
        }
    }
    // The process ends here, and freeing a large profile would only delay that.
    std::mem::forget(profile);
    Ok(0)
}

pub fn annotate(args: AnnotateArgs, console: &Console) -> Result<u8> {
    let (path, source) = (args.profile.output.clone(), !args.profile.no_source);
    let mut request = args.profile.into_request();
    let top = request.options.narrowing.top.take();
    let (most, least_percent) = top.map_or((5, 2.0), |top| (top, 0.0));
    let pattern = args.function.clone();
    request.options.listings =
        Some(Listings { pattern, most, least_percent, source, instructions: args.asm });
    request.options.lines = Lines::WhereKnown;
    let output = Output::new(path, &request.inputs)?.only(&[Format::Text])?;
    let profile = load::load(&request, console)?;
    console.end_progress();
    if profile.functions.iter().all(|function| function.listing.is_none()) {
        console.notes(&profile.notes);
        let cause = match args.function {
            Some(pattern) => format!("no function that ran matches `{pattern}`"),
            None => "no function has samples at a known address".into(),
        };
        return Err(Error::new(format!("nothing to annotate: {cause}")).advise(
            "`soprof -p` lists the functions, and --inlines adds inlined ones. A JSON report has \
             no code.",
        ));
    }
    let sources = profile
        .functions
        .iter()
        .flat_map(|function| &function.listing)
        .flat_map(|listing| &listing.files);
    output.spare(&sources.map(|file| file.path.clone().into()).collect::<Vec<_>>())?;
    if output.write(|out| report::write_listings(&profile, output.has_colour(), out))? {
        console.notes(&profile.notes);
    }
    Ok(0)
}

pub fn diff(args: DiffArgs, console: &Console) -> Result<u8> {
    let is_json = match args.format {
        Some(format) => format == DiffFormat::Json,
        None => args.output.as_deref().and_then(Format::of_path) == Some(Format::Json),
    };
    let paths = [args.old, args.new];
    let output = Output::new(args.output, &paths)?;
    let output =
        if args.format.is_some() { output } else { output.only(&[Format::Text, Format::Json])? };
    let mut request = args.selection.into_request();
    let mut narrowing = std::mem::take(&mut request.options.narrowing);
    // A profile no longer has its threads and times, so they are selected as it is made.
    request.options.narrowing.threads = std::mem::take(&mut narrowing.threads);
    request.options.narrowing.seconds = narrowing.seconds.take();
    let is_narrowed = narrowing.selects_samples() || request.options.narrowing.selects_samples();
    // As in a JSON report, so that clones fold the same way on both sides.
    request.options.locations = true;
    let [old, new] =
        paths.map(|path| load::load(&Request { inputs: vec![path], ..request.clone() }, console));
    let diff = analysis::diff(old?, new?, &narrowing, is_narrowed)?;
    console.end_progress();
    if args.fail_above_calls.is_some() && diff.calls.is_none() {
        return Err(Error::new(
            "--fail-above-calls: one of the two has no calls from `soprof run`",
        )
        .advise("Record both with `soprof run --library LIB`."));
    }
    let is_read = output.write(|out| match is_json {
        true => report::write_json(&diff, out),
        false => report::write_diff(&diff, output.has_colour(), out),
    })?;
    if is_read {
        console.notes(&diff.notes);
    }
    // The gate holds even if nobody read to the end, or `| head` would hide a regression.
    let time = args.fail_above.and_then(|limit| excess_time(&diff, limit, is_narrowed));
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
    Some(format!(
        "{label} grew from {:.3} s to {:.3} s, which is more than {limit}% and beyond noise.",
        change.old_seconds, change.new_seconds
    ))
}

fn excess_calls(calls: &CallsChange, limit: f64) -> Option<String> {
    let steepest =
        calls.steepest.iter().map(|(name, growth)| (format!("Calls to {name}"), *growth));
    let mut all = steepest.chain([("Counted calls".into(), calls.all)]);
    let (label, Growth { old, new }) = all.find(|(_, growth)| growth.percent() > limit)?;
    Some(format!("{label} grew from {old} to {new}, which is more than {limit}%."))
}
