//! Gathers dispatches into submissions.
//!
//! A submission is one copy from the host to the inbox, one compute pass, and one copy from the
//! outbox to the host. The host fills the next frames while the device works on this one.

use std::collections::{HashMap, VecDeque};

use bytemuck::{Pod, Zeroable};
use wgpu::{BindGroup, BufferUsages as Usage, ComputePipeline};

use super::arena::Region;
use super::frame::Frame;
use crate::backend::gpu::bindings::bind;
use crate::backend::gpu::launch::{Launch, Operation};
use crate::backend::gpu::memory::Allocation;
use crate::backend::gpu::{GpuContext, GpuFailure, Kernel};

const FRAMES: usize = 4;

/// What a submission takes up, and brings down. All the frames fill an eighth of a 256 MiB upload heap.
const TRANSFER_WORDS: usize = 2 << 20;

/// So that the device starts while the host is still recording.
const MOST_DISPATCHES: usize = 512;

/// The multiply-adds in a dispatch, and in a submission. Windows resets a GPU that is busy for 2 s,
/// and integrated graphics at 100 GFLOPS does this many in 0.4 s.
const MOST_WORK: u64 = 20_000_000_000;

/// In one dimension of a dispatch, on every device.
const MOST_GROUPS: usize = 65_535;

/// A uniform binding starts at a multiple of this. A dispatch has two: its header and its arguments.
const UNIFORM_BYTES: usize = 256;
const UNIFORMS_BYTES: usize = MOST_DISPATCHES * 2 * UNIFORM_BYTES;

/// The first two buffers. The slabs follow.
const INBOX: usize = 0;
const OUTBOX: usize = 1;

/// The twin of `Header` in `model/common.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DispatchHeader {
    pub serial: u32,
    pub first_group: u32,
    /// The start and the length of each operand.
    pub x: [u32; 2],
    pub side: [u32; 2],
    pub y: [u32; 2],
    pub state: [u32; 2],
}

/// Where the arrays of a dispatch are.
#[derive(Clone, Copy)]
pub struct Regions {
    pub x: Option<Region>,
    pub side: Option<Region>,
    pub y: Region,
    pub state: Option<Region>,
}

/// What a queue has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub dispatches: u32,
    pub passes: u32,
    pub bind_groups: u32,
    /// How often the host has let the device run dry, to wait for a result.
    pub round_trips: u32,
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    /// The multiply-adds of the largest dispatch.
    pub most_work: u64,
}

pub struct DispatchQueue {
    gpu: GpuContext,
    buffers: Vec<Allocation>,
    uniforms: Allocation,
    receipt: Allocation,
    /// By the buffers of x, side, y and state.
    bind_groups: HashMap<[usize; 4], BindGroup>,
    /// The first is being filled, and the others follow from the oldest to the newest.
    frames: VecDeque<Frame>,
    pending: Pending,
    /// What has been downloaded, in the order of the requests.
    received: Vec<f32>,
    pub most_work: u64,
    pub counts: Counts,
    /// The serial number of a dispatch that is left out, as if the driver had dropped it.
    #[cfg(test)]
    pub dropped: Option<u32>,
}

/// The next submission.
#[derive(Default)]
struct Pending {
    dispatches: Vec<QueuedDispatch>,
    uniforms: Vec<u8>,
    work: u64,
    inbox_words: usize,
    outbox_words: usize,
}

struct QueuedDispatch {
    pipeline: ComputePipeline,
    bind_group: BindGroup,
    groups: u32,
}

impl DispatchQueue {
    /// None if the device has no room for it.
    pub fn new(gpu: &GpuContext) -> Option<Self> {
        let transfer_bytes = 4 * TRANSFER_WORDS;
        let frame = |_| Frame::new(gpu, UNIFORMS_BYTES + transfer_bytes, transfer_bytes);
        Some(Self {
            gpu: gpu.clone(),
            buffers: vec![
                gpu.allocate(transfer_bytes, Usage::STORAGE | Usage::COPY_DST)?,
                gpu.allocate(transfer_bytes, Usage::STORAGE | Usage::COPY_SRC)?,
            ],
            uniforms: gpu.allocate(UNIFORMS_BYTES, Usage::UNIFORM | Usage::COPY_DST)?,
            receipt: gpu.allocate(Frame::RECEIPT_BYTES, Usage::STORAGE | Usage::COPY_SRC)?,
            bind_groups: HashMap::new(),
            frames: (0..FRAMES).map(frame).collect::<Option<_>>()?,
            pending: Pending::default(),
            received: Vec::new(),
            most_work: MOST_WORK,
            counts: Counts::default(),
            #[cfg(test)]
            dropped: None,
        })
    }

    /// Returns the number by which a [`Region`] names it.
    pub fn add_buffer(&mut self, buffer: Allocation) -> usize {
        self.buffers.push(buffer);
        self.buffers.len() - 1
    }

    /// Queues an operation, cut into as many equal dispatches as the limits require.
    pub fn launch(&mut self, launch: &Launch, regions: Regions) -> Result<(), GpuFailure> {
        let most_groups = (self.most_work / launch.work_per_group).clamp(1, MOST_GROUPS as u64);
        let dispatches = launch.groups.div_ceil(most_groups as usize);
        for index in 0..dispatches {
            let first_group = launch.groups * index / dispatches;
            let groups = launch.groups * (index + 1) / dispatches - first_group;
            self.make_room(groups as u64 * launch.work_per_group)?;
            self.record(launch, regions, first_group, groups)?;
        }
        Ok(())
    }

    pub fn clear(&mut self, y: Region) -> Result<(), GpuFailure> {
        self.launch(&Launch::clear(y.len), Regions { x: None, side: None, y, state: None })
    }

    /// `bytes` may end in the middle of the last word.
    pub fn upload(&mut self, bytes: &[u8], to: Region) -> Result<(), GpuFailure> {
        self.counts.uploaded_bytes += bytes.len() as u64;
        for (index, piece) in bytes.chunks(4 * TRANSFER_WORDS).enumerate() {
            let len = piece.len().div_ceil(4);
            if self.pending.inbox_words + len > TRANSFER_WORDS {
                self.submit()?;
            }
            self.make_room(0)?;
            let from = Region { buffer: INBOX, start: self.pending.inbox_words, len };
            self.frames[0].write(UNIFORMS_BYTES + 4 * from.start, piece)?;
            self.pending.inbox_words += len;
            self.transfer(from, Region { start: to.start + index * TRANSFER_WORDS, len, ..to })?;
        }
        Ok(())
    }

    /// Asks for a region, which the next [`Self::receive`] returns.
    pub fn request(&mut self, from: Region) -> Result<(), GpuFailure> {
        self.counts.downloaded_bytes += 4 * from.len as u64;
        for first in (0..from.len).step_by(TRANSFER_WORDS) {
            let len = TRANSFER_WORDS.min(from.len - first);
            if self.pending.outbox_words + len > TRANSFER_WORDS {
                self.submit()?;
            }
            self.make_room(0)?;
            let to = Region { buffer: OUTBOX, start: self.pending.outbox_words, len };
            self.pending.outbox_words += len;
            self.transfer(Region { start: from.start + first, len, ..from }, to)?;
        }
        Ok(())
    }

    /// Waits for all the work so far, and returns the regions that were requested, end to end.
    pub fn receive(&mut self) -> Result<Vec<f32>, GpuFailure> {
        self.counts.round_trips += 1;
        self.submit()?;
        for frame in &mut self.frames {
            frame.finish(&self.gpu, &mut self.received)?;
        }
        Ok(std::mem::take(&mut self.received))
    }

    /// A copy from the inbox or to the outbox. It has to be in the submission that has its data.
    fn transfer(&mut self, from: Region, to: Region) -> Result<(), GpuFailure> {
        let launch = Launch::copy(from.len);
        let regions = Regions { x: None, side: Some(from), y: to, state: None };
        self.record(&launch, regions, 0, launch.groups)
    }

    /// Starts another submission if this one cannot take one more dispatch, of so much `work`.
    fn make_room(&mut self, work: u64) -> Result<(), GpuFailure> {
        let is_full = self.pending.dispatches.len() == MOST_DISPATCHES
            || self.pending.work + work > self.most_work;
        if is_full { self.submit() } else { Ok(()) }
    }

    fn record(
        &mut self,
        launch: &Launch,
        Regions { x, side, y, state }: Regions,
        first_group: usize,
        groups: usize,
    ) -> Result<(), GpuFailure> {
        let work = groups as u64 * launch.work_per_group;
        self.counts.dispatches = self.counts.dispatches.wrapping_add(1);
        self.counts.most_work = self.counts.most_work.max(work);
        // A binding needs a buffer even if it is unused.
        let operands = [x, side, Some(y), state].map(|region| region.unwrap_or(y));
        let [x, side, y, state] = operands.map(|region| [region.start as u32, region.len as u32]);
        let header = DispatchHeader {
            serial: self.counts.dispatches,
            first_group: first_group as u32,
            x,
            side,
            y,
            state,
        };
        #[cfg(test)]
        let groups = if self.dropped == Some(header.serial) { 0 } else { groups };

        let dispatch = QueuedDispatch {
            pipeline: self.pipeline(launch.operation)?,
            bind_group: self.bind_group(operands.map(|region| region.buffer)),
            groups: groups as u32,
        };
        let pending = &mut self.pending;
        for uniform in [bytemuck::bytes_of(&header), bytemuck::cast_slice(&launch.arguments)] {
            pending.uniforms.extend(uniform);
            pending.uniforms.resize(pending.uniforms.len().next_multiple_of(UNIFORM_BYTES), 0);
        }
        pending.dispatches.push(dispatch);
        pending.work += work;
        Ok(())
    }

    fn pipeline(&self, operation: Operation) -> Result<ComputePipeline, GpuFailure> {
        // These are tested through the stream, before a model runs on it.
        self.gpu.pipeline(Kernel::Model(operation), |_| Ok(()))
    }

    fn bind_group(&mut self, operands: [usize; 4]) -> BindGroup {
        let create = || {
            self.counts.bind_groups += 1;
            let uniforms = [0, UNIFORM_BYTES as u64].map(|offset| wgpu::BufferBinding {
                buffer: &self.uniforms,
                offset,
                size: wgpu::BufferSize::new(UNIFORM_BYTES as u64),
            });
            let storage = operands.iter().map(|&index| &self.buffers[index]).chain([&self.receipt]);
            let storage = storage.map(|buffer| buffer.as_entire_buffer_binding());
            bind(&self.gpu.device, &self.gpu.layouts.model, uniforms.into_iter().chain(storage))
        };
        self.bind_groups.entry(operands).or_insert_with(create).clone()
    }

    fn submit(&mut self) -> Result<(), GpuFailure> {
        let pending = std::mem::take(&mut self.pending);
        if pending.dispatches.is_empty() {
            return Ok(());
        }
        self.counts.passes += 1;
        let frame = &mut self.frames[0];
        frame.write(0, &pending.uniforms)?;

        let mut commands = self.gpu.device.create_command_encoder(&Default::default());
        let uniform_bytes = pending.uniforms.len() as u64;
        commands.copy_buffer_to_buffer(&frame.upload, 0, &self.uniforms, 0, uniform_bytes);
        commands.copy_buffer_to_buffer(
            &frame.upload,
            UNIFORMS_BYTES as u64,
            &self.buffers[INBOX],
            0,
            4 * pending.inbox_words as u64,
        );
        let mut pass = commands.begin_compute_pass(&Default::default());
        for (index, dispatch) in pending.dispatches.iter().enumerate() {
            let offset = (index * 2 * UNIFORM_BYTES) as u32;
            pass.set_pipeline(&dispatch.pipeline);
            pass.set_bind_group(0, &dispatch.bind_group, &[offset; 2]);
            pass.dispatch_workgroups(dispatch.groups, 1, 1);
        }
        drop(pass);
        let receipt_bytes = Frame::RECEIPT_BYTES as u64;
        commands.copy_buffer_to_buffer(
            &self.buffers[OUTBOX],
            0,
            &frame.readback,
            receipt_bytes,
            4 * pending.outbox_words as u64,
        );
        commands.copy_buffer_to_buffer(&self.receipt, 0, &frame.readback, 0, receipt_bytes);
        frame.submit(&self.gpu, commands, self.counts.dispatches, pending.outbox_words)?;

        // This waits only if the device still has all the other frames to do.
        self.frames.rotate_left(1);
        self.frames[0].finish(&self.gpu, &mut self.received)
    }
}
