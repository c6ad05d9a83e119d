//! The scale that a whole tensor shares, which has to be known before any of it is encoded.

use rayon::prelude::*;

use crate::backend::chunk::{BadWeight, Chunk};
use crate::backend::cpu::Cpu;
use crate::format::{Minifloat, RowScale, Rtn, Scaling};
use crate::io::Matrix;

pub fn has_tensor_scale(format: Rtn) -> bool {
    matches!(format.scaling, Scaling::Tensor | Scaling::Nvfp4)
}

/// For a tensor whose largest magnitude is `absmax`.
pub fn tensor_scale(format: Rtn, absmax: f32) -> Option<RowScale> {
    match format.scaling {
        Scaling::Tensor => Cpu::detect().scales_for(&[[-absmax, absmax]], format).pop(),
        Scaling::Nvfp4 => {
            let reach = Minifloat::E4M3.largest() * format.steps();
            let round = |value| format.precision.round(value);
            // Where the model's precision cannot hold it, llmcompressor gives up and stores 1.
            let divisors = [round(round(1.0 / absmax) * reach), reach / absmax, 1.0];
            divisors
                .into_iter()
                .find(|it| it.is_normal())
                .map(|scale| RowScale { scale, zero_point: 0.0 })
        }
        _ => None,
    }
}

/// The largest magnitude.
pub fn absmax(matrix: &Matrix) -> Result<f32, BadWeight> {
    const PART_BYTES: usize = 4 << 20;
    let (cpu, from) = (Cpu::detect(), matrix.format);
    let end = matrix.offset + from.bytes_for(matrix.weights());
    let of_part = |start: usize| {
        matrix.source.visit(start..end.min(start + PART_BYTES), |bytes| {
            Ok(cpu.row_absmaxes(Chunk::new(bytes, from, from, bytes.len() / from.bytes_for(1)))?[0])
        })
    };
    let parts = (matrix.offset..end).into_par_iter().step_by(PART_BYTES).map(of_part);
    parts.try_reduce(|| 0.0, |first, second| Ok(first.max(second)))
}
