//! One output file while it is being written.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::{MmapOptions, MmapRaw};

use super::journal::Journal;
use super::moves::Move;
use super::names::hidden_sibling;
use super::resumable::note_resumable;
use super::temporary::{Temporary, displaced};
use super::{Keeping, OutputFile, Source, disk, target};
use crate::error::{Error, Result};

pub struct StagedFile {
    /// The path as it was given, for messages.
    named: PathBuf,
    len: u64,
    storage: StagedStorage,
    /// Only in a resumable run.
    journal: Option<Journal>,
    keeping: Keeping,
    /// The byte ranges that earlier runs wrote and that still match the journal, sorted.
    intact: Vec<Range<u64>>,
    /// An earlier run has committed it, so that there is nothing to write.
    is_finished: bool,
}

enum StagedStorage {
    /// `.<name>.partial`, which will be renamed to `path`.
    Beside { partial: Temporary, lock: Lock, path: PathBuf },
    /// Workers write out of order, so a stream's output goes to a temporary file until the end.
    Spooled { spool: File, stream: File },
}

enum Lock {
    Open(File),
    /// A mapping uses no file descriptor, yet it keeps the inode from being reused, and on Linux it
    /// keeps the file locked.
    Mapped(#[expect(dead_code, reason = "it only has to live")] MmapRaw),
    /// The file is complete, and its folder is about to be renamed.
    Released,
}

impl StagedFile {
    /// `place` is its path inside a staged folder, if it belongs to one.
    pub(super) fn create(
        output: &OutputFile,
        place: Option<PathBuf>,
        keeping: Keeping,
        fingerprint: Option<u64>,
    ) -> Result<Self> {
        let staged = match place {
            Some(path) => Self::beside(output, path, keeping, fingerprint),
            None if target::is_stream(&output.path) => Self::spooled(output),
            None => target::resolve(&output.path)
                .and_then(|path| Self::beside(output, path, keeping, fingerprint)),
        };
        let staged = staged.map_err(Error::write(&output.path))?;
        output.literals.iter().try_for_each(|(offset, bytes)| staged.write_at(*offset, bytes))?;
        Ok(staged)
    }

    fn new(output: &OutputFile, storage: StagedStorage) -> Self {
        let named = output.path.clone();
        let len = output.len;
        Self {
            named,
            len,
            storage,
            journal: None,
            keeping: Keeping::Nothing,
            intact: Vec::new(),
            is_finished: false,
        }
    }

    fn spooled(output: &OutputFile) -> io::Result<Self> {
        let stream = target::open_stream(&output.path, output.kind.is_some_and(|it| it.is_text))?;
        let spool = tempfile::tempfile()?;
        spool.set_len(output.len)?;
        Ok(Self::new(output, StagedStorage::Spooled { spool, stream }))
    }

    fn beside(
        output: &OutputFile,
        path: PathBuf,
        keeping: Keeping,
        fingerprint: Option<u64>,
    ) -> io::Result<Self> {
        let open = || Temporary::file(hidden_sibling(&path, "partial"), fingerprint.is_some());
        let (mut partial, mut file) = open()?;
        let journal = hidden_sibling(&path, "resume");
        if fingerprint.is_none() || journal.is_symlink() {
            // Failing to remove it is harmless, as its records are checked before they count.
            let _ = fs::remove_file(&journal);
        }
        let journal =
            fingerprint.map(|fingerprint| Journal::open(journal, fingerprint)).transpose()?;
        let intact = journal.as_ref().map(|journal| journal.intact_ranges(&file)).transpose()?;
        let intact = intact.unwrap_or_default();
        if intact.is_empty() && file.metadata()?.len() > 0 {
            // Unlink a killed run's leftover instead of truncating it: it may be a hard link.
            fs::remove_file(partial.path())?;
            drop((partial, file));
            (partial, file) = open()?;
        }
        let is_finished = (journal.as_ref().zip(path.metadata().ok()))
            .is_some_and(|(journal, earlier)| journal.vouches_for(&earlier));
        // Unasked, a job that is refused at its start leaves nothing. `keep_progress` undoes this.
        if is_finished || (keeping == Keeping::Unasked && intact.is_empty()) {
            partial.discard();
        }
        // Windows reserves the space now, so there a full disk shows before any encoding.
        let sized = if is_finished { Ok(()) } else { partial.set_len(&file, output.len) };

        target::inherit_access(&output.path, partial.path());
        #[cfg(unix)]
        if output.is_private {
            use std::os::unix::fs::PermissionsExt;
            let mode = file.metadata()?.permissions().mode() & 0o640;
            file.set_permissions(PermissionsExt::from_mode(mode))?;
        }
        let storage = StagedStorage::Beside { partial, lock: Lock::Open(file), path };
        let mut staged = Self::new(output, storage);
        staged.journal = journal;
        staged.keeping = keeping;
        staged.intact = intact;
        staged.is_finished = is_finished;
        sized.map(|()| staged)
    }

    pub(super) fn unlock(&self) {
        // This fails only on a file system that has no locks.
        let _ = self.with_handle(File::unlock);
    }

    /// Closes its file descriptors, so that each write reopens it. The lock moves to a mapping.
    pub(super) fn close(&mut self) {
        if let StagedStorage::Beside { lock, .. } = &mut self.storage
            && let Lock::Open(file) = lock
            && let Ok(mapping) = MmapOptions::new().len(1).map_raw_read_only(&*file)
        {
            *lock = Lock::Mapped(mapping);
        }
        self.journal.iter_mut().for_each(Journal::close);
    }

    /// Closes a file of a staged folder, and keeps neither a mapping nor a lock.
    pub(super) fn release(&mut self) {
        if let StagedStorage::Beside { lock, .. } = &mut self.storage {
            *lock = Lock::Released;
        }
        self.journal.iter_mut().for_each(Journal::close);
        self.remove_unasked_journal();
    }

    fn remove_unasked_journal(&mut self) {
        if self.keeping == Keeping::Unasked
            && let Some(journal) = self.journal.take()
        {
            journal.remove();
        }
    }

    fn with_file<T>(&self, action: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        self.with_handle(action).map_err(Error::write(&self.named))
    }

    fn with_handle<T>(&self, action: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        match &self.storage {
            StagedStorage::Beside { lock: Lock::Open(file), .. } => action(file),
            StagedStorage::Beside { partial, .. } => {
                partial.reopen().and_then(|file| action(&file))
            }
            StagedStorage::Spooled { spool, .. } => action(spool),
        }
    }

    /// Fails before any encoding if the outputs will not fit on their disks.
    #[cfg(unix)]
    pub(super) fn check_room(files: &[Self]) -> Result<()> {
        use std::os::unix::fs::MetadataExt;
        let mut needed_by_device = std::collections::HashMap::<u64, u64>::new();
        files.iter().filter(|it| !it.is_finished).try_for_each(|staged| {
            staged.with_file(|file| {
                let metadata = file.metadata()?;
                let needed = needed_by_device.entry(metadata.dev()).or_default();
                *needed += staged.len.saturating_sub(512 * metadata.blocks());
                // A file system that reports no size at all is assumed to have room.
                let disk = rustix::fs::fstatvfs(file).ok().filter(|disk| disk.f_blocks > 0);
                let free =
                    disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
                if free >= *needed {
                    return Ok(());
                }
                let disk = match staged.storage {
                    StagedStorage::Beside { .. } => "the disk",
                    StagedStorage::Spooled { .. } => "TMPDIR, which buffers them for the stream,",
                };
                let [needed, free] = [*needed, free].map(|bytes| bytes >> 20);
                let problem = format!(
                    "the outputs need at least {needed} MiB, and {disk} has {free} MiB free"
                );
                Err(io::Error::new(io::ErrorKind::StorageFull, problem))
            })
        })
    }

    /// Whether an earlier run has written all of these bytes.
    pub fn has(&self, range: Range<u64>) -> bool {
        let candidate =
            self.intact.get(self.intact.partition_point(|intact| intact.end < range.end));
        self.is_finished || candidate.is_some_and(|intact| intact.start <= range.start)
    }

    /// Bytes that it [has](Self::has).
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let mut read = |file: &File| disk::read_exact_at(file, range.start, &mut bytes);
        let result = match &self.storage {
            StagedStorage::Beside { path, .. } if self.is_finished => {
                File::open(path).and_then(|file| read(&file))
            }
            // On Windows and SMB, a locked file can be read only through the handle that locked it.
            _ => self.with_handle(read),
        };
        result.map_err(Error::read(&self.named))?;
        Ok(bytes)
    }

    /// All its bytes, once they are written. Windows renames no file while it is mapped.
    pub fn map(&self) -> Result<Source> {
        match &self.storage {
            StagedStorage::Beside { path, .. } if self.is_finished => Source::open(path),
            // Under the partial file's own name, the source would read it through a second handle, which
            // its lock forbids on SMB.
            _ => {
                let mapped = self.with_handle(|file| Source::map(file, &self.named));
                mapped.map_err(Error::read(&self.named))
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub fn resumed_bytes(&self) -> u64 {
        if self.is_finished {
            self.len
        } else {
            self.intact.iter().map(|range| range.end - range.start).sum()
        }
    }

    /// Whether it had a journal with another fingerprint.
    pub(super) fn was_stale(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.was_stale)
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        if self.has(offset..offset + bytes.len() as u64) {
            return Ok(());
        }
        self.with_file(|file| {
            disk::write_all_at(file, offset, bytes)?;
            // On dirty pages this advice starts the write-back, so the final sync has little to do.
            #[cfg(target_os = "linux")]
            if let StagedStorage::Beside { .. } = self.storage {
                let len = std::num::NonZero::new(bytes.len() as u64);
                let _ = rustix::fs::fadvise(file, offset, len, rustix::fs::Advice::DontNeed);
            }
            self.journal.iter().try_for_each(|journal| journal.note(offset, bytes))
        })
    }

    pub(super) fn discard_progress(&self) {
        if let StagedStorage::Beside { partial, .. } = &self.storage {
            partial.discard();
        }
    }

    /// From now on, its partial file outlives a run that ends early.
    pub(super) fn keep_progress(&self, is_in_folder: bool) {
        self.keep();
        if let StagedStorage::Beside { partial, .. } = &self.storage
            && !self.is_finished
            && !is_in_folder
        {
            note_resumable(partial.path());
        }
    }

    /// Leaves its partial file on the disk, if that is what this run wrote.
    pub(super) fn keep(&self) {
        if let StagedStorage::Beside { partial, .. } = &self.storage
            && !self.is_finished
        {
            partial.keep();
        }
    }

    pub(super) fn sync(&self) -> Result<()> {
        if self.is_finished || matches!(self.storage, StagedStorage::Spooled { .. }) {
            return Ok(());
        }
        self.with_file(|file| {
            disk::sync(file)?;
            self.journal.iter().try_for_each(|journal| journal.note_finished(&file.metadata()?))
        })
    }

    /// Copies it to its stream, if it has one.
    pub(super) fn send(&self) -> Result<()> {
        let StagedStorage::Spooled { stream, .. } = &self.storage else { return Ok(()) };
        self.with_file(|mut spool| {
            spool.rewind()?;
            io::copy(&mut spool, &mut &*stream).map(drop)
        })
    }

    /// The rename that commits it, if any. Fails if the partial file is no longer this run's own.
    pub(super) fn pending_move(&self) -> Result<Option<Move<'_>>> {
        let StagedStorage::Beside { partial, path, .. } = &self.storage else { return Ok(None) };
        let named = &*self.named;
        let from = partial.path();
        let whole: &Path = if self.is_finished { path } else { from };
        let has_its_length = whole.metadata().is_ok_and(|file| file.len() == self.len);
        let check = if has_its_length { partial.check_in_place() } else { Err(displaced()) };
        check.map_err(Error::write(named))?;
        Ok((!self.is_finished).then_some(Move { named, from, to: path }))
    }
}

impl Drop for StagedFile {
    /// A journal that nobody asked for lasts only as long as its partial file.
    fn drop(&mut self) {
        if let StagedStorage::Beside { partial, .. } = &self.storage
            && self.journal.is_some()
            && !partial.will_stay()
        {
            self.remove_unasked_journal();
        }
    }
}
