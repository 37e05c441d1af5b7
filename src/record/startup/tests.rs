//! The accounts of loading, on scripted steps.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::clock::{Clock, Span};
use super::files::File;
use super::loading::{Loads, Object, StartupCosts, Step};
use crate::elf::DynamicEntry;
use crate::model::ObjectStartup;
use crate::patch::Markers;
use crate::record::kernel::Usage;

const RELRO_END: u64 = 0x4000;
const ARRAY: u64 = 0x3000;
const CONSTRUCTOR: u64 = 0x1100;
const INIT: u64 = 0x1000;
const WORD: u64 = 0x5000;
const NAMES: [&str; 4] = ["prog", "a.so", "b.so", "bare.so"];
const PROGRAM: usize = 0;
const A: usize = 1;
const B: usize = 2;
/// This one has no RELRO.
const BARE: usize = 3;

/// Each file has one constructor, and the program needs `a.so`. Times are in seconds.
struct Timeline {
    costs: StartupCosts,
    loads: Loads,
    memory: RefCell<BTreeMap<u64, u64>>,
}

fn bias(file: usize) -> u64 {
    0x10_0000 * (file as u64 + 1)
}

fn markers(file: usize) -> Markers {
    Markers { start: 0x1000 * file as u64, constructors: 1 }
}

fn object(file: usize) -> Object {
    Object { file, bias: bias(file), markers: Some(markers(file)), is_relocated: false }
}

impl Timeline {
    fn new() -> Self {
        let file = |(index, name): (usize, &str)| {
            let mut file = File::default();
            let entry = |value| DynamicEntry { address: 0, value };
            (file.path, file.code) = (format!("/{name}"), 0x1000..0x2000);
            (file.init_function, file.init_array) = (Some(INIT), Some((entry(ARRAY), entry(8))));
            (file.relro_end, file.relocated_word) =
                ((index != BARE).then_some(RELRO_END), Some((WORD, 0)));
            file.needed.extend((index == PROGRAM).then(|| "a.so".into()));
            file
        };
        let mut costs = StartupCosts {
            files: NAMES.into_iter().enumerate().map(file).collect(),
            ..StartupCosts::default()
        };
        let loads = Loads::of_program(vec![object(PROGRAM)], &mut costs);
        let words = (0..NAMES.len())
            .flat_map(|at| [(bias(at) + ARRAY, bias(at) + CONSTRUCTOR), (bias(at) + WORD, 0)]);
        Self { costs, loads, memory: RefCell::new(words.collect()) }
    }

    /// The program starts with nothing but itself, in 3 s.
    fn in_main() -> Self {
        let mut timeline = Self::new();
        timeline.relocate(1, PROGRAM).enter(1, PROGRAM).leave(1, PROGRAM);
        timeline
    }

    fn after(&mut self, seconds: u64, step: Step) -> &mut Self {
        self.after_nanoseconds(seconds * 1_000_000_000, step)
    }

    fn after_nanoseconds(&mut self, nanoseconds: u64, step: Step) -> &mut Self {
        self.loads.pending += Span { nanoseconds, stops: 1 };
        self.loads
            .step(step, &mut self.costs, &|address| self.memory.borrow().get(&address).copied());
        self
    }

    fn map(&mut self, before: u64, seconds: u64, file: usize) -> &mut Self {
        self.after(before, Step::Probing)
            .after(seconds, Step::Mapped(object(file), NAMES[file].into()))
    }

    fn miss(&mut self, before: u64, seconds: u64, name: &str) -> &mut Self {
        self.after(before, Step::Probing).after(seconds, Step::Missed(Some(name.into())))
    }

    fn relocate(&mut self, seconds: u64, file: usize) -> &mut Self {
        self.after(seconds, Step::Protected(bias(file) + RELRO_END))
    }

    fn relocate_bare(&mut self) -> &mut Self {
        self.memory.borrow_mut().insert(bias(BARE) + WORD, 1);
        self
    }

    fn enter(&mut self, seconds: u64, file: usize) -> &mut Self {
        self.after(seconds, Step::Marker(markers(file).start + markers(file).array_bytes()))
    }

    fn leave(&mut self, seconds: u64, file: usize) -> &mut Self {
        self.after(seconds, Step::Marker(markers(file).end() - 1))
    }

    fn figures(&self, file: usize) -> ObjectStartup {
        self.costs.files[file].figures(0)
    }

    fn times(&self, file: usize) -> (f64, Option<f64>, Option<f64>) {
        let figures = self.figures(file);
        (figures.map_seconds, figures.relocate_seconds, figures.init_seconds)
    }

    /// Before main, in dlopen, and unattributed.
    fn totals(&self) -> [f64; 3] {
        [self.costs.before_main, self.costs.in_dlopen, self.costs.unattributed]
            .map(|span| span.seconds(0))
    }
}

#[test]
fn each_stretch_of_a_start_goes_to_one_object_or_to_none() {
    let mut timeline = Timeline::new();
    timeline.after(1, Step::OwnWork).miss(0, 2, "a.so").map(1, 4, A).after(8, Step::OwnWork);
    timeline
        .relocate(10, A)
        .relocate(20, PROGRAM)
        .enter(1, A)
        .leave(50, A)
        .enter(2, PROGRAM)
        .leave(3, PROGRAM);
    timeline.after(1000, Step::Ended);
    assert_eq!(
        (timeline.times(A), timeline.times(PROGRAM)),
        ((7.0, Some(10.0), Some(51.0)), (0.0, Some(20.0), Some(5.0)))
    );
    let figures = timeline.figures(A);
    assert_eq!(
        (figures.failed_probes, figures.failed_probe_seconds, figures.loaded_by),
        (1, 2.0, Some("/prog".into()))
    );
    assert!(
        figures
            .constructors
            .iter()
            .map(|at| (at.address, at.seconds))
            .eq([(CONSTRUCTOR, 50.0), (INIT, 1.0)])
    );
    assert_eq!(timeline.totals(), [102.0, 0.0, 9.0]);
}

#[test]
fn failed_probes_keep_their_time_however_the_cost_of_a_stop_drifts() {
    for (start, first_stops) in [(Timeline::new as fn() -> Timeline, 2), (Timeline::in_main, 1)] {
        let mut timeline = start();
        // Only the first probe depends on the markers' calibration, which is 20 us here.
        timeline.after_nanoseconds(20_000 * (first_stops - 1), Step::Probing);
        timeline.after_nanoseconds(22_000, Step::Missed(Some("a.so".into())));
        for stop in [5_000, 60_000, 8_000, 90_000] {
            timeline.after_nanoseconds(stop, Step::Probing);
            timeline.after_nanoseconds(stop + 2_000, Step::Missed(Some("a.so".into())));
        }
        timeline.map(0, 0, A);
        assert_eq!(timeline.costs.files[A].figures(20_000).failed_probe_seconds, 10e-6);
    }
}

#[test]
fn the_programs_own_time_around_a_dlopen_is_no_part_of_it_even_if_that_fails() {
    let mut timeline = Timeline::in_main();
    timeline
        .miss(1000, 1, "absent.so")
        .miss(1000, 2, "b.so")
        .map(0, 4, B)
        .relocate(8, B)
        .enter(0, B)
        .leave(16, B);
    timeline
        .map(1000, 32, A)
        .after(64, Step::Unmapped(bias(A)..bias(A) + 1))
        .miss(1000, 0, "absent.so")
        .after(1000, Step::Ended);
    assert_eq!(
        (timeline.times(B), timeline.times(A)),
        ((6.0, Some(8.0), Some(16.0)), (32.0, None, None))
    );
    assert_eq!(timeline.figures(B).loaded_by.unwrap(), "dlopen");
    assert_eq!(timeline.totals(), [3.0, 127.0, 65.0]);
}

#[test]
fn nor_is_its_time_before_a_dlclose_or_after_loading_an_object_that_shows_no_step() {
    let mut timeline = Timeline::in_main();
    timeline
        .map(0, 1, B)
        .relocate(2, B)
        .enter(0, B)
        .leave(4, B)
        .after(1000, Step::Unmapped(bias(B)..bias(B) + 1));
    timeline
        .after(1000, Step::Probing)
        .after(8, Step::Mapped(Object { markers: None, ..object(BARE) }, "bare.so".into()));
    timeline.map(1000, 16, A);
    assert_eq!(timeline.totals(), [3.0, 31.0, 0.0]);
}

#[test]
fn the_relocation_of_an_unknown_object_or_one_that_runs_into_an_init_function_is_no_ones() {
    let mut timeline = Timeline::in_main();
    timeline.costs.files[BARE].has_own_init_function = true;
    timeline
        .map(0, 0, BARE)
        .map(0, 0, B)
        .after(1, Step::Protected(1))
        .relocate(2, B)
        .relocate_bare()
        .enter(4, BARE);
    assert_eq!(
        (timeline.times(B).1, timeline.times(BARE).1, timeline.totals()[2]),
        (Some(2.0), None, 5.0)
    );
}

#[test]
fn what_a_constructor_loads_is_not_its_own_time_but_is_before_main() {
    let mut timeline = Timeline::new();
    timeline.map(0, 0, A).relocate(0, A).relocate(0, PROGRAM).enter(0, A);
    timeline
        .miss(1, 2, "absent.so")
        .map(4, 8, B)
        .relocate(16, B)
        .enter(0, B)
        .leave(32, B)
        .leave(64, A);
    assert_eq!(
        (timeline.times(A).2, timeline.times(B)),
        (Some(69.0), (8.0, Some(16.0), Some(32.0)))
    );
    assert_eq!(timeline.totals(), [127.0, 0.0, 2.0]);
}

#[test]
fn a_constructor_that_ends_the_program_keeps_its_time() {
    let mut timeline = Timeline::in_main();
    timeline.map(0, 0, B).relocate(0, B).enter(0, B).after(5, Step::Ended);
    assert_eq!(timeline.times(B).2, Some(5.0));
}

#[test]
fn an_object_without_relro_gets_its_time_only_if_it_was_relocated_alone() {
    let mut timeline = Timeline::in_main();
    timeline.map(0, 0, B).map(0, 0, BARE).relocate_bare().relocate(7, B);
    assert_eq!(
        (timeline.times(B).1, timeline.times(BARE).1, timeline.totals()[2]),
        (None, None, 7.0)
    );

    let mut timeline = Timeline::in_main();
    timeline.map(0, 0, BARE).map(0, 0, B).relocate(3, B).relocate_bare().enter(7, B);
    assert_eq!((timeline.times(B).1, timeline.times(BARE).1), (Some(3.0), Some(7.0)));
}

#[test]
fn the_wall_clock_counts_only_for_a_thread_that_has_slept_and_never_its_wait_for_a_cpu() {
    let mut clock = Clock::default();
    clock.stop(0, Usage { running: 0, queued: 0, timeslices: 1 }, || 10);
    let mut run = |(running, queued, timeslices), switches| {
        clock.resume(0);
        clock.stop(1000, Usage { running, queued, timeslices }, || switches).nanoseconds
    };
    assert_eq!([run((5, 0, 2), 0), run((12, 300, 4), 12), run((20, 400, 6), 14)], [5, 7, 900]);
    assert_eq!(Span { nanoseconds: 5000, stops: 2 }.seconds(1000), 3e-6);
}
