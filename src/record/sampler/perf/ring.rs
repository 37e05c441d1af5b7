//! One CPU's sampling event, and the buffer that the kernel shares with us for it.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::libc::CLOCK_MONOTONIC;
use perf_event_open_sys::bindings::*;
use perf_event_open_sys::ioctls;

use crate::record::kernel::host::{ARCHITECTURE, page_size};
use crate::unwind::PerfRecords;

/// A record's size is 16 bits, and the registers need some of that.
const MAX_STACK_BYTES: usize = 63 << 10;

#[derive(Clone, Copy)]
pub struct Settings {
    pub frequency: u32,
    /// Whether time in the kernel is sampled too.
    pub kernel: bool,
    pub build_ids: bool,
    pub ring_bytes: usize,
}

pub enum Failure {
    Open(Errno),
    Map,
}

pub struct Ring {
    event: OwnedFd,
    cpu: i32,
    /// A page of control fields, and then the data.
    map: MmapRaw,
    data_bytes: usize,
    /// A record that wraps around the ring's end is joined here.
    joined: Vec<u8>,
}

impl Ring {
    pub fn open(cpu: i32, settings: Settings) -> Result<Self, Failure> {
        let event = open_event(0, cpu, settings).map_err(Failure::Open)?;
        let map = MmapOptions::new()
            .len(page_size() + settings.ring_bytes)
            .map_raw(&event)
            .map_err(|_| Failure::Map)?;
        Ok(Self { event, cpu, map, data_bytes: settings.ring_bytes, joined: Vec::new() })
    }

    /// Returns an event that writes the samples of a running thread to this ring, once it is enabled.
    pub fn add_thread(&self, tid: u32, settings: Settings) -> Result<OwnedFd, Errno> {
        let event = open_event(tid, self.cpu, settings)?;
        // SAFETY: the request takes a descriptor, and touches no memory.
        #[expect(unsafe_code)]
        Errno::result(unsafe { ioctls::SET_OUTPUT(event.as_raw_fd(), self.event.as_raw_fd()) })?;
        Ok(event)
    }

    /// Hands over each whole record that has arrived, and frees its room.
    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        let base = self.map.as_mut_ptr();
        // SAFETY: both fields are aligned words in the first page, which lives as long as `self`.
        #[expect(unsafe_code)]
        let [head, tail] = [
            offset_of!(perf_event_mmap_page, data_head),
            offset_of!(perf_event_mmap_page, data_tail),
        ]
        .map(|offset| unsafe { AtomicU64::from_ptr(base.add(offset).cast()) });
        let (end, mut position) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        let (data_start, data_bytes) = (self.map.len() - self.data_bytes, self.data_bytes);
        let piece = |position: u64, length: usize| {
            let offset = position as usize % data_bytes;
            // SAFETY: the slice lies within the map, and between tail and head, where the kernel
            // does not write until the tail has moved on.
            #[expect(unsafe_code)]
            unsafe {
                std::slice::from_raw_parts(
                    base.add(data_start + offset),
                    length.min(data_bytes - offset),
                )
            }
        };
        while position < end {
            // Records are aligned to 8 bytes, so a header never wraps.
            let header = piece(position, 8);
            let length = usize::from(u16::from_ne_bytes([header[6], header[7]])).max(8);
            let first = piece(position, length);
            if first.len() == length {
                take(first);
            } else {
                self.joined.clear();
                self.joined.extend_from_slice(first);
                self.joined.extend_from_slice(piece(0, length - first.len()));
                take(&self.joined);
            }
            position += length as u64;
        }
        tail.store(end, Ordering::Release);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// The thread 0 is the calling one.
fn open_event(tid: u32, cpu: i32, settings: Settings) -> Result<OwnedFd, Errno> {
    let (mut attributes, flags) = (attributes(settings), PERF_FLAG_FD_CLOEXEC.into());
    // SAFETY: `attributes` outlives the call, and a descriptor that it returns is ours alone.
    #[expect(unsafe_code)]
    unsafe {
        let fd =
            perf_event_open_sys::perf_event_open(&raw mut attributes, tid as i32, cpu, -1, flags);
        Ok(OwnedFd::from_raw_fd(Errno::result(fd)?))
    }
}

/// This also enables the events that new threads have inherited from it.
pub fn enable(event: &OwnedFd) {
    // SAFETY: the request takes a number, and touches no memory.
    #[expect(unsafe_code)]
    unsafe {
        ioctls::ENABLE(event.as_raw_fd(), 0);
    }
}

/// The format of this machine's rings.
pub fn records() -> PerfRecords {
    PerfRecords::new(ARCHITECTURE)
}

/// A ring should hold 32 samples. A small one holds as few as 8, or stacks would be too short.
fn stack_bytes(ring_bytes: usize) -> usize {
    (ring_bytes / 32).clamp(8 << 10, MAX_STACK_BYTES).min(ring_bytes / 8)
}

fn attributes(settings: Settings) -> perf_event_attr {
    let mut attributes = perf_event_attr {
        type_: PERF_TYPE_SOFTWARE,
        size: size_of::<perf_event_attr>() as u32,
        config: PERF_COUNT_SW_CPU_CLOCK.into(),
        sample_type: records().sample_type(),
        sample_regs_user: records().sampled_registers(),
        // Each sample takes this much room, however little of it is filled.
        sample_stack_user: stack_bytes(settings.ring_bytes) as u32,
        clockid: CLOCK_MONOTONIC,
        ..Default::default()
    };
    attributes.__bindgen_anon_1.sample_period = 1_000_000_000 / u64::from(settings.frequency);
    attributes.__bindgen_anon_2.wakeup_watermark = settings.ring_bytes as u32 / 8;
    attributes.set_watermark(1);
    attributes.set_disabled(1);
    attributes.set_enable_on_exec(1);
    attributes.set_inherit(1);
    attributes.set_exclude_kernel((!settings.kernel).into());
    attributes.set_exclude_hv(1);
    attributes.set_mmap(1);
    attributes.set_mmap2(1);
    attributes.set_build_id(settings.build_ids.into());
    attributes.set_comm(1);
    attributes.set_comm_exec(1);
    attributes.set_task(1);
    attributes.set_sample_id_all(1);
    attributes.set_use_clockid(1);
    attributes
}
