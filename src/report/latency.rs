//! The words and figures for a function's timed calls, which the view and the page share.

use std::collections::BTreeMap;

use serde::Serialize;

use super::units::{duration, grouped, round_duration};
use crate::english::percent;
use crate::model::{
    Bucket, Latency, Percentiles, SLOW_MICROSECONDS, SlowCall, TimingMethod, fraction,
};

pub const FIGURES: [&str; 5] = ["median", "p90", "p99", "p99.9", "max"];
/// A larger argument is probably an address.
const LARGEST_DECIMAL: u64 = i32::MAX as u64;

/// The calls in a range of durations, or of an argument's values.
#[derive(Serialize)]
pub struct Part {
    pub label: String,
    pub calls: u64,
    pub time: String,
    /// Its share of the function's time.
    pub percent: f64,
    pub mean: String,
}

impl Part {
    fn new(label: String, (calls, seconds): (u64, f64), all_seconds: f64) -> Self {
        let mean = duration(seconds / calls.max(1) as f64);
        Self { label, calls, time: duration(seconds), percent: percent(seconds, all_seconds), mean }
    }
}

/// Returns the seconds for each of [`FIGURES`].
pub fn figures(percentiles: Percentiles, max_seconds: f64) -> [f64; 5] {
    let Percentiles { p50_seconds, p90_seconds, p99_seconds, p999_seconds } = percentiles;
    [p50_seconds, p90_seconds, p99_seconds, p999_seconds, max_seconds]
}

/// Returns sentences that account for all calls.
pub fn about_calls(latency: &Latency) -> String {
    let calls =
        |number: u64| format!("{} call{}", grouped(number), if number == 1 { "" } else { "s" });
    let mut text = match latency.calls {
        0 => "No call was timed.".into(),
        timed => {
            let fastest = duration(latency.min_seconds);
            format!(
                "{} took {}, and the fastest {fastest}.",
                calls(timed),
                duration(latency.total_seconds)
            )
        }
    };
    text.extend(
        (latency.running > 0)
            .then(|| format!(" Still running at the end: {}.", calls(latency.running))),
    );
    text.extend((latency.untimed > 0).then(|| format!(" Untimed: {}.", calls(latency.untimed))));
    text
}

pub fn about_probes(method: TimingMethod) -> Option<String> {
    let cost = method.probe_seconds? * 1e9;
    let patching = method.patching_seconds.map_or(String::new(), |seconds| {
        format!(
            " Threads waited {} in all for soprof to patch functions that they tail-call, which can \
             lengthen calls in other threads.",
            duration(seconds)
        )
    });
    Some(format!(
        "Timing adds about {cost:.0} ns to a call, and a duration includes about half of that.{patching}"
    ))
}

/// Returns the ranges that have calls, from 1 to 3 and from 3 to 10 in each power of ten.
pub fn histogram(latency: &Latency) -> Vec<Part> {
    let bound = |step: i32| [1.0, 3.0][step as usize % 2] * 10_f64.powi(step / 2) / 1e9;
    let mut sums: BTreeMap<i32, (u64, f64)> = BTreeMap::new();
    for &Bucket { seconds, calls } in &latency.histogram {
        let sum = sums
            .entry((1..).take_while(|&step| bound(step) <= seconds).count() as i32)
            .or_default();
        *sum = (sum.0 + calls, sum.1 + seconds * calls as f64);
    }
    // The middles of the buckets miss the total by a little.
    let scale = fraction(latency.total_seconds, sums.values().map(|sum| sum.1).sum());
    let part = |(step, (calls, seconds)): (i32, (u64, f64))| {
        let from = if step == 0 { "0".into() } else { round_duration(bound(step)) };
        let label = format!("{from} to {}", round_duration(bound(step + 1)));
        Part::new(label, (calls, seconds * scale), latency.total_seconds)
    };
    sums.into_iter().map(part).collect()
}

pub fn groups(latency: &Latency) -> Vec<Part> {
    let label = |range: Option<(i64, i64)>| match range {
        None => "unreadable".into(),
        Some((..0, _)) => "negative".into(),
        Some((min, max)) if min == max => min.to_string(),
        Some((min, max)) => format!("{} to {}", grouped(min as u64), grouped(max as u64)),
    };
    let all = latency.by.iter();
    all.map(|at| {
        Part::new(label(at.min.zip(at.max)), (at.calls, at.total_seconds), latency.total_seconds)
    })
    .collect()
}

/// A call that is still running took at least that long.
pub fn duration_of(call: &SlowCall) -> String {
    format!("{}{}", if call.running { "> " } else { "" }, duration(call.seconds))
}

pub fn arguments(call: &SlowCall) -> [String; 6] {
    call.arguments.map(|value| match value as i64 {
        small if small.unsigned_abs() <= LARGEST_DECIMAL => small.to_string(),
        _ => format!("{value:#x}"),
    })
}

/// Returns a value for `--slower-than` that keeps most of the time of the slowest hundredth of the calls.
pub fn outlier_threshold(latency: &Latency) -> Option<String> {
    let p99 = latency.percentile(990).unwrap_or(0.0);
    let slower: u64 =
        latency.histogram.iter().filter(|at| at.seconds > p99).map(|at| at.calls).sum();
    let at_p99 = (latency.calls as f64 / 100.0 - slower as f64).max(0.0) * p99;
    let half = (latency.seconds_in_calls_from(p99.next_up()) + at_p99) / 2.0;
    let durations = latency.durations().map(|bucket| bucket.seconds);
    let typical =
        durations.filter(|&at| latency.seconds_in_calls_from(at) >= half).fold(0.0, f64::max);
    let least = f64::from(SLOW_MICROSECONDS) / 1e6;
    let steps =
        (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power) * least));
    Some(round_duration(steps.take_while(|&step| step <= typical * 0.7).last()?).replace(' ', ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn latency(buckets: &[(f64, u64)]) -> Latency {
        let histogram =
            Vec::from_iter(buckets.iter().map(|&(seconds, calls)| Bucket { seconds, calls }));
        let calls = histogram.iter().map(|bucket| bucket.calls).sum();
        Latency { calls, histogram, max_seconds: 1e3, ..Latency::default() }
    }

    #[test]
    fn the_threshold_is_below_the_outliers_that_take_most_time() {
        let threshold = |buckets| outlier_threshold(&latency(buckets));
        assert_eq!(threshold(&[(2e-5, 9980), (5e-3, 19), (2e-2, 1)]).as_deref(), Some("2ms"));
        assert_eq!(threshold(&[(2e-5, 999), (5e-2, 1)]).as_deref(), Some("20ms"));
        assert_eq!(threshold(&[(2e-5, 500), (1e-3, 500)]).as_deref(), Some("500us"));
        assert_eq!(threshold(&[(1e-7, 999), (1e-6, 1)]), None);
    }

    #[test]
    fn the_histogram_leaves_out_empty_ranges() {
        let parts = histogram(&latency(&[(1.1e-6, 5), (2.9e-6, 1), (0.05, 2)]));
        let rows = Vec::from_iter(parts.iter().map(|part| (part.label.as_str(), part.calls)));
        assert_eq!(rows, [("1 us to 3 us", 6), ("30 ms to 100 ms", 2)]);
    }
}
