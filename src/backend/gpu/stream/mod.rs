//! Arrays on a GPU, and the work on them. An operation only queues its work. The host waits for the
//! device when it downloads, and that is also where an earlier failure shows.

mod arena;
mod frame;
mod pager;
mod queue;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};

use super::launch::Launch;
use super::{GpuContext, GpuFailure, NO_ROOM, blame};
use crate::error::{Result, catch_panic, lock};
use crate::format::Format;
#[cfg(test)]
pub use pager::HEADROOM_BYTES;
use pager::{ArrayContents, Id, Operands, Pager};
#[cfg(test)]
use queue::Counts;
#[cfg(test)]
pub use queue::DispatchHeader;
use queue::DispatchQueue;

pub struct Stream {
    gpu: GpuContext,
    pager: Mutex<Pager>,
    /// The formats whose decoders have passed their self-test.
    pub(super) trusted_decoders: Mutex<HashSet<Format>>,
}

/// Four-byte values for a device to work on.
pub struct Array {
    pub stream: Arc<Stream>,
    id: Id,
    len: usize,
}

/// What an operation reads beside its y. It may also write its state.
#[derive(Clone, Copy, Default)]
pub struct OperationInputs<'a> {
    pub x: Option<&'a Array>,
    pub side: Option<&'a Array>,
    pub state: Option<&'a Array>,
}

impl Stream {
    pub(super) fn new(gpu: &GpuContext) -> Result<Self> {
        let no_room = || blame(&gpu.name, NO_ROOM.into());
        let queue = DispatchQueue::new(gpu).ok_or_else(no_room)?;
        Ok(Self {
            gpu: gpu.clone(),
            pager: Pager::new(gpu, queue).into(),
            trusted_decoders: Mutex::default(),
        })
    }

    pub fn gpu(&self) -> &GpuContext {
        &self.gpu
    }

    /// Takes the device's memory now, for this many `bytes` of arrays with up to `longest` values
    /// each. Returns how many bytes it has, which are fewer if the device is full.
    pub fn reserve(&self, bytes: u64, longest: usize) -> u64 {
        let mut pager = self.pager();
        pager.reserve(bytes.div_ceil(4) as usize, longest.min(self.gpu.longest_array()));
        4 * pager.capacity() as u64
    }

    /// Whether the memory that it has taken is enough for any operation on arrays of this length.
    pub fn holds_operands(&self, len: usize) -> bool {
        self.pager().holds_operands(len)
    }

    pub fn zeros(self: &Arc<Self>, len: usize) -> Array {
        self.create(len, ArrayContents::Zeros)
    }

    /// For an operation that writes all of it, and reads none.
    pub(super) fn undefined(self: &Arc<Self>, len: usize) -> Array {
        self.create(len, ArrayContents::Undefined)
    }

    pub fn upload<T: bytemuck::Pod>(self: &Arc<Self>, values: &[T]) -> Array {
        let array = self.undefined(size_of_val(values).div_ceil(4));
        self.attempt(|pager| pager.upload(array.id, bytemuck::cast_slice(values)));
        array
    }

    /// Waits for the device once, however many arrays there are.
    pub fn download(&self, arrays: &[&Array]) -> Result<Vec<Vec<f32>>> {
        let ids: Vec<_> = arrays.iter().map(|array| array.id).collect();
        let values = self.attempt(|pager| pager.download(&ids));
        self.check()?;
        Ok(values.expect("`attempt` latches every failure"))
    }

    /// Fails if the device has.
    pub fn check(&self) -> Result<()> {
        self.gpu.check().map_err(|failure| blame(&self.gpu.name, failure))
    }

    fn create(self: &Arc<Self>, len: usize, contents: ArrayContents) -> Array {
        Array { stream: self.clone(), id: self.pager().create(len, contents), len }
    }

    /// Does nothing once the device has failed. A failure of `work` is latched.
    fn attempt<T>(&self, work: impl FnOnce(&mut Pager) -> Result<T, GpuFailure>) -> Option<T> {
        self.gpu.check().ok()?;
        // wgpu panics if the driver reports a lost device during a wait.
        let result = catch_panic(|| work(&mut self.pager())).flatten();
        result.map_err(|failure| self.gpu.fail(failure)).ok()
    }

    fn pager(&self) -> MutexGuard<'_, Pager> {
        lock(&self.pager)
    }
}

#[cfg(test)]
impl Stream {
    pub fn counts(&self) -> Counts {
        self.pager().queue.counts
    }

    /// Leaves out the dispatch with this serial number, and tells no one.
    pub fn drop_dispatch(&self, serial: u32) {
        self.pager().queue.dropped = Some(serial);
    }

    /// Lowers the multiply-adds that a dispatch may have, so that a small model meets the limit.
    pub fn limit_work(&self, multiply_adds: u64) {
        self.pager().queue.most_work = multiply_adds;
    }
}

impl Array {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn download(&self) -> Result<Vec<f32>> {
        Ok(self.stream.download(&[self])?.remove(0))
    }

    /// Queues an operation that has this array as its y.
    pub(super) fn launch(
        &self,
        launch: &Launch,
        OperationInputs { x, side, state }: OperationInputs,
    ) {
        let [x, side, state] = [x, side, state].map(|array| array.map(|array| array.id));
        self.stream.attempt(|pager| pager.launch(launch, Operands { x, side, y: self.id, state }));
    }

    /// Lets a device that is full drop its values. Ask [`Self::is_defined`] before each use.
    pub(super) fn make_disposable(&self) {
        self.stream.pager().make_disposable(self.id);
    }

    pub(super) fn is_defined(&self) -> bool {
        self.stream.pager().is_defined(self.id)
    }
}

impl Clone for Array {
    fn clone(&self) -> Self {
        let copy = self.stream.undefined(self.len);
        copy.launch(
            &Launch::copy(self.len),
            OperationInputs { side: Some(self), ..OperationInputs::default() },
        );
        copy
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        self.stream.pager().free(self.id);
    }
}
