//! Sorts the files of a checkpoint's folder into those that belong to the model and the rest.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::code::model_code;
use super::model_files::{is_module_folder, is_side_file};
use super::{CONFIG, Checkpoint, json};
use crate::error::{Error, Result};
use crate::io::names::{is_file_manager_clutter, portable};
use crate::io::{MANIFEST, read_text};

/// Deep enough for any package of code, and stops the walk in a cycle of links.
const DEEPEST: usize = 3;

/// Paths relative to the checkpoint's folder.
#[derive(Clone, Default)]
pub struct SideFiles {
    pub copied: Vec<PathBuf>,
    /// A folder of which nothing is copied stands for all that is in it.
    pub left_out: Vec<PathBuf>,
}

impl Checkpoint {
    pub fn side_files(&self) -> Result<SideFiles> {
        let Some(root) = &self.folder else { return Ok(SideFiles::default()) };
        let mut found = SideFiles::of(root)?;
        self.overlay.remove_from(&mut found, root);
        let shards = self.shards.iter().filter_map(|shard| shard.file.path().file_name());
        let index = self.index.iter().map(|name| name.as_ref());
        let rewritten: BTreeSet<_> = shards.chain(index).chain([CONFIG.as_ref()]).collect();
        for names in [&mut found.copied, &mut found.left_out] {
            names.retain(|name| !rewritten.contains(name.as_os_str()));
        }
        Ok(found)
    }
}

impl SideFiles {
    /// It takes no weights but those of the modules of sentence-transformers.
    pub fn of(root: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for name in names_in(root)? {
            add_files(root, name.into(), &mut files);
        }
        let modules = listed_modules(root);
        let belongs = |path: &&PathBuf| {
            let name = portable(path);
            match name.split_once('/') {
                Some((folder, _)) if is_module_folder(folder) && !modules.contains(folder) => false,
                // Older modules have their weights only as a pickle.
                Some((folder, "pytorch_model.bin")) if modules.contains(folder) => {
                    !root.join(folder).join("model.safetensors").exists()
                }
                _ => is_side_file(&name) && !name.ends_with(".py"),
            }
        };
        let mut copied: Vec<_> = files.iter().filter(belongs).cloned().collect();
        let configs: Vec<_> = copied.iter().filter(|path| is_config(path)).cloned().collect();
        copied.extend(model_code(root, &files, &configs));

        let used_folders: BTreeSet<_> = copied.iter().flat_map(|path| path.iter().next()).collect();
        let mut left_out = BTreeSet::new();
        for path in files.iter().filter(|path| !copied.contains(path)) {
            match path.iter().next() {
                Some(folder) if folder != path && !used_folders.contains(folder) => {
                    left_out.insert(Path::new(folder).join(""))
                }
                _ => left_out.insert(path.clone()),
            };
        }
        Ok(Self { left_out: left_out.into_iter().collect(), copied })
    }
}

/// Whether it is a JSON file of settings, as opposed to a vocabulary.
pub fn is_config(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    ["config.json", "config_sentence_transformers.json", "model_index.json", "modules.json"]
        .iter()
        .any(|end| name.ends_with(end))
}

/// The names in a folder, without the hidden ones that git, Explorer and other tools keep there.
pub fn names_in(folder: &Path) -> Result<BTreeSet<OsString>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let names = entries.map_err(Error::read(folder))?.into_iter().map(|entry| entry.file_name());
    let is_hidden =
        |name: &OsStr| name.as_encoded_bytes().starts_with(b".") || is_file_manager_clutter(name);
    Ok(names.filter(|name| !is_hidden(name)).collect())
}

/// A folder that is too deep, is an earlier output or cannot be listed counts as one entry.
fn add_files(root: &Path, path: PathBuf, files: &mut Vec<PathBuf>) {
    let place = root.join(&path);
    if !place.is_dir() {
        return files.push(path);
    }
    // Only templates are worth following a link for: any other folder may be a whole data set.
    let is_foreign = place.is_symlink() && !is_side_file(&format!("{}/a.jinja", portable(&path)));
    let is_skipped = is_foreign || path.iter().count() > DEEPEST || place.join(MANIFEST).exists();
    match if is_skipped { None } else { names_in(&place).ok() } {
        Some(names) => names.into_iter().for_each(|name| add_files(root, path.join(name), files)),
        None => files.push(path.join("")),
    }
}

/// The folders that the `modules.json` of sentence-transformers names.
fn listed_modules(root: &Path) -> BTreeSet<String> {
    let text = read_text(&root.join("modules.json"), 1 << 20).unwrap_or_default();
    let modules: Vec<Value> = json::parse(&text).unwrap_or_default();
    modules.iter().filter_map(|module| Some(module["path"].as_str()?.into())).collect()
}
