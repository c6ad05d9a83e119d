//! GPTQ on the CPU: runs the kernels on one panel of columns at a time.

use super::{BadWeight, Chunk, Cpu};
use crate::backend::gptq::{GptqFactors, PANEL, ROW_STEP, Strip};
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
        let (Chunk { to, columns, .. }, rows) = (chunk, chunk.rows());
        // Starts as W. Each finished panel is overwritten with E = W − Q.
        let mut errors = vec![0.0; rows * columns];
        self.decode(chunk.from, chunk.bytes, &mut errors)?;

        let (mut values, mut blocks) = (Vec::new(), Vec::new());
        for (panel, first) in (0..columns).step_by(PANEL).enumerate() {
            let width = PANEL.min(columns - first);
            values.resize(rows * width, 0.0);
            blocks.resize(to.bytes_for(values.len()), 0);
            gptq.correct(&mut values, &errors, rows, first);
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
            for (row, stored) in errors.chunks_mut(columns).zip(values.chunks(PANEL)) {
                let strip = &mut row[first..][..PANEL];
                strip.iter_mut().zip(stored).for_each(|(weight, stored)| *weight -= stored);
                Strip::round(strip);
            }
        }
        Ok(())
    }
}
