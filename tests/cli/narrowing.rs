//! `--library`, `--focus`, `--hide`, `--top` and `--per-process`, on counts and on stacks.

use crate::support::plant::{self, Plant};
use crate::support::*;

/// `app.so`'s f0 calls `libx.so`'s f1 and f2, which both call back into `app.so`'s f3.
fn stacks() -> Dir {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 4);
    dir.sh("cp libx.so app.so");
    let [main, one, two, callback] =
        [(1, 0), (2, 1), (2, 2), (1, 3)].map(|(object, n)| (object << 20) + first + 64 * n + 8);
    let line = |object: u64, name| {
        format!(
            "{:x}-{:x} r-xp 0 00:00 0 {}\n",
            object << 20,
            (object + 1) << 20,
            dir.path(name).display()
        )
    };
    let stacks = [
        (1, vec![main]),
        (10, vec![one, main]),
        (100, vec![callback, one, main]),
        (1000, vec![callback, two, two + 4, main]),
    ];
    dir.write(
        "p",
        plant::gperftools(8, false, &stacks, &(line(1, "app.so") + &line(2, "libx.so"))),
    );
    dir
}

#[test]
fn a_library_shows_what_each_entry_point_costs() {
    let dir = stacks();
    for name in ["libx.so", "x", "./libx.so"] {
        let report = dir.report(&format!("p --library {name}"));
        assert_eq!(
            (report.names(), &report.0["omitted_samples"]),
            (vec!["f3", "f1", "f2"], &1.into())
        );
        assert_eq!(report.callers("f1"), [("<outside>", "sampled", None, 110.0)]);
        assert_eq!(report.total("f2"), 1000.0);
    }
    has(
        &dir.sh("soprof p --library x"),
        &["1 function and 1 of 1111 samples", "Entry points", " 90.01%     10.00  f2"],
    );
    dir.fails("soprof p --library libz.so", &["libz.so", "libx.so and app.so"]);
}

#[test]
fn stacks_are_narrowed_exactly() {
    let dir = stacks();
    let folded = |options: &str| dir.sh(&format!("soprof p --format folded {options} | sort"));
    assert_eq!(folded("--focus f1"), "f0;f1 10\nf0;f1;f3 100\n");
    assert_eq!(folded("--hide 'f[03]'"), "f1 110\nf2;f2 1000\n");
    assert_eq!(folded("--top 1"), "f3 1100\n");
    assert_eq!(dir.report("p --top 2").total("f1"), 110.0);
    dir.sh("soprof p -o saved.json");
    assert_eq!(
        dir.report("saved.json --library x --hide f3"),
        dir.report("p --library x --hide f3")
    );
}

#[test]
fn hidden_time_goes_to_the_callers_by_their_counts() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 4);
    let arcs = [(Some(0), 2, 1), (Some(1), 2, 2), (None, 2, 1), (Some(2), 3, 5)];
    plant::graph(&Plant::new(&dir, "libx.so"), first, &[1, 2, 400, 40], &arcs).save(&dir, "p");
    let report = dir.report("libx.so p --hide f2");
    assert_eq!(report.table("self_samples"), [("f0", 101), ("f1", 202), ("f3", 40)].into());
    assert_eq!(
        (report.total("f0"), report.total("f1"), report.calls("f3")),
        (111.0, 222.0, Some(5))
    );
    assert_eq!(report.0["omitted_samples"], 100);

    let report = dir.report("libx.so p --focus f2");
    assert_eq!(
        (report.table("self_samples"), report.total("f1")),
        ([("f2", 400), ("f3", 40)].into(), 220.0)
    );
    has(
        &dir.ok("soprof libx.so p --top 1 --format csv").err,
        &["3 functions and 43 of 443 samples"],
    );
}

#[test]
fn the_spread_counts_an_input_without_the_function_as_zero() {
    let dir = Dir::new();
    let first = plant::blank_functions(&dir, 2);
    dir.sh("mkdir hosts; echo log >hosts/notes.txt");
    for (name, samples) in [("a", [10, 0]), ("b", [70, 3]), ("c", [10, 0])] {
        plant::graph(&Plant::new(&dir, "libx.so"), first, &samples, &[])
            .save(&dir, &format!("hosts/{name}"));
    }
    let text = dir.sh("soprof libx.so hosts -c --per-process");
    assert_eq!(row(&text, "f0"), ["0.10", "0.30", "0.70", "2.33", "hosts/b", "f0"]);
    assert_eq!(row(&text, "f1")[..3], ["0.00", "0.01", "0.03"]);
}

#[test]
fn top_leaves_the_time_by_object_alone() {
    let dir = Dir::new();
    let table = |arguments: &str| {
        let text = dir.sh(&format!("soprof -p {arguments}"));
        text[text.find("Time by object").unwrap()..text.find("Flat profile").unwrap()].to_owned()
    };
    dir.sh("soprof $S/tour/stacks --top 1 -o top.json");
    assert_eq!(table("$S/tour/stacks --top 1"), table("$S/tour/stacks"));
    assert_eq!(table("top.json"), table("$S/tour/stacks"));
}

#[test]
fn a_repeated_option_stands_for_the_union() {
    let dir = stacks();
    for (repeated, joined) in [
        ("--focus f1 --focus f2", "--focus 'f[12]'"),
        ("--hide f0 --hide f3", "--hide 'f[03]'"),
        ("--library x --library app.so", "--library app.so"),
    ] {
        assert_eq!(dir.report(&format!("p {repeated}")), dir.report(&format!("p {joined}")));
    }
    dir.fails("soprof p --library z --library x", &["--library z"]);
}
