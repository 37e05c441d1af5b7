//! The layout of one thread's counters: a hash table, a header, the plans' counters, and records.
//!
//! A call whose caller shows only at run time has a [`Record`], which the table finds. Each plan has
//! a block for each function, and a word for each site and probe. On x86-64 a block has a few pairs of caller
//! and count, which spare the first callers that turn out hot the way through the table.

use std::ops::Range;

use crate::model::CodeEvent;

/// The table comes first. Each entry is the offset of the first record of a chain, or 0.
pub(super) const TABLE_BITS: u32 = 13;
pub(super) const HASH_MULTIPLIER: u32 = 0x61c8_8647;
/// A search gives up after this many records, so it ends even if threads have raced on a chain.
pub(super) const LONGEST_CHAIN: i32 = 32;
/// The header follows. It starts with the offset of the next free record, and that of their end.
pub const NEXT_RECORD: u32 = 4 << TABLE_BITS;
pub(super) const RECORDS_END: u32 = NEXT_RECORD + 4;
/// This word of the header counts the jumps that found no room for a record.
pub const LOST_JUMPS: u32 = NEXT_RECORD + 8;
pub const FIRST_COUNTER: u32 = NEXT_RECORD + 64;
/// The counters of all plans must end before this offset.
pub(super) const COUNTERS_END: u64 = 256 << 20;
/// These are the offsets of the pairs in a block. Its first word is the function's plain counter.
pub(super) const PAIRS: [u32; 3] = [16, 32, 48];
const BLOCK_BYTES: u64 = 64;

/// The offsets of a record's fields.
pub(super) mod field {
    pub const CALLER: u32 = 0;
    pub const TARGET: u32 = 8;
    /// This field and the next have 32 bits.
    pub const OWNER: u32 = 16;
    pub const NEXT: u32 = 20;
    pub const COUNT: u32 = 24;
}

pub struct Record {
    /// The return address.
    pub caller: u64,
    /// Where the jump went, or 0 for a call.
    pub target: u64,
    /// The offset of the callee's counter, or of the jump's.
    pub owner: u64,
    pub count: u64,
}

impl Record {
    pub const BYTES: u64 = 32;

    pub fn from_words([caller, target, owner_and_next, count]: [u64; 4]) -> Self {
        Self { caller, target, owner: owner_and_next & u64::from(u32::MAX), count }
    }
}

/// What a word of a plan's counters counts.
#[derive(Debug, PartialEq)]
pub enum CounterKind {
    /// Calls to this function that found no room for a record.
    Function(usize),
    /// Calls to it from the caller in the word before.
    Pair(usize),
    Site(usize),
    Probe(usize),
}

/// A counter in a function's copy.
#[derive(Clone, Copy)]
pub struct Probe {
    pub address: u32,
    /// The instructions in this many bytes from `address` on run once for each count.
    pub bytes: u32,
    /// If this is not 0, the conditional branch of this length before `address` was not taken.
    pub branch_bytes: u8,
    /// If this is not 0, the instructions lead on through the PLT stub at this address.
    pub stub: u32,
    pub stub_bytes: u8,
    is_escape: bool,
}

impl Probe {
    pub fn of_block(addresses: Range<u64>) -> Self {
        let (address, bytes) = (addresses.start as u32, (addresses.end - addresses.start) as u32);
        Self { address, bytes, branch_bytes: 0, stub: 0, stub_bytes: 0, is_escape: false }
    }

    /// Returns one that counts only how often the conditional branch before `end` was not taken.
    pub fn of_fall_through(end: u64, branch_bytes: u8) -> Self {
        Self { branch_bytes, ..Self::of_block(end..end) }
    }

    /// Returns one that counts how often original code has run at `address`.
    pub fn of_escape(address: u64) -> Self {
        Self { is_escape: true, ..Self::of_block(address..address) }
    }

    /// Returns what each of its counts stands for.
    pub fn events(self) -> impl Iterator<Item = (u64, CodeEvent)> {
        let Self { address, bytes, branch_bytes, stub, stub_bytes, is_escape } = self;
        let events = [
            (bytes > 0).then_some((address, CodeEvent::Block(bytes))),
            (branch_bytes > 0).then(|| (address - u32::from(branch_bytes), CodeEvent::NotTaken)),
            (stub > 0).then_some((stub, CodeEvent::Block(stub_bytes.into()))),
            is_escape.then_some((address, CodeEvent::Escape)),
        ];
        events.into_iter().flatten().map(|(address, event)| (address.into(), event))
    }
}

/// A call or jump instruction that has a counter.
pub struct Site {
    /// The instruction's end, which for a call is the return address.
    pub end: u64,
    pub is_jump: bool,
    /// The function whose calls the counter counts. Jumps that went elsewhere have records.
    pub callee: Option<u64>,
    pub is_through_plt: bool,
    /// The index of the dynamic symbol that it goes to, or 0.
    pub symbol: u32,
}

/// One plan's part of the counters.
pub struct Counters {
    first: u64,
    functions: u64,
    pub sites: Vec<Site>,
    pub probes: Vec<Probe>,
    /// The words of sites and probes are mixed. These are the positions of the sites' among them.
    site_words: Vec<u32>,
}

impl Counters {
    pub(super) fn new(start: u32, functions: usize) -> Self {
        let first = u64::from(start).next_multiple_of(BLOCK_BYTES);
        Self {
            first,
            functions: functions as u64,
            sites: Vec::new(),
            probes: Vec::new(),
            site_words: Vec::new(),
        }
    }

    pub(super) fn block(&self, function: usize) -> u32 {
        (self.first + BLOCK_BYTES * function as u64) as u32
    }

    /// Returns the offset of the site's counter.
    pub(super) fn add_site(&mut self, site: Site) -> u32 {
        self.site_words.push((self.sites.len() + self.probes.len()) as u32);
        self.sites.push(site);
        (self.end() - 8) as u32
    }

    /// Returns the offset of the probe's counter.
    pub(super) fn add_probe(&mut self, probe: Probe) -> u32 {
        self.probes.push(probe);
        (self.end() - 8) as u32
    }

    pub fn end(&self) -> u64 {
        self.first
            + BLOCK_BYTES * self.functions
            + 8 * (self.sites.len() + self.probes.len()) as u64
    }

    /// Returns `None` for a word that is no count of this plan's.
    pub fn kind_at(&self, offset: u64) -> Option<CounterKind> {
        let within = offset.checked_sub(self.first).filter(|_| offset < self.end())?;
        if let Some(after_blocks) = within.checked_sub(self.functions * BLOCK_BYTES) {
            let word = (after_blocks / 8) as u32;
            return Some(match self.site_words.binary_search(&word) {
                Ok(site) => CounterKind::Site(site),
                Err(sites) => CounterKind::Probe(word as usize - sites),
            });
        }
        let function = (within / BLOCK_BYTES) as usize;
        match (within % BLOCK_BYTES) as u32 {
            0 => Some(CounterKind::Function(function)),
            word => PAIRS.contains(&(word - 8)).then_some(CounterKind::Pair(function)),
        }
    }
}
