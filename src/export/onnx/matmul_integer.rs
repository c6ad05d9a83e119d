//! The type `matmul-integer`: turns MatMul or Gemm of two DequantizeLinears into MatMulInteger.

use super::operands::LONGEST_INTEGER_SUM;
use super::product::{Gemm, IntegerOperand, integer_product};
use super::qdq_pattern::{QdqActivation, QuantizedWeight};
use super::rewriter::{NodeRefusal, Rewriter};
use super::saturation::{UINT8_OFFSET, codes_can_saturate, range_can_saturate};
use super::store::{RowScaling, WeightRows};
use crate::container::Fault;
use crate::container::onnx::scope::Scope;
use crate::container::onnx::{DataType, Node, OnnxName};
use crate::format::{Format, Order, RowScale};
use crate::recipe::onnx::Op;

pub fn rewrite_to_integer<'g>(
    rewriter: &mut Rewriter,
    op: Op,
    node: &'g Node,
    scope: &Scope<'g>,
) -> Result<(), NodeRefusal> {
    let gemm = Gemm::of(node);
    let weight = QuantizedWeight::find(&node.inputs[1], gemm.transpose_b, scope)?;
    rewriter
        .settings
        .choose(op, &[&node.name, &node.inputs[1], weight.name])
        .map_err(NodeRefusal::Because)?;
    let activation = QdqActivation::find(&node.inputs[0], scope)?;
    let lines = rows_of(&weight);
    if lines.columns > LONGEST_INTEGER_SUM {
        return Err("its K is so large that MatMulInteger could overflow".into());
    } else if activation.signed && weight.code_type == DataType::U8 {
        return Err("ONNX Runtime cannot multiply int8 by uint8".into());
    } else if weight
        .quantizer
        .iter()
        .flat_map(|quantizer| &quantizer.scales)
        .any(|scale| !scale.is_normal())
    {
        return Err("its weight is quantized with a scale that is zero or not finite".into());
    }

    let data = weight.tensor.raw().map_err(NodeRefusal::Fatal)?;
    if weight.dequantizer.scales.iter().any(|scale| !scale.is_finite()) {
        let problem = format!("the scale of tensor '{}' holds NaN or infinity", weight.name);
        return Err(NodeRefusal::Fatal(Fault::naming(weight.name, problem)));
    }

    let can_saturate = !activation.signed
        && weight.code_type == DataType::I8
        && range_can_saturate(weight.range)
        && (weight.quantizer.is_some() || codes_can_saturate(&data));
    let becomes_uint8 = can_saturate && !rewriter.settings.options.signed_weights;
    rewriter.can_saturate |= can_saturate && !becomes_uint8;
    let (code_type, offset) =
        if becomes_uint8 { (DataType::U8, UINT8_OFFSET) } else { (weight.code_type, 0) };

    let weight_codes = weight_codes(rewriter, &weight, code_type, offset)?;
    let builder = &mut rewriter.builder;
    let scales: Vec<_> = weight.dequantizer.scales.iter().map(|scale| scale * gemm.alpha).collect();
    let shape = if scales.len() == 1 { vec![] } else { vec![scales.len()] };
    let weight_scale = builder.shared_numbers("scale", &shape, DataType::F32, &scales);
    let zero_points: Vec<_> =
        weight.dequantizer.zero_points.iter().map(|point| point + f32::from(offset)).collect();
    let weight_zero = builder.shared_numbers("zero_point", &shape, code_type, &zero_points);

    let codes = builder.transpose_if(gemm.transpose_a, activation.codes.into());
    let scale = builder.cast(activation.scale.into(), activation.scale_type, DataType::F32);
    let a = IntegerOperand { codes: &codes, scale: &scale, zero_point: activation.zero_point };
    let b = IntegerOperand { codes: &weight_codes, scale: &weight_scale, zero_point: &weight_zero };
    let product = integer_product(builder, a, b);
    let product = builder.cast(product, DataType::F32, weight.float_type);
    gemm.add_bias(builder, scope, &product, weight.float_type);
    Ok(())
}

/// Returns a [K, N] constant that holds the weight's codes plus `offset`. The weight's
/// QuantizeLinear and Clip nodes are already applied in it.
fn weight_codes(
    rewriter: &mut Rewriter,
    weight: &QuantizedWeight,
    code_type: DataType,
    offset: i16,
) -> Result<OnnxName, NodeRefusal> {
    let low = weight.range.0 + offset;
    let high = weight.range.1 + offset;
    if weight.quantizer.is_none() && !weight.transposed && high - low == 255 && offset == 0 {
        return Ok(weight.name.into());
    }
    let lines = rows_of(weight);
    let scale_of = |row: usize| match &weight.quantizer {
        Some(quantizer) => RowScale {
            scale: quantizer.scales[row % quantizer.scales.len()],
            zero_point: quantizer.zero_points[row % quantizer.scales.len()] + f32::from(offset),
        },
        None => RowScale { scale: 1.0, zero_point: offset.into() },
    };
    let scaling = RowScaling::Given((0..lines.rows).map(scale_of).collect());
    let format = Format::Int8 { low, high, signed: code_type == DataType::I8 };
    let stored = rewriter.store.eight_bit(
        &mut rewriter.builder,
        lines,
        format,
        scaling,
        Order::ColumnMajor,
        &[lines.columns, lines.rows],
    );
    Ok(stored.map_err(NodeRefusal::Fatal)?.codes)
}

/// The weight as [N, K]: one row for each output channel.
fn rows_of<'g>(weight: &QuantizedWeight<'g>) -> WeightRows<'g> {
    let QuantizedWeight { tensor, name, .. } = *weight;
    let shape = &tensor.shape;
    let (rows, columns, order) = if weight.transposed {
        (shape[0], shape[1], Order::RowMajor)
    } else {
        (shape[1], shape[0], Order::ColumnMajor)
    };
    WeightRows { tensor, name, rows, columns, order, directions: 0 }
}
