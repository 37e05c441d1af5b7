//! Passing time upward: gprof's rules, and the calls that ld.so could not record.

use crate::support::plant::{self, Plant};
use crate::support::*;

#[test]
fn a_cycle_shares_its_time_as_one_function() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 5);
    let (main, a, b, leaf, recursive) = (0, 1, 2, 3, 4);
    let arcs = [
        (main, a, 2),
        (main, b, 1),
        (a, b, 4),
        (b, a, 2),
        (b, leaf, 5),
        (main, leaf, 1),
        (main, recursive, 1),
        (recursive, recursive, 4),
    ];
    let arcs = arcs.map(|(caller, callee, count)| (Some(caller), callee, count));
    plant::graph(&Plant::new(&dir, "libx.so"), first, &[0, 30, 120, 180, 70], &arcs)
        .save(&dir, "p");
    let report = dir.report("libx.so p");
    assert_eq!(
        ["f0", "f1", "f2", "f3"].map(|name| report.total(name)),
        [400.0, 30.0, 270.0, 180.0]
    );
    assert_eq!(
        report.callers("f1"),
        [("f0", "counted", Some(2), 200.0), ("f2", "counted", Some(2), 0.0)]
    );
    assert_eq!(report.table("cycle"), [("f1", 1), ("f2", 1)].into());
    assert_eq!(
        (report.calls("f4"), report.table("recursive_calls")),
        (Some(1), [("f4", 4)].into())
    );
    let text = dir.sh("soprof -q libx.so p");
    has(
        &text,
        &[
            "[2]     75.0    1.50    1.50       3+6       <cycle 1 as a whole> [2]",
            "0.70    0.00       1+4       f4 [5]",
        ],
    );
}

#[test]
fn the_sample_has_its_true_total_on_each_machine_whose_code_we_read() {
    for machine in ["x86_64", "i686", "aarch64"] {
        let report = Dir::new()
            .report(&format!("$S/{machine}/libsample.so $S/{machine}/libsample.so.profile"));
        assert_eq!(report.share("smp_outer"), 1.0, "{machine}");
        assert_eq!(
            report.callers("hot_static"),
            [("smp_outer", "inferred", None, report.total("hot_static"))]
        );
        assert_eq!(report.calls("hot_static"), None);
    }
}

/// Real arcs from `callers.c`, and a planted sample or more in each worker.
fn check_callers(dir: &Dir) {
    let workers = [
        "only_leaf",
        "has_two_callers",
        "exported",
        "address_taken",
        "in_table",
        "picked",
        "tail_target",
    ];
    let mut plant = Plant::new(dir, "libx.so");
    workers.iter().for_each(|name| _ = plant.samples(dir.symbol("libx.so", name).start, 10));
    plant.save(dir, "p");
    let report = dir.report("libx.so libx.so.profile p");
    let all = |name| report.total(name);

    assert_eq!(report.callers("only_leaf"), [("only_middle", "inferred", None, all("only_leaf"))]);
    assert_eq!(report.callers("only_middle"), [("only_top", "inferred", None, all("only_middle"))]);
    assert!(all("only_top") >= 10.0);

    assert_eq!(report.callers("has_two_callers"), [("first_caller", "inferred", None, 0.0)]);
    assert!(!report.names().contains(&"idle_caller"));
    for name in ["exported", "address_taken", "in_table"] {
        assert_eq!(report.callers(name), [("leaky", "inferred", None, 0.0)], "{name}");
    }
    assert_eq!(report.callers("picked"), [("ifunc_caller", "counted", Some(1), all("picked"))]);

    assert_eq!(report.callers("tail_target"), [("jumper", "tail", Some(1), all("tail_target"))]);
    assert_eq!(report.callers("jumper"), [("first_jumper", "tail", Some(1), all("jumper"))]);
    assert_eq!(
        report.callers("first_jumper"),
        [("tail_caller", "counted", Some(1), all("first_jumper"))]
    );
    assert_eq!(report.callers("joined"), [("fork_caller", "indirect", Some(1), all("joined"))]);

    assert_eq!(report.notes(), ["partial-counts", "tail-calls", "partial-totals"]);
    has(report.note("tail-calls"), &["joined"]);
    has(report.note("partial-totals"), &["has_two_callers", "address_taken", "in_table"]);
    has(report.note("partial-counts"), &["partly_counted"]);
    let inexact: Vec<_> = report
        .list("functions")
        .filter(|f| f["calls_exact"] == false)
        .map(|f| &f["name"])
        .collect();
    assert_eq!(inexact, ["partly_counted"]);
    assert_eq!(
        row(&dir.sh("soprof -p libx.so libx.so.profile p"), "partly_counted")[3..],
        ["1+", "partly_counted"]
    );
}

#[test]
fn time_passes_only_where_the_code_leaves_no_doubt() {
    for flags in ["", "-Wl,-z,pack-relative-relocs"] {
        let dir = Dir::with_library(&format!("cc -O2 {flags} $T/callers.c"));
        dir.profile("./prog 0.01");
        check_callers(&dir);
    }
}

#[test]
#[ignore = "needs cross compilers and qemu-user"]
fn the_same_holds_for_aarch64() {
    let dir = Dir::new();
    dir.sh("aarch64-linux-gnu-gcc -O2 -fPIC -shared $T/callers.c -o libx.so");
    dir.sh("aarch64-linux-gnu-gcc -O2 $T/driver.c -L. -lx -o prog");
    dir.sh("qemu-aarch64 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH=. -E LD_PROFILE=libx.so -E \
            LD_PROFILE_OUTPUT=. prog 0.01");
    check_callers(&dir);
}

#[test]
#[ignore = "needs a cross compiler and mold"]
fn i386_pointers_stop_time_too() {
    ["bfd", "mold"].into_iter().for_each(check_i386);
}

fn check_i386(linker: &str) {
    let dir = Dir::new();
    dir.sh("ln -s $(command -v ld.mold) .");
    dir.sh(&format!(
        "i686-linux-gnu-gcc -B. -fuse-ld={linker} -O2 -fPIC -shared $T/callers.c -o libx.so"
    ));
    let mut plant = Plant::new(&dir, "libx.so");
    for name in ["only_leaf", "has_two_callers", "address_taken", "in_table"] {
        plant.samples(dir.symbol("libx.so", name).start, 10);
    }
    plant.arc(None, dir.symbol("libx.so", "leaky").start, 1).save(&dir, "p");
    let report = dir.report("libx.so p");
    assert_eq!((report.total("only_top"), report.total("leaky")), (10.0, 0.0));
    assert_eq!(report.callers("has_two_callers"), []);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn bytes_that_only_look_like_a_call_are_no_caller() {
    let dir = Dir::new();
    let function = |name, body| {
        format!(".type {name}, @function\n{name}: {body}\nret\n.size {name}, . - {name}\n")
    };
    let decoy = ".byte 0x48, 0xb8, 0xe8\n.long hot - . - 4\n.byte 0, 0, 0";
    dir.write(
        "x.s",
        [function("hot", ".skip 15, 0x90"), function("decoy", decoy), function("real", "call hot")]
            .concat(),
    );
    dir.sh("cc -shared -nostdlib -Wl,-e,0 x.s -o libx.so");
    Plant::new(&dir, "libx.so").samples(dir.symbol("libx.so", "hot").start, 5).save(&dir, "p");
    assert_eq!(dir.report("libx.so p").callers("hot"), [("real", "inferred", None, 5.0)]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_addend_of_a_jump_slot_is_ignored_as_by_ld_so() {
    let dir = Dir::with_library("cc -O2 $T/callers.c");
    // As `-z mark-plt` writes it, which needs binutils 2.42.
    let sections = dir.sh("readelf -SW libx.so | sed -n 's/.*\\.rela\\.plt//p'");
    let fields: Vec<_> = sections.split_whitespace().collect();
    let mut file = dir.read("libx.so");
    let table = &mut file[hex(fields[2]) as usize..][..hex(fields[3]) as usize];
    for (index, relocation) in table.chunks_mut(24).enumerate() {
        relocation[16..].copy_from_slice(&(0x1030 + 16 * index as u64).to_le_bytes());
    }
    dir.write("libx.so", file);
    dir.profile("./prog 0.01");
    check_callers(&dir);
}

#[test]
fn time_in_an_openmp_body_is_said_to_be_missing_from_totals() {
    let dir = Dir::with_library("cc -O2 -fopenmp $T/openmp.c");
    dir.profile("./prog 0");
    let body = dir.symbol("libx.so", "run._omp_fn.0").start;
    Plant::new(&dir, "libx.so").samples(body, 500).save(&dir, "p");
    has(
        dir.report("libx.so libx.so.profile p").note("partial-totals"),
        &["_omp_fn.0", "soprof run"],
    );
}

#[test]
fn a_tail_call_in_a_gmon_out_is_marked() {
    let dir = Dir::new();
    dir.cc(
        "volatile int sink;
         APART void leaf(void) { sink++; }
         APART void jumper(void) { sink++; leaf(); }
         int main(void) { jumper(); }",
        "-pg -o prog",
    );
    dir.sh("./prog");
    let report = dir.report("prog");
    assert_eq!(report.callers("leaf")[0].1, "indirect");
    assert_eq!(report.callers("jumper")[0].1, "counted");
}
