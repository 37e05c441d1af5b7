//! Who refers to this address? One pass over the code and the relocations answers for all of them.
//!
//! x86 code is not decoded here. Every byte that could be a branch's opcode is filed under the
//! address that it would reach, and callers decode only the few hits that they care about.

use std::ops::Range;

use goblin::elf::dynamic::{DT_FINI, DT_INIT, DT_PLTGOT};

use super::code::{self, Addressing, Flow, Isa, Target};
use super::file::ElfFile;
use super::unwind::offset_from;
use crate::bytes::Bytes;

/// Code is scanned, and its pages let go, in pieces of this size.
const PIECE: u64 = 1 << 20;
/// Stands for a site that takes the address, or otherwise lets it escape.
const ESCAPES: u32 = u32::MAX;
const END: u32 = u32::MAX;

/// Both are offsets from the lowest address of the file.
#[derive(Clone, Copy)]
struct Reference {
    target: u32,
    site: u32,
}

pub struct References {
    image: Range<u64>,
    references: Vec<Reference>,
    /// A hash table over `references`, by target: the first of each chain, and the links.
    heads: Vec<u32>,
    next: Vec<u32>,
}

impl References {
    pub(super) fn new(file: &ElfFile, bytes: &Bytes, isa: Isa) -> Self {
        let start = file.loads().map(|load| load.p_vaddr).min().unwrap_or(0);
        let end = file.loads().map(|load| load.p_vaddr.saturating_add(load.p_memsz)).max();
        let image = start..end.unwrap_or(0).min(start.saturating_add(ESCAPES.into()));
        let mut scanner = Scanner { file, image: image.clone(), found: Vec::new() };
        for range in file.instruction_ranges() {
            let end = range.start.saturating_add(file.bytes_in(range.clone()).len() as u64);
            for start in (range.start..end).step_by(PIECE as usize) {
                let piece = start..end.min(start.saturating_add(PIECE));
                scanner.scan_code(isa, piece.clone());
                if end - range.start > PIECE {
                    bytes.release(file.bytes_in(piece));
                }
            }
        }
        scanner.scan_data();
        let references = scanner.found;
        let mut heads = vec![END; (references.len() / 8 + 1).next_power_of_two()];
        let mask = heads.len() - 1;
        let link = |(index, reference): (usize, &Reference)| {
            std::mem::replace(&mut heads[bucket(reference.target) & mask], index as u32)
        };
        let next = references.iter().enumerate().map(link).collect();
        Self { image, references, heads, next }
    }

    fn raw_sites(&self, target: u64) -> impl Iterator<Item = u32> {
        let target = self.image.contains(&target).then(|| (target - self.image.start) as u32);
        let head = target.map(|target| self.heads[bucket(target) & (self.heads.len() - 1)]);
        let unless_end = |index: u32| (index != END).then_some(index as usize);
        std::iter::successors(head.and_then(unless_end), move |&index| unless_end(self.next[index]))
            .map(|index| self.references[index])
            .filter(move |reference| Some(reference.target) == target)
            .map(|reference| reference.site)
    }

    /// Addresses that may refer to `target`: bytes of branches to it or through it, and the slots
    /// that relocations fill with it.
    pub fn sites(&self, target: u64) -> impl Iterator<Item = u64> {
        let sites = self.raw_sites(target).filter(|&site| site != ESCAPES);
        sites.map(|site| self.image.start + u64::from(site))
    }

    /// Whether an instruction forms `target` as a value, or a header names it.
    pub(super) fn escapes(&self, target: u64) -> bool {
        self.raw_sites(target).any(|site| site == ESCAPES)
    }

    /// The AArch64 `adrp` instructions that form the page of `target`.
    pub(super) fn page_sites(&self, target: u64) -> impl Iterator<Item = u64> {
        self.sites(page_key(target))
    }
}

fn bucket(target: u32) -> usize {
    (target >> 4) as usize
}

/// No AArch64 instruction has an odd address, so these keys are free.
fn page_key(address: u64) -> u64 {
    address & !0xfff | 1
}

struct Scanner<'f, 'a> {
    file: &'f ElfFile<'a>,
    image: Range<u64>,
    found: Vec<Reference>,
}

impl Scanner<'_, '_> {
    #[inline]
    fn add(&mut self, target: u64, site: Option<u64>) {
        if self.image.contains(&target) {
            let site = site.filter(|site| self.image.contains(site));
            let offset = |address: u64| (address - self.image.start) as u32;
            self.found
                .push(Reference { target: offset(target), site: site.map_or(ESCAPES, offset) });
        }
    }

    fn scan_code(&mut self, isa: Isa, piece: Range<u64>) {
        match isa {
            Isa::Aarch64 => self.scan_aarch64(piece),
            Isa::X86_64 => self.scan_x86(piece),
            Isa::I386 => {
                self.scan_x86(piece.clone());
                self.scan_got_offsets(piece);
            }
        }
    }

    fn scan_aarch64(&mut self, piece: Range<u64>) {
        for (address, word) in code::words(self.file.bytes_in(piece.clone()), piece.start) {
            if let Flow::Call(Target::Direct(target)) | Flow::Jump(Target::Direct(target)) =
                code::aarch64_flow(word, address)
            {
                self.add(target, Some(address));
            }
            match code::aarch64_addressing(word, address) {
                Some(Addressing::Whole(target)) => self.add(target, None),
                Some(Addressing::Page(page)) => self.add(page_key(page), Some(address)),
                _ => {}
            }
        }
    }

    /// Finds the opcodes that end in a 32-bit displacement. Short jumps are left to the caller,
    /// who need only look near the target.
    fn scan_x86(&mut self, piece: Range<u64>) {
        const LANES: usize = 64;
        // The first byte of a pair may be the last of this piece, and the operand lies beyond it.
        let bytes = self.file.bytes_in(piece.start..piece.end.saturating_add(5));
        let length = bytes.len().min((piece.end - piece.start) as usize);
        if bytes.first().is_some_and(|&opcode| opcode & 0xfe == 0xe8) && bytes.len() >= 5 {
            let operand = u32::from_le_bytes([bytes[1], bytes[2], bytes[3], bytes[4]]);
            self.add(offset_from(piece.start.wrapping_add(5), operand), Some(piece.start));
        }
        let mut padded = [0; LANES + 5];
        for base in (0..length).step_by(LANES) {
            let rest = &bytes[base..];
            let window = rest.first_chunk().unwrap_or_else(|| {
                padded.fill(0);
                padded[..rest.len()].copy_from_slice(rest);
                &padded
            });
            let mut hits = opcode_mask(window);
            while hits != 0 {
                let lane = hits.trailing_zeros() as usize;
                hits &= hits - 1;
                let [first, second, operand @ ..] =
                    *window[lane..].first_chunk::<6>().unwrap_or(&[0; 6]);
                let site = piece.start.wrapping_add((base + lane + 1) as u64);
                let target = offset_from(site.wrapping_add(5), u32::from_le_bytes(operand));
                let is_lea = first == 0x8d && second & 0xc7 == 0x05;
                self.add(target, (!is_lea).then_some(site));
            }
        }
    }

    /// i386 forms an address as `lea f@GOTOFF(%reg)`, with or without an index byte.
    fn scan_got_offsets(&mut self, piece: Range<u64>) {
        let got = self.file.dynamic.get(DT_PLTGOT).unwrap_or(0);
        let bytes = self.file.bytes_in(piece.start..piece.end.saturating_add(6));
        for at in memchr::memchr_iter(0x8d, bytes) {
            if let Some(&mode) = bytes.get(at + 1).filter(|&mode| mode >> 6 == 2)
                && let Some(offset) =
                    self.file.layout.u32(bytes, at + 2 + usize::from(mode & 7 == 4))
            {
                self.add(offset_from(got, offset), None);
            }
        }
    }

    fn scan_data(&mut self) {
        let file = self.file;
        for relocation in file.data_relocations(true) {
            if let Some(target) = relocation.target.filter(|&target| file.is_code(target)) {
                self.add(target, Some(relocation.slot));
            }
        }
        let resolvers = file.plt_relocations().into_iter().filter(|r| r.symbol == 0);
        let entries =
            [Some(file.header.e_entry), file.dynamic.get(DT_INIT), file.dynamic.get(DT_FINI)];
        for target in resolvers.map(|relocation| relocation.target).chain(entries).flatten() {
            self.add(target, None);
        }
        // At a fixed address a pointer needs no relocation: any four bytes could be one.
        if file.has_fixed_addresses() {
            let code = file.code_range();
            for load in file.loads().take(16) {
                let bytes = file.bytes_from(load.p_vaddr).unwrap_or_default();
                for value in (0..bytes.len()).map_while(|at| file.layout.u32(bytes, at)) {
                    if code.contains(&value.into()) {
                        self.add(value.into(), None);
                    }
                }
            }
        }
    }
}

/// Bit `i` is set if `window[i + 1]` is the last byte before the displacement of a call, a jump or
/// a `lea`. There are no branches here, so that it compiles to vector instructions.
#[inline]
fn opcode_mask(window: &[u8; 69]) -> u64 {
    let mut flags = [0u8; 64];
    for (lane, flag) in flags.iter_mut().enumerate() {
        let (first, second) = (window[lane], window[lane + 1]);
        let call_or_jump = second & 0xfe == 0xe8;
        let conditional = (first == 0x0f) & (second & 0xf0 == 0x80);
        let through_slot = (first == 0xff) & ((second == 0x15) | (second == 0x25));
        let lea = (first == 0x8d) & (second & 0xc7 == 0x05);
        *flag = u8::from(call_or_jump | conditional | through_slot | lea);
    }
    // The product gathers the low bit of each of eight bytes in its top byte.
    let gather =
        |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |mask, eight| mask << 8 | gather(eight))
}
