//! Plans for real and damaged files. `tests/cli/counting.rs` and `tests/aarch64` run the code.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::check::check;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples");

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
