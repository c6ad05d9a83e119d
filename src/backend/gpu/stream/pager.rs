//! Decides where each array is.
//!
//! An array gets its place on the device when an operation needs it. If the device is full, those
//! that were used longest ago move to the host, and come back when they are needed again. So only
//! the operands of one operation ever have to fit.

use std::cmp::Reverse;
use std::collections::HashMap;

use wgpu::BufferUsages as Usage;

use super::arena::{Arena, Region, padded};
use super::queue::{DispatchQueue, Regions};
use crate::backend::gpu::launch::Launch;
use crate::backend::gpu::{GpuContext, GpuFailure, NO_ROOM};

/// The most large arrays that one operation has.
const OPERANDS: usize = 3;

/// In words. Windows moves whole buffers when it pages, so a slab stays well under a card's memory.
const LONGEST_SLAB: usize = 1 << 28;
const SHORTEST_SLAB: usize = 1 << 18;

/// What the slabs leave of the device's memory: enough for one encoder to do GPTQ.
pub const HEADROOM_BYTES: usize = 256 << 20;

pub type Id = u64;

pub enum ArrayContents {
    /// It has not been written yet, or it was disposable and is gone.
    Undefined,
    Zeros,
    OnDevice(Region),
    OnHost(Vec<f32>),
}

struct ArrayEntry {
    len: usize,
    contents: ArrayContents,
    /// Its owner can upload it again, so it is dropped rather than moved to the host.
    is_disposable: bool,
    last_use: u64,
}

/// The arrays of an operation.
#[derive(Clone, Copy)]
pub struct Operands {
    pub x: Option<Id>,
    pub side: Option<Id>,
    pub y: Id,
    pub state: Option<Id>,
}

pub struct Pager {
    gpu: GpuContext,
    pub queue: DispatchQueue,
    arena: Arena,
    arrays: HashMap<Id, ArrayEntry>,
    /// Counts up with each new array and each use of one.
    clock: u64,
    /// The device has refused a slab, and is not asked again until the next reservation.
    is_full: bool,
}

impl Pager {
    pub fn new(gpu: &GpuContext, queue: DispatchQueue) -> Self {
        Self {
            gpu: gpu.clone(),
            queue,
            arena: Arena::default(),
            arrays: HashMap::new(),
            clock: 0,
            is_full: false,
        }
    }

    /// Adds slabs until they have this many words and hold the operands of any operation on arrays
    /// of up to `longest`, or until the device is full.
    pub fn reserve(&mut self, words: usize, longest: usize) {
        self.is_full = false;
        let mut most = LONGEST_SLAB.max(longest);
        while (self.capacity() < words || !self.holds_operands(longest)) && most >= SHORTEST_SLAB {
            let len = words.saturating_sub(self.capacity()).max(longest).min(most);
            if !self.add_slab(len) {
                most = len / 2;
                self.is_full = true;
            } else if len < longest && self.capacity() >= words {
                // More slabs of this size would not hold the longest array either.
                break;
            }
        }
    }

    pub fn capacity(&self) -> usize {
        self.arena.capacity()
    }

    pub fn holds_operands(&self, len: usize) -> bool {
        self.arena.room_for(len) >= OPERANDS
    }

    pub fn create(&mut self, len: usize, contents: ArrayContents) -> Id {
        self.clock += 1;
        let entry = ArrayEntry { len, contents, is_disposable: false, last_use: self.clock };
        self.arrays.insert(self.clock, entry);
        self.clock
    }

    pub fn free(&mut self, id: Id) {
        self.vacate(id);
        self.arrays.remove(&id);
    }

    pub fn make_disposable(&mut self, id: Id) {
        self.entry(id).is_disposable = true;
    }

    pub fn is_defined(&self, id: Id) -> bool {
        !matches!(self.arrays[&id].contents, ArrayContents::Undefined)
    }

    pub fn upload(&mut self, id: Id, bytes: &[u8]) -> Result<(), GpuFailure> {
        self.bring_in(&[id])?;
        self.queue.upload(bytes, self.region(id))
    }

    pub fn launch(&mut self, launch: &Launch, operands: Operands) -> Result<(), GpuFailure> {
        let Operands { x, side, y, state } = operands;
        self.bring_in(&Vec::from_iter([x, side, Some(y), state].into_iter().flatten()))?;
        let [x, side, state] = [x, side, state].map(|id| id.map(|id| self.region(id)));
        self.queue.launch(launch, Regions { x, side, y: self.region(y), state })
    }

    /// With one round trip for all of them.
    pub fn download(&mut self, ids: &[Id]) -> Result<Vec<Vec<f32>>, GpuFailure> {
        for id in ids {
            if let ArrayContents::OnDevice(region) = self.arrays[id].contents {
                self.queue.request(region)?;
            }
        }
        let mut received = self.queue.receive()?;
        let values = |id| match &self.arrays[id].contents {
            ArrayContents::OnDevice(region) if region.len == received.len() => {
                std::mem::take(&mut received)
            }
            ArrayContents::OnDevice(region) => received.split_off(received.len() - region.len),
            ArrayContents::OnHost(values) => values.clone(),
            ArrayContents::Zeros | ArrayContents::Undefined => vec![0.0; self.arrays[id].len],
        };
        // From the last to the first, so that each is cut off the end.
        let mut all: Vec<_> = ids.iter().rev().map(values).collect();
        all.reverse();
        Ok(all)
    }

    /// Gives all the operands a place on the device.
    fn bring_in(&mut self, operands: &[Id]) -> Result<(), GpuFailure> {
        if self.try_to_bring_in(operands)? {
            return Ok(());
        }
        // Those that are there may stand where a longer one has to go.
        operands.iter().try_for_each(|&id| self.move_to_host(id))?;
        if self.try_to_bring_in(operands)? {
            return Ok(());
        }
        Err(NO_ROOM.into())
    }

    fn try_to_bring_in(&mut self, operands: &[Id]) -> Result<bool, GpuFailure> {
        let mut longest_first = operands.to_vec();
        longest_first.sort_by_key(|id| Reverse(self.arrays[id].len));
        for id in longest_first {
            self.clock += 1;
            self.entry(id).last_use = self.clock;
            if matches!(self.arrays[&id].contents, ArrayContents::OnDevice(_)) {
                continue;
            }
            let Some(region) = self.find_room(self.arrays[&id].len, operands)? else {
                return Ok(false);
            };
            match std::mem::replace(&mut self.entry(id).contents, ArrayContents::OnDevice(region)) {
                ArrayContents::Zeros => self.queue.clear(region)?,
                ArrayContents::OnHost(values) => {
                    self.queue.upload(bytemuck::cast_slice(&values), region)?
                }
                ArrayContents::Undefined | ArrayContents::OnDevice(_) => {}
            }
        }
        Ok(true)
    }

    /// In the slabs as they are, or in a new one, or in the place of arrays other than the `operands`.
    fn find_room(&mut self, len: usize, operands: &[Id]) -> Result<Option<Region>, GpuFailure> {
        loop {
            if let Some(region) = self.arena.take(len) {
                return Ok(Some(region));
            }
            if len > self.gpu.longest_array() {
                return Err(format!("its buffers cannot hold an array of {len} values"));
            }
            if !self.is_full {
                self.is_full = !self.add_slab(len.max(self.capacity() / 4)) && !self.add_slab(len);
                continue;
            }
            let is_movable = |(id, entry): &(&Id, &ArrayEntry)| {
                matches!(entry.contents, ArrayContents::OnDevice(_)) && !operands.contains(id)
            };
            let oldest = self.arrays.iter().filter(is_movable).min_by_key(|(_, it)| it.last_use);
            match oldest {
                Some((&id, entry)) if entry.is_disposable => self.vacate(id),
                Some((&id, _)) => self.move_to_host(id)?,
                None => return Ok(None),
            }
        }
    }

    /// Returns whether the device had room for it, and for the headroom beside it.
    fn add_slab(&mut self, len: usize) -> bool {
        let len = padded(len).max(SHORTEST_SLAB).min(self.gpu.longest_array());
        let Some(buffer) = self.gpu.allocate(4 * len, Usage::STORAGE) else { return false };
        if !self.gpu.has_room(HEADROOM_BYTES, Usage::STORAGE) {
            return false;
        }
        self.arena.add_slab(self.queue.add_buffer(buffer), len);
        true
    }

    fn move_to_host(&mut self, id: Id) -> Result<(), GpuFailure> {
        if let ArrayContents::OnDevice(region) = self.arrays[&id].contents {
            self.queue.request(region)?;
            let values = self.queue.receive()?;
            self.vacate(id);
            self.entry(id).contents = ArrayContents::OnHost(values);
        }
        Ok(())
    }

    fn vacate(&mut self, id: Id) {
        let contents = std::mem::replace(&mut self.entry(id).contents, ArrayContents::Undefined);
        if let ArrayContents::OnDevice(region) = contents {
            self.arena.give_back(region);
        }
    }

    fn region(&self, id: Id) -> Region {
        let ArrayContents::OnDevice(region) = self.arrays[&id].contents else {
            unreachable!("the operands have been brought in")
        };
        region
    }

    fn entry(&mut self, id: Id) -> &mut ArrayEntry {
        self.arrays.get_mut(&id).expect("an array has its entry until it is dropped")
    }
}
