//! A library, with its symbols, PLT, unwind data, DWARF and code, under a profile that fits it.
#![no_main]

use soprof_fuzz::{file, report, sample};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let library = file("library", data);
    let machines = ["x86_64", "i686", "aarch64", "armhf", "s390x", "ppc64"];
    let profiles = machines.map(|machine| sample(&format!("{machine}/libsample.so.profile")));
    profiles.into_iter().any(|profile| report(&[library.clone(), profile]));

    // Stacks fit any file, and reach code that no stored profile does.
    let frames = (0x400..0x1c00).step_by(0xf1).flat_map(|address| [1, 2, address, address + 0x35]);
    let words = [0u64, 3, 0, 10_000, 0].into_iter().chain(frames).chain([0, 1, 0]);
    let maps = format!("0-10000 r-xp 0 0:0 0 {}\n", library.display());
    let stacks: Vec<_> = words.flat_map(u64::to_le_bytes).chain(maps.bytes()).collect();
    report(&[file("stacks", &stacks)]);
});
