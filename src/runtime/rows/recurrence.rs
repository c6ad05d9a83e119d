//! The operations of linear attention, which go from each token of a sequence to the next.

use rayon::prelude::*;

use super::activations::Rows;
use crate::model::DeltaHeads;

/// A causal depthwise convolution: each channel alone, over the latest few tokens. `kernels` has a
/// row for each channel.
pub fn convolve(x: &Rows, kernels: &Rows, sequence_len: usize) -> Rows {
    let taps = kernels.width;
    let mut sums = x.zeros(x.tokens(), x.width);
    if let [Some(y), Some(x), Some(kernels)] = [&sums, x, kernels].map(Rows::array) {
        y.convolve(x, kernels, taps, sequence_len);
        return sums;
    }
    sums.change_rows(|token, row| {
        for back in 0..taps.min(token % sequence_len + 1) {
            let terms = x.row(token - back).iter().zip(kernels.host().chunks(taps));
            for (sum, (value, kernel)) in row.iter_mut().zip(terms) {
                *sum += value * kernel[taps - 1 - back];
            }
        }
    });
    sums
}

/// The gated delta rule. Each V head keeps a state S that maps keys to values. For each token it
/// decays, S ← α S, and is corrected, S ← S + β k (v − Sᵀk)ᵀ. The output is Sᵀq.
pub struct DeltaRule {
    pub heads: DeltaHeads,
    /// Whether the V heads are tiled over the K heads (k0 k1 k0 k1), and not grouped (k0 k0 k1 k1).
    pub are_tiled: bool,
    pub sequence_len: usize,
}

/// The inputs of one head for one token.
struct HeadInput<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    alpha: f32,
    beta: f32,
}

impl DeltaRule {
    /// Runs the rule over whole sequences. A row of `gates` has α for every V head, and then β for
    /// every V head.
    pub fn run(&self, qkv: &Rows, gates: &Rows) -> Rows {
        let Self { heads, are_tiled, sequence_len } = *self;
        if let Some((inputs, gates)) = qkv.array().zip(gates.array()) {
            let y = inputs.stream.zeros(qkv.tokens() * heads.value_width());
            let sizes = [heads.values, heads.keys, heads.len];
            y.delta_rule(inputs, gates, sequence_len, sizes, are_tiled);
            return Rows::of_array(y, heads.value_width());
        }
        let outputs = (0..heads.values).into_par_iter().map(|head| self.run_head(head, qkv, gates));
        Rows::join(&outputs.collect::<Vec<_>>())
    }

    fn run_head(&self, head: usize, qkv: &Rows, gates: &Rows) -> Rows {
        let DeltaHeads { keys, values, len } = self.heads;
        let key_head =
            if self.are_tiled { head % keys } else { head / self.heads.values_per_key() };
        let mut outputs = vec![0.0; qkv.tokens() * len];
        let mut state = vec![0.0; len * len];
        for (token, output) in outputs.chunks_mut(len).enumerate() {
            if token % self.sequence_len == 0 {
                state.fill(0.0);
            }
            let head_at = |index: usize| &qkv.row(token)[index * len..][..len];
            let input = HeadInput {
                q: head_at(key_head),
                k: head_at(keys + key_head),
                v: head_at(2 * keys + head),
                alpha: gates.row(token)[head],
                beta: gates.row(token)[values + head],
            };
            step(&mut state, input, output);
        }
        Rows::new(outputs, len)
    }
}

/// Applies the delta rule for one token. `state` has a row for each element of k, and `output` must
/// start as zeros.
fn step(state: &mut [f32], input: HeadInput, output: &mut [f32]) {
    let HeadInput { q, k, v, alpha, beta } = input;
    let mut error = v.to_vec();
    for (row, k) in state.chunks_mut(v.len()).zip(k) {
        for (cell, error) in row.iter_mut().zip(&mut error) {
            *cell *= alpha;
            *error -= *cell * k;
        }
    }
    for (row, (k, q)) in state.chunks_mut(v.len()).zip(k.iter().zip(q)) {
        for ((cell, error), output) in row.iter_mut().zip(&error).zip(&mut *output) {
            *cell += beta * k * error;
            *output += *cell * q;
        }
    }
}
