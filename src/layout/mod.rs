//! The layouts of a quantized checkpoint: how a family of loaders wants each weight split into
//! tensors, named, and described in the config.
//!
//! Each layout is one file that implements [`Layout`], and only the catalog's table of types names
//! it. A layout describes and never writes: `export` gives each part its place and its task.

mod ascend;
mod bitsandbytes;
mod claims;
mod comfyui;
mod compressed_tensors;
mod draft;
mod formats;
mod interface;
mod mlx;
mod pytorch;
#[cfg(test)]
mod tests;

pub use ascend::Ascend;
pub use bitsandbytes::BitsAndBytes;
pub use comfyui::ComfyUi;
pub use compressed_tensors::CompressedTensors;
#[cfg(test)]
pub use draft::Member;
pub use draft::{Draft, DraftPart, Files, Measured, PartHeader, Shards, Storage};
pub use interface::{Grouping, Layout, Uptake};
pub use mlx::Mlx;
