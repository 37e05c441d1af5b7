//! The kernel's records, in the shape that our event asks for (see `perf_event_open(2)`).

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perf_event_open_sys::bindings::*;

use super::unwinder::SAMPLED_REGISTERS;
use crate::elf::hexadecimal;

pub struct Event {
    pub time: u64,
    pub pid: u32,
    pub kind: Kind,
}

pub enum Kind {
    Sample(Sample),
    Map {
        addresses: Range<u64>,
        offset: u64,
        file: MappedFile,
    },
    Exec,
    /// A new thread if `parent` is the same process.
    Fork {
        parent: u32,
    },
    Exit,
    Lost(u64),
}

#[derive(Default)]
pub struct Sample {
    pub in_kernel: bool,
    /// Empty once the process has given up its user state.
    pub registers: Vec<u64>,
    /// From the stack pointer upward. Empty for a 32-bit process, which we do not unwind.
    pub stack: Vec<u8>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct MappedFile {
    pub path: PathBuf,
    pub build_id: Option<String>,
    /// The device, inode and generation, where the kernel gives those instead.
    pub identity: Vec<u8>,
}

struct Fields<'r>(&'r [u8]);

impl<'r> Fields<'r> {
    fn bytes(&mut self, length: usize) -> Option<&'r [u8]> {
        self.0.split_off(..length)
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.bytes(4)?.first_chunk()?))
    }

    fn u64(&mut self) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.bytes(8)?.first_chunk()?))
    }
}

pub fn parse(record: &[u8]) -> Option<Event> {
    let mut fields = Fields(record);
    let record_type = fields.u32()?;
    let flags = u32::from(u16::from_ne_bytes(*fields.bytes(4)?.first_chunk()?));
    // Every record but a sample ends with its time.
    let mut time = u64::from_ne_bytes(*record.last_chunk()?);
    let (pid, second) = (fields.u32()?, fields.u32()?);
    let kind = match record_type {
        PERF_RECORD_SAMPLE => {
            time = fields.u64()?;
            Kind::Sample(sample(fields, flags)?)
        }
        PERF_RECORD_MMAP2 => mapping(fields, flags)?,
        PERF_RECORD_COMM if flags & PERF_RECORD_MISC_COMM_EXEC != 0 => Kind::Exec,
        PERF_RECORD_FORK => Kind::Fork { parent: second },
        PERF_RECORD_EXIT => Kind::Exit,
        PERF_RECORD_LOST => Kind::Lost(fields.u64()?),
        _ => return None,
    };
    Some(Event { time, pid, kind })
}

fn sample(mut fields: Fields, flags: u32) -> Option<Sample> {
    let in_kernel = flags & PERF_RECORD_MISC_CPUMODE_MASK != PERF_RECORD_MISC_USER;
    let mut sample = Sample { in_kernel, ..Sample::default() };
    let abi = fields.u64()?;
    if abi != u64::from(PERF_SAMPLE_REGS_ABI_NONE) {
        sample.registers =
            (0..SAMPLED_REGISTERS.count_ones()).map(|_| fields.u64()).collect::<Option<_>>()?;
    }
    if let room @ 1.. = fields.u64()? as usize
        && abi == u64::from(PERF_SAMPLE_REGS_ABI_64)
    {
        let (stack, filled) = (fields.bytes(room)?, fields.u64()?);
        sample.stack = stack.get(..filled as usize)?.to_vec();
    }
    Some(sample)
}

fn mapping(mut fields: Fields, flags: u32) -> Option<Kind> {
    let (start, length, offset) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let (identity, _protection) = (fields.bytes(24)?, fields.u64()?);
    let path = OsStr::from_bytes(fields.0.split(|&byte| byte == 0).next()?).into();
    let file = match flags & PERF_RECORD_MISC_MMAP_BUILD_ID {
        0 => MappedFile { path, build_id: None, identity: identity.to_vec() },
        _ => {
            let build_id = identity[4..].get(..identity[0].into()).filter(|id| !id.is_empty());
            MappedFile { path, build_id: build_id.map(hexadecimal), identity: Vec::new() }
        }
    };
    Some(Kind::Map { addresses: start..start.saturating_add(length), offset, file })
}
