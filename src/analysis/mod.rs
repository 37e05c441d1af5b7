//! From a [`Recording`] and its ELF files to a [`Profile`], in phases. Most return a new type, so the
//! compiler enforces the order that [`analyse`] shows.

mod aggregate;
mod call_graph;
mod charges;
mod counts;
mod diff;
mod display;
mod event;
mod evidence;
mod figures;
mod header;
mod join;
mod located;
mod matching;
mod merge;
mod name;
mod named;
mod notes;
mod options;
mod project;
mod row_table;
mod same_build;
mod saved;
mod scripts;
mod select;
mod source;
mod spinning;
mod stacks;
mod symbolize;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::thread;

pub use diff::diff;
pub use figures::add_figures;
pub use located::Located;
pub use matching::{matching, no_function};
pub use merge::Merger;
pub use options::{Detail, Lines, Listings, Names, Narrowing, Options, SourceMap};
pub use same_build::{check_range, fits_mapping, fits_return_addresses};

use crate::error::Result;
use crate::model::{Profile, Recording};
use evidence::Evidence;

/// `recording` comes from a [`Merger`], and `objects` stand for its objects, in order.
pub fn analyse(recording: &Recording, objects: &[Located], options: &Options) -> Result<Profile> {
    let recording = &*spinning::set_apart(scripts::fold(recording, objects, options), objects);
    let attributed = thread::scope(|scope| {
        let scans = counts::start_scans(recording, objects, scope);
        let symbolized = symbolize::symbolize(recording, objects, options);
        counts::attribute(symbolized, scans, options)
    });
    let diagnosed = notes::diagnose(attributed, recording, objects);
    let evidence = source::describe(diagnosed, objects, options);
    derive(evidence, objects, options)
}

/// Adds up saved reports, and applies those options that need no ELF file.
pub fn analyse_saved(reports: Vec<(PathBuf, Profile)>, options: &Options) -> Result<Profile> {
    derive(saved::add_up(reports)?, &[], options)
}

fn derive(evidence: Evidence, objects: &[Located], options: &Options) -> Result<Profile> {
    let named = name::name(event::choose(evidence, options)?, options);
    let selected = select::select(named, &options.narrowing)?;
    let aggregated = aggregate::aggregate(selected, options);
    Ok(add_figures(project::project(aggregated, objects, options)))
}
