//! The weights of a checkpoint. A quantized one stands for its codes and all its scales.

use std::collections::HashSet;

use super::weight::{Weight, as_matrix};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::model::anatomy::{Anatomy, is_fused_experts};
use crate::model::source::CodedWeight;
use crate::tensor::Matrix;

pub fn weights(model: &Checkpoint) -> Vec<Weight> {
    let mut weights = Vec::new();
    let mut parts_of_others = HashSet::new();
    for tensor in &model.tensors {
        let Some(coded) = CodedWeight::of(model, tensor) else {
            weights.push(plain_weight(tensor));
            continue;
        };
        let CodedWeight { name, shape, type_name, matrix, parts } = coded;
        let bytes = parts.iter().chain([&tensor]).map(|part| part.data.range.len()).sum();
        weights.push(Weight::new(&name, &shape, type_name, bytes, matrix));
        parts_of_others.extend(parts.into_iter().map(|part| &part.name));
    }
    weights.retain(|weight| !parts_of_others.contains(&weight.name));
    weights
}

fn plain_weight(Tensor { name, shape, dtype, data, view, .. }: &Tensor) -> Weight {
    let [rows, columns] = as_matrix(shape);
    let values = match (view, dtype.precision()) {
        (Some(view), _) => Some(Matrix::clone(view)),
        (None, Some(precision)) => {
            Some(Matrix::stored(data.clone(), precision.format(), rows, columns))
        }
        (None, None) => None,
    };
    Weight::new(name, shape, dtype, dtype.bytes_for(shape), values)
}

/// The weights of `source`, transposed or split as they were before they were quantized into
/// `output`.
pub fn weights_as_in(source: &Checkpoint, output: &Checkpoint) -> Vec<Weight> {
    let Ok(anatomy) = Anatomy::of(source) else { return weights(source) };
    let is_quantized = |tensor: &Tensor| {
        output.tensor(&tensor.name).is_none_or(|stored| stored.dtype.precision().is_none())
    };
    if anatomy.is_conv1d && !source.config.contains_key("quantization_config") {
        weights(&anatomy.transpose(is_quantized))
    } else if source.tensors.iter().any(|tensor| is_fused_experts(tensor) && is_quantized(tensor)) {
        weights(&anatomy.split_experts())
    } else {
        weights(source)
    }
}
