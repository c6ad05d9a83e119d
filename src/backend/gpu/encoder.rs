//! Encodes chunks on a GPU, and has the CPU redo the blocks that may not be bit-exact there.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use wgpu::ComputePipeline;

use super::panels::{self, Panels};
use super::slot::{EncodeDispatch, INPUT, Slot, UPLOAD};
use super::{Gpu, GpuFailure, Kernel, NO_ROOM, blame, self_test};
use crate::backend::chunk::{BadWeight, Chunk, Search};
use crate::backend::cpu::{Cpu, LANES, column_costs};
use crate::backend::gptq::PANEL;
use crate::backend::seconds::Seconds;
use crate::error::Result;

/// Larger slots copy no faster.
const SLOT_BYTES: usize = 16 << 20;

/// Enough for the self-test of any kernel.
const SELF_TEST_BYTES: usize = 4 << 20;

/// What a slot other than the first has to leave in each heap, for a model's transfers and for GPTQ.
const SPARE_BYTES: usize = 64 << 20;

/// The importance of a longer row would not fit in a slot's side inputs.
const LONGEST_ROW: usize = SLOT_BYTES / 32;

/// Drivers reset a GPU that is busy for about a second, so batches are kept well below that.
const BATCH_TIME: Duration = Duration::from_millis(100);
const SMALLEST_BATCH: usize = 1 << 18;
const LARGEST_BATCH: usize = SLOT_BYTES / 2;

/// One thread's handle on a GPU. Several of them overlap copying, computing and writing.
pub struct Encoder {
    gpu: Gpu,
    cpu: Cpu,
    slot: Slot,
    panels: Option<Panels>,
    /// The batch size that each kernel has reached so far. Their speeds differ a hundredfold.
    batch_weights: HashMap<Kernel, usize>,
    /// The device had no room for what the latest batch needed, so the CPU encoded it.
    pub is_short_of_memory: bool,
}

impl Encoder {
    pub fn new(gpu: &Gpu, cpu: Cpu) -> Result<Self> {
        Self::with_capacity(gpu, cpu, SLOT_BYTES)
    }

    /// One that may only [`Self::prepare`] kernels.
    pub fn for_self_tests(gpu: &Gpu, cpu: Cpu) -> Result<Self> {
        Self::with_capacity(gpu, cpu, SELF_TEST_BYTES)
    }

    /// A further one, if the device has memory to spare.
    pub fn another(gpu: &Gpu, cpu: Cpu) -> Option<Self> {
        let encoder = Self::new(gpu, cpu).ok()?;
        let leaves_enough = gpu.has_room(SPARE_BYTES, UPLOAD) && gpu.has_room(SPARE_BYTES, INPUT);
        leaves_enough.then_some(encoder)
    }

    fn with_capacity(gpu: &Gpu, cpu: Cpu, capacity: usize) -> Result<Self> {
        let slot = Slot::new(gpu, capacity);
        let slot = gpu.check().and(slot.ok_or(NO_ROOM.into()));
        Ok(Self {
            gpu: gpu.clone(),
            cpu,
            slot: slot.map_err(|failure| blame(&gpu.name, failure))?,
            panels: None,
            batch_weights: HashMap::new(),
            is_short_of_memory: false,
        })
    }

    /// A good number of weights for a chunk with rows of `columns`, which all of `kernels` will
    /// encode. A larger chunk is safe, since each kernel cuts it into its own batches.
    pub fn batch_weights(&self, kernels: &[Kernel], columns: usize) -> usize {
        let weights = |&kernel: &Kernel| match kernel {
            Kernel::Encode { search: Search::Gptq, .. } => {
                (self.allowed(kernel) / PANEL).min(panels::most_rows(columns)) * columns
            }
            _ => self.allowed(kernel),
        };
        kernels.iter().map(weights).min().unwrap_or(LARGEST_BATCH)
    }

    /// How many weights one submission may have.
    fn allowed(&self, kernel: Kernel) -> usize {
        self.batch_weights.get(&kernel).copied().unwrap_or(SMALLEST_BATCH)
    }

    pub fn seconds(&self) -> Seconds {
        self.slot.seconds
    }

    pub fn prepare(&mut self, kernel: Kernel) -> Result<ComputePipeline> {
        let gpu = self.gpu.clone();
        let cpu = self.cpu;
        let has_gptq = matches!(kernel, Kernel::Encode { search: Search::Gptq, .. });
        if has_gptq && self.panels.is_none() {
            // The self-test of each GPTQ encoder covers this kernel too.
            self.panels = Some(Panels::new(gpu.prepare(Kernel::Carry, |_| Ok(()))?));
        }
        gpu.prepare(kernel, |pipeline| {
            self_test::check_encoder(kernel, cpu, |chunk, output| {
                self.dispatch(pipeline, chunk, output)
            })
        })
    }

    /// Fills `output` as [`Cpu::encode`] does, and returns how many blocks the CPU had to redo.
    /// The outer error is a failure of the device, and the inner one a bad weight.
    pub fn encode(&mut self, chunk: Chunk, output: &mut [u8]) -> Result<Result<usize, BadWeight>> {
        if chunk.lacks_outer_scales() {
            return match self.cpu.outer_scales(chunk) {
                Ok(scales) => self.encode(Chunk { row_scales: &scales, ..chunk }, output),
                Err(bad_weight) => Ok(Err(bad_weight)),
            };
        }
        if chunk.columns > LONGEST_ROW {
            return Ok(self.leave_to_cpu(chunk, output));
        }

        let kernel = Kernel::for_chunk(&chunk);
        let pipeline = self.prepare(kernel)?;
        // With GPTQ a submission is one panel, and the last takes up to twice the mean time.
        let (most_rows, width, submissions) = match chunk.gptq {
            Some(_) => (panels::most_rows(chunk.columns), PANEL, chunk.columns.div_ceil(2 * PANEL)),
            None => {
                (SLOT_BYTES / chunk.row_bytes().max(chunk.encoded_row_bytes()), chunk.columns, 1)
            }
        };
        let (mut first, mut redone) = (0, 0);
        while first < chunk.rows() {
            let allowed = self.allowed(kernel);
            // Round up to whole bands, as the engine does for chunks, or a tiny batch is left over.
            let rows = allowed.div_ceil(width).next_multiple_of(LANES).min(most_rows);
            let batch = chunk.slice(first..chunk.rows().min(first + rows));
            let output = &mut output[first * chunk.encoded_row_bytes()..][..batch.encoded_bytes()];
            self.is_short_of_memory = !self.make_room(batch);
            let on_cpu = if self.is_short_of_memory {
                self.leave_to_cpu(batch, output)
            } else {
                let started = Instant::now();
                let inexact = self
                    .dispatch(&pipeline, batch, output)
                    .map_err(|failure| blame(&self.gpu.name, failure))?;
                let took = started.elapsed() / submissions as u32;
                self.batch_weights.insert(kernel, adapt(allowed, batch.rows() * width, took));
                self.redo(batch, &inexact, output).map(|()| inexact.len())
            };
            match on_cpu {
                Ok(blocks) => redone += blocks,
                Err(bad_weight) => return Ok(Err(bad_weight)),
            }
            first += batch.rows();
        }
        Ok(Ok(redone))
    }

    /// Only GPTQ needs more than a slot has from the start.
    fn make_room(&mut self, chunk: Chunk) -> bool {
        match &mut self.panels {
            Some(panels) if chunk.gptq.is_some() => {
                panels.make_room(&mut self.slot, chunk).is_some()
            }
            _ => true,
        }
    }

    /// Returns how many blocks that were.
    fn leave_to_cpu(&self, chunk: Chunk, output: &mut [u8]) -> Result<usize, BadWeight> {
        self.cpu.encode(chunk, output)?;
        Ok(chunk.rows() * chunk.columns / chunk.to.geometry().block_len)
    }

    /// Lets a kernel take full batches, as on a device that has been fast at it.
    #[cfg(test)]
    pub fn trust(&mut self, kernel: Kernel) {
        self.batch_weights.insert(kernel, LARGEST_BATCH);
    }

    #[cfg(test)]
    pub fn submissions(&self) -> u32 {
        self.slot.serial
    }

    fn dispatch(
        &mut self,
        pipeline: &ComputePipeline,
        chunk: Chunk,
        output: &mut [u8],
    ) -> Result<Vec<usize>, GpuFailure> {
        if let Some((gptq, panels)) = chunk.gptq.zip(self.panels.as_mut()) {
            return panels.encode(&mut self.slot, pipeline, chunk, gptq, output);
        }
        let mut side_inputs: Vec<f32> =
            panels::grid_of(chunk).iter().map(|&point| point.into()).collect();
        let kernel = Kernel::for_chunk(&chunk);
        match chunk.importance {
            Some(importance) if chunk.search.is_high_effort() => side_inputs
                .extend(importance.chunks(chunk.to.geometry().block_len).flat_map(column_costs)),
            Some(importance) if chunk.to.uses_importance() => side_inputs.extend(importance),
            _ => {}
        }
        if chunk.needs_row_mean_square() {
            // A GPU is slow at one long sum in a fixed order.
            side_inputs.extend(self.cpu.row_mean_squares(chunk));
        }
        side_inputs.extend(bytemuck::cast_slice::<_, f32>(chunk.row_scales));
        let dispatch = EncodeDispatch {
            kernel,
            pipeline,
            source: chunk.bytes,
            source_format: chunk.from,
            is_repeat: chunk.is_repeat,
            columns: chunk.columns,
            side_inputs: &side_inputs,
            carry: None,
        };
        self.slot.run(&dispatch, output)
    }

    /// Replaces the given blocks, which are in order, with the CPU's.
    fn redo(&self, chunk: Chunk, blocks: &[usize], output: &mut [u8]) -> Result<(), BadWeight> {
        if chunk.to.is_float() && !blocks.is_empty() {
            return self.cpu.encode(chunk, output);
        }
        let layout = chunk.to.geometry();
        let band_blocks = LANES * chunk.columns / layout.block_len;
        for blocks in blocks.chunk_by(|a, b| a / band_blocks == b / band_blocks) {
            let first_row = blocks[0] / band_blocks * LANES;
            let band = chunk.slice(first_row..chunk.rows().min(first_row + LANES));
            let mut encoded = vec![0; band.encoded_bytes()];
            self.cpu.encode(band, &mut encoded)?;
            for block in blocks {
                let exact =
                    &encoded[block % band_blocks * layout.block_bytes..][..layout.block_bytes];
                output[block * layout.block_bytes..][..layout.block_bytes].copy_from_slice(exact);
            }
        }
        Ok(())
    }
}

/// The next batch size, given that a batch of `weights`, under the limit `allowed`, `took` so long.
fn adapt(allowed: usize, weights: usize, took: Duration) -> usize {
    if took > BATCH_TIME {
        (weights / 2).max(SMALLEST_BATCH)
    } else if 2 * took < BATCH_TIME {
        allowed.max(2 * weights).min(LARGEST_BATCH)
    } else {
        allowed
    }
}
