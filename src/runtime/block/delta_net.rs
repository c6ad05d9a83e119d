//! Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3-Next and Qwen3.5.

use super::layer::Layer;
use crate::backend::formula::Unary::{Exp, Sigmoid, Silu, Softplus};
use crate::error::Result;
use crate::model::structure::RowLayout;
use crate::model::{Arrangement, DeltaHeads, Role};
use crate::runtime::rows::{DeltaRule, Rows};

/// The epsilon of the L2 norm on Q and K, which the config does not state.
const L2_EPSILON: f32 = 1e-6;

/// Returns the input of the output projection.
pub fn run(layer: Layer, x: &Rows) -> Result<Rows> {
    let heads = layer.hyperparameters().delta_heads.expect("a DeltaNet layer has its heads");
    let inverse_root = (heads.len as f32).sqrt().recip();

    let qkv = layer.linear(Role::DeltaQkv, x)?;
    let qkv = layer.convolve(Role::Convolution, &qkv)?.map(Silu);
    let (qk, v) = qkv.split(2 * heads.key_width());
    // x / ‖x‖ is RMSNorm(x) / √len.
    let qk = qk.standardize(heads.len, false, L2_EPSILON / heads.len as f32).scaled(inverse_root);

    let are_tiled = layer.family().has_row_layout(RowLayout::GroupedValueHeads)
        && layer.hyperparameters().arrangement == Arrangement::Gguf;
    let mixed = layer
        .sequences
        .apply([&Rows::join(&[qk, v]), &gates(layer, heads, x)?], |[qkv, gates], sequence_len| {
            DeltaRule { heads, are_tiled, sequence_len }.run(qkv, gates)
        });

    let mixed = layer.norm(Role::DeltaNorm, mixed.scaled(inverse_root))?;
    let gate = layer.linear(Role::DeltaGate, x)?.map(Silu);
    Ok(mixed.times(&gate))
}

/// For each V head, the decay α = exp(A · softplus(a + dt_bias)), and then for each β = σ(b).
fn gates(layer: Layer, heads: DeltaHeads, x: &Rows) -> Result<Rows> {
    let (b, a) = if layer.has(Role::BetaAlpha) {
        // The fused matrix has its outputs ordered by K head, with each head's b before its a.
        let per_key = heads.values_per_key();
        layer.linear(Role::BetaAlpha, x)?.recut(2 * per_key).split(per_key)
    } else {
        (layer.linear(Role::Beta, x)?, layer.linear(Role::Alpha, x)?)
    };
    let time_step = a.recut(heads.values).plus(&layer.table(Role::TimeStep)?).map(Softplus);
    let alpha = time_step.times(&layer.table(Role::Decay)?).map(Exp);
    let beta = b.recut(heads.values).map(Sigmoid);
    Ok(Rows::join(&[alpha, beta]))
}
