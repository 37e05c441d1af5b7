//! Function symbols from every table at hand, as one map from address to name.

pub mod code_map;
pub mod names;
pub mod plt;
pub mod table;

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::ops::Range;

use goblin::elf::header::EM_PPC64;
use goblin::elf::section_header::{SHN_ABS, SHN_UNDEF, SHT_SYMTAB};
use goblin::elf::sym::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::elf::file::{ElfFile, string_at};
use table::SymbolTable;

const HIDDEN_VERSION: u16 = 0x8000;
const NONE: u32 = u32::MAX;

/// One table entry. Its strings stay in the file until a row needs them.
#[derive(Clone, Copy)]
struct TableEntry {
    start: u64,
    size: u32,
    name: u32,
    /// The name of the `STT_FILE` symbol before a static function, or [`NONE`].
    unit: u32,
    table: u8,
    info: u8,
    is_exported: bool,
    is_old_version: bool,
}

impl TableEntry {
    fn is_local(&self) -> bool {
        st_bind(self.info) == STB_LOCAL
    }
}

/// The entries that start at one address.
struct Group {
    start: u64,
    /// 0 if no entry gives a size.
    size: u32,
    first: u32,
    /// The nearest earlier group that covers this one's start, or [`NONE`].
    enclosing: u32,
    is_exported: bool,
    is_ifunc: bool,
}

impl Group {
    fn end(&self) -> u64 {
        self.start.saturating_add(self.size.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SymbolId(u32);

impl SymbolId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub struct Naming<'a> {
    pub symbol: &'a [u8],
    pub aliases: Vec<&'a [u8]>,
    pub unit: Option<&'a [u8]>,
}

#[derive(Default)]
pub struct Symbols<'a> {
    strings: Vec<&'a [u8]>,
    entries: Vec<TableEntry>,
    groups: Vec<Group>,
    /// Where to start searching: the first group of each slice of the address range.
    shortcuts: Vec<u32>,
    shortcut_shift: u32,
    /// Whether a `.symtab` was among the tables.
    pub has_local_names: bool,
    /// The value of `etext`, where a `-pg` program's histogram ends.
    pub end_of_text: Option<u64>,
}

impl<'a> Symbols<'a> {
    /// Reads the tables of `file`, and the `.symtab` of its `debug_file`.
    pub fn new(file: &ElfFile<'a>, debug_file: Option<&ElfFile<'a>>) -> Self {
        let mut symbols = Self::default();
        let rules = EntryRules::new(file);
        let dynamic = &file.dynamic;
        symbols.add(&rules, dynamic.symbols, dynamic.strings, Some(dynamic.versions));
        let exported = checksum(&symbols.entries);
        for (table, strings) in std::iter::once(file).chain(debug_file).filter_map(symtab) {
            let first = symbols.entries.len();
            symbols.add(&rules, table, strings, None);
            // A library's `.symtab` repeats all its exports, and sorting and ranking them twice makes
            // the benchmark on 50,000 functions take 10% longer.
            if checksum(&symbols.entries[first..]) == exported {
                symbols.entries.extract_if(first.., |entry| !entry.is_local()).for_each(drop);
            }
        }
        symbols.group();
        symbols
    }

    /// Only the dynamic table comes with `versions`.
    fn add(
        &mut self,
        rules: &EntryRules,
        table: SymbolTable,
        strings: &'a [u8],
        versions: Option<&[u8]>,
    ) {
        let mut unit = NONE;
        self.entries.reserve(table.len());
        for (index, symbol) in table.iter().enumerate() {
            if symbol.st_type() == STT_FILE {
                unit = symbol.st_name as u32;
            }
            if symbol.st_type() == STT_NOTYPE
                && symbol.st_shndx != 0
                && strings.get(symbol.st_name..).is_some_and(|name| name.starts_with(b"etext\0"))
            {
                self.end_of_text = Some(symbol.st_value);
            }
            let Some(start) = rules.function_start(&symbol, strings) else { continue };
            let is_local = symbol.st_bind() == STB_LOCAL;
            let version = versions.and_then(|table| rules.file.layout.u16(table, 2 * index));
            self.has_local_names |= is_local && versions.is_none();
            self.entries.push(TableEntry {
                start,
                size: symbol.st_size.try_into().unwrap_or(u32::MAX),
                name: symbol.st_name as u32,
                // Linkers list hidden functions as local too, but under any file's name.
                unit: if is_local && symbol.st_other & 3 == STV_DEFAULT { unit } else { NONE },
                table: self.strings.len() as u8,
                info: symbol.st_info,
                is_exported: versions.is_some() && !is_local,
                is_old_version: version.is_some_and(|version| version & HIDDEN_VERSION != 0),
            });
        }
        self.strings.push(strings);
    }

    fn group(&mut self) {
        self.entries.sort_unstable_by_key(|entry| entry.start);
        let (mut first, mut open) = (0, NONE);
        for entries in self.entries.chunk_by(|a, b| a.start == b.start) {
            let start = entries[0].start;
            while let Some(ended) = self.groups.get(open as usize).filter(|g| g.end() <= start) {
                open = ended.enclosing;
            }
            let size = entries.iter().map(|entry| entry.size).max().unwrap_or(0);
            // A symbol without a size inside a function is a label, unless it can be called.
            let is_exported = entries.iter().any(|entry| entry.is_exported);
            if size > 0 || open == NONE || is_exported {
                let is_ifunc = entries.iter().any(|entry| st_type(entry.info) == STT_GNU_IFUNC);
                self.groups.push(Group {
                    start,
                    size,
                    first,
                    enclosing: open,
                    is_exported,
                    is_ifunc,
                });
                open = self.groups.len() as u32 - 1;
            }
            first += entries.len() as u32;
        }
        let (Some(lowest), Some(highest)) = (self.groups.first(), self.groups.last()) else {
            return;
        };
        let mean_distance = (highest.start - lowest.start) / self.groups.len() as u64;
        self.shortcut_shift = (mean_distance.max(1).ilog2() + 1).min(63);
        for (index, group) in self.groups.iter().enumerate() {
            let slice = ((group.start - lowest.start) >> self.shortcut_shift) as usize;
            self.shortcuts.resize(slice + 1, index as u32);
        }
    }

    pub fn len(&self) -> usize {
        self.groups.len()
    }

    /// The number of symbols that start at or before `address`.
    fn count_up_to(&self, address: u64) -> usize {
        let Some(distance) = self.groups.first().and_then(|g| address.checked_sub(g.start)) else {
            return 0;
        };
        let slice = usize::try_from(distance >> self.shortcut_shift).unwrap_or(usize::MAX);
        let bound = |slice| self.shortcuts.get(slice).map_or(self.len(), |&at: &u32| at as usize);
        let (low, high) = (bound(slice), bound(slice.saturating_add(1)));
        low + self.groups[low..high].partition_point(|group| group.start <= address)
    }

    /// The innermost symbol that covers `address`. `end_of_unsized` ends one that has no size.
    pub fn at(
        &self,
        address: u64,
        end_of_unsized: impl Fn(u64) -> u64,
    ) -> Option<(SymbolId, Range<u64>)> {
        let mut index = self.count_up_to(address).checked_sub(1)? as u32;
        loop {
            let group = self.groups.get(index as usize)?;
            let end = match (group.size, self.groups.get(group.enclosing as usize)) {
                (0, Some(outer)) => self.next_start(group.start).min(outer.end()),
                (0, None) => self.next_start(group.start).min(end_of_unsized(group.start)),
                _ => group.end(),
            };
            if address < end {
                return Some((SymbolId(index), group.start..end));
            }
            index = group.enclosing;
        }
    }

    /// The start of the first symbol after `address`.
    pub fn next_start(&self, address: u64) -> u64 {
        self.groups.get(self.count_up_to(address)).map_or(u64::MAX, |group| group.start)
    }

    /// The exported functions that start in `range`.
    pub fn exported_in(&self, range: Range<u64>) -> impl Iterator<Item = (SymbolId, u64)> {
        let first = range.start.checked_sub(1).map_or(0, |before| self.count_up_to(before));
        (first..self.groups.len())
            .map(|index| (SymbolId(index as u32), self.groups[index].start))
            .take_while(move |&(_, start)| start < range.end)
            .filter(|&(id, _)| self.is_exported(id) && !self.is_ifunc(id))
    }

    fn entries_of(&self, id: SymbolId) -> impl Iterator<Item = &TableEntry> {
        let group = &self.groups[id.index()];
        self.entries[group.first as usize..].iter().take_while(|entry| entry.start == group.start)
    }

    pub fn is_exported(&self, id: SymbolId) -> bool {
        self.groups[id.index()].is_exported
    }

    /// The exported names at `id` that are neither weak nor old versions.
    pub fn strong_exports(&self, id: SymbolId) -> impl Iterator<Item = &'a [u8]> {
        let entries =
            self.entries_of(id).filter(|entry| entry.is_exported && !entry.is_old_version);
        entries.filter(|entry| st_bind(entry.info) == STB_GLOBAL).map(|entry| self.name(entry))
    }

    /// An IFUNC's symbol marks its resolver, which picks the code that calls really reach.
    pub fn is_ifunc(&self, id: SymbolId) -> bool {
        self.groups[id.index()].is_ifunc
    }

    pub fn has_ifuncs(&self) -> bool {
        self.groups.iter().any(|group| group.is_ifunc)
    }

    fn name(&self, entry: &TableEntry) -> &'a [u8] {
        let name = string_at(self.strings[entry.table as usize], entry.name as usize);
        // `f@@V2` is `f`.
        &name[..memchr::memchr(b'@', name).filter(|&at| at > 0).unwrap_or(name.len())]
    }

    /// The raw names of the local functions, with their addresses.
    pub fn local_names(&self) -> impl Iterator<Item = (&'a [u8], u64)> {
        let locals = self.entries.iter().filter(|entry| entry.is_local());
        locals.map(|entry| (self.name(entry), entry.start))
    }

    /// Every function's raw names, with its address.
    pub fn names(&self) -> impl Iterator<Item = (&'a [u8], u64)> {
        self.entries.iter().map(|entry| (self.name(entry), entry.start))
    }

    /// The name that a user would know the code by, and its other names.
    pub fn naming(&self, id: SymbolId) -> Naming<'a> {
        self.best_name(id, false)
    }

    /// The name that callers of the IFUNC at `id` use.
    pub fn ifunc_name(&self, id: SymbolId) -> &'a [u8] {
        self.best_name(id, true).symbol
    }

    fn best_name<'e>(&'e self, id: SymbolId, as_ifunc: bool) -> Naming<'a> {
        let size = self.groups[id.index()].size;
        let rank = |&(entry, name): &(&TableEntry, &'a [u8])| {
            (
                entry.size != 0 && entry.size < size,
                (st_type(entry.info) == STT_GNU_IFUNC) != as_ifunc,
                (!entry.is_exported, entry.is_old_version),
                name.is_empty() || name.contains(&b'.'),
                name.iter().take_while(|&&byte| byte == b'_').count(),
                Reverse(st_bind(entry.info) == STB_GLOBAL),
                (name.len(), name),
            )
        };
        let named = self.entries_of(id).map(|entry| (entry, self.name(entry)));
        let mut aliases = Vec::new();
        let better = |a: (&'e TableEntry, &'a [u8]), b: (&'e TableEntry, &'a [u8])| {
            if a.1 == b.1 && a.0.is_exported != b.0.is_exported {
                return if a.0.is_exported { a } else { b };
            }
            let (winner, loser) = if rank(&b) < rank(&a) { (b, a) } else { (a, b) };
            aliases.push(loser.1);
            winner
        };
        let (best, symbol) = named.reduce(better).expect("a group has an entry");
        aliases.retain(|&alias| alias != symbol);
        aliases.sort_unstable();
        aliases.dedup();
        let unit = string_at(self.strings[best.table as usize], best.unit as usize);
        Naming { symbol, aliases, unit: Some(unit).filter(|unit| !unit.is_empty()) }
    }
}

/// Looks in the full symbol table, which also has variables.
pub(super) fn global_symbol(file: &ElfFile, name: &[u8]) -> Option<u64> {
    let (table, strings) = symtab(file).filter(|at| memchr::memmem::find(at.1, name).is_some())?;
    let mut defined = table.iter().filter(|symbol| symbol.st_shndx != SHN_UNDEF as usize);
    Some(defined.find(|symbol| string_at(strings, symbol.st_name) == name)?.st_value)
}

/// A sum over the global entries that does not depend on their order. It leaves out the names, which
/// are slow to read, so an alias is lost if a tool has renamed an export in only one table.
fn checksum(entries: &[TableEntry]) -> u64 {
    let global = entries.iter().filter(|entry| !entry.is_local());
    let hashes = global.map(|entry| FxBuildHasher.hash_one((entry.start, entry.size, entry.info)));
    hashes.fold(0, u64::wrapping_add)
}

fn symtab<'a>(file: &ElfFile<'a>) -> Option<(SymbolTable<'a>, &'a [u8])> {
    let section = file.sections.iter().find(|section| section.header.sh_type == SHT_SYMTAB)?;
    let strings = file.sections.get(section.header.sh_link as usize)?.data?;
    Some((SymbolTable::new(section.data?, file.layout), strings))
}

/// Turns symbols into code addresses, by the rules of the file's machine.
struct EntryRules<'f, 'a> {
    file: &'f ElfFile<'a>,
    instructions: Vec<Range<u64>>,
    /// On ppc64 ELFv1 a symbol marks a descriptor. These are the relocated words of the file.
    descriptors: Option<FxHashMap<u64, u64>>,
}

impl<'f, 'a> EntryRules<'f, 'a> {
    fn new(file: &'f ElfFile<'a>) -> Self {
        let has_descriptors = file.header.e_machine == EM_PPC64 && file.header.e_flags & 3 < 2;
        let descriptors = has_descriptors.then(|| {
            file.data_relocations(true).filter_map(|r| Some((r.slot, r.target?))).collect()
        });
        Self { file, instructions: file.instruction_ranges(), descriptors }
    }

    fn function_start(&self, symbol: &Sym, strings: &[u8]) -> Option<u64> {
        if [SHN_UNDEF, SHN_ABS].contains(&(symbol.st_shndx as u32)) {
            return None;
        }
        let mut start = self.file.code_address(symbol.st_value);
        match symbol.st_type() {
            STT_FUNC | STT_GNU_IFUNC => {}
            STT_NOTYPE if self.is_untyped_function(symbol, strings) => {}
            _ => return None,
        }
        if let Some(relocated) = self.descriptors.as_ref().filter(|_| !self.file.is_code(start)) {
            start = relocated.get(&start).copied().or_else(|| self.file.word_at(start))?;
        }
        self.file.is_code(start).then_some(start)
    }

    /// Assembly often lacks `.type`. Local untyped symbols are labels and markers such as `$x`.
    fn is_untyped_function(&self, symbol: &Sym, strings: &[u8]) -> bool {
        let is_linker_marker = || {
            let name = string_at(strings, symbol.st_name);
            [&b"__start_"[..], b"__stop_", b"__e"].iter().any(|prefix| name.starts_with(prefix))
                || name.ends_with(b"etext")
        };
        symbol.st_bind() != STB_LOCAL
            && self.instructions.iter().any(|range| range.contains(&symbol.st_value))
            && !is_linker_marker()
    }
}
