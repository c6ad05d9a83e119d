//! Causal self-attention, within each sequence of tokens.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use crate::backend::cpu::Cpu;
use crate::model::{Heads, Pairs, Rope, RopeScaling};

/// Queries are taken this many at a time, each time with only the keys that they can see.
const QUERY_STEP: usize = 64;

/// The sine and cosine of each angle at each position.
pub struct Angles {
    table: Vec<(f32, f32)>,
    per_position: usize,
    pairs: Pairs,
}

impl Angles {
    pub fn new(rope: &Rope, positions: usize) -> Self {
        let divisor = |pair: usize| match &rope.scaling {
            RopeScaling::Linear(factor) => *factor as f32,
            RopeScaling::PerPair(divisors) => divisors[pair],
            _ => 1.0,
        };
        let frequencies: Vec<_> =
            rope.frequencies().zip(0..).map(|(it, i)| it / divisor(i)).collect();
        let at = |position| frequencies.iter().map(move |it| (it * position as f32).sin_cos());
        let table = (0..positions).flat_map(at).collect();
        Self { table, per_position: frequencies.len(), pairs: rope.pairs }
    }

    /// `x` has a row of `width` for each token of whole sequences.
    pub fn rotate(&self, x: &mut [f32], width: usize, head_len: usize) {
        x.par_chunks_mut(width).enumerate().for_each(|(token, row)| {
            let angles =
                &self.table[token * self.per_position % self.table.len()..][..self.per_position];
            for head in row.chunks_mut(head_len) {
                for (i, (sin, cos)) in angles.iter().enumerate() {
                    let (a, b) = if self.pairs == Pairs::Neighbours {
                        (2 * i, 2 * i + 1)
                    } else {
                        (i, i + angles.len())
                    };
                    (head[a], head[b]) =
                        (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
                }
            }
        });
    }
}

/// Queries, keys, values and `output` have a row for each token.
pub fn attend(
    cpu: Cpu,
    heads: Heads,
    sequence_len: usize,
    [q, k, v]: [MatRef<f32>; 3],
    output: &mut [f32],
) {
    output.par_chunks_mut(sequence_len * q.ncols()).enumerate().for_each(|(sequence, output)| {
        let mut rest = MatMut::from_row_major_slice_mut(output, sequence_len, q.ncols());
        let mut outputs = Vec::new();
        for _ in 0..heads.queries {
            let head;
            (head, rest) = rest.split_at_col_mut(heads.len);
            outputs.push(head);
        }
        outputs.into_par_iter().enumerate().for_each(|(head, output)| {
            let shared = head / (heads.queries / heads.keys);
            let parts = [(q, head), (k, shared), (v, shared)];
            let parts = parts.map(|(all, head)| {
                all.submatrix(sequence * sequence_len, head * heads.len, sequence_len, heads.len)
            });
            attend_in_head(cpu, parts, output);
        });
    });
}

fn attend_in_head(cpu: Cpu, [q, k, v]: [MatRef<f32>; 3], mut output: MatMut<f32>) {
    let (tokens, scale) = (q.nrows(), (q.ncols() as f32).sqrt().recip());
    let mut scores = vec![0.0; QUERY_STEP * tokens];
    for first in (0..tokens).step_by(QUERY_STEP) {
        let count = QUERY_STEP.min(tokens - first);
        let (seen, scores) = (first + count, &mut scores[..count * (first + count)]);
        let products = MatMut::from_row_major_slice_mut(scores, count, seen);
        let (queries, keys) = (q.subrows(first, count), k.subrows(0, seen));
        matmul(products, Accum::Replace, queries, keys.transpose(), scale, Par::Seq);
        for (row, position) in scores.chunks_mut(seen).zip(first..) {
            let (past, future) = row.split_at_mut(position + 1);
            cpu.softmax(past);
            future.fill(0.0);
        }
        let shares = MatRef::from_row_major_slice(scores, count, seen);
        let attended = output.as_mut().subrows_mut(first, count);
        matmul(attended, Accum::Replace, shares, v.subrows(0, seen), 1.0, Par::Seq);
    }
}
