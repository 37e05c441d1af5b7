//! `soprof diff`.

use serde_json::Value;

use crate::support::plant::Plant;
use crate::support::*;

fn diff(dir: &Dir, arguments: &str) -> Value {
    serde_json::from_str(&dir.sh(&format!("soprof diff --format json {arguments}"))).unwrap()
}

/// Builds a library of static functions, and saves a report with the given samples in them.
fn save(dir: &Dir, name: &str, functions: &[(&str, u16)], finish: &str) {
    let function = |(name, _): &(&str, u16)| {
        format!(
            ".type {name}, %function\n{name}: .cfi_startproc\n.skip 64\n.cfi_endproc\n.size \
             {name}, 64\n"
        )
    };
    dir.write("x.s", format!(".balign 64\n{}", functions.iter().map(function).collect::<String>()));
    dir.sh("cc -shared -nostdlib -Wl,--build-id x.s -o libx.so");
    let mut plant = Plant::new(dir, "libx.so");
    functions
        .iter()
        .for_each(|&(name, samples)| _ = plant.samples(dir.symbol("libx.so", name).start, samples));
    plant.save(dir, "p");
    dir.sh(&format!("{finish} libx.so; soprof libx.so p -o {name}"));
}

#[test]
fn functions_match_across_builds_with_clones_folded() {
    let dir = Dir::new();
    save(&dir, "old.json", &[("steady", 400), ("slow.isra.0", 100), ("gone", 50)], "true");
    save(
        &dir,
        "new.json",
        &[("fresh", 30), ("slow.part.0", 300), ("slow", 200), ("steady", 420)],
        "true",
    );
    let result = diff(&dir, "old.json new.json");
    let rows = result["functions"].as_array().unwrap().iter();
    let rows: Vec<_> = rows
        .map(|f| {
            (
                f["name"].as_str().unwrap(),
                f["status"].as_str().unwrap(),
                f["self_within_noise"] == true,
            )
        })
        .collect();
    assert_eq!(
        rows,
        [
            ("slow", "both", false),
            ("gone", "vanished", false),
            ("fresh", "new", false),
            ("steady", "both", true)
        ]
    );
    near(result["functions"][0]["self_change_seconds"].as_f64().unwrap(), 4.0, 1e-9);
    assert_eq!(
        row(&dir.sh("soprof diff old.json new.json"), "steady")[..3],
        ["4.000", "4.200", "+0.200~"]
    );

    let status = |arguments: &str| dir.run(&format!("soprof diff {arguments}")).status;
    assert_eq!(status("--fail-above 70 old.json new.json"), 3);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut unread = dir.command("soprof diff --fail-above 70 old.json new.json 2>/dev/null");
    assert_eq!(unread.stdout(writer).status().unwrap().code(), Some(3));
    assert_eq!(status("--fail-above 5 --focus typo old.json new.json"), 1);
    assert_eq!(status("--fail-above 75 old.json new.json"), 0);
    assert_eq!(status("--fail-above 0 new.json old.json"), 0);
    assert_eq!(
        status("--fail-above 1 --focus steady old.json new.json"),
        0,
        "5% more, but within noise"
    );
}

#[test]
fn unnamed_code_is_one_row_unless_the_build_is_the_same() {
    let dir = Dir::new();
    save(&dir, "a.json", &[("f", 100), ("g", 200)], "strip");
    save(&dir, "b.json", &[("f", 200), ("g", 100)], "strip");
    save(&dir, "c.json", &[("e", 0), ("f", 100), ("g", 200)], "strip");
    assert_eq!(diff(&dir, "a.json b.json")["functions"].as_array().unwrap().len(), 2);
    let across = diff(&dir, "a.json c.json")["functions"].take();
    assert_eq!(
        (across.as_array().unwrap().len(), &across[0]["name"]),
        (1, &"<unnamed in libx.so>".into())
    );
    assert_eq!(across[0]["self_change_seconds"], 0.0);
}

#[test]
fn a_real_slowdown_is_found_and_a_rerun_is_quiet() {
    let dir = Dir::by_clock("cc -O2 -g $T/demo.c", "$T/demo_main.c");
    dir.sh("soprof record ./prog 0.6; soprof record ./prog 0.6");
    assert_eq!(dir.run("soprof diff --fail-above 5 soprof.data.old soprof.data").status, 0);
    dir.sh(
        "sed 's/call < 100;/call < 600;/' $T/demo.c >slow.c; cc -O2 -DBY_CLOCK -I$T -fPIC -shared \
            -Wl,-soname,libx.so slow.c -o libx.so",
    );
    dir.sh("soprof record ./prog 0.6");
    assert_eq!(dir.run("soprof diff --fail-above 5 soprof.data.old soprof.data").status, 3);
    let top = diff(&dir, "soprof.data.old soprof.data")["functions"][0].take();
    assert_eq!(
        (&top["name"], &top["calls_change"], &top["self_within_noise"]),
        (&"consumeCpu1".into(), &500.into(), &false.into())
    );
}

#[test]
fn work_that_left_the_library_fails_the_gate_unless_the_comparison_is_narrowed() {
    let dir = Dir::new();
    for (name, samples, cpu_seconds) in [("old.json", 900, 9.0), ("new.json", 200, 20.0)] {
        save(&dir, name, &[("work", samples)], "true");
        let mut report: Value = serde_json::from_slice(&dir.read(name)).unwrap();
        report["cpu_seconds"] = cpu_seconds.into();
        dir.write(name, report.to_string());
    }
    let run = dir.run("soprof diff --fail-above 5 old.json new.json");
    assert_eq!(run.status, 3);
    has(&run.out, &["The library's own time: 9.0", "The command's CPU time: 9.0", "+122.2%"]);
    dir.sh("soprof diff --fail-above 5 --focus work old.json new.json");
}
