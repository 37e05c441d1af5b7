//! pprof profiles and folded stacks, from other tools and from soprof itself.

use crate::support::*;

const STACKS: &str = "$S/../fixtures/recording-1-stacks";

/// Compares each row of `go tool pprof -top`, whose figures are to be `scale` times ours.
#[track_caller]
fn agrees_with_pprof(report: &Report, top: &str, scale: f64) {
    let rows = top.lines().skip_while(|line| !line.contains("flat%")).skip(1);
    let mut compared = 0;
    for row in rows.map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        let [own, total] = [0, 3].map(|at| row[at].trim_end_matches('B').parse::<f64>().unwrap());
        assert_eq!(
            (report.own(row[5]) as f64 * scale, report.total(row[5]) * scale),
            (own, total),
            "{row:?}"
        );
        compared += 1;
    }
    assert!(compared >= 3, "{top}");
}

#[test]
#[ignore = "needs Go"]
fn gos_profiles_have_the_figures_that_pprof_shows() {
    let dir = Dir::new();
    dir.sh("GOCACHE=$PWD/go go build -gcflags=-l -o prog $T/profiled.go; ./prog");
    let top = |options| dir.sh(&format!("go tool pprof -top -noinlines -nodefraction=0 {options}"));
    let cpu = dir.report("cpu.pb.gz");
    agrees_with_pprof(&cpu, &top("-sample_index=samples cpu.pb.gz"), 1.0);
    assert_eq!(cpu.0["seconds_per_sample"], 0.01);
    dir.sh("gunzip -k cpu.pb.gz");
    assert_eq!(cpu, dir.report("cpu.pb"));
    has(&dir.sh("soprof --line cpu.pb"), &["profiled.go:"]);

    let bytes = dir.report("--event alloc_space heap.pb.gz");
    agrees_with_pprof(&bytes, &top("-sample_index=alloc_space -unit=B heap.pb.gz"), 1.0);
    assert_eq!(bytes.0["unit"]["name"], "bytes");
    // Go's collector may start within `hoard`, and take a little more.
    near(bytes.own("main.hoard") as f64 / 65536.0, 100.0, 1.0);
    near(dir.report("--event alloc_objects heap.pb.gz").own("main.hoard") as f64, 120.0, 20.0);
    dir.sh("soprof --event alloc_space heap.pb.gz heap.pb.gz -o doubled.json");
    assert_eq!(
        dir.run("soprof diff --event alloc_space --fail-above 5 heap.pb.gz doubled.json").status,
        3
    );
    has(dir.report("heap.pb.gz").note("other-events"), &["inuse_space", "alloc_objects"]);
}

#[test]
#[ignore = "needs Go and gperftools"]
fn a_profile_without_names_gets_them_from_its_files() {
    let dir = Dir::by_clock("cc -O2 -g $T/shares.c", "$T/driver.c");
    dir.sh("LD_PRELOAD=libprofiler.so.0 CPUPROFILE=cpu.prof ./prog");
    dir.sh("go tool pprof -proto -symbolize=none -output bare.pb.gz cpu.prof");
    let (bare, first) = (dir.report("bare.pb.gz"), dir.report("cpu.prof"));
    for name in ["work", "cheap", "costly", "run"] {
        assert_eq!((bare.own(name), bare.total(name)), (first.own(name), first.total(name)));
    }
    has(&dir.sh("soprof annotate bare.pb.gz"), &["SPIN(turns, x)"]);
}

#[test]
fn our_own_exports_read_back_to_the_same_totals() {
    let dir = Dir::new();
    for inputs in [STACKS, SAMPLE] {
        let first = dir.report(inputs);
        for name in ["out.pb.gz", "out.folded"] {
            dir.sh(&format!("soprof {inputs} -o {name}"));
            let again = dir.report(name);
            assert_eq!(again.table("self_samples"), first.table("self_samples"), "{name}");
            for name in again.names().into_iter().filter(|name| !name.starts_with("<cycle")) {
                near(
                    again.total(name),
                    first.total(name),
                    if inputs == STACKS { 0.0 } else { 1.5 },
                );
            }
        }
        let period = |report: Report| report.0["seconds_per_sample"].as_f64();
        assert_eq!(period(dir.report("out.pb.gz")), period(first));
    }
}

#[test]
fn what_is_not_time_is_never_shown_as_time() {
    let dir = Dir::new();
    dir.write("a", "main;parse;malloc 700\nmain;draw 300\n");
    dir.write("b", "main;parse;malloc 900\nmain;draw 300\n");
    let formats = "summary tree callers text sprof dot flamegraph callgrind csv".split(' ');
    let commands = formats.map(|format| format!("soprof --format {format} a"));
    for command in commands.chain(["soprof diff a b", "soprof --per-process a b"].map(String::from))
    {
        let run = dir.ok(&command);
        has(&run.out, &["malloc"]);
        let all = (run.out + &run.err).replace("'s", "");
        let mut words = all.split(|letter: char| !letter.is_alphabetic()).map(str::to_lowercase);
        let timely = ["s", "ms", "us", "seconds", "microseconds", "time", "times", "hz", "cpu"];
        assert_eq!(words.find(|word| timely.contains(&&**word)), None, "{command}\n{all}");
    }
}

#[test]
fn folded_stacks_are_read_as_people_save_them() {
    let dir = Dir::new();
    let clean =
        "main;operator new(unsigned long) 7\nmain;_ZN3geo4areaEi 3\nmain;_ZN3geo4areaEi 2\n";
    dir.write("clean", clean);
    let report = dir.report("clean");
    assert_eq!((report.own("operator new(unsigned long)"), report.own("geo::area")), (7, 5));
    let windows = format!("\u{feff}{}\r\n", clean.replace('\n', " \r\n"));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.as_bytes(), &wide, clean.trim_end().as_bytes()] {
        dir.write("saved", saved);
        assert_eq!(dir.report("saved"), report);
    }
}

#[test]
fn damaged_and_cut_files_say_so() {
    let dir = Dir::new();
    dir.write("bad", "a;b 1\na;c x\na;d 2\n");
    dir.fails("soprof bad", &["bad: ", "line 2"]);
    dir.write("cut", "a;b 1\na;c");
    dir.fails("soprof cut", &["cut short"]);
    dir.write("deep", format!("a 1\n{}z 1\n", "f;".repeat(70_000)));
    dir.fails("soprof deep", &["65536 frames"]);
    dir.write("huge", format!("a {0}\nb {0}\n", u64::MAX));
    dir.fails("soprof huge", &["huge: "]);
    dir.sh(&format!("soprof {STACKS} -o p.pb.gz; gunzip -k p.pb.gz"));
    dir.fails("head -c -40 p.pb >cut; soprof cut", &["pprof profile is cut short"]);
    dir.fails("head -c -40 p.pb.gz >cut; soprof cut", &["cut"]);
    dir.fails("soprof --event bytes p.pb", &["no event or sample type `bytes`", "cpu"]);
}

#[test]
#[ignore = "needs g++"]
fn a_recording_matches_its_own_export_in_a_diff() {
    let dir = Dir::by_clock("g++ -O2 -g $T/templates.cpp", "$T/driver.c");
    dir.sh("soprof run --no-count -- ./prog; soprof -o out.pb.gz");
    let diff: serde_json::Value =
        serde_json::from_str(&dir.sh("soprof diff --format json out.pb.gz soprof.data")).unwrap();
    let rows = diff["functions"].as_array().unwrap();
    let ours: Vec<_> =
        rows.iter().filter(|row| row["name"].as_str().unwrap().starts_with("geo::")).collect();
    assert!(ours.len() == 3 && ours.iter().all(|row| row["status"] == "both"), "{ours:?}");
}
