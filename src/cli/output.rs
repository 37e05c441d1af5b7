//! Where a report goes: standard output or a file.

use std::env;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::bytes::Bytes;
use crate::error::{Error, Result};
use crate::input::{self, folder};
use crate::{atomic, elf, report};

pub fn colour_is_allowed() -> bool {
    env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// That of the terminal behind `stream`, unless `COLUMNS` says otherwise.
pub fn screen_width(stream: impl AsFd) -> usize {
    let wished = env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
    let found = || terminal_size::terminal_size_of(stream).map(|(width, _)| width.0.into());
    wished.or_else(found).unwrap_or(report::views::Screen::default().width).clamp(50, 1000)
}

pub struct Output {
    path: Option<PathBuf>,
}

impl Output {
    pub fn new(path: Option<PathBuf>, inputs: &[PathBuf]) -> Result<Self> {
        let output = Self { path: path.filter(|path| path != Path::new("-")) };
        output.spare(inputs).map(|()| output)
    }

    /// Refuses a path that would destroy an input.
    pub fn spare(&self, inputs: &[PathBuf]) -> Result<()> {
        match self.path.as_ref().filter(|path| path.is_file() && is_input(path, inputs)) {
            Some(path) => Err(Error::file(
                path,
                "this is an input or a recording's data, and soprof never overwrites those",
            )
            .advise("Give -o another name.")),
            None => Ok(()),
        }
    }

    /// Refuses a name that promises a format which the command does not have.
    pub fn only(self, formats: &[report::Format]) -> Result<Self> {
        let is_other = |path: &&PathBuf| {
            report::Format::of_path(path).is_some_and(|format| !formats.contains(&format))
        };
        match self.path.as_ref().filter(is_other) {
            Some(path) => Err(Error::file(
                path,
                "this command cannot write the format that the name suggests",
            )
            .advise(match formats {
                [_] => "Give -o a name that ends in .txt.",
                _ => "Give -o a name that ends in .txt, .json, .html or .svg.",
            })),
            None => Ok(self),
        }
    }

    pub fn is_terminal(&self) -> bool {
        match &self.path {
            None => io::stdout().is_terminal(),
            Some(path) => {
                ["/dev/stdout", "/dev/tty"].iter().any(|name| path == Path::new(name))
                    && io::stdout().is_terminal()
            }
        }
    }

    pub fn has_colour(&self) -> bool {
        self.is_terminal() && colour_is_allowed()
    }

    /// Returns false if the reader closed the pipe, which ends the program quietly.
    pub fn write(&self, report: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
        super::signals::fail_on_file_size_limit();
        let mut is_read = true;
        let write = |file: &mut File| match report(file) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                is_read = false;
                Ok(())
            }
            result => result,
        };
        match &self.path {
            Some(path) => atomic::write(path, write)?,
            // As a plain file, because the writers buffer and `Stdout` would search for newlines.
            None => (io::stdout().as_fd().try_clone_to_owned())
                .and_then(|stdout| write(&mut stdout.into()))
                .map_err(|error| Error::io("write", Path::new("standard output"), &error))?,
        }
        Ok(is_read)
    }
}

/// Whether writing `path` would overwrite an input. Inputs that the user did not name are recognised by
/// their content.
fn is_input(path: &Path, inputs: &[PathBuf]) -> bool {
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    let is_data = |bytes: Bytes| {
        elf::is_elf(&bytes)
            || input::recognise(&bytes).is_some_and(|reader| !reader.kind.may_be_report())
    };
    inputs.iter().any(|input| identity(input) == identity(path))
        || Bytes::map(path).is_ok_and(is_data)
        || folder::owns(path)
}
