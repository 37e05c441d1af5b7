//! The commands that record. Each returns its exit status.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::Path;

use clap::CommandFactory;
use clap::error::ErrorKind;

use super::args::{Cli, RecordArgs, RunArgs, SamplerChoice};
use super::console::Console;
use crate::english::count;
use crate::error::{Error, Result};
use crate::escape::shell_word;
use crate::load::{self, DEFAULT_RECORDING, Observer, Request};
use crate::model::{Clock, FunctionKind, Inclusive, Sampler};
use crate::record::{self, Mode, Outcome, Sampling};
use crate::report;

const ROWS_AFTER_RECORDING: usize = 5;
const SUBCOMMANDS: [&str; 4] = ["run", "record", "annotate", "diff"];

pub fn run(args: RunArgs, console: &Console) -> Result<u8> {
    let sampler = match args.sampler {
        SamplerChoice::Auto => None,
        SamplerChoice::Perf if args.wall || args.pid.is_some() => {
            let cause = "--wall and --pid need the portable sampler, so leave out --sampler perf";
            Cli::command().error(ErrorKind::ArgumentConflict, cause).exit()
        }
        SamplerChoice::Perf => Some(Sampler::Perf),
        SamplerChoice::Portable => Some(Sampler::Portable),
    };
    let clock = if args.wall { Clock::Wall } else { Clock::Cpu };
    let (counted, narrowed_to) = match args.no_count || args.pid.is_some() {
        true => (None, args.library),
        false => (Some(args.library), Vec::new()),
    };
    let sampling = Sampling { sampler, frequency: args.frequency, clock, counted, is_run: true };
    let outcome = match args.pid {
        Some(pid) => record::attach(pid, args.duration, &sampling, &args.output)?,
        None => record::record(&args.command, &Mode::Stacks(sampling), &args.output)?,
    };
    Ok(conclude(outcome, &narrowed_to, console))
}

pub fn record(args: RecordArgs, console: &Console) -> Result<u8> {
    let RecordArgs { library, loaded_as, stacks, frequency, output, command } = args;
    let sampling =
        Sampling { sampler: None, frequency, clock: Clock::Cpu, counted: None, is_run: false };
    let (mode, narrowed_to) = match stacks {
        true => (Mode::Stacks(sampling), library),
        false => (Mode::Calls { library: only_library(library)?, loaded_as }, Vec::new()),
    };
    Ok(conclude(record::record(&command, &mode, &output)?, &narrowed_to, console))
}

fn conclude(outcome: Outcome, libraries: &[OsString], console: &Console) -> u8 {
    outcome.remarks.iter().for_each(|remark| console.remark(remark));
    let libraries = libraries.iter().map(|library| library.to_string_lossy().into()).collect();
    let summary = outcome.part.and_then(|part| match outcome.rank {
        // One table for a job is enough.
        Some(1..) => Ok(()),
        _ => summarise(&part, &outcome.top, libraries, outcome.rank.is_some(), console),
    });
    if let Err(error) = &summary {
        console.error(error);
    }
    if outcome.status != 0 { outcome.status } else { summary.is_err().into() }
}

fn only_library(mut libraries: Vec<OsString>) -> Result<Option<OsString>> {
    libraries.dedup();
    if libraries.len() > 1 {
        return Err(Error::new("--library is given more than once, and ld.so profiles only one")
            .advise("Record each by itself, or all at once with --stacks."));
    }
    Ok(libraries.pop())
}

/// The top rows of a new recording, and what to type next.
fn summarise(
    part: &Path,
    folder: &Path,
    libraries: Vec<String>,
    is_job: bool,
    console: &Console,
) -> Result<()> {
    let mut request = Request { inputs: vec![part.to_owned()], ..Request::default() };
    request.options.narrowing.libraries.clone_from(&libraries);
    let profile = match load::load(&request, console) {
        // The recording is sound even if that library is not in it.
        Err(error) if !libraries.is_empty() => {
            console.remark(&error.to_string());
            return summarise(part, folder, Vec::new(), is_job, console);
        }
        profile => profile?,
    };
    let seconds = profile.seconds(profile.total_samples as f64);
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
        let colour = super::output::colour_is_allowed() && io::stderr().is_terminal();
        let _ = report::write_top_rows(&profile, ROWS_AFTER_RECORDING, colour, &mut io::stderr());
    }
    if let Some(overhead) = profile.functions.iter().find(|row| row.kind == FunctionKind::Overhead)
    {
        let percent = profile.percent(overhead.self_samples as f64);
        console.remark(&format!(
            "Counting calls took {percent:.1}% of the samples, in the row {}. --no-count spares that.",
            overhead.name
        ));
    }
    console.notes(&profile.notes);
    let mut next = String::from("soprof");
    if is_job {
        next += " --per-process";
    }
    for library in libraries {
        next += &format!(" --library {}", shell_word(library));
    }
    if folder != Path::new(DEFAULT_RECORDING) {
        // Alone, it could pass for an option or a subcommand.
        let name = folder.to_string_lossy();
        let is_keyword = name.starts_with('-') || SUBCOMMANDS.contains(&&*name);
        next +=
            &format!(" {}", shell_word(Path::new(if is_keyword { "." } else { "" }).join(folder)));
    }
    console.remark(&format!(
        "Next: `{next}` for the whole report, or `{next} -o report.html` to browse it."
    ));
    Ok(())
}
