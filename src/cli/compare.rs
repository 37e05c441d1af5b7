//! `soprof diff`, and its gates.

use std::mem::take;
use std::path::PathBuf;

use clap::error::ErrorKind;

use super::args::{Cli, DiffArgs, DiffFormat};
use super::console::Console;
use super::output::Output;
use super::signals;
use crate::analysis;
use crate::english::list;
use crate::error::{Error, Result};
use crate::input::SIDES;
use crate::load::{self, Observer, Request, Silent};
use crate::model::{
    CallsChange, Diff, FunctionGrowth, Growth, InstructionsChange, NoteKind, Profile, Source,
    TotalChange,
};
use crate::paths::base_name;
use crate::report::{self, Format, Scale, diff_picture};

const OVER_THRESHOLD: u8 = 3;
/// With less of the CPU time in counted code, a regression can easily be elsewhere.
const WELL_COVERED_PERCENT: f64 = 95.0;
const FORMATS: [(Format, DiffFormat); 4] = [
    (Format::Text, DiffFormat::Text),
    (Format::Json, DiffFormat::Json),
    (Format::Html, DiffFormat::Html),
    (Format::Flamegraph, DiffFormat::Flamegraph),
];

/// Where the two sides come from.
pub enum Sides {
    /// Each is a run, or a folder of runs.
    Paths([PathBuf; 2]),
    /// Each line of this file of folded stacks has a count for both.
    Columns(PathBuf),
}

impl Sides {
    fn load(&self, request: &Request, observer: &dyn Observer) -> Result<[Vec<Profile>; 2]> {
        let load = |path: &PathBuf, event: Option<&str>| {
            let (inputs, event) = (vec![path.clone()], event.map(String::from));
            load::load(&Request { inputs, event, ..request.clone() }, observer)
        };
        let side = |index: usize| match self {
            Self::Paths(paths) => {
                let runs = load::runs_in(&paths[index], observer);
                runs.iter().map(|run| load(run, request.event.as_deref())).collect()
            }
            Self::Columns(path) => load(path, Some(SIDES[index])).map(|run| vec![run]),
        };
        Ok([side(0)?, side(1)?])
    }
}

pub fn diff(args: DiffArgs, console: &Console) -> Result<u8> {
    let named = args.output.as_deref().and_then(Format::of_path).and_then(format_for);
    let format = args.format.or(named).unwrap_or(DiffFormat::Text);
    let paths = Vec::from_iter([&args.old].into_iter().chain(&args.new).cloned());
    signals::explain_lack_of_memory(&paths);
    let runs = Vec::from_iter(paths.iter().flat_map(|path| load::runs_in(path, &Silent)));
    let output = Output::new(args.output, &runs)?;
    let output =
        if args.format.is_some() { output } else { output.only(&FORMATS.map(|known| known.0))? };
    let mut request = args.selection.into_request();
    request.options.inlines = args.inlines;
    let is_comparison = |inputs| {
        load::load(&Request { inputs, ..Request::default() }, &Silent)
            .is_ok_and(|at| has_two_counts(&at))
    };
    let sides = match args.new {
        Some(new) => Sides::Paths([args.old, new]),
        None if is_comparison(paths) => Sides::Columns(args.old),
        None => {
            let cause =
                "give NEW too, unless OLD is a file of folded stacks with two counts on each line";
            Cli::exit_with_usage("diff", ErrorKind::MissingRequiredArgument, cause)
        }
    };
    let gates = Gates {
        time: args.fail_above,
        calls: args.fail_above_calls,
        instructions: args.fail_above_instructions,
    };
    compare(&sides, request, gates, format, &output, console)
}

/// Returns the comparison's format that is like this one of a report.
pub fn format_for(format: Format) -> Option<DiffFormat> {
    FORMATS.iter().find(|known| known.0 == format).map(|known| known.1)
}

/// Whether it is the second half of a comparison.
pub fn has_two_counts(profile: &Profile) -> bool {
    let has_more = profile.notes.iter().any(|note| note.kind == NoteKind::OtherEvents.name());
    profile.source == Source::Folded && has_more && !profile.is_from_report
}

/// The percentages by which time, calls and instructions may grow.
#[derive(Clone, Copy, Default)]
pub struct Gates {
    time: Option<f64>,
    calls: Option<f64>,
    instructions: Option<f64>,
}

pub fn compare(
    sides: &Sides,
    mut request: Request,
    gates: Gates,
    format: DiffFormat,
    output: &Output,
    console: &Console,
) -> Result<u8> {
    let mut pictured = request.clone();
    (pictured.options.merge_clones, pictured.options.narrowing.top) = (true, None);
    let mut narrowing = take(&mut request.options.narrowing);
    // A profile no longer has its threads and times, so they are selected as it is made.
    request.options.narrowing.threads = take(&mut narrowing.threads);
    request.options.narrowing.seconds = narrowing.seconds.take();
    request.options.narrowing.slower_than = narrowing.slower_than.take();
    let is_narrowed = narrowing.selects_samples() || request.options.narrowing.selects_samples();
    // As in a JSON report, so that clones fold the same way on both sides.
    request.options.locations = true;
    request.options.line_counts = true;
    let diff = analysis::diff(sides.load(&request, console)?, &narrowing, is_narrowed)?;
    let has_picture = matches!(format, DiffFormat::Html | DiffFormat::Flamegraph);
    let sides = has_picture.then(|| sides.load(&pictured, &Silent)).transpose()?;
    console.end_progress();
    if gates.calls.is_some() && diff.calls.is_none() {
        return Err(Error::new(
            "--fail-above-calls: one of the two has no calls from `soprof run`",
        )
        .advise("Record both with `soprof run --library LIB`."));
    }
    if gates.instructions.is_some()
        && diff.instructions.as_ref().is_none_or(|at| at.all.old.min(at.all.new) == 0)
    {
        return Err(Error::new(
            "--fail-above-instructions: one of the two has no counted instructions",
        )
        .advise(
            "Record both with `soprof run --instructions --library LIB`, and compare whole runs.",
        ));
    }
    let is_read = output.write(|out| match (format, &sides) {
        (DiffFormat::Json, _) => report::write_diff_json(&diff, out),
        (DiffFormat::Html, Some([old, new])) => diff_picture::write_page(&diff, [old, new], out),
        (_, Some([old, new])) => diff_picture::write_svg(&diff, [old, new], out),
        _ => report::write_diff(&diff, output.has_colour(), output.is_terminal(), out),
    })?;
    if is_read {
        console.notes(&diff.notes);
    }
    // The gate holds even if nobody read to the end, or `| head` would hide a regression.
    let time = gates.time.and_then(|limit| excess_time(&diff, limit, is_narrowed));
    if let (Some(limit), Some(noise), None) = (gates.time, diff.sampled.noise_percent(), &time)
        && noise > limit
    {
        let cure = if diff.runs.show_spread() { "Record more runs" } else { "Record for longer" };
        console.remark(&format!(
            "The gate of {limit}% passed, but these runs have ±{noise:.0}% of {}, so a smaller change \
             cannot fail it. {cure}, or use --fail-above-calls.",
            diff.noise_name()
        ));
    }
    let is_on_screen =
        format == DiffFormat::Text && output.is_terminal() && diff.instructions.is_none();
    if gates.time.is_some() && !diff.runs.show_spread() && !is_on_screen {
        console.remark(&report::about_runs(&diff));
    }
    let calls = gates.calls.and_then(|limit| excess_calls(diff.calls.as_ref()?, limit));
    let instructions = gates
        .instructions
        .and_then(|limit| excess_instructions(diff.instructions.as_ref()?, limit));
    let covered = diff.instructions.as_ref().and_then(|change| change.new_covered_percent);
    if let (Some(_), None, Some(percent @ ..WELL_COVERED_PERCENT)) =
        (gates.instructions, &instructions, covered)
    {
        console.remark(&format!(
            "The instruction gate passed, but it covers only {percent:.0}% of the CPU time. To gate \
             more, name each library, or the program, with `soprof run --library`."
        ));
    }
    let excesses = Vec::from_iter([time, calls, instructions].into_iter().flatten());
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

fn excess_instructions(change: &InstructionsChange, limit: f64) -> Option<String> {
    let Growth { old, new } = Some(change.all).filter(|all| all.percent() > limit)?;
    let describe = |function: &FunctionGrowth| {
        let lines = function.lines.iter().filter(|line| line.instructions.change() > 0);
        let lines = Vec::from_iter(lines.map(|at| format!("{}:{}", base_name(&at.file), at.line)));
        let place =
            if lines.is_empty() { String::new() } else { format!(" at {}", list(lines.iter(), 2)) };
        format!("{} ({:+}{place})", function.name, function.instructions.change())
    };
    let grown = Vec::from_iter(
        change.functions.iter().filter(|at| at.instructions.change() > 0).map(describe),
    );
    let place =
        if grown.is_empty() { String::new() } else { format!(", in {}", list(grown.iter(), 3)) };
    Some(format!(
        "Counted instructions grew from {old} to {new}, which is more than {limit}%{place}."
    ))
}
