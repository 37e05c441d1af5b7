//! Charges each sample to one line of a script: the innermost that the user wrote, since that is the
//! one that they can change.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::is_users_own;
use crate::analysis::evidence::Location;
use crate::analysis::source::line_totals::FrameLines;
use crate::model::{Function, FunctionId, FunctionKind, Line, Samples, ScriptCaller, ScriptLine};

/// A line's samples by the native function that they were in, or else by the installed function that the
/// line has called. `None` stands for the interpreter at work on the line itself.
type Beneath = BTreeMap<Option<FunctionId>, u64>;
type ByLine = BTreeMap<(FunctionId, Option<Line>), Beneath>;

/// Returns the costliest first.
pub fn costliest_lines(samples: &Samples<Location>, lines: &mut FrameLines) -> Vec<ScriptLine> {
    let (functions, ids) = (lines.functions, lines.ids);
    if !functions.iter().any(is_script) {
        return Vec::new();
    }
    let is_own = Vec::from_iter(
        functions.iter().map(|at| is_script(at) && is_users_own(&at.name, at.file.as_deref())),
    );
    let mut by_line = ByLine::new();
    let mut callers: BTreeMap<Line, BTreeMap<(FunctionId, Line), u64>> = BTreeMap::new();
    for (stack, weight) in samples.by_stack() {
        let shown =
            || samples.stacks.frames(stack).filter_map(|at| Some((at, &functions[ids[at.row]?])));
        // R runs an argument within the callee, whose frame then has no line.
        let own = || shown().filter(|(_, function)| is_own[function.id]);
        let placed = own().find(|&(frame, _)| !lines.chain(frame).is_empty());
        let any = || own().next().or_else(|| shown().find(|at| is_script(at.1)));
        let Some((frame, function)) = placed.or_else(any) else { continue };
        // What the interpreter does for an installed function is not the cost of the user's own code.
        let beneath =
            || shown().map(|at| at.1).take_while(|at| !is_own[at.id] && at.id != function.id);
        let installed = || beneath().filter(|at| is_script(at)).last().map(|at| at.id);
        let native = native_function(shown().map(|at| at.1).take_while(|at| !is_script(at)))
            .or_else(installed);
        let key = (function.id, lines.chain(frame).last().cloned());
        let mut further_out =
            own().skip_while(|at| at.0 != frame).filter(|at| at.1.id != function.id);
        let caller = further_out
            .find_map(|(frame, caller)| Some((caller.id, lines.chain(frame).last()?.clone())));
        // A comprehension or a lambda is called from its own line.
        if let Some((line, caller)) =
            key.1.clone().zip(caller).filter(|(line, caller)| *line != caller.1)
        {
            *callers.entry(line).or_default().entry(caller).or_default() += weight;
        }
        *by_line.entry(key).or_default().entry(native).or_default() += weight;
    }
    let line = |((function, line), beneath): (_, Beneath)| {
        let (native, native_samples) = main_part(&beneath, functions);
        ScriptLine {
            function,
            line,
            samples: beneath.values().sum(),
            native,
            native_samples,
            caller: None,
        }
    };
    let mut all = Vec::from_iter(join_shared_lines(by_line).into_iter().map(line));
    all.sort_by_key(|line| Reverse(line.samples));
    if let Some(costliest) = all.first_mut() {
        let several =
            costliest.line.as_ref().and_then(|at| callers.remove(at)).filter(|all| all.len() > 1);
        let heaviest = several.and_then(|all| all.into_iter().max_by_key(|&(_, samples)| samples));
        costliest.caller =
            heaviest.map(|((function, line), samples)| ScriptCaller { function, line, samples });
    }
    all
}

/// A lambda or a comprehension shares its line with the function around it. Such a line gets one
/// entry, under the function that has most of its samples.
fn join_shared_lines(by_line: ByLine) -> ByLine {
    let mut parts = Vec::from_iter(by_line);
    parts.sort_by_key(|(_, beneath)| Reverse(beneath.values().sum::<u64>()));
    let (mut owners, mut joined) = (BTreeMap::new(), ByLine::new());
    for ((function, line), beneath) in parts {
        let owner = line.clone().map_or(function, |line| *owners.entry(line).or_insert(function));
        let whole = joined.entry((owner, line)).or_default();
        for (native, samples) in beneath {
            *whole.entry(native).or_default() += samples;
        }
    }
    joined
}

fn is_script(function: &Function) -> bool {
    function.kind == FunctionKind::Script
}

/// Returns the innermost function. If that has no name, one of its library's that has called it says more.
fn native_function<'f>(frames: impl Iterator<Item = &'f Function>) -> Option<FunctionId> {
    let mut code = frames.filter(|function| function.is_code()).peekable();
    let innermost = *code.peek()?;
    let mut in_library = code.take_while(|function| function.object == innermost.object);
    Some(in_library.find(|function| function.kind != FunctionKind::Unnamed).unwrap_or(innermost).id)
}

/// Returns the busiest function of the busiest library, with its samples.
fn main_part(beneath: &Beneath, functions: &[Function]) -> (Option<FunctionId>, u64) {
    let library = |native: Option<FunctionId>| native.map(|id| functions[id].object);
    let mut by_library: BTreeMap<_, u64> = BTreeMap::new();
    for (&native, samples) in beneath {
        *by_library.entry(library(native)).or_default() += samples;
    }
    let parts = beneath.iter().map(|(&native, &samples)| (native, samples));
    parts
        .max_by_key(|&(native, samples)| (by_library[&library(native)], samples))
        .unwrap_or_default()
}
