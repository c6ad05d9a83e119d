//! Partial files, partial folders and locks. Each is removed when its run ends, even by a signal,
//! unless its path now names another file, which another run may have created.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use super::FileId;
use super::names::folder_of;
use crate::error;

type TrackedPath = (PathBuf, FileId);

/// This process's temporaries that no later run could resume from.
static REMOVABLE: Mutex<BTreeSet<TrackedPath>> = Mutex::new(BTreeSet::new());

pub struct Temporary(TrackedPath);

/// Removes the unfinished files of every run in this process, for a program that is about to exit
/// on a signal. Files that a run can resume from stay. No run starts or commits an output while the
/// returned guard lives, so keep it until the exit.
#[must_use]
pub fn remove_partial_outputs() -> impl Sized {
    let removable = removable();
    removable.iter().for_each(remove);
    removable
}

/// Blocks [`remove_partial_outputs`] while the guard lives, so that no commit is left half done.
pub fn defer_removal() -> impl Sized {
    removable()
}

fn removable() -> MutexGuard<'static, BTreeSet<TrackedPath>> {
    error::lock(&REMOVABLE)
}

fn remove((path, id): &TrackedPath) {
    if id.is_at(path) {
        // The job is already failing, and its own error says more than this one would.
        let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    }
}

impl Temporary {
    /// Opens or creates a file, and locks it against other runs.
    pub fn file(path: PathBuf, is_kept: bool) -> io::Result<(Self, File)> {
        Self::register(path, is_kept, |path| {
            fs::create_dir_all(folder_of(path))?;
            let file = lock(path)?;
            Ok((FileId::of(&file)?, file))
        })
    }

    pub fn folder(path: PathBuf, is_kept: bool) -> io::Result<Self> {
        let create = |path: &Path| {
            fs::create_dir_all(path)?;
            Ok((FileId::at(path)?, ()))
        };
        Self::register(path, is_kept, create).map(|(folder, ())| folder)
    }

    fn register<T>(
        path: PathBuf,
        is_kept: bool,
        create: impl FnOnce(&Path) -> io::Result<(FileId, T)>,
    ) -> io::Result<(Self, T)> {
        let mut removable = removable();
        let (id, created) = create(&path)?;
        removable.extend((!is_kept).then(|| (path.clone(), id)));
        Ok((Self((path, id)), created))
    }

    pub fn path(&self) -> &Path {
        &self.0.0
    }

    /// Marks it for removal, although it was created as resumable.
    pub fn discard(&self) {
        removable().insert(self.0.clone());
    }

    /// Keeps it from being removed.
    pub fn keep(&self) {
        removable().remove(&self.0);
    }

    /// False if it has been renamed, or is marked for removal.
    pub fn will_stay(&self) -> bool {
        self.check_in_place().is_ok() && !removable().contains(&self.0)
    }

    /// Sets the length of its `file`. On FAT and exFAT, macOS gives an empty file a dummy inode
    /// number, so the identity is taken again.
    pub fn set_len(&mut self, file: &File, len: u64) -> io::Result<()> {
        file.set_len(len)?;
        let resized = (self.path().to_owned(), FileId::of(file)?);
        let mut removable = removable();
        if removable.remove(&self.0) {
            removable.insert(resized.clone());
        }
        self.0 = resized;
        Ok(())
    }

    pub fn check_in_place(&self) -> io::Result<()> {
        if self.0.1.is_at(self.path()) { Ok(()) } else { Err(displaced()) }
    }

    pub fn reopen(&self) -> io::Result<File> {
        let opened = File::options().read(true).write(true).open(self.path());
        let file = opened.or_else(|error| self.check_in_place().and(Err(error)))?;
        if FileId::of(&file)? == self.0.1 { Ok(file) } else { Err(displaced()) }
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        // After a commit the path no longer exists, and nothing is removed.
        removable().take(&self.0).iter().for_each(remove);
    }
}

pub fn displaced() -> io::Error {
    io::Error::other("its partial file was removed or changed during the run")
}

fn lock(path: &Path) -> io::Result<File> {
    if path.is_symlink() {
        fs::remove_file(path)?;
    }
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let busy = || io::Error::other("another run is writing it");
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Err(busy()),
        // Some network file systems have no locks, which is no reason to refuse them.
        Ok(()) | Err(TryLockError::Error(_)) => {}
    }
    // The previous holder of the lock may have renamed this file into place since we opened it.
    if FileId::of(&file)?.is_at(path) { Ok(file) } else { Err(busy()) }
}
