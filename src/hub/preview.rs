//! A model that can be inspected and planned before its weights are downloaded.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::client::Client;
use super::headers::{self, Unread};
use super::patience::{Cancel, Wait};
use super::ranges::Ranges;
use super::remote::{RangeReader, RemoteFile};
use crate::error::{Error, Result, lock};
use crate::io::hollow::{self, Hollow};
use crate::io::names::folder_of;
use crate::io::{Source, Temporary, disk};

/// A plan may read norms, shapes and quantization states. A matrix is larger.
const LARGEST_FILLED_TENSOR: usize = 128 << 10;
const MOST_FILLED_TENSORS: usize = 1024;
/// Reads are rounded up to this, since the bytes that follow are often needed too.
const SMALLEST_READ: u64 = 4 << 10;

/// A model on the hub with its configs and headers, but without its weights.
///
/// [`Model::open`](crate::Model::open) takes its [`path`](Self::path), for as long as it lives. Such
/// a model can be inspected and planned, but the plan cannot be run. The small tensors that a plan
/// reads are fetched as it does so, and larger ones read as zeros: see
/// [`is_exact`](Self::is_exact).
pub struct Preview {
    pub(super) path: PathBuf,
    pub(super) files: Vec<Arc<HollowFile>>,
    pub(super) reads: Arc<Reads>,
    pub(super) _folder: Temporary,
}

impl Preview {
    /// The file or the folder to open.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether all that has been read of it so far was real. If not, a plan or a refusal may differ
    /// from that of the downloaded model. Fails if a tensor could not be fetched.
    pub fn is_exact(&self) -> Result<bool> {
        match lock(&self.reads.failure).take() {
            Some(error) => Err(error),
            None => Ok(!self.reads.has_read_zeros.load(Relaxed)),
        }
    }
}

/// What has been read of the tensors of all files.
#[derive(Default)]
pub struct Reads {
    filled_tensors: AtomicUsize,
    has_read_zeros: AtomicBool,
    failure: Mutex<Option<Error>>,
}

pub struct HollowFile {
    pub remote: RemoteFile,
    path: PathBuf,
    client: Arc<Client>,
    reader: RangeReader,
    present: Mutex<Ranges>,
    has_no_ranges: AtomicBool,
    reads: Arc<Reads>,
}

impl HollowFile {
    pub fn create(
        path: &Path,
        remote: RemoteFile,
        client: &Arc<Client>,
        commit: &str,
        reads: &Arc<Reads>,
    ) -> Result<Arc<Self>> {
        let create = || {
            fs::create_dir_all(folder_of(path))?;
            File::create(path)?.set_len(remote.len)?;
            path.canonicalize()
        };
        let file = Arc::new(Self {
            path: create().map_err(Error::write(path))?,
            client: client.clone(),
            reader: RangeReader::new(client, commit, &remote),
            remote,
            present: Mutex::default(),
            has_no_ranges: AtomicBool::new(false),
            reads: reads.clone(),
        });
        hollow::register(Arc::<Self>::downgrade(&file));
        Ok(file)
    }

    /// Returns the paths of its external data.
    pub fn fill_header(&self, cancel: Cancel) -> Result<BTreeSet<String>, Unread> {
        let mapped = Source::open(&self.path).map_err(Unread::Failed)?;
        // The latest stretch of bytes that the parser has asked for without a gap.
        let mut run = 0..0;
        headers::fill_header(&mapped, &mut |range| {
            let range = range.start as u64..range.end as u64;
            if range.start > run.end + SMALLEST_READ {
                run.start = range.start;
            }
            run.end = range.end;
            // An ONNX graph is walked field by field, so the reads double while it goes on.
            let ahead = SMALLEST_READ.max(range.start.saturating_sub(run.start));
            self.fill(range, ahead, cancel)
        })
    }

    /// If any of `range` is missing, fetches that, and in all at least `least` bytes.
    fn fill(&self, range: Range<u64>, least: u64, cancel: Cancel) -> Result<(), Unread> {
        let mut present = lock(&self.present);
        while let Some(gap) = present.first_gap(&range) {
            let wanted = gap.start..gap.end.max(gap.start + least).min(self.remote.len);
            // If the server does not support range requests, the file's start can still be read
            // before hanging up.
            let is_at_start = gap.start == present.prefix_len();
            if self.has_no_ranges.load(Relaxed) && !is_at_start {
                return Err(Unread::AmongWeights);
            }
            let fetched = self.client.retry(Wait::Fully, cancel, || {
                let stream = self.reader.open(&self.client, &wanted)?;
                if stream.range.start < wanted.start {
                    self.has_no_ranges.store(true, Relaxed);
                    if !is_at_start {
                        return Ok(());
                    }
                }
                let file = File::options().write(true).open(&self.path);
                let file = file.map_err(Error::write(&self.path))?;
                stream.copy(wanted.end, |offset, bytes| {
                    disk::write_all_at(&file, offset, bytes).map_err(Error::write(&self.path))?;
                    present.insert(offset..offset + bytes.len() as u64);
                    Ok(cancel()?)
                })
            });
            let explain = |fault| self.client.explain(fault, Some(&self.remote.name));
            fetched.map_err(|fault| Unread::Failed(explain(fault)))?;
        }
        Ok(())
    }
}

impl Hollow for HollowFile {
    fn path(&self) -> &Path {
        &self.path
    }

    fn fill_if_small(&self, tensor: Range<usize>) {
        let range = tensor.start as u64..tensor.end as u64;
        let Reads { filled_tensors, has_read_zeros, failure } = &*self.reads;
        // Once zeros have been read, no other tensor can make the result exact.
        if tensor.len() > LARGEST_FILLED_TENSOR
            || has_read_zeros.load(Relaxed)
            || lock(&self.present).first_gap(&range).is_none()
            || filled_tensors.fetch_add(1, Relaxed) >= MOST_FILLED_TENSORS
        {
            return;
        }
        if let Err(Unread::Failed(error)) = self.fill(range, SMALLEST_READ, &|| Ok(())) {
            *lock(failure) = Some(error);
        }
    }

    fn note_read(&self, range: Range<usize>) {
        if lock(&self.present).first_gap(&(range.start as u64..range.end as u64)).is_some() {
            self.reads.has_read_zeros.store(true, Relaxed);
        }
    }
}
