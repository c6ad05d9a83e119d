//! The scale that a whole tensor shares, which has to be known before any of it is encoded.

use rayon::prelude::*;

use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::error::Result;
use crate::format::{Minifloat, RowScale, Rtn, Scaling};
use crate::tensor::{Matrix, Reader, Tile};

pub fn has_tensor_scale(format: Rtn) -> bool {
    matches!(format.scaling, Scaling::Tensor | Scaling::Nvfp4)
}

/// Returns the per-tensor scale for a tensor whose largest magnitude is `absmax`, if the format has
/// one.
pub fn tensor_scale(format: Rtn, absmax: f32) -> Option<RowScale> {
    match format.scaling {
        Scaling::Tensor => Cpu::detect().scales_for(&[[-absmax, absmax]], format).pop(),
        Scaling::Nvfp4 => {
            let reach = Minifloat::E4M3.largest() * format.steps();
            let round = |value| format.precision.round(value);
            // As in llmcompressor, the divisor falls back to 1 if the model's precision cannot hold
            // it.
            let divisors = [round(round(1.0 / absmax) * reach), reach / absmax, 1.0];
            divisors
                .into_iter()
                .find(|it| it.is_normal())
                .map(|scale| RowScale { scale, zero_point: 0.0 })
        }
        _ => None,
    }
}

/// The largest magnitude in a matrix of floats. `name` is for messages.
pub fn absmax(name: &str, matrix: &Matrix) -> Result<f32> {
    const PART_WEIGHTS: usize = 1 << 21;
    // A preview of a download has no weights to read. Its plan is never run, and the scale changes
    // nothing that the plan shows.
    if matrix.source().is_hollow() {
        return Ok(1.0);
    }
    let cpu = Cpu::detect();
    let from = matrix.format;
    let step = PART_WEIGHTS.div_ceil(matrix.columns);
    let of_bytes = |bytes: &[u8]| {
        cpu.row_absmaxes(Chunk::new(bytes, from, from, bytes.len() / from.bytes_for(1)))
    };
    let of_part = |first: usize| {
        let tile = Tile { rows: first..matrix.rows.min(first + step), columns: 0..matrix.columns };
        let found = match matrix.mapped(tile.rows.clone()) {
            Some(span) => span.visit(of_bytes),
            None => Reader::new(cpu).lend(matrix, &tile, from, of_bytes).flatten(),
        };
        found.map(|found| found[0]).map_err(|bad_weight| matrix.blame(name, bad_weight))
    };
    let parts = (0..matrix.rows).into_par_iter().step_by(step).map(of_part);
    parts.try_reduce(|| 0.0, |first, second| Ok(first.max(second)))
}
