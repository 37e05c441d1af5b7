//! Adds recordings up, in memory that depends on the distinct addresses and not on the files.

use std::mem::take;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use crate::english::{list, span};
use crate::error::{Error, Result};
use crate::model::{
    Arc, Bin, CpuTime, Frame, Note, Profile, RecordedObject, RecordedStack, Recording, Scope,
};

/// How many of the files that share a note are named in it.
const NAMED_FILES: usize = 3;

#[derive(Default)]
pub struct Sum {
    /// The first input. It becomes the sum, and keeps its own arcs until there is a second.
    first: Option<(PathBuf, Recording)>,
    inputs: usize,
    samples: u64,
    distinct_bins: usize,
    arcs: FxHashMap<(Option<u64>, u64), u64>,
    stacks: FxHashMap<Vec<Frame>, u64>,
    /// Each kind of note, with the first files that had it and their number.
    notes: Vec<(Note, Vec<String>, usize)>,
}

impl Sum {
    pub fn add(&mut self, path: &Path, mut input: Recording) -> Result<()> {
        self.samples = (input.total_samples().map(|samples| samples + self.samples))
            .filter(|&samples| samples <= Profile::MAX_COUNT)
            .ok_or_else(|| {
                Error::file(path, "it has more samples than any real profile, so it is damaged")
                    .advise("Copy or make the file again.")
            })?;
        self.inputs += 1;
        for note in take(&mut input.notes) {
            self.add_note(path, note);
        }
        let (objects, bins, stacks) =
            (take(&mut input.objects), take(&mut input.bins), take(&mut input.stacks));
        match &mut self.first {
            None => self.first = Some((path.to_owned(), input)),
            Some((first_path, sum)) => {
                if let Some(cause) = mismatch(sum, &input, objects.first()) {
                    let cause = format!("cannot be added to {}: {cause}", first_path.display());
                    return Err(Error::file(path, cause).advise(
                        "Report on them one at a time, or compare them with `soprof diff`.",
                    ));
                }
                add_properties(sum, &input);
                for arc in take(&mut sum.arcs).iter().chain(&input.arcs) {
                    *self.arcs.entry((arc.from, arc.to)).or_default() += arc.count;
                }
            }
        }
        self.add_samples(objects, bins, stacks);
        Ok(())
    }

    fn add_note(&mut self, path: &Path, note: Note) {
        let known = self.notes.iter().position(|(known, ..)| known.kind == note.kind);
        let index = known.unwrap_or_else(|| {
            self.notes.push((note, Vec::new(), 0));
            self.notes.len() - 1
        });
        let (_, files, count) = &mut self.notes[index];
        files.extend((*count < NAMED_FILES).then(|| path.display().to_string()));
        *count += 1;
    }

    fn add_samples(
        &mut self,
        objects: Vec<RecordedObject>,
        bins: Vec<Bin>,
        stacks: Vec<RecordedStack>,
    ) {
        let Some((_, sum)) = &mut self.first else { return };
        sum.bins.extend(bins);
        if sum.bins.len() > 2 * self.distinct_bins {
            self.distinct_bins = join_bins(&mut sum.bins);
        }
        let index_in_sum = |object: RecordedObject| {
            let known = match sum.counting {
                Some(_) => sum.objects.first().map(|_| 0),
                None => position_of(&sum.objects, &object),
            };
            known.unwrap_or_else(|| {
                sum.objects.push(object);
                sum.objects.len() as u32 - 1
            })
        };
        let indices: Vec<u32> = objects.into_iter().map(index_in_sum).collect();
        for mut stack in stacks {
            for frame in &mut stack.frames {
                frame.object = indices[frame.object as usize];
            }
            *self.stacks.entry(stack.frames).or_default() += stack.samples;
        }
    }

    /// The sum, with its bins and stacks sorted. One file's arcs stay in the file's order.
    pub fn finish(self) -> Option<Recording> {
        let (_, mut sum) = self.first?;
        join_bins(&mut sum.bins);
        if self.inputs > 1 {
            sum.arcs =
                self.arcs.into_iter().map(|((from, to), count)| Arc { from, to, count }).collect();
            sum.arcs.sort_unstable_by_key(|arc| (arc.from, arc.to));
        }
        let stack = |(frames, samples)| RecordedStack { frames, samples };
        sum.stacks = self.stacks.into_iter().map(stack).collect();
        sum.stacks.sort_unstable_by(|a, b| a.frames.cmp(&b.frames));
        for (mut note, files, count) in self.notes {
            if self.inputs > 1 {
                let files = (0..count).map(|index| files.get(index).map_or("", String::as_str));
                note.message = format!("{}: {}", list(files, NAMED_FILES), note.message);
            }
            sum.notes.push(note);
        }
        Some(sum)
    }
}

/// Sorts the bins and adds up equal ones. Each file's are in order, so sorting is mere merging.
fn join_bins(bins: &mut Vec<Bin>) -> usize {
    bins.sort_by_key(|bin| (bin.address, bin.width));
    bins.dedup_by(|next, kept| {
        let is_same = (next.address, next.width) == (kept.address, kept.width);
        kept.samples += if is_same { next.samples } else { 0 };
        is_same
    });
    bins.len()
}

fn add_properties(sum: &mut Recording, input: &Recording) {
    if input.scope == Scope::UserSpace {
        sum.scope = Scope::UserSpace;
    }
    sum.cpu = (sum.cpu.zip(input.cpu))
        .map(|(a, b)| CpuTime { user: a.user + b.user, system: a.system + b.system });
    sum.lost_samples = sum.lost_samples.saturating_add(input.lost_samples);
    sum.cut_samples = sum.cut_samples.saturating_add(input.cut_samples);
    sum.command.take_if(|command| Some(&*command) != input.command.as_ref());
}

/// The place of `object` among `objects`. Copies and inodes differ by rank and by host.
pub(super) fn position_of(objects: &[RecordedObject], object: &RecordedObject) -> Option<u32> {
    let mapped = |object: &RecordedObject| object.mapping.clone().map(|m| (m.offsets, m.deleted));
    let is_same = |known: &RecordedObject| {
        known.path.as_os_str() == object.path.as_os_str()
            && known.build_id == object.build_id
            && mapped(known) == mapped(object)
            && (object.build_id.is_some() || copy_name(known) == copy_name(object))
    };
    objects.iter().position(is_same).map(|index| index as u32)
}

/// A copy's folder is named after its content, which tells apart builds that have no build ID.
fn copy_name(object: &RecordedObject) -> Option<&std::ffi::OsStr> {
    object.copy.as_deref()?.parent()?.file_name()
}

fn mismatch(sum: &Recording, input: &Recording, object: Option<&RecordedObject>) -> Option<String> {
    let rate = |recording: &Recording| (1.0 / recording.seconds_per_sample).round();
    if sum.source != input.source {
        return Some(format!(
            "it holds {}, not {}",
            input.source.description(),
            sum.source.description()
        ));
    }
    if sum.seconds_per_sample != input.seconds_per_sample {
        return Some(format!("it was sampled at {} Hz, not {} Hz", rate(input), rate(sum)));
    }
    if let (Scope::Program(ours), Scope::Program(theirs)) = (&sum.scope, &input.scope)
        && ours != theirs
        && !(ours.is_empty() || theirs.is_empty())
    {
        return Some(format!(
            "it is from another program, with code at {}, not {}",
            span(theirs),
            span(ours)
        ));
    }
    let is_other_build = match (sum.objects.first(), object) {
        (Some(a), Some(b)) => {
            a.build_id != b.build_id || a.build_id.is_none() && copy_name(a) != copy_name(b)
        }
        _ => false,
    };
    (sum.counting != input.counting || sum.counting.is_some() && is_other_build)
        .then(|| "it is from another library or program, or another build of it".into())
}
