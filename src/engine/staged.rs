//! An output that is written beside its path, and takes that path only when it is whole.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use same_file::{Handle, is_same_file};

use super::journal::Journal;
use super::work::OutputFile;
use crate::error::{Error, Result};

pub struct StagedFile {
    path: PathBuf,
    len: u64,
    /// Where the file is until it is committed.
    partial: Option<PathBuf>,
    file: File,
    /// Only in a resumable run.
    journal: Option<Journal>,
    /// What earlier runs have written, in order.
    intact: Vec<Range<u64>>,
    /// An earlier run has committed it, so that there is nothing to write.
    is_finished: bool,
}

impl StagedFile {
    /// It is committed to `path`. With a `fingerprint`, it can be resumed by a run that has the same.
    pub fn create(
        output: &OutputFile,
        path: &Path,
        inputs: &[PathBuf],
        fingerprint: Option<u64>,
    ) -> Result<Self> {
        let staged = Self::open(path, output.len, inputs, fingerprint)
            .map_err(Error::write(&output.path))?;
        #[cfg(unix)]
        if output.is_private {
            let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o640);
            staged.file.set_permissions(permissions).map_err(Error::write(&output.path))?;
        }
        output.literals.iter().try_for_each(|(offset, bytes)| staged.write_at(*offset, bytes))?;
        Ok(staged)
    }

    fn open(
        path: &Path,
        len: u64,
        inputs: &[PathBuf],
        fingerprint: Option<u64>,
    ) -> io::Result<Self> {
        let [partial, previous, journal] =
            ["partial", "previous", "resume"].map(|it| hidden_sibling(path, it));
        [path, &partial, &previous, &journal]
            .iter()
            .try_for_each(|path| check_replaceable(path, inputs))?;
        fs::create_dir_all(folder_of(path))?;
        let file = lock(&partial)?;
        let mut staged = Self {
            path: path.into(),
            len,
            partial: Some(partial),
            file,
            journal: None,
            intact: Vec::new(),
            is_finished: false,
        };

        if fingerprint.is_none() || journal.is_symlink() {
            // There is usually none, and one that stays vouches for nothing.
            let _ = fs::remove_file(&journal);
        }
        staged.journal = fingerprint.map(|it| Journal::open(&journal, it)).transpose()?;
        let earlier = path.metadata().ok();
        if let Some(journal) = &staged.journal {
            staged.is_finished = earlier.as_ref().is_some_and(|it| journal.vouches_for(it));
            staged.intact = journal.intact_ranges(&staged.file)?;
        }
        // A private file stays private, but one that could not be opened again is no use here.
        let permissions = earlier.map(|it| it.permissions()).filter(|it| !it.readonly());
        let _ = permissions.map(|it| staged.file.set_permissions(it));
        if staged.intact.is_empty() {
            // A run that was killed may have left other bytes here.
            staged.file.set_len(0)?;
        }
        staged.file.set_len(len)?;
        Ok(staged)
    }

    /// Refuses a job at its start that would fill the disk at its end.
    #[cfg(unix)]
    pub fn check_room(files: &[Self]) -> Result<()> {
        use std::os::unix::fs::MetadataExt;
        let mut needed_by_device = std::collections::HashMap::<u64, u64>::new();
        for staged in files.iter().filter(|it| !it.is_finished) {
            let metadata = staged.file.metadata().map_err(Error::write(&staged.path))?;
            let needed = needed_by_device.entry(metadata.dev()).or_default();
            *needed += staged.len.saturating_sub(512 * metadata.blocks());
            // A file system that reports no size at all is given the benefit of the doubt.
            let disk = rustix::fs::fstatvfs(&staged.file).ok().filter(|disk| disk.f_blocks > 0);
            if let Some(free) = disk
                .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
                .filter(|free| free < needed)
            {
                let problem = format!(
                    "the outputs need at least {} MiB, and the disk has {} MiB free",
                    *needed >> 20,
                    free >> 20
                );
                return Err(Error::write(&staged.path)(io::Error::new(
                    io::ErrorKind::StorageFull,
                    problem,
                )));
            }
        }
        Ok(())
    }

    /// Whether an earlier run has written all of these bytes.
    pub fn has(&self, range: Range<u64>) -> bool {
        let candidate = self.intact.get(self.intact.partition_point(|it| it.end < range.end));
        self.is_finished || candidate.is_some_and(|it| it.start <= range.start)
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub fn resumed_bytes(&self) -> u64 {
        if self.is_finished {
            self.len
        } else {
            self.intact.iter().map(|it| it.end - it.start).sum()
        }
    }

    /// Whether there was progress, but of another job.
    pub fn was_stale(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.was_stale)
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        if self.has(offset..offset + bytes.len() as u64) {
            return Ok(());
        }
        write_all_at(&self.file, offset, bytes).map_err(Error::write(&self.path))?;
        self.journal
            .iter()
            .try_for_each(|it| it.note(offset, bytes))
            .map_err(Error::write(&self.path))?;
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
        files.retain(|staged| !staged.is_finished);
        for staged in &files {
            let finish = || {
                staged.file.sync_all()?;
                staged
                    .journal
                    .iter()
                    .try_for_each(|journal| journal.note_finished(&staged.file.metadata()?))
            };
            finish().map_err(Error::write(&staged.path))?;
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
        let is_worth_keeping = self.journal.is_some() && !self.is_finished;
        if let Some(partial) = self.partial.as_ref().filter(|_| !is_worth_keeping) {
            // The job is already failing, and its own error says more than this one would.
            let _ = fs::remove_file(partial);
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

/// Always the same for one output, so that what a killed run left is reused, not piled up.
pub fn hidden_sibling(path: &Path, suffix: &str) -> PathBuf {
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
pub fn lock(partial: &Path) -> io::Result<File> {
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
