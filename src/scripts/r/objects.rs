//! R's objects, as "R Internals" describes them. R installs no header with their layout.

use crate::scripts::memory::Reader;

pub const SYMBOL: u8 = 1;
pub const PAIR: u8 = 2;
pub const CLOSURE: u8 = 3;
pub const ENVIRONMENT: u8 = 4;
pub const CALL: u8 = 6;
pub const CHARACTERS: u8 = 9;
pub const INTEGERS: u8 = 13;
pub const STRINGS: u8 = 16;
pub const LIST: u8 = 19;
pub const BYTECODE: u8 = 21;

/// The first byte has the type, and this bit for a vector whose elements are computed.
const TYPE_BITS: u8 = 31;
const IS_COMPUTED: u8 = 1 << 7;
pub const ATTRIBUTES: u64 = 8;
/// Every node but a vector has three pointers, whose names are those of a pair.
pub const CAR: u64 = 32;
pub const CDR: u64 = 40;
pub const TAG: u64 = 48;
pub const LENGTH: u64 = 32;
pub const ELEMENTS: u64 = 48;
/// No list of attributes or of a function's variables is followed further than this.
const MAX_PAIRS: usize = 1000;

pub struct Heap<'h, 'm> {
    pub reader: &'h mut Reader<'m>,
}

impl Heap<'_, '_> {
    pub fn is(&mut self, object: u64, of_type: u8) -> bool {
        self.reader
            .byte(object, 0)
            .is_some_and(|first| first & (TYPE_BITS | IS_COMPUTED) == of_type)
    }

    /// Like every other read here, it returns `None` unless the object has this type.
    pub fn field(&mut self, object: u64, of_type: u8, offset: u64) -> Option<u64> {
        self.is(object, of_type).then(|| self.reader.word(object, offset))?
    }

    pub fn element(&mut self, vector: u64, of_type: u8, index: u64) -> Option<u64> {
        (index < self.field(vector, of_type, LENGTH)?).then_some(())?;
        self.reader.word(vector, index.checked_mul(8)?.checked_add(ELEMENTS)?)
    }

    pub fn integer(&mut self, vector: u64, index: u64) -> Option<u32> {
        (index < self.field(vector, INTEGERS, LENGTH)?).then_some(())?;
        self.reader.int(vector, index.checked_mul(4)?.checked_add(ELEMENTS)?)?.try_into().ok()
    }

    pub fn first_string(&mut self, vector: u64) -> Option<String> {
        self.element(vector, STRINGS, 0).and_then(|characters| self.characters(characters))
    }

    pub fn symbol_name(&mut self, symbol: u64) -> Option<String> {
        self.field(symbol, SYMBOL, CAR).and_then(|characters| self.characters(characters))
    }

    pub fn attribute(&mut self, object: u64, name: &str) -> Option<u64> {
        self.reader.word(object, ATTRIBUTES).and_then(|pairs| self.look_up(pairs, name))
    }

    /// Looks in this environment alone.
    pub fn variable(&mut self, environment: u64, name: &str) -> Option<u64> {
        let table = self.field(environment, ENVIRONMENT, TAG)?;
        let pairs = match self.field(table, LIST, LENGTH) {
            Some(buckets) => self.element(table, LIST, u64::from(hash(name)).checked_rem(buckets)?),
            None => self.reader.word(environment, CAR),
        };
        self.look_up(pairs?, name)
    }

    fn look_up(&mut self, mut pair: u64, name: &str) -> Option<u64> {
        for _ in 0..MAX_PAIRS {
            let symbol = self.field(pair, PAIR, TAG)?;
            if self.symbol_name(symbol).is_some_and(|found| found == name) {
                return self.reader.word(pair, CAR);
            }
            pair = self.reader.word(pair, CDR)?;
        }
        None
    }

    fn characters(&mut self, object: u64) -> Option<String> {
        let length = self.field(object, CHARACTERS, LENGTH)?;
        Some(String::from_utf8_lossy(&self.reader.text(object, ELEMENTS, length)?).into_owned())
    }
}

/// R's environments use the hash function of P. J. Weinberger.
fn hash(name: &str) -> u32 {
    name.bytes().fold(0, |hash: u32, byte| {
        let hash = (hash << 4).wrapping_add(byte.into());
        let top = hash & 0xf000_0000;
        hash ^ top >> 24 ^ top
    })
}
