//! A library whose calls are to be counted.
#![no_main]

use soprof_fuzz::plan;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    plan(data);
});
