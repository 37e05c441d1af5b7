//! Undoes what a stop does to a system call on x86-64.
//!
//! Two things cut a call short only under a tracer: our own interruption, and a signal that the
//! program ignores, such as SIGCHLD. The kernel restarts most calls. The rest fail with EINTR, or
//! return having moved only a part of their data.

use std::fs;
use std::time::{Duration, Instant};

use nix::libc::{self, c_long, user_regs_struct};

use super::{Status, Stop, Tracee};

const EINTR: u64 = -libc::EINTR as u64;
/// Tells the kernel to make the call again, or to give EINTR if a handler runs first.
const ERESTARTNOHAND: u64 = -514_i64 as u64;
const CODE_SEGMENT_64: u64 = 0x33;
const CLOSE_32: c_long = 6;
/// Devices that always fill a buffer, unless a signal comes.
const ENDLESS: [&str; 3] = ["/dev/zero", "/dev/urandom", "/dev/random"];

#[derive(Default)]
pub struct Repair {
    rest: Option<Rest>,
    restarted: Option<Restarted>,
    has_given_up: bool,
}

/// A second call, which moves the rest of a transfer.
struct Rest {
    /// As the first call left them.
    registers: user_regs_struct,
    is_entered: bool,
}

/// A call whose timeout starts anew each time that it is made again.
struct Restarted {
    deadline: Instant,
    is_entered: bool,
}

impl Repair {
    /// Returns whether the thread should stop at its next entry to or exit from a system call.
    pub fn mend(&mut self, tracee: Tracee, stop: Stop) -> bool {
        if stop == Stop::SystemCall {
            return self.follow(tracee);
        }
        if let Some(rest) = self.rest.take() {
            tracee.set_registers(rest.registers);
        }
        let deadline = self.restarted.take().map(|call| call.deadline);
        let is_ours = matches!(stop, Stop::Interrupted | Stop::Signal(_));
        let registers = if is_ours { tracee.registers() } else { None };
        let Some(registers) = registers.filter(|at| at.orig_rax as i64 >= 0) else { return false };
        if registers.rax == EINTR || registers.rax == ERESTARTNOHAND && deadline.is_some() {
            self.restart(tracee, registers, deadline);
        } else if let Some(rest) = rest_of(tracee, registers).filter(|_| !self.has_given_up)
            && !runs_handler(tracee, stop)
        {
            tracee.set_registers(rest);
            self.rest = Some(Rest { registers, is_entered: false });
        }
        self.rest.is_some() || self.restarted.is_some()
    }

    /// Returns whether the thread must be stopped once more before it is left alone.
    pub fn give_up(&mut self) -> bool {
        self.has_given_up = true;
        self.rest.is_some()
    }

    fn restart(&mut self, tracee: Tracee, call: user_regs_struct, deadline: Option<Instant>) {
        let is_64_bit = call.cs == CODE_SEGMENT_64;
        // Its descriptor is closed all the same.
        if call.orig_rax as c_long == if is_64_bit { libc::SYS_close } else { CLOSE_32 } {
            return;
        }
        let mut rax = ERESTARTNOHAND;
        if let Some((timeout, result)) = timeout_of(tracee, &call).filter(|_| is_64_bit)
            && let Some(deadline) = deadline.or(Instant::now().checked_add(timeout))
        {
            // Or a stream of ignored signals would keep it from ever timing out.
            if Instant::now() >= deadline {
                rax = result as u64;
            } else {
                self.restarted = Some(Restarted { deadline, is_entered: false });
            }
        }
        tracee.set_registers(user_regs_struct { rax, ..call });
    }

    /// At the entry to or the exit from a system call.
    fn follow(&mut self, tracee: Tracee) -> bool {
        let Some(now) = tracee.registers() else { return false };
        if let Some(Rest { is_entered: is_entered @ false, .. }) = &mut self.rest {
            *is_entered = true;
        } else if let Some(Rest { registers, .. }) = self.rest.take() {
            let rax = registers.rax + (now.rax as i64).max(0) as u64;
            tracee.set_registers(user_regs_struct { rax, ..registers });
        } else if let Some(Restarted { is_entered: is_entered @ false, .. }) = &mut self.restarted {
            *is_entered = true;
        } else if now.rax != EINTR {
            self.restarted = None;
        } else if let Some(call) = self.restarted.take() {
            self.restart(tracee, now, Some(call.deadline));
            // If another thread has taken the signal, no stop would follow to act on the result.
            tracee.interrupt();
        }
        self.rest.is_some() || self.restarted.is_some()
    }
}

fn runs_handler(tracee: Tracee, stop: Stop) -> bool {
    let Stop::Signal(signal) = stop else { return false };
    Status::read(tracee.0).is_none_or(|status| status.has_handler(signal))
}

/// A call's timeout, and what it returns when that has passed.
fn timeout_of(tracee: Tracee, call: &user_regs_struct) -> Option<(Duration, i32)> {
    let timespec = |at: u64| {
        let (seconds, nanoseconds) = (tracee.read_word(at)?, tracee.read_word(at + 8)?);
        Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds))
    };
    Some(match call.orig_rax as c_long {
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => {
            (Duration::from_millis((call.r10 as i32).try_into().ok()?), 0)
        }
        libc::SYS_epoll_pwait2 => (timespec(call.r10)?, 0),
        libc::SYS_semtimedop => (timespec(call.r10)?, -libc::EAGAIN),
        libc::SYS_rt_sigtimedwait => (timespec(call.rdx)?, -libc::EAGAIN),
        _ => return None,
    })
}

/// The registers for the rest of a transfer that would have been whole.
fn rest_of(tracee: Tracee, mut call: user_regs_struct) -> Option<user_regs_struct> {
    // `syscall` leaves its return address in rcx. It differs once a handler has been set up.
    let moved = Some(call.rax).filter(|&moved| moved as i64 > 0 && call.rcx == call.rip)?;
    let (number, descriptor, flags) = (call.orig_rax as c_long, call.rdi, call.r10 as i32);
    let is_endless = || {
        let file = fs::read_link(format!("/proc/{}/fd/{descriptor}", tracee.0));
        file.is_ok_and(|file| ENDLESS.iter().any(|device| file.as_os_str() == *device))
    };
    let waits_for_all = flags & (libc::MSG_WAITALL | libc::MSG_PEEK) == libc::MSG_WAITALL;
    let (buffer, length) = match number {
        libc::SYS_write | libc::SYS_sendto => (&mut call.rsi, &mut call.rdx),
        libc::SYS_recvfrom if waits_for_all && call.r8 == 0 => (&mut call.rsi, &mut call.rdx),
        libc::SYS_read if moved < call.rdx && is_endless() => (&mut call.rsi, &mut call.rdx),
        libc::SYS_getrandom => (&mut call.rdi, &mut call.rsi),
        _ => return None,
    };
    *length = length.checked_sub(moved).filter(|&left| left > 0)?;
    *buffer += moved;
    Some(user_regs_struct { rax: ERESTARTNOHAND, ..call })
}
