//! Shares a GPU's slots among its workers. A slot is an [`Encoder`] with its buffers. A worker
//! holds one to upload, compute and download, but not while it reads or writes files.
//!
//! A device that is short of memory gets fewer slots, down to one.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Encoder, Gpu};
use crate::backend::seconds::Seconds;
use crate::error::{Result, lock};

pub struct Slots {
    cpu: Cpu,
    pool: Mutex<SlotPool>,
    returned: Condvar,
}

struct SlotPool {
    idle: Vec<Encoder>,
    /// Idle or leased.
    count: usize,
    most: usize,
    /// The time of those that have given their memory back.
    retired: Vec<Seconds>,
}

/// Returns its slot when dropped, even in a panic.
pub struct Lease<'a> {
    slots: &'a Slots,
    slot: Option<Encoder>,
}

impl Slots {
    /// They are made as they are needed.
    pub fn new(cpu: Cpu, most: usize) -> Self {
        let pool = SlotPool { idle: Vec::new(), count: 0, most, retired: Vec::new() };
        Self { cpu, pool: Mutex::new(pool), returned: Condvar::new() }
    }

    /// Waits until a slot is idle.
    pub fn lease(&self, gpu: &Gpu) -> Result<Lease<'_>> {
        let mut pool = self.pool();
        loop {
            if let Some(slot) = pool.idle.pop() {
                return Ok(Lease { slots: self, slot: Some(slot) });
            }
            if pool.count == pool.most {
                pool = self.returned.wait(pool).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            let new = match pool.count {
                0 => Some(Encoder::new(gpu, self.cpu)?),
                _ => Encoder::another(gpu, self.cpu),
            };
            match new {
                Some(slot) => {
                    pool.idle.push(slot);
                    pool.count += 1;
                }
                None => pool.most = pool.count,
            }
        }
    }

    /// The time of each slot that has been used, and is not leased now.
    pub fn seconds(&self) -> Vec<Seconds> {
        let pool = self.pool();
        pool.idle.iter().map(Encoder::seconds).chain(pool.retired.iter().copied()).collect()
    }

    fn pool(&self) -> MutexGuard<'_, SlotPool> {
        lock(&self.pool)
    }
}

impl Deref for Lease<'_> {
    type Target = Encoder;

    fn deref(&self) -> &Encoder {
        self.slot.as_ref().expect("a lease has its slot until it is dropped")
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut Encoder {
        self.slot.as_mut().expect("a lease has its slot until it is dropped")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let Some(slot) = self.slot.take() else { return };
        let mut pool = self.slots.pool();
        if slot.is_short_of_memory && pool.count > 1 {
            // Its memory goes to the others.
            pool.retired.push(slot.seconds());
            pool.count -= 1;
            pool.most = pool.count;
        } else {
            pool.idle.push(slot);
            self.slots.returned.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::backend::chunk::Search;
    use crate::backend::gpu::{Heap, Kernel, SideInputs};
    use crate::backend::testing::adapter;
    use crate::format::Format;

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

    /// Leases as many as there will ever be.
    fn lease_all<'a>(slots: &'a Slots, gpu: &Gpu) -> Vec<Lease<'a>> {
        let mut leases = vec![slots.lease(gpu).unwrap()];
        while leases.len() < slots.pool().most && Encoder::another(gpu, Cpu::detect()).is_some() {
            leases.push(slots.lease(gpu).unwrap());
        }
        leases
    }

    #[test]
    fn without_resizable_bar_the_slots_leave_room_for_a_model() {
        let Some(adapter) = adapter() else { return };
        // The whole heap, and what a busy desktop leaves of it.
        for (mebibytes, expected) in [(256, 8), (130, 3), (60, 1)] {
            let gpu = Gpu::open(&adapter).unwrap();
            gpu.limit(Heap::Upload, mebibytes << 20);
            let slots = Slots::new(Cpu::detect(), 8);
            let _tester = Encoder::for_self_tests(&gpu, Cpu::detect()).unwrap();
            assert_eq!(lease_all(&slots, &gpu).len(), expected);
            let stream = gpu.stream().unwrap();
            assert_eq!(stream.upload(&[1f32]).download().unwrap(), [1.0]);
        }
    }

    #[test]
    fn a_slot_that_finds_no_memory_gives_its_own_back_unless_it_is_the_last() {
        let Some(adapter) = adapter() else { return };
        let gpu = Gpu::open(&adapter).unwrap();
        let slots = Slots::new(Cpu::detect(), 3);
        let from = Format::F16;
        let format = Format::Q4_1;
        let kernel = Kernel::Encode { from, format, weighted: true, search: Search::Gptq };
        let bytes = from.to_bytes(&[0.5; 4 * 1024]);
        let side_inputs = SideInputs::new(4, 1024);
        let chunk = side_inputs.chunk(kernel, &bytes, from).unwrap();

        let mut leases = lease_all(&slots, &gpu);
        leases[0].prepare(kernel).unwrap();
        let of_three = gpu.bytes_in(Heap::Device);
        gpu.limit(Heap::Device, 0);
        for mut lease in leases {
            lease.encode(chunk, &mut vec![0; chunk.encoded_bytes()]).unwrap().unwrap();
        }
        assert!(2 * gpu.bytes_in(Heap::Device) < of_three);
        assert_eq!(lease_all(&slots, &gpu).len(), 1);
    }
}
