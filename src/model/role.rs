//! What a tensor is for, and what GGUF calls it for that.

/// The part of a model that a role belongs to. A layer has only some of the parts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// Before or after the layers.
    Outer,
    EveryLayer,
    Attention,
    /// Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3-Next and Qwen3.5.
    DeltaNet,
    Dense,
    Experts,
}

macro_rules! roles {
    ($($part:ident { $($(#[$doc:meta])* $role:ident $gguf:literal,)+ })+) => {
        /// Modules that share their input are neighbours.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Role { $($($(#[$doc])* $role,)+)+ }

        impl Role {
            pub const ALL: &[Self] = &[$($(Self::$role,)+)+];

            fn row(self) -> (Part, &'static str) {
                match self { $($(Self::$role => (Part::$part, $gguf),)+)+ }
            }
        }
    };
}

roles! {
    Outer {
        Embedding "token_embd.weight",
        Positions "position_embd.weight",
        TokenTypes "token_types.weight",
        EmbeddingNorm "token_embd_norm.weight",
        /// Gemma 4 gives each layer a small embedding of its own.
        PerLayerEmbedding "per_layer_token_embd.weight",
        PerLayerInput "per_layer_model_proj.weight",
        PerLayerInputNorm "per_layer_proj_norm.weight",
        FinalNorm "output_norm.weight",
        /// Gives the logits.
        Output "output.weight",
    }
    Attention {
        /// Queries, keys and values in one matrix.
        Qkv "attn_qkv.weight",
        Query "attn_q.weight",
        Key "attn_k.weight",
        Value "attn_v.weight",
        QueryNorm "attn_q_norm.weight",
        KeyNorm "attn_k_norm.weight",
        /// In DeepSeek's latent attention, A projects down to a low rank and B up again.
        QueryA "attn_q_a.weight",
        QueryANorm "attn_q_a_norm.weight",
        QueryB "attn_q_b.weight",
        KvA "attn_kv_a_mqa.weight",
        KvANorm "attn_kv_a_norm.weight",
        KeyB "attn_k_b.weight",
        ValueB "attn_v_b.weight",
        /// A logit for each head that takes its share of the softmax and has no value.
        Sinks "attn_sinks.weight",
        AttentionOutput "attn_output.weight",
    }
    DeltaNet {
        DeltaQkv "attn_qkv.weight",
        DeltaGate "attn_gate.weight",
        Convolution "ssm_conv1d.weight",
        BetaAlpha "ssm_ba.weight",
        Beta "ssm_beta.weight",
        Alpha "ssm_alpha.weight",
        TimeStep "ssm_dt.bias",
        /// −exp(`A_log`)
        Decay "ssm_a",
        DeltaNorm "ssm_norm.weight",
        DeltaOutput "ssm_out.weight",
    }
    Dense {
        Gate "ffn_gate.weight",
        Up "ffn_up.weight",
        /// Both in one matrix.
        GateUp "ffn_up.weight",
        Down "ffn_down.weight",
    }
    Experts {
        Router "ffn_gate_inp.weight",
        RouterScale "ffn_gate_inp.scale",
        /// Added to the scores by which experts are chosen, but not to their weights.
        RouterBias "exp_probs_b.bias",
        ExpertsNorm "pre_ffw_norm_2.weight",
        ExpertGate "ffn_gate_exps.weight",
        ExpertUp "ffn_up_exps.weight",
        ExpertGateUp "ffn_gate_up_exps.weight",
        ExpertDown "ffn_down_exps.weight",
        ExpertScale "ffn_down_exps.scale",
        ExpertsPostNorm "post_ffw_norm_2.weight",
        /// For a dense feed-forward that runs beside the experts.
        DensePostNorm "post_ffw_norm_1.weight",
        SharedRouter "ffn_gate_inp_shexp.weight",
        SharedGate "ffn_gate_shexp.weight",
        SharedUp "ffn_up_shexp.weight",
        SharedDown "ffn_down_shexp.weight",
    }
    EveryLayer {
        AttentionNorm "attn_norm.weight",
        /// In Gemma it is applied to attention's output. Elsewhere it is another name for `FfnNorm`.
        AttentionPostNorm "post_attention_norm.weight",
        /// BERT normalizes after each residual sum.
        AttentionSumNorm "attn_output_norm.weight",
        FfnNorm "ffn_norm.weight",
        FfnPostNorm "post_ffw_norm.weight",
        FfnSumNorm "layer_output_norm.weight",
        PerLayerGate "inp_gate.weight",
        PerLayerOutput "proj.weight",
        PerLayerOutputNorm "post_norm.weight",
        LayerScale "layer_output_scale.weight",
        /// A tensor that no family here has.
        Other "",
    }
}

impl Role {
    pub fn part(self) -> Part {
        self.row().0
    }

    /// It is the same in every architecture.
    pub fn gguf_name(self, layer: Option<usize>) -> String {
        let name = self.row().1;
        layer.map_or(name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    pub fn is_norm(self) -> bool {
        self.row().1.contains("norm")
    }

    /// How llama-quantize classes a GGUF tensor of any architecture: its `tensor_get_category`.
    /// A matrix that holds the values among other things counts as the values.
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
                .map_or(Self::Other, |it| it.1),
        }
    }
}
