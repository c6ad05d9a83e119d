//! Weights as they would be once they are quantized with no calibration.

use bytemuck::cast_slice;
use rayon::prelude::*;

use crate::backend::chunk::{BadWeight, Chunk};
use crate::backend::cpu::{Cpu, LANES};
use crate::format::Format;

/// How many rows are one task for a thread.
const BAND_ROWS: usize = 4 * LANES;

/// Encodes whole rows of `columns` values as `to`, and decodes them again in their place.
pub fn round(cpu: Cpu, to: Format, columns: usize, values: &mut [f32]) -> Result<(), BadWeight> {
    let width = columns.next_multiple_of(to.geometry().block_len);
    values.par_chunks_mut(BAND_ROWS * columns).try_for_each(|band| {
        let mut padded = Vec::new();
        let chunk =
            Chunk::new(cast_slice(band), Format::F32, to, columns).padded(width, &mut padded);
        let mut blocks = vec![0; chunk.encoded_bytes()];
        let mut decoded = vec![0.0; chunk.rows() * width];
        cpu.encode(chunk, &mut blocks)?;
        cpu.decode(to, &blocks, &mut decoded)?;
        for (row, decoded) in band.chunks_mut(columns).zip(decoded.chunks(width)) {
            row.copy_from_slice(&decoded[..columns]);
        }
        Ok(())
    })
}
