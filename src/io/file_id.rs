//! What a file's metadata says about whether it is still the same file, with the same bytes.

use std::fs::Metadata;
#[cfg(unix)]
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Tells a file from any other that takes its name. The system may give a removed file's identity
/// to a new one, but not while the old one is open or mapped.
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

/// Whether one file was written to between these two looks at it.
pub fn has_changed(before: &Metadata, now: &Metadata) -> bool {
    // A writer can set mtime back, but not ctime. That also moves when the mode, the owner or the
    // number of links changes, which harms nobody.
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
