//! Calls and jumps, as far as planning tells them apart.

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
    /// It has room for a long distance, so it can be led elsewhere where it stands.
    pub is_long: bool,
}

impl Branch {
    pub fn start(&self) -> u64 {
        self.end - u64::from(self.length)
    }

    pub fn direct_target(&self) -> Option<u64> {
        if let Destination::Direct(target) = self.to { Some(target) } else { None }
    }
}
