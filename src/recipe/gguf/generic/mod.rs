//! The recipe for models that no other recipe knows: the weight of every large layer gets the base
//! type.
//!
//! A program that loads GGUF decodes quantized blocks only where it multiplies by a layer's weight.
//! It assumes that any other tensor is floats, and crashes if it is not. So a tensor that is not
//! known to be safe stays as it is.

mod diffusion;
mod mmproj;

use super::kept::has_kept_part;
use crate::container::gguf::{GgufTensor, Metadata};
use crate::format::Format;
use crate::model::NameParts;
use diffusion::DiffusionRules;

/// Smaller tensors stay as they are. Each costs at most a few kilobytes, and is often a table that
/// has to be exact.
const FEWEST_WEIGHTS: usize = 4096;

/// Tensors that are added or multiplied element by element, which runtimes do only with floats.
const ELEMENTWISE_PARTS: NameParts = NameParts::anywhere(&[
    "norm",
    "bias",
    "pos_emb",
    "position_emb",
    "scale_shift_table",
    "modulation",
]);

/// The programs that will load the file.
pub enum LoadedBy {
    /// llama.cpp's mtmd, for an mmproj.
    Mtmd,
    /// ComfyUI-GGUF and stable-diffusion.cpp, whose rules serve for unknown models too.
    Diffusion(DiffusionRules),
}

impl LoadedBy {
    pub fn of(metadata: &Metadata, tensors: &[GgufTensor]) -> Self {
        if metadata.architecture() == "clip" {
            Self::Mtmd
        } else {
            Self::Diffusion(DiffusionRules::new(metadata, tensors))
        }
    }

    /// Why a tensor may not get `format`, whatever an option or a rule says.
    pub fn reason_to_keep(&self, tensor: &GgufTensor, format: Format) -> Option<&'static str> {
        if tensor.shape.iter().filter(|&&len| len > 1).count() < 2 {
            return Some("one dimension");
        }
        if tensor.weights() < FEWEST_WEIGHTS {
            return Some("small");
        }
        if is_elementwise(&tensor.name().to_lowercase()) {
            return Some("a norm, a bias or a table");
        }
        match self {
            _ if format == Format::F32 => None,
            // Many of ggml's operations take F32 alone.
            Self::Mtmd => mmproj::reason_to_keep(tensor),
            // PyTorch loads F16 into any parameter, but ComfyUI-GGUF stores BF16 like a block type.
            // It wants a tensor of five dimensions in F32.
            Self::Diffusion(_) if format == Format::F16 && tensor.shape.len() < 5 => None,
            Self::Diffusion(rules) => rules.reason_to_keep(tensor),
        }
    }
}

fn is_elementwise(name: &str) -> bool {
    // A name with `linear` or `modulation` in it is a linear layer, even if its parent module looks
    // element-wise. Some of a diffusion model's largest layers are named that way.
    let is_linear =
        name.ends_with(".weight") && NameParts::anywhere(&["linear", "modulation"]).occur_in(name);
    has_kept_part(name) || (ELEMENTWISE_PARTS.occur_in(name) && !is_linear)
}
