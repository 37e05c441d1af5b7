//! Makes the recording folder, moves an earlier one aside, and keeps copies of the user's objects.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::job::Job;
use crate::atomic;
use crate::bytes::Bytes;
use crate::elf::{ElfFile, is_system_path, linked_debug_file};
use crate::error::{Error, Result};
use crate::input::folder::{
    MANIFEST, Manifest, OBJECTS, ObjectEntry, RANK_PREFIX, Recorded, is_recording,
};
use crate::paths::file_name;

pub const STACKS: &str = "stacks.gz";
/// ld.so's working folder. It is gone once the command has ended.
pub const SCRATCH: &str = "ld.so";
/// Each attempt ends with some rank having made progress, so few are ever needed.
const MOST_ATTEMPTS: usize = 1000;

pub struct Folder {
    top: PathBuf,
    /// Where this process's data goes: the top folder, or its rank's.
    pub part: PathBuf,
    /// Both stay open, so that they can be reached even after a later recording has moved them.
    open_top: File,
    open_part: File,
    moved_earlier: bool,
    /// Where files went that the user had put into the oldest recording.
    pub kept: Option<PathBuf>,
}

impl Folder {
    pub fn create(path: &Path, job: Option<&Job>) -> Result<Self> {
        // A symlink to a scratch disk stays, and what it points to is replaced.
        let top: PathBuf = if path.is_symlink() {
            path.canonicalize().unwrap_or(path.into())
        } else {
            path.components().collect()
        };
        if top.file_name().is_none() {
            return Err(Error::file(path, "a recording needs a folder of its own")
                .advise("Give -o a new name."));
        }
        let part = job.map_or(top.clone(), |job| top.join(format!("{RANK_PREFIX}{}", job.rank)));
        let failure = |error: io::Error| Error::io("create", &top, &error);
        let (mut moved_earlier, mut kept) = (false, None);
        for _ in 0..MOST_ATTEMPTS {
            if !publish(&top, job).map_err(failure)? {
                let Some(_lock) = lock(&top)? else { continue };
                let is_ours = job.is_some_and(|job| {
                    Manifest::read(&top).is_ok_and(|found| found.job() == Some(&job.id))
                });
                // A rank that finds its own part there is running for the second time in its job.
                if !is_ours || part.exists() {
                    kept = move_aside(&top)?.or(kept);
                    moved_earlier = true;
                    continue;
                }
            }
            fs::create_dir_all(&part).map_err(failure)?;
            let (open_top, open_part) =
                (File::open(&top).map_err(failure)?, File::open(&part).map_err(failure)?);
            return Ok(Self { top, part, open_top, open_part, moved_earlier, kept });
        }
        Err(Error::file(&top, "other recordings keep replacing this folder")
            .advise("Give each its own -o."))
    }

    /// Where a file of this part is now.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        current_path(&self.open_part, &self.part).join(name)
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> Result<()> {
        atomic::write(&self.path(MANIFEST), |file| write_manifest(file, manifest))
    }

    /// Describes an object, and copies it unless the system keeps it and a build ID can prove that.
    pub fn keep(&self, path: &Path, file: &ElfFile) -> Result<ObjectEntry> {
        let build_id = file.build_id();
        let mut entry = ObjectEntry {
            path: path.display().to_string(),
            build_id: build_id.clone(),
            copy: None,
            modified: path.metadata().and_then(|file| file.modified()).ok(),
        };
        if build_id.is_some() && is_system_path(path) {
            return Ok(entry);
        }
        let folder = Path::new(OBJECTS)
            .join(build_id.unwrap_or_else(|| format!("crc-{:08x}", crc32fast::hash(file.bytes))));
        let copy = folder.join(&*file_name(path));
        self.copy(file.bytes, &copy)?;
        if let Some(debug) = linked_debug_file(file, path)
            && let Ok(bytes) = Bytes::map(&debug)
        {
            self.copy(&bytes, &folder.join(".debug").join(&*file_name(&debug)))?;
        }
        entry.copy = Some(copy.display().to_string());
        Ok(entry)
    }

    fn copy(&self, bytes: &[u8], name: &Path) -> Result<()> {
        let copy = current_path(&self.open_top, &self.top).join(name);
        if copy.exists() {
            return Ok(());
        }
        fs::create_dir_all(copy.with_file_name(""))
            .map_err(|error| Error::io("create", &copy, &error))?;
        atomic::write_bytes(&copy, bytes)
    }

    /// Removes this part. If that was all, the earlier recording moves back.
    pub fn abandon(self) {
        let _ = fs::remove_dir_all(current_path(&self.open_part, &self.part));
        if self.moved_earlier && self.part == self.top {
            let _ = fs::rename(old_path(&self.top), &self.top);
        }
    }
}

fn current_path(open: &File, original: &Path) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{}", open.as_raw_fd()))
        .unwrap_or_else(|_| original.to_owned())
}

fn old_path(top: &Path) -> PathBuf {
    let mut name = top.as_os_str().to_owned();
    name.push(".old");
    name.into()
}

fn write_manifest(file: &mut File, manifest: &Manifest) -> io::Result<()> {
    file.write_all(&[serde_json::to_vec_pretty(manifest)?, b"\n".into()].concat())
}

/// Puts a new recording at `top` in one step, unless something is there. An empty folder is
/// nothing. So ranks can race, and none sees a folder without its manifest.
fn publish(top: &Path, job: Option<&Job>) -> io::Result<bool> {
    let parent = std::path::absolute(top)?.with_file_name("");
    fs::create_dir_all(&parent)?;
    let permissions = fs::Permissions::from_mode(0o777);
    let draft =
        tempfile::Builder::new().prefix(".soprof-").permissions(permissions).tempdir_in(parent);
    let draft = draft.map_err(|error| io::Error::from(error.kind()))?;
    let recorded = Recorded::Ranks { job: job.map(|job| job.id.clone()).unwrap_or_default() };
    write_manifest(
        &mut File::create(draft.path().join(MANIFEST))?,
        &Manifest::new(recorded, Vec::new()),
    )?;
    match fs::rename(draft.path(), top) {
        Ok(()) => {
            let _ = draft.keep();
            Ok(true)
        }
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists | ErrorKind::NotADirectory
            ) =>
        {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

/// Locks the recording at `top` against other ranks. `None` if one of them has moved it meanwhile.
fn lock(top: &Path) -> Result<Option<File>> {
    let path = top.join(MANIFEST);
    let inode = |path: &Path| path.symlink_metadata().map(|file| file.ino()).ok();
    let before = inode(top);
    let opened = is_recording(top).then(|| File::options().write(true).open(&path));
    let manifest = match opened {
        Some(Ok(manifest)) => manifest,
        _ if before.is_none() || inode(top) != before => return Ok(None),
        Some(Err(error)) => return Err(Error::io("replace", top, &error)),
        None => return Err(not_a_recording(top)),
    };
    // Some cluster file systems have no locks. Going on is better than not recording at all.
    let _ = manifest.lock();
    Ok((manifest.metadata().map(|file| file.ino()).ok() == inode(&path)).then_some(manifest))
}

/// Returns where the user's own files from the oldest recording went, if it had any.
fn move_aside(top: &Path) -> Result<Option<PathBuf>> {
    let old = old_path(top);
    let mut kept = None;
    if old.symlink_metadata().is_ok() && fs::remove_dir(&old).is_err() {
        if !is_recording(&old) {
            return Err(not_a_recording(&old));
        }
        kept = discard(&old).map_err(|error| Error::io("replace", &old, &error))?;
    }
    fs::rename(top, &old).map(|()| kept).map_err(|error| Error::io("move", top, &error))
}

/// Removes what soprof wrote. If anything else is left, the folder gets a free name.
fn discard(recording: &Path) -> io::Result<Option<PathBuf>> {
    if recording.is_symlink() {
        return fs::remove_file(recording).map(|()| None);
    }
    for entry in fs::read_dir(recording)? {
        let path = entry?.path();
        let name = file_name(&path);
        let is_ours = [MANIFEST, OBJECTS, STACKS, SCRATCH].contains(&&*name)
            || name.starts_with(RANK_PREFIX) && path.is_dir()
            || name.starts_with(".soprof-")
            || name.ends_with(".profile");
        if is_ours {
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
        }
    }
    if fs::remove_dir(recording).is_ok() {
        return Ok(None);
    }
    let mut names = (1..).map(|number| recording.with_extension(format!("kept-{number}")));
    let free = names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
    fs::rename(recording, &free).map(|()| Some(free))
}

fn not_a_recording(path: &Path) -> Error {
    Error::file(path, "this exists and is not a recording, so soprof will not touch it")
        .advise("Move it away, or record elsewhere with -o DIR.")
}
