//! Causal self-attention, within each chunk of tokens.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::network::{Heads, Rope};
use crate::backend::cpu::Cpu;

/// Queries are taken this many at a time, each time with only the keys that they can see.
const QUERY_STEP: usize = 64;

/// The sine and cosine of each angle at each position.
pub struct Angles {
    table: Vec<(f32, f32)>,
    per_position: usize,
    pairs_neighbours: bool,
}

impl Angles {
    pub fn new(rope: &Rope, positions: usize) -> Self {
        let at = |position: usize| {
            rope.frequencies.iter().map(move |it| (it * position as f32).sin_cos())
        };
        Self {
            table: (0..positions).flat_map(at).collect(),
            per_position: rope.frequencies.len(),
            pairs_neighbours: rope.pairs_neighbours,
        }
    }

    /// `x` has a row of `width` for each token of whole chunks.
    pub fn rotate(&self, x: &mut [f32], width: usize, head_len: usize) {
        x.par_chunks_mut(width).enumerate().for_each(|(token, row)| {
            let angles =
                &self.table[token * self.per_position % self.table.len()..][..self.per_position];
            for head in row.chunks_mut(head_len) {
                for (i, (sin, cos)) in angles.iter().enumerate() {
                    let (a, b) = if self.pairs_neighbours {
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
    chunk_len: usize,
    [q, k, v]: [MatRef<f32>; 3],
    output: &mut [f32],
) {
    output.par_chunks_mut(chunk_len * q.ncols()).enumerate().for_each(|(chunk, output)| {
        let mut rest = MatMut::from_row_major_slice_mut(output, chunk_len, q.ncols());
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
                all.submatrix(chunk * chunk_len, head * heads.len, chunk_len, heads.len)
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
        matmul(
            products,
            Accum::Replace,
            q.subrows(first, count),
            k.subrows(0, seen).transpose(),
            scale,
            Par::Seq,
        );
        for (row, position) in scores.chunks_mut(seen).zip(first..) {
            let (past, future) = row.split_at_mut(position + 1);
            cpu.softmax(past);
            future.fill(0.0);
        }
        let shares = MatRef::from_row_major_slice(scores, count, seen);
        matmul(
            output.as_mut().subrows_mut(first, count),
            Accum::Replace,
            shares,
            v.subrows(0, seen),
            1.0,
            Par::Seq,
        );
    }
}
