//! Handles the SIGBUS raised by reading a mapped file that was truncated, or whose disk fails.
//!
//! The handler maps zeros over the lost pages and marks the mapping. The reader carries on, and the
//! job fails with a message when it next checks its inputs. Windows does not let a mapped file be
//! truncated.

use std::iter::successors;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

/// Guards one mapping, and has to be dropped before it is unmapped.
pub struct Trap(&'static WatchedMapping);

/// A signal handler can take no lock, so the mappings are in a list that only grows.
struct WatchedMapping {
    /// Zero while the slot is free.
    start: AtomicUsize,
    end: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<Box<WatchedMapping>>,
}

static FIRST: WatchedMapping = WatchedMapping::free();

impl WatchedMapping {
    const fn free() -> Self {
        Self {
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
            has_faulted: AtomicBool::new(false),
            next: OnceLock::new(),
        }
    }
}

impl Trap {
    pub fn set(mapping: &[u8]) -> Self {
        #[cfg(unix)]
        handler::install();
        let start = mapping.as_ptr().addr();
        let mut slot = &FIRST;
        while slot.start.compare_exchange(0, start, SeqCst, SeqCst).is_err() {
            slot = slot.next.get_or_init(|| Box::new(WatchedMapping::free()));
        }
        slot.has_faulted.store(false, SeqCst);
        slot.end.store(start + mapping.len(), SeqCst);
        Self(slot)
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

#[cfg_attr(not(unix), expect(dead_code, reason = "only Unix has the signal"))]
fn slot_around(address: usize) -> Option<&'static WatchedMapping> {
    let mut slots = successors(Some(&FIRST), |slot| slot.next.get().map(Box::as_ref));
    slots.find(|slot| {
        let start = slot.start.load(SeqCst);
        // Reading `start` again rules out a slot that was reused between the two loads.
        (start..slot.end.load(SeqCst)).contains(&address) && slot.start.load(SeqCst) == start
    })
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "a signal handler")]
mod handler {
    use std::ffi::{c_int, c_void};
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering::SeqCst;
    use std::{mem, ptr};

    /// The previous SIGBUS handler, and the page size.
    static INSTALLED: OnceLock<(libc::sigaction, usize)> = OnceLock::new();

    pub fn install() {
        // SAFETY: All zeros is a valid `sigaction`, and `on_bus_error` has the signature that
        // SA_SIGINFO calls for.
        INSTALLED.get_or_init(|| unsafe {
            let [mut ours, mut earlier]: [libc::sigaction; 2] = mem::zeroed();
            ours.sa_sigaction = on_bus_error as *const () as usize;
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &ours, &mut earlier);
            (earlier, libc::sysconf(libc::_SC_PAGESIZE) as usize)
        });
    }

    /// On return, the instruction that faulted runs again.
    extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        let Some((earlier, page_size)) = INSTALLED.get() else { return };
        // SAFETY: The kernel passes a valid `info`. The pages that are replaced lie within a
        // read-only mapping of ours, which the faulting thread keeps alive by reading it.
        unsafe {
            let page = (*info).si_addr().map_addr(|address| address / page_size * page_size);
            if let Some(slot) = super::slot_around(page.addr()) {
                slot.has_faulted.store(true, SeqCst);
                let len = slot.end.load(SeqCst) - page.addr();
                let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
                if libc::mmap(page, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED {
                    return;
                }
            }
            // Not a fault that we can repair: restore the previous handler, which gets the retry.
            libc::sigaction(libc::SIGBUS, earlier, ptr::null_mut());
        }
    }
}
