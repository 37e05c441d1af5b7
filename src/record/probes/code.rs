//! Puts stubs into a process, and edits its code. Stubs are unmapped only when soprof leaves a
//! process, since nothing else proves that no copy of the code still leads to them.

use std::io;
use std::ops::Range;

use nix::libc;

use super::layout::Layout;
use crate::patch::{self, Edit};
use crate::record::kernel::host::page_size;
use crate::record::kernel::{Kernel, Tid};
use crate::record::tracer::Remote;

/// What the hook or the stubs leave of a mapping is kept for small objects, which then need no system call.
pub const MIN_MAPPING: u64 = 128 << 10;
const LONGEST_WRITE: u64 = 1 << 20;
/// Stubs are aligned as AArch64's `adrp` needs it.
const ALIGNMENT: u64 = 4096;

/// Maps this many `bytes` for code, within reach of the addresses `near`.
pub fn map_near(
    remote: &mut Remote,
    layout: &Layout,
    near: &Range<u64>,
    bytes: u64,
) -> io::Result<u64> {
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
    let access = (libc::PROT_READ | libc::PROT_EXEC) as u64;
    for place in layout.places_near(remote.kernel, near, bytes) {
        // Another thread may have taken the place. Before Linux 4.17 the call then maps elsewhere.
        match remote.syscall(libc::SYS_mmap, &[place, bytes, access, flags, u64::MAX]) {
            Ok(start) if start == place => return Ok(place),
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Err(io::Error::other("there are no free addresses near it"))
}

/// Takes this many `bytes` from the start of `spare`, if they fit and are within reach of `near`.
pub fn take_spare(
    kernel: &dyn Kernel,
    spare: &mut Range<u64>,
    near: &Range<u64>,
    bytes: u64,
) -> Option<u64> {
    let place = spare.start.next_multiple_of(ALIGNMENT);
    let span = near.end.max(place + bytes) - near.start.min(place);
    (place + bytes <= spare.end && span <= patch::reach(kernel.machine())).then(|| {
        spare.start = place + bytes;
        place
    })
}

/// Makes the `edits`, which must be in order, to an object with this `bias`. No thread may be in the
/// code. Nothing is written unless all the code is as it was when the edits were planned.
pub fn apply<E: Iterator<Item = Edit>>(
    kernel: &dyn Kernel,
    tid: Tid,
    bias: u64,
    edits: impl Fn() -> E,
) -> io::Result<()> {
    check(kernel, tid, bias, edits())?;
    for run in runs(edits()) {
        let (start, mut bytes) =
            read_run(kernel, tid, bias, &run).ok_or_else(|| not_as_in_file(kernel, tid))?;
        for edit in &run {
            bytes[(edit.address - start) as usize..][..edit.bytes().len()]
                .copy_from_slice(edit.bytes());
        }
        kernel.write(tid, start.wrapping_add(bias), &bytes)?;
    }
    Ok(())
}

/// Fails unless the code is as it was when the `edits` were planned.
pub fn check(
    kernel: &dyn Kernel,
    tid: Tid,
    bias: u64,
    edits: impl Iterator<Item = Edit>,
) -> io::Result<()> {
    holds(kernel, tid, bias, edits, Edit::original)
        .then_some(())
        .ok_or_else(|| not_as_in_file(kernel, tid))
}

/// A process that has just been killed has no code at all, and no maps.
fn not_as_in_file(kernel: &dyn Kernel, tid: Tid) -> io::Error {
    let other = || io::Error::other("its code in memory is not that in its file");
    Layout::read(kernel, tid).err().unwrap_or_else(other)
}

/// Undoes the `edits`, but for those that the program has written over.
pub fn revert(kernel: &dyn Kernel, tid: Tid, bias: u64, edits: impl Iterator<Item = Edit>) {
    for run in runs(edits) {
        let Some((start, mut bytes)) = read_run(kernel, tid, bias, &run) else { continue };
        for edit in &run {
            let place = &mut bytes[(edit.address - start) as usize..][..edit.bytes().len()];
            if place == edit.bytes() {
                place.copy_from_slice(edit.original());
            }
        }
        let _ = kernel.write(tid, start.wrapping_add(bias), &bytes);
    }
}

/// Whether the process's memory has the `expected` bytes at each of the `edits`.
pub fn holds(
    kernel: &dyn Kernel,
    tid: Tid,
    bias: u64,
    edits: impl Iterator<Item = Edit>,
    expected: fn(&Edit) -> &[u8],
) -> bool {
    runs(edits).all(|run| {
        read_run(kernel, tid, bias, &run).is_some_and(|(start, bytes)| {
            run.iter()
                .all(|edit| bytes[(edit.address - start) as usize..].starts_with(expected(edit)))
        })
    })
}

/// Groups edits that lie close together. Pages without any stay shared with the file.
fn runs(edits: impl Iterator<Item = Edit>) -> impl Iterator<Item = Vec<Edit>> {
    let (mut edits, page) = (edits.peekable(), page_size() as u64);
    std::iter::from_fn(move || {
        let mut run = vec![edits.next()?];
        let limit = run[0].address + LONGEST_WRITE;
        while let Some(near) =
            edits.next_if(|next| next.address < limit.min(run[run.len() - 1].address + page))
        {
            run.push(near);
        }
        Some(run)
    })
}

/// Returns the ELF address at which a run starts, and the bytes that it spans.
fn read_run(kernel: &dyn Kernel, tid: Tid, bias: u64, run: &[Edit]) -> Option<(u64, Vec<u8>)> {
    let (start, last) = (run.first()?.address, run.last()?);
    let length = (last.address - start) as usize + last.bytes().len();
    Some((start, kernel.read(tid, start.wrapping_add(bias), length)))
        .filter(|read| read.1.len() == length)
}
