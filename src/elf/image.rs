//! Rebuilds a file from a process's memory, for one that can no longer be opened. That gives its
//! code, unwind data, build ID and exported names, but no sections and so no static names.

use goblin::container::Ctx;
use goblin::elf::Elf;
use goblin::elf::dynamic::*;
use goblin::elf::program_header::{PT_DYNAMIC, PT_LOAD, ProgramHeader};

use crate::bytes::{Layout, MAX_EXPANDED};

/// ld.so turns these entries of the dynamic table into run-time addresses.
const RELOCATED: [u64; 10] = [
    DT_HASH,
    DT_GNU_HASH,
    DT_PLTGOT,
    DT_STRTAB,
    DT_SYMTAB,
    DT_RELA,
    DT_REL,
    DT_JMPREL,
    DT_VERSYM,
    DT_RELR,
];
const DT_RELR: u64 = 36;

/// The file whose first page is at `start`. `read` fills a buffer from an address.
pub fn from_memory(start: u64, read: impl Fn(u64, &mut [u8]) -> Option<()>) -> Option<Vec<u8>> {
    let mut first_page = [0; 4096];
    read(start, &mut first_page)?;
    let header = Elf::parse_header(&first_page).ok()?;
    let ctx = Ctx::new(header.container().ok()?, header.endianness().ok()?);
    let segments =
        ProgramHeader::parse(&first_page, header.e_phoff as usize, header.e_phnum.into(), ctx)
            .ok()?;
    let loads = || segments.iter().filter(|segment| segment.p_type == PT_LOAD);
    let bias = start.wrapping_sub(loads().find(|load| load.p_offset == 0)?.p_vaddr);
    let length =
        loads().map(|load| load.file_range().end).max().filter(|&end| end <= MAX_EXPANDED)?;
    let mut image = vec![0; length];
    for load in loads() {
        read(bias.wrapping_add(load.p_vaddr), image.get_mut(load.file_range())?)?;
    }

    let layout = Layout { word_size: ctx.size(), big_endian: !ctx.is_little_endian() };
    let word = layout.word_size;
    // The offset and the number of the section headers, which are not in memory.
    image.get_mut(24 + 2 * word..24 + 3 * word)?.fill(0);
    image.get_mut(36 + 3 * word..40 + 3 * word)?.fill(0);
    if let Some(table) = segments.iter().find(|segment| segment.p_type == PT_DYNAMIC) {
        for entry in image.get_mut(table.file_range())?.chunks_exact_mut(2 * word) {
            let (tag, value) = (layout.word(entry, 0)?, layout.word(entry, word)?);
            if let Some(address) = value.checked_sub(bias).filter(|_| RELOCATED.contains(&tag)) {
                layout.set_word(&mut entry[word..], address);
            }
        }
    }
    Some(image)
}
