//! Lays out the chosen tensors as one file, or as the shards of a split.

use std::ops::Range;
use std::path::Path;

use crate::container::gguf::{Gguf, Metadata, TensorHeader, lay_out, shard_metadata, shard_path};
use crate::engine::Destination;
use crate::error::terms::SPLIT_MAX_SIZE;
use crate::error::{Error, Result};
use crate::io::{OutputFile, check_takes_several_files};
use crate::recipe::Sharding;
use crate::recipe::gguf::GgufChoice;

#[derive(Default)]
pub struct Placement {
    pub files: Vec<OutputFile>,
    /// Each tensor's index among the choices, with its place in a file. They are in the order of
    /// the files.
    pub destinations: Vec<(usize, Destination)>,
}

/// The bytes of a shard that is being filled.
#[derive(Clone, Copy)]
struct ShardSize {
    header: u64,
    data: u64,
}

/// For a split, `path` is only the start of each shard's name.
pub fn place(
    model: &Gguf,
    metadata: &Metadata,
    choices: &[GgufChoice],
    path: &Path,
    sharding: Sharding,
) -> Result<Placement> {
    let start_of = |shard| choices.partition_point(|choice| choice.tensor.shard < shard);
    let shards = match sharding {
        Sharding::OneFile => Vec::from([Range { start: 0, end: choices.len() }]),
        Sharding::AsInput => {
            (0..model.shards.len()).map(|shard| start_of(shard)..start_of(shard + 1)).collect()
        }
        Sharding::AtMost(limit) => cut(metadata, model.alignment, choices, limit)?,
    };
    let count = shards.len();
    let is_split = sharding == Sharding::AsInput || count > 1;
    if is_split {
        check_takes_several_files(path)?;
    }
    let has_extension = path.extension().is_some_and(|extension| extension == "gguf");
    let stem = if has_extension { path.with_extension("") } else { path.into() };

    let mut placement = Placement::default();
    // The first shard is the one that programs open, so it is the last to be moved into place.
    for (shard, tensors) in shards.into_iter().enumerate().rev() {
        let path = if is_split { shard_path(&stem, shard, count) } else { path.into() };
        let headers: Vec<_> = choices[tensors.clone()].iter().map(header_of).collect();
        let keys = shard_metadata(metadata, shard, count, choices.len());
        let placed = lay_out(&keys, model.alignment, &headers);
        let file = placement.files.len();
        let destinations = placed.offsets.into_iter().map(|offset| Destination { file, offset });
        placement.destinations.extend(tensors.zip(destinations));
        placement.files.push(OutputFile::new(path, placed.len, placed.header));
    }
    Ok(placement)
}

/// Splits the tensors into shards by filling each up to the size limit, its header included.
fn cut(
    metadata: &Metadata,
    alignment: usize,
    choices: &[GgufChoice],
    limit: u64,
) -> Result<Vec<Range<usize>>> {
    let header_bytes = |metadata: &Metadata, headers: &[_]| {
        lay_out(metadata, alignment, headers).header.len() as u64
    };
    let empty_shard = |shard| ShardSize {
        header: header_bytes(&shard_metadata(metadata, shard, 2, 0), &[]),
        data: 0,
    };
    let total = |size: ShardSize| size.header.next_multiple_of(alignment as u64) + size.data;
    let too_small = |what: &str, size| {
        let bytes = total(size);
        Err(Error::Usage(format!("{SPLIT_MAX_SIZE} is {limit} bytes, but {what} needs {bytes}")))
    };
    let later_shard = empty_shard(1);
    let mut size = empty_shard(0);
    if total(size) > limit {
        return too_small("the metadata", size);
    }

    let no_keys = Metadata::default();
    let mut shards = Vec::new();
    let mut first = 0;
    for (index, choice) in choices.iter().enumerate() {
        let entry = header_bytes(&no_keys, &[header_of(choice)]) - header_bytes(&no_keys, &[]);
        let data = choice.bytes().next_multiple_of(alignment as u64);
        let with_tensor =
            |size: ShardSize| ShardSize { header: size.header + entry, data: size.data + data };
        size = with_tensor(size);
        if total(size) > limit {
            shards.push(first..index);
            first = index;
            size = with_tensor(later_shard);
        }
        if total(size) > limit {
            return too_small(&format!("tensor '{}'", choice.tensor.name()), size);
        }
    }
    shards.push(first..choices.len());
    if shards.len() > u16::MAX.into() {
        let count = shards.len();
        let problem =
            format!("{SPLIT_MAX_SIZE} gives {count} shards, and GGUF allows {}", u16::MAX);
        return Err(Error::Usage(problem));
    }
    Ok(shards)
}

fn header_of<'a>(choice: &GgufChoice<'a>) -> TensorHeader<'a> {
    TensorHeader { name: &choice.tensor.raw_name, shape: &choice.tensor.shape, format: choice.to }
}
