//! The layout of one thread's counters, which the stubs reach through the GS register.
//!
//! First comes a hash table of [`Record`]s. Each plan then has a block for each function, and a word
//! for each site. A block is a count of calls whose caller found no room anywhere, and a few pairs of
//! return address and count, which spare most calls the table.

pub const THREAD_BYTES: u64 = 64 << 20;
pub(super) const TABLE_BITS: u32 = 18;
pub(super) const PROBES: u32 = 32;
pub const RECORD_BYTES: usize = 32;
/// Probing runs a little past the table's end.
pub const FIRST_COUNTER: u32 = ((RECORD_BYTES as u32) << TABLE_BITS) + 4096;
/// The count of jumps that found no room in the table.
pub const LOST_JUMPS: u32 = FIRST_COUNTER - 8;
/// The bits of a return address that choose its pair, in place.
pub(super) const PAIR_MASK: u8 = 0x30;
/// The count has a spare word beside it, so that no pair straddles two pages.
const BLOCK_BYTES: u32 = 5 * 16;

/// An entry of the table.
pub struct Record {
    pub return_address: u64,
    /// The offset of the callee's block, or of a jump's counter.
    pub owner: u64,
    /// Where the jump went.
    pub target: u64,
    pub count: u64,
}

/// What a word of a plan's counters counts.
#[derive(Debug, PartialEq)]
pub enum Meaning {
    UnknownCallers {
        function: usize,
    },
    /// The word before it is the return address.
    Pair {
        function: usize,
    },
    Site(usize),
}

/// One plan's part.
#[derive(Clone, Copy)]
pub struct Counters {
    first: u64,
    functions: u64,
    sites: u64,
}

impl Counters {
    pub(super) fn new(first: u32, functions: usize) -> Self {
        Self { first: first.next_multiple_of(16).into(), functions: functions as u64, sites: 0 }
    }

    pub(super) fn block(&self, function: usize) -> u32 {
        (self.first + function as u64 * u64::from(BLOCK_BYTES)) as u32
    }

    pub(super) fn add_site(&mut self) -> u32 {
        self.sites += 1;
        (self.end() - 8) as u32
    }

    pub(super) fn fits(&self) -> bool {
        self.end() <= THREAD_BYTES
    }

    pub fn end(&self) -> u64 {
        self.first + self.functions * u64::from(BLOCK_BYTES) + self.sites * 8
    }

    /// `None` for a word that is no count of this plan's.
    pub fn meaning(&self, offset: u64) -> Option<Meaning> {
        let within = offset.checked_sub(self.first).filter(|_| offset < self.end())?;
        let block = u64::from(BLOCK_BYTES);
        if let Some(after_blocks) = within.checked_sub(self.functions * block) {
            return Some(Meaning::Site(after_blocks as usize / 8));
        }
        let function = (within / block) as usize;
        match within % block {
            0 => Some(Meaning::UnknownCallers { function }),
            word @ 16.. if word % 16 == 8 => Some(Meaning::Pair { function }),
            _ => None,
        }
    }
}
