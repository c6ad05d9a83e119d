//! The weights of a checkpoint, each with the tensors that hold its scales.

use std::collections::HashSet;

use super::weight::{Weight, as_matrix};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::format::Precision;
use crate::model::anatomy::{Anatomy, is_fused_experts};
use crate::model::source::CodedWeight;
use crate::tensor::Matrix;

pub fn weights(model: &Checkpoint) -> Vec<Weight> {
    let mut claimed = HashSet::new();
    let view = |tensor: &Tensor| {
        let Some(CodedWeight { name, shape, type_name, matrix, parts }) =
            CodedWeight::of(model, tensor)
        else {
            let ([rows, columns], Tensor { name, shape, dtype, data, view, .. }) =
                (as_matrix(&tensor.shape), tensor);
            let stored = |it: Precision| Matrix::stored(data.clone(), it.format(), rows, columns);
            let values = view.as_deref().cloned().or(dtype.precision().map(stored));
            return Weight::new(name, shape, dtype, dtype.bytes_for(shape), values);
        };
        claimed.extend(parts.iter().map(|part| part.name.clone()));
        let bytes = parts.iter().chain([&tensor]).map(|part| part.data.range.len()).sum();
        Weight::new(&name, &shape, type_name, bytes, matrix)
    };
    let mut weights: Vec<_> = model.tensors.iter().map(view).collect();
    weights.retain(|weight| !claimed.contains(&weight.name));
    weights
}

/// The weights of `source` in the form that they were given to be quantized into `output`.
pub fn weights_as_in(source: &Checkpoint, output: &Checkpoint) -> Vec<Weight> {
    let is_kept = |tensor: &Tensor| {
        output.tensor(&tensor.name).is_some_and(|it| it.dtype.precision().is_some())
    };
    let is_plain = !source.config.contains_key("quantization_config");
    match Anatomy::of(source) {
        Ok(anatomy) if anatomy.is_conv1d && is_plain => {
            weights(&anatomy.transpose(|it| !is_kept(it)))
        }
        Ok(anatomy) if source.tensors.iter().any(|it| is_fused_experts(it) && !is_kept(it)) => {
            weights(&anatomy.split_experts())
        }
        _ => weights(source),
    }
}
