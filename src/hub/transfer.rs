//! Brings files into the cache, in pieces and over several connections that may fail.

use std::fs::File;
use std::mem;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::cache::Cache;
use super::checksum::Checksum;
use super::client::Client;
use super::fault::HubFault;
use super::parallel::{self, CONNECTIONS};
use super::partial::Partial;
use super::patience::{Cancel, Wait};
use super::remote::{RangeReader, RemoteFile};
use crate::error::{Error, Result, lock};
use crate::progress::{Meter, OnProgress, Stage};

const SMALLEST_PIECE: u64 = 1 << 20;
/// A file is hashed in order. Pieces that arrive early should still be in the page cache when their
/// turn comes.
const LARGEST_PIECE: u64 = 32 << 20;
/// So that all connections end at about the same time.
const PIECES_PER_CONNECTION: u64 = 4;

#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub client: &'a Client,
    pub cache: &'a Cache,
    pub commit: &'a str,
}

/// A file that is being downloaded.
struct Incoming<'a> {
    file: &'a RemoteFile,
    reader: RangeReader,
    state: Mutex<PieceState>,
    /// The server does not support range requests, so one connection brings all of the file.
    is_streamed: AtomicBool,
}

enum PieceState {
    Waiting,
    Open { partial: Box<Partial>, blob_lock: File },
    Done,
    Damaged,
}

struct DownloadPiece<'a> {
    of: &'a Incoming<'a>,
    range: Range<u64>,
}

impl Transfer<'_> {
    pub fn fetch(self, files: &[RemoteFile], on_progress: OnProgress) -> Result<()> {
        // The fault may lie with what an earlier run left, so a damaged file gets a second try.
        let damaged = self.fetch_once(files, on_progress)?;
        match self.fetch_once(&damaged, on_progress)?.first() {
            Some(file) => {
                Err(self.client.explain(HubFault::Damaged(file.checksum.name()), Some(&file.name)))
            }
            None => Ok(()),
        }
    }

    /// Returns the files that did not match their hashes.
    fn fetch_once(self, files: &[RemoteFile], on_progress: OnProgress) -> Result<Vec<RemoteFile>> {
        let total = files.iter().map(|file| file.len).fold(0, u64::saturating_add);
        let meter = Meter::new(on_progress, total);
        let incoming = files.iter().map(|file| Incoming {
            file,
            reader: RangeReader::new(self.client, self.commit, file),
            state: Mutex::new(PieceState::Waiting),
            is_streamed: AtomicBool::new(false),
        });
        let incoming: Vec<_> = incoming.collect();
        let cancel = || meter.advance(Stage::Downloading, 0);
        let result = parallel::for_each(&pieces(&incoming, total), &cancel, |piece, cancel| {
            let fetched = self.fetch_piece(piece, &meter, cancel);
            fetched.map_err(|fault| self.client.explain(fault, Some(&piece.of.file.name)))
        });
        let mut damaged = Vec::new();
        for Incoming { file, state, .. } in &incoming {
            match &*lock(state) {
                PieceState::Open { partial, .. } => partial.record(),
                PieceState::Damaged => damaged.push((*file).clone()),
                PieceState::Waiting | PieceState::Done => {}
            }
        }
        result.map(|()| damaged)
    }

    fn fetch_piece(
        self,
        piece: &DownloadPiece,
        meter: &Meter,
        cancel: Cancel,
    ) -> Result<(), HubFault> {
        let incoming = piece.of;
        let whole = 0..incoming.file.len;
        self.open(incoming, meter, cancel)?;
        let mut streams = false;
        loop {
            let wanted = if streams { &whole } else { &piece.range };
            let Some(gap) = incoming.first_gap(wanted) else { break };
            if !streams && incoming.is_streamed.load(Relaxed) {
                break;
            }
            self.client.retry(Wait::Fully, cancel, || {
                let stream = incoming.reader.open(self.client, &gap)?;
                if stream.range == whole && gap != whole && !streams {
                    streams = !incoming.is_streamed.swap(true, Relaxed);
                    if !streams {
                        return Ok(());
                    }
                }
                let mut has_grown = false;
                let copied = stream.copy(whole.end, |offset, bytes| {
                    let new = self.write(incoming, offset, bytes)?;
                    has_grown |= new > 0;
                    meter.advance(Stage::Downloading, new)?;
                    Ok(cancel()?)
                });
                match copied {
                    // A dropped connection is retried any number of times, as long as the file
                    // keeps growing.
                    Err(fault) if fault.may_pass() && has_grown => Ok(()),
                    copied => copied,
                }
            })?;
        }
        Ok(self.close_if_whole(incoming)?)
    }

    /// Files are opened in order, and a thread that waits for a lock holds no piece of an earlier
    /// file, so two downloads cannot wait for each other.
    fn open(self, incoming: &Incoming, meter: &Meter, cancel: Cancel) -> Result<()> {
        let mut state = lock(&incoming.state);
        if !matches!(*state, PieceState::Waiting) {
            return Ok(());
        }
        let file = incoming.file;
        let name = &file.name;
        let on_wait = || self.client.warn(format!("waiting for another download of {name}"));
        let blob_lock = self.cache.lock_blob(file, cancel, &on_wait)?;
        let blob = self.cache.blob(file);
        if !self.cache.has(self.commit, file) {
            if !self.cache.is_intact(&blob, file) {
                if self.cache.snapshot(self.commit).join(name).exists() {
                    self.client.warn(format!("{name} is damaged in the cache; fetching it again"));
                }
                let partial = Box::new(Partial::open(&blob, file).map_err(Error::write(&blob))?);
                let resumed = partial.present.bytes();
                *state = PieceState::Open { partial, blob_lock };
                return meter.advance(Stage::Downloading, resumed);
            }
            self.cache.link(self.commit, file)?;
        }
        *state = PieceState::Done;
        meter.advance(Stage::Downloading, file.len)
    }

    fn write(self, incoming: &Incoming, offset: u64, bytes: &[u8]) -> Result<u64> {
        let PieceState::Open { partial, .. } = &mut *lock(&incoming.state) else { return Ok(0) };
        let written = partial.write(offset, bytes);
        written.map_err(|cause| Error::write(&self.cache.blob(incoming.file))(cause))
    }

    fn close_if_whole(self, incoming: &Incoming) -> Result<()> {
        let mut state = lock(&incoming.state);
        let (mut partial, _blob_lock) = match mem::replace(&mut *state, PieceState::Done) {
            PieceState::Open { partial, blob_lock } if partial.is_whole() => (partial, blob_lock),
            other => {
                *state = other;
                return Ok(());
            }
        };
        let file = incoming.file;
        let blob = self.cache.blob(file);
        if !partial.has_hash(&file.etag).map_err(Error::read(&blob))? {
            if file.checksum != Checksum::Unknown {
                *state = PieceState::Damaged;
                return partial.discard().map_err(Error::write(&blob));
            }
            let name = &file.name;
            self.client
                .warn(format!("the server gives no hash of {name}; only its size is checked"));
        }
        partial.commit().map_err(Error::write(&blob))?;
        self.cache.link(self.commit, file)
    }
}

impl Incoming<'_> {
    fn first_gap(&self, wanted: &Range<u64>) -> Option<Range<u64>> {
        let PieceState::Open { partial, .. } = &*lock(&self.state) else { return None };
        partial.present.first_gap(wanted)
    }
}

fn pieces<'a>(files: &'a [Incoming<'a>], total: u64) -> Vec<DownloadPiece<'a>> {
    let even_share = total.div_ceil(CONNECTIONS as u64 * PIECES_PER_CONNECTION);
    let piece_len = even_share.clamp(SMALLEST_PIECE, LARGEST_PIECE);
    let mut pieces = Vec::new();
    for incoming in files {
        let len = incoming.file.len;
        // An empty file needs a piece too.
        for start in (0..len.max(1)).step_by(piece_len as usize) {
            pieces.push(DownloadPiece { of: incoming, range: start..len.min(start + piece_len) });
        }
    }
    pieces
}
