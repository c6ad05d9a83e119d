//! Mistral's own format, `params.json` and `consolidated.safetensors`, presented as the checkpoint
//! that transformers has of the same model. So nothing else needs to know of it.
//!
//! The two differ in their config, their tensors' names, and the order of the rows of Q and K.

mod names;
mod params;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::json::{Json, Object};
use super::model::{Checkpoint, CheckpointFormat};
use super::safetensors::{Dtype, Tensor};
use super::weight_files::MISTRAL_PARAMS;
use crate::container::Problem;
use crate::error::Result;
use crate::io::read_text;
use params::Params;

const LARGEST_PARAMS: usize = 1 << 20;

/// A model that has no equivalent in transformers stays as it is stored, so that it can still be
/// inspected. Its format then says what is in the way.
pub fn as_in_transformers(mut stored: Checkpoint, folder: &Path) -> Result<Checkpoint> {
    let text = read_text(&folder.join(MISTRAL_PARAMS), LARGEST_PARAMS)?;
    Ok(Params::parse(&text).and_then(|params| restate(&stored, &params)).unwrap_or_else(
        |problem| {
            stored.config = Object::default();
            stored.format = CheckpointFormat::Mistral { obstacle: Some(problem) };
            stored
        },
    ))
}

fn restate(stored: &Checkpoint, params: &Params) -> Result<Checkpoint, Problem> {
    let mut config = params.to_config()?;
    if let Some(dtype) = stored.tensor("tok_embeddings.weight").and_then(torch_dtype) {
        config["torch_dtype"] = dtype.into();
    }
    let encoder = params.vision_encoder.as_ref();
    let mut tensors = Vec::new();
    let mut new_names = HashSet::new();
    let mut row_orders = HashMap::new();
    // A `fake_quantizer` holds only the scale for an FP8 KV cache.
    for tensor in stored.tensors.iter().filter(|tensor| !tensor.name.contains("fake_quantizer.")) {
        let name = names::in_transformers(&tensor.name, encoder.is_some());
        let name = name.filter(|name| new_names.insert(name.clone())).ok_or_else(|| {
            format!("its tensor '{}' has no place in the model of its params.json", tensor.name)
        })?;
        let mut view = None;
        if let Some((module, parameter)) = name.rsplit_once('.')
            && (module.ends_with("q_proj") || module.ends_with("k_proj"))
            && matches!(parameter, "weight" | "weight_packed" | "bias")
        {
            let head_dim = match encoder {
                Some(encoder) if name.starts_with(names::TOWER) => encoder.head_dim(),
                _ => params.head_dim,
            };
            let order = halves_order(tensor, head_dim as usize)?;
            match tensor.matrix() {
                Some(matrix) => view = Some(matrix.reordered(order).into()),
                None => _ = row_orders.insert(format!("{module}.weight"), order),
            }
        }
        tensors.push(Tensor { name, view: view.or(tensor.view.clone()), ..tensor.clone() });
    }
    let mut model = stored.with_tensors(tensors);
    model.config = object(config);
    model.implied_files =
        encoder.map(|encoder| object(encoder.processor_files())).unwrap_or_default();
    model.format = CheckpointFormat::Mistral { obstacle: None };
    model.row_orders = row_orders.into();
    Ok(model)
}

/// Mistral's RoPE turns neighbours, as llama.cpp's does, and transformers' turns the two halves of a
/// head. So within each head of d rows, transformers' row j · d/2 + i is Mistral's row 2i + j.
fn halves_order(tensor: &Tensor, head_dim: usize) -> Result<Arc<[usize]>, Problem> {
    let Tensor { name, shape, .. } = tensor;
    let is_matrix = shape.len() == 2 && !shape.contains(&0);
    if !is_matrix || !head_dim.is_multiple_of(2) || !shape[0].is_multiple_of(head_dim) {
        return Err(format!("its tensor '{name}' is no matrix of heads with {head_dim} rows each"));
    }
    let pairs = head_dim / 2;
    let stored_row = |row: usize| {
        let in_head = row % head_dim;
        let half = in_head / pairs;
        let pair = in_head % pairs;
        row - in_head + 2 * pair + half
    };
    Ok((0..shape[0]).map(stored_row).collect())
}

fn object(document: serde_json::Value) -> Object {
    Json::from(document).as_object().cloned().unwrap_or_default()
}

fn torch_dtype(tensor: &Tensor) -> Option<&'static str> {
    match tensor.dtype {
        Dtype::F32 => Some("float32"),
        Dtype::F16 => Some("float16"),
        Dtype::BF16 => Some("bfloat16"),
        _ => None,
    }
}
