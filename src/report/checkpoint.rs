//! The weights of a checkpoint. A quantized one stands for its codes and all its scales.

use std::collections::HashSet;

use super::weight::{Weight, as_matrix};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::model::anatomy::{Anatomy, is_fused_experts};
use crate::model::denoiser::FoundDenoiser;
use crate::model::mlx::{self, MlxClass};
use crate::model::source::{CodedWeight, decode_denoiser, dequantize};
use crate::tensor::Matrix;

pub fn weights(model: &Checkpoint) -> Vec<Weight> {
    let mut weights = Vec::new();
    let mut parts_of_others = HashSet::new();
    let is_mlx = mlx::is_mlx(model);
    for tensor in &model.tensors {
        let Some(coded) = CodedWeight::of(model, tensor) else {
            weights.push(if is_mlx { weight_in_rows(tensor) } else { plain_weight(tensor) });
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

/// A stack has the rows of one expert after those of another, whether or not it is quantized.
fn weight_in_rows(tensor: &Tensor) -> Weight {
    Weight { values: tensor.matrix(), ..plain_weight(tensor) }
}

/// The weights of `source`, transposed or split as they were before they were quantized into
/// `output`.
pub fn weights_as_in(source: &Checkpoint, output: &Checkpoint) -> Vec<Weight> {
    if mlx::is_mlx(output) && !mlx::is_mlx(source) {
        return weights_as_in_mlx(source).unwrap_or_else(|| weights(source));
    } else if FoundDenoiser::is_in(source) {
        return weights(decode_denoiser(source, true).as_ref().unwrap_or(source));
    }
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

/// With mlx-lm's names, and the experts of each layer in stacks.
fn weights_as_in_mlx(source: &Checkpoint) -> Option<Vec<Weight>> {
    let class = MlxClass::of(source).ok()?;
    let decoded = dequantize(source, true).ok()?;
    let tensors = mlx::arrange(&decoded).ok()?.model.tensors;
    let name_of = |tensor: &Tensor| class.name_of(&tensor.name);
    let mut weights = Vec::new();
    for stack in tensors.chunk_by(|a, b| name_of(a).tensor == name_of(b).tensor) {
        let name = name_of(&stack[0]);
        let mut weight = weight_in_rows(&Tensor { name: name.tensor, ..stack[0].clone() });
        if name.expert.is_some() {
            weight.shape.insert(0, stack.len());
            weight.bytes *= stack.len() as u64;
            weight.values =
                Some(Matrix::stacked(stack.iter().map(Tensor::matrix).collect::<Option<_>>()?));
        }
        weights.push(weight);
    }
    Some(weights)
}
