//! Remote system calls: a stopped thread makes them for soprof, and then gets its state back.

use std::io;

use nix::errno::Errno;

use super::gadget::Gadget;
use super::syscall::restarted;
use super::wait::await_stop;
use crate::record::kernel::{Call, Kernel, Registers, Resume, Stop, Tid, TraceOptions};

/// The frames of the calls and the scratch room lie within this many bytes below the stack pointer.
const STACK_BYTES: u64 = 1024;

/// The thread must be held, or be where it can lose what a system call changes: at its start, or in the
/// loader hook. It gets its registers back when this is dropped.
pub struct Remote<'t> {
    pub kernel: &'t dyn Kernel,
    pub tid: Tid,
    /// The tracer's record of the thread's stop, which a signal can change.
    stop: &'t mut Option<Stop>,
    registers: Registers,
    gadget: Gadget,
    /// The options to go back to, if the thread's seccomp filters were suspended.
    options: Option<TraceOptions>,
    /// A call that the thread makes by itself if soprof dies before it has set this to `None` again.
    cleanup: Option<Call>,
    /// What a thread that is held had below its stack pointer, where a small stack may have a neighbour.
    held_stack: Option<Vec<u8>>,
}

impl<'t> Remote<'t> {
    /// Fails if the thread has a seccomp filter that soprof does not share, and cannot suspend.
    pub(super) fn new(
        kernel: &'t dyn Kernel,
        tid: Tid,
        stop: &'t mut Option<Stop>,
        options: TraceOptions,
        gadget: Gadget,
    ) -> io::Result<Self> {
        let registers = kernel.registers(tid).ok_or(Errno::ESRCH)?;
        let has_own_filter =
            kernel.status(tid).is_some_and(|at| at.seccomp_filters > kernel.own_seccomp_filters());
        if has_own_filter
            && !kernel.set_options(tid, TraceOptions { suspends_seccomp: true, ..options })
        {
            return Err(io::Error::other(
                "it has a seccomp filter, which might kill it for a system call of soprof's",
            ));
        }
        let below = registers.position().stack_pointer.wrapping_sub(STACK_BYTES);
        Ok(Self {
            held_stack: stop.is_none().then(|| kernel.read(tid, below, STACK_BYTES as usize)),
            kernel,
            tid,
            stop,
            registers,
            gadget,
            options: has_own_filter.then_some(options),
            cleanup: None,
        })
    }

    /// Fails with [`io::ErrorKind::Interrupted`] if a signal with a handler comes first. The thread
    /// then takes that when it is resumed, and can make no more calls.
    pub fn syscall(&mut self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        if matches!(self.stop, Some(Stop::Signal(_) | Stop::Exiting)) {
            return Err(Errno::EINTR.into());
        }
        let mut registers = self.registers;
        if self.is_held() {
            registers = self.gadget.keep_all(self.kernel, self.tid, &restarted(registers))?;
        }
        for call in self.cleanup.into_iter().chain([call(number, arguments)]) {
            registers = self.gadget.prepare(self.kernel, self.tid, call, &registers, false)?;
        }
        self.kernel.set_registers(self.tid, &registers);
        run_to_syscall_stop(self.kernel, self.tid, self.stop)?;
        match run_to_syscall_stop(self.kernel, self.tid, self.stop)?.syscall_result() {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    /// Runs `work`, and then makes one more call. The thread makes that even if soprof dies meanwhile.
    pub fn with_cleanup<T>(
        &mut self,
        number: i64,
        arguments: &[u64],
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.cleanup = Some(call(number, arguments));
        let result = work(self);
        self.cleanup = None;
        let made = self.syscall(number, arguments);
        // The thread makes the call by itself then, once its handler has returned.
        if self.is_held() && made.is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {
            let (kernel, tid, cleanup) = (self.kernel, self.tid, call(number, arguments));
            let after = self.gadget.keep_all(kernel, tid, &restarted(self.registers));
            if let Ok(calling) =
                after.and_then(|after| self.gadget.prepare(kernel, tid, cleanup, &after, false))
            {
                (self.registers, self.held_stack) = (calling, Some(Vec::new()));
            }
        }
        result
    }

    /// Whether the thread was stopped anywhere, by [`super::Tracer::hold`].
    pub fn is_held(&self) -> bool {
        self.held_stack.is_some()
    }

    /// Returns the address of room on the thread's stack, below all that the calls use.
    pub fn scratch(&self) -> u64 {
        self.registers.position().stack_pointer - STACK_BYTES
    }
}

impl Drop for Remote<'_> {
    fn drop(&mut self) {
        self.kernel.set_registers(self.tid, &self.registers);
        if let Some(options) = self.options {
            self.kernel.set_options(self.tid, options);
        }
        if let Some(bytes) = &self.held_stack {
            let _ = self.kernel.write(self.tid, self.scratch(), bytes);
            // The kernel restarts a system call only on the way from this kind of stop.
            if self.stop.is_none() {
                self.kernel.interrupt(self.tid);
                self.kernel.resume(self.tid, Resume::Continue, 0);
                await_stop(self.kernel, self.tid);
            }
        }
    }
}

/// Fills the arguments up with zeros.
pub fn call(number: i64, arguments: &[u64]) -> Call {
    (number, std::array::from_fn(|at| *arguments.get(at).unwrap_or(&0)))
}

/// Runs the thread to its next entry to or exit from a system call, and returns its registers there.
/// A stop that the tracer's owner must see ends that early, and is put into `record`.
pub fn run_to_syscall_stop(
    kernel: &dyn Kernel,
    tid: Tid,
    record: &mut Option<Stop>,
) -> io::Result<Registers> {
    let (mut signal, mut is_in_group_stop) = (0, false);
    let last = loop {
        kernel.resume(tid, Resume::UntilSyscall, std::mem::take(&mut signal));
        match await_stop(kernel, tid).ok_or(Errno::ESRCH)? {
            Stop::Signal(other) if kernel.status(tid).is_some_and(|at| !at.has_handler(other)) => {
                signal = other
            }
            stop @ (Stop::Syscall | Stop::Signal(_) | Stop::Exiting) => break stop,
            stop => is_in_group_stop |= stop == Stop::Group,
        }
    };
    // An interrupt makes the kernel report the group-stop again.
    if is_in_group_stop {
        kernel.interrupt(tid);
    }
    if last != Stop::Syscall {
        *record = Some(last);
        return Err(if last == Stop::Exiting { Errno::ESRCH } else { Errno::EINTR }.into());
    }
    Ok(kernel.registers(tid).ok_or(Errno::ESRCH)?)
}
