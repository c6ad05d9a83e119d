//! An output that is written beside its path, and takes that path only when it is whole.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use same_file::{Handle, is_same_file};

use super::work::OutputFile;
use crate::error::{Error, Result};

pub struct StagedFile {
    path: PathBuf,
    /// Where the file is until it is committed.
    partial: Option<PathBuf>,
    file: File,
}

impl StagedFile {
    pub fn create(output: &OutputFile, inputs: &[PathBuf]) -> Result<Self> {
        let path = &output.path;
        let partial = hidden_sibling(path, "partial");
        let open = || {
            check_replaceable(path, inputs)?;
            check_replaceable(&partial, inputs)?;
            check_replaceable(&hidden_sibling(path, "previous"), inputs)?;
            fs::create_dir_all(folder_of(path))?;
            lock(&partial)
        };
        let file = open().map_err(Error::write(path))?;
        let staged = Self { path: path.clone(), partial: Some(partial), file };
        // A private file stays private. Some file systems have no permissions to set.
        let _ =
            path.metadata().and_then(|earlier| staged.file.set_permissions(earlier.permissions()));
        // Emptied first, since a run that was killed may have left its bytes here.
        [0, output.len]
            .iter()
            .try_for_each(|&len| staged.file.set_len(len))
            .map_err(Error::write(path))?;
        output.literals.iter().try_for_each(|(offset, bytes)| staged.write_at(*offset, bytes))?;
        Ok(staged)
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        write_all_at(&self.file, offset, bytes).map_err(Error::write(&self.path))?;
        // On dirty pages this advice starts the write-back, so the final sync has little to do.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(
            &self.file,
            offset,
            std::num::NonZero::new(bytes.len() as u64),
            rustix::fs::Advice::DontNeed,
        );
        Ok(())
    }

    /// Gives every file its path, in order, or leaves the earlier files as they were.
    pub fn commit_all(mut files: Vec<Self>) -> Result<()> {
        for staged in &files {
            staged.file.sync_all().map_err(Error::write(&staged.path))?;
        }
        // Files cannot be renamed together. So all the earlier ones step aside first, starting
        // with the one that refers to the rest: at no time do old and new ones load as a model.
        let earlier = files.iter().rev().filter(|staged| files.len() > 1 && staged.path.exists());
        let asides: Vec<_> =
            earlier.map(|it| (&it.path, hidden_sibling(&it.path, "previous"))).collect();
        let commits = files.iter().filter_map(|it| Some((it.partial.as_ref()?, &it.path)));
        let renames: Vec<_> =
            asides.iter().map(|(path, aside)| (*path, aside)).chain(commits).collect();
        for (done, (from, to)) in renames.iter().enumerate() {
            if let Err(error) = fs::rename(from, to) {
                renames[..done].iter().rev().for_each(|(from, to)| _ = fs::rename(to, from));
                return Err(Error::write(to)(error));
            }
        }
        for staged in &mut files {
            staged.partial = None;
            let _ = fs::remove_file(hidden_sibling(&staged.path, "previous"));
        }
        Ok(())
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if let Some(partial) = &self.partial {
            // The job is already failing, and its own error says more than this one would.
            let _ = fs::remove_file(partial);
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

/// Always the same for one output, so that what a killed run left is reused, not piled up.
fn hidden_sibling(path: &Path, suffix: &str) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(format!(".{suffix}"));
    folder_of(path).join(name)
}

fn check_replaceable(path: &Path, inputs: &[PathBuf]) -> io::Result<()> {
    let Ok(metadata) = path.metadata() else { return Ok(()) };
    if !metadata.is_file() {
        return Err(io::Error::other("it exists and is not a regular file"));
    }
    match inputs.iter().find(|input| is_same_file(input, path).unwrap_or(false)) {
        Some(input) => Err(io::Error::other(format!(
            "it is the input {}; choose another name",
            input.display()
        ))),
        None => Ok(()),
    }
}

/// Opens the file for this process alone.
fn lock(partial: &Path) -> io::Result<File> {
    if partial.is_symlink() {
        fs::remove_file(partial)?;
    }
    let file = File::options().read(true).write(true).create(true).truncate(false).open(partial)?;
    let busy = || io::Error::other("another run is writing it");
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Err(busy()),
        // Some network file systems have no locks, which is no reason to refuse them.
        Ok(()) | Err(TryLockError::Error(_)) => {}
    }
    // The lock's last holder may have committed this very file since it was opened.
    let still_partial =
        Handle::from_path(partial).ok() == Some(Handle::from_file(file.try_clone()?)?);
    if still_partial { Ok(file) } else { Err(busy()) }
}

#[cfg(unix)]
fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
fn write_all_at(file: &File, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        (offset, bytes) = (offset + written as u64, &bytes[written..]);
    }
    Ok(())
}
