//! pprof's `profile.proto`. Locations that have names keep them, and the others get soprof's.

mod pruning;

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use rustc_hash::FxHashMap;

use super::InputError;
use crate::elf::names::demangle;
use crate::model::{
    Addresses, Clock, Finding, Frame, FunctionKind, MAX_STACK_DEPTH, Mapping, NamedPlace,
    RecordedObject, Recording, Scope, Source, State, Unit,
};
use crate::pprof_proto as proto;
use pruning::{Pruning, frames_to_drop};

const WHAT: &str = "this pprof profile";
/// soprof's own export opens by saying how its totals are known.
const OUR_COMMENTS: [&str; 2] = ["are measured from", "are estimated from"];
/// One byte can name a location with any number of inlined frames.
const MAX_FRAMES_PER_BYTE: usize = 16;

/// The format has no magic, so its first fields must be those of a profile.
pub fn recognise(bytes: &[u8]) -> bool {
    let start = &bytes[..bytes.len().min(4096)];
    let (mut rest, mut fields) = (start, 0);
    while fields < 8
        && let Ok((number, kind)) = decode_key(&mut rest)
        && let Ok(value) = decode_varint(&mut rest)
    {
        match (number, kind) {
            (1..=6 | 11 | 13, WireType::LengthDelimited) => {
                rest = rest.get(value as usize..).unwrap_or_default();
            }
            (7..=10 | 12..=15, WireType::Varint) => {}
            _ => return false,
        }
        fields += 1;
    }
    let is_binary = start.iter().any(|byte| (1..b'\t').contains(byte));
    is_binary && (fields == 8 || fields >= 3 && rest.is_empty())
}

pub fn read(bytes: &[u8], event: Option<&str>) -> Result<Recording, InputError> {
    let profile = proto::Profile::decode(bytes).map_err(|error| match error.to_string() {
        cause if cause.contains("underflow") => InputError::Cut(WHAT, "a field"),
        cause => InputError::Damaged(WHAT, cause),
    })?;
    let strings: Vec<_> =
        profile.string_table.iter().map(|at| String::from_utf8_lossy(at)).collect();
    let reader = Reader { profile: &profile, strings: strings.iter().map(|at| &**at).collect() };
    let mut recording = Recording::of_stacks(Source::Pprof, 0.0, Scope::Everything);
    let column = reader.choose(event, &mut recording)?;
    let locations = reader.locations(&mut recording)?;
    reader.add_samples(column, &locations, bytes.len(), &mut recording)?;
    reader.set_unit(column, &mut recording)?;
    Ok(recording)
}

fn damaged(cause: &str) -> InputError {
    InputError::Damaged(WHAT, cause.into())
}

struct Reader<'p> {
    profile: &'p proto::Profile,
    strings: Vec<&'p str>,
}

/// By ID, innermost first. Each frame says whether the profile wants it dropped.
type Locations = FxHashMap<u64, Vec<(Frame, bool)>>;

impl<'p> Reader<'p> {
    fn string(&self, index: i64) -> Result<&'p str, InputError> {
        // Most writers put the strings last.
        self.strings.get(index as usize).copied().ok_or(InputError::Cut(WHAT, "its strings"))
    }

    fn types(&self) -> Result<Vec<&'p str>, InputError> {
        self.profile.sample_type.iter().map(|at| self.string(at.kind)).collect()
    }

    /// As for pprof, the last type is the default unless the profile names another.
    fn choose(&self, event: Option<&str>, recording: &mut Recording) -> Result<usize, InputError> {
        let types = self.types()?;
        let position = |name| types.iter().position(|&known| known == name);
        if let Some(wanted) = event {
            let names = types.iter().map(|&name| name.into()).collect();
            return position(wanted).ok_or(InputError::NoSuchEvent(wanted.into(), names));
        }
        let named = position(self.string(self.profile.default_sample_type)?);
        let column =
            named.or(types.len().checked_sub(1)).ok_or_else(|| damaged("it has no sample type"))?;
        let others =
            (0..types.len()).filter(|&at| ![types[column], "samples"].contains(&types[at]));
        let with_size = |at: usize| {
            let values = self.profile.sample.iter().filter_map(|sample| sample.value.get(at));
            let sum = values.copied().fold(0, i64::saturating_add);
            let size = match self.string(self.profile.sample_type[at].unit)? {
                "count" | "" => sum.to_string(),
                unit => format!("{sum} {unit}"),
            };
            Ok((types[at].into(), size))
        };
        let others = others.map(with_size).collect::<Result<Vec<_>, InputError>>()?;
        if !others.is_empty() {
            recording.findings.push(Finding::OtherEvents { shown: types[column].into(), others });
        }
        Ok(column)
    }

    fn object(&self, mapping: &proto::Mapping) -> Result<RecordedObject, InputError> {
        let (path, build_id) = (self.string(mapping.filename)?, self.string(mapping.build_id)?);
        Ok(RecordedObject {
            addresses: Addresses::None,
            build_id: Some(build_id.to_lowercase()).filter(|id| !id.is_empty()),
            mapping: Some(Mapping { offsets: None, inode: 0, deleted: false }),
            ..RecordedObject::named(if path.is_empty() { RecordedObject::UNMAPPED } else { path })
        })
    }

    fn locations(&self, recording: &mut Recording) -> Result<Locations, InputError> {
        let functions: FxHashMap<_, _> =
            self.profile.function.iter().map(|at| (at.id, at)).collect();
        let mut mappings = FxHashMap::default();
        for mapping in &self.profile.mapping {
            mappings.insert(mapping.id, (recording.objects.len() as u32, mapping));
            recording.objects.push(self.object(mapping)?);
        }
        let [dropped, kept] =
            [self.profile.drop_frames, self.profile.keep_frames].map(|at| self.string(at));
        let pruning = Pruning::new(dropped?, kept?).unwrap_or_else(|_| {
            recording.findings.push(Finding::UnusablePattern);
            Pruning::default()
        });
        let mut locations = Locations::default();
        for location in &self.profile.location {
            let mapped = mappings.get(&location.mapping_id).copied();
            let mut frames = Vec::new();
            for line in &location.line {
                let function = functions.get(&line.function_id);
                let function = function.ok_or_else(|| damaged("a line has no function"))?;
                let named = self.named(function, line.line, mapped.map(|(object, _)| object))?;
                if !named.name.is_empty() {
                    let is_dropped = pruning.is_needed()
                        && pruning.drops(&demangle(self.string(function.name)?, false));
                    frames.push((Frame::Named(recording.names.len() as u32), is_dropped));
                    recording.names.push(named);
                }
            }
            match (recording.names.last_mut(), mapped) {
                (Some(outermost), _) if !frames.is_empty() => {
                    outermost.kind = FunctionKind::Function
                }
                (_, Some((object, mapping))) => {
                    recording.objects[object as usize].addresses = Addresses::FileOffsets;
                    let distance = location.address.wrapping_sub(mapping.memory_start);
                    let address = distance.wrapping_add(mapping.file_offset);
                    frames.push((Frame::Native { object, address }, false));
                }
                _ => frames.push((unknown(recording), false)),
            }
            locations.insert(location.id, frames);
        }
        Ok(locations)
    }

    fn named(
        &self,
        function: &proto::Function,
        line: i64,
        object: Option<u32>,
    ) -> Result<NamedPlace, InputError> {
        let number = |line: i64| u32::try_from(line).ok().filter(|&line| line > 0);
        let text = |index| Ok(Some(self.string(index)?.to_owned()).filter(|at| !at.is_empty()));
        // From a symbol it gets the same names as in a recording, so that `diff` can match the two.
        let is_mangled = |symbol: &String| symbol.starts_with("_Z") || symbol.starts_with("_R");
        let symbol = text(function.system_name)?;
        Ok(NamedPlace {
            object,
            kind: FunctionKind::Inlined,
            name: symbol
                .clone()
                .filter(is_mangled)
                .or(text(function.name)?)
                .or(symbol)
                .unwrap_or_default(),
            file: text(function.filename)?,
            first_line: number(function.start_line),
            line: number(line),
        })
    }

    fn add_samples(
        &self,
        column: usize,
        locations: &Locations,
        file_size: usize,
        recording: &mut Recording,
    ) -> Result<(), InputError> {
        let name = self.types()?[column];
        recording.clock = Clock::named(name);
        let comment = self.string(self.profile.comment.first().copied().unwrap_or(0))?;
        let is_ours = OUR_COMMENTS.iter().any(|part| comment.contains(part));
        let (mut frames, mut are_dropped, mut all_frames) = (Vec::new(), Vec::new(), 0);
        for sample in &self.profile.sample {
            let value =
                sample.value.get(column).ok_or_else(|| damaged("a sample lacks a value"))?;
            let weight = u64::try_from(*value).map_err(|_| InputError::Negative)?;
            frames.clear();
            are_dropped.clear();
            for id in &sample.location_id {
                let location =
                    locations.get(id).ok_or_else(|| damaged("a sample has no location"))?;
                frames.extend(location.iter().map(|&(frame, _)| frame));
                are_dropped.extend(location.iter().map(|&(_, is_dropped)| is_dropped));
                if frames.len() > MAX_STACK_DEPTH {
                    return Err(InputError::too_deep());
                }
            }
            all_frames += frames.len();
            if all_frames / MAX_FRAMES_PER_BYTE > file_size {
                let cause = format!(
                    "its stacks have over {MAX_FRAMES_PER_BYTE} frames for each of its bytes"
                );
                return Err(InputError::Limit(cause));
            }
            frames.drain(..frames_to_drop(&are_dropped));
            // soprof's own export has a function twice where a sample is in code inlined into it.
            if is_ours
                && let [Frame::Named(inner), Frame::Named(outer), ..] = frames[..]
                && let [inner, outer] = [inner, outer].map(|at| &recording.names[at as usize])
                && (inner.name == outer.name && inner.file != outer.file)
                && (inner.kind, inner.object) == (outer.kind, outer.object)
            {
                frames.remove(0);
            }
            if frames.is_empty() {
                frames.push(unknown(recording));
            }
            let says_waiting = |label: &proto::Label| {
                matches!(
                    (self.string(label.key), self.string(label.text)),
                    (Ok("state"), Ok("waiting"))
                )
            };
            let is_waiting = name == "wall" && sample.label.iter().any(says_waiting);
            let state = if is_waiting { State::Waiting } else { State::Running };
            recording.samples.add_in(state, &frames, weight);
        }
        if recording.samples.list.iter().any(|sample| sample.state == State::Waiting) {
            recording.clock = Clock::Wall;
        }
        Ok(())
    }

    /// Values that are all multiples of the period go back to being samples, if they are times or the
    /// profile counts its samples so. A size may be a multiple by chance.
    fn set_unit(&self, column: usize, recording: &mut Recording) -> Result<(), InputError> {
        let (profile, kind) = (self.profile, &self.profile.sample_type[column]);
        let (name, unit) = (self.string(kind.kind)?, self.string(kind.unit)?);
        let counts = self.types()?.iter().position(|&name| name == "samples");
        let are_samples = |period: i64| match counts.filter(|&counts| counts != column) {
            Some(counts) => profile.sample.iter().all(|sample| {
                sample.value.get(counts).and_then(|count| count.checked_mul(period))
                    == Some(sample.value[column])
            }),
            None => per_second(unit).is_some(),
        };
        let period = u64::try_from(profile.period).ok().filter(|&period| {
            profile.period_type.as_ref() == Some(kind)
                && period > 1
                && are_samples(profile.period)
                && recording.samples.list.iter().all(|sample| sample.weight % period == 0)
        });
        recording.samples.divide(period.unwrap_or(1));
        let per_sample = period.unwrap_or(1) as f64;
        match per_second(unit) {
            Some(per_second) => recording.seconds_per_sample = per_sample / per_second,
            None => {
                let name = if ["count", ""].contains(&unit) { name } else { unit }.into();
                recording.unit = Some(Unit { name, per_sample });
            }
        }
        if period.is_none() && name != "samples" {
            let period_unit = profile.period_type.as_ref().map(|at| at.unit);
            let stated =
                Some(profile.period).filter(|&at| at > 0 && period_unit == Some(kind.unit));
            // Without their number, it is guessed, since `diff` must not take a record for one sample.
            let count = |sample: &proto::Sample| match (counts, sample.value[column] as u64) {
                (Some(counts), _) => {
                    sample.value.get(counts).map_or(0, |&count| count.max(0) as u64)
                }
                (None, value) if unit == "count" && stated.is_none() => value,
                (None, value) => {
                    stated.map_or(value.min(1), |period| value.div_ceil(period as u64))
                }
            };
            let all = profile.sample.iter().map(count).fold(0, u64::saturating_add);
            recording.recorded_samples = Some(all);
        }
        Ok(())
    }
}

fn per_second(unit: &str) -> Option<f64> {
    Some(match unit.to_lowercase().as_str() {
        "nanoseconds" | "nanosecond" | "ns" => 1e9,
        "microseconds" | "microsecond" | "us" => 1e6,
        "milliseconds" | "millisecond" | "ms" => 1e3,
        "seconds" | "second" | "s" => 1.0,
        _ => return None,
    })
}

fn unknown(recording: &mut Recording) -> Frame {
    let unmapped = RecordedObject::named(RecordedObject::UNMAPPED);
    if recording.objects.last() != Some(&unmapped) {
        recording.objects.push(unmapped);
    }
    Frame::Native { object: recording.objects.len() as u32 - 1, address: 0 }
}
