//! gmon.out in any layout, alone or added to itself.
#![no_main]

use soprof_fuzz::{file, report, sample, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let profile = file("gmon.out", data);
    match seed(data) % 2 {
        0 => report(&[sample("x86_64/main-pg"), profile], seed(data)),
        _ => report(&[sample("armhf/main-pg-nopie"), profile.clone(), profile], seed(data)),
    };
});
