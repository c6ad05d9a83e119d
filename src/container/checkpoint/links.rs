//! Keeps links from bringing other files of the user's into an output. A cloned repository or an
//! archive may hold a link to any path.

use std::path::Path;

use crate::error::{Error, Result};
use crate::io::hub_cache::is_inside_or_blob;

/// Refuses a `path` in `folder` that leads out of it, unless to the Hugging Face cache's blobs.
pub fn check_is_inside(folder: &Path, path: &Path) -> Result<()> {
    // A broken link passes, since reading it gives the better error.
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
