//! What a resumable run has written to one output.
//!
//! The journal is a line that names its version and the job, and then a record for each write:
//! offset, length and XXH3 of the bytes, as little-endian u64. Nothing is synced for its sake.
//! A record counts only if the file still has those bytes, so a crash can lose work but cannot
//! pass off what never reached the disk.

use std::fs::{File, Metadata};
use std::hash::{Hash, Hasher};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::work::{RowScales, Work};

const VERSION: u32 = 1;

/// In place of an offset: the file is whole, and the hash is that of its time of modification.
const FINISHED: u64 = u64::MAX;

type Record = [u64; 3];

pub struct Journal {
    file: File,
    /// From earlier runs of the same job.
    records: Vec<Record>,
    /// There was a journal, but of another job.
    pub was_stale: bool,
}

impl Journal {
    pub fn open(path: &Path, fingerprint: u64) -> io::Result<Self> {
        let header = format!("requant resume {VERSION} {fingerprint:016x}\n");
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let Some(body) = bytes.strip_prefix(header.as_bytes()) else {
            File::create(path)?.write_all(header.as_bytes())?;
            return Ok(Self { file, records: Vec::new(), was_stale: !bytes.is_empty() });
        };
        // A full disk may have cut the last record short.
        let whole = body.len() - body.len() % size_of::<Record>();
        File::options().write(true).open(path)?.set_len((header.len() + whole) as u64)?;
        Ok(Self { file, records: bytemuck::pod_collect_to_vec(&body[..whole]), was_stale: false })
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
        (&self.file).write_all(bytemuck::bytes_of(&record))
    }

    /// The parts of `partial` that hold what was written there, in order and joined up.
    pub fn intact_ranges(&self, mut partial: &File) -> io::Result<Vec<Range<u64>>> {
        let len = partial.metadata()?.len();
        let mut records: Vec<_> = self
            .records
            .iter()
            .filter(|[offset, count, _]| offset.saturating_add(*count) <= len)
            .collect();
        records.sort();
        let (mut ranges, mut buffer) = (Vec::<Range<u64>>::new(), vec![0; 1 << 20]);
        for &[offset, count, hash] in records {
            partial.seek(SeekFrom::Start(offset))?;
            let (mut part, mut hasher) = (partial.take(count), Xxh3::new());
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

fn stamp(output: &Metadata) -> Record {
    [FINISHED, output.len(), hash_of(output.modified().ok())]
}

pub fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// For each file, a hash of everything that its bytes depend on. It does not depend on which
/// other outputs the job has, unless it calibrates. Only then does `arithmetic` matter.
pub fn fingerprints(work: &Work, arithmetic: &str) -> Vec<u64> {
    let later = work.later.as_ref().map(|later| (later.fingerprint(), arithmetic));
    let of_file = work
        .files
        .iter()
        .map(|file| hash_of((env!("CARGO_PKG_VERSION"), file.len, &file.literals, later)));
    let mut fingerprints: Vec<_> = of_file.collect();
    for task in &work.tasks {
        let matrix = &task.matrix;
        let source = hash_of((
            &matrix.source,
            matrix.offset,
            matrix.format,
            matrix.rows,
            matrix.columns,
            matrix.order,
        ));
        for encoding in &task.encodings {
            let importance: &[u8] =
                bytemuck::cast_slice(encoding.importance.as_deref().unwrap_or_default());
            let (scales, shared): (&[u8], _) = match &encoding.row_scales {
                RowScales::None => (&[], None),
                RowScales::Given(scales) => (bytemuck::cast_slice(scales), None),
                RowScales::Measured { shared, .. } => (&[], Some(shared)),
            };
            let content =
                hash_of((source, encoding.to, encoding.search, importance, scales, shared));
            for (plane, destination) in &encoding.planes {
                let sum = &mut fingerprints[destination.file];
                *sum = sum.wrapping_add(hash_of((content, plane, destination.offset)));
            }
        }
    }
    fingerprints
}
