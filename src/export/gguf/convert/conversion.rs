//! What a conversion gives.

use std::path::PathBuf;

use crate::container::gguf::Gguf;
use crate::export::gguf::companion::Companion;

/// The key for a hash of the adapters that were merged in. It tells apart the outputs of one model
/// with different adapters.
pub const ADAPTERS_KEY: &str = "requant.adapters";

pub struct Conversion {
    pub model: Gguf,
    /// The files that go beside the model.
    pub companions: Vec<Companion>,
    /// The files that were read besides the weights.
    pub inputs: Vec<PathBuf>,
    pub warnings: Vec<String>,
    /// A sliding window that llama.cpp ignores. The converted `model` has no key for it, so it is
    /// kept here.
    pub ignored_window: Option<usize>,
}
