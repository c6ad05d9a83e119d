//! Estimates how large a value may be, from the graph and its constants alone.
//!
//! The model's inputs, and what a layer computes from a norm's output, are assumed to fit F16. A
//! product of two such values may not fit: real models overflow in the activation of a gated FFN,
//! in attention's scores and in a norm's squares. So each value gets a degree, as a polynomial
//! does, and a value whose degree is above 1 is never cast to F16.

use super::operators::{gives_integers, known_op};
use crate::container::Fault;
use crate::container::onnx::scope::Scope;
use crate::container::onnx::{Node, OnnxTensor};

pub const LARGEST_HALF: f32 = 65504.0;
/// A constant up to this size has degree 0. It is the square root of the largest F16.
const LARGEST_SMALL: f32 = 256.0;
/// What summing along an axis adds to the degree. A sum is larger than its terms, but grows more
/// slowly than their squares do.
const DEGREE_OF_SUMMING: f32 = 0.25;

#[derive(Clone, Copy)]
pub struct Magnitude {
    pub degree: f32,
    /// An upper bound on the magnitude of the finite elements, if one is known.
    pub bound: Option<f32>,
}

impl Magnitude {
    pub const SMALL: Self = Self::of_degree(0.0);
    pub const ORDINARY: Self = Self::of_degree(1.0);
    pub const LARGE: Self = Self::of_degree(2.0);

    const fn of_degree(degree: f32) -> Self {
        Self { degree, bound: None }
    }

    pub fn within(bound: f32) -> Self {
        let class = if bound <= LARGEST_SMALL {
            Self::SMALL
        } else if bound <= LARGEST_HALF {
            Self::ORDINARY
        } else {
            Self::LARGE
        };
        Self { bound: Some(bound), ..class }
    }

    /// Whether the value is safe to hold in F16. A degree of −1 is not: that is the reciprocal of
    /// an activation, which is huge wherever the activation is near zero.
    pub fn fits_half(self) -> bool {
        self.degree > -1.0 && self.degree <= 1.0
    }

    pub fn is_within(self, limit: f32) -> bool {
        self.bound.is_some_and(|bound| bound <= limit)
    }

    /// Returns a magnitude that covers the elements of both values.
    pub fn union(self, other: Self) -> Self {
        let bound = self.bound.zip(other.bound).map(|(first, second)| first.max(second));
        Self { degree: self.degree.max(other.degree), bound }
    }

    /// Estimates the magnitude of one output of `node` from the magnitudes of its inputs.
    pub fn of_output<'a>(
        node: &'a Node,
        output: usize,
        inputs: &[Self],
        scope: &Scope<'a>,
    ) -> Self {
        let degree = |index: usize| inputs.get(index).map_or(0.0, |input| input.degree);
        let highest = inputs.iter().map(|input| input.degree).reduce(f32::max).unwrap_or(0.0);
        let has_both_limits = (node.input(1).is_some() && node.input(2).is_some())
            || (node.attribute("min").is_some() && node.attribute("max").is_some());
        Self::of_degree(match (known_op(node), output) {
            _ if gives_integers(node) => 0.0,
            (
                "Sigmoid" | "HardSigmoid" | "Tanh" | "Erf" | "Softmax" | "Sin" | "Cos" | "Sign",
                _,
            ) => {
                return Self::within(1.0);
            }
            ("ConstantOfShape", _) => {
                let value = node.attribute("value").and_then(|value| value.as_tensor());
                return Self::within(value.and_then(scalar).unwrap_or(0.0).abs());
            }
            ("Clip", _) if has_both_limits => degree(1).max(degree(2)).min(degree(0)),
            ("Log" | "LogSoftmax" | "LpNormalization" | "MeanVarianceNormalization", _) => 0.0,
            // A norm's output is as large as its gain.
            (
                "LayerNormalization"
                | "RMSNormalization"
                | "SimplifiedLayerNormalization"
                | "BatchNormalization"
                | "InstanceNormalization"
                | "GroupNormalization"
                | "GroupNorm"
                | "SkipGroupNorm",
                0,
            ) => degree(1),
            ("SkipLayerNormalization" | "SkipSimplifiedLayerNormalization", 0) => degree(2),
            ("MatMul" | "Gemm" | "Einsum" | "Conv" | "ConvTranspose" | "FusedMatMul", _) => {
                let is_large = degree(0) + degree(1) >= 2.0 || highest >= 2.0;
                return if is_large { Self::LARGE } else { Self::ORDINARY };
            }
            ("Mul" | "PRelu" | "SwiGLU" | "GeGLU", _) => degree(0) + degree(1),
            ("Div", _) => degree(0) - degree(1),
            ("Reciprocal", _) => -degree(0),
            ("Sqrt", _) => degree(0) / 2.0,
            ("Pow", _) => {
                let exponent = node.input(1).and_then(|name| scope.weight(name));
                degree(0) * exponent.and_then(|exponent| scalar(exponent.tensor)).unwrap_or(2.0)
            }
            ("ReduceSum" | "ReduceL1" | "CumSum", _) => degree(0) + DEGREE_OF_SUMMING,
            ("ReduceSumSquare", _) => 2.0 * degree(0) + DEGREE_OF_SUMMING,
            ("Exp" | "Sinh" | "Cosh" | "Tan" | "ReduceProd" | "Det", _) => return Self::LARGE,
            _ => highest,
        })
    }
}

fn scalar(tensor: &OnnxTensor) -> Option<f32> {
    if tensor.element_count() == 1 { tensor.numbers()?.pop() } else { None }
}

/// The largest finite magnitude in an F32 tensor.
pub fn largest_finite(tensor: &OnnxTensor) -> Result<f32, Fault> {
    const STEP: usize = 1 << 18;
    let values = tensor.raw()?;
    let count = tensor.element_count();
    // Non-negative floats sort as their bits do, and a loop over integers is vectorized.
    let mut largest = 0;
    for start in (0..count).step_by(STEP) {
        values.part(start..count.min(start + STEP), size_of::<f32>()).visit(|bytes| {
            for value in bytes.as_chunks().0 {
                let bits = i32::from_le_bytes(*value) & i32::MAX;
                let is_finite = bits < f32::INFINITY.to_bits().cast_signed();
                largest = largest.max(if is_finite { bits } else { 0 });
            }
        });
    }
    Ok(f32::from_bits(largest.cast_unsigned()))
}
