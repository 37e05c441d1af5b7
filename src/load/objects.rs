//! Finds the ELF files that a recording names. One that is not provably the same is not used.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Observer;
use crate::analysis::{Located, fits_mapping, fits_return_addresses};
use crate::elf::{Binary, Finder, under};
use crate::error::without_number;
use crate::model::{Addresses, RecordedObject, Recording, Scope, Source};

const ABSENT: &str = "not found";

/// `given` are the ELF files from the command line, and `data` is the first profile's path.
pub fn locate<'a>(
    recording: &Recording,
    data: &Path,
    given: Vec<Binary<'a>>,
    finder: &'a Finder<'a>,
    observer: &dyn Observer,
) -> Vec<Located<'a>> {
    let mut search = Search { recording, data, given, finder };
    let located = (0..recording.objects.len()).map(|index| search.find(index)).collect::<Vec<_>>();
    for unused in search.given {
        let is_same = |object: &Binary| object.file.bytes == unused.file.bytes;
        if !located.iter().filter_map(Located::binary).any(is_same) {
            let path = unused.path.display();
            observer.remark(&format!(
                "{path} was passed over: it is not among the files that the profile names, or is \
                 another build."
            ));
        }
    }
    located
}

/// The file that [`locate`] will find for an object of a perf.data that is still being read.
pub fn of_perf<'a>(
    object: &RecordedObject,
    data: &Path,
    given: &[Binary<'a>],
    finder: &'a Finder<'a>,
) -> Option<Binary<'a>> {
    let mut recording = Recording::of_stacks(Source::Perf, 0.0, Scope::Everything);
    recording.objects.push(object.clone());
    let given = given.iter().filter_map(|binary| binary.reopened(finder)).collect();
    match (Search { recording: &recording, data, given, finder }).find(0) {
        Located::Found(binary) => Some(*binary),
        _ => None,
    }
}

struct Search<'s, 'a> {
    recording: &'s Recording,
    data: &'s Path,
    given: Vec<Binary<'a>>,
    finder: &'a Finder<'a>,
}

impl<'a> Search<'_, 'a> {
    fn find(&mut self, index: usize) -> Located<'a> {
        let recorded = &self.recording.objects[index];
        if recorded.addresses == Addresses::None {
            return Located::NoFile;
        }
        if let Some(position) = self.given.iter().position(|object| self.stands_for(object, index))
        {
            return Located::Found(Box::new(self.given.remove(position)));
        }
        let is_deleted = recorded.mapping.as_ref().is_some_and(|mapping| mapping.deleted);
        let mut reason =
            if is_deleted { "deleted or replaced while it ran" } else { ABSENT }.to_owned();
        // What lies at a deleted file's path now is some other file.
        for place in
            places(recorded, self.finder).filter(|place| !(is_deleted && *place == recorded.path))
        {
            let outcome = self.open(&place, index);
            (self.finder.log)(&place, outcome.as_ref().map_or_else(String::as_str, |_| "used"));
            match outcome {
                Ok(object) => return Located::Found(Box::new(object)),
                Err(cause) if reason == ABSENT => reason = cause,
                Err(_) => {}
            }
        }
        if recorded.is_file() { Located::Missing(reason) } else { Located::NoFile }
    }

    /// A file from the command line is known by its build ID, else by its name or as the program.
    fn stands_for(&self, object: &Binary, index: usize) -> bool {
        let objects = &self.recording.objects;
        let real = object.path.canonicalize().unwrap_or_default();
        let has_name_of = |recorded: &RecordedObject| {
            [real.file_name(), object.path.file_name()].contains(&recorded.path.file_name())
        };
        let is_moved_program = index == 0
            && self.recording.source != Source::Perf
            && object.file.is_program()
            && objects[0].mapping.is_some()
            && !objects[0].path.exists()
            && !objects.iter().any(has_name_of);
        let has_proof = objects[index].build_id.is_some() || objects[index].checksum.is_some();
        (has_proof
            || is_moved_program
            || objects[index].copy.is_none() && has_name_of(&objects[index]))
            && self.doubt(object, index).is_none()
    }

    fn open(&self, place: &Path, index: usize) -> Result<Binary<'a>, String> {
        let bytes = self.finder.store.map(place).map_err(|error| match error.kind() {
            ErrorKind::NotFound => ABSENT.to_owned(),
            _ => without_number(&error),
        })?;
        let mut object =
            Binary::new(place, bytes, self.finder).map_err(|error| error.to_string())?;
        let recorded = &self.recording.objects[index];
        if let Some(doubt) = self.doubt(&object, index) {
            return Err(doubt.into());
        }
        // perf's samples may have no callers, which would show another build.
        if self.recording.source == Source::Perf
            && recorded.build_id.is_none()
            && self.has_changed(place, recorded)
        {
            return Err("it has changed since, and perf kept no build ID".into());
        }
        object.path = recorded.path.clone();
        object.built = recorded.modified;
        Ok(object)
    }

    fn has_changed(&self, place: &Path, recorded: &RecordedObject) -> bool {
        // A file from elsewhere is one that the user has pointed to.
        let Some(file) = place.metadata().ok().filter(|_| place == recorded.path) else {
            return false;
        };
        let profile = self.data.metadata().ok().filter(|profile| profile.is_file());
        profile.is_some_and(|profile| file.modified().ok() > profile.modified().ok())
            || recorded.mapping.as_ref().is_some_and(|at| ![0, file.ino()].contains(&at.inode))
    }

    /// Why `object` is not the recording's object `index`.
    fn doubt(&self, object: &Binary, index: usize) -> Option<&'static str> {
        let recorded = &self.recording.objects[index];
        if recorded.build_id.is_some() {
            let has_changed = object.file.build_id() != recorded.build_id;
            return has_changed.then_some("its build ID has changed since the recording");
        }
        if recorded.copy.as_ref() == Some(&object.location) {
            return None;
        }
        if let Some(checksum) = recorded.checksum {
            let has_changed = crc32fast::hash(object.file.bytes) != checksum;
            return has_changed.then_some("its content has changed since the recording");
        }
        let Some(mapping) = &recorded.mapping else {
            return Some("it has no build ID to be known by");
        };
        let (file, profile) = (object.location.metadata().ok(), self.data.metadata().ok());
        let is_same_inode =
            file.as_ref().is_some_and(|file| [0, file.ino()].contains(&mapping.inode));
        if self.finder.sysroot.is_some() && object.location == recorded.path && !is_same_inode {
            return Some("not in the sysroot, and this machine's file is another one");
        }
        // File times prove nothing, but they tell when the code is worth a closer look.
        let is_newer = file
            .zip(profile)
            .is_some_and(|(file, profile)| file.modified().ok() > profile.modified().ok());
        let fits = fits_mapping(object, mapping)
            && (!is_newer || fits_return_addresses(object, self.recording, index));
        (!fits).then_some("the file there is another build")
    }
}

fn places(recorded: &RecordedObject, finder: &Finder) -> impl Iterator<Item = PathBuf> {
    let path = &recorded.path;
    let mut places: Vec<PathBuf> = recorded.copy.iter().cloned().collect();
    if recorded.is_file() {
        places.extend(finder.sysroot.map(|sysroot| under(sysroot, path)));
        places.push(path.clone());
        let folders =
            finder.sysroot.into_iter().chain(finder.debug_dirs.iter().map(PathBuf::as_path));
        places.extend(folders.filter_map(|folder| Some(folder.join(path.file_name()?))));
    }
    // A build ID goes into paths and a command, so it must be what it claims to be.
    let build_id =
        recorded.build_id.as_deref().filter(|id| id.bytes().all(|b| b.is_ascii_hexdigit()));
    places.into_iter().chain(finder.executable_places(build_id))
}
