//! The files that the command mapped. Those that a stack touches become the recording's objects.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use procfs::process::{MMapPath, Process};
use rustc_hash::FxHashMap;

use crate::bytes::Bytes;
use crate::capture::{FileId, FileIdentity, MappedCode, MappedFiles};
use crate::elf::{Binary, Finder};
use crate::input::folder::ObjectEntry;
use crate::model::RecordedObject;
use crate::record::folder::Folder;

const VDSO: &str = "[vdso]";

pub struct Files<'f, 'a> {
    finder: &'a Finder<'a>,
    folder: &'f Folder,
    ids: FxHashMap<FileKey, FileId>,
    all: Vec<KnownFile<'a>>,
    pub entries: Vec<ObjectEntry>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct FileKey {
    path: PathBuf,
    identity: Option<FileIdentity>,
    /// Without a build ID, only its time shows that a file was overwritten in place.
    modified: Option<(i64, i64)>,
}

impl FileKey {
    fn build_id(&self) -> Option<String> {
        match &self.identity {
            Some(FileIdentity::BuildId(id)) if !id.is_empty() => Some(id.clone()),
            _ => None,
        }
    }
}

struct KnownFile<'a> {
    key: FileKey,
    binary: Option<Binary<'a>>,
    object: Option<u32>,
}

impl<'f, 'a> Files<'f, 'a> {
    pub fn new(finder: &'a Finder<'a>, folder: &'f Folder) -> Self {
        Self { finder, folder, ids: FxHashMap::default(), all: Vec::new(), entries: Vec::new() }
    }

    fn add(&mut self, key: FileKey, read: impl FnOnce() -> Option<Bytes>) -> FileId {
        *self.ids.entry(key).or_insert_with_key(|key| {
            let bytes = read().map(|bytes| self.finder.store.hold(bytes));
            let binary = bytes.and_then(|bytes| Binary::new(&key.path, bytes, self.finder).ok());
            let binary = binary.filter(|binary| {
                key.build_id().is_none_or(|id| binary.file.build_id() == Some(id))
            });
            self.all.push(KnownFile { key: key.clone(), binary, object: None });
            self.all.len() - 1
        })
    }
}

impl<'a> MappedFiles<'a> for Files<'_, 'a> {
    fn open(&mut self, _pid: u32, mapped: &MappedCode) -> FileId {
        let path = &mapped.path;
        let identity = Some(mapped.identity.clone());
        let mut key = FileKey { path: path.clone(), identity, modified: None };
        // A 32-bit process has another one.
        if path == Path::new(VDSO) && mapped.addresses.start > u32::MAX.into() {
            return self.add(key, own_vdso);
        }
        if !path.is_absolute() || path.as_os_str().as_encoded_bytes().starts_with(b"//") {
            return self.without_file(RecordedObject::UNMAPPED);
        }
        if key.build_id().is_none() {
            key.modified = path.metadata().ok().map(|file| (file.mtime(), file.mtime_nsec()));
        }
        self.add(key, || Bytes::map(path).ok())
    }

    fn without_file(&mut self, name: &'static str) -> FileId {
        self.add(FileKey { path: name.into(), identity: None, modified: None }, || None)
    }

    fn object(&mut self, file: FileId) -> u32 {
        let KnownFile { key, binary, object } = &mut self.all[file];
        *object.get_or_insert_with(|| {
            let kept = binary.as_ref().and_then(|at| self.folder.keep(&key.path, &at.file).ok());
            self.entries.push(kept.unwrap_or_else(|| ObjectEntry {
                path: key.path.display().to_string(),
                build_id: key.build_id(),
                copy: None,
                modified: None,
            }));
            self.entries.len() as u32 - 1
        })
    }

    fn binary(&self, file: FileId) -> Option<&Binary<'a>> {
        self.all[file].binary.as_ref()
    }
}

/// The kernel's own library is in no file, but every 64-bit process has the same one.
fn own_vdso() -> Option<Bytes> {
    let process = Process::myself().ok()?;
    let maps = process.maps().ok()?;
    let (start, end) = maps.iter().find(|map| map.pathname == MMapPath::Vdso)?.address;
    let mut image = vec![0; end.checked_sub(start)? as usize];
    process.mem().ok()?.read_exact_at(&mut image, start).ok()?;
    Bytes::read(&image[..], |_| true).ok()
}
