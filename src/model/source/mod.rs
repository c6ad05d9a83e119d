//! What is done to a checkpoint before it is quantized. Each gives the same checkpoint with views in
//! the place of some tensors.

mod activations;
mod coded;
mod lora;

use std::collections::HashSet;
use std::path::PathBuf;

use super::anatomy::Anatomy;
use super::names::LayerName;
use crate::container::checkpoint::setting::Object;
use crate::container::checkpoint::{Checkpoint, Dtype, Tensor, json};
use crate::container::{Fault, Problem};
use crate::error::terms::ALLOW_REQUANTIZE;
use crate::format::{Format, Precision};
use crate::model::anatomy::leaf_of;
use crate::tensor::Matrix;
pub use activations::fake_quants;
pub use coded::CodedWeight;
pub use lora::{Adapter, MergeScope};

/// The scales of activations and of the KV cache, which a model in floats has no use for.
const RUN_TIME_SCALES: [&str; 6] = [
    ".input_scale",
    ".input_zero_point",
    ".input_global_scale",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
];

/// Decodes the weights that are quantized, except that gpt-oss's MXFP4 stays as it is. Many models
/// are published only as FP8 or as that, and all others need `allows_requantizing`.
pub fn dequantize(model: &Checkpoint, allows_requantizing: bool) -> Result<Checkpoint, Fault> {
    check_method(model)?;
    let is_conv1d = Anatomy::of(model).is_ok_and(|it| it.is_conv1d);
    let (mut tensors, mut claimed) = (Vec::new(), HashSet::new());
    for tensor in
        model.tensors.iter().filter(|it| !RUN_TIME_SCALES.iter().any(|end| it.name.ends_with(end)))
    {
        let Some(CodedWeight { name, shape, type_name, matrix, parts }) =
            CodedWeight::of(model, tensor)
        else {
            tensors.push(tensor.clone());
            continue;
        };
        let matrix =
            matrix.ok_or_else(|| Fault::of_tensor(&tensor.name, "does not fit its scales"))?;
        let is_original = matches!(tensor.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
            || matrix.format == Format::MXFP4;
        if !is_original && !allows_requantizing {
            let advice = format!("start from the original weights, or pass {ALLOW_REQUANTIZE}");
            return Err(Fault::of_tensor(
                &name,
                format!("is already quantized, as {type_name}; {advice}"),
            ));
        }
        claimed.extend(parts.iter().map(|part| &part.name));
        // A Conv1D is quantized as the Linear that loaders put in its place.
        let (matrix, shape) = match is_conv1d && LayerName::of(&name).is_some() {
            true => (matrix.transposed(), shape.into_iter().rev().collect()),
            false => (matrix, shape),
        };
        tensors.push(Tensor {
            name,
            shape,
            dtype: Dtype::F32,
            view: Some(matrix.into()),
            ..tensor.clone()
        });
    }
    tensors.retain(|tensor| !claimed.contains(&tensor.name));
    Ok(model.with_tensors(tensors))
}

fn check_method(model: &Checkpoint) -> Result<(), Problem> {
    let Some(config) = model.config.get("quantization_config").filter(|it| !it.is_null()) else {
        return Ok(());
    };
    let method = json::text(&config["quant_method"]).unwrap_or("an unnamed method");
    // Such a model also rotates its activations as it runs.
    let has_transforms = config["transform_config"].as_object().is_some_and(|it| !it.is_empty());
    match ["fp8", "mxfp4", "compressed-tensors", "gptq", "bitsandbytes"].contains(&method) {
        true if !has_transforms => Ok(()),
        true => Err("it is already quantized, with a transform_config that requant cannot undo; start from the original weights".into()),
        false => Err(format!("it is already quantized, by {method}, which requant cannot decode; start from the original weights")),
    }
}

/// Refuses a source that cannot be quantized into something that loads.
pub fn check_is_float(model: &Checkpoint, side_files: &[PathBuf]) -> Result<(), Problem> {
    let config: Option<&Object> = model.first_setting(&["quantization_config", "quantization"])?;
    let stated =
        config.map(|it| it.get("quant_method").and_then(json::text).unwrap_or("an unnamed method"));
    let is_ascend =
        side_files.iter().any(|name| name.to_string_lossy().starts_with("quant_model_description"));
    let by_tensors = model.tensors.iter().find_map(|tensor| match leaf_of(&tensor.name) {
        "qweight" => Some("GPTQ or AWQ"),
        "absmax" | "SCB" => Some("bitsandbytes"),
        "weight_packed" | "weight_scale" | "weight_scale_inv" => {
            Some("a tool that stores weight scales")
        }
        _ => None,
    });
    match stated.or(is_ascend.then_some("a tool for Ascend")).or(by_tensors) {
        Some(method) => {
            Err(format!("it is already quantized, by {method}; start from the original weights"))
        }
        None => Ok(()),
    }
}

/// A model that is published as FP8, in the precision of its other weights. None for any other.
pub fn decode_fp8(model: &Checkpoint) -> Result<Option<Checkpoint>, Fault> {
    let is_fp8 = |it: &Tensor| matches!(it.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2);
    let is_packed = |it: &Tensor| it.name.ends_with("weight_packed");
    let is_stated = model.config.contains_key("quantization_config");
    if !is_stated || !model.tensors.iter().any(is_fp8) || model.tensors.iter().any(is_packed) {
        return Ok(None);
    }
    let mut decoded = dequantize(model, true)?;
    if let Some(tensor) = decoded.tensors.iter().find(|it| is_fp8(it)) {
        let problem =
            "is FP8 with no scales that requant can read; start from the original weights";
        return Err(Fault::of_tensor(&tensor.name, problem));
    }
    let floats = decoded.tensors.iter().filter(|it| it.view.is_none() && it.shape.len() == 2);
    let largest = floats.max_by_key(|it| it.data.range.len());
    let precision = largest.and_then(|it| it.dtype.precision()).unwrap_or(Precision::BF16);
    for tensor in &mut decoded.tensors {
        if let Some(view) = tensor.view.take() {
            tensor.view = Some(Matrix::clone(&view).cast(precision.format()).into());
            tensor.dtype = precision.into();
        }
    }
    decoded.config.shift_remove("quantization_config");
    Ok(Some(decoded))
}
