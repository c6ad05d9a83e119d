//! One repository in the cache that Python's `huggingface_hub` uses too.
//!
//! `blobs/<etag>` holds a file's bytes, `snapshots/<commit>/<name>` links to it, and
//! `refs/<revision>` holds a commit.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use hf_hub::{CacheRepo, Repo, RepoType};

use super::repository::Repository;
use crate::error::{Error, Result};
use crate::io::disk;
use crate::io::names::folder_of;

pub struct Cache {
    layout: CacheRepo,
    revision: String,
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, Repository { id, revision, .. }: &Repository) -> Self {
        let repo = Repo::with_revision(id.clone(), RepoType::Model, revision.clone());
        Self {
            revision: revision.clone(),
            folder: root.join(repo.folder_name()),
            locks: root.join(".locks").join(repo.folder_name()),
            layout: hf_hub::Cache::new(root.into()).repo(repo),
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.layout.pointer_path(commit)
    }

    /// The snapshot that the revision meant when it was last downloaded.
    pub fn last_snapshot(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.folder.join("refs").join(&self.revision));
        let commit = commit.as_deref().map_or(&*self.revision, str::trim);
        Some(self.snapshot(commit)).filter(|snapshot| is_commit(commit) && snapshot.is_dir())
    }

    /// Writes nothing if nothing changes, so that a full cache may be read-only.
    pub fn set_revision(&self, commit: &str) -> Result<()> {
        if self.last_snapshot() == Some(self.snapshot(commit)) {
            return Ok(());
        }
        self.layout.create_ref(commit).map_err(Error::write(&self.folder))
    }

    /// Makes `link`, in a snapshot. If no other snapshot has brought its blob, `fill` completes the
    /// partial file whose path it gets.
    pub fn add(
        &self,
        link: &Path,
        etag: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let blob = self.folder.join("blobs").join(etag);
        for folder in [&*self.locks, folder_of(&blob), folder_of(link)] {
            fs::create_dir_all(folder).map_err(Error::write(folder))?;
        }
        let lock = self.locks.join(format!("{etag}.lock"));
        let lock = File::create(&lock).map_err(Error::write(&lock))?;
        // Some network file systems have no locks.
        let _ = lock.lock();
        if link.exists() {
            return Ok(());
        } else if !blob.exists() {
            let partial = blob.with_added_extension("incomplete");
            fill(&partial)?;
            disk::rename(&partial, &blob).map_err(Error::write(&blob))?;
        }
        // A link whose blob was deleted may be in the way.
        let _ = fs::remove_file(link);
        let depth = folder_of(link).iter().count() - self.folder.iter().count();
        let target = PathBuf::from_iter(vec![".."; depth]).join("blobs").join(etag);
        // Where there are no links, the snapshot holds the file itself.
        symlink(&target, link).or_else(|_| disk::rename(&blob, link)).map_err(Error::write(link))
    }
}

pub fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|it| it.is_ascii_hexdigit())
}

/// `owner/name`, if `path` is a snapshot in a cache or a file in one.
pub fn repository_of(path: &Path) -> Option<String> {
    let path = std::path::absolute(path).ok()?;
    let snapshots = path.ancestors().skip(1).take(2).find(|it| it.ends_with("snapshots"))?;
    let folder = snapshots.parent()?.file_name()?.to_str()?;
    Some(folder.strip_prefix("models--")?.replace("--", "/"))
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}
