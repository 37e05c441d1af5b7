//! Folded stacks: lines of `outer;inner;leaf COUNT`. Nothing in them says what was counted. A count
//! may be a fraction, and a comparison has two on each line: before a change, and after it.

use rustc_hash::FxHashMap;

use super::InputError;
use super::report::decode;
use crate::model::{
    Clock, Finding, Frame, MAX_STACK_DEPTH, NamedPlace, Profile, Recording, Scope, Source, Unit,
};

const WHAT: &str = "this file of folded stacks";
const MIN_SEEN: usize = 4096;
/// These are the events of a file with two counts.
pub const SIDES: [&str; 2] = ["before", "after"];

/// A deep stack's line may be longer than all that it is given.
pub fn recognise(bytes: &[u8]) -> bool {
    let start = decode(&bytes[..bytes.len().min(16 * MIN_SEEN)]);
    let first = stack_lines(&start).next().map(|(_, line)| line);
    let is_cut_off =
        |line: &str| bytes.len() >= MIN_SEEN && start.ends_with(line) && line.contains(';');
    !start.starts_with("#!")
        && !start.contains('\0')
        && first.is_some_and(|line| {
            split_count(line).is_some() || is_cut_off(line) && !line.starts_with("{\"")
        })
}

pub fn read(bytes: &[u8], event: Option<&str>) -> Result<Recording, InputError> {
    let text = decode(bytes);
    let mut recording = Recording::of_stacks(Source::Folded, 0.0, Scope::Everything);
    recording.clock = Clock::named("samples");
    let has_two_counts = has_two_counts(&text);
    let events: &[&str] = if has_two_counts { &SIDES } else { &["samples"] };
    match event {
        Some(wanted) if !events.contains(&wanted) => {
            return Err(InputError::NoSuchEvent(
                wanted.into(),
                events.iter().map(|&at| at.into()).collect(),
            ));
        }
        None if has_two_counts => recording.findings.push(Finding::TwoCounts),
        _ => {}
    }
    let parse = |(index, line)| {
        let counted = split_count(line).and_then(|(rest, last)| match has_two_counts {
            true => split_count(rest)
                .map(|(stack, first)| (stack, if event == Some(SIDES[0]) { first } else { last })),
            false => Some((rest, last)),
        });
        counted.ok_or_else(|| match text.ends_with(line) {
            true => InputError::Cut(WHAT, "a stack"),
            false => {
                InputError::Damaged(WHAT, format!("line {} does not end in a number", index + 1))
            }
        })
    };
    let stacks = stack_lines(&text).map(parse).collect::<Result<Vec<_>, _>>()?;
    let sum: f64 = stacks.iter().map(|&(_, count)| count).sum();
    let has_fractions = stacks.iter().any(|(_, count)| count.fract() != 0.0);
    // Fractions are of no account in a sum that leaves no room for them.
    let keeps_fractions = has_fractions && sum / Unit::MILLIONTH < Profile::MAX_COUNT as f64 / 2.0;
    let per_sample = if keeps_fractions { Unit::MILLIONTH } else { 1.0 };
    recording.unit = Some(Unit { name: "samples".into(), per_sample });
    recording.recorded_samples = keeps_fractions.then_some(sum.ceil() as u64);
    let (mut indices, mut frames) = (FxHashMap::default(), Vec::new());
    // A stack with a count of 0 on one side of a comparison is not on that side.
    for (stack, count) in stacks.into_iter().filter(|&(_, count)| count > 0.0 || !has_two_counts) {
        // py-spy gives a count alone for samples without any frame.
        let stack = Some(stack.trim()).filter(|stack| stack.contains(|letter| letter != ';'));
        let stack = stack.unwrap_or("<unknown>");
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
        recording.samples.add(&frames, (count / per_sample).round() as u64);
    }
    Ok(recording)
}

fn stack_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().map(str::trim_end).enumerate();
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with("# "))
}

/// A name may end in a number, but then hardly on every line. The last line may be cut short.
fn has_two_counts(text: &str) -> bool {
    let has_two = |line| split_count(line).and_then(|(rest, _)| split_count(rest)).is_some();
    let whole_lines = text.rsplit_once('\n').map_or(text, |(whole, _)| whole);
    let seen = if stack_lines(whole_lines).nth(1).is_some() { whole_lines } else { text };
    stack_lines(seen).all(|(_, line)| has_two(line))
}

fn split_count(line: &str) -> Option<(&str, f64)> {
    let (rest, count) = line.trim_end().rsplit_once([' ', '\t'])?;
    let is_number = count.starts_with(|first: char| first.is_ascii_digit() || first == '.');
    Some((rest, count.parse().ok().filter(|_| is_number)?))
}
