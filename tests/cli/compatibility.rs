//! What users stored with an earlier release opens, whole. There is one fixture for each format
//! version, and a fixture never changes.

use crate::support::*;

#[test]
fn recording_version_1() {
    let dir = Dir::new();
    let calls = dir.report("$S/../fixtures/recording-1-ranks --per-process");
    assert_eq!(
        calls.table("calls"),
        [("consumeCpu1", 200), ("consumeCpu2", 2000), ("x1", 2), ("x2", 2)].into()
    );
    assert_eq!((calls.samples(), calls.list("inputs").count()), (123, 2));

    let stacks = dir.report("$S/../fixtures/recording-1-stacks");
    let stored = dir.sh("gunzip <$S/../fixtures/recording-1-stacks/stacks.gz");
    assert_eq!(
        stacks.samples(),
        stored
            .lines()
            .map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap())
            .sum::<u64>()
    );
    assert_eq!((stacks.names()[0], stacks.callers("work").len()), ("work", 2));
    assert!(stacks.share("main") > 0.95);
}

#[test]
fn report_schema_1() {
    let dir = Dir::new();
    let stored = Report::parse(&dir.sh("cat $S/../fixtures/report-1.json"));
    let read = dir.report("$S/../fixtures/report-1.json");
    let fresh = dir.report(&format!("{SAMPLE} --line"));
    for list in ["functions", "calls"] {
        assert_eq!(stored.list(list).count(), read.list(list).count());
        for ((stored, read), fresh) in stored.list(list).zip(read.list(list)).zip(fresh.list(list))
        {
            for (field, value) in stored.as_object().unwrap() {
                assert_eq!((&read[field], &fresh[field]), (value, value), "{field}");
            }
        }
    }
}
