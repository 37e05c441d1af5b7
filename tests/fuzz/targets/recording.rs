//! A recording folder: its manifest, a NUL byte, and its data.
#![no_main]

use soprof_fuzz::{file, report, sample};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut parts = data.splitn(2, |&byte| byte == 0);
    let manifest = file("manifest.json", parts.next().unwrap_or_default());
    file("stacks.gz", parts.next().unwrap_or_default());
    report(&[manifest.with_file_name(""), sample("x86_64/libsample.so")]);
});
