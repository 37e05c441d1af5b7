//! Each place where debug data can be, and debug data that must not be used.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use crate::support::plant::Plant;
use crate::support::*;

/// `lib/libx.so`, stripped; its debug data in `x.debug`; and `p`, with samples in a static function.
/// In scripts, `$ID` is the build ID and `$BY_ID` is its file's path under a debug folder.
struct Split {
    dir: Dir,
    id: String,
}

impl Split {
    fn new(flags: &str) -> Self {
        let dir = Dir::new();
        dir.sh(&format!(
            "mkdir lib; cc -O1 -g {flags} -fPIC -shared -Wl,--build-id $T/clones.c -o full.so"
        ));
        let entry = dir.symbol("full.so", "run").start;
        Plant::new(&dir, "full.so")
            .samples(dir.symbol("full.so", "grind").start, 200)
            .arc(None, entry, 1)
            .save(&dir, "p");
        dir.sh("objcopy --only-keep-debug full.so x.debug; strip full.so -o lib/libx.so");
        let id = dir.sh("readelf -n full.so | sed -n 's/.*Build ID: //p'").trim().to_owned();
        Self { dir, id }
    }

    fn sh(&self, script: &str) {
        let (id, (first, rest)) = (&self.id, self.id.split_at(2));
        self.dir.sh(&format!("ID={id} BY_ID=.build-id/{first}/{rest}.debug; {script}"));
    }

    #[track_caller]
    fn has_lines(&self, options: &str) {
        let report = self.dir.report(&format!("lib/libx.so p --line {options}"));
        let file = report.function("grind")["lines"][0]["file"].as_str();
        assert!(file.is_some_and(|file| file.ends_with("clones.c")), "{report:?}");
        assert_eq!(report.notes(), [""; 0]);
    }

    #[track_caller]
    fn is_unnamed(&self, options: &str) -> Report {
        let report = self.dir.report(&format!("lib/libx.so p {options}"));
        assert!(
            report.names()[0].starts_with("libx.so+0x") && report.notes().contains(&"stripped")
        );
        report
    }
}

#[test]
fn by_build_id() {
    let split = Split::new("");
    split.is_unnamed("");
    let tried = split.dir.ok("soprof -v --debug-dir d lib/libx.so p").err;
    has(
        &tried,
        &[
            "tried d/.build-id/",
            "tried /usr/lib/debug/.build-id/",
            &format!("cache/{}/debuginfo: not there", split.id),
        ],
    );
    split.sh("install -D x.debug d/$BY_ID; install -D x.debug root/usr/lib/debug/$BY_ID");
    split.has_lines("--debug-dir d");
    split.has_lines("--sysroot root");
    split.sh("install -D x.debug cache/$ID/debuginfo");
    split.has_lines("");
}

#[test]
fn by_debug_link() {
    let split = Split::new("");
    split.sh("objcopy --add-gnu-debuglink=x.debug lib/libx.so");
    for place in ["lib", "lib/.debug", "d/$(pwd -P)/lib", "d"] {
        split.is_unnamed("--debug-dir d");
        split.sh(&format!("install -D x.debug {place}/x.debug"));
        split.has_lines("--debug-dir d");
        split.sh(&format!("rm {place}/x.debug"));
    }
}

#[test]
fn a_file_from_another_build_is_never_used() {
    let split = Split::new("");
    split.sh("cc -O1 -g -fPIC -shared -Wl,--build-id=0x1234 $T/clones.c -o other; install -D \
              other d/$BY_ID");
    has(split.is_unnamed("--debug-dir d").note("debug-data"), &["build ID"]);
    split.sh("objcopy --add-gnu-debuglink=x.debug lib/libx.so; cp x.debug lib; echo >>lib/x.debug");
    has(split.is_unnamed("").note("debug-data"), &["CRC"]);
}

#[test]
fn dwarf_4_and_5_plain_and_compressed() {
    for (version, compression) in [(4, "none"), (5, "zlib"), (4, "zlib-gnu")] {
        let split = Split::new(&format!("-gdwarf-{version}"));
        split.sh(&format!("objcopy --compress-debug-sections={compression} full.so lib/libx.so"));
        split.has_lines("");
    }
}

#[test]
#[ignore = "needs binutils 2.40 and xz"]
fn zstd_and_mini_debug_info() {
    let split = Split::new("");
    split.sh("objcopy --strip-debug x.debug mini; xz mini; objcopy --add-section \
              .gnu_debugdata=mini.xz lib/libx.so");
    assert_eq!(split.dir.report("lib/libx.so p").names()[0], "grind");
    split.sh("head -c 300M /dev/zero | xz -0 --block-size=100MiB >mini.xz; objcopy \
              --update-section .gnu_debugdata=mini.xz lib/libx.so");
    has(split.is_unnamed("").note("debug-data"), &["limit of 256 MiB"]);
    split.sh("objcopy --compress-debug-sections=zstd full.so lib/libx.so");
    split.has_lines("");
}

#[test]
#[ignore = "needs dwz"]
fn dwz_supplements_in_both_forms() {
    for form in ["", "--dwarf-5"] {
        let dir = Dir::with_profile("cc -O2 -g $T/inlines.c");
        let before = dir.report("libx.so --inlines --line");
        dir.sh(&format!("cp libx.so twin.so; dwz {form} -m common.debug libx.so twin.so"));
        assert_eq!(dir.report("libx.so --inlines --line"), before);
        dir.sh("rm common.debug");
        has(dir.report("libx.so --inlines").note("debug-data"), &["common.debug"]);
    }
}

#[test]
fn damaged_dwarf_costs_the_lines_and_not_the_report() {
    let split = Split::new("");
    split.dir.write("junk", [0xfe; 300]);
    for section in [".debug_info", ".debug_line", ".debug_abbrev"] {
        split.sh(&format!("objcopy --update-section {section}=junk full.so lib/libx.so"));
        let report = split.dir.report("lib/libx.so p --line");
        assert_eq!(report.own("grind"), 200);
        assert!(report.notes().contains(&"debug-data"), "{section}: {report:?}");
    }
}

#[test]
#[ignore = "needs debuginfod"]
fn a_debuginfod_server_is_asked_only_on_request() {
    let split = Split::new("");
    split.sh("mkdir served; mv x.debug served");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let serve =
        format!("exec timeout 120 debuginfod -d :memory: -p {port} -F served >/dev/null 2>&1");
    let mut server = split.dir.command(&serve).spawn().unwrap();
    let top_row = |option: &str| {
        let command = format!(
            "rm -rf cache; DEBUGINFOD_URLS=http://127.0.0.1:{port} soprof --format json \
             lib/libx.so p {option}"
        );
        Report::parse(&split.dir.sh(&command)).names()[0].to_owned()
    };
    // The server takes a moment to start and to index.
    let was_served = (0..300).any(|_| {
        std::thread::sleep(Duration::from_millis(100));
        TcpStream::connect(("127.0.0.1", port)).is_ok() && top_row("--debuginfod") == "grind"
    });
    let unasked = top_row("");
    split.sh(&format!("kill {}", server.id()));
    server.wait().unwrap();
    assert!(was_served && unasked.starts_with("libx.so+0x"), "{unasked}");
}

#[test]
#[ignore = "needs libc6-dbg"]
fn stripped_libc_shows_int_malloc_and_its_lines() {
    let dir = Dir::new();
    dir.write(
        "churn.c",
        "#include <stdlib.h>\nvoid *kept[4096];\nint main(void) { for (unsigned i = 0, x = 1; i < \
         8000000; i++) { x = x * 1664525 + 1013904223; free(kept[x >> 20]); kept[x >> 20] = \
         malloc(1100 + x % 9000); } }",
    );
    dir.sh("cc -O1 churn.c -o churn; LD_PROFILE=libc.so.6 LD_PROFILE_OUTPUT=. ./churn");
    let report = dir.report("libc.so.6 --line");
    let hottest = &report.function("_int_malloc")["lines"][0];
    assert!(
        hottest["file"].as_str().unwrap().ends_with("malloc.c")
            && hottest["line"].as_u64() > Some(1000)
    );
    assert!(report.calls("malloc") >= Some(8_000_000) && !report.notes().contains(&"stripped"));
}

#[test]
fn split_dwarf_gives_the_lines_and_inlines_of_the_plain_build() {
    same_when_split("gcc -gdwarf-4", Some("dwp"));
    same_when_split("gcc -gdwarf-5", None);
}

#[test]
#[ignore = "needs clang and llvm"]
fn so_does_clangs() {
    same_when_split("clang -gdwarf-5", Some("llvm-dwp"));
}

fn same_when_split(compiler: &str, packer: Option<&str>) {
    let dir = Dir::new();
    let build = |flags| {
        dir.sh(&format!(
            "{compiler} -O2 -fPIC {flags} -c $T/inlines.c -o x.o; cc -shared x.o -o libx.so"
        ))
    };
    build("");
    let mut plant = plant::Plant::new(&dir, "libx.so");
    dir.symbol("libx.so", "run").step_by(4).for_each(|at| _ = plant.samples(at, at as u16 % 97));
    plant.save(&dir, "p");
    let report = |options| {
        let mut report = dir.report(&format!("--inlines --line libx.so p {options}"));
        report.0["objects"].take();
        report
    };
    let plain = report("");
    assert!(plain.own("scramble") > 0);
    build("-gsplit-dwarf");
    assert_eq!(report(""), plain);
    dir.sh("mkdir away; mv x.dwo away");
    has(report("").note("debug-data"), &["x.dwo"]);
    assert_eq!(report("--debug-dir away"), plain);
    if let Some(packer) = packer {
        dir.sh(&format!("{packer} away/x.dwo -o libx.so.dwp"));
        assert_eq!(report(""), plain);
    }
    dir.sh(&format!("rm -f *.dwp; {compiler} -O1 -gsplit-dwarf -c $T/inlines.c -o x.o"));
    has(report("").note("debug-data"), &["x.dwo"]);
}
