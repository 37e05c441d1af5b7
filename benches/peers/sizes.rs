//! Each reader and each view, at a usual size and at ten times that.

use std::fmt::Write;
use std::fs;

use crate::measure::{make, measure, once, shell, slowdown, verdict};
use crate::{SOPROF, perf_data, tree_inputs};

/// The larger tree is deeper too, so its stacks have 13 times the frames, and fit in no cache.
const MAX_GROWTH: f64 = 20.0;
const FUNCTIONS: [usize; 2] = [5_000, 50_000];
const VIEWS: [&str; 13] = [
    "text",
    "sprof",
    "json",
    "csv",
    "dot",
    "folded",
    "flamegraph",
    "pprof",
    "callgrind",
    "html",
    "summary",
    "tree",
    "callers",
];

pub fn all() {
    FUNCTIONS.into_iter().for_each(make_stacks);
    grow("LD_PROFILE", tree_inputs);
    grow("gmon.out", |functions| {
        let name = format!("pg{functions}");
        let script = format!(
            "cc -pg tree{functions}.c $T/driver.c -o {name}; ./{name}; mv gmon.out {name}.out"
        );
        make(&format!("{name}.out"), &script);
        format!("{name} {name}.out")
    });
    grow("perf.data", |functions| perf_data(functions / 100));
    for kind in ["data", "prof", "pb.gz", "folded", "json"] {
        grow(&format!("stacks.{kind}"), |functions| format!("stacks{functions}.{kind}"));
    }
    for view in VIEWS {
        grow(&format!("--format {view}"), |functions| {
            format!("--format {view} stacks{functions}.data")
        });
    }
    grow("annotate --asm", |functions| format!("annotate --asm stacks{functions}.data"));
    grow("diff", |functions| format!("diff stacks{functions}.data stacks{functions}.json"));
    long_source();
}

/// The same page, with 11 MB of empty comments at the end of its one source file.
fn long_source() {
    shell("mkdir -p long; (cat tree5000.c; yes '/* */' | head -c 11000000) >long/tree5000.c");
    let page = format!("{SOPROF} --format html stacks5000.data");
    let here = shell("pwd -P");
    let [long, short] = measure([&format!("{page} --source-map {here}={here}/long"), &page]);
    slowdown("  html, with a source of 11 MB", &long, &short, Some(1.5));
}

fn grow(name: &str, arguments: impl Fn(usize) -> String) {
    let [small, large] = FUNCTIONS.map(|functions| {
        let command = format!("{SOPROF} {}", arguments(functions));
        let runs = [(); 3].map(|()| once(&command));
        runs.into_iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).expect("a run")
    });
    let [small_text, large_text] = [&small, &large]
        .map(|cost| format!("{:.0} ms {:4.0} MB", 1e3 * cost.seconds, cost.megabytes));
    let (time, memory) = (large.seconds / small.seconds, large.megabytes / small.megabytes);
    let line = format!(
        "{name:34} {small_text:>20} {large_text:>20} {time:7.1}x time {memory:4.1}x memory"
    );
    verdict(&line, &format!("at most {MAX_GROWTH}x"), time.max(memory) <= MAX_GROWTH);
}

/// Four stacks for each function of the tree, in every format that has stacks.
fn make_stacks(functions: usize) {
    tree_inputs(functions);
    let (name, library) = (format!("stacks{functions}"), format!("$PWD/libdebug{functions}.so"));
    make(
        &format!("libdebug{functions}.so"),
        &format!("cc -g -Wl,--build-id -fPIC -shared tree{functions}.c -o {library}"),
    );
    let library = shell(&format!("echo {library}"));
    let mut starts = vec![0; functions];
    for line in shell(&format!("nm {library} | grep ' T f'")).lines() {
        let (address, index) = line.split_once(" T f").expect("a symbol");
        starts[index.parse::<usize>().expect("its number")] =
            u64::from_str_radix(address, 16).expect("its address");
    }
    let (mut text, mut words) = (String::new(), vec![0, 3, 0, 1000, 0]);
    for stack in 0..4 * functions {
        let path = std::iter::successors(Some(stack / 4), |&index| Some(index.checked_sub(1)? / 2));
        let mut frames: Vec<_> = path.map(|index| starts[index] + 20).collect();
        frames[0] += stack as u64 % 4;
        let samples = 1 + stack as u64 % 7;
        let _ = writeln!(
            text,
            "{samples}{}",
            String::from_iter(frames.iter().map(|at| format!(" 0:{at:x}")))
        );
        words.extend([samples, frames.len() as u64].into_iter().chain(frames));
    }
    let id = shell(&format!("readelf -n {library} | sed -n 's/.*Build ID: //p'"));
    let manifest = format!(
        r#"{{"format": "soprof-recording", "version": 1, "mode": "stacks", "data": "stacks.gz",
        "frequency": 1000, "kernel": true, "lost_samples": 0, "cut_samples": 0, "command": ["tree"],
        "cpu": {{"user": 0, "system": 0}}, "objects": [{{"path": "{library}", "build_id": "{id}"}}]}}"#
    );
    let maps = format!("0-10000000 r-xp 0 0:0 0 {library}\n");
    let words = words.into_iter().chain([0, 1, 0]).flat_map(u64::to_le_bytes);
    fs::create_dir_all(format!("{name}.data"))
        .and_then(|()| fs::write(format!("{name}.data/manifest.json"), manifest))
        .and_then(|()| fs::write(format!("{name}.data/stacks"), text))
        .and_then(|()| fs::write(format!("{name}.prof"), Vec::from_iter(words.chain(maps.bytes()))))
        .expect("room for the inputs");
    shell(&format!(
        "gzip -f {name}.data/stacks
         for kind in pb.gz folded json; do {SOPROF} {name}.data -o {name}.$kind; done"
    ));
}
