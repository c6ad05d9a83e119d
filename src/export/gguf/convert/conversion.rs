//! What a conversion gives.

use std::path::PathBuf;

use crate::container::gguf::Gguf;

pub struct Conversion {
    pub model: Gguf,
    /// The files that were read besides the weights.
    pub inputs: Vec<PathBuf>,
    pub warnings: Vec<String>,
    /// A sliding window that llama.cpp ignores. The converted `model` has no key for it, so it is
    /// kept here.
    pub ignored_window: Option<usize>,
}
