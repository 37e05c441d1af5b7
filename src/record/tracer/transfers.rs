//! The system calls that return a partial result when a stop or a signal comes, and how to finish each.
//!
//! A short result is finished only where the call would have waited for more. A second call that
//! waits where the first would not have could hang the program.

use nix::libc::{self, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_WAITALL};

use super::syscall::Syscall;
use crate::record::kernel::{Call, Descriptor, Kernel, Tid};

/// No call moves more bytes than this at once.
const MAX_BYTES: u64 = 0x7fff_f000;
const MAX_VECTORS: u64 = 1024;
const MMSGHDR_BYTES: u64 = 64;
const IO_EVENT_BYTES: u64 = 32;
const IORING_ENTER_GETEVENTS: u64 = 1;
const SYS_IO_PGETEVENTS: i64 = if cfg!(target_arch = "x86_64") { 333 } else { 292 };

/// What is left of a call that has returned a positive result.
#[derive(Debug, PartialEq)]
pub enum Rest {
    /// This call moves more, and its result adds to the first's.
    More(Call),
    /// This call only waits, and the first's result stands.
    Wait(Call),
    /// The call changed nothing, so it is made again as it was.
    Again,
    /// The call with this name may have been cut short, and cannot be finished.
    Lost(&'static str),
}

/// The memory that a call reads or fills.
#[derive(Clone, Copy)]
enum Buffer {
    Plain { address: u64, length: u64 },
    Vectors { address: u64, count: u64 },
}

/// Returns `None` if the result is what it would have been without us.
pub fn rest_of(kernel: &dyn Kernel, tid: Tid, call: &Syscall) -> Option<Rest> {
    let transfer = Transfer { kernel, tid, call, done: call.result as u64 };
    let [_, second, third, fourth, fifth, sixth] = call.arguments;
    let (plain, vectors) = (
        Buffer::Plain { address: second, length: third },
        Buffer::Vectors { address: second, count: third },
    );
    match call.number {
        libc::SYS_write => transfer.send("write", plain, 0),
        libc::SYS_writev => transfer.send("writev", vectors, 0),
        libc::SYS_pwritev2 if sixth == 0 => transfer.send("pwritev2", vectors, 0),
        libc::SYS_sendto => transfer.send("send", plain, fourth as i32),
        libc::SYS_sendmsg => transfer.send("sendmsg", transfer.vectors_of(second)?, third as i32),
        libc::SYS_read | libc::SYS_pread64 => transfer.receive("read", plain, 0),
        libc::SYS_readv | libc::SYS_preadv => transfer.receive("readv", vectors, 0),
        libc::SYS_preadv2 if sixth == 0 => transfer.receive("preadv2", vectors, 0),
        libc::SYS_recvfrom => transfer.receive("recv", plain, fourth as i32),
        libc::SYS_recvmsg => transfer.receive_message(),
        libc::SYS_sendmmsg => transfer.send_messages(),
        libc::SYS_recvmmsg => transfer.receive_messages(),
        libc::SYS_getrandom => transfer.advanced(Some((0, 1)), 1).map(Rest::More),
        // The kernel has moved the offsets of these three on by itself.
        libc::SYS_copy_file_range => transfer.advanced(None, 4).map(Rest::More),
        libc::SYS_sendfile => transfer.splice("sendfile", 0, transfer.advanced(None, 3)?),
        libc::SYS_splice => {
            // The call ends by itself once its pipe is empty, so the second must not wait for more.
            let (number, mut arguments) = transfer.advanced(None, 4)?;
            arguments[5] |= u64::from(libc::SPLICE_F_NONBLOCK);
            transfer.splice("splice", 2, (number, arguments))
        }
        libc::SYS_io_getevents | SYS_IO_PGETEVENTS if transfer.done < second => {
            // With a timeout, nothing tells whether that has passed.
            if fifth != 0 {
                return Some(Rest::Lost("io_getevents"));
            }
            let (number, mut arguments) = transfer.advanced(Some((3, IO_EVENT_BYTES)), 2)?;
            arguments[1] -= transfer.done;
            Some(Rest::More((number, arguments)))
        }
        // It returns the number of requests that it has submitted, however its wait has ended.
        libc::SYS_io_uring_enter if fourth & IORING_ENTER_GETEVENTS != 0 && third as u32 > 0 => {
            let waiting = [call.arguments[0], 0, third, fourth, fifth, sixth];
            (transfer.done == u64::from(second as u32))
                .then_some(Rest::Wait((call.number, waiting)))
        }
        _ => None,
    }
}

/// A second call that has moved nothing yet takes a socket's error, which the first would have left
/// for the program's next call. So the thread waits in `ppoll`. Returns the `pollfd` for that, unless
/// polling would wait where the call does not.
pub fn poll_before(kernel: &dyn Kernel, tid: Tid, (number, [socket, ..]): Call) -> Option<u64> {
    let events = match number {
        libc::SYS_sendto => libc::POLLOUT,
        libc::SYS_recvfrom => libc::POLLIN,
        _ => return None,
    };
    let plain = Descriptor::Stream { low_water: 1, may_time_out: false };
    (kernel.descriptor(tid, socket)? == plain)
        .then_some((events as u64) << 32 | u64::from(socket as u32))
}

/// Whether a `pollfd` says that its connection has broken.
pub fn is_broken(polled: u64) -> bool {
    let broken = libc::POLLERR | libc::POLLHUP;
    (polled >> 48) as i16 & broken == broken
}

/// Whether a second call that has failed so has taken an error that the program should have got.
pub fn has_taken_error(number: i64, result: i64) -> bool {
    matches!(number, libc::SYS_sendto | libc::SYS_recvfrom | libc::SYS_recvmmsg)
        && !matches!(-result as i32, libc::EAGAIN | libc::EPIPE | libc::EFAULT)
}

struct Transfer<'t> {
    kernel: &'t dyn Kernel,
    tid: Tid,
    call: &'t Syscall,
    done: u64,
}

impl Transfer<'_> {
    fn descriptor(&self, argument: usize) -> Option<Descriptor> {
        self.kernel.descriptor(self.tid, self.call.arguments[argument])
    }

    fn words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let bytes = self.kernel.read(self.tid, address, 8 * N);
        <[[u8; 8]; N]>::try_from(bytes.as_chunks().0)
            .ok()
            .map(|words| words.map(u64::from_le_bytes))
    }

    /// Returns the buffer of a `msghdr`.
    fn vectors_of(&self, message: u64) -> Option<Buffer> {
        let [address, count] = self.words(message + 16)?;
        Some(Buffer::Vectors { address, count })
    }

    /// Returns the address and length of the first piece of `buffer` after `done` bytes.
    fn next_piece(&self, buffer: Buffer, done: u64) -> Option<(u64, u64)> {
        let pieces = match buffer {
            Buffer::Plain { address, length } => vec![[address, length]],
            Buffer::Vectors { address, count } => {
                let bytes =
                    self.kernel.read(self.tid, address, 16 * count.min(MAX_VECTORS) as usize);
                let words = bytes.as_chunks().0.as_chunks().0.iter();
                words.map(|pair: &[_; 2]| pair.map(u64::from_le_bytes)).collect()
            }
        };
        let mut skipped = done;
        for [address, length] in pieces {
            if skipped < length {
                let length = (length - skipped).min(MAX_BYTES.saturating_sub(done));
                return (length > 0).then_some((address + skipped, length));
            }
            skipped -= length;
        }
        None
    }

    /// Returns the same call for the rest. `pointer` names the argument that points to the items, and
    /// gives their size. The argument `count` is their number.
    fn advanced(&self, pointer: Option<(usize, u64)>, count: usize) -> Option<Call> {
        let mut arguments = self.call.arguments;
        arguments[count] =
            arguments[count].min(MAX_BYTES).checked_sub(self.done).filter(|&left| left > 0)?;
        if let Some((pointer, size)) = pointer {
            arguments[pointer] += self.done * size;
        }
        Some((self.call.number, arguments))
    }

    fn piece(&self, number: i64, (address, length): (u64, u64), flags: i32) -> Rest {
        Rest::More((number, [self.call.arguments[0], address, length, flags as u64, 0, 0]))
    }

    fn send(&self, name: &'static str, buffer: Buffer, flags: i32) -> Option<Rest> {
        let piece = self.next_piece(buffer, self.done).filter(|_| flags & MSG_DONTWAIT == 0)?;
        Some(match self.descriptor(0) {
            Some(Descriptor::File | Descriptor::NonBlocking | Descriptor::Datagram) => return None,
            // Each call that sends without a copy is answered by a notification of its own.
            Some(_) if flags & libc::MSG_ZEROCOPY != 0 => Rest::Lost(name),
            // A call that has moved some bytes raises no SIGPIPE. It has also sent its address and
            // its control data.
            Some(Descriptor::Stream { .. } | Descriptor::UnknownSocket) => {
                self.piece(libc::SYS_sendto, piece, flags & !libc::MSG_FASTOPEN | MSG_NOSIGNAL)
            }
            Some(_) => self.piece(libc::SYS_write, piece, 0),
            None => Rest::Lost(name),
        })
    }

    fn receive(&self, name: &'static str, buffer: Buffer, flags: i32) -> Option<Rest> {
        let is_special = flags & (MSG_DONTWAIT | libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0;
        let (address, room) = self.next_piece(buffer, self.done).filter(|_| !is_special)?;
        let up_to = |minimum: u64| {
            Some((address, room.min(minimum.checked_sub(self.done).filter(|&left| left > 0)?)))
        };
        let waits_for_all = flags & MSG_WAITALL != 0;
        Some(match self.descriptor(0) {
            Some(Descriptor::Endless) => self.piece(libc::SYS_read, (address, room), 0),
            Some(Descriptor::Terminal { minimum, has_timer }) => {
                let piece = up_to(minimum)?;
                if has_timer { Rest::Lost(name) } else { self.piece(libc::SYS_read, piece, 0) }
            }
            Some(Descriptor::Stream { low_water, .. }) => {
                let piece = up_to(if waits_for_all { u64::MAX } else { low_water })?;
                match flags & MSG_PEEK {
                    0 => self.piece(
                        libc::SYS_recvfrom,
                        piece,
                        flags & !libc::MSG_CMSG_CLOEXEC | MSG_WAITALL,
                    ),
                    _ => Rest::Again,
                }
            }
            Some(Descriptor::UnknownSocket) | None if waits_for_all => Rest::Lost(name),
            _ => return None,
        })
    }

    fn receive_message(&self) -> Option<Rest> {
        let [_, message, flags, ..] = self.call.arguments;
        let rest = self.receive("recvmsg", self.vectors_of(message)?, flags as i32)?;
        match self.words(message + 32)? {
            [0, _] => Some(rest),
            // The rest may bring control data, but the size of the room for it has been overwritten.
            [_, 0] => Some(Rest::Lost("recvmsg")),
            // Control data ends a read by itself.
            _ => None,
        }
    }

    /// Returns the call for the messages that `sendmmsg` or `recvmmsg` has not got to.
    fn other_messages(&self, ending_flags: i32) -> Option<Rest> {
        let (number, mut arguments) = (self.call.number, self.call.arguments);
        arguments[2] = u64::from(arguments[2] as u32)
            .min(MAX_VECTORS)
            .checked_sub(self.done)
            .filter(|&left| left > 0)?;
        arguments[1] += self.done * MMSGHDR_BYTES;
        let waits = arguments[3] as i32 & ending_flags == 0
            && self.descriptor(0)? != Descriptor::NonBlocking;
        waits.then_some(Rest::More((number, arguments)))
    }

    fn send_messages(&self) -> Option<Rest> {
        let [_, messages, _, flags, ..] = self.call.arguments;
        let last = messages + (self.done - 1) * MMSGHDR_BYTES;
        let [sent] = self.words(last + 56)?;
        if self.next_piece(self.vectors_of(last)?, u64::from(sent as u32)).is_none() {
            return self.other_messages(MSG_DONTWAIT);
        }
        let waits =
            flags as i32 & MSG_DONTWAIT == 0 && self.descriptor(0) != Some(Descriptor::NonBlocking);
        waits.then_some(Rest::Lost("sendmmsg"))
    }

    fn receive_messages(&self) -> Option<Rest> {
        // The kernel writes back what is left of the timeout.
        let timeout = self.call.arguments[4];
        if timeout != 0 && self.words(timeout)? == [0, 0] {
            return None;
        }
        self.other_messages(MSG_DONTWAIT | libc::MSG_WAITFORONE | libc::MSG_ERRQUEUE)
    }

    /// `output` names the argument that is the descriptor to write to.
    fn splice(&self, name: &'static str, output: usize, rest: Call) -> Option<Rest> {
        match self.descriptor(output) {
            // A call that fills a pipe returns by itself once that is full.
            Some(Descriptor::Pipe | Descriptor::NonBlocking) => None,
            Some(_) => Some(Rest::More(rest)),
            None => Some(Rest::Lost(name)),
        }
    }
}
