//! A second thread for work that takes only milliseconds.

use std::thread::{self, Scope, ScopedJoinHandle};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// Starts `work` on another CPU. `None` if there is no other, or no thread to be had.
///
/// Left alone, a new thread often starts on its parent's CPU and stalls it for a millisecond or two.
pub fn start<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Option<ScopedJoinHandle<'scope, T>> {
    let this_thread = Pid::from_raw(0);
    let mut others = sched_getaffinity(this_thread).ok()?;
    others.unset(sched_getcpu().ok()?).ok()?;
    if others == CpuSet::new() {
        return None;
    }
    let moved = move || {
        let _ = sched_setaffinity(this_thread, &others);
        work()
    };
    thread::Builder::new().spawn_scoped(scope, moved).ok()
}
