//! PLT stubs, found by reading them: each jumps through a slot, and the slot's relocation says
//! which function it stands for. That holds for every linker's layout.

use std::ops::Range;

use goblin::elf::dynamic::DT_PLTGOT;
use rustc_hash::FxHashMap;

use crate::elf::dynamic::Relocation;
use crate::elf::file::ElfFile;
use crate::elf::machine_code::instructions::{self, Isa};
use crate::elf::unwind::offset_from;

const SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

#[derive(Clone, Copy)]
pub struct Stub {
    pub start: u64,
    pub size: u8,
    pub relocation: Relocation,
    /// Its slot is filled in at load time, so ld.so counts no calls through it.
    pub is_eager: bool,
    /// With IBT, this is the half that runs only until the slot is bound.
    is_lazy_half: bool,
}

impl Stub {
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.size.into())
    }
}

#[derive(Default)]
pub struct Plt {
    sections: Vec<Range<u64>>,
    /// In address order.
    pub stubs: Vec<Stub>,
}

pub enum PltPart {
    Stub(usize),
    /// The header, or the whole section on a machine whose stubs we cannot read.
    Other(Range<u64>),
}

impl Plt {
    pub fn new(file: &ElfFile) -> Self {
        let sections = SECTIONS.iter().filter_map(|name| file.section(name));
        // On ppc64 `.plt` is data.
        let sections = sections.filter(|section| section.header.is_executable());
        let mut plt = Self { sections: sections.map(|s| s.addresses()).collect(), stubs: vec![] };
        let Some(isa) = Isa::of(file) else { return plt };
        let has_sections = !file.sections.is_empty();
        let slots = Slots::new(file, has_sections);
        let ranges = if has_sections { plt.sections.clone() } else { file.instruction_ranges() };
        plt.stubs.reserve(slots.lazy.len() + slots.scattered.len());
        for range in ranges {
            plt.scan(&slots, isa, range.start, file.bytes_in(range), has_sections);
        }
        plt.stubs.sort_unstable_by_key(|stub| stub.start);
        plt
    }

    fn scan(&mut self, slots: &Slots, isa: Isa, address: u64, bytes: &[u8], is_plt: bool) {
        let (step, longest) = if isa == Isa::Aarch64 { (4, 24) } else { (8, 16) };
        let first = self.stubs.len();
        let mut offset = 0;
        while offset < bytes.len() {
            let (start, rest) = (address.wrapping_add(offset as u64), &bytes[offset..]);
            let found = match isa {
                Isa::Aarch64 => {
                    instructions::aarch64_stub_slot(rest, start).and_then(|s| slots.find(s))
                }
                _ => x86_stub(slots, isa, rest, start, is_plt),
            };
            let Some(stub) = found else {
                offset += step;
                continue;
            };
            if let Some(previous) = self.stubs[first..].last_mut() {
                previous.size = start.wrapping_sub(previous.start).min(longest) as u8;
            }
            // The last stub is as long as the one before it.
            let size = self.stubs[first..].last().map_or(16, |previous| previous.size);
            self.stubs.push(Stub { start, size: rest.len().min(size.into()) as u8, ..stub });
            offset += 8;
        }
    }

    /// The number of stubs that start at or before `address`. Most are evenly spaced.
    fn count_up_to(&self, address: u64) -> usize {
        let guess =
            self.stubs.first().map(|first| (address.wrapping_sub(first.start) / 16) as usize);
        let is_right =
            |&index: &usize| self.stubs.get(index).is_some_and(|stub| stub.start == address);
        guess.filter(is_right).map_or_else(
            || self.stubs.partition_point(|stub| stub.start <= address),
            |index| index + 1,
        )
    }

    pub fn part_at(&self, address: u64) -> Option<PltPart> {
        let section = self.sections.iter().find(|section| section.contains(&address));
        if section.is_none() && !self.sections.is_empty() {
            return None;
        }
        let after = self.count_up_to(address);
        if let Some(index) = after.checked_sub(1).filter(|&at| address < self.stubs[at].end()) {
            return Some(PltPart::Stub(index));
        }
        let section = section?;
        let start = after.checked_sub(1).map_or(0, |index| self.stubs[index].end());
        let end = self.stubs.get(after).map_or(u64::MAX, |stub| stub.start);
        Some(PltPart::Other(start.max(section.start)..end.min(section.end)))
    }

    /// The stub that callers use, where `index` may be its lazy half.
    pub fn called_stub(&self, index: usize) -> usize {
        let stub = &self.stubs[index];
        let is_twin =
            |other: &Stub| !other.is_lazy_half && other.relocation.slot == stub.relocation.slot;
        if stub.is_lazy_half { self.stubs.iter().position(is_twin).unwrap_or(index) } else { index }
    }
}

/// What `%ebx` holds in i386 code. That is `DT_PLTGOT`, except that mold uses the start of `.got`.
pub fn got_base(file: &ElfFile) -> u64 {
    // Only mold's header begins with `push %ecx`.
    let is_mold = file
        .section(".plt")
        .and_then(|plt| plt.data)
        .is_some_and(|header| matches!(header, [0xf3, 0x0f, 0x1e, 0xfb, 0x51, ..] | [0x51, ..]));
    let got = file.section(".got").filter(|_| is_mold).map(|got| got.header.sh_addr);
    got.or(file.dynamic.get(DT_PLTGOT)).unwrap_or(0)
}

struct Slots {
    lazy: Vec<Relocation>,
    /// Slots that are not where their position in `lazy` suggests, and whether they are eager.
    scattered: FxHashMap<u64, (Relocation, bool)>,
    lowest_lazy: u64,
    word_size: u64,
    got: u64,
}

impl Slots {
    /// Ordinary code can jump through an eager slot too, so those count only inside a known PLT.
    fn new(file: &ElfFile, with_eager: bool) -> Self {
        let lazy = file.plt_relocations();
        let mut slots = Self {
            lowest_lazy: lazy.first().map_or(0, |relocation| relocation.slot),
            lazy,
            scattered: FxHashMap::default(),
            word_size: file.layout.word_size as u64,
            got: got_base(file),
        };
        for &relocation in &slots.lazy {
            if slots.in_order(relocation.slot).is_none() {
                slots.scattered.insert(relocation.slot, (relocation, false));
            }
        }
        if with_eager {
            let got = [".got", ".got.plt"].map(|name| file.section(name).map(|s| s.addresses()));
            let is_in_got = |slot| got.iter().flatten().any(|range| range.contains(&slot));
            for relocation in file.data_relocations(false).filter(|r| is_in_got(r.slot)) {
                slots.scattered.entry(relocation.slot).or_insert((relocation, true));
            }
        }
        slots
    }

    fn in_order(&self, slot: u64) -> Option<Relocation> {
        let index = slot.checked_sub(self.lowest_lazy)? / self.word_size;
        self.lazy.get(index as usize).copied().filter(|relocation| relocation.slot == slot)
    }

    fn find(&self, slot: u64) -> Option<Stub> {
        let (relocation, is_eager) = match self.in_order(slot) {
            Some(relocation) => (relocation, false),
            None => *self.scattered.get(&slot)?,
        };
        Some(Stub { start: 0, size: 0, relocation, is_eager, is_lazy_half: false })
    }
}

fn x86_stub(slots: &Slots, isa: Isa, bytes: &[u8], address: u64, is_plt: bool) -> Option<Stub> {
    let operand = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let has_endbr = matches!(bytes, [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, ..]);
    let mut at = if has_endbr { 4 } else { 0 };
    match bytes[at..] {
        // push $relocation: an index on x86-64, a byte offset on i386.
        [0x68, ..] if has_endbr && is_plt => {
            let index = operand(at + 1)? / if isa == Isa::I386 { 8 } else { 1 };
            let stub = slots.find(slots.lazy.get(index as usize)?.slot)?;
            return Some(Stub { is_lazy_half: true, ..stub });
        }
        // mold passes the index in %r11d or %ecx.
        [0x41, 0xbb, ..] => at += 6,
        [0xb9, ..] => at += 5,
        // bnd
        [0xf2, ..] => at += 1,
        _ => {}
    }
    let slot = match (bytes.get(at..at + 2)?, isa) {
        ([0xff, 0x25], Isa::I386) => operand(at + 2)?.into(),
        ([0xff, 0x25], _) => offset_from(address.wrapping_add(at as u64 + 6), operand(at + 2)?),
        ([0xff, 0xa3], Isa::I386) => offset_from(slots.got, operand(at + 2)?),
        _ => return None,
    };
    slots.find(slot)
}
