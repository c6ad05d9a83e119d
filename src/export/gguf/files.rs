//! Lays out the chosen tensors as one file, or as the shards of a split.

use std::path::Path;

use crate::container::gguf::{Gguf, Metadata, TensorHeader, lay_out, shard_metadata, shard_path};
use crate::engine::{Destination, Encoding, Task, Work};
use crate::error::terms::{KEEP_SPLIT, SPLIT_MAX_SIZE};
use crate::error::{Error, Result};
use crate::io::{OutputFile, check_takes_several_files};
use crate::recipe::Options;
use crate::recipe::gguf::GgufChoice;

/// For a split, `path` is only the start of each shard's name.
pub fn lay_out_files(
    model: &Gguf,
    metadata: &Metadata,
    choices: &[GgufChoice],
    path: &Path,
    options: &Options,
) -> Result<Work> {
    let start_of = |shard| choices.partition_point(|choice| choice.tensor.shard < shard);
    let shards = match (options.keep_split, options.split_max_size) {
        (true, Some(_)) => {
            return Err(Error::Usage(format!(
                "{KEEP_SPLIT} and {SPLIT_MAX_SIZE} cannot be combined"
            )));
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
        let headers: Vec<_> = part.iter().map(header).collect();
        let keys = shard_metadata(metadata, shard, count, choices.len());
        let layout = lay_out(&keys, model.alignment, &headers);
        for (choice, offset) in part.iter().zip(layout.offsets) {
            work.tasks.extend(tasks(choice, Destination { file: work.files.len(), offset }));
        }
        work.files.push(OutputFile::new(path, layout.len, layout.header));
    }
    Ok(work)
}

/// Fills each shard in turn, with its header counted in.
fn cut<'a>(
    metadata: &Metadata,
    alignment: usize,
    choices: &'a [GgufChoice<'a>],
    limit: u64,
) -> Result<Vec<&'a [GgufChoice<'a>]>, String> {
    let header_bytes = |metadata: &Metadata, headers: &[_]| {
        lay_out(metadata, alignment, headers).header.len() as u64
    };
    let [first_start, later_start] =
        [0, 1].map(|shard| header_bytes(&shard_metadata(metadata, shard, 2, 0), &[]));
    let size = |(head, data): (u64, u64)| head.next_multiple_of(alignment as u64) + data;
    let too_small =
        |what: &str, bytes| format!("{SPLIT_MAX_SIZE} is {limit} bytes, but {what} needs {bytes}");
    if size((first_start, 0)) > limit {
        return Err(too_small("the metadata", size((first_start, 0))));
    }

    let (no_keys, mut shards, mut first, mut used) =
        (Metadata::default(), Vec::new(), 0, (first_start, 0));
    for (index, choice) in choices.iter().enumerate() {
        let entry = header_bytes(&no_keys, &[header(choice)]) - header_bytes(&no_keys, &[]);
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
            "{SPLIT_MAX_SIZE} gives {} shards, and GGUF allows {}",
            shards.len(),
            u16::MAX
        ));
    }
    Ok(shards)
}

fn header<'a>(choice: &GgufChoice<'a>) -> TensorHeader<'a> {
    TensorHeader { name: &choice.tensor.raw_name, shape: &choice.tensor.shape, format: choice.to }
}

/// One task, or one for each expert if those have their own imatrix entries or their own tensors.
fn tasks(choice: &GgufChoice, destination: Destination) -> Vec<Task> {
    let (tensor, to) = (choice.tensor, choice.to);
    // A float is rounded once, from the source's own values.
    let matrix = if to.is_float() { tensor.matrix.uncast() } else { &tensor.matrix };
    let columns = matrix.columns;
    let is_by_expert = choice.importance().is_some() || matrix.mapped(0..0).is_none();
    let rows = if is_by_expert { tensor.dimension(1) } else { matrix.rows };
    // A cast needs no rows, but with them it can share its reading with other outputs.
    let keeps_rows = (to.is_float() && (32..=1 << 16).contains(&columns))
        || (choice.is_conversion() && to.is_quantized());
    let task = |index: usize| {
        let part = matrix.slice(index * rows..(index + 1) * rows);
        let part = if keeps_rows { part } else { part.recut(matrix.format.geometry().block_len) };
        let importance =
            choice.importance().map(|all| all[index * columns % all.len()..][..columns].into());
        let destination = destination.after(to.bytes_for(index * rows * columns));
        Task::new(tensor.name().into(), part, Encoding::blocks(to, importance, destination))
    };
    (0..tensor.weights().checked_div(rows * columns).unwrap_or(0)).map(task).collect()
}
