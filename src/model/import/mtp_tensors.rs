//! Finds the tensors of a checkpoint's layers for multi-token prediction (MTP).

use std::ops::Range;

use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::model::family::Family;
use crate::model::names::{LayerName, bare_name};

/// Tells the tensors of a checkpoint's MTP layers from the rest, in any family.
pub struct MtpTensors {
    /// The MTP layers that are numbered on from the last ordinary one.
    numbered_on: Range<usize>,
}

impl MtpTensors {
    /// A layer after the last is for MTP if it has an `eh_proj`, or if the config counts it.
    pub fn of(checkpoint: &Checkpoint, family: &Family) -> Result<Self, Problem> {
        let config = family.config(checkpoint);
        let layers = (family.count_layers)(&config)?;
        let counted = config.get("num_nextn_predict_layers")?.unwrap_or(0);
        let mut end = layers.saturating_add(counted);
        for tensor in &checkpoint.tensors {
            if let Some(name) = LayerName::of(&tensor.name)
                && name.rest == "eh_proj.weight"
            {
                end = end.max(name.index.saturating_add(1));
            }
        }
        Ok(Self { numbered_on: layers..end })
    }

    pub fn contains(&self, name: &str) -> bool {
        let name = bare_name(name);
        let is_numbered_on =
            |layer: LayerName| layer.stack == "layers" && self.numbered_on.contains(&layer.index);
        name.starts_with("mtp.") || LayerName::of(name).is_some_and(is_numbered_on)
    }

    /// Whether llama.cpp needs this tensor. It drafts with the first MTP layer alone, and with the
    /// model's own embedding and head.
    pub fn is_needed(&self, name: &str) -> bool {
        let is_in_first = |layer: LayerName| {
            let first = if layer.stack == "layers" { self.numbered_on.start } else { 0 };
            let is_copy =
                ["embed_tokens.", "shared_head.head."].map(|it| layer.rest.starts_with(it));
            layer.index == first && !is_copy.contains(&true)
        };
        self.contains(name) && LayerName::of(bare_name(name)).is_none_or(is_in_first)
    }
}
