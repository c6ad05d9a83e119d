//! Decodes a denoiser that is published in FP8, as many are.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::json;

use super::coded::{CodedWeight, FULL_PRECISION, LEGACY_MARKER, MARKER, wants_full_precision};
use crate::container::Fault;
use crate::container::checkpoint::json::{Json, Object};
use crate::container::checkpoint::{COMFY_MARKERS_KEY, Checkpoint, Tensor};
use crate::format::{Format, Minifloat, Precision};
use crate::io::Span;
use crate::model::anatomy::{leaf_of, module_of};
use crate::model::denoiser::FoundDenoiser;
use crate::tensor::{Coded, CodedField, Element, Matrix};

/// What only a quantized model has, besides the scales of its weights.
const LEFTOVERS: [&str; 4] = [MARKER, LEGACY_MARKER, "input_scale", "scale_input"];

const SCALES: [&str; 2] = ["weight_scale", "scale_weight"];

/// Returns the model with BF16 in the place of FP8, with or without scales. Any other quantized
/// weight is refused, unless `allows_requantizing`. Other components of the file stay as they are.
pub fn decode_denoiser(model: &Checkpoint, allows_requantizing: bool) -> Result<Checkpoint, Fault> {
    let denoiser = FoundDenoiser::in_checkpoint(model);
    let mut tensors = Vec::new();
    let mut absorbed = HashSet::new();
    let mut markers = Object::default();
    for tensor in &model.tensors {
        if denoiser.own_name(&tensor.name).is_none() {
            tensors.push(tensor.clone());
            continue;
        } else if LEFTOVERS.contains(&leaf_of(&tensor.name)) || is_unit_scale(tensor) {
            continue;
        }
        if let Some(module) = module_of(tensor).filter(|_| wants_full_precision(model, tensor)) {
            markers.insert(module.into(), json!({ FULL_PRECISION: true }).into());
        }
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
            (None, Some(float)) if !tensor.shape.contains(&0) => {
                (tensor.shape.clone(), unscaled(tensor, float))
            }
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

    let is_stray_scale = |tensor: &&Tensor| {
        denoiser.own_name(&tensor.name).is_some() && SCALES.contains(&leaf_of(&tensor.name))
    };
    if let Some(scale) = tensors.iter().find(is_stray_scale) {
        let problem =
            "is the scale of no weight that requant can decode; start from the original weights";
        return Err(Fault::of_tensor(&scale.name, problem));
    }

    let mut decoded = model.with_tensors(tensors);
    let markers = Arc::new(Json::from(Object::from_iter([("layers".into(), markers.into())])));
    for shard in &mut decoded.shards {
        shard.comfy_markers = markers.clone();
        if let Some(Json::Object(metadata)) = &mut shard.metadata {
            metadata.shift_remove(COMFY_MARKERS_KEY);
        }
    }
    Ok(decoded)
}

/// Some files have a scale of 1 beside each weight that stayed float.
fn is_unit_scale(tensor: &Tensor) -> bool {
    let values = || tensor.matrix().filter(|it| it.weights() == 1)?.read_all(&tensor.name).ok();
    SCALES.contains(&leaf_of(&tensor.name)) && values().is_some_and(|values| values == [1.0])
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
