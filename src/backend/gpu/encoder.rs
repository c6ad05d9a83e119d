//! Encodes chunks on a GPU, and has the CPU redo the blocks that may not be bit-exact there.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use wgpu::ComputePipeline;

use super::panels::{self, Panels};
use super::slot::{Dispatch, Slot};
use super::{Failure, Gpu, Kernel, blame, self_test};
use crate::backend::chunk::{BadWeight, Chunk, Search};
use crate::backend::cpu::{Cpu, LANES, column_costs};
use crate::backend::gptq::PANEL;
use crate::backend::seconds::Seconds;
use crate::error::Result;

/// Larger slots copy no faster.
const SLOT_BYTES: usize = 16 << 20;

/// The importance of a longer row would not fit in a slot's side inputs.
const LONGEST_ROW: usize = SLOT_BYTES / 32;

/// Drivers reset a GPU that is busy for about a second, so batches are kept well below that.
const BATCH_TIME: Duration = Duration::from_millis(100);
const SMALLEST_BATCH: usize = 1 << 18;
const LARGEST_BATCH: usize = SLOT_BYTES / 2;

/// One thread's handle on a GPU. Several of them overlap copying, computing and writing.
pub struct Encoder<'a> {
    gpu: &'a Gpu,
    cpu: Cpu,
    slot: Slot<'a>,
    panels: Option<Panels>,
    /// The batch size that each kernel has reached so far. Their speeds differ a hundredfold.
    batch_weights: HashMap<Kernel, usize>,
}

impl<'a> Encoder<'a> {
    pub fn new(gpu: &'a Gpu, cpu: Cpu) -> Result<Self> {
        let slot = Slot::new(gpu, SLOT_BYTES).map_err(|failure| blame(&gpu.name, failure))?;
        Ok(Self { gpu, cpu, slot, panels: None, batch_weights: HashMap::new() })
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
        let (gpu, cpu) = (self.gpu, self.cpu);
        let has_gptq = matches!(kernel, Kernel::Encode { search: Search::Gptq, .. });
        if has_gptq && self.panels.is_none() {
            // The self-test of each GPTQ encoder covers this kernel too.
            self.panels = Some(Panels::new(gpu, gpu.prepare(Kernel::Carry, |_| Ok(()))?));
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
            let blocks = chunk.rows() * chunk.columns / chunk.to.layout().block_len;
            return Ok(self.cpu.encode(chunk, output).map(|()| blocks));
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
            let started = Instant::now();
            let inexact = self
                .dispatch(&pipeline, batch, output)
                .map_err(|failure| blame(&self.gpu.name, failure))?;
            let took = started.elapsed() / submissions as u32;
            self.batch_weights.insert(kernel, adapt(allowed, batch.rows() * width, took));
            if let Err(bad_weight) = self.redo(batch, &inexact, output) {
                return Ok(Err(bad_weight));
            }
            redone += inexact.len();
            first += batch.rows();
        }
        Ok(Ok(redone))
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
    ) -> Result<Vec<usize>, Failure> {
        if let Some((gptq, panels)) = chunk.gptq.zip(self.panels.as_mut()) {
            return panels.encode(&mut self.slot, pipeline, chunk, gptq, output);
        }
        let mut side_inputs: Vec<f32> =
            panels::grid_of(chunk).iter().map(|&point| point.into()).collect();
        let kernel = Kernel::for_chunk(&chunk);
        match chunk.importance {
            Some(importance) if chunk.search.is_high_effort() => side_inputs
                .extend(importance.chunks(chunk.to.layout().block_len).flat_map(column_costs)),
            Some(importance) if chunk.to.uses_importance() => side_inputs.extend(importance),
            _ => {}
        }
        if chunk.needs_row_mean_square() {
            // A GPU is slow at one long sum in a fixed order.
            side_inputs.extend(self.cpu.row_mean_squares(chunk));
        }
        side_inputs.extend(bytemuck::cast_slice::<_, f32>(chunk.row_scales));
        let dispatch = Dispatch {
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
        let layout = chunk.to.layout();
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
