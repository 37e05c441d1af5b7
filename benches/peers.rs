//! Runs soprof beside its peers, on inputs that it makes in `build/bench`.
//!
//! Needs cc, clang, sprof, gprof, gperftools, perf, sqlite3, uftrace, valgrind and GNU time. An argument selects the
//! cases whose name contains it. Inputs are kept, so delete the folder to make them anew.

use std::fmt::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

const SOPROF: &str = env!("CARGO_BIN_EXE_soprof");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const LEAST_ROUNDS: usize = 5;
const COMPILE: &str = "/usr/bin/clang++ -O2 -c $T/heavy.cpp -o /dev/null";
const PERF: &str = "perf record -q --no-buildid-cache -e cpu-clock --call-graph dwarf -o perf.data";
const MINUTE: Duration = Duration::from_secs(60);

struct Cost {
    seconds: f64,
    megabytes: f64,
    /// The time of each round.
    rounds: Vec<f64>,
}

fn main() {
    let folder = Path::new(ROOT).join("build/bench");
    fs::create_dir_all(&folder)
        .and_then(|()| env::set_current_dir(&folder))
        .expect("a folder for the inputs");
    make("shim.so", "cc -shared -fPIC $T/sprof_shim.c -o shim.so");
    let cases: [(&str, fn()); 8] = [
        ("tree", tree),
        ("llvm", llvm),
        ("sqlite", sqlite),
        ("gperftools", gperftools),
        ("gmon", gmon),
        ("record", record),
        ("portable", portable),
        ("counting", counting),
    ];
    let wanted =
        env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    println!("{:34} {:>20} {:>20} {:>8}  target", "", "soprof", "peer", "ratio");
    cases.into_iter().filter(|(name, _)| name.contains(&wanted)).for_each(|(_, case)| case());
}

fn tree() {
    let [small, large] = [5_000, 50_000].map(|functions| {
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
        let inputs = format!("./lib{name}.so lib{name}.so.profile");
        against_sprof(&inputs)
    });
    compare("5,000 functions, sprof", &small[0], &small[1], None);
    compare("50,000 functions, sprof", &large[0], &large[1], Some(100.0));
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
        let inputs = format!("{flags} {library} {soname}.profile");
        let [ours, theirs] = against_sprof(&inputs);
        compare(name, &ours, &theirs, Some(target));
        if flags == "-p" {
            verdict("  peak memory", "less", ours.megabytes < theirs.megabytes);
        }
    }
}

fn sqlite() {
    make(
        "libsqlite3.so.0.profile",
        "LD_PROFILE=libsqlite3.so.0 LD_PROFILE_OUTPUT=. /usr/bin/sqlite3 <$T/workload.sql",
    );
    let [ours, theirs] = against_sprof("libsqlite3.so.0");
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
    make("less.sql", "sed -E 's/([1-9])0{4,}/\\10000/g' $T/workload.sql >less.sql");
    let less = "/usr/bin/sqlite3 -init less.sql";
    let [alone, uftrace, callgrind] = measure([
        less,
        &format!("uftrace record --no-libcall --force -P .@libsqlite3 {less}"),
        &format!("valgrind --tool=callgrind --callgrind-out-file=callgrind.out {less}"),
    ]);
    slowdown("  uftrace, on less work", &uftrace, &alone, None);
    slowdown("  callgrind, on less work", &callgrind, &alone, None);

    make(
        "tiny",
        "cc -O2 -fPIC -shared -DLIBRARY $T/tiny.c -o libtiny.so
                  cc -O2 -pthread $T/tiny.c ./libtiny.so -o tiny",
    );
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

/// About two seconds of it.
fn sqlite_work() -> String {
    make(
        "work.sql",
        "for i in 1 2 3 4; do echo .open :memory:; cat $T/workload.sql; done >work.sql",
    );
    "/usr/bin/sqlite3 -init work.sql".into()
}

/// The median of the rounds' ratios, and their quartiles.
fn slowdown(name: &str, with: &Cost, alone: &Cost, most: Option<f64>) {
    let mut ratios: Vec<_> = with.rounds.iter().zip(&alone.rounds).map(|(a, b)| a / b).collect();
    ratios.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| ratios[ratios.len() * quarter / 4]);
    let line = format!(
        "{name:34} {:.2} s against {:.2} s: {median:.3}x ({low:.3} to {high:.3}), {} rounds",
        with.seconds,
        alone.seconds,
        ratios.len()
    );
    match most {
        Some(most) => verdict(&line, &format!("at most {most}x"), median <= most),
        None => println!("{line}"),
    }
}

fn against_sprof(arguments: &str) -> [Cost; 2] {
    measure([&format!("{SOPROF} {arguments}"), &format!("sprof {arguments}")])
}

fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .env("T", format!("{ROOT}/testlibs"))
        .output()
        .expect("a shell");
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

fn make(product: &str, script: &str) {
    if !Path::new(product).exists() {
        shell(script);
    }
}

fn measure<const N: usize>(commands: [&str; N]) -> [Cost; N] {
    measure_for(Duration::from_secs(4), commands)
}

/// Each command's median wall time, and its peak memory in a run that also warms up. The commands
/// take turns, so that a drift in the machine's speed affects them alike.
fn measure_for<const N: usize>(least: Duration, commands: [&str; N]) -> [Cost; N] {
    let run = |prefix: &[&str], command: &str| {
        let mut words = prefix.iter().copied().chain(command.split_whitespace());
        let mut process = Command::new(words.next().expect("a command"));
        process.args(words).env_remove("LD_LIBRARY_PATH").env("DEBUGINFOD_URLS", "");
        // sprof runs only with this.
        process.envs(command.starts_with("sprof").then_some(("LD_PRELOAD", "./shim.so")));
        let start = Instant::now();
        let status =
            process.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
        assert!(
            status.is_ok_and(|status| status.success()),
            "this failed or is not installed: {command:.200}"
        );
        start.elapsed()
    };
    let mut results = commands.map(|command| {
        run(&["/usr/bin/time", "-f", "%M", "-o", "peak"], command);
        (shell("cat peak").parse::<f64>().expect("GNU time's figure"), Vec::new())
    });
    let start = Instant::now();
    for round in 0.. {
        if round >= LEAST_ROUNDS && start.elapsed() > least {
            break;
        }
        results
            .iter_mut()
            .zip(commands)
            .for_each(|((_, times), command)| times.push(run(&[], command)));
    }
    results.map(|(kibibytes, mut times)| {
        let rounds = times.iter().map(Duration::as_secs_f64).collect();
        times.sort();
        Cost {
            seconds: times[times.len() / 2].as_secs_f64(),
            megabytes: kibibytes * 1024.0 / 1e6,
            rounds,
        }
    })
}

fn compare(name: &str, ours: &Cost, theirs: &Cost, target: Option<f64>) {
    let [ours_text, theirs_text] = [ours, theirs]
        .map(|cost| format!("{:.1} ms {:4.0} MB", 1e3 * cost.seconds, cost.megabytes));
    let ratio = theirs.seconds / ours.seconds;
    let line = format!("{name:34} {ours_text:>20} {theirs_text:>20} {ratio:7.2}x");
    match target {
        Some(target) => verdict(&line, &format!("{target}x"), ratio >= target),
        None => println!("{line}"),
    }
}

fn verdict(line: &str, target: &str, is_met: bool) {
    println!("{line:85}  {target}: {}", if is_met { "met" } else { "MISSED" });
}
