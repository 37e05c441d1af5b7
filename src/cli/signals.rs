//! Turns three fatal signals into errors.

use std::path::PathBuf;
use std::sync::OnceLock;

use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

use crate::english::list;
use crate::escape::printable;
use crate::load::DEFAULT_RECORDING;

/// Reading a mapped file past its new end raises SIGBUS.
pub fn explain_shrinking_files() {
    extern "C" fn explain(_: libc::c_int) {
        fail(
            "soprof: error: an input file shrank, or its disk failed, while it was being read\n  \
             Let whatever writes the library or the profile finish, then try again.\n",
        );
    }
    handle(Signal::SIGBUS, explain);
}

/// Under a limit on memory, Rust aborts at the first allocation that does not fit.
pub fn explain_lack_of_memory(inputs: &[PathBuf]) {
    static MESSAGE: OnceLock<String> = OnceLock::new();
    extern "C" fn explain(_: libc::c_int) {
        fail(MESSAGE.get().map_or("", String::as_str));
    }
    let limits = [(Resource::RLIMIT_AS, 'v'), (Resource::RLIMIT_DATA, 'd')].into_iter();
    let limits = limits.filter_map(|(resource, flag)| Some((getrlimit(resource).ok()?.0, flag)));
    let Some((bytes, flag)) = limits.min().filter(|&(bytes, _)| bytes != RLIM_INFINITY) else {
        return;
    };
    let files = match inputs {
        [] => DEFAULT_RECORDING.into(),
        _ => list(inputs.iter().map(|path| path.display()), 3),
    };
    let _ = MESSAGE.set(format!(
        "soprof: error: {}: this needs more memory than the limit of {} MiB\n  Raise the limit \
         (ulimit -{flag}), or record less.\n",
        printable(&files),
        bytes >> 20
    ));
    handle(Signal::SIGABRT, explain);
}

fn handle(fatal: Signal, handler: extern "C" fn(libc::c_int)) {
    // SAFETY: the handlers change no state and never return.
    #[expect(unsafe_code)]
    let _ = unsafe { signal(fatal, SigHandler::Handler(handler)) };
}

fn fail(message: &'static str) -> ! {
    // SAFETY: both calls are safe in a signal handler, and the message is static.
    #[expect(unsafe_code)]
    unsafe {
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(1);
    }
}

/// Makes a write past `ulimit -f` fail like any other, so that its draft is cleaned up.
pub fn fail_on_file_size_limit() {
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
}
