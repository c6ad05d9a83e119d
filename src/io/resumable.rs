//! The partial outputs that this process leaves for a later run to go on from.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::FileId;
use crate::error::lock;

/// Whether a run keeps its progress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeping {
    Nothing,
    /// Only until it ends: a run that succeeds leaves no journal.
    Unasked,
    /// The journals stay, so that a finished output is skipped too.
    Asked,
}

static RESUMABLE: Mutex<Vec<(PathBuf, FileId)>> = Mutex::new(Vec::new());

/// The partial outputs of this process's runs that the same job would go on from. Call it after a run
/// has failed, or after [`remove_partial_outputs`](crate::remove_partial_outputs).
pub fn kept_progress() -> Vec<PathBuf> {
    let mut resumable = lock(&RESUMABLE);
    resumable.retain(|(path, id)| id.is_at(path));
    resumable.iter().map(|(path, _)| path.clone()).collect()
}

pub fn note_resumable(partial: &Path) {
    let mut resumable = lock(&RESUMABLE);
    resumable.retain(|(path, id)| path != partial && id.is_at(path));
    if let Ok(id) = FileId::at(partial) {
        resumable.push((partial.into(), id));
    }
}

pub fn forget_resumable(partial: &Path) {
    lock(&RESUMABLE).retain(|(path, _)| path != partial);
}
