//! The programs that load a quantized checkpoint. Each has one file, with the formats that it reads,
//! its quirks for each `model_type`, and its objections to an output. `llama_cpp` loads GGUF, and has
//! the memory that it takes.

mod assignment;
pub mod comfyui;
pub mod diffusers;
mod interface;
pub mod llama_cpp;
pub mod mindie;
pub mod mlx_lm;
pub mod transformers;
mod verdict;
pub mod vllm;

pub use assignment::{Assignment, Quantized, QuantizedModel};
pub use interface::{Loader, Obstacle};
pub use verdict::{Verdict, judge};
