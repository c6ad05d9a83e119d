//! Causal self-attention, within each sequence of tokens: softmax(scale · Q Kᵀ) V.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::{CPU, Rows};
use crate::backend::formula::Unary;
use crate::backend::gpu::{Array, Product, View};
use crate::model::Heads;

/// Queries are taken this many at a time, each time with only the keys that they can see.
const QUERY_STEP: usize = 64;

/// On a GPU all heads go together, with as many queries as give this many scores.
const MOST_SCORES: usize = 1 << 23;

pub struct Attention {
    pub heads: Heads,
    pub sequence_len: usize,
    pub scale: f32,
    /// How many tokens a query sees, its own included.
    pub window: usize,
    /// Scores become cap · tanh(score / cap).
    pub cap: Option<f32>,
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<Vec<f32>>,
    pub has_alibi: bool,
}

impl Attention {
    pub fn attend(&self, [q, k, v]: [&Rows; 3]) -> Rows {
        let Self { heads, sequence_len, .. } = *self;
        let value_len = v.width / heads.keys;
        let mut output = q.zeros(q.tokens(), heads.queries * value_len);
        if let [Some(q), Some(k), Some(v), Some(y)] = [q, k, v, &output].map(Rows::array) {
            self.attend_on_gpu([q, k, v, y], value_len);
            return output;
        }
        let width = output.width;
        output.host_mut().par_chunks_mut(sequence_len * width).enumerate().for_each(
            |(sequence, output)| {
                let mut rest = MatMut::from_row_major_slice_mut(output, sequence_len, width);
                let mut outputs = Vec::new();
                for _ in 0..heads.queries {
                    let head;
                    (head, rest) = rest.split_at_col_mut(value_len);
                    outputs.push(head);
                }
                outputs.into_par_iter().enumerate().for_each(|(head, output)| {
                    let shared = head / (heads.queries / heads.keys);
                    let parts =
                        [(q, head, heads.len), (k, shared, heads.len), (v, shared, value_len)];
                    let parts = parts.map(|(all, head, len)| {
                        all.matrix().submatrix(
                            sequence * sequence_len,
                            head * len,
                            sequence_len,
                            len,
                        )
                    });
                    self.attend_in_head(head, parts, output);
                });
            },
        );
        output
    }

    fn attend_on_gpu(&self, [q, k, v, y]: [&Array; 4], value_len: usize) {
        let Self { heads: Heads { queries: heads, keys, len }, sequence_len, window, .. } = *self;
        let slope = |head| if self.has_alibi { alibi_slope(head, heads) } else { 0.0 };
        let sink = |head: usize| self.sinks.as_ref().map_or(-1e30, |it| it[head]);
        let of_heads = y.stream.upload(&Vec::from_iter((0..heads).map(|it| [slope(it), sink(it)])));
        let step = (MOST_SCORES / (heads * sequence_len)).clamp(1, 256);
        let by_head = |array, token: usize, heads: usize, len| View {
            array,
            first: token * heads * len,
            strides: [heads * len, 1, len],
        };
        for start in (0..q.len() / (heads * len)).step_by(sequence_len) {
            for first in (0..sequence_len).step_by(step) {
                let (count, oldest) =
                    (step.min(sequence_len - first), (first + 1).saturating_sub(window));
                let seen = first + count - oldest;
                let all = y.stream.zeros(heads * count * seen);
                let scores = View { array: &all, first: 0, strides: [seen, 1, count * seen] };
                let sizes = Product {
                    members: heads,
                    sharing: heads / keys,
                    scale: self.scale,
                    ..Product::new(count, seen, len)
                };
                scores.add_product(
                    by_head(q, start + first, heads, len),
                    by_head(k, start + oldest, keys, len),
                    sizes,
                );
                all.softmax(&of_heads, [count, seen], window, self.cap);
                let values = by_head(v, start + oldest, keys, value_len).transposed();
                let sizes = Product { columns: value_len, depth: seen, scale: 1.0, ..sizes };
                by_head(y, start + first, heads, value_len).add_product(scores, values, sizes);
            }
        }
    }

    fn attend_in_head(&self, head: usize, [q, k, v]: [MatRef<f32>; 3], mut output: MatMut<f32>) {
        let tokens = q.nrows();
        let mut scores = vec![0.0; QUERY_STEP * tokens];
        for first in (0..tokens).step_by(QUERY_STEP) {
            let (count, oldest) =
                (QUERY_STEP.min(tokens - first), (first + 1).saturating_sub(self.window));
            let seen = first + count - oldest;
            let scores = &mut scores[..count * seen];
            let products = MatMut::from_row_major_slice_mut(scores, count, seen);
            let (queries, keys) = (q.subrows(first, count), k.subrows(oldest, seen));
            matmul(products, Accum::Replace, queries, keys.transpose(), self.scale, Par::Seq);
            for (row, end) in scores.chunks_mut(seen).zip(first + 1 - oldest..) {
                let start = end.saturating_sub(self.window);
                self.share_out(head, &mut row[start..end]);
                row[..start].fill(0.0);
                row[end..].fill(0.0);
            }
            let shares = MatRef::from_row_major_slice(scores, count, seen);
            let attended = output.as_mut().subrows_mut(first, count);
            matmul(attended, Accum::Replace, shares, v.subrows(oldest, seen), 1.0, Par::Seq);
        }
    }

    /// Turns the scores of one query, of which its own token's is the last, into shares.
    fn share_out(&self, head: usize, scores: &mut [f32]) {
        if let Some(cap) = self.cap {
            CPU.map(Unary::SoftCap(cap), scores);
        }
        if self.has_alibi {
            let slope = alibi_slope(head, self.heads.queries);
            scores
                .iter_mut()
                .rev()
                .zip(0..)
                .for_each(|(it, distance)| *it -= slope * distance as f32);
        }
        let Some(sinks) = &self.sinks else {
            CPU.softmax(scores);
            return;
        };
        let mut all = [scores, &sinks[head..=head]].concat();
        CPU.softmax(&mut all);
        scores.copy_from_slice(&all[..scores.len()]);
    }
}

/// Powers of 2^(−8/n) for the first n heads, where n is a power of two. Any more lie in between.
fn alibi_slope(head: usize, heads: usize) -> f32 {
    let n = 1 << heads.ilog2();
    let step = if head < n { head as f32 + 1.0 } else { (head - n) as f32 + 0.5 };
    (-8.0 * step / n as f32).exp2()
}
