//! LD_PROFILE data, against a library that it might fit.
#![no_main]

use soprof_fuzz::{file, report, sample, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let machine = ["x86_64", "i686", "aarch64", "armhf", "s390x"][seed(data) as usize % 5];
    report(&[sample(&format!("{machine}/libsample.so")), file("profile", data)], seed(data));
});
