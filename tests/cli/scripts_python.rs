//! Python's frames, against what is planted in the script and against py-spy.

use crate::support::scripts::*;
use crate::support::*;

const CALLBACK: &str = "py::<module>;py::calls_back;through_c;py::called_back;burn;kernel";

fn check(dir: &Dir, run: &str, python: &str) {
    dir.sh(&format!("rm -rf out; {run} -o out -- {python} planted.py 2"));
    let report = dir.report("out");
    check_planted_lines(&report, "planted.py");
    assert_eq!(report.function("py::größe")["kind"], "script");
    assert_eq!(report.calls("kernel"), (!run.contains("--no-count")).then_some(9), "{run}");
    has(&dir.sh("soprof out --format folded"), &[CALLBACK, "py::<module>;py::numbers;burn"]);
}

#[test]
#[ignore = "needs python3.9 to python3.14 and perf"]
fn each_version_gives_the_planted_shares_by_line_callbacks_in_order_and_imports_by_module() {
    for python in (9..=14).map(|minor| format!("python3.{minor}")) {
        let dir = Dir::with_python(&python);
        for run in ["soprof run", "./without_perf soprof run"] {
            check(&dir, run, &python);
        }
        dir.sh(&format!("mkdir slow; echo 'import spinner; spinner.burn(0.1)' >slow/part.py; soprof run -- {python} -c 'import slow.part'"));
        has(
            &dir.sh("soprof --format folded"),
            &["py::<import slow.part>;py::<module slow.part>;burn;kernel"],
        );
    }
}

#[test]
#[ignore = "needs Debian's Python and root"]
fn so_does_debians_for_an_ordinary_user_and_behind_a_wrapper_script() {
    let dir = Dir::with_python(DEBIAN_PYTHON);
    dir.write("shim", format!("#!/bin/sh\nsleep 0.3 &\ntrue | cat\n{DEBIAN_PYTHON} \"$@\"\nwait"));
    for run in as_ordinary_user() {
        check(&dir, &run, DEBIAN_PYTHON);
        check(&dir, &format!("{run} --no-count"), "sh shim");
    }
}

#[test]
#[ignore = "needs Debian's Python"]
fn a_helper_with_several_callers_is_followed_by_the_costliest() {
    let dir = Dir::new();
    let helper = "def helper(n):\n  return sum(range(n))\ndef main():\n";
    for (calls, has_row) in
        [("  helper(10**7)\n  helper(9 * 10**7)\n", true), ("  helper(10**7)\n", false)]
    {
        dir.write("job.py", format!("{helper}{calls}main()\n"));
        let summary = dir.ok(&format!("soprof run -- {DEBIAN_PYTHON} job.py")).err;
        let mut rows = summary.lines().skip_while(|line| !line.contains("job.py:2 helper"));
        let next = rows.nth(1).unwrap();
        assert_eq!(
            [next.contains("from "), next.ends_with("from job.py:5 main")],
            [has_row; 2],
            "{summary}"
        );
    }
}

#[test]
#[ignore = "needs Debian's libpython"]
fn a_program_that_embeds_python_keeps_its_own_functions() {
    let dir = Dir::with_python(DEBIAN_PYTHON);
    let archive = "-no-pie -l:libpython3.11.a -lm -lz -lexpat";
    for library in ["-lpython3.11", &format!("-rdynamic {archive}")] {
        dir.sh(&format!(
            "cc -O2 -g -DBY_CLOCK -DEMBEDDED -I/usr/include/python3.11 $T/python_extension.c {library} -o host
             PYTHONHOME=/usr soprof run -- ./host planted.py 2"
        ));
        check_planted_lines(&dir.report(""), "planted.py");
        let text = dir.sh("soprof --format folded");
        let is_known = |frame: &&str| CALLBACK.split(';').any(|known| known == *frame);
        let stacks = folded(&text)
            .into_iter()
            .map(|at| Vec::from_iter(at.0.into_iter().filter(is_known)).join(";"));
        assert!(Vec::from_iter(stacks).contains(&CALLBACK.into()), "{text}");
    }
}

#[test]
#[ignore = "needs Debian's Python and perf"]
fn the_time_that_perf_sampled_before_python_started_is_kept() {
    let dir = Dir::with_python(DEBIAN_PYTHON);
    dir.cc("APART void before(void) { unsigned x = 1; SPIN(500000000, x) } int main() { before(); return 0; }", "");
    for options in ["", "--no-count"] {
        let run = dir.ok(&format!(
            "soprof run {options} -- sh -c './a.out; {DEBIAN_PYTHON} planted.py 1; ./a.out'"
        ));
        let report = dir.report("");
        assert_eq!(report.0["sampler"], "portable");
        near(report.seconds("before"), 1.0, 0.1);
        near(report.seconds("kernel"), 1.0, 0.1);
        assert!(!run.err.contains("left processes running"), "{}", run.err);
    }
}

#[test]
#[ignore = "needs Debian's Python and perf"]
fn a_recording_that_kept_perf_can_be_added_to_one_that_did_not() {
    let dir = Dir::with_python(DEBIAN_PYTHON);
    dir.cc("APART void native(void) { unsigned x = 1; SPIN(500000000, x) } int main() { native(); return 0; }", "");
    dir.sh(&format!(
        "soprof run -o a -- ./a.out; soprof run -o b -- {DEBIAN_PYTHON} planted.py 0.5"
    ));
    let seconds = [dir.report("a").seconds("native"), dir.report("b").seconds("kernel")];
    for sum in [dir.report("a b"), dir.report("b a")] {
        near(sum.seconds("native"), seconds[0], 1e-9);
        near(sum.seconds("kernel"), seconds[1], 1e-9);
    }
}

#[test]
#[ignore = "needs python3.11 to python3.14"]
fn a_cancelled_task_is_under_the_code_that_throws_into_it() {
    for python in (11..=14).map(|minor| format!("python3.{minor}")) {
        let dir = Dir::with_python(&python);
        dir.write(
            "job.py",
            "import asyncio, spinner
async def inner():
    try: await asyncio.sleep(9)
    except asyncio.CancelledError: spinner.burn(0.3)
async def middle(): await inner()
async def outer(): await middle()
async def main():
    task = asyncio.create_task(outer())
    await asyncio.sleep(0)
    task.cancel()
    await task
asyncio.run(main())",
        );
        let text = dir.sh(&format!("soprof run -- {python} job.py; soprof --format folded"));
        let stack = folded(&text).into_iter().max_by_key(|stack| stack.1).unwrap().0.join(";");
        has(
            &stack,
            &["py::Handle._run;", "task_step", ";py::outer;py::middle;py::inner;burn;kernel"],
        );
    }
}

/// Samples fall into every step of calls, returns, yields and exceptions, and into code that is freed at once.
#[test]
#[ignore = "needs python3.9 to python3.14"]
fn in_a_storm_of_calls_each_frame_is_one_that_its_caller_calls() {
    let dir = Dir::new();
    dir.write("storm.py", "import time
def a1(x): return a2(x)
def a2(x): return x
def b1(): return max(map(b2, (1, 2)))
def b2(x): return -x
def c1():
    try: sum(c2())
    except KeyError: pass
def c2(): yield 1; c3()
def c3(): raise KeyError
def d1(letter):
    names = {}
    exec(compile(f'def {letter}2(): {letter}3()\\ndef {letter}3(): sum(range(99))', letter, 'exec'), names)
    return names.pop(letter + '2')
def e1(): d1('e')()
def f1(): d1('f')()
end = time.thread_time() + 2
while time.thread_time() < end:
    for _ in range(50): a1(1); b1(); c1()
    e1(); f1()");
    for python in (9..=14).map(|minor| format!("python3.{minor}")) {
        dir.sh(&format!("soprof run --frequency 2000 -- {python} storm.py"));
        let report = dir.report("");
        let is_planted = |name: &&str| name.len() == "py::a1".len() && name.starts_with("py::");
        for callee in report.names().into_iter().filter(is_planted) {
            let expected = match (&callee[4..5], callee[5..].parse::<u8>().unwrap()) {
                ("d", _) => vec!["py::e1".into(), "py::f1".into()],
                (_, 1) => vec!["py::<module>".into()],
                (letter, step) => vec![format!("py::{letter}{}", step - 1)],
            };
            assert!(
                report
                    .callers(callee)
                    .iter()
                    .all(|call| expected.iter().any(|at| Some(&**at) == call.0.split(' ').next())),
                "{python}: {:?} call {callee}",
                report.callers(callee)
            );
        }
        for (name, lines) in [
            ("py::a1", 2..=2),
            ("py::b1", 4..=4),
            ("py::c1", 6..=8),
            ("py::c2", 9..=9),
            ("py::d1", 11..=14),
        ] {
            let totals = report.function(name)["line_totals"].as_array().unwrap();
            assert!(
                totals.iter().all(|at| lines.contains(&at["line"].as_u64().unwrap())),
                "{python} {name}"
            );
        }
        assert!(
            report.list("notes").all(|at| at["kind"] != "unjoined-stacks" || at["minor"] == true),
            "{python}"
        );
    }
}

#[test]
#[ignore = "needs python3.9, python3.13 and perf"]
fn a_running_script_is_read_also_where_its_threads_wait() {
    for python in ["python3.9", "python3.13"] {
        let dir = Dir::with_python(python);
        dir.write(
            "server.py",
            "import os, spinner, threading, time
def rests():
    time.sleep(60)
def works():
    while True: spinner.burn(0.01)
threading.Thread(target=works, daemon=True).start()
open('pid', 'w').write(str(os.getpid()))
rests()",
        );
        dir.sh(&format!(
            "{python} server.py >/dev/null & until [ -s pid ]; do sleep 0.1; done; trap 'kill $(cat pid)' EXIT
             soprof run --pid $(cat pid) --duration 1 -o cpu; soprof run --pid $(cat pid) --duration 1 --wall -o wall"
        ));
        let (cpu, wall) = (dir.report("cpu"), dir.report("wall"));
        assert!(line_totals(&cpu, "server.py")[&5] as f64 > 0.97 * cpu.samples() as f64);
        near(line_totals(&wall, "server.py")[&3] as f64 / wall.samples() as f64, 0.5, 0.05);
    }
}

#[test]
#[ignore = "needs Debian's Python and perf"]
fn scripts_can_be_left_unread_and_a_reason_for_that_is_given_at_the_start() {
    let dir = Dir::with_python(DEBIAN_PYTHON);
    let has_scripts = |report: &Report| report.list("functions").any(|at| at["kind"] == "script");
    dir.sh(&format!("soprof run --no-scripts -- {DEBIAN_PYTHON} planted.py 0.3"));
    let report = dir.report("");
    assert!(!has_scripts(&report) && report.share("_PyEval_EvalFrameDefault") > 0.5);
    assert_eq!(report.0["sampler"], "perf");

    dir.cc(
        "const unsigned long Py_Version = 0x031e00f0; void PyEval_EvalCode(void) {}
            int main() { unsigned x = 1; SPIN(300000000, x) fputs(\"the end\", stderr); }",
        "",
    );
    let late = format!(
        "{DEBIAN_PYTHON} -c 'import spinner, sys; spinner.burn(0.3); sys.stderr.write(\"the end\")'"
    );
    for (command, cause) in [
        ("./a.out", "Python 3.30"),
        ("--sampler portable ./a.out", "Python 3.30"),
        (&format!("--sampler perf {late}"), "--sampler perf"),
    ] {
        let run = dir.ok(&format!("soprof run {command}"));
        has(run.err.split("the end").next().unwrap(), &["native frames only", cause]);
        let report = dir.report("");
        has(report.note("unread-scripts"), &[cause]);
        assert!(!has_scripts(&report));
    }
}

#[test]
#[ignore = "needs python3.12"]
fn an_interpreters_own_libraries_are_counted_and_shown_only_if_they_are_named() {
    let dir = Dir::with_python("python3.12");
    dir.sh("mkdir site-packages; cp spinner.so site-packages");
    dir.write(
        "job.py",
        "import sqlite3, sys\nsys.path.insert(0, sys.argv[1])\nimport spinner\nspinner.burn(0.3)",
    );
    let counted = |options: &str, folder: &str| {
        dir.sh(&format!("soprof run {options} -- python3.12 job.py {folder}"));
        let report = dir.report("");
        let counted = report.list("functions").filter(|at| at["calls"].is_u64());
        let paths = counted.map(|at| {
            report.0["objects"][at["object"].as_u64().unwrap() as usize]["path"].as_str().unwrap()
        });
        let names = std::collections::BTreeSet::from_iter(
            paths.map(|path| path.rsplit('/').next().unwrap().to_owned()),
        );
        (
            Vec::from_iter(names),
            report.callers("burn").iter().any(|call| call.0.starts_with("py::")),
        )
    };
    assert_eq!(counted("", "."), (vec!["spinner.so".into()], true));
    assert_eq!(counted("", "site-packages"), (vec![], true));
    assert_eq!(counted("--library spinner", "site-packages"), (vec!["spinner.so".into()], true));
    assert_eq!(counted("--library python3.12", "."), (vec!["python3.12".into()], false));
}

#[test]
#[ignore = "needs py-spy, and Debian's Python with pandas"]
fn a_pandas_job_agrees_with_py_spy_and_its_first_screen_names_line_library_and_function() {
    let dir = Dir::new().with_ordinary_user();
    dir.write(
        "job.py",
        "import numpy, pandas, sys, time
def repeat(seconds, clock=getattr(time, sys.argv[1])):
    end = clock() + seconds
    while clock() < end: yield
def sort(table):
    for _ in repeat(3): table.sort_values('x')
def add_up():
    for _ in repeat(1): sum(range(10000))
def main():
    sort(pandas.DataFrame({'x': numpy.random.rand(100000)}))
    add_up()
main()",
    );
    let job = format!("env OPENBLAS_NUM_THREADS=1 {DEBIAN_PYTHON} job.py thread_time");
    let summary = dir.ok(&format!("./ordinary soprof run -- {job}")).err;
    for width in [50, 72, 80, 160] {
        let screen = dir.sh(&format!("COLUMNS={width} soprof --format summary"));
        let mut table = screen
            .lines()
            .skip_while(|line| !line.contains("script line"))
            .take_while(|line| !line.is_empty());
        assert!(
            screen.contains("job.py:6") && table.all(|line| line.chars().count() <= width),
            "{screen}"
        );
    }
    let line = summary.lines().find(|line| line.contains("job.py:6 sort")).expect(&summary);
    has(line, &["_multiarray_umath"]);
    assert!(!line.contains("the interpreter"), "{summary}");
    assert!(
        !dir.report("")
            .list("notes")
            .any(|note| note["kind"] == "cut-stacks" && note["minor"] != true)
    );

    // py-spy samples wall time, so its shares are planted on that clock. It can fail to reap a
    // child that has ended, after it has written its file.
    dir.run(&format!("OPENBLAS_NUM_THREADS=1 py-spy record --rate 250 --nolineno --nonblocking --format raw -o spied -- {DEBIAN_PYTHON} job.py monotonic"));
    let (ours, theirs) = (dir.sh("soprof --format folded"), dir.sh("cat spied"));
    let share = |text: &str, prefix: &str, name: &str| {
        let is = |frame: &str, name: &str| {
            frame.split(" (").next().unwrap().strip_prefix(prefix) == Some(name)
        };
        let within = |name| {
            folded(text)
                .iter()
                .filter(|at| at.0.iter().any(|frame| is(frame, name)))
                .map(|at| at.1)
                .sum::<u64>() as f64
        };
        within(name) / within("main")
    };
    for name in ["sort", "add_up", "nargsort"] {
        near(share(&ours, "py::", name), share(&theirs, "", name), 0.1);
    }
}

#[test]
#[ignore = "needs Debian's Python"]
fn a_line_with_a_lambda_has_one_row_in_the_summary() {
    let dir = Dir::new();
    dir.write(
        "job.py",
        "for _ in range(30):\n    sorted(range(200000), key=lambda n: n * n % 1009)\n",
    );
    dir.sh(&format!("soprof run -- {DEBIAN_PYTHON} job.py"));
    let summary = dir.sh("soprof --format summary");
    let rows = Vec::from_iter(summary.lines().filter(|line| line.contains("  job.py:2 ")));
    assert_eq!(rows.len(), 1, "{summary}");
    let share = rows[0].trim_start().split('%').next().unwrap();
    assert!(share.parse::<f64>().unwrap() > 85.0, "{summary}");
}
