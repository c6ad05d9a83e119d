//! Fills a tower's blueprint with the tensors of a checkpoint.

use std::collections::BTreeMap;

use super::blueprint::{Blueprint, TowerFamily};
use super::entry::{Entry, Usage};
use super::names::{is_vision_tensor, name_in_tower};
use super::processor::{Normalization, Processor};
use super::settings::{Settings, Sizes, TextModel};
use crate::container::Fault;
use crate::container::checkpoint::json::Object;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::container::gguf::{Metadata, Value};
use crate::model::config::Config;
use crate::tensor::Matrix;

/// A tower whose tensors are known to fit each other and the text model.
pub struct Tower {
    /// The `clip.*` keys.
    pub keys: Metadata,
    pub tensors: Vec<TowerTensor>,
    /// Where llama.cpp computes it differently from transformers.
    pub caveat: Option<&'static str>,
}

pub struct TowerTensor {
    /// Its name in an mmproj.
    pub name: String,
    /// In PyTorch's order. Empty for a scalar.
    pub shape: Vec<usize>,
    pub matrix: Matrix,
    pub usage: Usage,
}

impl Tower {
    pub fn from_checkpoint(
        checkpoint: &Checkpoint,
        family: &TowerFamily,
        processor: &Processor,
        text_model: TextModel,
    ) -> Result<Self, Fault> {
        let no_settings = Object::default();
        let stated = checkpoint.setting("vision_config")?.unwrap_or(&no_settings);
        let vision = Config::of_object(stated, (family.defaults)());
        vision.check_built_in((family.built_in)())?;
        let settings = Settings { checkpoint, vision, processor, text_model };
        let sizes = settings.sizes()?;
        let blueprint = (family.blueprint)(&settings, sizes)?;
        for token in family.image_tokens {
            text_model.id_of(token)?;
        }
        let normalization = processor.normalization(family.normalization)?;
        Ok(Self {
            keys: keys_of(family, &blueprint, sizes, normalization),
            tensors: tensors_of(checkpoint, family, &blueprint)?,
            caveat: blueprint.caveat,
        })
    }
}

fn keys_of(
    family: &TowerFamily,
    blueprint: &Blueprint,
    sizes: Sizes,
    normalization: Normalization,
) -> Metadata {
    let mut keys = Metadata::default();
    keys.set("clip.has_vision_encoder", Value::bool(true));
    keys.set("clip.projector_type", Value::text(family.projector_type));
    keys.set(blueprint.activation.key(), Value::bool(true));
    let common = [
        ("projection_dim", Value::count(sizes.text_width)),
        ("image_size", Value::count(blueprint.image_size)),
        ("patch_size", Value::count(sizes.patch)),
        ("embedding_length", Value::count(sizes.width)),
        ("feed_forward_length", Value::count(sizes.ffn)),
        ("block_count", Value::count(blueprint.blocks)),
        ("attention.head_count", Value::count(sizes.heads)),
        ("attention.layer_norm_epsilon", Value::f32(blueprint.epsilon)),
        ("image_mean", Value::f32s(&normalization.mean)),
        ("image_std", Value::f32s(&normalization.std)),
    ];
    for (key, value) in common.iter().chain(&blueprint.keys) {
        keys.set(&format!("clip.vision.{key}"), value.clone());
    }
    keys
}

fn tensors_of(
    checkpoint: &Checkpoint,
    family: &TowerFamily,
    blueprint: &Blueprint,
) -> Result<Vec<TowerTensor>, Fault> {
    let mut entries = blueprint.outer.clone();
    for index in 0..blueprint.blocks {
        let source = format!("{}.{index}", family.stack);
        let target = format!("v.blk.{index}");
        entries.extend(blueprint.block.iter().map(|entry| entry.within(&source, &target)));
    }

    let stored = stored_tensors(checkpoint)?;
    let mut unused = stored.clone();
    let mut tensors = Vec::new();
    for entry in entries.iter().flat_map(|entry| [Some(entry.clone()), entry.bias()]).flatten() {
        let name = &*entry.source;
        let missing = || Fault::naming(name, format!("it has no tensor that ends in '{name}'"));
        tensors.push(view_of(stored.get(name).ok_or_else(missing)?, &entry)?);
        unused.remove(name);
    }
    if let Some(tensor) = unused.values().next() {
        return Err(stray(tensor));
    }
    for (name, vector) in &blueprint.from_text_model {
        tensors.push(TowerTensor {
            name: name.to_string(),
            shape: vec![vector.columns],
            matrix: vector.clone(),
            usage: Usage::Elementwise,
        });
    }
    Ok(tensors)
}

/// The tensors that transformers reads on the way from pixels to embeddings, by their names in the
/// tower.
fn stored_tensors(checkpoint: &Checkpoint) -> Result<BTreeMap<&str, &Tensor>, Fault> {
    let mut tensors = BTreeMap::new();
    for tensor in checkpoint.tensors.iter().filter(|tensor| is_vision_tensor(&tensor.name)) {
        let name = name_in_tower(&tensor.name);
        let is_pooling_head = name.starts_with("head.");
        let is_constant = name.ends_with(".inv_freq") || name.ends_with(".position_ids");
        if !is_pooling_head && !is_constant && tensors.insert(name, tensor).is_some() {
            return Err(stray(tensor));
        }
    }
    Ok(tensors)
}

fn view_of(tensor: &Tensor, entry: &Entry) -> Result<TowerTensor, Fault> {
    let Tensor { name, dtype, shape, .. } = tensor;
    let is_scalar = entry.shape.is_empty() && shape[..] == [1];
    if *shape != entry.shape && !is_scalar {
        let wanted = &entry.shape;
        let clause = format!("is {shape:?}, where config.json and the text model imply {wanted:?}");
        return Err(Fault::of_tensor(name, clause));
    }
    let Some(stored) = tensor.matrix() else {
        return Err(Fault::of_tensor(name, format!("is {dtype}, where floats are needed")));
    };
    let (matrix, shape) = entry.apply(name, stored)?;
    Ok(TowerTensor { name: entry.target.clone(), shape, matrix, usage: entry.usage })
}

fn stray(Tensor { name, .. }: &Tensor) -> Fault {
    Fault::naming(name, format!("the tensor '{name}' has no place in it"))
}
