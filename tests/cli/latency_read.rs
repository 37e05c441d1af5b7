//! The reports on timed calls.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn slower_than_shows_what_the_outliers_did() {
    let dir = Dir::with_timed_calls();
    let all = dir.time("--latency ^handle", "works");
    assert!(all.total("usual_work") > all.total("rare_work"));
    assert_eq!(all.timed_calls("handle"), [2000, 0, 0]);
    let slow = dir.report("--slower-than 15ms");
    // On a busy machine, any call can be slow.
    let usual = slow.table("self_samples").values().sum::<u64>() as f64 - slow.total("rare_work");
    assert!(
        slow.total("rare_work") == all.total("rare_work") && usual < all.total("usual_work") / 2.0
    );
    assert_eq!(slow.function("handle")["latency"]["calls"], 2000);
    for format in ["summary", "tree", "flamegraph"] {
        has(&dir.sh(&format!("soprof --slower-than 15ms --format {format}")), &["rare_work"]);
    }

    dir.time("--latency ^handle", "waits");
    has(dir.report("--slower-than 15ms").note("waiting-calls"), &["--wall"]);
    dir.time("--latency ^handle --wall", "waits");
    let slow = dir.report("--slower-than 15ms");
    near(slow.seconds("rare_wait") / dir.report("").seconds("rare_wait"), 1.0, 0.2);
    has(slow.names()[0], &["nanosleep"]);
    assert!(!slow.notes().contains(&"meanwhile"));
    has(&dir.sh("soprof --slower-than 15ms --format tree"), &["rare_wait", "<waiting>"]);
}

#[test]
fn a_call_that_waits_for_a_lock_leads_to_the_thread_that_holds_it() {
    let dir = Dir::new();
    dir.cc(
        "#line 1
        pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; pthread_barrier_t locked;
        APART void *hold(void *none) { pthread_mutex_lock(&lock); pthread_barrier_wait(&locked);
          usleep(300000);
          pthread_mutex_unlock(&lock); return none; }
        APART void handle(void) {
          pthread_mutex_lock(&lock);
          pthread_mutex_unlock(&lock); }
        APART void *tick(void *none) { for (;;) usleep(30000); }
        int main() { pthread_t holder; pthread_barrier_init(&locked, 0, 2);
          pthread_create(&holder, 0, tick, 0); pthread_create(&holder, 0, tick, 0); usleep(400000);
          pthread_create(&holder, 0, hold, 0); pthread_barrier_wait(&locked); handle(); }",
        "-g",
    );
    dir.sh("soprof run --latency ^handle --wall ./a.out");
    let slow = dir.sh("soprof --slower-than 50ms --format summary");
    has(&slow, &["handle > ", "main.c:6"]);
    let report = dir.report("--slower-than 50ms");
    let sum = |field: &str| report.table(field).values().sum::<u64>() as f64;
    let waiting = 100.0 * sum("waiting_samples") / sum("self_samples");
    near(waiting, 100.0, 10.0);
    has(&slow, &[&format!(" {waiting:.1}% of what is shown")]);
    let next = slow.lines().find(|line| line.ends_with("all threads meanwhile")).unwrap();
    has(&dir.sh(next), &["hold", "handle"]);
    let summary = dir.sh(&next.replace("--format tree", "--format summary"));
    has(&summary, &["hold > usleep", "main.c:3"]);
    has(report.note("meanwhile"), &["was in hold > usleep,"]);

    // Now the holder's call is among the slow ones.
    dir.sh("soprof run --latency '^(handle|hold)$' --wall ./a.out");
    let report = dir.report("--slower-than 50ms");
    has(report.note("meanwhile"), &["waited for a lock,", "was in hold > usleep,"]);
}

#[test]
fn what_cannot_be_answered_is_refused() {
    let dir = Dir::with_timed_calls();
    dir.time("--latency ^by_", "tails");
    dir.sh("soprof -o saved.json; ./ordinary soprof run --no-count -o plain -- ./prog sizes");
    dir.fails("soprof --slower-than 100s", &["no timed call took that long", "The slowest took"]);
    dir.fails("soprof --slower-than 1ms saved.json", &["--latency"]);
    dir.fails("soprof --slower-than 1ms plain", &["--latency"]);
    dir.fails("soprof --format latency plain", &["no calls were timed"]);
    dir.fails("soprof --format latency --focus ^main$", &["by_jump"]);
    dir.fails("soprof --format latency --thread prog", &["whole run"]);
    dir.fails("soprof soprof.data plain", &["only one of them has its calls timed"]);
    for duration in ["2", "1us", "-1s", "infs"] {
        assert_eq!(dir.run(&format!("soprof --slower-than={duration}")).status, 2);
    }
    for (file, input) in [("saved.json", "saved.json"), ("soprof.data/latency.json", "")] {
        dir.sh(&format!("sed -i -E 's/(\"calls\": ?)50(,\\s*\"untimed|,$)/\\149\\2/' {file}"));
        dir.fails(&format!("soprof {input}"), &[file, "damaged"]);
    }
}

#[test]
fn timed_calls_survive_saving_adding_and_narrowing() {
    let dir = Dir::with_timed_calls();
    let whole = dir.time("--latency ^by_ --by arg1", "tails");
    dir.sh("soprof -o saved.json; cp -r soprof.data copy; cp saved.json copy.json");
    let view = |inputs: &str| {
        dir.sh(&format!("soprof --format latency {inputs}"))
            .split("Next:")
            .next()
            .unwrap()
            .to_owned()
    };
    assert_eq!(view("saved.json"), view(""));
    assert_eq!(view("saved.json copy.json"), view("soprof.data copy"));
    let twice = dir.report("soprof.data copy");
    assert_eq!(
        (twice.timed_calls("by_plt"), twice.groups("by_plt")),
        ([100, 0, 0], vec![(Some(1 << 19), 100)])
    );
    assert_eq!(twice.duration("by_plt", "p90"), whole.duration("by_plt", "p90"));

    let stack = whole.slowest("by_plt").1;
    for options in ["--focus by_plt", "--library libx.so", "--inlines --merge-clones"] {
        assert_eq!(dir.report(options).slowest("by_plt").1, stack, "{options}");
    }
    assert_eq!(dir.report("--hide scenes").slowest("by_plt").1[..2], ["by_plt", "main"]);
    let of_one = view("--focus by_libc --top 7");
    assert_eq!((of_one.matches(" s  ").count(), of_one.contains("by_plt")), (7, false), "{of_one}");
    for width in [80, 160] {
        let text = dir.sh(&format!("COLUMNS={width} soprof --format latency --focus by_plt"));
        assert!(
            text.lines().count() <= 40 && text.lines().all(|line| line.chars().count() <= width),
            "{text}"
        );
    }
    let page = page_data(&dir.sh("soprof --format html"));
    assert_eq!(page["timing"]["functions"].as_array().unwrap().len(), 4);
}

/// Returns a report in which `f` has these numbers of calls with these milliseconds.
fn report_with(buckets: &[(u64, f64)]) -> String {
    let histogram = Vec::from_iter(
        buckets.iter().map(|(calls, ms)| json!({"calls": calls, "seconds": ms / 1e3})),
    );
    let latency = json!({
        "calls": buckets.iter().map(|bucket| bucket.0).sum::<u64>(), "untimed": 0, "total_seconds": 1.0, "slowest": [],
        "min_seconds": buckets[0].1 / 1e3, "max_seconds": buckets[buckets.len() - 1].1 / 1e3, "histogram": histogram,
    });
    let function = json!({
        "id": 0, "kind": "function", "name": "f<b>", "self_samples": 0, "total_samples": 0, "calls_exact": true, "latency": latency,
    });
    let report = json!({
        "schema": 1, "source": "run", "seconds_per_sample": 0.001, "total_samples": 0, "inclusive": "measured",
        "timing": {}, "objects": [], "functions": [function], "calls": [], "notes": [],
    });
    report.to_string()
}

#[test]
fn diff_compares_the_percentiles_of_all_a_sides_calls() {
    let dir = Dir::new();
    dir.sh("mkdir new");
    dir.write("old.json", report_with(&[(995, 1.0), (5, 4.0)]));
    dir.write("new/1.json", report_with(&[(1000, 1.0)]));
    dir.write("new/2.json", report_with(&[(970, 1.0), (30, 8.0)]));
    let text = dir.sh("soprof diff old.json new");
    let cells = |label| {
        text.lines()
            .map(|line| Vec::from_iter(line.split_whitespace()))
            .find(|row| row.first() == Some(&label))
    };
    assert_eq!(
        cells("change").unwrap()[1..],
        ["+100.0%", "+0.0%", "+0.0%", "+700.0%", "+100.0%", "+100.0%"]
    );
    let diff: Value =
        serde_json::from_str(&dir.sh("soprof diff old.json new --format json")).unwrap();
    assert_eq!(
        ["old", "new"].map(|side| diff["latency"][0][side]["p99_seconds"].as_f64()),
        [Some(0.001), Some(0.008)]
    );
    has(&dir.sh("soprof diff old.json new --format html"), &["<code>f&lt;b&gt;</code>", "+700.0%"]);
}
