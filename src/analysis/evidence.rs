//! What is known to have happened, in terms of rows. No total or share is derived from it yet.

use std::time::SystemTime;

use super::Located;
use crate::elf::{Binary, Instruction};
use crate::model::{
    Bin, Call, Clock, Doubt, Finding, FunctionId, FunctionKind, Inclusive, InstructionTotals,
    Latency, LineCount, LineSamples, Object, ProcessTotal, Sampler, Samples, Source, Spread,
    StartupTotals, Task, ThreadTotal, TimingMethod, Unit, is_standard_code,
};

pub struct Evidence {
    pub header: Header,
    /// A [`FunctionId`] is an index into these until the profile is projected.
    pub rows: Vec<Row>,
    pub tasks: Vec<Task>,
    pub samples: Samples<Location>,
    /// Whether `samples` have their callers. If not, totals are estimated from `links`.
    pub has_stacks: bool,
    /// Whether each stack was cut where it enters a library.
    pub starts_at_entry_points: bool,
    /// At most one for each caller and callee.
    pub links: Vec<Link>,
    /// Sorted.
    pub sites: Vec<CountedSite>,
    pub findings: Findings,
    pub has_lines: bool,
    /// A saved report has no lines for the callers in its stacks, and no code.
    pub is_from_report: bool,
    /// What [`Place::Saved`] refers to.
    pub saved_lines: Vec<Box<[LineSamples]>>,
    pub stated: Stated,
}

/// The figures in a saved report, which lacks some of what they were derived from. Each holds
/// until a phase changes what it rests on.
#[derive(Default)]
pub struct Stated {
    pub graph: Option<CallGraph>,
    /// With each row's `saved_spread`.
    pub processes: Vec<ProcessTotal>,
    pub threads: Vec<ThreadTotal>,
    /// By row.
    pub total_waiting: Option<Vec<u64>>,
    pub line_totals: Vec<Option<Box<[LineSamples]>>>,
}

/// Totals and calls, as derived from evidence or as a saved report states them.
pub struct CallGraph {
    /// By row.
    pub totals: Vec<f64>,
    /// By row: a number that all members of its cycle share.
    pub cycles: Vec<Option<u32>>,
    pub calls: Vec<Call>,
}

impl Evidence {
    /// Returns [`is_standard_code`] by row.
    pub fn standard_rows(&self) -> Vec<bool> {
        let is_standard = |row: &Row| {
            let object = row.object.map(|at| &self.header.objects[at]);
            is_standard_code(row.kind, object, row.symbol.as_deref())
        };
        self.rows.iter().map(is_standard).collect()
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = FunctionId> + use<> {
        (0..self.rows.len()).map(FunctionId::new)
    }

    /// Each row's own samples.
    pub fn own_samples(&self) -> Vec<u64> {
        own_samples(&self.samples, self.rows.len())
    }
}

pub fn own_samples(samples: &Samples<Location>, rows: usize) -> Vec<u64> {
    let mut own = vec![0; rows];
    for (location, sample) in samples.innermost() {
        own[location.row] += sample.weight;
    }
    own
}

/// For each row, its ID in the profile if it is shown.
pub type NewIds = [Option<FunctionId>];

/// What holds for the profile as a whole.
#[derive(Clone)]
pub struct Header {
    pub source: Source,
    pub clock: Clock,
    pub sampler: Option<Sampler>,
    pub seconds_per_sample: f64,
    pub unit: Option<Unit>,
    pub recorded_samples: Option<u64>,
    /// 0 if samples have no times.
    pub bucket_milliseconds: u32,
    /// Before any narrowing.
    pub total_samples: u64,
    /// The waiting of idle threads, which was taken out of that.
    pub idle_samples: Option<u64>,
    /// The rows that only those samples had.
    pub idle_functions: u64,
    /// Rows that a saved report had left out already.
    pub omitted_functions: u64,
    pub inclusive: Inclusive,
    pub command: Option<Vec<String>>,
    pub cpu_seconds: Option<f64>,
    pub started: Option<SystemTime>,
    pub instructions: Option<InstructionTotals>,
    pub timing: Option<TimingMethod>,
    pub startup: Option<StartupTotals>,
    pub objects: Vec<Object>,
}

impl Header {
    /// Whether code that was timed at `seconds` has too few `samples` to have been on a CPU for half
    /// of them.
    pub fn is_mostly_waiting(&self, seconds: f64, samples: u64) -> bool {
        const NOISE: f64 = 10.0;
        self.clock == Clock::Cpu && self.amount(2.0 * samples as f64 + NOISE) < seconds
    }

    /// See [`crate::Profile::is_of_instructions`].
    pub fn is_of_instructions(&self) -> bool {
        self.instructions.is_some() && self.unit.is_some()
    }

    /// In seconds, or else in its unit.
    pub fn amount(&self, samples: f64) -> f64 {
        samples * self.unit.as_ref().map_or(self.seconds_per_sample, |unit| unit.per_sample)
    }
}

/// Code that is known to have run. The fields are those of [`crate::Function`].
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub kind: FunctionKind,
    /// A row with a symbol gets it last, when all the rows that it must differ from are known.
    pub name: String,
    pub symbol: Option<String>,
    pub aliases: Vec<String>,
    pub object: Option<usize>,
    pub address: Option<u64>,
    pub size: Option<u64>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub unit: Option<Box<str>>,
    pub source_name: Option<Box<str>>,
    pub stub_for: Option<Box<str>>,
    pub count: CallCount,
    pub instructions: Option<Box<InstructionCount>>,
    pub latency: Option<Box<Latency>>,
    pub saved_spread: Option<Box<Spread>>,
}

impl Row {
    pub fn add_latency(&mut self, more: Latency) {
        self.latency.get_or_insert_default().add(more);
    }

    /// The frames of its slowest calls.
    pub fn timed_frames(&mut self) -> impl Iterator<Item = &mut FunctionId> {
        self.latency.iter_mut().flat_map(|latency| latency.frames_mut())
    }

    /// `objects` is empty for a saved report.
    pub fn binary<'r, 'a>(&self, objects: &'r [Located<'a>]) -> Option<&'r Binary<'a>> {
        objects.get(self.object?)?.binary()
    }
}

/// The counted calls to a row. They stay when narrowing takes its callers away.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CallCount {
    pub from_others: Option<u64>,
    pub from_itself: u64,
    /// Some finding doubts it.
    pub is_doubted: bool,
    /// The doubt that is about this very row.
    pub mark: Option<Doubt>,
}

impl CallCount {
    pub fn mark(&mut self, doubt: Doubt) {
        self.is_doubted = true;
        self.mark = Some(doubt);
    }
}

/// The instructions that a row ran itself. The fields are those of [`crate::Function`].
#[derive(Clone, Debug, Default)]
pub struct InstructionCount {
    pub count: u64,
    pub is_exact: bool,
    pub calls_out: u64,
    pub lines: Option<Vec<LineCount>>,
    /// Each of its instructions, also those that never ran. A saved report has none.
    pub executed: Vec<Executed>,
}

impl InstructionCount {
    pub fn of(executed: Vec<Executed>, is_exact: bool) -> Self {
        let count = executed.iter().map(|at| at.count).fold(0, u64::saturating_add);
        Self { count, is_exact, executed, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Executed {
    pub instruction: Instruction,
    pub count: u64,
    /// How often it did not fall through. That is always, unless it is a conditional branch.
    pub taken: u64,
}

/// The sum of two counts, of which either may not have been taken.
pub fn add_counts(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.saturating_add(b)),
        _ => a.or(b),
    }
}

/// One frame of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    pub row: FunctionId,
    pub place: Place,
}

/// Where in a row's code a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    Unknown,
    /// The sampled instruction starts here.
    Sampled(Bin),
    /// An address within the call to the next frame.
    Call(u64),
    /// On one of the lines at this index of [`Evidence::saved_lines`], as the input states.
    Saved(u32),
}

/// What is known of one caller and one callee, apart from samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// `None` stands for all callers outside the object.
    pub caller: Option<FunctionId>,
    pub callee: FunctionId,
    pub proof: Proof,
    pub count: Option<u64>,
    /// Where totals are estimated, callers share a callee's time in proportion to this.
    pub weight: f64,
    /// An address within one of the calls.
    pub site: Option<u64>,
    pub line: Option<u32>,
}

impl Link {
    pub fn uncounted(
        caller: Option<FunctionId>,
        callee: FunctionId,
        proof: Proof,
        weight: f64,
    ) -> Self {
        Self { caller, callee, proof, count: None, weight, site: None, line: None }
    }

    pub fn counted(caller: Option<FunctionId>, callee: FunctionId, count: u64) -> Self {
        Self { count: Some(count), ..Self::uncounted(caller, callee, Proof::Counted, count as f64) }
    }

    pub fn is_recursive(&self) -> bool {
        self.caller == Some(self.callee)
    }

    /// Whether the callee's time can go up it.
    pub fn passes_time(&self) -> bool {
        self.proof != Proof::Possible && !self.is_recursive()
    }
}

/// An instruction whose calls to one callee were counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CountedSite {
    pub object: usize,
    /// An address within it.
    pub address: u64,
    pub caller: FunctionId,
    pub callee: FunctionId,
    pub count: u64,
}

/// How a link is known. Of several ways, the first stands for all. See [`crate::Origin`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof {
    /// One doubtful part makes the whole count doubtful.
    Indirect,
    Counted,
    Tail,
    Inferred,
    Sampled,
    /// The caller ran and contains such a call.
    Possible,
}

/// At most one finding of each kind, each with the rows that it concerns.
#[derive(Default)]
pub struct Findings(pub Vec<(Finding, Vec<FunctionId>)>);

impl Findings {
    /// If there is one of its kind already, that one gains the rows.
    pub fn add(&mut self, finding: Finding, rows: Vec<FunctionId>) {
        match self.0.iter_mut().find(|(known, _)| known.kind() == finding.kind()) {
            Some((_, known_rows)) => known_rows.extend(rows),
            None => self.0.push((finding, rows)),
        }
    }

    /// Adds it in place of any of its kind.
    pub fn replace(&mut self, finding: Finding) {
        self.0.retain(|(known, _)| known.kind() != finding.kind());
        self.0.push((finding, Vec::new()));
    }
}
