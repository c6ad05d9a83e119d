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

use super::role::Role;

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
