//! The stories in which other profilers name the wrong function.

use crate::support::plant::Plant;
use crate::support::*;

#[test]
fn clones_keep_their_time_from_the_getter_beside_them() {
    let dir = Dir::with_profile("gcc -O3 -g $T/clones.c");
    let report = dir.report("libx.so");
    assert_eq!(report.names()[0], "grind [isra.0]");
    assert_eq!(report.function("grind [isra.0]")["symbol"], "grind.isra.0");
    assert_eq!((report.own("get_setting"), report.calls("get_setting")), (0, Some(1)));
    assert!(!report.names().contains(&"never_called"));
    assert_eq!(report.callers("recover [cold]")[0].0, "recover");
    assert_eq!(report.share("run"), 1.0);

    let merged = dir.report("libx.so --merge-clones");
    assert_eq!(merged.own("recover"), report.own("recover [cold]") + report.own("recover"));
    assert_eq!((merged.own("grind"), merged.share("run")), (report.own("grind [isra.0]"), 1.0));
    assert_eq!(merged.callers("recover").len(), 1);
    assert_eq!(dir.report("libx.so --names raw").names()[0], "grind.isra.0");
}

#[test]
#[ignore = "needs g++"]
fn overloads_get_their_parameters_and_templates_their_arguments() {
    let dir = Dir::with_profile("g++ -O2 $T/templates.cpp");
    let report = dir.report("libx.so");
    let mut names = report.names();
    assert_eq!(names[0], "geo::Grid<double, 3>::relax");
    names.sort_unstable();
    assert_eq!(
        names[1..],
        ["geo::area(double, unsigned long)", "geo::area(int, unsigned long)", "run"]
    );
    assert_eq!(
        dir.report("libx.so --names full").names()[0],
        "geo::Grid<double, 3>::relax(unsigned long)"
    );
}

#[test]
#[ignore = "needs gfortran"]
fn fortran_reads_as_its_source() {
    let dir = Dir::with_profile("gfortran -O2 -fno-inline -g $T/solver.f90");
    let report = dir.report("libx.so");
    let mut names = report.names();
    assert_eq!(names[0], "solver::solve::sweep [isra.0]");
    names.sort_unstable();
    assert_eq!(names, ["finish", "run", "solver::solve", "solver::solve::sweep [isra.0]"]);
    assert_eq!(report.share("solver::solve"), 1.0);
    has(&dir.sh("soprof -p libx.so"), &["solver::solve::sweep [isra.0]"]);
    dir.sh("strip --strip-debug libx.so");
    assert_eq!(dir.report("libx.so").names()[0], "sweep [isra.0]");
}

#[test]
fn rust_is_demangled_in_both_schemes() {
    for scheme in ["", "-C symbol-mangling-version=v0"] {
        let dir = Dir::new();
        // The C file gives the library a PLT, without which ld.so would not profile it.
        dir.sh("cc -O2 -fPIC -c $T/syscalls.c");
        dir.sh(&format!(
            "rustc -O --edition 2024 --crate-type cdylib {scheme} -C link-arg=syscalls.o -C \
             link-dead-code $T/cdylib.rs -o libx.so"
        ));
        dir.sh("cc -O2 $T/driver.c -L. -lx -Wl,-rpath,'$ORIGIN' -o prog");
        dir.profile("./prog");
        let report = dir.report("libx.so");
        assert_eq!((report.names()[0], report.calls("run")), ("cdylib::kernel::churn", Some(1)));
        assert!(!report.names().contains(&"never_called"));
    }
}

#[test]
fn static_functions_of_one_name_stay_apart_in_every_report() {
    let dir = Dir::new();
    dir.sh("for n in a b; do cp $T/twin.c $n.c; cc -O2 -fPIC -I$T -DENTRY=$n -c $n.c; done; cc \
            -shared a.o b.o -o libx.so");
    let table = dir.sh("nm -n libx.so | grep ' helper$'");
    let mut plant = Plant::new(&dir, "libx.so");
    for (line, samples) in table.lines().zip([3, 7]) {
        plant.samples(hex(line.split(' ').next().unwrap()), samples);
    }
    plant.save(&dir, "p");
    for options in ["", "--merge-clones", "--names raw"] {
        let report = dir.report(&format!("libx.so p {options}"));
        assert_eq!(report.table("self_samples"), [("helper (a.c)", 3), ("helper (b.c)", 7)].into());
        assert_eq!((report.total("a"), report.total("b")), (3.0, 7.0));
    }
    for format in ["text", "csv", "dot", "folded", "flamegraph", "callgrind", "html"] {
        has(
            &dir.sh(&format!("soprof libx.so p --format {format}")),
            &["helper (a.c)", "helper (b.c)"],
        );
    }
}

#[test]
fn functions_folded_into_one_are_all_named() {
    let dir = Dir::new();
    let twin = |name| {
        format!(
            "__attribute__((noinline)) static unsigned {name}(unsigned long n) {{ unsigned x = 1; \
             SPIN(n, x) return x; }}\n"
        )
    };
    let users = "unsigned idle(unsigned long n) { return never(n) + 1; } unsigned run(unsigned \
                 long n) { return always(n) + 2; }";
    dir.write(
        "x.c",
        ["#include \"spin.h\"\n".into(), twin("never"), twin("always"), users.into()].concat(),
    );
    dir.build("gcc -O2 -I$T x.c $T/syscalls.c", "$T/driver.c");
    dir.profile("./prog 0.2");
    has(dir.report("libx.so").note("shared-code"), &["never or always", "-fno-ipa-icf"]);
}

#[test]
#[ignore = "needs lld"]
fn exported_functions_that_the_linker_folded_are_told_from_aliases() {
    let dir = Dir::new();
    dir.write(
        "x.c",
        "int encode(int x) { return 3 * x + 1; } int decode(int x) { return 3 * x + 1; }
         int open_it(int x) { return x ^ 5; } int open_it64(int) __attribute__((alias(\"open_it\")));",
    );
    dir.sh("cc -O2 -fPIC -shared -ffunction-sections -fuse-ld=lld -Wl,--icf=all,-Bsymbolic x.c -o libx.so");
    let mut plant = Plant::new(&dir, "libx.so");
    for name in ["encode", "open_it"] {
        plant.samples(dir.symbol("libx.so", name).start.next_multiple_of(4), 100);
    }
    plant.save(&dir, "p");
    let report = dir.report("libx.so p");
    has(report.note("shared-code"), &["decode or encode"]);
    assert!(!report.note("shared-code").contains("open_it"));
}

#[test]
fn merged_clones_keep_their_callers_time_and_admit_uncounted_calls() {
    let dir = Dir::new();
    let function = |name| {
        format!(".globl {name}\n.type {name}, %function\n{name}: .skip 64\n.size {name}, 64\n")
    };
    dir.write("x.s", format!(".balign 64\n{}", ["a", "b", "f", "f.part.0"].map(function).concat()));
    dir.sh("cc -shared -nostdlib x.s -o libx.so");
    let [a, b, whole, part] =
        ["a", "b", "f", "f.part.0"].map(|name| dir.symbol("libx.so", name).start);
    let mut plant = Plant::new(&dir, "libx.so");
    // One of a's ten calls goes on into the part, and b has the rest of f inlined.
    plant
        .arc(Some(a + 8), whole, 10)
        .arc(Some(a + 8), part, 1)
        .arc(Some(b + 8), part, 3)
        .samples(part, 400)
        .save(&dir, "p");
    let report = dir.report("libx.so p --merge-clones");
    assert_eq!(
        (report.calls("f"), &report.function("f")["calls_exact"]),
        (Some(13), &false.into())
    );
    near(report.total("b"), 300.0, 1e-6);
    has(report.note("partial-counts"), &["clones"]);
}

#[test]
#[ignore = "needs g++"]
fn inlined_lambdas_and_local_methods_keep_their_scopes() {
    let dir = Dir::new();
    let lambda = |name, seed| {
        format!(
            "extern \"C\" APART unsigned {name}(unsigned long n) {{ return [n] {{ unsigned x = \
             {seed}; SPIN(n / 2, x) return x; }}() + 1; }}\n"
        )
    };
    let local = "namespace { struct Solver { unsigned go(unsigned long n) { unsigned x = 3; \
                 SPIN(n / 2, x) return x; } }; }\n";
    let run =
        "extern \"C\" unsigned run(unsigned long n) { return one(n) + two(n) + Solver().go(n); }";
    dir.write(
        "x.cpp",
        [
            "#include \"spin.h\"\n".into(),
            lambda("one", 1),
            lambda("two", 2),
            local.into(),
            run.into(),
        ]
        .concat(),
    );
    dir.build("g++ -O2 -g -I$T x.cpp", "$T/driver.c");
    dir.profile("./prog");
    let report = dir.report("libx.so --inlines");
    for start in ["one::{lambda", "two::{lambda", "Solver::go"] {
        assert!(
            report.names()[..3].iter().any(|name| name.starts_with(start)),
            "{:?}",
            report.names()
        );
    }
}
