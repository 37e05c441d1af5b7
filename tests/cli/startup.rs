//! `--startup`, against what is planted, against readelf, and against ld.so's own account.

use serde_json::Value;

use crate::support::*;

const LINK: &str = "-L. -Wl,--no-as-needed,-rpath,'$ORIGIN'";

/// `libmany.so` has a table of so many of its own functions, `libslow.so` a constructor that takes 50 ms of
/// CPU time and one that sleeps for 20 ms, and `libidle.so` nothing.
fn planted(functions: usize) -> Dir {
    let dir = Dir::new();
    let each = |text: fn(usize) -> String| String::from_iter((0..functions).map(text));
    let code = each(|index| format!(".globl f{index}\n.type f{index},@function\nf{index}: ret\n"));
    let table = each(|index| format!(".quad f{index}\n"));
    dir.write(
        "many.s",
        format!(".text\n{code}.data\n{table}.section .note.GNU-stack,\"\",@progbits\n"),
    );
    dir.cc(
        "__attribute__((constructor)) void works(void) { unsigned x = 1; SPIN(50000000, x) }
            __attribute__((constructor)) void sleeps(void) { usleep(20000); } void slow(void) {}",
        "-fPIC -shared -o libslow.so",
    );
    dir.sh("cc -shared many.s -o libmany.so; echo 'void idle(void) {}' | cc -xc - -fPIC -shared -o libidle.so");
    dir
}

#[track_caller]
fn startup<'r>(report: &'r Report, name: &str) -> &'r Value {
    let is_it = |object: &&Value| object["path"].as_str().unwrap().ends_with(name);
    &report.list("objects").find(is_it).unwrap_or_else(|| panic!("no {name}"))["startup"]
}

fn seconds(figures: &Value, what: &str) -> f64 {
    figures[format!("{what}_seconds")].as_f64().unwrap()
}

fn whole(figures: &Value) -> f64 {
    ["map", "relocate", "init"].iter().map(|what| seconds(figures, what)).sum()
}

#[test]
fn each_planted_library_gets_its_own_cost_whether_linked_or_opened() {
    let dir = planted(150_000).with_ordinary_user();
    dir.cc(
        "void f0(void), slow(void), idle(void); int main() { f0(); slow(); idle(); return 7; }",
        &format!("{LINK} -lmany -lslow -lidle -o linked"),
    );
    dir.cc("int main() { unsigned x = 1; SPIN(100000000, x) dlopen(\"absent.so\", RTLD_NOW); SPIN(100000000, x)
            return dlopen(\"libmany.so\", RTLD_NOW) && dlopen(\"libslow.so\", RTLD_NOW) && dlopen(\"libidle.so\", RTLD_NOW) ? 7 : 0; }", "-o opens");
    for (command, when, by) in [
        ("soprof run --startup ./linked", "before_main", "linked"),
        ("./ordinary soprof run --startup ./opens", "dlopen", "dlopen"),
    ] {
        let run = dir.run(&format!("rm -rf soprof.data; {command}"));
        assert_eq!(run.status, 7, "{}", run.err);
        has(&run.err, &["before main", "libmany.so", "150,00", "works", "sleeps"]);
        let report = dir.report("");
        let [many, slow, idle] =
            ["libmany.so", "libslow.so", "libidle.so"].map(|name| startup(&report, name));
        assert!(many["loaded_by"].as_str().unwrap().ends_with(by));
        assert_eq!(many["own_function_relocations"], 150_000);
        assert!(
            seconds(many, "relocate") > 0.8 * whole(many) && whole(idle) < 0.2 * whole(many),
            "{many} {idle}"
        );
        let constructor = |name: &str| {
            slow["constructors"].as_array().unwrap().iter().find(|at| at["name"] == name).unwrap()["seconds"].as_f64().unwrap()
        };
        near(constructor("works"), 0.05, 0.0075);
        assert!(constructor("sleeps") >= 0.019, "{slow}");

        let totals = &report.0["startup"];
        let parts: f64 = report
            .list("objects")
            .filter(|at| at["startup"].is_object())
            .map(|at| whole(&at["startup"]))
            .sum();
        let all = seconds(totals, "before_main") + seconds(totals, "dlopen");
        near(parts + seconds(totals, "unattributed"), all, 0.01 * all);
        assert!(
            seconds(totals, when) >= whole(many) + whole(slow)
                && seconds(totals, "unattributed") < 0.05,
            "{totals}"
        );
    }
}

#[test]
fn a_constructor_that_waits_gets_a_note_and_one_that_works_its_path_even_after_a_tail_call() {
    let dir = Dir::new();
    let screen = |body: &str, options: &str| {
        let inner =
            format!("APART void inner(void) {{ unsigned x = 1; {body} __asm__ volatile(\"\"); }}");
        let outer = "__attribute__((constructor)) void outer(void) { inner(); }";
        dir.cc(&format!("{inner}\n{outer}"), "-fPIC -shared -o libx.so");
        dir.cc("int main() { unsigned x = 1; SPIN(300000000, x) }", &format!("{LINK} -lx"));
        dir.sh(&format!("soprof run --startup {options} ./a.out; soprof --format startup"))
    };
    let waiting = screen("usleep(200000);", "");
    has(&waiting, &["Note (waiting-constructors)", "--wall"]);
    assert!(!waiting.contains("Hottest path"), "{waiting}");
    for (shown, path) in [
        (screen("usleep(200000);", "--wall"), ")\n  inner > usleep > "),
        (screen("SPIN(200000000, x)", ""), ")\n  inner\n"),
    ] {
        has(&shown, &["Hottest path in constructors", path]);
        assert!(!shown.contains("waiting-constructors"), "{shown}");
    }
}

#[test]
fn a_destructor_is_no_constructor_but_a_constructors_time_in_the_loader_is_its_own() {
    let dir = Dir::new();
    dir.cc(
        "#include <dlfcn.h>
        __attribute__((constructor)) void look_up(void) { for (int i = 0; i < 2000000; i++) dlsym(0, \"puts\"); }
        __attribute__((destructor)) void flush(void) { unsigned x = 1; SPIN(400000000, x) }",
        "-fPIC -shared -o libx.so",
    );
    let opener = "#include <dlfcn.h>\nint main() { dlclose(dlopen(\"./libx.so\", RTLD_NOW)); }";
    for (source, flags) in [("int main() {}", format!("{LINK} -lx")), (opener, String::new())] {
        dir.cc(source, &flags);
        let screen = dir.sh("soprof run --startup ./a.out; soprof --format startup");
        has(&screen, &[")\n  look_up > dlsym\n"]);
        assert!(!screen.contains("flush") && !screen.contains("waiting-constructors"), "{screen}");
    }
}

#[test]
fn each_slow_constructor_gets_a_path_that_ends_where_the_standard_library_begins() {
    let dir = Dir::new();
    dir.cc(
        "#include <regex.h>
        APART void compile_rules(void) {
          regex_t rule; mallopt(M_TRIM_THRESHOLD, 1 << 30);
          for (int i = 0; i < 2000; i++) {
            regcomp(&rule, \"(a|bc){1,90}[0-9]+\", REG_EXTENDED); regfree(&rule); } }
        __attribute__((constructor)) void rules(void) { compile_rules(); __asm__ volatile(\"\"); }
        __attribute__((constructor)) void dial(void) { usleep(300000); __asm__ volatile(\"\"); }",
        "-include malloc.h -fPIC -shared -o libx.so",
    );
    dir.cc("int main() {}", &format!("{LINK} -lx"));
    let screen = |options: &str| {
        dir.sh(&format!("soprof run --startup {options} ./a.out; soprof --format startup"))
    };
    let working = "\n  rules > compile_rules > regcomp\n";
    has(&screen(""), &[working, "Note (waiting-constructors)"]);
    has(&screen("--wall"), &[working, "Next hottest (", "\n  dial > usleep > <waiting>\n"]);
}

#[test]
fn the_numbers_of_relocations_are_readelfs() {
    let dir = Dir::with_demo();
    for (variable, kinds) in [("", "GLOB_DAT|_64 "), ("LD_BIND_NOW=1", "GLOB_DAT|_64 |JUMP_SLO")] {
        dir.sh(&format!("soprof run --startup -- env {variable} ./prog 0.01"));
        let count = |kinds: &str| {
            dir.sh(&format!(
                "readelf -rW libx.so | awk '{{ print $3 \" \" }}' | grep -cE '{kinds}'"
            ))
            .trim()
            .parse::<u64>()
            .unwrap()
        };
        let report = dir.report("");
        let figures = startup(&report, "libx.so");
        assert_eq!(
            [&figures["relative_relocations"], &figures["symbol_relocations"]],
            [count("RELATIVE"), count(kinds)]
        );
        assert_eq!(report.0["startup"]["programs"], 2);
    }
}

#[test]
fn constructors_run_once_in_order_with_their_arguments_and_caller_also_if_soprof_is_killed() {
    let dir = Dir::new();
    dir.cc("#include <link.h>
        #define SAYS(name, rank) __attribute__((constructor(rank))) void name(int count, char **words, char **variables) { \\
          Dl_info caller; dladdr(__builtin_return_address(0), &caller); \\
          printf(#name \" %d %s %d %s\\n\", count, words[0], variables == environ, caller.dli_fname); }
        SAYS(first, 101) SAYS(third, 103)
        __attribute__((constructor(102))) void second(void) { if (getenv(\"KILL\")) { kill(getppid(), SIGKILL); usleep(100000); } }
        long array_size(void) { for (ElfW(Dyn) *at = _DYNAMIC;; at++) if (at->d_tag == DT_INIT_ARRAYSZ) return at->d_un.d_val; }",
        "-fPIC -shared -o libx.so");
    dir.cc("long array_size(void); int main() { if (!getenv(\"KILL\")) printf(\"%ld\\n\", array_size()); }", "-lx");
    let alone = dir.sh("./a.out");
    assert_eq!(dir.sh("soprof run --startup ./a.out"), alone);
    assert_eq!(dir.sh("KILL=1 soprof run --startup ./a.out | cat") + "32\n", alone);
}

#[test]
fn a_program_without_glibcs_loader_runs_and_gets_a_note() {
    let dir = Dir::new();
    dir.cc("int main() { puts(\"ran\"); }", "-static");
    assert_eq!(dir.sh("soprof run --startup ./a.out"), "ran\n");
    has(dir.report("").note("startup-unmeasured"), &["a.out", "no dynamic loader"]);
    dir.fails(
        "soprof run ./a.out >/dev/null 2>&1; soprof --format startup",
        &["not timed", "--startup"],
    );
}

/// Runs the command before and after `cure`, and returns both reports.
fn advised(dir: &Dir, command: &str, kind: &str, words: &[&str], cure: &str) -> [Report; 2] {
    dir.sh(&format!("{command}; {command}; mv soprof.data before"));
    dir.sh(&format!("{cure}\n{command}; {command}"));
    let [before, after] = [dir.report("before"), dir.report("")];
    has(before.note(kind), words);
    assert!(!after.notes().contains(&kind), "{}", after.note(kind));
    [before, after]
}

#[test]
fn binding_its_own_functions_takes_away_a_librarys_lookups() {
    let dir = planted(50_000);
    dir.cc("void f0(void); int main() { f0(); return 0; }", "-lmany");
    let cure = "cc -shared many.s -Wl,-Bsymbolic-functions -o libmany.so";
    let reports = advised(
        &dir,
        "soprof run --startup ./a.out",
        "self-lookups",
        &["libmany.so (50,000, up to", "-Bsymbolic-functions"],
        cure,
    );
    let [before, after] = reports.each_ref().map(|report| startup(report, "libmany.so"));
    assert!(seconds(after, "relocate") < 0.5 * seconds(before, "relocate"), "{before} {after}");
    assert_eq!(after["own_function_relocations"], 0);

    let diff = dir.sh("soprof diff before soprof.data");
    has(&diff, &["Start-up", "libmany.so"]);
    let json: Value =
        serde_json::from_str(&dir.sh("soprof diff --format json before soprof.data")).unwrap();
    assert_eq!(json["startup"]["objects"][0]["name"], "libmany.so");
    has(
        &dir.sh("soprof --format html before"),
        &["id=\"startup\"", "<td class=\"left\">libmany.so"],
    );
    has(&dir.sh("soprof diff --format html before soprof.data"), &["Start-up"]);
    let table =
        |inputs: &str| dir.sh(&format!("soprof --format startup {inputs} | grep -v '^  soprof'"));
    dir.sh("soprof before -o saved.json");
    assert_eq!(table("saved.json"), table("before"));
    has(&table("before before"), &["in 2 programs", "libmany.so (2 times)"]);
}

#[test]
fn a_shorter_search_path_takes_away_the_failed_probes_that_ld_so_reports() {
    let dir = planted(1);
    dir.cc("void idle(void); int main() { idle(); return 0; }", "-lidle");
    dir.sh("for n in $(seq 300); do mkdir -p folders/$n; printf %s folders/$n:; done >path");
    let command = "LD_LIBRARY_PATH=$(cat path). soprof run --startup ./a.out";
    let missed = || {
        let lines = "LD_LIBRARY_PATH=$(cat path). LD_DEBUG=libs ./a.out 2>&1 | grep -c 'trying file.*libc.so.6'";
        dir.sh(lines).trim().parse::<u64>().unwrap() - 1
    };
    let before = missed();
    let reports = advised(&dir, command, "search-path", &["LD_LIBRARY_PATH"], ": >path");
    let probes =
        reports.each_ref().map(|at| startup(at, "libc.so.6")["failed_probes"].as_u64().unwrap());
    assert_eq!(probes, [before, missed()]);
}

#[test]
fn linking_as_needed_takes_away_a_library_that_supplies_no_symbol() {
    let dir = planted(1);
    dir.cc("void idle(void); int main() { idle(); return 0; }", &format!("{LINK} -lslow -lidle"));
    let cure = "cc -I$T main.c -L. -Wl,--as-needed,-rpath,'$ORIGIN' -lslow -lidle";
    let [before, after] = advised(
        &dir,
        "soprof run --startup ./a.out",
        "unused-library",
        &["libslow.so (up to", "--as-needed"],
        cure,
    );
    assert!(!before.note("unused-library").contains("libidle"));
    assert!(
        seconds(&after.0["startup"], "before_main")
            < seconds(&before.0["startup"], "before_main") - 0.04
    );
}

#[test]
fn hiding_its_own_variables_takes_away_a_librarys_lookups() {
    let dir = Dir::new();
    let variables = (0..30_000).map(|index| format!("int v{index}, *p{index} = &v{index};\n"));
    let run = "__attribute__((visibility(\"default\"))) void run(void) {}";
    dir.write("x.c", String::from_iter(variables) + run);
    let build = |flag: &str| format!("cc -fPIC -shared x.c {flag} -o libx.so");
    dir.sh(&build(""));
    dir.cc("void run(void); int main() { run(); return 0; }", "-lx");
    let reports = advised(
        &dir,
        "soprof run --startup ./a.out",
        "self-lookups",
        &["libx.so (30,000, up to", "-fvisibility=hidden and export only the interface"],
        &build("-fvisibility=hidden"),
    );
    let [before, after] = reports.each_ref().map(|report| startup(report, "libx.so"));
    assert!(seconds(after, "relocate") < 0.5 * seconds(before, "relocate"), "{before} {after}");
    assert_eq!(after["own_data_relocations"], 0);
}

/// `run` calls `step` over and over, and `libother.so` has `outside`.
fn with_calls(step: &str) -> Dir {
    let dir = Dir::new();
    dir.write("x.c", format!("{step}\n__attribute__((visibility(\"default\"))) void run(void) {{ for (int turn = 0; turn < 40000000; turn++) {{ step(); step(); step(); step(); }} }}"));
    dir.sh(&format!(
        "echo 'void outside(void) {{}}' | cc -O2 -xc - -fPIC -shared -o libother.so; {}",
        compile("")
    ));
    dir.cc("void run(void); int main() { run(); return 0; }", "-lx");
    dir
}

fn compile(flags: &str) -> String {
    format!("cc -O2 -fPIC -shared x.c {LINK} -lother {flags} -o libx.so")
}

#[test]
fn each_flag_takes_away_the_cost_at_run_time_that_it_is_named_for() {
    let own = "__attribute__((noipa)) void step(void) {}";
    let variable = "__thread int turns; __attribute__((noipa)) static void step(void) { turns++; }";
    for (step, options, kind, flag) in [
        (own, "--no-count", "plt-calls", "-Wl,-Bsymbolic-functions"),
        (own, "", "plt-calls", "-Wl,-Bsymbolic-functions"),
        (own, "--no-count", "plt-calls", "-fvisibility=hidden"),
        ("void outside(void);\n#define step outside", "--no-count", "plt-calls", "-fno-plt"),
        (variable, "--no-count", "tls-calls", "-ftls-model=initial-exec"),
        (variable, "--no-count", "tls-calls", "-mtls-dialect=gnu2"),
    ] {
        let dir = with_calls(step);
        // At the default rate, a fast processor leaves a stub too few samples for a note.
        let [_, after] = advised(
            &dir,
            &format!("soprof run --frequency 5000 {options} ./a.out"),
            kind,
            &["libx.so", flag],
            &compile(flag),
        );
        let is_cost = |name: &&str| {
            name.contains("__tls_get_addr") || ["step@plt", "outside@plt"].contains(name)
        };
        assert!(!after.names().iter().any(is_cost), "{flag}: {:?}", after.names());
    }
}

#[test]
#[ignore = "needs Debian's Python with SciPy"]
fn importing_scipy_names_its_costliest_libraries() {
    let dir = Dir::new();
    let screen = dir.ok("soprof run --startup -- /usr/bin/python3 -c 'import scipy.stats'").err;
    has(&screen, &["libopenblas", "dlopen", "more"]);
    assert!(screen.lines().count() <= 40, "{screen}");
    let report = dir.report("");
    assert!(
        report.list("objects").filter(|at| at["startup"]["init_seconds"].is_f64()).count() > 100
    );
}
