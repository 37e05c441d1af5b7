//! The select phase: `--thread`, `--time`, `--slower-than`, `--library`, `--focus` and `--hide`. It
//! drops and moves samples, and the figures are derived from those that are left. What it drops is counted.

mod by_links;
mod by_stacks;
mod by_tasks;
mod idle;
mod meanwhile;
mod selected;

use std::path::Path;

pub use selected::Selected;

use super::Narrowing;
use super::evidence::Evidence;
use super::matching::matching_rows;
use super::name::Named;
use crate::english::list;
use crate::error::{Error, Result};
use crate::model::Object;
use crate::paths::{base_name, has_in_name, is_library_name, nearest};

pub fn select(named: Named, narrowing: &Narrowing) -> Result<Selected> {
    let Named(evidence) = named;
    let has_stacks = evidence.has_stacks;
    let mut selected = Selected { is_shown: vec![true; evidence.rows.len()], evidence };
    if narrowing.threads.is_empty() {
        selected = idle::leave_out(selected);
    } else {
        selected = by_tasks::keep_threads(selected.rederived(), &narrowing.threads)?;
    }
    if let Some(seconds) = &narrowing.seconds {
        selected = by_tasks::keep_seconds(selected.rederived(), seconds)?;
    }
    if let Some(duration) = narrowing.slower_than {
        selected = by_tasks::keep_slow_calls(selected.rederived(), duration)?;
    }
    if !narrowing.threads.is_empty() || narrowing.seconds.is_some() {
        // Calls are timed for the whole run.
        selected.evidence.rows.iter_mut().for_each(|row| row.latency = None);
        selected = by_stacks::keep_samples(selected, |_| true);
    }
    if !narrowing.libraries.is_empty() {
        let is_in_library = mark_libraries(&mut selected.evidence, &narrowing.libraries)?;
        // A histogram is of one object, so there is nothing else to leave out.
        if has_stacks {
            selected = by_stacks::keep_under(selected.rederived(), &is_in_library);
        } else if selected.evidence.header.is_of_instructions() {
            selected = by_links::focus(selected.rederived(), &is_in_library);
        }
    }
    if !narrowing.focus.is_empty() {
        let is_focus = matching_rows(&selected.evidence.rows, &narrowing.focus);
        let focus = if has_stacks { by_stacks::focus } else { by_links::focus };
        selected = focus(selected.rederived(), &is_focus);
    }
    if !narrowing.hide.is_empty() {
        let is_hidden = matching_rows(&selected.evidence.rows, &narrowing.hide);
        let hide = if has_stacks { by_stacks::hide } else { by_links::hide };
        selected = hide(selected.rederived(), &is_hidden);
    }
    Ok(selected)
}

/// Also returns which rows are in them.
fn mark_libraries(evidence: &mut Evidence, libraries: &[String]) -> Result<Vec<bool>> {
    let objects = &mut evidence.header.objects;
    for library in libraries {
        let ids = Vec::from_iter(objects_called(library, objects)?.iter().map(|object| object.id));
        ids.into_iter().for_each(|id| objects[id].is_selected = true);
    }
    Ok(evidence
        .rows
        .iter()
        .map(|row| row.object.is_some_and(|at| objects[at].is_selected))
        .collect())
}

/// Finds the objects for `--library`: by exact path, else by library name, else by substring.
fn objects_called<'o>(library: &str, objects: &'o [Object]) -> Result<Vec<&'o Object>> {
    let real = |path: &str| Path::new(path).canonicalize().ok();
    let file = real(library).filter(|_| library.contains('/'));
    let is_file = |at: &&Object| at.path == library || file.is_some() && real(&at.path) == file;
    let has_name = |at: &&Object| is_library_name(base_name(&at.path), base_name(library));
    let mut found: Vec<_> = objects.iter().filter(is_file).collect();
    if found.is_empty() {
        found = objects.iter().filter(has_name).collect();
    }
    if found.is_empty() {
        found = objects.iter().filter(|at| has_in_name(&at.path, library)).collect();
    }
    if objects.is_empty() {
        return Err(Error::new(format!("--library {library}: the profile names no libraries"))
            .advise("Use --focus with a pattern for the library's functions."));
    }
    if found.is_empty() {
        let names =
            nearest(objects.iter().map(|object| base_name(&object.path)), base_name(library));
        let cause = format!("--library {library}: nothing in the profile matches");
        return Err(
            Error::new(cause).advise(format!("The nearest names are {}.", list(names.iter(), 5)))
        );
    }
    Ok(found)
}
