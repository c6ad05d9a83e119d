//! Tells from its metadata whether a file has been replaced or written to.

use std::fs::Metadata;
#[cfg(unix)]
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Device and inode on Unix, creation time elsewhere. The system may reuse a removed file's inode,
/// but not while that file is open or mapped.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId(#[cfg(unix)] [u64; 2], #[cfg(not(unix))] Option<std::time::SystemTime>);

impl FileId {
    pub fn of(file: &Metadata) -> Self {
        #[cfg(unix)]
        return Self([file.dev(), file.ino()]);
        #[cfg(not(unix))]
        return Self(file.created().ok());
    }

    pub fn is_at(self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|file| Self::of(&file) == self)
    }
}

/// Whether a file was written to between two `stat` calls.
pub fn has_changed(before: &Metadata, now: &Metadata) -> bool {
    // A writer can set mtime back, but not ctime. But ctime also moves when the mode, the owner or
    // the link count changes, which leaves the bytes alone.
    #[cfg(unix)]
    {
        let ctime = |file: &Metadata| (file.ctime(), file.ctime_nsec());
        let attributes = |file: &Metadata| (file.mode(), file.uid(), file.gid(), file.nlink());
        if ctime(before) != ctime(now) && attributes(before) == attributes(now) {
            return true;
        }
    }
    (before.len(), before.modified().ok()) != (now.len(), now.modified().ok())
}
