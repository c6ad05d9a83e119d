//! What the layouts for PyTorch share. Their loaders build the model from its own class, and then
//! swap each `nn.Linear` for a quantized module. So a quantized weight has to look like an
//! `nn.Linear`'s: a matrix of `[outputs, inputs]` in a module of its own.

use crate::container::checkpoint::Tensor;
use crate::loader::{Obstacle, transformers, vllm};
use crate::model::anatomy::{Anatomy, FusedExperts, Restated, TensorKind, is_fused_experts};

pub fn obstacle(anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle> {
    if !is_fused_experts(tensor) {
        return transformers::obstacle(anatomy, tensor);
    }
    let can_be_split = FusedExperts::of(anatomy.model, tensor).is_some();
    let has_reader = transformers::reads_separate_experts(anatomy) || vllm::may_have_class(anatomy);
    if can_be_split && has_reader { None } else { Some(Obstacle::UnreadExperts) }
}

/// Transposes `Conv1D` weights, or splits the fused experts if `needs_splitting` is true for any of
/// them.
pub fn as_linear_layers<'a>(
    anatomy: &Anatomy<'a>,
    needs_splitting: impl Fn(&Tensor) -> bool,
) -> Option<Restated<'a>> {
    let restated = |model, origins| Restated { model, origins, warnings: Vec::new() };
    if anatomy.is_conv1d {
        return Some(restated(anatomy.transpose(|_| true), Vec::new()));
    }
    let is_split = |tensor: &Tensor| {
        anatomy.kind_of(tensor) == TensorKind::FusedExperts
            && obstacle(anatomy, tensor).is_none()
            && needs_splitting(tensor)
    };
    anatomy
        .model
        .tensors
        .iter()
        .any(is_split)
        .then(|| restated(anatomy.split_experts(), anatomy.split_origins()))
}
