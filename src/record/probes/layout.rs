//! What a process has mapped, and where there is room for stubs.

use std::io;
use std::ops::Range;

use super::arena::FILE_NAME;
use crate::patch;
use crate::record::kernel::host::page_size;
use crate::record::kernel::{Kernel, Tid};
use crate::record::sanitizer;
use crate::unwind::{MapLine, MappedCode};

/// The kernel maps nothing below this.
const LOWEST: u64 = 1 << 16;
/// It leaves at least this much room for the main stack to grow.
const STACK_GAP: u64 = 128 << 20;

/// A process's mappings below the address `end`.
#[derive(Default)]
pub struct Layout {
    pub end: u64,
    /// The executable mappings of files.
    pub code: Vec<MappedCode>,
    /// The mappings that are executable and not writable, also above `end`.
    pub executable: Vec<Range<u64>>,
    /// The starts of the shared mappings among `code`, which ld.so has not made.
    pub shared: Vec<u64>,
    used: Vec<Range<u64>>,
    /// The main stack's lowest address so far.
    stack: Option<u64>,
    pub has_leak_sanitizer: bool,
    /// The starts of the mappings of an arena, which may be an earlier soprof's.
    pub arenas: Vec<u64>,
    /// The private mappings that can be written, and so can hold a stack.
    pub writable: Vec<Range<u64>>,
}

impl Layout {
    pub fn read(kernel: &dyn Kernel, tid: Tid) -> io::Result<Self> {
        Self::read_changes(kernel, tid, &[], None)
    }

    /// Reads only as far as anything has changed since the `known` executable mappings were listed.
    /// That is so once the rest of those explain the `total` size that the kernel gives for all.
    ///
    /// New libraries lie below the old ones, so opening many takes linear time.
    pub fn read_changes(
        kernel: &dyn Kernel,
        tid: Tid,
        known: &[Range<u64>],
        total: Option<u64>,
    ) -> io::Result<Self> {
        let above = |end: u64| &known[known.partition_point(|range| range.start < end)..];
        let bytes = |ranges: &[Range<u64>]| ranges.iter().map(|at| at.end - at.start).sum::<u64>();
        let is_whole =
            |layout: &Self| total == Some(bytes(&layout.executable) + bytes(above(layout.end)));
        let mut layout = Self::default();
        if !is_whole(&layout) {
            kernel.read_maps(tid, &mut |lines| {
                MapLine::parse_all(lines).for_each(|line| layout.add(&line));
                !is_whole(&layout)
            })?;
            if layout.used.is_empty() {
                return Err(nix::errno::Errno::ESRCH.into());
            }
        }
        if !is_whole(&layout) {
            layout.end = u64::MAX;
        }
        layout.executable.extend_from_slice(above(layout.end));
        Ok(layout)
    }

    fn add(&mut self, line: &MapLine) {
        if line.is_code && line.path.starts_with(b"/") {
            self.code.push(line.as_code());
            self.shared.extend(line.is_shared.then_some(line.addresses.start));
        }
        // The kernel shows this page in every process, but does not count it.
        if line.is_code && !line.is_writable && line.path != b"[vsyscall]" {
            self.executable.push(line.addresses.clone());
        }
        if line.path == b"[stack]" {
            self.stack = Some(line.addresses.start);
        }
        self.has_leak_sanitizer |= sanitizer::shows_in(line);
        if line.path.strip_prefix(b"/memfd:") == Some(FILE_NAME.to_bytes()) {
            self.arenas.push(line.addresses.start);
        }
        if line.is_writable && !line.is_shared {
            self.writable.push(line.addresses.clone());
        }
        self.used.push(line.addresses.clone());
        self.end = line.addresses.end;
    }

    pub fn mapping_at(&self, address: u64) -> Option<&Range<u64>> {
        self.used
            .get(self.used.partition_point(|used| used.end <= address))
            .filter(|used| used.start <= address)
    }

    /// Returns the stack of a thread with these pointers, or nothing if it runs on one that may go away.
    /// libc puts a thread's own data just above its stack.
    pub fn own_stack(&self, stack_pointer: u64, thread_pointer: u64) -> Range<u64> {
        match self.mapping_at(stack_pointer) {
            Some(main) if Some(main.start) == self.stack => {
                main.start.min(main.end.saturating_sub(STACK_GAP))..main.end
            }
            Some(mapping) if (stack_pointer..mapping.end).contains(&thread_pointer) => {
                mapping.start..thread_pointer
            }
            _ => 0..0,
        }
    }

    /// Returns free places for this many `bytes` within reach of `code`, the best first. Those below it
    /// come first, and all keep away from a heap that grows upward and a stack that grows downward.
    pub fn places_near(&self, kernel: &dyn Kernel, code: &Range<u64>, bytes: u64) -> Vec<u64> {
        let (page, reach) = (page_size() as u64, patch::reach(kernel.machine()));
        let starts = [LOWEST].into_iter().chain(self.used.iter().map(|used| used.end));
        let gaps = starts.zip(self.used.iter().map(|used| used.start));
        let best = |(start, end): (u64, u64)| {
            let lowest = start.max(code.end.saturating_sub(reach)).next_multiple_of(page);
            let highest = end.min(code.start + reach).checked_sub(bytes)? & !(page - 1);
            (lowest <= highest).then_some(if Some(end) == self.stack { lowest } else { highest })
        };
        let mut places: Vec<_> = gaps.filter_map(best).collect();
        places.sort_by_key(|&place| (place > code.start, place.abs_diff(code.start)));
        places
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::elf::Architecture;
    use crate::record::kernel::Scripted;

    /// Reads a process that has a page of code at each of these pages, and had them at 20 and 30.
    fn changes(pages: &[u64]) -> Layout {
        let kernel = Scripted::new(Architecture::X86_64);
        kernel.add_task(10, 10, 1);
        let range = |page: u64| page << 16..(page + 1) << 16;
        let line = |&page| {
            format!(
                "{:x}-{:x} r-xp 0 08:01 {page} /{page}.so\n",
                range(page).start,
                range(page).end
            )
        };
        kernel.maps.replace(pages.iter().map(line).collect());
        let total = Some((pages.len() as u64) << 16);
        let layout = Layout::read_changes(&kernel, 10, &[range(20), range(30)], total).unwrap();
        assert_eq!(layout.executable, Vec::from_iter(pages.iter().copied().map(range)));
        layout
    }

    #[test]
    fn the_maps_are_read_only_as_far_as_they_have_changed() {
        assert_eq!(changes(&[20, 30]).code.len(), 0);
        assert_eq!(changes(&[10, 20, 30]).code.len(), 1);
        assert_eq!(changes(&[20, 25, 30]).code.len(), 2);
        assert_eq!(changes(&[30]).code.len(), 1);
    }
}
