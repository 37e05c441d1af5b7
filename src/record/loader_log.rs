//! What `LD_DEBUG=files` says was loaded. ld.so writes one log for each process:
//!
//! ```text
//!   1234:  file=libz.so.1 [0];  generating link map
//!   1234:  calling init: /lib/x86_64-linux-gnu/libz.so.1
//! ```

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::elf::is_system_path;

pub const LOG_PREFIX: &str = "log";

pub struct Loaded {
    /// The string that ld.so was asked for.
    pub name: PathBuf,
    /// The files that it found for that string, in any of the processes.
    pub paths: Vec<PathBuf>,
}

/// The libraries in the logs in `folder`, the user's own first.
pub fn read(folder: &Path) -> Vec<Loaded> {
    let (mut names, mut paths) = (BTreeSet::new(), BTreeSet::new());
    let logs = fs::read_dir(folder).into_iter().flatten().flatten();
    let logs = logs.filter(|log| log.file_name().as_bytes().starts_with(LOG_PREFIX.as_bytes()));
    for text in logs.flat_map(|log| fs::read(log.path())) {
        let messages = text
            .split(|&byte| byte == b'\n')
            .filter_map(|line| line.splitn(2, |&byte| byte == b'\t').nth(1));
        for message in messages {
            let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
            paths.extend(message.strip_prefix(b"calling init: ").map(path));
            let mapped = message
                .strip_prefix(b"file=")
                .and_then(|rest| rest.strip_suffix(b"];  generating link map"));
            names.extend(
                mapped.and_then(|rest| Some(path(&rest[..memchr::memmem::rfind(rest, b" [")?]))),
            );
        }
    }
    let describe = |name: PathBuf| Loaded {
        paths: paths.iter().filter(|path| path.ends_with(&name)).cloned().collect(),
        name,
    };
    let mut loaded: Vec<_> = names.into_iter().map(describe).collect();
    loaded.sort_by_key(|library| library.paths.first().is_some_and(|path| is_system_path(path)));
    loaded
}
