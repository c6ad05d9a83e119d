//! Fills a [`Transformer`](super::Transformer) from a container. Each importer refuses a model with
//! a tensor or a setting that it did not use.

mod assemble;
mod checkpoint;
mod checkpoint_tensors;
mod classifier;
mod faults;
mod ggml;
mod gguf;
mod gguf_hyperparameters;
mod mtp;
mod mtp_tensors;
pub mod prompts;
mod qwen3_reranker;
mod readout;
mod rearrange;
mod rope;
mod score_correction;
mod sentence_modules;
mod shapes;

pub use checkpoint::{NoOutline, from_checkpoint, outline_of_checkpoint};
pub use checkpoint_tensors::{is_audio_tensor, is_buffer};
pub use faults::missing;
pub use ggml::from_ggml;
pub use gguf::from_gguf;
pub use mtp::{has_mtp_tensors, with_mtp_layer};
pub use mtp_tensors::MtpTensors;
pub use readout::Readout;
pub use score_correction::fold_score_correction;
