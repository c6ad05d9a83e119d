//! RoPE, with the scalings that lengthen a model's context.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::activations::Rows;
use super::sequences::Sequences;
use crate::backend::gpu::Stream;
use crate::model::structure::Pairs;
use crate::model::{Rope, RopeScaling, Yarn};

pub struct Angles {
    /// A row for each position, with the sine and the cosine of each pair's angle.
    table: Rows,
    pairs: Pairs,
}

impl Angles {
    /// Builds the table for this many `positions`. With MLA, YaRN's mscale is left out, because it
    /// is part of the scale of the attention scores.
    pub fn new(rope: &Rope, positions: usize, has_mla: bool) -> Self {
        let magnitude = match rope.scaling {
            RopeScaling::Yarn(yarn) if !has_mla => yarn.attention_factor() as f32,
            RopeScaling::LongRope { attention_factor, .. } => attention_factor as f32,
            _ => 1.0,
        };
        let scaled = |(pair, frequency)| frequency / divisor(rope, positions, pair);
        let frequencies: Vec<f32> = rope.frequencies().enumerate().map(scaled).collect();
        let mut table = Vec::with_capacity(positions * rope.len);
        for position in 0..positions {
            for frequency in &frequencies {
                let (sin, cos) = (frequency * position as f32).sin_cos();
                table.extend([magnitude * sin, magnitude * cos]);
            }
        }
        Self { table: Rows::new(table, rope.len), pairs: rope.pairs }
    }

    /// Moves the table to a GPU, if there is one.
    pub fn on(self, stream: Option<&Arc<Stream>>) -> Self {
        Self { table: self.table.on(stream), ..self }
    }

    /// Applies RoPE to the leading rotary dimensions of each head.
    pub fn rotate(&self, x: Rows, head_len: usize, sequences: Sequences) -> Rows {
        if sequences.common_len() == Some(self.table.tokens()) {
            return self.rotate_in_turn(x, head_len);
        }
        let of_tokens = Self { table: self.table.gather(&sequences.positions()), ..*self };
        of_tokens.rotate_in_turn(x, head_len)
    }

    /// Rotates each token by the next row of the table, which starts again when it runs out.
    fn rotate_in_turn(&self, mut x: Rows, head_len: usize) -> Rows {
        let pairs = self.table.width / 2;
        let are_neighbours = self.pairs == Pairs::Neighbours;
        if let Some((y, angles)) = x.array().zip(self.table.array()) {
            y.rotate(angles, [x.width / head_len, head_len, pairs], are_neighbours);
            return x;
        }
        x.change_rows(|token, row| {
            let (angles, _) = self.table.row(token % self.table.tokens()).as_chunks();
            for head in row.chunks_mut(head_len) {
                for (i, [sin, cos]) in angles.iter().enumerate() {
                    let (a, b) = if are_neighbours { (2 * i, 2 * i + 1) } else { (i, i + pairs) };
                    (head[a], head[b]) =
                        (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
                }
            }
        });
        x
    }
}

/// The divisor that RoPE scaling applies to a pair's frequency, for a sequence of this many
/// `positions`.
fn divisor(rope: &Rope, positions: usize, pair: usize) -> f32 {
    match &rope.scaling {
        RopeScaling::None => 1.0,
        RopeScaling::Linear(factor) => *factor as f32,
        RopeScaling::PerPair(divisors) => divisors[pair],
        RopeScaling::LongRope { short, long, original_context, .. } => {
            if positions > *original_context { long[pair] } else { short[pair] }
        }
        RopeScaling::Yarn(yarn) => {
            let interpolated = yarn_ramp(rope, yarn, pair);
            (1.0 - interpolated + interpolated / yarn.factor).recip() as f32
        }
    }
}

/// YaRN's share of interpolation for a pair: 0 if the pair turns `beta_fast` times or more within
/// the original context, and 1 if it turns `beta_slow` times or fewer.
fn yarn_ramp(rope: &Rope, yarn: &Yarn, pair: usize) -> f64 {
    let Yarn { original_context, beta_fast, beta_slow, .. } = *yarn;
    let pair_that_turns = |times: f64| {
        rope.len as f64 * (original_context as f64 / (times * TAU)).ln() / (2.0 * rope.base.ln())
    };
    let low = pair_that_turns(beta_fast).floor().max(0.0);
    let high = pair_that_turns(beta_slow).ceil().min(rope.len as f64 - 1.0);
    ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
}
