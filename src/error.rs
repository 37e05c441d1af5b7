//! The error that users see.

use std::fmt::Display;
use std::io;
use std::path::Path;

/// What went wrong, with which file, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    advice: Vec<String>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), advice: Vec::new() }
    }

    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::new(format!("{}: {cause}", path.display()))
    }

    /// A failure to `action` (such as "read") the file.
    pub(crate) fn io(action: &str, path: &Path, error: &io::Error) -> Self {
        use io::ErrorKind::*;
        let advice = match error.kind() {
            NotFound | NotADirectory | IsADirectory => "Check the path.",
            PermissionDenied | ReadOnlyFilesystem => "Check the permissions, or use another path.",
            StorageFull | QuotaExceeded => "Free some space, or write to another disk with -o.",
            OutOfMemory => {
                "Raise the memory limit (ulimit -v), or give the file uncompressed and by name."
            }
            FileTooLarge if action == "write" => "Raise the limit on file size (ulimit -f).",
            FileTooLarge => "If it is a real profile, give it uncompressed and by name.",
            _ => "Check that the file is whole and its disk is sound, then try again.",
        };
        Self::file(path, format_args!("cannot {action}: {}", without_number(error))).advise(advice)
    }

    /// Adds a line to the way out.
    pub(crate) fn advise(mut self, line: impl Into<String>) -> Self {
        self.advice.push(line.into());
        self
    }

    pub(crate) fn advise_all(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.advice.extend(lines);
        self
    }

    /// The way out, as lines of text.
    pub fn advice(&self) -> &[String] {
        &self.advice
    }
}

/// The text of a system error without Rust's "(os error 2)".
pub fn without_number(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}
