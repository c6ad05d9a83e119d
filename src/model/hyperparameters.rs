//! The numbers of a model that the shapes of its tensors do not give.

use crate::container::Problem;
use crate::container::gguf::Value;

#[derive(Debug, Default)]
pub struct Hyperparameters {
    pub layers: Vec<LayerShape>,
    /// The most tokens that it was trained to see.
    pub context: usize,
    /// How many of the latest tokens a [`Mixer::Sliding`] layer sees.
    pub sliding_window: Option<usize>,
    /// Added to the variance in a norm.
    pub epsilon: f32,
    pub rope: Option<Rope>,
    /// For the sliding layers, if they have one of their own.
    pub sliding_rope: Option<Rope>,
    /// A factor on the attention scores that llama.cpp has no key for.
    pub score_factor: Option<f32>,
    /// How many experts each token goes through.
    pub experts_used: usize,
    pub latent: Option<Latent>,
    /// Its "queries" are the heads of values, which outnumber those of keys.
    pub delta_heads: Option<Heads>,
    /// The length of each layer's own embedding, or 0.
    pub per_layer_width: usize,
    /// It has neither an output matrix nor an embedding that is tied to one.
    pub lacks_output: bool,
    /// Settings that only this family has, by their GGUF keys without the architecture.
    pub own_keys: Vec<(&'static str, Value)>,
    /// Where llama.cpp computes it otherwise than transformers does, and what was left out.
    pub caveats: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct LayerShape {
    pub mixer: Mixer,
    pub heads: Heads,
    pub is_dense: bool,
    pub has_experts: bool,
    /// It attends to the keys and values of an earlier layer.
    pub shares_kv: bool,
    /// Its keys also serve as its values.
    pub keys_are_values: bool,
}

/// How a layer lets tokens see each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    Full,
    Sliding,
    DeltaNet,
}

/// Multi-head latent attention (DeepSeek-V2, 2024). A head's key is a part from the latent, and then
/// a part with RoPE that all heads share.
#[derive(Clone, Copy, Debug)]
pub struct Latent {
    /// 0 if the queries come from one matrix.
    pub query_rank: usize,
    pub kv_rank: usize,
    pub rope_len: usize,
    pub value_len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Ding et al., 2024: divisors for contexts within the original one, and others for longer ones.
    LongRope { short: Vec<f32>, long: Vec<f32>, original_context: usize, attention_factor: f64 },
}

impl RopeScaling {
    /// Where GGUF keeps the numbers of [`Self::PerPair`].
    pub const TENSOR: &str = "rope_freqs.weight";
}

impl Hyperparameters {
    /// llama.cpp's own limit.
    const MOST_LAYERS: usize = 512;

    /// With layers that all have full attention and a dense feed-forward.
    pub(super) fn dense(
        layers: usize,
        heads: Heads,
        context: usize,
        epsilon: f64,
    ) -> Result<Self, Problem> {
        if !(1..=Self::MOST_LAYERS).contains(&layers) {
            return Err(format!("{layers} layers"));
        } else if !(0.0..1e30).contains(&epsilon) {
            return Err(format!("an epsilon of {epsilon} in its norms"));
        }
        let layer = LayerShape {
            mixer: Mixer::Full,
            heads,
            is_dense: true,
            has_experts: false,
            shares_kv: false,
            keys_are_values: false,
        };
        Ok(Self {
            layers: vec![layer; layers],
            context,
            epsilon: epsilon as f32,
            ..Self::default()
        })
    }

    /// Those of the last layer. Only in Gemma 4 do the layers differ, and there it is a full one.
    pub fn heads(&self) -> Heads {
        self.layers[self.layers.len() - 1].heads
    }

    /// Experts take the place of the feed-forward from this layer on.
    pub(super) fn use_experts(&mut self, first_layer: usize, per_token: usize) {
        self.experts_used = per_token;
        for layer in self.layers.iter_mut().skip(first_layer) {
            (layer.is_dense, layer.has_experts) = (false, true);
        }
    }

    /// The n for which every n-th layer, and no other, is a full one. Most architectures of
    /// llama.cpp can have only such a pattern.
    pub(super) fn period(&self) -> Result<usize, Problem> {
        let is_full = |layer: &LayerShape| layer.mixer == Mixer::Full;
        let period = 1 + self.layers.iter().position(is_full).unwrap_or(self.layers.len());
        let repeats = self.layers.iter().zip(1..).all(|(it, n)| is_full(it) == (n % period == 0));
        repeats.then_some(period).ok_or("layer_types that do not repeat".into())
    }

    /// One of its [own keys](Self::own_keys), where a flag is 0 or 1.
    pub fn number(&self, key: &str) -> Option<f32> {
        let value = self.own_keys.iter().rfind(|it| it.0 == key)?.1.to_json(0);
        value.as_f64().or(value.as_bool().map(Into::into)).map(|it| it as f32)
    }

    pub(super) fn set(&mut self, key: &'static str, value: Value) {
        self.own_keys.push((key, value));
    }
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
        } else if !(f64::MIN_POSITIVE..=f32::MAX.into()).contains(&base) {
            return Err(format!("a RoPE base of {base:e}"));
        }
        Ok(Self { base, len, pairs, scaling: RopeScaling::None })
    }

    /// Radians per position for each pair, before any scaling.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.len / 2).map(|pair| self.base.powf(-2.0 * pair as f64 / self.len as f64) as f32)
    }
}
