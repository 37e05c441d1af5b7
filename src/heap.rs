//! Asks for huge pages where a large report would otherwise spend its time in page faults.

use nix::libc;

/// Makes room for up to `count` more items, in huge pages where that is many. Without them, the
/// benchmark on libLLVM takes 16% longer.
pub fn reserve_large<T>(items: &mut Vec<T>, count: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    // It is only a guess at the need, so failing to meet it is no error.
    let _ = items.try_reserve(count);
    let room = items.spare_capacity_mut();
    let start = room.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(HUGE_PAGE);
    if let length @ HUGE_PAGE.. = size_of_val(room).saturating_sub(skipped) {
        // SAFETY: the range lies within the vector's own room, and the advice changes no content.
        #[expect(unsafe_code)]
        unsafe {
            libc::madvise(
                start.add(skipped).cast(),
                length / HUGE_PAGE * HUGE_PAGE,
                libc::MADV_HUGEPAGE,
            );
        }
    }
}

/// Readies the main thread's heap for a large report, by taking room in huge pages and giving it
/// back untouched. Without this, the benchmarks on 5,000 and 50,000 functions take 20% longer.
pub fn prepare() {
    // glibc maps a large block by itself. But once one of up to 32 MiB was freed, it takes blocks
    // of that size from the heap, and keeps twice as much there when they are freed.
    for megabytes in [&[31][..], &[29, 29]] {
        let mut room = vec![Vec::<u8>::new(); megabytes.len()];
        for (block, megabytes) in room.iter_mut().zip(megabytes) {
            reserve_large(block, megabytes << 20);
        }
    }
}
