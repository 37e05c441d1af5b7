//! Files as users bring them.

use crate::support::*;

#[test]
fn compression_pipes_links_and_odd_paths_change_nothing() {
    let dir = Dir::new();
    let expected = dir.sh(&format!("soprof {SAMPLE}"));
    dir.sh("cp $S/x86_64/libsample.so lib.so; cp $S/x86_64/libsample.so.profile p; gzip -k p \
            lib.so; ln -s p link; mkfifo fifo");
    for command in [
        "soprof lib.so p.gz",
        "soprof lib.so.gz link",
        "cat p | soprof lib.so -",
        "soprof - lib.so <p.gz",
        "cat p | soprof lib.so /dev/stdin",
        "cat p >fifo & soprof lib.so fifo",
        "head -c 2300 p >trimmed; soprof lib.so trimmed",
        "odd=$(printf 'a b\\377'); mkdir \"$odd\"; cp p lib.so \"$odd\"; chmod a-w \"$odd\"; cd \
         \"$odd\"; soprof \"$PWD/lib.so\" \"$PWD/p\"; chmod u+w .",
    ] {
        let run = dir.ok(command);
        assert_eq!((run.out.as_str(), run.err.as_str()), (expected.as_str(), ""), "{command}");
    }
    dir.fails("head -c 100 p.gz >cut.gz; soprof lib.so cut.gz", &["cut.gz: cannot unzip"]);
}

#[test]
fn a_profile_trimmed_to_its_last_nonzero_byte_reads_the_same_and_says_so() {
    let dir = Dir::new();
    for machine in ["x86_64", "s390x", "ppc64"] {
        dir.sh(&format!("cp -f $S/{machine}/libsample.so* ."));
        let (whole, file) = (dir.report("libsample.so"), dir.read("libsample.so.profile"));
        dir.write("trimmed", &file[..=file.iter().rposition(|&byte| byte != 0).unwrap()]);
        let trimmed = dir.report("libsample.so trimmed");
        assert_eq!(trimmed.0["functions"], whole.0["functions"]);
        assert_eq!(trimmed.notes().contains(&"truncated"), machine != "s390x");
    }
}

#[test]
fn a_saved_report_reads_the_same_after_an_editor() {
    let dir = Dir::new();
    let json = dir.sh(&format!("soprof {SAMPLE} --line --format json"));
    let utf16: Vec<u8> =
        format!("\u{feff}{json}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [
        json.clone().into_bytes(),
        format!("\u{feff}{}", json.replace('\n', "\r\n")).into_bytes(),
        utf16,
    ] {
        dir.write("saved", saved);
        for options in ["--format json", "-p -q -c", "--format folded", "--format sprof"] {
            assert_eq!(
                dir.sh(&format!("soprof saved -l {options}")),
                dir.sh(&format!("soprof {SAMPLE} -l {options}"))
            );
        }
    }
    dir.write("later", json.replace("\"schema\": 1", "\"schema\": 2"));
    dir.fails("soprof later", &["version 2", "Upgrade"]);
    dir.write("edited", json.replace("\"total_samples\": 102,", "\"total_samples\": 5,"));
    dir.fails("soprof edited", &["do not add up"]);
    let spreads = dir.sh("soprof --per-process --format json $S/../fixtures/recording-1-ranks");
    dir.write("edited", spreads.replace("\"min\": ", "\"min\": 99"));
    dir.fails("soprof edited", &["by process"]);
}

#[test]
fn a_huge_sparse_profile_is_not_read_whole() {
    let dir = Dir::new();
    dir.sh("cp $S/x86_64/libsample.so.profile p; chmod u+w p; truncate -s 600G p");
    assert_eq!(dir.report("$S/x86_64/libsample.so p").samples(), 102);
}

#[test]
fn saved_reports_keep_their_lines_and_add_up_as_their_recordings_do() {
    let dir = Dir::new();
    let exported = |arguments: &str| {
        dir.sh(&format!("soprof {arguments} -o p.pb.gz"));
        let text = pprof::Pprof::read(&dir.read("p.pb.gz")).to_text();
        // A saved report has the line of each sample, but only one line for each caller and callee.
        let mut by_line = std::collections::BTreeMap::<String, u64>::new();
        for (values, frames) in text.lines().filter_map(|at| at.strip_prefix('[')?.split_once("] "))
        {
            *by_line.entry(frames.split(" < ").next().unwrap().into()).or_default() +=
                values.split(',').next().unwrap().parse::<u64>().unwrap();
        }
        assert!(by_line.len() > 3);
        by_line
    };
    for recording in ["$S/tour/stacks", "$S/tour/calls"] {
        dir.sh(&format!("soprof {recording} --line -o a.json"));
        assert_eq!(exported("a.json"), exported(recording));
        let [saved, mut fresh] =
            ["a.json a.json".into(), format!("{recording} {recording} --line")]
                .map(|inputs| dir.report(&inputs).0["functions"].take());
        for function in fresh.as_array_mut().unwrap() {
            function.as_object_mut().unwrap().remove("line_totals");
        }
        assert_eq!(saved, fresh);
    }
    dir.fails("soprof a.json $S/tour/calls", &["cannot be added", "as a JSON report too"]);
    dir.fails("soprof a.json $S/../fixtures/report-1.json", &["another library"]);
    dir.sh(r#"sed -E 's/("build_id": )"[0-9a-f]*"/\1null/' a.json >b.json; sed s/libcallers/other/ b.json >c.json"#);
    dir.fails("soprof b.json b.json >/dev/null 2>&1; soprof b.json c.json", &["another library"]);
    let narrowed_again = "soprof $S/tour/calls --top 3 -o top.json; soprof top.json --hide leaky";
    has(&dir.ok(narrowed_again).err, &["lack what was left out"]);
    has(&dir.ok("soprof $S/tour/calls -o a.json; soprof a.json -o p.pb.gz").err, &["--line"]);
}
