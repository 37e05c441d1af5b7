//! `/tmp/perf-PID.map`, in which a runtime names the code that it makes. Anyone can write to `/tmp`,
//! and process IDs come round again, so a map must be shown to be the process's own.

use std::fs::OpenOptions;
use std::io::{Read, Seek, SeekFrom};
use std::ops::RangeInclusive;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::libc;
use serde::{Deserialize, Serialize};

use crate::error::without_number;
use crate::model::Finding;

const MAX_BYTES: u64 = 256 << 20;
/// File times come from a clock that lags by up to a tick.
const TICK: Duration = Duration::from_millis(30);

/// What is known of the process.
pub struct Writer {
    pub user: u32,
    pub life: RangeInclusive<SystemTime>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Distrusted {
    pub path: String,
    pub reason: String,
}

impl From<Distrusted> for Finding {
    fn from(Distrusted { path, reason }: Distrusted) -> Self {
        Self::DistrustedMap { path, reason }
    }
}

pub fn path_in(folder: &Path, pid: u32) -> PathBuf {
    folder.join(format!("perf-{pid}.map"))
}

/// The content from the byte `from` on. Without a `writer`, the user vouches for it.
pub fn read(
    path: &Path,
    from: u64,
    writer: impl FnOnce() -> Option<Writer>,
) -> Result<Vec<u8>, Distrusted> {
    let distrusted =
        |reason: &str| Distrusted { path: path.display().to_string(), reason: reason.into() };
    let unreadable = |error| distrusted(&format!("it cannot be read ({})", without_number(&error)));
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = match OpenOptions::new().read(true).custom_flags(flags).open(path) {
        Err(_) if path.symlink_metadata().is_err() => return Ok(Vec::new()),
        opened => opened.map_err(unreadable)?,
    };
    let found = file.metadata().map_err(unreadable)?;
    if !found.is_file() || found.len() > MAX_BYTES {
        return Err(distrusted("it is no regular file, or is over the limit of 256 MiB"));
    }
    if found.len() <= from {
        return Ok(Vec::new());
    }
    if let Some(Writer { user, life }) = writer() {
        if found.uid() != user {
            return Err(distrusted("it belongs to another user"));
        } else if found.modified().is_ok_and(|time| time + TICK < *life.start()) {
            return Err(distrusted("it is older than the process"));
        } else if found.created().is_ok_and(|time| time > *life.end()) {
            return Err(distrusted("it is younger than the recording"));
        }
    }
    let mut text = Vec::new();
    file.seek(SeekFrom::Start(from)).map_err(unreadable)?;
    file.take(MAX_BYTES).read_to_end(&mut text).map_err(unreadable)?;
    Ok(text)
}
