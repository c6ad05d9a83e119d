//! Plans a GGUF file as llama-quantize would write it.

mod companion;
pub mod convert;
mod files;
mod memory_target;
mod metadata;
mod override_kv;
mod plan;
mod size_target;
mod tasks;
mod warnings;

pub use companion::Companion;
pub use convert::convert_tensors;
pub use plan::plan;
