//! A checkpoint as the 16-bit GGUF model that llama.cpp's `convert_hf_to_gguf.py` would write.
//!
//! That model exists only as views of the checkpoint's tensors. Whatever can be done with a GGUF
//! file can be done with it, and no file is written in between.

mod general;
mod hyperparameters;
mod tokenizer;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use crate::container::Fault;
use crate::container::checkpoint::{CONFIG, Checkpoint};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, Metadata, Tensor, Value};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::io::{Source, Span};
use crate::model::vocabulary::Vocabulary;
use crate::model::{Family, Module, Pairs, Positions, Role, RopeScaling, Transformer, guess};
use crate::recipe::gguf::sort_key;
use crate::tensor::Matrix;

pub struct Conversion {
    pub model: Gguf,
    /// The files that were read besides the weights.
    pub inputs: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

pub fn convert(checkpoint: &Checkpoint) -> Result<Conversion> {
    let model = import(checkpoint)?;
    let vocabulary = Vocabulary::from_checkpoint(checkpoint, model.embedding.weights.rows)?;
    let (name, mut warnings) = (checkpoint.name(), Vec::new());
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::text(model.family.architecture));
    let tensors = tensors_of(checkpoint, &model);
    let cards = general::add_to(&mut metadata, checkpoint, &tensors, &vocabulary, &mut warnings);
    hyperparameters::add_to(&mut metadata, &model, &mut warnings);
    tokenizer::add_to(&mut metadata, &vocabulary);
    let gguf = Gguf {
        path: checkpoint.path.clone(),
        metadata,
        name,
        shards: checkpoint.shards.iter().map(|shard| shard.file.clone()).collect(),
        alignment: DEFAULT_ALIGNMENT,
        tensors,
    };
    let names = checkpoint.index.iter().map(AsRef::as_ref).chain([OsStr::new(CONFIG)]);
    let described = names.filter_map(|name| Some(checkpoint.folder.as_ref()?.join(name)));
    let inputs = described.chain(vocabulary.files).chain(cards).collect();
    Ok(Conversion { model: gguf, inputs, warnings })
}

/// The tensors alone, which need no tokenizer.
pub fn convert_tensors(checkpoint: &Checkpoint) -> Result<Vec<Tensor>> {
    Ok(tensors_of(checkpoint, &import(checkpoint)?))
}

fn import(checkpoint: &Checkpoint) -> Result<Transformer> {
    guess::check_source(checkpoint, &[]).map_err(|it| Error::input(&checkpoint.path, it))?;
    let refusal = |what| {
        let families = Family::list(|_| true);
        format!("requant cannot convert a model with {what} to GGUF; it converts {families}")
    };
    let model = Transformer::from_checkpoint(checkpoint).and_then(loadable);
    model.map_err(|fault| fault.within(refusal).in_file(&checkpoint.path))
}

/// llama.cpp refuses a file with a tensor that its architecture does not read.
fn loadable(model: Transformer) -> Result<Transformer, Fault> {
    let is_stray = |it: &&Module| it.bias.is_some() && !model.family.biases.contains(&it.role);
    let stray = model.modules().find(is_stray).map(Module::bias_name);
    if let Some(name) = stray {
        return Err(Fault::naming(&name, format!("the tensor '{name}'")));
    }
    match model.hyperparameters.rope.as_ref().map(|rope| &rope.scaling) {
        Some(RopeScaling::PerPair(_)) if !model.family.has_rope_freqs => {
            Err("the RoPE scaling 'llama3'".into())
        }
        _ => Ok(model),
    }
}

/// The format of the matrices: the first of F16 and BF16 that the model has, and F16 for F32.
fn half_format(model: &Transformer) -> Format {
    let mut formats = model.groups().flatten().map(|module| module.weights.format);
    formats.find(|&format| format != Format::F32).unwrap_or(Format::F16)
}

/// In the order of the checkpoint's shards, and within each in llama.cpp's.
fn tensors_of(checkpoint: &Checkpoint, model: &Transformer) -> Vec<Tensor> {
    let (half, mut tensors) = (half_format(model), Vec::new());
    let mut add = |name: String, matrix: Matrix, is_vector: bool| {
        let shape =
            if is_vector { vec![matrix.columns] } else { vec![matrix.columns, matrix.rows] };
        let shard = checkpoint.shards.iter().position(|it| *it.file == *matrix.source());
        tensors.push(Tensor { raw_name: name.into(), shape, matrix, shard: shard.unwrap_or(0) });
    };
    let interleaves = model.family.positions == Positions::Rope { in_gguf: Pairs::Neighbours };
    for module in model.modules() {
        let (name, role) = (module.gguf_name(), module.role);
        let (mut weights, mut bias) = (module.weights.clone(), module.bias.clone());
        if interleaves && matches!(role, Role::Query | Role::Key) {
            let order = interleaved_halves(weights.rows, model.hyperparameters.heads.len);
            bias = bias.map(|bias| bias.transposed().reordered(order.clone()).transposed());
            weights = weights.reordered(order);
        }
        // ggml adds and multiplies element by element only in F32.
        let format = if role.is_norm() || role == Role::Positions { Format::F32 } else { half };
        add(format!("{name}.weight"), weights.cast(format), role.is_norm());
        bias.into_iter().for_each(|bias| add(format!("{name}.bias"), bias.cast(Format::F32), true));
    }
    if let Some(RopeScaling::PerPair(divisors)) =
        model.hyperparameters.rope.as_ref().map(|it| &it.scaling)
    {
        let bytes = Span::whole(Source::owned(&model.path, Format::F32.to_bytes(divisors)));
        let matrix = Matrix::stored(bytes, Format::F32, 1, divisors.len());
        add(RopeScaling::TENSOR.into(), matrix, true);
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
