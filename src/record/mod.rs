//! Runs a command, once, and leaves a recording folder.

mod calls;
mod child;
mod folder;
mod job;
mod library;
mod loader_log;
mod signal_probe;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod stacks;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::error::Result;
use child::Program;
use folder::Folder;

pub enum Mode {
    /// ld.so counts the calls in one library.
    Calls { library: Option<OsString>, loaded_as: Option<OsString> },
    /// The kernel samples stacks in all of them.
    Stacks { frequency: u32 },
}

pub struct Outcome {
    /// The command's exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// The folder that holds the data, or why there is none.
    pub part: Result<PathBuf>,
    /// This process's rank, if it is one of a parallel job's.
    pub rank: Option<u32>,
    pub remarks: Vec<String>,
}

/// What a recorder has to tell once the command has run.
struct Run {
    status: u8,
    saved: Result<()>,
    remarks: Vec<String>,
}

/// An error means that the command was not run.
pub fn record(command: &[OsString], mode: &Mode, output: &Path) -> Result<Outcome> {
    let program = Program::find(command)?;
    match mode {
        Mode::Calls { library, loaded_as } => {
            let library = library::choose(&program, library.as_deref(), loaded_as.as_deref())?;
            into_folder(output, |folder| calls::run(&program, &library, folder))
        }
        Mode::Stacks { frequency } => {
            let sampler = stacks::Sampler::open(*frequency, &program)?;
            into_folder(output, |folder| sampler.run(&program, folder))
        }
    }
}

/// An earlier recording gets its place back if this one comes to nothing.
fn into_folder(output: &Path, recorder: impl FnOnce(&Folder) -> Result<Run>) -> Result<Outcome> {
    let job = job::current();
    let folder = Folder::create(output, job.as_ref())?;
    let run = recorder(&folder);
    let (part, kept) = (folder.part.clone(), folder.kept.clone());
    if !run.as_ref().is_ok_and(|run| run.saved.is_ok()) {
        folder.abandon();
    }
    let Run { status, saved, mut remarks } = run?;
    remarks.extend(kept.map(|kept| {
        format!("Your own files from the oldest recording are now in {}.", kept.display())
    }));
    Ok(Outcome { status, part: saved.map(|()| part), rank: job.map(|job| job.rank), remarks })
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod stacks {
    use super::{Folder, Program, Result, Run};
    use crate::error::Error;

    pub enum Sampler {}

    impl Sampler {
        pub fn open(_frequency: u32, _program: &Program) -> Result<Self> {
            Err(Error::new("--stacks needs Linux on x86-64 or AArch64")
                .advise("Plain `soprof record` works wherever ld.so has LD_PROFILE."))
        }

        pub fn run(self, _program: &Program, _folder: &Folder) -> Result<Run> {
            match self {}
        }
    }
}
