//! The constants of a linear module whose input is quantized with a static scale.

use super::statistics::Statistics;
use crate::backend::cpu::Cpu;
use crate::engine::{Destination, Encoding, RowScales, Task, encode_into_memory};
use crate::error::Result;
use crate::format::{Field, Format, Order, Packing, Plane, Precision, Rtn};
use crate::method::{absmax, has_tensor_scale, tensor_scale};
use crate::tensor::Matrix;

/// The least and the greatest input. Zero always lies within it.
pub type InputRange = [f32; 2];

/// The constants for inputs that are quantized with a zero point, as on an Ascend NPU. Each field
/// has the values of one timestep after another.
#[derive(Default)]
pub struct OffsetConstants {
    pub input_scales: Vec<f32>,
    pub input_offsets: Vec<f32>,
    /// For each row of the weight, the input's scale times that row's scale.
    pub output_scales: Vec<f32>,
    /// For each row, bias / output scale − input offset · Σ codes.
    pub integer_biases: Vec<f32>,
}

struct RowConstants {
    scale: f32,
    code_sum: f32,
}

/// The range of the input once each column is divided by its scale: one range, or one for each timestep.
pub fn ranges(statistics: &Statistics, scales: &[f32], is_by_timestep: bool) -> Vec<InputRange> {
    let Statistics { least, greatest, .. } = statistics;
    let len = if is_by_timestep { scales.len() } else { least.len() };
    let extreme = |values: &[f32], pick: fn(f32, f32) -> f32| {
        values.iter().zip(scales.iter().cycle()).map(|(value, scale)| value / scale).fold(0.0, pick)
    };
    let timesteps = least.chunks(len).zip(greatest.chunks(len));
    timesteps
        .map(|(least, greatest)| [extreme(least, f32::min), extreme(greatest, f32::max)])
        .collect()
}

/// Returns the scale for each range of a symmetric input, whose codes have the same type as the
/// weights'.
pub fn symmetric_scales(ranges: &[InputRange], format: Rtn) -> Vec<f32> {
    Cpu::detect().scales_for(ranges, format).iter().map(|found| found.scale).collect()
}

/// Computes the constants for an input with a zero point. `name` is the weight's, for messages, and
/// `bias` is empty if the module has none.
pub fn with_offsets(
    ranges: &[InputRange],
    name: &str,
    weights: Matrix,
    bias: &[f32],
    format: Rtn,
) -> Result<OffsetConstants> {
    let rows = row_constants(name, weights, format)?;
    // The loader of a BF16 model rounds the input's scale to BF16, so the other constants have to
    // be computed from the rounded scale.
    let precision =
        if format.precision == Precision::BF16 { Precision::BF16 } else { Precision::F32 };
    let mut constants = OffsetConstants::default();
    for [least, greatest] in ranges {
        // For inputs that were all zero, a tiny scale would make the integer bias overflow.
        let span = if greatest > least { greatest - least } else { 1.0 };
        let scale = precision.round((span / 255.0).max(f32::EPSILON));
        let offset = (-128.0 - least / scale).round().clamp(-128.0, 127.0);
        constants.input_scales.push(scale);
        constants.input_offsets.push(offset);
        for (index, row) in rows.iter().enumerate() {
            let output_scale = scale * row.scale;
            let bias = bias.get(index).unwrap_or(&0.0) / output_scale;
            constants.output_scales.push(output_scale);
            constants.integer_biases.push((bias - offset * row.code_sum).round_ties_even());
        }
    }
    Ok(constants)
}

/// Finds the constants of each row by encoding the weights exactly as the output will have them.
fn row_constants(name: &str, weights: Matrix, format: Rtn) -> Result<Vec<RowConstants>> {
    let Matrix { rows, columns, .. } = weights;
    let mut row_scales = RowScales::None;
    if has_tensor_scale(format)
        && let Some(scale) = tensor_scale(format, absmax(name, &weights)?)
    {
        row_scales = RowScales::Given([scale].into());
    }
    let plane = |field, file| {
        (Plane { field, packing: Packing::Flat(Order::RowMajor) }, Destination { file, offset: 0 })
    };
    let planes = vec![plane(Field::Codes, 0), plane(Field::Scales, 1)];
    let encoding = Encoding::new(Format::Rtn(format), row_scales, planes);
    let [codes, scales] = encode_into_memory(Task::new(name.into(), weights, encoding))?;

    let of_row = |(scales, codes): (&[u8], &[u8])| {
        let code_sum: i32 = codes.iter().map(|code| i32::from(code.cast_signed())).sum();
        RowConstants { scale: Precision::F32.read(scales), code_sum: code_sum as f32 }
    };
    Ok(scales.chunks(scales.len() / rows).zip(codes.chunks(columns)).map(of_row).collect())
}
