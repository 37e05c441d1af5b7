//! A program behaves under the portable sampler as it does alone.

use crate::support::*;

const RUN: &str = "soprof run --sampler portable --frequency 2000";
/// Waits until the process `$1` is in a state that matches `$2`.
const AWAIT: &str = "await() { for i in $(seq 400); do
    grep -q \"^State:.$2\" /proc/$1/status && return; sleep 0.05; done; return 1; }";

fn check_blocking_calls(seconds: u32) {
    let dir = Dir::new().with_ordinary_user();
    dir.sh("cc -O2 -pthread $T/blocking.c -o blocking");
    for clock in ["", "--wall"] {
        assert_eq!(
            dir.sh(&format!("./ordinary timeout 60 {RUN} {clock} -- ./blocking {seconds}")),
            ""
        );
        assert!(dir.report("").total("repeat") > 100.0);
    }
}

#[test]
fn no_blocking_call_returns_early() {
    check_blocking_calls(2);
}

#[test]
#[ignore = "takes 20 s"]
fn no_blocking_call_returns_early_in_ten_seconds() {
    check_blocking_calls(10);
}

#[test]
fn handlers_timers_masks_and_children_work() {
    let dir = Dir::new();
    dir.cc(scenes::SIGNALS, "");
    let run = dir.run(&format!("{RUN} -- ./a.out"));
    assert_eq!((run.out.as_str(), run.status), ("1 100 0 100 1 1 7", 128 + 34));
}

#[test]
fn a_handler_still_cuts_a_call_short() {
    let dir = Dir::new();
    dir.cc(scenes::INTERRUPTIONS, "");
    assert_eq!(dir.sh(&format!("{RUN} -- ./a.out")), "");
}

#[test]
fn descriptors_signal_state_and_limits_are_as_they_are_alone() {
    let dir = Dir::new();
    let show = "sh -c 'ls /proc/self/fd; grep ^Sig[BIC] /proc/self/status; ulimit -n; env'";
    let start = "ulimit -Sn 500; env --ignore-signal=CHLD --block-signal=USR1";
    assert_eq!(dir.sh(&format!("{start} {RUN} -- {show}")), dir.sh(&format!("{start} {show}")));
    assert_eq!(dir.run(&format!("{start} {RUN} -- sh -c 'exit 5'")).status, 5);
}

#[test]
fn job_control_stops_and_continues_both() {
    let dir = Dir::new();
    let source = r#"#include <sys/wait.h>
        int main(int argc, char **argv) {
          int job = fork(), status;
          if (!job) setpgid(0, 0), execvp(argv[1], argv + 1);
          while (access("ready", F_OK)) usleep(10000);
          kill(-job, SIGTSTP);
          waitpid(job, &status, WUNTRACED);
          printf("%d %d", WSTOPSIG(status) == SIGTSTP, access("tidied", F_OK));
          kill(-job, SIGCONT);
          waitpid(job, &status, 0);
          printf(" %d", WEXITSTATUS(status));
        }"#;
    dir.cc(source, "-o shell");
    let source = r#"int main() {
          sigset_t stop; sigemptyset(&stop); sigaddset(&stop, SIGTSTP); int number;
          sigprocmask(SIG_BLOCK, &stop, 0); creat("ready", 0600); sigwait(&stop, &number);
          usleep(200000); creat("tidied", 0600);
          sigprocmask(SIG_UNBLOCK, &stop, 0); raise(SIGTSTP); return 4;
        }"#;
    dir.cc(source, "-o editor");
    assert_eq!(dir.sh(&format!("timeout 60 ./shell {RUN} -- ./editor")), "1 0 4");
}

#[test]
fn the_program_runs_on_when_soprof_is_killed() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "-pthread $T/host.c -ldl");
    for round in 0..10 {
        let kill = format!("(sleep 0.0{round}; kill -KILL $PPID) &");
        let script =
            format!("{RUN} -- sh -c '{kill} ./prog 0.2 threads; echo done' | timeout 60 cat");
        assert_eq!(dir.sh(&script), "done\n");
    }
}

#[test]
fn a_process_that_outlives_the_command_is_set_free() {
    let dir = Dir::new();
    let said = dir.ok(&format!(
        "{AWAIT}; left=$({RUN} -- sh -c 'sleep 60 >&- 2>&- & echo $!')
         await $left S; grep TracerPid /proc/$left/status; kill $left"
    ));
    assert_eq!(said.out, "TracerPid:\t0\n");
    has(&said.err, &["left processes running"]);
}

#[test]
fn a_thread_may_execute_a_program_after_the_first_has_ended() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    let source = r#"APART void *other(void *_) {
          unsigned x = 1; SPIN(300000000, x) execl("./prog", "prog", "0.3", NULL); }
        int main() { pthread_t t; pthread_create(&t, 0, other, 0); pthread_exit(0); }"#;
    dir.cc(source, "");
    assert!(!dir.ok(&format!("{RUN} -- ./a.out")).err.contains("left processes"));
    let report = dir.report("");
    near(report.seconds("other"), 0.3, 0.08);
    near(report.seconds("run"), 0.3, 0.08);
}

#[test]
#[ignore = "needs AddressSanitizer"]
fn the_failure_of_leak_sanitizer_is_explained() {
    let dir = Dir::new();
    dir.cc("int main() { unsigned x = 1; SPIN(100000000, x) }", "-fsanitize=address");
    for run in [&format!("{RUN} --no-count"), RUN, "soprof run"] {
        let said = dir.run(&format!("{run} -- ./a.out")).err;
        assert_eq!(said.matches("ASAN_OPTIONS=detect_leaks=0").count(), 1, "{said}");
    }
    dir.sh("ASAN_OPTIONS=detect_leaks=0 soprof run --library a.out -- ./a.out");
    assert_eq!(dir.report("").calls("main"), Some(1));
}
