//! The counts that the test libraries must have, on any machine.

use std::collections::BTreeMap;

use super::{Dir, Report, hex};

impl Dir {
    /// Makes `libx.so`, with `tiny` and a constructor that calls it.
    pub fn build_tiny(&self) {
        self.write(
            "x.c",
            "int tiny(int x) { return x + 1; }
        __attribute__((constructor)) void start(void) { tiny(0); __asm__(\"\"); }",
        );
        self.sh("cc -O2 -g -fPIC -shared x.c -o libx.so");
    }

    pub fn cc_with_tiny(&self, source: &str, flags: &str) {
        self.cc(&format!("int tiny(int);\n{source}"), flags);
    }

    /// For [`super::scenes::PLUGINS`].
    pub fn build_plugins(&self) {
        self.write(
            "p.c",
            "int tiny(int); void enter(void) { for (int i = 0; i < N; i++) tiny(i); }",
        );
        self.sh("cc -fPIC -shared -DN=10 p.c ./libx.so -o one.so; cc -fPIC -shared -DN=20 p.c ./libx.so -o two.so");
    }
}

/// Of `counted.c`.
#[track_caller]
pub fn check_counts(report: &Report, is_symbolic: bool, context: &str) {
    let from_exercise = [
        ("private", 20),
        ("hidden", 30),
        ("empty", 40),
        ("jumper", 60),
        ("plt_jumper", 70),
        ("pointer_jumper", 80),
        ("branching_jumper", 90),
        ("looping", 100),
        ("with_cold_part", 110),
        ("switching", 120),
        ("picked", 130),
        ("leaps", 160),
    ];
    let check = |callee: &str, callers: &[(&str, u64)]| {
        let (is_exact, calls) =
            (report.function(callee)["calls_exact"] == true, report.calls(callee));
        if !context.contains("-Os") {
            assert!(is_exact, "{callee} with {context}");
            return assert_eq!(report.counted_callers(callee), callers, "{callee} with {context}");
        }
        // Without padding, the smallest functions have no room for a jump.
        let all = Some(callers.iter().filter(|call| call.0 != callee).map(|call| call.1).sum());
        assert!(calls == all || !is_exact && calls <= all, "{callee} with {context}");
        let is_right = |call: &(&str, &str, Option<u64>, f64)| {
            call.1 == "indirect" || call.2.is_none() || callers.iter().any(|real| real.0 == call.0)
        };
        assert!(report.callers(callee).iter().all(is_right), "{callee} with {context}");
    };
    from_exercise.into_iter().for_each(|(callee, calls)| check(callee, &[("exercise", calls)]));
    check("pointed_to", &[("exercise", 50), ("pointer_jumper", 80)]);
    check("jumped_to", &[("branching_jumper", 45), ("jumper", 60)]);
    check("jumped_to_by_plt", &[("plt_jumper", 70)]);
    check("recursive", &[("exercise", 3), ("recursive", 30)]);
    check("rarely", &[("with_cold_part", 11)]);
    check("at_load", &[("constructor", 2), ("destructor", 3)]);
    check(
        "exported",
        &[
            ("by_dlsym", 8),
            ("callback", 140),
            ("exercise", 10),
            ("in_child", 7),
            ("in_coroutine", 6),
            ("in_handler", 5),
            ("in_thread", 4_000_000),
        ],
    );
    assert_eq!(report.calls("compare"), Some(150), "{context}");
    let interposed =
        report.table("calls").into_iter().find(|(name, _)| name.starts_with("interposed"));
    assert_eq!(interposed.map(|(_, calls)| calls), is_symbolic.then_some(45), "{context}");
    let doubts = ["not-counted", "tail-calls"]
        .map(|kind| report.list("notes").any(|note| note["kind"] == kind && note["minor"] != true));
    assert_eq!(doubts, [context.contains("-Os"); 2], "{context}");
}

/// Of `counted.cpp`.
#[track_caller]
pub fn check_cxx_counts(report: &Report, compile: &str) {
    assert_eq!(
        report.counted_callers("Triangle::sides"),
        [("forwards", 30), ("run", 10)],
        "{compile}"
    );
    assert_eq!(report.counted_callers("Square::sides"), [("run", 20)], "{compile}");
    assert_eq!(report.counted_callers("throws"), [("passes", 7)], "{compile}");
    assert_eq!(report.counted_callers("Guard::~Guard"), [("passes", 7), ("waits", 1)], "{compile}");
}

/// Of [`super::scenes::CHILDREN`].
#[track_caller]
pub fn check_children(report: &Report) {
    let rounds = [("after_vfork", 10), ("in_child", 10), ("in_parent", 10), ("in_thread", 20)];
    assert_eq!(
        report.counted_callers("tiny")[..4],
        rounds.map(|(name, times)| (name, times * 50_000))
    );
    assert_eq!(report.function("tiny")["calls_exact"], true);
}

/// Checks the recording against how often each function's first instruction `ran`.
pub fn compare_with_executions(dir: &Dir, library: &str, ran: &BTreeMap<u64, u64>, objdump: &str) {
    let report = dir.report("");
    let path = report
        .list("objects")
        .find_map(|at| at["path"].as_str().filter(|path| path.contains(library)));
    let path = path.unwrap();
    let counted =
        report.list("functions").filter(|f| f["calls"].is_u64() && f["calls_exact"] == true);
    let ours: BTreeMap<_, _> = counted
        .map(|f| {
            (
                f["address"].as_u64().unwrap(),
                f["calls"].as_u64().unwrap() + f["recursive_calls"].as_u64().unwrap(),
            )
        })
        .collect();

    let frames = dir.sh(&format!("readelf --debug-dump=frames {path} | grep -o 'pc=.*'"));
    let ranges = frames.lines().map(|line| line[3..].split_once("..").unwrap());
    let ranges: Vec<_> = ranges.map(|(start, end)| (hex(start), hex(end))).collect();
    let functions: Vec<_> =
        ranges.into_iter().filter(|(start, _)| ran.contains_key(start)).collect();
    let is_jump =
        |line: &str| ["\tj", "\tb\t", "\tb.", "\tcb", "\ttb"].iter().any(|&it| line.contains(it));
    let (mut uncounted, mut looping) = (Vec::new(), Vec::new());
    for &(start, end) in &functions {
        match ours.get(&start) {
            Some(&calls) if calls == ran[&start] => {}
            Some(&calls) => {
                let code = dir.sh(&format!(
                    "{objdump} -d --start-address={start} --stop-address={end} {path}"
                ));
                let loops = code
                    .lines()
                    .any(|line| is_jump(line) && line.contains(&format!(" {start:x} <")));
                assert!(loops && calls < ran[&start], "{start:x}: {calls}, not {}", ran[&start]);
                looping.push(start);
            }
            None => uncounted.push(start),
        }
    }
    println!(
        "{library}: {} ran, looping {looping:x?}, not counted {uncounted:x?}",
        functions.len()
    );
    assert!(ours.keys().all(|start| ran.contains_key(start)));
    assert!(uncounted.len() <= functions.len() / 100, "{uncounted:x?} of {}", functions.len());
}
