//! Errors for files that are absent or of the wrong kind, each with the way out.

use std::fs;
use std::path::{Path, PathBuf};

use crate::bytes::Bytes;
use crate::elf::{Binary, under};
use crate::english::{count, list};
use crate::error::Error;
use crate::escape::shell_word;
use crate::input::gperftools_summary;
use crate::paths::{file_name, with_folder};

/// How many files are listed beside an empty one.
const MAX_SIBLINGS: usize = 20;

pub fn nothing_given(default: &Path) -> Error {
    let perf = Path::new("perf.data").is_file().then(|| "For perf's: soprof perf.data".into());
    Error::file(default, "there is no recording here, and no file was given")
        .advise_all(perf)
        .advise("Make one with `soprof run -- COMMAND`, or give a library and its profile.")
        .advise("`soprof --help` shows all forms.")
}

/// Adds where a profile of `object` was looked for, and how to get one.
pub fn how_to_record(error: Error, object: &Binary, places: &[PathBuf]) -> Error {
    let error =
        error.advise_all(places.iter().map(|place| format!("Looked for {}", place.display())));
    let path = shell_word(with_folder(&object.path));
    if object.file.is_program() {
        return error
            .advise(
                "A program writes gmon.out when it exits normally, if it was compiled and linked \
                 with -pg.",
            )
            .advise(format!("Without a rebuild: soprof run -- {path}"));
    }
    if let Some(reason) = object.file.why_unprofilable() {
        return error
            .advise(format!("ld.so cannot profile this library: {reason}."))
            .advise("Sample and count it instead: soprof run -- ./program");
    }
    let line =
        |name: &Path| format!("LD_PROFILE={} LD_PROFILE_OUTPUT=. ./program", shell_word(name));
    let error = match object.file.dynamic.soname() {
        Some(soname) => error.advise(format!("To make one: {}", line(soname.as_ref()))),
        None => {
            let whole = std::path::absolute(&object.path).unwrap_or_default();
            let folder = under(Path::new("."), whole.parent().unwrap_or(&whole));
            error
                .advise(
                    "It has no soname, so LD_PROFILE must be the very string that it is loaded by.",
                )
                .advise(format!(
                    "For a plugin: mkdir -p {} && {}",
                    shell_word(folder),
                    line(&whole)
                ))
                .advise(format!("If it is linked in: {}", line(object.name().as_ref().as_ref())))
        }
    };
    error.advise(format!("Or let soprof do it: soprof record --library {path} -- ./program"))
}

pub fn two_objects(first: &Path, second: &Path) -> Error {
    Error::file(second, format!("this is an ELF file, and so is {}", first.display()))
        .advise("Give one library or program, and its profiles.")
}

pub fn no_object(profile: &Path, is_library: bool) -> Error {
    let (what, placeholder) =
        if is_library { ("library", "LIBRARY") } else { ("program", "PROGRAM") };
    Error::file(profile, format!("this profile does not name the {what} that it is from"))
        .advise(format!("Give that too: soprof {placeholder} {}", shell_word(profile)))
}

pub fn unknown_file(path: &Path, bytes: &[u8]) -> Error {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(4096)]);
    let words = || start.split(|c: char| c.is_whitespace() || "()".contains(c));
    if start.starts_with("#!") {
        Error::file(path, "this is a script, not an ELF file").advise(
            "Give the library or program that it starts. A libtool wrapper keeps that in .libs.",
        )
    } else if words().any(|word| ["GROUP", "INPUT"].contains(&word)) {
        let libraries: Vec<_> = words().filter(|word| word.contains(".so")).collect();
        let named = if libraries.is_empty() {
            String::new()
        } else {
            format!(": {}", list(libraries.iter(), 4))
        };
        Error::file(path, "this is a linker script, not an ELF file")
            .advise(format!("Give the shared library that it names{named}."))
    } else if start.starts_with("!<arch>") {
        Error::file(path, "this is a static library, not an ELF file")
            .advise("Give the program or shared library that it was linked into.")
    } else if b"gmon".starts_with(bytes)
        || b"\x7fELF".starts_with(bytes)
        || b"PERFILE2".starts_with(bytes)
        || bytes.len() < 40 && bytes[0] == 0
    {
        Error::file(path, "the file is cut short: it ends within its header")
            .advise("Copy the whole file again.")
    } else {
        Error::file(path, "this is neither an ELF file nor a profile that soprof knows").advise(
            "soprof reads LD_PROFILE, gmon.out, gperftools, perf.data, pprof, Rprof and folded files, its \
             own recordings and its JSON reports.",
        )
    }
}

/// An empty file has no content to be known by, so its name and its company must tell.
pub fn empty_file(path: &Path, object: Option<&Binary>, has_other_data: bool) -> Error {
    let error = Error::file(path, "the file is empty");
    let name = file_name(path);
    match object {
        None if !name.contains("prof")
            && siblings(path).is_empty()
            && (has_other_data || name.contains(".so") || name.ends_with(".json")) =>
        {
            error.advise("Copy or make it again.")
        }
        Some(library) if !library.file.is_program() && siblings(path).is_empty() => {
            let error = error.advise(
                "ld.so leaves an empty profile if the disk is full. Delete it and record again.",
            );
            how_to_record(error, library, &[])
        }
        _ if name.starts_with("gmon") => {
            error.advise("That happens when the disk is full. Run the program again.")
        }
        _ => {
            let siblings = siblings(path);
            error
                .advise(
                    "gperftools leaves an empty file if the process is killed or calls _exit, if \
                     a wrapper script",
                )
                .advise(
                    "starts the real program, or if LD_PRELOAD is still exported and a later \
                     program overwrites it.",
                )
                .advise(match siblings.is_empty() {
                    true => {
                        "Set LD_PRELOAD and CPUPROFILE for the real program alone, or use `soprof \
                         run`."
                    }
                    false => "These files from its child processes are beside it:",
                })
                .advise_all(siblings.into_iter().map(|sibling| format!("  {sibling}")))
        }
    }
}

/// The `NAME_<pid>` files beside `path`, each with its program, most samples first.
pub fn siblings(path: &Path) -> Vec<String> {
    let prefix = format!("{}_", file_name(path));
    let entries = fs::read_dir(path.with_file_name(".")).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| path.with_file_name(entry.file_name())).collect();
    files.retain(|file| {
        file_name(file).strip_prefix(&prefix).is_some_and(|pid| pid.parse::<u32>().is_ok())
    });
    files.sort();
    let summary = |file: &Path| gperftools_summary(&Bytes::map(file).ok()?);
    let mut files: Vec<_> = files.into_iter().map(|file| (summary(&file), file)).collect();
    files.sort_by_key(|(summary, _)| {
        std::cmp::Reverse(summary.as_ref().map(|&(_, samples)| samples))
    });
    let describe = |(summary, file): (Option<(PathBuf, u64)>, PathBuf)| match summary {
        Some((program, samples)) => {
            format!("{} ({} in {})", file.display(), count(samples, "sample"), program.display())
        }
        None => format!("{} (empty)", file.display()),
    };
    files.into_iter().map(describe).take(MAX_SIBLINGS).collect()
}
