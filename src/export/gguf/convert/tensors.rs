//! A model's modules as the tensors of a 16-bit GGUF file.

use std::sync::Arc;

use crate::container::checkpoint::Shard;
use crate::container::gguf::GgufTensor;
use crate::format::Format;
use crate::io::{Source, Span};
use crate::model::{Module, Pairs, Positions, Role, RopeScaling, Transformer, bias_of};
use crate::recipe::gguf::sort_key;
use crate::tensor::Matrix;

/// The format of the matrices: the first of F16 and BF16 that the model has, and F16 for F32.
pub fn half_format(model: &Transformer) -> Format {
    let mut formats = model.modules().filter(|it| !is_f32(it)).map(|it| it.weights.format);
    formats.find(|it| matches!(it, Format::F16 | Format::BF16)).unwrap_or(Format::F16)
}

fn is_vector(module: &Module) -> bool {
    use Role::*;
    module.weights.rows == 1
        && !matches!(module.role, Embedding | Positions | TokenTypes | Beta | Alpha)
}

/// ggml adds and multiplies element by element only in F32, and a router is small and sensitive.
fn is_f32(module: &Module) -> bool {
    use Role::*;
    is_vector(module) || matches!(module.role, Positions | TokenTypes | Convolution | Router)
}

/// In the order of the checkpoint's shards, and within each in llama.cpp's.
pub fn tensors_of(shards: &[Shard], model: &Transformer) -> Vec<GgufTensor> {
    let (half, mut tensors) = (half_format(model), Vec::new());
    let mut add = |name: String, matrix: Matrix, outer_shape: &[usize]| {
        let shape = [&[matrix.columns], outer_shape].concat();
        let shard = shards.iter().position(|it| *it.file == *matrix.source());
        let passes_through = matrix.format.is_quantized();
        tensors.push(GgufTensor {
            raw_name: name.into(),
            shape,
            matrix,
            shard: shard.unwrap_or(0),
            passes_through,
        });
    };
    let interleaves = model.family.positions
        == Positions::Rope { in_checkpoint: Pairs::Halves, in_gguf: Pairs::Neighbours };
    for module in model.modules() {
        let (name, mut weights, mut bias) =
            (module.gguf_name(), module.weights.clone(), module.bias.clone());
        if interleaves && matches!(module.role, Role::Query | Role::Key) {
            let order = interleaved_halves(weights.rows, model.hyperparameters.heads().len);
            bias = bias.map(|bias| bias.with_columns(order.clone()));
            weights = weights.reordered(order);
        }
        if let Some(bias) = bias {
            add(bias_of(&name), bias.cast(Format::F32), module.stacked.as_slice());
        }
        let outer_shape = match module.stacked {
            Some(count) => vec![weights.rows / count, count],
            None => Vec::from_iter((!is_vector(module)).then_some(weights.rows)),
        };
        if weights.format.is_float() {
            weights = weights.cast(if is_f32(module) { Format::F32 } else { half });
        }
        add(name, weights, &outer_shape);
    }
    if model.family.needs_output && model.outer.get(Role::Output).is_none() {
        let embedding = model.embedding().weights.clone().cast(half);
        add(Role::Output.gguf_name(None), embedding.clone(), &[embedding.rows]);
    }
    let divisors = match model.hyperparameters.rope.as_ref().map(|rope| &rope.scaling) {
        Some(RopeScaling::PerPair(divisors)) => vec![(RopeScaling::TENSOR, divisors)],
        Some(RopeScaling::LongRope { short, long, .. }) => {
            vec![("rope_factors_short.weight", short), ("rope_factors_long.weight", long)]
        }
        _ => Vec::new(),
    };
    for (name, divisors) in divisors {
        let bytes = Span::whole(Source::owned(&model.path, Format::F32.to_bytes(divisors)));
        add(name.into(), Matrix::stored(bytes, Format::F32, 1, divisors.len()), &[]);
    }
    tensors.sort_by_cached_key(|tensor| (tensor.shard, sort_key(tensor)));
    tensors
}

/// Turns [`Pairs::Halves`] into [`Pairs::Neighbours`]: within each head of d rows, row 2i + j is the
/// source's row j · d/2 + i. The converter calls this `permute`.
fn interleaved_halves(rows: usize, head_len: usize) -> Arc<[usize]> {
    let source_row = |row: usize| {
        let (start, i, j) = (row - row % head_len, row % head_len / 2, row % 2);
        start + j * head_len / 2 + i
    };
    (0..rows).map(source_row).collect()
}
