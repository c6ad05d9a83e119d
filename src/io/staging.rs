//! All the outputs of a job, from their creation as partial files to the commit that renames them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::folder::StagedFolder;
use super::moves::{replace_all, with_advice};
use super::resumable::forget_resumable;
use super::temporary::defer_removal;
use super::{Keeping, OutputFile, Outputs, StagedFile, disk};
use crate::error::{Error, Result};

/// Files beyond this many are reopened for each write. Each may have a journal too, and macOS
/// allows a process 256 open files.
const MOST_OPEN_FILES: usize = 64;

pub struct Staging<'a> {
    outputs: Outputs<'a>,
    /// In the order of [`Outputs::files`]. They are dropped before the folders that hold them.
    pub files: Vec<StagedFile>,
    folders: Vec<StagedFolder>,
}

impl<'a> Staging<'a> {
    /// A run that keeps its progress has a fingerprint for each file, and a later run with the same ones
    /// can resume it. Any other has none.
    pub fn new(outputs: Outputs<'a>, keeping: Keeping, fingerprints: &[u64]) -> Result<Self> {
        outputs.check()?;
        let stage_folder = |path: &PathBuf| {
            StagedFolder::create(path, outputs.files, keeping).map_err(Error::write(path))
        };
        let folders: Vec<_> = outputs.folders.iter().map(stage_folder).collect::<Result<_>>()?;
        let stage_file = |(index, file): (usize, &OutputFile)| {
            let place = folders.iter().find_map(|folder| folder.place(&file.path));
            let fingerprint = fingerprints.get(index).copied();
            let is_in_folder = place.is_some();
            let mut staged = StagedFile::create(file, place, keeping, fingerprint)?;
            if cfg!(unix) && index >= MOST_OPEN_FILES {
                // On SMB its lock would refuse those writes, and the folder has a lock of its own.
                if is_in_folder {
                    staged.unlock();
                }
                staged.close();
            }
            Ok(staged)
        };
        let files: Vec<_> =
            outputs.files.iter().enumerate().map(stage_file).collect::<Result<_>>()?;
        #[cfg(unix)]
        StagedFile::check_room(&files)?;
        let staging = Self { outputs, files, folders };
        if keeping != Keeping::Nothing {
            staging.keep_progress();
        }
        Ok(staging)
    }

    fn keep_progress(&self) {
        for (file, staged) in self.outputs.files.iter().zip(&self.files) {
            staged.keep_progress(self.folder_around(file).is_some());
        }
        self.folders.iter().for_each(StagedFolder::keep_progress);
    }

    /// The outputs whose saved progress had another fingerprint, and was discarded.
    pub fn started_over(&self) -> BTreeSet<&'a PathBuf> {
        let stale =
            self.outputs.files.iter().zip(&self.files).filter(|(_, staged)| staged.was_stale());
        stale.map(|(file, _)| self.folder_around(file).unwrap_or(&file.path)).collect()
    }

    /// Keeps any later run from resuming this one, even with the same fingerprints.
    pub fn discard_progress(&self) {
        self.files.iter().for_each(StagedFile::discard_progress);
        self.folders.iter().for_each(StagedFolder::discard_progress);
    }

    /// Renames every output into place, or fails and leaves the earlier outputs as they were.
    pub fn commit(mut self) -> Result<()> {
        self.files.iter().try_for_each(StagedFile::sync)?;
        // Check again: a file may have appeared at an output's path during the run.
        self.outputs.check()?;
        // Streams go first: writing to one cannot be undone, but is the likeliest step to fail.
        self.files.iter().try_for_each(StagedFile::send)?;

        let whole_commit = defer_removal();
        self.complete_folders()?;
        let mut moves = Vec::new();
        for (file, staged) in self.outputs.files.iter().zip(&self.files) {
            if self.folder_around(file).is_none() {
                moves.extend(staged.pending_move()?);
            }
        }
        moves.extend(self.folders.iter().map(StagedFolder::pending_move));
        let result = replace_all(&moves);
        drop(whole_commit);
        match result {
            Err(Error::Write { path, cause }) if disk::is_held(&cause) => {
                // A server that has the earlier model loaded must not cost the user the new one.
                self.files.iter().for_each(StagedFile::keep);
                self.folders.iter().for_each(StagedFolder::keep);
                // They are finished, and only have to be renamed.
                moves.iter().for_each(|step| forget_resumable(step.from));
                Err(Error::write(&path)(with_advice(&cause, &moves)))
            }
            result => result,
        }
    }

    /// Gives the files in each partial folder their names, closes them, and adds the manifest.
    fn complete_folders(&mut self) -> Result<()> {
        let is_in_folder =
            |&index: &usize| self.folder_around(&self.outputs.files[index]).is_some();
        let indices: Vec<_> = (0..self.files.len()).filter(is_in_folder).collect();
        let mut moves = Vec::new();
        for &index in &indices {
            moves.extend(self.files[index].pending_move()?);
        }
        replace_all(&moves)?;
        // Windows does not rename a folder that holds an open file.
        for index in indices {
            self.files[index].release();
        }
        self.folders.iter().try_for_each(StagedFolder::complete)
    }

    fn folder_around(&self, file: &OutputFile) -> Option<&'a PathBuf> {
        self.outputs.folders.iter().find(|folder| file.path.starts_with(folder))
    }
}
