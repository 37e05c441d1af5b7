//! sprof's job: reading what ld.so wrote, and finding it.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::support::plant::{self, Plant};
use crate::support::*;

#[test]
fn every_stored_recording_matches_its_expected_values() {
    let dir = Dir::new();
    let mut checked = 0;
    for machine in MACHINES {
        let expected: Value =
            serde_json::from_str(&dir.sh(&format!("cat $S/{machine}/expected.json"))).unwrap();
        for (file, expected) in expected["recordings"].as_object().unwrap() {
            let elf = expected["elf"].as_str().unwrap();
            let report = dir.report(&format!("$S/{machine}/{elf} $S/{machine}/{file}"));
            let numbers = |field: &str| -> BTreeMap<&str, u64> {
                expected[field]
                    .as_object()
                    .unwrap()
                    .iter()
                    .map(|(name, n)| (&**name, n.as_u64().unwrap()))
                    .collect()
            };
            assert_eq!(report.table("self_samples"), numbers("samples"), "{machine} {file}");
            assert_eq!(report.table("calls"), numbers("calls"), "{machine} {file}");
            assert_eq!(report.0["objects"][0]["build_id"], expected["build_id"]);
            let arcs = expected["arcs"].as_array().unwrap();
            assert_eq!(
                report.list("calls").filter(|call| call["origin"] == "counted").count(),
                arcs.len()
            );
            for arc in arcs {
                let callers = report.callers(arc["callee"].as_str().unwrap());
                assert!(
                    callers
                        .iter()
                        .any(|call| arc["caller"] == call.0 && arc["count"].as_u64() == call.2),
                    "{machine} {file} {arc}"
                );
            }
            for name in report.names() {
                let place = &expected["functions"][name];
                assert_eq!(report.function(name)["address"], hex(place["start"].as_str().unwrap()));
                assert_eq!(report.function(name)["size"], place["size"]);
            }
            assert!(!report.names().contains(&"smp_never"));
            let mut notes = report.notes();
            // Only in these machines' code can we find the caller of `hot_static`.
            if !["x86_64", "i686", "aarch64"].contains(&machine) {
                notes.retain(|&kind| kind != "partial-totals");
            }
            assert_eq!(
                notes,
                Vec::from_iter(arcs.is_empty().then_some("no-calls")),
                "{machine} {file}"
            );
            checked += 1;
        }
    }
    assert_eq!(checked, 22);
}

fn check_demo(link_flags: &str) {
    let dir = Dir::new();
    dir.build(&format!("cc -O2 -g {link_flags} $T/demo.c"), "$T/demo_main.c");
    dir.profile("./prog 0.5");
    let report = dir.report("libx.so");
    let calls = [("consumeCpu1", 100), ("consumeCpu2", 1000), ("x1", 1), ("x2", 1)];
    assert_eq!(report.table("calls"), calls.into(), "{link_flags}");
    assert!(report.own("consumeCpu1") > 0 && report.own("consumeCpu2") > 0);
    assert!(
        report.total("x1") >= report.total("consumeCpu1")
            && report.total("x2") >= report.total("consumeCpu2")
    );
    assert_eq!(report.notes(), [""; 0]);
}

#[test]
fn the_demo_has_the_counts_of_its_source() {
    ["", "-Wl,-z,noseparate-code", "-Wl,-z,now"].into_iter().for_each(check_demo);
}

#[test]
#[ignore = "needs gold, lld and mold"]
fn the_demo_has_the_same_counts_under_other_linkers() {
    ["-fuse-ld=gold", "-fuse-ld=lld", "-fuse-ld=mold"].into_iter().for_each(check_demo);
}

#[test]
#[ignore = "needs sprof"]
fn the_sprof_format_equals_sprof_where_that_is_right() {
    for (source, main) in [("demo.c", "demo_main.c"), ("cycle.c", "driver.c")] {
        let dir = Dir::new();
        dir.build(&format!("cc -O1 -Wl,-z,noseparate-code $T/{source}"), &format!("$T/{main}"));
        dir.profile("./prog 0.5");
        dir.sh("cc -shared -fPIC $T/sprof_shim.c -o shim.so; ln -s $(command -v soprof) sprof");
        let real = dir.sh("LD_PRELOAD=./shim.so /usr/bin/sprof -p -c ./libx.so libx.so.profile");
        assert_eq!(dir.sh("soprof --format sprof -p -c libx.so"), real);
        assert_eq!(dir.sh("./sprof --flat-profile --call-pairs libx.so"), real);
    }
}

#[test]
fn files_are_found_where_sprof_and_ld_so_put_them() {
    let dir = Dir::new();
    let expected = dir.report(SAMPLE);
    dir.sh(
        "mkdir lib out; cp $S/x86_64/libsample.so lib/libsample.so.1.2; cp $S/x86_64/*.profile out",
    );
    for command in [
        "LD_PROFILE_OUTPUT=out soprof lib/libsample.so.1.2",
        "LD_PROFILE_OUTPUT=out LD_LIBRARY_PATH=lib soprof libsample.so.1.2 libsample.so.profile",
        "cd out; soprof ../lib/libsample.so.1.2",
        "soprof out/libsample.so.profile lib/libsample.so.1.2",
        "soprof $S/x86_64/libsample.so.profile",
    ] {
        let report = Report::parse(&dir.sh(&format!("{command} --format json")));
        assert_eq!(report.0["functions"], expected.0["functions"], "{command}");
    }
}

#[test]
fn the_suggested_line_records_a_plugin_and_the_nested_profile_is_found() {
    let dir = Dir::new();
    dir.build("cc -O2 $T/cycle.c", "-pthread $T/host.c -ldl");
    dir.sh("cc -O2 -fPIC -shared $T/shares.c -o plugin.so");
    let advice = dir.run("soprof plugin.so").err;
    let line = advice.lines().find_map(|line| line.strip_prefix("  For a plugin: ")).unwrap();
    dir.sh(&line.replace("./program", "./prog 0.05 plugins $PWD/plugin.so"));
    assert_eq!(dir.report("plugin.so").calls("work"), Some(2));
}

#[test]
fn profiles_add_up_in_64_bits_and_columns_stay_apart() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 2);
    plant::graph(&Plant::new(&dir, "libx.so"), first, &[0, 50_000], &[(Some(0), 1, u32::MAX)])
        .save(&dir, "a");
    let report = dir.report("libx.so a a a");
    assert_eq!((report.own("f1"), report.calls("f1")), (150_000, Some(12_884_901_885)));
    let text = dir.sh("soprof libx.so a a a");
    assert_eq!(row(&text, "f1")[..4], ["100.00", "1500.00", "1500.00", "12884901885"]);
    assert_eq!(row(&text, "f0 [2]")[..3], ["1500.00", "0.00", "12884901885/12884901885"]);
}

#[test]
fn page_sizes_may_differ_between_the_profiles_of_one_library() {
    let dir = Dir::new();
    let samples =
        |files: &str| dir.report(&format!("$S/aarch64/libsample.so $S/aarch64/{files}")).samples();
    assert_eq!(samples("*.profile"), samples("*.so.profile") + samples("*.64k.profile"));
}

#[test]
fn a_chain_of_100_000_calls_passes_its_time_to_the_top() {
    const DEPTH: usize = 100_000;
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, DEPTH);
    let arcs: Vec<_> = (0..DEPTH).map(|callee| (callee.checked_sub(1), callee, 1)).collect();
    plant::graph(&Plant::new(&dir, "libx.so"), first, &[], &arcs)
        .samples(first + 64 * (DEPTH as u64 - 1), 700)
        .save(&dir, "p");
    assert_eq!(row(&dir.sh("soprof -p libx.so p"), "f0")[5], "7.00");
    let stacks = dir.sh("soprof --format folded libx.so p");
    assert!(stacks.starts_with("<more callers>;") && stacks.ends_with(";f99999 700\n"));
}

#[test]
#[ignore = "needs sqlite3, g++ and Debian's python3"]
fn stripped_system_libraries_put_no_sample_on_a_neighbour() {
    let dir = Dir::new();
    dir.sh("g++ -O1 $T/heavy.cpp -o heavy");
    let compress = "/usr/bin/python3 -c 'import zlib; zlib.compress(open(\"/usr/bin/python3\", \
                    \"rb\").read(), 9)'";
    for (soname, command) in [
        ("libsqlite3.so.0", "/usr/bin/sqlite3 <$T/workload.sql"),
        ("libz.so.1", compress),
        ("libstdc++.so.6", "./heavy"),
    ] {
        dir.sh(&format!("LD_PROFILE={soname} LD_PROFILE_OUTPUT=. {command}"));
        let report = dir.report(soname);
        let file = dir.read(&format!("{soname}.profile"));
        let low = u64::from_le_bytes(file[24..32].try_into().unwrap());
        let count = u32::from_le_bytes(file[40..44].try_into().unwrap()) as usize;
        let bins = file[64..][..2 * count]
            .chunks(2)
            .map(|bin| u64::from(u16::from_le_bytes([bin[0], bin[1]])));
        let bins: Vec<_> = (low..).step_by(4).zip(bins).filter(|bin| bin.1 > 0).collect();
        assert_eq!(report.samples(), bins.iter().map(|bin| bin.1).sum::<u64>());
        assert!(report.samples() > 0, "{soname}");

        let path = report.0["objects"][0]["path"].as_str().unwrap();
        let ranges = dir.sh(&format!("readelf -W --debug-dump=frames,no-follow-links {path}"));
        for function in report.list("functions").filter(|function| function["kind"] != "plt") {
            let start = function["address"].as_u64().unwrap();
            let end = start + function["size"].as_u64().unwrap();
            let inside: u64 =
                bins.iter().filter(|bin| bin.0 + 4 > start && bin.0 < end).map(|bin| bin.1).sum();
            assert!(function["self_samples"].as_u64().unwrap() <= inside, "{function}");
            assert!(ranges.contains(&format!("pc={start:016x}..{end:016x}")), "{function}");
        }
    }
}
