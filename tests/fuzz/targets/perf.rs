//! A perf.data, and so its records. Those of the seeds name a program that is there.
#![no_main]

use soprof_fuzz::{file, report, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    report(&[file("perf.data", data)], seed(data));
});
