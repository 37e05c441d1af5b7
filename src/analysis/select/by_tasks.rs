//! Selection by thread, by time, and by the duration of the call that a sample was taken in.

use std::ops::Range;
use std::time::Duration;

use regex::Regex;

use super::by_stacks::keep_samples;
use super::{Selected, meanwhile};
use crate::analysis::evidence::{CallCount, Evidence};
use crate::english::list;
use crate::error::{Error, Result};
use crate::model::{Finding, Sample, Task, rounded_microseconds};

const NEEDS_A_RECORDING: &str =
    "Give a folder from `soprof run` or `soprof record --stacks`, not a report that was saved.";

pub fn keep_threads(selected: Selected, patterns: &[Regex]) -> Result<Selected> {
    let tasks = &selected.evidence.tasks;
    if tasks.iter().all(|task| task.tid.is_none()) {
        return Err(Error::new("--thread: this profile does not tell its threads apart")
            .advise(NEEDS_A_RECORDING));
    }
    let matches = |task: &Task| {
        patterns.iter().any(|pattern| {
            // Part of an ID means nothing.
            let is_whole = |id: &str| pattern.find(id).is_some_and(|found| found.len() == id.len());
            task.name.as_ref().is_some_and(|name| pattern.is_match(name))
                || task.tid.is_some_and(|tid| is_whole(&tid.to_string()))
        })
    };
    let is_kept: Vec<_> = tasks.iter().map(matches).collect();
    if !is_kept.contains(&true) {
        let describe = |task: &Task| {
            format!("{} ({})", task.name.as_deref().unwrap_or("?"), task.tid.unwrap_or(0))
        };
        let patterns = list(patterns.iter(), usize::MAX);
        return Err(Error::new(format!("--thread {patterns}: no thread has such a name or ID"))
            .advise(format!("The profile has {}.", list(tasks.iter().map(describe), 20))));
    }
    Ok(keep_part(selected, |sample| is_kept[sample.task as usize]))
}

/// A bucket goes by its middle.
pub fn keep_seconds(mut selected: Selected, seconds: &Range<f64>) -> Result<Selected> {
    let evidence = &mut selected.evidence;
    let bucket_seconds = f64::from(evidence.header.bucket_milliseconds) / 1000.0;
    if bucket_seconds == 0.0 {
        return Err(Error::new("--time: this profile does not say when its samples were taken")
            .advise(NEEDS_A_RECORDING));
    }
    let start = |sample: &Sample| f64::from(sample.time) / 1000.0;
    let end = evidence.samples.list.iter().map(start).fold(0.0, f64::max) + bucket_seconds;
    if seconds.start >= end {
        return Err(Error::new(format!("--time: the samples end at {end:.2} s"))
            .advise("Give seconds from the start of the run, such as 0.5..2 or ..10."));
    }
    if bucket_seconds > (seconds.end.min(end) - seconds.start) / 10.0 {
        evidence.findings.add(Finding::CoarseTimes { bucket_seconds }, Vec::new());
    }
    Ok(keep_part(selected, |sample| seconds.contains(&(start(sample) + bucket_seconds / 2.0))))
}

pub fn keep_slow_calls(mut selected: Selected, duration: Duration) -> Result<Selected> {
    let Evidence { header, rows, samples, findings, is_from_report, .. } = &mut selected.evidence;
    if header.timing.is_none() || *is_from_report {
        return Err(Error::new(
            "--slower-than: this profile does not say which call a sample was taken in",
        )
        .advise(
            "Give a folder from `soprof run --latency FUNCTION`, not a report that was saved.",
        ));
    }
    let least = rounded_microseconds(duration.as_nanos().try_into().unwrap_or(u64::MAX));
    let (least_seconds, timed) =
        (f64::from(least) / 1e6, || rows.iter().flat_map(|row| &row.latency));
    let slowest =
        timed().flat_map(|at| at.slowest.first()).map(|call| call.seconds).fold(0.0, f64::max);
    if slowest < least_seconds {
        return Err(Error::new(format!(
            "--slower-than {duration:?}: no timed call took that long"
        ))
        .advise(format!(
            "The slowest took {:.1?}. `--format latency` shows them.",
            Duration::from_secs_f64(slowest)
        )));
    }
    let is_kept = |sample: &Sample| sample.call_microseconds >= least;
    // Timed functions may call each other, so their times cannot be added.
    let seconds = timed().map(|at| at.seconds_in_calls_from(least_seconds)).fold(0.0, f64::max);
    let kept: u64 = samples.list.iter().filter(|at| is_kept(at)).map(|sample| sample.weight).sum();
    if header.is_mostly_waiting(seconds, kept) {
        let sampled_seconds = header.amount(kept as f64);
        findings.add(Finding::WaitingCalls { seconds, sampled_seconds }, Vec::new());
    }
    if let Some(finding) = meanwhile::find(&selected.evidence, is_kept) {
        selected.evidence.findings.add(finding, Vec::new());
    }
    Ok(keep_part(selected, is_kept))
}

/// Calls and instructions are counted for the whole run, so a part of it has no counts.
fn keep_part(mut selected: Selected, is_kept: impl Fn(&Sample) -> bool) -> Selected {
    let evidence = &mut selected.evidence;
    if !evidence.samples.list.iter().all(&is_kept) {
        for row in &mut evidence.rows {
            (row.count, row.instructions) = (CallCount::default(), None);
        }
        evidence.header.instructions = None;
        evidence.links.iter_mut().for_each(|link| link.count = None);
        evidence.sites.clear();
    }
    keep_samples(selected, is_kept)
}
