//! The command line: arguments, output, messages and exit statuses. Nothing else prints.

mod args;
mod commands;
mod console;
mod generate;
mod output;
mod signals;

use std::process::ExitCode;

use clap::Parser;

use args::{Cli, Command};
use console::Console;

/// Runs the `soprof` command.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let console = Console::new(cli.verbose);
    signals::explain_shrinking_files();
    let outcome = match (cli.command, cli.generate) {
        (_, Some(folder)) => generate::write_all(&folder).map(|()| 0),
        (Some(Command::Record(args)), _) => commands::record(args, &console),
        (Some(Command::Annotate(args)), _) => commands::annotate(args, &console),
        (Some(Command::Diff(args)), _) => commands::diff(args, &console),
        (None, _) => commands::report(cli.report, &console),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        console.error(&error);
        1
    }))
}
