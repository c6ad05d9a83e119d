//! A Hugging Face checkpoint: a folder of safetensors or PyTorch files, with their config and
//! tokenizer.

mod code;
mod folder;
mod index;
pub mod json;
mod links;
pub mod local_paths;
mod mistral;
mod model;
mod model_files;
mod open;
mod overlay;
pub mod pytorch;
pub mod safetensors;
pub mod setting;
mod side_files;
#[cfg(test)]
pub mod testing;
pub mod weight_files;

pub use folder::CONFIG;
pub use index::Index;
pub use links::check_is_inside;
pub use model::{COMFY_MARKERS_KEY, Checkpoint, CheckpointFormat, Denoiser, Pipeline, Shard};
pub use model_files::{is_config, is_pickle_of_module, is_side_file, is_terms_of_use};
pub use open::{open_file, open_folder};
pub use overlay::{ADAPTER_CONFIG, GENERATION_CONFIG, Overlay};
pub use safetensors::{Dtype, Tensor};
pub use weight_files::{ADAPTER_WEIGHTS, WeightFile};
