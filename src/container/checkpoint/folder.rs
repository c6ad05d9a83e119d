//! The folder of a model or an adapter: its name, and the names in it.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::weight_files::{MISTRAL_WEIGHTS, PYTORCH_WEIGHTS, USUAL_WEIGHTS};
use crate::error::{Error, Result};
use crate::io::names::{is_file_manager_clutter, strip_suffix};

pub const CONFIG: &str = "config.json";

/// The names in a folder, without the hidden ones that git, Explorer and other tools keep there.
pub fn names_in(folder: &Path) -> Result<BTreeSet<OsString>> {
    let mut names = BTreeSet::new();
    for entry in folder.read_dir().map_err(Error::read(folder))? {
        let name = entry.map_err(Error::read(folder))?.file_name();
        if !name.as_encoded_bytes().starts_with(b".") && !is_file_manager_clutter(&name) {
            names.insert(name);
        }
    }
    Ok(names)
}

/// A broken link counts, so that reading it reports an interrupted download.
pub fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The path in a form that ends in a name, which `.` and `..` do not.
pub fn absolute(path: &Path) -> PathBuf {
    let absolute = match std::path::absolute(path) {
        Ok(path) if path.file_name().is_some() => Ok(path),
        // Only Unix leaves a `..` in place, so Windows never gets here, where it would add `\\?\`.
        _ => path.canonicalize(),
    };
    absolute.unwrap_or_else(|_| path.into())
}

/// The name of a model or an adapter. In the Hugging Face cache, whose folders are named by hashes,
/// it is the repository's.
pub fn name_of(path: &Path) -> OsString {
    let path = absolute(path);
    // At the deepest, the path ends in `models--<owner>--<name>/snapshots/<commit>/<file>`.
    if let Some(name) = path.iter().rev().take(4).find_map(repository_name) {
        return name.into();
    }
    let nameless = [USUAL_WEIGHTS, PYTORCH_WEIGHTS, MISTRAL_WEIGHTS].map(OsStr::new);
    let own = path.iter().rfind(|part| !nameless.contains(part)).unwrap_or_default();
    let extensions = [".safetensors", ".bin", ".pt", ".pth"];
    extensions.iter().find_map(|extension| strip_suffix(own, extension)).unwrap_or(own.into())
}

/// The `<name>` of a cache's folder `models--<owner>--<name>`.
pub fn repository_name(folder: &OsStr) -> Option<&str> {
    folder.to_str()?.strip_prefix("models--")?.rsplit("--").next()
}
