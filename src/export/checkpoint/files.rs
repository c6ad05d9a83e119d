//! Lays out the new checkpoint: shards, index, config and side files.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::copy;
use super::layout::Draft;
use super::tensors::Part;
use crate::container::checkpoint::setting::Object;
use crate::container::checkpoint::{
    CONFIG, Checkpoint, GENERATION_CONFIG, json, local_paths, safetensors,
};
use crate::engine::{Destination, Task, Work};
use crate::error::{Error, Result};
use crate::export::checkpoint::tensors::Stored;
use crate::export::stored::Content;
use crate::format::Scaling;
use crate::io::OutputFile;
use crate::method::has_tensor_scale;
use crate::model::anatomy::Fusion;

/// Settles where each part goes. The work lacks only the tasks for the tensors.
pub fn work(
    model: &Checkpoint,
    draft: &mut Draft,
    side_files: &[PathBuf],
    folder: &Path,
) -> Result<Work> {
    let mut work = Work { folders: vec![folder.into()], ..Work::default() };
    let is_private = draft.single_file.is_some();
    let mut places = BTreeMap::new();
    let mut rest = &mut draft.tensors[..];
    for sources in model.tensors.chunk_by(|a, b| is_private || a.shard == b.shard) {
        let shard = &model.shards[sources[0].shard];
        let tensors = rest.split_off_mut(..sources.len()).unwrap_or_default();
        let name = draft.single_file.as_ref().map_or(&*shard.name, OsStr::new);
        let parts: Vec<_> = tensors.iter_mut().flat_map(|stored| &mut stored.parts).collect();
        let headers: Vec<_> = parts
            .iter()
            .map(|part| &part.header)
            .map(|header| (&*header.name, header.dtype, &*header.shape))
            .collect();
        let mut metadata = shard.metadata.clone();
        if let Some(metadata) = &mut metadata {
            local_paths::shorten_in_json(metadata);
        }
        let layout = safetensors::lay_out(metadata.as_ref(), &headers);
        let mut file = OutputFile::new(folder.join(name), layout.len, layout.header);
        for (Part { header, content, destination }, offset) in parts.into_iter().zip(layout.offsets)
        {
            *destination = Destination { file: work.files.len(), offset };
            if let Content::Bytes(bytes) = content {
                file.literals.push((offset, std::mem::take(bytes).into()));
            }
            let tensor = &*header.name;
            if places.insert(tensor, name).is_some() {
                let problem = format!("it already has a tensor '{tensor}'");
                return Err(Error::input(&model.path, problem).in_tensor(tensor));
            }
        }
        work.files.push(OutputFile { is_private, ..file });
    }

    let mut documents: Vec<(OsString, _)> =
        draft.documents.iter().map(|(name, document)| (name.into(), document.clone())).collect();
    if let Some(index) = model.index.as_ref().filter(|_| !is_private) {
        let places: Object = places
            .iter()
            .map(|(&tensor, shard)| (tensor.into(), shard.to_string_lossy().into()))
            .collect();
        let total_size: u64 = draft.tensors.iter().map(Stored::bytes).sum();
        let mut document = json!({ "metadata": { "total_size": total_size } });
        document["weight_map"] = places.into();
        documents.push((index.clone(), document));
    }
    documents
        .extend((!draft.config.is_empty()).then(|| (CONFIG.into(), draft.config.clone().into())));
    if let Some(config) = &model.overlay.generation_config {
        documents.push((GENERATION_CONFIG.into(), config.clone().into()));
    }
    for (name, mut document) in documents {
        local_paths::shorten_in_json(&mut document);
        let file = OutputFile::holding(folder.join(name), json::to_text(&document).into());
        work.files.push(OutputFile { is_private, ..file });
    }
    if let Some(source) = &model.folder {
        copy::side_files(&mut work, side_files, source, folder)?;
    }
    for file in model.overlay.files()? {
        if !model.overlay.rewrites(&file.name) {
            copy::side_files(&mut work, &[file.name], file.folder, folder)?;
        }
    }
    Ok(work)
}

pub fn tasks(tensors: Vec<Stored>) -> Result<impl Iterator<Item = Task>> {
    // A serving engine runs some layers as one, which then need the same global scale.
    let sharers = |stored: &Stored| match stored.name.strip_suffix(".weight") {
        Some(module) if stored.rtn().is_some_and(|it| it.scaling == Scaling::Nvfp4) => {
            Fusion::of(module)
                .map_or((module.to_owned(), None), |(parent, it)| (parent.into(), Some(it)))
        }
        _ => (stored.name.clone(), None),
    };
    let mut absmaxes = HashMap::<_, f32>::new();
    for stored in tensors.iter().filter(|it| it.rtn().is_some_and(has_tensor_scale)) {
        let absmax = absmaxes.entry(sharers(stored)).or_default();
        *absmax = absmax.max(stored.absmax(&stored.matrix)?);
    }
    let tasks = move |stored: Stored| {
        let absmax = absmaxes.get(&sharers(&stored)).copied().unwrap_or_default();
        stored.tasks_within(&stored.matrix, absmax)
    };
    Ok(tensors.into_iter().flat_map(tasks))
}
