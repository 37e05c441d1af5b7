//! The bytes of a file, mapped where possible and read where not.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::{Deref, Range};
use std::path::Path;

use memmap2::{Mmap, MmapMut, RemapOptions, UncheckedAdvice};
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

/// The most that a pipe, a gzipped file or a compressed section may expand to.
pub const MAX_EXPANDED: usize = (2 << 30) - 1;

const BLOCK: usize = 4096;

/// A file's content. It knows the file's holes, so that readers can skip them.
pub struct Bytes {
    map: Mmap,
    /// Everything outside these ranges is zero.
    extents: Vec<Range<usize>>,
    mapped_from_file: bool,
}

impl Bytes {
    /// Maps a regular file. Anything else is refused, because opening a FIFO would block.
    pub fn map(path: &Path) -> io::Result<Self> {
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let file = File::open(path)?;
        // SAFETY: the map is read-only and every reader checks what it copies out, so a writer
        // (ld.so, while the program runs) can change numbers but not bounds. If the file shrinks,
        // the result is SIGBUS, not a stray access.
        #[expect(unsafe_code)]
        let map = unsafe { Mmap::map(&file)? };
        let whole = 0..map.len();
        let extents = extents(&file, map.len()).unwrap_or_else(|_| vec![whole]);
        Ok(Self { map, extents, mapped_from_file: true })
    }

    /// Reads a stream to its end, or just its start if `wanted` rejects that.
    /// Blocks of zeros take no memory: a large LD_PROFILE file is little else.
    pub fn read(mut stream: impl Read, wanted: impl Fn(&[u8]) -> bool) -> io::Result<Self> {
        let mut map = MmapMut::map_anon(BLOCK)?;
        let mut extents: Vec<Range<usize>> = Vec::new();
        let mut block = Vec::with_capacity(BLOCK);
        let mut length = 0;
        loop {
            block.clear();
            stream.by_ref().take(BLOCK as u64).read_to_end(&mut block)?;
            let range = length..length + block.len();
            length = range.end;
            if length > MAX_EXPANDED {
                return Err(too_large());
            }
            if block != [0; BLOCK][..block.len()] {
                if length > map.len() {
                    resize(&mut map, length + length / 8 + 16 * BLOCK)?;
                }
                map[range.clone()].copy_from_slice(&block);
                match extents.last_mut() {
                    Some(last) if last.end == range.start => last.end = range.end,
                    _ => extents.push(range.clone()),
                }
            }
            if block.len() < BLOCK || (range.start == 0 && !wanted(&block)) {
                break;
            }
        }
        resize(&mut map, length)?;
        Ok(Self { map: map.make_read_only()?, extents, mapped_from_file: false })
    }

    /// The parts of `range` that may hold something other than zeros.
    pub fn data_within(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.extents
            .iter()
            .map(move |extent| extent.start.max(range.start)..extent.end.min(range.end))
            .filter(|part| !part.is_empty())
    }

    /// Lets go of the pages under `part`, which was read once and is unlikely to be read again.
    pub fn release(&self, part: &[u8]) {
        let offset = part.as_ptr().addr().wrapping_sub(self.map.as_ptr().addr());
        if self.mapped_from_file && offset.saturating_add(part.len()) <= self.map.len() {
            // SAFETY: the pages are a read-only view of a file, so they come back unchanged.
            #[expect(unsafe_code)]
            let _ = unsafe {
                self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, part.len())
            };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

/// The error for data that expands past [`MAX_EXPANDED`].
pub fn too_large() -> io::Error {
    io::Error::new(ErrorKind::FileTooLarge, "it expands past the limit of 2 GiB")
}

/// The kernel moves the pages, so the data is never held twice.
fn resize(map: &mut MmapMut, length: usize) -> io::Result<()> {
    // SAFETY: the map is anonymous, so all of any length is there, and nothing points into it.
    #[expect(unsafe_code)]
    unsafe {
        map.remap(length, RemapOptions::new().may_move(true))
    }
}

fn extents(file: &File, length: usize) -> nix::Result<Vec<Range<usize>>> {
    let mut extents = Vec::new();
    let mut position = 0;
    while position < length {
        let start = match lseek(file, position as _, Whence::SeekData) {
            Err(Errno::ENXIO) => break,
            start => start?,
        };
        let end = lseek(file, start, Whence::SeekHole)? as usize;
        if end <= position {
            return Err(Errno::EINVAL);
        }
        extents.push((start as usize).min(length)..end.min(length));
        position = end;
    }
    Ok(extents)
}

/// The pointer size and byte order of the machine that a file was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub word_size: usize,
    pub big_endian: bool,
}

impl Layout {
    pub const ALL: [Self; 4] = [
        Self { word_size: 8, big_endian: false },
        Self { word_size: 8, big_endian: true },
        Self { word_size: 4, big_endian: false },
        Self { word_size: 4, big_endian: true },
    ];

    #[inline]
    pub fn u16(self, bytes: &[u8], offset: usize) -> Option<u16> {
        let raw = *bytes.get(offset..)?.first_chunk()?;
        Some(if self.big_endian { u16::from_be_bytes(raw) } else { u16::from_le_bytes(raw) })
    }

    #[inline]
    pub fn u32(self, bytes: &[u8], offset: usize) -> Option<u32> {
        let raw = *bytes.get(offset..)?.first_chunk()?;
        Some(if self.big_endian { u32::from_be_bytes(raw) } else { u32::from_le_bytes(raw) })
    }

    /// Writes the first word of `bytes`.
    pub fn set_word(self, bytes: &mut [u8], value: u64) {
        let word = &mut bytes[..self.word_size];
        word.copy_from_slice(&value.to_le_bytes()[..self.word_size]);
        if self.big_endian {
            word.reverse();
        }
    }

    #[inline]
    pub fn word(self, bytes: &[u8], offset: usize) -> Option<u64> {
        if self.word_size == 4 {
            return self.u32(bytes, offset).map(u64::from);
        }
        let raw = *bytes.get(offset..)?.first_chunk()?;
        Some(if self.big_endian { u64::from_be_bytes(raw) } else { u64::from_le_bytes(raw) })
    }
}
