//! The events of a perf.data: whose each record is, and what its samples stand for.

use linux_perf_data::{AttributeDescription, PerfFile};
use linux_perf_event_reader::{
    AttrFlags, PerfEventType, RawData, RawEventRecord, RecordParseInfo, RecordType, SampleFormat,
    SamplingPolicy, SoftwareCounterType,
};
use rustc_hash::FxHashMap;

use super::counters::{Counters, end_of_fixed_fields};
use super::framing::{Framing, Record};
use super::{chains, names};
use crate::bytes::Layout;
use crate::elf::Architecture;
use crate::unwind::{Event, EventKind, PerfRecords};

pub struct PerfEvent {
    /// Without modifiers such as `:u`.
    pub name: String,
    /// As `perf evlist` gives it.
    pub full_name: String,
    pub is_time: bool,
    pub has_callers: bool,
    /// For samples that state none.
    pub fixed_period: Option<u64>,
    /// What was asked for, in nanoseconds if it is time.
    pub usual_period: u64,
    /// Whether each thread has a counter of its own under one ID.
    pub is_inherited: bool,
    pub records: PerfRecords,
    format: RecordParseInfo,
}

impl PerfEvent {
    /// Whether this event matches `name`, ignoring modifiers, terms (`page-faults/period=1/`) and the
    /// PMU (`cpu_core/cycles/`).
    pub fn answers_to(&self, name: &str) -> bool {
        self.name.split('/').any(|part| names::without_modifiers(part) == name)
    }

    /// Whether the two count the same on different kinds of cores, so that they add up.
    pub fn complements(&self, other: &Self) -> bool {
        let both = names::on_kind_of_core(&self.name).zip(names::on_kind_of_core(&other.name));
        both.is_some_and(|(ours, theirs)| ours.0 != theirs.0 && ours.1 == theirs.1)
            && self.fixed_period == other.fixed_period
    }
}

pub struct PerfEvents {
    pub all: Vec<PerfEvent>,
    by_id: FxHashMap<u64, usize>,
    layout: Layout,
    read_format: u64,
}

impl PerfEvents {
    pub fn new(header: &PerfFile, framing: &Framing) -> Self {
        let architecture = match header.arch() {
            Ok(Some("x86_64")) => Some(Architecture::X86_64),
            Ok(Some("aarch64" | "arm64")) => Some(Architecture::Aarch64),
            _ => None,
        };
        let (mut all, mut by_id) = (Vec::new(), FxHashMap::default());
        for (index, AttributeDescription { attr, name, event_ids }) in
            header.event_attributes().iter().enumerate()
        {
            use SoftwareCounterType::{CpuClock, TaskClock};
            by_id.extend(event_ids.iter().map(|&id| (id, index)));
            let format = RecordParseInfo::new(attr, header.endian());
            let full_name = name.clone().unwrap_or_else(|| names::of_type(attr.type_));
            let fixed_period = match attr.sampling_policy {
                _ if attr.sample_format.intersects(SampleFormat::PERIOD | SampleFormat::READ) => {
                    None
                }
                SamplingPolicy::Period(period) => Some(period.get()),
                SamplingPolicy::Frequency(_) | SamplingPolicy::NoSampling => None,
            };
            let is_time = matches!(attr.type_, PerfEventType::Software(CpuClock | TaskClock));
            all.push(PerfEvent {
                name: names::without_modifiers(&full_name).into(),
                full_name,
                is_time,
                has_callers: chains::has_branch_stacks(&format)
                    || attr
                        .sample_format
                        .intersects(SampleFormat::CALLCHAIN | SampleFormat::STACK_USER),
                fixed_period,
                usual_period: match attr.sampling_policy {
                    SamplingPolicy::Period(period) => period.get(),
                    SamplingPolicy::Frequency(rate) if is_time => 1_000_000_000 / rate.max(1),
                    _ => 1,
                },
                is_inherited: attr.flags.contains(AttrFlags::INHERIT),
                records: PerfRecords::of_file(architecture, format),
                format,
            });
        }
        Self { all, by_id, layout: framing.layout, read_format: framing.read_format().unwrap_or(0) }
    }

    /// With the index of its event. `None` for the records that perf adds to the kernel's.
    pub fn place<'r>(&self, record: Record<'r>) -> Option<(usize, RawEventRecord<'r>)> {
        let kind = Some(RecordType(record.kind)).filter(RecordType::is_builtin_type)?;
        let raw = |event: &PerfEvent| {
            RawEventRecord::new(kind, record.flags, RawData::Single(record.body), event.format)
        };
        // perf keeps the ID at the same place in the records of all events.
        let id = raw(self.all.first()?).id();
        let index = id.map_or(0, |id| self.index_of(id));
        Some((index, raw(&self.all[index])))
    }

    /// Whether a sample of this event holds [`Self::counters`].
    pub fn has_counters(&self, index: usize) -> bool {
        self.all[index].format.sample_format.contains(SampleFormat::READ)
    }

    pub fn counters(&self, index: usize, body: &[u8]) -> Option<Counters> {
        Counters::parse(body, self.layout, self.all[index].format.sample_format, self.read_format)
    }

    /// `body` is without counters. The reader multiplies a chain's length without a check.
    pub fn sample(&self, index: usize, flags: u16, body: &[u8]) -> Option<Event> {
        let PerfEvent { format, records, .. } = &self.all[index];
        if format.sample_format.contains(SampleFormat::CALLCHAIN)
            && self.layout.word(body, end_of_fixed_fields(format.sample_format))?
                > body.len() as u64
        {
            return None;
        }
        let raw = RawEventRecord::new(RecordType::SAMPLE, flags, RawData::Single(body), *format);
        let mut event = records.event(&raw)?;
        if let EventKind::Chain(chain) = &mut event.kind {
            chains::complete(chain, body, self.layout, format)?;
        }
        Some(event)
    }

    /// `raw` must be a record with a deferred call chain.
    pub fn deferred(&self, raw: &RawEventRecord) -> Option<Event> {
        let (chain, task) =
            (chains::deferred(&raw.data.as_slice(), self.layout)?, raw.common_data().ok()?);
        let (time, pid, tid) = (task.timestamp.unwrap_or(0), task.pid? as u32, task.tid? as u32);
        Some(Event { time, pid, tid, kind: EventKind::Chain(chain) })
    }

    pub fn index_of(&self, id: u64) -> usize {
        self.by_id.get(&id).copied().unwrap_or(0)
    }
}
