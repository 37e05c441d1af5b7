//! Finds the moment at which the portable sampler must take over from perf, and traces what that needs.
//!
//! A script's frames change with each of its instructions, and perf copies only the native stack. So they
//! are read while the thread stands still. A wrapper script hides the interpreter until that is mapped.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::recorder::Tracer;
use crate::record::interpreters::Interpreters;
use crate::record::kernel::{Kernel, Tid, refusal};
use crate::scripts::{Loaded, ScriptStack};
use crate::unwind::{Event, EventKind};

/// The program's processes, as far as perf's events tell.
pub struct Family {
    root: Tid,
    descendants: BTreeSet<Tid>,
}

impl Family {
    pub fn new(root: Tid) -> Self {
        Self { root, descendants: BTreeSet::new() }
    }

    /// Takes in new events, and returns a process that has mapped an interpreter.
    pub fn follow(
        &mut self,
        events: &[Event],
        interpreters: &Interpreters,
    ) -> Option<(Tid, Arc<Loaded>)> {
        let mut found = None;
        for &Event { pid, tid, ref kind, .. } in events {
            match kind {
                EventKind::Fork { .. } if tid == pid => _ = self.descendants.insert(pid),
                EventKind::Map(code) => {
                    found = found.or(interpreters.find(tid, code).map(|at| (pid, at)))
                }
                _ => {}
            }
        }
        found
    }

    /// Forgets the processes that have ended. Returns false if one is left whose parent is none of ours,
    /// since its ID may be a stranger's by now.
    fn prune(&mut self, kernel: &dyn Kernel) -> bool {
        let mut parents = Vec::new();
        self.descendants.retain(|&pid| {
            let status = kernel.status(pid).filter(|status| status.pid == pid);
            parents.extend(status.filter(|status| !status.is_zombie).map(|status| status.parent));
            status.is_some()
        });
        parents.iter().all(|parent| *parent == self.root || self.descendants.contains(parent))
    }

    /// Starts tracing, with the interpreter's process. An error is the cause for which nothing is traced.
    pub fn trace<'k>(&mut self, kernel: &'k dyn Kernel, first: Tid) -> Result<Tracer<'k>, String> {
        if !self.prune(kernel) {
            return Err("a process has outlived its parent, so soprof cannot start tracing now. \
                        `--sampler portable` traces from the start"
                .into());
        }
        let mut tracer = Tracer::new(kernel, self.root);
        let refused = |errno| refusal::explain(first, false, errno).to_string();
        tracer.attach_to(first).map_err(refused)?;
        self.trace_more(&mut tracer);
        Ok(tracer)
    }

    /// Returns whether there were any more. One that is refused has mostly just ended.
    pub fn trace_more(&mut self, tracer: &mut Tracer) -> bool {
        let known = tracer.threads.count();
        if self.prune(tracer.kernel) {
            for &pid in self.descendants.iter().chain([&self.root]) {
                if tracer.threads.count_in(pid) == 0 {
                    let _ = tracer.attach_to(pid);
                }
            }
        }
        tracer.threads.count() > known
    }
}

/// Marks the perf samples that were taken in a script before the handover as lacking its frames.
pub fn mark_unread(events: &mut [Event], pid: Tid, interpreter: &Arc<Loaded>) {
    for event in events.iter_mut().filter(|event| event.pid == pid) {
        if let EventKind::Sample(snapshot) = &mut event.kind {
            let (interpreter, activations) = (interpreter.clone(), Some(Vec::new()));
            snapshot.scripts.push(ScriptStack { interpreter, activations });
        }
    }
}
