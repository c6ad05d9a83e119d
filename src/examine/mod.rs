//! Looks at models without changing them: what they hold, and how far their weights differ.

mod checkpoint;
mod compare;
mod gguf;
mod inspect;
mod onnx;
mod sums;
mod tensor_scale;
mod trial;
mod weight;

pub use compare::{ComparedTensor, Comparison, Skipped};
pub use inspect::{Contents, StoredTensor, TypeTotal};
pub use sums::Difference;
pub use tensor_scale::{absmax, has_tensor_scale, tensor_scale};
pub use trial::{Trial, sample_rows};

use crate::container::Container;
use weight::Weight;

fn weights_of(container: &Container) -> Vec<Weight> {
    match container {
        Container::Gguf(model) => gguf::weights(&model.tensors),
        Container::Onnx(model) => onnx::weights(model),
        Container::Checkpoint(model) => checkpoint::weights(model),
    }
}
