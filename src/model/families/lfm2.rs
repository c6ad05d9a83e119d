//! Liquid AI's LFM2 and LFM2.5. Most layers have a gated short convolution, and the rest have GQA.

use serde_json::json;

use super::common::{self, DECODER};
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Family, ModuleNames};
use crate::model::hyperparameters::{Hyperparameters, Mixer};
use crate::model::role::Role;
use crate::model::structure::{LayerPattern, QkNorm, Routing, RowLayout};

const OUTER: ModuleNames = &[
    (Role::Embedding, "embed_tokens"),
    (Role::FinalEmbeddingNorm, "embedding_norm"),
    (Role::Output, "lm_head"),
];

const NORMS: ModuleNames = &[(Role::AttentionNorm, "operator_norm"), (Role::FfnNorm, "ffn_norm")];

const ATTENTION: ModuleNames = &[
    (Role::Query, "self_attn.q_proj"),
    (Role::Key, "self_attn.k_proj"),
    (Role::Value, "self_attn.v_proj"),
    (Role::QueryNorm, "self_attn.q_layernorm"),
    (Role::KeyNorm, "self_attn.k_layernorm"),
    (Role::AttentionOutput, "self_attn.out_proj"),
];

const SHORT_CONV: ModuleNames = &[
    (Role::ShortConvInput, "conv.in_proj"),
    (Role::ShortConvolution, "conv.conv"),
    (Role::ShortConvOutput, "conv.out_proj"),
];

const MLP: ModuleNames = &[
    (Role::Gate, "feed_forward.w1"),
    (Role::Up, "feed_forward.w3"),
    (Role::Down, "feed_forward.w2"),
];

/// The router and the experts in three spellings: that of the hub's models, that of transformers 5,
/// and the module for each expert that requant writes when it quantizes fused experts.
const EXPERTS: ModuleNames = &[
    (Role::Router, "feed_forward.gate"),
    (Role::RouterBias, "feed_forward.expert_bias"),
    (Role::ExpertGate, "feed_forward.experts.#.w1"),
    (Role::ExpertUp, "feed_forward.experts.#.w3"),
    (Role::ExpertDown, "feed_forward.experts.#.w2"),
    (Role::ExpertGate, "feed_forward.experts.gate_up_proj"),
    (Role::ExpertUp, "feed_forward.experts.gate_up_proj"),
    (Role::ExpertDown, "feed_forward.experts.down_proj"),
    (Role::ExpertGate, "feed_forward.experts.#.gate_proj"),
    (Role::ExpertUp, "feed_forward.experts.#.up_proj"),
    (Role::ExpertDown, "feed_forward.experts.#.down_proj"),
];

pub const LFM2: Family = Family {
    name: "LFM2",
    model_type: "lfm2",
    architecture: "lfm2",
    qk_norm: QkNorm::PerHead,
    layer_pattern: LayerPattern::ShortConv,
    modules: &[OUTER, NORMS, ATTENTION, SHORT_CONV, MLP],
    allows_any_head_dim: false,
    epsilon_key: "norm_eps",
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "max_position_embeddings": 128_000, "norm_eps": 1e-5, "rope_theta": 1e6,
            "tie_word_embeddings": true,
        })
    },
    built_in: || json!({ "partial_rotary_factor": 1 }),
    configure: read_layers,
    ..DECODER
};

pub const LFM2_MOE: Family = Family {
    name: "LFM2-MoE",
    model_type: "lfm2_moe",
    architecture: "lfm2moe",
    routing: Routing::NormalizedSigmoid,
    modules: &[OUTER, NORMS, ATTENTION, SHORT_CONV, MLP, EXPERTS],
    row_layouts: &[RowLayout::GateThenUp],
    defaults: || {
        let own = json!({ "num_dense_layers": 2, "num_experts_per_tok": 4 });
        common::merged((LFM2.defaults)(), own)
    },
    built_in: || {
        json!({
            "partial_rotary_factor": 1, "norm_topk_prob": true, "routed_scaling_factor": 1,
            "use_expert_bias": true,
        })
    },
    configure: |config, model| {
        model.use_experts(config.need("num_dense_layers")?, config.need("num_experts_per_tok")?);
        read_layers(config, model)
    },
    ..LFM2
};

/// Reads which layers have attention. The first models have `full_attn_idxs` in place of
/// `layer_types`, and with neither, every layer has attention.
fn read_layers(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let layers = model.layers.len();
    let has_layer_types = config.get::<Vec<&str>>("layer_types")?.is_some();
    let mixers = match config.get::<Vec<usize>>("full_attn_idxs")? {
        Some(indices) if !has_layer_types => (0..layers)
            .map(|layer| if indices.contains(&layer) { Mixer::Full } else { Mixer::ShortConv })
            .collect(),
        _ => config.mixers(layers, Mixer::ShortConv, 1)?,
    };
    model.set_mixers(mixers);
    Ok(())
}
