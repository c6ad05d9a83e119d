//! The operators that are known to be safe in F16. Any other stays in F32.

use std::ops::Range;

use crate::container::onnx::{MICROSOFT_DOMAIN, Node};

/// What an operator does to its operands, which decides when F16 is safe for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OperatorClass {
    /// A matrix product or a convolution.
    Product,
    /// Copies or picks values, so it neither rounds nor overflows.
    Selection,
    /// An activation function whose result is no larger than its operand, or than 1.
    Activation,
    Addition,
    Multiplication,
}

/// Which inputs and outputs of an operator become F16. Every operator here accepts F16 from opset 7
/// on, or from the opset that introduced it.
pub struct HalfForm {
    pub operation: OperatorClass,
    /// The inputs that have the type of the result, unlike indices, shapes and conditions.
    pub operands: Vec<usize>,
    /// The outputs that have the same type as the operands.
    pub results: Range<usize>,
}

impl HalfForm {
    pub fn of(node: &Node) -> Option<Self> {
        use OperatorClass::*;
        let op = node.standard_op();
        let all = || (0..node.inputs.len()).collect();
        let (operation, mut operands): (_, Vec<usize>) = match op {
            "MatMul" | "Gemm" | "Conv" | "ConvTranspose" => (Product, all()),
            "Identity" | "Transpose" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze"
            | "Slice" | "Split" | "Gather" | "GatherElements" | "GatherND" | "Expand" | "Tile"
            | "DepthToSpace" | "SpaceToDepth" | "Trilu" | "MaxPool" | "GlobalMaxPool" | "Relu"
            | "Neg" | "Abs" => (Selection, vec![0]),
            "Concat" => (Selection, all()),
            // Before opset 11, Clip's bounds are attributes that default to the limits of F32, so
            // only the newer form is converted.
            "Clip" if node.attributes.is_empty() => (Selection, all()),
            "Where" => (Selection, vec![1, 2]),
            "Pad" => (Selection, vec![0, 2]),
            "Sigmoid" | "HardSigmoid" | "HardSwish" | "Tanh" | "Erf" | "LeakyRelu" => {
                (Activation, vec![0])
            }
            "Add" | "Sub" => (Addition, all()),
            "Mul" | "PRelu" => (Multiplication, all()),
            _ => return None,
        };
        let is_large = |name: &str| node.float(name).is_some_and(|value| value.abs() > 1.0);
        if ["alpha", "beta", "value"].into_iter().any(is_large) {
            return None;
        }
        operands.retain(|&index| node.input(index).is_some());
        let results = 0..if op == "Split" { node.outputs.len() } else { 1 };
        Some(Self { operation, operands, results })
    }
}

/// The `op_type` of a standard operator or of one of ONNX Runtime's, and otherwise "".
pub fn known_op(node: &Node) -> &str {
    if node.domain == MICROSOFT_DOMAIN { &node.op } else { node.standard_op() }
}

/// Whether the node's constant matrices are learned weights, which can safely be stored in F16 even
/// if the node computes in F32.
pub fn has_learned_weights(node: &Node) -> bool {
    matches!(
        known_op(node),
        "MatMul"
            | "Gemm"
            | "Einsum"
            | "Conv"
            | "ConvTranspose"
            | "DeformConv"
            | "LSTM"
            | "GRU"
            | "RNN"
            | "FusedMatMul"
            | "FusedGemm"
            | "FusedConv"
            | "Attention"
            | "EmbedLayerNormalization"
            | "MoE"
    )
}

/// Whether the node's constant matrices may be tables, such as position embeddings or RoPE's
/// cosines and sines. Large ones can be stored in F16.
pub fn has_tables(node: &Node) -> bool {
    matches!(
        known_op(node),
        "Add" | "Mul" | "Concat" | "LayerNormalization" | "RotaryEmbedding" | "GroupQueryAttention"
    )
}

/// Whether the node reads nothing of its input but the shape.
pub fn reads_only_shape(node: &Node) -> bool {
    matches!(node.standard_op(), "Shape" | "Size")
}

/// Whether the node outputs integers or booleans, whatever its inputs are.
pub fn gives_integers(node: &Node) -> bool {
    let is_index_or_test = matches!(
        node.standard_op(),
        "ArgMax"
            | "ArgMin"
            | "NonZero"
            | "Equal"
            | "Less"
            | "LessOrEqual"
            | "Greater"
            | "GreaterOrEqual"
            | "IsNaN"
            | "IsInf"
    );
    reads_only_shape(node) || is_index_or_test
}
