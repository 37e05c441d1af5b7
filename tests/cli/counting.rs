//! The calls that `soprof run` counts, against those known from the source.

use crate::support::counted::*;
use crate::support::*;

const SAMPLERS: [&str; 2] = ["soprof run", "./ordinary soprof run"];

fn counted(compile: &str) -> Dir {
    let dir = Dir::new().with_ordinary_user();
    dir.build(&format!("{compile} $T/counted.c"), "-pthread $T/counted_main.c -ldl");
    dir
}

fn check_builds(compiler: &str) {
    for flags in [
        "-O0",
        "-O2",
        "-Os",
        "-O2 -fno-plt",
        "-O2 -Wl,-Bsymbolic",
        "-O2 -fcf-protection=full -Wl,-z,ibtplt,-z,now",
    ] {
        let dir = counted(&format!("{compiler} {flags}"));
        let (alone, original) = (dir.sh("./prog"), dir.read("libx.so"));
        for (index, run) in SAMPLERS.into_iter().enumerate() {
            assert_eq!(dir.sh(&format!("{run} -o data{index} -- ./prog")), alone);
            let report = dir.report(&format!("--merge-clones data{index}"));
            check_counts(&report, flags.contains("symbolic"), &format!("{compiler} {flags}"));
        }
        assert!(dir.read("libx.so") == original);
    }
}

#[test]
fn every_kind_of_call_is_counted_in_gccs_code() {
    check_builds("gcc");
}

#[test]
#[ignore = "needs clang, lld and mold"]
fn every_kind_of_call_is_counted_in_clangs_code_and_with_other_linkers() {
    check_builds("clang -fsemantic-interposition");
    for linker in ["lld", "mold", "gold"] {
        let dir = counted(&format!("gcc -O2 -fuse-ld={linker}"));
        dir.sh("soprof run -- ./prog");
        check_counts(&dir.report("--merge-clones"), false, linker);
    }
}

#[test]
fn a_stripped_library_has_the_same_counts_by_address() {
    let dir = counted("gcc -O2");
    dir.sh("soprof run -o named -- ./prog; strip libx.so; soprof run -- ./prog");
    let by_address = |report: Report| {
        let counted = report.list("functions").filter(|f| f["calls"].is_u64());
        // The linker's start-up code, which runs once, has no unwind data.
        let rows = counted.map(|f| (f["address"].as_u64().unwrap(), f["calls"].as_u64().unwrap()));
        std::collections::BTreeSet::from_iter(rows.filter(|&(_, calls)| calls > 1))
    };
    assert_eq!(by_address(dir.report("")), by_address(dir.report("named")));
}

#[test]
fn the_program_and_libc_can_be_counted_too() {
    let dir = counted("gcc -O2");
    dir.sh("cc -O2 -no-pie -fno-pic $T/driver.c $T/shares.c -o fixed");
    assert_eq!(
        dir.sh("soprof run --library x --library ./prog --library c -- ./prog"),
        dir.sh("./prog")
    );
    let report = dir.report("--merge-clones");
    assert_eq!(report.counted_callers("callback"), [("exercise", 140)]);
    assert_eq!((report.calls("in_thread"), report.calls("qsort")), (Some(4), Some(150)));
    assert_eq!(report.calls("exported"), Some(4_000_176));

    dir.sh("cc -O2 -static $T/driver.c $T/shares.c -o static");
    for program in ["static", "fixed"] {
        dir.sh(&format!(
            "soprof run --library {program} -- sh -c './{program} 0.01; ./{program} 0.01'"
        ));
        assert_eq!(dir.report("").counted_callers("work"), [("cheap", 2), ("costly", 2)]);
    }
}

#[test]
fn awkward_entries_keep_registers_and_flags_or_are_left_alone() {
    let dir = Dir::new();
    dir.sh("cc -shared $T/awkward_x86_64.S -o libx.so");
    dir.cc("int awkward(void); int main() { return awkward(); }", "-lx");
    dir.sh("./a.out; soprof run -- ./a.out");
    let report = dir.report("");
    for name in
        ["adds_carry", "loops_to_entry", "loops_into_entry", "calls_at_once", "reads_a_global"]
    {
        assert_eq!(report.counted_callers(name), [("awkward", 10)], "{name}");
    }
    assert_eq!(report.counted_callers("gives_return_address"), [("calls_at_once", 10)]);
    let callers = [("awkward", 10), ("jumps_short", 10), ("loops_into_entry", 30)];
    assert_eq!(report.counted_callers("keeps_everything"), callers);
    has(report.note("not-counted"), &["one_byte (no room", "entered_twice (code jumps into"]);
    for name in ["one_byte", "entered_twice"] {
        assert!(report.calls(name) == Some(5) && report.function(name)["calls_exact"] == false);
        has(&row(&dir.sh("soprof -p"), &format!("{name}  [libx.so]")).join(" "), &["5+"]);
    }
}

#[test]
#[ignore = "needs g++, clang, gfortran and rustc"]
fn cxx_fortran_and_rust_are_counted() {
    for compile in ["g++ -O0", "g++ -O2", "clang++ -O0", "clang++ -O2"] {
        let dir = Dir::with_library(&format!("{compile} $T/counted.cpp"));
        dir.sh("soprof run -- ./prog 0");
        check_cxx_counts(&dir.report("--merge-clones"), compile);
    }
    let dir = Dir::new();
    dir.write("x.f90", "subroutine leaf(n)\n n = n + 1\nend\n\
        subroutine apply(f, n)\n external f\n call f(n)\nend\n\
        subroutine run() bind(c)\n external leaf\n n = 0\n do i = 1, 12\n call leaf(n)\n call apply(leaf, n)\n end do\nend\n");
    dir.write(
        "x.rs",
        "use std::hint::black_box;
        #[inline(never)] fn leaf(n: u32) -> u32 { black_box(n) + 1 }
        #[inline(never)] fn apply(f: fn(u32) -> u32, n: u32) -> u32 { f(n) }
        #[unsafe(no_mangle)] extern \"C\" fn run() {
            for n in 0..black_box(12) { black_box(leaf(n) + apply(black_box(leaf), n)); }
            let _ = std::panic::catch_unwind(|| apply(black_box(|_| panic!()), 0));
        }",
    );
    dir.sh("gfortran -fPIC -shared x.f90 -o libx.so; cc $T/driver.c -L. -lx -Wl,-rpath,. -o prog");
    for level in [0, 2] {
        for (build, leaf, apply) in [
            (format!("gfortran -O{level} -fPIC -shared x.f90"), "leaf_", "apply_"),
            (
                format!("rustc -Copt-level={level} --edition 2024 --crate-type cdylib x.rs"),
                "x::leaf",
                "x::apply",
            ),
        ] {
            dir.sh(&format!("{build} -o libx.so; soprof run -- ./prog 0"));
            let report = dir.report("");
            let mut callers = [(apply, 12), ("run", 12)];
            callers.sort();
            assert_eq!(report.counted_callers(leaf), callers, "{build}");
        }
    }
}

/// `libx.so` has `tiny`, and `a.out` is made of `source`.
fn with_tiny(source: &str, flags: &str) -> Dir {
    let dir = Dir::new().with_ordinary_user();
    dir.build_tiny();
    dir.cc_with_tiny(source, flags);
    dir
}

#[test]
fn a_plugin_is_counted_each_time_that_it_is_opened_and_by_each_caller() {
    let dir = with_tiny(scenes::PLUGINS, "");
    dir.build_plugins();
    dir.sh("./ordinary soprof run --library x -- ./a.out");
    let callers = [("enter (one.so)", 30), ("enter (two.so)", 60), ("start", 6)];
    assert_eq!(dir.report("").counted_callers("tiny"), callers);
}

#[test]
fn counts_survive_any_end_and_follow_exec() {
    let dir = with_tiny(scenes::ANY_END, "-lx");
    for (arguments, status, calls) in
        [("0", 0, 100), ("9", 137, 100), ("11", 139, 100), ("./a.out 9", 137, 200)]
    {
        assert_eq!(dir.run(&format!("soprof run -- ./a.out {arguments}")).status, status);
        assert_eq!(dir.report("").calls("tiny"), Some(calls));
    }
}

#[test]
fn children_and_threads_that_come_and_go_lose_nothing() {
    let dir = with_tiny(scenes::CHILDREN, "-lx");
    dir.sh("soprof run -- ./a.out");
    check_children(&dir.report(""));
}

#[test]
fn handlers_that_interrupt_the_counting_can_unwind_and_lose_nothing() {
    let dir = with_tiny(scenes::UNWINDING_HANDLER, "-lx");
    for run in SAMPLERS {
        let printed = dir.sh(&format!("rm -rf soprof.data; {run} -- ./a.out"));
        assert_eq!(printed, format!("{} 0", dir.report("").calls("tiny").unwrap()));
    }
}

#[test]
fn samples_in_the_counting_code_are_overhead_and_have_whole_stacks() {
    let dir = with_tiny("int main() { REPEAT(700000000, 100000) tiny(pass); }", "-lx");
    for run in SAMPLERS {
        has(
            &dir.ok(&format!("rm -rf soprof.data; {run} -- ./a.out")).err,
            &["Counting calls in libx.so took"],
        );
        let report = dir.report("");
        assert!(
            report.function("<overhead>")["kind"] == "overhead"
                && report.share("<overhead>") > 0.05
        );
        assert!(report.share("main") > 0.95 && !report.names().contains(&"<unknown>"));
    }
}

#[test]
#[ignore = "takes 10 s"]
fn a_count_can_pass_32_bits() {
    let dir = with_tiny("int main() { for (long i = 0; i < 1l << 32; i++) tiny(0); }", "-lx");
    dir.sh("soprof run -- ./a.out");
    assert_eq!(dir.report("").calls("tiny"), Some((1 << 32) + 1));
}

#[test]
fn with_more_callers_than_the_table_holds_the_count_is_still_exact() {
    let source = r#"#include <string.h>
        int main() {
          /* push rbx; mov rbx, rdi; so many times `call rbx`; pop rbx; ret */
          int sites = 400000; char *code = mmap(0, 1 << 20, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
          char *end = mempcpy(code, "\x53\x48\x89\xfb", 4);
          for (int i = 0; i < sites; i++) end = mempcpy(end, "\xff\xd3", 2);
          memcpy(end, "\x5b\xc3", 2);
          ((void (*)(void *))code)(tiny);
        }"#;
    let dir = with_tiny(source, "-lx");
    dir.sh("soprof run -- ./a.out");
    assert_eq!(dir.report("").counted_callers("tiny"), [("<unknown>", 400_000), ("start", 1)]);
}

#[test]
fn a_tail_call_from_code_that_is_not_counted_is_not_given_a_caller() {
    let dir = with_tiny(
        "APART int detour(int x) { return tiny(x); } int main() { return detour(0) != 1; }",
        "-lx",
    );
    dir.sh("soprof run -- ./a.out");
    let report = dir.report("");
    assert!(report.callers("tiny").contains(&("main", "indirect", Some(1), 0.0)));
    has(report.note("tail-calls"), &["tiny", "--library"]);
    dir.sh("soprof run --library x --library a.out -- ./a.out");
    assert!(dir.report("").callers("tiny").contains(&("detour", "tail", Some(1), 0.0)));
}

#[test]
fn what_cannot_be_counted_is_said_and_still_has_its_time() {
    let dir = with_tiny("int main() { unsigned x = tiny(0); SPIN(100000000, x) }", "-lx");
    dir.sh("cc -DFORBIDDEN=SYS_pwrite64 $T/without_perf.c -o without_writing");
    for (run, cause) in [
        ("./without_writing soprof run", "its code could not be changed"),
        ("ulimit -f 2000; soprof run", "no room for counters"),
        ("soprof run --library absent", "never loaded absent"),
    ] {
        dir.sh(&format!("{run} -- ./a.out"));
        let report = dir.report("");
        has(report.note("not-counted"), &[cause]);
        assert!(report.table("calls").is_empty() && report.own("main") > 0);
    }
    dir.sh("soprof run --no-count -o plain -- ./a.out; ulimit -v 2000000; soprof run -- ./a.out");
    assert!(
        dir.report("plain").table("calls").is_empty() && dir.report("").calls("tiny") == Some(2)
    );
}

#[test]
fn the_program_runs_on_with_its_stubs_when_soprof_is_killed() {
    assert_eq!(
        with_tiny(scenes::ORPHAN, "-lx").sh("soprof run -- ./a.out | timeout 60 cat"),
        "done\n"
    );
}

#[test]
fn counts_reach_listings_exports_sums_and_the_gate() {
    let dir = with_tiny(
        "int main(int _, char **argv) {\nfor (int i = atoi(argv[1]); i; i--)\n tiny(i);\n}",
        "-lx -g",
    );
    dir.sh("soprof run -o old -- ./a.out 9999; soprof run -o same -- ./a.out 9999; soprof run -o new -- ./a.out 10199");
    let listing = dir.sh("soprof annotate --asm --function ^main$ old");
    assert!(
        row(&listing, "tiny(i);").contains(&"9999")
            && row(&listing, "<tiny@plt>").contains(&"9999")
    );
    for format in ["text", "csv", "callgrind", "dot", "html", "sprof"] {
        has(
            &dir.sh(&format!("soprof --format {format} old")),
            &[if format == "callgrind" { "9999" } else { "10000" }],
        );
    }
    dir.sh("soprof old -o old.json");
    assert_eq!(dir.report("old new").calls("tiny"), Some(20_200));
    dir.sh(
        "soprof diff --fail-above-calls 0 old.json same; soprof diff --fail-above-calls 2 old new",
    );
    let gate = dir.run("soprof diff --fail-above 1 --fail-above-calls 1.9 --top 1 old new");
    assert_eq!(gate.status, 3);
    has(&gate.err, &["Calls to tiny grew from 10000 to 10200"]);
    has(&gate.out, &["Counted calls: ", "(+200, +2.0%)"]);
    dir.sh("soprof run --no-count -o none -- ./a.out 1");
    dir.fails("soprof diff --fail-above-calls 1 old none", &["no calls"]);
}
