//! Folded stacks: lines of `outer;inner;leaf COUNT`. Nothing in them says what was counted.

use rustc_hash::FxHashMap;

use super::InputError;
use super::report::decode;
use crate::model::{Clock, Frame, MAX_STACK_DEPTH, NamedPlace, Recording, Scope, Source, Unit};

const WHAT: &str = "this file of folded stacks";
const LEAST_SEEN: usize = 4096;

/// A deep stack's line may be longer than all that it is given.
pub fn recognise(bytes: &[u8]) -> bool {
    let start = decode(&bytes[..bytes.len().min(16 * LEAST_SEEN)]);
    let first = stack_lines(&start).next().map(|(_, line)| line);
    let is_cut_off =
        |line: &str| bytes.len() >= LEAST_SEEN && start.ends_with(line) && line.contains(';');
    !start.starts_with("#!")
        && !start.contains('\0')
        && first.is_some_and(|line| {
            parse(line).is_some() || is_cut_off(line) && !line.starts_with("{\"")
        })
}

pub fn read(bytes: &[u8]) -> Result<Recording, InputError> {
    let text = decode(bytes);
    let mut recording = Recording::of_stacks(Source::Folded, 0.0, Scope::Everything);
    recording.clock = Clock::named("samples");
    recording.unit = Some(Unit { name: "samples".into(), per_sample: 1.0 });
    let (mut indices, mut frames) = (FxHashMap::default(), Vec::new());
    for (index, line) in stack_lines(&text) {
        let (stack, count) = parse(line).ok_or_else(|| match text.ends_with(line) {
            true => InputError::Cut(WHAT, "a stack"),
            false => InputError::Damaged(
                WHAT,
                format!("line {} does not end in a whole number", index + 1),
            ),
        })?;
        frames.clear();
        for name in stack.rsplit(';').filter(|name| !name.is_empty()).take(MAX_STACK_DEPTH + 1) {
            frames.push(*indices.entry(name).or_insert_with(|| {
                recording.names.push(NamedPlace { name: name.into(), ..NamedPlace::default() });
                Frame::Named(recording.names.len() as u32 - 1)
            }));
        }
        if frames.len() > MAX_STACK_DEPTH {
            return Err(InputError::too_deep());
        }
        recording.samples.add(&frames, count);
    }
    Ok(recording)
}

fn stack_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().map(str::trim_end).enumerate();
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with("# "))
}

/// py-spy gives a count alone for samples without any frame.
fn parse(line: &str) -> Option<(&str, u64)> {
    let (stack, count) = line.rsplit_once([' ', '\t'])?;
    let stack = Some(stack.trim()).filter(|stack| stack.contains(|letter| letter != ';'));
    Some((stack.unwrap_or("<unknown>"), count.parse().ok()?))
}
