//! The built-in recipes. One of them decides for every tensor that the user's options and rules do
//! not name.

use crate::container::gguf::{GgufTensor, Metadata};
use crate::model::LayerName;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Base {
    LlamaCpp,
    AceStep,
    Generic,
}

impl Base {
    pub const NAMES: [&str; 3] = ["llama.cpp", "acestep", "generic"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    pub fn from_name(name: &str) -> Option<Self> {
        [Self::LlamaCpp, Self::AceStep, Self::Generic]
            .into_iter()
            .find(|base| base.name().eq_ignore_ascii_case(name.trim()))
    }

    pub fn detect(metadata: &Metadata, tensors: &[GgufTensor]) -> Self {
        let is_llama_name = |tensor: &GgufTensor| {
            tensor.raw_name == b"token_embd.weight" || LayerName::in_gguf(&tensor.name()).is_some()
        };
        match &*metadata.architecture() {
            name if name.starts_with("acestep-") => Self::AceStep,
            name if name != "clip" && tensors.iter().any(is_llama_name) => Self::LlamaCpp,
            _ => Self::Generic,
        }
    }
}

/// llama.cpp orders tensors by layer, and by name within one.
pub fn sort_key(tensor: &GgufTensor) -> impl Ord + use<> {
    (LayerName::in_gguf(&tensor.name()), tensor.raw_name.clone())
}
