//! MiniMax-M2: Mixtral with a sigmoid router, partial RoPE, and Q and K normalized across all heads.

use serde_json::json;

use super::common::{self, ATTENTION, DECODER, EXPERTS, FFN_NORM, INPUT_NORM, OUTER, QK_NORMS};
use super::llama::MIXTRAL_EXPERTS;
use crate::model::family::{Family, LmHead, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{QkNorm, Routing, RowLayout};

const ROUTER_BIAS: ModuleNames = &[
    (Role::RouterBias, "block_sparse_moe.e_score_correction_bias"),
    (Role::RouterBias, "mlp.e_score_correction_bias"),
];

pub const MINIMAX_M2: Family = Family {
    name: "MiniMax-M2",
    model_type: "minimax_m2",
    architecture: "minimax-m2",
    qk_norm: QkNorm::AcrossHeads,
    routing: Routing::NormalizedSigmoid,
    modules: &[
        OUTER,
        INPUT_NORM,
        ATTENTION,
        QK_NORMS,
        FFN_NORM,
        MIXTRAL_EXPERTS,
        EXPERTS,
        ROUTER_BIAS,
    ],
    row_layouts: &[RowLayout::GateThenUp],
    lm_head: LmHead::Required,
    defaults: || {
        json!({
            "num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8,
            "head_dim": 128, "max_position_embeddings": 196_608, "rms_norm_eps": 1e-6,
            "rope_theta": 5e6, "num_experts_per_tok": 8,
        })
    },
    built_in: || json!({ "hidden_act": "silu", "scoring_func": "sigmoid" }),
    configure: |config, model| {
        model.rotary_dim = config.get("rotary_dim")?;
        common::read_experts(config, model)
    },
    ..DECODER
};
