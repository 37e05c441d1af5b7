//! The `perf.data` of `perf record`. Its records become events, and `capture` makes stacks of
//! those as it does while soprof records.

mod events;
mod files;
mod framing;
mod header;
mod maps;
mod order;

use std::cell::LazyCell;

use linux_perf_data::PerfFile;
use linux_perf_event_reader::RecordType;

use super::{Context, InputError};
use crate::bytes::Bytes;
use crate::capture::{Collector, Event, EventKind, Weight};
use crate::model::{
    Clock, Finding, Profile, Recording, Sampler, Samples, Scope, Share, Source, Unit,
};
use events::{PerfEvent, PerfEvents};
use files::Files;
use framing::{Framing, Item};
use maps::PerfMaps;
use order::Order;

const WHAT: &str = "this perf.data";

pub fn recognise(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PERFILE2") || bytes.starts_with(b"2ELIFREP")
}

/// What a quick pass over the records shows.
#[derive(Default)]
struct Survey {
    /// By event.
    is_sampled: Vec<bool>,
    end: u64,
}

/// The samples of the chosen event.
#[derive(Default)]
struct Taken {
    samples: u64,
    unreadable: u64,
    sum: u64,
    first_period: u64,
    periods_differ: bool,
}

pub fn read(bytes: &Bytes, context: &Context) -> Result<Recording, InputError> {
    let framing = Framing::new(bytes)?;
    let header = header::read(&framing)?;
    let events = PerfEvents::new(&header);
    let survey = LazyCell::new(|| survey(&framing, &events));
    let is_sampled = |&index: &usize| events.all.len() == 1 || survey.is_sampled[index];
    let sampled: Vec<_> = (0..events.all.len()).filter(is_sampled).collect();
    let chosen = choose(&events.all, &sampled, context.event)?;
    let event = &events.all[chosen];

    let maps = PerfMaps {
        data: context.path,
        host: header.hostname().ok().flatten(),
        end: &|| survey.end,
        tried: Default::default(),
        distrusted: None,
    };
    let mut collector = Collector::new(Files::new(context, &header, maps));
    let taken = collect(&framing, &events, chosen, &mut collector)?;
    let mut recording = recording_of(collector, event, &taken);
    recording.command = command(&header);
    let others = sampled.iter().filter(|&&index| index != chosen);
    let others: Vec<_> = others.map(|&index| events.all[index].full_name.clone()).collect();
    if !others.is_empty() && context.event.is_none() {
        recording.findings.push(Finding::OtherEvents { shown: event.full_name.clone(), others });
    }
    Ok(recording)
}

/// A fault in the file shows in the pass that follows.
fn survey(framing: &Framing, events: &PerfEvents) -> Survey {
    let mut survey = Survey { is_sampled: vec![false; events.all.len()], end: 0 };
    let _ = framing.for_each(|item| {
        if let Item::Record(record) = item
            && let Some((index, raw)) = events.place(record)
        {
            survey.is_sampled[index] |= raw.record_type == RecordType::SAMPLE;
            survey.end = survey.end.max(raw.timestamp().unwrap_or(0));
        }
    });
    survey
}

fn choose(all: &[PerfEvent], sampled: &[usize], wanted: Option<&str>) -> Result<usize, InputError> {
    let Some(wanted) = wanted else {
        let first = sampled.first().copied().or((!all.is_empty()).then_some(0));
        return first.ok_or_else(|| InputError::Damaged(WHAT, "it has no event".into()));
    };
    // An event with terms is spelled `page-faults/period=1/`.
    let has_name = |event: &PerfEvent| event.name.split('/').any(|part| part == wanted);
    let found = all.iter().position(|event| event.full_name == wanted);
    let names = || all.iter().map(|event| event.full_name.clone()).collect();
    (found.or_else(|| all.iter().position(has_name)))
        .ok_or_else(|| InputError::NoSuchEvent(wanted.into(), names()))
}

fn collect(
    framing: &Framing,
    events: &PerfEvents,
    chosen: usize,
    collector: &mut Collector<Files>,
) -> Result<Taken, InputError> {
    let (mut taken, mut order) = (Taken::default(), Order::default());
    let mut take = |event: Event| collector.take(event);
    framing.for_each(|item| {
        let Item::Record(record) = item else { return order.end_round(&mut take) };
        let Some((index, raw)) = events.place(record) else { return };
        let is_sample = raw.record_type == RecordType::SAMPLE;
        if is_sample && index != chosen {
            return;
        }
        let Some(mut event) = events.all[index].records.event(&raw) else {
            return taken.unreadable += u64::from(is_sample);
        };
        match &mut event.kind {
            // A thread is sampled for a while after this, and its process must keep its maps.
            EventKind::Exit => return,
            EventKind::Chain(chain) => taken.add(&mut chain.ticks),
            EventKind::Sample(snapshot) => {
                if let Weight::Running { ticks, .. } = &mut snapshot.weight {
                    taken.add(ticks);
                }
            }
            _ => {}
        }
        order.add(event, &mut take);
    })?;
    order.finish(take);
    if taken.unreadable > 0 || taken.sum > Profile::MAX_COUNT {
        let cause = "some of its samples cannot be read, or weigh more than any real one";
        return Err(InputError::Damaged(WHAT, cause.into()));
    }
    Ok(taken)
}

impl Taken {
    /// Past the limit, samples lose their weight, so that no sum overflows before the file is refused.
    fn add(&mut self, period: &mut u64) {
        if self.samples == 0 {
            self.first_period = *period;
        }
        self.periods_differ |= *period != self.first_period;
        self.samples += 1;
        self.sum = self.sum.saturating_add(*period);
        *period = if self.sum > Profile::MAX_COUNT { 0 } else { *period };
    }
}

fn recording_of(collector: Collector<Files>, event: &PerfEvent, taken: &Taken) -> Recording {
    let common = if taken.periods_differ { 1 } else { taken.first_period.max(1) };
    let period = event.fixed_period.unwrap_or(common) as f64;
    let mut recording = Recording::of_stacks(Source::Perf, period / 1e9, Scope::Everything);
    if !event.is_time {
        recording.seconds_per_sample = 0.0;
        recording.unit = Some(Unit { name: event.name.clone(), per_sample: period });
    }
    recording.recorded_samples = taken.periods_differ.then_some(taken.samples);
    recording.clock = Clock::named(&event.name);
    recording.sampler = Some(Sampler::Perf);
    recording.objects = collector.files.objects();
    recording.lost_samples = collector.lost_samples;
    recording.cut_samples = collector.cut_samples / common;
    recording.cut_places = collector.cut_places();
    recording.bucket_milliseconds = collector.tally.bucket_milliseconds;
    if !collector.tasks().is_empty() {
        recording.tasks = collector.tasks().to_vec();
    }
    let list = collector.tally.samples();
    recording.samples = Samples { stacks: collector.tally.stacks, list };
    recording.samples.divide(common);
    recording.names = collector.generated.names;
    let share = Share { samples: collector.gap_samples / common, total: taken.sum / common };
    recording.findings.extend(match event.has_callers {
        true => (share.samples > 0).then_some(Finding::LostCallers { share }),
        false => Some(Finding::NoCallers),
    });
    recording.findings.extend(collector.files.maps.distrusted.map(Finding::from));
    recording
}

/// What follows `--`, or else all of perf's own command line.
fn command(header: &PerfFile) -> Option<Vec<String>> {
    let mut words = header.cmdline().ok()??;
    match words.iter().position(|&word| word == "--") {
        Some(dashes) => drop(words.drain(..=dashes)),
        None => *words.first_mut()? = "perf",
    }
    Some(words.into_iter().map(String::from).collect())
}
