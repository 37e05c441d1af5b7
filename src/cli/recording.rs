//! The commands that record. Each returns its exit status.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::Path;

use clap::error::ErrorKind;

use super::args::{Cli, RecordArgs, RunArgs, SamplerChoice};
use super::console::Console;
use super::output::{colour_is_allowed, screen_width};
use super::repeat::{as_arguments, as_options};
use crate::english::count;
use crate::error::{Error, Result};
use crate::escape::shell_word;
use crate::load::{self, Observer, Request};
use crate::model::{Clock, Inclusive, NoteKind, Profile, Sampler, Source, is_standard_library};
use crate::paths::base_name;
use crate::record::{self, Mode, Outcome, Sampling};
use crate::report::views::{self, SUMMARY_ROWS, Screen};
use crate::report::{self, Format};

const ROWS_AFTER_RECORDING: usize = 5;
/// Reading more would hold up a job that has its nodes to itself.
const MAX_SUMMARISED_RANKS: u32 = 64;

pub fn run(args: RunArgs, console: &Console) -> Result<u8> {
    let sampler = match args.sampler {
        SamplerChoice::Auto => None,
        SamplerChoice::Perf if args.wall => {
            let cause = "--wall needs the portable sampler, so leave out --sampler perf";
            Cli::exit_with_usage("run", ErrorKind::ArgumentConflict, cause)
        }
        SamplerChoice::Perf => Some(Sampler::Perf),
        SamplerChoice::Portable => Some(Sampler::Portable),
    };
    let clock = if args.wall { Clock::Wall } else { Clock::Cpu };
    let chose_libraries = !args.library.is_empty();
    let format = match () {
        () if args.startup => Format::Startup,
        () if !args.latency.is_empty() => Format::Latency,
        () => Format::Summary,
    };
    // Counting would lengthen the timed calls, so then it must be asked for.
    let counts = match args.pid {
        Some(_) => args.count,
        None if args.no_count || args.startup => false,
        None => args.latency.is_empty() || chose_libraries || args.instructions,
    };
    let counts_by_default = counts && !chose_libraries;
    let (counted, narrowed_to) =
        if counts { (Some(args.library), Vec::new()) } else { (None, args.library) };
    let RunArgs { frequency, instructions, latency, by, python, .. } = args;
    let sampling = Sampling {
        sampler,
        frequency,
        clock,
        counted,
        instructions,
        latency,
        by,
        startup: args.startup,
        scripts: !args.no_scripts,
        python,
        pid: args.pid,
        source: Source::Run,
    };
    let outcome = match args.pid {
        Some(pid) => record::attach(pid, args.duration, &sampling, &args.output, &announce)?,
        None => record::record(&args.command, &Mode::Sample(sampling), &args.output, &announce)?,
    };
    Ok(conclude(outcome, &narrowed_to, Ending::View { format, counts_by_default }, console))
}

pub fn record(args: RecordArgs, console: &Console) -> Result<u8> {
    let RecordArgs { library, loaded_as, stacks, frequency, output, command } = args;
    // `--stacks` is a spelling of `run --no-count --no-scripts`, under the name that its reports have always had.
    let sampling = Sampling { frequency, source: Source::Stacks, ..Sampling::default() };
    let (mode, narrowed_to) = match stacks {
        true => (Mode::Sample(sampling), library),
        false => (Mode::LdProfile { library: only_library(library)?, loaded_as }, Vec::new()),
    };
    Ok(conclude(
        record::record(&command, &mode, &output, &announce)?,
        &narrowed_to,
        Ending::TopRows,
        console,
    ))
}

/// The thread that watches the program calls this, so it has a console of its own.
fn announce(remark: &str) {
    Console::new(false).remark(remark);
}

/// What is shown of a new recording.
#[derive(Clone, Copy)]
enum Ending {
    View { format: Format, counts_by_default: bool },
    TopRows,
}

fn conclude(outcome: Outcome, libraries: &[OsString], ending: Ending, console: &Console) -> u8 {
    outcome.remarks.iter().for_each(|remark| console.remark(remark));
    let mut request = Request::default();
    request.options.narrowing.libraries =
        libraries.iter().map(|library| library.to_string_lossy().into()).collect();
    request.options.hottest_lines =
        if let Ending::View { format: Format::Summary, .. } = ending { SUMMARY_ROWS } else { 0 };
    // One table for a job is enough.
    let part = outcome.part.as_ref().ok().filter(|_| outcome.rank <= Some(0));
    let shown = part.map_or(Ok(()), |part| show_ending(&outcome, part, request, ending, console));
    let error = outcome.part.as_ref().err().or(shown.as_ref().err());
    error.iter().for_each(|error| console.error(error));
    if outcome.died_of_interrupt {
        record::die_of_interrupt();
    }
    if outcome.status != 0 { outcome.status } else { error.is_some().into() }
}

fn show_ending(
    outcome: &Outcome,
    part: &Path,
    mut request: Request,
    ending: Ending,
    console: &Console,
) -> Result<()> {
    let is_job = outcome.rank.is_some() && outcome.ranks != Some(1);
    let is_view = matches!(ending, Ending::View { .. });
    let is_whole = is_job
        && is_view
        && outcome.ranks <= Some(MAX_SUMMARISED_RANKS)
        && outcome.await_whole_job();
    let shown = if is_whole { &outcome.top } else { part };
    request.inputs.push(shown.to_owned());
    request.options.per_process = is_whole;
    let profile = load_new(&mut request, console)?;
    let inputs = as_options(&request) + &as_arguments(std::slice::from_ref(&outcome.top));
    let scope = (is_job && !is_whole).then(|| {
        let of = outcome.ranks.map(|ranks| format!(" of {ranks}")).unwrap_or_default();
        format!(
            "This is rank 0{of} alone. Once all have ended, `soprof{inputs}` shows the whole job."
        )
    });
    match ending {
        Ending::View { format, counts_by_default } => {
            if let Some(hint) = hint_to_count(&profile).filter(|_| counts_by_default) {
                console.remark(&hint);
            }
            console.remark(&format!("Recorded in {}.", shown.display()));
            show_view(&profile, format, inputs, scope, console);
        }
        Ending::TopRows => {
            scope.iter().for_each(|sentence| console.remark(sentence));
            show_top_rows(&profile, part, &inputs, outcome.rank.is_some(), console);
        }
    }
    Ok(())
}

fn only_library(mut libraries: Vec<OsString>) -> Result<Option<OsString>> {
    libraries.dedup();
    if libraries.len() > 1 {
        return Err(Error::new("--library is given more than once, and ld.so profiles only one")
            .advise("Record each by itself, or all at once with --stacks."));
    }
    Ok(libraries.pop())
}

fn load_new(request: &mut Request, console: &Console) -> Result<Profile> {
    match load::load(request, console) {
        // The recording is sound even if that library is not in it.
        Err(error) if !request.options.narrowing.libraries.is_empty() => {
            console.remark(&error.to_string());
            request.options.narrowing.libraries.clear();
            load::load(request, console)
        }
        profile => profile,
    }
}

/// The default selection can be empty, or miss the installed library that does the work.
fn hint_to_count(profile: &Profile) -> Option<String> {
    let with_calls = profile.functions.iter().filter(|at| at.calls.is_some());
    let counted = BTreeSet::from_iter(with_calls.filter_map(|at| at.object));
    if counted.is_empty() {
        let has_failed = profile.notes.iter().any(|note| note.kind == NoteKind::NotCounted.name());
        let hint = "Only time was measured: by default, calls are not counted in the program, or in \
                    libraries of the system, an interpreter or MPI. For counts, name one with --library.";
        return (!has_failed).then(|| hint.into());
    }
    let (busiest, samples) =
        profile.samples_by_object().find(|&(_, samples)| samples > profile.total_samples / 2)?;
    // Calls within libc are of no use to one who cannot change it.
    let is_worth_it = busiest.path.starts_with('/') && !is_standard_library(busiest);
    (is_worth_it && !counted.contains(&busiest.id)).then(|| {
        format!(
            "{:.0}% of the time is in code whose calls were not counted. Count them instead with \
             --library {}, which may be repeated.",
            profile.percent(samples as f64),
            shell_word(base_name(&busiest.path))
        )
    })
}

fn has_colour() -> bool {
    colour_is_allowed() && io::stderr().is_terminal()
}

/// On stderr, since stdout is the command's.
fn show_view(
    profile: &Profile,
    format: Format,
    inputs: String,
    scope: Option<String>,
    console: &Console,
) {
    let (width, colour) = (screen_width(io::stderr()), has_colour());
    let screen = Screen { width, colour, inputs, scope, ..Screen::default() };
    let _ = views::write(profile, format, &screen, &mut io::stderr());
    console.notes_if_verbose(views::notes_left_out(profile, format, &screen));
}

fn show_top_rows(profile: &Profile, part: &Path, inputs: &str, is_job: bool, console: &Console) {
    let seconds = profile.amount(profile.total_samples as f64);
    let what = match (profile.inclusive, profile.objects.first()) {
        (Inclusive::Estimated, Some(library)) => format!(" of {}", library.path),
        _ => String::new(),
    };
    console.remark(&format!(
        "Recorded {} ({seconds:.2} s){what} in {}.",
        count(profile.total_samples, "sample"),
        part.display()
    ));
    if !profile.functions.is_empty() {
        let _ =
            report::write_top_rows(profile, ROWS_AFTER_RECORDING, has_colour(), &mut io::stderr());
    }
    console.notes(&profile.notes);
    let next = format!("soprof{}{inputs}", if is_job { " --per-process" } else { "" });
    console.remark(&format!(
        "Next: `{next}` for the whole report, or `{next} -o report.html` to browse it."
    ));
}
