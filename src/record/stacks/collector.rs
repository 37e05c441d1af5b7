//! Turns events into counted stacks while the command runs, and saves them from time to time.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::address_spaces::AddressSpaces;
use super::events::{Event, Kind, Sample};
use super::files::Files;
use super::ring::Settings;
use super::tree::Tree;
use super::unwinder::{Cursor, Step, Unwinder};
use crate::atomic;
use crate::elf::{Finder, Store};
use crate::error::Result;
use crate::input::folder::{Manifest, Recorded};
use crate::model::{CpuTime, Frame, RecordedObject};
use crate::record::child::Program;
use crate::record::folder::{Folder, STACKS};

const MOST_FRAMES: usize = 4096;
/// If soprof itself is killed, at most about this much is lost.
const SAVE_EVERY: Duration = Duration::from_secs(5);

pub enum Message {
    /// Events from all CPUs, in no order. None from before `complete_until` is still to come.
    Round {
        events: Vec<Event>,
        complete_until: u64,
    },
    Ended(Option<CpuTime>),
}

/// Returns the number of processes that outlive the command.
pub fn run(
    messages: Receiver<Message>,
    settings: Settings,
    program: &Program,
    folder: &Folder,
) -> Result<usize> {
    let store = Store::default();
    let finder = Finder {
        store: &store,
        debug_dirs: &[],
        sysroot: None,
        debuginfod: false,
        log: &|_, _| {},
    };
    let files = Files::new(&finder, folder);
    let (spaces, unwinder, tree) = Default::default();
    let mut collector =
        Collector { folder, files, spaces, unwinder, tree, lost_samples: 0, cut_samples: 0 };
    let mut pending: Vec<Event> = Vec::new();
    let mut next_save = Instant::now();
    for message in messages {
        let (until, ended) = match message {
            Message::Round { events, complete_until } => {
                pending.extend(events);
                (complete_until, None)
            }
            Message::Ended(cpu) => (u64::MAX, Some(cpu)),
        };
        // A library can be mapped on one CPU and sampled on another.
        pending.sort_by_key(|event| event.time);
        let ready = pending.partition_point(|event| event.time <= until);
        pending.drain(..ready).try_for_each(|event| collector.take(event))?;
        let now = Instant::now();
        if ended.is_some() || now >= next_save {
            collector.save(settings, program, ended.flatten())?;
            next_save = now + SAVE_EVERY.max(20 * now.elapsed());
        }
        if ended.is_some() {
            break;
        }
    }
    Ok(collector.spaces.living())
}

struct Collector<'f, 'a> {
    folder: &'f Folder,
    files: Files<'f, 'a>,
    spaces: AddressSpaces,
    unwinder: Unwinder,
    tree: Tree,
    lost_samples: u64,
    cut_samples: u64,
}

impl Collector<'_, '_> {
    fn take(&mut self, Event { pid, kind, .. }: Event) -> Result<()> {
        match kind {
            Kind::Sample(sample) => return self.add_sample(pid, &sample),
            Kind::Map { addresses, offset, file } => {
                self.spaces.map(pid, addresses, offset, self.files.open(file))
            }
            Kind::Exec => self.spaces.exec(pid),
            Kind::Fork { parent } => self.spaces.fork(parent, pid),
            Kind::Exit => self.spaces.exit(pid),
            Kind::Lost(count) => self.lost_samples += count,
        }
        Ok(())
    }

    fn add_sample(&mut self, pid: u32, sample: &Sample) -> Result<()> {
        let mut frames = Vec::new();
        if sample.in_kernel {
            frames.push(Frame::Native {
                object: self.files.without_file(RecordedObject::KERNEL)?,
                address: 0,
            });
        }
        // During exec and exit, the user registers belong to no program.
        let cursor = Cursor::new(sample)
            .filter(|at| !sample.in_kernel || self.spaces.find(pid, at.pc).is_some());
        if let Some(cursor) = cursor {
            let is_whole = self.unwind(pid, cursor, &mut frames)?;
            self.cut_samples += u64::from(!is_whole);
        }
        if frames.is_empty() {
            frames.push(Frame::Native {
                object: self.files.without_file(RecordedObject::UNMAPPED)?,
                address: 0,
            });
        }
        self.tree.add(&frames);
        Ok(())
    }

    /// Returns whether the outermost frame was reached.
    fn unwind(&mut self, pid: u32, mut cursor: Cursor, frames: &mut Vec<Frame>) -> Result<bool> {
        let mut follows_signal = false;
        while frames.len() < MOST_FRAMES {
            let within = cursor.pc.wrapping_sub(u64::from(!cursor.is_interrupted));
            let Some((file, offset)) = self.spaces.find(pid, within) else { break };
            let index = self.files.entry(file)?;
            let object = self.files.object(file);
            let Some((object, address)) =
                object.and_then(|object| Some((object, object.file.address_of_offset(offset)?)))
            else {
                frames.push(Frame::Native { object: index, address: 0 });
                break;
            };
            // Readers step back one byte from every frame but the first and those after a signal.
            let is_taken_as_is = frames.is_empty() || follows_signal;
            frames.push(Frame::Native {
                object: index,
                address: address + u64::from(!is_taken_as_is),
            });
            match self.unwinder.step(&mut cursor, file, object, address) {
                Step::Caller => follows_signal = cursor.is_interrupted,
                Step::Outermost => return Ok(true),
                Step::Cut => break,
            }
        }
        Ok(false)
    }

    fn save(&self, settings: Settings, program: &Program, cpu: Option<CpuTime>) -> Result<()> {
        let Self { lost_samples, cut_samples, .. } = *self;
        let Settings { frequency, kernel, .. } = settings;
        let recorded =
            Recorded::Stacks { data: STACKS.into(), frequency, kernel, lost_samples, cut_samples };
        let mut manifest = Manifest::new(recorded, program.command_line());
        (manifest.cpu, manifest.objects) = (cpu, self.files.entries.clone());
        // The manifest goes first: its objects only grow, so it also fits the older data.
        self.folder.write_manifest(&manifest)?;
        atomic::write(&self.folder.path(STACKS), |file| self.tree.write(file))
    }
}
