//! The denoiser of an image or video model: how it is recognised, and which of its weights stay
//! float. ComfyUI's layouts, the conversion to GGUF and the `generic` recipe all read this.

mod architectures;
mod found;

pub use architectures::{Architecture, UNKNOWN};
pub use found::FoundDenoiser;

/// The GGUF key that says which architecture a converted denoiser has, which may be [`UNKNOWN`].
pub const DENOISER_KEY: &str = "requant.denoiser";
