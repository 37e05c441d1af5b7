//! `soprof record --stacks`: the kernel copies registers and stack at each tick of CPU time.
//!
//! One thread only empties the kernel's buffers, so that nothing is lost while the other opens
//! files, unwinds and adds up.

mod buffers;
mod files;
mod ring;
mod saver;
mod source;

use std::os::fd::AsFd;
use std::sync::mpsc;
use std::{fs, thread};

use nix::errno::Errno;
use nix::sys::time::TimeValLike;
use nix::time::{ClockId, clock_gettime};

use super::Run;
use super::child::Program;
use super::folder::Folder;
use super::job::Job;
use crate::error::{Error, Result};
use ring::{Ring, Settings};
use saver::Message;

/// Rounds that may wait for the collector. Beyond that the rings fill, and the loss is counted.
const BACKLOG: usize = 256;
const PLAIN_RECORD_WORKS: &str = "Plain `soprof record` still works: it needs no privileges.";

pub struct Sampler {
    rings: Vec<Ring>,
    settings: Settings,
}

impl Sampler {
    /// Opens the events on this process, switched off. The command inherits them, and its `exec`
    /// switches them on.
    pub fn open(frequency: u32, program: &Program, job: Option<&Job>) -> Result<Self> {
        if let Some(most) =
            setting("perf_event_max_sample_rate").filter(|&most| i64::from(frequency) > most)
        {
            return Err(Error::new(format!(
                "--frequency {frequency}: kernel.perf_event_max_sample_rate allows {most} Hz"
            ))
            .advise("Choose a lower frequency."));
        }
        if program.changes_user() {
            return Err(Error::file(
                &program.path,
                "the kernel stops sampling when a set-ID program starts",
            )
            .advise("Record a copy without that bit, or record as its owner."));
        }
        let mut settings = Settings { frequency, kernel: true, build_ids: true, ring_bytes: 0 };
        let mut sizes = buffers::choices(job).into_iter().peekable();
        while let Some(&(ref cpus, ring_bytes)) = sizes.peek() {
            settings.ring_bytes = ring_bytes;
            match cpus.iter().map(|&cpu| Ring::open(cpu, settings)).collect() {
                Ok(rings) => return Ok(Self { rings, settings }),
                Err(ring::Failure::Map) => {
                    sizes.next();
                }
                Err(ring::Failure::Open(Errno::EACCES | Errno::EPERM)) if settings.kernel => {
                    settings.kernel = false
                }
                // Build IDs came with Linux 5.12.
                Err(ring::Failure::Open(Errno::EINVAL)) if settings.build_ids => {
                    settings.build_ids = false
                }
                Err(ring::Failure::Open(errno)) => {
                    return Err(refusal(errno).advise(PLAIN_RECORD_WORKS));
                }
            }
        }
        Err(Error::new("--stacks: the kernel grants no memory for sample buffers")
            .advise("Raise `ulimit -l` or kernel.perf_event_mlock_kb.")
            .advise(PLAIN_RECORD_WORKS))
    }

    pub fn run(mut self, program: &Program, folder: &Folder) -> Result<Run> {
        let mut child = program.start(&[])?;
        let (sender, receiver) = mpsc::sync_channel(BACKLOG);
        let (settings, records) = (self.settings, ring::records());
        thread::scope(|scope| {
            let collector = scope
                .spawn(move || saver::run(receiver, settings, program.is_execute_only(), folder));
            let ended = loop {
                folder.place.live.refresh();
                let ended = child.wait_briefly(self.rings.iter().map(AsFd::as_fd));
                // Whatever happened before this moment is in the rings by the time they are read.
                let now = clock_gettime(ClockId::CLOCK_MONOTONIC)
                    .map_or(u64::MAX, |now| now.num_nanoseconds() as u64);
                let mut events = Vec::new();
                self.rings
                    .iter_mut()
                    .for_each(|ring| ring.drain(|record| events.extend(records.parse(record))));
                // If the collector has failed, the command still runs to its end.
                let _ = sender.send(Message::Round { events, complete_until: now });
                if let Some(ended) = ended {
                    break ended;
                }
            };
            let _ = sender.send(Message::Ended(ended.cpu));
            let saved = collector.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let remarks = saved.as_ref().map_or(Vec::new(), Clone::clone);
            Ok(Run { status: ended.status, saved: saved.map(drop), remarks })
        })
    }
}

fn setting(name: &str) -> Option<i64> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

fn refusal(errno: Errno) -> Error {
    let error =
        Error::new(format!("--stacks: the kernel refuses perf_event_open: {}", errno.desc()));
    match (errno, setting("perf_event_paranoid")) {
        (Errno::EACCES | Errno::EPERM, Some(level @ 3..)) => error.advise(format!(
            "kernel.perf_event_paranoid is {level}, which forbids it. To allow it: sudo sysctl \
             kernel.perf_event_paranoid=2"
        )),
        (Errno::EMFILE, _) => {
            error.advise("It takes one open file for each CPU. Raise `ulimit -n`.")
        }
        (Errno::EACCES | Errno::EPERM | Errno::ENOSYS, Some(level)) => error
            .advise(format!(
                "kernel.perf_event_paranoid is {level}, which allows it, so a seccomp filter or \
                 security module forbids it."
            ))
            .advise("For a container, add the capability PERFMON or use another seccomp profile."),
        _ => error.advise("This kernel or sandbox has no CPU clock event (CONFIG_PERF_EVENTS)."),
    }
}
