//! An arc has only a return address, which tail calls leave as it is. This finds the ways from the
//! call before it to the function that was counted.

use std::cell::RefCell;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::row_table::RowTable;
use crate::analysis::symbolize::ArcsByCallee;
use crate::elf::{Called, Code, ControlFlow, Jumps, References};
use crate::model::Counting;

/// The ways in which a call can end in a counted entry to some function.
#[derive(Default)]
pub struct Ways {
    pub is_direct: bool,
    /// The last jumpers of the chains that the code shows.
    pub jumpers: Vec<Code>,
    /// There may be a chain that it does not show.
    pub is_open: bool,
}

impl Ways {
    pub fn has_detour(&self) -> bool {
        self.is_open || !self.jumpers.is_empty()
    }

    pub fn exist(&self) -> bool {
        self.is_direct || self.has_detour()
    }
}

pub struct Routes<'c, 'r, 'a> {
    control_flow: &'c ControlFlow<'r, 'a>,
    references: &'c References,
    counting: Counting,
    has_ifuncs: bool,
    jumps: Jumps<'c, 'r, 'a>,
    /// The starts of the exported functions that another object seems to have called.
    entry_points: FxHashSet<u64>,
    /// By a jumper's start, whether jumps can lead to it from the target of a pointer.
    behind_pointer: RefCell<FxHashMap<u64, bool>>,
}

impl<'c, 'r, 'a> Routes<'c, 'r, 'a> {
    pub fn new(
        table: &RowTable,
        set: &'c ArcsByCallee<'r, 'a>,
        references: &'c References,
    ) -> Self {
        Self {
            control_flow: &set.control_flow,
            references,
            counting: set.counting,
            has_ifuncs: set.control_flow.binary.symbols().has_ifuncs(),
            jumps: Jumps::new(&set.control_flow, references),
            entry_points: entry_points(table, set),
            behind_pointer: RefCell::default(),
        }
    }

    /// For the call that returns to `from`, or for one from outside.
    pub fn ways(&self, from: Option<u64>, callee: Code) -> Ways {
        let jumpers = self.jumpers(callee);
        let Some(from) = from else {
            let is_origin =
                |code: Code| self.entry_points.contains(&code.start) || self.is_address_taken(code);
            let is_open = jumpers.iter().any(|&at| self.jumps.can_come_from(at, is_origin));
            return Ways { is_direct: true, jumpers: Vec::new(), is_open };
        };
        let counts_every_entry = matches!(self.counting, Counting::Prologue { .. });
        // A pointer leads past the PLT.
        let pointer_can_enter = counts_every_entry && self.is_address_taken(callee);
        let (called, takes_plt) = self.control_flow.called_before(from);
        let Called::Function(first) = called else {
            let is_picked =
                matches!(called, Called::Ifunc(at) if self.resolvers(callee).contains(&at));
            return Ways {
                is_direct: pointer_can_enter || is_picked,
                jumpers: Vec::new(),
                is_open: jumpers.iter().any(|&jumper| self.is_behind_pointer(jumper)),
            };
        };
        let is_direct = first == callee && (takes_plt || counts_every_entry);
        if jumpers.is_empty() && !pointer_can_enter {
            return Ways { is_direct, ..Ways::default() };
        }
        let reach = self.jumps.reach(first);
        let (near, far): (Vec<_>, Vec<_>) =
            jumpers.into_iter().partition(|jumper| reach.functions.contains(&jumper.start));
        let is_open = reach.is_open
            && (pointer_can_enter && !is_direct
                || far.into_iter().any(|jumper| self.is_behind_pointer(jumper)));
        Ways { is_direct, jumpers: near, is_open }
    }

    /// Whether a tail call that `callee` makes to itself is counted.
    pub fn jumps_to_itself(&self, callee: Code) -> bool {
        self.jumps.through_plt_to(callee.start).contains(&callee)
    }

    /// The functions whose jumps to `callee` are counted.
    fn jumpers(&self, callee: Code) -> Vec<Code> {
        let Counting::Plt { .. } = self.counting else { return self.jumps.straight_to(callee) };
        let mut jumpers = self.jumps.through_plt_to(callee.start).to_vec();
        for resolver in self.resolvers(callee) {
            jumpers.extend(self.jumps.through_plt_to(resolver));
        }
        jumpers
    }

    /// The starts of the IFUNC resolvers that can pick `function`.
    fn resolvers(&self, function: Code) -> Vec<u64> {
        let binary = self.control_flow.binary;
        if !self.has_ifuncs {
            return Vec::new();
        }
        let sites = self.references.address_takers(binary, function.start);
        let takers = sites.filter_map(|site| binary.code_map().at(site));
        let resolvers = takers.filter(|&code| self.control_flow.is_ifunc(code));
        Vec::from_iter(FxHashSet::from_iter(resolvers.map(|code| code.start)))
    }

    fn is_address_taken(&self, function: Code) -> bool {
        self.references.is_address_taken(self.control_flow.binary, function.start)
    }

    fn is_behind_pointer(&self, jumper: Code) -> bool {
        let search = || self.jumps.can_come_from(jumper, |code| self.is_address_taken(code));
        *self.behind_pointer.borrow_mut().entry(jumper.start).or_insert_with(search)
    }
}

/// Those with an arc from outside, those that may share its counter, and those that ran without
/// any arc, as after `dlsym`.
fn entry_points(table: &RowTable, set: &ArcsByCallee) -> FxHashSet<u64> {
    let Counting::Plt { block } = set.counting else { return FxHashSet::default() };
    let symbols = set.control_flow.binary.symbols();
    let mut starts = FxHashSet::default();
    let mut is_counted = vec![false; table.rows.len()];
    for &(arc, callee) in &set.arcs {
        is_counted[callee] = true;
        if let (None, Some(code)) = (arc.from, table.code(callee)) {
            starts.insert(code.start);
            let first = code.start / block * block;
            let neighbours = symbols.exported_in(first..first.saturating_add(block));
            starts.extend(neighbours.filter(|_| arc.count > 1).map(|(_, start)| start));
        }
    }
    let uncounted = table.ids_in(set.object).filter(|&id| !is_counted[id]);
    let codes = uncounted.filter_map(|id| table.code(id));
    starts.extend(codes.filter(|&code| set.control_flow.is_exported(code)).map(|code| code.start));
    starts
}
