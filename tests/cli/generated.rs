//! Random libraries whose every call is known, under the real ld.so. A report may say less than
//! the truth, but whatever it does not mark as doubtful must hold.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::support::plant::Plant;
use crate::support::programs::{Dice, Program, Truth};
use crate::support::*;

const FLAGS: [&str; 8] = [
    "-O2",
    "-O2 -falign-functions=32",
    "-O2 -falign-functions=32 -fcf-protection",
    "-O1 -falign-functions=32",
    "-Os",
    "-O2 -falign-functions=32 -Wl,-Bsymbolic-functions",
    "-O2 -falign-functions=32 -fno-semantic-interposition",
    "-O2 -fno-optimize-sibling-calls",
];

/// How many statements of each kind were checked.
type Checked = BTreeMap<String, usize>;

fn check(seed: u64, dir: &Dir, checked: &mut Checked) {
    let mut dice = Dice::new(seed);
    let program = Program::random(&mut dice);
    let truth = program.truth();
    let mut flags = FLAGS[dice.below(FLAGS.len())].to_owned();
    if cfg!(not(target_arch = "x86_64")) {
        flags = flags.replace("-fcf-protection", "");
    }
    dir.write("x.c", program.library());
    dir.sh(&format!("cc {flags} -fPIC -shared -Wl,-soname,libx.so x.c -o libx.so"));
    if !dir.path("prog").exists() {
        dir.write("main.c", Program::main());
        dir.sh("cc -O1 main.c -L. -lx -Wl,-rpath,'$ORIGIN' -o prog");
    }
    dir.sh("rm -f libx.so.profile");
    dir.profile("./prog");

    let symbols = dir.sh("nm libx.so");
    let mut plant = Plant::new(dir, "libx.so");
    for name in truth.functions().into_iter().filter(|_| dice.below(2) == 0) {
        // The first bin that is wholly its own.
        plant.samples(hex(row(&symbols, name)[0]).next_multiple_of(4), 10);
    }
    plant.save(dir, "samples");
    let report = dir.report("libx.so libx.so.profile samples");
    let context = format!("seed {seed}, {flags}\n{}\n{truth:?}\n{}", program.library(), report.0);
    for (kind, holds) in statements(&report, &truth) {
        assert!(holds, "false: {kind}; {context}");
        *checked.entry(kind.split(' ').next().unwrap().into()).or_default() += 1;
    }
}

fn statements(report: &Report, truth: &Truth) -> Vec<(String, bool)> {
    let noted = |kind: &str| -> BTreeSet<_> {
        let notes = report.list("notes").filter(|note| note["kind"] == kind);
        let ids = notes.flat_map(|note| note["functions"].as_array().unwrap());
        ids.map(|id| report.name_of(id)).collect()
    };
    let (shared, jumped_to) = (noted("shared-counter"), noted("tail-calls"));
    let mut statements = Vec::new();
    for name in report.names().into_iter().filter(|name| Program::has(name)) {
        statements.push((format!("ran {name}"), truth.functions().contains(name)));
        let is_exact = report.function(name)["calls_exact"] == true;
        if let Some(calls) = report.calls(name).filter(|_| is_exact) {
            statements.push((format!("exact {name}"), calls == truth.calls_from_others(name)));
        }
        for (caller, origin, count, samples) in report.callers(name) {
            let real = truth.calls(caller, name);
            let holds = match (origin, count) {
                ("indirect", _) => jumped_to.contains(name),
                ("inferred", _) if samples == 0.0 => continue,
                (_, Some(count)) if is_exact && caller != name && !jumped_to.contains(name) => {
                    count == real
                }
                (_, Some(count)) if !shared.contains(name) => count <= real,
                _ => real > 0,
            };
            statements.push((format!("{origin} {caller} to {name}"), holds));
        }
    }
    statements
}

fn check_all(seeds: Range<u64>) {
    let (dir, mut checked) = (Dir::new(), Checked::new());
    seeds.clone().for_each(|seed| check(seed, &dir, &mut checked));
    // Doubting everything would pass too, so each kind of statement must still be made.
    for kind in ["counted", "exact", "indirect", "inferred", "tail"] {
        assert!(checked.get(kind) >= Some(&(seeds.clone().count() / 20)), "{checked:?}");
    }
}

#[test]
fn no_statement_about_a_random_library_is_false() {
    check_all(0..60);
}

#[test]
#[ignore = "takes a minute"]
fn nor_is_one_about_500() {
    check_all(60..500);
}
