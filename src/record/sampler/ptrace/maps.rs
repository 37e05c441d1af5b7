//! Keeps up with the code that a process has mapped, of which nothing tells a tracer.

use std::sync::Arc;
use std::time::SystemTime;

use crate::elf::is_system_path;
use crate::record::interpreters::Interpreters;
use crate::record::kernel::{Kernel, Tid};
use crate::record::sanitizer;
use crate::scripts::Loaded;
use crate::unwind::{EventKind, MapLine, MappedCode};

/// After code has been mapped, more is likely to follow for about this many looks.
const UNSETTLED_LOOKS: u32 = 4;
const MAX_STACK_BYTES: u64 = 1 << 20;
/// R's evaluator takes tens of kilobytes for each call. This is the usual limit of a stack.
const MAX_STACK_BYTES_OF_SCRIPTS: u64 = 8 << 20;

#[derive(PartialEq)]
struct Known {
    code: MappedCode,
    /// A plugin that is rebuilt in place can come back with the same addresses and inode.
    modified: Option<SystemTime>,
}

pub struct Maps {
    pid: Tid,
    /// New code cannot run without a page fault.
    faults: Option<u64>,
    /// The code and the ends of all mappings are in the order of their addresses.
    code: Vec<Known>,
    ends: Vec<u64>,
    unsettled_looks: u32,
    has_unmapped: bool,
    pub has_leak_sanitizer: bool,
    pub interpreters: Vec<Arc<Loaded>>,
}

impl Maps {
    pub fn new(pid: Tid) -> Self {
        Self {
            pid,
            faults: None,
            code: Vec::new(),
            ends: Vec::new(),
            unsettled_looks: UNSETTLED_LOOKS,
            has_unmapped: false,
            has_leak_sanitizer: false,
            interpreters: Vec::new(),
        }
    }

    /// Whether code may change between a sample and a look at the maps that follows at once.
    pub fn is_unsettled(&self) -> bool {
        self.unsettled_looks > 0 || self.has_unmapped
    }

    /// Returns how many bytes from `pointer` on may belong to a stack.
    pub fn stack_length(&self, pointer: u64) -> usize {
        let end = self.ends.get(self.ends.partition_point(|&end| end <= pointer));
        let most =
            if self.interpreters.is_empty() { MAX_STACK_BYTES } else { MAX_STACK_BYTES_OF_SCRIPTS };
        end.map_or(most, |end| (end - pointer).min(most)) as usize
    }

    /// Returns what has changed. It asks by `tid`, since a leader that has ended shows no maps.
    pub fn look(
        &mut self,
        kernel: &dyn Kernel,
        tid: Tid,
        interpreters: Option<&Interpreters>,
    ) -> Vec<EventKind> {
        self.unsettled_looks = self.unsettled_looks.saturating_sub(1);
        let faults = kernel.page_faults(self.pid);
        // A sandbox may count no faults at all.
        if faults == self.faults && faults > Some(0) {
            return Vec::new();
        }
        let text = kernel.maps(tid);
        let lines: Vec<_> = MapLine::parse_all(&text).collect();
        if lines.is_empty() {
            return Vec::new();
        }
        self.faults = faults;
        self.ends = lines.iter().map(|line| line.addresses.end).collect();
        self.has_leak_sanitizer |= lines.iter().any(sanitizer::shows_in);
        let code =
            lines.iter().filter(|line| line.is_code).map(|line| known(kernel, line)).collect();
        let earlier = std::mem::replace(&mut self.code, code);
        let gone = missing(&earlier, &self.code).map(|code| code.addresses.clone());
        let mut changes: Vec<_> = gone.map(EventKind::Unmap).collect();
        // Code that is made at run time comes and goes, and has no name to get wrong.
        self.has_unmapped |= missing(&earlier, &self.code).any(|code| code.path.is_absolute());
        self.interpreters.retain(|loaded| {
            missing(&earlier, &self.code).all(|gone| gone.addresses != loaded.code)
        });
        self.interpreters
            .extend(missing(&self.code, &earlier).filter_map(|new| interpreters?.find(tid, new)));
        changes.extend(missing(&self.code, &earlier).cloned().map(EventKind::Map));
        if !changes.is_empty() {
            self.unsettled_looks = UNSETTLED_LOOKS;
        }
        changes
    }
}

fn known(kernel: &dyn Kernel, line: &MapLine) -> Known {
    let code = line.as_code();
    let may_change = code.path.is_absolute() && !is_system_path(&code.path);
    let modified = may_change.then(|| kernel.modified(&code.path, line.inode)).flatten();
    Known { code, modified }
}

/// Returns those of `these` that are not among `others`. Moving or deleting a file changes nothing.
fn missing<'k>(these: &'k [Known], others: &[Known]) -> impl Iterator<Item = &'k MappedCode> {
    let is_among_others = |Known { code, modified }: &Known| {
        let at = others.binary_search_by_key(&code.addresses.start, |at| at.code.addresses.start);
        at.map(|at| &others[at]).is_ok_and(|other| {
            (&other.code.addresses, other.code.offset, &other.code.identity)
                == (&code.addresses, code.offset, &code.identity)
                && modified.zip(other.modified).is_none_or(|(ours, theirs)| ours == theirs)
        })
    };
    these.iter().filter(move |known| !is_among_others(known)).map(|known| &known.code)
}
