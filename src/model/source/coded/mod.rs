//! Recognizes a quantized weight in a checkpoint. The names, types and shapes of its module's
//! tensors tell how it is coded.

mod comfyui;
mod mlx;
mod module;
mod pytorch;
mod weight;

pub use comfyui::{LEGACY_MARKER, MARKER};
pub use weight::CodedWeight;
