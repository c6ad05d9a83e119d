//! The operations that take a model's weights, on either backend.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::gpu_runner::GpuRunner;
use super::noise::Noise;
use super::rows::{Angles, Rows, Sequences, convolve, multiply};
use super::tokens::Part;
use crate::error::Result;
use crate::format::Format;
use crate::io::Span;
use crate::model::{Module, Purpose, Role, Rope, Transformer, bias_of};
use crate::tensor::{Matrix, Tile};

/// The longest block of any format. A tile that starts and ends at multiples of this never splits a
/// block.
const LONGEST_BLOCK: usize = 256;

/// The model, device and RoPE tables that all the layers share.
pub struct Operations<'a> {
    pub model: &'a Transformer,
    /// The GPU that runs the model, or None on the CPU.
    pub device: Option<Arc<GpuRunner>>,
    /// The tokens in the longest sequence.
    pub sequence_len: usize,
    /// RoPE's angles, if the model has RoPE.
    pub angles: Option<Angles>,
    /// RoPE's angles for the sliding-window layers, if they have a RoPE of their own.
    pub sliding_angles: Option<Angles>,
    /// Weights to use in place of the present layer's own, by their role and name.
    pub replaced: HashMap<(Role, String), Matrix>,
    pub noise: Option<Noise>,
}

impl<'a> Operations<'a> {
    pub fn new(
        model: &'a Transformer,
        sequence_len: usize,
        device: Option<Arc<GpuRunner>>,
    ) -> Self {
        let hyperparameters = &model.hyperparameters;
        let stream = device.as_ref().map(|device| &device.stream);
        let has_mla = hyperparameters.latent.is_some();
        let angles_of = |rope: &Rope| Angles::new(rope, sequence_len, has_mla).on(stream);
        Self {
            model,
            sequence_len,
            angles: hyperparameters.rope.as_ref().map(angles_of),
            sliding_angles: hyperparameters.sliding_rope.as_ref().map(angles_of),
            device,
            replaced: HashMap::new(),
            noise: None,
        }
    }

    /// Moves rows to the device that runs the model.
    pub fn place(&self, rows: Rows) -> Rows {
        rows.on(self.device.as_ref().map(|device| &device.stream))
    }

    /// Looks up the tokens' embeddings. That is done on the host, so that only the needed rows are
    /// read from the file.
    pub fn embed(&self, part: Part) -> Result<Rows> {
        let Part { ids, types, sequences } = part;
        let model = self.model;
        let mut x = look_up(model.embedding(), ids, 0..model.width())?;
        if let Some(noise) = &self.noise {
            x = noise.add_to_embedding(ids, x);
        }
        x = x.scaled(model.embedding_scale());
        if let Some(table) = model.outer.get(Role::TokenTypes) {
            // A single row is added to every token.
            let types = if types.is_empty() { &[0] } else { types };
            x = x.plus(&look_up(table, types, 0..model.width())?);
        }
        if let Some(table) = model.outer.get(Role::Positions) {
            let table = Rows::new(table.read_rows(0..sequences.longest())?, model.width());
            x = x.plus(&table.gather(&sequences.positions()));
        }
        Ok(x)
    }

    /// x Wᵀ + b
    pub fn linear(&self, module: &Module, x: &Rows) -> Result<Rows> {
        self.linear_over(module, x, Sequences::default())
    }

    /// Like [`Self::linear`], for rows that are whole `sequences`, which matters only to the noise.
    pub fn linear_over(&self, module: &Module, x: &Rows, sequences: Sequences) -> Result<Rows> {
        let Module { role, name, weights, .. } = module;
        let weights = self.replaced.get(&(*role, name.clone())).unwrap_or(weights);
        let x = self.as_input_of(module, x);
        let mut y = self.multiply(&x, name, weights)?;
        if let Some(noise) = &self.noise
            && let Some(noise) = noise.of_outputs(module, x.tokens(), &self.sinks(&x, sequences))?
        {
            y = y.plus(&self.place(noise).times(&self.root_mean_squares(&x)?));
        }
        self.add_bias(module, y)
    }

    /// The rows of `x` that are attention sinks: with a causal mask, the first of each sequence.
    fn sinks(&self, x: &Rows, sequences: Sequences) -> Vec<usize> {
        match self.model.purpose() {
            Purpose::Generating => (0..x.tokens()).step_by(self.sequence_len).collect(),
            _ if self.model.is_causal() => sequences.ranges().map(|rows| rows.start).collect(),
            _ => Vec::new(),
        }
    }

    fn multiply(&self, x: &Rows, name: &str, weights: &Matrix) -> Result<Rows> {
        match &self.device {
            Some(device) => device.multiply(x, name, weights),
            None => multiply(x, name, weights),
        }
    }

    /// The root mean square of each row, as the mean of x · x / rms(x).
    fn root_mean_squares(&self, x: &Rows) -> Result<Rows> {
        let shares = Format::F32.to_bytes(&vec![1.0 / x.width as f32; x.width]);
        let mean = Matrix::stored(Span::owned(shares), Format::F32, 1, x.width);
        self.multiply(&x.clone().normalized().times(x), "", &mean)
    }

    /// Returns `x` as the module sees it: fake-quantized if the module quantizes its activations,
    /// and otherwise unchanged.
    pub fn as_input_of<'x>(&self, module: &Module, x: &'x Rows) -> Cow<'x, Rows> {
        match self.model.fake_quants.get(&module.name) {
            Some(&formula) => Cow::Owned(x.clone().fake_quant(formula)),
            None => Cow::Borrowed(x),
        }
    }

    /// Applies a causal depthwise convolution, and its bias.
    pub fn convolve(&self, module: &Module, x: &Rows, sequences: Sequences) -> Result<Rows> {
        let kernels = self.table(&module.name, &module.weights)?;
        self.add_bias(module, sequences.apply([x], |[x], len| convolve(x, &kernels, len)))
    }

    /// Applies a norm. If the norm is shorter than a row of `x`, each head is normalized
    /// separately. The heads then either share one row of gains or have a row each.
    pub fn normalize(&self, norm: &Module, x: Rows) -> Result<Rows> {
        let gains = self.table(&norm.name, &norm.weights)?.recut(norm.weights.weights());
        self.add_bias(norm, self.standardize(x, norm.weights.columns).times(&gains))
    }

    /// Normalizes each run of `len` values with the model's kind of norm, without any gain.
    pub fn standardize(&self, x: Rows, len: usize) -> Rows {
        let subtracts_mean = self.model.family.norm.is_layer_norm();
        x.standardize(len, subtracts_mean, self.model.hyperparameters.epsilon)
    }

    /// Decodes a small tensor, such as a norm or a bias, onto the device that runs the model.
    pub fn table(&self, name: &str, matrix: &Matrix) -> Result<Rows> {
        match &self.device {
            Some(device) => device.table(name, matrix),
            None => Ok(Rows::new(matrix.read_all(name)?, matrix.columns)),
        }
    }

    fn add_bias(&self, module: &Module, y: Rows) -> Result<Rows> {
        let Some(bias) = &module.bias else { return Ok(y) };
        Ok(y.plus(&self.table(&bias_of(&module.name), bias)?))
    }
}

/// Looks up each token's row of an embedding, and returns only these `columns` of it.
pub fn look_up(embedding: &Module, ids: &[u32], columns: Range<usize>) -> Result<Rows> {
    let rows = embedding.weights.clone().reordered(ids.iter().map(|&id| id as usize).collect());
    let start = columns.start / LONGEST_BLOCK * LONGEST_BLOCK;
    let end = rows.columns.min(columns.end.next_multiple_of(LONGEST_BLOCK));
    let tile = Tile { rows: 0..ids.len(), columns: start..end };
    let values = rows.read(&tile).map_err(|bad_weight| rows.blame(&embedding.name, bad_weight))?;
    Ok(Rows::new(values, end - start).columns(columns.start - start..columns.end - start))
}
