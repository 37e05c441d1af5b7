//! Who refers to this address? One pass over the code and the relocations answers for all of them.
//!
//! x86 code is not decoded here. Every byte that could be a branch's opcode is filed under the
//! address that it would reach, and callers decode only the few hits that they care about.

use std::ops::Range;

use super::instructions::Isa;
use crate::elf::binary::Binary;
use crate::heap::reserve_large;

const END: u32 = u32::MAX;
/// More would not fit in a processor's cache.
const MAX_BUCKETS: usize = 1 << 17;

#[derive(Clone, Copy)]
struct Reference {
    target: u32,
    site: u32,
    /// The previous reference in the same bucket.
    next: u32,
}

/// References in the order that they were found, and hashed by target. Addresses are kept as
/// 32-bit offsets into the image, because a large library has millions.
pub(super) struct Table {
    /// Where offsets count from.
    base: u64,
    /// The targets that are kept.
    wanted: Range<u64>,
    references: Vec<Reference>,
    heads: Vec<u32>,
    linked: usize,
}

impl Table {
    pub(super) fn new(base: u64, wanted: Range<u64>, expected: usize) -> Self {
        let wanted = wanted.start.max(base)..wanted.end.min(base.saturating_add(END.into()));
        let heads = vec![END; (expected / 2).min(MAX_BUCKETS).next_power_of_two()];
        let mut references = Vec::new();
        reserve_large(&mut references, expected);
        Self { base, wanted, references, heads, linked: 0 }
    }

    #[inline]
    fn bucket(&self, target: u32) -> usize {
        (target >> 4) as usize & (self.heads.len() - 1)
    }

    #[inline]
    pub(super) fn add(&mut self, target: u64, site: u64) {
        if self.wanted.contains(&target) {
            let [target, site] =
                [target, site].map(|address| address.wrapping_sub(self.base) as u32);
            self.references.push(Reference { target, site, next: END });
        }
    }

    /// Hashes what was added since the last time. In a loop of its own, the cache misses overlap.
    pub(super) fn link(&mut self) {
        for index in std::mem::replace(&mut self.linked, self.references.len())..self.linked {
            let bucket = self.bucket(self.references[index].target);
            self.references[index].next = std::mem::replace(&mut self.heads[bucket], index as u32);
        }
    }

    fn address(&self, offset: u32) -> u64 {
        self.base.wrapping_add(offset.into())
    }

    fn sites(&self, target: u64) -> impl Iterator<Item = u64> {
        let target = self.wanted.contains(&target).then(|| (target - self.base) as u32);
        let head =
            target.and_then(|target| self.references.get(self.heads[self.bucket(target)] as usize));
        std::iter::successors(head, |reference| self.references.get(reference.next as usize))
            .filter(move |reference| Some(reference.target) == target)
            .map(|reference| self.address(reference.site))
    }

    /// The sites in `range` with their targets. Sites must have been added in order.
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let first =
            self.references.partition_point(|reference| self.address(reference.site) < range.start);
        let pairs =
            self.references[first..].iter().map(|r| (self.address(r.site), self.address(r.target)));
        pairs.take_while(move |&(site, _)| site < range.end)
    }
}

/// What one thread found, by the three constants below.
pub(super) type Tables = [Table; 3];
/// Direct calls. They have a table of their own, so that a search for tail calls never meets them.
pub(super) const CALLS: usize = 0;
/// Jumps by where they go, and all that goes through a slot by the slot.
pub(super) const JUMPS: usize = 1;
/// Instructions that form a code address, and words that hold one.
pub(super) const POINTERS: usize = 2;

pub struct References {
    pub(super) by_thread: Vec<Tables>,
    pub(super) isa: Isa,
}

impl References {
    fn sites(&self, kind: usize, target: u64) -> impl Iterator<Item = u64> {
        self.by_thread.iter().flat_map(move |tables| tables[kind].sites(target))
    }

    /// Bytes of what may be direct calls to `target`.
    pub fn calls_to(&self, target: u64) -> impl Iterator<Item = u64> {
        self.sites(CALLS, target)
    }

    /// Bytes of what may be jumps to `target`.
    pub fn jumps_to(&self, target: u64) -> impl Iterator<Item = u64> {
        self.sites(JUMPS, target)
    }

    /// Bytes of what may be branches in `range`, each with its target or slot.
    pub fn branches_in(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let tables = self.by_thread.iter().flat_map(|tables| &tables[CALLS..=JUMPS]);
        tables.flat_map(move |table| table.within(range.clone()))
    }

    /// The instructions and data words that make `target` a value.
    pub fn pointers_to(&self, target: u64) -> impl Iterator<Item = u64> {
        self.sites(POINTERS, target)
    }

    /// Whether a pointer to `entry` may exist: code forms its address, or a relocation names it.
    pub fn is_address_taken(&self, binary: &Binary, entry: u64) -> bool {
        self.address_takers(binary, entry).next().is_some()
    }

    /// Where that happens.
    pub fn address_takers(&self, binary: &Binary, entry: u64) -> impl Iterator<Item = u64> {
        let completes_address =
            move |&site: &u64| match (binary.machine_code(), binary.code_map().at(site)) {
                (Some(machine), Some(code)) => machine.adds_low_bits_of(entry, code.addresses()),
                _ => true,
            };
        let pages = (self.isa == Isa::Aarch64).then(|| self.pointers_to(page_key(entry)));
        self.pointers_to(entry).chain(pages.into_iter().flatten().filter(completes_address))
    }
}

/// The target under which an AArch64 `adrp` is filed. No instruction there has an odd address.
pub(super) fn page_key(address: u64) -> u64 {
    address & !0xfff | 1
}
