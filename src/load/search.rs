//! Where sprof and gprof look for files that are named without a path, or not named at all.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::bytes::Bytes;
use crate::elf::{Binary, Finder, is_elf, library_folders, under};
use crate::paths::is_bare;

const PROFILE_SUFFIX: &str = ".profile";

pub fn first_file(places: &[PathBuf], finder: &Finder) -> Option<PathBuf> {
    let is_there = |place: &&PathBuf| {
        (finder.log)(place, if place.is_file() { "used" } else { "not there" });
        place.is_file()
    };
    places.iter().find(is_there).cloned()
}

/// The file that an argument means.
pub fn given_file(path: &Path, finder: &Finder) -> Option<PathBuf> {
    // Any failure but absence is reported when the file is opened.
    if path == Path::new("-") || path.try_exists().unwrap_or(true) {
        return Some(path.to_owned());
    }
    let mut places = given_places(path);
    places.extend(finder.sysroot.map(|sysroot| under(sysroot, path)));
    if is_bare(path) {
        places.extend(library_folders(finder.sysroot).iter().map(|folder| folder.join(path)));
    }
    first_file(&places, finder)
}

/// Where a profile given as `path` may be.
pub fn given_places(path: &Path) -> Vec<PathBuf> {
    match is_bare(path) {
        true => profile_folders().iter().map(|folder| folder.join(path)).collect(),
        false => vec![path.to_owned()],
    }
}

fn profile_folders() -> Vec<PathBuf> {
    let chosen = env::var_os("LD_PROFILE_OUTPUT").filter(|folder| !folder.is_empty());
    let mut folders: Vec<PathBuf> = [Some(".".into()), chosen, Some("/var/tmp".into())]
        .into_iter()
        .flatten()
        .map(Into::into)
        .collect();
    folders.dedup();
    folders
}

/// Where the profile of `object` may be, if it was not given.
pub fn profile_places(object: &Binary) -> Vec<PathBuf> {
    if object.file.is_program() {
        return vec!["gmon.out".into()];
    }
    let mut names: Vec<PathBuf> = match object.file.dynamic.soname() {
        Some(soname) => vec![soname.into()],
        // Without a soname, the profile is named after the whole string that dlopen was given.
        None => {
            let path = &object.path;
            let whole = [std::path::absolute(path), path.canonicalize()].into_iter().flatten();
            path.file_name()
                .map(PathBuf::from)
                .into_iter()
                .chain([path.clone()])
                .chain(whole)
                .collect()
        }
    };
    names.dedup();
    let in_folder = |folder: PathBuf| {
        names.iter().map(move |name| {
            let mut place = OsString::from(under(&folder, name));
            place.push(PROFILE_SUFFIX);
            PathBuf::from(place)
        })
    };
    profile_folders().into_iter().flat_map(in_folder).collect()
}

/// The ELF file that a profile given alone is probably from.
pub fn object_of(profile: &Path, is_library: bool, finder: &Finder) -> Option<PathBuf> {
    let mut places = vec![PathBuf::from("a.out")];
    if is_library {
        let name =
            profile.file_name()?.to_str()?.trim_end_matches(".gz").strip_suffix(PROFILE_SUFFIX)?;
        places = vec![name.into(), profile.with_file_name(name)];
        places.extend(library_folders(finder.sysroot).iter().map(|folder| folder.join(name)));
    }
    first_file(&places, finder).filter(|found| Bytes::map(found).is_ok_and(|bytes| is_elf(&bytes)))
}
