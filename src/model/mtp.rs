//! The layer for multi-token prediction (MTP; DeepSeek-V3, 2024), which drafts the token after the
//! next for speculative decoding. It computes
//!
//! ```text
//! head(norm(layer(eh_proj [enorm(the next token's embedding), hnorm(the last hidden state)])))
//! ```
//!
//! where `layer` is an ordinary one with full attention, and the embedding and the head are the
//! model's own. A model runs without it, and transformers drops it from a fine-tune but not from
//! the config. So only the tensors tell whether a checkpoint has one.

use std::ops::Range;

use super::config::Config;
use super::names::{LayerName, bare_name};
use super::role::Role;
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;

/// How a family's checkpoints name the MTP layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MtpNaming {
    /// DeepSeek and GLM: it is numbered on from the last ordinary layer. It may have copies of the
    /// embedding and the head, which transformers and vLLM ignore.
    AfterLastLayer,
    /// Qwen: the ordinary part is `mtp.layers.0`, and the rest is directly under `mtp`.
    OwnStack,
}

#[derive(Clone, Copy)]
pub struct MtpSupport {
    pub naming: MtpNaming,
    /// Whether llama.cpp's build 9222 loads a model's file with the layer in it. Later builds do so
    /// for every family that has one.
    pub loads_inside: bool,
}

impl MtpNaming {
    /// The [bare name](super::bare_name) of a module of the MTP layer, which follows this many
    /// `layers`. `in_layer` is what an ordinary layer calls the module.
    pub fn name_of(self, layers: usize, in_layer: &str) -> String {
        match self {
            Self::AfterLastLayer => format!("layers.{layers}.{in_layer}"),
            Self::OwnStack => format!("mtp.layers.0.{in_layer}"),
        }
    }

    /// The same for the modules that only an MTP layer has. None for any other role.
    pub fn own_name_of(self, layers: usize, role: Role) -> Option<String> {
        let (after_last_layer, in_own_stack) = match role {
            Role::MtpEmbeddingNorm => ("enorm", "pre_fc_norm_embedding"),
            Role::MtpHiddenNorm => ("hnorm", "pre_fc_norm_hidden"),
            Role::MtpProjection => ("eh_proj", "fc"),
            Role::MtpFinalNorm => ("shared_head.norm", "norm"),
            _ => return None,
        };
        Some(match self {
            Self::AfterLastLayer => self.name_of(layers, after_last_layer),
            Self::OwnStack => format!("mtp.{in_own_stack}"),
        })
    }
}

/// Tells the tensors of a checkpoint's MTP layers from the rest, in any family.
pub struct MtpTensors {
    /// The MTP layers that are numbered on from the last ordinary one.
    numbered_on: Range<usize>,
}

impl MtpTensors {
    /// A layer after the last is for MTP if it has an `eh_proj`, or if the config counts it.
    pub fn of(checkpoint: &Checkpoint, config: &Config) -> Result<Self, Problem> {
        let layers: usize = config.need("num_hidden_layers")?;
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
