//! Why the kernel does not let us trace. It gives one error number for almost every reason.

use std::os::unix::fs::MetadataExt;
use std::{fs, process};

use nix::errno::Errno;
use nix::unistd::getuid;

use super::Status;
use super::host::setting;
use crate::error::Error;

pub fn explain(pid: u32, is_our_child: bool, errno: Errno) -> Error {
    let (cause, way_out) = cause(pid, is_our_child, errno);
    let what = if is_our_child { "the command".into() } else { format!("process {pid}") };
    Error::new(format!("cannot trace {what}: {cause}")).advise(way_out)
}

fn cause(pid: u32, is_our_child: bool, errno: Errno) -> (String, &'static str) {
    if errno == Errno::EOPNOTSUPP {
        let way_out = "`soprof record` counts calls and measures time on older kernels.";
        return ("tracing needs Linux 4.7 or later".into(), way_out);
    }
    let status = Status::read(pid);
    let is_root = getuid().is_root();
    if errno == Errno::ESRCH || status.is_none_or(|status| status.is_zombie) {
        return ("it has ended".into(), "Start it with `soprof run -- COMMAND`.");
    }
    if pid == process::id() {
        return ("that is soprof itself".into(), "Give the ID of another process.");
    }
    if let Some(tracer @ 1..) = status.map(|status| status.tracer) {
        let cause = format!("process {tracer} traces it already");
        return (cause, "Leave the debugger, strace or the other soprof first.");
    }
    if let Some(owner) =
        status.map(|status| status.user).filter(|&owner| !is_root && owner != getuid().as_raw())
    {
        // Looking the name up would load the machine's NSS modules, which a static binary cannot do safely.
        return (
            format!("its owner has the user ID {owner}"),
            "Run soprof as that user, or as root.",
        );
    }
    let scope = setting("yama/ptrace_scope").unwrap_or(0);
    let yama = format!("Yama's kernel.yama.ptrace_scope is {scope}");
    let is_secret =
        fs::metadata(format!("/proc/{pid}/mem")).is_ok_and(|at| at.uid() != getuid().as_raw());
    match scope {
        3.. => (yama, "Only a restart of the machine can lower that."),
        2 if !is_root => (yama, "To allow it: sudo sysctl kernel.yama.ptrace_scope=1"),
        1 if !is_root && !is_our_child => (
            yama + ", which allows only a process's own children",
            "Start it with `soprof run -- COMMAND`, or: sudo sysctl kernel.yama.ptrace_scope=0",
        ),
        _ if is_secret && !is_root => (
            "it changed its owner, or made itself not dumpable".into(),
            "Run soprof as root, or start it with `soprof run -- COMMAND`.",
        ),
        _ => (
            format!("a seccomp filter or security module forbids ptrace ({})", errno.desc()),
            "To allow it in a container, add the capability SYS_PTRACE or use another seccomp \
             profile.",
        ),
    }
}
