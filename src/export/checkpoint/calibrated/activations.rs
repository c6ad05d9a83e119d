//! The constants of a layer whose inputs are quantized by a stored scale.

use super::Measured;
use crate::backend::cpu::Cpu;
use crate::engine::{Destination, Encoding, RowScales, Task, encode_into_memory};
use crate::error::Result;
use crate::format::{Field, Format, Order, Packing, Plane, Precision, Rtn};
use crate::method::{Inputs, absmax, has_tensor_scale, tensor_scale};
use crate::tensor::Matrix;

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
pub fn symmetric(ranges: &[[f32; 2]], format: Rtn) -> Vec<(Measured, Vec<f32>)> {
    let scales = Cpu::detect().scales_for(ranges, format);
    vec![(Measured::InputScale, scales.iter().map(|it| it.scale).collect())]
}

/// On an Ascend NPU they have an offset, and the product of the codes is corrected in integers.
pub fn with_offsets(
    ranges: &[[f32; 2]],
    name: &str,
    weights: Matrix,
    bias: &[f32],
    format: Rtn,
) -> Result<Vec<(Measured, Vec<f32>)>> {
    let rows = row_constants(name, weights, format)?;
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

/// The scale of each row and the sum of its codes.
fn row_constants(name: &str, weights: Matrix, format: Rtn) -> Result<Vec<(f32, f32)>> {
    let (to, rows, columns) = (Format::Rtn(format), weights.rows, weights.columns);
    let scale = has_tensor_scale(format).then(|| absmax(name, &weights)).transpose()?;
    let scale = scale.and_then(|absmax| tensor_scale(format, absmax));
    let row_scales = scale.map_or(RowScales::None, |scale| RowScales::Given([scale].into()));
    let plane = |field, file| {
        (Plane { field, packing: Packing::Flat(Order::RowMajor) }, Destination { file, offset: 0 })
    };
    let planes = vec![plane(Field::Codes, 0), plane(Field::Scales, 1)];
    let task = Task::new(name.into(), weights, Encoding::new(to, row_scales, planes));
    let [codes, scales] = encode_into_memory(task)?;
    let of_row = |(scales, codes): (&[u8], &[u8])| {
        let sum: i32 = codes.iter().map(|code| i32::from(code.cast_signed())).sum();
        (Precision::F32.read(scales), sum as f32)
    };
    Ok(scales.chunks(scales.len() / rows).zip(codes.chunks(columns)).map(of_row).collect())
}
