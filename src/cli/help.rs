//! The parts of `--help` and of the man pages that describe no single flag.

/// The jobs come first, because a new user has a question and knows no flag yet.
pub const TEMPLATE: &str = "\
{about}

{before-help}{usage-heading} {usage}

{all-args}{after-help}";

pub const JOBS: &str = "\
Profile a program, with no rebuild and no privileges:
  soprof run -- ./prog                       where a C, C++, Fortran or Rust library spends its time
  soprof run --instructions -- ./prog        exact instruction counts, for a gate in CI
  soprof run -- python3 job.py               which line of a Python or R script is slow
  soprof run --pid PID --latency REGEX       which calls in a server are slow
  soprof run --startup -- ./prog             which library slows the start-up
  mpirun -n 4 soprof run -- ./solver         load imbalance and spinning in MPI and OpenMP

Then read the recording, which is ./soprof.data:
  soprof                                     the summary again, on a terminal
  soprof annotate                            the hot source lines
  soprof --format callers --focus REGEX      who calls a function, and from which line
  soprof --slower-than 2ms                   what the slow calls were doing
  soprof diff soprof.data.old soprof.data    what changed since the run before
  soprof -o report.html                      all of it, for a browser

For sprof's users, and on machines other than x86-64 and AArch64:
  soprof libfoo.so libfoo.so.profile         read the profile that LD_PROFILE wrote
  soprof record -- ./prog                    record with LD_PROFILE";

pub const USAGE: &str = "\
soprof run|annotate|diff|record ...
       soprof [OPTIONS] [RECORDING]...            a recording folder, or a JSON report
       soprof [OPTIONS] SHOBJ [PROFDATA]...       LD_PROFILE data, as sprof
       soprof [OPTIONS] EXECUTABLE [gmon.out]...  as gprof
       soprof [OPTIONS] [EXECUTABLE] CPU.prof...  gperftools
       soprof [OPTIONS] PROFILE...                perf.data, pprof, Rprof, or folded stacks";

pub const EXIT_STATUS: &str = "\
Exit status: 0 done, 1 failed, 2 wrong usage, 3 diff over its threshold.
The packages install the manual in share/doc/soprof, under the prefix of bin/soprof.";

pub const RUN_JOBS: &str = "\
Common jobs:
  soprof run -- ./prog                       time by function, and exact call counts
  soprof run --library z -- ./prog           the same for a system library, here libz
  soprof run --instructions -- ./prog        exact instruction counts, for a gate in CI
  soprof run -- python3 job.py               time by line of a Python or R script
  soprof run --latency REGEX -- ./prog       the duration of every call, and the slowest calls
  soprof run --pid PID --latency REGEX       the same in a running server, until Ctrl-C
  soprof run --startup -- ./prog             the cost of loading each library
  mpirun -n 4 soprof run -- ./solver         load imbalance and spinning in MPI and OpenMP
  soprof run --wall -- ./prog                waiting as well as CPU time

`run` works on x86-64, and without --latency and --startup on AArch64. On other machines, and for
sprof's kind of profile, use `soprof record`.";

pub const RUN_USAGE: &str = "\
soprof run [OPTIONS] -- COMMAND...
       soprof run [OPTIONS] --pid PID [--duration SECONDS]";
