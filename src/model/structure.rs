//! The ways in which architectures differ. A [`Family`](super::Family) picks one variant of each
//! enum here, and the importers, the converter and the forward pass match on those.

use super::role::{Half, Role};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Norm {
    /// RMSNorm: x / √mean(x²) · gain
    Rms,
    /// RMSNorm whose gain is 1 + w. A checkpoint stores w, and GGUF stores the gain.
    RmsOnePlus,
    /// LayerNorm: (x − mean(x)) / √variance(x) · gain + bias
    Layer,
    LayerWithoutBias,
}

impl Norm {
    pub fn is_layer_norm(self) -> bool {
        matches!(self, Self::Layer | Self::LayerWithoutBias)
    }

    pub fn has_bias(self) -> bool {
        self == Self::Layer
    }
}

/// Where a layer has its norms. Below, f is attention or the FFN.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NormPlacement {
    /// Pre-norm: x + f(norm(x)). Some architectures of GGUF call the FFN's norm `ffn_norm`, and
    /// others `post_attention_norm`.
    Pre { ffn_norm: Role },
    /// ModernBERT: pre-norm, except that the first layer has no norm before attention, since the
    /// embedding's norm comes just before it.
    PreExceptFirst,
    /// GPT-NeoX: pre-norm, where with `use_parallel_residual` attention and the FFN both read the
    /// layer's input, each through its own norm.
    PreOrParallel,
    /// Cohere: x + attention(norm(x)) + FFN(norm(x)), with one norm for both.
    Parallel,
    /// Gemma: x + norm(f(norm(x)))
    Sandwich,
    /// OLMo 2: x + norm(f(x))
    AfterBranch,
    /// BERT's post-norm: norm(x + f(x))
    AfterResidual,
}

impl NormPlacement {
    pub const PRE: Self = Self::Pre { ffn_norm: Role::FfnNorm };

    /// The norm between the residual stream and this half of a layer, attention or the FFN.
    pub fn before(self, half: Half) -> Option<Role> {
        match (self, half) {
            (Self::AfterBranch | Self::AfterResidual, _) => None,
            (Self::Parallel, _) | (_, Half::Mixer) => Some(Role::AttentionNorm),
            (Self::Pre { ffn_norm }, Half::FeedForward) => Some(ffn_norm),
            (Self::PreExceptFirst | Self::PreOrParallel | Self::Sandwich, Half::FeedForward) => {
                Some(Role::FfnNorm)
            }
        }
    }

    /// The norm between the output of attention or the FFN, and its addition to the residual
    /// stream.
    pub fn after(self, half: Half) -> Option<Role> {
        match (self, half) {
            (Self::Sandwich | Self::AfterBranch, Half::Mixer) => Some(Role::AttentionPostNorm),
            (Self::Sandwich | Self::AfterBranch, Half::FeedForward) => Some(Role::FfnPostNorm),
            _ => None,
        }
    }

    /// The norm on the residual stream, once attention or the FFN has added to it.
    pub fn of_sum(self, half: Half) -> Option<Role> {
        match (self, half) {
            (Self::AfterResidual, Half::Mixer) => Some(Role::AttentionSumNorm),
            (Self::AfterResidual, Half::FeedForward) => Some(Role::FfnSumNorm),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Positions {
    /// NoPE. In a hybrid, the recurrent layers tell where a token is.
    None,
    /// Learned position embeddings, which are added to the token embedding.
    Learned,
    /// ALiBi (Press et al., 2021): a penalty on attention scores that grows with the distance.
    Alibi,
    /// RoPE. Where the checkpoint and GGUF pair the values differently, conversion permutes the
    /// rows of Q and K.
    Rope { in_checkpoint: Pairs, in_gguf: Pairs },
}

impl Positions {
    pub const NEOX_ROPE: Self = Self::Rope { in_checkpoint: Pairs::Halves, in_gguf: Pairs::Halves };
    pub const INTERLEAVED_ROPE: Self =
        Self::Rope { in_checkpoint: Pairs::Neighbours, in_gguf: Pairs::Neighbours };
}

/// Which values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairs {
    /// 2i and 2i + 1: ggml's `GGML_ROPE_TYPE_NORMAL`.
    Neighbours,
    /// i and i + len/2, as in transformers' `rotate_half`: ggml's `GGML_ROPE_TYPE_NEOX`.
    Halves,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AttentionMask {
    /// Each token sees only itself and earlier tokens, as in a decoder.
    #[default]
    Causal,
    /// Each token sees every token, as in an encoder.
    Bidirectional,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AttentionKind {
    /// MHA. transformers ignores `num_key_value_heads` and `head_dim` for such a family.
    MultiHead,
    /// MQA, with a single KV head. As with MHA, the config's `num_key_value_heads` and `head_dim`
    /// are ignored.
    MultiQuery,
    /// GQA, with `num_key_value_heads` KV heads.
    GroupedQuery,
    /// GQA in which Q's matrix also gives a sigmoid gate for each head's output.
    Gated,
    /// Gemma 4's GQA. V is normalized and may be K itself, the sliding layers have their own head
    /// size, and the last layers may reuse the K and V of earlier ones.
    SharedKv,
    /// MLA, multi-head latent attention (DeepSeek-V2, 2024).
    Latent,
}

/// The norm on Q and K, before RoPE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QkNorm {
    None,
    /// Each head is normalized alone, and all have the same gains.
    PerHead,
    /// Like `PerHead`, but only in a model that has the norms' tensors.
    PerHeadIfStored,
    /// Each head is normalized alone and has its own gains. llama.cpp loads these norms exactly
    /// when a model has at least `min_layers` layers.
    PerHeadWithOwnGains {
        min_layers: usize,
    },
    /// The whole projection is normalized as one vector.
    AcrossHeads,
}

/// Which layers have something other than full attention, as llama.cpp runs the architecture.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LayerPattern {
    /// Every layer has full attention. llama.cpp ignores any sliding window.
    Full,
    /// Every layer has full attention, and each `period`-th has no RoPE.
    Nope { period: usize },
    /// Sliding-window attention (SWA) in every layer except each `period`-th. A model may state
    /// another period.
    Sliding { period: usize, has_own_rope: bool },
    /// Like `Sliding`. All layers have the same base of RoPE, and only those with full attention
    /// have its scaling.
    SlidingUnscaled { period: usize },
    /// ModernBERT: the first of every `period` layers has full attention, and the others have SWA
    /// with its own RoPE. A model may state another period.
    SlidingAfterFull { period: usize },
    /// SWA with its own RoPE, in the layers that a GGUF file lists. `period` is used for a model
    /// that has no list.
    SlidingByList { period: usize },
    /// Gated DeltaNet in every layer except each n-th.
    DeltaNet,
    /// LFM2's short convolution, in the layers that a GGUF file gives no KV heads.
    ShortConv,
    /// Mamba-2, in the layers that a GGUF file gives no KV heads.
    Mamba2,
    /// Nemotron-H: a layer has only one of Mamba-2, attention and an FFN. A GGUF file gives KV
    /// heads only to the second kind, and an FFN's width only to the third.
    Mamba2OrFfn,
}

impl LayerPattern {
    pub fn has_mamba(self) -> bool {
        matches!(self, Self::Mamba2 | Self::Mamba2OrFfn)
    }

    /// Whether llama.cpp knows the layers without attention by their having 0 KV heads.
    pub fn is_told_by_kv_heads(self) -> bool {
        self == Self::ShortConv || self.has_mamba()
    }

    /// Whether the sliding layers have a RoPE of their own.
    pub fn has_sliding_rope(self) -> bool {
        matches!(
            self,
            Self::Sliding { has_own_rope: true, .. }
                | Self::SlidingAfterFull { .. }
                | Self::SlidingByList { .. }
        )
    }
}

/// What an FFN, dense or an expert, computes before its down projection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ffn {
    /// GELU(up), with no gate. GELU is always its tanh approximation, as in llama.cpp.
    Gelu,
    /// ReLU(up)², with no gate.
    SquaredRelu,
    /// SiLU(gate) · up
    SwiGlu,
    /// GELU(gate) · up
    GeGlu,
    /// gpt-oss: gate · σ(1.702 gate) · (up + 1), with both clamped at 7.
    ClampedSwiGlu,
}

/// How an MoE layer weights the top-k experts of a token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routing {
    /// The family has no experts.
    None,
    /// The weights come from a softmax over all the experts.
    Softmax,
    /// The weights come from a softmax over the chosen experts, so they add up to 1.
    NormalizedSoftmax,
    /// The weights are the sigmoids of the chosen experts' logits, divided by their sum.
    NormalizedSigmoid,
    /// Gemma 4: a softmax over the chosen experts, which run beside a dense FFN. The router, the
    /// experts and the dense FFN each read the residual stream through a norm of their own.
    BesideDense,
    /// DeepSeek: the model states its gating function, whether the weights are normalized, and a
    /// factor on them. Its first layers are dense, and its shared experts have no gate.
    Stated { default_gating: Gating },
}

/// What turns a router's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
}

/// The constant factors and soft caps of the forward pass. A model gives those that are `Stated`
/// in its [`Scales`](super::hyperparameters::Scales).
#[derive(Clone, Copy)]
pub struct ForwardScaling {
    pub scores: ScoreScale,
    /// Whether the model may state an [attention temperature](super::hyperparameters::Temperature).
    pub has_temperature: bool,
    pub embedding: EmbeddingScale,
    /// Whether the model states a factor on what attention and the FFN add to the residual stream.
    pub has_residual_scale: bool,
    pub logits: LogitScale,
    pub softcap: Softcap,
}

impl ForwardScaling {
    pub const USUAL: Self = Self {
        scores: ScoreScale::HeadDim,
        has_temperature: false,
        embedding: EmbeddingScale::One,
        has_residual_scale: false,
        logits: LogitScale::One,
        softcap: Softcap::None,
    };
}

/// The factor on Q Kᵀ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScoreScale {
    One,
    /// 1 / √`head_dim`
    HeadDim,
    /// 1 / √`head_dim`, except 1 / √(`hidden_size` / heads) in a model with exactly this many
    /// layers. That is how llama.cpp recognizes Gemma's 27B.
    HeadDimExceptAt {
        layers: usize,
    },
    Stated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EmbeddingScale {
    One,
    /// √`hidden_size`
    SqrtWidth,
    Stated,
}

/// What GGUF's `logit_scale` means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogitScale {
    One,
    StatedDivisor,
    StatedFactor,
}

/// Which values a model may soft-cap, as cap · tanh(x / cap).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Softcap {
    None,
    Logits,
    ScoresAndLogits,
}

/// How a reranker turns the final states of a pair's tokens into a score for each label. Below,
/// dense, norm and output are `cls`, `cls.norm` and `cls.output`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Classifier {
    /// llama.cpp cannot rerank with this architecture.
    None,
    /// BERT: output(tanh(dense(first token)))
    TanhOfFirst,
    /// ModernBERT: output(norm(GELU(dense(mean of the tokens))))
    GeluOfMean,
    /// Qwen3: softmax(output(last token))
    SoftmaxOfLast,
}

/// A way in which a checkpoint's tensor differs from GGUF's, which has a row for each output.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum RowLayout {
    /// transformers' `Conv1D` stores `[inputs, outputs]`.
    Conv1d,
    /// The fused QKV goes head by head (q0 k0 v0 q1 k1 v1). GGUF has all of Q, then K, then V.
    QkvByHead,
    /// DeltaNet's `in_proj_qkvz` has q, k, v and z for one K head after another. GGUF has two
    /// tensors: all of q, k and v, and all of z.
    QkvzByKeyHead,
    /// transformers groups DeltaNet's V heads by K head (k0 k0 k1 k1), and llama.cpp tiles them
    /// (k0 k1 k0 k1). This moves the rows of the inputs and the columns of `out_proj`.
    GroupedValueHeads,
    /// MLA's `kv_b_proj` has K and V for one head after another. GGUF has a stack of each, with
    /// K's matrices transposed.
    KvByHead,
    /// Where the experts are fused into one tensor, each has its gate rows and then its up rows.
    GateThenUp,
    /// The dense FFN or the shared expert has one tensor, with its gate rows and then its up rows.
    MlpGateThenUp,
    /// Mamba-2's A, D and norm are vectors. GGUF has a row of A and of D for each head, and a row
    /// of the norm for each group.
    FlatMambaVectors,
    /// Each expert's gate rows and up rows alternate.
    InterleavedGateUp,
    /// Experts in floats are stored as `[expert, inputs, outputs]`. Experts in MXFP4 are not
    /// transposed.
    TransposedExperts,
    /// Fused experts are [transposed](Self::TransposedExperts) on the hub, and transformers 5 may
    /// save them either way. Their shape tells which.
    ExpertsEitherWay,
}
