//! The recipe for models that no other recipe knows: the weight of every large layer gets the base
//! type.
//!
//! A program that loads GGUF decodes quantized blocks only where it multiplies by a layer's weight.
//! It assumes that any other tensor is floats, and crashes if it is not. So a tensor that is not
//! known to be safe stays as it is.

mod diffusion;
mod mmproj;

use std::collections::HashMap;

use super::kept::has_kept_part;
use super::name_parts::NameParts;
use crate::container::gguf::{GgufTensor, Metadata};
use crate::format::Format;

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
    Diffusion {
        architecture: String,
        /// The true number of dimensions of each tensor that ComfyUI's converter has flattened.
        ranks: HashMap<String, usize>,
    },
}

impl LoadedBy {
    pub fn of(metadata: &Metadata) -> Self {
        let architecture = metadata.architecture();
        if architecture == "clip" {
            return Self::Mtmd;
        }
        let ranks = metadata.iter().filter_map(|(key, shape)| {
            Some((key.strip_prefix("comfy.gguf.orig_shape.")?.into(), shape.array_len()?))
        });
        Self::Diffusion { architecture, ranks: ranks.collect() }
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
            Self::Diffusion { .. } if format == Format::F16 => None,
            Self::Diffusion { architecture, ranks } => {
                let true_rank = ranks.get(&*tensor.name()).copied();
                diffusion::reason_to_keep(architecture, tensor, true_rank)
            }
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
