//! For models that no other recipe knows: the weight of every large layer gets the base type.
//!
//! A reader decodes blocks only where it multiplies by a layer's weight. It takes any other tensor
//! for floats, and crashes if that is quantized. So a tensor that is not known to be safe is spared.

mod diffusion;
mod mmproj;

use std::collections::HashMap;

use super::kept::has_kept_part;
use crate::container::gguf::{GgufTensor, Metadata};
use crate::format::Format;
use crate::model::has_part;

/// A smaller tensor costs at most a few kilobytes, and is often a table that has to be exact.
const FEWEST_WEIGHTS: usize = 4096;

/// Tensors that are added or multiplied element by element, which runtimes do only with floats.
const ELEMENTWISE_PARTS: &str = "norm bias pos_emb position_emb scale_shift_table modulation";

/// Why no option or rule may convert a tensor.
///
/// A saved recipe names every other tensor, and so would stop repeating its bytes if this grew.
/// A new exception belongs in [`LoadedBy::reason_to_spare`].
pub fn reason_to_keep(tensor: &GgufTensor) -> Option<&'static str> {
    let name = tensor.name().to_lowercase();
    // Diffusion models keep some of their largest matrices inside modules with those names.
    let is_linear = name.ends_with(".weight") && has_part(&name, "linear modulation");
    if tensor.shape.iter().filter(|&&len| len > 1).count() < 2 {
        Some("one dimension")
    } else if tensor.weights() < FEWEST_WEIGHTS {
        Some("small")
    } else if has_kept_part(&name) || (has_part(&name, ELEMENTWISE_PARTS) && !is_linear) {
        Some("a norm, a bias or a table")
    } else {
        None
    }
}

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

    /// Why a tensor does not get `format`, unless an option or a rule says so.
    pub fn reason_to_spare(&self, tensor: &GgufTensor, format: Format) -> Option<&'static str> {
        match self {
            _ if format == Format::F32 => None,
            // Many of ggml's operations take F32 alone.
            Self::Mtmd => mmproj::reason_to_spare(tensor),
            // PyTorch loads F16 into any parameter, but ComfyUI-GGUF stores BF16 like a block type.
            Self::Diffusion { .. } if format == Format::F16 => None,
            Self::Diffusion { architecture, ranks } => {
                let true_rank = ranks.get(&*tensor.name()).copied();
                diffusion::reason_to_spare(architecture, tensor, true_rank)
            }
        }
    }
}
