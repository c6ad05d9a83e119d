//! Copies a model's side files into its new checkpoint, and tells of those that stay behind.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::container::checkpoint::json::{self, Json};
use crate::container::checkpoint::safetensors::{self, NewTensor};
use crate::container::checkpoint::weight_files::USUAL_WEIGHTS;
use crate::container::checkpoint::{
    Tensor, WeightFile, check_is_inside, is_config, is_pickle_of_module, local_paths,
};
use crate::container::explain_lfs_pointer;
use crate::engine::{Destination, Encoding, Task, Work};
use crate::error::{Error, Result};
use crate::io::names::portable;
use crate::io::{OutputFile, Source, Span};

/// How many of the files that are left out a warning names.
const MOST_NAMED: usize = 20;

/// `names` are relative to both folders.
pub fn copy(work: &mut Work, names: &[PathBuf], source: &Path, folder: &Path) -> Result<()> {
    for name in names {
        let path = source.join(name);
        check_is_inside(source, &path)?;
        let bytes = Span::whole(Source::open(&path)?);
        if let Some(problem) = explain_lfs_pointer(bytes.bytes()) {
            return Err(Error::input(&path, problem));
        }
        work.inputs.push(path);
        work.sources.push(bytes.source.clone());
        if is_pickle_of_module(&portable(name)) {
            let WeightFile { tensors, .. } = WeightFile::read(&bytes.source, 0)?;
            add_as_safetensors(work, folder.join(name).with_file_name(USUAL_WEIGHTS), tensors);
            continue;
        }
        if let Some(text) = without_local_paths(name, bytes.bytes()) {
            work.files.push(OutputFile::holding(folder.join(name), text.into()));
            continue;
        }
        let destination = Destination { file: work.files.len(), offset: 0 };
        work.files.push(OutputFile::new(folder.join(name), bytes.range.len() as u64, Vec::new()));
        work.tasks.push(Task::copy(name.display().to_string(), bytes, destination));
    }
    Ok(())
}

/// A pickle is not passed on, since whoever loads the new checkpoint might run it.
fn add_as_safetensors(work: &mut Work, path: PathBuf, tensors: Vec<Tensor>) {
    let headers = tensors.iter().map(|tensor| NewTensor {
        name: &tensor.name,
        dtype: tensor.dtype,
        shape: &tensor.shape,
    });
    let placement = safetensors::lay_out(None, &Vec::from_iter(headers));
    for (Tensor { name, data, view, .. }, offset) in tensors.into_iter().zip(placement.offsets) {
        let destination = Destination { file: work.files.len(), offset };
        work.tasks.push(match view {
            Some(view) => {
                let encoding = Encoding::blocks(view.format, None, destination);
                Task::new(name, Arc::unwrap_or_clone(view), encoding)
            }
            None => Task::copy(name, data, destination),
        });
    }
    work.files.push(OutputFile::new(path, placement.len, placement.header));
}

/// Removes local paths from a model card or a config, and returns the new text. None if the file is
/// to be copied unchanged.
fn without_local_paths(name: &Path, bytes: &[u8]) -> Option<String> {
    if name.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("md")) {
        return Some(local_paths::shorten_in_card(str::from_utf8(bytes).ok()?));
    }
    if !is_config(name) {
        return None;
    }
    let text = str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}');
    let mut config: Json = json::parse(text).ok()?;
    local_paths::shorten_in_json(&mut config).then(|| json::to_text(&config))
}

/// Returns a warning that names the files that were not copied. `left_out` is relative to `source`,
/// and may include `output` itself if an earlier run wrote it there.
pub fn warning_of_left_out(left_out: &[PathBuf], source: &Path, output: &Path) -> Option<String> {
    let earlier_output = output.canonicalize().ok();
    let is_output = |name: &&PathBuf| {
        earlier_output.is_some() && source.join(name).canonicalize().ok() == earlier_output
    };
    let others = left_out.iter().filter(|name| !is_output(name));
    let mut names: Vec<_> = others.map(|name| name.display().to_string()).collect();
    if names.is_empty() {
        return None;
    }
    if names.len() > MOST_NAMED {
        let rest = names.split_off(MOST_NAMED);
        names.push(format!("and {} more", rest.len()));
    }
    let names = names.join(", ");
    Some(format!("left out of the new checkpoint: {names}; copy any that the model needs"))
}
