//! What is missing from a recording as a whole. Faults of single arcs or files are found elsewhere.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::analysis::evidence::{Evidence, Header, Row};
use crate::analysis::scripts::is_users_own;
use crate::analysis::{Located, call_graph, display};
use crate::elf::{Binary, dependencies, is_system_path};
use crate::english::percent;
use crate::model::{
    Counting, Examples, Finding, Frame, FunctionId, FunctionKind, NamedPlace, NoteKind,
    RecordedObject, Recording, Rerun, Sampler, Scope, Share, Shortfall, Source, State,
    UnknownCause, fraction,
};
use crate::paths::{base_name, with_folder};

const FEW_SAMPLES: u64 = 100;
/// Below this, the start of the process and the clock's ticks explain any missing time.
const MIN_MISSING_SECONDS: f64 = 0.1;
/// Above this, taking one sample can last until the next is due, which is then skipped.
const HIGHEST_STEADY_FREQUENCY: u64 = 10_000;
const MIN_UNPLACED_PERCENT: f64 = 1.0;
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

pub fn findings(
    evidence: &Evidence,
    own: &[u64],
    orphans: &[FunctionId],
    recording: &Recording,
    objects: &[Located],
) -> Vec<WithRows> {
    let facts = Facts { evidence, own, recording, objects };
    let general = |finding: Option<Finding>| Some((finding?, Vec::new()));
    let all = [
        facts.missing_objects(),
        general(facts.samples_outside_code()),
        general(facts.no_samples().or(few_samples(&evidence.header))),
        general(facts.no_calls()),
        facts.unplaced_time(orphans),
        general(facts.threads()),
        general(facts.forks()),
        general(facts.time_outside()),
        general(facts.unsampled_time()),
        facts.stripped(),
        facts.unknown_code(),
        facts.folded_functions(),
        general(
            recording
                .obstacles
                .burst_microseconds
                .map(|microseconds| Finding::FrequentWakeups { microseconds }),
        ),
        general(facts.lost_samples()),
        general(facts.cut_stacks()),
        general(facts.unjoined_stacks()),
        general(facts.no_script_lines()),
    ];
    all.into_iter().flatten().collect()
}

pub fn few_samples(header: &Header) -> Option<Finding> {
    // Other values than counts and time come without the number of samples behind them.
    if header.source == Source::Pprof
        && (header.recorded_samples.is_some() || header.unit.is_some())
    {
        return None;
    }
    let samples = header.recorded_samples.unwrap_or(header.total_samples);
    ((1..FEW_SAMPLES).contains(&samples) && !header.is_of_instructions())
        .then_some(Finding::FewSamples { samples })
}

/// Whether a debug package would name more of it. The kernel's own library has none.
fn lacks_names(binary: &Binary) -> bool {
    !binary.name().starts_with('[') && !binary.symbols().has_local_names
}

struct Facts<'f, 'a> {
    evidence: &'f Evidence,
    own: &'f [u64],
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

    fn command(&self) -> Rerun {
        let command = self.recording.command.clone().or_else(|| {
            Some(vec![with_folder(&self.instrumented_program()?.path).display().to_string()])
        });
        Rerun {
            launcher: self.recording.launcher.clone(),
            command,
            source: self.recording.source,
            options: self.recording.options.clone(),
        }
    }

    /// Whether the recorder saw why the library's samples are too few.
    fn has_known_gap(&self) -> bool {
        let mut findings = self.recording.findings.iter();
        findings.any(|at| at.is(NoteKind::UnsampledTime) || at.is(NoteKind::LoadedTwice))
    }

    fn share(&self, samples: u64) -> Share {
        let total = self.evidence.header.total_samples;
        let is_weighed = self.recording.recorded_samples.is_some();
        Share { samples: samples.min(total), total, is_weighed }
    }

    fn unjoined_stacks(&self) -> Option<Finding> {
        let samples = self.recording.unjoined_samples;
        (samples > 0).then(|| Finding::UnjoinedStacks { share: self.share(samples) })
    }

    fn no_script_lines(&self) -> Option<Finding> {
        let is_of_r =
            |at: &&NamedPlace| at.kind == FunctionKind::Script && at.name.starts_with("r::");
        let mut places = self.recording.names.iter().filter(is_of_r).peekable();
        places.peek()?;
        let has_own_line =
            |at: &NamedPlace| at.line.is_some() && is_users_own(&at.name, at.file.as_deref());
        (!places.any(has_own_line)).then_some(Finding::NoScriptLines)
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
        if self.evidence.header.total_samples > 0 || self.has_known_gap() {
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
            _ => Finding::NoSamples { cpu_seconds: self.recording.cpu.map(|cpu| cpu.total()) },
        })
    }

    fn no_calls(&self) -> Option<Finding> {
        Some(match self.recording.counts.iter().find(|set| set.arcs.is_empty())?.counting {
            Counting::Plt { .. } => Finding::NoPltCalls { command: self.command() },
            Counting::Prologue { .. } => Finding::NoPrologueCalls,
        })
    }

    fn unplaced_time(&self, orphans: &[FunctionId]) -> Option<WithRows> {
        let rows = &self.evidence.rows;
        let mut ids = orphans.to_vec();
        ids.retain(|&id| {
            rows[id].symbol.as_deref() != Some("main") && rows[id].kind != FunctionKind::Plt
        });
        if ids.is_empty() {
            return None;
        }
        let totals = call_graph::estimate(self.evidence).totals;
        ids.sort_by(|&a, &b| totals[b].total_cmp(&totals[a]));
        let share = self.share(ids.iter().map(|&id| totals[id]).sum::<f64>().round() as u64);
        let name = |&id: &FunctionId| {
            let binary = rows[id].binary(self.objects)?;
            Some(display::of_code(binary, binary.code_map().at(rows[id].address?)?))
        };
        let names = Examples::of(ids.iter().map(|id| name(id).unwrap_or_default()));
        (percent(share.samples as f64, share.total as f64) >= MIN_UNPLACED_PERCENT)
            .then_some((Finding::UnplacedTime { names, share }, ids))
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
        let cpu = self.recording.cpu.filter(|_| !self.has_known_gap())?;
        let header = &self.evidence.header;
        let sampled_seconds = header.total_samples as f64 * header.seconds_per_sample;
        let missing = cpu.total() - sampled_seconds;
        match self.recording.scope {
            Scope::Library(_) if missing > sampled_seconds.max(MIN_MISSING_SECONDS) => {
                Some(Finding::TimeOutsideLibrary { sampled_seconds, cpu, command: self.command() })
            }
            Scope::UserSpace
                if cpu.system > (0.05 * cpu.total()).max(MIN_MISSING_SECONDS / 2.0) =>
            {
                Some(Finding::KernelNotSampled { cpu })
            }
            _ => None,
        }
    }

    /// Where all CPU time is sampled, the kernel's own account of it is a check.
    fn unsampled_time(&self) -> Option<Finding> {
        let Recording { cpu, seconds_per_sample, lost_samples, obstacles, .. } = *self.recording;
        // The kernel's split into user and system time is itself an estimate from ticks.
        let (cpu_seconds, tolerance) = match self.recording.scope {
            Scope::Everything => (cpu?.total(), 0.1),
            Scope::UserSpace => (cpu?.user, 0.1 + 0.2 * fraction(cpu?.system, cpu?.total())),
            Scope::Library(_) | Scope::Program(_) => return None,
        };
        let running = self.recording.samples.list.iter().filter(|at| at.state == State::Running);
        let sampled_seconds = running.map(|at| at.weight as f64).sum::<f64>() * seconds_per_sample;
        let missing = cpu_seconds - sampled_seconds - lost_samples as f64 * seconds_per_sample;
        let least = (MIN_MISSING_SECONDS / 2.0).max(2.0 * seconds_per_sample);
        if missing <= (tolerance * cpu_seconds).max(least) {
            return None;
        }
        let frequency = seconds_per_sample.recip().round() as u64;
        let cause = if obstacles.execute_only {
            Shortfall::ExecuteOnly
        } else if self.recording.sampler == Some(Sampler::Portable) {
            Shortfall::BriefBursts { frequency }
        } else if obstacles.throttled || frequency > HIGHEST_STEADY_FREQUENCY {
            Shortfall::TooFast
        } else if obstacles.ended_tasks as f64 * seconds_per_sample >= missing / 2.0 {
            Shortfall::BriefTasks { tasks: obstacles.ended_tasks, frequency }
        } else {
            Shortfall::Unexplained
        };
        Some(Finding::UnsampledTime {
            sampled_seconds,
            cpu_seconds,
            cause,
            command: self.command(),
        })
    }

    /// The sizeable `<unknown>` rows that no other finding explains.
    fn unknown_code(&self) -> Option<WithRows> {
        let (mut ids, mut causes) = (Vec::new(), Vec::new());
        let is_cut_short = self.recording.findings.iter().any(|at| at.is(NoteKind::Truncated));
        let is_stale = self.samples_outside_code().is_some();
        for id in self
            .rows_where(|id, row| self.percent_of(id) >= 1.0 && row.kind == FunctionKind::Unknown)
        {
            let Some(object) = self.evidence.rows[id].object else { continue };
            let cause = match (&self.objects[object], self.recording.objects[object].path.to_str())
            {
                (Located::Found(binary), _) if !is_stale && !lacks_names(binary) => {
                    UnknownCause::NoSymbol { object: binary.name().into() }
                }
                (Located::NoFile, Some(RecordedObject::VDSO)) => UnknownCause::UnreadVdso,
                (Located::NoFile, Some(RecordedObject::KERNEL)) => continue,
                (Located::NoFile, _) if is_cut_short => continue,
                (Located::NoFile, _) if self.recording.forgets_closed_objects => {
                    UnknownCause::ClosedOrGenerated
                }
                (Located::NoFile, _) if self.recording.source == Source::Pprof => {
                    UnknownCause::NotInProfile
                }
                (Located::NoFile, _) => UnknownCause::Anonymous,
                _ => continue,
            };
            ids.push(id);
            causes.push((cause, self.share(self.own[id])));
        }
        (!ids.is_empty()).then_some((Finding::UnknownCode { causes }, ids))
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
            lacks_names(binary) || is_much && !binary.name().starts_with('[')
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
        let mut may_be_aliases = false;
        for id in self.rows_where(|id, _| self.percent_of(id) >= 1.0) {
            let row = &self.evidence.rows[id];
            let mut names = display::folded_together(row);
            if let (..2, Some(binary)) = (names.len(), row.binary(self.objects)) {
                names = display::unrelated_exports(row, binary);
                may_be_aliases |= names.len() > 1;
            }
            if names.len() > 1 {
                ids.push(id);
                groups.push(names);
            }
        }
        (!ids.is_empty()).then_some((Finding::FoldedFunctions { groups, may_be_aliases }, ids))
    }

    fn missing_objects(&self) -> Option<WithRows> {
        let (mut ids, mut objects) = (Vec::new(), Vec::new());
        for (object, located) in self.evidence.header.objects.iter().zip(self.objects) {
            let Located::Missing(reason) = located else { continue };
            let rows = self.rows_where(|_, row| {
                row.object == Some(object.id) && row.kind == FunctionKind::Unknown
            });
            // Arcs cannot be placed without their object, so it is missed even if it has no row.
            let has_arcs = self.recording.counts.iter().any(|set| set.object as usize == object.id);
            let mut counted = self.recording.exact_counts.iter().flat_map(|at| &at.instructions);
            let has_instructions = counted
                .any(|all| all.counters.iter().any(|at| at.place.object as usize == object.id));
            if has_arcs || has_instructions || !rows.is_empty() {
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
        let mut ends: BTreeMap<String, u64> = BTreeMap::new();
        for place in &self.recording.cut_places {
            let Some(binary) = self.objects[place.object as usize].binary() else { continue };
            let name = match binary.code_map().at(place.address) {
                Some(code) => display::of_code(binary, code),
                None => format!("unknown code in {}", binary.name()),
            };
            let samples = ends.entry(name).or_default();
            *samples = samples.saturating_add(place.samples);
        }
        let mut ends = Vec::from_iter(ends);
        ends.sort_by_key(|&(_, samples)| Reverse(samples));
        let ends = ends.into_iter().map(|(name, _)| name).collect();
        let can_copy_more = self.recording.sampler != Some(Sampler::Portable);
        (share.samples > 0).then_some(Finding::CutStacks { share, ends, can_copy_more })
    }
}
