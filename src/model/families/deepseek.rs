//! DeepSeek V2 and V3, and GLM-4 MoE, which has the experts of V3 with ordinary attention.

use serde_json::json;

use super::llama::{ATTENTION, ENDS, EXPERTS, FFN_NORM, LLAMA, MLP, POST_ATTENTION_NORM, QK_NORMS};
use super::qwen::QWEN2;
use super::{Family, Names, Positions};
use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::config::Config;
use crate::model::hyperparameters::Latent;
use crate::model::{Heads, Hyperparameters, Pairs, Role};

const LATENT_ATTENTION: Names = &[
    (Role::AttentionNorm, "input_layernorm"),
    (Role::Query, "self_attn.q_proj"),
    (Role::QueryA, "self_attn.q_a_proj"),
    (Role::QueryANorm, "self_attn.q_a_layernorm"),
    (Role::QueryB, "self_attn.q_b_proj"),
    (Role::KvA, "self_attn.kv_a_proj_with_mqa"),
    (Role::KvANorm, "self_attn.kv_a_layernorm"),
    (Role::KeyB, "self_attn.kv_b_proj"),
    (Role::ValueB, "self_attn.kv_b_proj"),
    (Role::AttentionOutput, "self_attn.o_proj"),
];

const SHARED_EXPERTS: Names = &[
    (Role::SharedGate, "mlp.shared_experts.gate_proj"),
    (Role::SharedUp, "mlp.shared_experts.up_proj"),
    (Role::SharedDown, "mlp.shared_experts.down_proj"),
];

const ROUTER_BIAS: Names = &[(Role::RouterBias, "mlp.gate.e_score_correction_bias")];

/// The values of `expert_gating_func`.
const SOFTMAX: u32 = 1;
pub const SIGMOID: u32 = 2;

pub const DEEPSEEK_V2: Family = Family {
    name: "DeepSeek V2",
    model_type: "deepseek_v2",
    architecture: "deepseek2",
    is_plain: false,
    positions: Positions::Rope { in_checkpoint: Pairs::Neighbours, in_gguf: Pairs::Neighbours },
    modules: &[ENDS, LATENT_ATTENTION, FFN_NORM, MLP, EXPERTS, SHARED_EXPERTS],
    biases: &[],
    rope_types: &[],
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 0,
            "routed_scaling_factor": 1,
        })
    },
    built_in: || {
        json!({
            "hidden_act": "silu", "scoring_func": "softmax", "norm_topk_prob": false,
            "topk_method": ["greedy", "group_limited_greedy"], "partial_rotary_factor": 1,
        })
    },
    configure: |config, model| {
        let is_grouped = config.get("topk_method")? == Some("group_limited_greedy");
        if is_grouped && group_experts(config, model)? {
            let caveat = "llama.cpp ranks a group of experts by its two best, and transformers by its best, so some tokens get other experts";
            model.caveats.push(caveat.into());
        }
        route(config, model, SOFTMAX)?;
        latent(config, model)
    },
    ..LLAMA
};

pub const DEEPSEEK_V3: Family = Family {
    name: "DeepSeek V3",
    model_type: "deepseek_v3",
    modules: &[ENDS, LATENT_ATTENTION, FFN_NORM, MLP, EXPERTS, SHARED_EXPERTS, ROUTER_BIAS],
    defaults: || {
        super::merged(
            (DEEPSEEK_V2.defaults)(),
            json!({
                "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
                "first_k_dense_replace": 3, "routed_scaling_factor": 2.5,
                "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
                "num_nextn_predict_layers": 1, "n_routed_experts": 256,
            }),
        )
    },
    built_in: || {
        json!({
            "hidden_act": "silu", "scoring_func": "sigmoid", "rope_interleave": true,
            "partial_rotary_factor": 1,
        })
    },
    configure: |config, model| {
        group_experts(config, model)?;
        route(config, model, SIGMOID)?;
        latent(config, model)
    },
    ..DEEPSEEK_V2
};

pub const GLM4_MOE: Family = Family {
    name: "GLM-4 MoE",
    model_type: "glm4_moe",
    architecture: "glm4moe",
    is_plain: false,
    modules: &[
        ENDS,
        ATTENTION,
        QK_NORMS,
        POST_ATTENTION_NORM,
        MLP,
        EXPERTS,
        SHARED_EXPERTS,
        ROUTER_BIAS,
    ],
    optional: &[Role::QueryNorm, Role::KeyNorm],
    defaults: || {
        json!({
            "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8,
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
            "first_k_dense_replace": 1, "routed_scaling_factor": 1,
            "num_experts_per_tok": 8, "norm_topk_prob": true, "num_nextn_predict_layers": 1,
        })
    },
    built_in: || json!({ "hidden_act": "silu" }),
    configure: |config, model| {
        group_experts(config, model)?;
        route(config, model, SIGMOID)
    },
    ..QWEN2
};

fn route(config: &Config, model: &mut Hyperparameters, gating: u32) -> Result<(), Problem> {
    let (dense_layers, scale) =
        (config.need("first_k_dense_replace")?, config.need::<f64>("routed_scaling_factor")?);
    model.use_experts(dense_layers, config.need("num_experts_per_tok")?);
    model.set("leading_dense_block_count", Value::count(dense_layers));
    model.set("expert_gating_func", Value::u32(gating));
    model.set("expert_weights_scale", Value::f32(scale as f32));
    model.set("expert_weights_norm", Value::bool(config.is_on("norm_topk_prob")?));
    Ok(())
}

/// Has a token choose among the best groups of experts only, and tells whether that leaves any out.
fn group_experts(config: &Config, model: &mut Hyperparameters) -> Result<bool, Problem> {
    let groups = config.get("n_group")?.unwrap_or(1);
    let used = config.get("topk_group")?.unwrap_or(groups);
    if used >= groups {
        return Ok(false);
    }
    let experts: usize = config.need("n_routed_experts")?;
    if used == 0 || !experts.is_multiple_of(groups) || experts / groups < 2 {
        return Err(format!("{used} of {groups} groups of {experts} experts"));
    }
    model.set("expert_group_count", Value::count(groups));
    model.set("expert_group_used_count", Value::count(used));
    Ok(true)
}

fn latent(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let len = |key| Heads::new(1, 1, config.need(key)?).map(|heads| heads.len);
    let (kv_rank, rope_len, value_len) =
        (len("kv_lora_rank")?, len("qk_rope_head_dim")?, len("v_head_dim")?);
    let (query_rank, queries) = (config.get("q_lora_rank")?.unwrap_or(0), model.heads().queries);
    // By such a depth llama.cpp takes a model for DeepSeek-V2-Lite, and does not read the rank.
    if query_rank > 0 && matches!(model.layers.len(), 26 | 27) {
        return Err("a q_lora_rank and 26 or 27 layers".into());
    }
    let heads = Heads::new(queries, queries, len("qk_nope_head_dim")? + rope_len)?;
    model.layers.iter_mut().for_each(|layer| layer.heads = heads);
    model.latent = Some(Latent { query_rank, kv_rank, rope_len, value_len });

    // llama.cpp caches the latent, as one head of keys and values.
    model.set("attention.head_count_kv", Value::count(1));
    model.set("attention.key_length", Value::count(kv_rank + rope_len));
    model.set("attention.value_length", Value::count(kv_rank));
    model.set("attention.key_length_mla", Value::count(heads.len));
    model.set("attention.value_length_mla", Value::count(value_len));
    model.set("attention.q_lora_rank", Value::count(query_rank));
    model.set("attention.kv_lora_rank", Value::count(kv_rank));
    Ok(())
}
