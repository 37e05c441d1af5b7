//! The diagnose phase, and the words for what it and the other phases find.

mod advice;
mod debug_data;
mod linking;
mod phrases;
mod recording;
mod skipped;
mod startup;
mod threads;
mod wording;

pub use debug_data::about_debug_data;
pub use recording::few_samples;
pub use wording::note;

use super::Located;
use super::counts::Attributed;
use super::evidence::Evidence;
use crate::model::{NoteKind, Recording};

/// Any count in a profile with one of these may be wrong.
const DOUBT_ALL_COUNTS: [NoteKind; 5] = [
    NoteKind::LoadedTwice,
    NoteKind::ArcTableFull,
    NoteKind::RepeatedRuns,
    NoteKind::StaleProfile,
    NoteKind::Threads,
];

pub struct Diagnosed(pub(super) Evidence);

/// It comes before any option has its effect, because a note is about the whole recording.
pub fn diagnose(attributed: Attributed, recording: &Recording, objects: &[Located]) -> Diagnosed {
    let Attributed { mut evidence, orphans } = attributed;
    let own = evidence.own_samples();
    for (finding, rows) in recording::findings(&evidence, &own, &orphans, recording, objects) {
        evidence.findings.add(finding, rows);
    }
    let of_threads =
        [threads::imbalance(&evidence, &own, objects), threads::spinning(&evidence, &own)];
    let of_libraries = [
        Vec::from_iter(startup::waiting_constructors(&evidence)),
        startup::advice(recording, objects),
        linking::findings(&evidence, &own, objects),
    ];
    let of_libraries = of_libraries.into_iter().flatten().map(|finding| (finding, Vec::new()));
    for (finding, rows) in of_threads.into_iter().flatten().chain(of_libraries) {
        evidence.findings.add(finding, rows);
    }
    let mut findings = evidence.findings.0.iter();
    if findings.any(|(finding, _)| DOUBT_ALL_COUNTS.iter().any(|&kind| finding.is(kind))) {
        for row in &mut evidence.rows {
            row.count.is_doubted = true;
        }
    }
    Diagnosed(evidence)
}
