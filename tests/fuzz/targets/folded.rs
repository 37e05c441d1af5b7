//! Folded stacks.
#![no_main]

use soprof_fuzz::{file, report, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    report(&[file("stacks", data)], seed(data));
});
