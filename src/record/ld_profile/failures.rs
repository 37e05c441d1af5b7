//! Why ld.so's profiler gave nothing, or the command died under it. A cause is stated only if it
//! was checked, and otherwise offered as one of several.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use nix::sys::signal::Signal;
use rustc_hash::{FxHashMap, FxHashSet};

use super::library::{Library, USE_STACKS, is_same_file};
use super::loads::Load;
use crate::elf::is_system_path;
use crate::error::Error;
use crate::escape::shell_word;

const MAX_LISTED: usize = 40;

/// What is known once the command has ended.
pub struct Aftermath<'a> {
    pub library: &'a Library,
    /// `None` if loads could not be watched.
    pub loads: Option<&'a [Load]>,
    pub library_loads: Vec<&'a Load>,
    pub is_disk_full: bool,
}

impl<'a> Aftermath<'a> {
    /// Each program that started, and whether it went on to load the library.
    fn programs(&self) -> Vec<(&'a Load, bool)> {
        let of_library: FxHashSet<_> =
            self.library_loads.iter().map(|&at| std::ptr::from_ref(at)).collect();
        let mut programs = Vec::new();
        let mut latest = FxHashMap::default();
        for load in self.loads.unwrap_or_default() {
            if load.requested.is_none() {
                latest.insert(load.pid, programs.len());
                programs.push((load, false));
            } else if of_library.contains(&std::ptr::from_ref(load))
                && let Some(&position) = latest.get(&load.pid)
            {
                programs[position].1 = true;
            }
        }
        programs
    }

    pub fn programs_with_library(&self) -> BTreeSet<&'a Path> {
        let programs = self.programs().into_iter();
        programs.filter(|&(_, has_it)| has_it).map(|(load, _)| load.path.as_path()).collect()
    }

    /// A program without the library that took over a process which had it.
    fn successor(&self) -> Option<&'a Path> {
        let mut had_library = FxHashSet::default();
        for (load, has_library) in self.programs() {
            if has_library {
                had_library.insert(load.pid);
            } else if had_library.contains(&load.pid) {
                return Some(&load.path);
            }
        }
        None
    }
}

pub fn nothing_recorded(aftermath: &Aftermath) -> Error {
    let library = aftermath.library;
    let name = Path::new(&library.name);
    let error = |cause: &str| Error::file(name, format!("nothing was recorded: {cause}"));
    if aftermath.is_disk_full {
        return error("the disk is full")
            .advise("Free some space, or record on another disk with -o.");
    }
    let Some(loads) = aftermath.loads.filter(|loads| !loads.is_empty()) else {
        return error("soprof could not see what was loaded")
            .advise(
                "The program may have failed to start or never loaded it under this name, or may \
                 be static, set-ID, not linked to glibc, or short of disk space.",
            )
            .advise(USE_STACKS);
    };
    let libraries: BTreeMap<&Path, &Path> =
        loads.iter().filter_map(|load| Some((load.requested.as_deref()?, &*load.path))).collect();
    let is_it = |(requested, path): &(&&Path, &&Path)| {
        requested.file_name() == name.file_name()
            || library.path.as_ref().is_some_and(|wanted| is_same_file(wanted, path))
    };
    let error = match libraries.iter().find(is_it) {
        _ if !aftermath.library_loads.is_empty() => {
            error("it was loaded, but ld.so did not profile it")
                .advise(
                    "It may lack PLT relocations, the process may not write here, or this \
                     machine's ld.so may have no profiler.",
                )
                .advise(USE_STACKS)
        }
        Some((requested, _)) => {
            error(&format!("it was loaded as {}", requested.display())).advise(format!(
                "ld.so needs that very string. Record again with --loaded-as {}",
                shell_word(requested)
            ))
        }
        None => error("the command never loaded it, as far as soprof could see").advise(
            "Give --library one of the names below. Loads after `env -i`, sudo or ssh are not \
             seen, nor those of another user.",
        ),
    };
    let mut libraries = Vec::from_iter(libraries);
    libraries.sort_by_key(|(_, path)| is_system_path(path));
    let mut error = error.advise("The command loaded:");
    for &(requested, path) in libraries.iter().take(MAX_LISTED) {
        error = error.advise(match requested == path {
            true => format!("  {}", path.display()),
            false => format!("  {} ({})", requested.display(), path.display()),
        });
    }
    match libraries.len().saturating_sub(MAX_LISTED) {
        0 => error,
        more => error.advise(format!("  and {more} more")),
    }
}

pub fn explain_death(status: u8, aftermath: &Aftermath) -> Option<String> {
    let cause = match Signal::try_from(i32::from(status) - 128).ok() {
        Some(Signal::SIGPROF) => match aftermath.successor() {
            Some(program) => format!(
                "The command died of SIGPROF: it executed {}, which does not load the library, \
                 and ld.so's timer outlived its handler. Record the last program directly.",
                program.display()
            ),
            None => "The command died of SIGPROF, which ld.so's timer sends. It may have reset \
                     its handler for that signal, or executed a static program."
                .into(),
        },
        Some(Signal::SIGBUS) if aftermath.is_disk_full => {
            let cause = "The command died of SIGBUS, as it does when ld.so writes to its profile \
                         and the disk is full, which it is. Record on another disk with -o.";
            return Some(cause.into());
        }
        Some(signal @ (Signal::SIGSEGV | Signal::SIGBUS | Signal::SIGILL)) => format!(
            "The command died of {signal}. If it does not without soprof, ld.so's profiler may be \
             the cause: it can crash when threads make their first calls at once, or when a disk \
             quota runs out."
        ),
        _ if status == 127 => "The command ended with status 127, as it does when ld.so fails. If \
                               so, its own message above names what is missing; under LD_PROFILE \
                               a symbol is sought only when it is called."
            .into(),
        _ => return None,
    };
    Some(format!("{cause} {USE_STACKS}"))
}
