//! Mamba-2 (Dao and Gu, 2024), the state-space layer of Nemotron-H and Granite 4 H.

use super::layer::Layer;
use crate::backend::formula::Unary::{Exp, Silu, Softplus};
use crate::error::Result;
use crate::model::Role;
use crate::runtime::rows::{Rows, SelectiveScan};

/// Returns the input of the output projection.
pub fn run(layer: Layer, input: &Rows) -> Result<Rows> {
    let heads = layer.hyperparameters().mamba_heads.expect("a Mamba-2 layer has its heads");

    // One projection gives the gate z, then x, B and C, and then a time step for each head.
    let projected = layer.linear(Role::MambaInput, input)?;
    let first_time_step = heads.inner_width() + heads.xbc_width();
    let z = projected.columns(0..heads.inner_width());
    let xbc = projected.columns(heads.inner_width()..first_time_step);
    let time_steps = projected.columns(first_time_step..projected.width);
    drop(projected);

    let convolved = layer.convolve(Role::MambaConvolution, &xbc)?.map(Silu);
    drop(xbc);

    // Δ = softplus(dt + dt_bias), and the state decays by exp(Δ A).
    let time_steps = time_steps.plus(&layer.table(Role::MambaTimeStep)?).map(Softplus);
    let a = layer.table(Role::MambaDecay)?.recut(heads.count);
    let decays = time_steps.clone().times(&a).map(Exp);
    let steps = Rows::join(&[decays, time_steps]);
    let y = layer.sequences.apply([&convolved, &steps], |[xbc, steps], sequence_len| {
        SelectiveScan { heads, sequence_len }.run(xbc, steps)
    });

    // D has one number for each head, so x is taken with a row for each head.
    let x = convolved.columns(0..heads.inner_width()).recut(heads.len);
    let skip = x.times(&layer.table(Role::MambaSkip)?).recut(heads.inner_width());
    layer.norm(Role::MambaNorm, y.plus(&skip).times(&z.map(Silu)))
}
