//! Splits a perf.data into its records. W is 8 bytes.
//!
//! ```text
//! file:   "PERFILE2", 104 W, …, at byte 40 the records' offset W and size W, …, 256 feature bits;
//!         after the records, an offset W and a size W for each feature
//! pipe:   "PERFILE2", 16 W, records, among them the events and the features
//! record: type u32, flags u16, size u16, body
//! ```
//!
//! linux-perf-data can do this too, but only with zstd's C library, and it takes a pipe that is cut
//! short for a whole one.

use std::collections::VecDeque;
use std::io::{self, Read};

use ruzstd::decoding::StreamingDecoder;

use super::WHAT;
use crate::bytes::{Bytes, Layout};
use crate::input::InputError;

const HEADER: usize = 8;
const PIPE_HEADER: usize = 16;
pub const ATTRIBUTES: u32 = 64;
const TRACING_DATA: u32 = 66;
const FINISHED_ROUND: u32 = 68;
const AUXTRACE: u32 = 71;
const COMPRESSED: u32 = 81;
const COMPRESSED_PADDED: u32 = 83;
/// perf never ends its zstd frame. This empty last block does.
const END_OF_FRAME: &[u8] = &[1, 0, 0];
const MAX_EXPANSION: usize = 2000;
const STEP: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct Record<'r> {
    pub kind: u32,
    pub flags: u16,
    pub body: &'r [u8],
    pub whole: &'r [u8],
}

pub enum Item<'r> {
    Record(Record<'r>),
    /// Whatever comes after the next of these is later than all that came before this one.
    EndOfRound,
}

pub struct Framing<'b> {
    pub bytes: &'b Bytes,
    pub layout: Layout,
    pub is_pipe: bool,
    records: &'b [u8],
    /// What follows the records.
    pub tail: &'b [u8],
}

impl<'b> Framing<'b> {
    pub fn new(bytes: &'b Bytes) -> Result<Self, InputError> {
        let layout = Layout { word_size: 8, big_endian: !bytes.starts_with(b"PERF") };
        let word = |at| layout.word(bytes, at).ok_or(InputError::Cut(WHAT, "its header"));
        if word(8)? == PIPE_HEADER as u64 {
            let records = &bytes[PIPE_HEADER..];
            return Ok(Self { bytes, layout, is_pipe: true, records, tail: &[] });
        }
        let (offset, size) = (word(40)? as usize, word(48)? as usize);
        if size == 0 {
            return Err(InputError::Unfinished);
        }
        let (records, tail) = (bytes.get(offset..).and_then(|rest| rest.split_at_checked(size)))
            .ok_or(InputError::Cut(WHAT, "its samples"))?;
        Ok(Self { bytes, layout, is_pipe: false, records, tail })
    }

    /// That of the first event. perf gives all the same.
    pub fn read_format(&self) -> Option<u64> {
        let attributes = match self.is_pipe {
            true => self.stored().flatten().find(|record| record.kind == ATTRIBUTES)?.body,
            false => self.bytes.get(self.layout.word(self.bytes, 24)? as usize..)?,
        };
        self.layout.word(attributes, 32)
    }

    /// As they are stored, so without those that are compressed.
    pub fn stored(&self) -> impl Iterator<Item = Result<Record<'b>, InputError>> {
        let (mut rest, mut unreleased) = (self.records, self.records);
        std::iter::from_fn(move || {
            if unreleased.len() - rest.len() > STEP {
                self.bytes.release(&unreleased[..unreleased.len() - rest.len()]);
                unreleased = rest;
            }
            let found = (!rest.is_empty()).then(|| self.first_of(rest))?;
            let found = found.and_then(|at| at.ok_or(InputError::Cut(WHAT, "a record")));
            rest = found.as_ref().map_or(&[], |record| &rest[record.whole.len()..]);
            Some(found)
        })
    }

    /// `None` if `bytes` end within it.
    fn first_of<'r>(&self, bytes: &'r [u8]) -> Result<Option<Record<'r>>, InputError> {
        let layout = self.layout;
        let (Some(kind), Some(flags), Some(size)) =
            (layout.u32(bytes, 0), layout.u16(bytes, 4), layout.u16(bytes, 6).map(usize::from))
        else {
            return Ok(None);
        };
        if size < HEADER {
            return Err(InputError::Damaged(WHAT, "a record is shorter than its header".into()));
        }
        let trailing = match kind {
            TRACING_DATA => layout.u32(bytes, HEADER).unwrap_or(0) as usize,
            AUXTRACE => layout.word(bytes, HEADER).unwrap_or(0) as usize,
            _ => 0,
        };
        let whole = bytes.get(..size.saturating_add(trailing));
        Ok(whole.map(|whole| Record { kind, flags, body: &whole[HEADER..size], whole }))
    }

    /// perf compresses all that the kernel gives it. What it makes up itself is about the time
    /// before the start, so that comes first.
    pub fn for_each(&self, mut visit: impl FnMut(Item)) -> Result<(), InputError> {
        let (mut packed, mut round) = (Packed::default(), 0);
        for record in self.stored() {
            let record = record?;
            match record.kind {
                COMPRESSED => packed.parts.push_back((round, record.body)),
                COMPRESSED_PADDED => {
                    let size = self.layout.word(record.body, 0).map(|size| size as usize);
                    let part = size.and_then(|size| record.body[8..].get(..size));
                    packed.parts.push_back((round, part.ok_or_else(|| unreadable("a size"))?));
                }
                FINISHED_ROUND if packed.parts.is_empty() => visit(Item::EndOfRound),
                FINISHED_ROUND => round += 1,
                _ => visit(Item::Record(record)),
            }
        }
        packed.parts.push_back((round, END_OF_FRAME));
        self.expand(packed, visit)
    }

    fn expand(&self, mut packed: Packed, mut visit: impl FnMut(Item)) -> Result<(), InputError> {
        let (mut buffer, mut ended_round) = (Vec::new(), 0);
        let mut allowed = self.bytes.len().saturating_mul(MAX_EXPANSION);
        while packed.parts.len() > 1 {
            let mut frame = StreamingDecoder::new(&mut packed).map_err(unreadable)?;
            while let more @ 1.. =
                frame.by_ref().take(STEP as u64).read_to_end(&mut buffer).map_err(unreadable)?
            {
                allowed = allowed.checked_sub(more).ok_or_else(|| {
                    InputError::Limit(format!("it expands over {MAX_EXPANSION} times"))
                })?;
                let mut used = 0;
                while let Some(record) = self.first_of(&buffer[used..])? {
                    used += record.whole.len();
                    visit(Item::Record(record));
                }
                buffer.drain(..used);
                // The decoder holds some bytes back, so two rounds are taken for one.
                if frame.get_ref().round >= ended_round + 2 {
                    ended_round = frame.get_ref().round;
                    visit(Item::EndOfRound);
                }
            }
        }
        if buffer.is_empty() { Ok(()) } else { Err(InputError::Cut(WHAT, "a compressed record")) }
    }
}

fn unreadable(cause: impl std::fmt::Display) -> InputError {
    InputError::Damaged(WHAT, format!("its compressed records cannot be read: {cause}"))
}

/// The pieces of one zstd stream, each with the round that it was written in.
#[derive(Default)]
struct Packed<'b> {
    parts: VecDeque<(u64, &'b [u8])>,
    round: u64,
}

impl Read for Packed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some((round, part)) = self.parts.front_mut() {
            self.round = *round;
            let length = part.read(buffer)?;
            if part.is_empty() {
                self.parts.pop_front();
            }
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
        }
        Ok(0)
    }
}
