//! File names as users type and read them.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

/// The last component of a path.
pub fn base_name(path: &str) -> &str {
    path.rsplit('/').find(|name| !name.is_empty()).unwrap_or(path)
}

/// The last component of a path, for showing.
pub fn file_name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy()
}

/// Whether the file is ld.so, of glibc or musl.
pub fn is_dynamic_linker(path: &str) -> bool {
    let name = base_name(path);
    name.starts_with("ld-") && name.contains(".so")
}

/// Whether a user who types `name` may mean this file: `libz.so.1.3` answers to `libz.so.1`,
/// `libz.so`, `libz` and `z`.
pub fn is_library_name(file_name: &str, name: &str) -> bool {
    let is_start_of = |whole: &str, start: &str| {
        whole.strip_prefix(start).is_some_and(|rest| {
            rest.is_empty()
                || rest.starts_with('.')
                || rest
                    .strip_prefix('-')
                    .is_some_and(|version| version.starts_with(|c: char| c.is_ascii_digit()))
        })
    };
    is_start_of(file_name, name)
        || file_name.strip_prefix("lib").is_some_and(|rest| is_start_of(rest, name))
        || file_name.contains(".so") && is_start_of(name, file_name)
}

/// Whether `part` is in the name of the file or of one of its folders, in any case. That is what a
/// user means if no library has that very name. A few letters would be part of nearly any path.
pub fn has_in_name(path: &str, part: &str) -> bool {
    const FEWEST_LETTERS: usize = 4;
    part.len() >= FEWEST_LETTERS && path.to_lowercase().contains(&part.to_lowercase())
}

/// Those of `names` that are most like `wanted`, the nearest first.
pub fn nearest<'n>(names: impl Iterator<Item = &'n str>, wanted: &str) -> Vec<&'n str> {
    let core = |name: &str| {
        name.strip_prefix("lib")
            .unwrap_or(name)
            .split('.')
            .next()
            .unwrap_or_default()
            .to_lowercase()
    };
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('[')).collect();
    names.sort_by_cached_key(|&name| (strsim::levenshtein(&core(name), &core(wanted)), name));
    names.dedup();
    names
}

/// Whether `path` is a name without a slash, which shells and ld.so search for.
pub fn is_bare(path: &Path) -> bool {
    !path.as_os_str().as_encoded_bytes().contains(&b'/')
}

/// `path` as a word of a command, where a bare name would be searched for or taken for a keyword.
pub fn with_folder(path: &Path) -> PathBuf {
    if is_bare(path) { Path::new(".").join(path) } else { path.to_owned() }
}

/// Whether the file's name is that of Python's or R's own program or library, such as `libpython3.12.so.1.0`.
pub fn is_interpreter(path: &Path) -> bool {
    let name = file_name(path);
    let version = name.strip_prefix("lib").unwrap_or(&name).strip_prefix("python");
    ["R", "libR.so"].contains(&&*name)
        || version
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(|at: char| at.is_ascii_digit()))
}
