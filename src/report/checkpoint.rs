//! The weights of a checkpoint, each with the tensors that hold its scales.

use std::collections::HashSet;

use super::weight::{Weight, as_matrix};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::model::source::CodedWeight;
use crate::tensor::Matrix;

pub fn weights(model: &Checkpoint) -> Vec<Weight> {
    let mut claimed = HashSet::new();
    let view = |tensor: &Tensor| {
        let Some(CodedWeight { name, shape, type_name, matrix, parts }) =
            CodedWeight::of(model, tensor)
        else {
            let ([rows, columns], Tensor { name, shape, dtype, data, .. }) =
                (as_matrix(&tensor.shape), tensor);
            let values = dtype
                .precision()
                .map(|it| Matrix::stored(data.clone(), it.format(), rows, columns));
            return Weight::new(name, shape, dtype, data.range.len(), values);
        };
        claimed.extend(parts.iter().map(|part| part.name.clone()));
        let bytes = parts.iter().chain([&tensor]).map(|part| part.data.range.len()).sum();
        Weight::new(&name, &shape, type_name, bytes, matrix)
    };
    let mut weights: Vec<_> = model.tensors.iter().map(view).collect();
    weights.retain(|weight| !claimed.contains(&weight.name));
    weights
}
