//! What samples weigh. Time passes only as a test says, so the totals are exact.

use nix::libc;

use crate::elf::Architecture;
use crate::model::Clock;
use crate::record::kernel::{RunState, Scripted, Stop, Tid};
use crate::record::outbox::Outbox;
use crate::record::request::{Exit, Sampling};
use crate::record::sampler::ptrace::PtraceSampler;
use crate::record::session::recorder::{Recorder, Tracer};
use crate::record::tracer::syscall::EINTR;
use crate::unwind::{EventKind, Weight};

const MAIN: Tid = 10;
/// This is the period at the usual frequency.
const TICK: u64 = 4_000_000;

struct Timeline<'k> {
    kernel: &'k Scripted,
    recorder: Recorder<'k>,
}

/// The ticks that samples stand for.
#[derive(Debug, Default, PartialEq)]
struct Totals {
    running: u64,
    queued: u64,
    blocked: u64,
}

fn sample(clock: Clock, test: impl FnOnce(Timeline)) {
    let kernel = Scripted::new(Architecture::X86_64);
    let outbox = Outbox::new(&kernel);
    kernel.add_task(MAIN, MAIN, 1);
    let (tracer, found) = Tracer::attach(&kernel, MAIN).unwrap();
    let sampler = Some(PtraceSampler::new(
        &kernel,
        &outbox,
        None,
        250,
        &Sampling { clock, ..Sampling::default() },
    ));
    let mut recorder = Recorder::new(tracer, &outbox, sampler, None);
    recorder.handle(found);
    test(Timeline { kernel: &kernel, recorder });
}

impl Timeline<'_> {
    fn start_thread(&mut self, tid: Tid, state: RunState) {
        self.kernel.add_task(tid, MAIN, 1);
        self.kernel.task(tid).state = state;
        self.kernel.task(tid).usage.timeslices = 1;
        self.kernel.stop(tid, Stop::Interrupt);
        self.recorder.serve();
    }

    /// The thread runs and then waits for a CPU, for this many nanoseconds.
    fn run(&self, tid: Tid, running: u64, queued: u64) {
        let usage = &mut self.kernel.task(tid).usage;
        (usage.running, usage.queued) = (usage.running + running, usage.queued + queued);
        usage.timeslices += 1;
        self.kernel.pass_time(running + queued);
    }

    /// Takes a tick, which must be due. Returns the threads that it interrupted.
    fn tick(&mut self) -> Vec<Tid> {
        self.tick_with(|_| {})
    }

    /// `meanwhile` happens between the interrupts and their stops.
    fn tick_with(&mut self, meanwhile: impl FnOnce(&Self)) -> Vec<Tid> {
        assert!(self.recorder.sampler.as_ref().unwrap().next_tick() <= self.kernel.time.get());
        self.recorder.sample(|| true);
        meanwhile(self);
        let mut tids = self.recorder.tracer.threads.tids_in(MAIN);
        tids.retain(|&tid| self.kernel.deliver_interrupt(tid));
        self.recorder.serve();
        tids
    }

    fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for event in self.recorder.outbox.take() {
            let weight = match event.kind {
                EventKind::Sample(snapshot) => snapshot.weight,
                EventKind::StillWaiting(ticks) => Weight::Blocked(ticks),
                _ => continue,
            };
            match weight {
                Weight::Running { ticks, queued } => {
                    (totals.running, totals.queued) =
                        (totals.running + ticks, totals.queued + queued);
                }
                Weight::Blocked(ticks) => totals.blocked += ticks,
            }
        }
        totals
    }
}

fn running(running: u64) -> Totals {
    Totals { running, ..Totals::default() }
}

#[test]
fn a_sample_weighs_the_cpu_time_since_the_last_and_no_fraction_is_lost() {
    sample(Clock::Cpu, |mut timeline| {
        for _ in 0..100 {
            timeline.run(MAIN, TICK * 13 / 10, TICK);
            timeline.tick();
        }
        assert_eq!(timeline.totals(), running(130));
    });
}

#[test]
fn the_wall_clock_tells_running_from_waiting_for_a_cpu() {
    sample(Clock::Wall, |mut timeline| {
        for _ in 0..100 {
            timeline.run(MAIN, TICK, 2 * TICK);
            timeline.tick();
        }
        assert_eq!(timeline.totals(), Totals { running: 100, queued: 200, blocked: 0 });
    });
}

#[test]
fn waits_for_a_cpu_between_sleeps_are_not_charged_to_later_work() {
    sample(Clock::Wall, |mut timeline| {
        timeline.kernel.task(MAIN).state = RunState::Blocked;
        for _ in 0..50 {
            timeline.run(MAIN, 0, TICK);
            timeline.kernel.pass_time(TICK);
            timeline.tick();
        }
        timeline.kernel.task(MAIN).state = RunState::Runnable;
        for _ in 0..10 {
            timeline.run(MAIN, 2 * TICK, 0);
            timeline.tick();
        }
        assert_eq!(timeline.totals(), Totals { running: 20, queued: 0, blocked: 100 });
    });
}

#[test]
fn a_blocked_thread_is_never_woken_and_counts_only_by_the_wall_clock() {
    for (clock, blocked) in [(Clock::Cpu, 0), (Clock::Wall, 200)] {
        sample(clock, |mut timeline| {
            timeline.run(MAIN, 0, 0);
            timeline.kernel.task(MAIN).state = RunState::Blocked;
            for _ in 0..100 {
                timeline.kernel.pass_time(2 * TICK);
                assert!(timeline.tick().is_empty());
            }
            assert_eq!(timeline.totals(), Totals { blocked, ..Totals::default() });
        });
    }
}

#[test]
fn a_thread_that_is_caught_going_to_sleep_keeps_its_time_for_a_later_sample() {
    sample(Clock::Cpu, |mut timeline| {
        timeline.run(MAIN, 2 * TICK, 0);
        timeline.tick_with(|timeline| {
            timeline.kernel.prepare_call(MAIN, (libc::SYS_epoll_pwait, [0; 6]));
            timeline.kernel.enter_call(MAIN);
            timeline.kernel.leave_call(MAIN, EINTR);
        });
        assert_eq!(timeline.totals(), running(0));
        timeline.kernel.enter_call(MAIN);
        timeline.recorder.serve();
        timeline.kernel.leave_call(MAIN, 0);
        timeline.recorder.serve();
        timeline.run(MAIN, 2 * TICK, 0);
        timeline.tick();
        assert_eq!(timeline.totals(), running(4));
    });
}

#[test]
fn a_place_that_the_scheduler_chose_is_passed_over_but_not_for_ever() {
    sample(Clock::Cpu, |mut timeline| {
        let mut weights = Vec::new();
        for _ in 0..4 {
            timeline.run(MAIN, 2 * TICK, 0);
            // The thread loses its CPU twice before it stops.
            timeline.tick_with(|timeline| timeline.kernel.task(MAIN).usage.timeslices += 2);
            weights.push(timeline.totals().running);
        }
        assert_eq!(weights, [0, 0, 0, 8]);
    });
}

#[test]
fn a_thread_that_has_had_no_cpu_since_its_sample_is_left_alone() {
    sample(Clock::Cpu, |mut timeline| {
        timeline.run(MAIN, 2 * TICK, 0);
        assert_eq!(timeline.tick(), [MAIN]);
        timeline.kernel.pass_time(2 * TICK);
        assert!(timeline.tick().is_empty());
    });
}

#[test]
fn a_long_unwatched_stretch_does_not_go_to_one_place() {
    sample(Clock::Cpu, |mut timeline| {
        timeline.run(MAIN, 1000 * TICK, 0);
        timeline.tick();
        assert_eq!(timeline.totals(), running(16));
    });
}

#[test]
fn the_time_of_threads_too_brief_for_a_tick_goes_to_the_next_one_sampled() {
    sample(Clock::Cpu, |mut timeline| {
        timeline.kernel.task(MAIN).state = RunState::Blocked;
        for tid in 11..11 + 800 {
            timeline.start_thread(tid, RunState::Runnable);
            timeline.run(tid, TICK / 4, 0);
            if (tid - 11) % 8 == 7 {
                timeline.tick();
            }
            timeline.kernel.stop(tid, Stop::Exited(Exit::Code(0)));
            timeline.recorder.serve();
        }
        assert_eq!(timeline.totals(), running(200));
    });
}

#[test]
fn eight_threads_each_get_their_own_time() {
    sample(Clock::Cpu, |mut timeline| {
        (11..18).for_each(|tid| timeline.start_thread(tid, RunState::Runnable));
        for _ in 0..30 {
            (10..18).for_each(|tid| timeline.run(tid, TICK / 3, 0));
            assert_eq!(timeline.tick().len(), 8);
        }
        assert_eq!(timeline.totals(), running(80));
    });
}

#[test]
fn a_thread_of_a_large_idle_pool_is_sampled_once_it_works() {
    sample(Clock::Cpu, |mut timeline| {
        (11..50).for_each(|tid| timeline.start_thread(tid, RunState::Blocked));
        timeline.kernel.task(MAIN).state = RunState::Blocked;
        for _ in 0..20 {
            timeline.kernel.pass_time(2 * TICK);
            assert!(timeline.tick().is_empty());
        }
        timeline.kernel.task(30).state = RunState::Runnable;
        timeline.run(30, 2 * TICK, 0);
        assert_eq!((timeline.tick(), timeline.totals()), (vec![30], running(2)));
    });
}

#[test]
fn a_thread_keeps_its_unsampled_time_across_exec() {
    sample(Clock::Cpu, |mut timeline| {
        timeline.start_thread(11, RunState::Runnable);
        timeline.run(11, 3 * TICK, 0);
        timeline.tick_with(|timeline| timeline.kernel.task(11).usage.timeslices += 2);
        assert_eq!(timeline.totals(), running(0));
        // The old leader's last look at `/proc` must not pass for this thread's time.
        timeline.kernel.exec(11);
        timeline.recorder.serve();
        timeline.run(MAIN, 2 * TICK, 0);
        timeline.tick();
        assert_eq!(timeline.totals(), running(5));
    });
}

#[test]
fn threads_with_short_bursts_take_turns_to_be_sampled_from_their_own_cpus() {
    sample(Clock::Cpu, |mut timeline| {
        timeline.start_thread(11, RunState::Runnable);
        timeline.kernel.task(11).cpu = 5;
        let mut tick = |bursts: u64| {
            (0..bursts).for_each(|_| {
                [MAIN, 11].into_iter().for_each(|tid| timeline.run(tid, TICK / bursts, 0))
            });
            (timeline.kernel.own_cpu.get(), timeline.tick())
        };
        assert_eq!(tick(40), (None, vec![MAIN, 11]));
        let mut turns = Vec::from_iter((0..10).map(|_| tick(40)));
        turns.sort();
        turns.dedup();
        assert_eq!(turns, [(Some(0), vec![MAIN]), (Some(5), vec![11])]);
        (0..2).for_each(|_| drop(tick(1)));
        assert_eq!(tick(1), (None, vec![MAIN, 11]));

        let Recorder { sampler, tracer, outbox, .. } = &mut timeline.recorder;
        sampler.as_mut().unwrap().finish(&mut tracer.threads);
        let mut events = outbox.take().into_iter();
        assert!(events.any(|event| matches!(event.kind, EventKind::ShortBursts(100..=110))));
    });
}
