//! Models split into shards, which are named `<stem>-00001-of-00003.gguf` and so on.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Gguf, GgufTensor, MAGIC, Metadata, Value};
use crate::container::explain_non_model;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::io::names::strip_suffix;

const NUMBER: &str = "split.no";
const COUNT: &str = "split.count";
const TENSOR_COUNT: &str = "split.tensors.count";
pub const SPLIT_KEYS: [&str; 3] = [NUMBER, COUNT, TENSOR_COUNT];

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
    if let Some(alignment) =
        model.get("general.alignment").filter(|it| shard > 0 && it.to_count() != Some(32))
    {
        metadata.set("general.alignment", alignment.clone());
    }
    if count > 1 {
        metadata.set(NUMBER, Value::u16(shard as u16));
        metadata.set(COUNT, Value::u16(count as u16));
        metadata.set(TENSOR_COUNT, Value::i32(tensor_count as i32));
    }
    metadata
}

impl Gguf {
    /// Reads a model, and the other shards if this is the first of several.
    pub fn read_with_shards(file: Arc<Source>) -> Result<Self> {
        let (path, mut model) = (file.path(), Self::read(file.clone())?);
        let (number, count) = model.place();
        if count <= 1 {
            return Ok(model);
        }
        let misnamed = || {
            format!(
                "it is one of {count} shards, so its name must end in {}",
                shard_path("".as_ref(), number, count).display()
            )
        };
        let stem = stem_of(path, number, count).ok_or_else(|| Error::input(path, misnamed()))?;
        if number != 0 {
            let first = shard_path(&stem, 0, count);
            return Err(Error::input(
                path,
                format!("it is a later shard; name the first, {}", first.display()),
            ));
        }

        model.name = stem.file_name().unwrap_or_default().into();
        for shard in 1..count {
            let part = read_shard(&shard_path(&stem, shard, count), (shard, count))?;
            model
                .tensors
                .extend(part.tensors.into_iter().map(|tensor| GgufTensor { shard, ..tensor }));
            model.shards.extend(part.shards);
        }
        let names: HashSet<_> = model.tensors.iter().map(|tensor| &tensor.raw_name).collect();
        let claimed = model.count(TENSOR_COUNT).unwrap_or(names.len());
        if names.len() != claimed || model.tensors.len() != claimed {
            let problem = format!(
                "its shards should hold {claimed} different tensors and do not; download them again"
            );
            return Err(Error::input(path, problem));
        }
        Ok(model)
    }

    fn count(&self, key: &str) -> Option<usize> {
        self.metadata.get(key).and_then(Value::to_count)
    }

    fn place(&self) -> (usize, usize) {
        let short = |key| self.count(key).unwrap_or(0).min(u16::MAX.into());
        (short(NUMBER), short(COUNT))
    }
}

fn read_shard(path: &Path, place: (usize, usize)) -> Result<Gguf> {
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
    let shard = Gguf::read(file)?;
    if shard.place() == place {
        Ok(shard)
    } else {
        Err(Error::input(path, "its split.no or split.count does not match its name"))
    }
}
