//! Large arrays of floats whose memory is reused.
//!
//! An allocator returns a large block to the system as soon as it is freed, and the next block is
//! faulted in page by page. For a model's activations, those faults take a third of the run time,
//! and more with more cores. So while a [`Reuse`] exists, a freed [`Buffer`] goes to a pool, and
//! serves the next request of about its size.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;
use rayon::prelude::*;

/// Smaller buffers bypass the pool, since the allocator already reuses small blocks.
const LEAST_BYTES: usize = 1 << 16;

/// How many values a thread fills or copies at a time.
const TASK_LEN: usize = 1 << 18;

static POOL: Mutex<Pool> = Mutex::new(Pool { idle: Vec::new(), users: 0, lent: 0, most_lent: 0 });

#[derive(Default)]
pub struct Buffer(Storage);

enum Storage {
    Heap(Vec<f32>),
    /// Memory from the pool. The map may have room for more than `len` values.
    Mapped {
        map: MmapMut,
        len: usize,
    },
}

/// A guard that turns pooling on. Freed buffers are kept as long as any `Reuse` exists.
pub struct Reuse(());

struct Pool {
    /// The freed maps, oldest first.
    idle: Vec<MmapMut>,
    users: usize,
    /// The bytes that are in use now.
    lent: usize,
    most_lent: usize,
}

impl Buffer {
    /// Returns a buffer with arbitrary contents, for a caller that overwrites all of it.
    pub fn unfilled(len: usize) -> Self {
        let bytes = len * size_of::<f32>();
        if bytes < LEAST_BYTES {
            return vec![0.0; len].into();
        }
        Self(Storage::Mapped { map: pool().lend(bytes), len })
    }

    pub fn zeros(len: usize) -> Self {
        let mut buffer = Self::unfilled(len);
        if let Storage::Mapped { .. } = buffer.0 {
            buffer.par_chunks_mut(TASK_LEN).for_each(|part| part.fill(0.0));
        }
        buffer
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut buffer = Self::unfilled(values.len());
        let parts = buffer.par_chunks_mut(TASK_LEN).zip(values.par_chunks(TASK_LEN));
        parts.for_each(|(copy, part)| copy.copy_from_slice(part));
        buffer
    }
}

impl Pool {
    fn lend(&mut self, bytes: usize) -> MmapMut {
        let fitting = (0..self.idle.len())
            .rev()
            .filter(|&index| (bytes..=bytes + bytes / 4).contains(&self.idle[index].len()));
        if let Some(index) = fitting.min_by_key(|&index| self.idle[index].len()) {
            self.lent += self.idle[index].len();
            return self.idle.remove(index);
        }
        self.lent += bytes;
        self.most_lent = self.most_lent.max(self.lent);
        // Unmap the oldest idle buffers until the pool is within its limit.
        let room = self.most_lent + Reuse::most_idle(self.most_lent as u64) as usize - self.lent;
        let mut idle_bytes: usize = self.idle.iter().map(|map| map.len()).sum();
        while idle_bytes > room {
            idle_bytes -= self.idle.remove(0).len();
        }
        map_anew(bytes)
    }

    fn take_back(&mut self, map: MmapMut) {
        self.lent -= map.len();
        if self.users > 0 {
            self.idle.push(map);
        }
    }
}

/// Maps fresh memory. If there is none, it aborts as any other failed allocation does.
fn map_anew(bytes: usize) -> MmapMut {
    let failure = |_| handle_alloc_error(Layout::array::<u8>(bytes).unwrap_or(Layout::new::<u8>()));
    let map = MmapMut::map_anon(bytes).unwrap_or_else(failure);
    // Huge pages take one fault for 2 MiB. A kernel without them refuses, which does no harm.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    map
}

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Reuse {
    /// How many bytes the pool may hold beyond the `peak` bytes in use. Some slack is needed
    /// because attention, the FFN and GPTQ run in turn, each with buffers of different sizes.
    pub fn most_idle(peak: u64) -> u64 {
        peak.min(384 << 20).max(peak / 8)
    }

    pub fn begin() -> Self {
        pool().users += 1;
        Self(())
    }
}

impl Drop for Reuse {
    fn drop(&mut self) {
        let mut pool = pool();
        pool.users -= 1;
        if pool.users == 0 {
            pool.idle.clear();
            pool.most_lent = pool.lent;
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Storage::Mapped { map, .. } = std::mem::take(&mut self.0) {
            pool().take_back(map);
        }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl From<Vec<f32>> for Buffer {
    fn from(values: Vec<f32>) -> Self {
        Self(Storage::Heap(values))
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self::copy_of(self)
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &self.0 {
            Storage::Heap(values) => values,
            Storage::Mapped { map, len } => &bytemuck::cast_slice(map)[..*len],
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        match &mut self.0 {
            Storage::Heap(values) => values,
            Storage::Mapped { map, len } => &mut bytemuck::cast_slice_mut(map)[..*len],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_lends_again_what_fits_and_stays_near_its_peak() {
        let mut pool = Pool { idle: Vec::new(), users: 1, lent: 0, most_lent: 0 };
        let mut first = pool.lend(8 * LEAST_BYTES);
        first[0] = 7;
        pool.take_back(first);
        let again = pool.lend(7 * LEAST_BYTES);
        assert_eq!(again[0], 7);
        pool.take_back(again);

        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..100 {
            let map = pool.lend(random.usize(1..=8) * LEAST_BYTES);
            let idle: usize = pool.idle.iter().map(|map| map.len()).sum();
            assert!(idle + map.len() <= 16 * LEAST_BYTES);
            pool.take_back(map);
        }
    }

    #[test]
    fn zeros_are_zeros_in_reused_memory() {
        let _reuse = Reuse::begin();
        for _ in 0..3 {
            let mut buffer = Buffer::zeros(LEAST_BYTES + 1);
            assert!(buffer.iter().all(|&value| value == 0.0));
            buffer.fill(1.0);
        }
    }
}
