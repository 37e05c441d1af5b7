//! `--line`, `--inlines` and `soprof annotate`.

use std::collections::BTreeMap;

use crate::support::plant::{self, Plant};
use crate::support::*;

/// Plants a different count in each bin of `run`, and asks `symbolizer` about the first
/// instruction that objdump shows in it.
fn check_against(compiler: &str, symbolizer: &str) {
    let dir = Dir::with_library(&format!("{compiler} -O2 $T/inlines.c"));
    let run = dir.symbol("libx.so", "run");
    let listing = dir.sh(&format!(
        "objdump -d --no-show-raw-insn --start-address={} --stop-address={} libx.so",
        run.start, run.end
    ));
    let mut starts: Vec<_> =
        listing.lines().filter_map(|line| Some(hex(line.split_once(":\t")?.0.trim()))).collect();
    starts.dedup_by_key(|address| *address / 4);
    let mut plant = Plant::new(&dir, "libx.so");
    let (mut lines, mut own, mut totals) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for (samples, address) in (1..).zip(starts) {
        plant.samples(address, samples);
        let answer = dir.sh(&format!("{symbolizer} -f -i -e libx.so {address:#x}"));
        let answer: Vec<_> =
            answer.lines().map(|line| line.split(" (").next().unwrap().to_owned()).collect();
        let line = answer[1].rsplit(':').next().unwrap().parse::<u64>().unwrap_or(0);
        *lines.entry(line).or_insert(0) += u64::from(samples);
        *own.entry(answer[0].clone()).or_insert(0) += u64::from(samples);
        answer
            .iter()
            .step_by(2)
            .for_each(|name| *totals.entry(name.clone()).or_insert(0.0) += f64::from(samples));
    }
    plant.save(&dir, "p");

    let report = dir.report("libx.so p --line");
    let ours = report.function("run")["lines"].as_array().unwrap().iter();
    assert_eq!(
        lines,
        ours.map(|at| (at["line"].as_u64().unwrap_or(0), at["samples"].as_u64().unwrap()))
            .collect()
    );
    let report = dir.report("libx.so p --inlines");
    assert_eq!(report.table("self_samples"), own.iter().map(|(name, &n)| (&**name, n)).collect());
    totals.iter().for_each(|(name, &total)| near(report.total(name), total, 1e-9));
    assert_eq!(
        (&report.function("scramble")["kind"], &report.function("scramble")["line"]),
        (&"inlined".into(), &6.into())
    );
}

#[test]
fn lines_and_inlined_frames_agree_with_addr2line() {
    check_against("cc -gdwarf-4", "addr2line");
}

#[test]
#[ignore = "needs clang and llvm"]
fn they_agree_with_llvm_for_both_compilers_and_dwarf_versions() {
    for compiler in ["gcc -gdwarf-5", "gcc -g -flto", "clang -gdwarf-4", "clang -gdwarf-5"] {
        check_against(compiler, "llvm-addr2line");
    }
}

#[test]
fn annotate_shows_the_hot_line_and_says_what_is_wrong_with_the_source() {
    let dir = Dir::new();
    let annotate = |options: &str| dir.sh(&format!("soprof annotate {SAMPLE} {options}"));
    has(
        &annotate(""),
        &["hot_static in libsample.so: 76 samples", "sample.c was not found", "--source-map"],
    );

    dir.sh("mkdir moved; cp $S/sample.c moved; touch -d 2001-01-01 moved/sample.c");
    let text = annotate("--source-map .=moved");
    assert_eq!(row(&text, "SPIN(n, x)")[..3], ["76", "74.51%", "24"]);
    assert!(text.contains("smp_warm") && !text.contains("newer"), "{text}");
    assert!(!annotate("--source-map .=moved --function warm").contains("hot_static in"));
    assert!(!annotate("--source-map .=moved --no-source").contains("SPIN"));
    dir.sh("touch -d 2099-01-01 moved/sample.c");
    has(&annotate("--source-map .=moved"), &["newer than libsample.so"]);
    dir.fails(
        &format!("soprof annotate {SAMPLE} --function smp_never"),
        &["no function that ran matches"],
    );
}

#[test]
fn instructions_carry_every_sample_and_admit_the_width_of_a_bin() {
    for (machine, instruction) in [("x86_64", "imul"), ("i686", "imul"), ("aarch64", "madd")] {
        let inputs = format!("$S/{machine}/libsample.so $S/{machine}/libsample.so.profile");
        let dir = Dir::new();
        let text = dir.sh(&format!("soprof annotate --asm --function hot_static {inputs}"));
        has(&text, &[instruction, "bins of 4 bytes", "sample.c:24"]);
        let rows = text
            .split("instruction\n")
            .last()
            .unwrap()
            .lines()
            .filter(|line| line.get(15..16) == Some("%"));
        let samples: u64 = rows.map(|line| line[..8].trim().parse::<u64>().unwrap()).sum();
        assert_eq!(samples, dir.report(&inputs).own("hot_static"), "{machine}");
    }
    has(
        &Dir::new().sh("soprof annotate --asm $S/s390x/libsample.so $S/s390x/*.profile"),
        &["x86-64, i386 and AArch64 only"],
    );
}

#[test]
#[ignore = "needs script(1)"]
fn a_long_listing_says_where_it_is_hottest_and_a_terminal_gets_only_that() {
    let dir = Dir::new();
    // Each instruction fills a bin, and the first is on line 4.
    let body = "addq $1, %rax\n".repeat(200);
    dir.write("long.s", format!(".balign 64\n.type f, %function\nf:\n{body}.size f, 800\n"));
    dir.sh("cc -g -shared -nostdlib long.s -o libx.so");
    let (start, mut plant) = (dir.symbol("libx.so", "f").start, Plant::new(&dir, "libx.so"));
    for (instruction, samples) in (0..).step_by(20).zip([1, 2, 3, 4, 5, 6, 7, 55, 8, 9]) {
        plant.samples(start + 4 * instruction, samples);
    }
    plant.save(&dir, "p");

    let piped = dir.sh("soprof annotate --asm libx.so p");
    let shown = dir.sh("NO_COLOR=1 script -qec 'soprof annotate --asm libx.so p' /dev/null");
    for text in [&piped, &shown] {
        let instruction = format!("Hottest instruction: {:x}, with 55 samples", start + 4 * 140);
        has(text, &["Hottest line: long.s:144, with 55 samples (55.00%).", &instruction]);
    }
    assert!(piped.matches("add    $1").count() == 200 && !piped.contains("Left out"), "{piped}");
    assert_eq!(shown.matches("add    $1").count(), 6 * 7, "{shown}");
    assert_eq!(shown.matches("addq $1").count(), 6 * 5, "{shown}");
    has(&shown, &[" lines with 10.00%, 158 instructions with 10.00%."]);
}

#[test]
#[ignore = "needs script(1)"]
fn a_terminal_is_led_past_rows_without_code_to_the_hottest_line() {
    let dir = Dir::new();
    let command = "soprof annotate --top 20 $S/tour/stacks";
    let shown = dir.sh(&format!("script -qec \"{command}\" /dev/null"));
    has(&shown, &["Hottest line: shares.c:6, with"]);
    assert!(dir.sh(command).contains("<kernel>") && !shown.contains("<kernel>"), "{shown}");
}

#[test]
fn annotate_picks_from_the_code_that_is_kept() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 4);
    let arcs = [(None, 0, 1), (None, 1, 1), (Some(1), 2, 1)];
    let mut plant = plant::graph(&Plant::new(&dir, "libx.so"), first, &[1000, 10, 5], &arcs);
    let listed = |plant: &Plant, options: &str| {
        plant.save(&dir, "p");
        let text = dir.sh(&format!("soprof annotate libx.so p {options}"));
        ["f0", "f1", "f2"].map(|name| text.contains(&format!("{name} in libx.so")))
    };
    assert_eq!(listed(&plant, ""), [true, false, false]);
    assert_eq!(listed(&plant, "--focus f1"), [false, true, true]);
    // Samples in no function must not crowd out the hottest one.
    assert_eq!(listed(plant.samples(first + 1024, 60_000), ""), [true, false, false]);
}

#[test]
fn a_library_without_debug_data_says_so() {
    let dir = Dir::with_profile("cc -O2 $T/inlines.c");
    has(dir.report("libx.so --line").note("no-lines"), &["libx.so", "-g"]);
    has(&dir.sh("soprof annotate libx.so"), &["no line numbers"]);
}
