//! The bytes of an input: a file mapped into memory, or values that were decoded from one.

use std::hash::{Hash, Hasher};
use std::ops::{Deref, Range};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use super::bus_error::Trap;
use super::file_id::Stat;
use super::hollow::{self, Hollow};
use super::snapshot::Snapshot;
use super::text::open_regular;
use crate::error::{Error, Result};

pub struct Source {
    path: PathBuf,
    bytes: Bytes,
    /// Set if the file only stands in for one that has not been downloaded.
    hollow: Option<Arc<dyn Hollow>>,
}

enum Bytes {
    Mapped {
        /// Dropped before the mapping.
        trap: Trap,
        map: Mmap,
        file: Box<Snapshot>,
        /// A hash of some of its bytes, once that has been asked for.
        sample: OnceLock<u64>,
    },
    /// With their hash, once that has been asked for.
    Owned(Box<dyn OwnedBytes>, OnceLock<u64>),
}

pub trait OwnedBytes: AsRef<[u8]> + Send + Sync + RefUnwindSafe + UnwindSafe + 'static {}

impl<T: AsRef<[u8]> + Send + Sync + RefUnwindSafe + UnwindSafe + 'static> OwnedBytes for T {}

#[derive(Clone, PartialEq, Hash)]
pub struct Span {
    pub source: Arc<Source>,
    pub range: Range<usize>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        open_regular(path).and_then(|opened| Self::map(&opened, path)).map_err(Error::read(path))
    }

    /// A file that is open already.
    #[expect(unsafe_code, reason = "mapping a file")]
    pub(super) fn map(opened: &std::fs::File, path: &Path) -> std::io::Result<Self> {
        let file = Snapshot::take(opened, path)?.into();
        // SAFETY: The mapping is only read, as plain bytes whose values no unsafe code relies
        // on. If another program changes the file, `check` fails and the results are dropped.
        let map = unsafe { Mmap::map(opened) }?;
        let bytes = Bytes::Mapped { trap: Trap::set(&map), map, file, sample: OnceLock::new() };
        Ok(Self { path: path.into(), bytes, hollow: hollow::at(path) })
    }

    /// Bytes that messages should attribute to the file at `path`.
    pub fn owned(path: &Path, bytes: impl OwnedBytes) -> Self {
        Self {
            path: path.into(),
            bytes: Bytes::Owned(Box::new(bytes), OnceLock::new()),
            hollow: None,
        }
    }

    pub fn is_hollow(&self) -> bool {
        self.hollow.is_some()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails if the file has changed since it was opened, or if a read from it failed. Removing it,
    /// or renaming another file over it, does no harm: the mapping keeps the old one.
    pub fn check(&self) -> Result<()> {
        let Bytes::Mapped { trap, file, .. } = &self.bytes else { return Ok(()) };
        if self.is_hollow() {
            return Ok(());
        }
        let now = Stat::at(&self.path).ok().filter(|now| now.id == file.id);
        let problem = match now {
            Some(now) if now.metadata.len() < file.metadata.len() => {
                "it was truncated while it was being read; try again once it is whole"
            }
            Some(now) if file.has_changed(&now.metadata, &self.path) => {
                "it changed while it was being read; try again once nothing is writing to it"
            }
            _ if trap.has_faulted() => "part of it could not be read; check the file and its disk",
            _ => return Ok(()),
        };
        Err(Error::input(&self.path, problem))
    }

    /// Starts read-ahead of `range`, with `MADV_WILLNEED`.
    pub fn read_ahead(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let Bytes::Mapped { map, .. } = &self.bytes {
            // Linux caps the read-ahead of one call at the size of one disk request.
            const REQUEST_BYTES: usize = 512 << 10;
            for start in range.clone().step_by(REQUEST_BYTES) {
                let _ = map.advise_range(
                    memmap2::Advice::WillNeed,
                    start,
                    REQUEST_BYTES.min(range.end - start),
                );
            }
        }
        #[cfg(not(unix))]
        let _ = range;
    }

    /// Drops the pages around `range` from resident memory.
    #[cfg_attr(unix, expect(unsafe_code, reason = "unmapping the pages of a file"))]
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let Bytes::Mapped { map, .. } = &self.bytes {
            // A page fault may also map neighbouring pages, within the same page table.
            const PAGE_TABLE_SPAN: usize = 2 << 20;
            let base = map.as_ptr().addr();
            let start = ((base + range.start) / PAGE_TABLE_SPAN * PAGE_TABLE_SPAN).max(base) - base;
            let end = ((base + range.end).next_multiple_of(PAGE_TABLE_SPAN) - base).min(map.len());
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: The mapping is shared and read-only, so a page that is touched again comes
            // back from the file with the same contents.
            let _ = unsafe { map.unchecked_advise_range(advice, start, end - start) };
        }
        #[cfg(not(unix))]
        let _ = range;
    }

    /// Fills `buffer` with lines of `len` bytes that start `stride` bytes apart.
    pub fn read_lines(&self, start: usize, len: usize, stride: usize, buffer: &mut [u8]) {
        let len = if len == stride { buffer.len() } else { len };
        let starts = (start..).step_by(stride);
        if let Some(hollow) = &self.hollow {
            hollow.note_read(start..start + (buffer.len() / len - 1) * stride + len);
        }
        // Use `pread`: through the mapping, each short line would fault in all the pages around it.
        #[cfg(unix)]
        if let Some(file) = self.reopen() {
            use std::os::unix::fs::FileExt;
            let mut lines = buffer.chunks_mut(len).zip(starts.clone());
            if lines.all(|(line, at)| file.read_exact_at(line, at as u64).is_ok()) {
                return;
            }
        }
        // A read that fails here raises SIGBUS, which `Trap` records and `check` reports.
        for (line, at) in buffer.chunks_mut(len).zip(starts) {
            line.copy_from_slice(&self[at..at + len]);
        }
        self.release(start..start + (buffer.len() / len - 1) * stride + len);
    }

    /// The mapped file, if its path still leads to it. It is not kept open, because a model may
    /// have more files than a process may have descriptors.
    #[cfg(unix)]
    fn reopen(&self) -> Option<std::fs::File> {
        let Bytes::Mapped { file: mapped, .. } = &self.bytes else { return None };
        let is_same = |file: &std::fs::File| Stat::of(file).is_ok_and(|now| now.id == mapped.id);
        open_regular(&self.path).ok().filter(is_same)
    }

    /// Hashes a small file whole, and a large one at evenly spaced places.
    fn hash_of_sample(&self) -> u64 {
        const PLACES: usize = 64;
        const BYTES_EACH: usize = 4096;
        if self.len() <= PLACES * BYTES_EACH {
            return super::hash_of(&self[..]);
        }
        let mut sample = vec![0; PLACES * BYTES_EACH];
        self.read_lines(0, BYTES_EACH, self.len() / PLACES, &mut sample);
        super::hash_of(sample)
    }
}

/// Tells one version of a file from another, without reading all of it.
impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match &self.bytes {
            Bytes::Owned(_, hash) => hash.get_or_init(|| super::hash_of(&**self)).hash(state),
            Bytes::Mapped { file, sample, .. } => {
                let Snapshot { id, metadata, .. } = &**file;
                // Not the device, whose number may change at a reboot.
                id.inode.hash(state);
                metadata.len().hash(state);
                metadata.created().ok().hash(state);
                metadata.modified().ok().hash(state);
                // A program can set mtime back. ctime would show that, but it also moves with an
                // extended attribute, which must not cost a resumed run its progress.
                sample.get_or_init(|| self.hash_of_sample()).hash(state);
            }
        }
    }
}

/// Compares identity, not contents.
impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Deref for Source {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Mapped { map, .. } => map,
            Bytes::Owned(bytes, _) => (**bytes).as_ref(),
        }
    }
}

impl Span {
    pub fn whole(source: Source) -> Self {
        Self { range: 0..source.len(), source: Arc::new(source) }
    }

    pub fn owned(bytes: Vec<u8>) -> Self {
        Self::whole(Source::owned("".as_ref(), bytes))
    }

    /// Some of its items, which have `len` bytes each.
    pub fn part(&self, items: Range<usize>, len: usize) -> Self {
        let at = |item: usize| self.range.start + item * len;
        Self { source: self.source.clone(), range: at(items.start)..at(items.end) }
    }

    pub fn bytes(&self) -> &[u8] {
        self.fill_if_hollow();
        if let Some(hollow) = &self.source.hollow {
            hollow.note_read(self.range.clone());
        }
        &self.source[self.range.clone()]
    }

    /// In a preview, fetches these bytes if they are few. It has to be called before any of them is
    /// read.
    pub fn fill_if_hollow(&self) {
        if let Some(hollow) = &self.source.hollow {
            hollow.fill_if_small(self.range.clone());
        }
    }

    /// Calls `reader` with the bytes and then drops their pages, so that resident memory does not
    /// grow with the model.
    pub fn visit<T>(&self, reader: impl FnOnce(&[u8]) -> T) -> T {
        let Self { source, range } = self;
        // `MADV_POPULATE_READ` costs far less than a fault for each page. It is safe to fail.
        #[cfg(target_os = "linux")]
        if let Bytes::Mapped { map, .. } = &source.bytes {
            let _ = map.advise_range(memmap2::Advice::PopulateRead, range.start, range.len());
        }
        let result = reader(self.bytes());
        source.release(range.clone());
        result
    }
}
