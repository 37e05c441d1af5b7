//! An ELF file's headers, segments and sections, of any class and byte order.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use goblin::container::Ctx;
use goblin::elf::dynamic::{DF_1_PIE, DT_FLAGS_1, DT_JMPREL};
use goblin::elf::header::{EM_ARM, EM_MIPS, ET_DYN, ET_EXEC, Header};
use goblin::elf::note::NT_GNU_BUILD_ID;
use goblin::elf::program_header::{PT_INTERP, PT_LOAD, PT_NOTE, ProgramHeader};
use goblin::elf::section_header::{SHN_XINDEX, SHT_NOBITS, SHT_NOTE, SHT_NULL, SectionHeader};

use super::dynamic::Dynamic;
use crate::bytes::Layout;
use crate::error::Error;

/// Longer names are cut here. The longest real C++ symbols are a few tens of KiB.
const MAX_NAME: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ElfError {
    #[error("not an ELF file")]
    NotElf,
    #[error("damaged ELF file: {0}")]
    Damaged(&'static str),
    #[error("an ELF file, but neither a shared library nor a program")]
    NotLinked,
    #[error("a separate debug file, which holds no code")]
    DebugOnly,
}

impl ElfError {
    pub fn at(self, path: &Path) -> Error {
        let advice = match self {
            Self::NotElf | Self::NotLinked => "Give the shared library or program that ran.",
            Self::Damaged(_) => "Copy, install or build it again.",
            Self::DebugOnly => "Give the library itself, and this file's folder as --debug-dir.",
        };
        Error::file(path, self).advise(advice)
    }
}

pub fn is_elf(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\x7fELF")
}

pub struct Section<'a> {
    pub name: &'a [u8],
    pub header: SectionHeader,
    /// `None` if it takes no room in the file, or lies outside it.
    pub data: Option<&'a [u8]>,
}

impl Section<'_> {
    pub fn addresses(&self) -> Range<u64> {
        self.header.sh_addr..self.header.sh_addr.saturating_add(self.header.sh_size)
    }
}

pub struct ElfFile<'a> {
    pub bytes: &'a [u8],
    pub layout: Layout,
    pub header: Header,
    pub(super) ctx: Ctx,
    pub(super) segments: Vec<ProgramHeader>,
    pub(super) sections: Vec<Section<'a>>,
    pub dynamic: Dynamic<'a>,
    code_segments: Vec<Range<u64>>,
}

impl<'a> ElfFile<'a> {
    /// Parses a library or program.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ElfError> {
        let mut file = Self::parse_debug_file(bytes)?;
        if ![ET_DYN, ET_EXEC].contains(&file.header.e_type) {
            return Err(ElfError::NotLinked);
        }
        if file.section(".text").is_some_and(|text| text.header.sh_type == SHT_NOBITS) {
            return Err(ElfError::DebugOnly);
        }
        if file.loads().any(|load| slice(bytes, load.p_offset, load.p_filesz).is_none()) {
            return Err(ElfError::Damaged("a segment lies past its end, so it may be cut short"));
        }
        if file.code_segments.is_empty() {
            return Err(ElfError::Damaged("it has no executable segment"));
        }
        file.dynamic = Dynamic::parse(&file);
        Ok(file)
    }

    /// Parses a file of which only the sections can be trusted.
    pub(super) fn parse_debug_file(bytes: &'a [u8]) -> Result<Self, ElfError> {
        if !is_elf(bytes) {
            return Err(ElfError::NotElf);
        }
        let bad_header = |_| ElfError::Damaged("its header is cut short or invalid");
        let header = goblin::elf::Elf::parse_header(bytes).map_err(bad_header)?;
        let class = header.container().map_err(bad_header)?;
        let ctx = Ctx::new(class, header.endianness().map_err(bad_header)?);
        let layout = Layout { word_size: ctx.size(), big_endian: !ctx.is_little_endian() };
        let segments =
            ProgramHeader::parse(bytes, header.e_phoff as usize, header.e_phnum.into(), ctx)
                .map_err(|_| ElfError::Damaged("its program headers lie past its end"))?;
        let sections = parse_sections(bytes, &header, ctx)?;
        let code_segments = segments
            .iter()
            .filter(|segment| segment.p_type == PT_LOAD && segment.is_executable())
            .map(|segment| segment.p_vaddr..segment.p_vaddr.saturating_add(segment.p_memsz))
            .collect();
        let dynamic = Dynamic::default();
        Ok(Self { bytes, layout, header, ctx, segments, sections, dynamic, code_segments })
    }

    pub fn is_program(&self) -> bool {
        self.has_fixed_addresses() || self.dynamic.get(DT_FLAGS_1).unwrap_or(0) & DF_1_PIE != 0
    }

    pub fn has_fixed_addresses(&self) -> bool {
        self.header.e_type == ET_EXEC
    }

    /// A program that ld.so has no part in.
    pub fn is_static_program(&self) -> bool {
        self.is_program() && !self.segments.iter().any(|segment| segment.p_type == PT_INTERP)
    }

    /// Why ld.so would ignore `LD_PROFILE` for this library.
    pub fn why_unprofilable(&self) -> Option<&'static str> {
        if self.header.e_machine == EM_MIPS {
            Some("ld.so has no profiler on MIPS")
        } else if self.dynamic.get(DT_JMPREL).is_none() {
            Some("it has no PLT relocations (it was built with -fno-plt, or calls nothing)")
        } else {
            None
        }
    }

    pub fn loads(&self) -> impl Iterator<Item = &ProgramHeader> {
        self.segments.iter().filter(|segment| segment.p_type == PT_LOAD)
    }

    pub fn section(&self, name: &str) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.name == name.as_bytes())
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.code_segments.iter().any(|segment| segment.contains(&address))
    }

    /// From the start of the first executable segment to the end of the last.
    pub fn code_range(&self) -> Range<u64> {
        let starts = self.code_segments.iter().map(|segment| segment.start);
        let ends = self.code_segments.iter().map(|segment| segment.end);
        starts.min().unwrap_or(0)..ends.max().unwrap_or(0)
    }

    /// The file offsets of the executable segments.
    pub fn code_offsets(&self) -> impl Iterator<Item = Range<u64>> {
        let code = self.loads().filter(|load| load.is_executable());
        code.map(|load| load.p_offset..load.p_offset.saturating_add(load.p_filesz))
    }

    /// Where instructions can be: what the executable sections have in executable segments, or
    /// else those segments.
    pub fn instruction_ranges(&self) -> Vec<Range<u64>> {
        let sections = self.sections.iter().filter(|section| section.header.is_executable());
        let loaded_part = |section: Range<u64>| {
            let segment = self.code_segments.iter().find(|at| at.contains(&section.start))?;
            Some(section.start..section.end.min(segment.end))
        };
        let mut ranges: Vec<_> = sections.map(Section::addresses).filter_map(loaded_part).collect();
        if ranges.is_empty() {
            ranges.clone_from(&self.code_segments);
        }
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, previous| next.start < previous.end);
        ranges
    }

    /// Whether loading puts code from the page at `offset` so far after the file's first page.
    pub fn maps_code_at(&self, distance: u64, offset: u64) -> bool {
        let first = self.loads().next().map_or(0, |load| load.p_vaddr);
        let mut code = self.loads().filter(|load| load.is_executable());
        code.any(|load| {
            load.p_vaddr.wrapping_sub(load.p_offset).wrapping_add(offset)
                == first.wrapping_add(distance)
        })
    }

    /// The dynamic linker that a program names.
    pub(super) fn interpreter(&self) -> Option<&'a Path> {
        let segment = self.segments.iter().find(|segment| segment.p_type == PT_INTERP)?;
        let name = string_at(slice(self.bytes, segment.p_offset, segment.p_filesz)?, 0);
        Some(Path::new(OsStr::from_bytes(name)))
    }

    /// lld and mold map one page several times, so the offset alone picks the segment.
    pub fn address_of_offset(&self, offset: u64) -> Option<u64> {
        self.loads().filter(|load| load.is_executable()).find_map(|load| {
            let within = offset.checked_sub(load.p_offset).filter(|&at| at < load.p_filesz)?;
            load.p_vaddr.checked_add(within)
        })
    }

    /// The bytes from `address` to the end of its segment.
    pub fn bytes_from(&self, address: u64) -> Option<&'a [u8]> {
        self.loads().find_map(|load| {
            let within = address.checked_sub(load.p_vaddr).filter(|&at| at < load.p_filesz)?;
            slice(self.bytes, load.p_offset.checked_add(within)?, load.p_filesz - within)
        })
    }

    /// The bytes of `range`, or as many of them as the file has.
    pub fn bytes_in(&self, range: Range<u64>) -> &'a [u8] {
        let bytes = self.bytes_from(range.start).unwrap_or_default();
        slice(bytes, 0, range.end.saturating_sub(range.start)).unwrap_or(bytes)
    }

    pub fn word_at(&self, address: u64) -> Option<u64> {
        self.layout.word(self.bytes_from(address)?, 0)
    }

    /// `address` without the bit that means Thumb on 32-bit ARM.
    pub fn code_address(&self, address: u64) -> u64 {
        if self.header.e_machine == EM_ARM { address & !1 } else { address }
    }

    pub fn build_id(&self) -> Option<String> {
        let in_sections = self.sections.iter().filter(|section| section.header.sh_type == SHT_NOTE);
        let in_segments = self.segments.iter().filter(|segment| segment.p_type == PT_NOTE);
        in_sections
            .map(|section| section.data)
            .chain(in_segments.map(|note| slice(self.bytes, note.p_offset, note.p_filesz)))
            .find_map(|notes| self.build_id_in(notes?))
            .map(hexadecimal)
    }

    fn build_id_in(&self, mut notes: &'a [u8]) -> Option<&'a [u8]> {
        loop {
            let field = |index: usize| self.layout.u32(notes, 4 * index).map(u64::from);
            let (name_size, size, kind) = (field(0)?, field(1)?, field(2)?);
            let start = 12 + name_size.next_multiple_of(4);
            if kind == u64::from(NT_GNU_BUILD_ID) && slice(notes, 12, name_size)? == b"GNU\0" {
                return slice(notes, start, size).filter(|id| id.len() >= 2);
            }
            notes = notes.get(usize::try_from(start + size.next_multiple_of(4)).ok()?..)?;
        }
    }
}

fn parse_sections<'a>(
    bytes: &'a [u8],
    header: &Header,
    ctx: Ctx,
) -> Result<Vec<Section<'a>>, ElfError> {
    let headers = SectionHeader::parse(bytes, header.e_shoff as usize, header.e_shnum.into(), ctx)
        .map_err(|_| {
            ElfError::Damaged("its section headers lie past its end, so it may be cut short")
        })?;
    let names_index = match (u32::from(header.e_shstrndx), headers.first()) {
        (SHN_XINDEX, Some(first)) => first.sh_link,
        (index, _) => index,
    };
    let data = |header: &SectionHeader| slice(bytes, header.sh_offset, header.sh_size);
    let names = headers.get(names_index as usize).and_then(data).unwrap_or_default();
    let section = |header: SectionHeader| {
        let name = string_at(names, header.sh_name);
        let is_stored = ![SHT_NULL, SHT_NOBITS].contains(&header.sh_type);
        let data = data(&header).filter(|_| is_stored);
        // Damaged debug data costs the lines, not the report.
        if is_stored && data.is_none() && header.sh_size > 0 && !name.starts_with(b".debug") {
            return Err(ElfError::Damaged("a section lies past its end"));
        }
        Ok(Section { name, header, data })
    };
    headers.into_iter().map(section).collect()
}

pub(super) fn slice(bytes: &[u8], offset: u64, length: u64) -> Option<&[u8]> {
    bytes.get(usize::try_from(offset).ok()?..)?.get(..usize::try_from(length).ok()?)
}

/// The NUL-terminated string at `offset`. Names stay bytes, because they need not be UTF-8.
pub(super) fn string_at(table: &[u8], offset: usize) -> &[u8] {
    let rest = table.get(offset..).unwrap_or_default();
    let rest = &rest[..rest.len().min(MAX_NAME)];
    &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
}

pub fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
