//! Writes the stubs: one for each entry, and one for each branch that is led elsewhere.

use super::encoding::*;
use super::entries::Entry;
use super::reading::{branch_of, follows_epilogue, is_switch, jump_register, word_at};
use super::routines::{Routines, SAVED_X17};
use crate::elf::{Addressing, Relocation, aarch64_addressing};
use crate::patch::branch::{Branch, Destination, Kind};
use crate::patch::code::{Code, Edit, Form};
use crate::patch::counters::Counters;
use crate::patch::survey::Survey;
use crate::patch::{Site, Written};

/// Where a branch is led.
#[derive(Clone, Copy)]
enum Route {
    /// Back to the start of this function, which is no call.
    Loop {
        function: usize,
        passes_mark: bool,
    },
    Counted {
        callee: usize,
    },
    /// The callee's entry will see the return address. The jump is recorded with that, so that the
    /// call can be rebooked.
    ThroughPlt(Relocation),
    ThroughRegister(Register),
    /// It may be a tail call, and is left as it is.
    Unseen,
}

struct Writer<'s, 'a> {
    survey: &'s Survey<'s, 'a>,
    entries: &'s [Option<Entry>],
    routines: Routines,
    code: Code,
    counters: Counters,
    sites: Vec<Site>,
    hides_jumps: Vec<bool>,
    /// By function: where the instruction from its entry is now.
    labels: Vec<u32>,
    /// The branches that lead to those.
    forward: Vec<(u32, usize)>,
}

/// Also returns, by function, whether some of its tail calls are not seen.
pub fn write(
    survey: &Survey,
    entries: &[Option<Entry>],
    counters: Counters,
) -> (Written, Vec<bool>) {
    let mut code = Code::default();
    let mut writer = Writer {
        survey,
        entries,
        routines: Routines::write(&mut code),
        code,
        counters,
        sites: Vec::new(),
        hides_jumps: vec![false; entries.len()],
        labels: vec![0; entries.len()],
        forward: Vec::new(),
    };
    (0..entries.len()).for_each(|function| writer.write_function(function));
    let Writer { mut code, counters, sites, hides_jumps, labels, forward, .. } = writer;
    for (position, function) in forward {
        code.aim_word(position, labels[function]);
    }
    (Written { code, sites, counters }, hides_jumps)
}

impl Writer<'_, '_> {
    fn write_function(&mut self, function: usize) {
        let (survey, entry) = (self.survey, self.entries[function]);
        if let Some(Entry { address, word, .. }) = entry {
            self.lead_here(address, B);
            let (block, routine) = (self.counters.block(function), self.routines.record_call);
            self.code.in_frame(|code| call(code, routine, block));
            self.labels[function] = self.code.here();
            match branch_of(word, address) {
                Some(branch) => self.relocate_branch(self.route(function, &branch), &branch, word),
                None => self.relocate(address, word),
            }
        }
        for branch in &survey.branches[survey.functions[function].branches.clone()] {
            match (self.route(function, branch), word_at(&survey.binary.file, branch.start())) {
                (Some(Route::Unseen), _) => self.hides_jumps[function] = true,
                (Some(route), Some(word))
                    if entry.is_none_or(|at| at.address != branch.start()) =>
                {
                    self.lead_here(branch.start(), if branch.kind == Kind::Call { BL } else { B });
                    self.relocate_branch(Some(route), branch, word);
                }
                _ => {}
            }
        }
    }

    fn lead_here(&mut self, address: u64, opcode: u32) {
        let edit = Edit { end: address + 4, form: Form::Word(opcode), stub: self.code.here() };
        self.code.edits.push(edit);
    }

    /// `None` leaves it as it is.
    fn route(&self, function: usize, branch: &Branch) -> Option<Route> {
        let (survey, is_call) = (self.survey, branch.kind == Kind::Call);
        let Destination::Direct(to) = branch.to else {
            return self.route_computed(function, branch.start());
        };
        let whole = survey.functions[function].owner.unwrap_or(function);
        let (start, entry) = (survey.functions[whole].range.start, self.entries[whole]);
        if !is_call && (to == start || entry.is_some_and(|entry| entry.address == to)) {
            return entry.map(|_| Route::Loop { function: whole, passes_mark: to == start });
        }
        match survey.callee_at(to, branch.kind) {
            Some(callee) => Some(Route::Counted { callee }),
            None if is_call => None,
            None => Some(Route::ThroughPlt(*survey.plt.get(&to)?)),
        }
    }

    fn route_computed(&self, function: usize, address: u64) -> Option<Route> {
        let (file, start) = (&self.survey.binary.file, self.survey.functions[function].range.start);
        let Some(register) = jump_register(word_at(file, address)?) else {
            return Some(Route::Unseen);
        };
        match self.survey.is_frameless_at(address) {
            _ if is_switch(file, start, address, register) => None,
            Some(false) if !follows_epilogue(file, start, address) => None,
            Some(_) => Some(Route::ThroughRegister(register)),
            None => Some(Route::Unseen),
        }
    }

    fn relocate(&mut self, address: u64, word: u32) {
        let (code, register) = (self.code.stand_for(address, 4), Register(word & 31));
        match aarch64_addressing(word, address) {
            Some(Addressing::Page(page)) => code.page_of_object(register, page),
            Some(Addressing::Whole(whole)) if register != ZERO => {
                code.page_of_object(register, whole).stand_for(address, 4);
                code.number(add_number(register, register, whole as u32 & 0xfff))
            }
            _ => code.number(word),
        };
        code.branch_to_object(address + 4);
    }

    /// A call has set the link register already.
    fn relocate_branch(&mut self, route: Option<Route>, branch: &Branch, word: u32) {
        let address = branch.start();
        if let (Kind::Conditional, Some(target)) = (branch.kind, branch.direct_target()) {
            let without_distance = shifted(word, address.wrapping_sub(target) as i64);
            let taken = self.code.stand_for(address, 4).word_to_later(without_distance);
            self.code.branch_to_object(branch.end);
            self.code.aim_word_here(taken);
        }
        match route {
            Some(Route::Loop { function, passes_mark }) => {
                return self.enter(function, passes_mark);
            }
            Some(Route::Counted { callee }) => {
                let start = self.survey.functions[callee].range.start;
                let counter = self.add_site(branch, Some(start), None);
                self.code.in_frame(|code| call(code, self.routines.increment, counter));
                return self.enter(callee, true);
            }
            Some(Route::ThroughPlt(relocation)) => {
                let (counter, slot) =
                    (self.add_site(branch, None, Some(relocation)), relocation.slot);
                self.record_jump(counter, |code| {
                    code.page_of_object(X17, slot).number(load(X17, X17, slot as u32 & 0xfff));
                });
            }
            Some(Route::ThroughRegister(register)) => {
                let counter = self.add_site(branch, None, None);
                self.record_jump(counter, |code| {
                    code.number(copy(X17, register));
                });
            }
            Some(Route::Unseen) | None => {}
        }
        match branch.direct_target() {
            Some(target) => self.code.branch_to_object(target),
            None => {
                self.code.stand_for(address, 4).number(word);
            }
        }
    }

    fn record_jump(&mut self, counter: u32, load_target: impl FnOnce(&mut Code)) {
        self.code.in_frame(|code| {
            load_target(code.number(store(X17, SP, SAVED_X17)));
            call(code, self.routines.record_jump, counter);
        });
    }

    fn add_site(&mut self, branch: &Branch, callee: Option<u64>, slot: Option<Relocation>) -> u32 {
        self.sites.push(Site {
            end: branch.end,
            is_jump: branch.kind != Kind::Call,
            callee,
            is_through_plt: slot.is_some(),
            symbol: slot.map_or(0, |slot| slot.symbol as u32),
        });
        self.counters.add_site()
    }

    /// Goes into a function without passing the counting at its entry.
    fn enter(&mut self, function: usize, passes_mark: bool) {
        let start = self.survey.functions[function].range.start;
        let Some(entry) = self.entries[function] else { return self.code.branch_to_object(start) };
        // It may sign the return address.
        if let Some(mark) = entry.mark.filter(|_| passes_mark) {
            self.code.stand_for(start, 4).number(mark);
        }
        let position = self.code.stand_for(entry.address, 4).word_to_later(B);
        self.forward.push((position, function));
    }
}

fn call(code: &mut Code, routine: u32, counter: u32) {
    code.words(&set_32(X16, counter)).word_to_stub(BL, routine);
}
