//! Drops layers, and renumbers the rest.

use std::collections::BTreeSet;

use super::mtp::mtp_layers;
use crate::container::Problem;
use crate::container::gguf::{Gguf, GgufTensor, Metadata, Value, WrongKind};
use crate::error::terms::PRUNE_LAYERS;
use crate::error::{Error, Result};
use crate::model::gguf_keys::{GgufKeys, SwaPattern};
use crate::model::structure::LayerPattern;
use crate::model::{LayerName, families};

/// Parts of the keys of arrays that are not per-layer, even if their length happens to equal the
/// number of layers.
const NOT_PER_LAYER: [&str; 4] = ["general.", "tokenizer.", "dimension_sections", "labels"];

pub struct Pruning {
    /// The indices of the layers to drop.
    layers: BTreeSet<usize>,
    /// The first layer that was asked for and that the model does not have.
    absent: Option<usize>,
    was_asked: bool,
    /// Whether one of the layers to drop is for multi-token prediction.
    drops_mtp: bool,
}

impl Pruning {
    /// A layer in `wanted` that the model does not have is ignored, with a warning.
    pub fn new(model: &Gguf, wanted: &[usize]) -> Result<Self> {
        let is_in_other_stack = |tensor: &GgufTensor| {
            LayerName::of(&tensor.name())
                .is_some_and(|layer| layer.stack != "blk" && layer.stack.ends_with("blk"))
        };
        let present = layers_of(&model.tensors);
        if !wanted.is_empty() && (present.is_empty() || model.tensors.iter().any(is_in_other_stack))
        {
            let problem =
                format!("{PRUNE_LAYERS} needs one stack of layers, whose names start with blk.N.");
            return Err(Error::input(&model.path, problem));
        }
        let absent = wanted.iter().copied().find(|layer| !present.contains(layer));
        let pruning = Self {
            layers: wanted.iter().copied().filter(|layer| present.contains(layer)).collect(),
            absent,
            was_asked: !wanted.is_empty(),
            drops_mtp: mtp_layers(&model.tensors).iter().any(|layer| wanted.contains(layer)),
        };
        if let Ok(keys) = GgufKeys::read(&model.metadata)
            && !pruning.layers.is_empty()
        {
            pruning
                .check_fits(model, &keys)
                .map_err(|problem| Error::input(&model.path, problem))?;
        }
        Ok(pruning)
    }

    /// Refuses to give a layer a number under which llama.cpp would run it as another kind of layer.
    fn check_fits(&self, model: &Gguf, keys: &GgufKeys) -> Result<(), Problem> {
        if keys.embedding_length_per_layer_input.value > Some(0) {
            return Err(format!(
                "its embeddings have a part for each layer, which {PRUNE_LAYERS} cannot drop"
            ));
        }
        let Some(period @ 2..) = period_of(&model.metadata.architecture(), keys) else {
            return Ok(());
        };
        let mtp_layers = mtp_layers(&model.tensors);
        let is_misplaced = |layer: &usize| {
            let shift = self.layers.range(..layer).count();
            let is_periodic = !self.layers.contains(layer) && !mtp_layers.contains(layer);
            is_periodic && !shift.is_multiple_of(period)
        };
        match layers_of(&model.tensors).into_iter().find(is_misplaced) {
            Some(layer) => Err(format!(
                "its kinds of layer repeat with a period of {period}, and layer {layer} would become one of another kind; give {PRUNE_LAYERS} runs of {period} adjacent layers, or the last ones"
            )),
            None => Ok(()),
        }
    }

    /// Returns the tensor's name after renumbering, or None if its layer is dropped.
    pub fn rename(&self, name: &str) -> Option<String> {
        let Some(layer) = LayerName::in_gguf(name) else { return Some(name.into()) };
        if self.layers.contains(&layer) {
            return None;
        }
        let new_layer = layer - self.layers.range(..layer).count();
        Some(name.replacen(&format!("blk.{layer}."), &format!("blk.{new_layer}."), 1))
    }

    pub fn tensors(&self, tensors: &[GgufTensor]) -> Vec<GgufTensor> {
        let renamed = |tensor: &GgufTensor| match self.rename(&tensor.name())? {
            // An unchanged name keeps its original bytes, even if they are not valid UTF-8.
            name if name == tensor.name() => Some(tensor.clone()),
            name => Some(GgufTensor { raw_name: name.into(), ..tensor.clone() }),
        };
        tensors.iter().filter_map(renamed).collect()
    }

    /// Brings the layer count and every per-layer array into line with the `remaining` tensors.
    pub fn update(
        &self,
        metadata: &mut Metadata,
        remaining: &[GgufTensor],
    ) -> Result<(), WrongKind> {
        if !self.was_asked {
            return Ok(());
        }
        let old_count = metadata.hyperparameter("block_count")?;
        for (key, value) in metadata.iter_mut() {
            if value.array_len() == old_count
                && !NOT_PER_LAYER.iter().any(|part| key.contains(part))
            {
                value.retain(|layer| !self.layers.contains(&layer));
            }
        }
        let key = format!("{}.block_count", metadata.architecture());
        metadata.set(&key, Value::u32(layers_of(remaining).len() as u32));
        // These count the first layers and the last ones.
        let count = old_count.unwrap_or(0);
        let dense = metadata.hyperparameter("leading_dense_block_count")?.unwrap_or(0);
        let sharing = metadata.hyperparameter("attention.shared_kv_layers")?.unwrap_or(0);
        let runs = [
            ("leading_dense_block_count", 0..dense),
            ("attention.shared_kv_layers", count.saturating_sub(sharing)..count),
        ];
        for (key, run) in runs {
            if let dropped @ 1.. = self.layers.range(run.clone()).count() {
                let key = format!("{}.{key}", metadata.architecture());
                metadata.set(&key, Value::count(run.len() - dropped));
            }
        }
        if self.drops_mtp {
            let key = format!("{}.nextn_predict_layers", metadata.architecture());
            match mtp_layers(remaining).len() {
                0 => metadata.remove(&key),
                count => metadata.set(&key, Value::count(count)),
            }
        }
        Ok(())
    }

    pub fn warning(&self) -> Option<String> {
        self.absent.map(|layer| {
            format!("{PRUNE_LAYERS} names layer {layer}, which the model does not have")
        })
    }
}

/// The period by which llama.cpp tells a layer's kind from its number. None if the file lists the
/// kinds, or has only one.
fn period_of(architecture: &str, keys: &GgufKeys) -> Option<usize> {
    let of_windows = |usual| match keys.sliding_window_pattern.value {
        _ if keys.sliding_window.value.unwrap_or(0) == 0 => None,
        Some(SwaPattern::Each(_)) => None,
        Some(SwaPattern::Period(period)) => Some(period),
        None => Some(usual),
    };
    families::with_architecture(architecture).iter().find_map(|family| match family.layer_pattern {
        LayerPattern::Nope { period } => Some(period),
        LayerPattern::Sliding { period, .. }
        | LayerPattern::SlidingUnscaled { period }
        | LayerPattern::SlidingAfterFull { period }
        | LayerPattern::SlidingByList { period } => of_windows(period),
        LayerPattern::DeltaNet => keys.full_attention_interval.value,
        LayerPattern::Full
        | LayerPattern::ShortConv
        | LayerPattern::Mamba2
        | LayerPattern::Mamba2OrFfn => None,
    })
}

fn layers_of(tensors: &[GgufTensor]) -> BTreeSet<usize> {
    tensors.iter().filter_map(|tensor| LayerName::in_gguf(&tensor.name())).collect()
}
