//! Matches the operands of a MatMul or Gemm in QDQ form.

use super::rewriter::NodeRefusal;
use crate::container::onnx::scope::{LONGEST_CHAIN, Scope, ValueDefinition, swaps_last_axes};
use crate::container::onnx::{DataType, Node, OnnxTensor};

/// DequantizeLinear of int8 or uint8, with one scale for the whole tensor.
pub struct QdqActivation<'g> {
    /// The name of DequantizeLinear's input. Any Clip before it stays in the graph.
    pub codes: &'g str,
    pub signed: bool,
    pub scale: &'g str,
    pub scale_type: DataType,
    /// The name of the zero point, or empty if that is zero.
    pub zero_point: &'g str,
}

/// DequantizeLinear of a constant, which the MatMul or Gemm sees as a [K, N] matrix.
pub struct QuantizedWeight<'g> {
    /// The constant that holds the codes, or the floats from which `quantizer` computes them.
    pub tensor: &'g OnnxTensor,
    pub name: &'g str,
    /// Whether the constant is stored as [N, K].
    pub transposed: bool,
    pub quantizer: Option<Affine>,
    pub code_type: DataType,
    /// The lowest and highest code, after any Clip nodes.
    pub range: (i16, i16),
    pub dequantizer: Affine,
    pub float_type: DataType,
}

/// The parameters of QuantizeLinear or DequantizeLinear: per tensor, or per output channel.
pub struct Affine {
    pub scales: Vec<f32>,
    pub zero_points: Vec<f32>,
}

/// A QuantizeLinear or DequantizeLinear on the way from a weight to its product.
#[derive(Clone, Copy)]
struct QdqNode<'g> {
    node: &'g Node,
    /// Whether the node's tensor is [N, K], and not [K, N].
    transposed: bool,
}

const BLOCKED_OR_ALONG_SUM: &str =
    "its weight's scale varies along the sum over K, so it cannot be applied afterwards";

impl<'g> QdqActivation<'g> {
    pub fn find(name: &'g str, scope: &Scope<'g>) -> Result<Self, NodeRefusal> {
        let node =
            scope.producer(name, "DequantizeLinear").ok_or("its activation is not quantized")?;
        let (codes, scale) = node.input(0).zip(node.input(1)).ok_or(NodeRefusal::NoWeight)?;
        let is_scalar = |name: &'g str| {
            let name = scope.producer(name, "Cast").and_then(|cast| cast.input(0)).unwrap_or(name);
            match scope.resolve(name).1 {
                ValueDefinition::Constant(tensor) => {
                    tensor.element_count() == 1 && tensor.shape.len() <= 1
                }
                ValueDefinition::Output(node, index) => {
                    node.standard_op() == "DynamicQuantizeLinear" && index > 0
                }
                ValueDefinition::Opaque => false,
            }
        };
        if !is_scalar(scale) {
            return Err("its activation has more than one scale".into());
        }
        let signed = match code_type(node.input(2).unwrap_or(codes), scope) {
            Some(DataType::U8) => false,
            Some(DataType::I8) => true,
            _ => return Err("its activation is not known to be int8 or uint8".into()),
        };
        let cast_type = scope.producer(scale, "Cast").and_then(|cast| cast.int("to")).map(DataType);
        let scale_type = cast_type
            .or(scope.constant(scale).map(|scale| scale.data_type))
            .unwrap_or(DataType::F32);
        Ok(Self { codes, signed, scale, scale_type, zero_point: node.input(2).unwrap_or("") })
    }
}

/// Whether a value comes from DequantizeLinear, with only nodes in between that ONNX Runtime may
/// remove or reorder. If so, ONNX Runtime fuses a MatMul of that value and 8-bit weights into an
/// integer kernel.
pub fn is_dequantized<'g>(mut name: &'g str, scope: &Scope<'g>) -> bool {
    let is_scalar = |name| scope.constant(name).is_some_and(|tensor| tensor.element_count() == 1);
    for _ in 0..LONGEST_CHAIN {
        let ValueDefinition::Output(node, _) = scope.resolve(name).1 else { break };
        let [first, second] = [0, 1].map(|index| node.input(index).unwrap_or(""));
        name = match &*node.op {
            "DequantizeLinear" => return true,
            "Cast" | "Dropout" | "Expand" | "MaxPool" | "Reshape" | "Slice" | "Squeeze"
            | "Transpose" | "Unsqueeze" => first,
            "Add" | "Sub" | "Mul" | "Div" if is_scalar(second) => first,
            "Add" | "Mul" if is_scalar(first) => second,
            _ => break,
        };
    }
    false
}

/// Infers the type of codes or of a zero point from the nodes that produce them.
fn code_type<'g>(mut name: &'g str, scope: &Scope<'g>) -> Option<DataType> {
    for _ in 0..LONGEST_CHAIN {
        let node = match scope.resolve(name).1 {
            ValueDefinition::Constant(tensor) => return Some(tensor.data_type),
            ValueDefinition::Output(node, _) => node,
            ValueDefinition::Opaque => return None,
        };
        name = match (node.standard_op(), node.input(2)) {
            ("DynamicQuantizeLinear", _) => return Some(DataType::U8),
            ("QuantizeLinear", None) => return Some(output_type(node).unwrap_or(DataType::U8)),
            ("QuantizeLinear", Some(zero_point)) => zero_point,
            ("Clip" | "Transpose" | "Reshape", _) => node.input(0)?,
            _ => return None,
        };
    }
    None
}

fn output_type(node: &Node) -> Option<DataType> {
    node.int("output_dtype").filter(|&code| code != 0).map(DataType)
}

impl<'g> QuantizedWeight<'g> {
    /// Walks back from the product through Transpose, DequantizeLinear, Clip and QuantizeLinear.
    pub fn find(
        mut name: &'g str,
        mut transposed: bool,
        scope: &Scope<'g>,
    ) -> Result<Self, NodeRefusal> {
        let mut dequantize = None;
        let mut quantize = None;
        let mut clips = Vec::new();
        let mut found = None;
        for _ in 0..LONGEST_CHAIN {
            let node = match scope.resolve(name) {
                (name, ValueDefinition::Constant(tensor)) => {
                    found = Some((name, tensor));
                    break;
                }
                (_, ValueDefinition::Output(node, _)) => node,
                (_, ValueDefinition::Opaque) => break,
            };
            match (node.standard_op(), dequantize.is_some(), quantize.is_some()) {
                ("Transpose", ..) => {
                    transposed ^= swaps_last_axes(node, 2).ok_or(NodeRefusal::NoWeight)? == 1
                }
                ("DequantizeLinear", false, _) => dequantize = Some(QdqNode { node, transposed }),
                ("Clip", true, false) => clips.push(node),
                ("QuantizeLinear", true, false) => quantize = Some(QdqNode { node, transposed }),
                _ => break,
            }
            name = node.input(0).ok_or(NodeRefusal::NoWeight)?;
        }
        let (name, tensor) = found.ok_or(NodeRefusal::NoWeight)?;
        let dequantize = dequantize.ok_or("its weight is not quantized")?;
        let &[rows @ (1..), columns @ (1..)] = &tensor.shape[..] else {
            return Err("its weight is not a matrix".into());
        };
        let width = if transposed { rows } else { columns };

        let code_type = dequantize.node.input(0).and_then(|codes| code_type(codes, scope));
        let (code_type, full_range) = match code_type {
            Some(DataType::I8) => (DataType::I8, (-128, 127)),
            Some(DataType::U8) => (DataType::U8, (0, 255)),
            _ => return Err("its weight is not int8 or uint8".into()),
        };
        if quantize.is_some() && tensor.data_type != DataType::F32 {
            return Err("its weight is quantized in a precision other than F32".into());
        }
        let scale_type = dequantize
            .node
            .input(1)
            .and_then(|scale| scope.constant(scale))
            .map(|scale| scale.data_type);
        Ok(Self {
            tensor,
            name,
            transposed,
            quantizer: quantize.map(|step| Affine::of(step, width, scope)).transpose()?,
            code_type,
            range: clips
                .into_iter()
                .rev()
                .try_fold(full_range, |range, clip| clipped(range, clip, scope))?,
            dequantizer: Affine::of(dequantize, width, scope)?,
            float_type: output_type(dequantize.node).or(scale_type).unwrap_or(DataType::F32),
        })
    }
}

fn constant_numbers<'g>(name: &'g str, scope: &Scope<'g>) -> Result<Vec<f32>, NodeRefusal> {
    let numbers =
        scope.constant(name).and_then(OnnxTensor::numbers).filter(|values| !values.is_empty());
    numbers.ok_or("its weight's scale, zero point or clip is not a constant".into())
}

fn clipped<'g>(
    (low, high): (i16, i16),
    clip: &'g Node,
    scope: &Scope<'g>,
) -> Result<(i16, i16), NodeRefusal> {
    let bound = |index| {
        let Some(name) = clip.input(index) else { return Ok(None) };
        constant_numbers(name, scope).map(|values| Some(values[0].clamp(-128.0, 255.0) as i16))
    };
    let min = bound(1)?.unwrap_or(i16::MIN);
    let max = bound(2)?.unwrap_or(i16::MAX);
    Ok((low.max(min).min(max), high.max(min).min(max)))
}

impl Affine {
    fn of<'g>(
        QdqNode { node, transposed }: QdqNode<'g>,
        width: usize,
        scope: &Scope<'g>,
    ) -> Result<Self, NodeRefusal> {
        if node.int("block_size").unwrap_or(0) != 0 {
            return Err(BLOCKED_OR_ALONG_SUM.into());
        }
        let scales = constant_numbers(node.input(1).unwrap_or(""), scope)?;
        let axis = node.int("axis").unwrap_or(1).rem_euclid(2);
        let output_axis = if transposed { 0 } else { 1 };
        let is_per_output = axis == output_axis && scales.len() == width;
        if scales.len() > 1 && !is_per_output {
            return Err(BLOCKED_OR_ALONG_SUM.into());
        }
        let zero_points = node
            .input(2)
            .map_or(Ok(vec![0.0; scales.len()]), |name| constant_numbers(name, scope))?;
        if zero_points.len() != scales.len() {
            return Err("its weight's scale and zero point differ in shape".into());
        }
        Ok(Self { scales, zero_points })
    }
}
