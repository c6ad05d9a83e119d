//! The memory in which llama.cpp runs a GGUF language model, with its defaults: one sequence, flash
//! attention, a KV cache in F16, and micro-batches of 512 tokens.

use serde::Serialize;

use crate::model::{LayerShape, Mixer, Modules, Role, Transformer};

const F16_BYTES: u64 = 2;
const F32_BYTES: u64 = 4;

/// `n_ubatch`: the tokens that pass the model together.
const MICRO_BATCH: u64 = 512;

/// A KV cache has a multiple of this many cells.
const CELL_PADDING: u64 = 256;

/// What llama.cpp allocates besides the weights.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct RunMemory {
    /// The length of the context, in tokens.
    pub context: usize,
    /// The KV cache, and the states of recurrent layers.
    pub cache_bytes: u64,
    /// The compute buffer and the output buffer.
    pub buffer_bytes: u64,
}

impl RunMemory {
    pub(crate) fn of(model: &Transformer, context: usize, dropped_layers: &[usize]) -> Self {
        let cells = (context as u64).next_multiple_of(CELL_PADDING);
        let mut cache_bytes = 0;
        let mut widest_ffn = 0;
        let layers = model.hyperparameters.layers.iter().zip(&model.layers);
        for (index, (&shape, modules)) in layers.enumerate() {
            if !dropped_layers.contains(&index) {
                cache_bytes += kv_bytes(model, shape, cells) + state_bytes(model, shape, modules);
                widest_ffn = widest_ffn.max(ffn_width(model, modules));
            }
        }

        // The compute buffer is reused along the graph, so it is as large as the largest step. That
        // is either the logits, or a layer, which has the attention mask in both F32 and F16.
        let width = model.width() as u64;
        let vocabulary = model.head().weights.rows as u64;
        let for_logits = (vocabulary + 2 * width) * F32_BYTES + cells * F16_BYTES;
        let for_layer = (3 * widest_ffn + 4 * width) * F32_BYTES + cells * F16_BYTES;
        let for_mask = 4 * width * F32_BYTES + cells * (F32_BYTES + F16_BYTES);
        let compute_bytes = MICRO_BATCH.min(cells) * for_logits.max(for_layer).max(for_mask);
        Self { context, cache_bytes, buffer_bytes: compute_bytes + vocabulary * F32_BYTES }
    }

    /// The cache and the buffers together.
    pub fn bytes(&self) -> u64 {
        self.cache_bytes + self.buffer_bytes
    }
}

fn kv_bytes(model: &Transformer, layer: LayerShape, cells: u64) -> u64 {
    if !layer.mixer.is_attention() || layer.shares_kv {
        return 0;
    }
    let cell_len = match model.hyperparameters.latent {
        // MLA keeps only the latent and the part of K that has RoPE, unless the file is from before
        // llama.cpp split `attn_kv_b`.
        Some(latent) if model.find(Role::KeyB).is_some() => latent.kv_rank + latent.rope_len,
        Some(latent) => layer.heads.queries * (layer.heads.len + latent.value_len),
        None => 2 * layer.heads.kv_width(),
    };
    let window = model.hyperparameters.swa_window.filter(|_| layer.mixer == Mixer::Sliding);
    // A sliding layer keeps its window, and one micro-batch more.
    let kept = window.map(|window| (window as u64 + MICRO_BATCH).next_multiple_of(CELL_PADDING));
    cells.min(kept.unwrap_or(cells)) * cell_len as u64 * F16_BYTES
}

/// A recurrent layer keeps its state, and all but one of the inputs of its convolution.
fn state_bytes(model: &Transformer, layer: LayerShape, modules: &Modules) -> u64 {
    let (convolution, state_len) = match layer.mixer {
        Mixer::DeltaNet => (Role::Convolution, model.hyperparameters.recurrent_state_len()),
        Mixer::Mamba2 => (Role::MambaConvolution, model.hyperparameters.recurrent_state_len()),
        Mixer::ShortConv => (Role::ShortConvolution, 0),
        Mixer::Full | Mixer::Sliding | Mixer::None => return 0,
    };
    let kernels = modules.get(convolution).map(|module| &module.weights);
    let inputs_len = kernels.map_or(0, |kernels| kernels.weights() - kernels.rows);
    (state_len + inputs_len) as u64 * F32_BYTES
}

/// How many hidden values a token has in the layer's FFN, over all the experts that it goes through.
fn ffn_width(model: &Transformer, modules: &Modules) -> u64 {
    let inputs_of = |role| modules.get(role).map_or(0, |down| down.weights.columns);
    let of_experts = inputs_of(Role::ExpertDown) * model.hyperparameters.experts_used;
    inputs_of(Role::Down).max(of_experts) as u64
}
