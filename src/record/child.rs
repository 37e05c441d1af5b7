//! The command being recorded. It keeps its standard streams, its signals and its exit status.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, io};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::{TimeVal, TimeValLike};
use nix::unistd::Pid;

use super::signal_probe::SignalProbe;
use crate::error::{Error, Result};
use crate::model::CpuTime;
use crate::paths::is_bare;

/// These would end soprof before it has saved the data, so it takes them and passes them on.
const RELAYED: [Signal; 6] = [
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
const POLL_MILLISECONDS: u8 = 50;

pub struct Program<'c> {
    pub words: &'c [OsString],
    /// The file that the first word names.
    pub path: PathBuf,
    /// The blocked signals that soprof was started with.
    original_mask: SigSet,
}

impl<'c> Program<'c> {
    pub fn find(words: &'c [OsString]) -> Result<Self> {
        let name = Path::new(words.first().map(OsString::as_os_str).unwrap_or_default());
        let folders = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
        let found = which::which_in(name, Some(folders), ".").map_err(|_| {
            Error::file(name, "no such command, or it is not executable").advise(
                "Check its name and permissions. A program in this folder needs ./ before it.",
            )
        })?;
        // A script sees the path that it was started by, so one that was given stays as it is.
        let path = if is_bare(name) { found } else { name.to_owned() };
        // From here on a write past `ulimit -f` is to fail, and not to end soprof.
        let mask = SigSet::from(Signal::SIGXFSZ).thread_swap_mask(SigmaskHow::SIG_BLOCK);
        Ok(Self { words, path, original_mask: mask.unwrap_or(SigSet::empty()) })
    }

    pub fn is_set_id(&self) -> bool {
        mode(&self.path) & 0o6000 != 0
    }

    /// Whether it is set-ID to someone else. The owner of a process owns its folder in /proc.
    pub fn changes_user(&self) -> bool {
        self.path.metadata().is_ok_and(|file| {
            Path::new("/proc/self").metadata().is_ok_and(|us| {
                file.mode() & 0o4000 != 0 && file.uid() != us.uid()
                    || file.mode() & 0o2000 != 0 && file.gid() != us.gid()
            })
        })
    }

    /// The kernel keeps such a program's memory secret, and so does not sample it.
    pub fn is_execute_only(&self) -> bool {
        std::fs::File::open(&self.path).is_err()
    }

    pub fn command_line(&self) -> Vec<String> {
        self.words.iter().map(|word| word.to_string_lossy().into_owned()).collect()
    }

    /// Starts it with these variables added to its environment alone.
    pub fn start(&self, variables: &[(&str, OsString)]) -> Result<Child> {
        let failure = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => {
                Error::file(&self.path, "cannot run: its interpreter does not exist")
                    .advise("Check its #! line, or that it was built for this machine.")
            }
            _ => Error::io("run", &self.path, &error),
        };
        let taken: SigSet = RELAYED.into_iter().chain([Signal::SIGCHLD]).collect();
        taken.thread_block().map_err(|error| failure(error.into()))?;
        let original = self.original_mask;
        let signals = SignalFd::with_flags(&taken, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
        let signals = signals.map_err(|error| failure(error.into()))?;
        let probe = SignalProbe::start(&signals).map_err(failure)?;
        let mut command = Command::new(&self.path);
        command.arg0(&self.words[0]).args(&self.words[1..]).envs(variables.iter().cloned());
        // SAFETY: between fork and exec the closure makes one system call, and allocates nothing.
        #[expect(unsafe_code)]
        unsafe {
            command.pre_exec(move || Ok(original.thread_set_mask()?));
        }
        Ok(Child { process: command.spawn().map_err(failure)?, signals, probe })
    }
}

fn mode(path: &Path) -> u32 {
    path.metadata().map_or(0, |file| file.mode())
}

pub struct Child {
    process: process::Child,
    signals: SignalFd,
    probe: SignalProbe,
}

pub struct Ended {
    /// The exit status, or 128 plus the signal.
    pub status: u8,
    pub cpu: Option<CpuTime>,
}

impl Child {
    /// Waits until one of `watched` is readable, a signal comes, or a short while has passed.
    /// Returns how the command ended, if it has.
    pub fn wait_briefly<'f>(
        &mut self,
        watched: impl Iterator<Item = BorrowedFd<'f>>,
    ) -> Option<Ended> {
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut polled = vec![readable(self.signals.as_fd())];
        for fd in watched {
            polled.push(readable(fd));
        }
        let _ = poll(&mut polled, POLL_MILLISECONDS);
        while let Ok(Some(received)) = self.signals.read_signal() {
            let signal = Signal::try_from(received.ssi_signo as i32).ok();
            // What went to the whole group, such as Ctrl-C, has reached the command already.
            if let Some(signal) = signal.filter(|signal| RELAYED.contains(signal))
                && !self.probe.got_it_too()
                && received.ssi_pid != self.process.id()
            {
                let _ = kill(Pid::from_raw(self.process.id() as i32), signal);
            }
        }
        let status = match self.process.try_wait() {
            Ok(status) => {
                status.map(|status| status.code().or(status.signal().map(|signal| 128 + signal)))?
            }
            // With SIGCHLD ignored by whoever started us, the kernel keeps no status.
            Err(_) => None,
        };
        let seconds = |time: TimeVal| time.num_microseconds() as f64 / 1e6;
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
        let cpu = usage.map(|usage| CpuTime {
            user: seconds(usage.user_time()),
            system: seconds(usage.system_time()),
        });
        Some(Ended { status: status.unwrap_or(0) as u8, cpu })
    }
}
