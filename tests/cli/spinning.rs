//! Spinning and imbalance in parallel runtimes, against what `team.c` plants.

use crate::support::*;

fn spinning_share(report: &Report) -> f64 {
    let rows = report.list("functions").filter(|function| function["kind"] == "spinning");
    rows.map(|row| row["self_samples"].as_f64().unwrap()).sum::<f64>() / report.samples() as f64
}

/// A busy machine makes any thread wait for the other, so the share is checked against the work alone.
#[track_caller]
fn check_that_the_rest_is_spinning(report: &Report, setting: &str) {
    near(report.seconds("stencil"), 1.2, 0.12);
    assert!(
        spinning_share(report) > 0.8 * (1.0 - report.share("stencil")),
        "{:?}",
        report.table("self_samples")
    );
    has(report.note("spinning"), &[setting]);
}

fn check_openmp(compiler: &str, setting: &str) {
    let dir = Dir::new();
    dir.sh(&format!("{compiler} -O2 -g -DBY_CLOCK -fopenmp $T/team.c"));
    // A thread that yields takes no time while a busy machine gives both threads one CPU.
    let summary = dir.ok("OMP_WAIT_POLICY=active KMP_USE_YIELD=0 soprof run ./a.out 3").err;
    has(
        &summary,
        &["<spinning in lib", "2 OpenMP threads. The worst imbalance is in stencil", "spinning"],
    );
    let report = dir.report("--per-thread");
    check_that_the_rest_is_spinning(&report, setting);
    has(
        report.note("imbalance"),
        &[&format!("{:.0}% of all time spinning", 100.0 * spinning_share(&report))],
    );
    let spread = &report.function("stencil")["per_thread"]["total"];
    near(spread["max"].as_f64().unwrap() / spread["min"].as_f64().unwrap(), 3.0, 0.4);
    has(&dir.sh("soprof --per-thread"), &["per thread, over 2 threads"]);

    // Threads that sleep still show their imbalance, and the setting takes the spinning away.
    dir.sh("OMP_WAIT_POLICY=passive soprof run ./a.out 3");
    assert!(
        dir.report("").notes().contains(&"imbalance") && spinning_share(&dir.report("")) < 0.03
    );
    dir.sh("OMP_WAIT_POLICY=passive soprof run ./a.out 1");
    assert!(!dir.report("").notes().iter().any(|kind| ["imbalance", "spinning"].contains(kind)));
}

#[test]
fn an_imbalance_in_libgomp_is_named_with_its_spinning_and_a_balanced_job_has_no_note() {
    check_openmp("cc", "GOMP_SPINCOUNT");
}

#[test]
#[ignore = "needs clang with libomp"]
fn so_it_is_in_llvms_runtime() {
    check_openmp("clang", "KMP_BLOCKTIME");
}

#[test]
fn an_imbalance_in_libc_is_named_by_its_caller_and_the_inlined_line() {
    let dir = Dir::new();
    dir.cc(
        "#line 1
        static inline void print(long number) { char text[400]; snprintf(text, 400, \"%f\", 1e300 / number); }
        int main() {
        #pragma omp parallel for num_threads(2)
          for (int part = 0; part < 2; part++) REPEAT(part ? 600000000 : 100000000, 100) print(pass);
        }",
        "-g -fopenmp",
    );
    dir.sh("OMP_WAIT_POLICY=passive soprof run ./a.out");
    has(dir.report("").note("imbalance"), &["is in main [_omp_fn.0]: ", "main.c:1, in print."]);
    has(
        &dir.sh("soprof --per-thread --format summary"),
        &["2 threads. The worst imbalance is in main [_omp_fn.0]: "],
    );
    dir.sh("soprof --per-thread -o saved.json");
    has(
        &dir.sh("soprof --format summary saved.json"),
        &["2 threads. The worst imbalance is in main [_omp_fn.0]: "],
    );
}

#[test]
fn going_to_sleep_is_not_spinning_and_a_brief_large_team_is_no_imbalance() {
    let dir = Dir::new();
    dir.cc(
        "int main() {
        #pragma omp parallel num_threads(8)
          { unsigned x = 1; SPIN(3000000, x) }
        #pragma omp parallel num_threads(2)
          for (int round = 0; round < 30000; round++) { unsigned x = 1; SPIN(10000, x)
        #pragma omp barrier
          }
        }",
        "-fopenmp",
    );
    dir.sh("GOMP_SPINCOUNT=0 soprof run ./a.out");
    let report = dir.report("");
    assert!(
        spinning_share(&report) < 0.03 && !report.notes().contains(&"imbalance"),
        "{:?}",
        report.table("self_samples")
    );
}

#[test]
fn tasks_that_run_within_a_barrier_are_work() {
    let dir = Dir::new();
    dir.cc(
        "APART void task(void) { unsigned x = 1; SPIN(5000000, x) }
        int main() {
        #pragma omp parallel num_threads(2)
        #pragma omp single
          for (int count = 0; count < 100; count++) {
        #pragma omp task
            task();
          }
        }",
        "-fopenmp",
    );
    dir.sh("soprof run ./a.out");
    let report = dir.report("");
    near(report.own("task") as f64 * report.0["seconds_per_sample"].as_f64().unwrap(), 0.5, 0.06);
}

#[test]
#[ignore = "needs Debian's numpy with OpenBLAS"]
fn openblas_spins_between_products_and_its_kernels_are_work() {
    let dir = Dir::new();
    dir.write(
        "job.py",
        "import numpy, time
a = numpy.ones((500, 500))
for _ in range(30):
    a @ a
    time.sleep(0.02)",
    );
    dir.sh("export OPENBLAS_NUM_THREADS=2; soprof run /usr/bin/python3 job.py
            OPENBLAS_THREAD_TIMEOUT=4 soprof run -o sooner /usr/bin/python3 job.py");
    let (usual, sooner) = (dir.report(""), dir.report("sooner"));
    has(usual.note("spinning"), &["OPENBLAS_THREAD_TIMEOUT"]);
    assert!(spinning_share(&sooner) < spinning_share(&usual), "{}", spinning_share(&sooner));
    let text = dir.sh("soprof --format folded");
    assert!(text.contains("dgemm_kernel"));
    for (frames, _) in folded(&text)
        .iter()
        .filter(|stack| stack.0.iter().any(|frame| frame.contains("dgemm_kernel")))
    {
        assert!(!frames.iter().any(|frame| frame.contains("spinning")), "{frames:?}");
    }
}

#[test]
#[ignore = "needs MPICH, and Open MPI under $OPEN_MPI"]
fn a_rank_that_polls_for_another_is_spinning() {
    let dir = Dir::new();
    let open_mpi = "-I$OPEN_MPI/include -L$OPEN_MPI/lib -Wl,-rpath,$OPEN_MPI/lib -lmpi";
    for (compile, launcher, setting) in [
        ("mpicc $T/team.c".into(), "mpiexec", "MPICH"),
        (
            format!("cc $T/team.c {open_mpi}"),
            "$OPEN_MPI/bin/mpirun --allow-run-as-root --oversubscribe",
            "mpi_yield_when_idle",
        ),
    ] {
        dir.sh(&format!("rm -rf soprof.data; {compile} -O2 -DBY_CLOCK -DRANKS; {launcher} -n 2 soprof run ./a.out 3"));
        let report = dir.report("");
        assert!(report.table("calls").is_empty(), "MPI's own libraries are not counted");
        has(report.note("spinning"), &[setting]);
        let in_calls: f64 = ["PMPI_Barrier", "PMPI_Allreduce", "PMPI_Recv"]
            .iter()
            .map(|name| report.share(name))
            .sum();
        assert!(
            spinning_share(&report) > 0.7 * in_calls,
            "{setting}: {:?}",
            report.table("self_samples")
        );
        near(report.seconds("stencil"), 1.2, 0.12);
    }
}

#[test]
#[ignore = "needs MPICH"]
fn a_rank_that_sleeps_is_named_and_not_the_one_that_waits_for_it() {
    let dir = Dir::new();
    dir.write(
        "late.c",
        "#include <mpi.h>
        #include <unistd.h>
        int main(int rank, char **arguments) {
          MPI_Init(0, 0); MPI_Comm_rank(MPI_COMM_WORLD, &rank);
          if (rank == 1) sleep(2);
          MPI_Barrier(MPI_COMM_WORLD); MPI_Finalize(); }",
    );
    let summary = |options: &str| {
        dir.sh(&format!("rm -rf soprof.data; mpiexec -n 2 soprof run {options} ./a.out"));
        dir.sh("soprof --format summary")
    };
    dir.sh("mpicc -O2 -g late.c");
    let on_cpu = summary("");
    has(&on_cpu, &["rank-1 was on a CPU for only"]);
    assert!(
        !on_cpu.contains("imbalance is in libmpi") && !on_cpu.contains("is in PMPI"),
        "{on_cpu}"
    );
    has(&summary("--wall"), &["imbalance is in main", "in rank-1"]);
}
