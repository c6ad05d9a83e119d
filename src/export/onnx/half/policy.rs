//! Chooses the precision of one node, from what is known about its operands and what later nodes
//! need from its results.

use std::collections::HashSet;

use super::demands::Demands;
use super::magnitude::{LARGEST_HALF, Magnitude, largest_finite};
use super::operators::{HalfForm, OperatorClass, gives_integers, has_learned_weights, has_tables};
use super::scaled::can_scale;
use crate::container::Fault;
use crate::container::onnx::scope::Scope;
use crate::container::onnx::{DataType, Node, OnnxTensor};

/// If a tensor's largest value is below this, most of its others are subnormal in F16.
const SMALLEST_SCALE: f32 = 1.0 / 1024.0;
/// A constant up to this size may be added in F16, whose spacing at this size is 1/64.
const LARGEST_BIAS: f32 = 16.0;
/// A matrix of up to 4 by 4 transforms coordinates or colours, and F16 would save nothing.
const LARGEST_TRANSFORM: usize = 16;
/// From this many elements on, a matrix is taken for a weight, wherever it is sliced or transposed.
const SMALLEST_WEIGHT: usize = 1 << 10;
/// From this many elements on, a matrix is taken for a weight even if its values are large, or if
/// it is only added.
const SMALLEST_TABLE: usize = 1 << 16;

/// What a value is computed from. Of the origins of a node's inputs, its result has the one that
/// comes last in this list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ValueOrigin {
    Constants,
    /// Shapes, ids and positions.
    Integers,
    /// Float inputs, which no layer has yet mixed or rounded.
    Inputs,
    Activations,
}

/// What is known of a value. Its element type is not needed: only values that stem from F32
/// constants are ever converted, along with the operands that must have the same type as those.
#[derive(Clone, Copy)]
pub struct ValueFacts {
    /// Whether the value was F32 and is now F16.
    pub is_half: bool,
    pub origin: ValueOrigin,
    pub magnitude: Magnitude,
    /// Set if the value's elements are those of an F32 constant that fits F16.
    pub constant: Option<Constant>,
}

#[derive(Clone, Copy)]
pub struct Constant {
    is_matrix: bool,
    len: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arithmetic {
    Single,
    Half,
    /// A matrix product in F16 whose rows are scaled down before it and up after it, both in F32.
    ScaledHalf,
}

impl ValueFacts {
    pub const INPUT: Self = Self::new(ValueOrigin::Inputs, Magnitude::ORDINARY);
    pub const INTEGERS: Self = Self::new(ValueOrigin::Integers, Magnitude::SMALL);
    pub const OTHER_CONSTANT: Self = Self::new(ValueOrigin::Constants, Magnitude::SMALL);

    pub const fn new(origin: ValueOrigin, magnitude: Magnitude) -> Self {
        Self { is_half: false, origin, magnitude, constant: None }
    }

    pub fn of_constant(tensor: &OnnxTensor) -> Result<Self, Fault> {
        if tensor.data_type != DataType::F32 {
            return Ok(Self::OTHER_CONSTANT);
        }
        let largest = largest_finite(tensor)?;
        let fits = largest == 0.0 || (SMALLEST_SCALE..=LARGEST_HALF).contains(&largest);
        let constant = Constant { is_matrix: is_matrix(tensor), len: tensor.element_count() };
        let value = Self::new(ValueOrigin::Constants, Magnitude::within(largest));
        Ok(Self { constant: fits.then_some(constant), ..value })
    }

    /// Returns the facts about one output of `node`, if the node computes in F32.
    pub fn of_output<'a>(
        node: &'a Node,
        output: usize,
        inputs: &[Self],
        scope: &Scope<'a>,
        demands: &Demands,
    ) -> Self {
        if gives_integers(node) {
            return Self::INTEGERS;
        }
        let magnitudes: Vec<_> = inputs.iter().map(|input| input.magnitude).collect();
        let magnitude = Magnitude::of_output(node, output, &magnitudes, scope);
        let mut origin =
            inputs.iter().map(|input| input.origin).max().unwrap_or(ValueOrigin::Constants);
        let is_layer = has_learned_weights(node)
            && origin != ValueOrigin::Constants
            && !is_transform(node, inputs)
            && !demands.exact.contains(node.outputs[output].as_str());
        if is_layer {
            origin = ValueOrigin::Activations;
        }

        let value = Self::new(origin, magnitude);
        let selection = HalfForm::of(node).filter(|form| {
            form.operation == OperatorClass::Selection
                && form.results.contains(&output)
                && node.op != "Clip"
        });
        let Some(form) = selection else { return value };
        let operands = form.operands.iter().map(|&index| inputs[index]);
        let selected = operands.reduce(|first, second| Self {
            magnitude: first.magnitude.union(second.magnitude),
            constant: second.constant.and(first.constant),
            ..first
        });
        selected.map_or(value, |selected| Self { is_half: false, origin, ..selected })
    }

    fn is_matrix_of(self, least_len: usize) -> bool {
        self.constant.is_some_and(|constant| constant.is_matrix && constant.len >= least_len)
    }

    fn is_weight(self) -> bool {
        let is_small = self.magnitude.degree == 0.0;
        self.is_matrix_of(if is_small { SMALLEST_WEIGHT } else { SMALLEST_TABLE })
    }
}

pub fn is_matrix(tensor: &OnnxTensor) -> bool {
    tensor.shape.iter().filter(|&&len| len > 1).count() > 1
}

fn is_transform(node: &Node, inputs: &[ValueFacts]) -> bool {
    let is_tiny = |input: &ValueFacts| {
        input.constant.is_some_and(|constant| constant.len <= LARGEST_TRANSFORM)
    };
    node.standard_op() == "MatMul" && inputs.iter().any(is_tiny)
}

fn is_demanded(node: &Node, names: &HashSet<&str>) -> bool {
    node.outputs.iter().any(|output| names.contains(output.as_str()))
}

/// Whether a node computes positions or sizes, so that even its constants need full precision.
fn is_exact(node: &Node, inputs: &[ValueFacts], demands: &Demands) -> bool {
    let is_rounded_already = inputs.iter().any(|input| input.origin == ValueOrigin::Activations);
    is_transform(node, inputs) || (is_demanded(node, &demands.exact) && !is_rounded_already)
}

pub fn choose<'a>(
    node: &'a Node,
    inputs: &[ValueFacts],
    scope: &Scope<'a>,
    demands: &Demands,
    opset: i64,
) -> Arithmetic {
    let Some(form) = HalfForm::of(node) else { return Arithmetic::Single };
    if is_exact(node, inputs, demands) {
        return Arithmetic::Single;
    }
    let operands: Vec<_> = form.operands.iter().map(|&index| inputs[index]).collect();
    let has_half = operands.iter().any(|operand| operand.is_half);
    let needs_no_cast =
        operands.iter().all(|operand| operand.is_half || operand.constant.is_some());
    let is_between_products = has_half && needs_no_cast && !is_demanded(node, &demands.single);
    let is_safe = match form.operation {
        OperatorClass::Product => {
            return choose_for_product(node, &operands, scope, demands, opset);
        }
        OperatorClass::Selection => {
            let has_weight = operands.iter().any(|operand| operand.is_weight());
            (has_half || has_weight) && needs_no_cast && !is_demanded(node, &demands.exact)
        }
        OperatorClass::Activation => is_between_products,
        // The sum of two activations is a residual stream, which grows from layer to layer.
        OperatorClass::Addition => is_between_products && has_one_beyond(&operands, LARGEST_BIAS),
        OperatorClass::Multiplication => is_between_products && has_one_beyond(&operands, 1.0),
    };
    if is_safe { Arithmetic::Half } else { Arithmetic::Single }
}

/// Whether every operand is known to be within `limit`, except at most one that is already F16.
fn has_one_beyond(operands: &[ValueFacts], limit: f32) -> bool {
    let mut beyond = operands.iter().filter(|operand| !operand.magnitude.is_within(limit));
    beyond.next().is_none_or(|operand| operand.is_half) && beyond.next().is_none()
}

fn choose_for_product<'a>(
    node: &'a Node,
    operands: &[ValueFacts],
    scope: &Scope<'a>,
    demands: &Demands,
    opset: i64,
) -> Arithmetic {
    let [left, right, ..] = operands else { return Arithmetic::Single };
    // A product of two activations, such as attention's scores, may overflow F16. So one operand
    // has to be a weight.
    let has_weight = left.constant.is_some() || right.constant.is_some();
    let is_of_integers = left.origin.max(right.origin) <= ValueOrigin::Integers;
    let has_unfit_constant = operands
        .iter()
        .any(|operand| operand.origin == ValueOrigin::Constants && operand.constant.is_none());
    if !has_weight || is_of_integers || has_unfit_constant {
        return Arithmetic::Single;
    }
    let product_fits = left.magnitude.degree + right.magnitude.degree <= 1.0;
    let fits = product_fits && operands.iter().all(|operand| operand.magnitude.fits_half());
    // The second layer of an FFN, or attention's output projection. These write a transformer's
    // massive activations into its residual stream, and in T5 they pass 65,504.
    let ends_block = left.origin == ValueOrigin::Activations
        && left.magnitude.degree > 0.0
        && is_demanded(node, &demands.single);
    if (ends_block || !fits) && right.constant.is_some() && can_scale(node, scope, opset) {
        Arithmetic::ScaledHalf
    } else if fits {
        Arithmetic::Half
    } else {
        Arithmetic::Single
    }
}

/// Whether a node that computes in F32 may read this input from a copy in F16, to keep the file small.
pub fn may_store_in_half(
    node: &Node,
    index: usize,
    inputs: &[ValueFacts],
    demands: &Demands,
) -> bool {
    let input = inputs[index];
    let is_weight = (has_learned_weights(node) && input.is_matrix_of(0))
        || (has_tables(node) && input.is_matrix_of(SMALLEST_TABLE));
    is_weight
        && input.origin == ValueOrigin::Constants
        && !demands.exact.contains(node.inputs[index].as_str())
        && !is_exact(node, inputs, demands)
}
