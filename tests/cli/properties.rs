//! What must hold for any input. The seeds are fixed, so a failure repeats.

use clap::ValueEnum;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use soprof::{Format, Profile};

use crate::support::plant::{self, Plant};
use crate::support::*;

const FUNCTIONS: usize = 12;

type Graph = (Vec<u16>, Vec<(Option<usize>, usize, u32)>);

fn graphs() -> impl Strategy<Value = Graph> {
    let arc = (prop::option::weighted(0.85, 0..FUNCTIONS), 0..FUNCTIONS, 1..1000u32);
    (
        prop::collection::vec(prop_oneof![Just(0), 0..3000u16], FUNCTIONS),
        prop::collection::vec(arc, 0..30),
    )
}

fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap();
}

/// A folder with blank functions, and a way to save a graph of them.
fn planter(dir: &Dir) -> impl Fn(&Graph, &str) {
    let (first, empty) = (plant::blank_functions(dir, FUNCTIONS), Plant::new(dir, "libx.so"));
    move |(samples, arcs), name| plant::graph(&empty, first, samples, arcs).save(dir, name)
}

fn written(profile: &Profile, format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    soprof::write(profile, format, &mut bytes).unwrap();
    bytes
}

#[test]
fn propagation_conserves_time_on_graphs_with_cycles() {
    let dir = Dir::new();
    let save = planter(&dir);
    check(300, graphs(), |graph| {
        save(&graph, "p");
        let profile = soprof::load([dir.path("libx.so"), dir.path("p")]).unwrap();
        let group = |id: soprof::FunctionId| profile.functions[id.index()].cycle.ok_or(id);
        let entering = || {
            profile.calls.iter().filter(|call| call.caller.map(group) != Some(group(call.callee)))
        };
        // All time ends up with outside callers, or in functions and cycles that nothing calls.
        let roots = profile
            .functions
            .iter()
            .filter(|f| entering().all(|call| group(call.callee) != group(f.id)));
        let outside = entering().filter(|call| call.caller.is_none()).map(|call| call.samples);
        let arrived: f64 = roots.map(|function| function.total_samples).chain(outside).sum();
        near(arrived, graph.0.iter().map(|&samples| f64::from(samples)).sum(), 1e-6);
        for function in &profile.functions {
            let children: f64 = profile
                .calls
                .iter()
                .filter(|call| call.caller == Some(function.id))
                .map(|call| call.samples)
                .sum();
            near(function.total_samples, function.self_samples as f64 + children, 1e-6);
        }
    });
}

#[test]
fn the_order_of_inputs_does_not_matter() {
    let dir = Dir::new();
    let save = planter(&dir);
    check(
        100,
        ([graphs(), graphs(), graphs()], Just(["a", "b", "c"]).prop_shuffle()),
        |(graphs, order)| {
            graphs.iter().zip(["a", "b", "c"]).for_each(|(graph, name)| save(graph, name));
            let [sorted, shuffled] = [["a", "b", "c"], order].map(|names| {
                let profile =
                    soprof::load(names.into_iter().chain(["libx.so"]).map(|name| dir.path(name)))
                        .unwrap();
                written(&profile, Format::Text)
            });
            assert_eq!(sorted, shuffled);
        },
    );
}

/// The samples in each format, counted as its readers would count them.
fn samples_in(dir: &Dir, arguments: &str) -> Vec<u64> {
    let text = |format: &str| dir.sh(&format!("soprof {arguments} --format {format}"));
    let number = |text: &str| text.trim().parse::<f64>().unwrap();
    let flat = |format: &str| {
        let table = text(format);
        let rows = table.lines().skip_while(|line| !line.ends_with("/call  name")).skip(1);
        rows.map(|row| (100.0 * number(row.split_whitespace().nth(2).unwrap())).round() as u64)
            .sum()
    };
    let callgrind = text("callgrind");
    let lines: Vec<_> = callgrind.lines().collect();
    let own_costs =
        lines.windows(2).filter(|pair| pair[1].starts_with("0 ") && !pair[0].starts_with("calls="));
    dir.sh(&format!("soprof {arguments} -o p.pb.gz"));
    let pprof = pprof::Pprof::read(&dir.read("p.pb.gz"));
    let page = page_data(&text("html"));
    vec![
        flat("text -p"),
        flat("sprof -p"),
        text("csv").lines().skip(1).map(|row| number(row.split(',').nth(7).unwrap()) as u64).sum(),
        folded(&text("folded")).iter().map(|stack| stack.1).sum(),
        own_costs.map(|pair| number(&pair[1][2..]) as u64 / 10_000).sum(),
        pprof.samples.iter().map(|sample| sample.values[0]).sum(),
        number(text("flamegraph").split("<title>all (").nth(1).unwrap().split(' ').next().unwrap())
            as u64,
        page["flame"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|flame| flame[1] == 0)
            .map(|flame| flame[3].as_u64().unwrap())
            .sum(),
    ]
}

#[test]
fn samples_are_conserved_through_every_report() {
    let dir = Dir::new();
    let save = planter(&dir);
    let first = dir.symbol("libx.so", "f0").start;
    let stacks = prop::collection::vec(
        (
            1..500u64,
            prop::collection::vec(
                (0..=FUNCTIONS as u64).prop_map(move |n| first + 64 * n + 8),
                1..8,
            ),
        ),
        1..20,
    );
    let options = prop::sample::subsequence(
        vec!["--focus 'f[123]'", "--hide 'f[24680]'", "--top 5", "--library x", "--merge-clones"],
        0..4,
    );
    check(24, (graphs(), stacks, options), |(graph, stacks, options)| {
        save(&graph, "counts");
        dir.write(
            "stacks",
            plant::gperftools(
                8,
                false,
                &stacks,
                &format!("0-100000 r-xp 0 0:0 0 {}\n", dir.path("libx.so").display()),
            ),
        );
        let totals = [
            graph.0.iter().map(|&samples| u64::from(samples)).sum(),
            stacks.iter().map(|stack| stack.0).sum::<u64>(),
        ];
        for (input, total) in ["counts", "stacks"].into_iter().zip(totals) {
            let arguments = format!("libx.so {input} {}", options.join(" "));
            let report = dir.report(&arguments);
            assert_eq!(report.samples(), total);
            assert_eq!(
                samples_in(&dir, &arguments),
                [report.table("self_samples").values().sum::<u64>(); 8],
                "{arguments}"
            );
        }
    });
}

#[test]
fn any_cut_or_changed_byte_gives_a_report_or_an_error() {
    let dir = Dir::new();
    dir.sh("cp -r $S/x86_64 $S/aarch64 $S/ppc64 $S/../fixtures/* .; chmod -R u+w .; gunzip \
            <recording-1-stacks/stacks.gz >plain; mv plain recording-1-stacks/stacks.gz");
    dir.sh("truncate -s 2400 x86_64/libsample.so.profile");
    let maps = format!("0-10000 r-xp 0 0:0 0 {}\n", dir.path("x86_64/libsample.so").display());
    dir.write(
        "cpu.prof",
        plant::gperftools(8, false, &[(3, vec![0x1500, 0x1710]), (1, vec![0x1600])], &maps),
    );
    let library = |machine: &str| {
        [format!("{machine}/libsample.so"), format!("{machine}/libsample.so.profile")].to_vec()
    };
    let cases = [
        ("x86_64/libsample.so", library("x86_64")),
        ("aarch64/libsample.so", library("aarch64")),
        ("ppc64/libsample.so", library("ppc64")),
        ("x86_64/libsample.so.profile", library("x86_64")),
        ("x86_64/gmon.out", vec!["x86_64/main-pg".into(), "x86_64/gmon.out".into()]),
        ("cpu.prof", vec!["cpu.prof".into()]),
        ("report-1.json", vec!["report-1.json".into()]),
        ("report-1-stacks.json", vec!["report-1-stacks.json".into(); 2]),
        ("recording-2-stacks/manifest.json", vec!["recording-2-stacks".into()]),
        ("recording-1-stacks/manifest.json", vec!["recording-1-stacks".into()]),
        ("recording-1-stacks/stacks.gz", vec!["recording-1-stacks".into()]),
    ];
    for (victim, inputs) in cases {
        let original = dir.read(victim);
        let in_use: Vec<_> = (0..original.len())
            .filter(|&at| original[at.saturating_sub(8)..=at].iter().any(|&byte| byte != 0))
            .collect();
        check(
            150,
            (prop::sample::select(in_use), prop::option::weighted(0.85, any::<u8>())),
            |(at, byte)| {
                let mut changed = original.clone();
                match byte {
                    Some(byte) => changed[at] = byte,
                    None => changed.truncate(at),
                }
                dir.write(victim, changed);
                match soprof::load(inputs.iter().map(|input| dir.path(input))) {
                    Err(error) => assert!(!error.advice().is_empty(), "{error}"),
                    Ok(profile) => {
                        Format::value_variants()
                            .iter()
                            .for_each(|&format| _ = written(&profile, format));
                        Report::parse(str::from_utf8(&written(&profile, Format::Json)).unwrap());
                    }
                }
            },
        );
        dir.write(victim, original);
    }
}
