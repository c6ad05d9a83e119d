//! Looks at models without changing them: what they hold, and how far they differ.

mod chat_frame;
mod checkpoint;
mod compare;
mod ggml;
mod gguf;
mod inspect;
mod onnx;
mod origin;
mod outputs;
mod provenance;
mod weight;

use crate::container::Container;
pub use chat_frame::{ChatFrame, chat_frame};
pub use compare::{ComparedTensor, Comparison, Skipped, compare};
pub use inspect::{Contents, StoredTensor, TypeTotal, inspect};
pub use origin::{fingerprint, is_made_from};
pub use outputs::agreements;
pub use provenance::{Provenance, provenance};
use weight::Weight;

fn weights_of(container: &Container) -> Vec<Weight> {
    match container {
        Container::Gguf(model) => gguf::weights(&model.tensors),
        Container::Ggml(model) => gguf::weights(&model.tensors),
        Container::Onnx(model) => onnx::weights(model),
        Container::Checkpoint(model) => checkpoint::weights(model),
    }
}
