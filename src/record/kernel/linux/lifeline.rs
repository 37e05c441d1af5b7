//! Tells a tracee, without a system call of its own, whether soprof is still there.
//!
//! The first word of a shared page holds the ID of the watching thread, and is on that thread's list
//! of robust futexes. However the thread ends, the kernel then clears the ID.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use memmap2::{MmapMut, MmapRaw};
use nix::libc;
use nix::unistd::gettid;

use crate::record::kernel::host::page_size;

/// The kernel walks no more entries of the list than this.
const MAX_ENTRIES: usize = 2048;

/// The kernel's `robust_list_head`.
#[repr(C)]
struct Head {
    first: AtomicUsize,
    futex_offset: usize,
    pending: usize,
}

/// An entry is two pages. The first is private and holds the link, so no tracee can change the list.
/// The second is shared while it is in use. Entries are never unmapped, since the kernel reads them.
#[derive(Default)]
pub struct RobustList {
    head: Cell<Option<&'static Head>>,
    entries: Cell<usize>,
    unused: RefCell<Vec<*mut u8>>,
}

/// The first page of a shared file, whose first word is a lifeline.
pub struct SharedPage {
    list: Rc<RobustList>,
    entry: *mut u8,
}

impl RobustList {
    fn head(&self) -> io::Result<&'static Head> {
        if let Some(head) = self.head.get() {
            return Ok(head);
        }
        let head =
            &*Box::leak(Box::new(Head { first: 0.into(), futex_offset: page_size(), pending: 0 }));
        // The list is a ring.
        head.first.store(std::ptr::from_ref(head) as usize, Ordering::Release);
        // SAFETY: `head` lives for ever. This replaces libc's list, but the thread takes no robust mutex.
        #[expect(unsafe_code)]
        if unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<Head>()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        self.head.set(Some(head));
        Ok(head)
    }

    fn new_entry(&self) -> io::Result<*mut u8> {
        if self.entries.get() == MAX_ENTRIES {
            return Err(io::Error::other(format!(
                "{MAX_ENTRIES} programs are being counted already"
            )));
        }
        let (head, mut pages) = (self.head()?, MmapMut::map_anon(2 * page_size())?);
        pages[..size_of::<usize>()]
            .copy_from_slice(&head.first.load(Ordering::Relaxed).to_ne_bytes());
        let entry = ManuallyDrop::new(MmapRaw::from(pages)).as_mut_ptr();
        head.first.store(entry as usize, Ordering::Release);
        self.entries.set(self.entries.get() + 1);
        Ok(entry)
    }
}

impl SharedPage {
    /// `file` must be at least one page long.
    pub fn new(list: &Rc<RobustList>, file: &File) -> io::Result<Self> {
        let unused = list.unused.borrow_mut().pop();
        let entry = unused.map_or_else(|| list.new_entry(), Ok)?;
        map_second_page(entry, libc::MAP_SHARED, file.as_raw_fd())?;
        let page = Self { list: list.clone(), entry };
        page.words()[0].store(gettid().as_raw() as u32, Ordering::Release);
        Ok(page)
    }

    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the page is mapped for as long as `self` lives, and is only accessed atomically.
        #[expect(unsafe_code)]
        unsafe {
            std::slice::from_raw_parts(self.entry.add(page_size()).cast(), page_size() / 4)
        }
    }
}

impl Drop for SharedPage {
    fn drop(&mut self) {
        self.words()[0].store(0, Ordering::Release);
        if map_second_page(self.entry, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1).is_ok() {
            self.list.unused.borrow_mut().push(self.entry);
        }
    }
}

fn map_second_page(entry: *mut u8, flags: i32, descriptor: i32) -> io::Result<()> {
    let (size, access) = (page_size(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: this replaces a page of the entry's own, to which no reference exists.
    #[expect(unsafe_code)]
    let mapped = unsafe {
        libc::mmap(entry.add(size).cast(), size, access, flags | libc::MAP_FIXED, descriptor, 0)
    };
    if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
}
