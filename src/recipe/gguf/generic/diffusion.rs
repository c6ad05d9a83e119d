//! The rules of ComfyUI-GGUF and stable-diffusion.cpp, which serve for unknown models too: what they
//! need as floats, and ComfyUI-GGUF's mixes.

use std::collections::{HashMap, HashSet};

use crate::container::gguf::{GgufTensor, Metadata, Value};
use crate::format::Format;
use crate::format::Format::*;
use crate::model::NameParts;
use crate::model::denoiser::{Architecture, DENOISER_KEY, UNKNOWN};
use crate::recipe::catalog::FileType as Type;

/// The block formats that ComfyUI-GGUF and diffusers decode.
const DECODED: [Format; 12] =
    [Q8_0, Q5_0, Q5_1, Q4_0, Q4_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS];

const VALUES: NameParts = NameParts::anywhere(&[
    "attn_v.weight",
    ".to_v.weight",
    ".v.weight",
    ".w1v.weight",
    ".w2v.weight",
    "_attn.v_proj.weight",
]);
const FUSED_QKV: NameParts =
    NameParts::anywhere(&["attn_qkv.weight", "attn.qkv.weight", "attention.qkv.weight"]);
const DOWN: NameParts = NameParts::anywhere(&[
    "ffn_down",
    ".ffn.2.weight",
    ".ff.net.2.weight",
    ".mlp.layer2.weight",
    ".adaln_modulation_mlp.2.weight",
    ".feed_forward.w2.weight",
]);

pub struct DiffusionRules {
    /// None for a model that is not known to be a denoiser. It gets no mix.
    architecture: Option<&'static Architecture>,
    /// Whether requant has converted it, and so promises that all three programs read it.
    is_converted: bool,
    /// The true number of dimensions of each tensor that ComfyUI's converter has flattened.
    ranks: HashMap<String, usize>,
    /// The names of all tensors, if only those in repeated blocks are quantized.
    names: Option<HashSet<String>>,
    /// How many V projections the mix has seen.
    values_seen: usize,
}

impl DiffusionRules {
    pub fn new(metadata: &Metadata, tensors: &[GgufTensor]) -> Self {
        let converted_as =
            metadata.get(DENOISER_KEY).and_then(Value::to_text).map(String::from_utf8_lossy);
        let architecture =
            Architecture::named(converted_as.as_deref().unwrap_or(&metadata.architecture()));
        let ranks = metadata.iter().filter_map(|(key, shape)| {
            Some((key.strip_prefix("comfy.gguf.orig_shape.")?.into(), shape.array_len()?))
        });
        Self {
            architecture,
            is_converted: converted_as.is_some(),
            ranks: ranks.collect(),
            names: converted_as
                .is_some()
                .then(|| tensors.iter().map(|tensor| tensor.name().into()).collect()),
            values_seen: 0,
        }
    }

    /// Returns why the tensor has to stay float, if it does.
    pub fn reason_to_keep(&self, tensor: &GgufTensor) -> Option<&'static str> {
        let whole_name = tensor.name();
        let name = whole_name.strip_prefix("model.diffusion_model.").unwrap_or(&whole_name);
        // ComfyUI-GGUF decodes the weight of a Linear and of a Conv2d.
        let true_rank = self.ranks.get(&*whole_name);
        let is_matrix =
            tensor.trimmed_shape().len() == 2 && matches!(true_rank, None | Some(2 | 4));
        let architecture = self.architecture.unwrap_or(&UNKNOWN);
        let is_outside =
            |names: &HashSet<_>| !architecture.is_in_block(name, |it| names.contains(it));
        let lower_case = name.to_lowercase();
        if !lower_case.ends_with(".weight") && !lower_case.ends_with(".kernel") {
            Some("not a layer's weight")
        } else if !is_matrix {
            Some("not a matrix")
        } else if self.names.as_ref().is_some_and(is_outside) {
            Some("outside the repeated blocks")
        } else {
            architecture.reason_to_spare(name, tensor.dimension(1), tensor.shape[0])
        }
    }

    pub fn reads(&self, format: Format) -> bool {
        !self.is_converted || format.is_float() || DECODED.contains(&format)
    }

    /// To be called for each tensor in the order of the output.
    pub fn choose(
        &mut self,
        tensor: &GgufTensor,
        file_type: Type,
    ) -> Option<(Format, &'static str)> {
        if self.architecture.is_none() || self.reason_to_keep(tensor).is_some() {
            return None;
        }
        let name = tensor.name();
        let is_down =
            DOWN.occur_in(&name) || (name.contains("experts.") && name.ends_with(".w2.weight"));
        let format = if VALUES.occur_in(&name) {
            self.values_seen += 1;
            match file_type {
                Type::Q2_K => Q3_K,
                Type::Q3_K_M if self.values_seen <= 2 => Q5_K,
                Type::Q3_K_M => Q4_K,
                Type::Q3_K_L => Q5_K,
                Type::Q4_K_S if self.values_seen <= 4 => Q5_K,
                Type::Q4_K_M | Type::Q5_K_M => Q6_K,
                _ => return None,
            }
        } else if FUSED_QKV.occur_in(&name) {
            match file_type {
                Type::Q3_K_M | Type::Q3_K_L => Q4_K,
                Type::Q4_K_M => Q5_K,
                Type::Q5_K_M => Q6_K,
                _ => return None,
            }
        } else if is_down {
            match file_type {
                Type::Q3_K_M => Q4_K,
                Type::Q3_K_L | Type::Q4_K_S => Q5_K,
                Type::Q4_K_M | Type::Q5_K_M => Q6_K,
                Type::Q4_0 => Q4_1,
                Type::Q5_0 => Q5_1,
                _ => return None,
            }
        } else {
            return None;
        };
        Some((format, "a sensitive projection"))
    }
}
