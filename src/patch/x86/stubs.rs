//! Writes the stubs: one for each region, and one for each call or tail call that is counted where
//! it stands.

use std::ops::Range;

use iced_x86::{ConditionCode, Decoder, Instruction};
use rustc_hash::FxHashMap;

use super::JUMP;
use super::reading::ends_flow;
use super::regions::{JUMP_BYTES, Layout, Region};
use super::routines::table_routine;
use super::sequences::OpenJump;
use crate::elf::Relocation;
use crate::patch::branch::{Branch, Destination, Kind};
use crate::patch::code::{Code, Edit, Form};
use crate::patch::counters::Counters;
use crate::patch::survey::Survey;
use crate::patch::{Site, Written};

/// Up to this size, a callee's displaced instructions are copied into each caller's stub, which
/// saves a jump.
const LONGEST_COPY: u64 = 16;

/// Where a branch is led.
enum Route {
    /// To an instruction that has moved.
    Moved(u64),
    Counted {
        callee: usize,
    },
    /// Through a slot, directly or by way of the PLT stub at `stub`. `callee` is what the slot holds
    /// unless something interposes.
    Slot {
        relocation: Relocation,
        callee: Option<usize>,
        stub: Option<u64>,
    },
    Recorded,
}

struct Writer<'s, 'a> {
    survey: &'s Survey<'s, 'a>,
    layouts: &'s [Layout],
    code: Code,
    /// The offset of the table routine's way in for jumps.
    routine: u32,
    counters: Counters,
    sites: Vec<Site>,
    /// The addresses that a slot can hold until it is bound.
    plt: Range<u64>,
    /// By function: the bytes at its entry, if they can be copied as they are.
    copies: Vec<Option<&'a [u8]>>,
    /// By its address, where each moved instruction is now.
    labels: FxHashMap<u64, u32>,
    /// Displacements in the stubs, and edits, that lead to those.
    forward: Vec<(u32, u64)>,
    redirected: Vec<(u64, u64)>,
}

pub fn write(survey: &Survey, layouts: &[Layout], counters: Counters) -> Written {
    let (mut code, file) = (Code::default(), &survey.binary.file);
    let (table, routine) = table_routine().expect("it is valid code");
    code.put(&table);
    let mut writer = Writer {
        survey,
        layouts,
        routine,
        code,
        counters,
        sites: Vec::new(),
        plt: file.section(".plt").map_or(file.code_range(), |plt| plt.addresses()),
        copies: layouts.iter().map(|layout| copyable(survey, layout.entry.as_ref()?)).collect(),
        labels: FxHashMap::default(),
        forward: Vec::new(),
        redirected: Vec::new(),
    };
    (0..layouts.len()).for_each(|function| writer.write_function(function));
    let Writer { mut code, labels, forward, redirected, sites, counters, .. } = writer;
    for (position, address) in forward {
        code.aim(position, labels[&address]);
    }
    let edit = |(end, to)| Edit { end, form: Form::Displacement, stub: labels[&to] };
    code.edits.extend(redirected.into_iter().map(edit));
    code.edits.sort_by_key(|edit| edit.end);
    Written { code, sites, counters }
}

fn copyable<'a>(survey: &Survey<'_, 'a>, Region { moved, .. }: &Region) -> Option<&'a [u8]> {
    let is_plain = |at: Instruction| Branch::of(&at).is_none() && !at.is_ip_rel_memory_operand();
    (moved.end - moved.start <= LONGEST_COPY && survey.decode(moved.clone()).all(is_plain))
        .then(|| survey.binary.file.bytes_in(moved.clone()))
}

impl Writer<'_, '_> {
    fn write_function(&mut self, function: usize) {
        let layout = &self.layouts[function];
        if let Some(entry) = &layout.entry {
            self.lead_here(entry);
            let counting =
                self.code.count_entry(self.counters.block(function), layout.are_flags_live);
            self.relocate(function, entry.moved.clone());
            self.code.count_other_callers(counting);
        }
        for region in &layout.others {
            self.lead_here(region);
            self.relocate(function, region.moved.clone());
        }
        for branch in &self.survey.branches[self.survey.functions[function].branches.clone()] {
            if branch.is_long && !layout.moves(branch.start()) {
                self.redirect(function, branch);
            }
        }
    }

    fn lead_here(&mut self, region: &Region) {
        let (stub, start) = (self.code.here(), region.moved.start);
        let end = region.hop.unwrap_or(start) + JUMP_BYTES;
        self.code.edits.push(Edit { end, form: Form::Jump, stub });
        if let Some(hop) = region.hop {
            let form = Form::Hop(hop.wrapping_sub(start + 2) as i8);
            self.code.edits.push(Edit { end: start + 2, form, stub });
        }
    }

    /// For a branch that stays where it is.
    fn redirect(&mut self, function: usize, branch: &Branch) {
        let form = match (branch.to, branch.kind) {
            (Destination::Slot(_), Kind::Call) => Form::PaddedCall,
            (Destination::Slot(_), _) => Form::PaddedJump,
            _ => Form::Displacement,
        };
        match self.route(function, branch) {
            Some(Route::Moved(to)) => self.redirected.push((branch.end, to)),
            Some(route) => {
                self.code.edits.push(Edit { end: branch.end, form, stub: self.code.here() });
                self.follow(route, branch);
            }
            None => {}
        }
    }

    /// `None` leaves it as it is.
    fn route(&self, function: usize, branch: &Branch) -> Option<Route> {
        let (survey, is_call) = (self.survey, branch.kind == Kind::Call);
        let is_open = self.layouts[function].open_jumps.contains(&branch.end);
        let through = |relocation: Relocation, stub: Option<u64>| {
            let callee = relocation.target.and_then(|target| survey.callee_at(target, branch.kind));
            let callee = callee.filter(|&at| stub.is_some() || !self.layouts[at].are_flags_live);
            (callee.is_some() || !is_call).then_some(Route::Slot { relocation, callee, stub })
        };
        match branch.to {
            Destination::Direct(to) => {
                let whole = survey.functions[function].owner.unwrap_or(function);
                let entry = self.layouts[whole].entry.as_ref().map(|entry| &entry.moved);
                let start = survey.functions[whole].range.start;
                match entry {
                    Some(moved) if !is_call && (start..moved.end).contains(&to) => {
                        Some(Route::Moved(to.max(moved.start)))
                    }
                    _ if !is_call && to == start => None,
                    _ => match survey.callee_at(to, branch.kind) {
                        Some(callee) => Some(Route::Counted { callee }),
                        None => through(*survey.plt.get(&to)?, Some(to)),
                    },
                }
            }
            Destination::Slot(slot) if is_call || is_open => {
                through(*survey.slots.get(&slot)?, None)
            }
            _ => is_open.then_some(Route::Recorded),
        }
    }

    /// Writes code that goes where `branch` did, once any return address has been pushed.
    fn follow(&mut self, route: Route, branch: &Branch) {
        match route {
            Route::Moved(to) => {
                let position = self.code.stand_for(to, 1).put(&[JUMP]).reach_later();
                self.forward.push((position, to));
            }
            Route::Counted { callee } => {
                let counter = self.add_site(branch, Some(callee), 0);
                self.code.increment(counter, self.layouts[callee].are_flags_live);
                self.enter(callee);
            }
            Route::Slot { relocation, callee, stub } => {
                self.go_through(relocation, callee, stub, branch)
            }
            Route::Recorded => {
                let counter = self.add_site(branch, None, 0);
                let jump = OpenJump { end: branch.end, counter, plt: None, routine: self.routine };
                let bytes = self.survey.binary.file.bytes_in(branch.start()..branch.end);
                self.code.follow_jump(
                    jump,
                    |code| load_operand(code, bytes),
                    |code| {
                        code.put(bytes);
                    },
                );
            }
        }
    }

    fn go_through(
        &mut self,
        slot: Relocation,
        callee: Option<usize>,
        stub: Option<u64>,
        branch: &Branch,
    ) {
        let counter = self.add_site(branch, callee, slot.symbol as u32);
        if let Some(callee) = callee {
            let expected = self.survey.functions[callee].range.start;
            let other = self.code.check_slot(slot.slot, expected, stub.is_none());
            self.code.increment(counter, false);
            self.enter(callee);
            self.code.aim_here(other);
        }
        let go_on = |code: &mut Code| {
            match stub {
                Some(stub) => code.put(&[JUMP]).reach_object(stub, 0),
                None => code.put(&[0xff, 0x25]).reach_object(slot.slot, 0), // jmp [rip+n]
            };
        };
        if branch.kind == Kind::Call {
            return go_on(&mut self.code);
        }
        let plt = stub.map(|_| self.plt.clone());
        let load_target = |code: &mut Code| {
            code.put(&[0x48, 0x8b, 0x05]).reach_object(slot.slot, 0); // mov rax, [rip+n]
        };
        self.code.follow_jump(
            OpenJump { end: branch.end, counter, plt, routine: self.routine },
            load_target,
            go_on,
        );
    }

    fn add_site(&mut self, branch: &Branch, callee: Option<usize>, symbol: u32) -> u32 {
        let callee = callee.map(|callee| self.survey.functions[callee].range.start);
        let is_through_plt =
            branch.direct_target().is_some_and(|to| self.survey.plt.contains_key(&to));
        let (end, is_jump) = (branch.end, branch.kind != Kind::Call);
        self.sites.push(Site { end, is_jump, callee, is_through_plt, symbol });
        self.counters.add_site()
    }

    /// Goes into a function without passing the counting at its entry.
    fn enter(&mut self, callee: usize) {
        let start = self.survey.functions[callee].range.start;
        match (&self.layouts[callee].entry, self.copies[callee]) {
            (Some(Region { moved, .. }), Some(bytes)) => {
                self.code.stand_for(moved.start, bytes.len() as u64).put(bytes);
                self.go_back(moved.end);
            }
            (Some(Region { moved, .. }), None) => {
                let position = self.code.put(&[JUMP]).reach_later();
                self.forward.push((position, moved.start));
            }
            (None, _) => self.go_back(start),
        }
    }

    fn go_back(&mut self, address: u64) {
        self.code.stand_for(address, 1).put(&[JUMP]).reach_object(address, 0);
    }

    fn relocate(&mut self, function: usize, moved: Range<u64>) {
        let mut goes_on = true;
        for at in self.survey.decode(moved.clone()) {
            self.labels.insert(at.ip(), self.code.here());
            let branch = Branch::of(&at);
            goes_on = !ends_flow(&at) && branch.is_none_or(|branch| branch.kind != Kind::Call);
            match branch {
                Some(branch) => self.relocate_branch(function, &at, &branch),
                None => self.copy(&at, false),
            }
        }
        if goes_on {
            self.go_back(moved.end);
        }
    }

    fn relocate_branch(&mut self, function: usize, at: &Instruction, branch: &Branch) {
        let route = self.route(function, branch);
        if branch.kind == Kind::Conditional {
            let condition = at.condition_code() as u8 - ConditionCode::o as u8;
            let opcode = |condition: u8| [0x0f, 0x80 | condition];
            self.code.stand_for(at.ip(), 1);
            match route {
                None => {
                    self.code.put(&opcode(condition)).reach_object(at.near_branch_target(), 0);
                }
                Some(Route::Moved(to)) => {
                    self.forward.push((self.code.put(&opcode(condition)).reach_later(), to))
                }
                Some(route) => {
                    let not_taken = self.code.put(&opcode(condition ^ 1)).reach_later();
                    self.follow(route, branch);
                    self.code.aim_here(not_taken);
                }
            }
            return;
        }
        let is_call = branch.kind == Kind::Call;
        if is_call {
            self.code.push_return_address(at.ip(), at.next_ip());
        }
        match (route, branch.direct_target()) {
            (Some(route), _) => self.follow(route, branch),
            (None, Some(target)) => self.go_back(target),
            (None, None) => self.copy(at, is_call),
        }
    }

    /// An indirect call can be copied `as_jump`.
    fn copy(&mut self, at: &Instruction, as_jump: bool) {
        let mut bytes = self.survey.binary.file.bytes_in(at.ip()..at.next_ip()).to_vec();
        if !as_jump {
            self.code.stand_for(at.ip(), bytes.len() as u64);
        } else if let Some(opcode) = bytes.iter().position(|&byte| byte == 0xff) {
            bytes[opcode + 1] ^= (2 ^ 4) << 3;
        }
        if !at.is_ip_rel_memory_operand() {
            self.code.put(&bytes);
            return;
        }
        let mut decoder = Decoder::new(64, &bytes, 0);
        let decoded = decoder.decode();
        let (before, rest) =
            bytes.split_at(decoder.get_constant_offsets(&decoded).displacement_offset());
        let after = &rest[4..];
        self.code.put(before).reach_object(at.ip_rel_memory_address(), after.len()).put(after);
    }
}

/// Makes `mov rax, OPERAND` of the bytes of `jmp OPERAND`.
fn load_operand(code: &mut Code, jump: &[u8]) {
    let opcode = jump.iter().position(|&byte| byte == 0xff).expect("an indirect jump has it");
    let extension = jump[..opcode].last().filter(|&&byte| byte >> 4 == 4).map_or(0, |rex| rex & 3);
    code.put(&[0x48 | extension, 0x8b, jump[opcode + 1] & !0x38]).put(&jump[opcode + 2..]);
}
