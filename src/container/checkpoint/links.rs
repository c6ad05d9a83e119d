//! Keeps links from bringing other files of the user's into an output. A cloned repository or an
//! archive may hold a link to any path.

use std::path::Path;

use super::{CONFIG, Checkpoint};
use crate::error::{Error, Result};

/// Refuses a `path` in `folder` that leads out of it, unless to the Hugging Face cache's blobs.
pub fn check_is_inside(folder: &Path, path: &Path) -> Result<()> {
    // Reading a broken link gives the cause.
    let Ok(real_path) = path.canonicalize() else { return Ok(()) };
    let real_folder = folder.join(".").canonicalize().map_err(Error::read(folder))?;
    if real_path.starts_with(real_folder) || is_cached_blob(&real_path) {
        return Ok(());
    }
    let problem = format!(
        "it is a link to {}, outside the model's folder; put the file itself there, or remove the link",
        real_path.display()
    );
    Err(Error::input(path, problem))
}

/// A repository has `blobs/<etag>` beside its `snapshots`. Newer caches also have one
/// `blobs/<xx>/<hash>` beside all their repositories.
fn is_cached_blob(real_path: &Path) -> bool {
    let blobs_at = |depth| real_path.ancestors().nth(depth).filter(|path| path.ends_with("blobs"));
    let is_beside_repositories = |blobs: &Path| {
        let mut entries = blobs.with_file_name("").read_dir().into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"models--"))
    };
    blobs_at(1).is_some_and(|blobs| blobs.with_file_name("snapshots").is_dir())
        || blobs_at(2).is_some_and(is_beside_repositories)
}

impl Checkpoint {
    /// Refuses a config, an index or a shard that is a link out of the model's folder. A file that
    /// the user has named may lead anywhere.
    pub fn check_links(&self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let root = if self.pipeline.is_some() { &self.path } else { folder };
        let index = self.index.iter().map(|name| folder.join(name));
        let shards = self.shards.iter().map(|shard| shard.file.path().to_path_buf());
        for path in index.chain(shards).chain([folder.join(CONFIG)]) {
            if path != self.path {
                check_is_inside(root, &path)?;
            }
        }
        for (name, denoiser) in self.pipeline.iter().flat_map(|pipeline| &pipeline.later_denoisers)
        {
            check_is_inside(root, &root.join(name))?;
            denoiser.check_links()?;
        }
        Ok(())
    }
}
