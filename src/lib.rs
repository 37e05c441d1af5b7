//! Tells where the time goes in a shared library, without ever loading it.
//!
//! [`load`] takes what the `soprof` command takes: an ELF file and its `LD_PROFILE` data or
//! `gmon.out`, a gperftools, perf, pprof or folded profile, a recording folder or a JSON report.
//!
//! ```
//! let library = "tests/samples/x86_64/libsample.so";
//! let profile = soprof::load([library, "tests/samples/x86_64/libsample.so.profile"])?;
//!
//! let hottest = &profile.functions[0];
//! assert_eq!((hottest.name.as_str(), hottest.self_samples), ("hot_static", 76));
//! for note in &profile.notes {
//!     eprintln!("{}: {}", note.kind, note.message);
//! }
//! soprof::write(&profile, soprof::Format::Text, std::io::stdout())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// The recorder exists only for these.
#![cfg_attr(not(can_trace), allow(dead_code, unused_imports))]

mod analysis;
mod atomic;
mod bytes;
mod cli;
mod elf;
mod english;
mod error;
mod escape;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod heap;
mod input;
mod load;
mod model;
mod patch;
mod paths;
mod pprof_proto;
mod record;
mod report;
mod scripts;
mod unwind;

use std::io::{self, Write};
use std::path::PathBuf;

#[doc(hidden)]
pub use cli::main;
pub use error::Error;
pub use model::{
    Call, Function, FunctionId, FunctionKind, Inclusive, Note, Object, Origin, Profile, Source,
};
pub use report::Format;

/// Reads and adds up the files at `paths`, in any order, and names what is in them.
/// Files and lines are filled in where there is debug data. Nothing is printed.
pub fn load(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Result<Profile, Error> {
    let mut request = load::Request::default();
    request.inputs.extend(paths.into_iter().map(Into::into));
    request.options.lines = analysis::Lines::WhereKnown;
    load::load(&request, &load::Silent)
}

/// Writes a report on `profile`, as [`load`] gave it.
pub fn write(profile: &Profile, format: Format, mut out: impl Write) -> io::Result<()> {
    // A profile that the caller has deserialized or changed lacks the figures that follow from it.
    let profile = analysis::add_figures(profile.clone());
    report::write(&profile, format, report::Style::default(), &mut out)
}
