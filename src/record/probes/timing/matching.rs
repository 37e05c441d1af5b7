//! Finds the functions that `--latency` names, and gives each a timer.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Mnemonic, Register};
use regex::Regex;

use crate::elf::{Binary, Code, CodeKind, names};
use crate::english::list;
use crate::patch::timers::MAX_TIMERS;
use crate::record::objects::Segments;
use crate::record::probes::modules::ModuleId;
use crate::unwind::FilePlace;

const NEAREST_NAMES: usize = 4;

pub struct TimedFunctions {
    patterns: Vec<Pattern>,
    /// The index is the number of the timer.
    pub all: Vec<Function>,
}

pub struct Function {
    pub entry: FilePlace,
    pub name: String,
    /// Whether a pattern matches it. If not, it is one of the versions that a matching IFUNC picks from.
    pub is_named: bool,
    /// Without probes, that no call was seen says nothing.
    pub has_probes: bool,
}

struct Pattern {
    regex: Regex,
    has_matched: bool,
    /// The names that are most like it, each with its distance and its length.
    nearest: BTreeSet<(usize, usize, String)>,
}

impl TimedFunctions {
    pub fn new(patterns: &[Regex]) -> Self {
        let pattern = |regex: &Regex| Pattern {
            regex: regex.clone(),
            has_matched: false,
            nearest: BTreeSet::new(),
        };
        Self { patterns: patterns.iter().map(pattern).collect(), all: Vec::new() }
    }

    /// Returns the entries of the object's matching functions, each with its new timer. An error is a
    /// sentence that says that they are too many.
    pub fn find(&mut self, module: ModuleId, binary: &Binary) -> Result<Vec<(u64, u32)>, String> {
        let mut found = BTreeMap::new();
        for (address, name) in self.matches(binary) {
            let Some(code) = binary.code_map().at(address).filter(|code| code.start == address)
            else {
                continue;
            };
            if binary.code_map().is_ifunc(code) {
                versions(binary, code)
                    .for_each(|entry| _ = found.entry(entry).or_insert((name.clone(), false)));
            } else {
                found.insert(address, (name, true));
            }
        }
        if self.all.len() + found.len() > MAX_TIMERS as usize {
            let names = BTreeSet::from_iter(found.values().map(|(name, _)| name));
            return Err(format!(
                "--latency matches {} functions with those of {}, such as {}, and at most {MAX_TIMERS} can be timed",
                self.all.len() + found.len(),
                binary.name(),
                list(names.into_iter().take(3), 3)
            ));
        }
        let segments = Segments::of(binary);
        let add = |(address, (name, is_named))| {
            self.all.push(Function {
                entry: segments.place(module, address),
                name,
                is_named,
                has_probes: false,
            });
            (address, self.all.len() as u32 - 1)
        };
        Ok(found.into_iter().map(add).collect())
    }

    /// A pattern is tried on the symbol, and on the name in the source. A function without a name goes by
    /// the one that reports give it, such as `libz.so.1+0x3a40`.
    fn matches(&mut self, binary: &Binary) -> Vec<(u64, String)> {
        let mut found = Vec::new();
        for pattern in &mut self.patterns {
            let text = pattern.regex.as_str();
            let digits =
                text.strip_prefix(&*binary.name()).and_then(|rest| rest.strip_prefix("+0x"));
            let address = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
            let code = address.and_then(|address| binary.code_map().at(address));
            found.extend(code.map(|code| (code.start, text.to_owned())));
            pattern.has_matched |= code.is_some();
        }
        for (symbol, address) in
            binary.symbols().names().filter(|at| names::cold_parent(at.0).is_none())
        {
            let symbol = String::from_utf8_lossy(symbol);
            let name = names::demangle(names::parts(&symbol).stem, false);
            for pattern in &mut self.patterns {
                if pattern.regex.is_match(&symbol) || pattern.regex.is_match(&name) {
                    pattern.has_matched = true;
                    found.push((address, name.to_string()));
                } else if !pattern.has_matched {
                    pattern.compare(&name);
                }
            }
        }
        found
    }

    /// Returns a sentence, without its full stop, for each pattern that has matched nothing.
    pub fn misses(&self) -> impl Iterator<Item = String> {
        self.patterns.iter().filter(|pattern| !pattern.has_matched).map(
            |Pattern { regex, nearest, .. }| {
                let names = list(nearest.iter().map(|near| &near.2), NEAREST_NAMES);
                format!("--latency {regex} matches no function; the nearest names are {names}")
            },
        )
    }
}

impl Pattern {
    fn compare(&mut self, name: &str) {
        let wanted = self.regex.as_str().trim_matches(['^', '$']).to_lowercase();
        let farthest = self.nearest.iter().nth(NEAREST_NAMES - 1).map_or(usize::MAX, |near| near.0);
        // A user may leave the namespaces out.
        let last = name.rsplit("::").next().filter(|_| !wanted.contains("::")).unwrap_or(name);
        if last.len().abs_diff(wanted.len()) <= farthest {
            self.nearest.insert((
                strsim::levenshtein(&last.to_lowercase(), &wanted),
                name.len(),
                name.into(),
            ));
            if self.nearest.len() > NEAREST_NAMES {
                self.nearest.pop_last();
            }
        }
    }
}

/// Returns the functions whose addresses an IFUNC's resolver takes.
pub(super) fn versions(binary: &Binary, resolver: Code) -> impl Iterator<Item = u64> {
    let decode = move |address: u64| {
        binary.machine_code()?.x86_at(address).filter(|_| address < resolver.end)
    };
    let instructions =
        std::iter::successors(decode(resolver.start), move |at| decode(at.next_ip()));
    let taken = instructions
        .filter(|at| at.mnemonic() == Mnemonic::Lea && at.memory_base() == Register::RIP);
    let is_entry = |&address: &u64| {
        let code = binary.code_map().at(address);
        code.is_some_and(|at| {
            at.start == address && matches!(at.kind, CodeKind::Symbol(_) | CodeKind::Unnamed)
        })
    };
    taken.map(|at| at.ip_rel_memory_address()).filter(is_entry)
}
