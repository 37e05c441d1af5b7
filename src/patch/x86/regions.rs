//! Chooses the instructions that make way for a jump, and run in a stub instead. That is needed at
//! each entry, around each branch that must be redirected and is too short for that, and at each return
//! that gets a timing probe.

use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::assembling::{JUMP_BYTES, SHORT_JUMP_BYTES};
use super::copies::{self, Detours, Entrances};
use super::decode::{ends_flow, is_call, is_padding, is_return, is_switch};
use super::flags;
use super::interpreter::can_interpret;
use super::padding::Padding;
use crate::elf::Target;
use crate::elf::{Binary, ElfFile};
use crate::model::Skip;
use crate::patch::backend::{Options, Outcome};
use crate::patch::branch::{Branch, Kind};
use crate::patch::routing::IndirectJump;
use crate::patch::survey::{Function, NEAR_ENTRY, Role, Survey};

pub const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// A loop at an entry moves whole up to this size, so that it runs no slower.
const LONGEST_MOVED_LOOP: u64 = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    pub moved: Range<u64>,
    /// Where the long jump is, if the region has room only for a short one.
    pub trampoline: Option<u64>,
}

#[derive(Default)]
pub struct Layout {
    /// This is `None` for a function that is left alone, and for a fragment.
    pub entry: Option<Region>,
    pub others: Vec<Region>,
    pub outcome: Outcome,
    pub are_flags_live: bool,
    /// The jumps through a register or a slot that may be tail calls, by their ends.
    pub indirect_tail_calls: Vec<u64>,
    /// A function that runs as a copy has these in place of regions.
    pub detours: Option<Detours>,
    pub timer: Option<u32>,
}

impl Layout {
    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.entry.iter().chain(&self.others)
    }

    pub fn moves(&self, address: u64) -> bool {
        self.regions().any(|region| region.moved.contains(&address))
    }
}

/// Returns a layout for each function.
pub fn choose<'e>(
    survey: &Survey,
    entrances: &dyn Fn() -> &'e Entrances,
    options: Options,
) -> Vec<Layout> {
    // A call that has moved pushes its return address by hand, so a shadow stack would lack it. libc
    // turns those on after we have changed the code, but only where all objects are marked for them.
    let moves_calls =
        !(options.has_shadow_stacks && is_marked_for_shadow_stacks(&survey.binary.file));
    let probed = options.timing.map(|timing| survey.probed_functions(timing)).unwrap_or_default();
    let mut padding = Padding::between_functions(survey);
    let choose = |function| {
        let (has_timing_probes, timer) = (probed.contains_key(&function), probed.get(&function));
        if !has_timing_probes && !options.counts_calls {
            return Layout::default();
        }
        let in_place = |padding: &mut Padding| {
            Chooser::new(survey, function, moves_calls, has_timing_probes, padding).choose()
        };
        // A copy has room for any probe, but each call that it makes takes two more jumps.
        let wants_copy =
            options.counts_instructions || has_timing_probes && !in_place(&mut padding.clone()).1;
        let copy = wants_copy
            .then(|| copies::lay_out(survey, entrances(), function, moves_calls, &mut padding));
        let layout = match copy {
            Some(Ok(layout)) => layout,
            uncopied => {
                let (mut layout, has_all) = in_place(&mut padding);
                layout.outcome.has_untimed_exits = has_timing_probes && !has_all;
                layout.outcome.uncopied = uncopied.and_then(Result::err);
                layout
            }
        };
        Layout {
            outcome: Outcome { has_timing_probes, ..layout.outcome },
            timer: timer.copied().flatten(),
            ..layout
        }
    };
    (0..survey.functions.len()).map(choose).collect()
}

fn is_marked_for_shadow_stacks(file: &ElfFile) -> bool {
    const X86_FEATURE_1_AND: [u8; 8] = [2, 0, 0, 0xc0, 4, 0, 0, 0];
    const SHSTK: u8 = 2;
    // Without section headers nothing shows that it is not.
    let Some(notes) = file.section(".note.gnu.property") else {
        return file.section(".text").is_none();
    };
    let properties = file.bytes_in(notes.addresses()).as_chunks::<8>().0;
    properties.windows(2).any(|pair| pair[0] == X86_FEATURE_1_AND && pair[1][0] & SHSTK != 0)
}

/// Returns where a jump fits into a function that only returns.
pub fn room_in_empty_function(binary: &Binary, entry: u64) -> Option<u64> {
    let (code, start) = (binary.machine_code()?, after_landing_pad(binary, entry));
    let mut next = code.x86_at(start).filter(|at| at.code() == Code::Retnq)?.next_ip();
    while next < start + JUMP_BYTES {
        next = code.x86_at(next).filter(is_padding)?.next_ip();
    }
    Some(start)
}

/// With IBT, a call through a pointer must land on `endbr64`.
fn after_landing_pad(binary: &Binary, entry: u64) -> u64 {
    entry + if binary.file.bytes_in(entry..entry + 4) == ENDBR64 { 4 } else { 0 }
}

struct Chooser<'s, 'a> {
    survey: &'s Survey<'s, 'a>,
    index: usize,
    function: &'s Function,
    moves_calls: bool,
    has_timing_probes: bool,
    padding: &'s mut Padding,
    layout: Layout,
    /// The start of the function, or all of it if any of its branches needs care.
    code: Vec<Instruction>,
    /// The targets within the function, sorted, each with the index of its branch in `code`.
    local: Vec<(u64, usize)>,
}

impl<'s, 'a> Chooser<'s, 'a> {
    fn new(
        survey: &'s Survey<'s, 'a>,
        index: usize,
        moves_calls: bool,
        has_timing_probes: bool,
        padding: &'s mut Padding,
    ) -> Self {
        let function = &survey.functions[index];
        let Range { start, end } = function.range;
        let branches = &survey.branches[function.branches.clone()];
        let is_simple = !has_timing_probes
            && branches.iter().all(|branch| match branch.to {
                Target::Direct(to) => {
                    branch.is_long && !function.range.contains(&to) || branch.kind == Kind::Call
                }
                _ => branch.kind == Kind::Call,
            });
        let decoded = survey.decode(start..end);
        let code: Vec<_> =
            decoded.take_while(|at| !is_simple || at.ip() < start + NEAR_ENTRY).collect();
        let jumps =
            code.iter().zip(0..).filter(|(at, _)| !is_call(at) || at.near_branch_target() != start);
        let targets =
            jumps.filter_map(|(at, index)| Some((Branch::of(at)?.direct_target()?, index)));
        let mut local: Vec<_> = targets.filter(|(to, _)| function.range.contains(to)).collect();
        local.sort_unstable();
        Self {
            survey,
            index,
            function,
            moves_calls,
            has_timing_probes,
            padding,
            layout: Layout::default(),
            code,
            local,
        }
    }

    /// Also returns whether all timing probes have found room, at no risk to the timing.
    fn choose(mut self) -> (Layout, bool) {
        self.layout.are_flags_live = flags::are_live_at(self.survey, self.function.range.start);
        if self.function.role == Role::Unsafe(Skip::Undecodable) {
            return (self.layout, false);
        }
        if !self.function.computes_labels {
            self.find_padding();
        }
        if self.function.role == Role::Callable
            && let Err(reason) = self.choose_entry()
        {
            (self.layout.outcome.skip, self.layout.entry) = (Some(reason), None);
            self.layout.others.clear();
        }
        self.layout.outcome.entry = self.layout.entry.as_ref().map(|entry| entry.moved.start);
        for index in 0..self.code.len() {
            let jump = Branch::of(&self.code[index]).filter(|branch| branch.kind != Kind::Call);
            if jump.is_some_and(|jump| !self.prepare_jump(index, &jump)) {
                self.layout.outcome.has_uncounted_tail_calls = true;
            }
        }
        let has_all_probes = self.has_timing_probes && self.make_room_at_returns();
        (self.layout, has_all_probes)
    }

    fn make_room_at_returns(&mut self) -> bool {
        let returns = Vec::from_iter((0..self.code.len()).filter(|&at| is_return(&self.code[at])));
        let misses = returns.into_iter().filter(|&index| !self.make_room(index)).count();
        let is_interpretable = |Region { moved, .. }: &Region| {
            self.survey.decode(moved.clone()).skip(1).all(|at| can_interpret(&at))
        };
        let Outcome { skip, has_uncounted_tail_calls, .. } = self.layout.outcome;
        misses == 0
            && skip.is_none()
            && !has_uncounted_tail_calls
            && self.layout.regions().all(is_interpretable)
    }

    /// Compilers align the targets of branches too.
    fn find_padding(&mut self) {
        for index in (1..self.code.len()).filter(|&index| ends_flow(&self.code[index - 1])) {
            let is_dead =
                |at: &&Instruction| is_padding(at) && !self.is_target(at.ip()..at.next_ip());
            if let Some(last) = self.code[index..].iter().take_while(is_dead).last()
                && !is_padding(&self.code[index - 1])
            {
                self.padding.add(self.code[index].ip()..last.next_ip());
            }
        }
    }

    fn branches_into(&self, range: Range<u64>) -> impl Iterator<Item = usize> {
        let first = self.local.partition_point(|&(to, _)| to < range.start);
        self.local[first..]
            .iter()
            .take_while(move |(to, _)| *to < range.end)
            .map(|&(_, index)| index)
    }

    fn is_target(&self, range: Range<u64>) -> bool {
        self.survey.has_target_in(range.clone()) || self.branches_into(range).next().is_some()
    }

    /// Makes room to redirect the jump at `index`, if it is a tail call. Returns false if it may be
    /// one and cannot be counted.
    fn prepare_jump(&mut self, index: usize, jump: &Branch) -> bool {
        if let Some(target) = jump.direct_target() {
            // A fragment's jump back to its function's entry must be redirected too.
            let entry = |function: usize| Some(0..self.survey.functions[function].range.start + 1);
            let needs_stub = !self.function.range.contains(&target)
                && self.survey.route(self.index, jump, entry).is_some();
            return !needs_stub || jump.is_long || self.make_room(index);
        }
        match self.survey.classify_jump(
            jump.start(),
            is_switch(&self.survey.binary.file, &self.code[..=index], &self.function.range),
            || false,
        ) {
            IndirectJump::Local => true,
            IndirectJump::Unknown => false,
            IndirectJump::TailCall => {
                let is_ready =
                    can_record(&self.code[index]) && (jump.is_long || self.make_room(index));
                self.layout.indirect_tail_calls.extend(is_ready.then_some(jump.end));
                is_ready
            }
        }
    }

    fn choose_entry(&mut self) -> Result<(), Skip> {
        let start = after_landing_pad(self.survey.binary, self.function.range.start);
        let first = self.code.iter().position(|at| at.ip() == start).ok_or(Skip::TooShort)?;
        let mut choices = [(JUMP_BYTES, false), (SHORT_JUMP_BYTES, true)]
            .map(|(bytes, is_short)| (self.shortest_from(first, bytes), is_short));
        let mut reason = choices[0].0.clone().err();
        choices.sort_by_key(|(run, _)| !run.as_ref().is_ok_and(|run| self.is_easy_to_leave(run)));
        for (run, is_short) in choices {
            match run.and_then(|run| self.enter_by(run, is_short)) {
                Ok(()) => return Ok(()),
                Err(why) if !is_short => reason = Some(why),
                Err(_) => {}
            }
        }
        Err(reason.unwrap_or(Skip::TooShort))
    }

    /// Whether soprof can interpret its way out of the stub for `run` when a signal arrives there.
    /// Where it cannot, it must put the original code back, which costs the count.
    fn is_easy_to_leave(&self, run: &Range<usize>) -> bool {
        let moved = self.addresses(run);
        self.code[run.start + 1..run.end].iter().all(can_interpret)
            && !self.is_target(moved.start + 1..moved.end)
    }

    /// Whether control may enter `run` after its start in a way that the survey cannot see.
    fn may_hide_target(&self, run: &Range<usize>) -> bool {
        // No label or landing pad lies within a prologue.
        let builds_frame = |at: &Instruction| {
            at.mnemonic() == Mnemonic::Push
                || at.mnemonic() == Mnemonic::Sub && at.op0_register() == Register::RSP
                || at.op0_register() == Register::RBP && at.op1_register() == Register::RSP
        };
        let start = self.function.range.start;
        let has_landing_pads = || {
            self.code[run.start].ip() > start + 4
                && self
                    .survey
                    .binary
                    .unwind()
                    .entry_at(start)
                    .is_some_and(|entry| entry.lsda().is_some())
        };
        run.len() > 1
            && (self.function.computes_labels || has_landing_pads())
            && !self.code[run.end - 1..].iter().take(4).any(builds_frame)
    }

    /// The fewest instructions that make room for this many `bytes`, with any padding after them.
    fn shortest_from(&self, first: usize, bytes: u64) -> Result<Range<usize>, Skip> {
        let end = self.code[first].ip() + bytes;
        for (index, at) in self.code.iter().enumerate().skip(first) {
            if !can_move(at) || is_call(at) && !self.moves_calls {
                return Err(Skip::Unmovable);
            } else if at.next_ip() >= end || ends_flow(at) && self.padding.has(at.next_ip()..end) {
                return Ok(first..index + 1);
            } else if ends_flow(at) || is_call(at) {
                // What follows is entered by a return or by an exception, which we cannot redirect.
                break;
            }
        }
        Err(Skip::TooShort)
    }

    fn addresses(&self, run: &Range<usize>) -> Range<u64> {
        self.code[run.start].ip()..self.code[run.end - 1].next_ip()
    }

    /// A branch to the entry is a loop and no call, so it must bypass the counting too.
    fn enter_by(&mut self, run: Range<usize>, is_short: bool) -> Result<(), Skip> {
        let run = self.with_its_loops(run.clone()).unwrap_or(run);
        let moved = self.addresses(&run);
        let entering: Vec<_> = self.branches_into(self.function.range.start..moved.end).collect();
        let lands_well = |&index: &usize| {
            let to = self.code[index].near_branch_target();
            !is_call(&self.code[index]) && self.code[..run.end].iter().any(|at| at.ip() == to)
        };
        if self.survey.has_target_in(moved.start + 1..moved.end)
            || self.may_hide_target(&run)
            || !entering.iter().all(lands_well)
        {
            return Err(Skip::JumpedInto);
        }
        self.layout.others.clear();
        self.layout.entry = Some(self.claim(moved, is_short).ok_or(Skip::TooShort)?);
        let is_redirected = |index: usize| self.code[index].len() >= 5 || self.make_room(index);
        entering.into_iter().all(is_redirected).then_some(()).ok_or(Skip::JumpedInto)
    }

    /// Grows `run` until it holds every branch into it.
    fn with_its_loops(&self, mut run: Range<usize>) -> Option<Range<usize>> {
        let start = self.function.range.start;
        while let Some(last) = self.branches_into(start..self.addresses(&run).end).max()
            && last >= run.end
        {
            let added = &self.code[run.end - 1..=last];
            let is_plain = |at: &Instruction| can_move(at) && !is_call(at) && !ends_flow(at);
            let (end, before) = added.split_last()?;
            let is_near = end.next_ip() - start <= LONGEST_MOVED_LOOP;
            run.end = (is_near
                && before.iter().all(is_plain)
                && can_move(end)
                && added.iter().all(can_interpret))
            .then_some(last + 1)?;
        }
        let moved = self.addresses(&run);
        (!self.survey.has_target_in(moved.start + 1..moved.end)).then_some(run)
    }

    /// Returns whether the instruction at `index` is now in a region.
    fn make_room(&mut self, index: usize) -> bool {
        if self.layout.moves(self.code[index].ip()) {
            return true;
        }
        let is_free = |run: &Range<usize>| {
            let moved = self.addresses(run);
            run.contains(&index)
                && self.code[run.start].code() != Code::Endbr64
                && !self.code[run.clone()]
                    .iter()
                    .any(|at| self.layout.moves(at.ip()) || is_call(at))
                && !self.is_target(moved.start + 1..moved.end)
                && !self.may_hide_target(run)
        };
        let starts = (index.saturating_sub(4)..=index).rev();
        let long =
            starts.filter_map(|first| Some((self.shortest_from(first, JUMP_BYTES).ok()?, false)));
        let short = self.shortest_from(index, SHORT_JUMP_BYTES).ok().map(|run| (run, true));
        let mut choices: Vec<_> = long.chain(short).filter(|(run, _)| is_free(run)).collect();
        choices.sort_by_key(|(run, _)| !self.is_easy_to_leave(run));
        let region = choices
            .into_iter()
            .find_map(|(run, is_short)| self.claim(self.addresses(&run), is_short));
        region.map(|region| self.layout.others.push(region)).is_some()
    }

    fn claim(&mut self, moved: Range<u64>, is_short: bool) -> Option<Region> {
        let end = moved.start + if is_short { SHORT_JUMP_BYTES } else { JUMP_BYTES };
        self.padding.take(moved.end..end);
        let trampoline = if is_short { Some(self.padding.take_near(end)?) } else { None };
        Some(Region { moved, trampoline })
    }
}

/// Whether a stub can read the target of `jump` from within its frame.
pub fn can_record(jump: &Instruction) -> bool {
    let has_prefix = jump.has_segment_prefix() || jump.has_repne_prefix();
    jump.code() == Code::Jmp_rm64
        && !has_prefix
        && ![jump.memory_base(), jump.op0_register()].contains(&Register::RSP)
}

/// Whether a stub can do what `at` does.
fn can_move(at: &Instruction) -> bool {
    match at.flow_control() {
        FlowControl::Next => {
            !matches!(at.mnemonic(), Mnemonic::Endbr64) && at.memory_base() != Register::EIP
        }
        FlowControl::Return | FlowControl::Exception => !at.is_invalid(),
        FlowControl::UnconditionalBranch => at.is_jmp_short_or_near(),
        FlowControl::ConditionalBranch => at.is_jcc_short_or_near(),
        FlowControl::IndirectBranch => at.is_jmp_near_indirect(),
        FlowControl::Call => at.is_call_near(),
        // The stub pushes the return address first, so reading the target must not be able to fault.
        FlowControl::IndirectCall => {
            at.is_call_near_indirect()
                && (at.op0_kind() == OpKind::Register || at.is_ip_rel_memory_operand())
        }
        _ => false,
    }
}
