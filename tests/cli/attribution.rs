//! Which row an address belongs to.

use std::collections::BTreeMap;

use crate::support::plant::Plant;
use crate::support::*;

fn function(name: &str, size: usize) -> String {
    format!(".globl {name}\n.type {name}, %function\n{name}: .skip {size}\n.size {name}, {size}\n")
}

fn assemble(dir: &Dir, parts: &[String]) -> Plant {
    dir.write("x.s", format!(".text\n.balign 64\n{}", parts.concat()));
    dir.sh("cc -shared -nostdlib x.s -o libx.so");
    Plant::new(dir, "libx.so")
}

#[test]
fn a_symbol_ends_where_its_size_says() {
    let dir = Dir::new();
    let mut plant = assemble(&dir, &[function("a", 8), ".skip 56\n".into(), function("b", 8)]);
    let a = dir.symbol("libx.so", "a");
    plant.samples(a.end - 4, 1).samples(a.end, 20).save(&dir, "p");
    let report = dir.report("libx.so p");
    assert_eq!(report.table("self_samples"), [("a", 1), ("<unknown in libx.so>", 20)].into());
    assert_eq!(report.function("<unknown in libx.so>")["kind"], "unknown");
}

#[test]
fn a_shared_bin_goes_by_evidence_and_then_by_bytes() {
    let dir = Dir::new();
    let plant = assemble(&dir, &[function("one_byte", 65), function("three_bytes", 63)]);
    let first = dir.symbol("libx.so", "one_byte").start;
    let owner = |plant: &mut Plant| {
        plant.samples(first + 64, 50).save(&dir, "p");
        dir.report("libx.so p").names()[0].to_owned()
    };
    assert_eq!(owner(&mut plant.clone()), "three_bytes");
    assert_eq!(owner(plant.clone().samples(first, 1)), "one_byte");
    assert_eq!(owner(plant.clone().arc(None, first, 1)), "one_byte");
    assert_eq!(owner(plant.clone().samples(first, 1).samples(first + 80, 1)), "three_bytes");
}

#[test]
fn a_function_inside_another_takes_only_its_own_range() {
    let dir = Dir::new();
    let outer = ".globl outer\n.type outer, %function\nouter: .skip 16\n";
    let mut plant = assemble(
        &dir,
        &[outer.into(), function("inner", 16), ".skip 16\n.size outer, 48\n".into()],
    );
    let start = dir.symbol("libx.so", "outer").start;
    plant.samples(start, 1).samples(start + 16, 10).samples(start + 32, 100).save(&dir, "p");
    assert_eq!(
        dir.report("libx.so p").table("self_samples"),
        [("outer", 101), ("inner", 10)].into()
    );
}

#[test]
fn the_best_known_alias_names_the_row() {
    let dir = Dir::new();
    let alias = |how: &str, name: &str| format!("{how} {name}\n.set {name}, __libc_grab\n");
    let mut plant =
        assemble(&dir, &[function("__libc_grab", 8), alias(".weak", "grab"), alias(".local", "g")]);
    plant.samples(dir.symbol("libx.so", "grab").start, 1).save(&dir, "p");
    assert_eq!(
        dir.report("libx.so p").function("grab")["aliases"],
        serde_json::json!(["__libc_grab", "g"])
    );
}

#[test]
fn stripped_code_is_named_by_its_unwind_range_even_without_section_headers() {
    let dir = Dir::with_profile("cc -O1 $T/clones.c");
    let (whole, grind) = (dir.report("libx.so"), dir.symbol("libx.so", "grind"));
    dir.sh("strip libx.so");
    let mut bare = dir.read("libx.so");
    bare[0x28..0x30].fill(0);
    bare[0x3c..0x40].fill(0);
    for library in [dir.read("libx.so"), bare] {
        dir.write("libx.so", library);
        let report = dir.report("libx.so");
        let name = format!("libx.so+{:#x}", grind.start);
        assert_eq!((report.names()[0], report.own(&name)), (&*name, whole.own("grind")));
        assert_eq!(
            (&report.function(&name)["kind"], report.calls("get_setting")),
            (&"unnamed".into(), Some(1))
        );
        assert_eq!(report.total("run"), whole.total("run"));
        has(report.note("stripped"), &["100% of the samples", "libx.so", "--debug-dir"]);
    }
}

#[test]
fn a_name_that_is_not_utf8_spoils_nothing() {
    let dir = Dir::new();
    dir.sh("LC_ALL=C sed 's/hot_static/hot_st\\xfftic/g' $S/x86_64/libsample.so >libx.so");
    assert_eq!(dir.report("libx.so $S/x86_64/libsample.so.profile").own("hot_st\\xfftic"), 76);
}

/// Plants samples on every instruction that objdump puts in a stub.
fn check_stubs(compile: &str, objdump: &str) {
    let dir = Dir::new();
    dir.sh(&format!("{compile} -O2 -fPIC -shared $T/callers.c $T/syscalls.c -o libx.so"));
    let listing = dir.sh(&format!("{objdump} -d libx.so"));
    let labels = listing.lines().filter_map(|line| line.strip_suffix(">:")?.split_once(" <"));
    let mut plant = Plant::new(&dir, "libx.so");
    let mut expected = BTreeMap::new();
    for (samples, (address, label)) in (1..).zip(labels) {
        let name = label.replace("$pltgot", "@plt").replace("$plt", "@plt");
        // mold names its stubs itself, and on i386 objdump's guesses at the rest are wrong.
        let is_sure =
            label.contains('$') || !(compile.starts_with("i686") && compile.ends_with("mold"));
        if name.ends_with("@plt") && !name.starts_with('*') && is_sure {
            plant.samples(hex(address), samples).samples(hex(address) + 4, samples);
            expected.insert(name, 2 * u64::from(samples));
        }
    }
    assert!(expected.contains_key("getppid@plt") && expected.len() > 15, "{compile}: {expected:?}");
    let sections = dir.sh("readelf -WS libx.so");
    let header = sections.split_whitespace().skip_while(|&word| word != ".plt").nth(2).unwrap();
    plant.samples(hex(header), 999).save(&dir, "p");
    expected.insert("<PLT header>".into(), 999);
    let report = dir.report("libx.so p");
    assert_eq!(
        report.table("self_samples"),
        expected.iter().map(|(name, &n)| (&**name, n)).collect(),
        "{compile}"
    );
    assert!(expected.keys().all(|name| report.function(name)["kind"] == "plt"));
    // On AArch64 mold adds a thunk that forms each stub's address, which leaves doubt.
    let has_thunks = listing.contains("<getppid$thunk>");
    let callers: Vec<_> = report.callers("getppid@plt").iter().map(|call| call.0).collect();
    assert_eq!(callers, Vec::from_iter((!has_thunks).then_some("ask")), "{compile}");
}

#[test]
fn plt_stubs_have_the_names_that_objdump_gives_them() {
    check_stubs("cc", "objdump");
    check_stubs("cc -Wl,-z,now", "objdump");
}

#[test]
#[ignore = "needs gold, lld, mold, llvm and cross compilers"]
fn plt_stubs_are_named_for_every_linker_and_machine() {
    let linkers = Dir::new();
    linkers.sh("for name in lld mold; do ln -s $(command -v ld.$name) .; done");
    for (machine, protection) in [
        ("x86_64", "-fcf-protection -Wl,-z,ibtplt"),
        ("i686", "-fcf-protection -Wl,-z,ibtplt"),
        ("aarch64", "-mbranch-protection=standard -Wl,-z,force-bti,-z,pac-plt"),
    ] {
        let compiler = format!("{machine}-linux-gnu-gcc -B{}", linkers.path("").display());
        for flags in ["", protection, "-fuse-ld=gold", "-fuse-ld=lld", "-fuse-ld=mold"] {
            let objdump = if flags.ends_with("lld") {
                "llvm-objdump".into()
            } else {
                format!("{machine}-linux-gnu-objdump")
            };
            check_stubs(&format!("{compiler} {flags}"), &objdump);
        }
    }
}

#[test]
fn a_local_ifunc_stub_is_named_after_its_function() {
    let dir = Dir::new();
    dir.sh("cc -O2 -fPIC -shared -fvisibility=hidden $T/callers.c -o libx.so");
    let listing = dir.sh("objdump -d libx.so");
    let label =
        listing.lines().find(|line| line.contains("<*ABS*") && line.ends_with("@plt>:")).unwrap();
    Plant::new(&dir, "libx.so").samples(hex(label.split(' ').next().unwrap()), 3).save(&dir, "p");
    assert_eq!(dir.report("libx.so p").own("dispatched@plt"), 3);
}

#[test]
fn other_machines_get_one_row_for_the_plt() {
    let dir = Dir::new();
    let sections = dir.sh("readelf -WS $S/riscv64/libsample.so");
    let start = hex(sections.split_whitespace().skip_while(|&word| word != ".plt").nth(2).unwrap());
    Plant::new(&dir, "$S/riscv64/libsample.so")
        .samples(start, 1)
        .samples(start + 40, 2)
        .save(&dir, "p");
    assert_eq!(
        dir.report("$S/riscv64/libsample.so p").table("self_samples"),
        [("<PLT>", 3)].into()
    );
}
