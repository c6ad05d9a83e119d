//! Sorts the files of a checkpoint's folder into those that belong to the model and the rest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::code::model_code;
use super::folder::names_in;
use super::json;
use super::model_files::{
    TEMPLATE_FOLDER, is_config, is_module_folder, is_pickle_of_module, is_side_file,
};
use super::weight_files::USUAL_WEIGHTS;
use crate::error::Result;
use crate::io::names::portable;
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

impl SideFiles {
    /// The only weights that it copies are those of sentence-transformers' modules.
    pub fn of(root: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for name in names_in(root)? {
            add_files(root, name.into(), &mut files);
        }
        let modules = listed_modules(root);
        let mut copied = files.clone();
        copied.retain(|path| is_model_data(root, path, &modules));
        let configs: Vec<_> = copied.iter().filter(|path| is_config(path)).cloned().collect();
        copied.extend(model_code(root, &files, &configs));

        let used_folders: BTreeSet<_> = copied.iter().flat_map(|path| path.iter().next()).collect();
        let mut left_out = BTreeSet::new();
        for path in files.iter().filter(|path| !copied.contains(path)) {
            left_out.insert(match path.iter().next() {
                Some(folder) if folder != path && !used_folders.contains(folder) => {
                    Path::new(folder).join("")
                }
                _ => path.clone(),
            });
        }
        Ok(Self { left_out: left_out.into_iter().collect(), copied })
    }

    /// Takes every other file out of both lists.
    pub fn retain(&mut self, stays: impl Fn(&Path) -> bool) {
        self.copied.retain(|path| stays(path));
        self.left_out.retain(|path| stays(path));
    }
}

/// Whether it is a side file other than code. `modules` are sentence-transformers' folders.
fn is_model_data(root: &Path, path: &Path, modules: &BTreeSet<String>) -> bool {
    let name = portable(path);
    match name.split_once('/') {
        Some((folder, _)) if is_module_folder(folder) && !modules.contains(folder) => false,
        // Older modules have their weights only as a pickle.
        Some((folder, _)) if is_pickle_of_module(&name) => {
            !root.join(folder).join(USUAL_WEIGHTS).exists()
        }
        _ => is_side_file(&name) && !name.ends_with(".py"),
    }
}

/// A folder that is too deep, is an earlier output or cannot be listed counts as one entry.
fn add_files(root: &Path, path: PathBuf, files: &mut Vec<PathBuf>) {
    let place = root.join(&path);
    if !place.is_dir() {
        files.push(path);
        return;
    }
    // Only templates are worth following a link for: any other folder may be a whole data set.
    let is_foreign = place.is_symlink() && !path.as_os_str().eq_ignore_ascii_case(TEMPLATE_FOLDER);
    let is_skipped = is_foreign || path.iter().count() > DEEPEST || place.join(MANIFEST).exists();
    if !is_skipped && let Ok(names) = names_in(&place) {
        for name in names {
            add_files(root, path.join(name), files);
        }
    } else {
        files.push(path.join(""));
    }
}

/// The folders that the `modules.json` of sentence-transformers names.
fn listed_modules(root: &Path) -> BTreeSet<String> {
    let text = read_text(&root.join("modules.json"), 1 << 20).unwrap_or_default();
    let list = json::parse(&text).unwrap_or_default();
    let modules = list.as_array().into_iter().flatten();
    modules.filter_map(|module| Some(module["path"].as_str()?.into())).collect()
}
