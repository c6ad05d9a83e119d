//! How large a mix turns out, which depends on the model. Llama 3 8B is the usual yardstick.

use super::{Recipe, sort_key};
use crate::container::gguf::{GgufTensor, Metadata, Value};
use crate::format::Format;
use crate::io::Span;
use crate::recipe::catalog::FileType;
use crate::recipe::options::GgufOptions;

const BLOCKS: u32 = 32;
const WIDTH: usize = 4096;
const KV_WIDTH: usize = 1024;
const FFN_WIDTH: usize = 14336;
const VOCABULARY: usize = 128_256;

/// The mean over the matrices of Llama 3 8B, with an imatrix if the type needs one.
pub fn bits_per_weight(file_type: FileType) -> Option<f64> {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::string(b"llama"));
    metadata.set("llama.block_count", Value::u32(BLOCKS));
    metadata.set("llama.attention.head_count", Value::u32(32));
    metadata.set("llama.attention.head_count_kv", Value::u32(8));

    let tensors = matrices();
    let has_imatrix = file_type.needs_imatrix();
    let mut recipe = Recipe::new(
        "".as_ref(),
        &metadata,
        &tensors,
        file_type,
        has_imatrix,
        &GgufOptions::default(),
        None,
    )
    .ok()?;
    let bytes: usize =
        tensors.iter().map(|tensor| recipe.decide(tensor).to.bytes_for(tensor.weights())).sum();
    Some(8.0 * bytes as f64 / tensors.iter().map(GgufTensor::weights).sum::<usize>() as f64)
}

/// The names and shapes of Llama 3 8B's matrices, with no data behind them.
fn matrices() -> Vec<GgufTensor> {
    let of_block = [
        ("attn_q", [WIDTH, WIDTH]),
        ("attn_k", [WIDTH, KV_WIDTH]),
        ("attn_v", [WIDTH, KV_WIDTH]),
        ("attn_output", [WIDTH, WIDTH]),
        ("ffn_gate", [WIDTH, FFN_WIDTH]),
        ("ffn_up", [WIDTH, FFN_WIDTH]),
        ("ffn_down", [FFN_WIDTH, WIDTH]),
    ];
    let blocks = (0..BLOCKS)
        .flat_map(|block| of_block.map(|(name, shape)| (format!("blk.{block}.{name}"), shape)));
    let ends = ["token_embd", "output"].map(|name| (name.to_string(), [WIDTH, VOCABULARY]));
    let tensor = |(name, shape): (String, [usize; 2])| {
        let no_data = Span::owned(Vec::new());
        GgufTensor::stored(format!("{name}.weight").into(), shape.into(), Format::BF16, no_data)
    };
    let mut tensors: Vec<_> = blocks.chain(ends).map(tensor).collect();
    tensors.sort_by_cached_key(sort_key);
    tensors
}
