//! Finds the runs in a folder that holds several.

use std::path::{Path, PathBuf};

use super::Observer;
use crate::input::{self, InputKind, folder};

/// Returns the recordings in the folder at `path`, or else its saved reports or exports. Anything else
/// is one run, as is a folder with the gmon.out or other data of a run's processes.
pub fn runs_in(path: &Path, observer: &dyn Observer) -> Vec<PathBuf> {
    let entries =
        if folder::is_recording(path) { Vec::new() } else { entries_of(path).unwrap_or_default() };
    let kind = |file: &PathBuf| Some(input::recognise(&input::open(file, |_| false).ok()?)?.kind);
    let files = Vec::from_iter(
        entries.iter().filter(|at| at.is_file()).filter_map(|at| Some((at, kind(at)?))),
    );
    let of_kind =
        |wanted| files.iter().filter(|file| file.1 == wanted).map(|file| file.0.clone()).collect();
    // Reports beside recordings were probably made from them.
    let choices = [
        recordings_among(&entries, observer),
        of_kind(InputKind::SavedReport),
        of_kind(InputKind::Export),
    ];
    let is_one_run = files.iter().any(|(_, kind)| !kind.may_be_report());
    choices
        .into_iter()
        .find(|runs| !runs.is_empty() && !is_one_run)
        .unwrap_or_else(|| vec![path.to_owned()])
}

/// They are in the order of any numbers at the end of their names.
pub fn entries_of(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut entries = Vec::from_iter(folder.read_dir()?.flatten().map(|entry| entry.path()));
    entries.sort_by(|a, b| (a.as_os_str().len(), a).cmp(&(b.as_os_str().len(), b)));
    Ok(entries)
}

/// Returns the recordings in `entries`. It skips `X.old` when `X` exists, since that may be of another
/// build.
pub fn recordings_among(entries: &[PathBuf], observer: &dyn Observer) -> Vec<PathBuf> {
    let is_current = |path: &&PathBuf| {
        let was_replaced = path.extension().is_some_and(|it| it == "old")
            && entries.contains(&path.with_extension(""));
        if was_replaced {
            observer.tried(path, "passed over: replaced by a newer recording");
        }
        !was_replaced
    };
    entries.iter().filter(|path| folder::is_recording(path)).filter(is_current).cloned().collect()
}
