//! One reader for each format. Files are known by their content, never by their name.

pub mod calls;
pub mod folder;
mod gmon;
mod gperftools;
mod histogram;
mod ld_profile;
mod report;
pub mod stacks;

use std::fs::File;
use std::io;
use std::path::Path;

use flate2::read::MultiGzDecoder;
pub use gperftools::summary as gperftools_summary;

use crate::bytes::Bytes;
use crate::error::{Error, Result};
use crate::model::{Profile, Recording};

const GZIP: &[u8] = b"\x1f\x8b";

/// Every format, in the order that they are tried.
const READERS: [Reader; 5] = [
    Reader {
        kind: InputKind::OfLibrary,
        recognise: ld_profile::recognise,
        read: |bytes| ld_profile::read(bytes).map(Input::Recording),
    },
    Reader {
        kind: InputKind::OfProgram,
        recognise: gmon::recognise,
        read: |bytes| gmon::read(bytes).map(Input::Recording),
    },
    Reader {
        kind: InputKind::NamesItsObjects,
        recognise: gperftools::recognise,
        read: |bytes| gperftools::read(bytes).map(Input::Recording),
    },
    Reader {
        kind: InputKind::SavedReport,
        recognise: report::recognise,
        read: |bytes| report::read(bytes).map(Input::SavedReport),
    },
    Reader { kind: InputKind::Refused, recognise: gmon::is_bsd, read: |_| Err(InputError::Bsd) },
];

#[derive(Clone, Copy)]
pub struct Reader {
    pub kind: InputKind,
    /// It may be given only the first 4 KiB.
    recognise: fn(&[u8]) -> bool,
    pub read: fn(&Bytes) -> std::result::Result<Input, InputError>,
}

/// What can be said of a format before a file is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    /// The library must be given or found.
    OfLibrary,
    /// The program must be given or found.
    OfProgram,
    NamesItsObjects,
    SavedReport,
    /// Known only well enough to say what it is.
    Refused,
}

#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Input {
    Recording(Recording),
    SavedReport(Profile),
}

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("{0} is cut short: it ends within {1}")]
    Cut(&'static str, &'static str),
    #[error("{0} is damaged: {1}")]
    Damaged(&'static str, String),
    #[error("this is a gmon.out in the BSD layout, which soprof does not read")]
    Bsd,
    #[error("it has format version {0}, which is newer than this soprof")]
    Newer(u64),
}

impl InputError {
    pub fn at(self, path: &Path) -> Error {
        let advice = match self {
            Self::Cut(..) => "Copy the whole file again, or record again with room on the disk.",
            Self::Damaged(..) => "Copy or make the file again.",
            Self::Bsd => {
                "Convert it with `gprof -s PROGRAM FILE` on its own system, and give gmon.sum."
            }
            Self::Newer(_) => "Upgrade soprof.",
        };
        Error::file(path, self).advise(advice)
    }
}

/// Opens a file, a pipe, or standard input for `-`, and takes off any gzip.
/// A stream is read no further than its start if `is_other_input` and [`recognise`] reject that.
pub fn open(path: &Path, is_other_input: fn(&[u8]) -> bool) -> Result<Bytes> {
    let wanted = |start: &[u8]| recognise(start).is_some() || is_other_input(start);
    let wanted_or_gzip = |start: &[u8]| wanted(start) || start.starts_with(GZIP);
    let bytes = if path == Path::new("-") {
        Bytes::read(io::stdin().lock(), wanted_or_gzip)
    } else if path.is_file() {
        Bytes::map(path)
    } else {
        File::open(path).and_then(|stream| Bytes::read(stream, wanted_or_gzip))
    };
    let bytes = bytes.map_err(|error| Error::io("read", path, &error))?;
    if !bytes.starts_with(GZIP) {
        return Ok(bytes);
    }
    Bytes::read(MultiGzDecoder::new(&bytes[..]), wanted)
        .map_err(|error| Error::io("unzip", path, &error))
}

pub fn recognise(bytes: &[u8]) -> Option<Reader> {
    READERS.into_iter().find(|reader| (reader.recognise)(bytes))
}
