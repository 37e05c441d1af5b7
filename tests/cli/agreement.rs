//! Every view gives the same answer, and leads to the line that can be changed.

use serde_json::Value;

use crate::support::*;

/// The line of the text that has all of `words`.
#[track_caller]
fn line_with<'t>(text: &'t str, words: &[&str]) -> &'t str {
    let found = text.lines().find(|line| words.iter().all(|word| line.contains(word)));
    found.unwrap_or_else(|| panic!("no line with {words:?} in:\n{text}"))
}

fn on_terminal(dir: &Dir, command: &str) -> String {
    dir.sh(&format!("NO_COLOR=1 COLUMNS=100 script -qec '{command}' /dev/null")).replace('\r', "")
}

#[test]
fn the_hottest_function_its_line_its_calls_and_its_time_per_call_are_the_same_everywhere() {
    let dir = Dir::with_inlined("0 12");
    let view = |options: &str| dir.sh(&format!("soprof {options}"));
    // These follow from the source.
    let (name, place, outermost, all) = ("walk", "inlined.c:26", 3, 3 * 8191);
    let (plain, grouped) = (all.to_string(), "24,573");

    let report = dir.report("--line");
    let function = report.function(name);
    assert_eq!((report.names()[0], &function["lines"][0]["line"]), (name, &26.into()));
    assert_eq!(
        (&function["calls"], &function["recursive_calls"]),
        (&outermost.into(), &(all - outermost).into())
    );
    let seconds = report.total(name) * report.0["seconds_per_sample"].as_f64().unwrap()
        / f64::from(outermost);
    let share = format!("{:.1}%", 100.0 * report.own(name) as f64 / report.samples() as f64);

    let summary = view("--format summary");
    let first = summary.lines().skip_while(|line| !line.ends_with("where")).nth(1).unwrap();
    let [own, _, calls, "↻", each, unit, function, line] =
        first.split_whitespace().collect::<Vec<_>>()[..]
    else {
        panic!("{summary}")
    };
    assert_eq!([own, calls, function, line], [&share, grouped, name, place]);
    let scale = if unit == "s" { 1.0 } else { 1e3 };
    near(each.parse::<f64>().unwrap() / scale, seconds, seconds / 100.0);
    has(&summary, &["--focus '^walk$'"]);

    let callers = view("--format callers");
    assert!(callers.starts_with(name), "{callers}");
    has(&callers, &[&format!("self {share}, calls {grouped},"), &format!("hottest line {place},")]);
    has(line_with(&view("--format tree"), &["walk ↻"]), &[&share]);
    let annotated = view("annotate");
    assert!(
        annotated.starts_with(name)
            && annotated.lines().next().unwrap().ends_with(&format!("{plain} calls"))
    );
    let self_time =
        |line: &&str| line.get(..8).and_then(|column| column.trim().parse::<u64>().ok());
    has(annotated.lines().max_by_key(self_time).unwrap(), &[" 26  "]);

    // gprof's layout has the outermost calls in the flat profile, and both kinds in the graph.
    let text = view("--line -p -q");
    let flat = line_with(&text, &[" walk"]).split_whitespace().collect::<Vec<_>>();
    assert_eq!(flat[3], "3");
    let scale = if text.contains(" ms/call") { 1e3 } else { 1.0 };
    near(flat[5].parse::<f64>().unwrap() / scale, seconds, 0.006 / scale);
    has(&text, &[&format!("3+{}", all - outermost)]);
    has(text.split("name and line\n").nth(1).unwrap().lines().next().unwrap(), &[name, place]);
    has(view("--format csv").lines().nth(1).unwrap(), &[name, ",3,true"]);
    has(&view("--format callgrind"), &["calls=3 "]);
    assert_eq!(
        folded(&view("--format folded")).iter().max_by_key(|stack| stack.1).unwrap().0.last(),
        Some(&name)
    );

    let page = page_data(&view("--format html"));
    let row = &page["functions"][page["leading"].as_u64().unwrap() as usize];
    let shown = [&row["name"], &row["calls"], &row["listing"]["hottest"]["line"], &row["perCall"]];
    assert_eq!(
        shown,
        [&Value::from(name), &all.into(), &26.into(), &format!("↻ {each} {unit}").into()]
    );

    dir.sh("soprof run -o old -- ./prog 0 11");
    let more = format!("+{}", 3 * 4096);
    assert_eq!(row_of_diff(&view("diff old soprof.data"), name), [&plain, &more]);
    has(
        &view("diff --format html old soprof.data"),
        &[&format!("<td>{plain}<td>{more}<td><code>walk")],
    );
}

fn row_of_diff<'t>(text: &'t str, name: &str) -> Vec<&'t str> {
    row(text, name)[6..8].to_vec()
}

#[test]
fn a_call_in_inlined_code_has_its_time_and_count_at_its_own_line() {
    let dir = Dir::with_inlined("200000 0");
    for options in ["", "--library x", "--hide printf"] {
        let annotated = dir.sh(&format!("soprof annotate --function '^format$' {options}"));
        let costly = line_with(&annotated, &["snprintf(", "(inlined at 18)"]);
        let total = costly.split('%').rev().nth(2).unwrap().split_whitespace().last().unwrap();
        assert!(total.parse::<f64>().unwrap() > 50.0, "{annotated}");
        has(line_with(&annotated, &["tick(ticks);"]), &[" 600000      11 "]);
        assert!(!line_with(&annotated, &["helper(text"]).contains("600000"), "{annotated}");
    }
    let callers = dir.sh("soprof --format callers --focus '^tick$' --focus '^_*snprintf$'");
    line_with(&callers, &["600,000", "format", "inlined.c:11 inlined at 18"]);
    line_with(&callers, &["format", "inlined.c:10 inlined at 18"]);
    let hidden = dir.report("--line --library x --hide '^[^f]|^f[^o]'");
    assert_eq!(hidden.function("format")["lines"][0]["line"], 10);
}

#[test]
#[ignore = "needs script(1)"]
fn time_in_libc_is_charged_to_the_line_of_the_library_that_calls_it() {
    let dir = Dir::with_inlined("200000 0");
    for options in ["", "--library x"] {
        let summary = dir.sh(&format!("soprof --format summary {options}"));
        line_with(&summary, &["format > ", "printf", "inlined.c:10"]);
        has(&summary, &["--focus '^format$'"]);
        assert!(summary.lines().count() <= 40);
        assert!(dir.sh(&format!("soprof --format callers {options}")).starts_with("format\n"));
        let annotated = on_terminal(&dir, &format!("soprof annotate {options}"));
        assert!(annotated.starts_with("format in libx.so"), "{annotated}");
        has(&annotated, &["with what it calls or inlines: inlined.c:10"]);
    }
    assert!(!dir.sh("soprof annotate --library x").contains("in libc.so"));
    // Self time stays what it is.
    assert_eq!(dir.report("--library x").own("format"), dir.report("").own("format"));
}

#[test]
#[ignore = "needs g++ and script(1)"]
fn time_in_standard_templates_is_charged_to_the_line_that_uses_them() {
    let dir = Dir::by_clock("g++ -O2 -g $T/containers.cpp", "$T/driver.c");
    let summary = dir.ok("soprof run -- ./prog 0.5").err;
    assert!(!summary.contains("--library libc"), "{summary}");
    line_with(&summary, &["count_prices > ", "_M_copy", "containers.cpp:12"]);
    let callers = dir.sh("soprof --format callers --focus ^count_prices");
    line_with(&callers, &["_M_copy", "  containers.cpp:12"]);
    let annotated = on_terminal(&dir, "soprof annotate");
    assert!(annotated.starts_with("count_prices in libx.so"), "{annotated}");
    assert!(!annotated.contains(" in libc.so"), "{annotated}");
    has(&annotated, &["that these lines call"]);
    has(&dir.sh("soprof annotate"), &[" in libc.so"]);
}

#[test]
fn without_counts_only_the_time_in_standard_libraries_is_charged() {
    let dir = Dir::with_inlined("200000 0");
    dir.sh("soprof run --no-count -- ./prog 200000 0");
    let summary = dir.sh("soprof --format summary");
    line_with(&summary, &["format > ", "printf", "inlined.c:10"]);
    assert!(
        !summary.lines().any(|line| line.contains("%") && line.contains("main > ")),
        "{summary}"
    );
}

#[test]
fn top_never_makes_a_view_deny_that_a_function_ran() {
    let dir = Dir::with_inlined("50000 6");
    let callers = dir.sh("soprof --format callers --focus '^main$' --top 1");
    // Besides its two counted callees, a sample can land in the parsing of its arguments.
    let report = dir.report("");
    let from_main = report.list("calls").filter(|call| report.name_of(&call["caller"]) == "main");
    let counts = Vec::from_iter(from_main.map(|call| call["count"].as_u64()));
    assert_eq!(Vec::from_iter(counts.iter().flatten().copied()), [3, 3]);
    let left_out = format!(" {} more", counts.len() - 1);
    assert!(callers.starts_with("main\n") && callers.contains(&left_out), "{callers}");
    dir.sh("soprof --top 1 -o top.json");
    for command in
        ["--format callers --focus ^main$ top.json", "annotate --function ^main$ --hide ^main$"]
    {
        dir.fails(&format!("soprof {command}"), &["narrowing has left out"]);
    }
}

#[test]
fn without_its_source_a_function_shows_only_its_hottest_lines() {
    let dir = Dir::new();
    let statements = "  for (int i = 0; i < 3000000; i++) sink += i;\n".repeat(60);
    dir.write("x.c", format!("volatile int sink;\nvoid run(void) {{\n{statements}}}\n"));
    dir.build("cc -O1 -g x.c", "$T/driver.c");
    dir.sh("soprof run --frequency 4000 -- ./prog; rm x.c");
    let rows = |text: &str| {
        text.lines()
            .filter(|line| line.starts_with(' ') && line.contains("% ") && !line.contains("line"))
            .count()
    };
    let brief = dir.sh("soprof annotate --library x");
    has(&brief, &["was not found", "Left out: ", "--function NAME"]);
    assert!(rows(&brief) <= 6 && rows(&dir.sh("soprof annotate --function ^run$")) > 20, "{brief}");
}

#[test]
fn the_where_column_is_aligned_whatever_the_names() {
    let dir = Dir::new();
    let (long_name, long_file) =
        ("a_very_long_name_".repeat(5), format!("{}.c", "long_file_".repeat(4)));
    let burner = |name: &str| {
        format!(
            "#include \"spin.h\"\nAPART void {name}(long turns) {{ for (volatile long i = 0; i < turns; i++); }}\n"
        )
    };
    dir.write(&long_file, burner("f"));
    dir.write(
        "x.c",
        burner(&long_name)
            + &format!("void f(long); void run(void) {{ f(1e8); {long_name}(1e8); }}"),
    );
    dir.build(&format!("cc -O1 -g -I$T x.c {long_file}"), "$T/driver.c");
    dir.sh("soprof run -- ./prog");
    for width in [60, 80, 100] {
        let summary = dir.sh(&format!("COLUMNS={width} soprof --format summary"));
        let column = |start: &str| {
            let line = line_with(&summary, &[start]);
            line[..line.find(start).unwrap()].chars().count()
        };
        assert_eq!([column("  x.c:"), column("  long_")], [column("  where"); 2], "{summary}");
    }
}

#[test]
#[ignore = "needs script(1)"]
fn a_person_is_only_reminded_of_the_notes_in_the_summary() {
    let dir = Dir::new();
    dir.build("cc -O2 -DBY_CLOCK $T/shares.c", "-DBY_CLOCK $T/driver.c");
    has(&dir.ok("soprof run -- ./prog 0.03").err, &["With only"]);
    for command in ["soprof --format tree", "soprof --format callers", "soprof -o report.html"] {
        let shown = on_terminal(&dir, command);
        assert!(
            shown.contains("for notes on few-samples") && !shown.contains("With only"),
            "{shown}"
        );
        has(&on_terminal(&dir, &format!("{command} --verbose")), &["With only"]);
        has(&dir.ok(command).err, &["With only"]);
    }
}

#[test]
#[ignore = "needs MPICH"]
fn a_job_ends_with_a_summary_of_all_ranks_or_says_that_it_is_of_one() {
    let dir = Dir::by_clock("cc -O2 -g $T/shares.c", "$T/driver.c");
    has(&dir.ok("mpiexec.mpich -n 2 soprof run -- ./prog 0.2").err, &["2 ranks."]);
    let threads = page_data(&dir.sh("soprof --format html"))["timeline"]["threads"].to_string();
    has(&threads, &["rank-0: prog", "rank-1: prog"]);
    // The other rank ends only once the first has printed.
    dir.write(
        "job",
        "[ $PMI_RANK = 0 ] || until grep -q Next: err; do sleep 0.1; done; ./prog 0.1",
    );
    dir.sh("timeout 60 mpiexec.mpich -n 2 soprof run -- sh job 2>err");
    has(&String::from_utf8(dir.read("err")).unwrap(), &["This is rank 0 of 2 alone."]);

    dir.sh("soprof run --frequency 5000 -- mpiexec.mpich -n 2 ./prog 0.3");
    let report = dir.report("--per-process");
    assert_eq!(report.list("inputs").count(), 2);
    let spread = &report.function("work")["per_process"];
    near(spread["max"].as_f64().unwrap() / spread["mean"].as_f64().unwrap(), 1.0, 0.2);
}
