//! The files that the command mapped. Those that a stack touches become the recording's objects.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustc_hash::FxHashMap;

use super::events::MappedFile;
use crate::bytes::Bytes;
use crate::elf::{Binary, Finder};
use crate::error::Result;
use crate::input::folder::ObjectEntry;
use crate::model::RecordedObject;
use crate::record::folder::Folder;

const VDSO: &str = "[vdso]";

pub struct Files<'f, 'a> {
    finder: &'a Finder<'a>,
    folder: &'f Folder,
    indices: FxHashMap<MappedFile, usize>,
    all: Vec<KnownFile<'a>>,
    pub entries: Vec<ObjectEntry>,
}

struct KnownFile<'a> {
    mapped: MappedFile,
    object: Option<Binary<'a>>,
    entry: Option<u32>,
}

impl<'f, 'a> Files<'f, 'a> {
    pub fn new(finder: &'a Finder<'a>, folder: &'f Folder) -> Self {
        Self { finder, folder, indices: FxHashMap::default(), all: Vec::new(), entries: Vec::new() }
    }

    pub fn object(&self, file: usize) -> Option<&Binary<'a>> {
        self.all[file].object.as_ref()
    }

    /// Opens a file as soon as it is mapped, before the command can delete or rebuild it.
    pub fn open(&mut self, mut mapped: MappedFile) -> usize {
        let name = mapped.path.to_string_lossy();
        if name.starts_with("//")
            || name.starts_with('[') && name != VDSO && name != RecordedObject::KERNEL
        {
            mapped = MappedFile { path: RecordedObject::UNMAPPED.into(), ..MappedFile::default() };
        }
        // Without a build ID, only its time shows that a file was overwritten in place.
        if mapped.build_id.is_none()
            && let Ok(file) = mapped.path.metadata()
        {
            mapped
                .identity
                .extend([file.mtime(), file.mtime_nsec()].map(i64::to_ne_bytes).as_flattened());
        }
        *self.indices.entry(mapped).or_insert_with_key(|mapped| {
            let bytes = match mapped.path.is_absolute() {
                true => Bytes::map(&mapped.path).ok(),
                false => (mapped.path == Path::new(VDSO)).then(own_vdso).flatten(),
            };
            let object = bytes.and_then(|bytes| {
                Binary::new(&mapped.path, self.finder.store.hold(bytes), self.finder).ok()
            });
            let object = object.filter(|object| {
                mapped.build_id.is_none() || object.file.build_id() == mapped.build_id
            });
            self.all.push(KnownFile { mapped: mapped.clone(), object, entry: None });
            self.all.len() - 1
        })
    }

    /// The place of `file` among the recording's objects.
    pub fn entry(&mut self, file: usize) -> Result<u32> {
        let KnownFile { mapped, object, entry } = &mut self.all[file];
        if entry.is_none() {
            self.entries.push(match object {
                Some(object) => self.folder.keep(&mapped.path, &object.file)?,
                None => ObjectEntry {
                    path: mapped.path.display().to_string(),
                    build_id: mapped.build_id.clone(),
                    copy: None,
                    modified: None,
                },
            });
        }
        Ok(*entry.get_or_insert(self.entries.len() as u32 - 1))
    }

    pub fn without_file(&mut self, name: &str) -> Result<u32> {
        let file = self.open(MappedFile { path: name.into(), ..MappedFile::default() });
        self.entry(file)
    }
}

/// The kernel's own library is in no file, but every process has the same one.
fn own_vdso() -> Option<Bytes> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let (start, rest) = maps.lines().find(|line| line.ends_with(VDSO))?.split_once('-')?;
    let [start, end] =
        [start, rest.split(' ').next()?].map(|text| u64::from_str_radix(text, 16).ok());
    let mut image = vec![0; end?.checked_sub(start?)? as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, start?).ok()?;
    Bytes::read(&image[..], |_| true).ok()
}
