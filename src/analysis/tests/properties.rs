//! What must hold for any evidence and any options. The seed is fixed, so a failure repeats.

use std::collections::BTreeSet;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::{Sketch, calls, figures, folded, options};
use crate::analysis::{Merger, Options, aggregate, analyse_saved, name, project, select};
use crate::model::{
    Arc, CountSet, Counting, Frame, FunctionKind, Profile, RecordedObject, Recording, Scope, Source,
};

const SYMBOLS: &[&str] = &["a", "a.cold", "b", "c", "d.isra.0", "E", "E.part.0", "F", "G"];
const FLAGS: &[&str] =
    &["--merge-clones", "--library x", "--focus b|F", "--hide c|E", "--top 3", "--per-process"];

type Stacks = Vec<(String, u64)>;
type Counts = (Vec<(&'static str, u64)>, Vec<(&'static str, &'static str, u64)>);

fn stacks() -> impl Strategy<Value = Stacks> {
    vec((vec(select(SYMBOLS), 1..8).prop_map(|frames| frames.join(";")), 1..500u64), 1..16)
}

fn counts() -> impl Strategy<Value = Counts> {
    let caller = prop_oneof![1 => Just(""), 6 => select(SYMBOLS)];
    (vec((select(SYMBOLS), 1..500u64), 0..8), vec((caller, select(SYMBOLS), 1..99u64), 0..16))
}

fn flags() -> impl Strategy<Value = String> {
    subsequence(FLAGS, 0..=FLAGS.len()).prop_map(|flags| flags.join(" "))
}

fn sketch(stacks: &[(String, u64)]) -> Sketch {
    Sketch::of_stacks(&stacks.iter().map(|(stack, weight)| (&**stack, *weight)).collect::<Vec<_>>())
}

/// Stacks as objects' names with addresses, and arcs into the first object.
type Raw = (Vec<(Vec<(&'static str, u64)>, u64)>, Vec<(u64, u64)>);

fn raw() -> impl Strategy<Value = Raw> {
    let frame = (select(&["x", "y", "z"][..]), 0..3u64);
    (vec((vec(frame, 1..4), 1..99u64), 1..6), vec((0..4u64, 1..99u64), 0..4))
}

fn recording((stacks, arcs): &Raw) -> Recording {
    let mut recording = Recording::of_stacks(Source::Stacks, 0.001, Scope::Everything);
    for (frames, weight) in stacks {
        let frame = |&(name, address): &(&str, u64)| {
            recording.objects.push(RecordedObject::named(name));
            Frame::Native { object: recording.objects.len() as u32 - 1, address }
        };
        let frames: Vec<_> = frames.iter().map(frame).collect();
        recording.samples.add(&frames, *weight);
    }
    let arcs = arcs.iter().map(|&(to, count)| Arc { from: None, to, count }).collect();
    recording.counts.push(CountSet { object: 0, counting: Counting::Plt { block: 32 }, arcs });
    recording
}

fn merged(recordings: impl IntoIterator<Item = Recording>) -> Recording {
    let mut merger = Merger::new(Options::default().detail());
    for recording in recordings {
        merger.add(Path::new("input"), recording).unwrap();
    }
    merger.finish().unwrap()
}

/// Every sample and every call, one by one and with its objects by name.
fn content(recording: &Recording) -> Vec<String> {
    let path = |object: u32| &recording.objects[object as usize].path;
    let mut all = Vec::new();
    for sample in &recording.samples.list {
        let frames = recording.samples.stacks.frames(sample.stack).map(|frame| match frame {
            Frame::Native { object, address } => format!("{:?}{address}", path(object)),
            Frame::Range { .. } | Frame::Named(_) => unreachable!(),
        });
        all.extend(std::iter::repeat_n(frames.collect(), sample.weight as usize));
    }
    for set in &recording.counts {
        for arc in &set.arcs {
            let call = format!("call {:?}{}", path(set.object), arc.to);
            all.extend(std::iter::repeat_n(call, arc.count as usize));
        }
    }
    all.sort();
    all
}

fn neighbours(profile: &Profile) -> BTreeSet<(&str, &str)> {
    let name = |id: crate::FunctionId| profile.functions[id].name.as_str();
    let pairs = profile.stacks.iter().flat_map(|stack| stack.frames.windows(2));
    pairs.map(|pair| (name(pair[1]), name(pair[0]))).chain(calls(profile).into_keys()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn each_phase_accounts_for_every_sample(stacks in stacks(), counts in counts(), flags in flags()) {
        for Sketch(evidence) in [sketch(&stacks), Sketch::of_counts(&counts.0, &counts.1)] {
            let (all, options) = (evidence.header.total_samples, options(&flags));
            let named = name::name(evidence, &options);
            prop_assert_eq!(named.0.samples.total(), all);

            let selected = select::select(named, &options.narrowing).unwrap();
            let kept = selected.evidence.samples.total();
            prop_assert!(kept == all || kept < all && options.narrowing.selects_samples());

            let aggregated = aggregate::aggregate(selected, &options);
            prop_assert_eq!(aggregated.own.iter().sum::<u64>(), kept);

            let profile = project::project(aggregated, &[], &options);
            let shown: u64 = profile.functions.iter().map(|f| f.self_samples).sum();
            prop_assert_eq!(shown + profile.omitted_samples, all);
            let in_stacks = folded(&profile).into_iter().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
            prop_assert_eq!(in_stacks.sum::<u64>(), shown);
            if options.per_process {
                let by_top: u64 = profile.objects.iter().filter_map(|at| at.omitted_samples).sum();
                prop_assert_eq!(profile.processes[0].samples, shown + by_top);
            }
        }
    }

    #[test]
    fn hiding_drops_only_the_stacks_that_are_wholly_hidden(stacks in stacks()) {
        let hidden = stacks.iter().filter(|(stack, _)| stack.split(';').all(|name| name.starts_with(['a', 'E'])));
        let profile = sketch(&stacks).report(&options("--hide ^a --hide ^E"));
        prop_assert_eq!(profile.omitted_samples, hidden.map(|(_, weight)| weight).sum::<u64>());
    }

    #[test]
    fn no_option_but_hide_makes_new_neighbours(stacks in stacks(), flags in flags()) {
        let flags = flags.replace("--hide", "").replace("--merge-clones", "");
        let (whole, narrowed) = (sketch(&stacks).report(&options("")), sketch(&stacks).report(&options(&flags)));
        for (caller, callee) in neighbours(&narrowed) {
            let is_marked = caller.is_empty() || [caller, callee].contains(&"<omitted>");
            prop_assert!(is_marked || neighbours(&whole).contains(&(caller, callee)));
        }
    }

    #[test]
    fn a_callee_s_callers_add_up_to_it(stacks in stacks(), counts in counts(), flags in flags()) {
        let rooted: Vec<_> = stacks.iter().map(|(stack, weight)| (format!("root;{stack}"), *weight)).collect();
        let measured = sketch(&rooted).report(&options(&flags));
        let flags = flags.replace("--focus", "").replace("--top", "");
        let estimated = Sketch::of_counts(&counts.0, &counts.1).report(&options(&flags));
        for profile in [measured, estimated] {
            // With --top, a stack can start at a row because what called it is not shown.
            let is_root_shown = profile.stacks.is_empty() || figures(&profile).contains_key("root");
            for function in profile.functions.iter().filter(|f| f.cycle.is_none() && f.kind != FunctionKind::Omitted) {
                let calls = || profile.calls.iter().filter(|call| call.callee == function.id && !call.is_recursive());
                if is_root_shown && calls().any(|call| call.weight > 0.0) {
                    let charged: f64 = calls().map(|call| call.samples).sum();
                    prop_assert!((charged - function.total_samples).abs() < 1e-6, "{}", function.name);
                }
            }
        }
    }

    #[test]
    fn merging_recordings_is_associative_and_loses_nothing([a, b, c] in [raw(), raw(), raw()]) {
        let [a, b, c] = [&a, &b, &c].map(recording);
        let mut parts: Vec<_> = [&a, &b, &c].into_iter().flat_map(content).collect();
        parts.sort();
        let left = merged([merged([a.clone(), b.clone()]), c.clone()]);
        let right = merged([a, merged([b, c])]);
        prop_assert_eq!((content(&left), content(&right)), (parts.clone(), parts));
    }

    #[test]
    fn saved_reports_add_up_to_the_report_on_their_sum(parts in vec(stacks(), 2..4), flags in flags()) {
        let saved = parts.iter().map(|part| ("part".into(), sketch(part).report(&options(""))));
        let added = analyse_saved(saved.collect(), &options(&flags)).unwrap();
        let whole = sketch(&parts.concat()).report(&options(&flags));
        prop_assert_eq!((figures(&added), calls(&added), folded(&added)), (figures(&whole), calls(&whole), folded(&whole)));
    }
}
