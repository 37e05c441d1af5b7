//! Jumps from one function to another, which leave no return address.

use std::cell::{OnceCell, RefCell};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::elf::{Called, Candidate, Code, ControlFlow, References, Target, Transfer};

/// A search through jumps gives up after this many functions, and then assumes the worst.
const MAX_STEPS: usize = 10_000;

/// Where jumps can lead.
#[derive(Default)]
pub struct Reach {
    /// The start of each function.
    pub functions: FxHashSet<u64>,
    /// Also to places that the code does not show: by a pointer, a table or another object.
    pub is_open: bool,
}

pub struct Jumps<'c, 'r, 'a> {
    control_flow: &'c ControlFlow<'r, 'a>,
    references: &'c References,
    /// By a function's start: its lazily bound stubs, and once it is asked for, who jumps to them.
    into_stubs: FxHashMap<u64, (Vec<u64>, OnceCell<Vec<Code>>)>,
    /// By a function's start, where its own jumps lead.
    first_steps: RefCell<FxHashMap<u64, Reach>>,
}

impl<'c, 'r, 'a> Jumps<'c, 'r, 'a> {
    pub fn new(control_flow: &'c ControlFlow<'r, 'a>, references: &'c References) -> Self {
        let lazy = control_flow.binary.code_map().stubs().filter(|stub| !stub.is_eager);
        let mut into_stubs: FxHashMap<_, (Vec<_>, _)> = FxHashMap::default();
        for stub in lazy.filter(|stub| references.jumps_to(stub.start).next().is_some()) {
            if let Some(function) = stub.relocation.target {
                into_stubs.entry(function).or_default().0.push(stub.start);
            }
        }
        Self { control_flow, references, into_stubs, first_steps: RefCell::default() }
    }

    /// The functions that jump to the function at `entry` through the PLT.
    pub fn through_plt_to(&self, entry: u64) -> &[Code] {
        let Some((stubs, jumpers)) = self.into_stubs.get(&entry) else { return &[] };
        jumpers.get_or_init(|| {
            self.confirm(stubs.iter().flat_map(|&stub| {
                let target = Target::Direct(stub);
                self.references.jumps_to(stub).map(move |site| Candidate { site, target })
            }))
        })
    }

    /// The other functions that jump straight to `function`.
    pub fn straight_to(&self, function: Code) -> Vec<Code> {
        let candidates = self.control_flow.jump_candidates_for(self.references, function.start);
        let mut jumpers = self.confirm(candidates);
        jumpers.retain(|&jumper| jumper != function);
        jumpers
    }

    /// The functions in which one of `candidates` is a jump.
    fn confirm(&self, candidates: impl Iterator<Item = Candidate>) -> Vec<Code> {
        let binary = self.control_flow.binary;
        let mut jumpers = Vec::new();
        for candidate in candidates {
            if let Some(part) = binary.code_map().at(candidate.site)
                && self.control_flow.confirms(part, candidate)
            {
                jumpers.push(self.control_flow.owner(part));
            }
        }
        jumpers.sort_by_key(|jumper| jumper.start);
        jumpers.dedup();
        jumpers
    }

    /// Whether `is_origin` holds for `function`, or for one from which jumps lead to it.
    pub fn can_come_from(&self, function: Code, is_origin: impl Fn(Code) -> bool) -> bool {
        let mut seen = FxHashSet::from_iter([function.start]);
        let mut pending = vec![function];
        while let Some(function) = pending.pop() {
            if is_origin(function) || seen.len() > MAX_STEPS {
                return true;
            }
            let through_plt = self.through_plt_to(function.start).iter().copied();
            let jumpers = through_plt.chain(self.straight_to(function));
            pending.extend(jumpers.filter(|jumper| seen.insert(jumper.start)));
        }
        false
    }

    /// `first`, and all that chains of jumps from it can enter.
    pub fn reach(&self, first: Code) -> Reach {
        let mut reach = Reach { functions: FxHashSet::from_iter([first.start]), is_open: false };
        let mut pending = vec![first.start];
        while let Some(start) = pending.pop() {
            if reach.functions.len() > MAX_STEPS {
                return Reach { is_open: true, ..reach };
            }
            let mut first_steps = self.first_steps.borrow_mut();
            let steps = first_steps.entry(start).or_insert_with(|| self.decode_steps(start));
            reach.is_open |= steps.is_open;
            pending.extend(steps.functions.iter().filter(|&&next| reach.functions.insert(next)));
        }
        reach
    }

    fn decode_steps(&self, start: u64) -> Reach {
        let control_flow = self.control_flow;
        let code_map = control_flow.binary.code_map();
        let mut steps = Reach::default();
        let mut parts = Vec::from_iter(code_map.at(start));
        let mut next = 0;
        while let Some(&part) = parts.get(next) {
            next += 1;
            for branch in control_flow.branches(part) {
                let Transfer::Jump(target) = branch.transfer else { continue };
                let Target::Direct(target) = target else {
                    steps.is_open = true;
                    continue;
                };
                if parts.iter().any(|part| part.addresses().contains(&target)) {
                    continue;
                }
                let is_own = |&code: &Code| control_flow.cold_parent(code) == Some(parts[0]);
                match (code_map.at(target).filter(is_own), control_flow.destination(target).0) {
                    (Some(cold_part), _) => parts.push(cold_part),
                    (_, Called::Function(function)) => _ = steps.functions.insert(function.start),
                    _ => steps.is_open = true,
                }
            }
        }
        steps
    }
}
