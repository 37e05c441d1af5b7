//! `soprof record --stacks`.

use crate::support::*;

fn scene(flags: &str, arguments: &str) -> Report {
    let dir = Dir::by_clock(&format!("cc -O2 {flags} $T/shares.c"), "-pthread $T/host.c -ldl");
    dir.sh("cc -O1 -DBY_CLOCK -fPIC -shared $T/cycle.c -o one.so");
    dir.sh("cc -O2 -DBY_CLOCK -fPIC -shared $T/clones.c -o two.so");
    dir.sh(&format!("soprof record --stacks -- sh -c './prog 0.5 {arguments}'"));
    dir.report("")
}

#[test]
#[ignore = "needs perf_event_open"]
fn threads_children_and_handlers_are_followed() {
    for (arguments, caller) in [("threads", "in_thread"), ("fork", "in_child"), ("handler", "main")]
    {
        let report = scene("", arguments);
        assert!(report.share(caller) > 0.9, "{arguments}");
        near(report.total("cheap") / report.total("work"), 0.1, 0.05);
        // The sampling clock also runs while a host keeps a virtual CPU waiting.
        assert!(report.total("work") > 450.0, "{arguments}");
    }
}

#[test]
#[ignore = "needs perf_event_open"]
fn closed_plugins_keep_their_own_samples() {
    let report = scene("", "plugins ./one.so ./two.so");
    assert!(report.share("run (one.so)") > 0.2 && report.share("run (two.so)") > 0.1);
    assert!(
        report.share("run (one.so)") + report.share("run (two.so)") > 0.9
            && report.share("in_plugins") > 0.9
    );
}

#[test]
#[ignore = "needs perf_event_open"]
fn a_stack_that_cannot_be_followed_is_cut_and_counted() {
    let report = scene("", "deep");
    assert!(report.share("work") > 0.9 && report.share("deeply") > 0.9);
    assert!(!report.names().contains(&"main") || report.share("main") < 0.1);
    has(report.note("cut-stacks"), &["outer frames", "deeply"]);
}

#[test]
#[ignore = "needs perf_event_open"]
fn a_rust_library_without_a_plt_is_sampled() {
    let dir = Dir::new();
    dir.sh("rustc -O --edition 2024 --crate-type cdylib $T/cdylib.rs -o libx.so");
    dir.sh("cc -O2 -DBY_CLOCK -fno-plt $T/driver.c -L. -lx -Wl,-rpath,'$ORIGIN' -o prog; soprof record \
            --stacks ./prog; rm libx.so prog");
    let report = dir.report("");
    assert_eq!(report.names()[0], "cdylib::kernel::churn");
    assert!(report.total("run") >= report.total("cdylib::kernel::churn"));
    assert!(report.total("main") >= report.total("run"));
}

fn syscalls(linker: &str) -> Dir {
    Dir::by_clock(&format!("cc -O2 -fuse-ld={linker} $T/syscalls.c"), "$T/demo_main.c")
}

#[track_caller]
fn check_ratio(report: &Report) {
    assert!(report.share("x1") + report.share("x2") >= 0.9);
    near(report.total("x1") / (report.total("x1") + report.total("x2")), 0.25, 0.08);
}

#[test]
#[ignore = "needs root, perf and lld"]
fn kernel_time_is_charged_to_its_stack_and_agrees_with_perf() {
    let dir = syscalls("lld");
    dir.sh("soprof record --stacks ./prog 1");
    let report = dir.report("");
    check_ratio(&report);
    assert!(report.total("getppid") > report.total("<kernel>") * 0.95);

    dir.sh("perf record -o perf.data --no-buildid-cache -e cpu-clock -F 1000 ./prog 1");
    let theirs = dir.sh("perf report -i perf.data --stdio --sort dso | sed 's/ *$//'");
    let share = |object: &str| {
        row(&theirs, object)[0].trim_end_matches('%').parse::<f64>().unwrap() / 100.0
    };
    near(report.own("<kernel>") as f64 / report.samples() as f64, share("[kernel.kallsyms]"), 0.1);
    near(report.own("getppid") as f64 / report.samples() as f64, share("libc.so.6"), 0.1);
}

#[test]
#[ignore = "needs root, to become another user, and perf_event_paranoid 2"]
fn another_user_gets_stacks_and_the_kernels_share() {
    let dir = syscalls("bfd");
    dir.open_to_all();
    dir.sh(&format!("ulimit -l 64; {AS_NOBODY} ./soprof record --stacks ./prog 1"));
    let report = dir.report("");
    check_ratio(&report);
    has(report.note("time-outside"), &["was in the kernel", "perf_event_paranoid"]);
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn where_perf_is_forbidden_the_portable_sampler_steps_in() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c").with_ordinary_user();
    has(&dir.ok("./ordinary soprof record --stacks ./prog").err, &["the portable sampler"]);
    let report = dir.report("");
    assert!(report.0["source"] == "stacks" && report.0["sampler"] == "portable");
    assert!(report.share("work") > 0.9);
}

#[test]
#[ignore = "needs perf_event_open"]
fn samples_that_the_kernel_dropped_are_counted() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    dir.sh(
        "soprof record --stacks sh -c 'kill -STOP $PPID; ./prog 0.8; kill -CONT $PPID; ./prog 0.2'",
    );
    has(dir.report("").note("lost-samples"), &["dropped"]);
}

#[test]
#[ignore = "needs perf_event_open"]
fn an_overwritten_library_and_a_process_left_running_are_noticed() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    dir.sh("for name in shares cycle; do cc -O1 -DBY_CLOCK -fPIC -shared -Wl,--build-id=none $T/$name.c -o \
            $name.so; done");
    let run = dir.ok("soprof record --stacks sh -c 'for name in shares cycle; do cp $name.so \
                      libx.so; ./prog 0.4; sleep 0.3; done; sleep 1 &'");
    has(&run.err, &["left processes running"]);
    let report = dir.report("");
    assert!(report.share("work") > 0.2 && report.share("ping") > 0.1);
}

#[test]
#[ignore = "needs perf_event_open"]
fn the_processes_of_one_recording_are_told_apart() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    dir.sh("soprof record --stacks sh -c './prog 0.2; ./prog 0.6; :'");
    let text = dir.sh("soprof -p --per-process --library x");
    has(&text, &["over 2 processes", "soprof.data:prog["]);
    near(row(&text, "<all functions>")[3].parse().unwrap(), 1.5, 0.15);
}
