//! Encodes a sample of rows while planning, to measure the error of a format before choosing it.

use super::difference::Sums;
use super::outer_scale::{has_tensor_scale, tensor_scale};
use crate::backend::chunk::{BadWeight, Chunk, Search, pad_importance};
use crate::backend::cpu::{Cpu, LANES};
use crate::backend::gptq::GptqFactors;
use crate::error::Result;
use crate::format::Format;
use crate::tensor::Matrix;

/// The size of a sample. The error of a format varies little from row to row, so this many weights
/// are enough to measure it.
const SAMPLE_WEIGHTS: usize = 1 << 16;

/// The rows that are padded and encoded together: as many as share a scale in `FP8_BLOCK`.
const BAND_ROWS: usize = 128;

/// A sample of rows of any length, with the settings for their encoder.
pub struct Trial<'a> {
    pub weights: &'a [f32],
    pub columns: usize,
    /// How much an error costs in each column.
    pub importance: Option<&'a [f32]>,
    /// Use the high-effort search in the formats that gain by it.
    pub prefers_high_effort: bool,
    pub gptq: Option<&'a GptqFactors>,
}

impl<'a> Trial<'a> {
    pub fn new(weights: &'a [f32], columns: usize) -> Self {
        Self { weights, columns, importance: None, prefers_high_effort: false, gptq: None }
    }

    /// Encodes the rows as the engine would encode a tensor of them, with each row padded to whole
    /// blocks.
    pub fn encode(&self, to: Format) -> Result<Vec<u8>, BadWeight> {
        let cpu = Cpu::detect();
        let columns = self.columns;
        let width = self.padded_width(to);
        let importance = self.importance.map(|it| pad_importance(it, width));
        let search = if self.gptq.is_some() {
            Search::Gptq
        } else if self.prefers_high_effort && to.gains_by_high_effort() {
            Search::High
        } else {
            Search::Reference
        };
        let shared = match to {
            Format::Rtn(format) if has_tensor_scale(format) => tensor_scale(
                format,
                self.weights.iter().fold(0.0, |absmax, weight| weight.abs().max(absmax)),
            ),
            _ => None,
        };

        let mut blocks = vec![0; to.bytes_for(self.weights.len() / columns * width)];
        let mut padded = Vec::new();
        let outputs = blocks.chunks_mut(to.bytes_for(BAND_ROWS * width));
        for (band, output) in self.weights.chunks(BAND_ROWS * columns).zip(outputs) {
            let chunk = Chunk::new(bytemuck::cast_slice(band), Format::F32, to, columns);
            let chunk = Chunk {
                importance: importance.as_deref(),
                row_scales: &shared.map_or(Vec::new(), |scale| vec![scale; chunk.rows()]),
                search,
                gptq: self.gptq,
                ..chunk.padded(width, &mut padded)
            };
            cpu.encode(chunk, output)?;
        }
        Ok(blocks)
    }

    /// Σ importance · (weight − decoded)² / Σ importance · weight². It is infinite if the format
    /// cannot hold the weights.
    pub fn error(&self, to: Format) -> f64 {
        let cpu = Cpu::detect();
        let columns = self.columns;
        let width = self.padded_width(to);
        let mut decoded = vec![0.0; self.weights.len() / columns * width];
        let round_trip = self.encode(to).and_then(|blocks| cpu.decode(to, &blocks, &mut decoded));
        if round_trip.is_err() {
            return f64::INFINITY;
        }
        let rows = self.weights.chunks(columns).zip(decoded.chunks(width));
        let sums =
            rows.map(|(row, decoded)| Sums::of_row(cpu, row, &decoded[..columns], self.importance));
        let difference = sums.sum::<Sums>().difference();
        difference.weighted.unwrap_or(difference.relative_rms).powi(2)
    }

    /// Each weight minus what it decodes to.
    pub fn errors(&self, to: Format) -> Result<Vec<f32>, BadWeight> {
        let width = self.padded_width(to);
        let mut decoded = vec![0.0; self.weights.len() / self.columns * width];
        Cpu::detect().decode(to, &self.encode(to)?, &mut decoded)?;
        let rows = self.weights.chunks(self.columns).zip(decoded.chunks(width));
        Ok(rows.flat_map(|(row, decoded)| row.iter().zip(decoded).map(|(a, b)| a - b)).collect())
    }

    fn padded_width(&self, to: Format) -> usize {
        self.columns.next_multiple_of(to.geometry().block_len)
    }
}

/// Reads enough evenly spaced rows for a [`Trial`] from a matrix, which must not be empty. `name`
/// is for messages.
pub fn sample_rows(name: &str, matrix: &Matrix) -> Result<Vec<f32>> {
    let count = SAMPLE_WEIGHTS.div_ceil(matrix.columns).next_multiple_of(LANES).min(matrix.rows);
    matrix.clone().reordered(spread_rows(matrix.rows, count).into()).read_all(name)
}

/// The indices of `count` evenly spaced rows among all the `rows`.
pub fn spread_rows(rows: usize, count: usize) -> Vec<usize> {
    (0..count).map(|index| (2 * index + 1) * rows / (2 * count)).collect()
}
