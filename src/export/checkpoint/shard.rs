//! Lays out one safetensors file.

use std::collections::HashSet;
use std::path::PathBuf;

use super::tensors::StoredInShard;
use crate::container::Fault;
use crate::container::checkpoint::{Shard, local_paths, safetensors};
use crate::engine::{Destination, Work};
use crate::format::Content;
use crate::io::OutputFile;

/// Refuses a part, such as `x.weight_scale`, that has the name of another of the source's tensors.
pub fn check_names(tensors: &[StoredInShard]) -> Result<(), Fault> {
    let mut seen = HashSet::new();
    let mut names = tensors.iter().flat_map(|stored| &stored.parts).map(|part| &*part.header.name);
    match names.find(|&name| !seen.insert(name)) {
        Some(name) => Err(Fault::naming(name, format!("it already has a tensor '{name}'"))),
        None => Ok(()),
    }
}

/// Adds a file with the metadata of `source`, and gives each part of `tensors` its place in it.
pub fn add(work: &mut Work, path: PathBuf, source: &Shard, tensors: &mut [StoredInShard]) {
    let mut metadata = source.metadata.clone();
    if let Some(metadata) = &mut metadata {
        local_paths::shorten_in_json(metadata);
    }
    let parts: Vec<_> = tensors.iter_mut().flat_map(|stored| &mut stored.parts).collect();
    let headers = parts.iter().map(|part| safetensors::NewTensor {
        name: &part.header.name,
        dtype: part.header.dtype,
        shape: &part.header.shape,
    });
    let placement = safetensors::lay_out(metadata.as_ref(), &Vec::from_iter(headers));

    let mut file = OutputFile::new(path, placement.len, placement.header);
    for (part, offset) in parts.into_iter().zip(placement.offsets) {
        part.destination = Destination { file: work.files.len(), offset };
        if let Content::Bytes(bytes) = &mut part.content {
            file.literals.push((offset, std::mem::take(bytes).into()));
        }
    }
    work.files.push(file);
}
