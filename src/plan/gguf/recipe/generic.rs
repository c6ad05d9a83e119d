//! For models that no other recipe knows: every large matrix gets the base type.

use crate::container::gguf::Tensor;
use crate::plan::gguf::names::has_kept_part;

/// A smaller tensor costs at most a few kilobytes, and is often a table that has to be exact.
const FEWEST_WEIGHTS: usize = 4096;

/// Tensors that are added or multiplied element by element, which runtimes do only with floats.
const ELEMENTWISE_PARTS: [&str; 6] =
    ["norm", "bias", "pos_emb", "position_emb", "scale_shift_table", "modulation"];

pub fn reason_to_keep(tensor: &Tensor) -> Option<&'static str> {
    let name = tensor.name().to_lowercase();
    // Diffusion models keep some of their largest matrices inside modules with those names.
    let is_linear =
        name.ends_with(".weight") && (name.contains("linear") || name.contains("modulation"));
    if tensor.shape.iter().filter(|&&len| len > 1).count() < 2 {
        Some("one dimension")
    } else if tensor.weights() < FEWEST_WEIGHTS {
        Some("small")
    } else if has_kept_part(&name)
        || (ELEMENTWISE_PARTS.iter().any(|part| name.contains(part)) && !is_linear)
    {
        Some("a norm, a bias or a table")
    } else {
        None
    }
}
