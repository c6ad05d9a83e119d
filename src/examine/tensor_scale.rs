//! The scale that a whole tensor shares, which has to be known before any of it is encoded.

use rayon::prelude::*;

use crate::chunk::{BadWeight, Chunk};
use crate::cpu::Cpu;
use crate::format::{Minifloat, Rounded, RowScale, Scaling};
use crate::io::Matrix;

pub fn has_tensor_scale(format: Rounded) -> bool {
    matches!(format.scaling, Scaling::Tensor | Scaling::Relative)
}

/// For a tensor whose largest magnitude is `peak`.
pub fn tensor_scale(format: Rounded, peak: f32) -> Option<RowScale> {
    match format.scaling {
        Scaling::Tensor => Cpu::detect().scales_for(&[[-peak, peak]], format).pop(),
        Scaling::Relative => {
            let reach = Minifloat::E4M3.largest() * format.steps();
            let round = |value| format.precision.round(value);
            // Where the model's precision cannot hold it, llmcompressor gives up and stores 1.
            let divisors = [round(round(1.0 / peak) * reach), reach / peak, 1.0];
            divisors
                .into_iter()
                .find(|it| it.is_normal())
                .map(|scale| RowScale { scale, zero_point: 0.0 })
        }
        _ => None,
    }
}

/// The largest magnitude.
pub fn peak(matrix: &Matrix) -> Result<f32, BadWeight> {
    const PART_BYTES: usize = 4 << 20;
    let (cpu, from) = (Cpu::detect(), matrix.format);
    let end = matrix.offset + from.bytes_for(matrix.weights());
    let of_part = |start: usize| {
        matrix.source.visit(start..end.min(start + PART_BYTES), |bytes| {
            Ok(cpu.row_peaks(Chunk::new(bytes, from, from, bytes.len() / from.bytes_for(1)))?[0])
        })
    };
    let parts = (matrix.offset..end).into_par_iter().step_by(PART_BYTES).map(of_part);
    parts.try_reduce(|| 0.0, |first, second| Ok(first.max(second)))
}
