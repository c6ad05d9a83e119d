//! Lays out one safetensors file.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use super::tensors::{ShardPart, StoredInShard};
use crate::container::Fault;
use crate::container::checkpoint::json::Json;
use crate::container::checkpoint::{local_paths, safetensors};
use crate::engine::{Destination, Work};
use crate::format::Content;
use crate::io::OutputFile;

/// Refuses a part, such as `x.weight_scale`, that has the name of another of the source's tensors.
pub fn check_names(tensors: &[StoredInShard]) -> Result<(), Fault> {
    let mut seen = HashSet::new();
    let headers = tensors.iter().flat_map(|stored| &stored.parts).map(|part| &part.header);
    let mut names = headers.filter(|header| header.starts_tensor()).map(|header| &*header.name);
    match names.find(|&name| !seen.insert(name)) {
        Some(name) => Err(Fault::naming(name, format!("it already has a tensor '{name}'"))),
        None => Ok(()),
    }
}

/// Adds a file, and gives each part of `tensors` its place in it. A stack has all its members there.
pub fn add(
    work: &mut Work,
    path: PathBuf,
    mut metadata: Option<Json>,
    tensors: &mut [StoredInShard],
) {
    if let Some(metadata) = &mut metadata {
        local_paths::shorten_in_json(metadata);
    }
    let parts = || tensors.iter().flat_map(|stored| &stored.parts);
    let firsts: Vec<_> = parts().map(|part| &part.header).filter(|it| it.starts_tensor()).collect();
    let shapes: Vec<_> = firsts.iter().map(|header| header.tensor_shape()).collect();
    let headers = firsts.iter().zip(&shapes).map(|(header, shape)| safetensors::NewTensor {
        name: &header.name,
        dtype: header.dtype,
        shape,
    });
    let placement = safetensors::lay_out(metadata.as_ref(), &Vec::from_iter(headers));
    let starts: HashMap<_, _> = firsts.iter().map(|it| &it.name).zip(placement.offsets).collect();
    let offset_of = |part: &ShardPart| {
        let index = part.header.member.map_or(0, |member| member.index);
        starts[&part.header.name] + index as u64 * part.bytes()
    };
    let offsets: Vec<_> = parts().map(offset_of).collect();

    let mut file = OutputFile::new(path, placement.len, placement.header);
    for (part, offset) in tensors.iter_mut().flat_map(|stored| &mut stored.parts).zip(offsets) {
        part.destination = Destination { file: work.files.len(), offset };
        if let Content::Bytes(bytes) = &mut part.content {
            file.literals.push((offset, std::mem::take(bytes).into()));
        }
    }
    work.files.push(file);
}
