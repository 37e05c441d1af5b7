//! Puts x86-64 displacements into the stubs.

use crate::patch::code::{Code, Edit};

pub const JUMP: u8 = 0xe9;
pub const JUMP_BYTES: u64 = 5;
pub const SHORT_JUMP: u8 = 0xeb;
pub const SHORT_JUMP_BYTES: u64 = 2;

/// Returns an edit that ends at `end`, and writes `opcode` and a displacement to the offset `stub`.
pub fn branch_to_stub(opcode: &[u8], end: u64, stub: u32) -> Edit {
    Edit::with_fixup(end - 4 - opcode.len() as u64, opcode, stub.wrapping_sub(end as u32))
}

impl Code {
    /// Puts a jump to the offset `stub` into the object at `address`, by way of a `trampoline` if there is
    /// one. The instructions up to `displaced_end` do not run in place any more.
    pub fn add_jump(
        &mut self,
        address: u64,
        trampoline: Option<u64>,
        stub: u32,
        displaced_end: u64,
    ) {
        let mut edit = branch_to_stub(&[JUMP], trampoline.unwrap_or(address) + JUMP_BYTES, stub);
        if let Some(trampoline) = trampoline {
            self.edits.push(edit);
            self.trampolines.push((trampoline, address));
            edit = Edit::new(
                address,
                &[SHORT_JUMP, trampoline.wrapping_sub(address + SHORT_JUMP_BYTES) as u8],
            );
        }
        self.edits.push(edit.displacing_until(displaced_end));
    }

    /// Writes a displacement to an ELF address, in an instruction that has this many `more` bytes after it.
    pub fn displacement_to(&mut self, address: u64, more: usize) -> &mut Self {
        self.add_fixup();
        self.number((address as u32).wrapping_sub(self.here() + 4 + more as u32))
    }

    /// Writes a displacement to an offset in the stubs.
    pub fn displacement_to_stub(&mut self, offset: u32) -> &mut Self {
        self.number(offset.wrapping_sub(self.here() + 4))
    }

    /// Writes a displacement for [`Self::bind`] to fill in. Returns its position.
    pub fn forward_displacement(&mut self) -> u32 {
        self.number(0).here() - 4
    }

    pub fn bind(&mut self, position: u32, offset: u32) {
        self.change_word(position, |_| offset.wrapping_sub(position + 4));
    }

    pub fn bind_to_original(&mut self, position: u32, address: u64) {
        self.bind(position, address as u32);
        self.add_fixup_at(position);
    }

    pub fn bind_here(&mut self, position: u32) {
        self.bind(position, self.here());
    }
}
