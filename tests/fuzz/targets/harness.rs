//! Takes fuzzed files the whole way, from paths to every report.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{fs, io};

use soprof::Format::*;

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

pub fn sample(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../samples", name].iter().collect()
}

pub fn file(name: &str, content: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    fs::write(&path, content).unwrap();
    path
}

/// Returns whether there was a report.
pub fn report(paths: &[PathBuf]) -> bool {
    let Ok(profile) = soprof::load(paths) else { return false };
    let shown: u64 = profile.functions.iter().map(|function| function.self_samples).sum();
    assert_eq!(shown + profile.omitted_samples, profile.total_samples);
    for format in [Text, Sprof, Json, Csv, Dot, Folded, Flamegraph, Pprof, Callgrind, Html] {
        soprof::write(&profile, format, io::sink()).unwrap();
    }
    true
}
