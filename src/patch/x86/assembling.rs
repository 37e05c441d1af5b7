//! Puts x86-64 displacements into the stubs.

use crate::patch::code::Code;

pub const JUMP: u8 = 0xe9;

impl Code {
    /// A displacement to an ELF address, in an instruction that has so many `more` bytes after it.
    pub fn reach_object(&mut self, address: u64, more: usize) -> &mut Self {
        self.mark_outward();
        self.number((address as u32).wrapping_sub(self.here() + 4 + more as u32))
    }

    /// A displacement to an offset in the stubs.
    pub fn reach_stub(&mut self, offset: u32) -> &mut Self {
        self.number(offset.wrapping_sub(self.here() + 4))
    }

    /// A displacement for [`Self::aim`] to fill in. Returns its position.
    pub fn reach_later(&mut self) -> u32 {
        self.number(0).here() - 4
    }

    pub fn aim(&mut self, position: u32, offset: u32) {
        self.change_word(position, |_| offset.wrapping_sub(position + 4));
    }

    pub fn aim_here(&mut self, position: u32) {
        self.aim(position, self.here());
    }
}
