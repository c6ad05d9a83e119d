//! What a tensor is for, and what GGUF calls it.

/// The two halves of a layer, attention and the FFN. Each adds its output to the residual stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Half {
    /// Attention, or what a hybrid has in its place.
    Mixer,
    FeedForward,
}

impl Half {
    pub const BOTH: [Self; 2] = [Self::Mixer, Self::FeedForward];
}

/// The part of a model that a role belongs to. A layer has only some of the parts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// Before or after the layers.
    Outer,
    EveryLayer,
    Attention,
    /// Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3-Next and Qwen3.5.
    DeltaNet,
    /// LFM2's gated short convolution.
    ShortConv,
    /// Mamba-2 (Dao and Gu, 2024), a state-space layer.
    Mamba2,
    /// The FFN of a layer without MoE.
    Dense,
    /// The router and the experts of an MoE layer.
    Experts,
    /// What a layer for multi-token prediction has besides the modules of an ordinary one.
    Mtp,
}

/// How a model computes with a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// y = x Wᵀ + b
    Linear,
    /// A linear layer for each expert, or for each head.
    Stack,
    /// Rows that are looked up by token.
    Embedding,
    /// The gains of an RMSNorm or a LayerNorm.
    Norm,
    /// One row, which is added or multiplied element by element.
    Vector,
    /// Several rows that are added or multiplied element by element, such as one for each position.
    Table,
}

struct Facts {
    part: Part,
    usage: Usage,
    gguf_name: &'static str,
}

macro_rules! roles {
    ($($part:ident { $($(#[$doc:meta])* $role:ident: $usage:ident = $gguf_name:literal,)+ })+) => {
        /// What a tensor is for. Linear modules that share their input are next to each other in
        /// this order.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Role { $($($(#[$doc])* $role,)+)+ }

        impl Role {
            pub const ALL: &[Self] = &[$($(Self::$role,)+)+];

            fn facts(self) -> Facts {
                match self {
                    $($(Self::$role => Facts {
                        part: Part::$part,
                        usage: Usage::$usage,
                        gguf_name: $gguf_name,
                    },)+)+
                }
            }
        }
    };
}

roles! {
    Outer {
        Embedding: Embedding = "token_embd.weight",
        Positions: Table = "position_embd.weight",
        TokenTypes: Table = "token_types.weight",
        EmbeddingNorm: Norm = "token_embd_norm.weight",
        /// Gemma 4 gives each layer a small embedding of its own.
        PerLayerEmbedding: Embedding = "per_layer_token_embd.weight",
        PerLayerInput: Linear = "per_layer_model_proj.weight",
        PerLayerInputNorm: Norm = "per_layer_proj_norm.weight",
        FinalNorm: Norm = "output_norm.weight",
        /// LFM2's final norm, which is named after the embedding that its LM head is tied to.
        FinalEmbeddingNorm: Norm = "token_embd_norm.weight",
        /// The LM head, which gives the logits.
        Output: Linear = "output.weight",
        /// The two Dense modules of sentence-transformers that EmbeddingGemma applies to its pooled
        /// embedding, one after the other, with no bias and no activation.
        FirstDense: Linear = "dense_2.weight",
        SecondDense: Linear = "dense_3.weight",
        /// The hidden layer of a [`Classifier`](super::structure::Classifier): BERT's pooler.
        ClassifierDense: Linear = "cls.weight",
        ClassifierNorm: Norm = "cls.norm.weight",
        /// A row for each label.
        ClassifierOutput: Linear = "cls.output.weight",
    }
    Attention {
        /// Q, K and V fused into one matrix.
        Qkv: Linear = "attn_qkv.weight",
        Query: Linear = "attn_q.weight",
        Key: Linear = "attn_k.weight",
        Value: Linear = "attn_v.weight",
        QueryNorm: Norm = "attn_q_norm.weight",
        KeyNorm: Norm = "attn_k_norm.weight",
        /// In MLA, an A matrix projects down to a latent and a B matrix up again.
        QueryA: Linear = "attn_q_a.weight",
        QueryANorm: Norm = "attn_q_a_norm.weight",
        QueryB: Linear = "attn_q_b.weight",
        KvA: Linear = "attn_kv_a_mqa.weight",
        KvANorm: Norm = "attn_kv_a_norm.weight",
        /// Exists only in [`Arrangement::Checkpoint`](super::Arrangement). GGUF has `KeyB` and
        /// `ValueB` in its place.
        KvB: Linear = "attn_kv_b.weight",
        KeyB: Stack = "attn_k_b.weight",
        ValueB: Stack = "attn_v_b.weight",
        /// Attention sinks: one more logit in each head's softmax, which has no V.
        Sinks: Vector = "attn_sinks.weight",
        AttentionOutput: Linear = "attn_output.weight",
    }
    DeltaNet {
        DeltaQkv: Linear = "attn_qkv.weight",
        DeltaGate: Linear = "attn_gate.weight",
        Convolution: Table = "ssm_conv1d.weight",
        BetaAlpha: Linear = "ssm_ba.weight",
        Beta: Linear = "ssm_beta.weight",
        Alpha: Linear = "ssm_alpha.weight",
        TimeStep: Vector = "ssm_dt.bias",
        /// −exp(`A_log`)
        Decay: Vector = "ssm_a",
        DeltaNorm: Norm = "ssm_norm.weight",
        DeltaOutput: Linear = "ssm_out.weight",
    }
    ShortConv {
        ShortConvInput: Linear = "shortconv.in_proj.weight",
        ShortConvolution: Table = "shortconv.conv.weight",
        ShortConvOutput: Linear = "shortconv.out_proj.weight",
    }
    Mamba2 {
        /// Gives z, x, B, C and dt, in that order.
        MambaInput: Linear = "ssm_in.weight",
        MambaConvolution: Table = "ssm_conv1d.weight",
        MambaTimeStep: Vector = "ssm_dt.bias",
        /// A, which is −exp(`A_log`).
        MambaDecay: Table = "ssm_a",
        /// D, the weight with which x passes by the state.
        MambaSkip: Table = "ssm_d",
        MambaNorm: Norm = "ssm_norm.weight",
        MambaOutput: Linear = "ssm_out.weight",
    }
    Dense {
        Gate: Linear = "ffn_gate.weight",
        Up: Linear = "ffn_up.weight",
        /// Gate and up fused into one matrix.
        GateUp: Linear = "ffn_up.weight",
        Down: Linear = "ffn_down.weight",
    }
    Experts {
        Router: Linear = "ffn_gate_inp.weight",
        RouterScale: Vector = "ffn_gate_inp.scale",
        /// A bias on the scores by which experts are chosen. It does not change the weights of
        /// their outputs.
        RouterBias: Vector = "exp_probs_b.bias",
        ExpertsNorm: Norm = "pre_ffw_norm_2.weight",
        /// In a latent MoE the experts work on a narrower vector, which `LatentUp` widens again.
        LatentDown: Linear = "ffn_latent_down.weight",
        ExpertGate: Stack = "ffn_gate_exps.weight",
        ExpertUp: Stack = "ffn_up_exps.weight",
        ExpertGateUp: Stack = "ffn_gate_up_exps.weight",
        ExpertDown: Stack = "ffn_down_exps.weight",
        ExpertScale: Vector = "ffn_down_exps.scale",
        LatentUp: Linear = "ffn_latent_up.weight",
        ExpertsPostNorm: Norm = "post_ffw_norm_2.weight",
        /// The norm after a dense FFN that runs beside the experts.
        DensePostNorm: Norm = "post_ffw_norm_1.weight",
        SharedRouter: Linear = "ffn_gate_inp_shexp.weight",
        SharedGate: Linear = "ffn_gate_shexp.weight",
        SharedUp: Linear = "ffn_up_shexp.weight",
        SharedDown: Linear = "ffn_down_shexp.weight",
    }
    Mtp {
        MtpEmbeddingNorm: Norm = "nextn.enorm.weight",
        MtpHiddenNorm: Norm = "nextn.hnorm.weight",
        /// Makes the layer's input from the next token's embedding and the last hidden state.
        MtpProjection: Linear = "nextn.eh_proj.weight",
        MtpFinalNorm: Norm = "nextn.shared_head_norm.weight",
    }
    EveryLayer {
        AttentionNorm: Norm = "attn_norm.weight",
        /// The norm after attention or before the FFN, depending on the family's `NormPlacement`.
        AttentionPostNorm: Norm = "post_attention_norm.weight",
        /// BERT normalizes after each residual addition.
        AttentionSumNorm: Norm = "attn_output_norm.weight",
        FfnNorm: Norm = "ffn_norm.weight",
        FfnPostNorm: Norm = "post_ffw_norm.weight",
        FfnSumNorm: Norm = "layer_output_norm.weight",
        PerLayerGate: Linear = "inp_gate.weight",
        PerLayerOutput: Linear = "proj.weight",
        PerLayerOutputNorm: Norm = "post_norm.weight",
        LayerScale: Vector = "layer_output_scale.weight",
        /// A tensor that no family here has.
        Other: Linear = "",
    }
}

impl Role {
    pub fn part(self) -> Part {
        self.facts().part
    }

    pub fn usage(self) -> Usage {
        self.facts().usage
    }

    pub fn is_norm(self) -> bool {
        self.usage() == Usage::Norm
    }

    pub fn is_of_classifier(self) -> bool {
        matches!(self, Self::ClassifierDense | Self::ClassifierNorm | Self::ClassifierOutput)
    }

    /// Whether this is a depthwise convolution, with a row of taps for each channel.
    pub fn is_convolution(self) -> bool {
        matches!(self, Self::Convolution | Self::ShortConvolution | Self::MambaConvolution)
    }

    /// The half of a layer that ends with this module, if it is an output projection.
    pub fn ends_half(self) -> Option<Half> {
        match self {
            Self::AttentionOutput
            | Self::DeltaOutput
            | Self::ShortConvOutput
            | Self::MambaOutput => Some(Half::Mixer),
            Self::Down => Some(Half::FeedForward),
            _ => None,
        }
    }

    /// The name of this role's tensor in GGUF, which is the same in every architecture.
    pub fn gguf_name(self, layer: Option<usize>) -> String {
        let name = self.facts().gguf_name;
        match layer {
            Some(layer) => format!("blk.{layer}.{name}"),
            None => name.into(),
        }
    }

    /// How llama-quantize classes a GGUF tensor of any architecture: its `tensor_get_category`.
    /// A fused matrix that includes V counts as V.
    pub fn of(name: &str) -> Self {
        const BY_SUBSTRING: [(&str, Role); 10] = [
            ("attn_qkv.weight", Role::Value),
            ("attn_qkv_gate.weight", Role::Value),
            ("attn_kv_b.weight", Role::Value),
            ("attn_v.weight", Role::Value),
            ("attn_k.weight", Role::Key),
            ("attn_q.weight", Role::Query),
            ("attn_output.weight", Role::AttentionOutput),
            ("ffn_up", Role::Up),
            ("ffn_gate", Role::Gate),
            ("ffn_down", Role::Down),
        ];
        match name {
            "output.weight" => Self::Output,
            "token_embd.weight" | "per_layer_token_embd.weight" => Self::Embedding,
            _ => BY_SUBSTRING
                .iter()
                .find(|(part, _)| name.contains(part))
                .map_or(Self::Other, |&(_, role)| role),
        }
    }
}
