//! A saved JSON report, alone or added to itself.
#![no_main]

use soprof_fuzz::{file, report, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let copies = if seed(data).is_multiple_of(4) { 2 } else { 1 };
    report(&vec![file("report.json", data); copies], seed(data));
});
