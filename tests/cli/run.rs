//! The time that `soprof run` measures for an ordinary user, where perf is forbidden.
//! What each sample weighs is tested exactly in `src/record/session/tests`.

use crate::support::*;

const RUN: &str = "./ordinary soprof run --no-count";

fn planted(program: &str) -> Dir {
    Dir::by_clock("cc -O2 $T/planted.c", program).with_ordinary_user()
}

/// `arguments` are those of `host.c`: the seconds and the scene.
fn scene(flags: &str, arguments: &str) -> Report {
    let dir = Dir::by_clock(&format!("cc -O2 {flags} $T/shares.c"), "-pthread $T/host.c -ldl");
    let dir = dir.with_ordinary_user();
    dir.sh("cc -O1 -DBY_CLOCK -fPIC -shared $T/cycle.c -o one.so");
    dir.sh("cc -O2 -DBY_CLOCK -fPIC -shared $T/clones.c -o two.so");
    dir.sh(&format!("{RUN} -- sh -c './prog {arguments}'"));
    dir.report("")
}

#[test]
fn planted_shares_are_found_and_the_sampler_is_named() {
    let dir = planted("$T/driver.c");
    let said = dir.ok(&format!("{RUN} -- ./prog 2")).err;
    assert_eq!(said.matches("portable sampler").count(), 1, "{said}");
    let report = dir.report("");
    for (name, share) in [("sixty", 0.6), ("thirty", 0.3), ("ten", 0.1)] {
        near(report.share(name), share, 0.03);
    }
    near(report.seconds("main"), 2.0, 0.1);
    let stated = ["source", "sampler", "clock"].map(|field| report.0[field].as_str().unwrap());
    assert_eq!((stated, report.notes()), (["run", "portable", "cpu"], vec![]));
    let early = dir.report("--time ..0.5");
    assert!(early.own("sixty") > 0 && !early.names().contains(&"ten"));
}

#[test]
fn time_in_system_calls_goes_to_the_function_that_made_them() {
    let dir = Dir::by_clock("cc -O2 $T/syscalls.c", "$T/demo_main.c").with_ordinary_user();
    dir.sh(&format!("{RUN} -- ./prog 1"));
    let report = dir.report("");
    near(report.share("x1"), 0.25, 0.05);
    near(report.share("x2"), 0.75, 0.05);
    assert_eq!(report.names()[0], "getppid");
}

#[test]
fn sleep_counts_only_by_the_wall_clock() {
    let dir = planted("-Drun=run_and_sleep $T/driver.c");
    dir.sh(&format!("{RUN} -- ./prog 1"));
    near(dir.report("").seconds("run_and_sleep"), 1.0, 0.05);
    dir.sh(&format!("{RUN} --wall -- ./prog 1"));
    let report = dir.report("");
    assert_eq!(report.0["clock"], "wall");
    near(report.seconds("rest"), 2.0, 0.2);
    let waiting = report.table("waiting_samples");
    assert_eq!(waiting["clock_nanosleep"], report.own("clock_nanosleep"));
    // On a busy machine it also waits for a CPU.
    let running = report.samples() - waiting.values().sum::<u64>();
    near(running as f64 * report.0["seconds_per_sample"].as_f64().unwrap(), 1.0, 0.25);
    has(&dir.sh("soprof --format folded"), &["main;run_and_sleep;rest;", ";<waiting> "]);
}

#[test]
fn brief_sleeps_get_none_of_the_time_between_them() {
    let dir = planted("$T/driver.c");
    let source = "unsigned run_and_sleep(long);
        int main() { for (int i = 0; i < 1000; i++) run_and_sleep(1000000); }";
    dir.cc(source, "-lx");
    dir.sh(&format!("{RUN} -- ./a.out"));
    let report = dir.report("");
    assert!(report.share("compute") > 0.93 && report.seconds("compute") > 0.85);
}

#[test]
fn the_truncated_stacks_of_idle_threads_are_no_doubt_about_the_rest() {
    let dir = Dir::new();
    dir.cc(
        "APART void *park(void *bytes) { volatile char buffer[(long)bytes]; pause(); return (void *)(long)*buffer; }
        int main() { pthread_t thread; unsigned x = 1;
          pthread_create(&thread, 0, park, (void *)64); pthread_create(&thread, 0, park, (void *)64);
          SPIN(500000000, x) }",
        "",
    );
    dir.sh("soprof run --no-count --wall -- ./a.out");
    has(dir.report("--thread .").note("cut-stacks"), &["end in park", "alloca"]);
    let report = dir.report("");
    has(report.note("idle-threads"), &["2 threads", "wait in pause"]);
    // The stack of a thread that is just starting can be truncated too.
    let doubt = if report.notes().contains(&"cut-stacks") { report.note("cut-stacks") } else { "" };
    assert!(!doubt.contains("park"), "{doubt}");
}

#[test]
fn idle_threads_are_set_aside_and_threads_can_be_selected() {
    let dir = planted("-pthread $T/server.c");
    dir.sh(&format!("{RUN} --wall -- ./prog 40 50"));
    let report = dir.report("");
    has(report.note("idle-threads"), &["40 threads"]);
    // A pool's thread may be seen running once or twice as it starts, but its waiting is left out.
    let waited = report.table("total_waiting_samples").get("idle").copied().unwrap_or(0);
    assert!(report.0["idle_samples"].as_u64().unwrap() > 20 * waited.max(10));
    let named = |name: &str| report.list("threads").filter(|thread| thread["name"] == name).count();
    assert_eq!(named("worker"), 2);
    let pool = dir.report("--thread pool");
    assert!(pool.total("idle") > 10.0 * report.total("work") && !pool.names().contains(&"work"));
}

#[test]
fn threads_children_and_handlers_are_followed() {
    for (name, caller) in [("threads", "in_thread"), ("fork", "in_child"), ("handler", "main")] {
        assert!(scene("", &format!("1 {name}")).share(caller) > 0.9, "{name}");
    }
}

#[test]
fn closed_plugins_keep_their_own_samples() {
    let report = scene("", "1 plugins ./one.so ./two.so");
    let [one, two] = ["run (one.so)", "run (two.so)"].map(|name| report.share(name));
    assert!(one > 0.2 && two > 0.1 && one + two > 0.9 && report.share("in_plugins") > 0.9);
}

#[test]
fn deep_stacks_are_whole() {
    assert!(scene("", "1 deep").share("main") > 0.95);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn code_without_unwind_data_has_its_true_callers() {
    let report = scene("-fno-asynchronous-unwind-tables", "1 plain");
    assert!(report.share("main") > 0.95);
    let callers = report.callers("work");
    assert_eq!(Vec::from_iter(callers.iter().map(|call| call.0)), ["cheap", "costly"]);
    near(callers[0].3 / report.total("work"), 0.1, 0.03);
}

#[test]
fn a_static_program_behind_a_script_is_sampled() {
    let dir = Dir::new().with_ordinary_user();
    dir.sh("cc -O2 -static -DBY_CLOCK $T/driver.c $T/planted.c -o prog");
    dir.sh("printf '#!/bin/sh\\nexec ./prog 0.5' >wrapper; chmod +x wrapper");
    dir.sh(&format!("{RUN} -- ./wrapper; rm prog"));
    near(dir.report("").share("sixty"), 0.6, 0.08);
}

#[test]
fn a_kernel_too_old_for_tracing_is_named_and_nothing_runs() {
    let dir = Dir::new();
    dir.sh("cc -DOLD_WAITID $T/without_perf.c -o old_kernel");
    let command = "./old_kernel soprof run --sampler portable -- touch ran";
    dir.fails(command, &["needs Linux 4.7 or later", "soprof record"]);
    dir.sh("test ! -e ran");
}

#[test]
fn with_no_sampler_allowed_the_settings_are_named_and_nothing_runs() {
    let dir = Dir::new().with_ordinary_user();
    dir.sh("cc -DFORBIDDEN=SYS_ptrace $T/without_perf.c -o without_ptrace");
    let command = "./ordinary ./without_ptrace soprof run -- touch ran";
    dir.fails(command, &["forbids ptrace", "SYS_PTRACE", "perf cannot be used either"]);
    dir.fails("./ordinary soprof run --sampler perf -- touch ran", &["--sampler portable"]);
    dir.sh("test ! -e ran -a ! -e soprof.data; echo '#!/none' >bad; chmod +x bad");
    dir.fails("./ordinary soprof run -- ./bad", &["its interpreter does not exist"]);
    dir.sh("test ! -e soprof.data");
}

#[test]
fn a_recording_called_run_is_still_an_input() {
    let dir = planted("$T/driver.c");
    has(&dir.ok(&format!("{RUN} -o run -- ./prog 0.2")).err, &["--format tree ./run"]);
    assert_eq!(dir.sh("soprof run -p"), dir.sh("soprof -p run"));
    dir.sh(&format!("{RUN} -- true"));
}

#[test]
#[ignore = "needs Debian's python3-dev, R and MPICH"]
fn python_r_openmp_and_mpi_give_their_hot_functions() {
    let dir = Dir::by_clock("cc -O2 -g $T/demo.c", "$T/demo_main.c").with_ordinary_user();
    dir.sh("cc -O2 -fPIC -shared $(/usr/bin/python3-config --includes) $T/python_extension.c -o \
            spinner$(/usr/bin/python3-config --extension-suffix)
            cc -O2 -fPIC -shared $T/r_extension.c -o rext.so
            cc -O2 -fPIC -shared -fopenmp -DBY_CLOCK $T/openmp.c -o libomp_user.so
            cc -O2 -DBY_CLOCK $T/driver.c ./libomp_user.so -o openmp
            mpicc -O2 -DBY_CLOCK $T/ranks.c -L. -lx -Wl,-rpath,'$ORIGIN' -o ranks");
    dir.write("script.R", "dyn.load('./rext.so'); for (i in 1:5) invisible(.C('spin', 0L))");
    for (command, hottest) in [
        ("soprof run -- /usr/bin/python3 -c 'import spinner; spinner.spin()'", "kernel"),
        ("soprof run -- Rscript script.R", "kernel"),
        ("soprof run -- ./openmp 1", "run._omp_fn.0"),
        ("mpirun -n 2 soprof run -- ./ranks", "consumeCpu1"),
    ] {
        dir.sh(&format!("./ordinary {command}"));
        let names = dir.report("--names raw");
        assert_eq!(names.names()[0], hottest, "{command}");
    }
    let report = dir.report("--per-process");
    assert_eq!(report.function("consumeCpu1")["per_process"]["worst"], "soprof.data/rank-1");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs Debian's numpy with OpenBLAS"]
fn the_assembly_kernel_under_numpy_has_its_whole_stack() {
    let dir = Dir::new().with_ordinary_user();
    dir.write("job.py", "import numpy\na = numpy.ones((1000, 1000))\nfor _ in range(20): a @ a");
    dir.sh(&format!("OPENBLAS_NUM_THREADS=1 {RUN} -- /usr/bin/python3 job.py"));
    let report = dir.report("--focus ^dgemm_kernel");
    let kernel = report.names().into_iter().find(|name| name.starts_with("dgemm_kernel")).unwrap();
    assert!(report.total(kernel) > 20.0);
    assert_eq!(
        [report.total("cblas_dgemm"), report.total("Py_BytesMain")],
        [report.total(kernel); 2]
    );
}
