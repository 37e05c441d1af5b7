//! Recordings that meet in one place, and launchers that are hard to tell: none is ever lost.

use crate::support::*;

/// Starts a recording that lasts until the file `go` exists, and waits until it runs.
fn lingering(variables: &str, name: &str) -> String {
    format!(
        "{variables} soprof record --library ./libx.so sh -c './prog 0; touch {name}; \
         until test -e go; do sleep 0.02; done' & until test -e {name}; do sleep 0.02; done;"
    )
}

/// The calls to `x1`, one for each run of the program, in all recordings here.
fn runs_kept(dir: &Dir) -> u64 {
    dir.sh("ls -d soprof.data*").lines().map(|top| dir.report(top).calls("x1").unwrap()).sum()
}

#[test]
fn a_failed_recording_leaves_both_earlier_ones() {
    let dir = Dir::with_demo();
    dir.sh("soprof record ./prog 0.01; soprof record ./prog 0.02");
    let commands =
        || ["soprof.data.old", "soprof.data"].map(|at| dir.report(at).0["command"].clone());
    let before = commands();
    dir.fails("soprof record --library ./libx.so true", &["never loaded"]);
    dir.fails("echo '#!/no/such' >s; chmod +x s; soprof record --library ./libx.so ./s", &[]);
    assert_eq!((commands(), runs_kept(&dir)), (before, 2));
}

#[test]
fn overlapping_recordings_each_get_a_folder() {
    let dir = Dir::with_demo();
    let starts = [1, 2, 3].map(|n| lingering(&format!("SLURM_JOB_ID={n}"), &format!("up{n}")));
    let run = dir.ok(&format!("{} touch go; wait", starts.concat()));
    has(&run.err, &["in progress", "soprof.data.2", "soprof.data.3"]);
    assert_eq!(dir.sh("ls -d soprof.data*"), "soprof.data\nsoprof.data.2\nsoprof.data.3\n");
    assert_eq!(runs_kept(&dir), 3);
}

#[test]
fn an_salloc_shell_is_no_rank() {
    let dir = Dir::with_demo();
    dir.sh("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_STEP_ID=4294967290 soprof record ./prog 0");
    dir.sh("test ! -e soprof.data/rank-0");
    assert_eq!(runs_kept(&dir), 1);
}

#[test]
fn the_ranks_of_each_launcher_find_each_other() {
    // Only Open MPI's remote ranks run in a Slurm step.
    let launchers = [
        ["OMPI_COMM_WORLD_RANK=0", "SLURM_STEP_ID=0 SLURM_PROCID=0 OMPI_COMM_WORLD_RANK=1"]
            .map(|rank| format!("SLURM_JOB_ID=7 PMIX_NAMESPACE=99 {rank}")),
        [0, 1].map(|n| format!("I_MPI_HYDRA_UUID=ab PMI_RANK={n}")),
        [0, 1].map(|n| format!("FLUX_JOB_ID=f3 FLUX_TASK_RANK={n}")),
        [0, 1].map(|n| format!("PMI_KVSNAME=k PMI_ID={n}")),
    ];
    for [first, second] in launchers {
        let dir = Dir::with_demo();
        // Each under a parent of its own, as on two hosts.
        dir.sh(&format!("{first} soprof record ./prog 0; :"));
        dir.sh(&format!("{second} soprof record ./prog 0; :"));
        assert_eq!(dir.sh("ls -d soprof.data*/rank-*"), "soprof.data/rank-0\nsoprof.data/rank-1\n");
    }
}

#[test]
fn ranks_that_are_taken_for_different_jobs_all_keep_their_data() {
    let dir = Dir::with_demo();
    for rank in 0..6 {
        dir.sh(&format!("PMI_JOBID=host{rank} PMI_RANK={rank} soprof record ./prog 0"));
    }
    assert_eq!(runs_kept(&dir), 6);
}

#[test]
#[ignore = "needs root, to become another user, and perf_event_open"]
fn ranks_share_the_memory_that_may_be_locked() {
    let dir = Dir::by_clock("cc -O2 $T/shares.c", "$T/driver.c");
    dir.open_to_all();
    // A user of its own, because the allowance is the user's.
    dir.sh("ulimit -l 64; for rank in 0 1 2 3; do PMI_JOBID=1 PMI_SIZE=4 PMI_RANK=$rank setpriv \
            --reuid 64123 --regid 64123 --clear-groups ./soprof record --stacks ./prog 0.3 & done; wait");
    assert_eq!(dir.report("--per-process --library x").list("inputs").count(), 4);
}

#[test]
#[ignore = "needs MPICH"]
fn a_command_suggested_to_a_rank_has_its_launcher() {
    let dir = Dir::by_clock("cc -O2 $T/syscalls.c", "$T/demo_main.c");
    dir.sh("mpirun -pmi-port -n 2 soprof record -- ./prog 0.5");
    dir.sh("test -d soprof.data/rank-0 -a -d soprof.data/rank-1");
    has(
        dir.report("").note("time-outside"),
        &["mpirun -pmi-port -n 2 soprof record --stacks -- ./prog 0.5`"],
    );
}
