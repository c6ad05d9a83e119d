//! Lays out the folder of a new checkpoint: shards, index, config and side files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::tensors::StoredInShard;
use super::{shard, side_files};
use crate::container::checkpoint::json::{self, Json};
use crate::container::checkpoint::weight_files::{INDEX_ENDING, USUAL_WEIGHTS};
use crate::container::checkpoint::{CONFIG, Checkpoint, GENERATION_CONFIG, local_paths};
use crate::engine::Work;
use crate::error::Result;
use crate::io::OutputFile;
use crate::layout::{Files, Shards};

struct NewShard {
    name: OsString,
    /// The indices of its tensors.
    tensors: Range<usize>,
}

/// Plans the folder's files, and gives each part of `tensors` its place in them. The caller adds
/// the tasks that fill them.
pub fn lay_out(
    model: &Checkpoint,
    tensors: &mut [StoredInShard],
    files: Files,
    copied: &[PathBuf],
    folder: &Path,
) -> Result<Work> {
    let mut work = Work { folders: vec![folder.into()], ..Work::default() };
    let shards = match &files.shards {
        Shards::AsInSource => shards_of_source(model),
        Shards::One(name) => vec![NewShard { name: name.into(), tensors: 0..tensors.len() }],
        Shards::AtMost(bytes) => shards_of_at_most(*bytes, tensors),
    };
    for NewShard { name, tensors: range } in &shards {
        let of_source = || model.shards[model.tensors.get(range.start)?.shard].metadata.clone();
        let metadata = files.metadata.clone().or_else(of_source);
        shard::add(&mut work, folder.join(name), metadata, &mut tensors[range.clone()]);
    }

    for (name, document) in files.documents {
        add_json(&mut work, folder.join(name), document);
    }
    let index_name = match files.shards {
        Shards::AsInSource => model.new_index.clone(),
        Shards::One(_) => None,
        Shards::AtMost(_) => Some(format!("{USUAL_WEIGHTS}{INDEX_ENDING}").into()),
    };
    if let Some(name) = index_name {
        add_json(&mut work, folder.join(name), index(&shards, tensors));
    }
    if !files.config.is_empty() {
        add_json(&mut work, folder.join(CONFIG), files.config.into());
    }
    if let Some(config) = &model.overlay.generation_config {
        add_json(&mut work, folder.join(GENERATION_CONFIG), config.clone().into());
    }
    for (name, document) in &model.implied_files {
        if model.side_file(name).is_none() {
            add_json(&mut work, folder.join(name), document.clone());
        }
    }
    for file in &mut work.files {
        file.is_private = files.are_private;
    }

    if let Some(source) = &model.folder {
        side_files::copy(&mut work, copied, source, folder)?;
    }
    for file in model.overlay.files()? {
        if !model.overlay.rewrites(&file.name) {
            side_files::copy(&mut work, &[file.name], file.folder, folder)?;
        }
    }
    Ok(work)
}

fn shards_of_source(model: &Checkpoint) -> Vec<NewShard> {
    let mut shards = Vec::new();
    let mut start = 0;
    for sources in model.tensors.chunk_by(|a, b| a.shard == b.shard) {
        let name = model.shards[sources[0].shard].name.clone();
        shards.push(NewShard { name, tensors: start..start + sources.len() });
        start += sources.len();
    }
    shards
}

/// The members of a stack are neighbours in `tensors`, and stay in one file.
fn shards_of_at_most(limit: u64, tensors: &[StoredInShard]) -> Vec<NewShard> {
    let mut ends = Vec::new();
    let mut end = 0;
    let mut used = 0;
    let continues = |_: &_, next: &StoredInShard| !next.parts[0].header.starts_tensor();
    for stack in tensors.chunk_by(continues) {
        let bytes: u64 = stack.iter().map(StoredInShard::bytes).sum();
        if used > 0 && used + bytes > limit {
            ends.push(end);
            used = 0;
        }
        used += bytes;
        end += stack.len();
    }
    ends.push(end);

    let count = ends.len();
    let shard = |index: usize| {
        let name = match count {
            1 => USUAL_WEIGHTS.into(),
            _ => format!("model-{:05}-of-{count:05}.safetensors", index + 1).into(),
        };
        NewShard { name, tensors: index.checked_sub(1).map_or(0, |last| ends[last])..ends[index] }
    };
    (0..count).map(shard).collect()
}

fn index(shards: &[NewShard], tensors: &[StoredInShard]) -> Json {
    let mut weight_map = BTreeMap::new();
    for shard in shards {
        let parts = tensors[shard.tensors.clone()].iter().flat_map(|stored| &stored.parts);
        weight_map.extend(parts.map(|part| (&part.header.name, shard.name.to_string_lossy())));
    }
    let total_size: u64 = tensors.iter().map(StoredInShard::bytes).sum();
    json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map }).into()
}

fn add_json(work: &mut Work, path: PathBuf, mut document: Json) {
    local_paths::shorten_in_json(&mut document);
    work.files.push(OutputFile::holding(path, json::to_text(&document).into()));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::container::checkpoint::Dtype;
    use crate::engine::Destination;
    use crate::export::stored::StoredPart;
    use crate::format::Content;
    use crate::io::Span;
    use crate::layout::{Member, PartHeader};
    use crate::tensor::Matrix;

    fn tensor(name: &str, bytes: usize, expert: Option<usize>) -> StoredInShard {
        let member = expert.map(|index| Member { index, count: 3 });
        let header = PartHeader {
            name: name.into(),
            dtype: Dtype::U8,
            shape: [bytes].into(),
            member,
            measured: None,
        };
        let part =
            StoredPart { header, content: Content::Blank, destination: Destination::default() };
        let matrix = Matrix::of_bytes(Span::owned(Vec::<u8>::new()));
        StoredInShard { name: name.into(), matrix, format: None, parts: vec![part] }
    }

    #[test]
    fn a_shard_ends_before_a_stack_that_does_not_fit_and_never_inside_it() {
        let mut tensors = vec![tensor("embedding", 60, None)];
        tensors.extend((0..3).map(|expert| tensor("experts", 30, Some(expert))));
        tensors.extend([tensor("norm", 10, None), tensor("head", 150, None)]);
        let shards = shards_of_at_most(100, &tensors);
        let ranges = Vec::from_iter(shards.iter().map(|shard| shard.tensors.clone()));
        assert_eq!(ranges, [0..1, 1..5, 5..6]);
        let places = index(&shards, &tensors);
        assert_eq!(places["weight_map"]["experts"], "model-00002-of-00003.safetensors");
        assert_eq!(shards_of_at_most(310, &tensors)[0].name, "model.safetensors");
    }
}
