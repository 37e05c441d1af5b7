//! Calls and jumps, as far as planning tells them apart.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Call,
    Jump,
    Conditional,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Destination {
    Direct(u64),
    /// Through the word at this address.
    Slot(u64),
    /// Through a register, or memory that one points to.
    Computed,
}

#[derive(Clone, Copy, Debug)]
pub struct Branch {
    pub end: u64,
    pub to: Destination,
    pub length: u8,
    pub kind: Kind,
    /// It has room for a 32-bit displacement, so it can be led elsewhere where it stands.
    pub is_long: bool,
}

impl Branch {
    pub fn of(at: &Instruction) -> Option<Self> {
        let kind = match at.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall if at.mnemonic() == Mnemonic::Call => {
                Kind::Call
            }
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => Kind::Jump,
            FlowControl::ConditionalBranch => Kind::Conditional,
            FlowControl::XbeginXabortXend if at.mnemonic() == Mnemonic::Xbegin => Kind::Conditional,
            _ => return None,
        };
        let (to, is_long) = match at.code() {
            Code::Call_rm64 | Code::Jmp_rm64 if at.is_ip_rel_memory_operand() => {
                (Destination::Slot(at.ip_rel_memory_address()), at.len() == 6)
            }
            _ if at.near_branch_target() == 0 => (Destination::Computed, false),
            _ => (Destination::Direct(at.near_branch_target()), at.len() >= 5),
        };
        Some(Self { end: at.next_ip(), to, length: at.len() as u8, kind, is_long })
    }

    pub fn start(&self) -> u64 {
        self.end - u64::from(self.length)
    }

    pub fn direct_target(&self) -> Option<u64> {
        if let Destination::Direct(target) = self.to { Some(target) } else { None }
    }
}

/// Whether the next instruction can be reached only by a branch.
pub fn ends_flow(at: &Instruction) -> bool {
    use FlowControl::*;
    matches!(at.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception)
        || matches!(at.mnemonic(), Mnemonic::Int3 | Mnemonic::Hlt)
}

pub fn is_call(at: &Instruction) -> bool {
    at.mnemonic() == Mnemonic::Call
}

pub fn is_filler(at: &Instruction) -> bool {
    matches!(at.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}
