//! Lays out the chosen tensors as one file, or as the shards of a split.

use std::path::Path;

use super::choice::Choice;
use crate::container::gguf::{Gguf, Metadata, lay_out, shard_metadata, shard_path};
use crate::engine::{Destination, OutputFile, Work};

/// With `keep_split`, `path` is only the start of each shard's name.
pub fn lay_out_files(
    model: &Gguf,
    metadata: &Metadata,
    choices: &[Choice],
    path: &Path,
    keep_split: bool,
) -> Work {
    let mut work = Work::default();
    if !keep_split {
        add_file(&mut work, path, metadata, model.alignment, choices);
        return work;
    }
    let stem = if path.extension().is_some_and(|it| it == "gguf") {
        path.with_extension("")
    } else {
        path.into()
    };
    let count = model.shards.len();
    // The first shard is the one that programs open, so it is committed last.
    for shard in (0..count).rev() {
        let start_of = |shard| choices.partition_point(|choice| choice.tensor.shard < shard);
        let metadata = shard_metadata(metadata, shard, count, choices.len());
        let choices = &choices[start_of(shard)..start_of(shard + 1)];
        add_file(&mut work, &shard_path(&stem, shard, count), &metadata, model.alignment, choices);
    }
    work
}

fn add_file(
    work: &mut Work,
    path: &Path,
    metadata: &Metadata,
    alignment: usize,
    choices: &[Choice],
) {
    let headers: Vec<_> = choices.iter().map(Choice::header).collect();
    let (layout, file) = (lay_out(metadata, alignment, &headers), work.files.len());
    for (choice, offset) in choices.iter().zip(layout.offsets) {
        work.tasks.extend(choice.tasks(Destination { file, offset }));
    }
    work.files.push(OutputFile {
        path: path.into(),
        len: layout.len,
        literals: vec![(0, layout.header)],
    });
}
