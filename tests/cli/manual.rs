//! The manual against the product: the guides' commands run, and the links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

use crate::support::*;

/// A command in a guide's `console` block, with the excerpt of its output.
struct Step {
    command: String,
    shown: String,
    status: String,
}

fn steps(guide: &str) -> Vec<Step> {
    let blocks = guide.split("```console").skip(1).map(|rest| rest.split("```").next().unwrap());
    let mut steps: Vec<Step> = Vec::new();
    for text in blocks.flat_map(|block| block.split("\n$ ").skip(1)) {
        match text.split_once('\n').unwrap_or((text, "")) {
            ("echo $?", status) => steps.last_mut().unwrap().status = status.trim().into(),
            (command, shown) => steps.push(Step {
                command: command.into(),
                shown: shown.into(),
                status: "0".into(),
            }),
        }
    }
    steps
}

/// Runs the guide in one shell on a terminal. Figures vary, but each command must have the status
/// that is shown, and print the examples' functions, exact counts and notes that are shown.
fn follow(guide: &str) {
    let steps = steps(&fs::read_to_string(format!("{ROOT}/docs/guides/{guide}.md")).unwrap());
    let dir = Dir::new();
    let sources = dir.sh(&format!("cp {ROOT}/docs/guides/examples/* .; cat *.*"));
    let lines = steps.iter().map(|step| format!("{}\necho \"@@$?@@\"\n", step.command));
    dir.write("guide", String::from_iter(lines));
    let output = dir.sh("NO_COLOR=1 COLUMNS=100 script -qec 'bash guide' /dev/null");
    let parts = Vec::from_iter(output.split("@@"));
    assert_eq!(parts.len(), 2 * steps.len() + 1, "{output}");

    let expected = Regex::new(r"Note \([a-z-]+\)|\b1,?000,?000\b|\b[a-z]+_[a-z]+\b").unwrap();
    let mut checked = 0;
    for (step, part) in steps.iter().zip(parts.chunks(2)) {
        assert_eq!(part[1], step.status, "{}\n{}", step.command, part[0]);
        let words = expected.find_iter(&step.shown).map(|word| word.as_str());
        for word in words.filter(|word| !word.contains('_') || sources.contains(word)) {
            has(part[0], &[word]);
            checked += 1;
        }
    }
    assert!(checked > 0, "the guide shows no output");
}

#[test]
#[ignore = "needs script"]
fn the_guides_for_c_work() {
    ["library", "ci", "server", "startup", "sprof-and-gprof"].into_iter().for_each(follow);
}

#[test]
#[ignore = "needs script, Python and R"]
fn the_guide_for_scripts_works() {
    follow("scripts");
}

#[test]
#[ignore = "needs script and MPICH"]
fn the_guide_for_parallel_jobs_works() {
    follow("parallel");
}

fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    let prose = text.split("```").step_by(2).flat_map(str::lines);
    let headings = prose.filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    let is_dropped = |c: char| !c.is_alphanumeric() && !"-_".contains(c);
    headings.map(|(_, title)| title.replace(' ', "-").replace(is_dropped, "")).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let folders = ["", "docs", "docs/guides"].map(|folder| Path::new(ROOT).join(folder));
    let files = folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let paths = files.map(|file| file.unwrap().path());
    let pages: Vec<PathBuf> = paths.filter(|at| at.extension() == Some("md".as_ref())).collect();
    assert!(pages.len() > 20);
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]+))?\)").unwrap();
    let mut broken = Vec::new();
    for page in &pages {
        for found in link.captures_iter(&fs::read_to_string(page).unwrap()) {
            let target =
                if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has_anchor = |name: regex::Match| anchors(&target).contains(&name.as_str().into());
            if !target.exists() || !found.get(2).is_none_or(has_anchor) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
