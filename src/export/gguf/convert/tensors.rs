//! A model's modules as the tensors of a 16-bit GGUF file.

use std::sync::Arc;

use crate::container::checkpoint::Shard;
use crate::container::gguf::GgufTensor;
use crate::format::Format;
use crate::io::{Source, Span};
use crate::model::rope_rows::{halves_to_neighbours, neighbours_to_halves};
use crate::model::structure::{Pairs, Positions};
use crate::model::{LmHead, Module, Role, RopeScaling, Transformer, Usage, bias_of};
use crate::recipe::gguf::sort_key;
use crate::tensor::Matrix;

/// The format of the converted matrices: F16 or BF16, whichever occurs first in the model, and F16
/// for an F32 model.
pub fn half_format(model: &Transformer) -> Format {
    let matrices = model.modules().filter(|module| !stays_f32(module.role));
    let mut formats = matrices.map(|module| module.weights.format);
    formats.find(|format| matches!(format, Format::F16 | Format::BF16)).unwrap_or(Format::F16)
}

/// Whether a tensor of this role stays F32. ggml adds and multiplies element by element only in
/// F32, and a router is small and sensitive.
fn stays_f32(role: Role) -> bool {
    matches!(role.usage(), Usage::Norm | Usage::Vector | Usage::Table)
        || matches!(role, Role::Router | Role::SharedRouter)
}

/// Returns the tensors in the order of the checkpoint's shards, and within each shard in
/// llama.cpp's order.
pub fn tensors_of(shards: &[Shard], model: &Transformer) -> Vec<GgufTensor> {
    let half = half_format(model);
    let mut tensors = Vec::new();
    let mut add = |name: String, matrix: Matrix, outer_shape: &[usize]| {
        let shape = [&[matrix.columns], outer_shape].concat();
        let shard = shards.iter().position(|shard| *shard.file == *matrix.source()).unwrap_or(0);
        let passes_through = matrix.format.is_quantized();
        tensors.push(GgufTensor { raw_name: name.into(), shape, matrix, shard, passes_through });
    };

    for module in model.modules() {
        let name = module.gguf_name();
        let mut weights = module.weights.clone();
        let mut bias = module.bias.clone();
        if let Some(order) = permutation(model, module) {
            bias = bias.map(|bias| bias.with_columns(order.clone()));
            weights = weights.reordered(order);
        }
        if let Some(bias) = bias {
            add(bias_of(&name), bias.cast(Format::F32), module.stacked.as_slice());
        }
        if weights.format.is_float() {
            weights = weights.cast(if stays_f32(module.role) { Format::F32 } else { half });
        }
        add(name, weights, &outer_shape(module));
    }

    if model.family.lm_head == LmHead::Required && !model.outer.has(Role::Output) {
        let embedding = model.embedding();
        let weights = embedding.weights.clone().cast(half);
        add(Role::Output.gguf_name(None), weights, &outer_shape(embedding));
    }
    let mut add_divisors = |name: &str, divisors: &[f32]| {
        let bytes = Span::whole(Source::owned(&model.path, Format::F32.to_bytes(divisors)));
        add(name.into(), Matrix::stored(bytes, Format::F32, 1, divisors.len()), &[]);
    };
    match model.hyperparameters.rope.as_ref().map(|rope| &rope.scaling) {
        Some(RopeScaling::PerPair(divisors)) => {
            add_divisors(RopeScaling::PER_PAIR_TENSOR, divisors)
        }
        Some(RopeScaling::LongRope { short, long, .. }) => {
            add_divisors(RopeScaling::SHORT_TENSOR, short);
            add_divisors(RopeScaling::LONG_TENSOR, long);
        }
        _ => {}
    }
    tensors.sort_by_cached_key(|tensor| (tensor.shard, sort_key(tensor)));
    tensors
}

/// GGUF's dimensions after the first, which is the length of a row.
fn outer_shape(module: &Module) -> Vec<usize> {
    let Module { role, weights, stacked, .. } = module;
    let may_be_vector =
        matches!(role.usage(), Usage::Norm | Usage::Vector) || *role == Role::SharedRouter;
    match *stacked {
        Some(count) => vec![weights.rows / count, count],
        None if may_be_vector && weights.rows == 1 => Vec::new(),
        None => vec![weights.rows],
    }
}

/// The order of the rows of Q or K, if llama.cpp's RoPE pairs other values than transformers' does.
fn permutation(model: &Transformer, module: &Module) -> Option<Arc<[usize]>> {
    let Positions::Rope { in_checkpoint, in_gguf } = model.family.positions else { return None };
    if in_checkpoint == in_gguf || !matches!(module.role, Role::Query | Role::Key) {
        return None;
    }
    let rows = module.weights.rows;
    let head_len = model.hyperparameters.heads().len;
    Some(match in_gguf {
        Pairs::Neighbours => halves_to_neighbours(rows, head_len),
        Pairs::Halves => {
            neighbours_to_halves(rows, head_len, model.hyperparameters.rope.as_ref()?.len)
        }
    })
}
