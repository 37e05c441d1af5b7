//! The words of every note: what is wrong, why, and the way out.

use super::phrases::{list_examples, of_the_samples};
use super::{advice, skipped};
use crate::english::{count, list, percent, span};
use crate::escape::{shell_command, shell_word};
use crate::model::{
    Finding, FunctionId, Growth, Note, Rerun, Share, Shortfall, Source, UnknownCause, Unlikeness,
};

pub fn note(finding: &Finding, functions: Vec<FunctionId>) -> Note {
    Note {
        kind: finding.kind().to_owned(),
        message: message(finding),
        functions,
        minor: finding.is_minor(),
    }
}

fn message(finding: &Finding) -> String {
    use Finding::*;
    match finding {
        ArcTableFull { limit } => format!(
            "ld.so's table of {limit} arcs filled up and later calls were lost, so any count may \
             be too low. Record each run into a new file, or use `soprof run`."
        ),
        BinNearWrap => "A bin is close to its limit of 65,535 samples, after which it starts \
                        again at 0, so the hottest code may have lost time. Record shorter runs \
                        into separate files."
            .into(),
        EndsWithinNumber => "The file ends within its last number, and the missing bytes were \
                             read as zeros. That is right if only zeros were trimmed; otherwise \
                             copy the whole file again."
            .into(),
        HighFrequency { rate, usual_rate } => format!(
            "The file states {rate} Hz, but many kernels deliver at most {usual_rate} Hz. Shares \
             hold, while the seconds may be too low: set CPUPROFILE_FREQUENCY to {usual_rate} or \
             less, or use `soprof run`."
        ),
        MapCutShort => "The file is cut short, and with it the memory map that names the code. \
                        gperftools writes that only at a normal exit: let the program return from \
                        main, or use `soprof run`."
            .into(),
        OtherBuildsLoaded { paths } => format!(
            "The command also loaded or wrote another build of the library ({}), and ld.so adds \
             all builds to one file. Any name or count here may be wrong: record one build at a \
             time.",
            list(paths.iter(), 3)
        ),
        RepeatedArcs { repeats, could_be_one_run: true } => format!(
            "The file has {}: either several runs wrote to it, which lets ld.so count calls for \
             the wrong function, or one run passed 65,535 arcs, which looks the same. Record each \
             process into a new file to be sure.",
            count(*repeats, "repeated arc")
        ),
        RepeatedArcs { repeats, could_be_one_run: false } => format!(
            "Several runs or processes wrote to this file ({}), which lets ld.so count calls for \
             the wrong function. Record each into a new file, as `soprof record` does, and give \
             soprof all of them.",
            count(*repeats, "repeated arc")
        ),
        SecondProfile => "The file holds a second profile, which was not read because a forked \
                          child's copy repeats the samples from before the fork. `soprof run` \
                          follows forks."
            .into(),
        LoadedTwice => "A process loaded the library into two namespaces, as dlmopen does, and \
                        ld.so profiles only one copy. The other's calls and time are missing; \
                        `soprof run` sees both."
            .into(),
        TimerTaken { program } => format!(
            "{program} was linked with -pg and took the timer that ld.so samples by, so the \
             library gets counts but no samples in it. Link it without -pg, or use `soprof run`."
        ),
        Unfinished => "soprof was killed or is still recording, so the samples since it last \
                       saved, 5 seconds or more, are missing. End the command and not soprof, or \
                       use a signal other than SIGKILL."
            .into(),
        OtherEvents { shown, others } => format!(
            "This is {shown}, and the file also holds {}. Choose with --event.",
            list(others.iter().map(|(name, size)| format!("{name} ({size})")), 6)
        ),
        TwoCounts => "Each line has two counts, from before a change and after it, and this is the \
                      second. `soprof diff FILE` compares them, and `--event before` gives the first."
            .into(),
        UnusablePattern => "The profile's drop_frames or keep_frames is no regular expression that \
                            soprof can use, so all frames are kept. Drop them with --hide."
            .into(),
        UndeliveredChains { share } => format!(
            "{} lack their callers, as the deferred call chains for them are not in the file. \
             Record without `defer`.",
            of_the_samples(share)
        ),
        FullBranchRecords { share } => format!(
            "{} fill the CPU's LBR call stack, and may lack outer callers. Record with `perf record \
             --call-graph dwarf`, or with `soprof run`.",
            of_the_samples(share)
        ),
        NoCallers => "The samples have no callers, so each total is just self time. Record with \
                      `perf record --call-graph dwarf`, or with `soprof run`."
            .into(),
        LostCallers { share } => format!(
            "{} lack a caller of a function that keeps no frame pointer, so some totals are too \
             low. Record with `perf record --call-graph dwarf`, or with `soprof run`.",
            of_the_samples(share)
        ),
        DistrustedMap { path, reason } => format!(
            "The names in {path} were not used, as {reason}. Remove it and record again, or for \
             a perf.data put the right map beside that."
        ),
        NoTimerSamples { siblings } if !siblings.is_empty() => format!(
            "There are no samples in this file, which may be a wrapper script's: its child \
             processes wrote {}. Give one of those.",
            list(siblings.iter(), 3)
        ),
        NoTimerSamples { .. } => "There are no samples: the program may have been too brief or \
                                  mostly waiting, its work may be in a child process, or it may \
                                  have its own SIGPROF handler, as with -pg, which switches \
                                  gperftools off. `soprof run` sees the last two."
            .into(),

        MisplacedArcs { object, arcs, calls } => format!(
            "The code of {object} has no place for {} with {}, so the profile is from another \
             build, at least in part. Those calls are left out, and any name or count here may be \
             wrong: delete the profile and record again.",
            count(*arcs, "arc"),
            count(*calls, "call"),
        ),
        RangeEndsElsewhere { program, range } => format!(
            "The profile covers {}, which is not where the code of {} ends. If the program was \
             rebuilt since, every name here may be wrong: run it again.",
            span(range),
            program.display()
        ),
        SamplesOutsideCode { object, share } => format!(
            "{} lie where {object} has no code, so the profile is from another build, at least in \
             part. Any name here may be wrong: delete the profile and record again.",
            of_the_samples(share)
        ),

        BypassedPlt { names } => format!(
            "Calls to {} can bypass the PLT, where ld.so counts, so a count marked + is a lower \
             bound and the counted callers are charged all of the time. `soprof run` counts them all.",
            list_examples(names, 5, String::clone)
        ),
        NotCounted { failures, skipped } => skipped::about_calls(failures, skipped),
        UncountedInstructions { skipped, share, escaped } => {
            skipped::about_instructions(skipped, share, escaped)
        }
        NotTimed { failures, calls } => skipped::about_timing(failures, *calls),
        InlinedCalls => "An inlined function's calls, marked ?, are the executions of the instruction \
                         that the debug data gives as its entry. The compiler may have moved that."
            .into(),
        UncountedJumpers { names } => format!(
            "Some calls to {} came by a tail call that was not seen, so those marked <indirect> \
             are booked to a caller's caller. Count the code that jumps with --library too.",
            list_examples(names, 3, String::clone)
        ),
        UnknownJumpers { names } => format!(
            "{} can be reached by tail calls that the code does not explain, so a call marked \
             <indirect> may have gone through other functions. Use `soprof run`, or build with \
             -fno-optimize-sibling-calls.",
            list_examples(names, 5, String::clone)
        ),
        UnplacedTime { names, share } => format!(
            "{} are in or under {}, whose callers were not counted and cannot be deduced, as with \
             an OpenMP body or a call through a pointer. Those callers' totals lack that time; \
             `soprof run` measures them.",
            of_the_samples(share),
            list_examples(names, 5, String::clone)
        ),
        CanFork => "The program can fork, and a forked child's file repeats its parent's counts \
                    until then and gains no samples, so adding the two counts that part twice. \
                    `soprof run` follows forks."
            .into(),
        CanStartThreads => "The program can start threads, and -pg drops a call while another \
                            thread is counting one, so counts may be too low. Run it with one \
                            thread for exact counts."
            .into(),
        NoPltCalls { command } => format!(
            "No calls were counted, as ld.so sees only calls through a PLT: none by dlsym, a \
             function pointer or -fno-plt, and none on ppc64 ELFv1. {} finds the callers.",
            record("--stacks", command)
        ),
        NoPrologueCalls => "No calls were counted, which happens when -pg is given only at link \
                            time, or everything is inlined into main. Compile each file with -pg \
                            too."
            .into(),
        SharedCounters { groups } => format!(
            "ld.so keeps one counter for functions that start close together, so a count marked * \
             may include or lack a neighbour's calls: {}. Rebuild with -falign-functions=32 to \
             part them.",
            list_examples(groups, 6, |names| names.join(" with "))
        ),
        UncountedClones => "A count marked + is a lower bound: the calls to some of the \
                            function's clones were not counted, or cannot be told from its own. \
                            Without --merge-clones each has its row."
            .into(),

        CutStacks { share, ends, can_copy_more } => format!(
            "{} lack their outer frames{}, so outer totals are that much too low. {} code without \
             unwind data rebuild with -fasynchronous-unwind-tables.",
            of_the_samples(share),
            match ends.is_empty() {
                true => String::new(),
                false => format!(" and end in {}", list(ends.iter(), 3)),
            },
            match can_copy_more {
                true => "For deep stacks use `soprof run --sampler portable`, and for",
                false => "A stack is read up to 4,096 frames and 1 MiB, or 8 MiB for a script. That of \
                          a blocked thread can end at a function that uses alloca. For",
            }
        ),
        UnreadScripts { sentences } | StartupUnmeasured { sentences } => sentences.join(" "),
        SelfLookups { objects, has_data } => advice::self_lookups(objects, *has_data),
        PltCalls { object, cost } => advice::plt_calls(object, *cost),
        TlsCalls { object, percent } => advice::tls_calls(object, *percent),
        Spinning { percent, runtime } => advice::spinning(*percent, *runtime),
        Imbalance(imbalance) => advice::imbalance(imbalance),
        SearchPath { probes, seconds } => advice::search_path(*probes, *seconds),
        UnusedLibraries { objects } => advice::unused_libraries(objects),
        UnjoinedStacks { share } => format!(
            "{} were in a script whose frames could not be placed with certainty. They have their \
             native frames only, so the script's totals are that much too low.",
            of_the_samples(share)
        ),
        NoScriptLines => "R has kept no line numbers. For them, run the script as `Rscript -e \
                          'source(\"FILE\", keep.source=TRUE)'`, install packages with \
                          R_KEEP_PKG_SOURCE=yes, and give Rprof line.profiling=TRUE."
            .into(),
        Interference { sentences } => {
            format!("{} With `--no-count --sampler perf`, nothing is traced.", sentences.join(" "))
        }
        IdleThreads { threads, places, seconds } => format!(
            "{} did almost nothing but wait in {}, as an idle pool does. Those {seconds:.2} s of \
             waiting are left out, and `--thread .` keeps them.",
            count(*threads, "thread"),
            list(places.iter(), 3)
        ),
        CoarseTimes { bucket_seconds } => format!(
            "Times were kept only to {bucket_seconds} s, so the ends of --time are off by up to \
             half that. Choose a longer range, or record a shorter run."
        ),
        WaitingCalls { seconds, sampled_seconds } => format!(
            "These calls took {seconds:.2} s, of which {sampled_seconds:.2} s were sampled on a CPU. \
             To see what they waited for, record with --wall too."
        ),
        Meanwhile { percent, is_for_lock, tid, name, path } => format!(
            "For {percent:.0}% of the time that these calls waited{}, another thread ({}{tid}) was in {}, \
             where it seldom is otherwise. It may hold what they wait for.",
            if *is_for_lock { " for a lock" } else { "" },
            name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default(),
            path.join(" > ")
        ),
        WaitingConstructors { seconds, sampled_seconds } => format!(
            "Constructors took {seconds:.2} s, of which {sampled_seconds:.2} s were sampled on a CPU. \
             To see the rest, such as waiting, record with --wall too."
        ),
        FrequentWakeups { microseconds } => format!(
            "Threads ran for only about {microseconds} us between waits. Where the portable sampler \
             cannot follow one to its CPU, the first 50 us or so after a wake-up get too small a \
             share. perf has no such gap."
        ),
        FewSamples { samples } => format!(
            "With only {}, a share can be off by ±{:.0}% of the total. Run longer, or add up \
             several runs.",
            count(*samples, "sample"),
            // The 95% interval of a binomial share, which is widest at one half.
            98.0 / (*samples as f64).sqrt()
        ),
        KernelNotSampled { cpu } => format!(
            "{:.0}% of the CPU time ({:.2} s of {:.2} s) was in the kernel, which you are not \
             allowed to sample, and is not in this report. `soprof run --sampler portable` sees \
             it, and so does perf with kernel.perf_event_paranoid at 1.",
            percent(cpu.system, cpu.total()),
            cpu.system,
            cpu.total()
        ),
        LostSamples { samples } => format!(
            "The kernel dropped {} because the recorder fell behind, and they are not in the \
             totals. Lower --frequency, or raise `ulimit -l` for larger buffers.",
            count(*samples, "sample")
        ),
        UnsampledTime { sampled_seconds, cpu_seconds, cause, command } => format!(
            "The samples cover only {sampled_seconds:.2} s of the {cpu_seconds:.2} s of CPU time \
             that they should ({:.0}%), so shares may be wrong: {}",
            percent(*sampled_seconds, *cpu_seconds),
            shortfall(*cause, command)
        ),
        NoSamples { cpu_seconds: Some(seconds) } => format!(
            "There are no samples, from {seconds:.3} s of CPU time. Time spent waiting is not \
             sampled; unless another note has the cause, give the program more work."
        ),
        NoSamples { cpu_seconds: None } => "There are no samples: the program may have been too \
                                            brief, or mostly waiting, which is not sampled."
            .into(),
        NoSamplesInLibrary { command } => format!(
            "There are no samples: under 10 ms were spent in the library's own code, or its work \
             ran in a forked child, with SIGPROF blocked, or under another SIGPROF handler such \
             as that of -pg. {} sees all of those.",
            record("--stacks", command)
        ),
        NoSamplesInProgram { command, own_library } => format!(
            "There are no samples: -pg samples only the program's own code, so the work is in a \
             shared library, the kernel or a forked child, or took under 10 ms. {} shows it{}.",
            record("--stacks", command),
            own_library.as_ref().map_or(String::new(), |library| {
                let option = format!("--library {}", shell_word(library));
                format!(", and {} counts its calls", record(&option, command))
            })
        ),
        TimeOutsideLibrary { sampled_seconds, cpu, command } => format!(
            "Only {sampled_seconds:.2} s of the command's {:.2} s of CPU time ({:.0}%) were \
             sampled in the library's own code, and the rest may be in other objects, the kernel, \
             ld.so's counting or a forked child. {} shows where.",
            cpu.total(),
            percent(*sampled_seconds, cpu.total()),
            record("--stacks", command)
        ),

        DebugData { problems } => format!(
            "{}. That can cost names and lines, but no samples; install or build the matching \
             debug data.",
            list(problems.iter().map(|(object, problem)| format!("{object}: {problem}")), 3)
        ),
        UnknownCode { causes } => {
            causes.iter().take(3).map(unknown_code).collect::<Vec<_>>().join(" ")
        }
        FoldedFunctions { groups, may_be_aliases } => format!(
            "Functions with identical code were folded into one{}, so a row's time may be that of \
             any of them: {}. Build with -fno-ipa-icf and link without --icf to part them.",
            if *may_be_aliases { ", or are aliases" } else { "" },
            list(groups.iter().map(|names| names[..names.len().min(3)].join(" or ")), 4)
        ),
        MissingObjects { objects, share } => format!(
            "No names for {}, with {}. Give the recorded file as an argument, or the root of a \
             tree that holds it as --sysroot.",
            list(objects.iter().map(|(path, reason)| format!("{path} ({reason})")), 4),
            of_the_samples(share)
        ),
        NoLines { objects } => format!(
            "No lines or inlined functions are known for {}. Build with -g, or install the debug \
             package.",
            list(objects.iter(), 4)
        ),
        Stripped { objects, share } => format!(
            "{} are in code whose name was stripped from {}. Install the debug package, or give \
             --debug-dir or --debuginfod; --verbose lists the places tried.",
            of_the_samples(share),
            list(objects.iter(), 4)
        ),

        Unlike(cause) => format!("{} Make both the same way.", unlikeness(cause)),
        MoreCallsOut { calls: Growth { old, new }, callers } => format!(
            "Calls out of the counted code grew from {old} to {new}, in {}, so work may have moved to \
             where instructions are not counted. Count that library too, with --library.",
            list_examples(callers, 3, String::clone)
        ),
        Saved { message, .. } => message.clone(),
        InFiles { files, finding } => format!("{}: {}", list(files.iter(), 3), message(finding)),
        InOldProfile(finding) => format!("Old profile: {}", message(finding)),
        InNewProfile(finding) => format!("New profile: {}", message(finding)),
    }
}

fn unlikeness(cause: &Unlikeness) -> String {
    match cause {
        Unlikeness::Recorders { old, new } => format!(
            "The old profile is {} and the new one {}, which see different time.",
            old.description(),
            new.description()
        ),
        Unlikeness::Clocks { old, new } => format!(
            "The old profile is of {} and the new one of {}.",
            old.description(),
            new.description()
        ),
        Unlikeness::InlinedRows => "Only one report has rows for inlined functions, which takes \
                                    self time from the real ones."
            .into(),
        Unlikeness::Narrowed => "A report was narrowed when it was saved, so a function that \
                                 seems new or vanished may only have been left out."
            .into(),
    }
}

/// A command to record again, ready to paste.
fn record(options: &str, rerun: &Rerun) -> String {
    let is_attached = rerun.options.iter().any(|option| option.starts_with("--pid"));
    let command = match rerun.command.as_deref() {
        _ if is_attached => String::new(),
        command => format!(" -- {}", command.map_or("COMMAND".into(), shell_command)),
    };
    let spelled = |option: &String| match option.split_once('=') {
        Some((name, value)) => format!(" {name} {}", shell_word(value)),
        None => format!(" {}", shell_word(option)),
    };
    let how = match options.strip_prefix("--stacks").filter(|_| rerun.source == Source::Run) {
        Some(options) => {
            format!("run{}{options}", String::from_iter(rerun.options.iter().map(spelled)))
        }
        None => format!("record {options}"),
    };
    let words = format!("{} soprof {how}{command}", shell_command(&rerun.launcher));
    format!("`{}`", words.trim_start())
}

fn shortfall(cause: Shortfall, command: &Rerun) -> String {
    match cause {
        Shortfall::ExecuteOnly => "the kernel does not sample a program that you may execute but \
                                   not read. Record a readable copy, or record as its owner."
            .into(),
        Shortfall::TooFast => format!(
            "the kernel probably could not keep up with this rate. Try {}.",
            record("--stacks --frequency 1000", command)
        ),
        Shortfall::BriefTasks { tasks, frequency } => format!(
            "the likely cause is that {tasks} threads or processes ended, each losing the time \
             since its last sample. {} sees more of the brief ones, and \
             {} samples them fairly.",
            record(
                &format!("--stacks --frequency {}", frequency.saturating_mul(10).min(10_000)),
                command
            ),
            record(
                "--stacks --sampler portable",
                &Rerun { source: Source::Run, ..command.clone() }
            )
        ),
        Shortfall::BriefBursts { frequency } => format!(
            "the likely cause is that threads ran only in bursts between two samples. {} sees \
             more of them.",
            record(&format!("--stacks --frequency {}", frequency.saturating_mul(4)), command)
        ),
        Shortfall::Unexplained => {
            "the kernel does not sample switches between threads, which add up \
                                   if they wake very often, nor a program that is set-ID or may \
                                   not be read. Record such a program directly, as its owner."
                .into()
        }
    }
}

fn unknown_code((cause, share): &(UnknownCause, Share)) -> String {
    let why = match cause {
        UnknownCause::ClosedOrGenerated => "no file that was loaded when the program ended: in a \
                                            plugin that it had closed, or in code made at run \
                                            time. `soprof run` names closed plugins"
            .into(),
        UnknownCause::Anonymous => "memory that is no file: code made at run time, or moved there \
                                    to get huge pages. Have the runtime write a perf map, as \
                                    `soprof run --python` and `node --perf-basic-prof` do"
            .into(),
        UnknownCause::NotInProfile => "code for which the profile gives neither a name nor a \
                                       file. Have its recorder add the names"
            .into(),
        UnknownCause::UnreadVdso => "the kernel's [vdso], of which there is no copy. It serves \
                                     calls such as clock_gettime, so look at its callers"
            .into(),
        UnknownCause::NoSymbol { object } => format!(
            "code of {object} that has neither a symbol nor unwind data, such as assembly without \
             .type and .size. `soprof -q` may show its callers"
        ),
    };
    format!("{} are in {why}.", of_the_samples(share))
}
