//! Shares a few large buffers, the slabs, among many arrays.
//!
//! A device runs its dispatches in order, so what one array gives back can go to the next at once,
//! though the work on the first may not even have been submitted.

use std::collections::BTreeMap;

/// In words. Every array starts on a cache line.
const ALIGNMENT: usize = 64;

/// Some words of a buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub buffer: usize,
    pub start: usize,
    pub len: usize,
}

#[derive(Default)]
pub struct Arena {
    slabs: Vec<Slab>,
}

struct Slab {
    buffer: usize,
    len: usize,
    /// The length of each free stretch, by its start. No two touch.
    holes: BTreeMap<usize, usize>,
}

pub fn padded(len: usize) -> usize {
    len.max(1).next_multiple_of(ALIGNMENT)
}

impl Arena {
    pub fn add_slab(&mut self, buffer: usize, len: usize) {
        self.slabs.push(Slab { buffer, len, holes: [(0, len)].into() });
    }

    pub fn capacity(&self) -> usize {
        self.slabs.iter().map(|slab| slab.len).sum()
    }

    /// How many arrays of this length it would hold if it were empty.
    pub fn room_for(&self, len: usize) -> usize {
        self.slabs.iter().map(|slab| slab.len / padded(len)).sum()
    }

    /// From the smallest hole that fits, which keeps the large ones whole.
    pub fn take(&mut self, len: usize) -> Option<Region> {
        let needed = padded(len);
        let holes = self.slabs.iter().enumerate().flat_map(|(index, slab)| {
            slab.holes.iter().map(move |(&start, &hole_len)| (hole_len, index, start))
        });
        let (hole_len, index, start) = holes.filter(|&(hole_len, ..)| hole_len >= needed).min()?;
        let slab = &mut self.slabs[index];
        slab.holes.remove(&start);
        if hole_len > needed {
            slab.holes.insert(start + needed, hole_len - needed);
        }
        Some(Region { buffer: slab.buffer, start, len })
    }

    pub fn give_back(&mut self, region: Region) {
        let slab = self.slabs.iter_mut().find(|slab| slab.buffer == region.buffer);
        let holes = &mut slab.expect("a region comes from `take`").holes;
        let mut start = region.start;
        let mut end = start + padded(region.len);
        end += holes.remove(&end).unwrap_or(0);
        if let Some((&before, &len)) = holes.range(..start).next_back()
            && before + len == start
        {
            start = before;
        }
        holes.insert(start, end - start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_never_overlap_and_what_is_given_back_is_whole_again() {
        const SLAB_LEN: usize = 1 << 14;
        let mut arena = Arena::default();
        arena.add_slab(3, SLAB_LEN);
        arena.add_slab(5, SLAB_LEN);
        let mut random = fastrand::Rng::with_seed(0);
        let mut held: Vec<Region> = Vec::new();
        for _ in 0..2000 {
            let Some(new) = arena.take(random.usize(..3000)) else {
                arena.give_back(held.swap_remove(random.usize(..held.len())));
                continue;
            };
            let overlaps = |old: &Region| {
                old.buffer == new.buffer
                    && old.start < new.start + new.len
                    && new.start < old.start + old.len
            };
            assert!(new.start + new.len <= SLAB_LEN && !held.iter().any(overlaps), "{new:?}");
            held.push(new);
        }
        held.into_iter().for_each(|region| arena.give_back(region));
        let whole = [(); 3].map(|()| arena.take(SLAB_LEN).map(|region| region.buffer));
        assert_eq!(whole, [Some(3), Some(5), None]);
    }
}
