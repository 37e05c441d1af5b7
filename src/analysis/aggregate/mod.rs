//! The aggregate phase: adds the selected samples up into self times, totals and calls.

mod aggregated;
mod processes;
mod threads;
mod top;

pub use aggregated::Aggregated;

use super::call_graph::derive;
use super::select::Selected;
use super::{Options, event};
use processes::ByProcess;

pub fn aggregate(selected: Selected, options: &Options) -> Aggregated {
    let Selected { mut evidence, is_shown } = selected;
    let mut graph = evidence.stated.graph.take().unwrap_or_else(|| derive(&evidence));
    event::charge_calls(&evidence, &mut graph.calls);
    let by_process = match std::mem::take(&mut evidence.stated.processes) {
        totals if !totals.is_empty() => {
            let spreads = evidence.rows.iter().map(|row| row.saved_spread.clone()).collect();
            ByProcess { totals, spreads }
        }
        _ if options.per_process => processes::spread(&evidence, &is_shown, options.per_thread),
        _ => ByProcess::default(),
    };
    let (threads, waiting) = (threads::threads(&evidence), threads::waiting(&mut evidence));
    let aggregated = Aggregated {
        own: evidence.own_samples(),
        evidence,
        is_shown,
        graph,
        by_process,
        threads,
        waiting,
    };
    match options.narrowing.top {
        Some(most) => top::keep(aggregated, most),
        None => aggregated,
    }
}
