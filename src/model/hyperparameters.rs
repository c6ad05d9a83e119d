//! The numbers of a model that the shapes of its tensors do not give.

use crate::container::Problem;

#[derive(Debug)]
pub struct Hyperparameters {
    pub layers: usize,
    /// The most tokens that it was trained to see.
    pub context: usize,
    /// How many of the latest tokens attention sees, if not all.
    pub sliding_window: Option<usize>,
    pub heads: Heads,
    /// Added to the variance in a norm.
    pub epsilon: f32,
    /// For a family that has RoPE.
    pub rope: Option<Rope>,
}

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub queries: usize,
    /// Each key and value serves an equal share of the queries.
    pub keys: usize,
    pub len: usize,
}

/// Rotary position embedding (Su et al., 2021): pair i of a head turns by base^(−2i/len) radians
/// for each position.
#[derive(Debug)]
pub struct Rope {
    pub base: f64,
    /// How many values at the start of a head are turned.
    pub len: usize,
    pub pairs: Pairs,
    pub scaling: RopeScaling,
}

/// Which values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairs {
    /// 2i and 2i + 1: ggml's `GGML_ROPE_TYPE_NORMAL`.
    Neighbours,
    /// i and i + len/2, as in transformers: ggml's `GGML_ROPE_TYPE_NEOX`.
    Halves,
}

/// How the frequencies are slowed for a longer context.
#[derive(Debug)]
pub enum RopeScaling {
    /// The plain frequencies.
    None,
    /// All are divided by this.
    Linear(f64),
    /// Each is divided by its own number, as in Llama 3 and GGUF's `rope_freqs`.
    PerPair(Vec<f32>),
    /// Peng et al., 2023, with the paper's other constants.
    Yarn { factor: f64, original_context: usize },
}

impl RopeScaling {
    /// Where GGUF keeps the numbers of [`Self::PerPair`].
    pub const TENSOR: &str = "rope_freqs.weight";
}

impl Heads {
    /// Far above any model's, and small enough to multiply.
    const MOST: usize = 1 << 16;

    pub(super) fn new(queries: usize, keys: usize, len: usize) -> Result<Self, Problem> {
        let is_sound = [queries, keys, len].iter().all(|it| (1..=Self::MOST).contains(it))
            && queries.is_multiple_of(keys);
        is_sound
            .then_some(Self { queries, keys, len })
            .ok_or(format!("{queries} heads of {len} values over {keys} keys"))
    }

    /// Of all the queries, keys and values of a token.
    pub fn widths(self) -> [usize; 3] {
        [self.queries, self.keys, self.keys].map(|count| count * self.len)
    }
}

impl Rope {
    pub(super) fn new(base: f64, len: usize, heads: Heads, pairs: Pairs) -> Result<Self, Problem> {
        if !(2..=heads.len).contains(&len) || len % 2 == 1 {
            return Err(format!("RoPE over {len} values in a head of {}", heads.len));
        }
        Ok(Self { base, len, pairs, scaling: RopeScaling::None })
    }

    /// Radians per position for each pair, before any scaling.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.len / 2).map(|pair| self.base.powf(-2.0 * pair as f64 / self.len as f64) as f32)
    }
}
