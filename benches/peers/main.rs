//! Runs soprof beside its peers, on inputs that it makes in `build/bench`.
//!
//! Needs cc, clang, sprof, gprof, gperftools, perf, SQLite, ltrace, uftrace, valgrind and GNU time, and py-spy
//! with the interpreters that `.ci/run` installs. An argument selects the cases
//! whose name contains it. Inputs are kept, so delete the folder to make them anew.

mod latency;
mod measure;
mod scripts;
mod sizes;
mod startup;
mod tracing;

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use measure::{Cost, compare, make, measure, measure_for, once, shell, slowdown, verdict};

/// `make bench` names the binary that is shipped.
const SOPROF: &str = match option_env!("SOPROF") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_soprof"),
};
const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const COMPILE: &str = "/usr/bin/clang++ -O2 -c $T/heavy.cpp -o /dev/null";
const PERF: &str = "perf record -q --no-buildid-cache -e cpu-clock --call-graph dwarf -o perf.data";
const MINUTE: Duration = Duration::from_secs(60);

fn main() {
    let folder = Path::new(ROOT).join("build/bench");
    fs::create_dir_all(&folder)
        .and_then(|()| env::set_current_dir(&folder))
        .expect("a folder for the inputs");
    make("shim.so", "cc -shared -fPIC $T/sprof_shim.c -o shim.so");
    let cases: [(&str, fn()); 15] = [
        ("tree", tree),
        ("llvm", llvm),
        ("sqlite", sqlite),
        ("gperftools", gperftools),
        ("gmon", gmon),
        ("perf", perf),
        ("sizes", sizes::all),
        ("record", record),
        ("portable", portable),
        ("counting", counting),
        ("instructions", instructions),
        ("latency", latency::all),
        ("scripts", scripts::all),
        ("startup", startup::all),
        ("tracing", tracing::all),
    ];
    let wanted =
        env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    println!("{:34} {:>20} {:>20} {:>8}  target", "", "soprof", "peer", "ratio");
    cases.into_iter().filter(|(name, _)| name.contains(&wanted)).for_each(|(_, case)| case());
}

fn tree() {
    let [small, large] =
        [5_000, 50_000].map(|functions| against_sprof("", &tree_inputs(functions)));
    compare("5,000 functions, sprof", &small[0], &small[2], None);
    compare("50,000 functions, sprof", &large[0], &large[2], Some(100.0));
    // While sprof runs, a virtual machine may give its free memory back, and is slow to regain it.
    let [again] = measure([&format!("{SOPROF} {}", tree_inputs(50_000))]);
    compare("  with no pause between runs", &again, &large[2], None);
    compare("  summary", &large[1], &large[2], Some(300.0));
    let (time, memory) =
        (large[0].seconds / small[0].seconds, large[0].megabytes / small[0].megabytes);
    verdict(
        &format!(
            "  ten times the functions: {time:.1} times the time, {memory:.1} times the memory"
        ),
        "at most 12",
        time.max(memory) <= 12.0,
    );
}

fn tree_inputs(functions: usize) -> String {
    let name = format!("tree{functions}");
    fs::write(format!("{name}.c"), tree_source(functions)).expect("room for the source");
    make(
        &format!("lib{name}.so.profile"),
        &format!(
            "cc -O0 -falign-functions=32 -fPIC -shared \
             -Wl,-z,noseparate-code,-soname,lib{name}.so {name}.c -o lib{name}.so
             cc -O1 $T/driver.c -L. -l{name} -Wl,-rpath,. -o {name}
             LD_PROFILE=lib{name}.so LD_PROFILE_OUTPUT=. ./{name} 1"
        ),
    );
    format!("./lib{name}.so lib{name}.so.profile")
}

/// A binary tree of exported functions, each of which works a little and calls its children.
fn tree_source(functions: usize) -> String {
    let mut source = String::new();
    for index in (0..functions).rev() {
        let children =
            [2 * index + 1, 2 * index + 2].into_iter().filter(|&child| child < functions);
        let calls: String = children.map(|child| format!("f{child}(n); ")).collect();
        let _ =
            writeln!(source, "void f{index}(long n) {{ for (long i = 0; i < n; i++); {calls}}}");
    }
    source + &format!("void run(long turns) {{ f0(turns / {functions}); }}\n")
}

fn llvm() {
    let library = shell("ldd /usr/bin/clang++ | awk '/libLLVM/ { print $3 }'");
    let soname = library.rsplit('/').next().unwrap_or_default();
    make(
        &format!("{soname}.profile"),
        &format!("LD_PROFILE={soname} LD_PROFILE_OUTPUT=. {COMPILE}"),
    );
    for (name, flags, target) in [("libLLVM -p, sprof", "-p", 2.0), ("libLLVM, sprof", "", 1.0)] {
        let [ours, summary, theirs] = against_sprof(flags, &format!("{library} {soname}.profile"));
        compare(name, &ours, &theirs, Some(target));
        if flags == "-p" {
            verdict("  peak memory", "less", ours.megabytes < theirs.megabytes);
            compare("  summary", &summary, &theirs, Some(5.0));
        }
    }
}

fn sqlite() {
    make(
        "libsqlite3.so.0.profile",
        "LD_PROFILE=libsqlite3.so.0 LD_PROFILE_OUTPUT=. /usr/bin/sqlite3 <$T/workload.sql",
    );
    let [ours, _, theirs] = against_sprof("", "libsqlite3.so.0");
    compare("SQLite, sprof", &ours, &theirs, Some(1.0));
}

fn gperftools() {
    make("clang.prof", &format!("LD_PRELOAD=libprofiler.so.0 CPUPROFILE=clang.prof {COMPILE}"));
    let [ours, theirs] = measure([
        &format!("{SOPROF} -p clang.prof"),
        "google-pprof --text /usr/bin/clang++ clang.prof",
    ]);
    compare("clang -p, google-pprof", &ours, &theirs, Some(20.0));
}

fn gmon() {
    fs::write("program.c", tree_source(5_000)).expect("room for the source");
    make(
        "gmon",
        "cc -O0 -pg program.c $T/driver.c -o program; mkdir gmon; for run in $(seq 1000); do \
         GMON_OUT_PREFIX=gmon/$run ./program 0.01; done",
    );
    let files = shell("echo gmon/*");
    let [ours, gprof, cat] = measure([
        &format!("{SOPROF} program {files}"),
        &format!("gprof -b program {files}"),
        &format!("cat {files}"),
    ]);
    compare("1,000 gmon.out, gprof", &ours, &gprof, Some(5.0));
    compare("1,000 gmon.out, cat", &ours, &cat, None);
}

/// One run of each, because perf takes minutes.
fn perf() {
    let file = perf_data(500);
    let ours = once(&format!("{SOPROF} {file}"));
    let theirs = once(&format!("perf report --stdio --no-inline -i {file}"));
    compare("500 MB perf.data, perf report", &ours, &theirs, Some(1.0));
    verdict("  peak memory", "less", ours.megabytes < theirs.megabytes);
}

/// Of clang, which compiles until there are this many megabytes.
fn perf_data(megabytes: usize) -> String {
    let file = format!("perf{megabytes}.data");
    let enough = format!("[ $(stat -c %s {file}) -ge {megabytes}000000 ]");
    let record = format!("{PERF} -o {file} -F 5000 --max-size {megabytes}M");
    make(&file, &format!("{record} -- sh -c 'until {enough}; do {COMPILE}; done' || {enough}"));
    file
}

fn record() {
    let work = COMPILE.replace("$T", &format!("{ROOT}/testlibs"));
    let perf = format!("{PERF} -F 1000 {work}");
    let [ours, alone, perf] =
        measure([&format!("{SOPROF} record --stacks -o stacks {work}"), &work, &perf]);
    compare("record --stacks, clang alone", &ours, &alone, None);
    let cost = 100.0 * (ours.seconds / alone.seconds - 1.0);
    verdict(&format!("  {cost:.1}% slower"), "under 10%", cost < 10.0);
    compare("record --stacks, perf", &ours, &perf, None);
    let [ours, theirs] = ["stacks", "perf.data"].map(|name| {
        shell(&format!("du -sb {name} | cut -f1")).parse::<f64>().unwrap_or(f64::NAN) / 1e6
    });
    verdict(
        &format!("  {ours:.2} MB on disk against {theirs:.1} MB"),
        "a tenth",
        ours <= theirs / 10.0,
    );
}

fn portable() {
    make(
        "server",
        "cc -O2 -fPIC -shared $T/shares.c -o libshares.so
         cc -O2 -pthread $T/server.c ./libshares.so -o server",
    );
    let clang = COMPILE.replace("$T", &format!("{ROOT}/testlibs"));
    for (name, work, most) in [
        ("clang", &*clang, 1.05),
        ("SQLite", &sqlite_work(), 1.05),
        ("200 threads", "./server 197 200", 1.1),
    ] {
        let [alone, ours, perf] = measure_for(
            2 * MINUTE,
            [
                work,
                &format!("{SOPROF} run --no-count --sampler portable -o stacks -- {work}"),
                &format!("{PERF} -F 250 {work}"),
            ],
        );
        slowdown(&format!("portable sampler, {name}"), &ours, &alone, Some(most));
        slowdown("  perf record at the same rate", &perf, &alone, None);
    }
}

fn counting() {
    let work = sqlite_work();
    let run = |options| format!("{SOPROF} run {options} --library libsqlite3 -o stacks -- {work}");
    let [alone, ours, portable, ld_profile] = measure_for(
        MINUTE * 2,
        [
            &work,
            &run(""),
            &run("--sampler portable"),
            &format!("{SOPROF} record --library sqlite3 -o calls -- {work}"),
        ],
    );
    slowdown("counting, SQLite", &ours, &alone, Some(1.25));
    slowdown("  with the portable sampler", &portable, &alone, Some(1.25));
    slowdown("  LD_PROFILE", &ld_profile, &alone, None);

    // These take too long, and uftrace too much room, for all the work.
    let less = less_sqlite_work();
    let [alone, uftrace, callgrind] = measure([
        less,
        &format!("uftrace record --no-libcall --force -P .@libsqlite3 {less}"),
        &format!("valgrind --tool=callgrind --callgrind-out-file=callgrind.out {less}"),
    ]);
    slowdown("  uftrace, on less work", &uftrace, &alone, None);
    slowdown("  callgrind, on less work", &callgrind, &alone, None);

    make_tiny();
    let tiny = |threads| format!("{SOPROF} run -o stacks -- ./tiny {threads}");
    let [one_alone, two_alone, one, two] =
        measure_for(MINUTE / 2, ["./tiny 1", "./tiny 2", &tiny(1), &tiny(2)]);
    slowdown("counting, two threads against one", &two, &one, None);
    slowdown("  the same without soprof", &two_alone, &one_alone, None);

    let [prepared] =
        measure([&format!("{SOPROF} run --library LLVM -o stacks -- /usr/bin/clang++ --version")]);
    let line =
        format!("preparing libLLVM: {:.2} s, {:.0} MB", prepared.seconds, prepared.megabytes);
    verdict(&line, "under 2 s and 500 MB", prepared.seconds < 2.0 && prepared.megabytes < 500.0);
}

fn instructions() {
    let run = |library, work: &str| {
        format!("{SOPROF} run --instructions --library {library} -o stacks -- {work}")
    };
    let work = sqlite_work();
    let [alone, ours] = measure_for(MINUTE, [&work, &run("libsqlite3", &work)]);
    slowdown("instructions, SQLite", &ours, &alone, Some(1.5));

    let less = less_sqlite_work();
    let [alone, cachegrind, callgrind] = measure([
        less,
        &format!(
            "valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file=cachegrind.out {less}"
        ),
        &format!("valgrind --tool=callgrind --callgrind-out-file=callgrind.out {less}"),
    ]);
    slowdown("  cachegrind, on less work", &cachegrind, &alone, None);
    slowdown("  callgrind, on less work", &callgrind, &alone, None);

    let [prepared] = measure([&run("LLVM", "/usr/bin/clang++ --version")]);
    let line = format!("copying libLLVM: {:.2} s, {:.0} MB", prepared.seconds, prepared.megabytes);
    verdict(&line, "under 5 s and 1 GB", prepared.seconds < 5.0 && prepared.megabytes < 1000.0);
}

fn make_tiny() {
    make(
        "tiny",
        "cc -O2 -fPIC -shared -DLIBRARY $T/tiny.c -o libtiny.so
         cc -O2 -pthread $T/tiny.c ./libtiny.so -o tiny",
    );
}

fn less_sqlite_work() -> &'static str {
    make("less.sql", "sed -E 's/([1-9])0{4,}/\\10000/g' $T/workload.sql >less.sql");
    "/usr/bin/sqlite3 -init less.sql"
}

/// About two seconds of it.
fn sqlite_work() -> String {
    make(
        "work.sql",
        "for i in 1 2 3 4; do echo .open :memory:; cat $T/workload.sql; done >work.sql",
    );
    "/usr/bin/sqlite3 -init work.sql".into()
}

/// The text report, the summary, and sprof's report.
fn against_sprof(flags: &str, inputs: &str) -> [Cost; 3] {
    measure([
        &format!("{SOPROF} {flags} {inputs}"),
        &format!("{SOPROF} --format summary {inputs}"),
        &format!("sprof {flags} {inputs}"),
    ])
}
