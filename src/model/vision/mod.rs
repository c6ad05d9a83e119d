//! The vision tower of a multimodal model, with the projector that turns its output into embeddings
//! for the text model. requant never runs a tower, so it is only a table of names and views. Names
//! and keys are those that llama.cpp's mtmd reads from an mmproj file.

mod blueprint;
mod entry;
mod import;
mod names;
mod processor;
mod settings;
mod towers;

pub use entry::Usage;
pub use import::{Tower, TowerTensor};
pub use names::is_vision_tensor;
pub use processor::Processor;
pub use settings::TextModel;
pub use towers::{has_tower, tower_family};
