//! The files that the program has loaded, which of them are to be counted, and their plans.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::timing::TimedFunctions;
use crate::elf::{Binary, is_system_path};
use crate::english::list;
use crate::model::{Installations, Skip};
use crate::patch::counters::FIRST_COUNTER;
use crate::patch::timers::TIMERS_END;
use crate::patch::{Function, Hook, Options, Plan, Timing, TimingSettings};
use crate::paths::{base_name, file_name, has_in_name, is_bare, is_library_name, nearest};
use crate::record::kernel::mapped_file::Version;
use crate::record::kernel::{Kernel, Tid};
use crate::record::objects::{Segments, with_binary};
use crate::record::request::Sampling;
use crate::unwind::{FileIdentity, FilePlace, MappedCode};

/// The empty function that ld.so calls for the sake of debuggers.
const LOADER_HOOK: &[u8] = b"_dl_debug_state";
/// glibc keeps the state of its list of objects at this offset of `_r_debug`.
const STATE_OFFSET: u64 = 24;

/// An index into [`Modules::all`].
pub type ModuleId = u32;

/// What the user gave to `--library`.
struct Wanted {
    name: String,
    /// The file, if the name is a path or that of a program.
    file: Option<PathBuf>,
    /// Whether a file with exactly that name was seen. Until then, a part of a path matches too.
    is_exact: bool,
    is_seen: bool,
}

impl Wanted {
    fn is_name_of(&self, path: &Path) -> bool {
        is_bare(Path::new(&self.name)) && is_library_name(&file_name(path), &self.name)
            || self.file.as_ref().and_then(|file| file.canonicalize().ok()).as_deref() == Some(path)
    }
}

pub struct Module {
    pub path: PathBuf,
    counts_calls: bool,
    /// This is known once it was looked up.
    opens_libraries: Option<Option<bool>>,
    /// This is `None` unless it is to have timing probes.
    timing: Option<Timing>,
    counted: Option<Result<Rc<Counted>, String>>,
    /// This is `Some(None)` for a file that is no dynamic loader.
    loader: Option<Option<Result<Rc<Loader>, &'static str>>>,
}

pub struct Loader {
    pub hook: Hook,
    pub segments: Segments,
    /// The ELF address of the function that the hook replaces.
    pub function: u64,
    /// The ELF address of the state of its list of objects, if it is glibc's.
    pub state: Option<u64>,
}

pub struct Counted {
    pub module: ModuleId,
    pub plan: Plan,
    pub segments: Segments,
    /// The entries of its timed functions, each with its timer.
    pub timed: Vec<(u64, u32)>,
    /// ld.so may have called these before we could count.
    pub resolvers: Vec<u64>,
    pub exports: FxHashMap<Box<[u8]>, u64>,
    /// The symbols that its tail calls go to, by their indices.
    pub imports: FxHashMap<u32, Box<[u8]>>,
}

impl Counted {
    pub fn place(&self, address: u64) -> FilePlace {
        self.segments.place(self.module, address)
    }

    pub fn timer_of(&self, entry: u64) -> Option<u32> {
        self.timed.iter().find(|timed| timed.0 == entry).map(|timed| timed.1)
    }

    /// Returns the functions for which the plan has a `reason`, and those that run before it is in place.
    pub fn skipped(
        &self,
        reason: fn(&Function) -> Option<Skip>,
    ) -> impl Iterator<Item = (FilePlace, Skip)> {
        let own = self.plan.functions.iter().filter_map(move |at| Some((at.address, reason(at)?)));
        let early = self.resolvers.iter().map(|&address| (address, Skip::RunsEarly));
        own.chain(early).map(|(address, reason)| (self.place(address), reason))
    }
}

pub struct Modules {
    wanted: Vec<Wanted>,
    installations: Installations,
    pub counts_calls: bool,
    pub counts_instructions: bool,
    pub timed: TimedFunctions,
    /// This is known once a function is timed.
    settings: Option<TimingSettings>,
    /// Where the counters of the first plan start.
    first_counter: u32,
    pub all: Vec<Module>,
    ids: FxHashMap<(FileIdentity, Option<Version>), ModuleId>,
    /// The plans that count calls are in the order of their counters.
    pub counted: Vec<Rc<Counted>>,
    /// Copies of one file have one plan. The key is the file's length and checksum.
    by_content: FxHashMap<(usize, u32), Rc<Counted>>,
}

impl Modules {
    pub fn new(sampling: &Sampling) -> Self {
        let wanted = sampling.counted.iter().flatten().map(|name| {
            let file =
                if is_bare(Path::new(name)) { which::which(name).ok() } else { Some(name.into()) };
            Wanted {
                name: name.to_string_lossy().into_owned(),
                file,
                is_exact: false,
                is_seen: false,
            }
        });
        Self {
            wanted: wanted.collect(),
            installations: Installations::default(),
            counts_calls: sampling.counted.is_some(),
            counts_instructions: sampling.instructions,
            timed: TimedFunctions::new(&sampling.latency),
            settings: None,
            first_counter: if sampling.latency.is_empty() { FIRST_COUNTER } else { TIMERS_END },
            all: Vec::new(),
            ids: FxHashMap::default(),
            counted: Vec::new(),
            by_content: FxHashMap::default(),
        }
    }

    /// Whether the user has named libraries or functions, which any program may come to load.
    pub fn is_choosy(&self) -> bool {
        !self.wanted.is_empty() || self.first_counter == TIMERS_END
    }

    /// Returns a sentence for each name that matched nothing. It starts with `words`, and has no full stop.
    pub fn misses(&self, words: &str) -> impl Iterator<Item = String> {
        self.wanted.iter().filter(|wanted| !wanted.is_seen).map(move |Wanted { name, .. }| {
            let loaded = self.all.iter().filter_map(|module| module.path.file_name()?.to_str());
            let nearest = list(nearest(loaded, base_name(name)).iter().take(3), 3);
            format!("{words} {name}; the nearest names are {nearest}")
        })
    }

    /// Returns the file's ID, and whether the file is new.
    pub fn identify(
        &mut self,
        kernel: &dyn Kernel,
        tid: Tid,
        code: &MappedCode,
    ) -> (ModuleId, bool) {
        let key = (code.identity.clone(), kernel.mapped_version(tid, code));
        let next = self.all.len() as ModuleId;
        let id = *self.ids.entry(key).or_insert(next);
        if id == next {
            self.all.push(Module {
                path: code.path.clone(),
                counts_calls: false,
                opens_libraries: None,
                timing: None,
                counted: None,
                loader: None,
            });
        }
        (id, id == next)
    }

    /// Gives timers to the matching functions of a new file. See [`TimedFunctions::find`].
    pub fn find_timed(
        &mut self,
        id: ModuleId,
        settings: TimingSettings,
        kernel: &dyn Kernel,
        tid: Tid,
        code: &MappedCode,
    ) -> Result<(), String> {
        self.settings = Some(settings);
        let find = |binary: &Binary| (!is_loader(binary)).then(|| self.timed.find(id, binary));
        let timed = with_binary(kernel, tid, code, find)
            .flatten()
            .transpose()?
            .filter(|timed| !timed.is_empty());
        self.all[id as usize].timing =
            timed.map(|timed| Timing { settings, timed, followed: Vec::new() });
        Ok(())
    }

    pub fn has_timed_functions(&self, id: ModuleId) -> bool {
        self.all[id as usize].timing.as_ref().is_some_and(|timing| !timing.timed.is_empty())
    }

    /// Whether it has a timed function, or one that a timed function may tail-call.
    pub fn needs_timing_probes(&self, id: ModuleId) -> bool {
        self.all[id as usize].timing.is_some()
    }

    /// Asks that the file's next plan have timing probes at `address`.
    pub fn follow(&mut self, id: ModuleId, address: u64) {
        let (module, settings) = (&mut self.all[id as usize], self.settings.unwrap_or_default());
        let has_probes = |counted: &Rc<Counted>| counted.plan.has_timing_probes(address);
        let timing = module.timing.get_or_insert_with(|| Timing { settings, ..Timing::default() });
        let is_outdated =
            module.counted.iter().all(|plan| plan.as_ref().is_ok_and(|at| !has_probes(at)));
        if is_outdated && !timing.followed.contains(&address) {
            timing.followed.push(address);
            module.counted = None;
        }
    }

    /// Whether the file is to have probes. If the user has named no library, calls are counted in each
    /// that `is_library`, unless it is the system's, an interpreter's or MPI's.
    pub fn is_wanted(&mut self, id: ModuleId, is_library: bool) -> bool {
        let Module { path, counts_calls, .. } = &mut self.all[id as usize];
        let path_text = path.to_string_lossy();
        for wanted in &mut self.wanted {
            let is_part = !wanted.is_exact && has_in_name(&path_text, &wanted.name);
            if is_part || wanted.is_name_of(path) {
                (wanted.is_seen, *counts_calls) = (true, true);
            }
        }
        *counts_calls |= self.counts_calls
            && self.wanted.is_empty()
            && is_library
            && !is_system_path(path)
            && !self.installations.contain(path)
            && !is_of_r_package(path);
        *counts_calls || self.has_timed_functions(id)
    }

    /// Returns whether the file calls `dlopen`, or `None` if it is no ELF object.
    pub fn opens_libraries(
        &mut self,
        id: ModuleId,
        kernel: &dyn Kernel,
        tid: Tid,
        code: &MappedCode,
    ) -> Option<bool> {
        let look_up = || with_binary(kernel, tid, code, |at| at.uses_any(&["dlopen", "dlmopen"]));
        *self.all[id as usize].opens_libraries.get_or_insert_with(look_up)
    }

    /// Call this with all that a process has newly mapped, before asking whether any of it is wanted.
    pub fn note_names(&mut self, mapped: &[&MappedCode]) {
        mapped.iter().for_each(|code| self.installations.add(&code.path));
        for wanted in self.wanted.iter_mut().filter(|wanted| !wanted.is_exact) {
            wanted.is_exact = mapped.iter().any(|code| wanted.is_name_of(&code.path));
        }
    }

    /// The plan is made once, for all the processes and times that load the file.
    pub fn plan(
        &mut self,
        id: ModuleId,
        kernel: &dyn Kernel,
        tid: Tid,
        code: &MappedCode,
    ) -> Result<Rc<Counted>, String> {
        let first =
            self.counted.last().map_or(self.first_counter, |last| last.plan.counters.end() as u32);
        let is_alone =
            self.wanted.len() <= 1 && self.all.iter().filter(|at| at.counts_calls).count() == 1;
        let Module { counted, counts_calls, timing, .. } = &mut self.all[id as usize];
        let planned = counted.get_or_insert_with(|| {
            let follows_nothing = timing.iter().all(|timing| timing.followed.is_empty());
            let is_fit =
                |twin: &Counted| twin.plan.counts_calls == *counts_calls && follows_nothing;
            let plan = |binary: &Binary| {
                let content = (binary.file.bytes.len(), crc32fast::hash(binary.file.bytes));
                if let Some(twin) = self.by_content.get(&content).filter(|twin| is_fit(twin)) {
                    return Ok(twin.clone());
                }
                let options = Options {
                    is_alone,
                    has_shadow_stacks: kernel.has_shadow_stacks(),
                    counts_calls: *counts_calls,
                    counts_instructions: *counts_calls && self.counts_instructions,
                    timing: timing.as_ref(),
                };
                let counted = Rc::new(prepare(id, binary, first, options)?);
                self.by_content.insert(content, counted.clone());
                self.counted.extend(counts_calls.then(|| counted.clone()));
                Ok(counted)
            };
            with_binary(kernel, tid, code, plan).unwrap_or(Err("its file cannot be read".into()))
        });
        planned.clone()
    }

    /// Returns `None` if the file is no dynamic loader, and an error if it is one that cannot be hooked.
    pub fn loader(
        &mut self,
        id: ModuleId,
        kernel: &dyn Kernel,
        tid: Tid,
        code: &MappedCode,
    ) -> Option<Result<Rc<Loader>, &'static str>> {
        let find = |binary: &Binary| {
            let export =
                |wanted: &[u8]| Some(binary.file.dynamic.exports().find(|at| at.0 == wanted)?.1);
            let function = export(LOADER_HOOK).ok_or("it has no hook for debuggers")?;
            let hook = Hook::new(binary, function)
                .ok_or("its hook for debuggers has no room for a jump")?;
            let state = export(b"_r_debug").map(|address| address + STATE_OFFSET);
            Ok(Rc::new(Loader { hook, segments: Segments::of(binary), function, state }))
        };
        let of_library = |binary: &Binary| (!binary.file.is_program()).then(|| find(binary));
        let loader = &mut self.all[id as usize].loader;
        let read = || {
            with_binary(kernel, tid, code, of_library)
                .unwrap_or(Some(Err("its file cannot be read")))
        };
        loader.get_or_insert_with(read).clone()
    }
}

/// When R installs a package, it writes this file, and puts the libraries into `libs` beside it.
fn is_of_r_package(library: &Path) -> bool {
    let mut folders = library.ancestors().filter(|folder| folder.ends_with("libs"));
    folders.any(|folder| folder.with_file_name("Meta/package.rds").exists())
}

fn is_loader(binary: &Binary) -> bool {
    !binary.file.is_program() && binary.file.dynamic.exports().any(|(name, _)| name == LOADER_HOOK)
}

fn prepare(
    module: ModuleId,
    binary: &Binary,
    first_counter: u32,
    options: Options,
) -> Result<Counted, &'static str> {
    let (dynamic, code_map) = (&binary.file.dynamic, binary.code_map());
    if is_loader(binary) {
        return Err("it is the dynamic loader, which runs before counting starts");
    }
    let plan = Plan::new(binary, first_counter, options)?;
    let entries = plan.functions.iter().map(|function| function.address);
    let has_ifuncs = binary.symbols().has_ifuncs() && !binary.file.is_program();
    let resolvers = entries
        .filter(|&at| has_ifuncs && code_map.at(at).is_some_and(|code| code_map.is_ifunc(code)));
    let symbols = plan
        .counters
        .sites
        .iter()
        .filter(|site| site.is_jump && site.symbol != 0)
        .map(|site| site.symbol);
    Ok(Counted {
        module,
        segments: Segments::of(binary),
        timed: options.timing.map(|timing| timing.timed.clone()).unwrap_or_default(),
        resolvers: resolvers.collect(),
        exports: dynamic.exports().map(|(name, address)| (name.into(), address)).collect(),
        imports: symbols
            .filter_map(|index| Some((index, dynamic.name(index as usize)?.into())))
            .collect(),
        plan,
    })
}
