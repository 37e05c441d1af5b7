//! Is this process one rank of a parallel job? Launchers say so in its environment.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::parent_id;

use procfs::process::Process;

const RANK_VARIABLES: [&str; 5] =
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID"];

/// Each is the same for all ranks of a launch. Together they differ between launches.
const JOB_VARIABLES: [&str; 7] = [
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_JOBID",
    "PMI_KVSNAME",
    "PALS_APID",
];

pub struct Job {
    pub id: String,
    pub rank: u32,
}

pub fn current() -> Option<Job> {
    let (variable, rank) =
        RANK_VARIABLES.iter().find_map(|&name| Some((name, env::var(name).ok()?.parse().ok()?)))?;
    // Slurm gives a batch script a rank too, but only srun starts a step.
    if variable == "SLURM_PROCID"
        && rank == 0
        && env::var_os("SLURM_JOB_NAME").is_some()
        && env::var_os("SLURM_STEP_ID").is_none()
    {
        return None;
    }
    let mut id: Vec<String> = JOB_VARIABLES.iter().flat_map(env::var).collect();
    match launcher(variable) {
        Some(Launcher::Hydra(address)) => id.push(address),
        Some(Launcher::Other(process)) if id.is_empty() => id.push(process),
        _ => {}
    }
    Some(Job { id: id.join("."), rank })
}

enum Launcher {
    /// MPICH names no job, but its proxies on all hosts report to one address.
    Hydra(String),
    /// A process ID and start time, which at least tell launches on one host apart.
    Other(String),
}

/// The nearest ancestor that is not itself part of this rank.
fn launcher(rank_variable: &str) -> Option<Launcher> {
    let mut pid = parent_id() as i32;
    loop {
        let process = Process::new(pid).ok()?;
        let status = process.stat().ok()?;
        let arguments = process.cmdline().unwrap_or_default().into_iter();
        if let Some(address) = arguments.skip_while(|word| word != "--control-port").nth(1) {
            return Some(Launcher::Hydra(address));
        }
        if !process.environ().unwrap_or_default().contains_key(OsStr::new(rank_variable)) {
            return Some(Launcher::Other(format!("{pid}-{}", status.starttime)));
        }
        pid = status.ppid;
    }
}
