//! Tells one file from another that has taken its name.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;

/// The system may reuse a removed file's number, but not while that file is open or mapped.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId {
    /// On Windows, the volume's serial number.
    pub device: u64,
    /// On Windows, the file index. The creation time would not do: NTFS hands that on to a new
    /// file that takes a removed one's name.
    pub inode: u64,
}

/// What one `stat` call says of a file or a folder.
pub struct Stat {
    pub id: FileId,
    pub metadata: Metadata,
}

impl FileId {
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(Stat::of(file)?.id)
    }

    /// Follows links.
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Stat::at(path)?.id)
    }

    /// Whether `path` names this very file, and not a link to it.
    pub fn is_at(self, path: &Path) -> bool {
        Self::at(path).is_ok_and(|found| found == self) && !path.is_symlink()
    }
}

#[cfg(unix)]
impl Stat {
    pub fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(Self::new)
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        path.metadata().map(Self::new)
    }

    fn new(metadata: Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        Self { id: FileId { device: metadata.dev(), inode: metadata.ino() }, metadata }
    }
}

#[cfg(windows)]
impl Stat {
    pub fn of(file: &File) -> io::Result<Self> {
        let numbers = winapi_util::file::information(file)?;
        let id = FileId { device: numbers.volume_serial_number(), inode: numbers.file_index() };
        Ok(Self { id, metadata: file.metadata()? })
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        use std::os::windows::fs::OpenOptionsExt;
        /// Lets a folder be opened too.
        const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
        // A handle with no access conflicts with no other program's.
        let mut options = File::options();
        Self::of(&options.access_mode(0).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)?)
    }
}
