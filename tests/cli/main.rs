//! Runs the real binary on real recordings and on planted ones, and checks it against truth from
//! elsewhere: the C source, ld.so, binutils, and the consumer of each export.

mod agreement;
mod attach;
mod attribution;
mod bad_input;
mod call_graph;
mod compatibility;
#[cfg(target_arch = "x86_64")]
mod counting;
#[cfg(target_arch = "x86_64")]
mod counting_peers;
mod debug_data;
mod diff;
mod exports;
mod generated;
mod gmon;
mod golden;
mod gperftools;
mod harmless;
mod imports;
#[cfg(target_arch = "x86_64")]
mod instructions;
#[cfg(target_arch = "x86_64")]
mod instructions_read;
#[cfg(target_arch = "x86_64")]
mod jit;
#[cfg(target_arch = "x86_64")]
mod latency;
#[cfg(target_arch = "x86_64")]
mod latency_attached;
#[cfg(target_arch = "x86_64")]
mod latency_read;
mod ld_profile;
mod limits;
mod lines;
#[cfg(target_arch = "x86_64")]
mod manual;
mod names;
mod narrowing;
mod notes;
mod perf_data;
#[cfg(target_arch = "x86_64")]
mod perf_hardware;
mod places;
mod properties;
mod record;
mod right_file;
mod run;
#[cfg(target_arch = "x86_64")]
mod scripts_python;
#[cfg(target_arch = "x86_64")]
mod scripts_r;
#[cfg(target_arch = "x86_64")]
mod scripts_read;
#[cfg(target_arch = "x86_64")]
mod spinning;
mod stacks;
#[cfg(target_arch = "x86_64")]
mod startup;
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "counting is tested on x86-64"))]
mod support;
mod traced;
#[cfg(target_arch = "x86_64")]
mod unnoticed;
mod unsampled;
mod users_files;
mod views;
