//! Profiles from the real libprofiler, and planted ones for other machines.

use crate::support::*;

const PROFILED: &str = "LD_PRELOAD=libprofiler.so.0 CPUPROFILE=cpu.prof";

fn shares(flags: &str) -> Dir {
    let dir = Dir::new();
    dir.build(&format!("cc -O2 -g {flags} $T/shares.c"), "-pthread $T/host.c -ldl");
    dir
}

#[test]
fn both_word_sizes_and_byte_orders_are_read() {
    let dir = Dir::new();
    for (machine, word_size, big_endian) in
        [("x86_64", 8, false), ("i686", 4, false), ("s390x", 8, true), ("armhf", 4, true)]
    {
        dir.sh(&format!("cp -f $S/{machine}/libsample.so 'lib sample.so'"));
        let [hot, outer] =
            ["hot_static", "smp_outer"].map(|name| dir.symbol("'lib sample.so'", name));
        // A return address just past a function's end still belongs to that function.
        let frames = vec![0x10000 + hot.start, 0x10000 + (outer.end & !1), 0x99];
        let maps = format!(
            "build={}\n00010000-00020000 r-xp 00000000 00:00 0   $build/lib sample.so\n",
            dir.path("").display()
        );
        dir.write(
            "p",
            plant::gperftools(word_size, big_endian, &[(3, frames.clone()), (4, frames)], &maps),
        );
        assert_eq!(
            dir.sh("soprof --format folded p"),
            "<unknown>;smp_outer;hot_static 7\n",
            "{machine}"
        );
    }
}

#[test]
#[ignore = "needs gperftools, lld and mold"]
fn callers_get_their_true_shares_and_main_is_kept() {
    for linker in ["bfd", "lld", "mold"] {
        let dir = shares(&format!("-fuse-ld={linker}"));
        dir.sh(&format!("{PROFILED} ./prog 1.2 plain"));
        let report = dir.report("cpu.prof");
        assert_eq!(
            (&report.0["source"], &report.0["inclusive"]),
            (&"gperftools".into(), &"measured".into())
        );
        near(report.share("cheap"), 0.1, 0.07);
        near(report.share("costly"), 0.9, 0.1);
        assert!(report.share("main") > 0.95 && report.share("main") <= 1.0);
        assert!(
            report.table("calls").is_empty()
                && report.list("calls").all(|call| call["count"].is_null())
        );
        let theirs = dir.sh("google-pprof --text ./prog cpu.prof");
        if linker == "bfd" {
            assert_eq!(row(&theirs, "work")[0], report.own("work").to_string());
        }
        let text = dir.sh("soprof -p ./prog cpu.prof");
        assert!(
            text.starts_with("Time by object:") && row(&text, "work  [libx.so]").len() == 5,
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs gperftools"]
fn a_library_that_is_gone_or_rebuilt_is_not_guessed_at() {
    let dir = shares("");
    dir.sh(&format!(
        "{PROFILED} ./prog 0.3 plain; install -D libx.so root/$(pwd -P)/libx.so; mv libx.so \
         moved.so"
    ));
    let missing = dir.report("cpu.prof");
    assert_eq!(missing.names()[0], "<unknown in libx.so>");
    has(missing.note("missing-object"), &["libx.so (not found)", "--sysroot"]);
    assert_eq!(dir.report("cpu.prof --sysroot root").names()[0], "work");
    assert_eq!(dir.report("cpu.prof root/$(pwd -P)/libx.so").names()[0], "work");
    dir.sh("cc -O1 -fPIC -shared $T/cycle.c -o libx.so");
    has(dir.report("cpu.prof").note("missing-object"), &["another build"]);
}

#[test]
#[ignore = "needs gperftools"]
fn wrappers_forks_signals_and_cuts_are_understood() {
    let dir = shares("");
    dir.sh(&format!("{PROFILED} ./prog 0.2 handler"));
    assert!(dir.report("cpu.prof").share("main") > 0.9);
    has(
        &dir.ok("echo '#!/bin/sh' >wrapper; soprof wrapper cpu.prof").err,
        &["wrapper is a script"],
    );
    dir.sh("head -c 200 cpu.prof >cut");
    has(dir.report("cut").note("truncated"), &["cut short"]);

    dir.sh(&format!(
        "CPUPROFILE_FREQUENCY=1000 {PROFILED} ./prog 0.1 plain; mv cpu.prof fast.prof"
    ));
    has(dir.report("fast.prof").note("high-frequency"), &["1000 Hz"]);
    dir.sh(&format!("{PROFILED} ./prog 0.1 fork"));
    assert!(dir.report("cpu.prof").notes().contains(&"forked-child"));
    dir.fails("soprof fast.prof cpu.prof", &["cpu.prof: cannot be added to fast.prof", "100 Hz"]);
}

#[test]
#[ignore = "needs gperftools"]
fn an_empty_file_points_to_its_siblings_and_they_add_up() {
    let dir = shares("");
    dir.sh(&format!(
        "mkdir out; cd out; {PROFILED} sh -c '../prog 0.2 plain; ../prog 0.6 plain; exit'"
    ));
    dir.fails("soprof out/cpu.prof", &["empty", "killed", "LD_PRELOAD", "out/cpu.prof_", "/prog)"]);
    let report = dir.report("out --per-process");
    let spread = &report.function("work")["per_process"];
    assert_eq!(
        spread["min"].as_u64().unwrap() + spread["max"].as_u64().unwrap(),
        report.own("work")
    );
    assert!(spread["max"].as_u64() > spread["min"].as_u64());
}

#[test]
fn the_program_need_not_be_mapped_lowest_and_no_name_is_empty() {
    let dir = Dir::new();
    let maps = "00010000-00020000 r-xp 00000000 00:00 1 /no/libstdc++.so.6\n\
                00020000-00030000 r-xp 00000000 00:00 0 \n\
                00030000-00040000 r-xp 00000000 00:00 2 /no/solver\n";
    dir.write("p", plant::gperftools(8, false, &[(300, vec![0x20010, 0x10010, 0x30010])], maps));
    let report = dir.report("p");
    assert_eq!(report.0["objects"][0]["path"], "/no/solver");
    assert!(report.list("objects").all(|object| object["path"] != ""));
    has(report.note("unknown-code"), &["100%", "closed"]);
}

#[test]
fn an_empty_file_beside_a_script_is_explained_by_its_siblings() {
    let dir = Dir::new();
    let maps = "00010000-00020000 r-xp 00000000 00:00 1 /no/R\n";
    dir.write("sample.log_12", plant::gperftools(8, false, &[], maps));
    dir.sh("echo '#!/bin/sh' >R; touch sample.log");
    dir.fails(
        "soprof ./R sample.log",
        &["sample.log", "empty", "sample.log_12 (0 samples in /no/R)"],
    );
}
