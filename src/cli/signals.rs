//! Turns two fatal signals into errors.

use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

/// Reading a mapped file past its new end raises SIGBUS.
pub fn explain_shrinking_files() {
    extern "C" fn explain(_: libc::c_int) {
        const MESSAGE: &str = "soprof: error: an input file shrank, or its disk failed, while it \
                               was being read\n  Let whatever writes the library or the profile \
                               finish, then try again.\n";
        // SAFETY: both calls are safe in a signal handler, and the message is static.
        #[expect(unsafe_code)]
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(1);
        }
    }
    // SAFETY: the handler touches no state and never returns.
    #[expect(unsafe_code)]
    let _ = unsafe { signal(Signal::SIGBUS, SigHandler::Handler(explain)) };
}

/// Makes a write past `ulimit -f` fail like any other, so that its draft is cleaned up.
pub fn fail_on_file_size_limit() {
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
}
