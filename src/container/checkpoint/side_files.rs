//! The files that a checkpoint needs besides its weights: tokenizer, templates, code and licence.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{CONFIG, Checkpoint};
use crate::error::{Error, Result};

/// Repositories often carry the same weights in several of these forms.
const WEIGHT_SUFFIXES: [&str; 12] = [
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".onnx",
    ".onnx_data",
    ".h5",
    ".msgpack",
    ".ot",
    ".index.json",
];

/// Deep enough for any repository, and an end to a link that leads back up.
const DEEPEST: usize = 4;

impl Checkpoint {
    /// Relative to its folder.
    pub fn side_files(&self) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        self.folder.iter().try_for_each(|root| collect(root, Path::new(""), &mut found))?;
        found.retain(|name| name != Path::new(CONFIG));
        Ok(found)
    }
}

/// What a folder holds that is not hidden.
pub fn names_in(folder: &Path) -> Result<BTreeSet<String>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let names = entries.map_err(Error::read(folder))?.into_iter().map(|entry| entry.file_name());
    Ok(names
        .filter_map(|name| name.into_string().ok())
        .filter(|name| !name.starts_with('.'))
        .collect())
}

fn collect(root: &Path, folder: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    let (names, depth) = (names_in(&root.join(folder))?, folder.iter().count());
    // The modules of sentence-transformers, such as 2_Dense, are part of the model.
    let is_module = folder
        .to_string_lossy()
        .split_once('_')
        .is_some_and(|(first, _)| first.parse::<u8>().is_ok());
    let is_weights =
        |name: &String| !is_module && WEIGHT_SUFFIXES.iter().any(|it| name.ends_with(it));
    if depth > 0 && names.iter().any(is_weights) {
        return Ok(());
    }
    for name in names.iter().filter(|name| !is_weights(name)).map(|name| folder.join(name)) {
        if !root.join(&name).is_dir() {
            found.push(name);
        } else if depth < DEEPEST {
            collect(root, &name, found)?;
        }
    }
    Ok(())
}
