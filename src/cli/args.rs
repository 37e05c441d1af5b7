//! The flags. `--help`, the man pages and the shell completions are all made from these.

use std::ffi::OsString;
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::error::ErrorKind;
use clap::{
    ArgAction, Args, CommandFactory, Parser, Subcommand, ValueEnum, ValueHint, value_parser,
};
use regex::Regex;

use super::help;
use crate::analysis::{Names, Narrowing, Options, SourceMap};
use crate::load::{DEFAULT_RECORDING, Request};
use crate::model::{Argument, SLOW_MICROSECONDS};
use crate::report::Format;

const FREQUENCIES: RangeInclusive<i64> = 1..=100_000;

/// A profiler for shared libraries
#[derive(Parser)]
#[command(name = "soprof", version, max_term_width = 100, help_template = help::TEMPLATE)]
#[command(before_help = help::JOBS, long_about = help::JOBS)]
#[command(override_usage = help::USAGE, after_help = help::EXIT_STATUS)]
#[command(args_conflicts_with_subcommands = true, args_override_self = true)]
#[command(disable_help_flag = true, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,

    #[command(flatten)]
    pub report: ReportArgs,

    /// Print minor notes too, and the files that were searched for
    #[arg(short, long, global = true, help_heading = "Other")]
    pub verbose: bool,

    /// Write the man pages and shell completions under this folder
    #[arg(long, value_name = "DIR", hide = true)]
    pub generate: Option<PathBuf>,

    /// Print help
    #[arg(short, long, short_alias = '?', alias = "usage", action = ArgAction::HelpShort, global = true, help_heading = "Other")]
    help: Option<bool>,
}

impl Cli {
    /// Reports wrong usage of a `subcommand` that the flags' own rules cannot express.
    pub fn exit_with_usage(subcommand: &str, kind: ErrorKind, cause: &str) -> ! {
        let mut cli = Self::command();
        cli.build();
        cli.find_subcommand_mut(subcommand).expect("it is in `Command`").error(kind, cause).exit()
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Profile a command or a running process
    #[command(long_about = help::RUN_JOBS)]
    Run(RunArgs),
    /// Show the source of the hottest functions, with the time of each line
    Annotate(AnnotateArgs),
    /// Compare two recordings or reports, or two folders of them
    Diff(DiffArgs),
    /// Record one library with LD_PROFILE: for sprof's users, and for machines that lack `run`
    Record(RecordArgs),
}

#[derive(Args)]
pub struct ReportArgs {
    /// Print the flat profile (default: -p -q)
    #[arg(short = 'p', long)]
    pub flat_profile: bool,

    /// Print the call graph
    #[arg(short = 'q', long)]
    pub graph: bool,

    /// Print the call pairs
    #[arg(short = 'c', long)]
    pub call_pairs: bool,

    /// The output format (default: by the extension of -o; else summary on a terminal, and text in a pipe)
    #[arg(long)]
    pub format: Option<Format>,

    /// Break time down by source line
    #[arg(short, long)]
    pub line: bool,

    /// Show the spread of each function's time over the processes
    #[arg(long)]
    pub per_process: bool,

    /// Show the spread of each function's time over the threads
    #[arg(long, conflicts_with = "per_process")]
    pub per_thread: bool,

    /// Ignored; accepted for compatibility with gprof
    #[arg(short = 'b', long = "brief")]
    _brief: bool,

    #[command(flatten)]
    pub profile: ProfileArgs,
}

/// What reports and listings have in common.
#[derive(Args)]
pub struct ProfileArgs {
    /// ELF files and profiles in any order, folders of profiles, or - for standard input
    /// (default: soprof.data)
    #[arg(value_name = "FILE", value_hint = ValueHint::AnyPath)]
    inputs: Vec<PathBuf>,

    /// Write to this file, atomically
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// How to name functions (default: short)
    #[arg(long)]
    names: Option<NameStyle>,

    /// Count f.isra.0, f.part.1, f.cold and the like as f
    #[arg(long)]
    merge_clones: bool,

    /// Give inlined functions rows of their own
    #[arg(long)]
    inlines: bool,

    /// Look under NEW for source files that were compiled under OLD
    #[arg(long, value_name = "OLD=NEW", value_parser = folder_pair)]
    source_map: Vec<(PathBuf, PathBuf)>,

    /// Leave source text out
    #[arg(long)]
    pub no_source: bool,

    #[command(flatten)]
    selection: SelectionArgs,
}

#[derive(Args)]
pub struct SelectionArgs {
    /// Rank by this: `instructions` after `run --instructions`, an event of a perf.data, or a sample
    /// type of a pprof profile
    #[arg(long, value_name = "NAME", help_heading = "Narrowing")]
    event: Option<String>,

    /// Keep only what runs in this library, or is called from it; may be repeated
    #[arg(long, value_name = "LIB", help_heading = "Narrowing")]
    library: Vec<String>,

    /// Keep only matching functions and what they call; may be repeated
    #[arg(long, value_name = "REGEX", help_heading = "Narrowing")]
    focus: Vec<Regex>,

    /// Drop matching functions, and give their time to their callers; may be repeated
    #[arg(long, value_name = "REGEX", help_heading = "Narrowing")]
    hide: Vec<Regex>,

    /// Keep only the threads whose name or ID matches; may be repeated
    #[arg(long, value_name = "REGEX", help_heading = "Narrowing")]
    thread: Vec<Regex>,

    /// Keep only this time range, in seconds from the start; either end may be left out
    #[arg(long, value_name = "FROM..TO", help_heading = "Narrowing", value_parser = time_range)]
    time: Option<Range<f64>>,

    /// Keep only the samples in timed calls that took at least this long, such as 2ms
    #[arg(long, value_name = "DURATION", help_heading = "Narrowing", value_parser = call_duration)]
    slower_than: Option<Duration>,

    /// Keep only the N functions with the most self time
    #[arg(long, value_name = "N", help_heading = "Narrowing", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    top: Option<usize>,

    /// Also look here for debug files and libraries
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Finding files")]
    debug_dir: Vec<PathBuf>,

    /// A copy of the root file system of the machine that made the recording
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Finding files")]
    sysroot: Option<PathBuf>,

    /// Download debug files from $DEBUGINFOD_URLS; without this, no network is used
    #[arg(long, help_heading = "Finding files")]
    debuginfod: bool,
}

#[derive(Args)]
#[command(help_template = help::TEMPLATE, override_usage = help::RUN_USAGE)]
#[command(before_help = help::RUN_JOBS)]
pub struct RunArgs {
    /// Count the calls of every function in this library; may be repeated, and may name the program
    /// (it replaces the default: every library that is not part of the system, an interpreter or an installed package)
    #[arg(long, value_name = "LIB")]
    pub library: Vec<OsString>,

    /// Measure time only, and change no code
    #[arg(long)]
    pub no_count: bool,

    /// Also count how often each instruction of the counted libraries runs
    #[arg(long, conflicts_with_all = ["no_count", "pid"])]
    pub instructions: bool,

    /// Time each call of the matching functions, in the program or any library; may be repeated
    #[arg(long, value_name = "REGEX", conflicts_with = "no_count")]
    pub latency: Vec<Regex>,

    /// With --latency: group calls by an integer argument, such as arg3, or by the integer that it points to, as '*arg3'
    #[arg(long, value_name = "ARG", requires = "latency")]
    pub by: Option<Argument>,

    /// With --pid: count the calls in the --library objects while attached
    #[arg(long, requires_all = ["pid", "library"], conflicts_with_all = ["no_count", "command"])]
    pub count: bool,

    /// Measure what finding, relocating and initialising each library costs, at the start and in dlopen
    #[arg(long, conflicts_with_all = ["pid", "instructions", "latency"])]
    pub startup: bool,

    /// Sample wall-clock time: also threads that sleep or wait for I/O or a lock
    #[arg(long)]
    pub wall: bool,

    /// Native frames only: do not read the stacks of Python and R
    #[arg(long)]
    pub no_scripts: bool,

    /// Have CPython 3.12 or later write a perf map, which names its functions with --sampler perf too
    #[arg(long, conflicts_with = "pid")]
    pub python: bool,

    /// How samples are taken
    #[arg(long, default_value = "auto")]
    pub sampler: SamplerChoice,

    /// Samples per second (default: 1000 with perf, else 250)
    #[arg(long, value_name = "HZ", value_parser = value_parser!(u32).range(FREQUENCIES))]
    pub frequency: Option<u32>,

    /// Attach to this process, until it exits or you press Ctrl-C
    #[arg(long, conflicts_with = "command", value_parser = value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: Option<u32>,

    /// With --pid: stop after this long
    #[arg(long, value_name = "SECONDS", conflicts_with = "command", value_parser = seconds)]
    pub duration: Option<Duration>,

    /// The recording folder; an earlier recording there moves to DIR.old
    #[arg(short, long, value_name = "DIR", default_value = DEFAULT_RECORDING, value_hint = ValueHint::DirPath)]
    pub output: PathBuf,

    /// The command to run
    #[arg(required_unless_present = "pid", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum SamplerChoice {
    /// perf if it is permitted and the run needs neither --wall nor script frames; else portable
    Auto,
    /// The kernel, by perf_event_open
    Perf,
    /// soprof itself, by ptrace; it needs no privileges
    Portable,
}

#[derive(Args)]
pub struct RecordArgs {
    /// The library to profile: a soname, a path, or a short name such as `z` (default: the
    /// program's only library outside the system folders)
    #[arg(long, value_name = "LIB")]
    pub library: Vec<OsString>,

    /// For a plugin without a soname: the exact string that the program gives to dlopen
    #[arg(long, value_name = "NAME", conflicts_with = "stacks")]
    pub loaded_as: Option<OsString>,

    /// Sample stacks in all libraries, instead of counting calls in one
    #[arg(long)]
    pub stacks: bool,

    /// Samples per second of CPU time (default: 1000, or 250 where perf is forbidden)
    #[arg(long, value_name = "HZ", requires = "stacks", value_parser = value_parser!(u32).range(FREQUENCIES))]
    pub frequency: Option<u32>,

    /// The recording folder; an earlier recording there moves to DIR.old
    #[arg(short, long, value_name = "DIR", default_value = DEFAULT_RECORDING, value_hint = ValueHint::DirPath)]
    pub output: PathBuf,

    /// The command to run
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct AnnotateArgs {
    /// Also show instructions (x86-64, i386 and AArch64)
    #[arg(long)]
    pub asm: bool,

    /// Show the matching functions instead of the hottest
    #[arg(long, value_name = "REGEX")]
    pub function: Option<Regex>,

    #[command(flatten)]
    pub profile: ProfileArgs,
}

#[derive(Args)]
pub struct DiffArgs {
    /// The recording or report from before the change, or a folder of several runs
    pub old: PathBuf,

    /// The same from after the change; omit it if OLD is folded stacks with two counts per line
    pub new: Option<PathBuf>,

    /// Exit with 3 if total time, or the command's CPU time, grew by more than this, and beyond noise
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    pub fail_above: Option<f64>,

    /// Exit with 3 if the calls that `soprof run` counted grew by more than this, in all or to any one function
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    pub fail_above_calls: Option<f64>,

    /// Exit with 3 if the instructions that `soprof run --instructions` counted grew by more than this
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    pub fail_above_instructions: Option<f64>,

    /// Give inlined functions rows of their own
    #[arg(long)]
    pub inlines: bool,

    /// The output format (default: by the extension of -o, else text)
    #[arg(long)]
    pub format: Option<DiffFormat>,

    /// Write to this file, atomically
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    #[command(flatten)]
    pub selection: SelectionArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DiffFormat {
    Text,
    Json,
    /// A page with the table and a differential flame graph
    Html,
    /// The differential flame graph alone, as SVG
    Flamegraph,
}

#[derive(Clone, Copy, ValueEnum)]
enum NameStyle {
    /// Demangled, with parameters only where two rows would look alike
    Short,
    /// Demangled, with parameters
    Full,
    /// As in the symbol table
    Raw,
}

impl SelectionArgs {
    pub fn into_request(self) -> Request {
        let Self {
            event,
            library,
            focus,
            hide,
            thread,
            time,
            slower_than,
            top,
            debug_dir,
            sysroot,
            debuginfod,
        } = self;
        let narrowing = Narrowing {
            libraries: library,
            focus,
            hide,
            threads: thread,
            seconds: time,
            slower_than,
            top,
        };
        let options = Options { narrowing, ..Options::default() };
        Request { inputs: Vec::new(), debug_dirs: debug_dir, sysroot, debuginfod, event, options }
    }
}

impl ProfileArgs {
    pub fn into_request(self) -> Request {
        let Self { inputs, names, merge_clones, inlines, source_map, .. } = self;
        let names = names.map(|style| match style {
            NameStyle::Short => Names::Short,
            NameStyle::Full => Names::Full,
            NameStyle::Raw => Names::Raw,
        });
        let request = self.selection.into_request();
        let source_map = SourceMap(source_map);
        let options = Options { names, merge_clones, inlines, source_map, ..request.options };
        Request { inputs, options, ..request }
    }
}

fn folder_pair(text: &str) -> Result<(PathBuf, PathBuf), &'static str> {
    let (old, new) = text.split_once('=').ok_or("expected OLD=NEW")?;
    Ok((old.into(), new.into()))
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number
        .filter(|number| (0.0..f64::INFINITY).contains(number))
        .ok_or("expected a number such as 5 or 2.5")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.strip_suffix('s').unwrap_or(text).parse().ok();
    (number.and_then(|number| Duration::try_from_secs_f64(number).ok()))
        .ok_or("expected seconds, such as 10 or 0.5")
}

fn call_duration(text: &str) -> Result<Duration, String> {
    let units = [("us", 1e6), ("µs", 1e6), ("ms", 1e3), ("s", 1.0)];
    let number = units.into_iter().find_map(|(unit, scale)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? / scale)
    });
    let duration = number.and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration.filter(|duration| duration.as_micros() >= SLOW_MICROSECONDS.into()).ok_or(format!(
        "expected at least {SLOW_MICROSECONDS}us, with its unit, such as 200us, 2ms or 1.5s"
    ))
}

fn time_range(text: &str) -> Result<Range<f64>, &'static str> {
    let (from, to) = text.split_once("..").ok_or("expected FROM..TO, such as 1.5..3 or 10..")?;
    let end = |text: &str, open| match text {
        "" => Ok(open),
        _ => seconds(text).map(|time| time.as_secs_f64()),
    };
    let range = end(from, 0.0)?..end(to, f64::INFINITY)?;
    if range.is_empty() { Err("FROM must be less than TO") } else { Ok(range) }
}
