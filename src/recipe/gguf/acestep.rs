//! acestep.cpp's mixes. They have the same names as llama.cpp's, such as Q4_K_M, but different
//! rules.

use crate::container::gguf::GgufTensor;
use crate::error::terms::{PURE, RECIPE};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::format::Format::*;
use crate::model::LayerName;
use crate::recipe::catalog::FileType as Type;

const KEPT_PARTS: [&str; 3] = ["silence_latent", "scale_shift_table", "null_condition_emb"];

pub struct AceStepMix {
    file_type: Type,
    layers: usize,
    pub is_vae: bool,
    is_text_encoder: bool,
}

impl AceStepMix {
    /// Refuses a type for which acestep.cpp has no mix, unless the user has asked for that type in
    /// every tensor (`is_pure`).
    pub fn new(architecture: &str, layers: usize, file_type: Type, is_pure: bool) -> Result<Self> {
        let has_mix = file_type != Type::Q2_K_S
            && matches!(file_type.base(), Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | Q8_0);
        if !has_mix && !is_pure {
            let name = file_type.name();
            return Err(Error::Usage(format!(
                "the acestep recipe has no mix for {name}; add {PURE}, or {RECIPE} generic"
            )));
        }
        Ok(Self {
            file_type,
            layers,
            is_vae: architecture.contains("vae"),
            is_text_encoder: architecture.contains("text-enc"),
        })
    }

    /// The format of a tensor that is never quantized, and the reason.
    pub fn kept(&self, tensor: &GgufTensor) -> Option<(Format, &'static str)> {
        let name = tensor.name();
        let is_kept_kind = self.is_vae
            || (self.is_text_encoder && name.contains("embed_tokens"))
            || KEPT_PARTS.iter().any(|part| name.contains(part));
        match (tensor.trimmed_shape().len(), tensor.format()) {
            (1, F16 | BF16) => Some((F32, "one dimension, widened")),
            (1, format) => Some((format, "one dimension")),
            (_, format) => is_kept_kind.then_some((format, "a kind that acestep.cpp keeps")),
        }
    }

    pub fn choose(&self, tensor: &GgufTensor) -> Option<(Format, &'static str)> {
        let name = tensor.name();
        if name.contains("embed_tokens.weight") && self.file_type != Type::Q8_0 {
            return Some((Q6_K, "embedding"));
        }
        let is_sensitive = name.contains("v_proj.weight") || name.contains("down_proj.weight");
        let layer = match LayerName::of(&name) {
            Some(layer) if is_sensitive && layer.stack.ends_with("layers") => Some(layer.index),
            _ => None,
        };
        let in_first_four = layer.is_some_and(|layer| layer < 4);
        let in_spread = layer.is_some_and(|layer| {
            layer < self.layers / 9
                || layer >= self.layers - self.layers / 7
                || layer.is_multiple_of(3)
        });
        let format = match self.file_type {
            Type::Q2_K if in_first_four => Q4_K,
            Type::Q3_K_M if in_spread => Q5_K,
            Type::Q3_K_L if is_sensitive || name.contains("o_proj.weight") => Q5_K,
            Type::Q4_K_S if in_first_four => Q5_K,
            Type::Q4_K_M | Type::Q5_K_M if in_spread => Q6_K,
            _ => return None,
        };
        Some((format, "a sensitive projection"))
    }
}
