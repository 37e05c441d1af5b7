//! What is missing from a recording as a whole. Faults of single arcs or files are found elsewhere.

use std::path::Path;

use crate::analysis::evidence::{Evidence, Row};
use crate::analysis::{Located, name};
use crate::elf::{Binary, dependencies, is_system_path};
use crate::english::percent;
use crate::model::{Counting, Finding, Frame, FunctionId, FunctionKind, Recording, Scope, Share};
use crate::paths::base_name;

const FEW_SAMPLES: u64 = 100;
/// Below this, the start of the process and the clock's ticks explain any missing time.
const LEAST_MISSING_SECONDS: f64 = 0.1;
const THREAD_STARTERS: [&str; 6] = [
    "pthread_create",
    "thrd_create",
    "GOMP_parallel",
    "GOMP_parallel_start",
    "__kmpc_fork_call",
    "_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE",
];

/// A finding with the rows that it concerns.
type WithRows = (Finding, Vec<FunctionId>);

pub fn findings(evidence: &Evidence, recording: &Recording, objects: &[Located]) -> Vec<WithRows> {
    let facts = Facts { evidence, own: evidence.own_samples(), recording, objects };
    let general = |finding: Option<Finding>| Some((finding?, Vec::new()));
    let all = [
        facts.missing_objects(),
        general(facts.samples_outside_code()),
        general(facts.no_samples().or(few_samples(evidence.header.total_samples))),
        general(facts.no_calls()),
        general(facts.threads()),
        general(facts.forks()),
        general(facts.time_outside()),
        facts.stripped(),
        facts.folded_functions(),
        general(facts.lost_samples()),
        general(facts.cut_stacks()),
    ];
    all.into_iter().flatten().collect()
}

pub fn few_samples(samples: u64) -> Option<Finding> {
    (1..FEW_SAMPLES).contains(&samples).then_some(Finding::FewSamples { samples })
}

struct Facts<'f, 'a> {
    evidence: &'f Evidence,
    own: Vec<u64>,
    recording: &'f Recording,
    objects: &'f [Located<'a>],
}

impl<'a> Facts<'_, 'a> {
    /// The program, if it counted its own calls.
    fn instrumented_program(&self) -> Option<&Binary<'a>> {
        let mut sets = self.recording.counts.iter();
        let set = sets.find(|set| matches!(set.counting, Counting::Prologue { .. }))?;
        self.objects[set.object as usize].binary()
    }

    fn command(&self) -> Option<Vec<String>> {
        self.recording.command.clone().or_else(|| {
            let program = Path::new(".").join(&self.instrumented_program()?.path);
            Some(vec![program.components().as_path().display().to_string()])
        })
    }

    fn share(&self, samples: u64) -> Share {
        let total = self.evidence.header.total_samples;
        Share { samples: samples.min(total), total }
    }

    fn share_of(&self, ids: &[FunctionId]) -> Share {
        self.share(ids.iter().map(|&id| self.own[id]).sum())
    }

    fn percent_of(&self, id: FunctionId) -> f64 {
        percent(self.own[id] as f64, self.evidence.header.total_samples as f64)
    }

    fn rows_where(&self, holds: impl Fn(FunctionId, &Row) -> bool) -> Vec<FunctionId> {
        self.evidence.ids().filter(|&id| holds(id, &self.evidence.rows[id])).collect()
    }

    fn no_samples(&self) -> Option<Finding> {
        if self.evidence.header.total_samples > 0 {
            return None;
        }
        Some(match self.recording.scope {
            Scope::Library(_) => Finding::NoSamplesInLibrary { command: self.command() },
            Scope::Program(_) => {
                let program = self.instrumented_program();
                let mut libraries = program.into_iter().flat_map(|at| dependencies(&at.location));
                let own = libraries.find(|library| !is_system_path(&library.path));
                let own_library = own.map(|library| library.name.into());
                Finding::NoSamplesInProgram { command: self.command(), own_library }
            }
            _ => Finding::NoSamples,
        })
    }

    fn no_calls(&self) -> Option<Finding> {
        Some(match self.recording.counts.iter().find(|set| set.arcs.is_empty())?.counting {
            Counting::Plt { .. } => Finding::NoPltCalls { command: self.command() },
            Counting::Prologue { .. } => Finding::NoPrologueCalls,
        })
    }

    fn threads(&self) -> Option<Finding> {
        let has_arcs = self.recording.counts.iter().any(|set| !set.arcs.is_empty());
        (has_arcs && self.instrumented_program()?.uses_any(&THREAD_STARTERS))
            .then_some(Finding::CanStartThreads)
    }

    fn forks(&self) -> Option<Finding> {
        self.instrumented_program()?.uses_any(&["fork"]).then_some(Finding::CanFork)
    }

    fn time_outside(&self) -> Option<Finding> {
        let cpu = self.recording.cpu?;
        let header = &self.evidence.header;
        let sampled_seconds = header.total_samples as f64 * header.seconds_per_sample;
        let missing = cpu.total() - sampled_seconds;
        match self.recording.scope {
            Scope::Library(_) if missing > sampled_seconds.max(LEAST_MISSING_SECONDS) => {
                Some(Finding::TimeOutsideLibrary { sampled_seconds, cpu, command: self.command() })
            }
            Scope::UserSpace
                if cpu.system > (0.05 * cpu.total()).max(LEAST_MISSING_SECONDS / 2.0) =>
            {
                Some(Finding::KernelNotSampled { cpu })
            }
            _ => None,
        }
    }

    fn samples_outside_code(&self) -> Option<Finding> {
        let binary = self.objects[self.recording.scope.region()?.object as usize].binary()?;
        let mut stray = 0;
        for (frame, sample) in self.recording.samples.innermost() {
            if let Frame::Range { bin, .. } = frame
                && !bin.addresses().any(|address| binary.file.is_code(address))
            {
                stray += sample.weight;
            }
        }
        let (object, share) = (binary.name().into(), self.share(stray));
        (stray > 0).then_some(Finding::SamplesOutsideCode { object, share })
    }

    fn stripped(&self) -> Option<WithRows> {
        let ids = self.rows_where(|id, row| {
            let is_nameless = self.own[id] > 0
                && matches!(row.kind, FunctionKind::Unnamed | FunctionKind::Unknown);
            let Some(binary) = row.binary(self.objects).filter(|_| is_nameless) else {
                return false;
            };
            // With a symbol table, a little nameless code is just the linker's glue.
            let is_much = row.kind == FunctionKind::Unnamed && self.percent_of(id) >= 5.0;
            !binary.name().starts_with('[') && (is_much || !binary.symbols().has_local_names)
        });
        let indices = ids.iter().filter_map(|&id| self.evidence.rows[id].object);
        let name = |index: usize| base_name(&self.evidence.header.objects[index].path).to_owned();
        let mut objects: Vec<_> = indices.map(name).collect();
        objects.sort_unstable();
        objects.dedup();
        (!ids.is_empty()).then(|| (Finding::Stripped { objects, share: self.share_of(&ids) }, ids))
    }

    fn folded_functions(&self) -> Option<WithRows> {
        let (mut ids, mut groups) = (Vec::new(), Vec::new());
        for id in self.rows_where(|id, _| self.percent_of(id) >= 1.0) {
            let names = name::folded_together(&self.evidence.rows[id]);
            if names.len() > 1 {
                ids.push(id);
                groups.push(names);
            }
        }
        (!ids.is_empty()).then_some((Finding::FoldedFunctions { groups }, ids))
    }

    fn missing_objects(&self) -> Option<WithRows> {
        let (mut ids, mut objects) = (Vec::new(), Vec::new());
        for (object, located) in self.evidence.header.objects.iter().zip(self.objects) {
            let Located::Missing(reason) = located else { continue };
            let rows = self.rows_where(|_, row| row.object == Some(object.id));
            // Arcs cannot be placed without their object, so it is missed even if it has no row.
            let has_arcs = self.recording.counts.iter().any(|set| set.object as usize == object.id);
            if has_arcs || !rows.is_empty() {
                objects.push((object.path.clone(), reason.clone()));
                ids.extend(rows);
            }
        }
        let share = self.share_of(&ids);
        (!objects.is_empty()).then_some((Finding::MissingObjects { objects, share }, ids))
    }

    fn lost_samples(&self) -> Option<Finding> {
        let samples = self.recording.lost_samples;
        (samples > 0).then_some(Finding::LostSamples { samples })
    }

    fn cut_stacks(&self) -> Option<Finding> {
        let share = self.share(self.recording.cut_samples);
        (share.samples > 0).then_some(Finding::CutStacks { share })
    }
}
