//! The state on which a backend interprets a stub's instructions.

/// The registers that stubs can touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cpu {
    pub pc: u64,
    /// The index is the register's number in DWARF.
    pub general: [u64; 32],
    /// These three are used on x86-64 only.
    pub flags: u64,
    pub gs_base: u64,
    pub has_shadow_stack: bool,
    /// This is FS on x86-64.
    pub thread_pointer: u64,
    /// What the clock of the timing probes reads. It is `None` for the program's own instructions.
    pub ticks: Option<u64>,
}

/// Each access has 1, 2, 4 or 8 bytes, and fails where the instruction should not go on.
pub trait Memory {
    fn load(&mut self, address: u64, size: usize) -> Option<u64>;
    fn store(&mut self, address: u64, size: usize, value: u64) -> Option<()>;
}

/// Memory that reads as zero and takes any store, to try whether an instruction can be interpreted.
pub struct Zeros;

impl Memory for Zeros {
    fn load(&mut self, _: u64, _: usize) -> Option<u64> {
        Some(0)
    }

    fn store(&mut self, _: u64, _: usize, _: u64) -> Option<()> {
        Some(())
    }
}
