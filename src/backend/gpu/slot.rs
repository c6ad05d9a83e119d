//! One set of buffers, and the round trip of a dispatch through them.

use std::ops::Range;
use std::sync::mpsc;

use bytemuck::{Pod, Zeroable};
use wgpu::{BindGroup, Buffer, BufferUsages as Usage, ComputePipeline, MapMode};

use super::clock::Clock;
use super::kernel::Kernel;
use super::memory::Allocation;
use super::{GpuContext, GpuFailure, bindings, describe};
use crate::backend::seconds::{Seconds, timed};
use crate::error::catch_panic;
use crate::format::{BlockGeometry, Format};

/// The twin of `Params` in `bindings.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Params {
    pub zero: u32,
    pub block_count: u32,
    pub blocks_per_row: u32,
    pub earlier_panels: u32,
    pub serial: u32,
}

/// The twin of `Report` in `bindings.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct KernelReport {
    pub serial: u32,
    pub redo: [u32; 8],
}

/// Room for the padding of the last block and the last workgroup.
const SLACK: usize = 1 << 16;

const PARAMS_BYTES: usize = 32;

pub const UPLOAD: Usage = Usage::MAP_WRITE.union(Usage::COPY_SRC);
pub const INPUT: Usage = Usage::STORAGE.union(Usage::COPY_DST);

pub struct EncodeDispatch<'a> {
    pub kernel: Kernel,
    pub pipeline: &'a ComputePipeline,
    pub source: &'a [u8],
    pub source_format: Format,
    /// If the last dispatch had the same `source` slice, it is unchanged and needs no upload.
    pub is_repeat: bool,
    pub columns: usize,
    pub side_inputs: &'a [f32],
    pub carry: Option<Carry<'a>>,
}

/// The extra work before and after the dispatch of a GPTQ panel.
pub struct Carry<'a> {
    pub earlier_panels: usize,
    /// Runs first, from `errors` to the source buffer.
    pub pipeline: &'a ComputePipeline,
    /// From [`Slot::bind_carry`].
    pub bind_group: &'a BindGroup,
    pub groups: usize,
    pub errors: &'a Buffer,
    /// Where the encoder's output has this panel's errors, which are then appended to `errors`.
    pub new_errors: Range<u64>,
}

struct Extent {
    block_count: usize,
    blocks_per_row: usize,
    /// With the padding of the last block.
    source_bytes: usize,
    groups: usize,
    encoded_bytes: usize,
}

impl EncodeDispatch<'_> {
    fn extent(&self) -> Extent {
        let BlockGeometry { block_len, block_bytes, .. } = self.kernel.geometry();
        let group_blocks = self.kernel.workgroup_blocks();
        let source_block_bytes = self.source_format.bytes_for(block_len);
        let block_count = self.source.len().div_ceil(source_block_bytes);
        let groups = block_count.div_ceil(group_blocks);
        Extent {
            block_count,
            blocks_per_row: self.columns.div_ceil(block_len),
            source_bytes: block_count * source_block_bytes,
            groups,
            encoded_bytes: groups * group_blocks * block_bytes,
        }
    }
}

pub struct Slot {
    pub gpu: GpuContext,
    /// Mapped whenever the slot is idle. Holds the three inputs end to end.
    upload: Allocation,
    /// The parameters, the source and the side inputs.
    inputs: [Allocation; 3],
    /// The blocks, and each workgroup's report.
    outputs: [Allocation; 2],
    /// Holds the two outputs and the timestamps end to end.
    readback: Allocation,
    bind_group: BindGroup,
    /// The host address and length of the source that was last uploaded.
    resident: (usize, usize),
    pub serial: u32,
    clock: Option<Clock>,
    /// Summed over all its dispatches.
    pub seconds: Seconds,
}

impl Slot {
    /// Allocates `capacity` bytes each for source and output, and a quarter for side inputs. None if
    /// the device has no room.
    pub fn new(gpu: &GpuContext, capacity: usize) -> Option<Self> {
        let data = capacity + SLACK;
        let side = capacity / 4;
        let reports = capacity / 32 + SLACK;
        let inputs = [
            gpu.allocate(PARAMS_BYTES, Usage::UNIFORM | Usage::COPY_DST)?,
            gpu.allocate(data, INPUT)?,
            gpu.allocate(side, INPUT)?,
        ];
        let output = Usage::STORAGE | Usage::COPY_SRC;
        let outputs = [gpu.allocate(data, output)?, gpu.allocate(reports, output)?];
        Some(Self {
            gpu: gpu.clone(),
            upload: gpu.allocate(PARAMS_BYTES + data + side, UPLOAD)?,
            readback: gpu.allocate(data + reports, Usage::MAP_READ | Usage::COPY_DST)?,
            bind_group: bind(gpu, inputs.iter().chain(&outputs)),
            inputs,
            outputs,
            resident: (0, 0),
            serial: 0,
            clock: Clock::new(gpu),
            seconds: Seconds::default(),
        })
    }

    /// Makes room for `side` bytes of side inputs beside `source` bytes. None if the device has none.
    pub fn reserve(&mut self, source: usize, side: usize) -> Option<()> {
        let side = side.next_multiple_of(16);
        if side as u64 > self.inputs[2].size() {
            self.inputs[2] = self.gpu.allocate(side, INPUT)?;
            self.bind_group = bind(&self.gpu, self.inputs.iter().chain(&self.outputs));
        }
        let upload = PARAMS_BYTES + source + side;
        if upload as u64 > self.upload.size() {
            self.upload = self.gpu.allocate(upload, UPLOAD)?;
        }
        Some(())
    }

    /// The bindings of GPTQ's carry, which hold until the next [`Self::reserve`].
    pub fn bind_carry(&self, errors: &Allocation) -> BindGroup {
        let [params, source, side_inputs] = &self.inputs;
        let [_, reports] = &self.outputs;
        bind(&self.gpu, [params, errors, side_inputs, source, reports])
    }

    /// Fills `output`, and returns the blocks that the shader could not make exact.
    pub fn run(
        &mut self,
        dispatch: &EncodeDispatch,
        output: &mut [u8],
    ) -> Result<Vec<usize>, GpuFailure> {
        // wgpu panics if the driver reports a lost device during a wait.
        let result = catch_panic(|| self.round_trip(dispatch, output));
        // The latch has the cause; other errors are only its consequences.
        self.gpu.check()?;
        result?
    }

    fn round_trip(
        &mut self,
        dispatch: &EncodeDispatch,
        output: &mut [u8],
    ) -> Result<Vec<usize>, GpuFailure> {
        let Extent { block_count, blocks_per_row, source_bytes, groups, encoded_bytes } =
            dispatch.extent();
        self.serial += 1;
        let params = Params {
            zero: 0,
            block_count: block_count as u32,
            blocks_per_row: blocks_per_row as u32,
            earlier_panels: dispatch.carry.as_ref().map_or(0, |it| it.earlier_panels as u32),
            serial: self.serial,
        };

        let source = (dispatch.source.as_ptr().addr(), dispatch.source.len());
        let is_resident =
            std::mem::replace(&mut self.resident, source) == source && dispatch.is_repeat;
        let inputs = [
            (bytemuck::bytes_of(&params), size_of::<Params>()),
            if is_resident { (&[], 0) } else { (dispatch.source, source_bytes) },
            (bytemuck::cast_slice(dispatch.side_inputs), size_of_val(dispatch.side_inputs)),
        ];

        let (mut commands, mut spent) =
            (self.gpu.device.create_command_encoder(&Default::default()), Seconds::default());
        let stamp = |commands: &mut _, index| {
            self.clock.iter().for_each(|clock| clock.stamp(commands, index))
        };
        stamp(&mut commands, 0);
        timed(&mut spent.upload, || self.upload(&mut commands, inputs))?;
        stamp(&mut commands, 1);
        self.compute(&mut commands, dispatch, groups);
        stamp(&mut commands, 2);
        let (reports_at, [encoded, reports]) = (encoded_bytes as u64, &self.outputs);
        let stamps_at = reports_at + (groups * size_of::<KernelReport>()) as u64;
        commands.copy_buffer_to_buffer(encoded, 0, &self.readback, 0, reports_at);
        commands.copy_buffer_to_buffer(
            reports,
            0,
            &self.readback,
            reports_at,
            stamps_at - reports_at,
        );
        self.clock.iter().for_each(|clock| clock.finish(&mut commands, &self.readback, stamps_at));
        let mut waited = Seconds::default();
        timed(&mut waited.kernel, || self.submit_and_wait(commands))?;

        let mapped =
            self.readback.get_mapped_range(..stamps_at + Clock::BYTES).map_err(describe)?;
        timed(&mut spent.download, || output.copy_from_slice(&mapped[..output.len()]));
        let reports: Vec<KernelReport> =
            bytemuck::pod_collect_to_vec(&mapped[encoded_bytes..stamps_at as usize]);
        spent +=
            self.clock.as_ref().map_or(waited, |clock| clock.read(&mapped[stamps_at as usize..]));
        self.seconds += spent;
        drop(mapped);
        self.readback.unmap();

        if reports.iter().any(|report| report.serial != self.serial) {
            return Err("a dispatch did not run to its end".into());
        }
        let group_blocks = dispatch.kernel.workgroup_blocks();
        let marked = reports.iter().enumerate().filter(|(_, report)| report.redo != [0; 8]);
        let blocks = marked.flat_map(|(group, report)| {
            let bits = (0..group_blocks).filter(|bit| report.redo[bit / 32] >> (bit % 32) & 1 == 1);
            bits.map(move |bit| group * group_blocks + bit)
        });
        // The last workgroup is filled up with copies of the last block.
        Ok(blocks.filter(|&block| block < block_count).collect())
    }

    fn compute(
        &self,
        commands: &mut wgpu::CommandEncoder,
        dispatch: &EncodeDispatch,
        groups: usize,
    ) {
        let mut pass = commands.begin_compute_pass(&Default::default());
        let mut run = |pipeline, bind_group: &BindGroup, groups: usize| {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bind_group, &[]);
            pass.dispatch_workgroups(groups as u32, 1, 1);
        };
        if let Some(carry) = &dispatch.carry {
            run(carry.pipeline, carry.bind_group, carry.groups);
        }
        run(dispatch.pipeline, &self.bind_group, groups);
        drop(pass);
        let [encoded, _] = &self.outputs;
        if let Some(Carry { earlier_panels, errors, new_errors, .. }) = &dispatch.carry {
            let len = new_errors.end - new_errors.start;
            let to = *earlier_panels as u64 * len;
            commands.copy_buffer_to_buffer(encoded, new_errors.start, errors, to, len);
        }
    }

    /// Sends each input to its buffer, padded with zeros to the given length.
    fn upload(
        &self,
        commands: &mut wgpu::CommandEncoder,
        inputs: [(&[u8], usize); 3],
    ) -> Result<(), GpuFailure> {
        let mut mapped = self.upload.get_mapped_range_mut(..).map_err(describe)?;
        let mut start = 0;
        for ((bytes, len), buffer) in inputs.into_iter().zip(&self.inputs) {
            mapped.slice(start..start + bytes.len()).copy_from_slice(bytes);
            mapped.slice(start + bytes.len()..start + len).fill(0);
            commands.copy_buffer_to_buffer(&self.upload, start as u64, buffer, 0, len as u64);
            start += len;
        }
        drop(mapped);
        self.upload.unmap();
        Ok(())
    }

    fn submit_and_wait(&self, commands: wgpu::CommandEncoder) -> Result<(), GpuFailure> {
        let (sender, mappings) = mpsc::channel();
        for (buffer, mode) in [(&self.upload, MapMode::Write), (&self.readback, MapMode::Read)] {
            let sender = sender.clone();
            commands
                .map_buffer_on_submit(buffer, mode, .., move |result| drop(sender.send(result)));
        }
        drop(sender);
        let index = self.gpu.queue.submit([commands.finish()]).ok_or("a submission was refused")?;
        let wait = wgpu::PollType::Wait { submission_index: Some(index), timeout: None };
        self.gpu.device.poll(wait).map_err(describe)?;
        self.gpu.check()?;
        // Another slot's poll may be the one that is running the callbacks.
        (0..2).try_for_each(|_| mappings.recv().map_err(describe)?.map_err(describe))
    }
}

/// The buffers are in the order of `bindings.wgsl`.
fn bind<'a>(gpu: &GpuContext, buffers: impl IntoIterator<Item = &'a Allocation>) -> BindGroup {
    let buffers = buffers.into_iter().map(|buffer| buffer.as_entire_buffer_binding());
    bindings::bind(&gpu.device, &gpu.layouts.encoder, buffers)
}
