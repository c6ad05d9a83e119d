//! One view of a weight, whatever its container and however many tensors hold it.

use crate::tensor::Matrix;

pub struct Weight {
    pub name: String,
    /// What it was called before it was quantized.
    pub source_name: String,
    /// In the container's own order.
    pub shape: Vec<usize>,
    pub type_name: String,
    /// With its scales and zero points.
    pub bytes: u64,
    /// None for indices, and for formats that have no decoder.
    pub values: Option<Matrix>,
    /// ONNX only, which stores weights either way: true for [K, N] and false for [N, K].
    pub rows_are_inputs: Option<bool>,
}

impl Weight {
    pub fn new(
        name: &str,
        shape: &[usize],
        type_name: impl ToString,
        bytes: usize,
        values: Option<Matrix>,
    ) -> Self {
        Self {
            name: name.into(),
            source_name: name.into(),
            shape: shape.into(),
            type_name: type_name.to_string(),
            bytes: bytes as u64,
            values,
            rows_are_inputs: None,
        }
    }

    /// Whether one of the two is stored as [K, N] and the other as [N, K].
    pub fn is_transpose_of(&self, other: &Self) -> bool {
        matches!((self.rows_are_inputs, other.rows_are_inputs), (Some(own), Some(its)) if own != its)
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_matrix(&self) -> bool {
        self.shape.iter().filter(|&&len| len > 1).count() > 1
    }
}

pub fn bits_per_weight(weights: &[Weight]) -> f64 {
    let bits: f64 = weights.iter().map(|weight| 8.0 * weight.bytes as f64).sum();
    bits / weights.iter().map(|weight| weight.count() as f64).sum::<f64>().max(1.0)
}

/// The rows and columns of a tensor whose last axis runs fastest.
pub fn as_matrix(shape: &[usize]) -> [usize; 2] {
    match shape {
        [] => [1, 1],
        &[len] => [1, len],
        [1, rest @ ..] => as_matrix(rest),
        [rows, rest @ ..] => [*rows, rest.iter().product()],
    }
}
