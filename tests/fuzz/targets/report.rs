//! A saved JSON report.
#![no_main]

use soprof_fuzz::{file, report};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    report(&[file("report.json", data)]);
});
