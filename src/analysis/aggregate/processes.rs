//! `--per-process` and `--per-thread`: how each row's samples are spread over the processes or the threads.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::evidence::Evidence;
use crate::model::{FunctionId, ProcessTotal, Spread, Task};

/// The names of the programs that start the ranks of a job start so.
const LAUNCHERS: [&str; 8] =
    ["mpiexec", "mpirun", "hydra_", "orte", "prte", "prun", "srun", "slurmstepd"];
/// A program takes part in the work if one of its processes has a part in this many of the busiest's time.
const PARTS_OF_BUSIEST: u64 = 20;

/// Empty unless the spread over the processes was asked for.
#[derive(Default)]
pub struct ByProcess {
    pub totals: Vec<ProcessTotal>,
    /// By row.
    pub spreads: Vec<Option<Box<Spread>>>,
}

/// The tasks of one input that have the same process ID, or none. With `--per-thread` it is one task.
struct Process<'e> {
    /// Its main thread, or else the first that was sampled.
    leader: &'e Task,
    own: FxHashMap<FunctionId, u64>,
    /// Empty without stacks.
    totals: FxHashMap<FunctionId, u64>,
    /// The own samples, once those in standard code have gone to its callers. Empty without stacks.
    charged: FxHashMap<FunctionId, u64>,
}

pub fn spread(evidence: &Evidence, is_shown: &[bool], is_by_thread: bool) -> ByProcess {
    let (mut processes, process_of_task) = group(&evidence.tasks, is_by_thread);
    for (location, sample) in evidence.samples.innermost() {
        if is_shown[location.row] {
            let process = &mut processes[process_of_task[sample.task as usize]];
            *process.own.entry(location.row).or_default() += sample.weight;
        }
    }
    let (mut on_stack, is_standard) = (FxHashSet::default(), evidence.standard_rows());
    for sample in evidence.samples.list.iter().filter(|_| evidence.has_stacks) {
        let rows = || evidence.samples.stacks.frames(sample.stack).map(|frame| frame.row);
        let process = &mut processes[process_of_task[sample.task as usize]];
        on_stack.extend(rows());
        on_stack.drain().for_each(|row| *process.totals.entry(row).or_default() += sample.weight);
        if let Some(row) = rows().find(|&row| !is_standard[row]).or(rows().next()) {
            *process.charged.entry(row).or_default() += sample.weight;
        }
    }
    let processes = match is_by_thread {
        true => processes.into_iter().filter(|thread| !thread.own.is_empty()).collect(),
        false => without_bystanders(processes),
    };
    let (totals, rows) = (totals(&processes, is_by_thread), evidence.rows.len());
    let own = spreads(processes.iter().map(|process| &process.own), &totals, rows);
    let whole = spreads(processes.iter().map(|process| &process.totals), &totals, rows);
    let charged = spreads(processes.iter().map(|process| &process.charged), &totals, rows);
    let combined = own.into_iter().zip(whole).zip(charged).map(|((own, total), charged)| {
        let idle =
            || Some(Box::new(Spread { worst: total.as_ref()?.worst.clone(), ..Spread::default() }));
        let own = own.or_else(idle)?;
        let charged = charged.or_else(idle).filter(|charged| *charged != own);
        Some(Box::new(Spread { total, charged, ..*own }))
    });
    ByProcess { spreads: combined.collect(), totals }
}

/// By row. `samples` has an entry for each of the `processes`.
fn spreads<'s>(
    samples: impl Iterator<Item = &'s FxHashMap<FunctionId, u64>>,
    processes: &[ProcessTotal],
    rows: usize,
) -> Vec<Option<Box<Spread>>> {
    // By row: its samples in each process that has any, with the process's position.
    let mut by_row = vec![Vec::new(); rows];
    for (position, of_process) in samples.enumerate() {
        for (&row, &samples) in of_process {
            by_row[row].push((samples, position));
        }
    }
    let spread = |found: Vec<(u64, usize)>| {
        let &(max, worst) = found.iter().rev().max_by_key(|&&(samples, _)| samples)?;
        let samples = || found.iter().map(|&(samples, _)| samples);
        Some(Box::new(Spread {
            min: if found.len() == processes.len() { samples().min()? } else { 0 },
            mean: samples().sum::<u64>() as f64 / processes.len() as f64,
            max,
            worst: processes[worst].name.clone(),
            ..Spread::default()
        }))
    };
    by_row.into_iter().map(spread).collect()
}

/// The processes, and for each task the position of its own.
fn group(tasks: &[Task], is_by_thread: bool) -> (Vec<Process<'_>>, Vec<usize>) {
    let mut processes = Vec::new();
    let mut positions = FxHashMap::default();
    let mut process_of_task = Vec::new();
    for task in tasks {
        let mut position = processes.len();
        // Without a process ID it is a whole input, even if that is given twice.
        if let Some(pid) = task.pid.filter(|_| !is_by_thread) {
            position = *positions.entry((&task.input, pid)).or_insert(position);
        }
        if position == processes.len() {
            processes.push(Process {
                leader: task,
                own: FxHashMap::default(),
                totals: FxHashMap::default(),
                charged: FxHashMap::default(),
            });
        } else if task.tid == task.pid {
            processes[position].leader = task;
        }
        process_of_task.push(position);
    }
    (processes, process_of_task)
}

/// A shell or a launcher would only lower every mean. An idle rank must count, and it runs the same
/// program as a busy one, or is all that its input has.
fn without_bystanders(processes: Vec<Process>) -> Vec<Process> {
    let samples = |process: &Process| process.own.values().sum::<u64>();
    let is_launcher = |process: &Process| {
        process
            .leader
            .name
            .as_ref()
            .is_some_and(|name| LAUNCHERS.iter().any(|start| name.starts_with(start)))
    };
    let workers = || processes.iter().filter(|process| !is_launcher(process));
    let least = workers().map(samples).max().unwrap_or(0).div_ceil(PARTS_OF_BUSIEST).max(1);
    let busy = workers().filter(|process| samples(process) >= least);
    let busy_programs: FxHashSet<_> = busy.map(|process| &process.leader.name).collect();
    let mut represented: FxHashSet<_> = (processes.iter())
        .filter(|process| busy_programs.contains(&process.leader.name))
        .map(|process| &process.leader.input)
        .collect();
    let mut kept = Vec::new();
    for process in processes {
        let Task { input, pid, name, .. } = process.leader;
        if pid.is_none() || busy_programs.contains(name) || !represented.contains(input) {
            represented.insert(input);
            kept.push(process);
        }
    }
    kept
}

/// A process goes by the name of its input, and by its own too if it is not alone there.
fn totals(processes: &[Process], is_by_thread: bool) -> Vec<ProcessTotal> {
    let mut in_input: FxHashMap<&str, usize> = FxHashMap::default();
    for process in processes {
        *in_input.entry(&process.leader.input).or_default() += 1;
    }
    let total = |process: &Process| {
        let Task { input, pid, tid, name } = process.leader;
        let tid = tid.filter(|_| is_by_thread);
        let name = match tid.or(*pid) {
            Some(id) if in_input[input.as_str()] > 1 => {
                format!("{input}:{}[{id}]", name.as_deref().unwrap_or_default())
            }
            _ => input.clone(),
        };
        ProcessTotal { name, pid: *pid, tid, samples: process.own.values().sum() }
    };
    processes.iter().map(total).collect()
}
