//! Advice on start-up. It is given only where the measured time that it could save is a fair part of all.

use rustc_hash::FxHashSet;

use crate::analysis::Located;
use crate::analysis::evidence::Evidence;
use crate::elf::is_system_path;
use crate::model::{
    Clock, Finding, ObjectStartup, Recording, Saving, StackId, Startup, constructor_depth,
};
use crate::paths::file_name;

const MIN_PART: f64 = 0.05;
const MIN_WAITING_PART: f64 = 0.25;
/// Fewer missing samples can be chance.
const MIN_WAITING_SAMPLES: f64 = 10.0;
const MIN_SECONDS: f64 = 0.0003;
/// Looking a symbol up takes at least as long as this many relative relocations.
const RELATIVE_PER_LOOKUP: u64 = 10;
/// ld.so tries up to twenty subfolders of each folder, so fewer misses are no sign of a long path.
const USUAL_MISSES: u64 = 100;

/// How often the costly thing happens in an object, and the most time that it takes there.
type Cost = Option<(u64, f64)>;

pub fn advice(recording: &Recording, objects: &[Located]) -> Vec<Finding> {
    let Some(startup) = &recording.startup else { return Vec::new() };
    let least = MIN_SECONDS.max(MIN_PART * startup.totals.seconds());
    let savings = |saving: &dyn Fn(u32, &ObjectStartup) -> Cost| {
        let of_object = |(object, figures): &(u32, ObjectStartup)| {
            let (count, seconds) =
                saving(*object, figures).filter(|&(_, seconds)| seconds >= least)?;
            Some(Saving {
                object: file_name(&recording.objects[*object as usize].path).into(),
                count,
                seconds,
            })
        };
        let mut all = Vec::from_iter(startup.objects.iter().filter_map(of_object));
        all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Some(all).filter(|all| !all.is_empty())
    };
    let all_figures = || startup.objects.iter().map(|(_, figures)| figures);
    let has_data = all_figures().any(|at| {
        self_lookups(at).is_some() && at.own_data_relocations > at.own_function_relocations
    });
    let probes = all_figures().map(|at| at.failed_probes).fold(0, u64::saturating_add);
    let seconds: f64 = all_figures().map(|at| at.failed_probe_seconds).sum();
    let unused = |object, at: &ObjectStartup| {
        (at.seconds() >= least && supplies_nothing(object, at, startup, objects)?)
            .then(|| (0, at.seconds()))
    };
    let all = [
        (!startup.failures.is_empty())
            .then(|| Finding::StartupUnmeasured { sentences: startup.failures.clone() }),
        savings(&|object, at| {
            self_lookups(at).filter(|_| !is_system_path(&recording.objects[object as usize].path))
        })
        .map(|objects| Finding::SelfLookups { objects, has_data }),
        (seconds >= least && probes > USUAL_MISSES)
            .then_some(Finding::SearchPath { probes, seconds }),
        savings(&unused).map(|objects| Finding::UnusedLibraries { objects }),
    ];
    all.into_iter().flatten().collect()
}

pub fn waiting_constructors(evidence: &Evidence) -> Option<Finding> {
    let Evidence { header, rows, samples, .. } = evidence;
    let all = header.startup?;
    let timed = header.objects.iter().filter_map(|object| object.startup.as_ref()?.init_seconds);
    let seconds: f64 = timed.sum();
    let is_in_constructor = |&(stack, _): &(StackId, u64)| {
        let rows = samples.stacks.frames(stack).map(|frame| &rows[frame.row]);
        constructor_depth(
            rows.map(|row| (row.object.map(|at| &header.objects[at]), row.symbol.as_deref())),
        )
        .is_some()
    };
    let sampled: u64 =
        samples.by_stack().into_iter().filter(is_in_constructor).map(|(_, weight)| weight).sum();
    let sampled_seconds = header.amount(sampled as f64);
    let least = header.amount(MIN_WAITING_SAMPLES).max(MIN_WAITING_PART * all.seconds());
    (header.clock == Clock::Cpu && seconds - sampled_seconds >= least)
        .then_some(Finding::WaitingConstructors { seconds, sampled_seconds })
}

/// Returns the number of relocations against the object's own symbols, and its relocation time, if
/// those relocations probably dominate it.
fn self_lookups(at: &ObjectStartup) -> Cost {
    let own = at.own_function_relocations.saturating_add(at.own_data_relocations);
    let others = at
        .symbol_relocations
        .saturating_sub(own)
        .saturating_add(at.relative_relocations / RELATIVE_PER_LOOKUP);
    Some((own, at.relocate_seconds?)).filter(|_| own > others)
}

/// Whether it is needed, though no loaded object uses any of its symbols. It is `None` if a file is missing.
fn supplies_nothing(
    object: u32,
    figures: &ObjectStartup,
    startup: &Startup,
    objects: &[Located],
) -> Option<bool> {
    if !figures.loaded_by.as_ref()?.contains('/') {
        return Some(false);
    }
    let exports = FxHashSet::from_iter(
        objects[object as usize].binary()?.file.dynamic.exports().map(|at| at.0),
    );
    for (other, _) in startup.objects.iter().filter(|other| other.0 != object) {
        let file = &objects[*other as usize].binary()?.file;
        // A program has its own definition of a variable that it copies from a library.
        let copied = file.is_program().then(|| file.dynamic.exports().map(|at| at.0));
        let mut used = file.dynamic.imports().chain(copied.into_iter().flatten());
        if used.any(|name| !name.is_empty() && exports.contains(name)) {
            return Some(false);
        }
    }
    Some(true)
}
