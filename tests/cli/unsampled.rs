//! Time that the samples miss is pointed out, with its true cause.

use crate::support::*;

#[test]
#[ignore = "needs perf_event_open"]
fn processes_briefer_than_a_period_are_missed_aloud() {
    let dir = Dir::new();
    dir.cc(
        "int wait(int *);
         int main(void) { unsigned x = 1;
           for (int i = 0; i < 100; i++) if (fork()) wait(0); else { SPIN(3000000, x) _exit(0); } }",
        "-o prog",
    );
    dir.sh("soprof record --stacks --frequency 100 ./prog");
    has(dir.report("").note("unsampled-time"), &["ended", "--frequency 1000 -- ./prog`"]);
}

#[test]
#[ignore = "needs root, to become another user, and perf_event_open"]
fn so_is_a_program_that_may_not_be_read() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    dir.open_to_all();
    dir.sh(&format!("chmod 711 prog; {AS_NOBODY} ./soprof record --stacks ./prog 0.3"));
    has(dir.report("").note("unsampled-time"), &["execute but not read"]);
}

#[test]
#[ignore = "needs perf_event_open"]
fn so_is_what_came_after_soprof_was_killed() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    let run = dir.run(
        "soprof record --stacks sh -c './prog 0.2; until test -e soprof.data/stacks.gz; do sleep \
         0.05; done; kill -KILL $PPID'",
    );
    assert_ne!(run.status, 0);
    has(dir.report("").note("unsampled-time"), &["killed"]);
}

#[test]
#[ignore = "needs Go and perf_event_open"]
fn code_with_only_debug_frame_has_whole_stacks() {
    let dir = Dir::by_clock("cc -O2 -g -fno-asynchronous-unwind-tables $T/shares.c", "$T/driver.c");
    dir.sh("soprof record --stacks ./prog 0.3");
    assert!(dir.report("").share("main") > 0.95);
    dir.write(
        "main.go",
        "package main\nvar x uint32\n//go:noinline\nfunc spin() { for i := 0; i < 3e8; i++ { x = x*5 + 1 } }\n\
         func main() { spin(); x++ }",
    );
    dir.sh("GOCACHE=$PWD/go go build -o prog main.go; soprof record --stacks ./prog");
    let report = dir.report("");
    assert!(report.total("main.main") >= report.total("main.spin") * 0.95);
}

#[test]
#[ignore = "needs perf_event_open"]
fn code_that_was_moved_to_anonymous_memory_is_said_to_be() {
    let dir = Dir::new();
    dir.cc(
        "void *memcpy(void *, const void *, size_t);
         APART void spin(void) { for (volatile int i = 0; i < 1000000; i++); }
         int main(void) {
           void (*moved)(void) = memcpy(mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANON, -1, 0), spin, 256);
           REPEAT(300000000, 1) moved(); }",
        "-fno-stack-protector -o prog",
    );
    dir.sh("soprof record --stacks ./prog");
    has(dir.report("").note("unknown-code"), &["memory that is no file"]);
}

#[test]
fn a_program_that_takes_the_timer_is_named_as_the_cause() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "-pg $T/driver.c");
    dir.sh("soprof record ./prog 0.3");
    let report = dir.report("");
    assert_eq!((report.notes(), report.calls("work")), (vec!["unsampled-time"], Some(2)));
    has(report.note("unsampled-time"), &["linked with -pg"]);

    dir.cc(
        "unsigned run(unsigned long);
         int main(void) { signal(SIGPROF, SIG_DFL); run(2000000000); }",
        "-lx -o resets",
    );
    let run = dir.run("soprof record ./resets");
    assert_eq!(run.status, 155);
    has(&run.err, &["SIGPROF", "reset"]);
}

#[test]
fn a_second_copy_of_the_library_casts_doubt_on_every_count() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    dir.cc(
        r#"unsigned run(unsigned long);
           int main(void) {
             run(1);
             ((unsigned (*)(unsigned long))dlsym(dlmopen(LM_ID_NEWLM, "./libx.so", RTLD_LAZY), "run"))(1);
           }"#,
        "-lx -o twice",
    );
    dir.sh("soprof record ./twice");
    let report = dir.report("");
    has(report.note("loaded-twice"), &["dlmopen"]);
    assert_eq!(report.function("work")["calls_exact"], false);
}

#[test]
fn what_a_shell_ran_before_it_became_soprof_is_not_the_commands_time() {
    let dir = Dir::by_clock("cc -O2 $T/planted.c", "$T/driver.c");
    dir.sh("./prog 0.6; exec soprof run --no-count -- ./prog 0.2");
    near(dir.report("").0["cpu_seconds"].as_f64().unwrap(), 0.2, 0.15);
}
