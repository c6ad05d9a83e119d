//! One repository in the cache that Python's `huggingface_hub` uses too.
//!
//! `blobs/<etag>` holds a file's bytes, `snapshots/<commit>/<name>` links to it, `refs/<revision>`
//! holds a commit, and `trees/<commit>.json` lists a commit's files.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;
use std::{io, thread};

use super::checksum::{Checksum, Hasher};
use super::listing::Listing;
use super::patience::{BETWEEN_MESSAGES, Cancel, NOTICEABLE, POLLING_INTERVAL};
use super::remote::RemoteFile;
use super::repository::{Repository, is_commit};
use crate::error::{Error, Result, lock};
use crate::io::names::folder_of;
use crate::io::{FileId, disk};

/// Each run hashes a cached file of up to this size again. Of a larger one it checks the size.
const LARGEST_REHASHED: u64 = 16 << 20;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    /// The files that have been found intact.
    intact: Mutex<BTreeSet<PathBuf>>,
}

impl Cache {
    pub fn new(root: &Path, repository: &Repository) -> Self {
        let name = format!("models--{}", repository.id.replace('/', "--"));
        let locks = root.join(".locks").join(&name);
        Self { folder: root.join(name), locks, intact: Mutex::default() }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.folder.join("blobs").join(&file.etag)
    }

    /// A new path for temporary files, where Python's `hf cache` does not look.
    pub fn scratch(&self) -> PathBuf {
        self.locks.join(format!("requant-{:016x}", fastrand::u64(..)))
    }

    /// A cache of the same repository below another root.
    pub fn below(&self, root: &Path) -> Self {
        let folder = root.join(self.folder.file_name().unwrap_or_default());
        Self { folder, locks: self.locks.clone(), intact: Mutex::default() }
    }

    /// What the revision meant when it was last downloaded.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Writes nothing if nothing changes, so that a full cache may be read-only.
    pub fn set_commit_of(&self, revision: &str, commit: &str) -> Result<()> {
        if is_commit(revision) || self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        self.replace(&path, commit.as_bytes()).map_err(Error::write(&path))
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        let read = |is_tree| {
            let mut listing = Listing::parse(&fs::read(self.listing_path(commit, is_tree)).ok()?)?;
            listing.is_tree = is_tree;
            Some(listing)
        };
        read(true).or_else(|| read(false))
    }

    /// The listing serves only later runs, so a cache that cannot be written is no failure.
    pub fn save_listing(&self, commit: &str, listing: &Listing) {
        if let Ok(json) = serde_json::to_vec(listing) {
            let _ = self.replace(&self.listing_path(commit, listing.is_tree), &json);
        }
    }

    /// A listing that lacks sizes or hashes gets a name of its own, or `huggingface_hub` would take
    /// it for a damaged one.
    fn listing_path(&self, commit: &str, is_tree: bool) -> PathBuf {
        let extension = if is_tree { "json" } else { "requant.json" };
        self.folder.join("trees").join(commit).with_extension(extension)
    }

    /// Writes a file atomically, so that no other program sees it half written.
    fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(folder_of(path))?;
        let scratch = self.folder.join(format!("{:016x}.tmp", fastrand::u64(..)));
        let result = fs::write(&scratch, bytes).and_then(|()| disk::rename(&scratch, path));
        if result.is_err() {
            let _ = fs::remove_file(&scratch);
        }
        result
    }

    /// Whether the snapshot has the file, and has it intact.
    pub fn has(&self, commit: &str, file: &RemoteFile) -> bool {
        self.is_intact(&self.snapshot(commit).join(&file.name), file)
    }

    /// The file in the snapshot, or else the blob that another commit has brought.
    pub fn copy_of(&self, commit: &str, file: &RemoteFile) -> Option<PathBuf> {
        let places = [self.snapshot(commit).join(&file.name), self.blob(file)];
        places.into_iter().find(|path| self.is_intact(path, file))
    }

    pub fn is_intact(&self, path: &Path, file: &RemoteFile) -> bool {
        if !path.metadata().is_ok_and(|found| found.is_file() && found.len() == file.len) {
            return false;
        } else if file.len > LARGEST_REHASHED
            || file.checksum == Checksum::Unknown
            || lock(&self.intact).contains(path)
        {
            return true;
        }
        let Ok(bytes) = fs::read(path) else { return false };
        let mut hasher = Hasher::new(file.checksum, file.len);
        hasher.update(&bytes);
        let is_intact = hasher.matches(&file.etag);
        if is_intact {
            lock(&self.intact).insert(path.into());
        }
        is_intact
    }

    /// Takes the lock that Python takes for a blob. `on_wait` is called now and then while another
    /// program has it.
    pub fn lock_blob(&self, file: &RemoteFile, cancel: Cancel, on_wait: &dyn Fn()) -> Result<File> {
        let path = self.locks.join(format!("{}.lock", file.etag));
        let lock_file = open_lock(&path).map_err(Error::write(&path))?;
        let mut next_message = Instant::now() + NOTICEABLE;
        // Any other error means a network file system that has no locks.
        while let Err(TryLockError::WouldBlock) = lock_file.try_lock() {
            cancel()?;
            if Instant::now() >= next_message {
                on_wait();
                next_message += BETWEEN_MESSAGES;
            }
            thread::sleep(POLLING_INTERVAL);
        }
        Ok(lock_file)
    }

    /// Puts a file whose blob is whole into the snapshot.
    pub fn link(&self, commit: &str, file: &RemoteFile) -> Result<()> {
        let link = self.snapshot(commit).join(&file.name);
        fs::create_dir_all(folder_of(&link)).map_err(Error::write(&link))?;
        // A link whose blob was deleted may be in the way.
        let _ = fs::remove_file(&link);
        let depth = folder_of(&link).iter().count() - self.folder.iter().count();
        let target = PathBuf::from_iter(vec![".."; depth]).join("blobs").join(&file.etag);
        // On a file system without symlinks, the snapshot holds the file itself.
        let result = symlink(&target, &link).or_else(|_| disk::rename(&self.blob(file), &link));
        result.map_err(Error::write(&link))
    }

    /// None if its file system does not say.
    pub fn free_bytes(&self) -> Option<u64> {
        let disk = fs4::statvfs(nearest_existing(&self.folder)?).ok()?;
        (disk.total_space() > 0).then(|| disk.available_space())
    }

    /// Whether a new file or folder at `path` would take room on the same disk.
    pub fn shares_disk_with(&self, path: &Path) -> bool {
        let device = |path: &Path| {
            let path = std::path::absolute(path).ok()?;
            let existing =
                nearest_existing(&path).filter(|found| found.is_file() || found.is_dir());
            Some(FileId::at(existing?).ok()?.device)
        };
        device(path).is_some_and(|own| Some(own) == device(&self.folder))
    }
}

fn nearest_existing(path: &Path) -> Option<&Path> {
    path.ancestors().find(|ancestor| ancestor.exists())
}

fn open_lock(path: &Path) -> io::Result<File> {
    fs::create_dir_all(folder_of(path))?;
    // Another user's lock can be taken without the right to write it.
    let file = File::create(path).or_else(|error| File::open(path).map_err(|_| error))?;
    // `huggingface_hub` sets this mode whatever the umask, so that a group can share the cache.
    #[cfg(unix)]
    let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664));
    Ok(file)
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}
