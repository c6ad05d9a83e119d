//! GPTQ on the GPU: one round trip for each panel. The errors of earlier panels stay on the device.

use wgpu::ComputePipeline;

use super::memory::Allocation;
use super::slot::{Carry, EncodeDispatch, INPUT, Slot};
use super::{GpuFailure, Kernel, NO_ROOM};
use crate::backend::chunk::Chunk;
use crate::backend::cpu::column_costs;
use crate::backend::gptq::{GptqFactors, PANEL, Strip};
use crate::format::RowScale;

/// The rows in a full GPTQ batch. At 32 invocations for each row, that is 131,072 invocations.
pub const GPTQ_ROWS: usize = 4096;

/// A workgroup of `gptq/carry.wgsl` fills this many rows and columns.
const TILE: [usize; 2] = [64, 32];

/// The largest buffer that every device can bind.
const ERROR_BYTES: usize = 128 << 20;

/// The most rows of this length whose errors the device can keep.
pub fn most_rows(columns: usize) -> usize {
    let rows = ERROR_BYTES / (columns.div_ceil(PANEL) * size_of::<Strip>());
    (rows / TILE[0] * TILE[0]).min(GPTQ_ROWS)
}

pub struct Panels {
    carry: ComputePipeline,
    /// A strip for each panel and row. It grows to the largest batch so far.
    errors: Option<Allocation>,
}

impl Panels {
    pub fn new(carry: ComputePipeline) -> Self {
        Self { carry, errors: None }
    }

    /// Grows its own buffer and the slot's for a chunk. None if the device has no room for that.
    pub fn make_room(&mut self, slot: &mut Slot, chunk: Chunk) -> Option<()> {
        let rows = chunk.rows().next_multiple_of(TILE[0]);
        let panels = chunk.columns.div_ceil(PANEL);
        let error_bytes = panels * rows * size_of::<Strip>();
        if self.errors.as_ref().is_none_or(|errors| errors.size() < error_bytes as u64) {
            // The old one goes first, so that both never have to fit.
            self.errors = None;
            self.errors = Some(slot.gpu.allocate(error_bytes, INPUT)?);
        }
        let floats = PANEL * PANEL + PANEL + 2 * rows + grid_of(chunk).len();
        let side_bytes = 4 * floats + panels * PANEL * size_of::<Strip>();
        slot.reserve(chunk.from.bytes_for(rows * PANEL), side_bytes)
    }

    /// Fills `output`, and returns the blocks that the CPU has to redo. Those are whole rows, since
    /// an inexact block affects every later block of its row.
    pub fn encode(
        &mut self,
        slot: &mut Slot,
        pipeline: &ComputePipeline,
        chunk: Chunk,
        gptq: &GptqFactors,
        output: &mut [u8],
    ) -> Result<Vec<usize>, GpuFailure> {
        let rows = chunk.rows().next_multiple_of(TILE[0]);
        let (panels, strip_bytes) = (chunk.columns.div_ceil(PANEL), rows * size_of::<Strip>());
        self.make_room(slot, chunk).ok_or(NO_ROOM)?;
        let errors = self.errors.as_ref().ok_or(NO_ROOM)?;
        let bind_group = slot.bind_carry(errors);

        let (block_len, encoded_stride) =
            (chunk.to.geometry().block_len, chunk.to.bytes_for(PANEL));
        let (mut source, mut side_inputs) = (Vec::new(), Vec::new());
        let (mut blocks, mut is_inexact) = (vec![0; rows * encoded_stride], vec![false; rows]);
        // The kernel writes the errors after two bytes for each weight, more than any format needs.
        let errors_at = (2 * rows * PANEL) as u64;
        for panel in 0..panels {
            gather_weights(chunk, panel, rows, &mut source);
            gather_side_inputs(chunk, gptq, panel, rows, &mut side_inputs);
            let dispatch = EncodeDispatch {
                kernel: Kernel::for_chunk(&chunk),
                pipeline,
                source: &source,
                source_format: chunk.from,
                is_repeat: false,
                columns: PANEL,
                side_inputs: &side_inputs,
                carry: Some(Carry {
                    earlier_panels: panel,
                    pipeline: &self.carry,
                    groups: rows / TILE[0] * PANEL / TILE[1],
                    bind_group: &bind_group,
                    errors,
                    new_errors: errors_at..errors_at + strip_bytes as u64,
                }),
            };
            for block in slot.run(&dispatch, &mut blocks)? {
                is_inexact[block * block_len / PANEL] = true;
            }
            chunk.copy_panel(panel * PANEL, &blocks, encoded_stride, output);
        }
        let row_blocks = chunk.columns / block_len;
        Ok((0..chunk.rows())
            .filter(|&row| is_inexact[row])
            .flat_map(|row| row * row_blocks..(row + 1) * row_blocks)
            .collect())
    }
}

pub fn grid_of(chunk: Chunk) -> &'static [u16] {
    chunk.to.lattice().map_or(&[], |lattice| lattice.grid.points)
}

/// The panel in the source's format, zero-padded to `rows` rows of 256.
fn gather_weights(chunk: Chunk, panel: usize, rows: usize, source: &mut Vec<u8>) {
    let stride = chunk.from.bytes_for(PANEL);
    source.clear();
    for (index, row) in chunk.bytes.chunks(chunk.row_bytes()).enumerate() {
        source.extend_from_slice(&row[panel * stride..row.len().min((panel + 1) * stride)]);
        source.resize((index + 1) * stride, 0);
    }
    source.resize(rows * stride, 0);
}

/// In the order of `gptq/strip.wgsl`.
fn gather_side_inputs(
    chunk: Chunk,
    gptq: &GptqFactors,
    panel: usize,
    rows: usize,
    side_inputs: &mut Vec<f32>,
) {
    side_inputs.clear();
    side_inputs.extend(gptq.shares(panel));
    let blocks = gptq.costs(panel, chunk.to).chunks(chunk.to.geometry().block_len);
    side_inputs.extend(blocks.flat_map(column_costs));
    for row in 0..rows {
        let given = chunk.row_scales.get(row).unwrap_or(&RowScale { scale: 1.0, zero_point: 0.0 });
        side_inputs.extend([given.scale, given.zero_point]);
    }
    side_inputs.extend_from_slice(bytemuck::cast_slice(gptq.strips(panel)));
    side_inputs.extend(grid_of(chunk).iter().map(|&point| f32::from(point)));
}
