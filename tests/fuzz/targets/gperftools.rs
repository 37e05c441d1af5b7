//! A gperftools profile. Its maps can name `libsample.so`, which is given too.
#![no_main]

use soprof_fuzz::{file, report, sample, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    report(&[sample("x86_64/libsample.so"), file("cpu.prof", data)], seed(data));
});
