//! Weights that are dequantized before they are used: Gather, Conv, `Options::qdq` and fp8.

use super::operands::without_empty_end;
use super::rewriter::{NodeRefusal, Rewriter};
use super::store::{WeightRows, shape_in};
use super::whole_layer::{gains_by_integers, integer_conv};
use crate::container::onnx::scope::GraphWeight;
use crate::container::onnx::{DataType, MICROSOFT_DOMAIN, Node, OnnxName};
use crate::format::{self, Code, Format, Minifloat, Order, Precision, Rtn, Rule};
use crate::recipe::catalog::Form;

/// Adds a blocked DequantizeLinear (opset 21), and returns the value that replaces `weight`.
pub fn dequantize_blocks(
    rewriter: &mut Rewriter,
    weight: GraphWeight,
    lines: WeightRows,
    bits: usize,
) -> Result<OnnxName, NodeRefusal> {
    let scale_type = runnable(weight.data_type);
    let nbits = rewriter.nbits(bits, scale_type)?;
    let builder = &mut rewriter.builder;
    let stored = rewriter
        .store
        .nbits(builder, lines, nbits, scale_type, false)
        .map_err(NodeRefusal::Fatal)?;
    let operands = [&*stored.codes, &stored.scales, &stored.zero_points];
    let node = Node::new("DequantizeLinear", without_empty_end(&operands))
        .with_int("axis", (lines.order == Order::RowMajor).into())
        .with_int("block_size", nbits.group_len as i64);
    let matrix = builder.dequantize(node);
    let matrix = builder.cast(matrix, scale_type, weight.data_type);
    Ok(builder.transpose_if(weight.transposed, matrix))
}

/// As [`dequantize_blocks`], but for fp8 with one scale per output channel.
pub fn dequantize_floats(
    rewriter: &mut Rewriter,
    weight: GraphWeight,
    lines: WeightRows,
    float: Minifloat,
) -> Result<OnnxName, NodeRefusal> {
    let code = Code::Float(float);
    let scaling = format::Scaling::Row;
    let format =
        Format::Rtn(Rtn { code, scaling, precision: Precision::F32, rule: Rule::LlmCompressor });
    let shape = shape_in(lines.order, lines.rows, lines.columns);
    let stored = rewriter.store_eight_bit(lines, format, false, lines.order, &shape)?;
    let builder = &mut rewriter.builder;
    let node = Node::new("DequantizeLinear", &[&stored.codes, &stored.scales])
        .with_int("axis", (lines.order == Order::ColumnMajor).into());
    let matrix = builder.dequantize(node);
    let matrix = builder.cast(matrix, DataType::F32, weight.data_type);
    Ok(builder.transpose_if(weight.transposed, matrix))
}

pub fn replace_gather(
    rewriter: &mut Rewriter,
    node: &Node,
    table: GraphWeight,
    form: Form,
) -> Result<(), NodeRefusal> {
    let [rows, _] = table
        .matrix_shape()
        .filter(|_| table.tensor.shape.len() == 2)
        .ok_or("its table is not a matrix")?;
    if !matches!(node.int("axis"), None | Some(0 | -2)) {
        return Err("it gathers columns, not rows".into());
    }
    let lines = WeightRows::rows_of(table, rows);
    let indices = &node.inputs[1];
    match form {
        Form::NBits(bits) if rewriter.settings.options.qdq => {
            let dequantized = dequantize_blocks(rewriter, table, lines, bits)?;
            rewriter.builder.keep_with_input(node, 0, dequantized);
            Ok(())
        }
        Form::NBits(bits) => gather_blocks(rewriter, lines, indices, bits, table.data_type),
        _ => gather_bytes(rewriter, lines, indices, table.data_type),
    }
}

/// GatherBlockQuantized's uint8 form has MatMulNBits's bytes, so tied weights can share them.
fn gather_blocks(
    rewriter: &mut Rewriter,
    lines: WeightRows,
    indices: &str,
    bits: usize,
    data_type: DataType,
) -> Result<(), NodeRefusal> {
    let scale_type = runnable(data_type);
    let nbits = rewriter.nbits(bits, scale_type)?;
    let padded_width = lines.columns.next_multiple_of(nbits.group_len);
    if padded_width * bits >= lines.columns * lines.tensor.data_type.bits().unwrap_or(0) {
        return Err("its rows are too short to gain from blocks".into());
    } else if padded_width != lines.columns {
        rewriter.needs_opset(11, "a table with a partial block")?;
    }
    let stored = rewriter
        .store
        .nbits(&mut rewriter.builder, lines, nbits, scale_type, true)
        .map_err(NodeRefusal::Fatal)?;
    let codes = rewriter.reshaped(&stored, &[lines.rows, padded_width * bits / 8]);
    let operands = [&*codes, indices, &stored.scales, &stored.zero_points];
    let gather = Node::new("GatherBlockQuantized", without_empty_end(&operands))
        .in_domain(MICROSOFT_DOMAIN)
        .with_int("gather_axis", 0)
        .with_int("quantize_axis", 1)
        .with_int("bits", bits as i64)
        .with_int("block_size", nbits.group_len as i64);
    let rows = rewriter.builder.add(gather);
    let rows = rewriter.builder.cast(rows, scale_type, data_type);
    if padded_width != lines.columns {
        let bounds = [("start", 0), ("end", lines.columns as i64), ("axis", -1)];
        let [start, end, axis] =
            bounds.map(|(role, value)| rewriter.builder.integers(role, &[value]));
        rewriter.builder.op("Slice", &[&rows, &start, &end, &axis]);
    }
    Ok(())
}

/// Gathers the codes and the scales separately, so that only the gathered rows are dequantized.
fn gather_bytes(
    rewriter: &mut Rewriter,
    lines: WeightRows,
    indices: &str,
    data_type: DataType,
) -> Result<(), NodeRefusal> {
    // An LM head that is tied to this embedding shares these codes, and may multiply them with
    // uint8 activations.
    let symmetric = rewriter.symmetric_codes(rewriter.settings.has_dynamic());
    let shared = rewriter.settings.options.per_tensor;
    let shape = [lines.rows, lines.columns];
    let stored =
        rewriter.store_eight_bit(lines, symmetric.format(), shared, Order::RowMajor, &shape)?;
    let builder = &mut rewriter.builder;
    let table = builder.transpose_if(stored.order == Order::ColumnMajor, stored.codes);
    let codes = builder.op("Gather", &[&table, indices]);
    let code_type = DataType::integer(8, symmetric.is_signed());
    let mut codes = builder.cast(codes, code_type, DataType::F32);
    if !symmetric.is_signed() {
        let zero_point = [symmetric.zero_point.into()];
        let zero_point = builder.shared_numbers("zero_point", &[], DataType::F32, &zero_point);
        codes = builder.op("Sub", &[&codes, &zero_point]);
    }
    let mut scales = stored.scales;
    if !shared {
        let column = builder.integers("shape", &[-1, 1]);
        scales = builder.op("Reshape", &[&scales, &column]);
        scales = builder.op("Gather", &[&scales, indices]);
    }
    let rows = builder.op("Mul", &[&codes, &scales]);
    builder.cast(rows, DataType::F32, data_type);
    Ok(())
}

/// Quantizes a Conv's weight, always to 8 bits. It has one scale, or from opset 13 on a scale for
/// each index of the first axis.
pub fn replace_conv(
    rewriter: &mut Rewriter,
    node: &Node,
    weight: GraphWeight,
    form: Form,
) -> Result<(), NodeRefusal> {
    rewriter.needs_opset(10, "DequantizeLinear")?;
    let shape = &weight.tensor.shape;
    if weight.transposed || shape.len() < 3 {
        return Err("its weight is transposed or has fewer than three axes".into());
    }
    if form == Form::Dynamic && gains_by_integers(rewriter, node) {
        return integer_conv(rewriter, node, weight);
    }
    // With float activations the weight stays int8, which more execution providers support.
    let is_integer_product = rewriter.settings.has_quantized_activations;
    let symmetric = rewriter.symmetric_codes(is_integer_product);
    if is_integer_product {
        rewriter.note_uint8_product(symmetric);
    }
    let shared = rewriter.opset < 13 || rewriter.settings.options.per_tensor;
    let lines = WeightRows::rows_of(weight, shape[0]);
    let stored =
        rewriter.store_eight_bit(lines, symmetric.format(), shared, Order::RowMajor, shape)?;
    // Without VNNI, ONNX Runtime turns the codes into uint8, and then needs a zero point.
    let scale_shape = if shared { &[] } else { &shape[..1] };
    let zero_points = rewriter.builder.zero_points(&stored.codes, symmetric, scale_shape);
    let dequantize = Node::new("DequantizeLinear", &[&stored.codes, &stored.scales, &zero_points]);
    let kernel = rewriter.builder.dequantize(if shared {
        dequantize
    } else {
        dequantize.with_int("axis", 0)
    });
    let kernel = rewriter.builder.cast(kernel, DataType::F32, weight.data_type);
    rewriter.builder.keep_with_input(node, 1, kernel);
    Ok(())
}

/// ONNX Runtime's CPU provider can gather and cast a bf16, but cannot dequantize to one.
fn runnable(data_type: DataType) -> DataType {
    if data_type == DataType::BF16 { DataType::F32 } else { data_type }
}
