//! `soprof run --pid`.

use crate::support::server::Server;
use crate::support::*;

fn dir() -> Dir {
    Dir::by_clock("cc -O2 $T/planted.c", "-pthread $T/server.c").with_ordinary_user()
}

#[test]
fn a_server_gives_its_hot_function_and_goes_on_answering() {
    let dir = dir();
    let mut server = Server::start(&dir, "./ordinary ./prog 20");
    let run = format!("soprof run --pid {}", server.pid());
    dir.sh("cc -O2 -fPIC -shared $T/shares.c -o other.so; mv other.so libx.so; rm prog");
    for command in [
        format!("{run} --duration 1"),
        format!("{run} --duration 1 --wall"),
        format!("timeout --preserve-status -s INT 2 {run}"),
    ] {
        dir.sh(&format!("./ordinary {command}"));
        assert_eq!(server.ask(), "hello");
        let report = dir.report("--focus ^work$");
        // On a busy machine, the wait for a CPU can fall in the clock that `sixty` reads.
        assert!(report.total("sixty") > report.total("thirty"), "{command}");
        assert_eq!(report.0["command"], serde_json::json!(["./prog", "20"]));
    }
    dir.run(&format!("./ordinary timeout -s KILL 0.5 {run}"));
    assert_eq!(server.ask(), "hello");
}

/// Each of its five stages takes as long as the others, and a few times as long as a wake-up.
const STAGES: &str = r#"
    #include <sys/prctl.h>
    #include <sys/socket.h>
    #define STAGE(name) APART void name(unsigned long x) { for (int i = 0; i < 15000; i++) { x = x * x + 1; __asm__ volatile("" : "+r"(x)); } }
    STAGE(stage1) STAGE(stage2) STAGE(stage3) STAGE(stage4) STAGE(stage5)
    int ends[2];
    void *serve(void *unused) {
      for (char c; read(ends[0], &c, 1) == 1 && (stage1(c), stage2(c), stage3(c), stage4(c), stage5(c), write(ends[0], &c, 1));) {}
      return unused;
    }
    int main(void) {
      prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
      socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
      if (!fork())
        for (char c = close(ends[0]); write(ends[1], &c, 1) == 1 && read(ends[1], &c, 1) == 1 || (_exit(0), 0);) {}
      pthread_create(&(pthread_t){0}, NULL, serve, NULL);
      for (char line[80]; fgets(line, sizeof line, stdin); fflush(stdout)) fputs(line, stdout);
    }"#;

#[test]
#[ignore = "needs perf"]
fn the_work_just_after_a_wake_up_gets_its_share() {
    let dir = Dir::new();
    dir.cc(STAGES, "-o prog");
    let server = Server::start(&dir, "./prog");
    for (option, sampler) in [("", "perf"), ("--sampler portable --frequency 1000", "portable")] {
        dir.sh(&format!("soprof run --pid {} --duration 6 {option}", server.pid()));
        let report = dir.report("");
        let others =
            ["stage2", "stage3", "stage4"].map(|name| report.total(name)).iter().sum::<f64>() / 3.0;
        near(report.total("stage1") / others, 1.0, 0.4);
        assert_eq!(report.0["sampler"], sampler);
        assert_eq!(report.notes().contains(&"frequent-wakeups"), sampler == "portable");
    }
}

#[test]
fn recording_ends_with_the_process() {
    let dir = dir();
    dir.sh("./ordinary sh -c './prog 2 80 & sleep 0.2; soprof run --pid $!; wait $!'");
    assert_eq!(dir.report("").names()[0], "sixty");
}

#[test]
fn a_refusal_names_its_cause() {
    let dir = dir();
    dir.fails("soprof run --pid 2147483647", &["no such process"]);
    dir.fails("exec soprof run --pid $$", &["soprof itself"]);
    let twice =
        "soprof run -o outer --sampler portable -- sh -c 'soprof run --sampler portable --pid $$'";
    dir.fails(twice, &["traces it already"]);
    assert_eq!(dir.run("soprof run --duration 1 -- true").status, 2);
    dir.sh("test ! -e soprof.data");
}

#[test]
#[ignore = "needs root, to become another user"]
fn another_users_process_is_refused() {
    let dir = dir();
    let server = Server::start(&dir, "./prog 20");
    let command = format!("./ordinary soprof run --pid {}", server.pid());
    dir.fails(&command, &["its owner has the user ID 0", "as that user"]);
}
