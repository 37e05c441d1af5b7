//! Split DWARF: the units that a compiler left in `.dwo` files, or that were packed into a `.dwp`.

use std::cell::{OnceCell, RefCell};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{DwarfPackage, SectionId};

use super::compression::debug_section;
use super::files::{Finder, under};
use crate::elf::file::ElfFile;
use crate::elf::unwind::{Slice, slice_of};

pub struct SplitFiles<'a> {
    finder: &'a Finder<'a>,
    /// Where the binary and its debug file are, or were.
    homes: Vec<PathBuf>,
    packages: OnceCell<Vec<DwarfPackage<Slice<'a>>>>,
    /// The first unit that was looked for in vain.
    missing: RefCell<Option<PathBuf>>,
}

impl<'a> SplitFiles<'a> {
    pub fn new(finder: &'a Finder<'a>, homes: Vec<PathBuf>) -> Self {
        Self { finder, homes, packages: OnceCell::new(), missing: RefCell::default() }
    }

    pub fn missing(&self) -> Option<PathBuf> {
        self.missing.borrow().clone()
    }

    /// Finishes a lookup, with whatever units it asks for on the way.
    pub fn finish<L: LookupContinuation<Buf = Slice<'a>>>(
        &self,
        mut lookup: LookupResult<L>,
    ) -> L::Output {
        loop {
            lookup = match lookup {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => {
                    continuation.resume(self.find(&load).map(Arc::new))
                }
            }
        }
    }

    fn find(&self, load: &SplitDwarfLoad<Slice<'a>>) -> Option<gimli::Dwarf<Slice<'a>>> {
        let path = |name: Option<Slice<'a>>| {
            Path::new(OsStr::from_bytes(name.map_or(&[], |at| at.slice())))
        };
        let (name, built) = (path(load.path), path(load.comp_dir).join(path(load.path)));
        let mut packages = self.packages.get_or_init(|| self.open_packages()).iter();
        let packed =
            packages.find_map(|package| package.find_cu(load.dwo_id, &load.parent).ok()?);
        let found = packed.or_else(|| {
            let folders = self
                .folders()
                .flat_map(|at| [at.join(name), at.join(name.file_name().unwrap_or_default())]);
            let places = self.finder.sysroot.map(|root| under(root, &built)).into_iter();
            places
                .chain([built.clone()])
                .chain(folders)
                .find_map(|place| self.open_unit(&place, load))
        });
        if found.is_none() {
            self.missing.borrow_mut().get_or_insert(built);
        }
        found
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        let beside = self.homes.iter().map(|home| home.with_file_name(""));
        beside.chain(self.finder.debug_dirs.iter().cloned())
    }

    fn open(&self, place: &Path) -> Option<ElfFile<'a>> {
        let file = self.finder.store.map(place).ok().map(|bytes| ElfFile::parse_debug_file(bytes));
        let outcome = match &file {
            Some(Ok(_)) => "read",
            None if !place.exists() => "not there",
            _ => "unreadable or damaged",
        };
        (self.finder.log)(place, outcome);
        file?.ok()
    }

    fn section(&self, file: &ElfFile<'a>, id: SectionId) -> gimli::Result<Slice<'a>> {
        let data =
            id.dwo_name().map_or(Ok(&[][..]), |name| debug_section(file, name, self.finder.store));
        Ok(slice_of(data.unwrap_or_default(), file.layout))
    }

    /// Opens the `.dwo` file at `place`. Returns `None` if its DWO ID differs from the skeleton unit's.
    fn open_unit(
        &self,
        place: &Path,
        load: &SplitDwarfLoad<Slice<'a>>,
    ) -> Option<gimli::Dwarf<Slice<'a>>> {
        let file = self.open(place)?;
        let mut dwarf = gimli::Dwarf::load(|id| self.section(&file, id)).ok()?;
        dwarf.make_dwo(&load.parent);
        let unit = dwarf.unit(dwarf.units().next().ok()??).ok()?;
        if unit.dwo_id != Some(load.dwo_id) {
            (self.finder.log)(place, "from another build");
            return None;
        }
        Some(dwarf)
    }

    fn open_packages(&self) -> Vec<DwarfPackage<Slice<'a>>> {
        let names = self.homes.iter().filter_map(|home| home.file_name());
        let names = names.map(|name| OsString::from_iter([name, ".dwp".as_ref()]));
        let mut places: Vec<_> =
            names.flat_map(|name| self.folders().map(move |at| at.join(&name))).collect();
        places.sort();
        places.dedup();
        let package = |file: ElfFile<'a>| {
            DwarfPackage::load(|id| self.section(&file, id), slice_of(&[], file.layout)).ok()
        };
        places.iter().filter_map(|place| package(self.open(place)?)).collect()
    }
}
