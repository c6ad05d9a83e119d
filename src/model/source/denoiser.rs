//! Decodes a denoiser that is published in FP8, as many are.

use std::collections::HashSet;

use super::coded::{CodedWeight, LEGACY_MARKER, MARKER};
use crate::container::Fault;
use crate::container::checkpoint::json::Json;
use crate::container::checkpoint::{COMFY_MARKERS_KEY, Checkpoint, Tensor};
use crate::format::{Format, Minifloat, Precision};
use crate::io::Span;
use crate::model::anatomy::{leaf_of, module_of};
use crate::tensor::{Coded, CodedField, Element, Matrix};

/// What only a quantized model has, besides the scales of its weights.
const LEFTOVERS: [&str; 4] = [MARKER, LEGACY_MARKER, "input_scale", "scale_input"];

/// Returns the model with BF16 in the place of FP8, with or without scales. Any other quantized
/// weight is refused, unless `allows_requantizing`.
pub fn decode_denoiser(model: &Checkpoint, allows_requantizing: bool) -> Result<Checkpoint, Fault> {
    let mut tensors = Vec::new();
    let mut absorbed = HashSet::new();
    for tensor in model.tensors.iter().filter(|tensor| !LEFTOVERS.contains(&leaf_of(&tensor.name)))
    {
        let coded = CodedWeight::of(model, tensor);
        let float = tensor.dtype.minifloat();
        let is_coded_weight =
            coded.is_some() || (tensor.dtype.bits() == 8 && module_of(tensor).is_some());
        if is_coded_weight && float.is_none() && !(allows_requantizing && coded.is_some()) {
            let problem = "is already quantized, and not as FP8; start from the original weights";
            return Err(Fault::of_tensor(&tensor.name, problem));
        }
        let (shape, matrix) = match (coded, float) {
            (Some(CodedWeight { shape, matrix, parts, .. }), _) => {
                absorbed.extend(parts.iter().map(|part| &part.name));
                (shape, matrix)
            }
            (None, Some(float)) if !tensor.shape.contains(&0) => (
                tensor.shape.clone(),
                unscaled(tensor, float).filter(|_| !has_scale(model, tensor)),
            ),
            _ => {
                tensors.push(tensor.clone());
                continue;
            }
        };
        let matrix =
            matrix.ok_or_else(|| Fault::of_tensor(&tensor.name, "does not fit its scales"))?;
        tensors.push(tensor.with_view(tensor.name.clone(), shape, matrix.cast(Format::BF16)));
    }
    tensors.retain(|tensor| !absorbed.contains(&tensor.name));

    let mut decoded = model.with_tensors(tensors);
    for shard in &mut decoded.shards {
        if let Some(Json::Object(metadata)) = &mut shard.metadata {
            metadata.shift_remove(COMFY_MARKERS_KEY);
        }
    }
    Ok(decoded)
}

fn has_scale(model: &Checkpoint, weight: &Tensor) -> bool {
    let Some(module) = module_of(weight) else { return false };
    ["weight_scale", "scale_weight"]
        .iter()
        .any(|part| model.has_tensor_starting_with(&format!("{module}.{part}")))
}

/// The values of a tensor that was simply cast to FP8.
fn unscaled(tensor: &Tensor, float: Minifloat) -> Option<Matrix> {
    let (&columns, leading) = tensor.shape.split_last().unwrap_or((&1, &[]));
    let size = [leading.iter().product(), columns];
    let codes =
        CodedField::new(tensor.data.clone(), Element::Level(float.levels()), [1, 1], columns);
    let one = Span::owned(Format::F32.to_bytes(&[1.0]));
    let scale = CodedField::new(one, Element::Float(Precision::F32), size, 1);
    Matrix::coded(Coded::new(size, codes, scale, Precision::F32))
}
