//! The pass that finds [`References`]. Several threads can share it, piece by piece.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};

use goblin::elf::dynamic::{DT_FINI, DT_INIT};
use wide::u8x16;

use super::instructions::{self, Addressing, Isa, Target, Transfer};
use super::references::{CALLS, JUMPS, POINTERS, References, Table, Tables, page_key};
use crate::bytes::Bytes;
use crate::elf::file::ElfFile;
use crate::elf::symbols::plt::got_base;
use crate::elf::unwind::offset_from;

/// Code is scanned, and its pages let go, in pieces of this size.
const PIECE: u64 = 1 << 20;
const LANES: usize = 64;
/// Compiled code has about one call, and one long jump, in this many bytes.
const BYTES_PER_BRANCH: usize = 64;
const BYTES_PER_POINTER: usize = 256;
/// For less code than this, starting a thread costs more than it saves.
const WORTH_A_THREAD: usize = 512 << 10;

/// A scan that a second thread has begun, if the code is large and a thread was to be had.
pub struct RunningScan<'scope> {
    scan: Arc<Scan<'scope, 'scope>>,
    thread: Option<ScopedJoinHandle<'scope, Option<Tables>>>,
}

impl<'scope> RunningScan<'scope> {
    pub(super) fn start(
        file: &'scope ElfFile,
        bytes: &'scope Bytes,
        isa: Isa,
        scope: &'scope Scope<'scope, '_>,
    ) -> Self {
        let scan = Arc::new(Scan::new(file, bytes, isa));
        let mut thread = None;
        if scan.code_bytes() >= WORTH_A_THREAD {
            let shared = scan.clone();
            thread = thread::Builder::new().spawn_scoped(scope, move || shared.work()).ok();
        }
        Self { scan, thread }
    }

    /// Does the part that is left, side by side with the other thread.
    pub fn finish(self) -> References {
        let ours = self.scan.work();
        let theirs = self.thread.and_then(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        References { by_thread: ours.into_iter().chain(theirs).collect(), isa: self.scan.isa }
    }
}

struct Scan<'f, 'a> {
    file: &'f ElfFile<'a>,
    bytes: &'f Bytes,
    isa: Isa,
    image: Range<u64>,
    /// From the first instruction to the last.
    code: Range<u64>,
    pieces: Vec<Range<u64>>,
    /// The next task. The first is the data, and the pieces follow.
    next: AtomicUsize,
}

impl<'f, 'a> Scan<'f, 'a> {
    fn new(file: &'f ElfFile<'a>, bytes: &'f Bytes, isa: Isa) -> Self {
        let start = file.loads().map(|load| load.p_vaddr).min().unwrap_or(0);
        let end = file.loads().map(|load| load.p_vaddr.saturating_add(load.p_memsz)).max();
        let mut pieces = Vec::new();
        for range in file.instruction_ranges() {
            let end = range.start.saturating_add(file.bytes_in(range.clone()).len() as u64);
            let starts = (range.start..end).step_by(PIECE as usize);
            pieces.extend(starts.map(|start| start..end.min(start.saturating_add(PIECE))));
        }
        let code =
            pieces.first().map_or(0, |first| first.start)..pieces.last().map_or(0, |last| last.end);
        Self {
            file,
            bytes,
            isa,
            image: start..end.unwrap_or(0),
            code,
            pieces,
            next: AtomicUsize::new(0),
        }
    }

    fn code_bytes(&self) -> usize {
        self.pieces
            .iter()
            .map(|piece| (piece.end - piece.start) as usize)
            .sum::<usize>()
            .min(self.bytes.len())
    }

    /// Takes tasks until none is left. `None` if others had taken them all.
    fn work(&self) -> Option<Tables> {
        let mut tasks = std::iter::repeat_with(|| self.next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&task| task <= self.pieces.len())
            .peekable();
        tasks.peek()?;
        let table = |wanted, bytes_for_each| {
            Table::new(self.image.start, wanted, self.code_bytes() / bytes_for_each)
        };
        let branches = || table(self.image.clone(), BYTES_PER_BRANCH);
        // AArch64 forms the address of a function from that of its page.
        let pages = self.code.start & !0xfff..self.code.end;
        let mut found = [branches(), branches(), table(pages, BYTES_PER_POINTER)];
        for task in tasks {
            match task.checked_sub(1) {
                Some(index) => self.scan_code(&self.pieces[index], &mut found),
                None => self.scan_data(&mut found[POINTERS]),
            }
            found.iter_mut().for_each(Table::link);
        }
        Some(found)
    }

    fn scan_code(&self, piece: &Range<u64>, found: &mut Tables) {
        match self.isa {
            Isa::Aarch64 => self.scan_aarch64(piece, found),
            Isa::X86_64 => self.scan_x86(piece, found),
            Isa::I386 => {
                self.scan_x86(piece, found);
                self.scan_got_offsets(piece, &mut found[POINTERS]);
            }
        }
        if self.code_bytes() > 4 * PIECE as usize {
            self.bytes.release(self.file.bytes_in(piece.clone()));
        }
    }

    fn scan_aarch64(&self, piece: &Range<u64>, found: &mut Tables) {
        for (address, word) in instructions::words(self.file.bytes_in(piece.clone()), piece.start) {
            match instructions::aarch64_transfer(word, address) {
                Transfer::Call(Target::Direct(target)) => found[CALLS].add(target, address),
                Transfer::Jump(Target::Direct(target)) => found[JUMPS].add(target, address),
                _ => {}
            }
            match instructions::aarch64_addressing(word, address) {
                Some(Addressing::Whole(target)) => found[POINTERS].add(target, address),
                Some(Addressing::Page(page)) => found[POINTERS].add(page_key(page), address),
                _ => {}
            }
        }
    }

    /// Finds the opcodes that end in a 32-bit displacement. Short jumps are left to the caller,
    /// who need only look near the target.
    fn scan_x86(&self, piece: &Range<u64>, found: &mut Tables) {
        // An opcode can begin before the piece, and its operand can end after it.
        let before = piece.start.wrapping_sub(1);
        let mut padded = [0; LANES + 5];
        padded[0] = self.file.bytes_in(before..piece.start).first().copied().unwrap_or(0);
        let bytes = self.file.bytes_in(piece.start..piece.end.saturating_add(4));
        let length = (piece.end - piece.start) as usize;
        for base in (0..length).step_by(LANES) {
            let window = base.checked_sub(1).and_then(|at| bytes[at..].first_chunk());
            let window = window.unwrap_or_else(|| {
                let rest = &bytes[base..bytes.len().min(base + LANES + 4)];
                padded[0] = base.checked_sub(1).map_or(padded[0], |at| bytes[at]);
                padded[1..].fill(0);
                padded[1..][..rest.len()].copy_from_slice(rest);
                &padded
            });
            let mut hits = opcode_mask(window) & u64::MAX >> LANES.saturating_sub(length - base);
            while hits != 0 {
                let lane = hits.trailing_zeros() as usize % LANES;
                hits &= hits - 1;
                let operand = [2, 3, 4, 5].map(|byte| window[lane + byte]);
                let site = piece.start + (base + lane) as u64;
                let target = offset_from(site.wrapping_add(5), u32::from_le_bytes(operand));
                if window[lane] == 0x8d && window[lane + 1] & 0xc7 == 0x05 {
                    found[POINTERS].add(target, site);
                } else {
                    found[if window[lane + 1] == 0xe8 { CALLS } else { JUMPS }].add(target, site);
                }
            }
        }
    }

    /// i386 forms an address as `lea f@GOTOFF(%reg)`, with or without an index byte.
    fn scan_got_offsets(&self, piece: &Range<u64>, pointers: &mut Table) {
        let got = got_base(self.file);
        let bytes = self.file.bytes_in(piece.start..piece.end.saturating_add(6));
        for at in memchr::memchr_iter(0x8d, bytes) {
            if let Some(&mode) = bytes.get(at + 1).filter(|&mode| mode >> 6 == 2)
                && let Some(offset) =
                    self.file.layout.u32(bytes, at + 2 + usize::from(mode & 7 == 4))
            {
                pointers.add(offset_from(got, offset), piece.start);
            }
        }
    }

    fn scan_data(&self, pointers: &mut Table) {
        let file = self.file;
        let targets = file.data_relocations(true).filter_map(|at| Some((at.target?, at.slot)));
        targets.for_each(|(target, slot)| pointers.add(target, slot));
        let entries =
            [Some(file.header.e_entry), file.dynamic.get(DT_INIT), file.dynamic.get(DT_FINI)];
        entries.into_iter().flatten().for_each(|entry| pointers.add(entry, entry));
        // At a fixed address a pointer needs no relocation: any four bytes could be one.
        for load in file.loads().take(16).filter(|_| file.has_fixed_addresses()) {
            let bytes = file.bytes_from(load.p_vaddr).unwrap_or_default();
            for value in (0..bytes.len()).map_while(|at| file.layout.u32(bytes, at)) {
                pointers.add(value.into(), value.into());
            }
        }
    }
}

/// Bit `i` is set if `window[i + 1]` is the last byte before the displacement of a call, a jump or
/// a `lea`.
#[inline]
fn opcode_mask(window: &[u8; LANES + 5]) -> u64 {
    let load = |at: usize| u8x16::from(std::array::from_fn(|lane| window[at + lane]));
    let is = |bytes: u8x16, mask: u8, value: u8| {
        (bytes & u8x16::splat(mask)).simd_eq(u8x16::splat(value))
    };
    let sixteen = |at: usize| {
        let (first, second) = (load(at), load(at + 1));
        let call_or_jump = is(second, 0xfe, 0xe8);
        let conditional = is(first, 0xff, 0x0f) & is(second, 0xf0, 0x80);
        let through_slot =
            is(first, 0xff, 0xff) & (is(second, 0xff, 0x15) | is(second, 0xff, 0x25));
        let lea = is(first, 0xff, 0x8d) & is(second, 0xc7, 0x05);
        u64::from((call_or_jump | conditional | through_slot | lea).to_bitmask()) << at
    };
    sixteen(0) | sixteen(16) | sixteen(32) | sixteen(48)
}
