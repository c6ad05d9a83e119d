//! The recurrence of a state-space layer: ggml's `ssm_scan`.

use rayon::prelude::*;

use super::activations::Rows;
use crate::backend::gpu::ScanSizes;
use crate::model::MambaHeads;

/// Mamba-2's selective scan. Each head keeps a state S, which for each token becomes
/// exp(Δ A) S + Δ B xᵀ. The output is Sᵀ C.
pub struct SelectiveScan {
    pub heads: MambaHeads,
    pub sequence_len: usize,
}

/// The inputs of one head for one token.
struct HeadInput<'a> {
    x: &'a [f32],
    b: &'a [f32],
    c: &'a [f32],
    decay: f32,
    time_step: f32,
}

impl SelectiveScan {
    /// Runs the scan over whole sequences. A row of `xbc` has x for every head, then B for every
    /// group, and then C. A row of `steps` has exp(Δ A) for every head, and then Δ.
    pub fn run(&self, xbc: &Rows, steps: &Rows) -> Rows {
        let Self { heads, sequence_len } = *self;
        if let Some((inputs, steps)) = xbc.array().zip(steps.array()) {
            let MambaHeads { count, len, groups, state_len } = heads;
            let sizes = ScanSizes { sequence_len, heads: count, head_len: len, groups, state_len };
            let y = inputs.stream.zeros(xbc.tokens() * heads.inner_width());
            y.selective_scan(inputs, steps, sizes);
            return Rows::of_array(y, heads.inner_width());
        }
        let outputs = (0..heads.count).into_par_iter().map(|head| self.run_head(head, xbc, steps));
        Rows::join(&outputs.collect::<Vec<_>>())
    }

    fn run_head(&self, head: usize, xbc: &Rows, steps: &Rows) -> Rows {
        let MambaHeads { count, len, groups, state_len } = self.heads;
        let group = head / (count / groups);
        let first_b = self.heads.inner_width() + group * state_len;
        let first_c = first_b + groups * state_len;
        let mut outputs = vec![0.0; xbc.tokens() * len];
        let mut state = vec![0.0; state_len * len];
        for (token, output) in outputs.chunks_mut(len).enumerate() {
            if token % self.sequence_len == 0 {
                state.fill(0.0);
            }
            let row = xbc.row(token);
            let input = HeadInput {
                x: &row[head * len..][..len],
                b: &row[first_b..][..state_len],
                c: &row[first_c..][..state_len],
                decay: steps.row(token)[head],
                time_step: steps.row(token)[count + head],
            };
            step(&mut state, input, output);
        }
        Rows::new(outputs, len)
    }
}

/// Advances one head by one token. `output` must start as zeros. `state` has a row for each element
/// of B, so that the inner loop has no sum along it and can be vectorized.
fn step(state: &mut [f32], input: HeadInput, output: &mut [f32]) {
    let HeadInput { x, b, c, decay, time_step } = input;
    for (row, (b, c)) in state.chunks_exact_mut(x.len()).zip(b.iter().zip(c)) {
        let inflow = time_step * b;
        for ((cell, x), output) in row.iter_mut().zip(x).zip(&mut *output) {
            *cell = decay * *cell + inflow * x;
            *output += *cell * c;
        }
    }
}
