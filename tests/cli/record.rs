//! `soprof record` with ld.so's profiler, and the folder that it leaves.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use crate::support::*;

fn host() -> Dir {
    let dir = Dir::new();
    dir.build("cc -O2 -g $T/shares.c", "-pthread $T/host.c -ldl");
    dir
}

/// Starts `script` in a process group of its own, and waits for its first line.
fn start_until_ready(dir: &Dir, script: &str) -> Child {
    let mut command = dir.command(script);
    let mut child =
        command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

#[test]
fn recordings_are_fresh_and_outlive_a_rebuild_and_a_move() {
    let dir = Dir::with_demo();
    for _ in 0..3 {
        has(&dir.ok("soprof record -- ./prog 0.3").err, &["consumeCpu2", "Next: `soprof`"]);
        let report = dir.report("");
        assert_eq!(
            report.table("calls"),
            [("consumeCpu1", 100), ("consumeCpu2", 1000), ("x1", 1), ("x2", 1)].into()
        );
        assert_eq!(report.notes(), [""; 0]);
    }
    assert_eq!(
        dir.sh("ls -A . soprof.data"),
        ".:\nlibx.so\nprog\nsoprof.data\nsoprof.data.old\n\nsoprof.data:\nlibx.so.profile\n\
         manifest.json\nobjects\n"
    );
    let before = dir.report("--line");
    dir.sh("cc -O0 -fPIC -shared $T/cycle.c -o libx.so; mv soprof.data elsewhere");
    assert_eq!(dir.report("--line elsewhere"), before);
}

#[test]
fn a_folder_that_is_no_recording_is_never_touched() {
    let dir = Dir::with_demo();
    dir.sh("mkdir mine; echo '{}' >mine/manifest.json; soprof record -o r ./prog 0; mkdir r.old; \
            touch r.old/keep file");
    for (name, blocker) in [("mine", "mine"), ("file", "file"), ("r", "r.old")] {
        dir.fails(
            &format!("soprof record -o {name} --library ./libx.so touch ran"),
            &[blocker, "not a recording"],
        );
    }
    dir.sh("test -e r.old/keep -a -e mine/manifest.json -a ! -e ran; soprof r");
}

#[test]
fn the_library_may_be_given_in_any_way() {
    let dir = Dir::new();
    dir.sh("mkdir lib; cc -O2 -fPIC -shared -Wl,-soname,libq.so.1 $T/demo.c -o lib/libq.so.1.2; \
            cd lib; ln -s libq.so.1.2 libq.so.1; ln -s libq.so.1 libq.so");
    dir.sh("cc -O2 $T/demo_main.c -Llib -lq -o prog");
    for name in ["q", "libq", "libq.so", "libq.so.1", "lib/libq.so", "$PWD/lib/libq.so.1.2"] {
        dir.sh(&format!("LD_LIBRARY_PATH=lib soprof record --library {name} ./prog 0"));
        assert_eq!(dir.report("").calls("consumeCpu1"), Some(100), "{name}");
    }
    dir.sh("soprof record --library libq.so.1 -- sh -c 'LD_LIBRARY_PATH=lib ./prog 0'");
    assert_eq!(dir.report("").calls("consumeCpu1"), Some(100));
}

#[test]
fn a_plugin_without_a_soname_is_recorded_however_it_is_opened() {
    let dir = host();
    dir.sh("mkdir sub; cc -O1 -fPIC -shared $T/cycle.c -o plugin.so");
    for opened in ["./plugin.so", "$PWD/plugin.so", "sub/../plugin.so"] {
        dir.sh(&format!("soprof record --library plugin.so ./prog 0 plugins {opened}"));
        assert_eq!(dir.report("").calls("recurse"), Some(1), "{opened}");
    }
    let hidden = "sh -c 'n=plugin; ./prog 0 plugins sub/../$n.so'";
    dir.fails(
        &format!("soprof record --library plugin.so {hidden}"),
        &["--loaded-as sub/../plugin.so"],
    );
    dir.sh(&format!("soprof record --library plugin.so --loaded-as sub/../plugin.so {hidden}"));
}

#[test]
fn what_cannot_work_is_refused_before_the_command_runs() {
    let dir = host();
    dir.sh("cc -O2 -fPIC -fno-plt -shared -nostdlib $T/demo.c -o noplt.so; cp prog suid; chmod \
            u+s suid");
    dir.sh("echo 'void _start(void) {}' | cc -xc -static -nostdlib - -o static");
    dir.fails("soprof record --library ./noplt.so touch ran", &["no PLT relocations", "--stacks"]);
    dir.fails("soprof record ./static", &["static program", "--stacks"]);
    dir.fails("soprof record ./suid", &["set-ID", "--stacks"]);
    dir.fails("soprof record touch ran", &["no library of your own", "--library libc.so.6"]);
    dir.fails("soprof record --library nonesuch ./prog", &["nonesuch", "libx.so"]);
    dir.fails("soprof record nonesuch", &["no such command"]);
    dir.fails("soprof record --library x --library c touch ran", &["only one", "--stacks"]);
    dir.sh("test ! -e ran -a ! -e soprof.data");
}

#[test]
fn recording_nothing_fails_says_what_was_loaded_and_keeps_the_last_recording() {
    let dir = host();
    dir.sh("soprof record ./prog 0 plain");
    dir.fails(
        "soprof record --library ./libx.so sh -c 'echo once >>runs'",
        &["never loaded", "libc.so.6 (/"],
    );
    assert_eq!((dir.sh("cat runs"), dir.report("").calls("work")), ("once\n".into(), Some(2)));
}

#[test]
fn the_command_keeps_its_streams_and_its_status() {
    let dir = host();
    let run =
        dir.run("echo in | soprof record --library ./libx.so sh -c './prog 0 plain; cat; exit 7'");
    assert_eq!((run.status, run.out.as_str()), (7, "in\n"));
    let crash = dir.run("soprof record ./prog 0 crash");
    assert_eq!((crash.status, dir.report("").calls("work")), (139, Some(2)));
    has(&crash.err, &["SIGSEGV"]);
    let replaced = dir.run("soprof record ./prog 0 exec");
    assert_eq!(replaced.status, 155);
    has(&replaced.err, &["SIGPROF", "--stacks"]);
}

#[test]
fn the_data_survives_a_signal_to_soprof_or_to_its_group() {
    for (kill, status) in
        [("-s TERM ", Some(143)), ("-s HUP -- -", Some(129)), ("-s KILL -- -", None)]
    {
        let dir = host();
        let mut soprof = start_until_ready(&dir, "exec soprof record ./prog 0 linger");
        dir.sh(&format!("kill {kill}{}", soprof.id()));
        assert_eq!(soprof.wait().unwrap().code(), status);
        assert_eq!(dir.report("").calls("work"), Some(2));
    }
}

#[test]
fn time_that_ld_so_cannot_see_is_pointed_out() {
    let dir = Dir::by_clock("cc -O2 $T/syscalls.c", "$T/demo_main.c");
    has(
        &dir.ok("soprof record ./prog 1").err,
        &["time-outside", "soprof record --stacks -- ./prog 1"],
    );
}

#[test]
fn a_system_library_that_has_changed_is_not_used() {
    let dir = Dir::with_demo();
    dir.sh("soprof record --library c ./prog 0; test ! -e soprof.data/objects");
    assert!(dir.report("").calls("clock_gettime") >= Some(6));
    dir.sh("sed -i 's/\"build_id\": \"/&00/' soprof.data/manifest.json");
    let report = dir.report("");
    assert!(
        report.table("calls").is_empty()
            && report.list("functions").all(|row| row["kind"] == "unknown")
    );
    has(report.note("missing-object"), &["libc.so.6", "build ID has changed"]);
}

#[test]
fn ranks_race_for_the_folder_and_each_job_moves_the_last_one_aside() {
    let dir = Dir::with_demo();
    for job in 1..=4 {
        dir.sh(&format!(
            "for rank in $(seq 0 {}); do SLURM_JOB_ID=7 SLURM_STEP_ID={job} SLURM_PROCID=$rank \
             soprof record ./prog 0 & done; wait",
            7 + job
        ));
        let report = dir.report("");
        assert_eq!(report.calls("x1"), Some(8 + job));
        assert!(!report.notes().contains(&"repeated-runs"));
    }
    assert_eq!(dir.report("soprof.data.old").calls("x1"), Some(11));
    assert_eq!(dir.report("soprof.data/rank-3").calls("x1"), Some(1));
}

#[test]
#[ignore = "needs MPICH and perf_event_open"]
fn a_real_mpi_job_works_in_both_modes() {
    let dir = Dir::by_clock("cc -O2 -g $T/demo.c", "$T/demo_main.c");
    dir.sh("mpicc -O2 -DBY_CLOCK $T/ranks.c -L. -lx -Wl,-rpath,'$ORIGIN' -o ranks");
    for mode in ["", "--stacks"] {
        dir.sh(&format!("mpirun -n 2 soprof record {mode} -- ./ranks"));
        let report = dir.report("--per-process");
        let spread = &report.function("consumeCpu1")["per_process"];
        assert_eq!(spread["worst"], "soprof.data/rank-1");
        near(spread["max"].as_f64().unwrap() / spread["min"].as_f64().unwrap(), 3.0, 1.2);
    }
    assert_eq!(dir.report("soprof.data.old").calls("consumeCpu1"), Some(200));
}

#[test]
#[ignore = "needs Debian's python3-dev, R, sqlite3 and perf_event_open"]
fn both_modes_profile_python_r_and_sqlite() {
    let dir = Dir::new();
    dir.sh("cc -O2 -fPIC -shared $(/usr/bin/python3-config --includes) $T/python_extension.c -o \
            spinner$(/usr/bin/python3-config --extension-suffix)");
    dir.sh("cc -O2 -fPIC -shared $T/r_extension.c -o rext.so");
    dir.write("script.R", "dyn.load('./rext.so'); invisible(.C('spin', 0L))");
    for (library, command, caller) in [
        ("spinner", "/usr/bin/python3 -c 'import spinner; spinner.spin()'", "Py_BytesMain"),
        ("rext.so", "Rscript script.R", "Rf_eval"),
    ] {
        dir.sh(&format!("soprof record --library {library} -- {command}"));
        assert_eq!(
            (dir.report("").names()[0], dir.report("").calls("kernel")),
            ("kernel", Some(10))
        );
        dir.sh(&format!("soprof record --stacks -- {command}"));
        let report = dir.report("--focus ^kernel$");
        assert!(
            report.own("kernel") > 0 && report.total(caller) == report.total("kernel"),
            "{command}"
        );
    }
    dir.sh("soprof record --library sqlite3 /usr/bin/sqlite3 <$T/workload.sql");
    assert!(dir.report("").calls("sqlite3VdbeExec") > Some(0));
    dir.sh("soprof record --stacks /usr/bin/sqlite3 <$T/workload.sql");
    assert!(dir.report("--library sqlite3").share("sqlite3_step") > 0.9);
}

#[test]
fn a_command_that_builds_or_mixes_libraries_gets_no_wrong_name() {
    let dir = host();
    let rebuild = "cc -O1 -fPIC -shared -Wl,--build-id,-soname,libx.so $T/cycle.c -o";
    dir.sh(&format!("mkdir other; {rebuild} other/libx.so"));
    let record = |script: &str| {
        dir.sh(&format!("soprof record --library ./libx.so sh -c '{script}'"));
        dir.report("")
    };
    has(
        record("./prog 0 plain; LD_PRELOAD=other/libx.so ./prog 0 plain").note("stale-profile"),
        &["another build"],
    );
    let rebuilt = record(&format!("{rebuild} libx.so; ./prog 0 plain"));
    assert_eq!(
        (rebuilt.calls("recurse"), rebuilt.notes().contains(&"stale-profile")),
        (Some(1), false)
    );
}

#[test]
fn files_that_the_user_put_in_a_recording_outlive_it() {
    let dir = Dir::with_demo();
    dir.sh("soprof record ./prog 0; echo mine >soprof.data/notes.txt; soprof record ./prog 0");
    has(&dir.ok("soprof record ./prog 0").err, &["soprof.data.kept-1"]);
    assert_eq!(dir.sh("cat soprof.data.kept-1/*"), "mine\n");
}

#[test]
fn a_copied_recording_still_knows_that_the_source_changed() {
    let dir = Dir::new();
    dir.sh("cp $T/demo.c $T/spin.h .");
    dir.build("cc -O2 -g demo.c", "$T/demo_main.c");
    dir.sh("soprof record ./prog 0.2; echo >>demo.c; cp -r soprof.data copy");
    has(&dir.sh("soprof annotate copy"), &["demo.c is newer"]);
    dir.fails("soprof annotate -o demo.c", &["never overwrites"]);
}

#[test]
fn odd_folders_work_and_missing_pieces_are_named() {
    let dir = Dir::with_demo();
    dir.sh("odd=$(printf 'a b\\377'); mkdir \"$odd\"; cp prog libx.so \"$odd\"; soprof record \
            \"./$odd/prog\" 0");
    assert_eq!(dir.report("").calls("x1"), Some(1));
    dir.fails(
        "echo '#!/no/such' >script; chmod +x script; soprof record --library ./libx.so ./script",
        &["interpreter"],
    );
    dir.fails("rm libx.so; soprof record ./prog", &["needs libx.so"]);
}

#[test]
fn a_signal_reaches_the_command_once_however_it_is_sent() {
    let dir = Dir::new();
    dir.write(
        "count.c",
        "#include <signal.h>\n#include <stdio.h>\n#include <unistd.h>\nvolatile int seen;\n\
         void count(int number) { seen++; }\n\
         int main(void) { signal(SIGTERM, count); puts(\"ready\"); fflush(stdout);\n\
         for (int i = 0; i < 6000 && !seen; i++) usleep(10000);\n\
         for (int i = 0; i < 30; i++) usleep(10000); return seen; }",
    );
    dir.sh("cc count.c -o count");
    for target in ["", "-"] {
        let mut soprof = start_until_ready(&dir, "exec soprof record --library c ./count");
        dir.sh(&format!("kill -s TERM -- {target}{}", soprof.id()));
        assert_eq!(soprof.wait().unwrap().code(), Some(1), "to `{target}pid`");
    }
}

#[test]
fn processes_that_share_one_profile_are_said_to() {
    let dir = Dir::with_demo();
    dir.sh("soprof record --library ./libx.so sh -c './prog 0; ./prog 0'");
    has(&dir.ok("soprof --per-process").err, &["does not tell its processes apart", "--stacks"]);
}
