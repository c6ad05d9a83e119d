//! LSTM, Attention and Conv, which ONNX Runtime has as whole quantized operators. They always get 8 bits.

use super::operands::{LONGEST_INTEGER_SUM, without_empty_end};
use super::rewriter::{NodeRefusal, Rewriter};
use super::store::WeightRows;
use crate::container::onnx::scope::{GraphWeight, Scope};
use crate::container::onnx::{DataType, MICROSOFT_DOMAIN, Node, OnnxName};
use crate::format::Order;

/// The attributes of Attention that QAttention supports too.
const ATTENTION_ATTRIBUTES: [&str; 4] =
    ["num_heads", "unidirectional", "mask_filter_value", "scale"];

/// DynamicQuantizeLSTM takes LSTM's inputs with both weights transposed, and then their scales and
/// zero points.
pub fn replace_lstm<'g>(
    rewriter: &mut Rewriter,
    node: &'g Node,
    scope: &Scope<'g>,
    input: GraphWeight<'g>,
) -> Result<(), NodeRefusal> {
    let recurrent = node
        .input(2)
        .and_then(|name| scope.weight(name))
        .ok_or("its recurrent weight is not constant")?;
    let is_matrix_per_direction = |weight: &GraphWeight| {
        let has_directions = matches!(weight.tensor.shape[..], [1 | 2, _, _]);
        has_directions && weight.tensor.element_count() > 0 && !weight.transposed
    };
    if ![input, recurrent].iter().all(is_matrix_per_direction) {
        return Err("its weights are transposed, or are not one matrix for each direction".into());
    } else if input.data_type != DataType::F32 {
        return Err("the quantized operator computes only in F32".into());
    } else if node.int("layout").is_some_and(|layout| layout != 0) {
        return Err("the quantized operator has no batch-first layout".into());
    }
    let codes = rewriter.symmetric_codes(true);
    let shared = rewriter.settings.options.per_tensor;
    rewriter.note_uint8_product(codes);
    let mut inputs = node.inputs.clone();
    inputs.resize(8, OnnxName::default());
    for (index, weight) in [(1, input), (2, recurrent)] {
        let [directions, width, depth] = [0, 1, 2].map(|axis| weight.tensor.shape[axis]);
        let lines = WeightRows {
            directions: directions as u8,
            ..WeightRows::rows_of(weight, directions * width)
        };
        let shape = [directions, depth, width];
        let stored =
            rewriter.store_eight_bit(lines, codes.format(), shared, Order::ColumnMajor, &shape)?;
        let scale_shape = &weight.tensor.shape[..if shared { 1 } else { 2 }];
        inputs.extend([
            stored.scales,
            rewriter.builder.zero_points(&stored.codes, codes, scale_shape),
        ]);
        inputs[index] = stored.codes;
    }
    rewriter.builder.add(in_place_of(node, "DynamicQuantizeLSTM", inputs, |name| name != "layout"));
    Ok(())
}

/// Whether a Conv should become ConvInteger. That is slower than Conv for a grouped convolution,
/// and older runtimes have it only for uint8 weights.
pub fn gains_by_integers(rewriter: &Rewriter, conv: &Node) -> bool {
    let is_dense = conv.op == "Conv" && conv.int("group").unwrap_or(1) == 1;
    is_dense
        && !rewriter.settings.has_quantized_activations
        && !rewriter.symmetric_codes(true).is_signed()
}

/// Replaces a Conv with ConvInteger. That takes a single zero point, which all channels share here,
/// and their scales are applied to its result.
pub fn integer_conv(
    rewriter: &mut Rewriter,
    node: &Node,
    weight: GraphWeight,
) -> Result<(), NodeRefusal> {
    let codes = rewriter.symmetric_codes(true);
    let shared = rewriter.settings.options.per_tensor;
    let shape = &weight.tensor.shape;
    let lines = WeightRows::rows_of(weight, shape[0]);
    if lines.columns > LONGEST_INTEGER_SUM {
        return Err("its kernel is so large that ConvInteger could overflow".into());
    }
    let stored = rewriter.store_eight_bit(lines, codes.format(), shared, Order::RowMajor, shape)?;
    let [x, scale, zero_point] = rewriter.quantize_activation(&node.inputs[0], weight.data_type);
    let builder = &mut rewriter.builder;
    let own_zero_point =
        builder.shared_numbers("zero_point", &[], DataType::U8, &[codes.zero_point.into()]);
    let mut conv = Node::new("ConvInteger", &[&x, &stored.codes, &zero_point, &own_zero_point]);
    conv.attributes.clone_from(&node.attributes);
    let sums = builder.add(conv);
    let sums = builder.cast(sums, DataType::I32, DataType::F32);

    let by_channel = builder.integers("shape", &[&[-1], &vec![1; shape.len() - 2][..]].concat());
    let scales = builder.op("Reshape", &[&stored.scales, &by_channel]);
    let scales = builder.op("Mul", &[&scale, &scales]);
    let y = builder.op("Mul", &[&sums, &scales]);
    let y = builder.cast(y, DataType::F32, weight.data_type);
    if let Some(bias) = node.input(2) {
        let bias = builder.op("Reshape", &[bias, &by_channel]);
        builder.op("Add", &[&y, &bias]);
    }
    Ok(())
}

pub fn replace_attention(
    rewriter: &mut Rewriter,
    node: &Node,
    weight: GraphWeight,
) -> Result<(), NodeRefusal> {
    let is_set = |name: &str| node.int(name) != Some(0) || node.ints(name) != Some(&[]);
    let unknown = node.attributes.iter().find(|attribute| {
        !ATTENTION_ATTRIBUTES.contains(&&*attribute.name) && is_set(&attribute.name)
    });
    let (Some(bias), &[depth, width]) = (node.input(2), &weight.tensor.shape[..]) else {
        return Err("QAttention needs a bias and a matrix of weights".into());
    };
    if let Some(attribute) = unknown {
        return Err(NodeRefusal::Because(format!("QAttention has no {}", attribute.name)));
    } else if node.inputs.iter().skip(5).any(|it| !it.is_empty()) {
        return Err("QAttention has no attention bias or shared cache".into());
    } else if weight.data_type != DataType::F32 || weight.transposed {
        return Err("its weight is transposed, or is not F32".into());
    }
    rewriter.needs_opset(11, "DynamicQuantizeLinear")?;
    let codes = rewriter.symmetric_codes(true);
    let shared = rewriter.settings.options.per_tensor;
    rewriter.note_uint8_product(codes);
    let lines = WeightRows::rows_of(weight.transposed_if(true), width);
    let shape = [depth, width];
    let stored =
        rewriter.store_eight_bit(lines, codes.format(), shared, Order::ColumnMajor, &shape)?;
    let zero_points =
        rewriter.builder.zero_points(&stored.codes, codes, if shared { &[] } else { &shape[1..] });
    let weights = rewriter.builder.transpose_if(stored.order == Order::RowMajor, stored.codes);
    let [x, scale, zero_point] = rewriter.quantize_activation(&node.inputs[0], DataType::F32);
    let [mask, past] = [3, 4].map(|index| node.input(index).unwrap_or_default());
    let inputs =
        [&*x, &weights, bias, &scale, &stored.scales, mask, &zero_point, &zero_points, past];
    let inputs = without_empty_end(&inputs).iter().map(|&it| it.into()).collect();
    rewriter
        .builder
        .add(in_place_of(node, "QAttention", inputs, |name| ATTENTION_ATTRIBUTES.contains(&name)));
    Ok(())
}

fn in_place_of(node: &Node, op: &str, inputs: Vec<OnnxName>, keeps: impl Fn(&str) -> bool) -> Node {
    let mut new = Node::new(op, &[]).in_domain(MICROSOFT_DOMAIN);
    new.inputs = inputs;
    new.attributes =
        node.attributes.iter().filter(|attribute| keeps(&attribute.name)).cloned().collect();
    new
}
