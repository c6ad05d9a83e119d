//! The constants of a layer whose inputs are quantized by a stored scale.

use super::Measured;
use crate::calibrate::Inputs;
use crate::chunk::{BadWeight, Chunk};
use crate::cpu::{Cpu, LANES};
use crate::format::{Format, Precision, Rounded};
use crate::plan::checkpoint::stored::tensor_scale;

/// The least and the greatest input at each step, once each column is divided by its scale.
pub fn ranges(inputs: &Inputs, scales: &[f32], has_steps: bool) -> Vec<[f32; 2]> {
    let len = if has_steps { scales.len() } else { inputs.least.len() };
    let extreme = |values: &[f32], pick: fn(f32, f32) -> f32| {
        values.iter().zip(scales.iter().cycle()).map(|(value, scale)| value / scale).fold(0.0, pick)
    };
    let steps = inputs.least.chunks(len).zip(inputs.greatest.chunks(len));
    steps.map(|(least, greatest)| [extreme(least, f32::min), extreme(greatest, f32::max)]).collect()
}

/// In compressed-tensors, inputs are symmetric and have the weights' own kind of code.
pub fn symmetric(ranges: &[[f32; 2]], format: Rounded) -> Vec<(Measured, Vec<f32>)> {
    let scales = Cpu::detect().scales_for(ranges, format);
    vec![(Measured::InputScale, scales.iter().map(|it| it.scale).collect())]
}

/// On an Ascend NPU they have an offset, and the product of the codes is corrected in integers.
pub fn with_offsets(
    ranges: &[[f32; 2]],
    weights: &[f32],
    columns: usize,
    bias: &[f32],
    format: Rounded,
) -> Result<Vec<(Measured, Vec<f32>)>, BadWeight> {
    let rows = row_constants(weights, columns, format)?;
    // The loader of a bf16 model rounds the scale, and everything else has to agree with it.
    let precision =
        if format.precision == Precision::BF16 { Precision::BF16 } else { Precision::F32 };
    let [mut scales, mut offsets, mut output_scales, mut biases] = [const { Vec::new() }; 4];
    for [least, greatest] in ranges {
        // For inputs that were all zero, a tiny scale would make the integer bias overflow.
        let span = if greatest > least { greatest - least } else { 1.0 };
        let scale = precision.round((span / 255.0).max(f32::EPSILON));
        let offset = (-128.0 - least / scale).round().clamp(-128.0, 127.0);
        scales.push(scale);
        offsets.push(offset);
        for (row, (row_scale, code_sum)) in rows.iter().enumerate() {
            output_scales.push(scale * row_scale);
            biases.push(
                (bias.get(row).unwrap_or(&0.0) / (scale * row_scale) - offset * code_sum)
                    .round_ties_even(),
            );
        }
    }
    use Measured::*;
    Ok(vec![
        (InputScale, scales),
        (InputOffset, offsets),
        (OutputScales, output_scales),
        (IntegerBias, biases),
    ])
}

/// The scale of each row and the sum of its codes, as the engine will find them.
fn row_constants(
    weights: &[f32],
    columns: usize,
    format: Rounded,
) -> Result<Vec<(f32, f32)>, BadWeight> {
    let (cpu, to) = (Cpu::detect(), Format::Rounded(format));
    let width = columns.next_multiple_of(format.group_len());
    let shared =
        tensor_scale(format, weights.iter().fold(0.0, |peak, weight| weight.abs().max(peak)));
    let mut constants = Vec::new();
    for band in weights.chunks(LANES * columns) {
        let padded: Vec<_> = band
            .chunks(columns)
            .flat_map(|row| row.iter().chain([&0.0; 64]).take(width))
            .copied()
            .collect();
        let chunk = Chunk::new(bytemuck::cast_slice(&padded), Format::F32, to, width);
        let scales = shared
            .map_or_else(|| cpu.outer_scales(chunk), |scale| Ok(vec![scale; chunk.rows()]))?;
        let mut encoded = vec![0; chunk.encoded_bytes()];
        cpu.encode(Chunk { row_scales: &scales, ..chunk }, &mut encoded)?;
        for (row, row_scale) in encoded.chunks(chunk.encoded_row_bytes()).zip(scales) {
            let codes =
                row.chunks(to.layout().block_bytes).flat_map(|block| &block[..format.code_bytes()]);
            constants.push((
                row_scale.scale,
                codes.map(|code| i32::from(code.cast_signed())).sum::<i32>() as f32,
            ));
        }
    }
    Ok(constants)
}
