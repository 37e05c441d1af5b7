//! Two profiles in text, with a NUL byte between.
#![no_main]

use soprof_fuzz::{diff, file, halves, seed};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [old, new] = halves(data);
    diff(file("old", old), file("new", new), seed(data));
});
