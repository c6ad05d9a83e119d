//! The folder of a pipeline of diffusers, which has a subfolder for each component.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::side_files::{SideFiles, names_in};
use super::{Checkpoint, json};
use crate::error::{Error, Result};

pub const PIPELINE_INDEX: &str = "model_index.json";

const WEIGHT_STEMS: [&str; 3] = ["diffusion_pytorch_model", "model", "pytorch_model"];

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
    let mut denoisers = Vec::new();
    let mut files = SideFiles::of(root)?;
    for entry in names_in(root)? {
        let (name, path) = (entry.to_string_lossy(), root.join(&entry));
        if !path.is_dir() || !index.contains_key(&*name) {
            continue;
        }
        for names in [&mut files.copied, &mut files.left_out] {
            names.retain(|name| !name.starts_with(&entry));
        }
        if name.starts_with("transformer") || name.starts_with("unet") {
            denoisers.push((name.into_owned(), Checkpoint::open_model(&path)?));
        } else {
            add_component(&mut files, root, entry.as_ref())?;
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
    let folder = root.join(component);
    let is_safetensors = |name: &OsString| name.to_string_lossy().contains(".safetensors");
    let has_safetensors = names_in(&folder)?.iter().any(is_safetensors);
    let SideFiles { copied, left_out } = SideFiles::of(&folder)?;
    files.copied.extend(copied.iter().map(|name| component.join(name)));
    for name in left_out {
        let text = name.to_string_lossy();
        let is_weights = WEIGHT_STEMS.iter().any(|stem| text.starts_with(stem))
            && text.contains(if has_safetensors { ".safetensors" } else { ".bin" });
        // `model_index.json` may name a module in the component's folder for its class.
        if is_weights || text.ends_with(".py") {
            files.copied.push(component.join(name));
        } else {
            files.left_out.push(component.join(name));
        }
    }
    Ok(())
}
