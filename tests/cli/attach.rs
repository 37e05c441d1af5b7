//! `soprof run --pid`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use crate::support::*;

/// It ends with its input.
struct Server(Child);

impl Server {
    fn start(dir: &Dir, user: &str) -> Self {
        let mut command = dir.command(&format!("exec {user} ./prog 20"));
        let mut server =
            Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        server.check_answer();
        server
    }

    #[track_caller]
    fn check_answer(&mut self) {
        let mut answer = String::new();
        self.0.stdin.as_mut().unwrap().write_all(b"hello\n").unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
        assert_eq!(answer, "hello\n");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

fn dir() -> Dir {
    Dir::by_clock("cc -O2 $T/planted.c", "-pthread $T/server.c").with_ordinary_user()
}

#[test]
fn a_server_gives_its_hot_function_and_goes_on_answering() {
    let dir = dir();
    let mut server = Server::start(&dir, "./ordinary");
    let run = format!("soprof run --pid {}", server.0.id());
    dir.sh("cc -O2 -fPIC -shared $T/shares.c -o other.so; mv other.so libx.so; rm prog");
    for command in [
        format!("{run} --duration 1"),
        format!("{run} --duration 1 --wall"),
        format!("timeout --preserve-status -s INT 2 {run}"),
    ] {
        dir.sh(&format!("./ordinary {command}"));
        server.check_answer();
        let report = dir.report("--focus ^work$");
        // On a busy machine, the wait for a CPU can fall in the clock that `sixty` reads.
        assert!(report.total("sixty") > report.total("thirty"), "{command}");
        assert_eq!(report.0["command"], serde_json::json!(["./prog", "20"]));
    }
    dir.run(&format!("./ordinary timeout -s KILL 0.5 {run}"));
    server.check_answer();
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
    let twice = "soprof run -o outer --sampler portable -- sh -c 'soprof run --pid $$'";
    dir.fails(twice, &["traces it already"]);
    assert_eq!(dir.run("soprof run --duration 1 -- true").status, 2);
    dir.sh("test ! -e soprof.data");
}

#[test]
#[ignore = "needs root, to become another user"]
fn another_users_process_is_refused() {
    let dir = dir();
    let server = Server::start(&dir, "");
    let command = format!("./ordinary soprof run --pid {}", server.0.id());
    dir.fails(&command, &["its owner is the user root", "as that user"]);
}
