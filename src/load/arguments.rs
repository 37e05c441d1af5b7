//! Sorts the paths on the command line into ELF files and data, by their content.

use std::path::{Path, PathBuf};

use super::{DEFAULT_RECORDING, Observer, guidance, runs, search};
use crate::bytes::Bytes;
use crate::elf::{Binary, Finder, is_elf};
use crate::english::count;
use crate::error::{Error, Result};
use crate::input::{self, Context, Input, InputKind, Reader, folder};

/// With more inputs than this, each is closed between looking at it and reading it.
const MAX_KEPT_OPEN: usize = 4;

pub struct DataFile {
    pub path: PathBuf,
    /// `None` for a recording folder.
    reader: Option<Reader>,
    bytes: Option<Bytes>,
}

impl DataFile {
    pub fn read(&self, context: &Context) -> Result<Input> {
        let Some(reader) = self.reader else {
            return folder::read_part(&self.path).map(Input::Recording);
        };
        match &self.bytes {
            Some(bytes) => (reader.read)(bytes, context),
            None => (reader.read)(&input::open(&self.path, is_elf)?, context),
        }
        .map_err(|error| error.at(&self.path))
    }

    pub fn kind(&self) -> InputKind {
        self.reader.map_or(InputKind::NamesItsObjects, |reader| reader.kind)
    }

    pub fn needs_object(&self) -> bool {
        matches!(self.kind(), InputKind::OfLibrary | InputKind::OfProgram)
    }
}

#[derive(Default)]
pub struct Arguments<'a> {
    pub objects: Vec<Binary<'a>>,
    pub data: Vec<DataFile>,
}

/// An argument that cannot be used. What to say about it depends on the others.
enum Problem {
    Missing,
    Empty,
    Unknown(Bytes),
}

struct Sorter<'s, 'a> {
    found: Arguments<'a>,
    problems: Vec<(PathBuf, Problem)>,
    finder: &'a Finder<'a>,
    observer: &'s dyn Observer,
}

/// Gives at least one data file, and exactly one object if the data names none.
pub fn sort<'a>(
    paths: &[PathBuf],
    finder: &'a Finder<'a>,
    observer: &dyn Observer,
) -> Result<Arguments<'a>> {
    let mut sorter = Sorter { found: Arguments::default(), problems: Vec::new(), finder, observer };
    if paths.is_empty() {
        let default = Path::new(DEFAULT_RECORDING);
        if !default.exists() {
            return Err(guidance::nothing_given(default));
        }
        sorter.add(default)?;
    }
    for path in paths {
        match search::given_file(path, finder) {
            Some(found) => sorter.add(&found)?,
            None => sorter.problems.push((path.clone(), Problem::Missing)),
        }
    }
    sorter.raise_problems()?;
    sorter.add_what_is_implied()?;
    sorter.raise_problems()?;
    Ok(sorter.found)
}

impl Sorter<'_, '_> {
    fn add(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() {
            return self.add_folder(path);
        }
        let bytes = input::open(path, is_elf)?;
        if is_elf(&bytes) {
            let object = Binary::new(path, self.finder.store.hold(bytes), self.finder);
            self.found.objects.push(object.map_err(|error| error.at(path))?);
        } else if let Some(reader) = input::recognise(&bytes) {
            self.add_data(path, reader, bytes);
        } else {
            let problem = if bytes.is_empty() { Problem::Empty } else { Problem::Unknown(bytes) };
            self.problems.push((path.to_owned(), problem));
        }
        Ok(())
    }

    fn add_data(&mut self, path: &Path, reader: Reader, bytes: Bytes) {
        // A pipe cannot be opened again.
        let keep =
            self.found.data.len() < MAX_KEPT_OPEN || path == Path::new("-") || !path.is_file();
        self.found.data.push(DataFile {
            path: path.to_owned(),
            reader: Some(reader),
            bytes: keep.then_some(bytes),
        });
    }

    /// A recording, or else all the profiles in the folder, or else all the recordings there.
    fn add_folder(&mut self, path: &Path) -> Result<()> {
        if folder::is_recording(path) {
            let parts = folder::parts(path)?.into_iter();
            self.found.data.extend(parts.map(|path| DataFile { path, reader: None, bytes: None }));
            return Ok(());
        }
        let entries = runs::entries_of(path).map_err(|error| Error::io("read", path, &error))?;
        let (known, mut empty) = (self.found.data.len(), Vec::new());
        for file in entries.iter().filter(|entry| entry.is_file()) {
            let bytes = input::open(file, |_| false)?;
            match input::recognise(&bytes).filter(|reader| !reader.kind.may_be_report()) {
                // gprof's sum of the other files would count them all twice.
                Some(_) if file.ends_with("gmon.sum") => {
                    self.observer.tried(file, "passed over: a sum")
                }
                Some(reader) => self.add_data(file, reader, bytes),
                None if bytes.is_empty() => empty.push(file),
                None => self.observer.tried(file, "passed over: not a profile"),
            }
        }
        if self.found.data.len() == known {
            runs::recordings_among(&entries, self.observer)
                .iter()
                .try_for_each(|run| self.add_folder(run))?;
        }
        if self.found.data.len() == known {
            return Err(Error::file(path, "this folder is not a recording and holds no profile")
                .advise(
                    "Give a folder from `soprof run`, or one with gmon.out, gperftools, perf or \
                     LD_PROFILE files. Give pprof and folded files by name.",
                ));
        }
        if let Some(first) = empty.first() {
            let files = count(empty.len() as u64, "empty file");
            self.observer.remark(&format!("Passed over {files}, such as {}.", first.display()));
        }
        Ok(())
    }

    fn raise_problems(&mut self) -> Result<()> {
        let Arguments { objects, data } = &self.found;
        let names_its_objects = !data.is_empty() && !data.iter().any(DataFile::needs_object);
        // A wrapper script is no fault of the user's, and may be why a profile is empty.
        let is_script =
            |problem: &Problem| matches!(problem, Problem::Unknown(at) if at.starts_with(b"#!"));
        self.problems.sort_by_key(|(_, problem)| is_script(problem));
        for (path, problem) in self.problems.drain(..) {
            match problem {
                _ if is_script(&problem) && names_its_objects => {
                    self.observer.remark(&format!(
                        "{} is a script, so it was passed over: the profile names the real \
                         program.",
                        path.display()
                    ));
                }
                Problem::Unknown(bytes) => return Err(guidance::unknown_file(&path, &bytes)),
                Problem::Empty => {
                    return Err(guidance::empty_file(&path, objects.first(), !data.is_empty()));
                }
                Problem::Missing => {
                    let error = Error::file(&path, "no such file");
                    let places = search::given_places(&path);
                    return Err(match objects.first().filter(|_| data.is_empty()) {
                        Some(object) => guidance::how_to_record(error, object, &places),
                        None => error.advise(
                            "Check the path. A name without a slash is also looked for where \
                             ld.so keeps libraries and profiles.",
                        ),
                    });
                }
            }
        }
        Ok(())
    }

    /// Finds the profile of an ELF file that was given alone, or the ELF file of a profile.
    fn add_what_is_implied(&mut self) -> Result<()> {
        if let ([object], []) = (&self.found.objects[..], &self.found.data[..]) {
            let places = search::profile_places(object);
            let found = search::first_file(&places, self.finder).ok_or_else(|| {
                guidance::how_to_record(
                    Error::file(&object.path, "no profile of it was found"),
                    object,
                    &places,
                )
            })?;
            self.add(&found)?;
        }
        let Some(file) = self.found.data.iter().find(|file| file.needs_object()) else {
            return match (&self.found.objects[..], &self.found.data[..]) {
                ([first, second, ..], []) => Err(guidance::two_objects(&first.path, &second.path)),
                _ => Ok(()),
            };
        };
        match &self.found.objects[..] {
            [_] => Ok(()),
            [first, second, ..] => Err(guidance::two_objects(&first.path, &second.path)),
            [] => {
                let (path, is_library) = (file.path.clone(), file.kind() == InputKind::OfLibrary);
                let found = search::object_of(&path, is_library, self.finder);
                let found = found.ok_or_else(|| guidance::no_object(&path, is_library))?;
                self.observer
                    .remark(&format!("Taking {} as the file that was profiled.", found.display()));
                self.add(&found)
            }
        }
    }
}
