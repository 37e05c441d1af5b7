//! From a [`Recording`] and its ELF files to a [`Profile`].
//!
//! Until [`Analysis::finish`], `Profile::stacks` lists every bin or stack of the recording, in
//! order, whatever the recorder. A pass that drops one empties it in place. That way each sample
//! stays traceable to its row, for lines and for the spread over inputs.

mod arcs;
mod callers;
mod clones;
mod diff;
mod fit;
mod flow;
mod fold;
mod inlines;
mod lines;
mod listing;
mod naming;
mod narrow;
mod notes;
mod order;
mod rows;
mod samples;
mod shared_counters;
mod spread;
mod sum;
mod totals;

use std::path::PathBuf;

pub use diff::diff;
pub use fit::{fit, fits_mapping, fits_return_addresses};
pub use listing::Listings;
pub use naming::Names;
pub use narrow::Narrowing;
pub use sum::Sum;

use crate::elf::Binary;
use crate::error::Result;
use crate::model::{Inclusive, Profile, Recording};
use rows::Rows;
use spread::Spreads;

/// What became of the search for one of a recording's objects.
pub enum Located<'a> {
    Found(Box<Binary<'a>>),
    /// With the reason.
    Missing(String),
    /// The kernel and the like, which are not expected to have a file.
    NoFile,
}

impl<'a> Located<'a> {
    pub fn get(&self) -> Option<&Binary<'a>> {
        match self {
            Self::Found(object) => Some(object),
            _ => None,
        }
    }
}

/// How much detail is wanted. Debug data is read only for what needs it.
#[derive(Clone, Debug, Default)]
pub struct Detail {
    /// Each function's file and line.
    pub locations: bool,
    pub lines: Lines,
    pub inlines: bool,
    pub listings: Option<Listings>,
    /// Old and new folders of source files.
    pub source_map: Vec<(PathBuf, PathBuf)>,
    /// `None` leaves the names of a saved report as they are.
    pub names: Option<Names>,
    pub merge_clones: bool,
    pub narrowing: Narrowing,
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

pub struct Analysis<'r, 'a> {
    recording: &'r Recording,
    objects: &'r [Located<'a>],
    detail: &'r Detail,
    profile: Profile,
    spreads: Spreads,
}

impl<'r, 'a> Analysis<'r, 'a> {
    /// `recording` comes from a [`Sum`], and `objects` stand for its objects, in order.
    pub fn new(
        recording: &'r Recording,
        objects: &'r [Located<'a>],
        detail: &'r Detail,
    ) -> Result<Self> {
        let mut rows = Rows::new(recording, objects, detail.lines != Lines::No);
        match recording.counting {
            Some(counting) => arcs::attribute(&mut rows, recording, counting),
            None => samples::attribute_stacks(&mut rows, recording),
        }
        let Rows { mut profile, call_sites, .. } = rows;
        notes::add(&mut profile, recording, objects);
        if detail.inlines {
            inlines::expand(&mut profile, objects, &call_sites, detail);
        }
        totals::update(&mut profile);
        lines::locate(&mut profile, objects, &call_sites, detail);
        shape(&mut profile, detail, Some(detail.names.unwrap_or_default()))?;
        Ok(Self { recording, objects, detail, profile, spreads: Spreads::default() })
    }

    /// Adds one of the summed inputs to the spread of each function's time.
    pub fn add_to_spread(&mut self, name: String, input: &Recording) {
        self.spreads.add(&mut self.profile, self.recording, name, input);
    }

    pub fn finish(self) -> Profile {
        let Self { objects, detail, mut profile, spreads, .. } = self;
        spreads.finish(&mut profile);
        if detail.lines != Lines::No {
            lines::break_down(&mut profile, objects, detail);
        }
        if let Some(listings) = &detail.listings {
            listing::add(&mut profile, objects, listings, detail);
        }
        notes::add_about_debug_data(&mut profile, objects, detail);
        if profile.inclusive == Inclusive::Estimated {
            profile.stacks = Vec::new();
        }
        order::finish(&mut profile);
        profile
    }
}

/// Applies to a saved report those options that need no ELF file.
pub fn reshape(mut profile: Profile, detail: &Detail) -> Result<Profile> {
    if profile.inclusive == Inclusive::Estimated {
        profile.stacks = Vec::new();
    }
    let names = detail.names.or(detail.merge_clones.then(Names::default));
    shape(&mut profile, detail, names)?;
    lines::reconcile(&mut profile);
    order::finish(&mut profile);
    Ok(profile)
}

fn shape(profile: &mut Profile, detail: &Detail, names: Option<Names>) -> Result<()> {
    if detail.merge_clones {
        clones::merge(profile);
    }
    if let Some(names) = names {
        naming::name_all(profile, names);
    }
    narrow::apply(profile, &detail.narrowing)
}
