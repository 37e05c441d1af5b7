//! The folder that `soprof record` leaves: a manifest, the data, and copies of the user's objects.
//! The folder of a parallel job holds one such part for each rank.

use std::fs;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::perf_map::Distrusted;
use super::report::parse_versioned;
use super::stacks::Lists;
use super::{InputError, calls, instructions, latency, ld_profile, stacks};
use crate::bytes::Bytes;
use crate::error::{Error, Result};
use crate::model::{
    Addresses, Clock, Coverage, CpuTime, CutPlace, Finding, FunctionKind, Mapping, NamedPlace,
    Obstacles, RecordedObject, Recording, Sampler, Scope, Source, Startup, Task,
};

pub const MANIFEST: &str = "manifest.json";
pub const OBJECTS: &str = "objects";
pub const RANK_PREFIX: &str = "rank-";
const FORMAT: &str = "soprof-recording";
/// The manifest's version. Only recordings with timed calls get `TIMED_VERSION`, so that older releases
/// can read the rest.
const VERSION: u32 = 2;
const TIMED_VERSION: u32 = 3;
const WHAT: &str = "this recording's manifest";

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    format: String,
    version: u32,
    #[serde(flatten)]
    pub recorded: Recorded,
    #[serde(default)]
    pub command: Vec<String>,
    /// For a rank: the words before `soprof` in the command that started it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub launcher: Vec<String>,
    /// The host and the scheduler's job that it was made in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// `None` until the command has ended.
    #[serde(default)]
    pub cpu: Option<CpuTime>,
    #[serde(default)]
    pub objects: Vec<ObjectEntry>,
    /// Other builds of the library that ld.so may have added to the same file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_builds: Vec<String>,
}

/// `data` is a path within the manifest's folder.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "mode", rename_all = "kebab-case")]
pub enum Recorded {
    LdProfile(CountedCalls),
    Stacks(SampledStacks),
    Run(SampledStacks),
    Ranks { job: String },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CountedCalls {
    pub data: String,
    /// A program with the library that was linked with `-pg`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timer_taken_by: Option<String>,
    /// Whether a process had the library in two namespaces.
    #[serde(default)]
    pub loaded_twice: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SampledStacks {
    pub data: String,
    #[serde(default)]
    pub sampler: Sampler,
    #[serde(default)]
    pub clock: Clock,
    pub frequency: u32,
    pub kernel: bool,
    pub lost_samples: u64,
    pub cut_samples: u64,
    #[serde(default)]
    pub cut_places: Vec<CutPlace>,
    #[serde(flatten)]
    pub obstacles: Obstacles,
    #[serde(default)]
    pub bucket_milliseconds: u32,
    #[serde(default)]
    pub tasks: Vec<Task>,
    #[serde(rename = "generated", default, skip_serializing_if = "Vec::is_empty")]
    pub named: Vec<NamedCode>,
    #[serde(default)]
    pub started: Option<SystemTime>,
    /// The samples in a script whose frames could not be placed.
    #[serde(default)]
    pub unjoined_samples: u64,
    /// Sentences on why an interpreter's stacks were not read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unread_scripts: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub distrusted_map: Option<Distrusted>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counted: Option<PatchedCalls>,
    /// The file with the timed calls, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latency: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub startup: Option<Startup>,
    /// Sentences on how tracing has changed what the program did.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interference: Vec<String>,
    /// The options that record in the same way again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
}

/// Code that was named in a perf map, or a line of a script.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NamedCode {
    object: Option<u32>,
    name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    script: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first_line: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
}

impl From<&NamedPlace> for NamedCode {
    fn from(named: &NamedPlace) -> Self {
        let NamedPlace { object, kind, name, file, first_line, line } = named.clone();
        Self { object, name, file, script: kind == FunctionKind::Script, first_line, line }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PatchedCalls {
    pub data: String,
    /// The file with the counts of instructions, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    #[serde(flatten)]
    pub coverage: Coverage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ObjectEntry {
    pub path: String,
    pub build_id: Option<String>,
    /// A path within the recording's top folder.
    pub copy: Option<String>,
    /// When the original was written, which a copy of the folder would forget.
    #[serde(default)]
    pub modified: Option<SystemTime>,
    /// The CRC-32 of a file without a build ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<u32>,
    /// For a file that could not be read: the part that was mapped. Its frames are file offsets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unread: Option<Range<u64>>,
}

impl ObjectEntry {
    pub fn new(path: &Path, build_id: Option<String>) -> Self {
        let path = path.display().to_string();
        Self { path, build_id, copy: None, modified: None, checksum: None, unread: None }
    }

    pub fn is_same_build(&self, other: &Self) -> bool {
        (&self.build_id, self.checksum) == (&other.build_id, other.checksum)
    }

    /// `copy` is where its copy is now.
    fn into_object(self, copy: Option<PathBuf>) -> RecordedObject {
        // Version 1 has it only in the name of the copy's folder.
        let in_name =
            || u32::from_str_radix(self.copy.as_ref()?.split_once("/crc-")?.1.get(..8)?, 16).ok();
        let checksum = self.checksum.or_else(in_name);
        // Without a build ID, nothing shows that what is at its path now is the same.
        let deleted = self.build_id.is_none();
        RecordedObject {
            path: self.path.into(),
            addresses: if self.unread.is_some() { Addresses::FileOffsets } else { Addresses::Elf },
            build_id: self.build_id,
            checksum,
            copy,
            modified: self.modified,
            mapping: self.unread.map(|offsets| Mapping {
                offsets: Some(offsets),
                inode: 0,
                deleted,
            }),
        }
    }
}

impl Manifest {
    pub fn new(recorded: Recorded, command: Vec<String>) -> Self {
        let is_timed = matches!(&recorded, Recorded::Run(sampled) if sampled.latency.is_some());
        Self {
            format: FORMAT.into(),
            version: if is_timed { TIMED_VERSION } else { VERSION },
            recorded,
            command,
            launcher: vec![],
            origin: None,
            cpu: None,
            objects: vec![],
            other_builds: vec![],
        }
    }

    /// The parallel job that this is the top folder of.
    pub fn job(&self) -> Option<&str> {
        if let Recorded::Ranks { job } = &self.recorded { Some(job) } else { None }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let text = serde_json::to_string_pretty(self).expect("all its keys are strings");
        (text + "\n").into_bytes()
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let bytes = Bytes::map(&path).map_err(|error| Error::io("read", &path, &error))?;
        parse_versioned(&bytes, WHAT, TIMED_VERSION).map_err(|error| error.at(&path))
    }
}

/// Many tools have a `manifest.json`, so its content decides.
pub fn is_recording(folder: &Path) -> bool {
    Bytes::map(&folder.join(MANIFEST))
        .is_ok_and(|text| memchr::memmem::find(&text, format!("\"{FORMAT}\"").as_bytes()).is_some())
}

/// Whether `file` is the manifest or the data of a recording.
pub fn owns(file: &Path) -> bool {
    let folder = file.with_file_name("");
    let is_data = |manifest: Manifest| match manifest.recorded {
        Recorded::LdProfile(CountedCalls { data, .. }) => file.ends_with(data),
        Recorded::Stacks(sampled) | Recorded::Run(sampled) => {
            sampled.latency.iter().chain([&sampled.data]).any(|name| file.ends_with(name))
                || sampled.counted.is_some_and(|at| {
                    at.instructions.iter().chain([&at.data]).any(|name| file.ends_with(name))
                })
        }
        Recorded::Ranks { .. } => false,
    };
    is_recording(&folder)
        && (file.ends_with(MANIFEST) || Manifest::read(&folder).is_ok_and(is_data))
}

/// The folders that hold data: the recording itself, or its ranks in order.
pub fn parts(folder: &Path) -> Result<Vec<PathBuf>> {
    if Manifest::read(folder)?.job().is_none() {
        return Ok(vec![folder.to_owned()]);
    }
    let entries = fs::read_dir(folder).map_err(|error| Error::io("read", folder, &error))?;
    let mut ranks: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    ranks.retain(|part| is_rank(part) && is_recording(part));
    ranks.sort_by_key(|part| (part.as_os_str().len(), part.clone()));
    if ranks.is_empty() {
        return Err(Error::file(folder, "no rank of this job recorded anything")
            .advise("Record again, and read what each rank prints at its end."));
    }
    Ok(ranks)
}

fn is_rank(part: &Path) -> bool {
    part.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(RANK_PREFIX.as_bytes()))
}

pub fn read_part(part: &Path) -> Result<Recording> {
    let manifest = Manifest::read(part)?;
    let damaged = |cause: &str| InputError::Damaged(WHAT, cause.into()).at(&part.join(MANIFEST));
    let within = |folder: &Path, name: &str| {
        let stays_inside = Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
        stays_inside.then(|| folder.join(name)).ok_or_else(|| damaged("a path leaves the folder"))
    };
    let mut recording = match &manifest.recorded {
        Recorded::LdProfile(_) if manifest.objects.len() != 1 => {
            return Err(damaged("it does not name one library"));
        }
        Recorded::LdProfile(counted) => read_calls(counted, &within(part, &counted.data)?)?,
        Recorded::Stacks(sampled) | Recorded::Run(sampled) if sampled.frequency > 0 => {
            read_stacks(sampled, &within(part, &sampled.data)?, manifest.objects.len())?
        }
        _ => return Err(damaged("it describes no data")),
    };
    if let Recorded::Run(sampled) = &manifest.recorded {
        recording.source = Source::Run;
        if let Some(PatchedCalls { data, instructions: of_instructions, coverage }) =
            &sampled.counted
        {
            let (path, objects) = (within(part, data)?, manifest.objects.len());
            if coverage.objects.iter().any(|&object| object as usize >= objects) {
                return Err(damaged("it counts an object that it does not list"));
            }
            let mut counts = calls::read(&open_data(&path)?, objects).map_err(|at| at.at(&path))?;
            if let Some(name) = of_instructions {
                let path = within(part, name)?;
                counts.instructions = Some(
                    instructions::read(&open_data(&path)?, objects).map_err(|at| at.at(&path))?,
                );
            }
            counts.coverage.clone_from(coverage);
            counts.coverage.is_partial |= manifest.cpu.is_none();
            recording.exact_counts = Some(counts);
        }
        if sampled
            .startup
            .iter()
            .flat_map(|all| &all.objects)
            .any(|at| at.0 as usize >= manifest.objects.len())
        {
            return Err(damaged("it times an object that it does not list"));
        }
        recording.startup.clone_from(&sampled.startup);
        if let Some(name) = &sampled.latency {
            let path = within(part, name)?;
            let timings =
                latency::read(&open_data(&path)?, manifest.objects.len(), recording.names.len());
            recording.timings = Some(timings.map_err(|at| at.at(&path))?);
        }
    }
    // Ranks share their copies.
    let top =
        if is_rank(part) && !part.join(OBJECTS).exists() { part.join("..") } else { part.into() };
    recording.objects.clear();
    for object in manifest.objects {
        let copy = object.copy.as_ref().map(|copy| within(&top, copy)).transpose()?;
        recording.objects.push(object.into_object(copy));
    }
    // ld.so's file is written by the program itself, and so is whole even then.
    if manifest.cpu.is_none() && recording.sampler.is_some() {
        recording.findings.push(Finding::Unfinished);
    }
    if !manifest.other_builds.is_empty() {
        recording.findings.push(Finding::OtherBuildsLoaded { paths: manifest.other_builds });
    }
    recording.command = Some(manifest.command);
    recording.launcher = manifest.launcher;
    recording.cpu = manifest.cpu;
    Ok(recording)
}

fn read_calls(counted: &CountedCalls, path: &Path) -> Result<Recording> {
    let mut recording = ld_profile::read(&open_data(path)?).map_err(|error| error.at(path))?;
    if let Some(program) = counted.timer_taken_by.clone() {
        recording.findings.push(Finding::TimerTaken { program });
    }
    if counted.loaded_twice {
        recording.findings.push(Finding::LoadedTwice);
    }
    Ok(recording)
}

fn read_stacks(sampled: &SampledStacks, path: &Path, objects: usize) -> Result<Recording> {
    let scope = if sampled.kernel { Scope::Everything } else { Scope::UserSpace };
    let seconds_per_sample = 1.0 / f64::from(sampled.frequency);
    let mut recording = Recording::of_stacks(Source::Stacks, seconds_per_sample, scope);
    if !sampled.tasks.is_empty() {
        recording.tasks.clone_from(&sampled.tasks);
    }
    for NamedCode { object, name, file, script, first_line, line } in sampled.named.iter().cloned()
    {
        let object = object.filter(|&at| (at as usize) < objects);
        let kind = if script { FunctionKind::Script } else { FunctionKind::Jit };
        recording.names.push(NamedPlace { object, kind, name, file, first_line, line });
    }
    if !sampled.unread_scripts.is_empty() {
        recording
            .findings
            .push(Finding::UnreadScripts { sentences: sampled.unread_scripts.clone() });
    }
    recording.findings.extend(sampled.distrusted_map.clone().map(Finding::from));
    if !sampled.interference.is_empty() {
        recording.findings.push(Finding::Interference { sentences: sampled.interference.clone() });
    }
    recording.options.clone_from(&sampled.options);
    let lists = Lists { objects, names: recording.names.len(), tasks: recording.tasks.len() };
    recording.samples = stacks::read(regular(path)?, lists)?;
    recording.lost_samples = sampled.lost_samples;
    recording.cut_samples = sampled.cut_samples;
    recording.unjoined_samples = sampled.unjoined_samples;
    recording
        .cut_places
        .extend(sampled.cut_places.iter().filter(|at| (at.object as usize) < objects));
    recording.started = sampled.started;
    recording.obstacles = sampled.obstacles;
    recording.sampler = Some(sampled.sampler);
    recording.clock = sampled.clock.clone();
    recording.bucket_milliseconds = sampled.bucket_milliseconds;
    Ok(recording)
}

fn open_data(path: &Path) -> Result<Bytes> {
    super::open(regular(path)?, |_| true)
}

/// Only a regular file, because the name comes from the manifest and a FIFO would block.
fn regular(path: &Path) -> Result<&Path> {
    if !path.is_file() {
        return Err(Error::file(path, "the recording's data is missing")
            .advise("Copy the whole folder, or record again."));
    }
    Ok(path)
}
