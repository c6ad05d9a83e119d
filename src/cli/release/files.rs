//! The files in a release's folder.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use requant::{Model, Output};

use crate::failure::Failure;

/// An output's shards, or its folder.
pub fn paths_of(output: &Output) -> Vec<PathBuf> {
    match Model::open(&output.path) {
        Ok(model) if output.path.is_file() => model.paths(),
        _ => vec![output.path.clone()],
    }
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// What a resumable job leaves beside each finished file, and an upload would publish.
pub fn progress_of(path: &Path) -> Vec<PathBuf> {
    let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = inside.chain([path.to_owned()]);
    files.map(|file| file.with_file_name(format!(".{}.resume", file_name(&file)))).collect()
}

/// The model's own name: an output's, without its type and all that follows.
pub fn model_name(output: &Output) -> String {
    let name = file_name(&output.path);
    name.rsplit_once(&format!("-{}", output.type_name)).map_or(&*name, |(start, _)| start).into()
}

/// Only for what this release has written.
pub fn remove(path: &Path) -> Result<(), Failure> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(cause) if cause.kind() != NotFound => {
            Err(Failure::File { action: "remove", path: path.into(), cause })
        }
        _ => Ok(()),
    }
}

/// Copies a file into the folder, unless that has one of its name. Returns its path there.
pub fn copy_into(folder: &Path, file: &Path) -> Result<PathBuf, Failure> {
    let path = folder.join(file.file_name().unwrap_or_default());
    if path.symlink_metadata().is_ok() {
        return Ok(path);
    }
    // A file in the hub's cache may be read-only, which its copy should not be.
    match fs::read(file).and_then(|bytes| fs::write(&path, bytes)) {
        Ok(()) => Ok(path),
        Err(cause) => Err(Failure::File { action: "write", path, cause }),
    }
}

/// The names in the folder that are not `own`, and that `hf upload` would publish all the same.
pub fn strangers(folder: &Path, own: &[PathBuf]) -> Vec<String> {
    let own: Vec<_> = own.iter().map(|path| file_name(path)).collect();
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| file_name(&entry.path())).collect();
    names.retain(|name| {
        !own.contains(name) && ![".git", ".gitattributes", ".cache"].contains(&&**name)
    });
    names.sort();
    names
}
