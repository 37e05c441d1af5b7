//! Writes a file so that it is either whole or as it was before.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{Error, Result};

pub fn write(path: &Path, content: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    replace(path, content).map_err(|error| Error::io("write", path, &error))
}

pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, |file| file.write_all(bytes))
}

fn replace(path: &Path, content: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let existing = path.metadata().ok();
    // A device, a pipe or an open descriptor is there to be written to, not replaced.
    let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
        .iter()
        .any(|p| path.starts_with(p) && path.is_symlink());
    if is_descriptor || existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return content(&mut File::options().append(true).open(path)?);
    }
    // A symlink stays, and what it points to is replaced.
    let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let mut draft = tempfile::Builder::new()
        .prefix(".soprof-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(target.with_file_name(""))
        // Its message would name the draft, which means nothing to the user.
        .map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::new(error.kind(), "there is no such folder"),
            kind => kind.into(),
        })?;
    if let Some(existing) = existing {
        draft.as_file().set_permissions(existing.permissions())?;
    }
    content(draft.as_file_mut())?;
    draft.as_file().sync_data()?;
    draft.persist(&target).map(drop).map_err(|failure| failure.error)
}
