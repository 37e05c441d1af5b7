//! Runs a command, once, and leaves a recording folder.

mod command;
mod folder;
#[cfg(can_trace)]
mod interpreters;
#[cfg(can_trace)]
mod kernel;
mod ld_profile;
#[cfg(can_trace)]
mod objects;
#[cfg(can_trace)]
mod outbox;
#[cfg(can_trace)]
mod probes;
mod request;
#[cfg(can_trace)]
mod sampler;
#[cfg(can_trace)]
mod sanitizer;
#[cfg(can_trace)]
mod session;
#[cfg(can_trace)]
mod startup;
#[cfg(can_trace)]
mod tracer;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::Result;
use command::program::Program;
use folder::Folder;
use folder::job::{self, Job};
use request::{Announce, Exit, Run};
pub use request::{Mode, Sampling};

pub struct Outcome {
    /// The command's exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// Whether Ctrl-C has ended the command.
    pub died_of_interrupt: bool,
    /// The recording's top folder.
    pub top: PathBuf,
    /// The folder that holds this process's data, or why there is none.
    pub part: Result<PathBuf>,
    /// This process's rank, if it is one of a parallel job's.
    pub rank: Option<u32>,
    /// How many ranks the job has, if the launcher says so.
    pub ranks: Option<u32>,
    pub remarks: Vec<String>,
}

impl Outcome {
    /// Returns whether all ranks have finished recording. They mostly end together, so it waits a little.
    pub fn await_whole_job(&self) -> bool {
        const POLLS: u32 = 40;
        let is_whole = || {
            let parts = crate::input::folder::parts(&self.top).unwrap_or_default();
            self.ranks == Some(parts.len() as u32)
                && !parts.iter().any(|part| folder::live::is_live(part))
        };
        self.ranks.is_some()
            && (0..POLLS).any(|poll| {
                std::thread::sleep(Duration::from_millis(if poll > 0 { 50 } else { 0 }));
                is_whole()
            })
    }
}

/// An error means that the command was not run.
pub fn record(
    command: &[OsString],
    mode: &Mode,
    output: &Path,
    announce: Announce,
) -> Result<Outcome> {
    let program = Program::find(command)?;
    let (job, words) = (job::current(), program.command_line());
    match mode {
        Mode::LdProfile { library, loaded_as } => {
            let library =
                ld_profile::library::choose(&program, library.as_deref(), loaded_as.as_deref())?;
            into_folder(output, words, job, |folder| ld_profile::run(&program, &library, folder))
        }
        Mode::Sample(sampling) => {
            let session = session::Session::of_command(&program, sampling, job.as_ref())?;
            into_folder(output, words, job, |folder| session.run(folder, announce))
        }
    }
}

/// Samples a process that is running, until it ends, the time is up or soprof is interrupted.
pub fn attach(
    pid: u32,
    duration: Option<Duration>,
    sampling: &Sampling,
    output: &Path,
    announce: Announce,
) -> Result<Outcome> {
    let (session, words) = session::Session::of_process(pid, duration, sampling)?;
    into_folder(output, words, None, |folder| session.run(folder, announce))
}

/// Ends soprof as Ctrl-C would have. A shell ends its loop only if its child has died so.
pub fn die_of_interrupt() {
    command::signals::suffer(nix::sys::signal::Signal::SIGINT);
}

/// Runs `recorder` in a new recording folder. If it fails, the earlier recordings are restored.
fn into_folder(
    output: &Path,
    command: Vec<String>,
    job: Option<Job>,
    recorder: impl FnOnce(&Folder) -> Result<Run>,
) -> Result<Outcome> {
    let folder = Folder::create(output, command, job.as_ref())?;
    let (top, part) = (folder.place.top.clone(), folder.place.part.clone());
    let mut run = recorder(&folder);
    match &mut run {
        Ok(Run { saved: Ok(()), remarks, .. }) => remarks.extend(folder.finish()),
        _ => folder.place.abandon(),
    }
    let Run { status, was_interrupted, saved, remarks } = run?;
    let died_of_interrupt = was_interrupted && status == Exit::Signal(nix::libc::SIGINT);
    Ok(Outcome {
        status: status.status(),
        died_of_interrupt,
        top,
        part: saved.map(|()| part),
        rank: job.as_ref().map(|job| job.rank),
        ranks: job.and_then(|job| job.size),
        remarks,
    })
}

#[cfg(not(can_trace))]
mod session {
    use super::{Announce, Duration, Folder, Job, Program, Result, Run, Sampling};
    use crate::error::Error;

    pub enum Session {}

    impl Session {
        pub fn of_command(_: &Program, _: &Sampling, _: Option<&Job>) -> Result<Self> {
            Err(unsupported())
        }

        pub fn of_process(
            _: u32,
            _: Option<Duration>,
            _: &Sampling,
        ) -> Result<(Self, Vec<String>)> {
            Err(unsupported())
        }

        pub fn run(self, _: &Folder, _: Announce) -> Result<Run> {
            match self {}
        }
    }

    fn unsupported() -> Error {
        Error::new("sampling stacks needs Linux on x86-64 or AArch64")
            .advise("Plain `soprof record` works wherever ld.so has LD_PROFILE.")
    }
}
