//! An output folder. It is filled as `.<name>.partial`, and renamed when it is complete.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::manifest::{MANIFEST, Manifest};
use super::moves::Move;
use super::names::{folder_of, hidden_sibling, is_file_manager_clutter};
use super::resumable::note_resumable;
use super::temporary::Temporary;
use super::{FileId, Keeping, OutputFile, disk, target};
use crate::error::{Error, Result};

pub struct StagedFolder {
    /// The path as it was given, with links unresolved.
    named: PathBuf,
    /// With links followed, so that the folder is replaced and not a link to it.
    path: PathBuf,
    partial: Temporary,
    /// What it will hold, relative to it.
    files: Vec<PathBuf>,
    source: Option<u64>,
    /// Dropped last.
    _lock: (Temporary, File),
}

impl StagedFolder {
    /// The folder will hold those `files` whose paths start with `named`.
    pub fn create(named: &Path, files: &[OutputFile], keeping: Keeping) -> io::Result<Self> {
        let path = target::resolve(named)?;
        let [partial, previous, lock] =
            ["partial", "previous", "lock"].map(|suffix| hidden_sibling(&path, suffix));
        let lock = Temporary::file(lock, false)?;
        // A run that was killed during its commit leaves the earlier output as `.<name>.previous`.
        // Put that back, or delete it if the new one got its name.
        let _ = if path.exists() {
            fs::remove_dir_all(previous)
        } else {
            disk::rename(&previous, &path)
        };
        if keeping == Keeping::Nothing || partial.is_symlink() {
            let _ = fs::remove_dir_all(&partial);
        }
        let has_progress = keeping != Keeping::Nothing && partial.exists();
        let partial = Temporary::folder(partial, keeping == Keeping::Asked || has_progress)?;
        target::inherit_access(&path, partial.path());

        let source = files.iter().find_map(|file| file.source);
        let names = files.iter().filter_map(|file| file.path.strip_prefix(named).ok());
        let files = names.map(Into::into).collect();
        let staged = Self { named: named.into(), path, partial, files, source, _lock: lock };
        if keeping == Keeping::Asked && !has_progress && staged.path.exists() {
            files_in(&staged.path)?.iter().try_for_each(|name| staged.carry_over(name))?;
        }
        Ok(staged)
    }

    /// Brings a finished file or its journal from the earlier output into the partial folder.
    fn carry_over(&self, name: &Path) -> io::Result<()> {
        let from = self.path.join(name);
        let to = self.partial.path().join(name);
        to.parent().map(fs::create_dir_all).transpose()?;
        if name.extension().is_some_and(|it| it == "resume") {
            return fs::copy(from, to).map(drop);
        }
        // Where there are no hard links, the file is just written again.
        let _ = fs::hard_link(from, to);
        Ok(())
    }

    /// Where a file of this folder is until the folder is committed.
    pub fn place(&self, file: &Path) -> Option<PathBuf> {
        Some(self.partial.path().join(file.strip_prefix(&self.named).ok()?))
    }

    pub fn discard_progress(&self) {
        self.partial.discard();
    }

    /// From now on, the partial folder outlives a run that ends early.
    pub fn keep_progress(&self) {
        self.keep();
        note_resumable(self.partial.path());
    }

    pub fn keep(&self) {
        self.partial.keep();
    }

    /// Call once its files are renamed. Removes all others, and writes the manifest.
    pub fn complete(&self) -> Result<()> {
        self.write_manifest().map_err(Error::write(&self.named))
    }

    pub fn pending_move(&self) -> Move<'_> {
        Move { named: &self.named, from: self.partial.path(), to: &self.path }
    }

    fn write_manifest(&self) -> io::Result<()> {
        self.partial.check_in_place()?;
        let partial = &self.partial.path().canonicalize()?;
        let mut manifest = Manifest::new(self.source);
        for name in &self.files {
            // Windows and macOS may list a file in another case or Unicode form than it was given.
            let on_disk = partial.join(name).canonicalize()?;
            manifest.add(partial, on_disk.strip_prefix(partial).unwrap_or(name))?;
        }
        for name in files_in(partial)?.iter().filter(|name| !manifest.covers(name)) {
            fs::remove_file(partial.join(name))?;
        }
        // A carried-over manifest is a hard link to the earlier folder's, so do not write into it.
        let _ = fs::remove_file(partial.join(MANIFEST));
        let file = File::create(partial.join(MANIFEST))?;
        serde_json::to_writer_pretty(&file, &manifest)?;
        disk::sync(&file)
    }
}

/// A folder may be replaced if all that it holds is as requant wrote it. `folder` is `named` with its
/// links followed, and `files` will take its place.
pub fn check_replaceable(folder: &Path, named: &Path, files: &[OutputFile]) -> io::Result<()> {
    let refuse = |problem: &str| Err(io::Error::other(problem));
    if !folder.exists() {
        return Ok(());
    } else if !folder.is_dir() {
        return refuse("it exists and is not a folder");
    } else if is_mount_point(folder) || same_file::is_same_file(folder, ".").unwrap_or(false) {
        return refuse(
            "it is the working directory or a mount point, and cannot be replaced; \
             name a folder inside it",
        );
    }
    let manifest = Manifest::of(folder);
    for name in files_in(folder)? {
        let Some(manifest) = manifest.as_ref().filter(|manifest| manifest.covers(&name)) else {
            return refuse(&format!(
                "it holds {}, which requant did not write; name a new or an empty folder",
                name.display()
            ));
        };
        let replacement = files.iter().find(|file| file.path == named.join(&name));
        let replacement = replacement.and_then(|file| file.literals.first());
        if manifest.is_edited(folder, &name, replacement.map(|(_, bytes)| &bytes[..]))? {
            return refuse(&format!(
                "its {} has changed since requant wrote it; move that file away, or name a new folder",
                name.display()
            ));
        }
    }
    Ok(())
}

/// `folder` is canonical. The root of a Windows drive or share has no parent.
fn is_mount_point(folder: &Path) -> bool {
    let device = |path: &Path| FileId::at(path).ok().map(|id| id.device);
    folder.parent().is_none() || device(folder) != device(folder_of(folder))
}

/// The files in a tree, relative to its root, but for those of Finder and Explorer. Links are not
/// followed.
fn files_in(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder))? {
            let entry = entry?;
            let name = entry.file_name();
            if entry.file_type()?.is_dir() {
                folders.push(folder.join(name));
            } else if !is_file_manager_clutter(&name) {
                files.push(folder.join(name));
            }
        }
    }
    Ok(files)
}
