//! Keeps links from bringing other files of the user's into an output. A cloned repository or an
//! archive may hold a link to any path.

use std::path::Path;

use super::{CONFIG, Checkpoint};
use crate::error::{Error, Result};
use crate::io::hub_cache::is_inside_or_blob;

/// Refuses a `path` in `folder` that leads out of it, unless to the Hugging Face cache's blobs.
pub fn check_is_inside(folder: &Path, path: &Path) -> Result<()> {
    // Reading a broken link gives the cause.
    let Ok(real_path) = path.canonicalize() else { return Ok(()) };
    let real_folder = folder.join(".").canonicalize().map_err(Error::read(folder))?;
    if is_inside_or_blob(&real_folder, &real_path) {
        return Ok(());
    }
    let problem = format!(
        "it is a link to {}, outside the model's folder; put the file itself there, or remove the link",
        real_path.display()
    );
    Err(Error::input(path, problem))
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
