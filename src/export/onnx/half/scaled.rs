//! A MatMul or Gemm in F16 that cannot overflow, whatever its input.
//!
//! No partial sum of x · W exceeds ‖x‖₁ · max |W|. So each row of x is divided by a scale that puts
//! this bound at half of F16's range, and the product is multiplied by that scale in F32.

use super::magnitude::LARGEST_HALF;
use crate::container::onnx::scope::Scope;
use crate::container::onnx::{DataType, Node};
use crate::export::onnx::builder::Builder;

/// The least scale of a row, which keeps a row of zeros from being divided by zero.
const SMALLEST_SCALE: f32 = 1e-30;

/// Whether the node can be replaced by a scaled product. It must be a product of two operands, the
/// second of them constant.
pub fn can_scale<'a>(node: &'a Node, scope: &Scope<'a>, opset: i64) -> bool {
    match node.standard_op() {
        // If the weight is a vector, the result has one axis fewer, and the rows' scales would not
        // broadcast over it.
        "MatMul" => {
            scope.weight(&node.inputs[1]).is_some_and(|weight| weight.tensor.shape.len() >= 2)
        }
        // The bias has to be added after scaling back, but before opset 11 a Gemm cannot be without
        // one.
        "Gemm" => {
            opset >= 11
                && node.int("transA").unwrap_or(0) == 0
                && node.float("beta").is_none_or(|beta| beta == 1.0)
        }
        _ => false,
    }
}

/// Replaces `node`, whose weight is F16. Its other inputs and its result are F32.
pub fn scaled_product(
    node: &Node,
    largest_weight: f32,
    opset: i64,
    builder: &mut Builder,
) -> Vec<Node> {
    builder.start(node);
    let input = &node.inputs[0];
    let norms = if opset >= 18 {
        let axes = builder.once("last axis".into(), |builder| builder.integers("axes", &[-1]));
        builder.op("ReduceL1", &[input, &axes])
    } else {
        builder.add(Node::new("ReduceL1", &[input]).with_ints("axes", &[-1]))
    };
    // The scaled row itself has to fit too, however small the weights are.
    let factor = largest_weight.max(1.0) / (LARGEST_HALF / 2.0);
    let factor = builder.numbers("factor", &[], DataType::F32, &[factor]);
    let floor = builder.shared_numbers("floor", &[], DataType::F32, &[SMALLEST_SCALE]);
    let scales = builder.op("Mul", &[&norms, &factor]);
    let scales = builder.op("Add", &[&scales, &floor]);
    let scaled = builder.op("Div", &[input, &scales]);
    let scaled = builder.cast(scaled, DataType::F32, DataType::F16);

    let product = builder.unique(format!("{}_scaled", node.outputs[0]));
    let mut kept = node.clone();
    kept.inputs.truncate(2);
    kept.outputs = vec![product.clone()];
    builder.keep_with_input(&kept, 0, scaled);
    let product = builder.cast(product, DataType::F16, DataType::F32);
    let product = builder.op("Mul", &[&product, &scales]);
    if let Some(bias) = node.input(2) {
        builder.op("Add", &[&product, bias]);
    }
    builder.finish(node)
}
