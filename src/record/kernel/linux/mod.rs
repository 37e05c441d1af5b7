//! The real kernel.

mod descriptor;
mod lifeline;
mod memfd;
mod proc_files;
mod ptrace;

use std::cell::RefCell;
use std::fs;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use super::mapped_file::{Content, Mapping, Version, version};
use super::registers::x86;
use super::{
    Descriptor, Kernel, Position, ProgramId, Registers, Resume, RunState, SharedFile, SignalSource,
    Status, Stop, Tid, TraceOptions, Usage, host,
};
use crate::elf::Architecture;
use crate::record::command::program::changes_user;
use crate::unwind::MappedCode;
use lifeline::RobustList;
use memfd::Memfd;
pub use proc_files::make_room_for_descriptors;
use proc_files::{ProcFile, ThreadFiles};

/// The kernel takes ptrace requests only from the thread that seized the tracee.
#[derive(Default)]
pub struct Linux {
    open_files: RefCell<FxHashMap<Tid, ThreadFiles>>,
    robust_list: Rc<RobustList>,
}

impl Linux {
    /// With short timeslices, the scheduler gives the calling thread a CPU when its timer expires,
    /// and not where the program happens to give one up. Kernels before 6.12 ignore the request.
    pub fn ask_for_punctual_wakeups(&self) {
        /// This is shorter than any program's timeslice, and long enough for a tick's work.
        const NANOSECONDS: u64 = 500_000;
        let _ = nix::sys::prctl::set_timerslack(1000);
        let size = size_of::<libc::sched_attr>();
        // SAFETY: the struct is made of integers, and the kernel keeps within its size.
        #[expect(unsafe_code)]
        unsafe {
            let mut ours: libc::sched_attr = std::mem::zeroed();
            if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut ours, size, 0) == 0 {
                ours.sched_runtime = NANOSECONDS;
                libc::syscall(libc::SYS_sched_setattr, 0, &raw const ours, 0);
            }
        }
    }

    fn with_files<T>(&self, tid: Tid, read: impl FnOnce(&mut ThreadFiles) -> T) -> T {
        read(self.open_files.borrow_mut().entry(tid).or_insert_with(|| ThreadFiles::new(tid)))
    }

    /// The kernel checks access to a process's memory only when these files are opened. So they keep
    /// working after `PR_SET_DUMPABLE` or a change of user.
    fn open_memory_files(&self, pid: Tid) {
        self.with_files(pid, |files| {
            [&mut files.memory, &mut files.maps].map(|file| file.with_file(|_| Ok(())).is_ok())
        });
    }

    /// Uses a file of the thread's, or else that of its leader, which was opened earlier.
    fn with_memory_file<T>(
        &self,
        tid: Tid,
        which: fn(&mut ThreadFiles) -> &mut ProcFile,
        mut work: impl FnMut(&fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut attempt = |tid| self.with_files(tid, |files| which(files).with_file(&mut work));
        attempt(tid).or_else(|error| match Status::read(tid) {
            Some(status)
                if status.pid != tid && error.kind() == io::ErrorKind::PermissionDenied =>
            {
                attempt(status.pid)
            }
            _ => Err(error),
        })
    }
}

impl Kernel for Linux {
    fn machine(&self) -> Architecture {
        host::ARCHITECTURE
    }

    fn now(&self) -> u64 {
        host::now()
    }

    fn time_stamp_counter(&self) -> Option<u64> {
        host::time_stamp_counter()
    }

    fn own_cpu_time(&self) -> u64 {
        host::nanoseconds(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0)
    }

    fn process_cpu_time(&self, pid: Tid) -> Option<u64> {
        host::nanoseconds(clock_getcpuclockid(Pid::from_raw(pid as i32)).ok()?)
    }

    fn sleep(&self, duration: u64) {
        match duration {
            0 => thread::yield_now(),
            _ => thread::sleep(Duration::from_nanos(duration)),
        }
    }

    fn seize(&self, tid: Tid) -> Result<(), Errno> {
        if !ptrace::can_wait() {
            return Err(Errno::EOPNOTSUPP);
        }
        ptrace::request(libc::PTRACE_SEIZE as _, tid, ptrace::OPTIONS)
    }

    fn set_options(&self, tid: Tid, options: TraceOptions) -> bool {
        let at_exit = if options.stops_at_exit { libc::PTRACE_O_TRACEEXIT } else { 0 };
        let seccomp = if options.suspends_seccomp { libc::PTRACE_O_SUSPEND_SECCOMP } else { 0 };
        ptrace::request(libc::PTRACE_SETOPTIONS as _, tid, ptrace::OPTIONS | at_exit | seccomp)
            .is_ok()
    }

    fn interrupt(&self, tid: Tid) {
        let _ = ptrace::request(libc::PTRACE_INTERRUPT as _, tid, 0);
    }

    fn kill(&self, pid: Tid) {
        let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
    }

    fn resume(&self, tid: Tid, how: Resume, signal: i32) {
        let request = match how {
            Resume::Continue => libc::PTRACE_CONT,
            Resume::UntilSyscall => libc::PTRACE_SYSCALL,
            Resume::Detach => libc::PTRACE_DETACH,
            Resume::Listen => libc::PTRACE_LISTEN,
        };
        let _ = ptrace::request(request as _, tid, signal);
    }

    fn peek_stop(&self, only: Option<Tid>) -> Option<(Tid, Stop)> {
        ptrace::wait(only, libc::WEXITED | libc::WNOWAIT)
    }

    fn acknowledge_exec(&self, tid: Tid) {
        ptrace::wait(Some(tid), libc::WSTOPPED);
        let former = self.event_tid(tid).unwrap_or(tid);
        self.open_files.borrow_mut().retain(|&known, _| known != tid && known != former);
        self.open_memory_files(tid);
    }

    fn reap(&self, tid: Tid) {
        ptrace::wait(Some(tid), libc::WEXITED);
        self.open_files.borrow_mut().remove(&tid);
    }

    fn event_tid(&self, tid: Tid) -> Option<Tid> {
        ptrace::event_message(tid).map(|other| other as Tid)
    }

    fn registers(&self, tid: Tid) -> Option<Registers> {
        let mut registers = Registers::zeroed(self.machine());
        ptrace::exchange_registers(tid, false, &mut registers.words).then_some(registers)
    }

    fn set_registers(&self, tid: Tid, registers: &Registers) {
        let mut words = registers.words;
        if registers.machine == Architecture::X86_64 && registers.is_64_bit() {
            ptrace::exchange_set(tid, libc::NT_PRSTATUS, true, &mut words[..x86::FS_BASE]);
        } else {
            ptrace::exchange_registers(tid, true, &mut words);
        }
    }

    fn set_gs_base(&self, tid: Tid, base: u64) {
        ptrace::set_register(tid, x86::GS_BASE, base);
    }

    fn first_syscall_argument(&self, tid: Tid) -> Option<u64> {
        ptrace::first_syscall_argument(tid)
    }

    fn thread_pointer(&self, tid: Tid) -> Option<u64> {
        let mut pointer = [0];
        ptrace::exchange_set(tid, ptrace::NT_ARM_TLS, false, &mut pointer).then_some(pointer[0])
    }

    fn set_thread_pointer(&self, tid: Tid, pointer: u64) {
        ptrace::exchange_set(tid, ptrace::NT_ARM_TLS, true, &mut [pointer]);
    }

    fn signal_source(&self, tid: Tid) -> Option<SignalSource> {
        ptrace::signal_source(tid)
    }

    fn move_fault_address(&self, tid: Tid, from: u64, to: u64) {
        ptrace::move_fault_address(tid, from, to);
    }

    fn read(&self, tid: Tid, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let there = RemoteIoVec { base: address as usize, len: length };
        let read = process_vm_readv(
            Pid::from_raw(tid as i32),
            &mut [IoSliceMut::new(&mut bytes)],
            &[there],
        );
        let read = match read {
            Err(Errno::EPERM) => self
                .with_memory_file(
                    tid,
                    |files| &mut files.memory,
                    |file| file.read_at(&mut bytes, address),
                )
                .ok(),
            read => read.ok(),
        };
        bytes.truncate(read.unwrap_or(0));
        bytes
    }

    fn read_ranges(&self, tid: Tid, ranges: &[Range<u64>]) -> Vec<u8> {
        let there = |at: &Range<u64>| RemoteIoVec {
            base: at.start as usize,
            len: (at.end - at.start) as usize,
        };
        let there = Vec::from_iter(ranges.iter().map(there));
        let mut bytes = vec![0; there.iter().map(|range| range.len).sum()];
        let read =
            process_vm_readv(Pid::from_raw(tid as i32), &mut [IoSliceMut::new(&mut bytes)], &there);
        bytes.truncate(read.unwrap_or(0));
        bytes
    }

    fn write(&self, tid: Tid, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.with_memory_file(
            tid,
            |files| &mut files.memory,
            |file| file.write_all_at(bytes, address),
        )
    }

    fn status(&self, tid: Tid) -> Option<Status> {
        Status::read(tid)
    }

    fn has_thread(&self, pid: Tid, tid: Tid) -> bool {
        // SAFETY: the call touches no memory, and sends no signal with the number 0.
        #[expect(unsafe_code)]
        let result = unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, 0) };
        matches!(Errno::result(result), Ok(_) | Err(Errno::EPERM))
    }

    fn threads_of(&self, pid: Tid) -> Vec<Tid> {
        numbers_in(&format!("/proc/{pid}/task"))
    }

    fn usage(&self, tid: Tid) -> Option<Usage> {
        self.with_files(tid, ThreadFiles::usage)
    }

    fn run_state(&self, tid: Tid) -> Option<(RunState, String)> {
        let stat = self.with_files(tid, |files| files.stat.stat())?;
        let state = match stat.state {
            'R' => RunState::Runnable,
            'Z' | 'X' => RunState::Zombie,
            _ => RunState::Blocked,
        };
        Some((state, stat.comm))
    }

    fn last_cpu(&self, tid: Tid) -> Option<u32> {
        self.with_files(tid, |files| files.stat.stat())?.processor?.try_into().ok()
    }

    fn run_on(&self, cpu: Option<u32>) -> nix::Result<()> {
        let (mut one, this_thread) = (CpuSet::new(), Pid::from_raw(0));
        let cpus = match cpu {
            Some(cpu) => one.set(cpu as usize).map(|()| one)?,
            None => sched_getaffinity(Pid::this())?,
        };
        sched_setaffinity(this_thread, &cpus)
    }

    fn blocked_position(&self, tid: Tid) -> Option<Position> {
        self.with_files(tid, ThreadFiles::blocked_position)
    }

    fn used_pages(&self, tid: Tid, range: Range<u64>) -> Vec<Range<u64>> {
        proc_files::used_pages(tid, range.clone()).unwrap_or(vec![range])
    }

    fn page_faults(&self, pid: Tid) -> Option<u64> {
        self.with_files(pid, |files| files.process_stat.stat())
            .map(|stat| stat.minflt + stat.majflt)
    }

    fn read_maps(&self, tid: Tid, wants_more: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<()> {
        self.with_memory_file(
            tid,
            |files| &mut files.maps,
            |file| {
                let (mut text, mut offset, mut piece) = (Vec::new(), 0, [0; 2048]);
                while let length @ 1.. = file.read_at(&mut piece, offset)? {
                    text.extend_from_slice(&piece[..length]);
                    offset += length as u64;
                    let whole = memchr::memrchr(b'\n', &text).map_or(0, |end| end + 1);
                    if !wants_more(text.drain(..whole).as_slice()) {
                        break;
                    }
                }
                Ok(())
            },
        )
    }

    fn program(&self, pid: Tid) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{pid}/exe")).ok()
    }

    fn runs_set_id_program(&self, pid: Tid) -> bool {
        changes_user(Path::new(&format!("/proc/{pid}/exe")))
    }

    fn program_id(&self, pid: Tid) -> Option<ProgramId> {
        fs::metadata(format!("/proc/{pid}/exe"))
            .ok()
            .map(|file| (file.dev(), file.ino(), version(&file)))
    }

    fn environment(&self, pid: Tid) -> Option<Vec<u8>> {
        fs::read(format!("/proc/{pid}/environ")).ok()
    }

    fn descriptor(&self, tid: Tid, descriptor: u64) -> Option<Descriptor> {
        descriptor::describe(tid, descriptor)
    }

    fn lowest_free_descriptor(&self, tid: Tid) -> Option<u64> {
        let open = numbers_in(&format!("/proc/{tid}/fd"));
        (0..).find(|descriptor| !open.contains(descriptor)).map(u64::from)
    }

    fn own_seccomp_filters(&self) -> u32 {
        static FILTERS: LazyLock<u32> =
            LazyLock::new(|| Status::read(std::process::id()).map_or(0, |at| at.seccomp_filters));
        *FILTERS
    }

    fn has_shadow_stacks(&self) -> bool {
        host::has_cpu_flag("user_shstk")
    }

    fn modified(&self, path: &Path, inode: u64) -> Option<SystemTime> {
        path.metadata().ok().filter(|file| file.ino() == inode)?.modified().ok()
    }

    fn mapped_version(&self, tid: Tid, code: &MappedCode) -> Option<Version> {
        Mapping::new(tid, code, self.now()).version()
    }

    fn mapped_content(&self, tid: Tid, code: &MappedCode) -> Option<Content> {
        Mapping::new(tid, code, self.now()).content()
    }

    fn open_shared_file(
        &self,
        tid: Tid,
        descriptor: u64,
        length: u64,
    ) -> io::Result<Box<dyn SharedFile>> {
        Ok(Box::new(Memfd::open(tid, descriptor, length, &self.robust_list)?))
    }
}

fn numbers_in(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
