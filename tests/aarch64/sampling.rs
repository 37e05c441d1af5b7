//! Time, and the program's own behaviour. The emulator is slow, so the runs are long.

use crate::machine::*;
use crate::support::*;

fn planted(program: &str) -> Dir {
    let dir = Dir::cross();
    dir.build("cc -O2 -DBY_CLOCK $T/planted.c", &format!("-DBY_CLOCK -pthread {program}"));
    dir
}

/// The share of the samples whose stack has `frames`.
fn share(dir: &Dir, recording: &str, frames: &str) -> f64 {
    let text = dir.sh(&format!("soprof --format folded {recording}"));
    let sum = |wanted: &str| {
        let stacks = folded(&text).into_iter().filter(|stack| stack.0.join(";").contains(wanted));
        stacks.map(|stack| stack.1).sum::<u64>() as f64
    };
    sum(frames) / sum("")
}

#[test]
fn both_samplers_give_the_planted_shares() {
    let dir = planted("$T/rounds.c");
    let run = dir.emulate(
        OLD,
        "soprof run -o perf -- ./prog 8; su user -c 'soprof run -o portable -- ./prog 8'",
    );
    has(&run.err, &["perf_event_paranoid is 3"]);
    for recording in ["perf", "portable"] {
        // The rest is the start of the program, whose length depends on the host.
        let planted = share(&dir, recording, "main;run;");
        assert!(planted > 0.9, "{planted}");
        for (function, expected) in [("sixty", 0.6), ("thirty", 0.3), ("ten", 0.1)] {
            near(share(&dir, recording, &format!("main;run;{function}")) / planted, expected, 0.03);
        }
    }
}

#[test]
fn waiting_is_kept_apart_from_running() {
    let dir = planted("-Drun=run_and_sleep $T/driver.c");
    dir.emulate(OLD, "su user -c 'soprof run --wall -- ./prog 3'");
    near(share(&dir, "", "main;run_and_sleep;compute"), 0.33, 0.05);
    near(share(&dir, "", "main;run_and_sleep;rest;"), 0.66, 0.05);
}

#[test]
fn a_running_process_is_sampled_and_runs_on() {
    // On a busy host each function overruns by milliseconds, which would upset a short round.
    let dir = planted("-DTURNS_A_ROUND=200000000 $T/server.c");
    let attach = "soprof run --pid $! --frequency 250 --duration 12";
    dir.emulate(OLD, &format!("su user -c './prog 20 60 & sleep 1; {attach}; wait $!'"));
    near(share(&dir, "", "work;run;sixty"), 0.6, 0.12);
}

#[test]
fn timing_calls_and_counting_in_a_running_process_are_refused() {
    let script = "soprof run --latency main -- echo ran || echo $?; soprof run --pid 1 --count --library c || echo $?";
    let run = Dir::cross().emulate(OLD, script);
    assert_eq!(run.out, "1\n1\n");
    has(&run.err, &["--latency needs x86-64", "--count needs x86-64"]);
}

#[test]
fn no_blocking_call_returns_early_and_signals_work() {
    let dir = Dir::cross();
    dir.sh("cc -O2 -pthread $T/blocking.c -o blocking");
    dir.cc(scenes::SIGNALS, "-o signals");
    dir.cc(scenes::INTERRUPTIONS, "-o interruptions");
    let run = dir.emulate(
        OLD,
        "run() { su user -c \"soprof run --frequency 2000 $*\"; }
        run -- ./blocking 10; run --wall -- ./blocking 10; run -- ./interruptions
        run -- ./signals || echo ' status' $?",
    );
    assert_eq!(run.out, "1 100 0 100 1 1 7 status 162\n");
}
