//! The memory that running a model holds at one time. Activations and Hessians are f32.

use super::rows::{WEIGHT_TILE, band_height, most_scores};
use super::tokens::Tokens;
use crate::model::{Module, Modules, Role, Transformer};
use crate::tensor::Matrix;

/// How many experts have their Hessians in memory together.
pub const EXPERTS_AT_ONCE: usize = 8;

const F32_BYTES: usize = size_of::<f32>();

/// The host memory of one pass: every token's hidden state, one batch's activations, and each
/// thread's tile of decoded weights.
pub fn host_bytes(model: &Transformer, tokens: &Tokens, threads: usize) -> u64 {
    let count = tokens.ids.len();
    let tiles = threads * 2 * F32_BYTES * WEIGHT_TILE * widest_row(model);
    state_bytes(model, count) + batch_bytes(model, count.min(tokens.batch_len())) + tiles as u64
}

/// The memory in which the student caches the inputs of an output projection, so that it need not
/// run attention or the FFN again. The limit is the size of the largest Hessian, or 256 MiB if that
/// is more.
pub fn kept_input_bytes(model: &Transformer, tokens: &Tokens) -> u64 {
    let columns =
        model.layers.iter().flat_map(Modules::groups).map(|group| group[0].weights.columns);
    let widest = columns.max().unwrap_or(0);
    let most = (F32_BYTES * widest * widest).max(256 << 20);
    most.min(F32_BYTES * widest * tokens.ids.len()) as u64
}

/// The GPU memory that a run needs to keep all its data on the device.
pub struct DeviceNeed {
    /// The bytes for the activations of one batch.
    pub working: u64,
    /// The bytes for one layer's weights and Hessians, and for the hidden states of all batches.
    kept: u64,
    /// The number of values in the longest single array.
    pub longest_array: usize,
}

impl DeviceNeed {
    /// Computes the need for batches of this many `sequences`, with this many `passes` at once.
    pub fn of(model: &Transformer, tokens: &Tokens, sequences: usize, passes: u64) -> Self {
        let batch_len = sequences * tokens.sequence_len;
        let widest = widest_row(model);
        let band = band_height(widest).min(widest) * widest;
        let heads = model.hyperparameters.layers.iter().map(|layer| layer.heads.queries).max();
        let scores = most_scores(heads.unwrap_or(1), tokens.sequence_len);
        let states = sequences * model.hyperparameters.recurrent_state_len();
        // The room for activations is doubled to allow for fragmentation.
        let activations = 2 * passes * batch_bytes(model, batch_len);
        Self {
            working: activations + (F32_BYTES * (2 * band + scores + states)) as u64,
            kept: passes * (layer_bytes(model) + state_bytes(model, tokens.ids.len())),
            longest_array: (batch_len * widest).max(band).max(scores).max(states),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.working + self.kept
    }
}

/// The bytes that this many `tokens` carry from one layer to the next: the hidden states and any
/// shared KV.
pub fn state_bytes(model: &Transformer, tokens: usize) -> u64 {
    let shape = &model.hyperparameters;
    // Each of these adds a vector of the hidden size: the input of MoE experts, the embedding if
    // every layer reads it, and the layer's input with a parallel residual.
    let beside = [
        shape.experts_used > 0,
        model.outer.get(Role::PerLayerInput).is_some(),
        model.has_parallel_residual(),
    ];
    let shared = shape.layers.iter().filter(|it| it.shares_kv).map(|it| 4 * it.heads.kv_width());
    let per_token =
        (1 + beside.iter().filter(|&&it| it).count()) * model.width() + shared.max().unwrap_or(0);
    (F32_BYTES * tokens * per_token) as u64
}

/// The bytes of a batch's activations in the widest layer.
fn batch_bytes(model: &Transformer, tokens: usize) -> u64 {
    (F32_BYTES * tokens * (3 * model.width() + 2 * widest_row(model))) as u64
}

/// The largest number of values that any module reads or writes for one token.
pub fn widest_row(model: &Transformer) -> usize {
    let sides = |module: &Module| {
        let rows = module.weights.rows;
        let outputs = match module.stacked {
            None => rows,
            Some(experts) if module.is_experts() => rows / experts,
            // MLA's heads are concatenated, and each is longer by its RoPE part, so allow double.
            Some(_) => 2 * rows,
        };
        outputs.max(module.weights.columns)
    };
    model.layers.iter().flat_map(Modules::groups).flatten().map(sides).max().unwrap_or(1)
}

/// The bytes of the weights and Hessians of the largest layer.
fn layer_bytes(model: &Transformer) -> u64 {
    let of_layer = |layer: &Modules| {
        let hessians = layer.groups().map(|group| {
            let count = if group[0].is_experts() { EXPERTS_AT_ONCE } else { 1 };
            count * F32_BYTES * group[0].weights.columns.pow(2)
        });
        let matrices = layer.iter().flat_map(|module| module.bias.iter().chain([&module.weights]));
        hessians.chain(matrices.map(Matrix::bytes)).sum::<usize>() as u64
    };
    model.layers.iter().map(of_layer).max().unwrap_or(0)
}
