//! From paths to a [`Profile`]: tells the files apart, finds those that were not given, and runs
//! the readers and the analysis. It prints nothing.

mod arguments;
mod guidance;
mod objects;
mod search;

use std::path::{Path, PathBuf};

use crate::analysis::{self, Analysis, Detail, Located, Sum};
use crate::elf::{Binary, Finder, Store};
use crate::error::{Error, Result};
use crate::input::Content;
use crate::model::{Profile, Recording};
use arguments::{Arguments, DataFile};

/// Where `soprof record` leaves its recording, and where a report looks for one.
pub const DEFAULT_RECORDING: &str = "soprof.data";

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub inputs: Vec<PathBuf>,
    pub debug_dirs: Vec<PathBuf>,
    pub sysroot: Option<PathBuf>,
    pub debuginfod: bool,
    pub per_process: bool,
    pub detail: Detail,
}

/// Hears what happens on the way.
pub trait Observer {
    /// A file was looked for, with this outcome.
    fn tried(&self, _path: &Path, _outcome: &str) {}
    /// Something was assumed or passed over.
    fn remark(&self, _text: &str) {}
    fn progress(&self, _done: usize, _all: usize) {}
}

pub struct Silent;

impl Observer for Silent {}

pub fn load(request: &Request, observer: &dyn Observer) -> Result<Profile> {
    let store = Store::default();
    let finder = Finder {
        store: &store,
        debug_dirs: &request.debug_dirs,
        sysroot: request.sysroot.as_deref(),
        debuginfod: request.debuginfod,
        log: &|path, outcome| observer.tried(path, outcome),
    };
    let Arguments { mut objects, data } = arguments::sort(&request.inputs, &finder, observer)?;
    let steps = data.len() * if request.per_process { 2 } else { 1 };

    let mut sum = Sum::default();
    for (done, file) in data.iter().enumerate() {
        observer.progress(done, steps);
        match file.read()? {
            Content::Recording(recording) => {
                sum.add(&file.path, fitted(recording, file, objects.first())?)?
            }
            Content::Profile(saved) if data.len() == 1 => {
                return from_saved(saved, file, request, observer);
            }
            Content::Profile(_) => {
                return Err(Error::file(
                    &file.path,
                    "a JSON report cannot be added to other inputs",
                )
                .advise(
                    "Give the recordings that it was made from, or compare with `soprof diff`.",
                ));
            }
        }
    }
    let recording = sum.finish().ok_or_else(|| Error::new("there is no profile to read"))?;
    let located = match recording.objects.is_empty() {
        true => objects.drain(..).map(|object| Located::Found(Box::new(object))).collect(),
        false => objects::locate(&recording, &data[0].path, objects, &finder, observer),
    };
    let mut analysis = Analysis::new(&recording, &located, &request.detail)?;
    for (done, file) in (data.len()..steps).zip(&data) {
        observer.progress(done, steps);
        if let Content::Recording(input) = file.read()? {
            let input = fitted(input, file, located.first().and_then(Located::get))?;
            analysis.add_to_spread(file.path.display().to_string(), &input);
        }
    }
    Ok(analysis.finish())
}

/// A file that names no object must suit the one that was given.
fn fitted(mut recording: Recording, file: &DataFile, given: Option<&Binary>) -> Result<Recording> {
    if let Some(object) = given.filter(|_| recording.objects.is_empty()) {
        analysis::fit(&mut recording, &file.path, object)?;
    }
    Ok(recording)
}

fn from_saved(
    saved: Profile,
    file: &DataFile,
    request: &Request,
    observer: &dyn Observer,
) -> Result<Profile> {
    let detail = &request.detail;
    let lacks_lines = saved.functions.iter().all(|function| function.lines.is_none());
    let lacking = [
        ("--line", detail.lines == analysis::Lines::Wanted && lacks_lines),
        ("--inlines", detail.inlines),
        ("--per-process", request.per_process && saved.inputs.is_empty()),
    ];
    for (option, _) in lacking.into_iter().filter(|&(_, is_lacking)| is_lacking) {
        let path = file.path.display();
        observer.remark(&format!(
            "{path} is a saved report, so {option} counts only if it was given then."
        ));
    }
    analysis::reshape(saved, detail)
}
