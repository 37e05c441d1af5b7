//! Tells the installed files of an interpreter or an MPI from the libraries that the user works on.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Runtime;
use crate::paths::is_interpreter;

/// Python keeps its own extensions and those of installed packages in folders with these names.
const PACKAGE_FOLDERS: [&str; 3] = ["lib-dynload", "site-packages", "dist-packages"];

/// The folders that hold the libraries of the interpreters and MPIs seen so far.
#[derive(Default)]
pub struct Installations(BTreeSet<PathBuf>);

impl Installations {
    /// Takes in any file that a process has mapped.
    pub fn add(&mut self, path: &Path) {
        let is_mpi = Runtime::of(&path.to_string_lossy()).is_some_and(Runtime::is_mpi);
        let Some(folder) = path.parent().filter(|_| is_interpreter(path) || is_mpi) else { return };
        // R's home is `lib/R` in its prefix, which under conda also has all that R links with.
        let home = path.ancestors().find(|at| at.ends_with("lib/R") || at.ends_with("lib64/R"));
        let folder = home.and_then(Path::parent).unwrap_or(folder);
        let is_installed = ["bin", "lib", "lib64"].iter().any(|name| folder.ends_with(name));
        if is_installed {
            self.0.extend(["lib", "lib64", "modules"].map(|name| folder.with_file_name(name)));
        }
    }

    pub fn contain(&self, library: &Path) -> bool {
        let is_of_package =
            |folder: &Path| PACKAGE_FOLDERS.iter().any(|name| folder.ends_with(name));
        is_interpreter(library)
            || library.ancestors().any(|folder| self.0.contains(folder) || is_of_package(folder))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_came_with_an_interpreter_or_mpi_or_was_installed_into_it_is_left_out() {
        let mut installations = Installations::default();
        for path in [
            "/env/bin/python3.12",
            "/opt/r/lib/R/lib/libR.so",
            "/home/u/cpython/python",
            "/sw/openmpi/lib/libmpi.so.40",
            "/home/u/lib/libmpisolver.so",
        ] {
            installations.add(Path::new(path));
        }
        for (path, is_installed) in [
            ("/env/lib/libopenblas.so.0", true),
            ("/env/work/fast.so", false),
            ("/home/u/.venv/lib/python3.12/site-packages/numpy.libs/libgfortran.so.5", true),
            ("/opt/r/lib/R/modules/lapack.so", true),
            ("/opt/r/lib/libpcre2-8.so.0", true),
            ("/sw/openmpi/lib/pmix/pmix_mca_pcompress_zlib.so", true),
            ("/home/u/cpython/libpython3.13.so.1.0", true),
            ("/home/u/cpython/fast.so", false),
            ("/home/u/lib/libfast.so", false),
            ("/home/u/project/libs/libfast.so", false),
        ] {
            assert_eq!(installations.contain(Path::new(path)), is_installed, "{path}");
        }
    }
}
