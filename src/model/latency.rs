//! The durations of single calls, which `soprof run --latency` measures.

use std::cmp::Reverse;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Frame, FunctionId, ObjectAddress};

/// A histogram has 64 buckets for each power of two, so one is at most 1.6% wide.
pub const HISTOGRAM_BITS: u32 = 6;
/// A function keeps this many of its slowest calls.
pub const SLOWEST_CALLS: usize = 10;
/// Samples are matched only with calls that take at least this long.
pub const SLOW_MICROSECONDS: u32 = 10;

/// Returns the values that share the bucket with this index.
pub fn bucket_range(index: u32) -> std::ops::Range<u64> {
    let shift = (index >> HISTOGRAM_BITS).saturating_sub(1);
    let start = u64::from(index - (shift << HISTOGRAM_BITS)) << shift;
    start..start.saturating_add(1 << shift)
}

pub fn bucket_of(value: u64) -> u32 {
    let shift = (value | 1 << HISTOGRAM_BITS).ilog2() - HISTOGRAM_BITS;
    (shift << HISTOGRAM_BITS) + (value >> shift) as u32
}

/// Rounds down to two digits, which keeps the number of different samples small.
pub fn rounded_microseconds(nanoseconds: u64) -> u32 {
    let microseconds = u32::try_from(nanoseconds / 1000).unwrap_or(u32::MAX);
    microseconds - microseconds % 10_u32.pow(microseconds.max(10).ilog10() - 1)
}

/// The integer argument that calls are grouped by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Argument {
    /// The first has the index 0.
    pub index: u8,
    /// Whether it points to the integer, which then has 32 bits.
    pub is_pointer: bool,
}

impl FromStr for Argument {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix('*').unwrap_or(text).as_bytes() {
            &[b'a', b'r', b'g', digit @ b'1'..=b'6'] => {
                Ok(Self { index: digit - b'1', is_pointer: text.starts_with('*') })
            }
            _ => Err(
                "expected arg1 to arg6, or '*arg1' to '*arg6' for the integer that one points to",
            ),
        }
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}arg{}", if self.is_pointer { "*" } else { "" }, self.index + 1)
    }
}

impl From<Argument> for String {
    fn from(argument: Argument) -> Self {
        argument.to_string()
    }
}

impl TryFrom<String> for Argument {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// How the calls of a run were timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimingMethod {
    /// What the probes add to each call. A duration includes about half of that.
    pub probe_seconds: Option<f64>,
    /// How long threads waited while the targets of tail calls were patched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patching_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<Argument>,
}

impl TimingMethod {
    pub fn add(&mut self, other: Self) {
        let both = [self.patching_seconds, other.patching_seconds];
        self.patching_seconds = both.into_iter().flatten().reduce(|sum, more| sum + more);
    }
}

/// All that a recording knows of its timed calls. `P` is how a function's entry is given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timings<P = ObjectAddress> {
    #[serde(flatten)]
    pub method: TimingMethod,
    pub functions: Vec<TimedFunction<P>>,
    /// Sentences on what was not timed.
    #[serde(default)]
    pub failures: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimedFunction<P = ObjectAddress> {
    pub entry: P,
    #[serde(flatten)]
    pub latency: Latency<Frame>,
}

/// The calls of one function. `F` is what the frames of their stacks are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latency<F = FunctionId> {
    /// Those that were timed, which all figures are of.
    pub calls: u64,
    /// Those whose end was not seen.
    pub untimed: u64,
    /// Those that had not ended when the recording did.
    #[serde(default)]
    pub running: u64,
    pub total_seconds: f64,
    /// This and the maximum are 0 if no call was timed.
    pub min_seconds: f64,
    #[serde(flatten)]
    pub percentiles: Option<Percentiles>,
    pub max_seconds: f64,
    /// The buckets that have calls, the fastest first.
    pub histogram: Vec<Bucket>,
    /// The groups that have calls, in the order of their values.
    #[serde(default)]
    pub by: Vec<Group>,
    /// The slowest comes first.
    pub slowest: Vec<SlowCall<F>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub p999_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bucket {
    /// The middle of its durations.
    pub seconds: f64,
    pub calls: u64,
}

/// The calls whose argument lay in one range. That is `None` where the argument could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub min: Option<i64>,
    pub max: Option<i64>,
    pub calls: u64,
    pub total_seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowCall<F = FunctionId> {
    pub seconds: f64,
    /// From the start of the recording.
    pub start_seconds: f64,
    pub tid: u32,
    pub arguments: [u64; 6],
    /// The function comes first, and then its callers.
    pub frames: Vec<F>,
    /// Whether outer frames are missing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// Whether it had not ended, so that it took at least `seconds`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub running: bool,
}

impl<F> Default for Latency<F> {
    fn default() -> Self {
        Self {
            calls: 0,
            untimed: 0,
            running: 0,
            total_seconds: 0.0,
            min_seconds: 0.0,
            percentiles: None,
            max_seconds: 0.0,
            histogram: Vec::new(),
            by: Vec::new(),
            slowest: Vec::new(),
        }
    }
}

impl<F> Latency<F> {
    pub fn add(&mut self, other: Self) {
        if self.calls == 0 || other.calls > 0 && other.min_seconds < self.min_seconds {
            self.min_seconds = other.min_seconds;
        }
        self.max_seconds = self.max_seconds.max(other.max_seconds);
        self.calls = self.calls.saturating_add(other.calls);
        self.untimed = self.untimed.saturating_add(other.untimed);
        self.running = self.running.saturating_add(other.running);
        self.total_seconds += other.total_seconds;
        self.histogram.extend(other.histogram);
        self.by.extend(other.by);
        self.slowest.extend(other.slowest);
        self.tidy();
    }

    /// Sorts the lists, joins equal buckets and groups, and drops all but the slowest calls.
    pub fn tidy(&mut self) {
        self.histogram.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        self.histogram.dedup_by(|later, first| {
            let is_same = later.seconds == first.seconds;
            first.calls = first.calls.saturating_add(if is_same { later.calls } else { 0 });
            is_same
        });
        self.by.sort_by_key(|group| (Reverse(group.min.is_some()), group.min));
        self.by.dedup_by(|later, first| {
            if later.min == first.min {
                first.calls = first.calls.saturating_add(later.calls);
                first.total_seconds += later.total_seconds;
            }
            later.min == first.min
        });
        self.slowest.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        self.slowest.truncate(SLOWEST_CALLS);
    }

    /// Returns the duration that this many calls in a thousand do not exceed.
    pub fn percentile(&self, thousandths: u128) -> Option<f64> {
        let mut left = (u128::from(self.calls) * thousandths).div_ceil(1000);
        let bucket = self.histogram.iter().find(|bucket| {
            left = left.saturating_sub(bucket.calls.into());
            left == 0
        });
        Some(bucket?.seconds.max(self.min_seconds).min(self.max_seconds))
    }

    /// Returns the time in the calls that took at least `seconds`, with those that are still running.
    pub fn seconds_in_calls_from(&self, seconds: f64) -> f64 {
        let parts = self.durations().filter(|bucket| bucket.seconds >= seconds);
        parts.map(|bucket| bucket.seconds * bucket.calls as f64).sum()
    }

    /// Returns the histogram, and then the running calls that are among the slowest.
    pub fn durations(&self) -> impl Iterator<Item = Bucket> {
        let running = self.slowest.iter().rev().filter(|call| call.running);
        self.histogram
            .iter()
            .copied()
            .chain(running.map(|call| Bucket { seconds: call.seconds, calls: 1 }))
    }

    /// Converts each stack. One that `convert` cannot finish is truncated.
    pub fn with_frames<G>(self, mut convert: impl FnMut(Vec<F>) -> (Vec<G>, bool)) -> Latency<G> {
        let call =
            |SlowCall { seconds, start_seconds, tid, arguments, frames, truncated, running }| {
                let (frames, is_cut) = convert(frames);
                SlowCall {
                    seconds,
                    start_seconds,
                    tid,
                    arguments,
                    frames,
                    truncated: truncated || is_cut,
                    running,
                }
            };
        Latency {
            calls: self.calls,
            untimed: self.untimed,
            running: self.running,
            total_seconds: self.total_seconds,
            min_seconds: self.min_seconds,
            percentiles: self.percentiles,
            max_seconds: self.max_seconds,
            histogram: self.histogram,
            by: self.by,
            slowest: self.slowest.into_iter().map(call).collect(),
        }
    }

    pub fn frames(&self) -> impl Iterator<Item = &F> {
        self.slowest.iter().flat_map(|call| &call.frames)
    }

    pub fn frames_mut(&mut self) -> impl Iterator<Item = &mut F> {
        self.slowest.iter_mut().flat_map(|call| &mut call.frames)
    }

    /// Whether its figures can be true, which those from a file need not be.
    pub fn is_sound(&self) -> bool {
        let seconds = [self.total_seconds, self.min_seconds, self.max_seconds]
            .into_iter()
            .chain(self.histogram.iter().map(|bucket| bucket.seconds))
            .chain(self.by.iter().map(|group| group.total_seconds))
            .chain(self.slowest.iter().flat_map(|call| [call.seconds, call.start_seconds]));
        let in_buckets: u128 = self.histogram.iter().map(|bucket| u128::from(bucket.calls)).sum();
        seconds.into_iter().all(|seconds| (0.0..1e12).contains(&seconds))
            && self.min_seconds <= self.max_seconds
            && self.histogram.is_sorted_by(|a, b| a.seconds < b.seconds)
            && in_buckets == self.calls.into()
    }
}

impl Percentiles {
    pub fn of<F>(latency: &Latency<F>) -> Option<Self> {
        let [p50, p90, p99, p999] =
            [500, 900, 990, 999].map(|thousandths| latency.percentile(thousandths));
        Some(Self { p50_seconds: p50?, p90_seconds: p90?, p99_seconds: p99?, p999_seconds: p999? })
    }
}

impl Timings {
    /// Adds `other`, whose objects and names have these indices here.
    pub fn add(&mut self, other: Self, objects: &[u32], names: &[u32]) {
        for TimedFunction { mut entry, mut latency } in other.functions {
            entry.object = objects[entry.object as usize];
            latency.frames_mut().for_each(|frame| *frame = frame.renumbered(objects, names));
            match self.functions.iter_mut().find(|known| known.entry == entry) {
                Some(known) => known.latency.add(latency),
                None => self.functions.push(TimedFunction { entry, latency }),
            }
        }
        self.method.add(other.method);
        self.failures.extend(other.failures);
        self.failures.sort();
        self.failures.dedup();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_narrow_and_leave_no_gap() {
        for index in 0..bucket_of(1 << 62) {
            let range = bucket_range(index);
            assert_eq!([range.start, range.end - 1].map(bucket_of), [index; 2]);
            assert_eq!(range.end, bucket_range(index + 1).start);
            assert!(range.end - range.start <= (range.start / 64).max(1));
        }
    }

    #[test]
    fn a_percentile_is_the_duration_of_a_real_call() {
        let histogram =
            [(1.0, 900), (2.0, 98), (50.0, 2)].map(|(seconds, calls)| Bucket { seconds, calls });
        let latency: Latency = Latency {
            calls: 1000,
            min_seconds: 1.01,
            max_seconds: 49.9,
            histogram: histogram.into(),
            ..Latency::default()
        };
        let found =
            [500, 900, 901, 998, 999].map(|thousandths| latency.percentile(thousandths).unwrap());
        assert_eq!(found, [1.01, 1.01, 2.0, 2.0, 49.9]);
        assert_eq!(Percentiles::of(&Latency::<u8>::default()), None);
    }

    #[test]
    fn durations_keep_two_digits() {
        let rounded = [999, 10_999, 1_999_999, 2_000_000, u64::MAX].map(rounded_microseconds);
        assert_eq!(rounded, [0, 10, 1900, 2000, 4_200_000_000]);
    }
}
