//! The command line: arguments, output, messages and exit statuses. Nothing else prints.

mod args;
mod commands;
mod compare;
mod console;
mod generate;
mod help;
mod output;
mod recording;
mod repeat;
mod signals;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

use args::{Cli, Command};
use console::Console;

/// Runs the `soprof` command.
pub fn main() -> ExitCode {
    let cli = Cli::parse_from(words());
    let console = Console::new(cli.verbose);
    signals::explain_shrinking_files();
    let outcome = match (cli.command, cli.generate) {
        (_, Some(folder)) => generate::write_all(&folder).map(|()| 0),
        (Some(Command::Run(args)), _) => recording::run(args, &console),
        (Some(Command::Record(args)), _) => recording::record(args, &console),
        (Some(Command::Annotate(args)), _) => commands::annotate(args, &console),
        (Some(Command::Diff(args)), _) => compare::diff(args, &console),
        (None, _) => commands::report(cli.report, &console),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        console.error(&error);
        1
    }))
}

/// A file called `run` is an input, unless `--` or `--pid` follows. No option may come before a
/// subcommand, so one that has no effect is put there.
fn words() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let is_of_run = |word: &OsString| word == "--" || word.as_encoded_bytes().starts_with(b"--pid");
    if words.get(1).is_some_and(|word| word == "run")
        && Path::new("run").exists()
        && !words.iter().any(is_of_run)
    {
        words.insert(1, "--brief".into());
    }
    words
}
