//! The events of a perf.data: whose each record is, and what its samples stand for.

use linux_perf_data::{AttributeDescription, PerfFile};
use linux_perf_event_reader::{
    PerfEventType, RawData, RawEventRecord, RecordParseInfo, RecordType, SampleFormat,
    SamplingPolicy, SoftwareCounterType,
};
use rustc_hash::FxHashMap;

use super::framing::Record;
use crate::capture::{Architecture, PerfRecords};

pub struct PerfEvent {
    /// Without modifiers such as `:u`.
    pub name: String,
    /// As `perf evlist` gives it.
    pub full_name: String,
    pub is_time: bool,
    pub has_callers: bool,
    /// For samples that state none.
    pub fixed_period: Option<u64>,
    pub records: PerfRecords,
    format: RecordParseInfo,
}

pub struct PerfEvents {
    pub all: Vec<PerfEvent>,
    by_id: FxHashMap<u64, usize>,
}

impl PerfEvents {
    pub fn new(header: &PerfFile) -> Self {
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
            let full_name = name.clone().unwrap_or_else(|| format!("event-{index}"));
            let fixed_period = match attr.sampling_policy {
                _ if attr.sample_format.contains(SampleFormat::PERIOD) => None,
                SamplingPolicy::Period(period) => Some(period.get()),
                SamplingPolicy::Frequency(_) | SamplingPolicy::NoSampling => None,
            };
            all.push(PerfEvent {
                name: without_modifiers(&full_name).into(),
                full_name,
                is_time: matches!(attr.type_, PerfEventType::Software(CpuClock | TaskClock)),
                has_callers: attr
                    .sample_format
                    .intersects(SampleFormat::CALLCHAIN | SampleFormat::STACK_USER),
                fixed_period,
                records: PerfRecords::of_file(architecture, format),
                format,
            });
        }
        Self { all, by_id }
    }

    /// With the index of its event. `None` for the records that perf adds to the kernel's.
    pub fn place<'r>(&self, record: Record<'r>) -> Option<(usize, RawEventRecord<'r>)> {
        let kind = Some(RecordType(record.kind)).filter(RecordType::is_builtin_type)?;
        let raw = |event: &PerfEvent| {
            RawEventRecord::new(kind, record.flags, RawData::Single(record.body), event.format)
        };
        // perf keeps the ID at the same place in the records of all events.
        let id = raw(self.all.first()?).id();
        let index = id.and_then(|id| self.by_id.get(&id)).copied().unwrap_or(0);
        Some((index, raw(&self.all[index])))
    }
}

/// `cycles:Pu` is `cycles`, but `sched:sched_switch` stays.
fn without_modifiers(name: &str) -> &str {
    let is_modifiers = |text: &str| text.chars().all(|letter| "ukhIGHpPSDWeb".contains(letter));
    name.rsplit_once(':').filter(|(_, end)| is_modifiers(end)).map_or(name, |(name, _)| name)
}
