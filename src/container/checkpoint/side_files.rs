//! The files that a checkpoint needs besides its weights: tokenizer, templates, code and licence.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::{CONFIG, Checkpoint};
use crate::error::{Error, Result};
use crate::io::MANIFEST;
use crate::io::names::is_file_manager_clutter;

/// Repositories often carry the same weights in several of these forms.
const WEIGHT_SUFFIXES: [&str; 14] = [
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
    ".index.fp16.json",
    ".index.bf16.json",
];

/// Deep enough for any repository, and stops the walk in a cycle of links.
const DEEPEST: usize = 4;

/// Paths relative to the checkpoint's folder.
#[derive(Clone, Default)]
pub struct SideFiles {
    pub copied: Vec<PathBuf>,
    /// Other weight files, folders that hold weights or an earlier output, and folders too deep.
    pub left_out: Vec<PathBuf>,
}

impl Checkpoint {
    pub fn side_files(&self) -> Result<SideFiles> {
        let mut found = SideFiles::default();
        if let Some(root) = &self.folder {
            found.collect(root, Path::new(""))?;
            self.overlay.remove_from(&mut found, root);
        }
        let shards = self.shards.iter().filter_map(|shard| shard.file.path().file_name());
        let index = self.index.iter().map(|name| name.as_ref());
        let rewritten: BTreeSet<_> = shards.chain(index).chain([CONFIG.as_ref()]).collect();
        for names in [&mut found.copied, &mut found.left_out] {
            names.retain(|name| !rewritten.contains(name.as_os_str()));
        }
        Ok(found)
    }
}

/// The names in a folder, without the hidden ones that git, Explorer and other tools keep there.
pub fn names_in(folder: &Path) -> Result<BTreeSet<OsString>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let names = entries.map_err(Error::read(folder))?.into_iter().map(|entry| entry.file_name());
    let is_hidden = |name: &OsString| {
        name.as_encoded_bytes().starts_with(b".") || is_file_manager_clutter(name)
    };
    Ok(names.filter(|name| !is_hidden(name)).collect())
}

pub fn has_weight_suffix(name: &OsStr) -> bool {
    WEIGHT_SUFFIXES.iter().any(|suffix| name.as_encoded_bytes().ends_with(suffix.as_bytes()))
}

impl SideFiles {
    fn collect(&mut self, root: &Path, folder: &Path) -> Result<()> {
        let (names, depth) = (names_in(&root.join(folder))?, folder.iter().count());
        // The modules of sentence-transformers, such as 2_Dense, are part of the model.
        let is_module = folder
            .to_string_lossy()
            .split_once('_')
            .is_some_and(|(first, _)| first.parse::<u8>().is_ok());
        let is_weights = |name: &OsString| !is_module && has_weight_suffix(name);
        let is_an_output = root.join(folder).join(MANIFEST).exists();
        if depth > DEEPEST || (depth > 0 && (is_an_output || names.iter().any(is_weights))) {
            self.left_out.push(folder.join(""));
            return Ok(());
        }
        for name in &names {
            let path = folder.join(name);
            if is_weights(name) {
                self.left_out.push(path);
            } else if root.join(&path).is_dir() {
                self.collect(root, &path)?;
            } else {
                self.copied.push(path);
            }
        }
        Ok(())
    }
}
