//! What was wrong with the debug data. That shows only at the end, because it is read on demand.

use crate::analysis::{Lines, Located, Options};
use crate::model::{Finding, Function};

pub fn about_debug_data(
    functions: &[Function],
    objects: &[Located],
    options: &Options,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let binaries = objects.iter().filter_map(Located::binary);
    let problems: Vec<_> = binaries
        .filter_map(|binary| Some((binary.name().into(), binary.debug_problem(options.inlines)?)))
        .collect();
    if !problems.is_empty() {
        findings.push(Finding::DebugData { problems });
    }
    if options.lines == Lines::Wanted || options.inlines {
        let sampled = functions.iter().filter(|function| function.self_samples > 0);
        let mut objects: Vec<String> = sampled
            .filter_map(|function| objects.get(function.object?)?.binary())
            .filter(|binary| binary.dwarf().is_none() && !binary.name().starts_with('['))
            .map(|binary| binary.name().into())
            .collect();
        objects.sort_unstable();
        objects.dedup();
        if !objects.is_empty() {
            findings.push(Finding::NoLines { objects });
        }
    }
    findings
}
