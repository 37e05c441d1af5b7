//! LD_PROFILE data, against each library that it might fit.
#![no_main]

use soprof_fuzz::{file, report, sample};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let profile = file("profile", data);
    for machine in ["x86_64", "i686", "aarch64", "armhf", "s390x"] {
        report(&[sample(&format!("{machine}/libsample.so")), profile.clone()]);
    }
});
