//! Puts AArch64 instructions into the stubs.

use super::encoding::{B, LINK, Register, X16, page, pop_pair, push_pair, shifted};
use crate::model::STUB_FRAME_BYTES;
use crate::patch::code::Code;

impl Code {
    pub fn words(&mut self, words: &[u32]) -> &mut Self {
        words.iter().fold(self, |code, &word| code.number(word))
    }

    /// A branch or a load whose distance is 0, made to lead to an offset in the stubs.
    pub fn word_to_stub(&mut self, word: u32, offset: u32) -> &mut Self {
        self.number(shifted(word, i64::from(offset) - i64::from(self.here())))
    }

    /// The same, for [`Self::aim_word`] to fill in. Returns its position.
    pub fn word_to_later(&mut self, word: u32) -> u32 {
        self.number(word).here() - 4
    }

    pub fn aim_word(&mut self, position: u32, offset: u32) {
        self.change_word(position, |word| shifted(word, i64::from(offset) - i64::from(position)));
    }

    pub fn aim_word_here(&mut self, position: u32) -> &mut Self {
        self.aim_word(position, self.here());
        self
    }

    pub fn branch_to_object(&mut self, address: u64) {
        let distance = address.wrapping_sub(self.here().into()) as i64;
        self.stand_for(address, 4).mark_outward().number(shifted(B, distance));
    }

    /// Sets `register` to the start of the 4 KiB around an ELF address.
    pub fn page_of_object(&mut self, register: Register, address: u64) -> &mut Self {
        let distance = (address & !0xfff).wrapping_sub((self.here() & !0xfff).into()) as i64;
        self.mark_outward().number(shifted(page(register), distance))
    }

    /// There is no red zone, so a stub needs a frame. Within it, x16 and the link register are free.
    pub fn in_frame(&mut self, write: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.number(push_pair([X16, LINK], STUB_FRAME_BYTES as i32)).here();
        write(self);
        let end = self.number(pop_pair([X16, LINK], STUB_FRAME_BYTES as i32)).here();
        self.framed.push(start..end);
        self
    }
}
