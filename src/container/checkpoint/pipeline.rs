//! The folder of a pipeline of diffusers, which has a subfolder for each component.

use std::path::{Path, PathBuf};

use super::side_files::{SideFiles, has_weight_suffix, names_in};
use super::{Checkpoint, json};
use crate::error::{Error, Result};

pub const PIPELINE_INDEX: &str = "model_index.json";

/// All of a pipeline but its first denoiser.
#[derive(Clone)]
pub struct Pipeline {
    /// Of the first denoiser's folder.
    pub name: String,
    pub later_denoisers: Vec<(String, Checkpoint)>,
    /// Those outside the denoisers.
    pub files: SideFiles,
    /// Of the files that are copied.
    pub bytes: u64,
}

/// The first denoiser, with the pipeline's folder as its path.
pub fn open(root: &Path) -> Result<Checkpoint> {
    let index = json::read(&root.join(PIPELINE_INDEX))?;
    let (mut denoisers, mut files) = (Vec::new(), SideFiles::default());
    for entry in names_in(root)? {
        let (name, path) = (entry.to_string_lossy(), root.join(&entry));
        let is_component = path.is_dir() && index.contains_key(&*name);
        if is_component && (name.starts_with("transformer") || name.starts_with("unet")) {
            denoisers.push((name.into_owned(), Checkpoint::open_model(&path)?));
        } else if is_component {
            add_component(&mut files, root, entry.as_ref())?;
        } else if path.is_dir() || has_weight_suffix(&entry) {
            files.left_out.push(entry.into());
        } else {
            files.copied.push(entry.into());
        }
    }
    if denoisers.is_empty() {
        return Err(Error::input(
            root,
            "it is a pipeline with no transformer or unet; name the folder of a component",
        ));
    }
    let size = |name: &PathBuf| root.join(name).metadata().map_or(0, |it| it.len());
    let ((name, first), bytes) = (denoisers.remove(0), files.copied.iter().map(size).sum());
    let pipeline = Some(Pipeline { name, later_denoisers: denoisers, files, bytes }.into());
    Ok(Checkpoint { path: root.into(), pipeline, ..first })
}

/// Beside safetensors, other files of weights are the same weights again.
fn add_component(files: &mut SideFiles, root: &Path, component: &Path) -> Result<()> {
    let names = names_in(&root.join(component))?;
    let is_safetensors =
        |name: &std::ffi::OsString| name.to_string_lossy().contains(".safetensors");
    let has_safetensors = names.iter().any(is_safetensors);
    for name in &names {
        let (path, is_spare) = (
            component.join(name),
            has_safetensors && has_weight_suffix(name) && !is_safetensors(name),
        );
        if is_spare || root.join(&path).is_dir() { &mut files.left_out } else { &mut files.copied }
            .push(path);
    }
    Ok(())
}
