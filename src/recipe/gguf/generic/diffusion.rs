//! The tensors that ComfyUI-GGUF and stable-diffusion.cpp need as floats, or that their own
//! quantizers leave as floats.

use crate::container::gguf::GgufTensor;
use crate::recipe::gguf::name_parts::NameParts;

/// Lookup tables, which ComfyUI often reads without decoding, and the layers that embed the time
/// step, the text and the patches.
const EMBEDDINGS: NameParts = NameParts {
    anywhere: &[
        "embedding",
        "embedder.",
        "embed.",
        "emb.",
        "img_in.",
        "txt_in.",
        "time_in.",
        "vector_in.",
        "guidance_in.",
        "conv_in.",
        "init_x_linear.",
        "cond_seq_linear.",
        "patchify_proj.",
        "caption_projection.",
        "time_projection.",
        "adaln_single.",
    ],
    at_start: &["input_blocks.0.0."],
};

const LAST_LAYERS: NameParts = NameParts {
    anywhere: &["final_layer.", "final_linear.", "conv_out."],
    at_start: &["modf.", "out.2.", "proj_out.", "head."],
};

/// Returns why the tensor has to stay float, if it does. If it is stored flattened, `true_rank` is
/// its real number of dimensions.
pub fn reason_to_keep(
    architecture: &str,
    tensor: &GgufTensor,
    true_rank: Option<usize>,
) -> Option<&'static str> {
    let name = tensor.name().to_lowercase();
    let name = name.strip_prefix("model.diffusion_model.").unwrap_or(&name);
    // ComfyUI-GGUF decodes the weight of a Linear and of a Conv2d.
    let is_matrix = tensor.trimmed_shape().len() == 2 && matches!(true_rank, None | Some(2 | 4));
    // An MLP's gate may have the same name as a router, but only a router has fewer outputs than
    // inputs.
    let is_router = NameParts::anywhere(&[".gate.weight", "router."]).occur_in(name)
        && tensor.dimension(1) < tensor.shape[0];
    if !name.ends_with(".weight") && !name.ends_with(".kernel") {
        Some("not a layer's weight")
    } else if !is_matrix {
        Some("not a matrix")
    } else if is_router {
        Some("a router of experts")
    } else if EMBEDDINGS.occur_in(name) || LAST_LAYERS.occur_in(name) {
        Some("an embedding, or a first or last layer")
    } else if architecture == "lumina2"
        && NameParts::anywhere(&["context_refiner.", "noise_refiner."]).occur_in(name)
    {
        Some("a kind that ComfyUI-GGUF keeps")
    } else {
        None
    }
}
