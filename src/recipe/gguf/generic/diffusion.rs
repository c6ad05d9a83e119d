//! What ComfyUI-GGUF and stable-diffusion.cpp need as floats, or leave so in their own quantizers.

use crate::container::gguf::GgufTensor;
use crate::model::has_part;

/// Lookup tables, which ComfyUI often reads without decoding, and the layers that embed the time
/// step, the text and the patches.
const EMBEDDINGS: &str = "embedding embedder. embed. emb. img_in. txt_in. time_in. vector_in.
    guidance_in. conv_in. ^input_blocks.0.0. init_x_linear. cond_seq_linear. patchify_proj.
    caption_projection. time_projection. adaln_single.";

const LAST_LAYERS: &str = "final_layer. final_linear. ^modf. conv_out. ^out.2. ^proj_out. ^head.";

/// `true_rank` is that of a tensor which is stored flattened.
pub fn reason_to_spare(
    architecture: &str,
    tensor: &GgufTensor,
    true_rank: Option<usize>,
) -> Option<&'static str> {
    let name = tensor.name().to_lowercase();
    let name = name.strip_prefix("model.diffusion_model.").unwrap_or(&name);
    // ComfyUI-GGUF decodes the weight of a Linear and of a Conv2d.
    let is_matrix = tensor.trimmed_shape().len() == 2 && matches!(true_rank, None | Some(2 | 4));
    // The gate of an MLP may have the same name, but it does not narrow its input.
    let is_router = has_part(name, ".gate.weight router.") && tensor.dimension(1) < tensor.shape[0];
    if !name.ends_with(".weight") && !name.ends_with(".kernel") {
        Some("not a layer's weight")
    } else if !is_matrix {
        Some("not a matrix")
    } else if is_router {
        Some("a router of experts")
    } else if has_part(name, EMBEDDINGS) || has_part(name, LAST_LAYERS) {
        Some("an embedding, or a first or last layer")
    } else if architecture == "lumina2" && has_part(name, "context_refiner. noise_refiner.") {
        Some("a kind that ComfyUI-GGUF keeps")
    } else {
        None
    }
}
