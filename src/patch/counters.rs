//! The layout of one thread's counters, which the stubs reach through the GS register.
//!
//! A call whose caller shows only at run time has a [`Record`]. Records lie in the order of their
//! first use, and a hash table finds them. To spare most calls the table, each function has a cache
//! of the records that it used last. The caches and the plain counters follow, plan by plan.

use std::ops::Range;

pub const THREAD_BYTES: u64 = 64 << 20;
/// How many bytes of records are taken. An empty cache points here, so no address is like it.
pub(super) const TAKEN: i32 = 0;
/// The count of jumps that found no room for a record.
pub const LOST_JUMPS: u32 = 24;
pub(super) const TABLE: i32 = 4096;
pub(super) const TABLE_BITS: u32 = 19;
pub(super) const PROBES: i32 = 16;
pub const RECORD_BYTES: usize = 32;
/// Probing runs a little past the table's end.
pub const RECORDS: Range<u32> = {
    let start = 2 * TABLE as u32 + (4 << TABLE_BITS);
    start..start + (RECORD_BYTES << (TABLE_BITS - 1)) as u32
};
/// The bits of a return address that choose its place in a cache.
pub(super) const CACHE_MASK: u8 = 0x3c;
const CACHE_BYTES: u64 = 64;

pub struct Record {
    pub return_address: u64,
    /// The offset of the callee's counter, or of the jump's.
    pub owner: u64,
    /// Where the jump went.
    pub target: u64,
    pub count: u64,
}

/// What a plain counter counts.
#[derive(Debug, PartialEq)]
pub enum Meaning {
    /// Calls to this function that found no room for a record.
    Function(usize),
    Site(usize),
}

/// One plan's part: its caches, a word for each function, and one for each site.
#[derive(Clone, Copy)]
pub struct Counters {
    next_cache: u64,
    first: u64,
    functions: u64,
    sites: u64,
}

impl Counters {
    /// With room for a cache for each function, and for so many `jumps`.
    pub(super) fn new(start: u32, functions: usize, jumps: usize) -> Self {
        let next_cache = u64::from(start).next_multiple_of(CACHE_BYTES);
        let first = next_cache + (functions + jumps) as u64 * CACHE_BYTES;
        Self { next_cache, first, functions: functions as u64, sites: 0 }
    }

    pub(super) fn of_function(&self, function: usize) -> u32 {
        (self.first + 8 * function as u64) as u32
    }

    pub(super) fn add_cache(&mut self) -> u32 {
        self.next_cache += CACHE_BYTES;
        (self.next_cache - CACHE_BYTES) as u32
    }

    pub(super) fn add_site(&mut self) -> u32 {
        self.sites += 1;
        (self.end() - 8) as u32
    }

    pub(super) fn fits(&self) -> bool {
        self.next_cache <= self.first && self.end() <= THREAD_BYTES
    }

    pub fn end(&self) -> u64 {
        self.first + 8 * (self.functions + self.sites)
    }

    /// `None` for a word that is no counter of this plan's.
    pub fn meaning(&self, offset: u64) -> Option<Meaning> {
        let index = offset.checked_sub(self.first).filter(|_| offset < self.end())? / 8;
        Some(match index.checked_sub(self.functions) {
            Some(site) => Meaning::Site(site as usize),
            None => Meaning::Function(index as usize),
        })
    }
}
