//! What is missing from a profile as a whole, and what to do about it.
//! Faults of single arcs or files are noted where they are found.

use super::{Detail, Lines, Located, naming};
use crate::elf::{Binary, dependencies, is_system_path};
use crate::english::{count, list, percent};
use crate::escape::shell_word;
use crate::model::{
    self, Bin, Counting, Function, FunctionKind, Note, NoteKind, Profile, Recording, Scope,
};
use crate::paths::base_name;

const FEW_SAMPLES: u64 = 100;
const THREAD_STARTERS: [&str; 6] = [
    "pthread_create",
    "thrd_create",
    "GOMP_parallel",
    "GOMP_parallel_start",
    "__kmpc_fork_call",
    "_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE",
];

struct Facts<'f, 'a> {
    profile: &'f Profile,
    recording: &'f Recording,
    objects: &'f [Located<'a>],
}

pub fn add(profile: &mut Profile, recording: &Recording, objects: &[Located]) {
    let facts = Facts { profile, recording, objects };
    let notes = [
        facts.missing_objects(),
        facts.samples_outside_code(),
        facts.no_samples().or_else(|| facts.few_samples()),
        facts.no_calls(),
        facts.threads(),
        facts.forks(),
        facts.time_outside(),
        facts.stripped(),
        facts.shared_code(),
        facts.lost_samples(),
        facts.cut_stacks(),
    ];
    for note in notes.into_iter().flatten() {
        if profile.notes.iter().all(|known| known.kind != note.kind) {
            profile.notes.push(note);
        }
    }
    use NoteKind::{ArcTableFull, RepeatedRuns, StaleProfile, Threads};
    let doubts_counts = |note: &Note| {
        [ArcTableFull, RepeatedRuns, StaleProfile, Threads].iter().any(|&k| note.is(k))
    };
    if profile.notes.iter().any(doubts_counts) {
        profile.functions.iter_mut().for_each(|function| function.calls_exact = false);
    }
}

impl<'a> Facts<'_, 'a> {
    fn main_object(&self) -> Option<&Binary<'a>> {
        self.objects.first()?.get()
    }

    /// The program, if it counted its own calls.
    fn instrumented_program(&self) -> Option<&Binary<'a>> {
        self.main_object()
            .filter(|_| matches!(self.recording.counting, Some(Counting::Prologue { .. })))
    }

    fn share(&self, samples: u64) -> String {
        let total = self.profile.total_samples;
        let percent = self.profile.percent(samples as f64);
        let decimals = usize::from(samples > 0 && percent < 1.0);
        format!("{percent:.decimals$}% of the samples ({samples} of {total})")
    }

    /// The recorded command, ready to paste.
    fn command(&self) -> String {
        match (&self.recording.command, self.instrumented_program()) {
            (Some(words), _) => words.iter().map(shell_word).collect::<Vec<_>>().join(" "),
            (_, Some(program)) => {
                shell_word(std::path::Path::new(".").join(&program.path).components().as_path())
            }
            _ => "COMMAND".into(),
        }
    }

    fn no_samples(&self) -> Option<Note> {
        if self.profile.total_samples > 0 {
            return None;
        }
        let stacks = format!("`soprof record --stacks -- {}`", self.command());
        let message = match self.recording.scope {
            Scope::Library(_) => format!(
                "There are no samples: under 10 ms were spent in the library's own code, or its \
                 work ran in a forked child, with SIGPROF blocked or under another SIGPROF \
                 handler. {stacks} sees all of those."
            ),
            Scope::Program(_) => {
                let libraries = self.main_object().map(|program| dependencies(&program.location));
                let own =
                    libraries.into_iter().flatten().find(|library| !is_system_path(&library.path));
                let counted = own.map(|library| {
                    format!(
                        ", and `soprof record --library {} -- {}` counts its calls",
                        shell_word(library.name),
                        self.command()
                    )
                });
                format!(
                    "There are no samples: -pg samples only the program's own code, so the work \
                     is in a shared library, the kernel or a forked child, or took under 10 ms. \
                     {stacks} shows it{}.",
                    counted.unwrap_or_default()
                )
            }
            _ => "There are no samples: the program used less CPU time than one sample stands \
                  for. Time spent waiting is not sampled; give it more work."
                .into(),
        };
        Some(Note::new(NoteKind::NoSamples, message))
    }

    fn few_samples(&self) -> Option<Note> {
        let total = Some(self.profile.total_samples).filter(|&total| total < FEW_SAMPLES)?;
        // The 95% interval of a binomial share, which is widest at one half.
        let error = 98.0 / (total as f64).sqrt();
        let message = format!(
            "With only {}, a share can be off by ±{error:.0}% of the total. Run longer, or add up \
             several runs.",
            count(total, "sample")
        );
        Some(Note::new(NoteKind::FewSamples, message))
    }

    fn no_calls(&self) -> Option<Note> {
        let message = match self.recording.counting.filter(|_| self.recording.arcs.is_empty())? {
            Counting::Plt { .. } => format!(
                "No calls were counted. ld.so sees only calls through a PLT: none by dlsym, a \
                 function pointer or -fno-plt, and none on ppc64 ELFv1. `soprof record --stacks \
                 -- {}` finds the callers.",
                self.command()
            ),
            Counting::Prologue { .. } => "No calls were counted, which happens when -pg is given \
                                          only at link time, or everything is inlined into main. \
                                          Compile each file with -pg too."
                .into(),
        };
        Some(Note::new(NoteKind::NoCalls, message))
    }

    fn threads(&self) -> Option<Note> {
        self.instrumented_program().filter(|program| program.uses_any(&THREAD_STARTERS))?;
        let message = "The program can start threads, and -pg drops a call while another thread \
                       is counting one, so counts may be too low. Run it with one thread for \
                       exact counts.";
        Some(Note::new(NoteKind::Threads, message)).filter(|_| !self.recording.arcs.is_empty())
    }

    fn forks(&self) -> Option<Note> {
        self.instrumented_program().filter(|program| program.uses_any(&["fork"]))?;
        let message = "The program can fork. A forked child's file repeats what its parent had \
                       counted until then and gains no samples, so adding the two counts that \
                       part twice. `soprof record --stacks` follows forks.";
        Some(Note::new(NoteKind::ForkedChild, message))
    }

    fn time_outside(&self) -> Option<Note> {
        let cpu = self.recording.cpu?;
        let sampled = self.profile.seconds(self.profile.total_samples as f64);
        // Below this, the start of the process and the clock's ticks explain any difference.
        let least_seconds = 0.1;
        let message = match self.recording.scope {
            Scope::Library(_) if cpu.total() - sampled > sampled.max(least_seconds) => format!(
                "Only {sampled:.2} s of the command's {:.2} s of CPU time ({:.0}%) are in the \
                 library's own code; the rest went to other objects, the kernel and ld.so's \
                 counting. `soprof record --stacks -- {}` shows where.",
                cpu.total(),
                percent(sampled, cpu.total()),
                self.command()
            ),
            Scope::UserSpace if cpu.system > (0.05 * cpu.total()).max(least_seconds / 2.0) => {
                format!(
                    "{:.0}% of the CPU time ({:.2} s of {:.2} s) was in the kernel, which you may \
                     not sample, and is not in this report. Record as root, or set \
                     kernel.perf_event_paranoid to 1.",
                    percent(cpu.system, cpu.total()),
                    cpu.system,
                    cpu.total()
                )
            }
            _ => return None,
        };
        Some(Note::new(NoteKind::TimeOutside, message))
    }

    fn samples_outside_code(&self) -> Option<Note> {
        let object = self.main_object()?;
        let is_code = |bin: &&Bin| {
            (0..bin.width).any(|byte| object.file.is_code(bin.address.wrapping_add(byte.into())))
        };
        let stray: u64 =
            self.recording.bins.iter().filter(|bin| !is_code(bin)).map(|bin| bin.samples).sum();
        let message = format!(
            "{} lie where {} has no code, so the profile is from another build, at least in part. \
             Any name here may be wrong: delete the profile and record again.",
            self.share(stray),
            object.name()
        );
        (stray > 0).then(|| Note::new(NoteKind::StaleProfile, message))
    }

    fn stripped(&self) -> Option<Note> {
        let lacks_name = |function: &&Function| {
            let object = function.object.and_then(|index| self.objects[index].get());
            matches!(function.kind, FunctionKind::Unnamed | FunctionKind::Unknown)
                && function.self_samples > 0
                && object.is_some_and(|object| {
                    // With a symbol table, a little nameless code is just the linker's glue.
                    let is_much = function.kind == FunctionKind::Unnamed
                        && self.profile.percent(function.self_samples as f64) >= 5.0;
                    !object.name().starts_with('[')
                        && (is_much || !object.symbols().has_local_names)
                })
        };
        let rows: Vec<_> = self.profile.functions.iter().filter(lacks_name).collect();
        let mut objects: Vec<_> = rows.iter().map(|row| self.profile.object_name(row)).collect();
        objects.sort_unstable();
        objects.dedup();
        let message = format!(
            "{} are in code whose name was stripped from {}. Install the debug package, or give \
             --debug-dir or --debuginfod; --verbose lists the places tried.",
            self.share(rows.iter().map(|row| row.self_samples).sum()),
            list(objects.iter(), 4)
        );
        let ids = rows.iter().map(|row| row.id).collect();
        (!rows.is_empty()).then(|| Note::new(NoteKind::Stripped, message).about(ids))
    }

    fn shared_code(&self) -> Option<Note> {
        let matters = |row: &&Function| self.profile.percent(row.self_samples as f64) >= 1.0;
        let rows = self.profile.functions.iter().filter(matters);
        let rows: Vec<_> = rows
            .map(|row| (row.id, naming::folded_together(row)))
            .filter(|(_, names)| names.len() > 1)
            .collect();
        let message = format!(
            "Functions with identical code were folded into one, so a row's time may be that of \
             any of them: {}. Build with -fno-ipa-icf and link without --icf to part them.",
            list(rows.iter().map(|(_, names)| names[..names.len().min(3)].join(" or ")), 4)
        );
        let ids = rows.iter().map(|&(id, _)| id).collect();
        (!rows.is_empty()).then(|| Note::new(NoteKind::SharedCode, message).about(ids))
    }

    fn missing_objects(&self) -> Option<Note> {
        let functions = self.profile.functions.iter();
        let is_missing = |object: usize| matches!(self.objects[object], Located::Missing(_));
        let rows: Vec<_> = functions.filter(|row| row.object.is_some_and(is_missing)).collect();
        // Arcs cannot be placed without their object, so it is missed even if it has no row.
        let is_missed = |object| {
            self.recording.counting.is_some() || rows.iter().any(|row| row.object == Some(object))
        };
        let reason = |(object, located): (&model::Object, &Located)| match located {
            Located::Missing(reason) if is_missed(object.id) => {
                Some(format!("{} ({reason})", object.path))
            }
            _ => None,
        };
        let reasons: Vec<_> =
            self.profile.objects.iter().zip(self.objects).filter_map(reason).collect();
        let message = format!(
            "No names for {}, with {}. Give the recorded file as an argument, or the root of a \
             tree that holds it as --sysroot.",
            list(reasons.iter(), 4),
            self.share(rows.iter().map(|row| row.self_samples).sum())
        );
        let ids = rows.iter().map(|row| row.id).collect();
        (!reasons.is_empty()).then(|| Note::new(NoteKind::MissingObject, message).about(ids))
    }

    fn lost_samples(&self) -> Option<Note> {
        let lost = Some(self.recording.lost_samples).filter(|&lost| lost > 0)?;
        let message = format!(
            "The kernel dropped {} because the recorder fell behind, and they are not in the \
             totals. Lower --frequency, or raise `ulimit -l` for larger buffers.",
            count(lost, "sample")
        );
        Some(Note::new(NoteKind::LostSamples, message))
    }

    fn cut_stacks(&self) -> Option<Note> {
        let cut = Some(self.recording.cut_samples).filter(|&cut| cut > 0)?;
        let message = format!(
            "{} lack their outer frames, because the stack was too deep or ran through code \
             without unwind data. Own times hold, but outer functions' totals are that much too \
             low.",
            self.share(cut)
        );
        Some(Note::new(NoteKind::CutStacks, message))
    }
}

/// Comes last, because debug data is read only as it is needed.
pub fn add_about_debug_data(profile: &mut Profile, objects: &[Located], detail: &Detail) {
    let problem = |object: &Binary| {
        Some(format!("{}: {}", object.name(), object.debug_problem(detail.inlines)?))
    };
    let problems: Vec<_> = objects.iter().filter_map(Located::get).filter_map(problem).collect();
    if !problems.is_empty() {
        let message = format!(
            "{}. That can cost names and lines, but no samples; install or build the matching \
             debug data.",
            list(problems.iter(), 3)
        );
        profile.notes.push(Note::new(NoteKind::DebugData, message));
    }
    let mut without: Vec<_> = (profile.functions.iter())
        .filter(|function| {
            function.self_samples > 0 && (detail.lines == Lines::Wanted || detail.inlines)
        })
        .filter_map(|function| function.object)
        .filter(|&index| objects[index].get().is_some_and(|object| object.dwarf().is_none()))
        .map(|index| base_name(&profile.objects[index].path))
        .filter(|name| !name.starts_with('['))
        .collect();
    without.sort_unstable();
    without.dedup();
    if !without.is_empty() {
        let message = format!(
            "No lines or inlined functions are known for {}. Build with -g, or install the debug \
             package.",
            list(without.iter(), 4)
        );
        profile.notes.push(Note::new(NoteKind::NoLines, message));
    }
}
