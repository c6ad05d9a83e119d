//! Models split into shards, which are named `<stem>-00001-of-00003.gguf` and so on.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::read::read_file;
use super::{
    Gguf, GgufTensor, MAGIC, Metadata, SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSOR_COUNT, Value,
};
use crate::container::explain_non_model;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::io::names::strip_suffix;

/// As llama.cpp's `llama_split_path`: `shard` counts from zero, and the name from one.
pub fn shard_path(stem: &Path, shard: usize, count: usize) -> PathBuf {
    let mut path = stem.as_os_str().to_owned();
    path.push(format!("-{:05}-of-{count:05}.gguf", shard + 1));
    path.into()
}

fn stem_of(path: &Path, shard: usize, count: usize) -> Option<PathBuf> {
    let suffix = shard_path("".as_ref(), shard, count);
    strip_suffix(path.as_os_str(), suffix.to_str()?).map(Into::into)
}

/// Only the first shard has the model's keys, but each needs `general.alignment` unless it is 32.
pub fn shard_metadata(
    model: &Metadata,
    shard: usize,
    count: usize,
    tensor_count: usize,
) -> Metadata {
    let mut metadata = if shard == 0 { model.clone() } else { Metadata::default() };
    if shard > 0
        && let Some(alignment) = model.get("general.alignment")
        && alignment.to_count() != Some(32)
    {
        metadata.set("general.alignment", alignment.clone());
    }
    if count > 1 {
        metadata.set(SPLIT_NUMBER, Value::u16(shard as u16));
        metadata.set(SPLIT_COUNT, Value::u16(count as u16));
        metadata.set(SPLIT_TENSOR_COUNT, Value::i32(tensor_count as i32));
    }
    metadata
}

/// Reads a model, and the other shards if this is the first of several.
pub fn read_with_shards(file: Arc<Source>) -> Result<Gguf> {
    let path = file.path();
    let mut model = read_file(file.clone())?;
    let ShardPosition { number, count } = ShardPosition::of(&model);
    if count <= 1 {
        return Ok(model);
    }
    let Some(stem) = stem_of(path, number, count) else {
        let ending = shard_path("".as_ref(), number, count);
        let problem =
            format!("it is one of {count} shards, so its name must end in {}", ending.display());
        return Err(Error::input(path, problem));
    };
    if number != 0 {
        let first = shard_path(&stem, 0, count);
        let problem = format!("it is a later shard; name the first, {}", first.display());
        return Err(Error::input(path, problem));
    }

    model.name = stem.file_name().unwrap_or_default().into();
    for shard in 1..count {
        let part =
            read_shard(&shard_path(&stem, shard, count), ShardPosition { number: shard, count })?;
        append(&mut model, part);
    }
    let names: HashSet<_> = model.tensors.iter().map(|tensor| &tensor.raw_name).collect();
    let claimed = count_at(&model, SPLIT_TENSOR_COUNT).unwrap_or(names.len());
    if names.len() != claimed || model.tensors.len() != claimed {
        let problem = format!(
            "its shards should hold {claimed} different tensors and do not; download them again"
        );
        return Err(Error::input(path, problem));
    }
    Ok(model)
}

/// Reads the model at `path` from its shards, in order, whatever their names. There is at least one.
pub fn read_shards(path: &Path, shards: Vec<Arc<Source>>) -> Result<Gguf> {
    let mut model = read_file(shards[0].clone())?;
    model.path = path.into();
    for file in shards.into_iter().skip(1) {
        append(&mut model, read_file(file)?);
    }
    Ok(model)
}

fn append(model: &mut Gguf, next: Gguf) {
    let shard = model.shards.len();
    model.tensors.extend(next.tensors.into_iter().map(|tensor| GgufTensor { shard, ..tensor }));
    model.shards.extend(next.shards);
}

/// Which of a model's shards a file is.
#[derive(PartialEq)]
struct ShardPosition {
    /// From zero.
    number: usize,
    count: usize,
}

impl ShardPosition {
    fn of(file: &Gguf) -> Self {
        let read_u16 = |key| count_at(file, key).unwrap_or(0).min(u16::MAX.into());
        Self { number: read_u16(SPLIT_NUMBER), count: read_u16(SPLIT_COUNT) }
    }
}

fn count_at(file: &Gguf, key: &str) -> Option<usize> {
    file.metadata.get(key).and_then(Value::to_count)
}

fn read_shard(path: &Path, position: ShardPosition) -> Result<Gguf> {
    if !path.exists() {
        return Err(Error::input(
            path,
            "this shard of the model is missing; put it beside the first",
        ));
    }
    let file = Arc::new(Source::open(path)?);
    if !file.starts_with(MAGIC) {
        return Err(Error::input(
            path,
            explain_non_model(&file).unwrap_or("it is not a GGUF file"),
        ));
    }
    let shard = read_file(file)?;
    if ShardPosition::of(&shard) == position {
        Ok(shard)
    } else {
        Err(Error::input(path, "its split.no or split.count does not match its name"))
    }
}
