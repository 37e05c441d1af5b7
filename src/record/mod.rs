//! Runs a command, once, and leaves a recording folder.

mod calls;
mod child;
mod failures;
mod folder;
mod job;
mod library;
mod live;
mod loads;
mod place;
mod signal_probe;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod stacks;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::error::Result;
use child::Program;
use folder::Folder;
use job::Job;

const LEFT_RUNNING: &str =
    "The command left processes running, and what they do from now on is not recorded.";

pub enum Mode {
    /// ld.so counts the calls in one library.
    Calls { library: Option<OsString>, loaded_as: Option<OsString> },
    /// The kernel samples stacks in all of them.
    Stacks { frequency: u32 },
}

pub struct Outcome {
    /// The command's exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// The recording's top folder.
    pub top: PathBuf,
    /// The folder that holds this process's data, or why there is none.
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
    let job = job::current();
    match mode {
        Mode::Calls { library, loaded_as } => {
            let library = library::choose(&program, library.as_deref(), loaded_as.as_deref())?;
            into_folder(output, &program, job, |folder| calls::run(&program, &library, folder))
        }
        Mode::Stacks { frequency } => {
            let sampler = stacks::Sampler::open(*frequency, &program, job.as_ref())?;
            into_folder(output, &program, job, |folder| sampler.run(&program, folder))
        }
    }
}

/// Earlier recordings get their places back if this one comes to nothing.
fn into_folder(
    output: &Path,
    program: &Program,
    job: Option<Job>,
    recorder: impl FnOnce(&Folder) -> Result<Run>,
) -> Result<Outcome> {
    let folder = Folder::create(output, program.command_line(), job.as_ref())?;
    let (top, part) = (folder.place.top.clone(), folder.place.part.clone());
    let mut run = recorder(&folder);
    match &mut run {
        Ok(Run { saved: Ok(()), remarks, .. }) => remarks.extend(folder.finish()),
        _ => folder.place.abandon(),
    }
    let Run { status, saved, remarks } = run?;
    Ok(Outcome { status, top, part: saved.map(|()| part), rank: job.map(|job| job.rank), remarks })
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod stacks {
    use super::{Folder, Job, Program, Result, Run};
    use crate::error::Error;

    pub enum Sampler {}

    impl Sampler {
        pub fn open(_frequency: u32, _program: &Program, _job: Option<&Job>) -> Result<Self> {
            Err(Error::new("--stacks needs Linux on x86-64 or AArch64")
                .advise("Plain `soprof record` works wherever ld.so has LD_PROFILE."))
        }

        pub fn run(self, _program: &Program, _folder: &Folder) -> Result<Run> {
            match self {}
        }
    }
}
