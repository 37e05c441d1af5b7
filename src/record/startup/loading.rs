//! Follows one thread through ld.so, and gives each stretch of its time to an object. It makes no system call.
//!
//! glibc loads a program, or what one `dlopen` needs, in three passes. It finds and maps each object, and
//! closes its file. It relocates each, and then protects its RELRO range. It runs the constructors of each,
//! which our markers show. A constructor may call `dlopen`, so loads nest.
//!
//! Time is given out only at the end of a stretch, when the next step shows what it was.

use std::ffi::OsString;
use std::mem::{replace, take};
use std::ops::Range;

use super::clock::Span;
use super::files::File;
use crate::model::ObjectStartup;
use crate::patch::Markers;

/// If more time than this passes between two probes, it is not only the cost of a stop.
const MAX_STOP_NANOSECONDS: u64 = 500_000;

/// Reads a word of the process.
pub type Peek<'p> = &'p dyn Fn(u64) -> Option<u64>;

pub enum Step {
    /// ld.so is about to try a path.
    Probing,
    /// There was no such file. A folder that was tried has no name.
    Missed(Option<OsString>),
    /// It has mapped a file, which it was looking for under this name.
    Mapped(Object, OsString),
    /// It has closed a file that it does not map, or has found a folder.
    Passed,
    /// It has made a system call to set itself or the first thread up.
    OwnWork,
    /// It has made memory read-only up to this address.
    Protected(u64),
    Unmapped(Range<u64>),
    /// The thread is at this address in a marker.
    Marker(u64),
    Ended,
}

/// A file in a process.
pub struct Object {
    pub file: usize,
    pub bias: u64,
    /// This is `None` if its constructors are not timed, or have all returned.
    pub markers: Option<Markers>,
    pub is_relocated: bool,
}

/// Loading time by file and phase, summed over all threads.
#[derive(Default)]
pub struct StartupCosts {
    pub files: Vec<File>,
    pub before_main: Span,
    pub in_dlopen: Span,
    pub unattributed: Span,
}

/// The loads that a thread is in, with the outermost first.
#[derive(Default)]
pub struct Loads {
    all: Vec<Load>,
    /// The time since the last step.
    pub pending: Span,
    /// Whether the last step ended a probe.
    has_probed: bool,
    /// The cost of a stop in nanoseconds, as measured just before the probe that is under way.
    stop_cost: Option<u64>,
}

#[derive(Default)]
struct Load {
    /// If it is a program's, that is its first object.
    is_of_program: bool,
    objects: Vec<Object>,
    search: Search,
    /// The file of the constructor that is running, and its address if it is in that.
    running: Option<(usize, Option<u64>)>,
}

/// The search for the next object.
#[derive(Default)]
struct Search {
    name: Option<OsString>,
    misses: u64,
    missed: Span,
    all: Span,
}

enum Account {
    Map(usize),
    Relocate(usize),
    Init(usize, Option<u64>),
    Unattributed,
}

impl Loads {
    /// The kernel has mapped a program, which comes first, and its loader.
    pub fn of_program(objects: Vec<Object>, costs: &mut StartupCosts) -> Self {
        objects.iter().for_each(|object| costs.files[object.file].costs.loads += 1);
        Self {
            all: vec![Load { is_of_program: true, objects, ..Load::default() }],
            ..Self::default()
        }
    }

    /// Returns an object whose last constructor has just returned, as its file and its bias.
    pub fn step(
        &mut self,
        step: Step,
        costs: &mut StartupCosts,
        peek: Peek,
    ) -> Option<(usize, u64)> {
        self.calibrate_probe(&step);
        match step {
            Step::Probing => self.begin_probe(costs, peek),
            Step::Missed(name) => {
                let (span, is_file) = (self.pending, name.is_some());
                let search = self.search_for(name, costs)?;
                search.misses += u64::from(is_file);
                search.missed += span;
            }
            Step::Passed => _ = self.search_for(None, costs),
            Step::Mapped(object, name) => self.add(object, name, costs)?,
            Step::OwnWork => {
                let is_starting = |load: &&Load| {
                    load.is_of_program && load.objects.iter().any(|at| !at.is_relocated)
                };
                self.all.last().filter(is_starting).filter(|load| load.running.is_none())?;
                self.book_pending(Account::Unattributed, costs);
            }
            Step::Protected(end) => self.end_relocation(end, costs, peek)?,
            Step::Unmapped(range) => {
                let load = self.all.last().filter(|load| load.running.is_none())?;
                let is_gone = |object: &Object| {
                    range.contains(&object.bias.wrapping_add(costs.files[object.file].first_page))
                };
                let index = load.objects.iter().position(is_gone)?;
                // If it was never ready, `dlopen` is undoing its work. Otherwise this is `dlclose`.
                let has_failed = load.objects.iter().any(|object| object.is_unfinished(costs));
                self.all.last_mut()?.objects.remove(index);
                match has_failed {
                    true => self.book_pending(Account::Unattributed, costs),
                    false => self.book_outside(costs),
                }
            }
            Step::Marker(address) => return self.pass_marker(address, costs, peek),
            Step::Ended => {
                self.book_outside(costs);
                self.end_loads_after(0, costs);
            }
        }
        None
    }

    /// A stop costs many times as much as a probe, and that cost drifts, so one calibration for
    /// thousands of probes would leave only its error. But ld.so does next to nothing between two
    /// probes, so that time is the cost of a stop at that moment.
    fn calibrate_probe(&mut self, step: &Step) {
        let ends_probe = matches!(step, Step::Missed(_) | Step::Passed);
        if let Some(cost) = self.stop_cost.take().filter(|_| ends_probe) {
            self.pending = self.pending.without_stops(cost);
        }
        let Span { nanoseconds, stops } = self.pending;
        if replace(&mut self.has_probed, ends_probe) && matches!(step, Step::Probing) {
            self.stop_cost =
                (stops == 1 && nanoseconds < MAX_STOP_NANOSECONDS).then_some(nanoseconds);
        }
    }

    fn begin_probe(&mut self, costs: &mut StartupCosts, peek: Peek) {
        let is_mapping = self.all.last_mut().is_some_and(|load| {
            load.running.is_none()
                && load.newly_relocated(costs, peek).is_empty()
                && load.objects.iter().all(|at| !at.is_relocated)
        });
        // Without an object that is seen to be unfinished, `dlopen` may have returned long ago.
        let is_under_way =
            |load: &Load| load.objects.iter().any(|object| object.is_unfinished(costs));
        if !is_mapping || !self.all.last().is_some_and(is_under_way) {
            self.book_outside(costs);
        }
        if !is_mapping {
            let is_open = |load: &Load| load.running.is_some() || load.is_of_program;
            self.end_loads_after(
                self.all.iter().rposition(is_open).map_or(0, |last| last + 1),
                costs,
            );
            self.all.push(Load::default());
        }
    }

    /// Adds the pending time to the search. One for another name has ended without an object.
    fn search_for(
        &mut self,
        name: Option<OsString>,
        costs: &mut StartupCosts,
    ) -> Option<&mut Search> {
        let search = &mut self.all.last_mut()?.search;
        if name.is_some() && search.name.is_some() && name != search.name {
            let fruitless = take(search).all;
            self.book(Account::Unattributed, fruitless, costs);
        }
        let search = &mut self.all.last_mut()?.search;
        search.all += take(&mut self.pending);
        search.name = name.or(search.name.take());
        Some(search)
    }

    fn add(&mut self, object: Object, name: OsString, costs: &mut StartupCosts) -> Option<()> {
        let search = take(self.search_for(Some(name.clone()), costs)?);
        self.book(Account::Map(object.file), search.all, costs);
        let (load, file) = (self.all.last_mut()?, &costs.files[object.file]);
        let is_its_name = |needed: &OsString| {
            Some(needed) == file.soname.as_ref()
                || std::path::Path::new(needed).file_name() == Some(&name)
        };
        let mut others = load.objects.iter().map(|other| &costs.files[other.file]);
        let needer = others
            .find(|other| other.needed.iter().any(is_its_name))
            .map(|other| other.path.clone());
        let otherwise =
            if load.is_of_program { ObjectStartup::PRELOAD } else { ObjectStartup::DLOPEN };
        let costs = &mut costs.files[object.file].costs;
        costs.loaded_by.get_or_insert(needer.unwrap_or(otherwise.into()));
        costs.loads += 1;
        costs.failed_probes += search.misses;
        costs.failed_probe_time += search.missed;
        load.objects.push(object);
        Some(())
    }

    fn end_relocation(&mut self, end: u64, costs: &mut StartupCosts, peek: Peek) -> Option<()> {
        let load = self.all.last_mut().filter(|load| load.running.is_none())?;
        let is_it = |at: &Object| {
            !at.is_relocated && costs.files[at.file].relro_end == Some(end.wrapping_sub(at.bias))
        };
        // The object may be one whose file could not be read.
        let Some(position) = load.objects.iter().position(is_it) else {
            self.book_pending(Account::Unattributed, costs);
            return None;
        };
        let mut relocated = vec![position];
        relocated.extend(load.newly_relocated(costs, peek));
        let account = load.settle_relocations(&relocated, costs, peek)?;
        self.book_pending(account, costs);
        Some(())
    }

    fn pass_marker(
        &mut self,
        address: u64,
        costs: &mut StartupCosts,
        peek: Peek,
    ) -> Option<(usize, u64)> {
        let in_object = |(position, object): (usize, &Object)| {
            Some((position, object.markers?.index_at(address)?))
        };
        let in_load = |(depth, load): (usize, &Load)| {
            Some((depth, load.objects.iter().enumerate().find_map(in_object)?))
        };
        let (depth, (position, index)) = self.all.iter().enumerate().find_map(in_load)?;
        self.end_loads_after(depth + 1, costs);
        let load = &mut self.all[depth];
        let relocated = load.newly_relocated(costs, peek);
        let of_relocation = load.settle_relocations(&relocated, costs, peek);
        let Object { file, bias, markers, .. } = load.objects[position];
        // What comes before an object's first marker is its `_init`, which the linker's own makes trivial.
        let has_work = |file: usize| costs.files[file].has_own_init_function;
        let is_unseen =
            |at: &Object| has_work(at.file) && costs.files[at.file].init_array.is_none();
        let account = match (load.running, of_relocation) {
            (Some((file, address)), _) => Some(Account::Init(file, address)),
            _ if load.objects.iter().any(is_unseen) => None,
            (_, Some(relocation)) => Some(relocation).filter(|_| !has_work(file)),
            (_, None) => {
                costs.files[file].init_function.map(|address| Account::Init(file, Some(address)))
            }
        };
        let File { init_array, code, .. } = &costs.files[file];
        let entry = init_array
            .and_then(|(array, _)| peek(array.value.wrapping_add(bias).wrapping_add(8 * index)));
        let address = entry
            .map(|function| function.wrapping_sub(bias))
            .filter(|address| code.contains(address));
        load.running = Some((file, address));
        self.book_pending(account.unwrap_or(Account::Unattributed), costs);
        (index == markers?.constructors).then(|| {
            let load = &mut self.all[depth];
            (load.running, load.objects[position].markers) = (None, None);
            costs.files[file].costs.init.entry(None).or_default();
            (file, bias)
        })
    }

    /// The pending time is the program's own, unless a constructor is running.
    fn book_outside(&mut self, costs: &mut StartupCosts) {
        let span = take(&mut self.pending);
        if let Some((file, address)) = self.all.iter().rev().find_map(|load| load.running) {
            self.book(Account::Init(file, address), span, costs);
        }
    }

    fn end_loads_after(&mut self, kept: usize, costs: &mut StartupCosts) {
        while self.all.len() > kept {
            let fruitless = self.all.last().map(|load| load.search.all).unwrap_or_default();
            self.book(Account::Unattributed, fruitless, costs);
            self.all.pop();
        }
    }

    fn book_pending(&mut self, account: Account, costs: &mut StartupCosts) {
        let span = take(&mut self.pending);
        self.book(account, span, costs);
    }

    fn book(&self, account: Account, span: Span, costs: &mut StartupCosts) {
        let is_starting =
            |first: &Load| first.is_of_program && (self.all.len() == 1 || first.running.is_some());
        *if self.all.first().is_some_and(is_starting) {
            &mut costs.before_main
        } else {
            &mut costs.in_dlopen
        } += span;
        *match account {
            Account::Map(file) => &mut costs.files[file].costs.map,
            Account::Relocate(file) => costs.files[file].costs.relocate.get_or_insert_default(),
            Account::Init(file, address) => {
                costs.files[file].costs.init.entry(address).or_default()
            }
            Account::Unattributed => &mut costs.unattributed,
        } += span;
    }
}

impl Load {
    /// An object without RELRO gives no sign of the end of its relocation, but its memory shows it.
    fn newly_relocated(&self, costs: &StartupCosts, peek: Peek) -> Vec<usize> {
        let has_changed = |&position: &usize| {
            let Object { file, bias, is_relocated, .. } = self.objects[position];
            let word = costs.files[file]
                .relocated_word
                .filter(|_| !is_relocated && costs.files[file].relro_end.is_none());
            word.is_some_and(|(slot, original)| peek(slot.wrapping_add(bias)) != Some(original))
        };
        (0..self.objects.len()).filter(has_changed).collect()
    }

    /// Marks the objects at `positions` as relocated. Returns the account to charge: the object's own
    /// if there is one, and `Unattributed` if there are several.
    fn settle_relocations(
        &mut self,
        positions: &[usize],
        costs: &mut StartupCosts,
        peek: Peek,
    ) -> Option<Account> {
        for &position in positions {
            let Object { file, bias, is_relocated, .. } = &mut self.objects[position];
            let File { lazy_slot, costs, .. } = &mut costs.files[*file];
            let is_bound = |(slot, stub): (u64, u64)| {
                peek(slot.wrapping_add(*bias)) != Some(stub.wrapping_add(*bias))
            };
            costs.has_bound_functions |= lazy_slot.is_some_and(is_bound);
            *is_relocated = true;
        }
        match *positions {
            [] => None,
            [only] => Some(Account::Relocate(self.objects[only].file)),
            _ => Some(Account::Unattributed),
        }
    }
}

impl Object {
    /// Whether ld.so has a step left to take with it that will be seen.
    fn is_unfinished(&self, costs: &StartupCosts) -> bool {
        self.markers.is_some() || !self.is_relocated && costs.files[self.file].relro_end.is_some()
    }
}
