//! Each of ld.so's faults, provoked for real, and a sound recording beside it.

use crate::support::plant::{self, Plant};
use crate::support::*;

fn neighbours(alignment: u32) -> Dir {
    let dir = Dir::new();
    dir.build(
        &format!(
            "cc -O1 -fno-toplevel-reorder -falign-functions={alignment} -DLIBRARY $T/neighbours.c"
        ),
        "$T/neighbours.c",
    );
    dir.profile("./prog");
    dir
}

#[test]
fn functions_that_share_a_counter_are_named_and_marked() {
    let dir = neighbours(1);
    let report = dir.report("libx.so");
    assert_eq!(
        (report.calls("rare"), &report.function("rare")["calls_exact"]),
        (Some(21), &false.into())
    );
    assert_eq!(report.function("alone")["calls_exact"], true);
    has(report.note("shared-counter"), &["rare with frequent", "-falign-functions=32"]);
    assert_eq!(row(&dir.sh("soprof -p libx.so"), "rare")[3], "21*");

    let cured = neighbours(32).report("libx.so");
    assert_eq!(cured.table("calls"), [("alone", 20), ("frequent", 20), ("rare", 1)].into());
    assert!(!cured.notes().contains(&"shared-counter"));
}

#[test]
fn repeated_runs_are_judged_by_file_and_fill_the_table() {
    let dir = neighbours(32);
    assert!(
        !dir.report("libx.so libx.so.profile libx.so.profile").notes().contains(&"repeated-runs")
    );
    dir.profile("./prog");
    let twice = dir.report("libx.so");
    has(twice.note("repeated-runs"), &["3 repeated arcs", "new file"]);
    assert_eq!(
        (twice.calls("alone"), &twice.function("alone")["calls_exact"]),
        (Some(40), &false.into())
    );
    assert!(!twice.notes().contains(&"arc-table-full"));
    (0..60).for_each(|_| dir.profile("./prog"));
    has(dir.report("libx.so").note("arc-table-full"), &["too low"]);
}

#[test]
fn past_65_535_arcs_the_note_allows_for_a_single_run() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 70_000);
    let arcs: Vec<_> = (0..70_000).chain([0]).map(|callee| (None, callee, 1)).collect();
    plant::graph(&Plant::new(&dir, "libx.so"), first, &[], &arcs).save(&dir, "p");
    has(dir.report("libx.so p --top 1").note("repeated-runs"), &["one run passed 65,535 arcs"]);
}

#[test]
fn a_rebuild_is_noticed_by_the_data_and_not_by_file_times() {
    let dir = Dir::with_demo();
    dir.profile("./prog 0.05");
    dir.sh("touch -d 2001-01-01 libx.so.profile");
    assert!(!dir.report("libx.so").notes().contains(&"stale-profile"));
    dir.write("first.c", "void newcomer(void) { __asm__(\".skip 600\"); }");
    dir.build("cc -O2 first.c $T/demo.c", "$T/demo_main.c");
    let report = dir.report("libx.so");
    has(report.note("stale-profile"), &["4 arcs", "1102 calls", "record again"]);
    assert_eq!(report.table("calls"), [].into());
}

#[test]
fn an_empty_side_of_the_profile_is_explained() {
    let dir = Dir::new();
    dir.build("cc -O2 $T/shares.c", "-pthread $T/host.c -ldl");
    dir.profile("./prog 0.2 fork");
    let forked = dir.report("libx.so");
    assert_eq!((forked.notes(), forked.calls("work")), (vec!["no-samples"], Some(2)));
    has(forked.note("no-samples"), &["forked child", "--stacks"]);

    dir.sh("rm libx.so.profile; cc -O2 -fPIC -shared -Wl,-Bsymbolic,-soname,libx.so $T/shares.c \
            $T/syscalls.c -o libx.so");
    dir.profile("./prog 0.2 plugins ./libx.so");
    assert_eq!(dir.report("libx.so").notes(), ["no-calls"]);
}

#[test]
fn few_samples_come_with_the_size_of_the_error() {
    let dir = Dir::new();
    let few = dir.report("$S/ppc64/libsample.so $S/ppc64/libsample.so.profile");
    has(few.note("few-samples"), &["96 samples", "±10%"]);
    assert_eq!(dir.report(SAMPLE).list("notes").count(), 0);
    assert_eq!(dir.ok(&format!("soprof {SAMPLE}")).err, "");
}

#[test]
fn a_bin_near_its_limit_is_a_hint() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 1);
    plant::graph(&Plant::new(&dir, "libx.so"), first, &[65_000], &[(None, 0, 1)]).save(&dir, "p");
    assert_eq!(dir.report("libx.so p").notes(), ["bin-near-wrap"]);
}
