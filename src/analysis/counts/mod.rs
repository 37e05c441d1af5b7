//! The phase that attributes counts: finds each arc's caller, settles the bins that two functions
//! share, and adds or doubts what the recorder could not see.
//!
//! Samples and arcs are each evidence for the other, so what is certain comes first.

mod arcs;
mod exact;
mod instructions;
mod routes;
mod shared_counters;
mod uncounted;

use std::thread::Scope;

use rustc_hash::FxHashMap;

use super::evidence::{CountedSite, Evidence, Header, Link, Location, Row, Stated, add_counts};
use super::header::header;
use super::row_table::RowTable;
use super::symbolize::{Symbol, Symbolized, owned_by, owners};
use super::{Located, Options, join};
use crate::elf::RunningScan;
use crate::model::{FunctionId, Inclusive, Recording, Samples};
use routes::Routes;
use shared_counters::SharedCounters;
use uncounted::Completion;

pub struct Attributed {
    pub(super) evidence: Evidence,
    /// Rows with time that may have callers in their object, of which none is known.
    pub(super) orphans: Vec<FunctionId>,
}

/// By object. Each runs on a second thread while the arcs are symbolized.
pub type Scans<'scope> = FxHashMap<usize, RunningScan<'scope>>;

pub fn start_scans<'scope>(
    recording: &Recording,
    objects: &'scope [Located],
    scope: &'scope Scope<'scope, '_>,
) -> Scans<'scope> {
    let mut scans = Scans::default();
    for object in recording.counts.iter().map(|set| set.object as usize) {
        if let Some(machine) = objects[object].binary().and_then(|binary| binary.machine_code()) {
            scans.insert(object, machine.start_scan(scope));
        }
    }
    scans
}

pub fn attribute(symbolized: Symbolized, mut scans: Scans, options: &Options) -> Attributed {
    let Symbolized { recording, mut table, samples, lines, mut links, counts, mut findings } =
        symbolized;
    let mut finished = Vec::new();
    for set in &counts {
        let references = scans.remove(&set.object).map(RunningScan::finish);
        let routes = references.as_ref().map(|references| Routes::new(&table, set, references));
        arcs::place_callers(&mut table, set, routes.as_ref(), &mut links);
        let shared_counters = SharedCounters::find(&table, set, routes.as_ref());
        finished.push((set, references, shared_counters));
    }
    let exact = recording.exact_counts.as_ref();
    let exact_links = exact.map(|counts| exact::links(&mut table, counts)).unwrap_or_default();
    let sites = exact_links.iter().filter_map(|link| {
        let object = table.rows[link.caller?].object?;
        Some(CountedSite {
            object,
            address: link.site?,
            caller: link.caller?,
            callee: link.callee,
            count: link.count?,
        })
    });
    let mut sites = Vec::from_iter(sites);
    sites.sort_unstable();
    links.extend(exact_links);
    let counted_instructions = exact.and_then(|counts| counts.instructions.as_ref());
    counted_instructions
        .into_iter()
        .for_each(|counts| instructions::add_to_rows(&mut table, counts));
    let mut links = join::links(links, table.rows.len());
    count_calls(&mut table.rows, &links);
    if let Some(counts) = exact {
        exact::mark_doubts(&mut table, counts, &links, &mut findings);
    }
    if counted_instructions.is_some() {
        links.extend(instructions::follow_branches(&mut table, &sites));
        links = join::links(links, table.rows.len());
    }
    let samples = settle_shared_bins(&mut table, &samples);
    let instructions =
        exact.and_then(|counts| instructions::sum_up(&mut table, counts, &samples, &mut findings));

    let has_stacks = recording.inclusive == Inclusive::Measured;
    let mut orphans = Vec::new();
    for (set, references, shared_counters) in finished {
        let mut completion = Completion::new(&mut table, &mut links, set, references.as_ref());
        orphans.extend(completion.complete(&samples, has_stacks, options, &mut findings));
        shared_counters.mark(&mut table, set, &mut findings);
        arcs::unknown_jumpers(&table, set, &links, &mut findings);
    }
    let evidence = Evidence {
        header: Header { instructions, ..header(recording, &table) },
        rows: table.rows,
        tasks: recording.tasks.clone(),
        samples,
        has_stacks,
        starts_at_entry_points: false,
        links,
        sites,
        findings,
        has_lines: false,
        is_from_report: false,
        saved_lines: lines,
        stated: Stated::default(),
    };
    Attributed { evidence, orphans }
}

fn count_calls(rows: &mut [Row], links: &[Link]) {
    for link in links {
        let count = &mut rows[link.callee].count;
        if link.is_recursive() {
            count.from_itself = link.count.unwrap_or(0);
        } else {
            count.from_others = add_counts(count.from_others, link.count);
        }
    }
}

/// A shared bin goes whole to a function that is known to have run, else to the one with more of
/// its bytes. All are decided before any is given, so that a guess is no evidence for the next.
fn settle_shared_bins(table: &mut RowTable, samples: &Samples<Symbol>) -> Samples<Location> {
    let mut winners = FxHashMap::default();
    for symbol in samples.stacks.all_frames() {
        if let Symbol::SharedBin { object, bin } = symbol {
            let owners = table.binary(object).into_iter().flat_map(|binary| owners(binary, bin));
            let winner = owners
                .max_by_key(|&(code, part)| (table.existing(object, code).is_some(), part.width));
            winners.insert(symbol, winner);
        }
    }
    samples.map(|symbol| match symbol {
        Symbol::Known(location) => location,
        Symbol::SharedBin { object, .. } => owned_by(table, object, winners[&symbol]),
    })
}
