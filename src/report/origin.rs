//! Tells whether an existing output was made from a given model, by a few rows of its weights.
//! A GGUF or ONNX file has to equal what llama-quantize or ONNX Runtime writes, so it cannot record
//! its source.

use std::collections::HashMap;

use super::weight::Weight;
use super::weights_of;
use crate::backend::chunk::{Chunk, Search};
use crate::backend::cpu::Cpu;
use crate::container::Container;
use crate::container::gguf::{Gguf, GgufTensor, Value};
use crate::export::gguf::convert::ADAPTERS_KEY;
use crate::format::{Format, Precision};
use crate::io::hash_of;
use crate::model::LayerName;
use crate::tensor::{Matrix, Tile};

const MOST_TENSORS: usize = 256;

/// Unrelated weights have a cosine near 0, and those of the coarsest formats one above 0.6.
const LEAST_COSINE: f64 = 0.3;

/// Differs between two models even if one is the other with a LoRA merged in.
pub fn fingerprint(model: &Container) -> u64 {
    let weights = weights_of(model);
    let describe = |weight: &Weight| {
        let row = weight.values.as_ref().and_then(middle_row).unwrap_or_default();
        hash_of((&weight.name, &weight.shape, bytemuck::cast_slice::<_, u32>(&row)))
    };
    let adapters = match model {
        Container::Checkpoint(checkpoint) => checkpoint.overlay.fingerprint,
        _ => None,
    };
    hash_of((sample(&weights).map(describe).collect::<Vec<_>>(), adapters))
}

/// Tensors that stayed floats have to equal the source's, and quantized ones have to be near them.
/// Where a row can be encoded again, its bytes have to match, which tells a merged LoRA from its base.
pub fn is_made_from(output: &Container, source: &Container) -> bool {
    let mut sources = weights_of(source);
    if let (Container::Gguf(output), Container::Gguf(source)) = (output, source) {
        let [own, original] =
            [output, source].map(|model| model.metadata.get(ADAPTERS_KEY).and_then(Value::to_text));
        // Pruning gives the layers other numbers, so that only the rest can be compared.
        let layers = |model: &Gguf| model.metadata.layers_without_mtp();
        let is_pruned = layers(output) < layers(source);
        let is_comparable = |name: &str| !is_pruned || LayerName::in_gguf(name).is_none();
        if own != original || !has_same_name_and_blocks(output, source, is_comparable) {
            return false;
        }
        sources.retain(|weight| is_comparable(&weight.name));
    }
    let by_name: HashMap<_, _> =
        sources.iter().map(|weight| (&weight.source_name, weight)).collect();
    let mut is_any_shared = false;
    // The three sums of a cosine, over the quantized rows.
    let mut product = 0.0;
    let mut own_squares = 0.0;
    let mut source_squares = 0f64;
    for weight in sample(&weights_of(output)) {
        let Some(original) = by_name.get(&weight.source_name) else { continue };
        is_any_shared = true;
        let (Some(own), Some(values)) = (&weight.values, &original.values) else { continue };
        let is_transposed = weight.is_transpose_of(original);
        let values = if is_transposed { values.clone().transposed() } else { values.clone() };
        if own.is_coded() && own.rows != values.rows {
            // A checkpoint may store a quantized weight in another arrangement.
            continue;
        } else if !own.is_coded() && own.weights() != values.weights() {
            return false;
        }
        let (Some(found), Some(expected)) = (middle_row(own), middle_row(&values)) else {
            continue;
        };
        let mut pairs = found.into_iter().zip(expected);
        match precision_of(own) {
            Some(precision) if !pairs.all(|(own, source)| is_rounded(own, source, precision)) => {
                return false;
            }
            Some(_) => {}
            None => {
                for (own, source) in pairs.map(|(own, source)| (f64::from(own), f64::from(source)))
                {
                    product += own * source;
                    own_squares += own * own;
                    source_squares += source * source;
                }
            }
        }
    }
    is_any_shared && product >= LEAST_COSINE * (own_squares * source_squares).sqrt()
}

/// None for a quantized matrix.
fn precision_of(matrix: &Matrix) -> Option<Precision> {
    if matrix.is_coded() { None } else { Precision::of(matrix.format) }
}

/// Whether `own` is `source` rounded. An ONNX graph's constants are clamped to F16's range instead
/// of becoming infinite or zero.
fn is_rounded(own: f32, source: f32, precision: Precision) -> bool {
    let rounded = precision.round(source);
    own == rounded || rounded.is_infinite() || (rounded == 0.0 && own.abs() < 1e-7)
}

fn has_same_name_and_blocks(
    output: &Gguf,
    source: &Gguf,
    is_comparable: impl Fn(&str) -> bool,
) -> bool {
    // The imatrix that shaped it may be gone, and then its name is the best sign that is left.
    if output.metadata.get("quantize.imatrix.file").is_some() {
        let [own, original] = [output, source]
            .map(|model| model.metadata.get("general.name").and_then(Value::to_text));
        return own == original;
    }
    let by_name: HashMap<_, _> = source
        .tensors
        .iter()
        .filter(|tensor| is_comparable(&tensor.name()))
        .map(|tensor| (&tensor.raw_name, tensor))
        .collect();
    sample(&output.tensors).all(|tensor| match by_name.get(&tensor.raw_name) {
        Some(original) if tensor.format() != original.format() => {
            is_encoding_of(tensor, original).unwrap_or(true)
        }
        _ => true,
    })
}

/// Whether encoding the original's middle row, at any effort, gives the tensor's bytes. None if that
/// cannot be tried.
fn is_encoding_of(tensor: &GgufTensor, original: &GgufTensor) -> Option<bool> {
    let format = tensor.format();
    let Matrix { rows, columns, .. } = tensor.matrix;
    if !format.is_quantized() || !Format::GGUF_TARGETS.contains(&format) {
        return None;
    } else if [rows, columns] != [original.matrix.rows, original.matrix.columns] {
        return Some(false);
    }
    let row = middle_row(&original.matrix)?;
    let stored = tensor.matrix.mapped(rows / 2..rows / 2 + 1)?;
    let mut searches = vec![Search::Reference];
    if format.fast_search(false).is_some() {
        searches.push(Search::Fast);
    }
    if format.gains_by_high_effort() {
        searches.push(Search::High);
    }
    Some(searches.into_iter().any(|search| {
        let chunk = Chunk::new(bytemuck::cast_slice(&row), Format::F32, format, columns);
        let mut blocks = vec![0; format.bytes_for(columns)];
        Cpu::detect().encode(Chunk { search, ..chunk }, &mut blocks).is_ok()
            && blocks == stored.bytes()
    }))
}

/// Runs of neighbours, since a fixed step could meet the same kind of tensor in every layer.
fn sample<T>(tensors: &[T]) -> impl Iterator<Item = &T> {
    tensors.chunks(32).step_by(tensors.len().div_ceil(MOST_TENSORS).max(1)).flatten()
}

/// None if it is empty, or has a value that is not finite.
fn middle_row(matrix: &Matrix) -> Option<Vec<f32>> {
    if matrix.weights() == 0 {
        return None;
    }
    let middle = matrix.rows / 2;
    matrix.read(&Tile { rows: middle..middle + 1, columns: 0..matrix.columns }).ok()
}
