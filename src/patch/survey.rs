//! Reads all of an object's code once: its functions, their branches, and the targets within them.

use std::ops::Range;

use gimli::{AArch64, CfaRule, RegisterRule, UnwindContext, X86_64};
use rustc_hash::FxHashMap;

use super::branch::{Branch, Kind};
use crate::elf::Target;
use crate::elf::{Binary, CodeKind, Isa, Relocation};
use crate::model::Skip;

pub const MAX_TABLE_ENTRIES: usize = 1 << 16;
/// A branch to an address further from the entry cannot concern its patch.
pub const NEAR_ENTRY: u64 = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Callable,
    /// A part of another function, such as `f.cold`, or code that nothing calls, such as `_start`.
    Fragment,
    Unsafe(Skip),
}

pub struct Function {
    pub range: Range<u64>,
    pub role: Role,
    /// The indices in [`Survey::branches`] of its branches that leave it or land near its entry.
    pub branches: Range<usize>,
    /// The function that jumps to it, if it is a fragment.
    pub owner: Option<usize>,
    /// Whether it keeps data below the stack pointer.
    pub uses_red_zone: bool,
    pub falls_through: bool,
    /// Whether it holds data.
    pub is_undecodable: bool,
    /// Whether it may jump to labels that it computes from the address of another, which no table of
    /// ours shows.
    pub computes_labels: bool,
    is_named: bool,
}

/// The addresses that one function's instructions refer to.
#[derive(Default)]
pub struct CodeReferences {
    branches: Vec<Branch>,
    /// Code addresses that it takes or reads.
    pub targets: Vec<u64>,
    /// Addresses that may be jump tables of 32-bit offsets.
    pub tables: Vec<u64>,
}

impl CodeReferences {
    /// Keeps `branch` only if it leaves `function` or lands near its entry.
    pub fn add_branch(&mut self, branch: Branch, function: &Range<u64>) {
        let is_far_inside = |to: u64| function.start + NEAR_ENTRY <= to && to < function.end;
        let is_plain_call = branch.kind == Kind::Call && branch.to == Target::Computed;
        if !branch.direct_target().is_some_and(is_far_inside) && !is_plain_call {
            self.branches.push(branch);
        }
    }
}

/// What decoding shows about a function as a whole.
#[derive(Default)]
pub struct FunctionFacts {
    /// Whether it holds only instructions, and no data.
    pub is_decodable: bool,
    pub falls_through: bool,
    pub uses_red_zone: bool,
}

pub struct Survey<'b, 'a> {
    pub binary: &'b Binary<'a>,
    /// In the order of their addresses.
    pub functions: Vec<Function>,
    pub branches: Vec<Branch>,
    by_start: FxHashMap<u64, usize>,
    /// The GOT slots that branches go through, by address.
    pub slots: FxHashMap<u64, Relocation>,
    /// Each PLT stub's relocation, by the stub's address.
    pub plt: FxHashMap<u64, Relocation>,
    /// The addresses that control may reach other than by a direct branch within one function, sorted.
    pub targets: Vec<u64>,
    /// The addresses that instructions take, and those of code that they read, sorted.
    pub taken: Vec<u64>,
}

impl<'b, 'a> Survey<'b, 'a> {
    pub fn new(
        binary: &'b Binary<'a>,
        decode: impl Fn(Range<u64>, &mut CodeReferences) -> FunctionFacts,
    ) -> Self {
        let (file, stubs) = (&binary.file, binary.code_map().stubs());
        let mut survey = Self {
            binary,
            functions: list_functions(binary),
            branches: Vec::new(),
            by_start: FxHashMap::default(),
            slots: FxHashMap::default(),
            plt: stubs.map(|stub| (stub.start, stub.relocation)).collect(),
            targets: Vec::new(),
            taken: Vec::new(),
        };
        survey.by_start = survey.functions.iter().map(|at| at.range.start).zip(0..).collect();
        let (mut tables, mut references) = (Vec::new(), CodeReferences::default());
        for index in 0..survey.functions.len() {
            let facts = decode(survey.functions[index].range.clone(), &mut references);
            survey.taken.extend(references.tables.iter().chain(&references.targets));
            let is_computed = |at: &Branch| at.kind == Kind::Jump && at.to == Target::Computed;
            let may_switch = references.branches.iter().any(is_computed);
            tables.extend(references.tables.drain(..).filter(|_| may_switch).map(|at| (index, at)));
            let function = &mut survey.functions[index];
            let is_label = |&at: &u64| at != function.range.start && function.range.contains(&at);
            function.computes_labels = may_switch && references.targets.iter().any(is_label);
            survey.add_facts(index, facts, &mut references);
        }
        let used = survey.branches.iter().filter_map(|branch| match branch.to {
            Target::Slot(slot) => Some((slot, Relocation { slot, symbol: 0, target: None })),
            _ => None,
        });
        survey.slots = used.collect();
        for relocation in file.data_relocations(true).chain(file.plt_relocations()) {
            survey.targets.extend(relocation.target.filter(|&target| file.is_code(target)));
            survey.slots.entry(relocation.slot).and_modify(|known| *known = relocation);
        }
        if file.has_fixed_addresses() {
            // No relocation marks its pointers, so any word may be one.
            let loads =
                file.loads().map(|at| at.p_vaddr.next_multiple_of(8)..at.p_vaddr + at.p_filesz);
            let words = loads.flat_map(|range| file.bytes_in(range).as_chunks().0);
            let words = words.map(|&word| u64::from_le_bytes(word));
            survey.targets.extend(words.filter(|&word| file.is_code(word)));
        }
        survey.targets.sort_unstable();
        survey.find_fragments(&tables);
        survey.targets.sort_unstable();
        survey.taken.sort_unstable();
        survey.taken.dedup();
        survey
    }

    pub fn function_at(&self, start: u64) -> Option<usize> {
        self.by_start.get(&start).copied()
    }

    pub fn function_around(&self, address: u64) -> Option<usize> {
        let index =
            self.functions.partition_point(|at| at.range.start <= address).checked_sub(1)?;
        self.functions[index].range.contains(&address).then_some(index)
    }

    /// The function that a call or a tail call to `address` enters.
    pub fn callee_at(&self, address: u64, kind: Kind) -> Option<usize> {
        self.function_at(address).filter(|&index| match self.functions[index].role {
            Role::Fragment => false,
            Role::Unsafe(Skip::NoClearEntry) => kind == Kind::Call,
            _ => true,
        })
    }

    pub fn has_target_in(&self, range: Range<u64>) -> bool {
        !within(&self.targets, range).is_empty()
    }

    /// Whether the stack and the return address at `address` are as a call leaves them. `None`
    /// without unwind data.
    pub fn is_frameless_at(&self, address: u64) -> Option<bool> {
        is_frameless_at(self.binary, address, &mut UnwindContext::new())
    }

    fn add_facts(&mut self, index: usize, facts: FunctionFacts, references: &mut CodeReferences) {
        let FunctionFacts { is_decodable, falls_through, uses_red_zone } = facts;
        let (range, first_branch) = (self.functions[index].range.clone(), self.branches.len());
        let is_entry = |to: &u64| self.by_start.contains_key(to) || self.plt.contains_key(to);
        let direct = references.branches.iter().filter_map(Branch::direct_target);
        self.targets.extend(direct.filter(|to| !range.contains(to) && !is_entry(to)));
        self.targets.append(&mut references.targets);
        self.branches.extend(references.branches.drain(..).filter(|_| is_decodable));
        let function = &mut self.functions[index];
        function.branches = first_branch..self.branches.len();
        (function.uses_red_zone, function.falls_through) = (uses_red_zone, falls_through);
        function.is_undecodable = !is_decodable;
        if !is_decodable && function.role == Role::Callable {
            function.role = Role::Unsafe(Skip::Undecodable);
        }
        // A symbol that the code before it runs into may be a mere label.
        let next = self.functions.get_mut(index + 1).filter(|next| next.range.start == range.end);
        if let Some(next) = next.filter(|next| falls_through && next.role == Role::Callable)
            && self.binary.unwind().entry_at(range.end).is_none()
        {
            next.role = Role::Unsafe(Skip::NoClearEntry);
        }
    }

    /// A cold part without a name or a frame looks like a function that is only jumped to. A tail
    /// call is seldom conditional, never leaves data in the red zone, and never comes back.
    fn find_fragments(&mut self, tables: &[(usize, u64)]) {
        let mut is_called = vec![false; self.functions.len()];
        let mut looks_cold = is_called.clone();
        let mut owners = vec![None; self.functions.len()];
        for (index, function) in self.functions.iter().enumerate() {
            for branch in &self.branches[function.branches.clone()] {
                let target = branch.direct_target().filter(|to| !function.range.contains(to));
                match (target.and_then(|to| self.function_at(to)), branch.kind) {
                    (Some(other), Kind::Call) => is_called[other] = true,
                    (Some(other), kind) if function.role != Role::Fragment => {
                        looks_cold[other] |= kind == Kind::Conditional || function.uses_red_zone;
                        owners[other] = Some(index);
                    }
                    (None, Kind::Jump | Kind::Conditional) => {
                        let other = target.and_then(|to| self.function_around(to));
                        looks_cold[index] |= other.is_some_and(|other| {
                            // Linkers put cold parts first.
                            other > index && self.functions[other].role == Role::Callable
                        });
                    }
                    _ => {}
                }
            }
        }
        let mut cases = Vec::new();
        for &(index, table) in tables {
            for target in self.table_targets(index, table) {
                match self.function_at(target).filter(|&other| other != index) {
                    Some(other) => (looks_cold[other], owners[other]) = (true, Some(index)),
                    None => cases.push(target),
                }
            }
        }
        for index in 0..self.functions.len() {
            let start = self.functions[index].range.start;
            let is_used_as_function = is_called[index] || self.has_target_in(start..start + 1);
            let function = &mut self.functions[index];
            if looks_cold[index] && !function.is_named && !is_used_as_function {
                function.role = Role::Fragment;
            }
            if function.role == Role::Fragment {
                function.owner = owners[index];
            }
        }
        self.targets.extend(cases);
    }

    /// A table has no stated length, so it is read for as long as it makes sense.
    fn table_targets(&self, index: usize, table: u64) -> impl Iterator<Item = u64> {
        let entries = self.binary.file.bytes_from(table).unwrap_or_default().as_chunks().0;
        let targets = entries.iter().take(MAX_TABLE_ENTRIES);
        let targets =
            targets.map(move |&at| table.wrapping_add_signed(i32::from_le_bytes(at).into()));
        targets.take_while(move |&target| {
            self.functions[index].range.contains(&target)
                || self.function_around(target).map(|other| &self.functions[other]).is_some_and(
                    |other| {
                        other.role == Role::Fragment
                            || !other.is_named && other.range.start == target
                    },
                )
        })
    }
}

pub fn within(sorted: &[u64], range: Range<u64>) -> &[u64] {
    let rest = &sorted[sorted.partition_point(|&at| at < range.start)..];
    &rest[..rest.partition_point(|&at| at < range.end)]
}

fn list_functions(binary: &Binary) -> Vec<Function> {
    let (code_map, mut context) = (binary.code_map(), UnwindContext::new());
    let mut functions: Vec<Function> = Vec::new();
    let mut ranges = binary.file.instruction_ranges();
    ranges.sort_by_key(|range| range.start);
    for (code, range) in ranges.into_iter().flat_map(|range| code_map.functions_in(range)) {
        let is_ordered = functions.last().is_none_or(|last| last.range.end <= range.start);
        if matches!(code.kind, CodeKind::Stub(_) | CodeKind::Plt) || !is_ordered {
            continue;
        }
        let name = code_map.naming(code).map(|naming| naming.symbol);
        let is_part = name.is_some_and(names_a_part);
        let role = match is_frameless_at(binary, range.start, &mut context) {
            Some(false) if binary.unwind().is_signal_return(range.start) => Role::Fragment,
            _ if is_part || range.start != code.start => Role::Fragment,
            Some(false) if name.is_none() || binary.file.header.e_entry == code.start => {
                Role::Fragment
            }
            Some(false) => Role::Unsafe(Skip::NoClearEntry),
            _ => Role::Callable,
        };
        functions.push(Function {
            range,
            role,
            branches: 0..0,
            owner: None,
            uses_red_zone: false,
            falls_through: false,
            is_undecodable: false,
            computes_labels: false,
            is_named: name.is_some(),
        });
    }
    functions
}

/// Whether a symbol names a part of a function: a cold part, one of clang's basic-block sections, or
/// an instruction that the linker has moved to avoid an erratum of the Cortex-A53.
pub(super) fn names_a_part(symbol: &[u8]) -> bool {
    let is_number = |text: &&[u8]| text.iter().all(u8::is_ascii_digit);
    // A Rust symbol has `..` for `::`, so only the last suffix counts.
    let suffix = symbol.rsplit(|&byte| byte == b'.').find(|text| !is_number(text));
    let is_part = |suffix: &[u8]| suffix != symbol && matches!(suffix, b"cold" | b"eh" | b"__part");
    let detours: [&[u8]; 2] = [b"e843419@", b"__CortexA53843419"];
    suffix.is_some_and(is_part) || detours.iter().any(|start| symbol.starts_with(start))
}

fn is_frameless_at(
    binary: &Binary,
    address: u64,
    context: &mut UnwindContext<usize>,
) -> Option<bool> {
    let unwind = binary.unwind();
    let entry = unwind.entry_at(address)?;
    let row =
        entry.unwind_info_for_address(&unwind.frames, &unwind.bases, context, address).ok()?;
    let rule = |wanted| row.registers().find(|(register, _)| *register == wanted).map(|at| &at.1);
    let has_base = |register, offset| *row.cfa() == CfaRule::RegisterAndOffset { register, offset };
    Some(match Isa::of(&binary.file)? {
        Isa::Aarch64 => {
            has_base(AArch64::SP, 0)
                && matches!(rule(AArch64::X30), None | Some(RegisterRule::SameValue))
        }
        _ => has_base(X86_64::RSP, 8) && matches!(rule(X86_64::RA), Some(RegisterRule::Offset(-8))),
    })
}
