//! Tells from its metadata whether a file has been written to.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;

use super::file_id::{FileId, Stat};

/// A file as it was when it was opened.
pub struct Snapshot {
    pub id: FileId,
    pub metadata: Metadata,
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    extended_attributes: u64,
}

impl Snapshot {
    pub fn take(file: &File, path: &Path) -> io::Result<Self> {
        // Before the timestamps, so that a change between the two cannot look like a write.
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        let extended_attributes = hash_of_extended_attributes(path);
        #[cfg(not(any(target_os = "linux", target_os = "macos")))]
        let _ = path;
        let Stat { id, metadata } = Stat::of(file)?;
        Ok(Self {
            id,
            metadata,
            #[cfg(any(target_os = "linux", target_os = "macos"))]
            extended_attributes,
        })
    }

    /// `now` is the same file's metadata, just read from `path`.
    pub fn has_changed(&self, now: &Metadata, path: &Path) -> bool {
        self.metadata.len() != now.len()
            || self.metadata.modified().ok() != now.modified().ok()
            || self.has_unexplained_ctime(now, path)
    }

    /// A writer can set mtime back, but not ctime. But ctime also moves with the mode, the owner,
    /// the link count and the extended attributes, in which macOS notes a file's last use.
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    fn has_unexplained_ctime(&self, now: &Metadata, path: &Path) -> bool {
        use std::os::unix::fs::MetadataExt;
        let ctime = |file: &Metadata| (file.ctime(), file.ctime_nsec());
        let attributes = |file: &Metadata| (file.mode(), file.uid(), file.gid(), file.nlink());
        ctime(&self.metadata) != ctime(now)
            && attributes(&self.metadata) == attributes(now)
            && self.extended_attributes == hash_of_extended_attributes(path)
    }

    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    fn has_unexplained_ctime(&self, _: &Metadata, _: &Path) -> bool {
        false
    }
}

/// What cannot be read counts as empty.
#[cfg(any(target_os = "linux", target_os = "macos"))]
fn hash_of_extended_attributes(path: &Path) -> u64 {
    /// Linux's limit, both for the list of names and for a value.
    const MOST_BYTES: usize = 64 << 10;
    let mut names = vec![0_u8; MOST_BYTES];
    let mut value = vec![0_u8; MOST_BYTES];
    let names_len = rustix::fs::listxattr(path, &mut names[..]).unwrap_or(0);
    let mut hash = 0;
    for name in names[..names_len].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let value_len = rustix::fs::getxattr(path, name, &mut value[..]).unwrap_or(0);
        hash ^= super::hash_of((name, &value[..value_len]));
    }
    hash
}
