//! The GPU that runs a model, and the weights that it keeps.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

use super::memory::{DeviceNeed, widest_row};
use super::rows::{CPU, Rows, WEIGHT_TILE, band_height};
use super::tokens::Tokens;
use crate::backend::gpu::{Gpu, Product, StoredRows, Stream};
use crate::error::terms::CONTEXT;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::io::hash_of;
use crate::model::Transformer;
use crate::tensor::{Matrix, Reader, Tile};

pub struct GpuRunner {
    pub stream: Arc<Stream>,
    /// The weights of the current layer that are on the GPU, so that each is uploaded only once for
    /// all the batches.
    kept: Mutex<Option<HashMap<UploadedBand, Arc<StoredRows>>>>,
}

/// Some rows of a matrix, which are uploaded and decoded together.
#[derive(PartialEq, Eq, Hash)]
struct UploadedBand {
    matrix_hash: u64,
    first_row: usize,
}

impl GpuRunner {
    /// Makes a runner without testing the GPU. Only the self-test calls this, and it hands the
    /// runner out once it has passed.
    pub fn untested(gpu: &Gpu) -> Result<Self> {
        Ok(Self { stream: gpu.stream()?, kept: Mutex::new(None) })
    }

    /// Reserves GPU memory for this many `passes` over the tokens, or as much as the GPU has.
    /// Returns the number of tokens in a batch, which is the most whole sequences whose activations
    /// fit on the GPU.
    pub fn reserve(&self, model: &Transformer, tokens: &Tokens, passes: u64) -> Result<usize> {
        let gpu = self.stream.gpu();
        let need = |sequences| DeviceNeed::of(model, tokens, sequences, passes);
        let bindable = gpu.longest_array() / widest_row(model);
        if bindable < tokens.sequence_len {
            return Err(Error::Gpu(format!(
                "the largest buffer of the GPU {} is too small for one chunk's activations; pass a {CONTEXT} of at most {bindable}",
                gpu.name()
            )));
        }
        let most = tokens.batch_len().min(tokens.ids.len()).min(bindable) / tokens.sequence_len;
        let capacity = self.stream.reserve(need(most).bytes(), need(most).longest_array);

        let can_run =
            |&sequences: &usize| self.stream.holds_operands(need(sequences).longest_array);
        // A single sequence runs even if its activations have to be paged in and out.
        let stays = |&sequences: &usize| sequences == 1 || need(sequences).working <= capacity;
        let sequences = (1..=most).rev().filter(can_run).find(stays).ok_or_else(|| {
            let name = gpu.name();
            Error::Gpu(format!(
                "the GPU {name} has no room for one chunk's activations; pass a shorter {CONTEXT}"
            ))
        })?;
        Ok(sequences * tokens.sequence_len)
    }

    /// Frees the previous layer's weights on the GPU, and starts to cache those of the next.
    pub fn start_layer(&self) {
        *self.kept() = Some(HashMap::new());
    }

    pub fn keep_nothing(&self) {
        *self.kept() = None;
    }

    /// x Wᵀ
    pub fn multiply(&self, x: &Rows, name: &str, weights: &Matrix) -> Result<Rows> {
        let &Matrix { rows, columns, .. } = weights;
        let y = x.zeros(x.tokens(), rows);
        let (inputs, sums) = x.array().zip(y.array()).expect("the activations are on the device");
        let height = band_height(columns);
        for first in (0..rows).step_by(height) {
            let sizes = Product::new(x.tokens(), height.min(rows - first), columns);
            let band = self.band(name, weights, first, sizes.columns)?.decode();
            sums.view(first, rows).add_product(
                inputs.view(0, columns),
                band.view(0, columns),
                sizes,
            );
        }
        self.stream.check()?;
        Ok(y)
    }

    /// Uploads a vector or another small matrix.
    pub fn table(&self, name: &str, matrix: &Matrix) -> Result<Rows> {
        Ok(Rows::of_array(self.band(name, matrix, 0, matrix.rows)?.decode(), matrix.columns))
    }

    fn band(
        &self,
        name: &str,
        matrix: &Matrix,
        first: usize,
        rows: usize,
    ) -> Result<Arc<StoredRows>> {
        let key = UploadedBand { matrix_hash: hash_of(matrix), first_row: first };
        let mut kept = self.kept();
        match kept.as_ref().and_then(|kept| kept.get(&key)) {
            Some(band) if band.is_present() => return Ok(band.clone()),
            Some(_) => {}
            None => check_is_finite(name, matrix, first..first + rows)?,
        }
        let has_decoder = Format::GGUF_TARGETS.contains(&matrix.format);
        let format = if has_decoder { matrix.format } else { Format::F32 };
        let tile = Tile { rows: first..first + rows, columns: 0..matrix.columns };
        let upload = |bytes: &[u8]| StoredRows::new(&self.stream, format, tile.weights(), bytes);
        let uploaded = Reader::new(*CPU).lend(matrix, &tile, format, upload);
        let band = Arc::new(uploaded.map_err(|bad_weight| matrix.blame(name, bad_weight))??);
        if let Some(kept) = kept.as_mut() {
            kept.insert(key, band.clone());
        }
        Ok(band)
    }

    fn kept(&self) -> MutexGuard<'_, Option<HashMap<UploadedBand, Arc<StoredRows>>>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Refuses NaN and infinity in some rows of a weight. WGSL does not define what becomes of a NaN,
/// and a softmax or a router could hide one. So the host checks these rows while the GPU works on
/// the previous ones.
fn check_is_finite(name: &str, matrix: &Matrix, rows: Range<usize>) -> Result<()> {
    let tiles = rows.clone().into_par_iter().step_by(WEIGHT_TILE);
    tiles.try_for_each(|top| {
        let bottom = rows.end.min(top + WEIGHT_TILE);
        matrix.read_rows(name, top..bottom).map(drop)
    })
}
