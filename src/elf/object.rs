//! One library or program with its debug data. Each table is read when it is first needed.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::SystemTime;

use super::code::{self, Addressing, Instruction, Isa};
use super::compression::expand_xz;
use super::debug_files::{DebugFile, Finder};
use super::dwarf::Dwarf;
use super::file::{ElfError, ElfFile, string_at};
use super::plt::{Part, Plt, Stub};
use super::references::{References, page_key};
use super::scan::Scan;
use super::symbols::{Naming, SymbolId, Symbols};
use super::unwind::UnwindRanges;
use crate::bytes::Bytes;
use crate::helper;
use crate::words::file_name;

/// For less code than this, starting a thread costs more than it saves.
const WORTH_A_THREAD: usize = 128 << 10;

/// A stretch of code that gets a row of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code {
    pub start: u64,
    pub end: u64,
    pub kind: CodeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeKind {
    Symbol(SymbolId),
    Stub(u32),
    /// The part of a PLT that belongs to no stub.
    Plt,
    /// An unwind range that no symbol covers.
    Unnamed,
}

pub struct Object<'a> {
    /// The path that reports show.
    pub path: PathBuf,
    /// Where it was read from, which differs for a copy.
    pub location: PathBuf,
    /// When it was built, if the file at `location` cannot tell.
    pub built: Option<SystemTime>,
    pub file: ElfFile<'a>,
    bytes: &'a Bytes,
    finder: &'a Finder<'a>,
    debug_file: OnceCell<Option<DebugFile<'a>>>,
    symbols: OnceCell<Symbols<'a>>,
    plt: OnceCell<Plt>,
    unwind: OnceCell<UnwindRanges<'a>>,
    dwarf: OnceCell<Option<Dwarf<'a>>>,
    references: OnceCell<References>,
    problems: RefCell<Vec<String>>,
}

impl<'a> Object<'a> {
    pub fn new(path: &Path, bytes: &'a Bytes, finder: &'a Finder<'a>) -> Result<Self, ElfError> {
        Ok(Self {
            path: path.to_owned(),
            location: path.to_owned(),
            built: None,
            file: ElfFile::parse(bytes)?,
            bytes,
            finder,
            debug_file: OnceCell::new(),
            symbols: OnceCell::new(),
            plt: OnceCell::new(),
            unwind: OnceCell::new(),
            dwarf: OnceCell::new(),
            references: OnceCell::new(),
            problems: RefCell::default(),
        })
    }

    pub fn name(&self) -> Cow<'_, str> {
        file_name(&self.path)
    }

    /// The code at `address`: a PLT stub, else a symbol, else an unwind range.
    pub fn code_at(&self, address: u64) -> Option<Code> {
        let code = |range: Range<u64>, kind| Code { start: range.start, end: range.end, kind };
        match self.plt().part_at(address) {
            Some(Part::Stub(index)) => return Some(self.stub_code(index)),
            Some(Part::Other(range)) => return Some(code(range, CodeKind::Plt)),
            None => {}
        }
        if let Some((id, range)) = self.symbols().at(address, |start| self.end_of_unsized(start)) {
            return Some(code(range, CodeKind::Symbol(id)));
        }
        let range = self.unwind().range_at(address).filter(|_| self.file.is_code(address))?;
        Some(code(range, CodeKind::Unnamed))
    }

    /// The code whose row `code` is counted in. An IBT stub has two halves and one row.
    pub fn row_of(&self, code: Code) -> Code {
        match code.kind {
            CodeKind::Stub(index) => self.stub_code(self.plt().called_stub(index as usize)),
            _ => code,
        }
    }

    fn stub_code(&self, index: usize) -> Code {
        let stub = &self.plt().stubs[index];
        Code { start: stub.start, end: stub.end(), kind: CodeKind::Stub(index as u32) }
    }

    /// A symbol without a size ends with its unwind range, at the next one, or with its section.
    fn end_of_unsized(&self, start: u64) -> u64 {
        let sections = self.file.instruction_ranges();
        let section = sections.iter().find(|section| section.contains(&start));
        let own_range = self.unwind().range_at(start).map(|range| range.end);
        let end = own_range.unwrap_or_else(|| self.unwind().next_start(start));
        end.min(section.map_or(start, |section| section.end))
    }

    pub fn stub(&self, code: Code) -> Option<&Stub> {
        let CodeKind::Stub(index) = code.kind else { return None };
        Some(&self.plt().stubs[index as usize])
    }

    /// The symbol, aliases and source file of `code`. A stub has the symbol that it leads to.
    pub fn naming(&self, code: Code) -> Option<Naming<'a>> {
        let symbol = match (code.kind, self.stub(code).map(|stub| stub.relocation)) {
            (CodeKind::Symbol(id), _) => self.symbols().naming(id),
            (_, Some(relocation)) => {
                let dynamic = &self.file.dynamic;
                let symbol = match relocation.symbol {
                    0 => self.symbols().ifunc_name(self.symbol_starting_at(relocation.target?)?),
                    index => string_at(dynamic.strings, dynamic.symbols.get(index)?.st_name),
                };
                Naming { symbol, aliases: Vec::new(), unit: None }
            }
            _ => return None,
        };
        Some(symbol).filter(|naming| !naming.symbol.is_empty())
    }

    pub fn symbol_starting_at(&self, address: u64) -> Option<SymbolId> {
        let (id, range) = self.symbols().at(address, |_| u64::MAX)?;
        (range.start == address).then_some(id)
    }

    /// Whether the object calls, or contains, a function with one of these names.
    pub fn uses_any(&self, names: &[&str]) -> bool {
        let defined = self.file.is_static_program().then(|| self.symbols().names());
        let mut all = self.file.dynamic.imports().chain(defined.into_iter().flatten().map(|s| s.0));
        all.any(|symbol| names.iter().any(|name| symbol == name.as_bytes()))
    }

    /// Whether `address` is in the code that a signal handler returns to.
    pub fn is_signal_return(&self, address: u64) -> bool {
        self.unwind().entry_at(address).is_some_and(|entry| entry.is_signal_trampoline())
    }

    pub fn is_in_stub(&self, address: u64) -> bool {
        matches!(self.plt().part_at(address), Some(Part::Stub(_)))
    }

    pub fn is_in_instructions(&self, address: u64) -> bool {
        self.file.instruction_ranges().iter().any(|range| range.contains(&address))
    }

    pub fn can_decode(&self) -> bool {
        Isa::of(&self.file).is_some()
    }

    /// The instructions of `code`, or none on a machine whose code we cannot read.
    pub fn decode(&self, code: Code, visit: impl FnMut(Instruction)) {
        if let Some(isa) = Isa::of(&self.file) {
            code::decode(isa, self.file.bytes_in(code.start..code.end), code.start, visit);
        }
    }

    /// The text of each instruction that [`Self::decode`] visits.
    pub fn disassemble(&self, code: Code) -> Vec<String> {
        let bytes = self.file.bytes_in(code.start..code.end);
        Isa::of(&self.file).map(|isa| code::disassemble(isa, bytes, code.start)).unwrap_or_default()
    }

    /// A quick guess at the target of the direct call that returns to `address`.
    pub fn apparent_call(&self, address: u64) -> Option<u64> {
        let before = self.file.bytes_in(address.checked_sub(5)?..address);
        code::apparent_call(Isa::of(&self.file)?, before, address)
    }

    /// Bytes near `target` that may be the opcode of an x86 short jump to it.
    pub fn short_jump_sites(&self, target: u64) -> impl Iterator<Item = u64> {
        let start = target.saturating_sub(129).max(self.file.code_range().start);
        let is_x86 = matches!(Isa::of(&self.file), Some(Isa::X86_64 | Isa::I386));
        let near = if is_x86 { self.file.bytes_in(start..target.saturating_add(128)) } else { &[] };
        let distance = target.wrapping_sub(start);
        code::short_jumps(near, distance as u8).map(move |offset| start.wrapping_add(offset as u64))
    }

    /// Whether a pointer to `entry` may exist: code forms its address, or a relocation names it.
    pub fn is_address_taken(&self, entry: u64) -> bool {
        let Some(references) = self.references() else { return true };
        let adds_low_bits = |site| {
            self.code_at(site).is_none_or(|code| {
                code::words(self.file.bytes_in(code.start..code.end), code.start).any(
                    |(at, word)| {
                        let part = code::aarch64_addressing(word, at);
                        matches!(part, Some(Addressing::LowBits(low)) if low == entry & 0xfff)
                    },
                )
            })
        };
        references.pointers_to(entry).next().is_some()
            || Isa::of(&self.file) == Some(Isa::Aarch64)
                && references.pointers_to(page_key(entry)).any(adds_low_bits)
    }

    /// `None` before [`Self::scan_during`], and on a machine whose code we cannot read.
    pub fn references(&self) -> Option<&References> {
        self.references.get()
    }

    /// Finds the references in all of the code, on a second thread while `work` runs on this one.
    pub fn scan_during<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some(isa) = Isa::of(&self.file) else { return work() };
        let scan = Scan::new(&self.file, self.bytes, isa);
        thread::scope(|scope| {
            let is_large = scan.code_bytes() >= WORTH_A_THREAD;
            let helper = is_large.then(|| helper::start(scope, || scan.work())).flatten();
            let result = work();
            let ours = scan.work();
            let theirs = helper.and_then(|helper| {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            let _ = self.references.set(References(ours.into_iter().chain(theirs).collect()));
            result
        })
    }

    /// The stubs whose slots are filled at load time.
    pub fn eager_stubs(&self) -> impl Iterator<Item = &Stub> {
        self.plt().stubs.iter().filter(|stub| stub.is_eager)
    }

    fn plt(&self) -> &Plt {
        self.plt.get_or_init(|| Plt::new(&self.file))
    }

    pub fn unwind(&self) -> &UnwindRanges<'a> {
        self.unwind.get_or_init(|| UnwindRanges::new(&self.file))
    }

    pub fn symbols(&self) -> &Symbols<'a> {
        self.symbols.get_or_init(|| {
            let separate = self.debug_file().map(|debug| &debug.file);
            let embedded = if separate.is_none() { self.mini_debug_info() } else { None };
            Symbols::new(&self.file, separate.into_iter().chain(&embedded))
        })
    }

    fn mini_debug_info(&self) -> Option<ElfFile<'a>> {
        let packed = self.file.section(".gnu_debugdata")?.data?;
        let file = expand_xz(packed).and_then(|bytes| {
            ElfFile::parse_debug_file(self.finder.store.keep(bytes)).map_err(std::io::Error::other)
        });
        (self.finder.log)(&self.location, "has MiniDebugInfo");
        file.map_err(|error| self.complain(format!("its MiniDebugInfo cannot be read: {error}")))
            .ok()
    }

    fn debug_file(&self) -> Option<&DebugFile<'a>> {
        let find = || {
            if has_dwarf(&self.file) {
                return None;
            }
            let mut rejected = Vec::new();
            let paths = [self.location.as_path(), &self.path];
            let found = self.finder.debug_file(&self.file, &paths, &mut rejected);
            if found.is_none() {
                self.problems.borrow_mut().extend(rejected.into_iter().take(1));
            }
            found
        };
        self.debug_file.get_or_init(find).as_ref()
    }

    pub fn dwarf(&self) -> Option<&Dwarf<'a>> {
        let load = || {
            let (file, path) = match self.debug_file() {
                Some(debug) => (&debug.file, &debug.path),
                None => (&self.file, &self.location),
            };
            if !has_dwarf(file) {
                return None;
            }
            let supplement = self.finder.supplement(file, path);
            let supplement = supplement.map_err(|problem| self.complain(problem)).ok().flatten();
            Dwarf::new(file, supplement.as_ref().map(|found| &found.file), self.finder.store)
                .map_err(|error| self.complain(format!("its DWARF cannot be read: {error}")))
                .ok()
        };
        self.dwarf.get_or_init(load).as_ref()
    }

    fn complain(&self, problem: String) {
        self.problems.borrow_mut().push(problem);
    }

    /// What went wrong with the debug data that was needed so far.
    pub fn debug_problem(&self, needs_inlines: bool) -> Option<String> {
        let dwarf = self.dwarf.get().and_then(Option::as_ref);
        let is_split = needs_inlines && dwarf.is_some_and(Dwarf::is_split);
        (self.problems.borrow().first().cloned())
            .or_else(|| Some(format!("its DWARF is damaged: {}", dwarf?.damage()?)))
            .or_else(|| {
                is_split.then(|| {
                    "its inlined functions are in split DWARF, which soprof does not read".into()
                })
            })
    }
}

fn has_dwarf(file: &ElfFile) -> bool {
    file.section(".debug_info").or_else(|| file.section(".zdebug_info")).is_some()
}
