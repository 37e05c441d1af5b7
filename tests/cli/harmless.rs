//! A recorded program's files and streams hold what they would hold without soprof.

use crate::support::*;

const RECORD: &str = "soprof record --library ./libx.so --";

#[test]
fn descriptors_that_the_program_reuses_get_nothing_of_ours() {
    let dir = Dir::with_demo();
    dir.sh(&format!("{RECORD} sh -c 'exec 3>three 4>four; ./prog 0; echo mine >&3'"));
    assert_eq!(dir.sh("cat three four"), "mine\n");
    dir.cc(
        r#"int main(void) {
             for (int fd = 3; fd < 100; fd++) close(fd);
             int fd = open("result", O_WRONLY | O_CREAT, 0644);
             return !dlopen("./libx.so", RTLD_LAZY) || write(fd, "mine", 4) != 4 || fd != 3;
           }"#,
        "-o closer",
    );
    dir.sh(&format!("{RECORD} ./closer"));
    assert_eq!(dir.read("result"), b"mine");
}

#[test]
fn the_program_has_the_descriptors_that_it_has_alone() {
    let dir = Dir::with_demo();
    let script = "sh -c './prog 0; ls /proc/$$/fd'";
    assert_eq!(dir.sh(&format!("{RECORD} {script}")), dir.sh(script));
}

#[test]
fn a_child_that_outlives_the_recording_neither_prints_nor_changes_it() {
    let dir = Dir::with_demo();
    dir.cc(
        r#"void x1(unsigned long);
           int main(void) {
             x1(0);
             if (fork()) return 0;
             while (access("go", F_OK)) usleep(1000);
             for (int i = 0; i < 9; i++) x1(0);
             return system("env true && touch done");
           }"#,
        "-lx -o daemon",
    );
    dir.sh(&format!("{RECORD} ./daemon >out 2>err; : >err; touch go"));
    dir.sh("for i in $(seq 600); do test -e done && exit; sleep 0.1; done; false");
    assert_eq!(dir.sh("cat out err"), "");
    assert_eq!(dir.report("").calls("x1"), Some(1));
}

#[test]
#[ignore = "needs root, to become another user"]
fn a_child_that_changes_user_prints_nothing() {
    let dir = Dir::with_demo();
    dir.open_to_all();
    dir.sh(&format!("{RECORD} sh -c './prog 0; {AS_NOBODY} env true >out 2>&1'"));
    assert_eq!(dir.read("out"), b"");
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn the_audit_module_needs_nothing_and_has_no_plt() {
    let dir = Dir::with_demo();
    let module = dir.sh(&format!("{RECORD} sh -c './prog 0; readelf -Wdr $LD_AUDIT'"));
    has(&module, &["INIT_ARRAY"]);
    assert!(!["NEEDED", "JMPREL", "GLOB_DAT"].iter().any(|word| module.contains(word)), "{module}");
}

#[test]
#[ignore = "needs root, to mount a small disk, and perf_event_open"]
fn a_full_disk_costs_the_copies_and_not_the_data() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    let on_small_disk = |script: &str| {
        format!(
            "mkdir -p disk; unshare -m sh -ec 'mount -t tmpfs -o size=256k none disk; {script}'"
        )
    };
    dir.sh("head -c 1000000 /dev/zero >>libx.so");
    for mode in ["", "--stacks"] {
        let run = dir.ok(&on_small_disk(&format!(
            "soprof record {mode} -o disk/r ./prog 0.3; soprof disk/r --format json"
        )));
        has(&run.err, &["no room for a copy of", "libx.so"]);
        assert_eq!(Report::parse(&run.out).names()[0], "work");
    }
    let fill = "sh -c \"cat /dev/zero >disk/fill; ./prog 0\"";
    let run =
        dir.run(&on_small_disk(&format!("soprof record --library ./libx.so -o disk/r {fill}")));
    has(&run.err, &["disk is full"]);
    assert!(!run.err.contains("never loaded") && !run.err.contains("thread"), "{}", run.err);
}
