//! The layout of one thread's timers: a header, a shadow stack, a log of slow calls, and a timer for each
//! timed function. They lie between the header of its counters and the plans' counters.
//!
//! No probe follows a pointer that it finds here, so whatever a race leaves cannot make it fault.

use super::counters::FIRST_COUNTER;

/// This many functions can be timed at once.
pub const MAX_TIMERS: u32 = 64;
pub const SLOWEST_CALLS: u32 = crate::model::SLOWEST_CALLS as u32;
/// So much of the stack is copied for each of the slowest calls.
pub const STACK_COPY_BYTES: u32 = 16 << 10;
/// The stubs of an object can learn this many targets of tail calls.
pub const MAX_TARGETS: u32 = 256;

/// The offsets of the header's words.
pub mod header {
    pub const START: u32 = super::FIRST_COUNTER.next_multiple_of(4096);
    /// The offset of the innermost call from `START`, or 0.
    pub const TOP: u32 = START;
    /// How many calls were logged.
    pub const LOGGED: u32 = START + 8;
    /// How often one of the slowest calls was replaced.
    pub const CAPTURED: u32 = START + 16;
    /// The target of a tail call that the thread waits to hear about, and an address in the stubs that ask.
    pub const ASKED_TARGET: u32 = START + 24;
    pub const ASKING_STUBS: u32 = START + 32;
    /// The ticks that the thread has spent waiting for such answers.
    pub const WAITED: u32 = START + 40;
    /// soprof sets the words from here on. The upper 16 bits of this one tell the thread from others,
    /// and the rest its process.
    pub const MARK: u32 = START + 48;
    pub const STACK_START: u32 = START + 56;
    pub const STACK_END: u32 = START + 64;
    /// A call is logged if it takes at least this many ticks.
    pub const SLOW_TICKS: u32 = START + 72;
}

/// The offsets of a call's fields, on the shadow stack and among the slowest.
pub mod call {
    pub const BYTES: u32 = 128;
    /// Where the return address is.
    pub const STACK_POINTER: u32 = 0;
    pub const RETURN_ADDRESS: u32 = 8;
    /// A hash of the return address and of the registers that a callee must keep.
    pub const FINGERPRINT: u32 = 16;
    /// On the shadow stack it moves on by the time for which the thread has waited for soprof.
    pub const START: u32 = 24;
    /// This field and the next have 32 bits, and hold offsets from the first timer and the first group.
    pub const TIMER: u32 = 32;
    pub const GROUP: u32 = 36;
    /// The function that a tail call is on its way to, or 0.
    pub const TAIL_CALLEE: u32 = 40;
    pub const FUNCTION: u32 = 48;
    pub const FRAME_POINTER: u32 = 56;
    pub const ARGUMENTS: u32 = 64;
    /// Only the shadow stack has this one, which is the start as it was at first.
    pub const ENTRY_TIME: u32 = 112;
    /// Only the slowest have these two. The duration is 0 while the others are being written.
    pub const COPIED_BYTES: u32 = 112;
    pub const DURATION: u32 = 120;
}

/// The shadow stack holds the calls that have not ended. The header takes the place of the first.
pub const SHADOW_STACK_BYTES: u32 = 1024 * call::BYTES;
/// The log is a ring with the start, the end and the duration of each slow call.
pub const LOG: u32 = header::START + SHADOW_STACK_BYTES;
pub const LOG_ENTRIES: u32 = 8192;
pub const LOG_ENTRY_BYTES: u32 = 32;
pub const TIMERS: u32 = LOG + LOG_ENTRY_BYTES * LOG_ENTRIES;
pub const TIMERS_END: u32 = TIMERS + MAX_TIMERS * timer::BYTES;

/// The offsets of a timer's fields. All durations are in ticks.
pub mod timer {
    pub const ENTERED: u32 = 0;
    pub const TOTAL: u32 = 8;
    /// All its bits are inverted, so that it can start at 0.
    pub const SHORTEST: u32 = 16;
    /// The duration of the fastest among the slowest calls, and its offset among them.
    pub const THRESHOLD: u32 = 24;
    pub const FASTEST: u32 = 32;
    /// Each group has the number of its calls and their time.
    pub const GROUPS: u32 = 64;
    pub const SLOWEST: u32 = 2048;
    pub const HISTOGRAM: u32 = 4096;
    pub const STACK_COPIES: u32 = 36 << 10;
    pub const BYTES: u32 = STACK_COPIES + super::SLOWEST_CALLS * super::STACK_COPY_BYTES;
}

/// A positive argument's group is its number of bits. These two come after those.
pub const NEGATIVE_GROUP: u32 = 64;
pub const UNREADABLE_GROUP: u32 = 65;

/// The offsets of what all threads share, from the start of the arena. The lifeline is at 0.
pub mod shared {
    /// A thread sets this word of 32 bits while it waits for soprof.
    pub const DOORBELL: u32 = 4092;
    /// This hash table says which thread has last made a call at each stack pointer, since a coroutine
    /// may end its call in another thread.
    pub const OWNERS: u32 = 4096;
    pub const OWNER_BITS: u32 = 10;
    pub const END: u32 = OWNERS + (8 << OWNER_BITS);
}
