//! A pprof profile, with names or without.
#![no_main]

use soprof_fuzz::{file, report, sample, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    report(&[sample("x86_64/libsample.so"), file("profile.pb", data)], seed(data));
});
