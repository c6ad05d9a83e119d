//! What stays on the GPU that runs a model.
//!
//! The activations of one batch have to fit. What room is left goes to a layer's Hessians, then to
//! its weights, and then to the other batches. Whatever gets none stays on the host, or travels again.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use super::memory::{batch_bytes, layer_bytes, state_bytes, widest_row};
use super::rows::{CPU, Rows};
use super::tokens::Tokens;
use crate::backend::gpu::{Gpu, Product, Stored, Stream};
use crate::error::terms::{BACKEND, CONTEXT};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::io::hash_of;
use crate::model::Transformer;
use crate::tensor::{Matrix, Reader, Tile};

/// A matrix goes up, and is decoded there, in bands of about this many weights.
const BAND_WEIGHTS: usize = 1 << 23;

pub struct Device {
    pub stream: Arc<Stream>,
    /// As many whole sequences as its arrays take.
    pub batch_len: usize,
    /// How many batches stay from one layer to the next.
    pub resident_batches: usize,
    layer_room: AtomicU64,
    room_left: AtomicU64,
    /// The bands of the present layer, by the hash of their matrix and their first row.
    weights: Mutex<HashMap<(u64, usize), Arc<Stored>>>,
}

impl Device {
    /// `passes` is how many will share it.
    pub fn new(gpu: &Gpu, model: &Transformer, tokens: &Tokens, passes: u64) -> Result<Self> {
        let stream = Stream::new(gpu)?;
        Self::with_memory(stream.clone(), model, tokens, passes, |wanted| stream.free_bytes(wanted))
    }

    /// `free` tells how many of the bytes that it is asked for there are.
    pub(super) fn with_memory(
        stream: Arc<Stream>,
        model: &Transformer,
        tokens: &Tokens,
        passes: u64,
        free: impl FnOnce(u64) -> u64,
    ) -> Result<Self> {
        let sequences = stream.longest_array() / widest_row(model) / tokens.sequence_len;
        let batch_len = tokens.batch_len().min(sequences * tokens.sequence_len);
        let (working, layer) = (
            2 * passes * batch_bytes(model, batch_len) + Stream::OVERHEAD,
            passes * layer_bytes(model),
        );
        let free = free(
            working
                + layer
                + passes * state_bytes(model, tokens.ids.len().next_multiple_of(batch_len.max(1))),
        );
        let Some(room) = free.checked_sub(working).filter(|_| batch_len > 0) else {
            return Err(Error::Gpu(format!(
                "the GPU {} has no room for one chunk's activations; pass a shorter {CONTEXT}, or {BACKEND} cpu",
                stream.gpu().name()
            )));
        };
        let layer_room = room.min(layer);
        let resident_batches =
            ((room - layer_room) / passes / state_bytes(model, batch_len)) as usize;
        let (room_left, weights) = (layer_room.into(), Mutex::default());
        Ok(Self {
            stream,
            batch_len,
            resident_batches,
            layer_room: layer_room.into(),
            room_left,
            weights,
        })
    }

    /// Frees the weights of the layer before.
    pub fn start_layer(&self) {
        self.weights.lock().unwrap_or_else(PoisonError::into_inner).clear();
        self.room_left.store(self.layer_room.load(Relaxed), Relaxed);
    }

    pub fn keep_nothing(&self) {
        self.layer_room.store(0, Relaxed);
        self.start_layer();
    }

    /// Takes this much of the layer's room, if that is left.
    pub fn reserve(&self, bytes: u64) -> bool {
        self.room_left.try_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    pub fn release(&self, bytes: u64) {
        self.room_left.fetch_add(bytes, Relaxed);
    }

    /// x Wᵀ
    pub fn product(&self, x: &Rows, name: &str, weights: &Matrix) -> Result<Rows> {
        let (&Matrix { rows, columns, .. }, y) = (weights, x.zeros(x.tokens(), weights.rows));
        let (inputs, sums) = x.array().zip(y.array()).expect("the activations are on the device");
        let height = (BAND_WEIGHTS / columns).next_multiple_of(128).max(1);
        for first in (0..rows).step_by(height) {
            let sizes = Product::new(x.tokens(), height.min(rows - first), columns);
            let band = self.band(name, weights, first, sizes.columns)?.decode();
            sums.view(first, rows).add_product(
                inputs.view(0, columns),
                band.view(0, columns),
                sizes,
            );
        }
        self.stream.check().map(|()| y)
    }

    /// A vector, or another small matrix.
    pub fn table(&self, name: &str, matrix: &Matrix) -> Result<Rows> {
        Ok(Rows::of_array(self.band(name, matrix, 0, matrix.rows)?.decode(), matrix.columns))
    }

    fn band(&self, name: &str, matrix: &Matrix, first: usize, rows: usize) -> Result<Arc<Stored>> {
        let (mut kept, key) =
            (self.weights.lock().unwrap_or_else(PoisonError::into_inner), (hash_of(matrix), first));
        if let Some(band) = kept.get(&key) {
            return Ok(band.clone());
        }
        let format = Some(matrix.format)
            .filter(|it| Format::GGUF_TARGETS.contains(it))
            .unwrap_or(Format::F32);
        let tile = Tile { rows: first..first + rows, columns: 0..matrix.columns };
        let upload =
            |bytes: &[u8]| Arc::new(Stored::new(&self.stream, format, tile.weights(), bytes));
        let band = Reader::new(*CPU)
            .lend(matrix, &tile, format, upload)
            .map_err(|it| matrix.blame(name, it))?;
        if self.reserve(format.bytes_for(tile.weights()) as u64) {
            kept.insert(key, band.clone());
        }
        Ok(band)
    }
}
