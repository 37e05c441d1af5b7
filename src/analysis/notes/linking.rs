//! The costs at run time that come from being a shared library: the PLT, and thread-local variables.

use std::collections::BTreeMap;
use std::path::Path;

use crate::analysis::Located;
use crate::analysis::evidence::{CountedSite, Evidence, Row};
use crate::elf::is_system_path;
use crate::english::percent;
use crate::model::{Finding, FunctionKind, PltCost, Source};
use crate::paths::base_name;

const MIN_PERCENT: f64 = 3.0;
/// With fewer, chance could make up that share.
const MIN_SAMPLES: u64 = 15;
/// A call through the PLT takes up to a nanosecond more, so this many a second can have that share.
const MIN_CALLS_A_SECOND: f64 = 30e6;
const TLS_LOOKUP: &str = "__tls_get_addr";

pub fn findings(evidence: &Evidence, own: &[u64], objects: &[Located]) -> Vec<Finding> {
    // A histogram of one library cannot tell its share of the whole.
    if !matches!(evidence.header.source, Source::Run | Source::Stacks | Source::Perf) {
        return Vec::new();
    }
    let name = |object: usize| base_name(&evidence.header.objects[object].path).to_owned();
    let plt = sampled_stubs(evidence, own, objects).or_else(|| counted_calls(evidence, objects));
    let all = [
        plt.map(|(object, cost)| Finding::PltCalls { object: name(object), cost }),
        tls_lookups(evidence)
            .map(|(object, percent)| Finding::TlsCalls { object: name(object), percent }),
    ];
    all.into_iter().flatten().collect()
}

/// Returns the object with most samples and their share, if that is a real one.
fn largest(evidence: &Evidence, by_object: &BTreeMap<usize, u64>) -> Option<(usize, f64)> {
    let (&object, &samples) =
        by_object.iter().filter(|at| can_be_rebuilt(evidence, *at.0)).max_by_key(|at| at.1)?;
    let share = percent(samples as f64, evidence.header.total_samples as f64);
    let taken =
        evidence.header.recorded_samples.map_or(samples, |all| (all as f64 * share / 100.0) as u64);
    (share >= MIN_PERCENT && taken >= MIN_SAMPLES).then_some((object, share))
}

fn can_be_rebuilt(evidence: &Evidence, object: usize) -> bool {
    !is_system_path(Path::new(&evidence.header.objects[object].path))
}

fn is_tls_lookup(row: &Row) -> bool {
    row.stub_for
        .as_deref()
        .or(row.symbol.as_deref())
        .is_some_and(|name| name.starts_with(TLS_LOOKUP))
}

fn sampled_stubs(
    evidence: &Evidence,
    own: &[u64],
    objects: &[Located],
) -> Option<(usize, PltCost)> {
    let rows = evidence.rows.iter().zip(own);
    let stubs = rows.filter(|(row, _)| row.kind == FunctionKind::Plt && !is_tls_lookup(row));
    let mut by_object = BTreeMap::new();
    for (object, samples) in stubs.clone().filter_map(|(row, samples)| Some((row.object?, samples)))
    {
        *by_object.entry(object).or_default() += samples;
    }
    let (object, percent) = largest(evidence, &by_object)?;
    let exports = rustc_hash::FxHashSet::from_iter(
        objects[object].binary()?.file.dynamic.exports().map(|at| at.0),
    );
    let leads_back =
        |row: &Row| row.stub_for.as_ref().is_some_and(|name| exports.contains(name.as_bytes()));
    let inward: u64 =
        stubs.filter(|(row, _)| row.object == Some(object) && leads_back(row)).map(|at| at.1).sum();
    Some((object, PltCost::Sampled { percent, is_inward: 2 * inward >= by_object[&object] }))
}

/// A counted library's calls to itself go past its stubs, so only their number can tell.
fn counted_calls(evidence: &Evidence, objects: &[Located]) -> Option<(usize, PltCost)> {
    let goes_through_stub = |site: &CountedSite| {
        let binary = objects[site.object].binary()?;
        Some(binary.code_map().is_in_stub(binary.machine_code()?.apparent_call(site.address + 1)?))
    };
    let mut by_object: BTreeMap<_, u64> = BTreeMap::new();
    for site in
        evidence.sites.iter().filter(|site| evidence.rows[site.callee].object == Some(site.object))
    {
        let calls = by_object.entry(site.object).or_default();
        *calls = calls.saturating_add(if goes_through_stub(site) == Some(true) {
            site.count
        } else {
            0
        });
    }
    let (object, calls) =
        by_object.into_iter().filter(|at| can_be_rebuilt(evidence, at.0)).max_by_key(|at| at.1)?;
    let (samples, seconds) = (evidence.header.total_samples, evidence.header.cpu_seconds?);
    (calls as f64 >= MIN_CALLS_A_SECOND * seconds && samples >= MIN_SAMPLES)
        .then_some((object, PltCost::Counted { calls }))
}

fn tls_lookups(evidence: &Evidence) -> Option<(usize, f64)> {
    let is_lookup = Vec::from_iter(evidence.rows.iter().map(is_tls_lookup));
    is_lookup.contains(&true).then_some(())?;
    let mut by_caller = BTreeMap::new();
    for (stack, samples) in evidence.samples.by_stack() {
        let frames = evidence.samples.stacks.frames(stack).skip_while(|at| !is_lookup[at.row]);
        let caller = frames.map(|at| at.row).find(|&row| !is_lookup[row]);
        if let Some(object) = caller.and_then(|row| evidence.rows[row].object) {
            *by_caller.entry(object).or_default() += samples;
        }
    }
    largest(evidence, &by_caller)
}
