//! What `/proc` tells of a thread without disturbing it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use procfs::FromRead;
use procfs::process::{Schedstat, Stat};

use crate::record::kernel::host::page_size;
use crate::record::kernel::{Position, Tid, Usage};

/// Descriptors below this may stay open. The command has been forked, and keeps its own limit.
static MAX_DESCRIPTORS: LazyLock<u64> = LazyLock::new(|| {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or_default();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard) / 2
});

/// Call this before soprof has threads. Later, each doubling of the table would take the kernel
/// tens of milliseconds, while the program waits for us.
pub fn make_room_for_descriptors() {
    let highest = (*MAX_DESCRIPTORS).min(1 << 14) as i32;
    if let Ok(file) = File::open("/") {
        let _ = fcntl(&file, FcntlArg::F_DUPFD_CLOEXEC(highest));
    }
}

pub fn used_pages(tid: Tid, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    const PRESENT_OR_SWAPPED: u8 = 0xc0;
    let page = page_size() as u64;
    let mut entries = vec![0; ((range.end - range.start) / page * 8) as usize];
    File::open(format!("/proc/{tid}/pagemap"))?
        .read_exact_at(&mut entries, range.start / page * 8)?;
    let mut used: Vec<Range<u64>> = Vec::new();
    for (start, entry) in range.step_by(page as usize).zip(entries.as_chunks::<8>().0) {
        match used.last_mut() {
            _ if entry[7] & PRESENT_OR_SWAPPED == 0 => {}
            Some(last) if last.end == start => last.end += page,
            _ => used.push(start..start + page),
        }
    }
    Ok(used)
}

/// A file that is read again and again. It stays open, since opening costs more than reading.
pub struct ProcFile {
    path: String,
    is_written: bool,
    kept: Option<File>,
}

impl ProcFile {
    fn new(path: String) -> Self {
        Self { path, is_written: false, kept: None }
    }

    fn for_writing_too(path: String) -> Self {
        Self { is_written: true, ..Self::new(path) }
    }

    pub fn with_file<T>(&mut self, work: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        let open = || File::options().read(true).write(self.is_written).open(&self.path);
        let file = self.kept.take().map_or_else(open, Ok)?;
        let result = work(&file);
        self.kept = Some(file).filter(|file| (file.as_raw_fd() as u64) < *MAX_DESCRIPTORS);
        result
    }

    fn read<T>(&mut self, parse: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let mut room = [0; 1024];
        let length = self.with_file(|file| file.read_at(&mut room, 0)).ok()?;
        parse(&room[..length])
    }

    pub fn stat(&mut self) -> Option<Stat> {
        self.read(|text| Stat::from_read(text).ok())
    }
}

pub struct ThreadFiles {
    pub stat: ProcFile,
    /// This one has the totals of the whole process.
    pub process_stat: ProcFile,
    pub memory: ProcFile,
    pub maps: ProcFile,
    schedstat: ProcFile,
    syscall: ProcFile,
}

impl ThreadFiles {
    pub fn new(tid: Tid) -> Self {
        let file = |name| ProcFile::new(format!("/proc/{tid}/task/{tid}/{name}"));
        Self {
            stat: file("stat"),
            process_stat: ProcFile::new(format!("/proc/{tid}/stat")),
            memory: ProcFile::for_writing_too(format!("/proc/{tid}/mem")),
            maps: file("maps"),
            schedstat: file("schedstat"),
            syscall: file("syscall"),
        }
    }

    pub fn usage(&mut self) -> Option<Usage> {
        match self.schedstat.read(|text| Schedstat::from_read(text).ok()) {
            Some(Schedstat { sum_exec_runtime, run_delay, pcount: timeslices @ 1.., .. }) => {
                Some(Usage { running: sum_exec_runtime, queued: run_delay, timeslices })
            }
            // A kernel without CONFIG_SCHED_INFO has only coarse times.
            _ => self.stat.stat().map(|stat| Usage {
                running: (stat.utime + stat.stime) * (1_000_000_000 / procfs::ticks_per_second()),
                ..Usage::default()
            }),
        }
    }

    pub fn blocked_position(&mut self) -> Option<Position> {
        self.syscall.read(|text| {
            let mut fields = str::from_utf8(text).ok()?.split_ascii_whitespace().rev();
            let mut number = || u64::from_str_radix(fields.next()?.strip_prefix("0x")?, 16).ok();
            let pc = number()?;
            Some(Position { pc, stack_pointer: number()? })
        })
    }
}
