//! The views for people, time by line, and the pictures. `golden.rs` has the views' exact text.

use crate::support::plant::{self, Plant};
use crate::support::*;

fn recorded(compile: &str, seconds: f64) -> Dir {
    let dir = Dir::by_clock(compile, "$T/driver.c");
    dir.sh(&format!("soprof run --sampler portable -- ./prog {seconds}"));
    dir
}

/// The share in the first column of the line that has `name`.
#[track_caller]
fn share(text: &str, name: &str) -> f64 {
    let line = text.lines().find(|line| line.contains(name) && line.contains('%')).expect(text);
    line.split('%').next().unwrap().trim().parse().expect(line)
}

#[test]
fn the_views_give_the_shares_and_counts_that_the_source_has() {
    let dir = recorded("cc -O2 -g $T/shares.c", 1.0);
    let summary = dir.sh("soprof --format summary");
    has(
        &summary,
        &["./prog 1", "of CPU time", "shares.c:", "main > run > costly > work", "--focus '^work$'"],
    );
    assert!(share(&summary, " work ") > 85.0 && summary.lines().count() <= 40);
    let tree = dir.sh("soprof --format tree");
    near(share(&tree, "cheap"), 10.0, 3.0);
    assert_eq!(tree.matches("costly").count(), 1, "{tree}");
    let callers = dir.sh("soprof --format callers --focus '^work$'");
    near(share(&callers, "costly"), 90.0, 7.0);
    assert_eq!(row(&callers, "shares.c:10")[3..], ["1", "cheap", "shares.c:10"]);
    let hottest = &dir.report("--line").function("work")["lines"][0].clone();
    let file = hottest["file"].as_str().unwrap().rsplit('/').next().unwrap();
    has(&callers, &[&format!("hottest line {file}:{}, defined at shares.c:", hottest["line"])]);
    dir.fails("soprof --format callers --focus absent", &["no function that ran matches"]);
}

#[test]
fn the_next_commands_show_the_same_samples() {
    let dir = recorded("cc -O2 -g $T/shares.c", 0.3);
    let options =
        "--library libx --hide '^cheap$' --thread='-?prog' --time 0.. --names full --merge-clones";
    let summary = dir.sh(&format!("soprof --format summary {options}"));
    let commands = summary.lines().skip_while(|line| *line != "Next:").skip(1);
    let outputs = Vec::from_iter(commands.map(|command| dir.sh(command)));
    assert_eq!(outputs.len(), 4, "{summary}");
    assert!(outputs[1].contains("costly") && !outputs[1].contains("cheap"), "{}", outputs[1]);
    has(&summary, &[options]);
}

#[test]
fn unnamed_code_is_grouped_under_the_function_that_it_ran_beneath() {
    let dir = Dir::new();
    dir.write("x.map", "{ global: run; local: *; };");
    dir.build(
        "cc -O2 -s -DBY_CLOCK -Wl,--version-script=x.map $T/planted.c",
        "-DBY_CLOCK $T/driver.c",
    );
    let summary = dir.ok("soprof run --sampler portable -- ./prog 0.6").err;
    assert!(share(&summary, "3 unnamed under run") > 85.0, "{summary}");
    has(&summary.replace("\n  ", " "), &["without names, most of it in libx.so", "annotate --asm"]);
    has(&summary, &["\n  soprof --debug-dir DIR\n"]);

    // The group names its hottest member, and the next command is about that.
    let report = dir.report("");
    let hottest = report.names()[0];
    assert_eq!(row(&summary, hottest)[2..6], ["3", "unnamed", "under", "run"]);
    let (_, alone) = summary.split_once(&format!("single function is {hottest}, with ")).unwrap();
    near(share(alone, "%"), 60.0, 10.0);
    let next = summary.lines().find(|line| line.contains("--focus")).unwrap();
    assert!(dir.sh(next).starts_with(hottest));
    assert!(dir.sh(&format!("soprof --format callers --focus {hottest}")).starts_with(hottest));

    // Graver notes do not crowd out the one that explains the rows.
    let long =
        |kind| format!(r#"{{"kind":"{kind}","message":"{}","functions":[]}},"#, "so ".repeat(70));
    let notes = format!(r#""notes": [{}{}"#, long("time-outside"), long("cut-stacks"));
    dir.write("noted.json", dir.sh("soprof --format json").replace(r#""notes": ["#, &notes));
    let summary = dir.sh("soprof --format summary noted.json");
    has(&summary, &["(time-outside)", "without names", "more notes: cut-stacks"]);

    // A long name gives way to the address, and neither makes the summary longer.
    let saved = String::from_utf8(dir.read("noted.json")).unwrap();
    dir.write("long.json", saved.replace("libx.so", &format!("lib{}.so", "x".repeat(200))));
    let narrow = "COLUMNS=50 soprof --format summary long.json";
    assert!(dir.sh(narrow).lines().count() <= 40);
    // Without `--top`, the name in a stray sample's row could take the room.
    has(&dir.sh(&format!("{narrow} --top 1")), &[&hottest.replace("libx.so", "…")]);
}

#[test]
fn the_next_command_names_a_long_function_in_readable_words() {
    let dir = Dir::new();
    let (first, second) = ("allocate_registers", "emit_instructions");
    let name = |class: &str| format!("(anonymous namespace)::{class}::runOnMachineFunction");
    dir.write("x.folded", format!("main;{} 90\nmain;{} 10\n", name(first), name(second)));
    let summary = dir.sh("COLUMNS=120 soprof --format summary x.folded");
    let next = summary.lines().find(|line| line.contains("--focus")).expect(&summary);
    has(next, &["--focus allocate_registers::runOnMachineFunction "]);
    let callers = dir.sh(next);
    assert!(callers.starts_with(&name(first)) && !callers.contains(second), "{callers}");
}

#[test]
fn callers_spells_out_the_names_that_it_had_to_number() {
    let dir = Dir::new();
    let name = |kind: &str| format!("table<{kind}, {}>::insert", "allocator_".repeat(7));
    dir.write("x.folded", format!("{};find 90\n{};find 10\n", name("int"), name("char")));
    let callers = dir.sh("COLUMNS=80 soprof --format callers --focus find x.folded");
    near(share(&callers, "table<…>::insert #2"), 10.0, 0.01);
    has(&callers, &["#1 is table<int,", "#2 is table<char,"]);
}

#[test]
fn the_hottest_path_has_the_share_that_the_tree_gives_its_end() {
    let dir = Dir::new();
    dir.write("x.folded", "main;run;counter 50\nmain;run 30\nmain 20\n");
    let mut saved = dir.report("x.folded").0;
    saved["functions"][0]["kind"] = "overhead".into();
    dir.write("saved.json", saved.to_string());
    has(&dir.sh("soprof --format summary saved.json"), &["Hottest path (80.0%)\n  main > run\n"]);
    assert_eq!(row(&dir.sh("soprof --format tree saved.json"), "run")[0], "80.0%");
    assert!(dir.sh("soprof --format callers saved.json").starts_with("run\n"));
}

#[test]
fn run_counts_the_users_plugin_and_says_how_to_count_an_installed_one() {
    let dir = Dir::new();
    dir.write("host.c", "#include <dlfcn.h>\n\
        void host(void) { ((void (*)(long)) dlsym(dlopen(\"./package/plugin.so\", RTLD_NOW), \"run\"))(3e8); }");
    dir.write("main.c", "void host(void); int main(void) { host(); }");
    dir.sh("mkdir package; cc -O2 -fPIC -shared -DBY_CLOCK $T/shares.c -o package/plugin.so
            cc -fPIC -shared host.c -o libhost.so; cc main.c ./libhost.so -o prog; cc main.c host.c -o alone");
    for program in ["./prog", "./alone"] {
        dir.sh(&format!("soprof run -- {program}"));
        assert_eq!(dir.report("").calls("work"), Some(2), "{program}");
    }
    dir.cc("void host(void); int main() { int file = memfd_create(\"jit\", 0); if (ftruncate(file, 8192)) return 1;
            for (int shares = 0; shares < 2; shares++) mmap(0, 4096, PROT_READ | PROT_EXEC, shares ? MAP_SHARED : MAP_PRIVATE, file, 0);
            host(); }", "host.c");
    dir.sh("soprof run -- ./a.out");
    assert!(
        !dir.report("").notes().contains(&"not-counted"),
        "a compiler's file of code is no library"
    );
    dir.sh("mv package site-packages; ln -s site-packages package");
    let hint = "Count them instead with --library plugin.so,";
    has(&dir.ok("soprof run -- ./prog").err, &[hint]);
    for options in ["--library plugin.so", "--library libhost.so", "--no-count"] {
        assert!(!dir.ok(&format!("soprof run {options} -- ./prog")).err.contains(hint));
    }
}

#[test]
fn callers_looks_past_unnamed_code_to_a_function_with_a_name() {
    let dir = Dir::new();
    dir.write("x.map", "{ global: run; work; local: *; };");
    dir.build(
        "cc -O2 -s -DBY_CLOCK -Wl,--version-script=x.map $T/shares.c",
        "-DBY_CLOCK $T/driver.c",
    );
    dir.sh("soprof run --sampler portable -- ./prog 0.3");
    let callers = dir.sh("soprof --format callers --focus '^work$'");
    let (direct, further) = callers.split_once(" under").expect(&callers);
    assert!(direct.contains("libx.so+0x") && share(further, "run") > 85.0, "{callers}");
}

#[test]
#[ignore = "needs g++, Go and valgrind"]
fn a_line_has_the_time_of_all_that_it_inlines_or_calls() {
    let dir = Dir::new();
    dir.write(
        "x.cpp",
        "#include <algorithm>\n#include <vector>\n\
        __attribute__((noipa)) long lookup(int n) { std::vector<int> v(n); long hits = 0;\n\
        for (int i = 0; i < n; i++) { v[i] = i;\n\
        hits += std::find(v.begin(), v.end(), i) != v.end();\n\
        } return hits; }\n\
        extern \"C\" long run() { long few = lookup(30000);\n\
        return few + lookup(90000); }\n",
    );
    dir.build("g++ -O2 -g x.cpp", "$T/driver.c");
    dir.sh("soprof run --sampler portable -- ./prog 0");
    let on_line = |options: &str, function: &str, field: &str, line: u32| {
        let report = dir.report(&format!("--line {options}"));
        let mut lines = report.function(function)[field].as_array().unwrap().iter();
        let found =
            lines.find(|at| at["line"] == line && at["file"].as_str().unwrap().ends_with("x.cpp"));
        found.unwrap()["samples"].as_f64().unwrap() / report.total(function)
    };
    for options in ["", "--inlines"] {
        assert!(on_line(options, "lookup", "line_totals", 5) > 0.9);
        near(on_line(options, "run", "line_totals", 8), 0.9, 0.08);
    }
    near(on_line("--hide lookup", "run", "lines", 8), 0.9, 0.08);
    dir.sh("soprof --line -o saved.json; soprof -o x.pb.gz; soprof -o callgrind.out");
    near(on_line("saved.json", "run", "line_totals", 8), 0.9, 0.08);

    let listing = dir.sh("soprof annotate --function '^run$'");
    let total = row(&listing, "lookup(90000); }")[1].trim_end_matches('%');
    near(total.parse().unwrap(), 88.0, 10.0);
    let pprof = dir.sh("go tool pprof -top -lines -cum x.pb.gz | grep x.cpp");
    for line in ["x.cpp:5", "x.cpp:8"] {
        let figures = pprof.lines().find(|at| at.ends_with(line)).expect(&pprof);
        assert!(
            figures
                .split_whitespace()
                .nth(4)
                .unwrap()
                .trim_end_matches('%')
                .parse::<f64>()
                .unwrap()
                > 75.0
        );
    }
    assert_eq!(
        dir.sh("callgrind_annotate callgrind.out x.cpp | grep -c '=> .*lookup (1x)'"),
        "2\n"
    );
}

#[test]
#[ignore = "needs rustc"]
fn rust_generics_are_told_apart_by_their_arguments() {
    let dir = Dir::new();
    dir.write(
        "x.rs",
        "#[inline(never)] fn f<T>(x: T) -> T { std::hint::black_box(x) }
        #[unsafe(no_mangle)] extern \"C\" fn run() { f(1_u8); f(1_f32); f(2_f32); }",
    );
    dir.sh("rustc -g --edition 2024 --crate-type cdylib x.rs -o libx.so; cc $T/driver.c ./libx.so -o prog");
    dir.sh("soprof run -- ./prog 0");
    let report = dir.report("");
    let calls = |argument: &str| {
        report
            .table("calls")
            .into_iter()
            .find(|(name, _)| name.starts_with("x::f") && name.ends_with(argument))
    };
    assert_eq!([calls("<u8>").unwrap().1, calls("<f32>").unwrap().1], [1, 2]);
}

#[test]
#[ignore = "needs MPICH"]
fn a_job_opens_with_its_ranks_and_shows_who_waits() {
    let dir = Dir::by_clock("cc -O2 -g $T/demo.c", "$T/demo_main.c");
    dir.sh("mpicc -O2 -DBY_CLOCK $T/ranks.c -L. -lx -Wl,-rpath,'$ORIGIN' -o ranks
            mpirun -n 2 soprof run --wall -- ./ranks 0.5");
    let summary = dir.sh("soprof --format summary");
    assert!(
        summary.lines().nth(1).unwrap().starts_with("2 ranks. The worst imbalance"),
        "{summary}"
    );
    has(page_data(&dir.sh("soprof --format html"))["ranks"].as_str().unwrap(), &["2 ranks"]);
    let report = dir.report("--per-process");
    let finalize = report.names().into_iter().find(|name| name.ends_with("MPI_Finalize")).unwrap();
    assert_eq!(report.function(finalize)["per_process"]["total"]["worst"], "soprof.data/rank-0");
    has(&dir.sh("soprof -p --per-process"), &["Total seconds per process"]);
}

#[test]
fn a_library_answers_to_a_part_of_its_name_or_folder() {
    let dir = Dir::new();
    dir.sh("mkdir Numeric; cc -O2 -fPIC -shared -DBY_CLOCK $T/shares.c -o Numeric/libscipy_openblas64_.so
            cc -O2 -DBY_CLOCK $T/driver.c Numeric/*.so -o prog");
    for part in ["openblas", "numeric"] {
        dir.sh(&format!("soprof run --library {part} -- ./prog 0.1"));
        assert_eq!(dir.report(&format!("--library {part}")).calls("work"), Some(2));
    }
    dir.fails(
        "soprof --library scipy_openblsa",
        &["nothing in the profile matches", "are libscipy_openblas64_.so"],
    );
    dir.fails("soprof --library eri", &["nothing in the profile matches"]);
}

#[test]
fn a_minor_note_waits_for_verbose_and_grave_ones_come_first() {
    let dir = Dir::new();
    let mut saved = dir.report(SAMPLE).0;
    let note =
        |kind: &str, minor| serde_json::json!({"kind": kind, "message": "M.", "minor": minor});
    saved["notes"] =
        vec![note("cut-stacks", true), note("no-lines", false), note("stale-profile", false)]
            .into();
    dir.write("saved.json", saved.to_string());
    assert_eq!(
        dir.ok("soprof saved.json").err,
        "soprof: note (stale-profile): M.\nsoprof: note (no-lines): M.\n"
    );
    has(&dir.ok("soprof --verbose --format summary saved.json").err, &["note (cut-stacks)"]);
    assert!(dir.report("saved.json").notes().contains(&"cut-stacks"));
}

#[test]
fn thin_boxes_are_folded_and_say_so() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 5000);
    plant::graph(&Plant::new(&dir, "libx.so"), first, &[2; 5000], &[]).save(&dir, "p");
    has(
        &dir.sh("soprof libx.so p --format flamegraph"),
        &["5000 too thin to draw (10000 samples, 100.00%)"],
    );
}

#[test]
#[ignore = "needs script(1)"]
fn a_diff_has_pictures_and_says_what_it_could_have_shown() {
    let dir = recorded("cc -O2 -g $T/planted.c", 0.4);
    dir.sh("mv soprof.data old; soprof run --sampler portable -o new -- ./prog 1.2");
    dir.sh("soprof diff old new -o change.svg; soprof diff --inlines new old -o change.html");
    let fill = |file: &str| {
        let text = String::from_utf8(dir.read(file)).unwrap();
        text.split("<title>sixty (").nth(1).unwrap().split("fill=\"#").nth(1).unwrap()[..6]
            .to_owned()
    };
    assert!(fill("change.svg").starts_with("ff") && fill("change.html").ends_with("ff"));
    has(
        &String::from_utf8(dir.read("change.html")).unwrap(),
        &["<td class=\"faster\">-0.", "<code>sixty</code>"],
    );
    has(
        &dir.ok("soprof diff --fail-above 5 old old").err,
        &["The gate of 5% passed", "of sampling noise"],
    );
    let shown = dir.sh("script -qec 'soprof diff old old' /dev/null");
    has(&shown, &["can show a change in total time of", "with smaller or similar changes"]);
    assert!(!shown.contains("sixty") && dir.sh("soprof diff old old").contains("sixty"));
}

#[test]
#[ignore = "needs g++"]
fn inlined_standard_code_is_charged_to_the_line_that_uses_it() {
    let dir = Dir::new();
    let source = "#include <algorithm>\n#include <vector>\n\
                  extern \"C\" unsigned run(unsigned long) {\n\
                  std::vector<int> all(10000); unsigned found = 0;\n\
                  for (int i = 1; i < 200000; i++)\n\
                  found += std::find(all.begin(), all.end(), i) != all.end();\n\
                  return found; }\n";
    dir.write("x.cpp", source);
    dir.build("g++ -O2 -g x.cpp", "$T/driver.c");
    dir.sh("soprof run -- ./prog");
    has(&dir.sh("soprof --line -p --top 1"), &["/include/c++/"]);
    has(&dir.sh("soprof --format summary"), &["x.cpp:6"]);
    has(&dir.sh("soprof --format callers"), &["hottest line x.cpp:6"]);
    has(&dir.sh("script -qec 'soprof annotate' /dev/null"), &["calls or inlines: x.cpp:6"]);
}

#[test]
fn a_recursive_function_has_one_time_per_call_in_every_report() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 2);
    let arcs = [(Some(0), 1, 2), (Some(1), 1, 98)];
    plant::graph(&plant::Plant::new(&dir, "libx.so"), first, &[0, 300], &arcs).save(&dir, "p");
    // Two outermost calls took three seconds.
    assert_eq!(row(&dir.sh("soprof -p libx.so p"), "f1")[3..6], ["2", "1.50", "1.50"]);
    let summary = dir.sh("soprof --format summary libx.so p");
    assert_eq!(row(&summary, "f1")[2..6], ["100", "↻", "1.50", "s"]);
    has(&summary, &["↻ is per outermost call"]);
}

#[test]
fn a_shared_counter_has_one_mark_in_every_report() {
    let dir = Dir::new();
    let mut report = dir.report(SAMPLE);
    let shared = serde_json::json!({"calls": 7, "calls_exact": false, "doubt": "shared-counter"});
    report.0["functions"][0].as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
    dir.write("saved.json", report.0.to_string());
    for format in ["text", "summary", "callers"] {
        has(&dir.sh(&format!("soprof --format {format} saved.json")), &[" 7*"]);
    }
}
