//! The commands that report. Each returns its exit status.

use std::io::{self, IsTerminal};
use std::mem::take;
use std::path::Path;

use regex::Regex;

use super::args::{AnnotateArgs, ReportArgs};
use super::compare::{self, Gates, Sides};
use super::console::Console;
use super::output::{Output, screen_width};
use super::repeat::{as_arguments, as_options};
use super::signals;
use crate::analysis::{self, Lines, Listings, Narrowing};
use crate::english::list;
use crate::error::{Error, Result};
use crate::load::{self, Observer, Request};
use crate::model::{Inclusive, Profile};
use crate::report::views::{self, SUMMARY_ROWS, Screen};
use crate::report::{self, Format, ListingStyle, Style};

pub fn report(args: ReportArgs, console: &Console) -> Result<u8> {
    let path = args.profile.output.clone();
    let is_sprof =
        std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("sprof"));
    let is_default = !(args.flat_profile || args.graph || args.call_pairs);
    // These two add tables to the text.
    let is_plain = is_default && !args.line && !args.per_process && !args.per_thread;
    let format = args.format.or_else(|| Format::of_path(path.as_ref()?)).unwrap_or(match () {
        () if is_sprof => Format::Sprof,
        () if is_plain && path.is_none() && io::stdout().is_terminal() => Format::Summary,
        () => Format::Text,
    });
    let source = !args.profile.no_source;
    let mut request = args.profile.into_request();
    request.options.per_process = args.per_process || args.per_thread;
    request.options.per_thread = args.per_thread;
    request.options.locations = format.shows_locations();
    request.options.lines = match (args.line, format.shows_lines()) {
        (true, _) => Lines::Wanted,
        (_, true) => Lines::WhereKnown,
        _ => Lines::No,
    };
    request.options.skips_possible_callers = match format {
        Format::Text | Format::Sprof => !(args.graph || is_default),
        _ => matches!(format, Format::Summary | Format::Tree),
    };
    request.options.timeline = format == Format::Html;
    request.options.frame_lines = format == Format::Pprof;
    if matches!(format, Format::Summary | Format::Html)
        && request.is_of_job()
        && !request.is_of_instructions()
    {
        request.options.per_process = true;
    }
    request.options.listings = (format == Format::Html).then_some(Listings {
        pattern: None,
        most: 500,
        least_percent: 0.0,
        source,
        instructions: false,
    });

    signals::explain_lack_of_memory(&request.inputs);
    let output = Output::new(path, &request.inputs)?;
    if format == Format::Pprof && output.is_terminal() {
        return Err(Error::new("the pprof format is binary, so it is not written to a terminal")
            .advise("Give -o profile.pb.gz, or redirect the output."));
    }
    let Narrowing { threads, seconds, .. } = &request.options.narrowing;
    if format == Format::Latency && (!threads.is_empty() || seconds.is_some()) {
        return Err(Error::new("--format latency: calls are timed for the whole run only").advise(
            "Leave out --thread and --time. Each of the slowest calls has its thread and time.",
        ));
    }
    crate::heap::prepare();
    let asked = request.clone();
    let focus = if format.is_view() { prepare_view(&mut request, format) } else { Vec::new() };
    let profile = load::load(&request, console)?;
    // A report in JSON has other fields than a comparison, and a script expects them.
    let comparison =
        compare::format_for(if format == Format::Summary { Format::Text } else { format });
    if let ([file], Some(comparison)) = (&request.inputs[..], comparison)
        && compare::has_two_counts(&profile)
        && file.is_file()
        && is_plain
        && format != Format::Json
    {
        return compare::compare(
            &Sides::Columns(file.clone()),
            asked,
            Gates::default(),
            comparison,
            &output,
            console,
        );
    }
    if format.is_view() {
        let screen = Screen {
            width: screen_width(io::stdout()),
            colour: output.has_colour(),
            inputs: as_options(&request) + &as_arguments(&request.inputs),
            paths: as_arguments(&request.inputs),
            focus: analysis::matching(&profile, &focus)?,
            most_calls: asked
                .options
                .narrowing
                .top
                .filter(|_| request.options.narrowing.top.is_none()),
            scope: None,
        };
        if format == Format::Latency {
            require_timed_calls(&profile, &screen)?;
        }
        if format == Format::Startup && profile.startup.is_none() {
            return Err(Error::new("--format startup: loading was not timed in this profile")
                .advise("Record with `soprof run --startup -- COMMAND`."));
        }
        return view(profile, format, &screen, &output, console);
    }
    let style = Style {
        flat: args.flat_profile || is_default,
        graph: args.graph || is_default,
        pairs: args.call_pairs,
        lines: args.line,
        colour: output.has_colour(),
        graph_nodes: request.options.narrowing.top,
    };
    console.end_progress();
    if output.write(|out| report::write(&profile, format, style, out))? {
        console.notes_after_summary(&profile);
        // These formats have no place to say it themselves.
        if matches!(format, Format::Folded | Format::Csv | Format::Sprof)
            && let Some(sentence) = report::omission(&profile)
        {
            console.remark(&sentence);
        }
        if format == Format::Folded && profile.inclusive == Inclusive::Estimated {
            console.remark(report::how_totals_are_known(&profile));
        }
    }
    abandon(profile);
    Ok(0)
}

/// Returns the patterns of the functions whose callers or timed calls are wanted.
fn prepare_view(request: &mut Request, format: Format) -> Vec<Regex> {
    let options = &mut request.options;
    options.hottest_lines = if format == Format::Summary { SUMMARY_ROWS } else { 0 };
    if format != Format::Latency
        && (format != Format::Callers || options.narrowing.focus.is_empty())
    {
        return Vec::new();
    }
    // Narrowing would drop the callers that were counted and never sampled, or the function itself.
    options.narrowing.top = None;
    take(&mut options.narrowing.focus)
}

fn require_timed_calls(profile: &Profile, screen: &Screen) -> Result<()> {
    let timed = profile.timed_functions();
    if profile.timing.is_none() {
        Err(Error::new("--format latency: no calls were timed in this profile")
            .advise("Record with `soprof run --latency FUNCTION`, and report without --event."))
    } else if !screen.focus.is_empty()
        && timed.iter().all(|(function, _)| !screen.focus.contains(&function.id))
    {
        let names = list(timed.iter().map(|(function, _)| &function.name), 8);
        Err(Error::new("--focus: no timed function matches")
            .advise(format!("These were timed: {names}.")))
    } else {
        Ok(())
    }
}

fn view(
    profile: Profile,
    format: Format,
    screen: &Screen,
    output: &Output,
    console: &Console,
) -> Result<u8> {
    console.end_progress();
    if output.write(|out| views::write(&profile, format, screen, out))? {
        match format {
            Format::Summary | Format::Latency | Format::Startup => {
                console.notes_if_verbose(views::notes_left_out(&profile, format, screen))
            }
            _ => console.notes_after_summary(&profile),
        }
    }
    abandon(profile);
    Ok(0)
}

/// The process is about to end, and freeing a large profile would only delay that.
fn abandon(profile: Profile) {
    std::mem::forget(profile);
}

pub fn annotate(args: AnnotateArgs, console: &Console) -> Result<u8> {
    let (path, source) = (args.profile.output.clone(), !args.profile.no_source);
    let mut request = args.profile.into_request();
    let top = request.options.narrowing.top.take();
    let (most, least_percent) = top.map_or((5, 2.0), |top| (top, 0.0));
    let pattern = args.function.clone();
    request.options.listings =
        Some(Listings { pattern, most, least_percent, source, instructions: args.asm });
    request.options.lines = Lines::WhereKnown;
    signals::explain_lack_of_memory(&request.inputs);
    let output = Output::new(path, &request.inputs)?.only(&[Format::Text])?;
    let profile = load::load(&request, console)?;
    console.end_progress();
    if !profile.can_be_annotated()
        || profile.functions.iter().all(|function| function.listing.is_none())
    {
        console.notes(&profile.notes);
        let cause = match &args.function {
            Some(pattern) => format!("{} matches `{pattern}`", analysis::no_function(&profile)),
            None => "no function has samples at a known address".into(),
        };
        return Err(Error::new(format!("nothing to annotate: {cause}")).advise(
            "`soprof -p` lists the functions, and --inlines adds inlined ones. JSON reports and \
             folded stacks have no code.",
        ));
    }
    let sources = profile
        .functions
        .iter()
        .flat_map(|function| &function.listing)
        .flat_map(|listing| &listing.files);
    output.spare(&sources.map(|file| file.path.clone().into()).collect::<Vec<_>>())?;
    let style = ListingStyle {
        colour: output.has_colour(),
        is_brief: output.is_terminal(),
        is_named: args.function.is_some(),
    };
    if output.write(|out| report::write_listings(&profile, style, out))? {
        console.notes_after_summary(&profile);
    }
    Ok(0)
}
