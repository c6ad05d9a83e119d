//! Shares a GPU's slots among its workers. A slot is an [`Encoder`] with its buffers. A worker
//! holds one to upload, compute and download, but not while it reads or writes files.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Encoder, Gpu};
use crate::backend::seconds::Seconds;
use crate::error::Result;

pub struct Slots<'a> {
    cpu: Cpu,
    /// The idle slots. `None` stands for one that has not been needed yet, and has no buffers.
    idle: Mutex<Vec<Option<Encoder<'a>>>>,
    returned: Condvar,
}

/// Returns its slot when dropped, even in a panic.
pub struct Lease<'s, 'a> {
    slots: &'s Slots<'a>,
    slot: Option<Encoder<'a>>,
}

impl<'a> Slots<'a> {
    pub fn new(cpu: Cpu, count: usize) -> Self {
        Self { cpu, idle: Mutex::new((0..count).map(|_| None).collect()), returned: Condvar::new() }
    }

    /// Waits until a slot is idle.
    pub fn lease(&self, gpu: &'a Gpu) -> Result<Lease<'_, 'a>> {
        let idle = self.returned.wait_while(self.idle(), |idle| idle.is_empty());
        let slot = idle.unwrap_or_else(PoisonError::into_inner).pop().flatten();
        let mut lease = Lease { slots: self, slot };
        if lease.slot.is_none() {
            lease.slot = Some(Encoder::new(gpu, self.cpu)?);
        }
        Ok(lease)
    }

    /// The time of each slot that is idle and has been used.
    pub fn seconds(&self) -> Vec<Seconds> {
        self.idle().iter().flatten().map(Encoder::seconds).collect()
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Option<Encoder<'a>>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<'a> Deref for Lease<'_, 'a> {
    type Target = Encoder<'a>;

    fn deref(&self) -> &Encoder<'a> {
        self.slot.as_ref().expect("a lease is handed out with its slot")
    }
}

impl<'a> DerefMut for Lease<'_, 'a> {
    fn deref_mut(&mut self) -> &mut Encoder<'a> {
        self.slot.as_mut().expect("a lease is handed out with its slot")
    }
}

impl Drop for Lease<'_, '_> {
    fn drop(&mut self) {
        self.slots.idle().push(self.slot.take());
        self.slots.returned.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::backend::testing::adapter;

    #[test]
    fn slots_are_made_as_they_are_needed_and_never_beyond_their_number() {
        let Some(adapter) = adapter() else { return };
        let gpu = Gpu::open(&adapter).unwrap();
        let slots = Slots::new(Cpu::detect(), 2);
        (0..3).for_each(|_| drop(slots.lease(&gpu).unwrap()));
        assert_eq!(slots.seconds().len(), 1);

        let pair = Barrier::new(2);
        let hold_beside_another = || {
            let _lease = slots.lease(&gpu).unwrap();
            pair.wait();
        };
        thread::scope(|scope| (0..12).for_each(|_| _ = scope.spawn(hold_beside_another)));
        assert_eq!(slots.seconds().len(), 2);
    }
}
