//! Sends what the probes have found to the collector.

use super::Probes;
use super::state::{Counting, Tracer};
use crate::model::Coverage;
use crate::record::sanitizer;
use crate::unwind::{Counts, EventKind};

impl Probes<'_> {
    /// Sends all the counts and timings so far.
    pub fn report(&mut self) {
        let counting = &mut self.counting;
        for (&pid, process) in &mut self.processes {
            counting.check_patches(process, pid);
            counting.harvest.read(process, &counting.modules.counted);
        }
        counting.send_counts();
        counting.read_timers(self.processes.iter_mut());
        if let Some(timers) = &counting.timers {
            let (functions, failures) = (&counting.modules.timed, counting.doubts.about_timing());
            let timings =
                timers.report(counting.kernel, self.processes.values(), functions, failures);
            counting.outbox.send(0, 0, EventKind::Timings(Box::new(timings)));
        }
    }

    /// Stops the processes that the command has left behind, to see which timed calls they are in.
    pub fn send_running_calls<S>(&mut self, tracer: &mut Tracer<S>) {
        if self.counting.timers.is_none() {
            return;
        }
        for (&pid, process) in &self.processes {
            tracer.stop_process(pid);
            for tid in tracer.threads.tids_in(pid) {
                self.counting.send_running_calls(tracer, process, tid);
            }
        }
    }

    /// Returns what the user should hear.
    pub fn finish<S>(&mut self, tracer: &Tracer<S>) -> Vec<String> {
        let Counting { modules, doubts, .. } = &mut self.counting;
        // A process that is left behind may also go on to execute a program with counted objects.
        let has_probes = !modules.counted.is_empty() || !modules.timed.all.is_empty();
        if tracer.threads.count() > 0 && has_probes && !self.is_attached {
            doubts.add(
                "The command left processes running, and their later calls were not counted."
                    .into(),
            );
        }
        // If a process could not be watched, nothing shows that it did not load them.
        if !doubts.is_partial {
            doubts
                .sentences
                .extend(modules.misses("The command never loaded").map(|miss| miss + "."));
        }
        doubts.of_timing.extend(modules.timed.misses().map(|miss| miss + "."));
        self.report();
        Vec::from_iter(self.counting.has_leak_sanitizer.then(|| sanitizer::REMARK.into()))
    }
}

impl Counting<'_> {
    fn send_counts(&self) {
        let plans = &self.modules.counted;
        let coverage = Coverage {
            objects: plans.iter().map(|counted| counted.module).collect(),
            is_partial: self.doubts.is_partial,
            failures: self.doubts.sentences.iter().cloned().collect(),
        };
        if self.modules.counts_calls && coverage != Coverage::default() {
            let counts = Counts {
                arcs: self.harvest.arcs(plans),
                skipped: self.harvest.skipped(plans, |function| function.skip),
                instructions: self
                    .modules
                    .counts_instructions
                    .then(|| self.harvest.instructions(plans)),
                coverage,
            };
            self.outbox.send(0, 0, EventKind::Counts(Box::new(counts)));
        }
    }
}
