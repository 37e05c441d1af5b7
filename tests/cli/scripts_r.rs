//! R's frames, against what is planted in the script and against Rprof.

use crate::support::scripts::*;
use crate::support::*;

fn check(dir: &Dir, run: &str, rscript: &str) {
    dir.sh(&format!("rm -rf out; export SECONDS_PLANTED=2; {run} -o out -- {rscript} -e 'source(\"planted.R\", keep.source=TRUE)'"));
    let report = dir.report("out");
    check_planted_lines(&report, "planted.R");
    assert_eq!(report.calls("kernel"), Some(8));
    let stacks = [
        "r::base::source;",
        "r::<top level>;r::calls_back;through_c;r::called_back;burn;kernel",
        "r::<top level>;r::compiled;r::compiled_callee;burn;kernel",
        "r::<top level>;r::passes_argument;r::forces;burn;kernel",
        "r::<top level>;r::stats::optimize;",
    ];
    has(&dir.sh("soprof out --format folded"), &stacks);
}

#[test]
#[ignore = "needs Debian's R and root"]
fn closures_get_their_packages_and_planted_lines_whether_compiled_or_not() {
    let dir = Dir::with_r();
    as_ordinary_user().iter().for_each(|run| check(&dir, run, "/usr/bin/Rscript"));
}

#[test]
#[ignore = "needs R 4.5 as Rscript4.5"]
fn so_do_they_where_bytecode_calls_bytecode_without_a_native_frame() {
    let dir = Dir::with_r();
    for run in ["soprof run", "./without_perf soprof run"] {
        check(&dir, run, "Rscript4.5");
    }
}

#[test]
#[ignore = "needs R"]
fn the_interpreters_work_for_a_base_function_is_named_after_that() {
    let dir = Dir::with_r();
    dir.write("job.R", "x <- runif(5e5)\nfor (i in 1:5) rank(x)\nfor (i in 1:2e7) i * 2\n");
    let summary = dir.ok("soprof run -- Rscript -e 'source(\"job.R\", keep.source=TRUE)'").err;
    let row = |place: &str| summary.lines().find(|line| line.contains(place)).expect(&summary);
    has(row("job.R:2"), &["r::base::rank"]);
    has(row("job.R:3"), &["the interpreter"]);
}

/// The depth of R's stack of protected objects differs for each, and at one it looks like the type of bytecode.
#[test]
#[ignore = "needs R"]
fn a_compiled_argument_has_its_own_line_at_any_depth_and_the_summary_shows_that() {
    let dir = Dir::with_r();
    dir.write(
        "job.R",
        "dyn.load('spinner.so')
        down <- function(n, argument) if (n > 0) down(n - 1, argument) else argument
        passes <- compiler::cmpfun(function(n) down(n, {
          .C('burn', 0.03)
        }))
        for (n in 1:32) tryCatch(passes(n), error = identity)",
    );
    let summary = dir.ok("soprof run -- Rscript -e 'source(\"job.R\", keep.source=TRUE)'").err;
    let report = dir.report("");
    assert!(line_totals(&report, "job.R")[&4] as f64 >= report.total("kernel"));
    has(
        summary.lines().find(|line| line.contains("job.R:4")).expect(&summary),
        &["passes", "spinner.so"],
    );
}

#[test]
#[ignore = "needs R"]
fn without_source_references_there_are_names_and_a_note_and_deep_stacks_are_whole() {
    let dir = Dir::with_r();
    dir.write(
        "job.R",
        "dyn.load('spinner.so')
        down <- compiler::cmpfun(function(n) if (n > 0) down(n - 1) else .C('burn', 0.5))
        invisible(down(200))",
    );
    // What the prompt reads has references then, but their lines count from each statement.
    for keeps in ["FALSE", "TRUE"] {
        dir.sh(&format!(
            "(echo 'options(keep.source={keeps})'; cat job.R) >all.R; soprof run -- Rscript all.R"
        ));
        let report = dir.report("");
        assert!(
            report.total("r::down") >= report.total("kernel")
                && report.total("Rf_ReplIteration") >= report.total("kernel")
        );
        assert_eq!(report.function("r::down")["line_totals"], serde_json::json!([]));
        has(report.note("no-script-lines"), &["keep.source=TRUE"]);
    }
}

#[test]
#[ignore = "needs Debian's R with Matrix"]
fn a_matrix_job_agrees_with_rprof_and_its_first_screen_names_line_library_and_function() {
    let dir = Dir::new().with_ordinary_user();
    dir.write("job.R", "library(Matrix)
        now <- function() sum(proc.time()[1:2])
        multiply <- function(a, end = now() + 3) {
          while (now() < end) a %*% a
        }
        add_up <- function(end = now() + 1) while (now() < end) for (i in 1:1e5) i + 1
        main <- function(a) { multiply(a); add_up() }
        a <- rsparsematrix(1000, 1000, 0.05)
        Rprof(Sys.getenv('RPROF'), interval = 0.01, line.profiling = TRUE, memory.profiling = TRUE, gc.profiling = TRUE)
        main(a)
        Rprof(NULL)");
    let job = "Rscript -e 'source(\"job.R\", keep.source=TRUE)'";
    let summary = dir.ok(&format!("./ordinary soprof run -- {job}")).err;
    has(
        summary.lines().find(|line| line.contains("job.R:4 multiply")).expect(&summary),
        &["cholmod_", "Matrix.so"],
    );

    // On a busy machine Rprof's timer can lose ticks, which shows in its total of the planted 4 s.
    for _ in 0..8 {
        dir.sh(&format!("RPROF=Rprof.out {job}"));
        if (dir.report("Rprof.out").seconds("r::main") - 4.0).abs() < 0.1 {
            break;
        }
    }
    let (ours, theirs) = (dir.report(""), dir.report("Rprof.out"));
    near(ours.total("r::multiply") / ours.total("r::main"), 0.75, 0.03);
    for name in ["r::multiply", "r::add_up"] {
        near(
            ours.total(name) / ours.total("r::main"),
            theirs.total(name) / theirs.total("r::main"),
            0.03,
        );
    }
    // R's own reader must find the same in its file.
    let read = |lines: &str, row: &str| {
        dir.write(
            "read.R",
            format!(
                "cat(summaryRprof('Rprof.out', lines = '{lines}')$by.total['{row}', 'total.time'])"
            ),
        );
        dir.sh("Rscript read.R").parse::<f64>().unwrap()
    };
    near(theirs.seconds("r::multiply"), read("hide", "\"multiply\""), 1e-6);
    let costliest = &theirs.function("r::multiply")["line_totals"][0];
    assert_eq!(costliest["line"], 4);
    near(costliest["samples"].as_f64().unwrap() * 0.01, read("show", "job.R#4"), 1e-6);
}
