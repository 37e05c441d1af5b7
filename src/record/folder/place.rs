//! Finds a recording its place among earlier and concurrent ones, without ever losing one.
//!
//! A recording in progress is never moved: a newcomer goes to `DIR.2`. A finished one moves to
//! `DIR.old`, and the one from there to `DIR.kept-N`. That is deleted only after the new recording
//! has succeeded, and only if it is plainly an earlier run of the same thing.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::job::{self, Job};
use super::live::{self, LIVE, LiveMark};
use crate::error::{Error, Result};
use crate::input::folder::{MANIFEST, Manifest, OBJECTS, RANK_PREFIX, Recorded, is_recording};
use crate::paths::file_name;

pub const CALLS: &str = "calls.gz";
pub const INSTRUCTIONS: &str = "instructions.gz";
pub const LATENCY: &str = "latency.json";
pub const STACKS: &str = "stacks.gz";
/// ld.so's working folder. It is gone once the command has ended.
pub const SCRATCH: &str = "ld.so";
/// Each attempt ends with some rank having made progress, so few are ever needed.
const MAX_ATTEMPTS: usize = 1000;

pub struct Place {
    /// The folder that was asked for.
    wanted: PathBuf,
    pub top: PathBuf,
    /// Where this process's data goes: the top folder, or its rank's.
    pub part: PathBuf,
    pub origin: String,
    pub live: LiveMark,
    displaced: Displaced,
}

#[derive(Default)]
struct Displaced {
    /// Whether a recording was moved to `DIR.old`.
    previous: bool,
    /// Where the one from `DIR.old` went.
    oldest: Option<PathBuf>,
    oldest_is_superseded: bool,
}

impl Place {
    pub fn claim(path: &Path, job: Option<&Job>) -> Result<Self> {
        // A symlink to a scratch disk stays, and what it points to is replaced.
        let wanted = match path.is_symlink() {
            true => path.canonicalize().unwrap_or(path.into()),
            false => path.components().collect(),
        };
        if wanted.file_name().is_none() {
            return Err(Error::file(path, "a recording needs a folder of its own")
                .advise("Give -o a new name."));
        }
        let claimant = Claimant { job, origin: origin(job) };
        let mut displaced = Displaced::default();
        for _ in 0..MAX_ATTEMPTS {
            if let Some((top, live)) = claimant.attempt(&wanted, &mut displaced)? {
                let part = claimant.part_of(&top);
                return Ok(Self { wanted, top, part, origin: claimant.origin, live, displaced });
            }
        }
        Err(Error::file(&wanted, "other recordings keep replacing this folder")
            .advise("Give each its own -o."))
    }

    /// The recording has succeeded. Returns what the user should hear.
    pub fn settle(self) -> Vec<String> {
        drop(self.live);
        let mut remarks = Vec::new();
        if self.top != self.wanted {
            let (wanted, top) = (self.wanted.display(), self.top.display());
            remarks
                .push(format!("Another recording was in progress in {wanted}, so this is {top}."));
        }
        let Some(oldest) = self.displaced.oldest else { return remarks };
        let name = oldest.display();
        if !self.displaced.oldest_is_superseded {
            remarks.push(format!(
                "The oldest recording may be another job's or host's, so it is kept as {name}."
            ));
        } else if discard(&oldest).is_err() {
            remarks.push(format!("Your own files from the oldest recording are now in {name}."));
        }
        remarks
    }

    /// Removes this part. If that was all, the earlier recordings move back.
    pub fn abandon(self) {
        let _lock = lock(&self.top);
        let _ = fs::remove_dir_all(&self.part);
        if self.part != self.top && ranks(&self.top).next().is_none() {
            let _ = discard(&self.top);
        }
        // Another rank may have done the moving.
        let old = suffixed(&self.wanted, "old");
        let was_moved = self.displaced.previous || self.part != self.top;
        if was_moved
            && self.top == self.wanted
            && fs::rename(&old, &self.wanted).is_ok()
            && let Some(oldest) = &self.displaced.oldest
        {
            let _ = fs::rename(oldest, old);
        }
    }
}

/// What successive runs by one user in one place have in common. A job's ranks differ in host.
fn origin(job: Option<&Job>) -> String {
    let host = if job.is_some() { String::new() } else { live::host() };
    format!("{host}/{}", job::batch())
}

struct Claimant<'j> {
    job: Option<&'j Job>,
    origin: String,
}

impl Claimant<'_> {
    fn part_of(&self, top: &Path) -> PathBuf {
        self.job.map_or(top.into(), |job| top.join(format!("{RANK_PREFIX}{}", job.rank)))
    }

    /// `None` if something had to be moved first, by us or by another.
    fn attempt(
        &self,
        wanted: &Path,
        displaced: &mut Displaced,
    ) -> Result<Option<(PathBuf, LiveMark)>> {
        let publish = |top: PathBuf| match self.publish(&top) {
            Ok(live) => Ok(live.map(|live| (top, live))),
            Err(error) => Err(Error::io("create", &top, &error)),
        };
        if let Some(claimed) = publish(wanted.into())? {
            return Ok(Some(claimed));
        }
        let Some(_lock) = lock(wanted)? else { return Ok(None) };
        let others = (2..).map(|number| suffixed(wanted, number.to_string()));
        let mut tops = [wanted.to_owned()].into_iter().chain(others);
        let top = tops.find(|top| self.can_join(top) || top.symlink_metadata().is_err());
        let top = top.unwrap_or_default();
        if top.exists() {
            let part = self.part_of(&top);
            let live = fs::create_dir(&part).and_then(|()| LiveMark::new(&part));
            return Ok(Some((top, live.map_err(|error| Error::io("create", &part, &error))?)));
        }
        if ranks(wanted).chain([wanted.into()]).any(|part| live::is_live(&part)) {
            return publish(top);
        }
        *displaced = self.move_aside(wanted)?;
        Ok(None)
    }

    /// A rank that finds its own part there is running for the second time in its job.
    fn can_join(&self, top: &Path) -> bool {
        let is_ours =
            |job: &Job| Manifest::read(top).is_ok_and(|found| found.job() == Some(&job.id));
        self.job.is_some_and(is_ours) && !self.part_of(top).exists()
    }

    /// Puts a new recording at `top` in one step, unless something is there. An empty folder is
    /// nothing. So ranks can race, and none sees a folder without its manifest and its mark.
    fn publish(&self, top: &Path) -> io::Result<Option<LiveMark>> {
        let parent = std::path::absolute(top)?.with_file_name("");
        fs::create_dir_all(&parent)?;
        let permissions = fs::Permissions::from_mode(0o777);
        let draft =
            tempfile::Builder::new().prefix(".soprof-").permissions(permissions).tempdir_in(parent);
        let draft = draft.map_err(|error| io::Error::from(error.kind()))?;
        let job = self.job.map(|job| job.id.clone()).unwrap_or_default();
        let mut manifest = Manifest::new(Recorded::Ranks { job }, Vec::new());
        manifest.origin = Some(self.origin.clone());
        File::create(draft.path().join(MANIFEST))?.write_all(&manifest.to_bytes())?;
        fs::create_dir_all(self.part_of(draft.path()))?;
        let mut live = LiveMark::new(&self.part_of(draft.path()))?;
        match fs::rename(draft.path(), top) {
            Ok(()) => {
                let _ = draft.keep();
                live.moved_to(&self.part_of(top));
                Ok(Some(live))
            }
            Err(error) => match error.kind() {
                ErrorKind::DirectoryNotEmpty
                | ErrorKind::AlreadyExists
                | ErrorKind::NotADirectory => Ok(None),
                _ => Err(error),
            },
        }
    }

    fn move_aside(&self, top: &Path) -> Result<Displaced> {
        let old = suffixed(top, "old");
        let mut displaced = Displaced { previous: true, ..Displaced::default() };
        if old.symlink_metadata().is_ok() && fs::remove_dir(&old).is_err() {
            if !is_recording(&old) {
                return Err(not_a_recording(&old));
            }
            // Where recordings have overlapped, they may all be parts of one thing.
            displaced.oldest_is_superseded =
                self.repeats(top) && self.repeats(&old) && !suffixed(top, "2").exists();
            let mut names = (1..).map(|number| suffixed(top, format!("kept-{number}")));
            let free = names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
            fs::rename(&old, &free).map_err(|error| Error::io("move", &old, &error))?;
            displaced.oldest = Some(free);
        }
        fs::rename(top, &old).map_err(|error| Error::io("move", top, &error))?;
        Ok(displaced)
    }

    /// Whether `earlier` is from the same place and holds the very part that we are about to
    /// record. No launch has a rank twice, so it cannot be a piece of this one.
    fn repeats(&self, earlier: &Path) -> bool {
        Manifest::read(earlier).is_ok_and(|manifest| {
            let has_our_part = match self.job {
                Some(_) => self.part_of(earlier).exists(),
                None => manifest.job().is_none(),
            };
            has_our_part && manifest.origin.is_none_or(|origin| origin == self.origin)
        })
    }
}

fn suffixed(path: &Path, suffix: impl AsRef<OsStr>) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".");
    name.push(suffix);
    name.into()
}

fn ranks(top: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(top).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.filter(|path| file_name(path).starts_with(RANK_PREFIX) && path.is_dir())
}

/// Locks the recording at `top` against newcomers. `None` if one of them has moved it meanwhile.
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

/// Removes what soprof wrote, and fails if anything else is left. It is moved out of sight first,
/// so that no newcomer meets half a recording.
fn discard(recording: &Path) -> io::Result<()> {
    if recording.is_symlink() {
        return fs::remove_file(recording);
    }
    let parent = std::path::absolute(recording)?.with_file_name("");
    let hidden = tempfile::Builder::new().prefix(".soprof-").tempdir_in(parent)?.keep();
    fs::rename(recording, &hidden)?;
    let removed = remove_ours(&hidden);
    if removed.is_err() {
        fs::rename(&hidden, recording)?;
    }
    removed
}

fn remove_ours(recording: &Path) -> io::Result<()> {
    for entry in fs::read_dir(recording)? {
        let path = entry?.path();
        let name = file_name(&path);
        let is_ours = [MANIFEST, OBJECTS, STACKS, CALLS, INSTRUCTIONS, LATENCY, SCRATCH, LIVE]
            .contains(&&*name)
            || name.starts_with(RANK_PREFIX) && path.is_dir()
            || name.starts_with(".soprof-")
            || name.ends_with(".profile");
        if is_ours {
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
        }
    }
    fs::remove_dir(recording)
}

fn not_a_recording(path: &Path) -> Error {
    Error::file(path, "this exists and is not a recording, so soprof will not touch it")
        .advise("Move it away, or record elsewhere with -o DIR.")
}
