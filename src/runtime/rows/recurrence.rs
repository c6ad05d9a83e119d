//! The operations of linear attention, which go from each token of a sequence to the next.

use rayon::prelude::*;

use super::Rows;
use crate::model::Heads;

impl Rows {
    /// Each channel by itself, over the latest few tokens. `kernels` has a row for each channel.
    pub fn convolve(&self, kernels: &Self, sequence_len: usize) -> Self {
        let (taps, mut sums) = (kernels.width, self.zeros(self.tokens(), self.width));
        if let [Some(y), Some(x), Some(kernels)] = [&sums, self, kernels].map(Self::array) {
            y.convolve(x, kernels, taps, sequence_len);
            return sums;
        }
        sums.change_rows(|token, row| {
            for back in 0..taps.min(token % sequence_len + 1) {
                let terms = self.row(token - back).iter().zip(kernels.host().chunks(taps));
                row.iter_mut()
                    .zip(terms)
                    .for_each(|(sum, (x, kernel))| *sum += x * kernel[taps - 1 - back]);
            }
        });
        sums
    }

    /// Each head keeps a matrix S that maps keys to values. For each token it decays, S ← α S, and is
    /// corrected, S ← S + β k (v − Sᵀk)ᵀ. The output is Sᵀq.
    ///
    /// These rows have q, k and v, and `gates` has α and β. Neighbouring heads share a key, unless
    /// the heads go round the keys.
    pub fn delta_rule(
        &self,
        gates: &Self,
        heads: Heads,
        goes_round_keys: bool,
        sequence_len: usize,
    ) -> Self {
        let (Heads { queries, keys, len }, tokens) = (heads, self.tokens());
        if let Some((qkv, gates)) = self.array().zip(gates.array()) {
            let y = qkv.stream.zeros(tokens * queries * len);
            y.delta_rule(qkv, gates, sequence_len, [queries, keys, len], goes_round_keys);
            return Self::of_array(y, queries * len);
        }
        let run_head = |head: usize| {
            let key = if goes_round_keys { head % keys } else { head / (queries / keys) };
            let (mut outputs, mut state) = (vec![0.0; tokens * len], vec![0.0; len * len]);
            for (token, output) in outputs.chunks_mut(len).enumerate() {
                if token % sequence_len == 0 {
                    state.fill(0.0);
                }
                let parts = [key, keys + key, 2 * keys + head]
                    .map(|at| &self.row(token)[at * len..][..len]);
                step(
                    &mut state,
                    parts,
                    [head, queries + head].map(|at| gates.row(token)[at]),
                    output,
                );
            }
            Self::new(outputs, len)
        };
        Self::join(&(0..queries).into_par_iter().map(run_head).collect::<Vec<_>>())
    }
}

/// `state` has a row for each value of the key. `output` starts as zeros.
fn step(state: &mut [f32], [q, k, v]: [&[f32]; 3], [alpha, beta]: [f32; 2], output: &mut [f32]) {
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
