//! gprof's files: where gprof is right we agree with it, and where it is wrong we do not.

use crate::support::*;

fn run_with_pg(compile: &str) -> Dir {
    let dir = Dir::new();
    dir.sh(&format!("{compile} -pg -g -o prog; ./prog"));
    dir
}

#[test]
fn calls_cycles_and_times_agree_with_gprof() {
    agree_with_gprof(&["-pie", "-no-pie"]);
}

#[test]
#[ignore = "needs a static libc"]
fn they_do_in_a_static_program_too() {
    agree_with_gprof(&["-static"]);
}

fn agree_with_gprof(links: &[&str]) {
    for link in links {
        let dir = run_with_pg(&format!("cc -O0 {link} $T/cycle.c $T/driver.c"));
        let (theirs, ours) = (dir.sh("gprof -b -q prog"), dir.sh("soprof -b -q ./prog"));
        let entry = |text: &str, name: &str| {
            let line = text
                .lines()
                .find(|line| line.starts_with('[') && line.contains(&format!(" {name} ")))
                .unwrap();
            let fields: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
            ([2, 3].map(|at| fields[at].parse::<f64>().unwrap()), fields[4].clone())
        };
        for name in ["run", "leaf", "recurse", "ping", "pong", "<cycle 1 as"] {
            let ((their_times, their_calls), (our_times, our_calls)) =
                (entry(&theirs, name), entry(&ours, name));
            assert_eq!(our_calls, their_calls, "{name} {link}");
            (0..2).for_each(|at| near(our_times[at], their_times[at], 0.0101));
        }
        let report = dir.report("prog");
        dir.sh("gprof -s prog gmon.out gmon.out");
        let summed = dir.report("prog gmon.sum");
        assert_eq!(
            (summed.own("leaf"), summed.callers("ping")[0].2),
            (2 * report.own("leaf"), report.callers("ping")[0].2.map(|n| 2 * n))
        );
    }
}

#[test]
#[ignore = "needs gfortran and OpenMP"]
fn code_that_gprof_drops_keeps_its_time() {
    for (compile, hottest) in [
        ("gcc -O3 $T/clones.c", "grind [isra.0]"),
        ("gfortran -O2 -fno-inline $T/solver.f90", "solver::solve::sweep [isra.0]"),
        ("gcc -O2 -fopenmp $T/openmp.c", "run [_omp_fn.0]"),
    ] {
        let dir = run_with_pg(&format!("{compile} $T/driver.c"));
        let report = dir.report("prog");
        assert_eq!(report.names()[0], hottest);
        assert!(
            report
                .names()
                .iter()
                .all(|name| !name.contains("never_called") && *name != "frame_dummy")
        );
        assert_eq!(report.notes().contains(&"threads"), compile.contains("openmp"));
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn bins_do_not_drift_into_the_function_before() {
    let would_drift = [0, 4, 8, 12].map(|padding| {
        let dir = run_with_pg(&format!("cc -O1 -DPADDING={padding} $T/drift.c"));
        let report = dir.report("prog");
        assert!(
            report.names()[0] == "hot" && !report.names().contains(&"idle"),
            "{:?}",
            report.names()
        );
        start_if_spread_evenly(&dir.read("gmon.out")) < dir.symbol("prog", "hot").start
    });
    assert!(would_drift.contains(&true), "no padding makes this a hard case");
}

/// Where the fullest bin would start, if the bins were spread evenly over the range.
#[cfg(target_arch = "x86_64")]
fn start_if_spread_evenly(file: &[u8]) -> u64 {
    let word = |at: usize| u64::from_le_bytes(*file[at..].first_chunk().unwrap());
    let (low, high, bins) = (word(21), word(29), word(37) & 0xffff_ffff);
    let fullest = (0..bins).max_by_key(|bin| word(61 + 2 * *bin as usize - 6) >> 48).unwrap();
    low + fullest * (high - low) / bins
}

#[test]
fn a_caller_is_found_though_its_address_was_rounded() {
    let dir = Dir::new();
    // Unaligned and without mcount's prologue, most callers start within the bucket of their call.
    let padding = r#"__asm__ volatile(".rept 12; nop; .endr")"#;
    let caller = |n| format!("int c{n}(int x) {{ x = leaf(x); {padding}; return x + {n} + 2; }}\n");
    let calls: String =
        (0..16).map(|n| format!("for (int i = 0; i <= {n}; i++) sink += c{n}(i);")).collect();
    let callers: String = (0..16).map(caller).collect();
    dir.write("callers.c", format!("int leaf(int);\n{callers}"));
    let declared: String = (0..16).map(|n| format!("int c{n}(int);")).collect();
    dir.write(
        "main.c",
        format!(
            "{declared} volatile int sink; __attribute__((noinline)) int leaf(int x) {{ return x; \
             }} int main(void) {{ {calls} }}"
        ),
    );
    dir.sh("cc -Os -c callers.c; cc -O0 -pg main.c callers.o -o prog; ./prog");
    let report = dir.report("prog");
    assert_eq!(report.calls("leaf"), Some(136));
    assert_eq!(report.callers("leaf").len(), 16);
    for (caller, _, count, _) in report.callers("leaf") {
        assert_eq!(count, Some(caller[1..].parse::<u64>().unwrap() + 1), "{caller}");
    }
}

#[test]
fn what_a_profile_lacks_is_explained() {
    let dir = Dir::new();
    dir.sh("cc -O1 -c $T/cycle.c $T/driver.c; cc -pg cycle.o driver.o -o prog; ./prog 0.1");
    has(dir.report("prog").note("no-calls"), &["-pg", "link time"]);

    dir.write(
        "main.c",
        "#include <unistd.h>\nunsigned run(unsigned long); int main(void) { if (!fork()) \
         _exit(0); run(1000); }",
    );
    dir.build("cc -O1 $T/cycle.c", "-pg main.c");
    dir.sh("./prog");
    let report = dir.report("prog");
    has(
        report.note("no-samples"),
        &["soprof record --stacks -- ./prog", "soprof record --library libx.so -- ./prog"],
    );
    has(report.note("forked-child"), &["repeats"]);
}

#[test]
fn histograms_add_up_and_block_records_are_skipped() {
    let dir = Dir::new();
    dir.sh("cp $S/x86_64/gmon.out $S/x86_64/main-pg .");
    let file = dir.read("gmon.out");
    dir.write("twice", [&file[..], &[2, 1, 0, 0, 0], &[9; 16], &file[20..]].concat());
    let report = dir.report("main-pg twice");
    assert_eq!((report.own("hot_static"), report.calls("smp_tick")), (152, Some(2000)));
}

#[test]
fn other_programs_are_named() {
    let dir = Dir::new();
    dir.fails(
        "soprof $S/x86_64/main-pg $S/x86_64/gmon-nopie.out",
        &["not a profile of", "0x400000-0x401b48"],
    );
    dir.fails("head -c 3700 $S/x86_64/gmon.out >cut; soprof $S/x86_64/main-pg cut", &["cut short"]);
    has(
        dir.report("$S/riscv64/main-pg $S/x86_64/gmon.out").note("stale-profile"),
        &["another build"],
    );
}

#[test]
#[ignore = "needs MPICH"]
fn the_imbalance_of_an_mpi_job_shows() {
    let dir = Dir::new();
    dir.sh("mkdir out; mpicc -O1 -DBY_CLOCK -pg $T/ranks.c $T/demo.c -o prog; GMON_OUT_PREFIX=out/rank \
            mpirun -n 2 ./prog");
    let report = dir.report("prog out --per-process");
    assert_eq!(report.calls("consumeCpu1"), Some(200));
    let spread = &report.function("consumeCpu1")["per_process"];
    near(spread["max"].as_f64().unwrap() / spread["min"].as_f64().unwrap(), 3.0, 1.2);
    let worst = dir.report(&format!("prog {}", spread["worst"].as_str().unwrap()));
    assert_eq!(spread["max"], worst.own("consumeCpu1"));
}

#[test]
fn the_bsd_layouts_are_read_as_gprof_reads_them() {
    let dir = run_with_pg("cc -O0 -no-pie $T/cycle.c $T/driver.c");
    let glibc = dir.read("gmon.out");
    let bins = 2 * u32::from_le_bytes(glibc[37..41].try_into().unwrap());
    let (histogram, arcs) = glibc[61..].split_at(bins as usize);
    let arcs: Vec<_> = arcs.chunks(21).flat_map(|arc| [&arc[1..], &[0; 4]].concat()).collect();
    let expected = dir.report("prog gmon.out");
    for (header, format) in
        [(&[40 + bins, 0x5_1879, 100, 0, 0, 0][..], "4.4bsd"), (&[24 + bins, 0], "bsd")]
    {
        let header: Vec<_> = header.iter().flat_map(|word| word.to_le_bytes()).collect();
        dir.write("bsd", [&glibc[21..37], &header, histogram, &arcs].concat());
        assert_eq!(dir.report("prog bsd"), expected);
        let theirs = dir.sh(&format!("gprof -b -p -O {format} prog bsd"));
        assert_eq!(row(&theirs, "leaf")[3], expected.calls("leaf").unwrap().to_string());
        let mut odd = dir.read("bsd");
        odd[16] += 1;
        dir.write("odd", odd);
        dir.fails("soprof prog odd", &["odd: "]);
        dir.fails("head -c -3 bsd >cut; soprof prog cut", &["BSD layout is cut short"]);
    }
}
