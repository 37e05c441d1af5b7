//! The AArch64 instructions that stubs are made of. None of them changes the flags.

#[derive(Clone, Copy, PartialEq)]
pub struct Register(pub u32);

pub const X16: Register = Register(16);
pub const X17: Register = Register(17);
pub const LINK: Register = Register(30);
/// Number 31 is the stack pointer as the base of an address, or with an immediate.
pub const SP: Register = Register(31);
/// Number 31 is the zero register in all other places.
pub const ZERO: Register = Register(31);

/// These have a displacement of 0.
pub const B: u32 = 0x1400_0000;
pub const BL: u32 = 0x9400_0000;
const ADRP: u32 = 0x9000_0000;

pub const NOP: u32 = 0xd503_201f;
pub const YIELD: u32 = 0xd503_203f;
/// This is `dmb ish`.
pub const BARRIER: u32 = 0xd503_3bbf;
pub const RET: u32 = 0xd65f_03c0;
pub const SVC: u32 = 0xd400_0001;
/// Takes the authentication code off the link register, on a processor that has those.
pub const XPACLRI: u32 = 0xd503_20ff;

/// Returns `word` with its displacement changed by this many `bytes`. It must be a direct branch, an `adrp` or a
/// load of a literal.
pub fn shifted(word: u32, bytes: i64) -> u32 {
    let add = |low: u32, width: u32, amount: u32| {
        let mask = ((1 << width) - 1) << low;
        word & !mask | word.wrapping_add(amount << low) & mask
    };
    let instructions = (bytes >> 2) as u32;
    if word & 0x7c00_0000 == B {
        add(0, 26, instructions)
    } else if word & 0x9f00_0000 == ADRP {
        let pages = (word >> 5 << 2 | word >> 29 & 3).wrapping_add((bytes >> 12) as u32);
        word & 0x9f00_001f | (pages & 3) << 29 | (pages >> 2 & 0x7_ffff) << 5
    } else if word & 0x7e00_0000 == 0x3600_0000 {
        add(5, 14, instructions) // tbz, tbnz
    } else {
        add(5, 19, instructions)
    }
}

fn two(opcode: u32, first: Register, second: Register) -> u32 {
    opcode | second.0 << 5 | first.0
}

fn three(opcode: u32, to: Register, left: Register, right: Register) -> u32 {
    two(opcode, to, left) | right.0 << 16
}

fn pair(opcode: u32, [first, second]: [Register; 2], base: Register, offset: i32) -> u32 {
    two(opcode, first, base) | second.0 << 10 | (offset as u32 & 0x7f) << 15
}

pub fn page(to: Register) -> u32 {
    ADRP | to.0
}

pub fn load(to: Register, base: Register, offset: u32) -> u32 {
    two(0xf940_0000, to, base) | (offset / 8) << 10
}

pub fn store(from: Register, base: Register, offset: u32) -> u32 {
    two(0xf900_0000, from, base) | (offset / 8) << 10
}

pub fn load_32(to: Register, base: Register, offset: u32) -> u32 {
    two(0xb940_0000, to, base) | (offset / 4) << 10
}

pub fn store_32(from: Register, base: Register, offset: u32) -> u32 {
    two(0xb900_0000, from, base) | (offset / 4) << 10
}

pub fn load_literal(to: Register) -> u32 {
    0x5800_0000 | to.0
}

pub fn load_pair(to: [Register; 2], base: Register, offset: i32) -> u32 {
    pair(0xa940_0000, to, base, offset / 8)
}

pub fn store_pair(from: [Register; 2], base: Register, offset: i32) -> u32 {
    pair(0xa900_0000, from, base, offset / 8)
}

/// Lowers the stack pointer by this many `bytes` first.
pub fn push_pair(from: [Register; 2], bytes: i32) -> u32 {
    pair(0xa980_0000, from, SP, -bytes / 8)
}

pub fn pop_pair(to: [Register; 2], bytes: i32) -> u32 {
    pair(0xa8c0_0000, to, SP, bytes / 8)
}

pub fn copy(to: Register, from: Register) -> u32 {
    three(0xaa00_0000, to, ZERO, from)
}

pub fn set(to: Register, value: u16) -> u32 {
    0xd280_0000 | u32::from(value) << 5 | to.0
}

pub fn set_32(to: Register, value: u32) -> [u32; 2] {
    [set(to, value as u16), 0xf2a0_0000 | (value >> 16) << 5 | to.0]
}

/// `amount` has 12 bits.
pub fn add_number(to: Register, from: Register, amount: u32) -> u32 {
    two(0x9100_0000, to, from) | amount << 10
}

/// `amount` has 12 bits.
pub fn subtract_number(to: Register, from: Register, amount: u32) -> u32 {
    two(0xd100_0000, to, from) | amount << 10
}

/// Adds `right` shifted left by this many `bits`.
pub fn add(to: Register, left: Register, right: Register, bits: u32) -> u32 {
    three(0x8b00_0000, to, left, right) | bits << 10
}

pub fn subtract(to: Register, left: Register, right: Register) -> u32 {
    three(0xcb00_0000, to, left, right)
}

/// `to = to * factor + term`, in 32 bits.
pub fn multiply_add_32(to: Register, factor: Register, term: Register) -> u32 {
    three(0x1b00_0000, to, to, factor) | term.0 << 10
}

pub fn shift_right(to: Register, from: Register, bits: u32) -> u32 {
    two(0xd340_fc00, to, from) | bits << 16
}

pub fn jump(to: Register) -> u32 {
    0xd61f_0000 | to.0 << 5
}

pub fn if_zero(register: Register) -> u32 {
    0xb400_0000 | register.0
}

pub fn if_not_zero(register: Register) -> u32 {
    0xb500_0000 | register.0
}

pub fn thread_pointer(to: Register) -> u32 {
    0xd53b_d040 | to.0
}
