//! Feeds events to the collector while the command runs, and saves its stacks from time to time.

use std::time::{Duration, Instant};

use super::files::Files;
use super::ring::Settings;
use crate::atomic;
use crate::capture::{Collector, Event};
use crate::elf::{Finder, Store};
use crate::error::Result;
use crate::input::folder::{Recorded, SampledStacks};
use crate::input::stacks;
use crate::model::CpuTime;
use crate::record::LEFT_RUNNING;
use crate::record::folder::Folder;
use crate::record::place::STACKS;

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

/// Returns what the user should hear.
pub fn run(
    messages: impl IntoIterator<Item = Message>,
    settings: Settings,
    execute_only: bool,
    folder: &Folder,
) -> Result<Vec<String>> {
    let store = Store::default();
    let finder = Finder::local(&store);
    let mut collector = Collector::new(Files::new(&finder, folder));
    collector.obstacles.execute_only = execute_only;
    let (mut remarks, mut has_saved_samples) = (Vec::new(), false);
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
        for event in pending.drain(..ready) {
            collector.take(event);
        }
        let now = Instant::now();
        if ended.is_some() || now >= next_save {
            // A disk that is full now may not be at the end.
            match save(&collector, settings, ended.flatten(), folder) {
                Ok(()) => has_saved_samples = !collector.tasks().is_empty(),
                Err(error) if ended.is_some() && !has_saved_samples => return Err(error),
                Err(error) if ended.is_some() => {
                    remarks.push(format!("{error}. The recording holds what was saved before."));
                }
                Err(_) => {}
            }
            next_save = now + SAVE_EVERY.max(20 * now.elapsed());
        }
        if ended.is_some() {
            break;
        }
    }
    if collector.living_processes() > 0 {
        remarks.push(LEFT_RUNNING.into());
    }
    Ok(remarks)
}

fn save(
    collector: &Collector<Files>,
    settings: Settings,
    cpu: Option<CpuTime>,
    folder: &Folder,
) -> Result<()> {
    let sampled = SampledStacks {
        data: STACKS.into(),
        frequency: settings.frequency,
        kernel: settings.kernel,
        lost_samples: collector.lost_samples,
        cut_samples: collector.cut_samples,
        obstacles: collector.obstacles,
        bucket_milliseconds: collector.tally.bucket_milliseconds,
        tasks: collector.tasks().to_vec(),
    };
    let mut manifest = folder.manifest(Recorded::Stacks(sampled));
    manifest.objects.clone_from(&collector.files.entries);
    // The manifest goes first: its objects and tasks only grow, so it also fits the older data.
    folder.write_manifest(&manifest)?;
    let tally = &collector.tally;
    atomic::write(&folder.path(STACKS), |file| {
        stacks::write(&tally.stacks, &tally.samples(), file)
    })?;
    // The CPU time says that the recording is whole, so it comes last.
    manifest.cpu = cpu;
    if cpu.is_some() { folder.write_manifest(&manifest) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::Format;
    use crate::capture::tests::Trace;

    /// All of the recorder but the kernel, and then all of a report.
    #[test]
    fn stored_events_become_a_recording_with_the_stacks_that_gdb_saw() {
        for machine in Trace::MACHINES {
            let trace = Trace::read(machine);
            let scratch = tempfile::tempdir().unwrap();
            let path = scratch.path().join("recording");
            let folder = Folder::create(&path, Vec::new(), None).unwrap();
            let mut events = trace.events(7);
            // As if they came from two CPUs.
            let later = events.split_off(events.len() / 2);
            let rounds = [later, events].map(|events| Message::Round { events, complete_until: 0 });
            let settings =
                Settings { frequency: 1000, kernel: true, build_ids: true, ring_bytes: 0 };
            run(
                rounds.into_iter().chain([Message::Ended(Some(CpuTime::default()))]),
                settings,
                false,
                &folder,
            )
            .unwrap();

            let profile = crate::load([path]).unwrap();
            let mut folded = Vec::new();
            crate::write(&profile, Format::Folded, &mut folded).unwrap();
            // gdb spells clones as `f.isra` and `f[cold]`.
            let folded = String::from_utf8(folded).unwrap().replace(" [", ".");
            let folded = folded.replace(".0]", "").replace(".cold]", "[cold]");
            let ours: BTreeMap<_, u64> = (folded.lines().filter_map(|line| line.rsplit_once(' ')))
                .map(|(stack, samples)| (stack.to_owned(), samples.parse().unwrap()))
                .collect();
            let mut theirs = BTreeMap::new();
            for step in &trace.steps {
                *theirs.entry(step.names.clone()).or_default() += 1;
            }
            assert_eq!(ours, theirs, "{machine}");
            assert!(profile.notes.is_empty(), "{:?}", profile.notes);
        }
    }
}
