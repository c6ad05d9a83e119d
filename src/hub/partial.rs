//! A blob whose bytes arrive in any order, and are hashed as soon as all before them are there.
//!
//! It has holes, so it is not `<etag>.incomplete`, to which older versions of Python's client would
//! append. Its name and that of its record of progress end alike, so `hf cache prune` removes both.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::checksum::Hasher;
use super::ranges::Ranges;
use super::remote::RemoteFile;
use crate::io::disk;
use crate::io::names::folder_of;

const BETWEEN_RECORDS: Duration = Duration::from_secs(1);
/// How much one write reads back to hash, while the other connections wait for it.
const BACKLOG_STEP: u64 = 1 << 20;

pub struct Partial {
    blob: PathBuf,
    file: File,
    len: u64,
    pub present: Ranges,
    hasher: Hasher,
    hashed: u64,
    recorded_at: Instant,
}

fn data_path(blob: &Path) -> PathBuf {
    blob.with_added_extension("requant.incomplete")
}

fn record_path(blob: &Path) -> PathBuf {
    blob.with_added_extension("requant-ranges.incomplete")
}

/// What an earlier run has left. If a power cut has lost some of it, the hash will tell.
pub fn recorded(blob: &Path, len: u64) -> Ranges {
    let written = data_path(blob).metadata().map_or(0, |file| file.len());
    let json = fs::read(record_path(blob)).unwrap_or_default();
    serde_json::from_slice::<Ranges>(&json).unwrap_or_default().cut_at(written.min(len))
}

impl Partial {
    pub fn open(blob: &Path, remote: &RemoteFile) -> io::Result<Self> {
        fs::create_dir_all(folder_of(blob))?;
        let present = recorded(blob, remote.len);
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(present.bytes() == 0);
        let partial = Self {
            blob: blob.into(),
            file: options.open(data_path(blob))?,
            len: remote.len,
            present,
            hasher: Hasher::new(remote.checksum, remote.len),
            hashed: 0,
            recorded_at: Instant::now(),
        };
        // Rewritten at once, since an earlier run's record may claim bytes that the file does not
        // have.
        partial.record();
        Ok(partial)
    }

    /// Returns how many of the bytes are new. Bytes that the file already has are not rewritten,
    /// since they may have been hashed.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<u64> {
        let mut new = 0;
        while let Some(gap) = self.present.first_gap(&(offset..offset + bytes.len() as u64)) {
            let part = &bytes[(gap.start - offset) as usize..(gap.end - offset) as usize];
            disk::write_all_at(&self.file, gap.start, part)?;
            if gap.start == self.hashed {
                self.hasher.update(part);
                self.hashed = gap.end;
            }
            new += gap.end - gap.start;
            self.present.insert(gap);
        }
        self.hash_backlog(self.hashed..self.present.prefix_len().min(self.hashed + BACKLOG_STEP))?;
        if self.recorded_at.elapsed() >= BETWEEN_RECORDS {
            self.record();
            self.recorded_at = Instant::now();
        }
        Ok(new)
    }

    /// Hashes bytes that arrived out of order, by reading them back. They are mostly still in the
    /// page cache.
    fn hash_backlog(&mut self, range: Range<u64>) -> io::Result<()> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        disk::read_exact_at(&self.file, range.start, &mut bytes)?;
        self.hasher.update(&bytes);
        self.hashed = range.end;
        Ok(())
    }

    /// Without a record the next run starts over, which is no reason to stop this one.
    pub fn record(&self) {
        if let Ok(json) = serde_json::to_vec(&self.present) {
            let _ = fs::write(record_path(&self.blob), json);
        }
    }

    pub fn is_whole(&self) -> bool {
        self.present.prefix_len() == self.len
    }

    /// Whether the file, which has to be complete, has this hash.
    pub fn has_hash(&mut self, hex: &str) -> io::Result<bool> {
        while self.hashed < self.len {
            self.hash_backlog(self.hashed..self.len.min(self.hashed + BACKLOG_STEP))?;
        }
        Ok(self.hasher.matches(hex))
    }

    pub fn commit(self) -> io::Result<()> {
        let Self { blob, file, len, .. } = self;
        file.set_len(len)?;
        disk::sync(&file)?;
        drop(file);
        disk::rename(&data_path(&blob), &blob)?;
        let _ = fs::remove_file(record_path(&blob));
        Ok(())
    }

    pub fn discard(self) -> io::Result<()> {
        drop(self.file);
        let _ = fs::remove_file(record_path(&self.blob));
        fs::remove_file(data_path(&self.blob))
    }
}
