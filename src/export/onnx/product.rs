//! MatMul and Gemm with a float weight.

use super::builder::Builder;
use super::operands::{LONGEST_INTEGER_SUM, without_empty_end};
use super::qdq_pattern::is_dequantized;
use super::rewriter::{NodeRefusal, Rewriter};
use super::store::WeightRows;
use super::weight_only::{dequantize_blocks, dequantize_floats};
use crate::container::onnx::scope::{GraphWeight, Scope};
use crate::container::onnx::{DataType, MICROSOFT_DOMAIN, Node, OnnxName};
use crate::error::terms::{BLOCK_SIZE, QDQ};
use crate::format::{self, Code, Codebook, Order, Precision, Rtn, Rule};
use crate::recipe::catalog::Form;

/// Gemm's attributes, in Y = alpha · A · B + beta · bias. A MatMul gets the defaults.
pub struct Gemm<'a> {
    pub transpose_a: bool,
    pub transpose_b: bool,
    pub alpha: f32,
    beta: f32,
    bias: Option<&'a str>,
}

impl<'a> Gemm<'a> {
    pub fn of(node: &'a Node) -> Self {
        let is_set = |name| node.int(name).unwrap_or(0) != 0;
        let beta = node.float("beta").unwrap_or(1.0);
        Self {
            transpose_a: is_set("transA"),
            transpose_b: is_set("transB"),
            alpha: node.float("alpha").unwrap_or(1.0),
            beta,
            bias: node.input(2).filter(|_| beta != 0.0),
        }
    }

    /// Adds the bias to `product`, with beta folded into it if it is a constant.
    pub fn add_bias(
        &self,
        builder: &mut Builder,
        scope: &Scope<'a>,
        product: &str,
        data_type: DataType,
    ) {
        let Some(bias) = self.bias else { return };
        let constant = scope.constant(bias).filter(|_| self.beta != 1.0);
        let bias = match constant.and_then(|tensor| Some((tensor, tensor.numbers()?))) {
            Some((tensor, values)) => {
                let scaled: Vec<_> = values.iter().map(|value| value * self.beta).collect();
                builder.numbers("bias", &tensor.shape, data_type, &scaled)
            }
            None => times(builder, bias.into(), self.beta, data_type),
        };
        builder.op("Add", &[product, &bias]);
    }
}

fn times(builder: &mut Builder, value: OnnxName, factor: f32, data_type: DataType) -> OnnxName {
    if factor == 1.0 {
        return value;
    }
    let factor = builder.numbers("factor", &[], data_type, &[factor]);
    builder.op("Mul", &[&value, &factor])
}

/// The names of the values that make up one operand of MatMulInteger.
pub struct IntegerOperand<'a> {
    pub codes: &'a str,
    /// The name of the scale, which is an F32.
    pub scale: &'a str,
    /// The name of the zero point, or empty if that is zero.
    pub zero_point: &'a str,
}

/// Cast(MatMulInteger(a, b), f32) · (a.scale · b.scale). These are the nodes that
/// `quantize_dynamic` writes, and ONNX Runtime fuses them when it loads the model.
pub fn integer_product(builder: &mut Builder, a: IntegerOperand, b: IntegerOperand) -> OnnxName {
    let operands = [a.codes, b.codes, a.zero_point, b.zero_point];
    let sums = builder.op("MatMulInteger", without_empty_end(&operands));
    let sums = builder.cast(sums, DataType::I32, DataType::F32);
    let scale = builder.op("Mul", &[a.scale, b.scale]);
    builder.op("Mul", &[&sums, &scale])
}

pub fn replace_product<'g>(
    rewriter: &mut Rewriter,
    node: &'g Node,
    scope: &Scope<'g>,
    weight: GraphWeight<'g>,
    form: Form,
) -> Result<(), NodeRefusal> {
    let gemm = Gemm::of(node);
    let seen = weight.transposed_if(gemm.transpose_b);
    let [depth, width] = seen.matrix_shape().ok_or("its weight is a vector")?;
    let rank = weight.tensor.shape.len();
    if depth * width != weight.tensor.element_count() {
        return Err("its weight is a batch of matrices".into());
    } else if rank > 2 {
        rewriter.needs_opset(10, "a weight with leading axes")?;
    }
    if form == Form::Dynamic && depth > LONGEST_INTEGER_SUM {
        return Err("its K is so large that MatMulInteger could overflow".into());
    }
    // `depth` is K and `width` is N. Blocks run along K, so the weight is encoded as [N, K].
    let lines = WeightRows::rows_of(seen.transposed_if(true), width);
    let data_type = weight.data_type;
    let dequantized = match form {
        Form::NBits(2) if rewriter.settings.options.qdq && !width.is_multiple_of(4) => {
            return Err(
                "ONNX Runtime misreads int2 rows that end inside a byte; use int4 for it".into()
            );
        }
        Form::NBits(8)
            if rewriter.settings.options.qdq
                && node.op == "MatMul"
                && is_dequantized(&node.inputs[0], scope) =>
        {
            return Err(NodeRefusal::Because(format!(
                "ONNX Runtime misreads int8 blocks when the activation is dequantized too; \
                 use int8 without {QDQ}"
            )));
        }
        Form::NBits(bits) if rewriter.settings.options.qdq => {
            Some(dequantize_blocks(rewriter, weight, lines, bits)?)
        }
        Form::Fp8(float) => Some(dequantize_floats(rewriter, weight, lines, float)?),
        Form::Bnb4(_) if !depth.is_multiple_of(level_block_size(rewriter)) => {
            let size = level_block_size(rewriter);
            return Err(NodeRefusal::Because(format!(
                "its K is not a multiple of the block size {size}; try a smaller {BLOCK_SIZE}"
            )));
        }
        _ => None,
    };
    if let Some(dequantized) = dequantized {
        if rank == 2 {
            rewriter.builder.keep_with_input(node, 1, dequantized);
        } else {
            let product = rewriter.builder.op("MatMul", &[&node.inputs[0], &dequantized]);
            restore_rank(&mut rewriter.builder, &product, &node.inputs[0], rank);
        }
        return Ok(());
    }

    // Apply a small alpha to the input, since the unscaled product could overflow f16.
    let is_early = data_type == DataType::F16 && gemm.alpha.abs() < 1.0;
    let (before, after) = if is_early { (gemm.alpha, 1.0) } else { (1.0, gemm.alpha) };
    let input = &times(&mut rewriter.builder, node.inputs[0].clone(), before, data_type);

    let product = match form {
        Form::NBits(bits) => {
            let input = rewriter.builder.transpose_if(gemm.transpose_a, input.clone());
            matmul_nbits(rewriter, &input, lines, bits, data_type)?
        }
        Form::Bnb4(codebook) => {
            let input = rewriter.builder.transpose_if(gemm.transpose_a, input.clone());
            matmul_bnb4(rewriter, input, lines, codebook, data_type)?
        }
        _ => dynamic_product(rewriter, input, gemm.transpose_a, lines, data_type)?,
    };
    let product = times(&mut rewriter.builder, product, after, data_type);
    gemm.add_bias(&mut rewriter.builder, scope, &product, data_type);
    if rank > 2 {
        restore_rank(&mut rewriter.builder, &product, input, rank);
    }
    Ok(())
}

fn matmul_nbits(
    rewriter: &mut Rewriter,
    input: &str,
    lines: WeightRows,
    bits: usize,
    data_type: DataType,
) -> Result<OnnxName, NodeRefusal> {
    let nbits = rewriter.nbits(bits, data_type)?;
    let stored = rewriter
        .store
        .nbits(&mut rewriter.builder, lines, nbits, data_type, false)
        .map_err(NodeRefusal::Fatal)?;
    let shape = [lines.rows, lines.columns.div_ceil(nbits.group_len), nbits.code_bytes()];
    let codes = rewriter.reshaped(&stored, &shape);
    let operands = [input, &codes, &stored.scales, &stored.zero_points];
    let node = Node::new("MatMulNBits", without_empty_end(&operands))
        .in_domain(MICROSOFT_DOMAIN)
        .with_int("K", lines.columns as i64)
        .with_int("N", lines.rows as i64)
        .with_int("bits", bits as i64)
        .with_int("block_size", nbits.group_len as i64);
    Ok(rewriter.builder.add(match rewriter.settings.accuracy_level(bits) {
        0 => node,
        level => node.with_int("accuracy_level", level.into()),
    }))
}

fn level_block_size(rewriter: &Rewriter) -> usize {
    rewriter.settings.options.block_size.unwrap_or(64)
}

/// Replaces the product with MatMulBnb4, which ONNX Runtime's CPU provider has only for F32.
fn matmul_bnb4(
    rewriter: &mut Rewriter,
    input: OnnxName,
    lines: WeightRows,
    codebook: Codebook,
    data_type: DataType,
) -> Result<OnnxName, NodeRefusal> {
    let block_size = level_block_size(rewriter);
    let code = Code::Level(codebook);
    let scaling = format::Scaling::Group(block_size);
    let rtn = Rtn { code, scaling, precision: Precision::F32, rule: Rule::LlmCompressor };
    let stored = rewriter
        .store
        .bnb4(&mut rewriter.builder, lines, rtn, DataType::F32)
        .map_err(NodeRefusal::Fatal)?;
    let input = rewriter.builder.cast(input, data_type, DataType::F32);
    let node = Node::new("MatMulBnb4", &[&input, &stored.codes, &stored.scales])
        .in_domain(MICROSOFT_DOMAIN)
        .with_int("K", lines.columns as i64)
        .with_int("N", lines.rows as i64)
        .with_int("block_size", block_size as i64)
        .with_int("quant_type", (codebook == Codebook::Nf4).into());
    let product = rewriter.builder.add(node);
    Ok(rewriter.builder.cast(product, DataType::F32, data_type))
}

fn dynamic_product(
    rewriter: &mut Rewriter,
    input: &str,
    transpose: bool,
    lines: WeightRows,
    data_type: DataType,
) -> Result<OnnxName, NodeRefusal> {
    let symmetric = rewriter.symmetric_codes(true);
    let shared = rewriter.settings.options.per_tensor;
    rewriter.note_uint8_product(symmetric);
    let shape = [lines.columns, lines.rows];
    let stored =
        rewriter.store_eight_bit(lines, symmetric.format(), shared, Order::ColumnMajor, &shape)?;
    let [input_codes, input_scale, input_zero_point] =
        rewriter.quantize_activation(input, data_type);
    let builder = &mut rewriter.builder;
    let codes = builder.transpose_if(transpose, input_codes);
    let weight_codes = builder.transpose_if(stored.order == Order::RowMajor, stored.codes.clone());
    // ONNX Runtime fuses these nodes only if there is a zero point for each scale.
    let zero_point =
        &builder.zero_points(&stored.codes, symmetric, if shared { &[] } else { &shape[1..] });
    let a = IntegerOperand { codes: &codes, scale: &input_scale, zero_point: &input_zero_point };
    let b = IntegerOperand { codes: &weight_codes, scale: &stored.scales, zero_point };
    let product = integer_product(builder, a, b);
    Ok(builder.cast(product, DataType::F32, data_type))
}

/// Gives `product` the leading axes of 1 that MatMul broadcasts from a weight such as [1, K, N]. A
/// vector `input` gets one fewer, and its rank is known only when the model runs.
fn restore_rank(builder: &mut Builder, product: &str, input: &str, rank: usize) {
    let input_shape = builder.op("Shape", &[input]);
    let input_rank = builder.op("Shape", &[&input_shape]);
    let extra_axes = builder.integers("extra_axes", &[rank as i64 - 2]);
    let end = builder.op("Add", &[&input_rank, &extra_axes]);
    let ones = builder.integers("ones", &vec![1; rank]);
    let start = builder.integers("start", &[0]);
    let shape = builder.op("Slice", &[&ones, &start, &end]);
    builder.op("Expand", &[product, &shape]);
}
