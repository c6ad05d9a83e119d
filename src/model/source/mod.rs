//! Prepares a checkpoint for quantizing: decodes weights that are already quantized, and merges
//! LoRA adapters. Each step gives the same checkpoint, with lazy views in place of some tensors.

mod activations;
mod coded;
mod denoiser;
mod lora;

use std::collections::HashSet;
use std::path::PathBuf;

use super::anatomy::Anatomy;
use super::mlx;
use super::names::LayerName;
use crate::container::checkpoint::json::{Json, Object};
use crate::container::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::container::{Fault, Problem};
use crate::error::terms::ALLOW_REQUANTIZE;
use crate::format::{Format, Precision};
use crate::model::anatomy::leaf_of;
use crate::tensor::Matrix;
pub use activations::fake_quants;
pub use coded::{CodedWeight, FULL_PRECISION, wants_full_precision};
pub use denoiser::decode_denoiser;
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
/// are published only as FP8 or MXFP4, so those are always taken. Any other needs `allows_requantizing`.
pub fn dequantize(model: &Checkpoint, allows_requantizing: bool) -> Result<Checkpoint, Fault> {
    let is_mlx = mlx::is_mlx(model);
    if !is_mlx {
        check_method(model)?;
    }
    let is_conv1d = !is_mlx && Anatomy::of(model).is_ok_and(|anatomy| anatomy.is_conv1d);
    let mut tensors = Vec::new();
    // The names of the scales and zero points, which are left out once their weights are decoded.
    let mut absorbed = HashSet::new();
    for tensor in &model.tensors {
        if RUN_TIME_SCALES.iter().any(|end| tensor.name.ends_with(end)) {
            continue;
        }
        let Some(coded) = CodedWeight::of(model, tensor) else {
            tensors.push(tensor.clone());
            continue;
        };
        let CodedWeight { name, mut shape, type_name, matrix, parts } = coded;
        let mut matrix =
            matrix.ok_or_else(|| Fault::of_tensor(&tensor.name, "does not fit its scales"))?;
        let is_as_published = is_fp8(tensor) || matrix.format == Format::MXFP4;
        if !is_as_published && !allows_requantizing {
            let problem = format!(
                "is already quantized, as {type_name}; start from the original weights, or pass {ALLOW_REQUANTIZE}"
            );
            return Err(Fault::of_tensor(&name, problem));
        }
        absorbed.extend(parts.iter().map(|part| &part.name));
        // GPT-2's Conv1D weights were quantized as the Linear that loaders put in their place, so
        // they have to be transposed back.
        if is_conv1d && LayerName::of(&name).is_some() {
            matrix = matrix.transposed();
            shape.reverse();
        }
        let view = Some(matrix.into());
        tensors.push(Tensor { name, shape, dtype: Dtype::F32, view, ..tensor.clone() });
    }
    tensors.retain(|tensor| !absorbed.contains(&tensor.name));
    let decoded = model.with_tensors(tensors);
    if is_mlx { mlx::restore(&decoded) } else { Ok(decoded) }
}

fn is_fp8(tensor: &Tensor) -> bool {
    matches!(tensor.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
}

fn check_method(model: &Checkpoint) -> Result<(), Problem> {
    const DECODABLE: [&str; 5] = ["fp8", "mxfp4", "compressed-tensors", "gptq", "bitsandbytes"];
    let config = match model.config.get("quantization_config") {
        Some(config) if !config.is_null() => config,
        _ => return Ok(()),
    };
    let method = config["quant_method"].as_str().unwrap_or("an unnamed method");
    if !DECODABLE.contains(&method) {
        return Err(format!(
            "it is already quantized, by {method}, which requant cannot decode; start from the original weights"
        ));
    }
    // A model with transforms also rotates its activations as it runs, so its decoded weights alone
    // would be wrong.
    let transforms = config["transform_config"].as_object();
    if transforms.is_some_and(|transforms| !transforms.is_empty()) {
        return Err("it is already quantized, with a transform_config that requant cannot undo; start from the original weights".into());
    }
    Ok(())
}

/// Refuses a source that cannot be quantized into something that loads.
pub fn check_is_float(model: &Checkpoint, side_files: &[PathBuf]) -> Result<(), Problem> {
    let config: Option<&Object> = model.first_setting(&["quantization_config", "quantization"])?;
    let unnamed = if mlx::is_mlx(model) { "MLX" } else { "an unnamed method" };
    let stated =
        config.map(|config| config.get("quant_method").and_then(Json::as_str).unwrap_or(unnamed));
    let is_ascend =
        side_files.iter().any(|name| name.to_string_lossy().starts_with("quant_model_description"));
    let by_tensors = model.tensors.iter().find_map(|tensor| match leaf_of(&tensor.name) {
        "qweight" => Some("GPTQ or AWQ"),
        "absmax" | "SCB" => Some("bitsandbytes"),
        "comfy_quant" | "scale_weight" => Some("a tool for ComfyUI"),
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

/// Decodes a model that is published as FP8, to the precision of its other weights. None if the
/// model is not FP8.
pub fn decode_fp8(model: &Checkpoint) -> Result<Option<Checkpoint>, Fault> {
    let is_packed = |tensor: &Tensor| tensor.name.ends_with("weight_packed");
    let is_stated = model.config.contains_key("quantization_config");
    if !is_stated || !model.tensors.iter().any(is_fp8) || model.tensors.iter().any(is_packed) {
        return Ok(None);
    }
    let mut decoded = dequantize(model, true)?;
    if let Some(tensor) = decoded.tensors.iter().find(|tensor| is_fp8(tensor)) {
        let problem =
            "is FP8 with no scales that requant can read; start from the original weights";
        return Err(Fault::of_tensor(&tensor.name, problem));
    }
    let floats =
        decoded.tensors.iter().filter(|tensor| tensor.view.is_none() && tensor.shape.len() == 2);
    let largest = floats.max_by_key(|tensor| tensor.data.range.len());
    let precision = largest.and_then(|tensor| tensor.dtype.precision()).unwrap_or(Precision::BF16);
    for tensor in &mut decoded.tensors {
        if let Some(view) = tensor.view.take() {
            tensor.view = Some(Matrix::clone(&view).cast(precision.format()).into());
            tensor.dtype = precision.into();
        }
    }
    decoded.config.shift_remove("quantization_config");
    Ok(Some(decoded))
}
