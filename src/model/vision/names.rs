//! Tells the tensors of a vision tower from those of the text model.

use crate::model::names::bare_name;

/// How the bare names of a tower and its projector start, in any model.
const STARTS: [&str; 7] = [
    "visual.",
    "vision_",
    "embed_vision.",
    "multi_modal_projector.",
    "mm_projector.",
    "connector.",
    "image_newline",
];

/// The wrappers around a tower itself. The hub's SigLIP towers have two, where transformers 5 saves
/// one.
const WRAPPERS: [&str; 3] = ["visual.", "vision_tower.", "vision_model."];

pub fn is_vision_tensor(name: &str) -> bool {
    let name = bare_name(name);
    STARTS.iter().any(|start| name.starts_with(start))
}

/// A tensor's name as the tables of towers spell it.
pub fn name_in_tower(name: &str) -> &str {
    let unwrap = |name, wrapper: &&str| str::strip_prefix(name, wrapper).unwrap_or(name);
    WRAPPERS.iter().fold(bare_name(name), unwrap)
}
