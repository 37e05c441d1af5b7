//! The answer on one screen: what ran, where its time went, what to doubt, and what to type next.

use std::cmp::Reverse;
use std::io;

use super::table::{self, Row};
use super::{
    Page, Screen, command_lines, grouped, hottest, lines, names, note_text, notes_in_order,
    path_lines, tree, wrap,
};
use crate::english::{list, percent};
use crate::escape::{printable, shell_word};
use crate::model::{
    CallingLine, Clock, Function, Inclusive, Note, NoteKind, Object, Profile, Sampler, Source,
};
use crate::paths::base_name;
use crate::report::{call_paths, omission, shorten, title, units};

const MAX_LINES: usize = 40;
pub const MAX_FUNCTIONS: usize = 10;
const MIN_FUNCTIONS: usize = 3;
const MAX_LIBRARIES: usize = 4;
const MAX_NOTE_LINES: usize = 7;

pub fn write(page: &mut Page) -> io::Result<()> {
    let (profile, width) = (page.profile, page.screen.width);
    let facts: Vec<_> = facts(page).iter().flat_map(|fact| wrap(&printable(fact), width)).collect();
    let (mut libraries, mut path) = (libraries(page), hottest_path(page));
    let notes = shown_notes(profile, page.screen).0;
    let next = next_commands(page);
    let aside = hottest::grouped_hottest(page).map_or(Vec::new(), |text| wrap(&text, width));
    // Each part has a blank line before it, and all but the notes a heading.
    let size = |lines: usize, more: usize| if lines > 0 { lines + more } else { 0 };
    let (calling, (of_script, script)) = (lines::calling(page), lines::of_script(page));
    let fixed = 1
        + facts.len()
        + 2
        + aside.len()
        + size(calling.len(), 2)
        + size(script.len(), 2)
        + size(notes.len(), 1)
        + size(next.len(), 1);
    let room = |libraries: &[Row], path: &[String]| {
        MAX_LINES.saturating_sub(fixed + size(libraries.len(), 2) + size(path.len(), 2))
    };
    if room(&libraries, &path) < MIN_FUNCTIONS {
        path.clear();
    }
    if room(&libraries, &path) < MIN_FUNCTIONS {
        libraries.clear();
    }
    let rows = |room: usize| hottest::rows(page, room.clamp(MIN_FUNCTIONS, MAX_FUNCTIONS));
    let mut functions = rows(room(&libraries, &path));
    if hottest::legend(&functions).is_some() {
        functions = rows(room(&libraries, &path).saturating_sub(1));
    }
    let legend = hottest::legend(&functions);

    page.heading(&printable(&title(profile)))?;
    facts.iter().try_for_each(|line| page.out.line(line))?;
    let headings =
        ["self", "waiting", "total", "calls", "per call", "instructions", "function", "where"];
    let time = page.time_heading();
    for (headings, rows) in [
        (&["total", &time, &of_script, "library"][..], script),
        (&["self", &time, "library", ""], libraries),
        (&headings, functions),
    ] {
        if !rows.is_empty() {
            page.out.end()?;
            table::write(page, headings, &rows)?;
        }
    }
    legend.iter().try_for_each(|line| page.small_print(line))?;
    aside.iter().try_for_each(|line| page.out.line(line))?;
    if !calling.is_empty() {
        page.out.end()?;
        table::write(page, &["total", &time, "call out of the library", "where"], &calling)?;
    }
    if let [heading, lines @ ..] = &path[..] {
        page.out.end()?;
        page.heading(heading)?;
        lines.iter().try_for_each(|line| page.out.line(line))?;
    }
    for lines in [notes, next].iter().filter(|lines| !lines.is_empty()) {
        page.out.end()?;
        lines.iter().try_for_each(|line| page.out.line(line))?;
    }
    Ok(())
}

/// Those that there was no room for, or that touch next to no time.
pub fn notes_left_out<'p>(profile: &'p Profile, screen: &Screen) -> Vec<&'p Note> {
    shown_notes(profile, screen).1
}

fn facts(page: &Page) -> Vec<String> {
    let profile = page.profile;
    let recorder = match (profile.sampler, profile.source) {
        (Some(Sampler::Perf), _) => "perf",
        (Some(Sampler::Portable), _) => "ptrace",
        (_, Source::LdProfile) => "ld.so",
        (_, Source::Gmon) => "-pg",
        (_, Source::Gperftools) => "gperftools",
        (_, Source::Pprof) => "a pprof recorder",
        (_, Source::Perf) => "perf",
        (_, Source::Rprof) => "Rprof",
        (_, Source::Stacks | Source::Run | Source::Folded) => "soprof",
    };
    let scope = match (profile.source, profile.objects.first()) {
        (Source::LdProfile | Source::Gmon, Some(object)) => {
            format!(" in {} itself", base_name(&object.path))
        }
        // The amount is of all samples, but only the threads of those that are shown are known.
        _ if profile.threads.len() > 1 && profile.omitted_samples == 0 => {
            format!(" in {} threads", profile.threads.len())
        }
        _ => String::new(),
    };
    let (amount, what) = (page.time(profile.total_samples as f64), profile.clock.description());
    let amount = match &profile.unit {
        Some(unit) if unit.name == what => format!("{amount} {what}"),
        Some(unit) => format!("{amount} {} of {what}", unit.name),
        None => format!("{amount} of {what}"),
    };
    let rate = match (&profile.unit, profile.recorded_samples) {
        (None, None) => format!(" at {:.0} Hz", profile.seconds_per_sample.recip()),
        _ => String::new(),
    };
    let mut first = match (profile.source, profile.sample_count().map(grouped)) {
        _ if profile.is_of_instructions() => String::new(),
        (Source::Folded, _) => format!("{amount}, from folded stacks."),
        (source, Some(samples)) if source != Source::Pprof || profile.unit.is_none() => {
            format!("{amount}{scope}: {samples} samples, taken by {recorder}{rate}.")
        }
        _ => format!("{amount}, from pprof data."),
    };
    if profile.clock == Clock::Wall {
        let share = percent(profile.figures.waiting as f64, profile.shown_samples() as f64);
        let whole = if profile.omitted_samples > 0 { "what is shown" } else { "it" };
        first += &format!(" {share:.1}% of {whole} is waiting.");
    }
    first = [first]
        .into_iter()
        .chain(counting(page))
        .filter(|it| !it.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    if profile.inclusive == Inclusive::Estimated {
        let what = if profile.is_of_instructions() { "Totals" } else { "Times" };
        first += &format!(" {what} with ~ are estimated from call counts.");
    }
    if profile.source == Source::LdProfile
        && profile.hottest_function().is_some_and(|at| at.calls.is_none())
    {
        first += " ld.so counts only calls through the PLT; `soprof run` counts all.";
    }
    page.screen
        .scope
        .clone()
        .into_iter()
        .chain(imbalance(profile))
        .chain(rank_off_cpu(profile))
        .chain([first])
        .chain(omission(profile).map(|sentence| sentence + " Shares are of all samples."))
        .collect()
}

/// The sentences on what `soprof run` has counted.
fn counting(page: &Page) -> Vec<String> {
    let profile = page.profile;
    let is_counted = |at: &Function| at.calls.is_some() || at.instructions.is_some();
    let counted = profile.objects.iter().filter(|object| {
        profile.functions.iter().any(|at| at.object == Some(object.id) && is_counted(at))
    });
    let counted = Vec::from_iter(counted.map(|object| shorten(base_name(&object.path), 40)));
    if profile.source != Source::Run || counted.is_empty() && profile.instructions.is_none() {
        return Vec::new();
    }
    let (libraries, overhead) =
        (list(counted.iter(), 2), page.share(profile.figures.overhead as f64));
    let Some(all) = profile.instructions else {
        return vec![match profile.omitted_samples {
            0 => format!("Counting calls in {libraries} took {overhead}."),
            _ => format!("Calls in {libraries} were counted."),
        }];
    };
    let (at_least, place) =
        (if all.exact { "" } else { "At least " }, if counted.is_empty() { "" } else { " in " });
    let mut sentences = vec![format!(
        "{at_least}{} instructions were counted{place}{libraries}.",
        grouped(all.total)
    )];
    if !profile.is_of_instructions() && profile.omitted_samples == 0 {
        sentences.push(format!("Counting took {overhead}."));
    }
    sentences
}

/// In a parallel job: the function in which the busiest rank is furthest from the mean.
pub fn imbalance(profile: &Profile) -> Option<String> {
    let function = &profile.functions[profile.figures.worst_imbalance?];
    let (ranks, spread) = (profile.processes.len(), function.charged_spread()?);
    Some(format!(
        "{ranks} {}. The worst imbalance is in {}: {} in {}, against a mean of {}.",
        if profile.is_by_thread() { "threads" } else { "ranks" },
        names::shorten(&function.label(), 40),
        units::brief(profile, spread.max as f64),
        base_name(&spread.worst),
        units::brief(profile, spread.mean)
    ))
}

/// MPI spins while it waits, so a rank with much less CPU time than another was blocked on something else.
fn rank_off_cpu(profile: &Profile) -> Option<String> {
    let is_whole = profile.clock == Clock::Cpu && profile.omitted_samples == 0;
    (is_whole && !profile.is_by_thread() && profile.objects.iter().any(Object::is_mpi))
        .then_some(())?;
    let least = profile.processes.iter().min_by_key(|rank| rank.samples)?;
    let most = profile.processes.iter().map(|rank| rank.samples).max()? as f64;
    (least.samples as f64 + 3.0 * most.sqrt() < 0.75 * most).then(|| {
        format!(
            "{} was on a CPU for only {}, against {} for another. To see what it waited for, record \
             with --wall.",
            base_name(&least.name),
            units::brief(profile, least.samples as f64),
            units::brief(profile, most)
        )
    })
}

fn libraries(page: &Page) -> Vec<Row> {
    let mut all: Vec<_> = page
        .profile
        .samples_by_object()
        .filter(|&(_, samples)| samples > 0 && hottest::is_visible(page.profile, samples))
        .map(|(object, samples)| (samples, printable(base_name(&object.path)).into_owned()))
        .collect();
    all.sort_by(|a, b| b.0.cmp(&a.0).then(a.1.cmp(&b.1)));
    if all.len() > MAX_LIBRARIES + 1 {
        let rest = all.split_off(MAX_LIBRARIES);
        all.push((rest.iter().map(|(samples, _)| samples).sum(), format!("{} more", rest.len())));
    }
    let row = |(samples, name): (u64, String)| Row {
        figures: vec![page.share(samples as f64), page.time(samples as f64)],
        name,
        ..Row::default()
    };
    if all.len() > 1 { all.into_iter().map(row).collect() } else { Vec::new() }
}

/// Its heading, and its lines.
fn hottest_path(page: &Page) -> Vec<String> {
    let (steps, samples) = tree::hottest_path(page.profile, call_paths::of(page.profile));
    let Some(lines) = path_lines(page, &steps).filter(|_| steps.len() > 1) else {
        return Vec::new();
    };
    let heading = format!("Hottest path ({})", page.total_share(samples as f64));
    [heading].into_iter().chain(lines).collect()
}

/// The lines of the gravest notes, and the other notes.
fn shown_notes<'p>(profile: &'p Profile, screen: &Screen) -> (Vec<String>, Vec<&'p Note>) {
    let is_about_names = |note: &Note| note.kind == NoteKind::Stripped.name();
    let lines_of = |note: &Note| {
        let unnamed = is_about_names(note).then(|| unnamed_code(profile, screen)).flatten();
        let (message, command) = unnamed.unzip();
        let text = note_text(note, message.as_ref().unwrap_or(&note.message));
        let mut lines = wrap(&text, screen.width);
        // A command that was wrapped could not be pasted.
        lines.extend(command.map(|command| format!("  {}", printable(&command))));
        lines
    };
    // That note explains the rows, so only the gravest may take its room.
    let about_names = profile.notes.iter().find(|note| is_about_names(note) && !note.minor);
    let mut kept_free = about_names.map_or(0, |note| lines_of(note).len());
    let (mut lines, mut left_out) = (Vec::new(), Vec::new());
    for note in notes_in_order(&profile.notes, true) {
        let mut more = lines_of(note);
        if is_about_names(note) {
            kept_free = 0;
        }
        let taken = if lines.is_empty() { 0 } else { lines.len() + kept_free };
        if lines.is_empty() && !note.minor && more.len() > MAX_NOTE_LINES {
            more.truncate(MAX_NOTE_LINES - 1);
            more.push("  …".into());
            left_out.push(note);
        }
        if note.minor || taken + more.len() > MAX_NOTE_LINES {
            left_out.push(note);
        } else {
            lines.extend(more);
        }
    }
    let kinds: Vec<_> =
        left_out.iter().filter(|note| !note.minor).map(|note| printable(&note.kind)).collect();
    if !kinds.is_empty() {
        lines.push(shorten(
            &format!("--verbose adds more notes: {}.", list(kinds.iter(), 4)),
            screen.width,
        ));
    }
    (lines, left_out)
}

/// How much there is, and the command that fetches its names.
fn unnamed_code(profile: &Profile, screen: &Screen) -> Option<(String, String)> {
    let mut by_object = vec![0; profile.objects.len()];
    for function in profile.functions.iter().filter(|function| hottest::is_unnamed(function)) {
        by_object[function.object?] += function.self_samples;
    }
    let all = Some(by_object.iter().sum::<u64>()).filter(|&all| all > 0)?;
    let most = profile.objects.iter().min_by_key(|object| Reverse(by_object[object.id]))?;
    let (share, name) = (profile.percent(all as f64), base_name(&most.path));
    let (way_out, command) = match most.build_id.is_some() && most.path.starts_with("/usr/") {
        true => (
            "To fetch them",
            "DEBUGINFOD_URLS=https://debuginfod.elfutils.org/ soprof --debuginfod",
        ),
        false => ("If its debug file is in DIR", "soprof --debug-dir DIR"),
    };
    let message = format!("{share:.0}% is in code without names, most of it in {name}. {way_out}:");
    Some((message, format!("{command}{}", screen.inputs)))
}

fn next_commands(page: &Page) -> Vec<String> {
    let (inputs, width) = (printable(&page.screen.inputs), &page.screen.width);
    let hottest = page.profile.leading_function();
    let has_no_lines = |function: &Function| {
        let calls_from_a_line =
            |call: &CallingLine| call.caller == function.id && call.line.is_some();
        hottest::is_unnamed(function)
            || function.lines.as_ref().is_some_and(|all| all.iter().all(|at| at.line.is_none()))
                && !page.profile.calling_lines.iter().any(calls_from_a_line)
    };
    let callers = |focus: &str| format!("soprof --format callers{focus}{inputs}");
    let focused = hottest.and_then(|function| pattern_for(function, page.profile));
    let focused = focused.map(|it| callers(&format!(" --focus {it}")));
    let commands = [
        (
            focused.filter(|command| command.len() + 20 <= *width).unwrap_or(callers("")),
            "who calls what",
        ),
        (format!("soprof --format tree{inputs}"), "from the top"),
        match hottest.is_some_and(has_no_lines)
            && page.profile.script_lines.iter().all(|at| at.line.is_none())
        {
            true => (format!("soprof annotate --asm{inputs}"), "the hot code"),
            false => (format!("soprof annotate{inputs}"), "the hot lines"),
        },
        (format!("soprof -o report.html{inputs}"), "in a browser"),
    ];
    let has_lines = page.profile.can_be_annotated();
    let has_other_event = page.profile.instructions.is_some() && !page.profile.is_of_instructions();
    let commands = commands
        .into_iter()
        .chain(
            has_other_event
                .then(|| (format!("soprof --event instructions{inputs}"), "by instructions")),
        )
        .filter(|(command, _)| has_lines || !command.starts_with("soprof annotate"));
    let is_timed = page.profile.functions.iter().any(|function| function.latency.is_some());
    let of_timing =
        is_timed.then(|| (format!("soprof --format latency{inputs}"), "the timed calls"));
    let meanwhile = during_slowest_call(page).map(|command| (command, "all threads meanwhile"));
    let of_startup =
        page.profile.startup.map(|_| (format!("soprof --format startup{inputs}"), "the start-up"));
    match page.profile.functions.is_empty() {
        true => Vec::new(),
        false => command_lines(
            meanwhile.into_iter().chain(commands).chain(of_timing).chain(of_startup).collect(),
            *width,
        ),
    }
}

/// Slow calls that mostly wait may be waiting for another thread, which `--slower-than` leaves out.
fn during_slowest_call(page: &Page) -> Option<String> {
    let profile = page.profile;
    let calls = profile.timed_functions().into_iter().filter_map(|(_, at)| at.slowest.first());
    let call = calls.max_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
    let of_program = profile.shown_samples().saturating_sub(profile.figures.overhead);
    // Samples are kept in buckets of 10 ms, so a narrower range could select none.
    let start = (call.start_seconds * 100.0).floor() / 100.0;
    let end = ((call.start_seconds + call.seconds) * 100.0).ceil() / 100.0;
    (profile.omitted_samples > 0
        && profile.figures.waiting > of_program / 2
        && !profile.is_from_report)
        .then(|| {
            format!(
                "soprof --format tree --time {start:.2}..{end:.2}{}",
                printable(&page.screen.paths)
            )
        })
}

/// A short and readable one, as a word for the shell.
fn pattern_for(function: &Function, profile: &Profile) -> Option<String> {
    let plain = |text: &str| printable(text).replace(|c| r"\.+*?()|[]{}^$".contains(c), ".");
    Some(shell_word(match function.name.rsplit_once('+') {
        _ if function.name.len() <= 30 => format!("^{}$", plain(&function.name)),
        Some((_, address)) if hottest::is_unnamed(function) => format!("{}$", plain(address)),
        _ => telling_word(function, profile)?.into(),
    }))
}

/// A word of its name that no other function has in its name or symbols.
fn telling_word<'p>(function: &'p Function, profile: &Profile) -> Option<&'p str> {
    const MAX_TRIED: usize = 8;
    let is_shared = |word: &str| {
        profile.functions.iter().filter(|other| other.id != function.id).any(|other| {
            let mut names = [&other.name].into_iter().chain(&other.symbol).chain(&other.aliases);
            names.any(|name| name.contains(word))
        })
    };
    let paths = function.name.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
    let endings = paths.flat_map(|path| {
        path.rmatch_indices("::").map(|(scope_end, _)| &path[scope_end + 2..]).chain([path])
    });
    endings.filter(|word| word.len() > 3).take(MAX_TRIED).find(|word| !is_shared(word))
}
