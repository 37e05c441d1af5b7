//! Whether a function, or a caller that knows it, can see the status flags that it is entered with.
//! The ABI says no, but hand-written code may say otherwise.

use iced_x86::{FlowControl, Instruction, Mnemonic, RflagsBits};

use crate::elf::Target;
use crate::patch::branch::Branch;
use crate::patch::survey::Survey;

const STATUS: u32 = {
    use RflagsBits as F;
    F::OF | F::SF | F::ZF | F::AF | F::CF | F::PF
};
const MAX_INSTRUCTIONS: u32 = 64;

/// These are the flags that `inc` changes.
pub const INCREMENTED: u32 = STATUS & !RflagsBits::CF;

/// Whether some path from `entry` may read a flag, or return, before it has written them all.
pub fn are_live_at(survey: &Survey, entry: u64) -> bool {
    are_read(survey, entry, STATUS, true)
}

/// Returns the flags among `kept` that are still as they were after `at`, or `None` if it reads one.
pub fn kept_by(at: &Instruction, kept: u32) -> Option<u32> {
    use Mnemonic::*;
    // With a count of 0, these leave the flags as they are.
    let may_keep = matches!(at.mnemonic(), Shl | Shr | Sar | Rol | Ror | Shld | Shrd)
        || at.is_string_instruction();
    (at.rflags_read() & kept == 0)
        .then(|| if may_keep { kept } else { kept & !at.rflags_modified() })
}

/// Whether some path from `start` may read one of `flags` before writing it. A path that returns, or
/// goes on through a pointer, counts as reading them if they `are_passed_on`.
pub fn are_read(survey: &Survey, start: u64, flags: u32, are_passed_on: bool) -> bool {
    let (mut pending, mut budget) = (vec![(start, flags)], MAX_INSTRUCTIONS);
    'paths: while let Some((address, mut kept)) = pending.pop() {
        // ld.so's resolver keeps no flags, so none can be live across the PLT.
        if survey.binary.code_map().is_in_stub(address) {
            continue;
        }
        for at in survey.decode(address..address.saturating_add(15 * u64::from(MAX_INSTRUCTIONS))) {
            let Some(still_kept) = kept_by(&at, kept).filter(|_| budget > 0) else { return true };
            (kept, budget) = (still_kept, budget - 1);
            match (at.flow_control(), Branch::of(&at).map(|branch| branch.to)) {
                _ if kept == 0 => continue 'paths,
                (FlowControl::Next, _) => {}
                (FlowControl::ConditionalBranch, Some(Target::Direct(target))) => {
                    pending.push((target, kept));
                }
                // The callee may leave them for the code after the call.
                (FlowControl::Call, Some(Target::Direct(target))) if !are_passed_on => {
                    pending.push((target, kept));
                    if survey.plt.contains_key(&target) {
                        continue 'paths;
                    }
                }
                (_, Some(Target::Direct(target))) => {
                    pending.push((target, kept));
                    continue 'paths;
                }
                _ if are_passed_on || at.mnemonic() == Mnemonic::Syscall => return true,
                _ => continue 'paths,
            }
        }
        return true;
    }
    false
}

/// Whether the instructions from `start` to the first branch read one of `flags` before writing it.
pub fn are_read_at_once(survey: &Survey, start: u64, mut flags: u32) -> bool {
    for at in survey.decode(start..start.saturating_add(15 * u64::from(MAX_INSTRUCTIONS))) {
        match kept_by(&at, flags) {
            Some(kept) if kept != 0 && at.flow_control() == FlowControl::Next => flags = kept,
            kept => return kept.is_none(),
        }
    }
    false
}
