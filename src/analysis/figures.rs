//! Derives the figures and marks that follow from a profile's rows and calls.

use super::evidence::add_counts;
use crate::model::{
    Call, CallFigures, CountMark, Cycle, Function, FunctionId, FunctionKind, Object, PerCall,
    Percentiles, Profile, ProfileFigures,
};

pub fn add_figures(mut profile: Profile) -> Profile {
    for function in &mut profile.functions {
        function.call_figures = of_calls(function);
        function
            .latency
            .iter_mut()
            .for_each(|latency| latency.percentiles = Percentiles::of(latency));
    }
    let sum = |figure: fn(&Function) -> Option<u64>| {
        profile.functions.iter().filter_map(figure).fold(0, u64::saturating_add)
    };
    profile.figures = ProfileFigures {
        by_object: by_object(&profile),
        waiting: sum(|at| at.waiting_samples),
        overhead: sum(|at| (at.kind == FunctionKind::Overhead).then_some(at.self_samples)),
        cycles: cycles(&profile),
        worst_imbalance: worst_imbalance(&profile),
    };
    profile
}

fn of_calls(function: &Function) -> CallFigures {
    let mark = CountMark::of(function.doubt, function.calls_exact);
    let divisor = function.calls.filter(|&calls| calls > 0 && mark != Some(CountMark::LowerBound));
    let recursive = Some(function.recursive_calls).filter(|&calls| calls > 0);
    CallFigures {
        all: add_counts(function.calls, recursive),
        mark,
        per_call: divisor.map(|calls| PerCall {
            own: function.self_samples as f64 / calls as f64,
            total: function.total_samples / calls as f64,
        }),
    }
}

fn by_object(profile: &Profile) -> Vec<Option<u64>> {
    let mut samples: Vec<_> = profile.objects.iter().map(|object| object.omitted_samples).collect();
    for function in &profile.functions {
        if let Some(object) = function.object {
            *samples[object].get_or_insert(0) += function.self_samples;
        }
    }
    samples
}

fn cycles(profile: &Profile) -> Vec<Cycle> {
    let cycle_of = |id: FunctionId| profile.functions[id].cycle.map(|cycle| cycle as usize - 1);
    let Some(last) = profile.ids().filter_map(cycle_of).max() else { return Vec::new() };
    let mut cycles = vec![Cycle::default(); last + 1];
    for (id, cycle) in profile.ids().filter_map(|id| Some((id, cycle_of(id)?))) {
        cycles[cycle].members.push(id);
        cycles[cycle].own += profile.functions[id].self_samples as f64;
    }
    let add = |sum: &mut Option<u64>, call: &Call| *sum = add_counts(*sum, call.count);
    for call in profile.calls.iter().filter(|call| !call.is_recursive()) {
        match (call.caller.and_then(cycle_of), cycle_of(call.callee)) {
            (Some(from), Some(to)) if from == to => add(&mut cycles[to].inner_calls, call),
            (from, to) => {
                if let Some(from) = from {
                    cycles[from].children += call.samples;
                }
                if let Some(to) = to {
                    cycles[to].entering_weight += call.weight;
                    add(&mut cycles[to].entering_calls, call);
                }
            }
        }
    }
    cycles
}

fn worst_imbalance(profile: &Profile) -> Option<FunctionId> {
    // Spinning, and any other time in MPI, is the effect of an imbalance and not its cause.
    let is_mpi = Vec::from_iter(profile.objects.iter().map(Object::is_mpi));
    let spreads = profile
        .functions
        .iter()
        .filter(|at| at.kind != FunctionKind::Spinning)
        .filter(|at| !at.object.is_some_and(|object| is_mpi[object]))
        .filter_map(|at| Some((at.id, at.charged_spread()?)));
    let worst = spreads.max_by_key(|(_, spread)| (spread.max as f64 - spread.mean) as u64);
    worst.map(|(id, _)| id).filter(|_| profile.processes.len() > 1)
}
