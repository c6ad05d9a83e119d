//! Self-attention, within each sequence of tokens: softmax(scale · Q Kᵀ) V.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::activations::{CPU, Rows};
use super::sequences::Sequences;
use crate::backend::formula::Unary;
use crate::backend::gpu::{Array, ArrayView, PRODUCT_SIDE, Product, Scores};
use crate::model::Heads;

/// The CPU takes this many queries at a time, with only the keys that those queries can see.
const QUERY_STEP: usize = 64;

/// A GPU takes this many queries at a time, for as many heads as fit in [`MOST_SCORES`].
const GPU_QUERY_STEP: usize = 2 * PRODUCT_SIDE;
const MOST_SCORES: usize = 1 << 23;

pub struct Attention<'a> {
    pub heads: Heads,
    pub sequences: Sequences<'a>,
    pub scale: f32,
    pub window: Window,
    /// Scores become cap · tanh(score / cap).
    pub softcap: Option<f32>,
    /// Attention sinks: for each head, one more score in the softmax, which has no V.
    pub sinks: Option<Vec<f32>>,
    pub has_alibi: bool,
}

/// How many tokens a query sees on each side of its own.
#[derive(Clone, Copy)]
pub struct Window {
    pub behind: usize,
    pub ahead: usize,
}

impl Window {
    /// The causal mask. A `sliding` window counts the query's own token.
    pub fn causal(sliding: Option<usize>) -> Self {
        Self { behind: sliding.map_or(usize::MAX, |len| len.saturating_sub(1)), ahead: 0 }
    }

    /// An encoder's mask. Half of a `sliding` window is on each side of the query, as with
    /// llama.cpp's `LLAMA_SWA_TYPE_SYMMETRIC`.
    pub fn symmetric(sliding: Option<usize>) -> Self {
        let reach = sliding.map_or(usize::MAX, |len| len / 2);
        Self { behind: reach, ahead: reach }
    }

    /// The keys that any of the `queries` sees, in a sequence of `len` tokens.
    fn keys_of(self, queries: Range<usize>, len: usize) -> Range<usize> {
        queries.start.saturating_sub(self.behind)..queries.end.saturating_add(self.ahead).min(len)
    }
}

struct Qkv<T> {
    q: T,
    k: T,
    v: T,
}

impl Attention<'_> {
    pub fn attend(&self, q: &Rows, k: &Rows, v: &Rows) -> Rows {
        let Self { heads, sequences, .. } = *self;
        let value_len = v.width / heads.keys;
        let mut output = q.blank(q.tokens(), heads.queries * value_len);
        if let [Some(q), Some(k), Some(v), Some(y)] = [q, k, v, &output].map(Rows::array) {
            let heads_at_once = heads_at_once(heads, sequences.longest());
            self.attend_on_gpu(Qkv { q, k, v }, y, value_len, heads_at_once);
            return output;
        }
        let width = output.width;
        let mut rest = output.host_mut();
        let mut outputs = Vec::new();
        for tokens in sequences.ranges() {
            let (own, later) = rest.split_at_mut(tokens.len() * width);
            outputs.push((tokens, own));
            rest = later;
        }
        outputs.into_par_iter().for_each(|(tokens, output)| {
            let first = tokens.start;
            let sequence_len = tokens.len();
            let output = MatMut::from_row_major_slice_mut(output, sequence_len, width);
            output.par_col_chunks_mut(value_len).enumerate().for_each(|(head, output)| {
                let kv_head = head / (heads.queries / heads.keys);
                let inputs = Qkv {
                    q: q.matrix().submatrix(first, head * heads.len, sequence_len, heads.len),
                    k: k.matrix().submatrix(first, kv_head * heads.len, sequence_len, heads.len),
                    v: v.matrix().submatrix(first, kv_head * value_len, sequence_len, value_len),
                };
                self.attend_in_head(head, inputs, output);
            });
        });
        output
    }

    fn attend_on_gpu(
        &self,
        inputs: Qkv<&Array>,
        y: &Array,
        value_len: usize,
        heads_at_once: usize,
    ) {
        let Qkv { q, k, v } = inputs;
        let Self { heads, sequences, window, softcap: cap, .. } = *self;
        let sharing = heads.queries / heads.keys;
        let slope = |head| if self.has_alibi { alibi_slope(head, heads.queries) } else { 0.0 };
        let sink = |head: usize| self.sinks.as_ref().map_or(-1e30, |sinks| sinks[head]);
        let of_heads: Vec<_> = (0..heads.queries).map(|head| [slope(head), sink(head)]).collect();
        let of_heads = y.stream.upload(&of_heads);
        // Views an array as one matrix for each head, starting at `head` and at row `token`.
        let by_head = |array, token: usize, head: usize, heads: usize, len| ArrayView {
            array,
            first: (token * heads + head) * len,
            strides: [heads * len, 1, len],
        };
        let attend = |sequence: &Range<usize>, first: usize, first_head: usize| {
            let start = sequence.start;
            let queries = GPU_QUERY_STEP.min(sequence.len() - first);
            let seen = window.keys_of(first..first + queries, sequence.len());
            let oldest = seen.start;
            let keys = seen.len();
            let members = heads_at_once.min(heads.queries - first_head);
            let kv_head = first_head / sharing;

            let all = y.stream.zeros(members * queries * keys);
            let scores = ArrayView { array: &all, first: 0, strides: [keys, 1, queries * keys] };
            let sizes = Product { members, sharing, ..Product::new(queries, keys, heads.len) };
            scores.add_product(
                by_head(q, start + first, first_head, heads.queries, heads.len),
                by_head(k, start + oldest, kv_head, heads.keys, heads.len),
                Product { scale: self.scale, ..sizes },
            );
            let Window { behind, ahead } = window;
            let first_own = first - oldest;
            let shape = Scores { first_head, queries, keys, first_own, behind, ahead, cap };
            all.softmax(&of_heads, shape);
            by_head(y, start + first, first_head, heads.queries, value_len).add_product(
                scores,
                by_head(v, start + oldest, kv_head, heads.keys, value_len).transposed(),
                Product { columns: value_len, depth: keys, ..sizes },
            );
        };
        for sequence in sequences.ranges() {
            for first in (0..sequence.len()).step_by(GPU_QUERY_STEP) {
                for first_head in (0..heads.queries).step_by(heads_at_once) {
                    attend(&sequence, first, first_head);
                }
            }
        }
    }

    fn attend_in_head(&self, head: usize, inputs: Qkv<MatRef<f32>>, mut output: MatMut<f32>) {
        let Qkv { q, k, v } = inputs;
        let tokens = q.nrows();
        let mut scores = vec![0.0; QUERY_STEP * tokens];
        for first in (0..tokens).step_by(QUERY_STEP) {
            let count = QUERY_STEP.min(tokens - first);
            let keys = self.window.keys_of(first..first + count, tokens);
            let oldest = keys.start;
            let seen = keys.len();
            let scores = &mut scores[..count * seen];
            let products = MatMut::from_row_major_slice_mut(scores, count, seen);
            let keys = k.subrows(oldest, seen).transpose();
            matmul(products, Accum::Replace, q.subrows(first, count), keys, self.scale, Par::Seq);
            for (row, own) in scores.chunks_mut(seen).zip(first - oldest..) {
                let Range { start, end } = self.window.keys_of(own..own + 1, seen);
                self.softmax(head, &mut row[start..end], own - start);
                row[..start].fill(0.0);
                row[end..].fill(0.0);
            }
            let weights = MatRef::from_row_major_slice(scores, count, seen);
            let attended = output.as_mut().subrows_mut(first, count);
            matmul(attended, Accum::Replace, weights, v.subrows(oldest, seen), 1.0, Par::Seq);
        }
    }

    /// Softmax over one query's row, with softcap, ALiBi and sinks. The score at `own` is for the
    /// query's own token.
    fn softmax(&self, head: usize, scores: &mut [f32], own: usize) {
        if let Some(cap) = self.softcap {
            CPU.map(Unary::SoftCap(cap), scores);
        }
        if self.has_alibi {
            let slope = alibi_slope(head, self.heads.queries);
            for (key, score) in scores.iter_mut().enumerate() {
                *score -= slope * key.abs_diff(own) as f32;
            }
        }
        let Some(sinks) = &self.sinks else {
            CPU.softmax(scores);
            return;
        };
        let mut with_sink = [scores, &sinks[head..=head]].concat();
        CPU.softmax(&mut with_sink);
        scores.copy_from_slice(&with_sink[..scores.len()]);
    }
}

/// How many Q heads a GPU takes together. With GQA, the count is a multiple or a divisor of the
/// number of Q heads per KV head.
fn heads_at_once(heads: Heads, sequence_len: usize) -> usize {
    let sharing = heads.queries / heads.keys;
    let most = (MOST_SCORES / (GPU_QUERY_STEP * sequence_len)).min(heads.queries);
    let is_even = |count: &usize| count.is_multiple_of(sharing) || sharing.is_multiple_of(*count);
    (1..=most).rev().find(is_even).unwrap_or(1)
}

/// How many scores a GPU holds at one time.
pub fn most_scores(heads: usize, sequence_len: usize) -> usize {
    let of_head = GPU_QUERY_STEP.min(sequence_len) * sequence_len;
    (heads * of_head).min(MOST_SCORES.max(of_head))
}

/// ALiBi's slope for a head. With n the largest power of two up to `heads`, the first n slopes are
/// the powers of 2^(−8/n). The slopes of any further heads lie between those.
fn alibi_slope(head: usize, heads: usize) -> f32 {
    let n = 1 << heads.ilog2();
    let step = if head < n { head as f32 + 1.0 } else { (head - n) as f32 + 0.5 };
    (-8.0 * step / n as f32).exp2()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::Gpu;
    use crate::backend::synthetic::weights;
    use crate::backend::testing::adapter;

    #[test]
    fn a_long_context_takes_fewer_heads_at_once_and_gives_the_same() {
        let heads = Heads { queries: 12, keys: 3, len: 4 };
        let counts = [512, 3000, 8192, 10_000, 1 << 17].map(|len| heads_at_once(heads, len));
        assert_eq!(counts, [12, 8, 4, 2, 1]);

        let Some(adapter) = adapter() else { return };
        let stream = Gpu::open(&adapter).unwrap().stream().unwrap();
        let tokens = GPU_QUERY_STEP + 5;
        let attention = Attention {
            heads,
            sequences: Sequences(&[tokens]),
            scale: 300.0,
            window: Window::causal(Some(100)),
            softcap: None,
            sinks: Some((0..12).map(|head| head as f32 / 4.0).collect()),
            has_alibi: true,
        };
        let mut seeds = 0..;
        let [q, k, v] = [heads.query_width(), heads.kv_width(), heads.kv_width()]
            .map(|width| Rows::new(weights(seeds.next().unwrap(), tokens * width), width));
        let expected = attention.attend(&q, &k, &v);
        let [q, k, v] = [q, k, v].map(|rows| stream.upload(rows.host()));
        for count in [8, 2] {
            let y = stream.zeros(q.len());
            attention.attend_on_gpu(Qkv { q: &q, k: &k, v: &v }, &y, heads.len, count);
            let is_close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-4;
            assert!(y.download().unwrap().iter().zip(expected.host()).all(is_close), "{count}");
        }
    }
}
