//! The processors whose programs we unwind and count.

use gimli::{AArch64, Register, X86_64};

use super::{ElfFile, Isa};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    /// `None` for code that we do not unwind, such as that of a 32-bit process.
    pub fn of(file: &ElfFile) -> Option<Self> {
        match Isa::of(file)? {
            _ if file.layout.word_size != 8 || file.layout.big_endian => None,
            Isa::X86_64 => Some(Self::X86_64),
            Isa::Aarch64 => Some(Self::Aarch64),
            Isa::I386 => None,
        }
    }

    pub fn stack_pointer(self) -> Register {
        match self {
            Self::X86_64 => X86_64::RSP,
            Self::Aarch64 => AArch64::SP,
        }
    }

    pub fn return_address(self) -> Register {
        match self {
            Self::X86_64 => X86_64::RA,
            Self::Aarch64 => AArch64::X30,
        }
    }

    /// How many bytes a call leaves on the stack.
    pub fn pushed_by_call(self) -> i64 {
        match self {
            Self::X86_64 => 8,
            Self::Aarch64 => 0,
        }
    }

    /// A return address without the bits that hold its authentication code.
    pub fn plain_address(self, address: u64) -> u64 {
        match self {
            Self::X86_64 => address,
            Self::Aarch64 => address & ((1 << 48) - 1),
        }
    }
}
