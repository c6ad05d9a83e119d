//! Recognizes a quantized weight in a checkpoint. The names, types and shapes of its module's
//! tensors tell how it is coded.

mod comfyui;
mod mlx;
mod module;
mod pytorch;
mod weight;

pub use comfyui::{FULL_PRECISION, LEGACY_MARKER, MARKER, wants_full_precision};
pub use weight::CodedWeight;
