//! The rows of a listing that are shown: all of them, or only those around the hottest.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::model::{InstructionRow, Listing, Remark, SourceFile, SourceRow};

/// How many lines are kept for their self time, how many for their total, and how many instructions.
pub const HOTTEST_ROWS: usize = 6;
const LINES_AROUND: u32 = 2;
const INSTRUCTIONS_AROUND: usize = 3;

pub struct Excerpt {
    pub files: Vec<SourceFile>,
    /// Runs of instructions, with a gap between each and the next.
    pub stretches: Vec<Vec<InstructionRow>>,
}

impl Excerpt {
    pub fn whole(listing: &Listing) -> Self {
        let instructions = Some(listing.instructions.clone()).filter(|rows| !rows.is_empty());
        Self { files: listing.files.clone(), stretches: instructions.into_iter().collect() }
    }

    pub fn around_hottest(listing: &Listing) -> Self {
        let by_self = hottest(listing.lines(), |(_, row)| row.samples);
        let by_total = hottest(listing.lines(), |(_, row)| row.total.unwrap_or(0));
        let is_near = |file: &SourceFile, row: &SourceRow| {
            by_self.iter().chain(&by_total).any(|(hot_file, hot)| {
                hot_file.path == file.path && hot.line.abs_diff(row.line) <= LINES_AROUND
            })
        };
        let files = listing.files.iter().map(|file| SourceFile {
            path: file.path.clone(),
            rows: file.rows.iter().filter(|row| is_near(file, row)).cloned().collect(),
        });
        Self {
            files: files.filter(|file| !file.rows.is_empty()).collect(),
            stretches: stretches(&listing.instructions),
        }
    }

    /// If more than this many rows are of files that were not found, it keeps only the hottest of those.
    /// Returns whether it has.
    pub fn thin_out_missing_source(&mut self, listing: &Listing, most: usize) -> bool {
        let is_missing = |file: &SourceFile| {
            listing.remarks.contains(&Remark::SourceNotFound { path: file.path.clone() })
        };
        let bare = || listing.lines().filter(|(file, _)| is_missing(file));
        if bare().count() <= most {
            return false;
        }
        let kept = hottest(bare(), |(_, row)| row.total.unwrap_or(0).max(row.samples));
        for file in self.files.iter_mut().filter(|file| is_missing(file)) {
            file.rows = kept
                .iter()
                .filter(|(of, _)| of.path == file.path)
                .map(|&(_, row)| row.clone())
                .collect();
            file.rows.sort_by_key(|row| row.line);
        }
        self.files.retain(|file| !file.rows.is_empty());
        true
    }

    pub fn lines(&self) -> impl Iterator<Item = &SourceRow> {
        self.files.iter().flat_map(|file| &file.rows)
    }

    pub fn instructions(&self) -> impl Iterator<Item = &InstructionRow> {
        self.stretches.iter().flatten()
    }
}

/// Most samples first, and none without.
pub fn hottest<T>(rows: impl Iterator<Item = T>, samples: fn(&T) -> u64) -> Vec<T> {
    let mut rows = Vec::from_iter(rows.filter(|row| samples(row) > 0));
    rows.sort_by_key(|row| Reverse(samples(row)));
    rows.truncate(HOTTEST_ROWS);
    rows
}

fn stretches(all: &[InstructionRow]) -> Vec<Vec<InstructionRow>> {
    let around = |(index, _): (usize, _)| {
        index.saturating_sub(INSTRUCTIONS_AROUND)..all.len().min(index + INSTRUCTIONS_AROUND + 1)
    };
    let hottest = hottest(all.iter().enumerate(), |(_, row)| row.samples);
    let kept = Vec::from_iter(BTreeSet::from_iter(hottest.into_iter().flat_map(around)));
    let stretch = |indices: &[usize]| {
        let mut rows = Vec::from_iter(indices.iter().map(|&index| all[index].clone()));
        // A location stands only where it changes, which may be in the gap.
        rows[0].location = all[..=indices[0]].iter().rev().find_map(|row| row.location.clone());
        rows
    };
    kept.chunk_by(|index, next| index + 1 == *next).map(stretch).collect()
}
