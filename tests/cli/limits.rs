//! Sizes that a file claims, and data that expands without end, under a memory cap of 1 GiB.

use std::io::Write;

use crate::support::*;

const CAP: &str = "ulimit -v 1048576";

#[test]
fn claimed_sizes_allocate_nothing() {
    let dir = Dir::new();
    dir.sh("cp $S/x86_64/* .; chmod u+w *");
    let patched = |name: &str, offset: usize, bytes: &[u8]| {
        let mut file = dir.read(name);
        file[offset..][..bytes.len()].copy_from_slice(bytes);
        dir.write("patched", file);
    };
    patched("gmon.out", 37, &[0xff; 4]);
    dir.fails(&format!("{CAP}; soprof main-pg patched"), &["cut short"]);
    patched("libsample.so.profile", 2116, &[0xff; 4]);
    has(&dir.ok(&format!("{CAP}; soprof libsample.so patched")).err, &["arc-table-full"]);
    patched("libsample.so", 0x3c, &[0xf0; 2]);
    dir.fails(&format!("{CAP}; soprof patched libsample.so.profile"), &["damaged ELF"]);
    dir.write("deep", plant::gperftools(8, false, &[(1, vec![1; 70_000])], ""));
    dir.fails(&format!("{CAP}; soprof deep"), &["70000 frames", "limit is 65536"]);
    dir.write("nested", format!("{{\"notes\": {}", "[".repeat(100_000)));
    dir.fails(&format!("{CAP}; soprof nested"), &["nested: this JSON report"]);
}

#[test]
fn a_section_that_claims_to_be_huge_costs_only_the_lines() {
    let dir = Dir::with_profile("cc -O2 -g -gz=zlib $T/inlines.c");
    let sections = dir.sh("readelf -WS libx.so");
    let offset =
        hex(sections.split_whitespace().skip_while(|&word| word != ".debug_info").nth(3).unwrap())
            as usize;
    for (size, cause) in [(1u64 << 40, "limit of 2 GiB"), (2_000_000_000, "shorter than it claims")]
    {
        let mut library = dir.read("libx.so");
        library[offset + 8..][..8].copy_from_slice(&size.to_le_bytes());
        dir.write("libx.so", library);
        has(&dir.ok(&format!("{CAP}; soprof --line libx.so")).err, &["debug-data", cause]);
    }
}

#[test]
fn streams_without_end_are_refused() {
    let dir = Dir::new();
    dir.fails(&format!("{CAP}; soprof /dev/zero"), &["neither an ELF file nor a profile"]);
    dir.fails(
        &format!(
            "{CAP}; cat $S/x86_64/libsample.so.profile /dev/zero | soprof $S/x86_64/libsample.so -"
        ),
        &["limit of 2 GiB"],
    );
    dir.fails(
        &format!("{CAP}; (cat $S/x86_64/gmon.out; yes) | soprof $S/x86_64/main-pg -"),
        &["memory limit"],
    );

    let mut zeros = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    zeros.write_all(&vec![0; 16 << 20]).unwrap();
    dir.write("zeros.gz", zeros.finish().unwrap().repeat(200));
    dir.sh("gzip -c $S/x86_64/gmon.out | cat - zeros.gz >bomb.gz");
    dir.fails(&format!("{CAP}; soprof $S/x86_64/main-pg bomb.gz"), &["bomb.gz", "limit of 2 GiB"]);
}

#[test]
fn a_file_that_shrinks_while_it_is_read_gives_an_error() {
    let dir = Dir::new();
    dir.sh("cp $S/x86_64/libsample.so lib.so; chmod u+w lib.so; mkfifo p");
    // Opening the FIFO waits until soprof, which has mapped the library by then, opens it too.
    dir.fails(
        "(exec >p; : >lib.so; cat $S/x86_64/libsample.so.profile) & soprof lib.so p",
        &["shrank"],
    );
}

#[test]
fn frames_at_the_ends_of_the_address_space_are_unknown_code() {
    let dir = Dir::new();
    dir.sh("cp -r $S/../fixtures/recording-1-stacks r; chmod -R u+w r");
    dir.write("r/stacks.gz", "3 2:ffffffffffffffff 2:0\n");
    assert_eq!(dir.report("r --line --inlines").own("<unknown in libshares.so>"), 3);
}

/// A recording whose `stacks.gz` holds `text` so many times.
fn with_stacks(text: &str, times: usize) -> Dir {
    let dir = Dir::new();
    dir.sh("cp -r $S/../fixtures/recording-1-stacks r; chmod -R u+w r");
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(text.as_bytes()).unwrap();
    dir.write("r/stacks.gz", packed.finish().unwrap().repeat(times));
    dir
}

#[test]
fn repeated_stacks_take_no_memory() {
    let padded = format!("{:1000}\n", "3 2:0");
    let dir = with_stacks(&(padded.repeat(200) + &"1 2:0\n".repeat(5000)), 400);
    let report = Report::parse(&dir.sh("ulimit -v 70000; soprof r --format json"));
    assert_eq!(report.samples(), 400 * (3 * 200 + 5000));
}

#[test]
fn what_does_not_fit_is_refused_with_the_limit() {
    let stack = |index| format!("1{}\n", format!(" 2:{index:x}").repeat(50_000));
    let dir = with_stacks(&(0..40).map(stack).collect::<String>(), 1);
    dir.fails("ulimit -v 102400; soprof r", &["r: this needs more memory", "100 MiB", "ulimit -v"]);
    with_stacks(&"1,".repeat(1 << 20), 40).fails("soprof r", &["one line over 64 MiB"]);
}
