//! `soprof run --latency`, against the durations and the numbers of calls in the programs' source.

use crate::support::*;

#[test]
fn planted_durations_are_found_with_exact_numbers_of_calls() {
    let report =
        Dir::with_timed_calls().time("--latency '^(brief|middling)$' --latency lengthy", "planted");
    for (name, calls, seconds) in
        [("brief", 20_000, 10e-6), ("middling", 200, 1e-3), ("lengthy", 9, 50e-3)]
    {
        assert_eq!(report.timed_calls(name), [calls, 0, 0]);
        ["min", "p50"]
            .into_iter()
            .for_each(|figure| near(report.duration(name, figure), seconds, seconds / 20.0));
        let (call, stack) = report.slowest(name);
        assert_eq!(call["seconds"], report.duration(name, "max"));
        assert_eq!(
            (call["arguments"][0].as_f64(), stack[0], stack[2]),
            (Some((seconds * 1e9).round()), name, "main")
        );
    }
    assert_eq!(report.calls("brief"), None);
}

#[test]
fn a_call_that_ends_by_a_tail_call_is_timed_to_its_end() {
    let dir = Dir::with_timed_calls();
    for more in ["", "--latency '^(hidden|middling)$'", "--library libx.so", "--instructions"] {
        let report = dir.time(&format!("--latency ^by_ {more}"), "tails");
        for (name, seconds) in
            [("by_jump", 1e-3), ("by_plt", 1e-3), ("by_pointer", 1e-3), ("by_libc", 2e-3)]
        {
            assert_eq!(report.timed_calls(name), [50, 0, 0], "{name} {more}");
            assert!(
                (seconds..1.5 * seconds).contains(&report.duration(name, "min")),
                "{name} {more}"
            );
        }
        match more.split(' ').next() {
            Some("--latency") => {
                assert_eq!(["hidden", "middling"].map(|name| report.timed_calls(name)[0]), [50, 75])
            }
            Some("") => {}
            _ => assert_eq!(report.calls("by_jump"), Some(50)),
        }
    }
}

#[test]
fn a_wait_for_the_patching_of_a_tail_call_is_reported() {
    let dir = Dir::with_timed_calls();
    for (name, waits) in [("by_libc", true), ("by_jump", false)] {
        dir.time(&format!("--latency ^{name}$"), "tails");
        let view = dir.sh("soprof --format latency");
        assert_eq!(view.contains("Threads waited "), waits, "{view}");
    }
}

#[test]
fn a_tail_call_leaves_the_c_library_of_other_programs_alone() {
    let dir = Dir::new();
    dir.cc(
        "APART int work(const char *text) { return puts(text); }
        int main() { work(\"\"); return system(\"grep -A20 'r-xp.*/libc[.]so' /proc/self/smaps\"); }",
        "",
    );
    let maps = dir.sh("soprof run --latency ^work$ ./a.out");
    let copied = maps.lines().find(|line| line.starts_with("Anonymous:")).expect(&maps);
    assert!(copied.ends_with(" 0 kB"), "{maps}");
    assert_eq!(dir.report("").timed_calls("work"), [1, 0, 0]);
}

#[test]
fn recursion_threads_forks_and_signals_lose_no_call() {
    let dir = Dir::with_timed_calls();
    for (scene, calls) in
        [("threads", [160_000, 0, 0]), ("forks", [33, 0, 0]), ("deep", [1023, 1977, 0])]
    {
        assert_eq!(dir.time("--latency ^recurse", scene).timed_calls("recurse"), calls);
    }
    let report = dir.time("--latency '^(recurse|sized|by_pointer)' --by '*arg2'", "signals");
    assert_eq!(
        ["sized", "by_pointer"].map(|name| report.timed_calls(name)),
        [[2_000_000, 0, 0], [2_000_001, 0, 0]]
    );
    assert!(matches!(report.timed_calls("recurse"), [(4_000_001..), 0, 0]));
}

#[test]
fn a_fork_gets_no_counters_that_were_mapped_only_after_it() {
    let dir = Dir::new();
    // A child fills the addresses at which its parent's next counters go.
    dir.cc(
        r#"#include <sys/wait.h>
           volatile int is_over, calls;
           APART void work(void) { calls++; }
           void *idle(void *unused) { usleep(100000); return unused; }
           void *fork_often(void *unused) {
             for (int status; !is_over; status && puts("a child's memory was written")) {
               if (fork()) { wait(&status); continue; }
               char *blocks[1024], pages[256];
               for (int i = 0; i < 1024; i++) blocks[i] = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
               work();
               for (int i = 0; i < 1024; i++)
                 for (int page = mincore(blocks[i], 1 << 20, (unsigned char *)pages); page < 256; page++)
                   if (pages[page] & 1) _exit(1);
               _exit(0);
             }
             return unused;
           }
           int main(void) {
             pthread_t forkers[3];
             for (int i = 0; i < 3; i++) pthread_create(&forkers[i], NULL, fork_often, NULL);
             for (int i = 0; i < 40; i++) pthread_create(&(pthread_t){0}, NULL, idle, NULL), usleep(300);
             is_over = 1;
             for (int i = 0; i < 3; i++) pthread_join(forkers[i], NULL);
           }"#,
        "-o prog",
    );
    for _ in 0..8 {
        assert_eq!(dir.sh("soprof run --latency ^work$ -- ./prog"), "");
        assert!(!dir.report("").notes().contains(&"not-timed"));
    }
}

#[test]
fn a_call_whose_end_is_not_seen_gets_no_duration() {
    let dir = Dir::with_timed_calls();
    for scene in ["throws", "longjmps"] {
        let report = dir.time("--latency call_back", scene);
        assert_eq!(report.timed_calls("call_back"), [50, 50, 0]);
        assert!(report.duration("call_back", "p90") < 3e-3);
        has(report.note("not-timed"), &["50 calls whose end was not seen"]);
    }
    let report = dir.time("--latency call_back", "coroutines");
    assert_eq!(report.timed_calls("call_back").iter().sum::<u64>(), 100);
    near(report.duration("call_back", "min"), 2e-3, 1e-4);
}

#[test]
fn a_call_that_never_ends_is_the_slowest() {
    let dir = Dir::with_timed_calls();
    let report = dir.time("--latency call_back --wall", "hangs");
    assert_eq!(report.timed_calls("call_back"), [1, 0, 1]);
    let (call, _) = report.slowest("call_back");
    assert!(
        call["running"] == true
            && call["arguments"][1] == 42
            && call["seconds"].as_f64() > Some(0.1)
    );
    has(&dir.sh("soprof --format latency"), &["Still running at the end: 1 call.", "> "]);
    has(dir.report("--slower-than 100ms").names()[0], &["pause"]);
    assert_eq!(
        dir.time("--latency call_back", "hangs-deep").timed_calls("call_back"),
        [0, 3977, 1023]
    );
}

#[test]
fn calls_are_grouped_by_an_argument_and_a_bad_pointer_does_no_harm() {
    let (dir, negative) = (Dir::with_timed_calls(), Some(i64::MIN));
    let groups = dir.time("--latency ^sized --by arg3", "sizes").groups("sized");
    assert_eq!(groups, [(negative, 40), (Some(0), 10), (Some(1), 20), (Some(512), 34)]);
    let groups = dir.time("--latency ^sized --by '*arg2'", "sizes").groups("sized");
    assert_eq!(groups, [(negative, 30), (Some(0), 40), (Some(2), 10), (Some(4096), 20), (None, 4)]);
    has(&dir.sh("soprof --format latency"), &["*arg2", "4,096 to 8,191", "negative", "unreadable"]);
}

#[test]
#[ignore = "needs gfortran and OpenBLAS"]
fn a_fortran_callers_matrix_sizes_come_out_as_planted() {
    let dir = Dir::new().with_ordinary_user();
    dir.write(
        "main.f90",
        "program multiply
           real(8), save :: a(300, 300) = 1, c(300, 300)
           do i = 1, 6030
             n = merge(300, 3, i > 6000)
             call dgemm('N', 'N', n, n, n, 1d0, a, 300, a, 300, 0d0, c, 300)
           end do
           print '(i0)', int(c(1, 1))
         end",
    );
    dir.sh("gfortran -O2 main.f90 -l:libopenblas.so.0 -o prog");
    let report = dir.time("--latency '^dgemm_$' --by '*arg3'", "");
    assert_eq!(report.groups("dgemm_"), [(Some(2), 6000), (Some(256), 30)]);
    assert!(report.duration("dgemm_", "p999") > 100.0 * report.duration("dgemm_", "p50"));
}

#[test]
fn a_plugin_a_stripped_function_and_an_ifunc_are_timed() {
    let dir = Dir::with_timed_calls();
    let address = dir.symbol("libx.so", "hidden").start;
    dir.cc(
        r#"#include <string.h>
           int main(int count, char **words) {
             long sum = 0;
             for (int round = 0; round < 3; round++) {
               void *plugin = dlopen("./libx.so", RTLD_NOW);
               sum += ((long (*)(long))dlsym(plugin, "by_jump"))(1000) + !!memrchr(words[0], 'p', 6) + dlclose(plugin);
             }
             printf("%ld\n", sum);
           }"#,
        "-fno-builtin -o prog; strip libx.so",
    );
    let name = format!("libx.so+{address:#x}");
    let report = dir.time(&format!("--latency {name} --latency '^memrchr$'"), "");
    assert_eq!(report.timed_calls(&name), [3, 0, 0]);
    let others = report.list("functions").filter(|function| function["name"] != name.as_str());
    assert_eq!(
        Vec::from_iter(others.filter_map(|function| function["latency"]["calls"].as_u64())),
        [3]
    );
}

#[test]
fn a_function_that_cannot_have_probes_is_not_said_to_have_no_calls() {
    let dir = Dir::new().with_ordinary_user();
    dir.write("x.c", "int unused(int x) { return x; } int last(int x) { return x + 1; }");
    dir.sh("cc -O2 -fcf-protection=none -fno-align-functions -fno-toplevel-reorder -fPIC -shared x.c -o libx.so");
    dir.cc("int last(int); APART int idle(void) { return getpid() + 1; } int main(void) { return last(-1); }", "-lx -o prog");
    let report = dir.time("--latency '^(last|idle)$'", "");
    has(report.note("not-timed"), &["last was not timed"]);
    assert!(report.list("functions").all(|at| at["latency"].is_null() == (at["name"] != "idle")));
    has(&dir.sh("soprof --format latency"), &["No call was seen of idle."]);
}

#[test]
fn a_pattern_that_matches_nothing_or_too_much_is_named() {
    let dir = Dir::with_timed_calls();
    let ending = dir.ok("soprof run --latency lenghty -- ./prog sizes").err.replace("\n ", "");
    has(&ending, &["--latency lenghty matches no function; the nearest names are lengthy"]);
    dir.fails("soprof run --latency e -- ./prog sizes", &["at most 64 can be timed"]);
    for options in
        ["--by arg1", "--latency f --by arg7", "--latency f --no-count", "--count --library x"]
    {
        assert_eq!(dir.run(&format!("soprof run {options} -- true")).status, 2, "{options}");
    }
}
