//! The numbers of a model that the shapes of its tensors do not give.

use super::pooling::Pooling;
use super::role::Half;
use super::structure::{AttentionMask, Gating, Pairs, Routing};
use crate::container::Problem;

/// llama.cpp's own limit.
const MOST_LAYERS: usize = 512;

/// The limit on the number of heads, and on the size of a head. It is far above any model's, and
/// small enough that their products cannot overflow.
const MOST_IN_ATTENTION: usize = 1 << 16;

#[derive(Debug, Default)]
pub struct Hyperparameters {
    /// Never empty.
    pub layers: Vec<LayerShape>,
    /// The context length that the model was trained for, in tokens.
    pub context: usize,
    /// Added to the variance in a norm.
    pub epsilon: f32,
    pub scales: Scales,
    pub arrangement: Arrangement,
    /// GPT-NeoX's `use_parallel_residual`: whether attention and the FFN both read the layer's
    /// input.
    pub use_parallel_residual: bool,
    /// Cohere's `use_qk_norm`. None for a GGUF file, which has no such key.
    pub use_qk_norm: Option<bool>,

    pub mask: AttentionMask,
    /// With [`Pooling::Rank`] the model has its family's classifier, or in a GGUF file at least a
    /// part of it.
    pub pooling: Pooling,
    /// The name of each of the classifier's outputs. Empty for a GGUF file.
    pub labels: Vec<String>,
    /// The rows at the start of a checkpoint's position table that no token gets. RoBERTa numbers
    /// its positions from the id of its padding token plus one.
    pub unused_positions: usize,

    /// How many of the latest tokens a [`Mixer::Sliding`] layer sees. With a bidirectional mask it
    /// sees those that are at most half as many away, rounded down, on either side.
    pub swa_window: Option<usize>,
    /// A sliding window that transformers applies, but llama.cpp and requant do not, as in Mistral.
    /// Their results equal transformers' only on a text that fits in the window.
    pub ignored_window: Option<usize>,
    /// Whether the model does without its family's RoPE, as most of Granite 4 H do.
    pub is_rope_off: bool,
    pub rope: Option<Rope>,
    /// MiniMax's `rotary_dim`, which gives RoPE's length in a config with no `partial_rotary_factor`.
    pub rotary_dim: Option<usize>,
    /// The RoPE of the sliding-window layers, if it differs from that of the other layers.
    pub sliding_rope: Option<Rope>,
    /// How M-RoPE shares its pairs among time, height and width. On text it is plain RoPE.
    pub mrope_sections: Option<Vec<usize>>,
    /// How many of Qwen3-VL's first layers get a further input from the vision tower (DeepStack).
    pub deepstack_layers: Option<usize>,
    pub latent: Option<Latent>,
    pub delta_heads: Option<DeltaHeads>,
    pub mamba_heads: Option<MambaHeads>,

    /// How many experts each token goes through: the k of top-k.
    pub experts_used: usize,
    pub router: RouterSettings,
    /// The width that the experts of a latent MoE read and write: `moe_latent_size`.
    pub expert_latent_width: Option<usize>,

    /// The length of Gemma 4's per-layer embedding, or 0 if the model has none.
    pub per_layer_width: usize,
    /// Whether the model has neither an LM head nor an embedding that is tied to one.
    pub lacks_output: bool,
    /// Warnings about where llama.cpp computes this model differently from transformers, and about
    /// parts that were left out.
    pub caveats: Vec<String>,
    /// The reasons why llama.cpp could not run this checkpoint, although requant can. They refuse a
    /// conversion to GGUF, and no other job.
    pub conversion_obstacles: Vec<Problem>,
}

/// The form in which a model is run. A checkpoint and its GGUF conversion give the same logits, but
/// MLA's KV projection and DeltaNet's output projection get different inputs in the two. So
/// calibration has to run a model in the form that it is quantized in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arrangement {
    /// MLA's `kv_b_proj` is absorbed into Q and the output, and Qwen3.5's V heads are tiled.
    #[default]
    Gguf,
    /// `kv_b_proj` expands the latent into K and V, and the V heads are grouped.
    Checkpoint,
}

/// The numbers that a model states for its family's [`ForwardScaling`](super::structure::ForwardScaling). Each is
/// positive.
#[derive(Debug, Default)]
pub struct Scales {
    pub scores: Option<f32>,
    /// A further factor on the attention scores, for which GGUF has no key.
    pub score_correction: Option<f32>,
    pub temperature: Option<Temperature>,
    pub embedding: Option<f32>,
    pub residual: Option<f32>,
    pub logits: Option<f32>,
    pub score_softcap: Option<f32>,
    pub logit_softcap: Option<f32>,
}

/// Llama 4's attention temperature, which keeps attention sharp far into a text. Q is multiplied by
/// 1 + `beta` · ln(1 + ⌊position / `original_context`⌋).
#[derive(Clone, Copy, Debug)]
pub struct Temperature {
    pub beta: f32,
    pub original_context: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct LayerShape {
    pub mixer: Mixer,
    pub heads: Heads,
    /// Whether the layer has a dense FFN. In Gemma 4 it may have experts too.
    pub is_dense: bool,
    pub has_experts: bool,
    /// Whether the layer reuses the K and V of an earlier layer.
    pub shares_kv: bool,
    /// Whether the layer uses K's projection for V too.
    pub keys_are_values: bool,
    /// Whether the layer has no RoPE, although the model has (NoPE).
    pub skips_rope: bool,
    /// Whether the layer is for multi-token prediction. Such a layer is converted, but never run.
    pub is_mtp: bool,
}

/// How a layer mixes information between tokens: its kind of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    Full,
    /// Sliding-window attention (SWA).
    Sliding,
    DeltaNet,
    ShortConv,
    Mamba2,
    /// The layer is only an FFN.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// The number of Q heads.
    pub queries: usize,
    /// The number of KV heads. In GQA each serves an equal share of the Q heads.
    pub keys: usize,
    /// `head_dim`
    pub len: usize,
}

/// The sizes of MLA. Each head's K has two parts: one that comes from the latent, and one with RoPE
/// that all heads share.
#[derive(Clone, Copy, Debug)]
pub struct Latent {
    /// `q_lora_rank`, or 0 if Q comes from one matrix.
    pub query_rank: usize,
    /// `kv_lora_rank`
    pub kv_rank: usize,
    /// `qk_rope_head_dim`
    pub rope_len: usize,
    /// `v_head_dim`
    pub value_len: usize,
}

/// The heads of Gated DeltaNet. Each K head, with its Q head, serves an equal share of the V heads.
#[derive(Clone, Copy, Debug)]
pub struct DeltaHeads {
    pub keys: usize,
    pub values: usize,
    pub len: usize,
}

/// The heads of Mamba-2. The heads of a group share their B and C, as those of GQA share K and V.
#[derive(Clone, Copy, Debug, Default)]
pub struct MambaHeads {
    pub count: usize,
    pub len: usize,
    pub groups: usize,
    /// The length of B and C, and so of the state that each channel keeps: `d_state`.
    pub state_len: usize,
}

/// How an MoE router chooses and weights experts.
#[derive(Debug)]
pub struct RouterSettings {
    pub gating: Gating,
    pub groups: Option<ExpertGroups>,
    /// Whether the weights of the chosen experts are made to add up to 1: `norm_topk_prob`.
    pub normalizes: bool,
    /// A factor on the weights of the chosen experts: `routed_scaling_factor`.
    pub scale: f32,
}

/// The experts fall into `count` groups, and a token chooses only within the `used` best of them.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

/// RoPE (Su et al., 2021): pair i of a head rotates by base^(−2i/len) radians for each position.
#[derive(Debug)]
pub struct Rope {
    pub base: f64,
    /// How many values at the start of a head are rotated: llama.cpp's `n_rot`.
    pub len: usize,
    pub pairs: Pairs,
    pub scaling: RopeScaling,
}

/// How RoPE's frequencies are lowered for a longer context.
#[derive(Debug)]
pub enum RopeScaling {
    None,
    /// Every frequency is divided by this factor.
    Linear(f64),
    /// Each frequency is divided by its own number, as in Llama 3 and GGUF's `rope_freqs`.
    PerPair(Vec<f32>),
    Yarn(Yarn),
    /// LongRoPE (Ding et al., 2024): one list of divisors for texts within the original context,
    /// and another for longer ones.
    LongRope {
        short: Vec<f32>,
        long: Vec<f32>,
        original_context: usize,
        attention_factor: f64,
    },
}

/// YaRN (Peng et al., 2023).
#[derive(Clone, Copy, Debug)]
pub struct Yarn {
    pub factor: f64,
    pub original_context: usize,
    /// A pair that turns this many times or more within the original context keeps its frequency.
    pub beta_fast: f64,
    /// A pair that turns this many times or fewer is slowed by the whole `factor`.
    pub beta_slow: f64,
    /// With MLA, the attention scores are multiplied by the square of this value's
    /// [mscale](Self::mscale). Otherwise that divides the usual factor on Q and K. It is 0 if the
    /// model states none.
    pub mscale_all_dim: f64,
}

impl Yarn {
    /// The paper's betas.
    pub const BETA_FAST: f64 = 32.0;
    pub const BETA_SLOW: f64 = 1.0;

    /// 1 + 0.1 · `strength` · ln `factor`. The paper multiplies Q and K by this, with a strength of 1.
    pub fn mscale(self, strength: f64) -> f64 {
        1.0 + 0.1 * strength * self.factor.max(1.0).ln()
    }

    /// The factor on the rotated values of Q and K, in a model without MLA.
    pub fn attention_factor(self) -> f64 {
        self.mscale(1.0) / self.mscale(self.mscale_all_dim)
    }
}

impl Temperature {
    /// None for a `beta` of 0, which changes nothing.
    pub(super) fn new(beta: f64, original_context: usize) -> Result<Option<Self>, Problem> {
        if beta == 0.0 {
            return Ok(None);
        }
        if original_context == 0 {
            return Err("it has an attention temperature, but no original context length".into());
        }
        Ok(Some(Self { beta: beta as f32, original_context }))
    }

    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.original_context) as f32).ln_1p()
    }
}

impl RopeScaling {
    /// The GGUF tensors that hold the divisors of [`Self::PerPair`] and [`Self::LongRope`].
    pub const PER_PAIR_TENSOR: &str = "rope_freqs.weight";
    pub const SHORT_TENSOR: &str = "rope_factors_short.weight";
    pub const LONG_TENSOR: &str = "rope_factors_long.weight";
}

impl Hyperparameters {
    /// Every layer starts with full attention and a dense FFN.
    pub(super) fn new(
        layers: usize,
        heads: Heads,
        context: usize,
        epsilon: f64,
        routing: Routing,
    ) -> Result<Self, Problem> {
        if !(1..=MOST_LAYERS).contains(&layers) {
            return Err(format!("it has {layers} layers, and llama.cpp takes 1 to {MOST_LAYERS}"));
        }
        if !(0.0..1e30).contains(&epsilon) {
            return Err(format!("the epsilon of its norms ({epsilon}) is out of range"));
        }
        let layer = LayerShape {
            mixer: Mixer::Full,
            heads,
            is_dense: true,
            has_experts: false,
            shares_kv: false,
            keys_are_values: false,
            skips_rope: false,
            is_mtp: false,
        };
        Ok(Self {
            layers: vec![layer; layers],
            context,
            epsilon: epsilon as f32,
            router: RouterSettings::of(routing),
            ..Self::default()
        })
    }

    /// The heads of the last layer. Only in Gemma 4 do the layers' heads differ, and there the last
    /// layer has full attention.
    pub fn heads(&self) -> Heads {
        self.layers[self.layers.len() - 1].heads
    }

    /// The heads of the sliding-window layers, or those of the last layer if no layer slides.
    pub fn sliding_heads(&self) -> Heads {
        let sliding = self.layers.iter().find(|layer| layer.mixer == Mixer::Sliding);
        sliding.map_or(self.heads(), |layer| layer.heads)
    }

    /// How many values a recurrent layer carries from one token of a sequence to the next.
    pub fn recurrent_state_len(&self) -> usize {
        let of_delta_net = self.delta_heads.map(|heads| heads.value_width() * heads.len);
        let of_mamba = self.mamba_heads.map(|heads| heads.inner_width() * heads.state_len);
        of_delta_net.or(of_mamba).unwrap_or(0)
    }

    pub(super) fn set_heads(&mut self, heads: Heads) {
        for layer in &mut self.layers {
            layer.heads = heads;
        }
    }

    pub(super) fn set_mixers(&mut self, mixers: Vec<Mixer>) {
        for (layer, mixer) in self.layers.iter_mut().zip(mixers) {
            layer.mixer = mixer;
        }
    }

    /// Replaces the dense FFN with experts, from `first_layer` on.
    pub(super) fn use_experts(&mut self, first_layer: usize, per_token: usize) {
        self.experts_used = per_token;
        for layer in self.layers.iter_mut().skip(first_layer) {
            layer.is_dense = false;
            layer.has_experts = true;
        }
    }

    /// The number of the first full-attention layer, counted from 1.
    pub fn full_attention_period(&self) -> usize {
        1 + self.layers.iter().take_while(|layer| layer.mixer != Mixer::Full).count()
    }

    /// A family whose `usual` mask is causal can attend both ways only in layers of full attention.
    pub(super) fn check_mask(&self, usual: AttentionMask) -> Result<(), Problem> {
        if self.mask == usual || self.layers.iter().all(|layer| layer.mixer == Mixer::Full) {
            Ok(())
        } else {
            Err("its attention is not causal, which llama.cpp has only for a decoder whose layers all have full attention".into())
        }
    }

    /// For layers that start with full attention, how many there are before the next such layer.
    pub fn period_from_first_layer(&self) -> usize {
        1 + self.layers[1..].iter().take_while(|layer| layer.mixer != Mixer::Full).count()
    }

    /// Notes an obstacle to conversion unless exactly every n-th layer has full attention, which is
    /// all that most architectures of llama.cpp can describe.
    pub(super) fn require_period_for_gguf(&mut self) {
        let period = self.full_attention_period();
        let mut numbered = self.layers.iter().zip(1..);
        if numbered.any(|(layer, number)| (layer.mixer == Mixer::Full) != (number % period == 0)) {
            let obstacle = "its layer_types do not repeat, and llama.cpp needs them to";
            self.conversion_obstacles.push(obstacle.into());
        }
    }
}

impl LayerShape {
    /// The halves that the layer has, in the order in which they run.
    pub fn halves(self) -> &'static [Half] {
        if self.mixer == Mixer::None {
            &[Half::FeedForward]
        } else if self.is_dense || self.has_experts {
            &Half::BOTH
        } else {
            &[Half::Mixer]
        }
    }
}

impl Mixer {
    pub fn is_attention(self) -> bool {
        matches!(self, Self::Full | Self::Sliding)
    }
}

impl RouterSettings {
    fn of(routing: Routing) -> Self {
        let usual = Self::default();
        match routing {
            Routing::None | Routing::Softmax => usual,
            Routing::NormalizedSoftmax | Routing::BesideDense => Self { normalizes: true, ..usual },
            Routing::NormalizedSigmoid => {
                Self { gating: Gating::Sigmoid, normalizes: true, ..usual }
            }
            Routing::Stated { default_gating } => Self { gating: default_gating, ..usual },
        }
    }
}

impl Default for RouterSettings {
    fn default() -> Self {
        Self { gating: Gating::Softmax, groups: None, normalizes: false, scale: 1.0 }
    }
}

/// Returns a count of heads or a head's size unchanged, or an error if it is zero or absurdly
/// large.
pub(super) fn checked_size(name: &str, size: usize) -> Result<usize, Problem> {
    if (1..=MOST_IN_ATTENTION).contains(&size) {
        Ok(size)
    } else {
        Err(format!("its {name} ({size}) is not between 1 and {MOST_IN_ATTENTION}"))
    }
}

impl Heads {
    pub(super) fn new(queries: usize, keys: usize, len: usize) -> Result<Self, Problem> {
        checked_size("number of attention heads", queries)?;
        checked_size("number of KV heads", keys)?;
        checked_size("head_dim", len)?;
        if !queries.is_multiple_of(keys) {
            return Err(format!(
                "its number of attention heads ({queries}) is not a multiple of its number of KV heads ({keys})"
            ));
        }
        Ok(Self { queries, keys, len })
    }

    /// The length of a token's Q, over all heads.
    pub fn query_width(self) -> usize {
        self.queries * self.len
    }

    /// The length of a token's K, and of its V.
    pub fn kv_width(self) -> usize {
        self.keys * self.len
    }
}

impl DeltaHeads {
    /// Maps llama.cpp's tiled order of V heads to transformers' grouped order: for each of the
    /// `per_head` entries of each tiled head, it gives the entry's index in the grouped order. With
    /// K key heads and r value heads for each, tiled head j · K + k is grouped head k · r + j.
    pub fn grouped_order(self, per_head: usize) -> Vec<usize> {
        let grouped = |tiled: usize| tiled % self.keys * self.values_per_key() + tiled / self.keys;
        let entries = |tiled| grouped(tiled) * per_head..(grouped(tiled) + 1) * per_head;
        (0..self.values).flat_map(entries).collect()
    }

    pub(super) fn new(keys: usize, values: usize, len: usize) -> Result<Self, Problem> {
        checked_size("number of DeltaNet K heads", keys)?;
        checked_size("number of DeltaNet V heads", values)?;
        checked_size("DeltaNet head size", len)?;
        if !values.is_multiple_of(keys) {
            return Err(format!(
                "its number of DeltaNet V heads ({values}) is not a multiple of its number of K heads ({keys})"
            ));
        }
        Ok(Self { keys, values, len })
    }

    pub fn values_per_key(self) -> usize {
        self.values / self.keys
    }

    /// The length of a token's K, and of its Q.
    pub fn key_width(self) -> usize {
        self.keys * self.len
    }

    pub fn value_width(self) -> usize {
        self.values * self.len
    }

    pub fn qkv_width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

impl MambaHeads {
    pub(super) fn new(
        inner_width: usize,
        count: usize,
        groups: usize,
        state_len: usize,
    ) -> Result<Self, Problem> {
        checked_size("number of Mamba-2 heads", count)?;
        checked_size("number of Mamba-2 groups", groups)?;
        checked_size("Mamba-2 state size", state_len)?;
        let len = checked_size("Mamba-2 head size", inner_width / count)?;
        if !inner_width.is_multiple_of(count) {
            return Err(format!(
                "its Mamba-2 inner size ({inner_width}) is not a multiple of its number of heads ({count})"
            ));
        }
        if !count.is_multiple_of(groups) {
            return Err(format!(
                "its number of Mamba-2 heads ({count}) is not a multiple of its number of groups ({groups})"
            ));
        }
        Ok(Self { count, len, groups, state_len })
    }

    /// The length of a token's x, over all heads: `d_inner`.
    pub fn inner_width(self) -> usize {
        self.count * self.len
    }

    /// The length of a token's x, B and C together, which is what the convolution takes.
    pub fn xbc_width(self) -> usize {
        self.inner_width() + 2 * self.groups * self.state_len
    }
}

impl Rope {
    /// The base of RoPE that transformers and llama.cpp use if a model states none.
    pub(super) const USUAL_BASE: f64 = 10_000.0;

    pub(super) fn new(base: f64, len: usize, heads: Heads, pairs: Pairs) -> Result<Self, Problem> {
        if !(2..=heads.len).contains(&len) || len % 2 == 1 {
            return Err(format!(
                "its RoPE dimension ({len}) is not an even number from 2 to its head_dim ({})",
                heads.len
            ));
        }
        if !(f64::MIN_POSITIVE..=f32::MAX.into()).contains(&base) {
            return Err(format!("its RoPE base ({base:e}) is out of range"));
        }
        Ok(Self { base, len, pairs, scaling: RopeScaling::None })
    }

    pub(super) fn without_scaling(&self) -> Self {
        Self { scaling: RopeScaling::None, ..*self }
    }

    /// Radians per position for each pair, before any scaling.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.len / 2).map(|pair| self.base.powf(-2.0 * pair as f64 / self.len as f64) as f32)
    }
}
