//! Counted instructions in the views, the exports and the gate.

use crate::support::*;

const LIBRARY: &str = r#"#include <stdlib.h>
static volatile long sink;
static inline __attribute__((always_inline)) void bump(long by) {
  sink += by;
}
__attribute__((noipa)) static void leaf(int turns) {
  for (int i = 0; i < turns; i++) {
    bump(i);
    if (sink < 0)
      abort();
  }
}
unsigned run(unsigned long unused) {
  for (int round = 0; round < 100; round++) {
    leaf(1000);
    /* MORE */
  }
  return 0;
}
"#;

/// Records into `name`, with `more` as a line of `run`.
fn record(dir: &Dir, name: &str, more: &str) {
    dir.write("x.c", LIBRARY.replace("/* MORE */", more));
    dir.build("cc -O1 -g x.c", "$T/driver.c");
    dir.sh(&format!("soprof run --instructions -o {name} -- ./prog 0"));
}

fn recorded() -> Dir {
    let dir = Dir::new();
    record(&dir, "soprof.data", "");
    dir
}

#[test]
fn listings_tell_what_never_ran_from_what_has_no_samples() {
    let dir = recorded();
    let listing = dir.sh("soprof annotate --asm --function '^(run|leaf)$'");
    assert!(row(&listing, "leaf(1000);").ends_with(&["100", "100", "15", "leaf(1000);"]));
    assert_eq!(row(&listing, "abort();"), ["0", "10", "abort();"]);
    assert_eq!(row(&listing, "sink;"), ["2", "static", "volatile", "long", "sink;"]);
    let branches = Vec::from_iter(
        dir.executed("libx.so").into_values().filter_map(|at| Some((at.count, at.taken?))),
    );
    assert!(
        [(100_000, 99_900), (100_000, 0), (100, 99)].iter().all(|it| branches.contains(it)),
        "{branches:?}"
    );

    let page = page_data(&dir.sh("soprof --format html"));
    let leaf =
        page["functions"].as_array().unwrap().iter().find(|at| at["name"] == "leaf").unwrap();
    let rows = leaf["listing"]["files"][0]["rows"].as_array().unwrap();
    let executions =
        |line: u32| rows.iter().find(|row| row["line"] == line).unwrap()["executions"].as_u64();
    assert_eq!([2, 4, 10].map(executions), [None, Some(100_000), Some(0)]);
}

#[test]
fn an_inlined_function_has_its_instructions_and_calls() {
    let dir = recorded();
    let (whole, split) = (dir.report(""), dir.report("--inlines --event instructions"));
    assert_eq!(split.instructions("bump") + split.instructions("leaf"), whole.instructions("leaf"));
    assert_eq!((split.instructions("bump"), split.calls("bump")), (300_000, Some(100_000)));
    assert_eq!(split.total("leaf"), whole.instructions("leaf") as f64);
}

#[test]
fn every_view_can_rank_by_instructions() {
    let dir = recorded();
    let (by_time, by_count) = (dir.report("--line"), dir.report("--line --event instructions"));
    assert_eq!(by_count.samples(), by_time.all_instructions());
    assert_eq!(by_count.table("self_samples"), by_time.table("instructions"));
    assert_eq!(
        (&by_count.0["clock"], &by_count.0["inclusive"]),
        (&"instructions".into(), &"estimated".into())
    );
    assert_eq!(
        by_count.total("run") as u64,
        by_time.instructions("run") + by_time.instructions("leaf")
    );
    for format in [
        "text",
        "sprof",
        "csv",
        "dot",
        "folded",
        "flamegraph",
        "callgrind",
        "html",
        "summary",
        "tree",
        "callers",
    ] {
        let run = dir.ok(&format!("soprof --event instructions --format {format}"));
        has(&run.out, &["leaf"]);
        if !["sprof", "csv"].contains(&format) {
            has(&(run.out + &run.err), &["estimated"]);
        }
    }
    let stacks = dir.sh("soprof --event instructions -o x.pb.gz; soprof --format folded x.pb.gz");
    assert_eq!(folded(&stacks).iter().map(|stack| stack.1).sum::<u64>(), by_count.samples());
    let column = dir.sh("soprof --line --format csv | tail -n +2 | cut -d, -f16");
    assert_eq!(
        column.lines().filter_map(|cell| cell.parse::<u64>().ok()).sum::<u64>(),
        by_count.samples()
    );
    assert_eq!(dir.report("--event instructions --focus ^leaf$").table("self_samples").len(), 1);

    dir.sh("soprof --line -o time.json; soprof --line --event instructions -o count.json");
    for (inputs, times) in [
        ("time.json", 1),
        ("count.json", 1),
        ("time.json time.json", 2),
        ("count.json count.json", 2),
        ("soprof.data soprof.data", 2),
    ] {
        let report = dir.report(&format!("--line --event instructions {inputs}"));
        assert_eq!(report.own("leaf"), times * by_count.own("leaf"), "{inputs}");
        assert_eq!(report.executions("x.c")[&4], times * 100_000, "{inputs}");
        assert_eq!(
            report.function("leaf")["lines"][0]["line"],
            by_count.function("leaf")["lines"][0]["line"]
        );
    }
}

#[test]
fn what_was_not_counted_is_refused() {
    let dir = recorded();
    dir.sh("soprof run -o calls -- ./prog 0");
    dir.fails(
        "soprof --event instructions calls",
        &["calls: no instructions", "run --instructions"],
    );
    dir.fails("soprof --event cycles", &["cpu and instructions"]);
    dir.fails("soprof --event instructions --thread prog", &["for the whole run only"]);
    dir.fails("soprof soprof.data calls", &["only one of them has its instructions counted"]);
    dir.fails(
        "soprof diff --fail-above-instructions 1 soprof.data calls",
        &["no counted instructions"],
    );
    dir.fails("soprof -o soprof.data/instructions.gz", &["never overwrites"]);
    dir.fails(
        "echo 1 block 0:zz 4 | gzip >soprof.data/instructions.gz; soprof",
        &["instructions.gz", "line 1"],
    );
}

#[test]
#[ignore = "needs valgrind"]
fn callgrind_annotate_reads_them_as_ir() {
    let dir = recorded();
    let report = dir.report("");
    let (own, total) =
        (report.instructions("run"), report.instructions("run") + report.instructions("leaf"));
    for event in ["", "--event instructions"] {
        dir.sh(&format!("soprof {event} -o callgrind.out"));
        for (inclusive, expected) in [("no", own), ("yes", total)] {
            let text = dir.sh(&format!("callgrind_annotate --show=Ir --sort=Ir --threshold=100 --auto=no --inclusive={inclusive} callgrind.out | tr -d ,"));
            assert_eq!(row(&text, "PROGRAM TOTALS")[0], report.all_instructions().to_string());
            assert_eq!(
                text.lines()
                    .find(|line| line.contains("x.c:run ["))
                    .unwrap()
                    .split_whitespace()
                    .next(),
                Some(&*expected.to_string())
            );
        }
    }
}

#[test]
fn ten_runs_give_one_number_and_half_a_percent_fails_the_gate() {
    let dir = Dir::new();
    record(&dir, "old", "");
    for _ in 0..10 {
        dir.sh("soprof run --instructions -o same -- ./prog 0");
        let run = dir.ok("soprof diff --fail-above-instructions 0 old same");
        has(&run.out, &["(+0, +0.000%)"]);
    }
    record(&dir, "new", "for (int i = 0; i < 8; i++)\n sink += i;");
    dir.sh("soprof --line old -o old.json; soprof diff --fail-above-instructions 0.7 old new");
    for old in ["old", "old.json"] {
        let gate = dir.run(&format!("soprof diff --fail-above-instructions 0.2 {old} new"));
        assert_eq!(gate.status, 3);
        has(&gate.err, &["more than 0.2%, in run (+", " at x.c:16", "x.c:17"]);
        assert!(!gate.err.contains("calls-out") && !gate.err.contains("leaf"), "{}", gate.err);
    }
    let diff: serde_json::Value =
        serde_json::from_str(&dir.sh("soprof diff --format json old new")).unwrap();
    let [old, new] = ["old", "new"].map(|side| diff["instructions"][side].as_f64().unwrap());
    near(100.0 * (new - old) / old, 0.5, 0.1);
    has(
        &dir.sh("soprof diff --format html --event instructions old new"),
        &["Old instructions", "x.c:17"],
    );
    dir.sh("soprof diff --fail-above-instructions 0 --focus ^leaf$ old new");
}

#[test]
fn a_diff_warns_of_work_that_has_left_the_counted_code() {
    let dir = Dir::new();
    record(&dir, "old", "");
    record(&dir, "new", "for (int i = 0; i < 100000; i++) sink += rand() & 1;");
    let run = dir.ok("soprof diff old new");
    has(&run.err, &["(calls-out)", "grew from 1 to 10000001, in run"]);
    let gate = dir.ok("soprof diff --fail-above-instructions 0 new new");
    has(&gate.err, &["The instruction gate passed, but it covers only"]);
    let counts = &dir.report("new").0["instructions"];
    let [covered, uncovered] =
        ["covered_samples", "uncovered_samples"].map(|name| counts[name].as_f64().unwrap());
    assert!(uncovered > covered);
    has(&run.out, &[&format!("{:.0}% of the new", 100.0 * covered / (covered + uncovered))]);
}
