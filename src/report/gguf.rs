//! The weights and metadata of a GGUF model.

use serde_json::{Map, Value};

use super::weight::Weight;
use crate::container::gguf::{Gguf, GgufTensor};

/// Shows a per-layer array in full, but not a vocabulary.
const LONGEST_ARRAY: usize = 128;

pub fn weights(tensors: &[GgufTensor]) -> Vec<Weight> {
    let view = |tensor: &GgufTensor| {
        let values = tensor.format().holds_weights().then(|| tensor.matrix.uncast().clone());
        Weight::new(&tensor.name(), &tensor.shape, tensor.format(), tensor.matrix.bytes(), values)
    };
    tensors.iter().map(view).collect()
}

pub fn metadata(model: &Gguf) -> Map<String, Value> {
    model.metadata.iter().map(|(key, value)| (key.into(), value.to_json(LONGEST_ARRAY))).collect()
}
