//! A perf map, a NUL byte, and a library to unwind through.
#![no_main]

use soprof_fuzz::{halves, seed, unwind};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [perf_map, library] = halves(data);
    unwind(library, perf_map, seed(data));
});
