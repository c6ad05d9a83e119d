//! An output folder. It is filled as `.<name>.partial`, and renamed when it is complete.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::names::hidden_sibling;
use super::staging::Move;
use super::temporary::Temporary;
use super::{OutputFile, target};
use crate::error::{Error, Result};

/// Lists the files that requant wrote in a folder. It never deletes any others.
pub const MANIFEST: &str = ".requant.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    /// Bytes of a name that are not UTF-8 become U+FFFD, since JSON cannot hold them.
    files: BTreeSet<PathBuf>,
}

pub struct StagedFolder {
    /// The path as it was given, with links unresolved.
    named: PathBuf,
    /// With links followed, so that the folder is replaced and not a link to it.
    path: PathBuf,
    partial: Temporary,
    manifest: Manifest,
    /// Dropped last.
    _lock: (Temporary, File),
}

impl StagedFolder {
    /// The folder will hold those `files` whose paths start with `named`.
    pub fn create(named: &Path, files: &[OutputFile], resumes: bool) -> io::Result<Self> {
        let path = target::resolve(named)?;
        let [partial, previous, lock] =
            ["partial", "previous", "lock"].map(|it| hidden_sibling(&path, it));
        let lock = Temporary::file(lock, false)?;
        // A run that was killed during its commit leaves the earlier output as `.<name>.previous`.
        // Put that back, or delete it if the new one got its name.
        let _ =
            if path.exists() { fs::remove_dir_all(previous) } else { fs::rename(previous, &path) };
        if !resumes || partial.is_symlink() {
            let _ = fs::remove_dir_all(&partial);
        }
        let has_progress = partial.exists();
        let partial = Temporary::folder(partial, resumes)?;
        target::inherit_access(&path, partial.path());

        let names = files.iter().filter_map(|file| file.path.strip_prefix(named).ok());
        let manifest = Manifest { version: VERSION, files: names.map(in_unicode).collect() };
        let staged = Self { named: named.into(), path, partial, manifest, _lock: lock };
        if resumes && !has_progress && staged.path.exists() {
            files_in(&staged.path)?.iter().try_for_each(|name| staged.carry_over(name))?;
        }
        Ok(staged)
    }

    /// Brings a finished file or its journal from the earlier output into the partial folder.
    fn carry_over(&self, name: &Path) -> io::Result<()> {
        let (from, to) = (self.path.join(name), self.partial.path().join(name));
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

    /// Call once its files are renamed. Writes the manifest, and returns the folder's own rename.
    pub fn finish(&self) -> Result<Move<'_>> {
        self.write_manifest().map_err(Error::write(&self.named))?;
        Ok(Move { named: &self.named, from: self.partial.path(), to: &self.path })
    }

    fn write_manifest(&self) -> io::Result<()> {
        self.partial.check_in_place()?;
        let partial = self.partial.path();
        for name in files_in(partial)?.iter().filter(|name| !self.manifest.covers(name)) {
            fs::remove_file(partial.join(name))?;
        }
        // A carried-over manifest is a hard link to the earlier folder's, so do not write into it.
        let _ = fs::remove_file(partial.join(MANIFEST));
        let manifest = File::create(partial.join(MANIFEST))?;
        serde_json::to_writer_pretty(&manifest, &self.manifest)?;
        manifest.sync_all()
    }
}

impl Manifest {
    fn covers(&self, name: &Path) -> bool {
        let name = in_unicode(name);
        let journal_of =
            name.file_name().and_then(|it| it.to_str()?.strip_prefix('.')?.strip_suffix(".resume"));
        name == Path::new(MANIFEST)
            || self.files.contains(&journal_of.map_or(name.clone(), |it| name.with_file_name(it)))
    }
}

fn in_unicode(name: &Path) -> PathBuf {
    name.to_string_lossy().into_owned().into()
}

/// A folder may be replaced if requant wrote all that it holds.
pub fn check_replaceable(folder: &Path) -> io::Result<()> {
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
    let manifest = File::open(folder.join(MANIFEST)).ok().map(io::BufReader::new);
    let manifest: Option<Manifest> = manifest.and_then(|file| serde_json::from_reader(file).ok());
    match files_in(folder)?.iter().find(|name| !manifest.as_ref().is_some_and(|it| it.covers(name)))
    {
        Some(name) => refuse(&format!(
            "it holds {}, which requant did not write; name a new or an empty folder",
            name.display()
        )),
        None => Ok(()),
    }
}

#[cfg(unix)]
fn is_mount_point(folder: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let [own, parent] =
        [folder, &folder.join("..")].map(|it| it.metadata().ok().map(|it| it.dev()));
    own != parent
}

#[cfg(not(unix))]
fn is_mount_point(_: &Path) -> bool {
    false
}

/// Everything but the folders in a tree, relative to its root. Links are not followed.
fn files_in(root: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut files, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder))? {
            let entry = entry?;
            let list = if entry.file_type()?.is_dir() { &mut folders } else { &mut files };
            list.push(folder.join(entry.file_name()));
        }
    }
    Ok(files)
}
