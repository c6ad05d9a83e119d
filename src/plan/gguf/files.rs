//! Lays out the chosen tensors as one file, or as the shards of a split.

use std::path::Path;

use super::choice::Choice;
use crate::container::gguf::{Gguf, Metadata, lay_out, shard_metadata, shard_path};
use crate::engine::{Destination, Work};
use crate::error::{Error, Result};
use crate::io::{OutputFile, check_takes_several_files};
use crate::plan::Options;

/// For a split, `path` is only the start of each shard's name.
pub fn lay_out_files(
    model: &Gguf,
    metadata: &Metadata,
    choices: &[Choice],
    path: &Path,
    options: &Options,
) -> Result<Work> {
    let start_of = |shard| choices.partition_point(|choice| choice.tensor.shard < shard);
    let shards = match (options.keep_split, options.split_max_size) {
        (true, Some(_)) => {
            return Err(Error::Usage(
                "--keep-split and --split-max-size cannot be combined".into(),
            ));
        }
        (true, None) => (0..model.shards.len())
            .map(|shard| &choices[start_of(shard)..start_of(shard + 1)])
            .collect(),
        (false, Some(limit)) => {
            cut(metadata, model.alignment, choices, limit).map_err(Error::Usage)?
        }
        (false, None) => vec![choices],
    };

    let mut work = Work::default();
    let stem = if path.extension().is_some_and(|it| it == "gguf") {
        path.with_extension("")
    } else {
        path.into()
    };
    let (count, is_split) = (shards.len(), options.keep_split || shards.len() > 1);
    if is_split {
        check_takes_several_files(path)?;
    }
    // The first shard is the one that programs open, so it is committed last.
    for (shard, part) in shards.into_iter().enumerate().rev() {
        let path = if is_split { shard_path(&stem, shard, count) } else { path.into() };
        let headers: Vec<_> = part.iter().map(Choice::header).collect();
        let layout = lay_out(
            &shard_metadata(metadata, shard, count, choices.len()),
            model.alignment,
            &headers,
        );
        for (choice, offset) in part.iter().zip(layout.offsets) {
            work.tasks.extend(choice.tasks(Destination { file: work.files.len(), offset }));
        }
        work.files.push(OutputFile::new(path, layout.len, layout.header));
    }
    Ok(work)
}

/// Fills each shard in turn, with its header counted in.
fn cut<'a>(
    metadata: &Metadata,
    alignment: usize,
    choices: &'a [Choice<'a>],
    limit: u64,
) -> Result<Vec<&'a [Choice<'a>]>, String> {
    let header_bytes = |metadata: &Metadata, headers: &[_]| {
        lay_out(metadata, alignment, headers).header.len() as u64
    };
    let [first_start, later_start] =
        [0, 1].map(|shard| header_bytes(&shard_metadata(metadata, shard, 2, 0), &[]));
    let size = |(header, data): (u64, u64)| header.next_multiple_of(alignment as u64) + data;
    let too_small =
        |what: &str, bytes| format!("--split-max-size is {limit} bytes, but {what} needs {bytes}");
    if size((first_start, 0)) > limit {
        return Err(too_small("the metadata", size((first_start, 0))));
    }

    let (no_keys, mut shards, mut first, mut used) =
        (Metadata::default(), Vec::new(), 0, (first_start, 0));
    for (index, choice) in choices.iter().enumerate() {
        let entry = header_bytes(&no_keys, &[choice.header()]) - header_bytes(&no_keys, &[]);
        let data = choice.bytes().next_multiple_of(alignment as u64);
        used = (used.0 + entry, used.1 + data);
        if size(used) > limit {
            shards.push(&choices[first..index]);
            (first, used) = (index, (later_start + entry, data));
        }
        if size(used) > limit {
            return Err(too_small(&format!("tensor '{}'", choice.tensor.name()), size(used)));
        }
    }
    shards.push(&choices[first..]);
    if shards.len() > u16::MAX.into() {
        return Err(format!(
            "--split-max-size gives {} shards, and GGUF allows {}",
            shards.len(),
            u16::MAX
        ));
    }
    Ok(shards)
}
