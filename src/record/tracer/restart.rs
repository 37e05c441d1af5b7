//! Syscall restart: undoes what a ptrace stop does to a system call.
//!
//! Two things cut a call short only under a tracer: our own interrupt, and a signal that the program
//! ignores, such as SIGCHLD. The kernel restarts most calls by itself. The others fail with EINTR, or
//! return having moved only a part of their data.
//!
//! A call that has failed is made again. For one that has moved a part, `transfers` works out a
//! second call, which the thread makes through the `gadget`. Either way the thread is resumed until
//! that call's entry and exit. After the gadget it gets its own registers back, with the whole result.
//! A signal that has a handler, or job control, cuts the call short as it would without us.

use nix::errno::Errno;
use nix::libc;

use super::gadget::Gadget;
use super::syscall::{self, EINTR, KERNEL_RESTARTS, Syscall};
use super::transfers::{self, Rest, rest_of};
use crate::model::gadget::FRAME_BYTES;
use crate::record::kernel::{Kernel, Position, Stop, Tid};

/// A retry can fail with EINTR although no stop follows, if another thread has taken the signal that
/// woke it. After more such failures in a row than this, the error is taken to be the call's own.
const MAX_UNEXPLAINED_FAILURES: u32 = 4;
/// A handler that has not returned after this many stops is taken to have left by `longjmp`.
const MAX_STOPS_IN_HANDLER: u32 = 200;

/// The thread that has stopped, and what a restart needs from the tracer.
pub struct Context<'c> {
    pub kernel: &'c dyn Kernel,
    pub tid: Tid,
    /// Whether we have interrupted the thread since its last stop.
    pub was_interrupted: bool,
    pub gadget: &'c mut dyn FnMut() -> Option<Gadget>,
    /// This is told in a sentence how a call may have come out differently.
    pub report: &'c mut dyn FnMut(String),
}

/// The restart state of one thread.
#[derive(Default)]
pub struct SyscallRestart {
    retry: Option<Retry>,
    handlers: Vec<Handler>,
    /// Whether job control or an error has ended the last call, whose result then stands until the next.
    is_result_final: bool,
}

#[derive(Clone, Copy)]
struct Retry {
    /// The call as the program made it, with its result so far.
    original: Syscall,
    kind: Kind,
    phase: Phase,
    /// Each restart resets the call's timeout, so the first deadline is kept here.
    deadline: Option<u64>,
    unexplained_failures: u32,
    /// Whether the next piece can be moved without waiting, as far as is known.
    is_ready: bool,
}

/// What the second call's result means.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// The same call is made in place, and its result is the program's.
    Again,
    /// The result of the call with this number adds to the first call's.
    More(i64),
    /// It is `ppoll`, with its `pollfd` at this address. The call for more follows.
    Poll(u64),
    /// The first call's result stands.
    Wait,
}

/// How far the repeated call has come.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Prepared,
    Entered,
    /// It was cut short too, and the thread has its own registers again.
    CutShort,
}

/// A signal handler that is running on AArch64, where its return could pass for the return of a call
/// that we cut short. It is followed until the thread is past that call.
struct Handler {
    returns_to: Position,
    has_returned: bool,
    stops: u32,
}

impl SyscallRestart {
    /// Returns whether the thread should stop at its next entry to or exit from a system call.
    pub fn on_stop(&mut self, context: &mut Context, stop: Stop) -> bool {
        if stop == Stop::Syscall {
            self.is_result_final = false;
            self.on_syscall_stop(context);
        } else {
            if let Some(retry) = &mut self.retry {
                context.kernel.set_registers(context.tid, &retry.original.returning());
                retry.phase = Phase::CutShort;
            }
            if stop == Stop::Group {
                self.retry = None;
                self.is_result_final = Syscall::of(context.kernel, context.tid).is_some();
            } else if matches!(stop, Stop::Interrupt | Stop::Signal(_)) && !self.is_result_final {
                self.retry = self.prepare_retry(context, stop);
            }
        }
        self.retry.is_some() || !self.handlers.is_empty() || self.is_result_final
    }

    /// Whether a call was cut short, and has not been entered again. If soprof left a thread at that
    /// entry, the kernel would wake it as for a signal, and the call would fail.
    pub fn awaits_stop(&self) -> bool {
        self.retry.is_some_and(|retry| retry.phase != Phase::Entered)
    }

    /// Returns the call that is being made again.
    pub fn call_mut(&mut self) -> Option<&mut Syscall> {
        self.retry.as_mut().map(|retry| &mut retry.original)
    }

    pub fn uses_gadget(&self) -> bool {
        self.retry.is_some_and(|retry| retry.kind != Kind::Again)
    }

    /// Returns `None` if the thread should go on with the result that it has.
    fn prepare_retry(&mut self, context: &mut Context, stop: Stop) -> Option<Retry> {
        let &mut Context { kernel, tid, .. } = context;
        let runs_handler = || match stop {
            Stop::Signal(signal) => kernel.status(tid).is_none_or(|at| at.has_handler(signal)),
            _ => false,
        };
        if let Some(returns_to) = syscall::ambiguous_return(kernel, tid) {
            if runs_handler() {
                self.handlers.push(Handler { returns_to, has_returned: false, stops: 0 });
            }
            if self.handlers.iter().any(|handler| handler.returns_to == returns_to) {
                return None;
            }
        }
        let (mut original, deadline, mut unexplained_failures) = match self.retry {
            Some(retry) => (retry.original, retry.deadline, retry.unexplained_failures),
            None => (Syscall::of(kernel, tid)?, None, 0),
        };
        if stop != Stop::Interrupt {
            unexplained_failures = 0;
        }
        let rest = match original.result {
            // `close` has closed its descriptor even when it fails.
            EINTR if original.number != libc::SYS_close => Rest::Again,
            1.. => rest_of(kernel, tid, &original)?,
            _ => return None,
        };
        if runs_handler() {
            return None;
        }
        let timeout = timeout_of(kernel, tid, &original);
        let deadline = deadline.or_else(|| kernel.now().checked_add(timeout?.0));
        // Each restart resets the timeout, so frequent signals would block forever. Enforce the
        // first deadline.
        if let Some(((_, result), deadline)) = timeout.zip(deadline)
            && kernel.now() >= deadline
        {
            original.result =
                if original.result == EINTR { result.into() } else { original.result };
            kernel.set_registers(tid, &original.returning());
            return None;
        }
        let is_ready = self.retry.is_some_and(|retry| retry.is_ready);
        let mut through_gadget = |call, kind| {
            let (gadget, adds_result) = ((context.gadget)()?, matches!(kind, Kind::More(_)));
            Some((
                kind,
                gadget.prepare(kernel, tid, call, &original.returning(), adds_result).ok()?,
            ))
        };
        let prepared = match rest {
            Rest::Again => Ok((Kind::Again, original.repeating())),
            Rest::More(call) => {
                // This is below the gadget's frame, and the flags that it pushes.
                let place = original.returning().position().stack_pointer - FRAME_BYTES - 16;
                let polls = !is_ready
                    && transfers::poll_before(kernel, tid, call).is_some_and(|polled| {
                        kernel.write(tid, place, &polled.to_le_bytes()).is_ok()
                    });
                match polls {
                    true => {
                        through_gadget((libc::SYS_ppoll, [place, 1, 0, 0, 0, 0]), Kind::Poll(place))
                    }
                    false => through_gadget(call, Kind::More(call.0)),
                }
                .ok_or("a transfer")
            }
            Rest::Wait(call) => through_gadget(call, Kind::Wait).ok_or("io_uring_enter"),
            Rest::Lost(name) => Err(name),
        };
        let report = |name| {
            (context.report)(format!(
                "Tracing may have made {name} return early, with only a part of its work done."
            ))
        };
        let (kind, registers) = prepared.map_err(report).ok()?;
        kernel.set_registers(tid, &registers);
        Some(Retry {
            original,
            kind,
            phase: Phase::Prepared,
            deadline,
            unexplained_failures,
            is_ready,
        })
    }

    fn on_syscall_stop(&mut self, context: &mut Context) {
        let &mut Context { kernel, tid, was_interrupted, .. } = context;
        let Some(registers) = kernel.registers(tid) else { return };
        self.handlers.retain_mut(|handler| !handler.is_over(registers.position()));
        let Some(mut retry) = self.retry.take() else { return };
        if retry.phase == Phase::Prepared {
            self.retry = Some(Retry { phase: Phase::Entered, ..retry });
            return;
        }
        let result = registers.syscall_result();
        let has_failed =
            result == EINTR || retry.kind != Kind::Again && KERNEL_RESTARTS.contains(&result);
        let has_more = match retry.kind {
            Kind::More(_) if result > 0 => {
                retry.original.result += result;
                rest_of(kernel, tid, &retry.original).is_some()
            }
            Kind::More(number)
                if result < 0 && !has_failed && transfers::has_taken_error(number, result) =>
            {
                (context.report)(format!(
                    "Tracing kept an error of a socket from the program: {}.",
                    Errno::from_raw(-result as i32).desc()
                ));
                false
            }
            Kind::Poll(place) if result > 0 => {
                !kernel.read_word(tid, place).is_none_or(transfers::is_broken)
            }
            _ => false,
        };
        if retry.kind != Kind::Again {
            kernel.set_registers(tid, &retry.original.returning());
            // The error may raise SIGPIPE, whose stop would pass for another interruption.
            self.is_result_final = !has_more && !has_failed && result <= 0;
        }
        let is_piece_whole = result as u64 == registers.syscall_arguments()[2];
        retry.is_ready = has_more && (is_piece_whole || matches!(retry.kind, Kind::Poll(_)));
        retry.unexplained_failures =
            if has_failed && !was_interrupted { retry.unexplained_failures + 1 } else { 0 };
        if has_more || has_failed && retry.unexplained_failures <= MAX_UNEXPLAINED_FAILURES {
            // If another thread has taken the signal, no stop would follow at which to retry.
            kernel.interrupt(tid);
            self.retry = Some(Retry { phase: Phase::CutShort, ..retry });
        }
    }
}

impl Handler {
    /// `sigreturn` ends at the handler's return address, or one instruction earlier if the kernel
    /// makes the call again. Either way, the stop after that one belongs to a new call.
    fn is_over(&mut self, now: Position) -> bool {
        let is_back = now.stack_pointer == self.returns_to.stack_pointer
            && self.returns_to.pc.wrapping_sub(now.pc) <= 4;
        self.stops += 1;
        self.stops > MAX_STOPS_IN_HANDLER || std::mem::replace(&mut self.has_returned, is_back)
    }
}

/// Returns a call's timeout in nanoseconds, and its result when that has passed.
fn timeout_of(kernel: &dyn Kernel, tid: Tid, call: &Syscall) -> Option<(u64, i32)> {
    const IORING_ENTER_EXT_ARG: u64 = 1 << 3;
    const IORING_ENTER_ABS_TIMER: u64 = 1 << 5;
    let timespec = |at: u64| {
        let (seconds, nanoseconds) = (kernel.read_word(tid, at)?, kernel.read_word(tid, at + 8)?);
        seconds.checked_mul(1_000_000_000)?.checked_add(nanoseconds)
    };
    let milliseconds = |count: u64| Some(u64::try_from(count as i32).ok()? * 1_000_000);
    let [_, _, third, fourth, fifth, _] = call.arguments;
    Some(match call.number {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => (milliseconds(fourth)?, 0),
        libc::SYS_epoll_pwait => (milliseconds(fourth)?, 0),
        libc::SYS_epoll_pwait2 => (timespec(fourth)?, 0),
        libc::SYS_semtimedop => (timespec(fourth)?, -libc::EAGAIN),
        libc::SYS_rt_sigtimedwait => (timespec(third)?, -libc::EAGAIN),
        libc::SYS_io_getevents => (timespec(fifth)?, 0),
        // With this flag, the fifth argument is a struct that ends with the address of the timeout.
        libc::SYS_io_uring_enter
            if fourth & (IORING_ENTER_EXT_ARG | IORING_ENTER_ABS_TIMER) == IORING_ENTER_EXT_ARG =>
        {
            (timespec(kernel.read_word(tid, fifth + 16)?)?, -libc::ETIME)
        }
        _ => return None,
    })
}
