//! Plans for real and damaged files. `tests/cli/counting.rs` and `tests/aarch64` run the code.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::check::check;
use super::counters::FIRST_COUNTER;
use super::cpu::Zeros;
use super::survey::names_a_part;
use super::{Cpu, Options, Plan, interpret};
use crate::bytes::Bytes;
use crate::elf::{Architecture, Binary, Finder, Store};
use crate::model::Moved;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples");

fn plan_for(library: &std::path::Path, options: Options) -> Plan {
    let store = Store::default();
    let finder = Finder::local(&store);
    let bytes = store.hold(Bytes::read(&std::fs::read(library).unwrap()[..], |_| true).unwrap());
    let binary = Binary::new(library, bytes, &finder).ok().unwrap();
    Plan::new(&binary, FIRST_COUNTER, options).unwrap()
}

#[test]
fn the_changes_to_a_real_library_lie_apart_and_in_its_code() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    let changes = check(&std::fs::read(libc).unwrap());
    assert!(changes > Some(5000));
}

#[test]
fn code_past_the_end_of_its_segment_is_left_alone() {
    let mut content = std::fs::read(format!("{SAMPLES}/x86_64/libsample.so")).unwrap();
    let whole = check(&content).unwrap();
    // `p_memsz` of the second program header, which is the code's.
    let size_in_memory = 64 + 56 + 40;
    for size in (0..0x925_u64).step_by(3) {
        content[size_in_memory..][..8].copy_from_slice(&size.to_le_bytes());
        assert!(check(&content).unwrap_or(0) <= whole, "{size:#x}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn no_call_is_moved_where_the_program_may_get_a_shadow_stack() {
    /// A moved call starts with `push [rip+2]`.
    const PUSH: [u8; 6] = [0xff, 0x35, 2, 0, 0, 0];
    const SOURCE: &str =
        ".globl f; .type f, @function; f: push %rax; call g; pop %rax; ret; .size f, . - f
        .type g, @function; g: ret; .size g, . - g";
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("x.s"), folder.path().join("libx.so"));
    std::fs::write(&source, format!("{SOURCE}\n")).unwrap();
    for (mark, has_shadow_stacks, is_moved) in
        [("shstk", true, false), ("shstk", false, true), ("now", true, true)]
    {
        let mut cc = std::process::Command::new("cc");
        cc.args(["-shared", "-nostdlib", "-z", mark, "-o"]).args([&library, &source]);
        assert!(cc.status().unwrap().success());
        let options =
            Options { counts_calls: true, is_alone: true, has_shadow_stacks, ..Options::default() };
        let stubs = plan_for(&library, options).stubs_at(1 << 20, 0, 0);
        assert_eq!(stubs.windows(PUSH.len()).any(|at| at == PUSH), is_moved, "{mark}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_plan_lists_the_imports_that_a_timed_call_can_end_in() {
    const SOURCE: &str = "void called(void), far(void), elsewhere(void); int early(void);
        __attribute__((noinline)) static int near(void) { called(); return early(); }
        void timed(int n) { if (n) near(); else far(); }
        void untimed(void) { elsewhere(); }";
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("x.c"), folder.path().join("libx.so"));
    std::fs::write(&source, SOURCE).unwrap();
    for linkage in ["-fplt", "-fno-plt"] {
        let mut cc = std::process::Command::new("cc");
        cc.args(["-O2", "-fPIC", "-shared", linkage, "-o"]).args([&library, &source]);
        assert!(cc.status().unwrap().success());
        let content = std::fs::read(&library).unwrap();
        let dynamic = crate::elf::ElfFile::parse(&content).unwrap().dynamic;
        let (_, entry) = dynamic.exports().find(|at| at.0 == b"timed").unwrap();
        let timing = super::Timing { timed: vec![(entry, 0)], ..Default::default() };
        let plan = plan_for(&library, Options { timing: Some(&timing), ..Options::default() });
        let mut names =
            Vec::from_iter(plan.tail_slots.iter().flat_map(|at| dynamic.name(at.symbol)));
        names.sort_unstable();
        assert_eq!(names, [&b"early"[..], b"far"], "{linkage}");
    }
}

/// A thread that stood at any other would run its signal handler inside the stubs.
#[test]
fn each_instruction_of_an_aarch64_probe_can_be_interpreted() {
    let library = format!("{SAMPLES}/aarch64/libsample.so");
    for counts_instructions in [false, true] {
        let options = Options { counts_calls: true, counts_instructions, ..Options::default() };
        let plan = plan_for(library.as_ref(), options);
        let stubs = plan.stubs_at(1 << 20, 0, 0);
        // The first eight bytes are the address of the counters.
        let offsets = (8..stubs.len() as u64).step_by(4);
        let probes =
            Vec::from_iter(offsets.filter(|&at| Moved::origin_of(&plan.moved, at).is_none()));
        assert!(probes.len() > 200);
        for offset in probes {
            let mut cpu = Cpu { pc: (1 << 20) + offset, general: [1 << 30; 32], ..Cpu::default() };
            let code = &stubs[offset as usize..][..4];
            let done = interpret(Architecture::Aarch64, code, false, &mut cpu, &mut Zeros);
            assert!(done.is_some(), "{code:02x?} at {offset:#x}");
        }
    }
}

#[test]
fn only_the_last_suffix_makes_a_symbol_a_part_of_a_function() {
    for part in ["f.cold", "f.cold.3", "f.isra.0.cold", "f.__part.12", "f.eh"] {
        assert!(names_a_part(part.as_bytes()), "{part}");
    }
    for whole in ["cold", "f.part.0", "_ZN22_$LT$a..cold..Disk$GT$4readE", "a..cold_store..b"] {
        assert!(!names_a_part(whole.as_bytes()), "{whole}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn so_do_those_to_any_bytes(damage in vec((0..3000_usize, any::<u8>()), 1..200), in_code in any::<bool>(), machine in "x86_64|aarch64") {
        let mut content = std::fs::read(format!("{SAMPLES}/{machine}/libsample.so")).unwrap();
        let code = crate::elf::ElfFile::parse(&content).unwrap().section(".text").unwrap().header.file_range().unwrap();
        for &(position, byte) in damage.iter().take(if in_code { 200 } else { 4 }) {
            content[if in_code { code.start + position % code.len() } else { position }] = byte;
        }
        prop_assert!(check(&content).is_some() || !in_code);
    }
}
