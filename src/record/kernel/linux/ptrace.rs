//! The `ptrace` and `waitid` calls.

use std::mem::MaybeUninit;

use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::getpid;

use crate::record::kernel::{SignalSource, Stop, Tid};
use crate::record::request::Exit;

pub const OPTIONS: c_int = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACESYSGOOD;
pub const NT_ARM_TLS: c_int = 0x401;
const SYSCALL_TRAP: c_int = libc::SIGTRAP | 0x80;
const PTRACE_EVENT_STOP: c_int = 128;

/// Before Linux 4.7 `waitid` refuses the flags that [`wait`] needs, so a tracee would stay stopped.
pub fn can_wait() -> bool {
    // No process is its own child, so a newer kernel answers ECHILD.
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::__WALL;
    waitid(Id::Pid(getpid()), flags) != Err(Errno::EINVAL)
}

/// Asks about the thread `only`, or about all that the calling thread traces. It never blocks.
pub fn wait(only: Option<Tid>, flags: c_int) -> Option<(Tid, Stop)> {
    let kind = if only.is_some() { libc::P_PID } else { libc::P_ALL };
    // Without __WNOTHREAD, soprof's other children would be reported too.
    let flags = flags | libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD;
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    // SAFETY: zeros are a valid `siginfo_t`, and `waitid` fills in the fields of a child's.
    #[expect(unsafe_code)]
    let (code, tid, status) = unsafe {
        libc::waitid(kind, only.unwrap_or(0), info.as_mut_ptr(), flags);
        let info = info.assume_init();
        (info.si_code, info.si_pid(), info.si_status())
    };
    let stop = match (code, status >> 8, status & 0xff) {
        (libc::CLD_EXITED, ..) => Stop::Exited(Exit::Code(status as u8)),
        (libc::CLD_KILLED | libc::CLD_DUMPED, ..) => Stop::Exited(Exit::Signal(status)),
        (_, 0, SYSCALL_TRAP) => Stop::Syscall,
        (_, 0, signal) => Stop::Signal(signal),
        (_, PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Interrupt,
        (_, PTRACE_EVENT_STOP, _) => Stop::Group,
        (_, libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
        (_, libc::PTRACE_EVENT_EXIT, _) => Stop::Exiting,
        _ => Stop::Clone,
    };
    (tid != 0).then_some((tid as Tid, stop))
}

/// Makes a request whose data is a number.
pub fn request(request: u32, tid: Tid, number: c_int) -> Result<(), Errno> {
    // SAFETY: the callers' requests touch none of our memory.
    #[expect(unsafe_code)]
    let done = unsafe { libc::ptrace(request as _, tid, 0_usize, number as usize) };
    Errno::result(done).map(drop)
}

pub fn event_message(tid: Tid) -> Option<u64> {
    let mut message = 0_u64;
    // SAFETY: the kernel writes one word.
    #[expect(unsafe_code)]
    let done = unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, tid, 0_usize, &raw mut message) };
    (done == 0).then_some(message)
}

/// Sets the word of `user_regs_struct` with this index, on x86-64.
pub fn set_register(tid: Tid, index: usize, value: u64) {
    // SAFETY: the request touches none of our memory.
    #[expect(unsafe_code)]
    unsafe {
        libc::ptrace(libc::PTRACE_POKEUSER, tid, 8 * index, value);
    }
}

pub fn signal_source(tid: Tid) -> Option<SignalSource> {
    use libc::{SI_QUEUE, SI_TKILL, SI_USER, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    // SAFETY: zeros are a valid `siginfo_t`, the kernel writes one, and all its fields are integers.
    #[expect(unsafe_code)]
    let (done, info, sender) = unsafe {
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed().assume_init();
        (libc::ptrace(libc::PTRACE_GETSIGINFO, tid, 0_usize, &raw mut info), info, info.si_pid())
    };
    (done == 0).then_some(match (info.si_signo, info.si_code) {
        (_, SI_USER | SI_QUEUE | SI_TKILL) => SignalSource::Process(sender as Tid),
        // This one tells of bad memory anywhere in the process.
        (SIGBUS, libc::BUS_MCEERR_AO) => SignalSource::Kernel,
        (SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGTRAP | SIGSYS, 1..) => SignalSource::Fault,
        _ => SignalSource::Kernel,
    })
}

pub fn move_fault_address(tid: Tid, from: u64, to: u64) {
    /// `si_addr` follows three `int`s and their padding.
    const ADDRESS: usize = 2;
    let mut info = [0_u64; size_of::<libc::siginfo_t>() / 8];
    // SAFETY: the kernel reads or writes one `siginfo_t`.
    #[expect(unsafe_code)]
    let exchange =
        |request, info: *mut u64| unsafe { libc::ptrace(request, tid, 0_usize, info) == 0 };
    if exchange(libc::PTRACE_GETSIGINFO, info.as_mut_ptr()) && info[ADDRESS] == from {
        info[ADDRESS] = to;
        exchange(libc::PTRACE_SETSIGINFO, info.as_mut_ptr());
    }
}

/// Reads or writes a whole register set.
pub fn exchange_set(tid: Tid, set: c_int, is_write: bool, words: &mut [u64]) -> bool {
    let request = if is_write { libc::PTRACE_SETREGSET } else { libc::PTRACE_GETREGSET };
    let mut room = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(words) };
    // SAFETY: the kernel keeps within `room`.
    #[expect(unsafe_code)]
    let done = unsafe { libc::ptrace(request, tid, set as usize, &raw mut room) };
    done == 0 && room.iov_len == size_of_val(words)
}

/// Unlike a register set, these requests give a 32-bit thread's registers in the 64-bit layout.
#[cfg(target_arch = "x86_64")]
pub fn exchange_registers(tid: Tid, is_write: bool, words: &mut [u64; 34]) -> bool {
    let request = if is_write { libc::PTRACE_SETREGS } else { libc::PTRACE_GETREGS };
    // SAFETY: the kernel reads or writes one `user_regs_struct`, which has 27 words.
    #[expect(unsafe_code)]
    let done = unsafe { libc::ptrace(request, tid, 0_usize, words.as_mut_ptr()) };
    done == 0
}

#[cfg(target_arch = "aarch64")]
pub fn exchange_registers(tid: Tid, is_write: bool, words: &mut [u64; 34]) -> bool {
    exchange_set(tid, libc::NT_PRSTATUS, is_write, words)
}

/// The kernel keeps a copy of the argument, and shows it at a seccomp stop, so the current stop is
/// made to look like one while we ask. `/proc` would show the copy once the call's number is set
/// again, but setting that number overwrites it.
pub fn first_syscall_argument(tid: Tid) -> Option<u64> {
    const PTRACE_GET_SYSCALL_INFO: u32 = 0x420e;
    // The answer has a header of three words, the call's number, and its arguments.
    let mut call = [0_u64; 5];
    let room = size_of_val(&call);
    // SAFETY: zeros are a valid `siginfo_t`. The kernel reads or writes one, or `room` bytes.
    #[expect(unsafe_code)]
    let length = unsafe {
        let mut real = MaybeUninit::<libc::siginfo_t>::zeroed().assume_init();
        (libc::ptrace(libc::PTRACE_GETSIGINFO, tid, 0_usize, &raw mut real) == 0).then_some(())?;
        let mut pretended = real;
        pretended.si_code = libc::SIGTRAP | libc::PTRACE_EVENT_SECCOMP << 8;
        libc::ptrace(libc::PTRACE_SETSIGINFO, tid, 0_usize, &raw const pretended);
        let length = libc::ptrace(PTRACE_GET_SYSCALL_INFO as _, tid, room, &raw mut call);
        libc::ptrace(libc::PTRACE_SETSIGINFO, tid, 0_usize, &raw const real);
        length
    };
    (length >= room as i64).then_some(call[4])
}
