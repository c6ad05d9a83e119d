//! The `.<name>.resume` file, which records what a resumable run has written to one output.
//!
//! A line with the version and the job's fingerprint is followed by a record for each write:
//! offset, length and XXH3 of the bytes, as little-endian u64. Nothing is synced for it. A record
//! counts only if the output still has those bytes, so a crash can lose work, but bytes that never
//! reached the disk are never trusted.

use std::fs::{File, Metadata};
use std::hash::{Hash, Hasher};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

const VERSION: u32 = 1;

/// The offset in the record that marks an output as finished, with its length and a hash of mtime.
const FINISHED: u64 = u64::MAX;

type Record = [u64; 3];

pub struct Journal {
    path: PathBuf,
    /// None after [`Self::close`], when each record reopens it.
    file: Option<File>,
    /// From earlier runs of the same job.
    records: Vec<Record>,
    /// A journal existed, but had another fingerprint.
    pub was_stale: bool,
}

impl Journal {
    pub fn open(path: PathBuf, fingerprint: u64) -> io::Result<Self> {
        let header = header(fingerprint);
        let mut file = File::options().read(true).append(true).create(true).open(&path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let Some(body) = bytes.strip_prefix(header.as_bytes()) else {
            File::create(&path)?.write_all(header.as_bytes())?;
            let was_stale = !bytes.is_empty();
            return Ok(Self { path, file: Some(file), records: Vec::new(), was_stale });
        };
        // A full disk may have cut the last record short.
        let whole = body.len() - body.len() % size_of::<Record>();
        File::options().write(true).open(&path)?.set_len((header.len() + whole) as u64)?;
        let records = bytemuck::pod_collect_to_vec(&body[..whole]);
        Ok(Self { path, file: Some(file), records, was_stale: false })
    }

    /// Whether there is one at `path`, with this fingerprint.
    pub fn is_of(path: &Path, fingerprint: u64) -> bool {
        path.is_file()
            && std::fs::read(path)
                .is_ok_and(|bytes| bytes.starts_with(header(fingerprint).as_bytes()))
    }

    /// Failing to remove it is harmless, as its records are checked before they count.
    pub fn remove(self) {
        drop(self.file);
        let _ = std::fs::remove_file(self.path);
    }

    pub fn close(&mut self) {
        self.file = None;
    }

    pub fn note(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.append([offset, bytes.len() as u64, xxh3_64(bytes)])
    }

    pub fn note_finished(&self, output: &Metadata) -> io::Result<()> {
        self.append(stamp(output))
    }

    pub fn vouches_for(&self, output: &Metadata) -> bool {
        self.records.contains(&stamp(output))
    }

    fn append(&self, record: Record) -> io::Result<()> {
        let bytes = bytemuck::bytes_of(&record);
        match self.file.as_ref() {
            Some(mut file) => file.write_all(bytes),
            None => File::options().append(true).open(&self.path)?.write_all(bytes),
        }
    }

    /// The ranges of `partial` that still match their recorded hashes, sorted and merged.
    pub fn intact_ranges(&self, mut partial: &File) -> io::Result<Vec<Range<u64>>> {
        let len = partial.metadata()?.len();
        let mut records: Vec<_> = self
            .records
            .iter()
            .filter(|[offset, count, _]| offset.saturating_add(*count) <= len)
            .collect();
        records.sort();
        let mut ranges = Vec::<Range<u64>>::new();
        let mut buffer = vec![0; 1 << 20];
        for &[offset, count, hash] in records {
            partial.seek(SeekFrom::Start(offset))?;
            let mut part = partial.take(count);
            let mut hasher = Xxh3::new();
            while let read @ 1.. = part.read(&mut buffer)? {
                hasher.update(&buffer[..read]);
            }
            match ranges.last_mut() {
                _ if hasher.digest() != hash => {}
                Some(last) if last.end >= offset => last.end = last.end.max(offset + count),
                _ => ranges.push(offset..offset + count),
            }
        }
        Ok(ranges)
    }
}

fn header(fingerprint: u64) -> String {
    format!("requant resume {VERSION} {fingerprint:016x}\n")
}

fn stamp(output: &Metadata) -> Record {
    [FINISHED, output.len(), hash_of(output.modified().ok())]
}

pub fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.finish()
}
