//! An output that is a folder. It is filled beside its path, and takes that path when it is whole.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::staged::{hidden_sibling, lock};
use super::work::Work;
use crate::error::{Error, Result};

/// Lists what requant wrote in a folder, which is all that it will ever remove from one.
const MANIFEST: &str = ".requant.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    files: BTreeSet<PathBuf>,
}

pub struct StagedFolder {
    /// As the plan has it.
    named: PathBuf,
    /// With links followed, so that the folder is replaced and not a link to it.
    path: PathBuf,
    partial: PathBuf,
    manifest: Manifest,
    keeps_progress: bool,
    _lock: File,
}

impl StagedFolder {
    pub fn create(named: &Path, work: &Work) -> Result<Self> {
        Self::open(named, work).map_err(Error::write(named))
    }

    fn open(named: &Path, work: &Work) -> io::Result<Self> {
        let path = named.canonicalize().or_else(|_| std::path::absolute(named))?;
        let is_inside =
            |input: &&PathBuf| input.canonicalize().is_ok_and(|it| it.starts_with(&path));
        if let Some(input) = work.inputs.iter().find(is_inside) {
            return Err(io::Error::other(format!(
                "it holds the input {}; choose another name",
                input.display()
            )));
        }
        if is_in_place(&path) {
            return Err(io::Error::other(
                "it is the working directory or a mount point, and cannot be replaced; name a folder inside it",
            ));
        }
        let earlier = own_files(&path)?;
        path.parent().map(fs::create_dir_all).transpose()?;
        let files = work.files.iter().filter_map(|file| file.path.strip_prefix(named).ok());
        let staged = Self {
            _lock: lock(&hidden_sibling(&path, "lock"))?,
            named: named.into(),
            partial: hidden_sibling(&path, "partial"),
            manifest: Manifest { version: VERSION, files: files.map(Into::into).collect() },
            keeps_progress: work.resume,
            path,
        };
        if !work.resume || staged.partial.is_symlink() {
            // There is usually none.
            let _ = fs::remove_dir_all(&staged.partial);
        }
        if work.resume && !staged.partial.exists() {
            earlier.iter().try_for_each(|name| staged.carry_over(name))?;
        }
        fs::create_dir_all(&staged.partial)?;
        Ok(staged)
    }

    /// Lets a finished file, and the journal that vouches for it, count for this run.
    fn carry_over(&self, name: &Path) -> io::Result<()> {
        let (from, to) = (self.path.join(name), self.partial.join(name));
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
        Some(self.partial.join(file.strip_prefix(&self.named).ok()?))
    }

    pub fn commit(&mut self) -> Result<()> {
        self.replace().map_err(Error::write(&self.named))
    }

    fn replace(&mut self) -> io::Result<()> {
        for name in files_in(&self.partial)? {
            if !self.manifest.covers(&name) {
                fs::remove_file(self.partial.join(name))?;
            }
        }
        // An earlier manifest here is a link to the one that the earlier folder still needs.
        let _ = fs::remove_file(self.partial.join(MANIFEST));
        let manifest = File::create(self.partial.join(MANIFEST))?;
        serde_json::to_writer_pretty(&manifest, &self.manifest)?;
        manifest.sync_all()?;

        // Something may have been put there during the run.
        own_files(&self.path)?;
        let previous = hidden_sibling(&self.path, "previous");
        let _ = fs::remove_dir_all(&previous);
        if self.path.exists() {
            fs::rename(&self.path, &previous)?;
        }
        fs::rename(&self.partial, &self.path)
            .inspect_err(|_| _ = fs::rename(&previous, &self.path))?;
        let _ = fs::remove_dir_all(previous);
        Ok(())
    }
}

impl Drop for StagedFolder {
    fn drop(&mut self) {
        // After a commit there is nothing here, and after a failure its own error says more.
        if !self.keeps_progress {
            let _ = fs::remove_dir_all(&self.partial);
        }
        let _ = fs::remove_file(hidden_sibling(&self.path, "lock"));
    }
}

impl Manifest {
    fn covers(&self, name: &Path) -> bool {
        let journal_of =
            name.file_name().and_then(|it| it.to_str()?.strip_prefix('.')?.strip_suffix(".resume"));
        name == Path::new(MANIFEST)
            || self.files.contains(&journal_of.map_or(name.into(), |it| name.with_file_name(it)))
    }
}

fn is_in_place(folder: &Path) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let [own, parent] =
            [folder, &folder.join("..")].map(|it| it.metadata().ok().map(|it| it.dev()));
        if own != parent {
            return true;
        }
    }
    same_file::is_same_file(folder, ".").unwrap_or(false)
}

/// The files of a folder, provided that requant wrote them all.
fn own_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    } else if !folder.is_dir() {
        return Err(io::Error::other("it exists and is not a folder"));
    }
    let manifest = File::open(folder.join(MANIFEST)).ok().map(io::BufReader::new);
    let manifest: Option<Manifest> = manifest.and_then(|file| serde_json::from_reader(file).ok());
    let files = files_in(folder)?;
    match files.iter().find(|name| !manifest.as_ref().is_some_and(|it| it.covers(name))) {
        Some(name) => Err(io::Error::other(format!(
            "it holds {}, which requant did not write; name a new or an empty folder",
            name.display()
        ))),
        None => Ok(files),
    }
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
