//! Finds where the scales of AWQ and SmoothQuant can be folded: into the norm or the linear module
//! that produces an input, so that dividing the input costs nothing at run time. All names and rows
//! here are a checkpoint's.

use super::hyperparameters::{Heads, Latent, LayerShape};
use super::module::{Module, Modules};
use super::role::Role;
use super::structure::{AttentionKind, Ffn, RowLayout};
use super::transformer::Transformer;

/// One place to fold scales. Each output channel of the producer is divided by a scale, and each
/// column of the consumers is multiplied by the scale of its channel, so the model's output does
/// not change.
pub struct Fold {
    pub producer: FoldedWeight,
    pub outputs: ScaledOutputs,
    /// Every weight that reads the producer's outputs.
    pub consumers: Vec<FoldedWeight>,
    /// For each column of the consumers, the producer's channel that it reads. In GQA, the columns
    /// of several Q heads read the same V channel.
    pub channels: Vec<usize>,
}

#[derive(Clone, PartialEq)]
pub struct FoldedWeight {
    pub tensor: String,
    /// The expert that is meant, if the tensor holds all the experts of a layer.
    pub expert: Option<usize>,
    /// Whether the tensor is `[inputs, outputs]`.
    pub is_transposed: bool,
}

#[derive(Clone, Hash)]
pub enum ScaledOutputs {
    /// The producer is a norm, with a gain for each channel.
    Gains {
        /// Whether the norm stores w for a gain of 1 + w.
        is_one_plus: bool,
    },
    /// The producer is a linear module, and these rows of its weight give the channels.
    Rows(Vec<usize>),
}

/// Returns the folds of a layer, ordered so that a module's rows are divided before its columns are
/// multiplied. Each fold then sees its consumers with the values that will be quantized.
pub fn folds_of_layer(model: &Transformer, index: usize) -> Vec<Fold> {
    let layer = &model.layers[index];
    let mut folds =
        Vec::from_iter(values_to_output(model, layer, model.hyperparameters.layers[index]));
    // Scales fold from the down projection into the up projection only if the FFN is linear in up,
    // which takes a gate and no clamp.
    if matches!(model.family.ffn, Ffn::SwiGlu | Ffn::GeGlu) {
        folds.extend(up_to_down(layer, [Role::Up, Role::GateUp], Role::Down));
        folds.extend(up_to_down(layer, [Role::ExpertUp, Role::ExpertGateUp], Role::ExpertDown));
        folds.extend(up_to_down(layer, [Role::SharedUp], Role::SharedDown));
    }
    let norms = layer.iter().filter(|module| module.role.is_norm());
    folds.extend(norms.filter_map(|norm| norm_to_readers(model, layer, norm)));
    folds
}

/// The fold from V to the output projection. Attention only averages V, so each channel of V
/// reaches that projection unmixed.
fn values_to_output(model: &Transformer, layer: &Modules, shape: LayerShape) -> Option<Fold> {
    if model.family.attention == AttentionKind::SharedKv {
        // This family normalizes V, which would undo the scales.
        return None;
    }
    let output = layer.get(Role::AttentionOutput)?;
    let producer =
        [Role::Value, Role::Qkv, Role::KvB].into_iter().find_map(|role| layer.get(role))?;
    let Heads { queries, keys, len } = shape.heads;
    let is_by_head = producer.origin.row_layouts.contains(&RowLayout::QkvByHead);
    // Where the first head's V starts, how far the heads are apart, and the length of each.
    let (start, stride, len) = match (producer.role, model.hyperparameters.latent) {
        (Role::KvB, Some(Latent { rope_len, value_len, .. })) => {
            let key_len = len - rope_len;
            (key_len, key_len + value_len, value_len)
        }
        (Role::Qkv, _) if is_by_head => (2 * len, 3 * len, len),
        (Role::Qkv, _) => ((queries + keys) * len, len, len),
        _ => (0, len, len),
    };
    let kv_heads = if producer.role == Role::KvB { queries } else { keys };
    let row_of = |channel: usize| start + channel / len * stride + channel % len;
    let channel_of = |column: usize| column / len / (queries / kv_heads) * len + column % len;
    Some(Fold {
        producer: weight_of(producer, 0),
        outputs: ScaledOutputs::Rows((0..kv_heads * len).map(row_of).collect()),
        consumers: vec![weight_of(output, 0)],
        channels: (0..output.weights.columns).map(channel_of).collect(),
    })
}

/// The folds from an up projection to its down projection: one, or one for each expert. The layer
/// has at most one of the roles in `ups`.
fn up_to_down(layer: &Modules, ups: impl IntoIterator<Item = Role>, down: Role) -> Vec<Fold> {
    let up = ups.into_iter().find_map(|role| layer.get(role));
    let (Some(up), Some(down)) = (up, layer.get(down)) else { return Vec::new() };
    let width = down.weights.columns;
    let follows_gate = matches!(up.role, Role::GateUp | Role::ExpertGateUp)
        || up.origin.row_layouts.contains(&RowLayout::GateThenUp)
        || up.origin.row_layouts.contains(&RowLayout::MlpGateThenUp);
    let first_row = if follows_gate { width } else { 0 };
    let fold_for = |expert| Fold {
        producer: weight_of(up, expert),
        outputs: ScaledOutputs::Rows((first_row..first_row + width).collect()),
        consumers: vec![weight_of(down, expert)],
        channels: (0..width).collect(),
    };
    (0..down.stacked.unwrap_or(1)).map(fold_for).collect()
}

/// The fold from a norm to every module that reads it, which includes a router and DeltaNet's
/// gates.
fn norm_to_readers(model: &Transformer, layer: &Modules, norm: &Module) -> Option<Fold> {
    // The experts of a latent MoE read the latent, and not the norm.
    let reads_latent = |linear: &&Module| linear.is_experts() && layer.has(Role::LatentDown);
    let linears = layer.groups().flatten().filter(|linear| !reads_latent(linear));
    let readers: Vec<_> =
        linears.filter(|linear| model.family.input_norm(linear.role) == Some(norm.role)).collect();
    let columns = readers.first()?.weights.columns;
    let mut consumers = Vec::new();
    for reader in readers {
        for member in 0..reader.stacked.unwrap_or(1) {
            let weight = weight_of(reader, member);
            // Two modules may be parts of one tensor, which must be listed only once.
            if !consumers.contains(&weight) {
                consumers.push(weight);
            }
        }
    }
    // DeltaNet's norm is for one head, and all heads have the same gains. Mamba-2's has a row of
    // gains for each group.
    let gains = norm.weights.weights();
    Some(Fold {
        producer: weight_of(norm, 0),
        outputs: ScaledOutputs::Gains {
            is_one_plus: model.family.stores_gain_minus_one(norm.role),
        },
        consumers,
        channels: (0..columns).map(|column| column % gains).collect(),
    })
}

fn weight_of(module: &Module, member: usize) -> FoldedWeight {
    let (tensor, expert) = module.origin.locate(module.stacked.map(|_| member));
    let transposes = |layout| {
        matches!(
            layout,
            &RowLayout::Conv1d | &RowLayout::TransposedExperts | &RowLayout::ExpertsEitherWay
        )
    };
    let is_transposed = module.origin.row_layouts.iter().any(transposes);
    FoldedWeight { tensor: tensor.into(), expert, is_transposed }
}
