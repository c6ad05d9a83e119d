//! GPTQ on the CPU: runs the kernels on one panel of columns at a time.

use super::carry::Errors;
use super::{BadWeight, Chunk, Cpu};
use crate::backend::buffer::Buffer;
use crate::backend::gptq::{GptqFactors, PANEL, ROW_STEP};
use crate::format::Format;

impl Cpu {
    /// The GPTQ branch of [`Cpu::encode`]. The chunk already has its outer scales.
    pub(super) fn encode_gptq(
        self,
        gptq: &GptqFactors,
        chunk: Chunk,
        output: &mut [u8],
    ) -> Result<(), BadWeight> {
        let outputs = output.chunks_mut(ROW_STEP * chunk.encoded_row_bytes());
        chunk
            .split(ROW_STEP)
            .zip(outputs)
            .try_for_each(|(rows, it)| self.encode_panels(gptq, rows, it))
    }

    fn encode_panels(
        self,
        gptq: &GptqFactors,
        chunk: Chunk,
        output: &mut [u8],
    ) -> Result<(), BadWeight> {
        let Chunk { to, columns, .. } = chunk;
        let rows = chunk.rows();
        let mut weights = Buffer::unfilled(rows * columns);
        self.decode(chunk.from, chunk.bytes, &mut weights)?;

        let mut errors = Errors::new(rows, columns);
        let mut values = Vec::new();
        let mut blocks = Vec::new();
        for (panel, first) in (0..columns).step_by(PANEL).enumerate() {
            let width = PANEL.min(columns - first);
            let own_weights = || weights.chunks(columns).map(|row| &row[first..][..width]);
            values.clear();
            own_weights().for_each(|row| values.extend_from_slice(row));
            errors.add_carried(self, gptq.strips(panel), &mut values, width);
            blocks.resize(to.bytes_for(values.len()), 0);
            let corrected = Chunk {
                importance: Some(&gptq.costs(panel, to)[..width]),
                row_scales: chunk.row_scales,
                search: chunk.search,
                shares: Some(gptq.shares(panel)),
                ..Chunk::new(bytemuck::cast_slice(&values), Format::F32, to, width)
            };
            self.encode(corrected, &mut blocks)?;
            chunk.copy_panel(first, &blocks, to.bytes_for(width), output);
            if first + width == columns {
                break;
            }
            self.decode(to, &blocks, &mut values)?;
            // E = W − Q
            for (stored, weights) in values.chunks_mut(PANEL).zip(own_weights()) {
                stored.iter_mut().zip(weights).for_each(|(value, weight)| *value = weight - *value);
            }
            errors.set_panel(panel, &mut values);
        }
        Ok(())
    }
}
