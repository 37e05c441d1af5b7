//! The calls that soprof counted itself, by changing the code of some objects in memory.

use serde::{Deserialize, Serialize};

use super::InstructionCounts;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExactCounts {
    pub arcs: Vec<ExactArc>,
    /// The entries of functions that were left alone. Only some calls to them are in `arcs`.
    pub skipped: Vec<(ObjectAddress, Skip)>,
    pub coverage: Coverage,
    pub instructions: Option<InstructionCounts>,
}

/// What was counted, and what was not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    pub objects: Vec<u32>,
    /// Whether some process or thread was missed, so that any count may be too low.
    pub is_partial: bool,
    /// Sentences on what went wrong.
    pub failures: Vec<String>,
}

impl Coverage {
    /// Returns the sentence for an object of which the program has run an unchanged copy.
    pub fn second_mapping(name: &str) -> String {
        format!(
            "The program mapped code of {name} by itself, and the calls there were not counted, so \
             any count may be too low."
        )
    }
}

/// An ELF address in one of a recording's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectAddress {
    pub object: u32,
    pub address: u64,
}

/// `P` is how a place in code is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExactArc<P = ObjectAddress> {
    /// The end of the calling instruction.
    pub from: P,
    pub to: P,
    pub kind: ArcKind,
    pub count: u64,
}

/// How the caller is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ArcKind {
    /// It was counted at the call.
    Call,
    /// It was counted at the jump.
    Tail,
    /// It was counted by the return address. Code that is not counted may have made a tail call in between.
    Return,
    /// The caller comes from the return address and may be wrong, because that call site calls a
    /// function with uncounted tail calls.
    Doubtful,
}

/// Why a function's entry was left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    TooShort,
    JumpedInto,
    Unmovable,
    Undecodable,
    NoClearEntry,
    RunsEarly,
    /// Its original code was put back, so that a signal handler could see it.
    Restored,
}

impl Skip {
    const ALL: [Self; 7] = {
        use Skip::*;
        [TooShort, JumpedInto, Unmovable, Undecodable, NoClearEntry, RunsEarly, Restored]
    };

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.name() == name)
    }

    pub fn why_not_patched(self) -> &'static str {
        match self {
            Self::TooShort => "no room for a jump",
            Self::JumpedInto => "code jumps into the first bytes",
            Self::Unmovable => "the first instructions cannot be moved",
            Self::Undecodable => "the code holds data",
            Self::NoClearEntry => "not entered as a function is",
            Self::RunsEarly => "ld.so calls it before counting starts",
            Self::Restored => "its first bytes were put back for a signal handler",
        }
    }

    /// Returns the name that a recording has for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::TooShort => "too-short",
            Self::JumpedInto => "jumped-into",
            Self::Unmovable => "unmovable",
            Self::Undecodable => "undecodable",
            Self::NoClearEntry => "no-clear-entry",
            Self::RunsEarly => "runs-early",
            Self::Restored => "restored",
        }
    }
}

impl ExactCounts {
    /// Adds `other`, whose objects have these `indices` here.
    pub fn add(&mut self, other: Self, indices: &[u32]) {
        let spot =
            |spot: ObjectAddress| ObjectAddress { object: indices[spot.object as usize], ..spot };
        let arc = |arc: ExactArc| ExactArc { from: spot(arc.from), to: spot(arc.to), ..arc };
        self.arcs.extend(other.arcs.into_iter().map(arc));
        self.skipped.extend(other.skipped.into_iter().map(|(at, why)| (spot(at), why)));
        if let Some(more) = other.instructions {
            self.instructions.get_or_insert_default().add(more.with_places(spot));
        }
        let (ours, theirs) = (&mut self.coverage, other.coverage);
        ours.objects.extend(theirs.objects.iter().map(|&object| indices[object as usize]));
        ours.is_partial |= theirs.is_partial;
        ours.failures.extend(theirs.failures);
        self.tidy();
    }

    /// Sorts everything, and leaves one of each.
    pub fn tidy(&mut self) {
        self.arcs.sort();
        self.arcs.dedup_by(|later, first| {
            let is_same = (later.from, later.to, later.kind) == (first.from, first.to, first.kind);
            first.count = first.count.saturating_add(if is_same { later.count } else { 0 });
            is_same
        });
        fn tidy<T: Ord>(list: &mut Vec<T>) {
            list.sort();
            list.dedup();
        }
        self.instructions.iter_mut().for_each(InstructionCounts::tidy);
        tidy(&mut self.skipped);
        tidy(&mut self.coverage.objects);
        tidy(&mut self.coverage.failures);
    }
}

/// The size of the frame that soprof's code builds on AArch64. Its second word is the return address.
pub const STUB_FRAME_BYTES: u64 = 80;

/// Code on x86-64 may keep data in this many bytes below the stack pointer. A stub that needs the
/// stack moves the stack pointer past them, and that is all the frame that it has.
pub const RED_ZONE_BYTES: u64 = 128;

/// Where the code lies with which a thread makes a system call for soprof, and what its frame holds.
pub mod gadget {
    /// The code takes the last bytes of the vDSO's last page, which the vDSO leaves unused.
    pub const BYTES: u64 = 64;
    /// The frame has ten words, and keeps clear of the red zone.
    pub const FRAME_BYTES: u64 = 80 + super::RED_ZONE_BYTES;
    /// The offset in the frame of the address at which the thread goes on.
    pub const RETURN_ADDRESS: u64 = 64;
}

/// A stretch of soprof's code in the program that does the work of the program's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moved {
    /// From the start of soprof's code for that object.
    pub offset: u32,
    pub length: u32,
    /// The ELF address of its first instruction.
    pub origin: u64,
}

impl Moved {
    /// Returns the ELF address of the first instruction after `offset` that stands for one.
    pub fn next_origin(all: &[Self], offset: u64) -> Option<u64> {
        Some(all.get(all.partition_point(|moved| u64::from(moved.offset) <= offset))?.origin)
    }

    /// The ELF address that `offset` stands for. `all` are in order.
    pub fn origin_of(all: &[Self], offset: u64) -> Option<u64> {
        let after = all.partition_point(|moved| u64::from(moved.offset) <= offset);
        let moved = all.get(after.checked_sub(1)?)?;
        let within = offset - u64::from(moved.offset);
        (within < u64::from(moved.length)).then_some(moved.origin + within)
    }
}
