//! Allocates buffers. Running out of memory is an answer here, and no failure of the device.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use wgpu::{Buffer, BufferUsages as Usage};

use crate::error::lock;

/// Where a driver puts a buffer.
#[derive(Clone, Copy)]
pub enum Heap {
    Device,
    /// The part of a card's memory that the host can write. Without Resizable BAR it has 256 MiB, and
    /// wgpu refuses a buffer that overfills it, however empty the rest is.
    Upload,
    /// The host's own memory.
    Readback,
}

/// What a device's buffers take, and the limits that its driver does not know of.
pub struct Ledger {
    /// By [`Heap`].
    pub used: [u64; 3],
    pub most: [u64; 3],
    pub most_in_all: u64,
    pub buffers_created: u64,
}

/// A buffer that is in the ledger until it is dropped.
pub struct Allocation {
    buffer: Buffer,
    heap: Heap,
    ledger: Arc<Mutex<Ledger>>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { used: [0; 3], most: [u64::MAX; 3], most_in_all: u64::MAX, buffers_created: 0 }
    }
}

impl Ledger {
    fn allows(&self, heap: Heap, bytes: u64) -> bool {
        self.used[heap as usize] + bytes <= self.most[heap as usize]
            && self.used.iter().sum::<u64>() + bytes <= self.most_in_all
    }
}

impl Heap {
    fn of(usage: Usage) -> Self {
        if usage.contains(Usage::MAP_WRITE) {
            Self::Upload
        } else if usage.contains(Usage::MAP_READ) {
            Self::Readback
        } else {
            Self::Device
        }
    }
}

/// None if there is no room. A buffer for uploads starts mapped.
///
/// All uploads go through such buffers, because wgpu loses the device if it finds no room for a
/// staging buffer of its own.
pub fn allocate(
    device: &wgpu::Device,
    ledger: &Arc<Mutex<Ledger>>,
    bytes: usize,
    usage: Usage,
) -> Option<Allocation> {
    let heap = Heap::of(usage);
    let size = bytes as u64;
    let mut totals = lock(ledger);
    if !totals.allows(heap, size) {
        return None;
    }
    let scope = device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
    let buffer = device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: usage.contains(Usage::MAP_WRITE),
    });
    if pollster::block_on(scope.pop()).is_some() {
        return None;
    }
    totals.used[heap as usize] += size;
    totals.buffers_created += 1;
    Some(Allocation { buffer, heap, ledger: ledger.clone() })
}

impl Deref for Allocation {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        lock(&self.ledger).used[self.heap as usize] -= self.buffer.size();
    }
}
