//! The words of the notes that give advice: on start-up, on the costs of dynamic linking, and on threads.

use crate::english::{duration, grouped, list};
use crate::model::{Imbalance, PltCost, Runtime, Saving, UsersLine};

pub fn self_lookups(objects: &[Saving], has_data: bool) -> String {
    let each = |at: &Saving| {
        format!("{} ({}, up to {})", at.object, grouped(at.count), duration(at.seconds))
    };
    format!(
        "ld.so looks up symbols that these libraries define themselves: {}. To save that, {}.",
        list(objects.iter().map(each), 3),
        match has_data {
            true => "compile with -fvisibility=hidden and export only the interface",
            false => "link with -Wl,-Bsymbolic-functions, or compile with -fvisibility=hidden",
        }
    )
}

pub fn search_path(probes: u64, seconds: f64) -> String {
    format!(
        "ld.so tried {} paths in vain. A shorter LD_LIBRARY_PATH or RUNPATH, with the folders that have \
         the libraries first, saves up to {}.",
        grouped(probes),
        duration(seconds)
    )
}

pub fn unused_libraries(objects: &[Saving]) -> String {
    let each = |at: &Saving| format!("{} (up to {})", at.object, duration(at.seconds));
    format!(
        "These libraries are needed, but supply no symbol: {}. Link with -Wl,--as-needed to save their time, \
         unless the program relies on their constructors or on dlsym.",
        list(objects.iter().map(each), 3)
    )
}

pub fn plt_calls(object: &str, cost: PltCost) -> String {
    const INWARD: &str =
        "Link it with -Wl,-Bsymbolic-functions, or compile it with -fvisibility=hidden.";
    match cost {
        PltCost::Sampled { percent, is_inward: true } => {
            format!(
                "{percent:.0}% is in the PLT stubs of {object}, mostly for calls to itself. {INWARD}"
            )
        }
        PltCost::Sampled { percent, is_inward: false } => format!(
            "{percent:.0}% is in the PLT stubs of {object}, mostly for calls to other libraries. Compile it with -fno-plt."
        ),
        PltCost::Counted { calls } => format!(
            "{object} called itself through its PLT {} times, which may take up to {}; --no-count measures it. {INWARD}",
            grouped(calls),
            duration(calls as f64 / 1e9)
        ),
    }
}

pub fn tls_calls(object: &str, percent: f64) -> String {
    format!(
        "{percent:.0}% is in __tls_get_addr, which finds the thread-local variables of {object}. Compile that \
         with -ftls-model=initial-exec, or if it is opened by dlopen with -mtls-dialect=gnu2."
    )
}

pub fn spinning(percent: f64, runtime: Runtime) -> String {
    let (who, setting) = match runtime {
        Runtime::GnuOpenMp => {
            ("libgomp", "OMP_WAIT_POLICY=passive or GOMP_SPINCOUNT lets its threads sleep sooner")
        }
        Runtime::LlvmOpenMp => (
            "the OpenMP runtime",
            "OMP_WAIT_POLICY=passive or KMP_BLOCKTIME lets its threads sleep sooner",
        ),
        Runtime::OpenBlas => (
            "OpenBLAS",
            "OPENBLAS_NUM_THREADS sets how many threads wait, and OPENBLAS_THREAD_TIMEOUT=4 lets them sleep sooner",
        ),
        Runtime::OpenMpi => {
            ("Open MPI", "`--mca mpi_yield_when_idle 1` lets other processes run meanwhile")
        }
        Runtime::Mpich | Runtime::Ucx => (
            "MPI",
            "In MPICH, MPIR_CVAR_POLLS_BEFORE_YIELD sets how often it lets other processes run",
        ),
    };
    let cure =
        if runtime.is_mpi() { " `-p --per-process --top 5` compares the ranks." } else { "" };
    format!("{percent:.0}% is spinning: {who} waits on a CPU, and does no work. {setting}.{cure}")
}

pub fn imbalance(
    Imbalance { threads, function, line, tid, seconds, mean_seconds, spinning_percent }: &Imbalance,
) -> String {
    let place = line.as_ref().map_or(String::new(), |UsersLine { file, line, inlined }| {
        let function = inlined.as_ref().map(|name| format!(", in {name}")).unwrap_or_default();
        format!(" Its hottest line is {file}:{line}{function}.")
    });
    format!(
        "{threads} OpenMP threads. The worst imbalance is in {function}: {} in thread {tid}, against a mean of {}, with \
         {spinning_percent:.0}% of all time spinning.{place} In a loop, try schedule(dynamic).",
        duration(*seconds),
        duration(*mean_seconds)
    )
}
