//! Lays out the folder of a new checkpoint: shards, index, config and side files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::tensors::StoredInShard;
use super::{shard, side_files};
use crate::container::checkpoint::json::{self, Json};
use crate::container::checkpoint::{CONFIG, Checkpoint, GENERATION_CONFIG, local_paths};
use crate::engine::Work;
use crate::error::Result;
use crate::io::OutputFile;
use crate::layout::Files;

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
    match (&files.weights, model.tensors.first()) {
        (Some(name), Some(first)) => {
            shard::add(&mut work, folder.join(name), &model.shards[first.shard], tensors);
        }
        _ => add_shards(&mut work, model, tensors, folder),
    }

    for (name, document) in files.documents {
        add_json(&mut work, folder.join(name), document);
    }
    if let Some(name) = model.new_index.as_ref().filter(|_| files.weights.is_none()) {
        add_json(&mut work, folder.join(name), index(model, tensors));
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

/// Adds one shard for each shard of the source.
fn add_shards(work: &mut Work, model: &Checkpoint, tensors: &mut [StoredInShard], folder: &Path) {
    let mut start = 0;
    for sources in model.tensors.chunk_by(|a, b| a.shard == b.shard) {
        let source = &model.shards[sources[0].shard];
        let end = start + sources.len();
        shard::add(work, folder.join(&source.name), source, &mut tensors[start..end]);
        start = end;
    }
}

fn index(model: &Checkpoint, tensors: &[StoredInShard]) -> Json {
    let mut weight_map = BTreeMap::new();
    for (source, stored) in model.tensors.iter().zip(tensors) {
        let shard = model.shards[source.shard].name.to_string_lossy();
        weight_map.extend(stored.parts.iter().map(|part| (&part.header.name, shard.clone())));
    }
    let total_size: u64 = tensors.iter().map(StoredInShard::bytes).sum();
    json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map }).into()
}

fn add_json(work: &mut Work, path: PathBuf, mut document: Json) {
    local_paths::shorten_in_json(&mut document);
    work.files.push(OutputFile::holding(path, json::to_text(&document).into()));
}
