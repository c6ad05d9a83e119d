//! Recognizes paths in a Hugging Face cache.
//!
//! A repository is the folder `models--<owner>--<name>`. Its `snapshots/<commit>/<file>` are links
//! to its `blobs/<etag>`. Newer caches also have one `blobs/<xx>/<hash>` for all their repositories.

use std::path::Path;

const REPOSITORY_PREFIX: &str = "models--";

/// `owner/name`, if `path` is a snapshot or lies in one.
pub fn repository_of(path: &Path) -> Option<String> {
    let path = std::path::absolute(path).ok()?;
    let mut snapshots = path.ancestors().skip(1).filter(|folder| folder.ends_with("snapshots"));
    snapshots.find_map(|snapshots| {
        let folder = snapshots.parent()?.file_name()?.to_str()?;
        Some(folder.strip_prefix(REPOSITORY_PREFIX)?.replace("--", "/"))
    })
}

/// Whether a file may count as part of the model in `real_folder`: it lies there, or among a cache's
/// blobs. Both paths are canonical.
///
/// A cloned repository or an archive may hold a link to any path, and must not bring other files of
/// the user's into an output.
pub fn is_inside_or_blob(real_folder: &Path, real_path: &Path) -> bool {
    let blobs_at = |depth| real_path.ancestors().nth(depth).filter(|path| path.ends_with("blobs"));
    real_path.starts_with(real_folder)
        || blobs_at(1).is_some_and(|blobs| blobs.with_file_name("snapshots").is_dir())
        || blobs_at(2).is_some_and(is_beside_repositories)
}

fn is_beside_repositories(blobs: &Path) -> bool {
    let Ok(entries) = blobs.with_file_name("").read_dir() else { return false };
    let mut names = entries.flatten().map(|entry| entry.file_name());
    names.any(|name| name.as_encoded_bytes().starts_with(REPOSITORY_PREFIX.as_bytes()))
}
