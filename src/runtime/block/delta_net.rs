//! Gated DeltaNet (Yang et al., 2024). Each head keeps a matrix S that maps keys to values. For each
//! token it decays, S ← α S, and is corrected, S ← S + β k (v − Sᵀk)ᵀ. The output is Sᵀq.

use rayon::prelude::*;

use super::{Block, sigmoid};
use crate::error::Result;
use crate::model::{Heads, Layout, Role};
use crate::runtime::rows::Rows;

impl Block<'_, '_> {
    pub(super) fn delta_net(&self, x: &Rows) -> Result<Rows> {
        let (operations, modules) = (self.operations, self.modules());
        let heads = operations.model.hyperparameters.delta_heads.unwrap_or(self.shape().heads);
        let (ratio, [_, keys, _], Heads { len, .. }) =
            (heads.queries / heads.keys, heads.widths(), heads);
        let qkv = operations.activate(self.convolve(&self.linear(Role::DeltaQkv, x)?)?);
        let qkv = qkv.map_rows(|_, row| row[..2 * keys].chunks_mut(len).for_each(to_unit_length));

        let (beta, alpha) = match modules.get(Role::BetaAlpha) {
            Some(_) => self.linear(Role::BetaAlpha, x)?.recut(2 * ratio).split(ratio),
            None => (self.linear(Role::Beta, x)?, self.linear(Role::Alpha, x)?),
        };
        let (steps, decays) =
            (modules[Role::TimeStep].read_rows(0..1)?, modules[Role::Decay].read_rows(0..1)?);
        let beta = beta.recut(heads.queries).map(sigmoid);
        let alpha = alpha.recut(heads.queries).map_rows(|_, row| {
            for (head, it) in row.iter_mut().enumerate() {
                *it = (decays[head] * softplus(*it + steps[head])).exp();
            }
        });

        let goes_round_keys = operations.model.family.layout == Layout::ValuesByKey;
        let run_head = |head: usize| {
            let key = len * if goes_round_keys { head % heads.keys } else { head / ratio };
            let (mut output, mut state) = (Rows::zeros(x.tokens(), len), vec![0.0; len * len]);
            for (token, output) in output.values.chunks_mut(len).enumerate() {
                if token % operations.sequence_len == 0 {
                    state.fill(0.0);
                }
                let parts =
                    [key, keys + key, 2 * keys + head * len].map(|at| &qkv.row(token)[at..][..len]);
                delta_rule(
                    &mut state,
                    parts,
                    [alpha.row(token)[head], beta.row(token)[head]],
                    output,
                );
            }
            output
        };
        let mixed =
            Rows::join(&(0..heads.queries).into_par_iter().map(run_head).collect::<Vec<_>>());
        let mixed = self.norm(Role::DeltaNorm, mixed.times((len as f32).sqrt().recip()))?;
        let gate = operations.activate(self.linear(Role::DeltaGate, x)?);
        self.linear(Role::DeltaOutput, &mixed.zip(&gate, |it, gate| it * gate))
    }

    /// Each channel by itself, over the latest few tokens.
    fn convolve(&self, x: &Rows) -> Result<Rows> {
        let kernels = &self.modules()[Role::Convolution];
        let (taps, kernels) = (kernels.weights.columns, kernels.read_rows(0..x.width)?);
        Ok(Rows::from_fn(x.tokens(), x.width, |token, row| {
            for back in 0..taps.min(token % self.operations.sequence_len + 1) {
                let terms = x.row(token - back).iter().zip(kernels.chunks(taps));
                row.iter_mut()
                    .zip(terms)
                    .for_each(|(sum, (x, kernel))| *sum += x * kernel[taps - 1 - back]);
            }
        }))
    }
}

/// `state` has a row for each value of the key. `output` starts as zeros.
fn delta_rule(
    state: &mut [f32],
    [q, k, v]: [&[f32]; 3],
    [alpha, beta]: [f32; 2],
    output: &mut [f32],
) {
    let mut error = v.to_vec();
    for (row, k) in state.chunks_mut(v.len()).zip(k) {
        for (it, error) in row.iter_mut().zip(&mut error) {
            *it *= alpha;
            *error -= *it * k;
        }
    }
    for (row, (k, q)) in state.chunks_mut(v.len()).zip(k.iter().zip(q)) {
        for ((it, error), output) in row.iter_mut().zip(&error).zip(&mut *output) {
            *it += beta * k * error;
            *output += *it * q;
        }
    }
}

fn to_unit_length(x: &mut [f32]) {
    let scale = (x.iter().map(|it| it * it).sum::<f32>() + 1e-6).sqrt().recip();
    x.iter_mut().for_each(|it| *it *= scale);
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
