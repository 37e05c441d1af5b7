//! Plain `soprof record`: ld.so's own profiler, with each of its silent failures given a voice.

use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};

use nix::sys::signal::Signal;

use super::Run;
use super::child::Program;
use super::folder::{Folder, SCRATCH};
use super::library::{Library, USE_STACKS, is_same_file};
use super::loader_log::{self, LOG_PREFIX, Loaded};
use crate::bytes::Bytes;
use crate::elf::{ElfFile, under};
use crate::error::{Error, Result};
use crate::escape::shell_word;
use crate::input::folder::{Manifest, ObjectEntry, Recorded};
use crate::paths::file_name;

const MOST_LISTED: usize = 40;

pub fn run(program: &Program, library: &Library, folder: &Folder) -> Result<Run> {
    let (output, data) = output_paths(Path::new(&library.name));
    for needed in [&output, &data.with_file_name("")].map(|name| folder.path(name)) {
        fs::create_dir_all(&needed).map_err(|error| Error::io("create", &needed, &error))?;
    }
    let data = without_climbs(&data);
    // Written first, so that the recording can be read even if soprof itself is killed.
    let mut manifest = Manifest::new(
        Recorded::LdProfile { data: data.display().to_string() },
        program.command_line(),
    );
    manifest.objects.extend(library.path.as_deref().map(|path| keep(folder, path)).transpose()?);
    folder.write_manifest(&manifest)?;

    let whole =
        |name: &Path| std::path::absolute(folder.path(name)).unwrap_or_default().into_os_string();
    let mut child = program.start(&[
        ("LD_PROFILE", library.name.clone()),
        ("LD_PROFILE_OUTPUT", whole(&output)),
        ("LD_DEBUG", "files".into()),
        ("LD_DEBUG_OUTPUT", whole(&Path::new(SCRATCH).join(LOG_PREFIX))),
    ])?;
    let ended = loop {
        if let Some(ended) = child.wait_briefly([].into_iter()) {
            break ended;
        }
    };
    manifest.cpu = ended.cpu;
    let mut remarks = Vec::from_iter(explain_death(ended.status));
    let saved = save(manifest, library, folder, &data, &mut remarks);
    Ok(Run { status: ended.status, saved, remarks })
}

/// ld.so appends the name, path and all, to its output folder. Returns a folder deep enough for
/// any `..` to stay inside the recording, and the file that ld.so will then write.
fn output_paths(name: &Path) -> (PathBuf, PathBuf) {
    let climbs = name.components().filter(|&part| part == Component::ParentDir).count();
    let output: PathBuf =
        [SCRATCH].into_iter().chain(std::iter::repeat_n("data", 1 + climbs)).collect();
    let mut data = OsString::from(under(&output, name));
    data.push(".profile");
    (output, data.into())
}

fn without_climbs(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::ParentDir => {
                plain.pop();
            }
            part => plain.push(part),
        }
        plain
    })
}

fn keep(folder: &Folder, path: &Path) -> Result<ObjectEntry> {
    let real = path.canonicalize().map_err(|error| Error::io("read", path, &error))?;
    // Under the name that it was loaded by, which users know better than `libz.so.1.2.13`.
    let path = real.with_file_name(path.file_name().unwrap_or_default());
    let path = if is_same_file(&path, &real) { path } else { real };
    let bytes = Bytes::map(&path).map_err(|error| Error::io("read", &path, &error))?;
    folder.keep(&path, &ElfFile::parse(&bytes).map_err(|error| error.at(&path))?)
}

fn save(
    mut manifest: Manifest,
    library: &Library,
    folder: &Folder,
    data: &Path,
    remarks: &mut Vec<String>,
) -> Result<()> {
    let loaded = loader_log::read(&folder.path(SCRATCH));
    if !folder.path(data).metadata().is_ok_and(|file| file.len() > 0) {
        return Err(nothing_recorded(library, &loaded));
    }
    settle_library(&mut manifest, library, &loaded, folder, data, remarks)?;
    let name = file_name(data).into_owned();
    fs::rename(folder.path(data), folder.path(&name))
        .map_err(|error| Error::io("move", &folder.path(data), &error))?;
    manifest.recorded = Recorded::LdProfile { data: name };
    folder.write_manifest(&manifest)?;
    let _ = fs::remove_dir_all(folder.path(SCRATCH));
    Ok(())
}

/// A wrapper script or a run path can make ld.so pick another file than the one foreseen, and the
/// command can rebuild it.
fn settle_library(
    manifest: &mut Manifest,
    library: &Library,
    loaded: &[Loaded],
    folder: &Folder,
    data: &Path,
    remarks: &mut Vec<String>,
) -> Result<()> {
    let paths = loaded.iter().flat_map(|other| &other.paths);
    let builds = paths.filter(|path| answers_to(path, library)).map(|path| keep(folder, path));
    let mut builds = builds.collect::<Result<Vec<_>>>()?;
    let is_same = |a: &ObjectEntry, b: &ObjectEntry| {
        a.build_id == b.build_id && (a.build_id.is_some() || a.copy == b.copy)
    };
    let first_load = folder.path(data).metadata().and_then(|file| file.created()).ok();
    let foreseen = manifest.objects.pop();
    let still_ran = |foreseen: &ObjectEntry| {
        let was_replaced_later =
            |now: &ObjectEntry| now.path == foreseen.path && now.modified > first_load;
        builds.is_empty()
            || builds.iter().any(|now| is_same(now, foreseen) || was_replaced_later(now))
    };
    let Some(ran) = foreseen.clone().filter(still_ran).or_else(|| builds.first().cloned()) else {
        return Err(Error::file(
            library.name.as_ref(),
            "it was profiled, but its file cannot be found",
        )
        .advise("Record again, and give --library its path."));
    };
    if let Some(foreseen) = foreseen.filter(|foreseen| foreseen.path != ran.path) {
        remarks.push(format!("The command loaded {}, not {}.", ran.path, foreseen.path));
    }
    builds.retain(|other| !is_same(other, &ran));
    manifest.other_builds = builds.into_iter().map(|other| other.path).collect();
    manifest.objects = vec![ran];
    Ok(())
}

/// Whether ld.so would take the file at `path` for `library`.
fn answers_to(path: &Path, library: &Library) -> bool {
    Bytes::map(path).is_ok_and(|bytes| {
        path.ends_with(&library.name)
            || ElfFile::parse(&bytes).is_ok_and(|file| file.dynamic.soname() == Some(&library.name))
    })
}

fn nothing_recorded(library: &Library, loaded: &[Loaded]) -> Error {
    let name = Path::new(&library.name);
    let error = |cause: &str| Error::file(name, format!("nothing was recorded: {cause}"));
    let is_it = |other: &&Loaded| {
        other.name.file_name() == name.file_name()
            || library
                .path
                .iter()
                .any(|path| other.paths.iter().any(|other| is_same_file(path, other)))
    };
    let error = match loaded.iter().find(is_it) {
        _ if loaded.is_empty() => {
            return error("ld.so reported no library at all")
                .advise(
                    "The program may have failed to start, or may be static, set-ID or not linked \
                     to glibc.",
                )
                .advise(USE_STACKS);
        }
        Some(found) if found.name.as_os_str() != library.name => {
            error(&format!("it was loaded as {}", found.name.display())).advise(format!(
                "ld.so needs that very string. Record again with --loaded-as {}",
                shell_word(&found.name)
            ))
        }
        Some(_) => error("it was loaded, but ld.so did not profile it")
            .advise(
                "It may lack PLT relocations, the disk may be full, or this machine's ld.so may \
                 have no profiler.",
            )
            .advise(USE_STACKS),
        None => error("the command never loaded it").advise(
            "Give --library one of the names below. Loads after `env -i`, sudo or ssh are not \
             seen.",
        ),
    };
    let describe = |other: &Loaded| match other.paths.first().filter(|&path| *path != other.name) {
        Some(path) => format!("  {} ({})", other.name.display(), path.display()),
        None => format!("  {}", other.name.display()),
    };
    let more =
        loaded.len().checked_sub(MOST_LISTED + 1).map(|more| format!("  and {} more", more + 1));
    error
        .advise("The command loaded:")
        .advise_all(loaded.iter().take(MOST_LISTED).map(describe).chain(more))
}

fn explain_death(status: u8) -> Option<String> {
    let signal = Signal::try_from(i32::from(status) - 128).ok();
    let cause = match signal {
        Some(Signal::SIGPROF) => "The command died of SIGPROF: it executed a program that does \
                                  not load the library, and ld.so's timer outlived its handler. \
                                  Record the last program directly."
            .into(),
        Some(signal @ (Signal::SIGSEGV | Signal::SIGBUS | Signal::SIGILL)) => format!(
            "The command died of {signal}. If it does not without soprof, ld.so's profiler may be \
             the cause: it can crash when threads make their first calls at once."
        ),
        _ if status == 127 => "The command ended with status 127, as it does when ld.so fails. \
                               Its own message above names what is missing; under LD_PROFILE a \
                               symbol is sought only when it is called."
            .into(),
        _ => return None,
    };
    Some(format!("{cause} {USE_STACKS}"))
}
