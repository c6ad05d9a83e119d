//! Sparse files that stand in for weights which have not been downloaded.
//!
//! Such a file has its full length and its header, so every reader of models opens it as it would
//! the real one. [`Source`](super::Source) tells it of each read of a tensor's data.

use crate::error::lock;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

pub trait Hollow: Send + Sync {
    fn path(&self) -> &Path;

    /// Writes a tensor's real bytes into the file, unless there are too many.
    fn fill_if_small(&self, tensor: Range<usize>);

    /// These bytes are about to be read, whether they are real or still zeros.
    fn note_read(&self, range: Range<usize>);
}

/// The files of all live previews. A reader opens a model's file by its path, and looks that up
/// here.
static REGISTERED: Mutex<Vec<Weak<dyn Hollow>>> = Mutex::new(Vec::new());

fn registered() -> MutexGuard<'static, Vec<Weak<dyn Hollow>>> {
    lock(&REGISTERED)
}

/// It stays registered for as long as it lives. Its path must be canonical.
pub fn register(file: Weak<dyn Hollow>) {
    let mut registered = registered();
    registered.retain(|other| other.strong_count() > 0);
    registered.push(file);
}

pub(super) fn at(path: &Path) -> Option<Arc<dyn Hollow>> {
    let files: Vec<_> = registered().iter().filter_map(Weak::upgrade).collect();
    if files.is_empty() {
        return None;
    }
    let path: PathBuf = path.canonicalize().ok()?;
    files.into_iter().find(|file| file.path() == path)
}
