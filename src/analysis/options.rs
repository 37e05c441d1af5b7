//! What the user asked of a report.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use regex::Regex;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Ranks by the instructions that `soprof run` counted, and not by samples.
    pub by_instructions: bool,
    /// The counted instructions of each line, even without `lines`.
    pub line_counts: bool,
    /// Each function's file and line.
    pub locations: bool,
    pub lines: Lines,
    /// Keeps stacks apart by the lines of all their frames.
    pub frame_lines: bool,
    /// The lines of only this many of the hottest functions are wanted.
    pub hottest_lines: usize,
    pub inlines: bool,
    /// Possible callers are charged no time, so a report that lists no callers need not find them.
    pub skips_possible_callers: bool,
    pub listings: Option<Listings>,
    pub source_map: SourceMap,
    /// `None` leaves the names of a saved report as they are.
    pub names: Option<Names>,
    pub merge_clones: bool,
    pub narrowing: Narrowing,
    pub per_process: bool,
    /// With `per_process`: each thread counts as a process.
    pub per_thread: bool,
    pub timeline: bool,
}

impl Options {
    pub fn detail(&self) -> Detail {
        let Narrowing { seconds, slower_than, .. } = &self.narrowing;
        match (seconds.is_some() || slower_than.is_some() || self.timeline, self.per_process) {
            (true, _) => Detail::Times,
            (false, true) => Detail::Inputs,
            (false, false) => Detail::Threads,
        }
    }
}

/// What tells samples apart, besides their stacks. With the least, memory depends on the distinct
/// addresses and not on the number of files.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    /// The threads of those inputs that know theirs.
    Threads,
    /// Each other input is a task too.
    Inputs,
    Times,
}

/// Whether samples are broken down by source line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lines {
    #[default]
    No,
    WhereKnown,
    /// The user asked, so a lack of them is worth a note.
    Wanted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Names {
    #[default]
    Short,
    Full,
    Raw,
}

/// Each list stands for the union of its members, and narrows nothing if it is empty.
#[derive(Clone, Debug, Default)]
pub struct Narrowing {
    pub libraries: Vec<String>,
    pub focus: Vec<Regex>,
    pub hide: Vec<Regex>,
    pub threads: Vec<Regex>,
    /// From the start of the run.
    pub seconds: Option<Range<f64>>,
    /// Keeps the samples in timed calls that took at least this long.
    pub slower_than: Option<Duration>,
    pub top: Option<usize>,
}

impl Narrowing {
    /// Whether it changes any figure. `top` only drops rows.
    pub fn selects_samples(&self) -> bool {
        self.selects_tasks_or_times()
            || !(self.libraries.is_empty() && self.focus.is_empty() && self.hide.is_empty())
    }

    pub fn selects_tasks_or_times(&self) -> bool {
        !self.threads.is_empty() || self.seconds.is_some() || self.slower_than.is_some()
    }
}

/// Which functions get a listing, and what is in it.
#[derive(Clone, Debug)]
pub struct Listings {
    /// Without a pattern, the hottest functions do.
    pub pattern: Option<Regex>,
    pub most: usize,
    /// A function with less than this percentage of the kept samples is not among the hottest.
    pub least_percent: f64,
    pub source: bool,
    pub instructions: bool,
}

/// Old and new folders of source files.
#[derive(Clone, Debug, Default)]
pub struct SourceMap(pub Vec<(PathBuf, PathBuf)>);

impl SourceMap {
    /// Where the source file that was at `path` is now.
    pub fn apply(&self, path: &str) -> String {
        fn without_dot(path: &Path) -> &Path {
            path.strip_prefix(".").unwrap_or(path)
        }
        for (old, new) in &self.0 {
            if let Ok(rest) = without_dot(Path::new(path)).strip_prefix(without_dot(old))
                && rest.is_relative()
            {
                return new.join(rest).display().to_string();
            }
        }
        path.to_owned()
    }
}
