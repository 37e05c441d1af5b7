//! gmon.out, alone and added to itself.
#![no_main]

use soprof_fuzz::{file, report, sample};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let profile = file("gmon.out", data);
    report(&[sample("x86_64/main-pg"), profile.clone()]);
    report(&[sample("armhf/main-pg-nopie"), profile.clone(), profile]);
});
