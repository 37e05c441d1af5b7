//! A library, with its symbols, PLT, unwind data, DWARF and code, under a profile that fits it.
#![no_main]

use soprof_fuzz::{file, report, sample, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let library = file("library", data);
    let machine = match data.get(18..20) {
        Some([62, 0]) => "x86_64",
        Some([3, 0]) => "i686",
        Some([183, 0]) => "aarch64",
        Some([40, 0]) => "armhf",
        _ => "s390x",
    };
    let profile = sample(&format!("{machine}/libsample.so.profile"));
    if seed(data).is_multiple_of(2) && report(&[library.clone(), profile], seed(data)) {
        return;
    }
    // Stacks fit any file, and reach code that no stored profile does.
    let addresses = (0x400 + seed(data) % 0x1e1..0x1c00).step_by(0x1e1);
    let frames = addresses.flat_map(|address| [1, 2, address, address + 0x35]);
    let words = [0u64, 3, 0, 10_000, 0].into_iter().chain(frames).chain([0, 1, 0]);
    let maps = format!("0-10000 r-xp 0 0:0 0 {}\n", library.display());
    let stacks: Vec<_> = words.flat_map(u64::to_le_bytes).chain(maps.bytes()).collect();
    report(&[file("stacks", &stacks)], seed(data));
});
