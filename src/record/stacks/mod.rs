//! `soprof record --stacks`: the kernel copies registers and stack at each tick of CPU time.
//!
//! One thread only empties the kernel's buffers, so that nothing is lost while the other opens
//! files, unwinds and adds up.

mod files;
mod ring;
mod saver;

use std::os::fd::AsFd;
use std::sync::mpsc;
use std::{fs, thread};

use nix::errno::Errno;
use nix::sys::time::TimeValLike;
use nix::time::{ClockId, clock_gettime};

use super::Run;
use super::child::Program;
use super::folder::Folder;
use crate::error::{Error, Result};
use ring::{Ring, Settings};
use saver::Message;

/// Larger rings allow deeper copies of the stack, but count against `ulimit -l`.
const RING_BYTES: [usize; 6] = [8 << 20, 4 << 20, 2 << 20, 1 << 20, 512 << 10, 128 << 10];
const ALL_RINGS_BYTES: usize = 128 << 20;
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
    pub fn open(frequency: u32, program: &Program) -> Result<Self> {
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
        let cpus = online_cpus();
        let mut settings = Settings { frequency, kernel: true, build_ids: true, ring_bytes: 0 };
        let mut sizes = RING_BYTES
            .into_iter()
            .filter(|&size| size <= (ALL_RINGS_BYTES / cpus.len()).max(512 << 10))
            .peekable();
        while let Some(&ring_bytes) = sizes.peek() {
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
                .spawn(move || saver::run(receiver, settings, &program.command_line(), folder));
            let ended = loop {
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
            let remark = saved.as_ref().is_ok_and(|&living| living > 0).then(|| {
                "The command left processes running, and what they do from now on is not recorded."
                    .into()
            });
            Ok(Run {
                status: ended.status,
                saved: saved.map(drop),
                remarks: Vec::from_iter(remark),
            })
        })
    }
}

fn setting(name: &str) -> Option<i64> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// The kernel lists them as `0-3,8`.
fn online_cpus() -> Vec<i32> {
    let list = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<i32>().ok()?..=last.parse().ok()?)
    };
    let cpus: Vec<_> = list.trim().split(',').filter_map(range).flatten().collect();
    if cpus.is_empty() {
        (0..thread::available_parallelism().map_or(1, usize::from) as i32).collect()
    } else {
        cpus
    }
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
