//! Rotary position embedding, with the scalings that lengthen a model's context.

use std::f64::consts::TAU;

use super::Rows;
use crate::model::{Pairs, Rope, RopeScaling};

/// The sine and cosine of each angle at each position.
pub struct Angles {
    pub table: Rows,
    pairs: Pairs,
}

impl Angles {
    /// With latent attention, YaRN's change of magnitude is in the scale of the scores instead.
    pub fn new(rope: &Rope, positions: usize, is_latent: bool) -> Self {
        let divisor = |pair: usize| match &rope.scaling {
            RopeScaling::None => 1.0,
            RopeScaling::Linear(factor) => *factor as f32,
            RopeScaling::PerPair(divisors) => divisors[pair],
            RopeScaling::LongRope { long, original_context, .. }
                if positions > *original_context =>
            {
                long[pair]
            }
            RopeScaling::LongRope { short, .. } => short[pair],
            RopeScaling::Yarn { factor, original_context } => {
                let slowed = yarn_ramp(rope, *original_context, pair);
                (1.0 - slowed + slowed / factor).recip() as f32
            }
        };
        let magnitude = match rope.scaling {
            RopeScaling::Yarn { factor, .. } if !is_latent => {
                1.0 + 0.1 * factor.max(1.0).ln() as f32
            }
            RopeScaling::LongRope { attention_factor, .. } => attention_factor as f32,
            _ => 1.0,
        };
        let frequencies: Vec<_> =
            rope.frequencies().zip(0..).map(|(it, i)| it / divisor(i)).collect();
        let at = |position| frequencies.iter().map(move |it| (it * position as f32).sin_cos());
        let table =
            (0..positions).flat_map(at).flat_map(|(sin, cos)| [magnitude * sin, magnitude * cos]);
        Self { table: Rows::new(table.collect(), 2 * frequencies.len()), pairs: rope.pairs }
    }

    /// Turns the start of each head. `x` has whole sequences.
    pub fn rotate(&self, mut x: Rows, head_len: usize) -> Rows {
        let (pairs, are_neighbours) = (self.table.width / 2, self.pairs == Pairs::Neighbours);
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

/// 0 for a pair that turns 32 times or more within the original context, and 1 for once or less.
fn yarn_ramp(rope: &Rope, original_context: usize, pair: usize) -> f64 {
    let pair_that_turns = |times: f64| {
        rope.len as f64 * (original_context as f64 / (times * TAU)).ln() / (2.0 * rope.base.ln())
    };
    let (low, high) = (
        pair_that_turns(32.0).floor().max(0.0),
        pair_that_turns(1.0).ceil().min(rope.len as f64 - 1.0),
    );
    ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
}
