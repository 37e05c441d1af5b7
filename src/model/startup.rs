//! What `soprof run --startup` has measured. All figures are sums over the command's processes.

use serde::{Deserialize, Serialize};

use super::{Object, is_standard_library};
use crate::paths::is_dynamic_linker;

const MAX_CONSTRUCTORS: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Startup {
    #[serde(flatten)]
    pub totals: StartupTotals,
    /// Each comes with its index in a list of objects.
    pub objects: Vec<(u32, ObjectStartup)>,
    /// Sentences on what was not measured.
    pub failures: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StartupTotals {
    pub before_main_seconds: f64,
    pub dlopen_seconds: f64,
    /// The part of those two that belongs to no single object.
    pub unattributed_seconds: f64,
    /// How many programs were started.
    pub programs: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ObjectStartup {
    pub loads: u64,
    /// This includes the search for its file.
    pub map_seconds: f64,
    /// The places at which ld.so has looked for it in vain, and their part of `map_seconds`.
    pub failed_probes: u64,
    pub failed_probe_seconds: f64,
    /// This is `None` if it could not be told from another object's.
    pub relocate_seconds: Option<f64>,
    /// This is `None` if its constructors were not timed. It is without what they load themselves.
    pub init_seconds: Option<f64>,
    /// These two are for one load. A function that is bound at its first call is in neither.
    pub relative_relocations: u64,
    pub symbol_relocations: u64,
    /// Those of the symbol relocations whose symbol the object defines itself.
    pub own_function_relocations: u64,
    pub own_data_relocations: u64,
    /// The path of the first object that needed it, or `dlopen`, or `preload`.
    pub loaded_by: Option<String>,
    /// The slowest comes first.
    pub constructors: Vec<Constructor>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constructor {
    pub address: u64,
    /// A recording has none.
    pub name: Option<String>,
    pub seconds: f64,
}

impl StartupTotals {
    pub fn seconds(self) -> f64 {
        self.before_main_seconds + self.dlopen_seconds
    }

    pub fn add(&mut self, more: Self) {
        self.before_main_seconds += more.before_main_seconds;
        self.dlopen_seconds += more.dlopen_seconds;
        self.unattributed_seconds += more.unattributed_seconds;
        self.programs = self.programs.saturating_add(more.programs);
    }
}

impl ObjectStartup {
    pub const DLOPEN: &str = "dlopen";
    pub const PRELOAD: &str = "preload";

    pub fn seconds(&self) -> f64 {
        self.map_seconds + self.relocate_seconds.unwrap_or(0.0) + self.init_seconds.unwrap_or(0.0)
    }

    pub fn add(&mut self, more: Self) {
        let sum = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(|a, b| a + b);
        self.loads = self.loads.saturating_add(more.loads);
        self.map_seconds += more.map_seconds;
        self.failed_probes = self.failed_probes.saturating_add(more.failed_probes);
        self.failed_probe_seconds += more.failed_probe_seconds;
        self.relocate_seconds = sum(self.relocate_seconds, more.relocate_seconds);
        self.init_seconds = sum(self.init_seconds, more.init_seconds);
        for other in more.constructors {
            match self.constructors.iter_mut().find(|known| known.address == other.address) {
                Some(known) => known.seconds += other.seconds,
                None => self.constructors.push(other),
            }
        }
        self.keep_slowest();
    }

    pub fn keep_slowest(&mut self) {
        self.constructors.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        self.constructors.truncate(MAX_CONSTRUCTORS);
    }
}

impl Startup {
    /// `objects` has the index here of each of the other's objects.
    pub fn add(&mut self, more: Self, objects: &[u32]) {
        self.totals.add(more.totals);
        for (object, figures) in more.objects {
            let object = objects[object as usize];
            match self.objects.iter_mut().find(|known| known.0 == object) {
                Some((_, known)) => known.add(figures),
                None => self.objects.push((object, figures)),
            }
        }
        self.failures.extend(more.failures);
        self.failures.sort();
        self.failures.dedup();
    }
}

/// Returns how many of a stack's innermost `frames` run in a constructor, if any do. Each frame is
/// given as its object and symbol. A constructor that ends in a tail call leaves no frame, so this
/// looks for its caller: ld.so, or for those of the program, libc.
pub fn constructor_depth<'f>(
    frames: impl Iterator<Item = (Option<&'f Object>, Option<&'f str>)>,
) -> Option<usize> {
    let (objects, symbols): (Vec<_>, Vec<_>) =
        frames.map(|(at, name)| (at, name.unwrap_or(""))).unzip();
    let is_loader = |at: &Option<&Object>| at.is_some_and(|at| is_dynamic_linker(&at.path));
    // ld.so also calls destructors, and `malloc` on behalf of a running program.
    let is_loading = |depth: usize| {
        let standard =
            (depth..objects.len()).take_while(|&at| objects[at].is_some_and(is_standard_library));
        objects[depth..].iter().all(|at| at.is_none() || is_loader(at))
            || standard
                .map(|at| symbols[at])
                .any(|name| name.contains("dlopen") || name.contains("dlmopen"))
    };
    (1..objects.len()).find(|&depth| {
        let Some((callee, caller)) = objects[depth - 1].zip(objects[depth]) else { return false };
        // libc before 2.34 calls `main` itself, but then the program's constructors are not timed.
        let is_timed = callee.startup.as_ref().is_some_and(|at| at.init_seconds.is_some());
        // Parts of ld.so call each other through libc.
        let is_detour = || is_standard_library(callee) && objects[..depth].iter().any(is_loader);
        is_timed
            && callee.id != caller.id
            && (symbols[depth].starts_with("__libc_start_main")
                || is_loader(&objects[depth]) && is_loading(depth) && !is_detour())
    })
}
