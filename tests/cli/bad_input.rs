//! Every failure names the file, the cause and the way out, and loses nothing.

use crate::support::*;

fn sample() -> Dir {
    let dir = Dir::new();
    dir.sh("cp $S/x86_64/libsample.so lib.so; cp $S/x86_64/libsample.so.profile p; chmod u+w *");
    dir
}

#[test]
fn a_missing_profile_comes_with_the_line_that_makes_one() {
    let dir = sample();
    let line = "LD_PROFILE=libsample.so LD_PROFILE_OUTPUT=. ./program";
    dir.fails(
        "LD_PROFILE_OUTPUT=out soprof lib.so",
        &[
            "./libsample.so.profile",
            "out/libsample.so.profile",
            "/var/tmp/libsample.so.profile",
            line,
        ],
    );
    dir.fails("soprof lib.so nowhere/p", &["nowhere/p: no such file", line]);
    dir.fails("soprof", &["soprof.data", "soprof run"]);
    dir.fails("soprof $S/x86_64/main-pg", &["gmon.out", "-pg"]);
    dir.fails("soprof p", &["does not name the library"]);
    dir.sh("cc -O2 -fPIC -fno-plt -shared -nostdlib $T/demo.c -o noplt.so");
    dir.fails("soprof noplt.so", &["no PLT relocations", "soprof run -- "]);
}

#[test]
fn an_empty_cut_or_foreign_profile_is_refused() {
    let dir = sample();
    dir.fails(": >e; soprof lib.so e", &["e: the file is empty"]);
    for length in [2, 6, 40, 1000, 2114, 2130, 2290] {
        dir.fails(&format!("head -c {length} p >cut; soprof lib.so cut"), &["cut: ", "cut short"]);
    }
    dir.fails(
        "soprof $S/aarch64/libsample.so p",
        &["not a profile of", "0x1000-0x2000", "at 0x0-0x"],
    );
    dir.fails("soprof $S/i686/libsample.so p", &["64-bit", "32-bit"]);
    dir.fails("soprof lib.so p $S/x86_64/gmon.out", &["gmon.out: cannot be added to p"]);
    dir.fails("soprof lib.so $S/main.c", &["main.c", "neither an ELF file nor a profile"]);
}

#[test]
fn what_stands_in_for_the_elf_file_is_named_for_what_it_is() {
    let dir = sample();
    dir.fails("echo '#!/bin/sh' >w; soprof w p", &["w: this is a script"]);
    dir.fails(
        "echo 'GROUP ( /lib/libq.so.6 q.a )' >l.so; soprof l.so p",
        &["linker script", "/lib/libq.so.6"],
    );
    dir.fails(
        "cc -c $T/demo.c; soprof demo.o p",
        &["demo.o", "neither a shared library nor a program"],
    );
    for length in [20, 100, 5000, 18_000] {
        dir.fails(
            &format!("head -c {length} lib.so >cut.so; soprof cut.so p"),
            &["cut.so: damaged ELF file"],
        );
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_no_draft() {
    let dir = sample();
    dir.fails("soprof lib.so p >/dev/full", &["standard output", "No space left"]);
    dir.fails("soprof lib.so p -o /dev/full", &["/dev/full", "No space left"]);
    dir.fails("soprof lib.so p -o no/folder", &["no/folder"]);
    dir.fails("echo old >r.html; ulimit -f 1; soprof lib.so p -o r.html", &["r.html", "ulimit -f"]);
    assert_eq!(dir.sh("cat r.html; ls -A"), "old\nlib.so\np\nr.html\n");
}

#[test]
fn an_input_is_never_overwritten() {
    let dir = sample();
    dir.sh("soprof lib.so p -o r.json; cp p libsample.so.profile; ln -s p link");
    for command in [
        "lib.so p -o link",
        "lib.so p -o lib.so",
        "lib.so -o libsample.so.profile",
        "r.json -o r.json",
    ] {
        dir.fails(&format!("soprof {command}"), &["never overwrites"]);
    }
    dir.sh("cmp p $S/x86_64/libsample.so.profile; soprof lib.so p -o r.json");
}

#[test]
fn wrong_usage_has_status_2_and_sprofs_help_flags_work() {
    let dir = sample();
    for arguments in [
        "--nonsense",
        "--format pdf",
        "--focus '('",
        "--top 0",
        "diff a",
        "record",
        "record --frequency 5 true",
    ] {
        assert_eq!(dir.run(&format!("soprof {arguments}")).status, 2, "{arguments}");
    }
    has(&dir.run("soprof run --wall --sampler perf -- true").err, &["Usage: soprof run [OPTIONS]"]);
    has(&dir.run("soprof diff a").err, &["Usage: soprof diff"]);
    for flag in ["'-?'", "--usage", "--help", "-h", "record --help"] {
        has(&dir.sh(&format!("soprof {flag}")), &["Usage: soprof"]);
    }
    has(&dir.sh("soprof -V"), &[env!("CARGO_PKG_VERSION")]);
}

#[test]
fn a_closed_pipe_ends_every_format_quietly() {
    let dir = sample();
    for format in [
        "text",
        "sprof",
        "json",
        "csv",
        "dot",
        "folded",
        "flamegraph",
        "pprof",
        "callgrind",
        "html",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = dir
            .command(&format!("soprof lib.so p --format {format}"))
            .stdout(writer)
            .output()
            .unwrap();
        // Another test's child can hold the reader for a moment, and then the remark is printed.
        let complaint = String::from_utf8_lossy(&output.stderr).contains("error");
        assert_eq!((output.status.code(), complaint), (Some(0), false), "{format}");
    }
}
