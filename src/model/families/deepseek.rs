//! DeepSeek V2 and V3, with MLA and MoE; Kimi K2 and GLM-4.7-Flash, which are built as V3 is; and
//! GLM-4 MoE, which has the experts of V3 with GQA.

use serde_json::json;

use super::common::{
    self, ATTENTION, DECODER, EXPERTS, FFN_NORM, INPUT_NORM, MLP, OUTER, POST_ATTENTION_NORM,
    PRE_WITH_POST_ATTENTION_NORM, QK_NORMS, QKV_BIASES,
};
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Family, ModuleNames};
use crate::model::hyperparameters::{ExpertGroups, Heads, Hyperparameters, Latent, checked_size};
use crate::model::mtp::{MtpNaming, MtpSupport};
use crate::model::role::Role;
use crate::model::structure::{AttentionKind, Gating, Positions, QkNorm, Routing, RowLayout};

const MLA: ModuleNames = &[
    (Role::Query, "self_attn.q_proj"),
    (Role::QueryA, "self_attn.q_a_proj"),
    (Role::QueryANorm, "self_attn.q_a_layernorm"),
    (Role::QueryB, "self_attn.q_b_proj"),
    (Role::KvA, "self_attn.kv_a_proj_with_mqa"),
    (Role::KvANorm, "self_attn.kv_a_layernorm"),
    (Role::KvB, "self_attn.kv_b_proj"),
    (Role::KeyB, "self_attn.kv_b_proj"),
    (Role::ValueB, "self_attn.kv_b_proj"),
    (Role::AttentionOutput, "self_attn.o_proj"),
];

const SHARED_EXPERTS: ModuleNames = &[
    (Role::SharedGate, "mlp.shared_experts.gate_proj"),
    (Role::SharedUp, "mlp.shared_experts.up_proj"),
    (Role::SharedDown, "mlp.shared_experts.down_proj"),
];

const ROUTER_BIAS: ModuleNames = &[(Role::RouterBias, "mlp.gate.e_score_correction_bias")];

/// llama.cpp takes a model with one of these layer counts for DeepSeek-V2-Lite, whose Q is one
/// matrix.
const LITE_LAYERS: [usize; 2] = [26, 27];

pub const DEEPSEEK_V2: Family = Family {
    name: "DeepSeek V2",
    model_type: "deepseek_v2",
    architecture: "deepseek2",
    positions: Positions::INTERLEAVED_ROPE,
    attention: AttentionKind::Latent,
    routing: Routing::Stated { default_gating: Gating::Softmax },
    modules: &[OUTER, INPUT_NORM, MLA, FFN_NORM, MLP, EXPERTS, SHARED_EXPERTS],
    row_layouts: &[RowLayout::KvByHead, RowLayout::GateThenUp],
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
        if config.get("topk_method")? == Some("group_limited_greedy") {
            model.router.groups = expert_groups(config)?;
        }
        if model.router.groups.is_some() {
            let caveat = "llama.cpp ranks a group of experts by its two best, and transformers by its best, so some tokens get other experts";
            model.caveats.push(caveat.into());
        }
        read_moe(config, model)?;
        read_mla(config, model)
    },
    ..DECODER
};

pub const DEEPSEEK_V3: Family = Family {
    name: "DeepSeek V3",
    model_type: "deepseek_v3",
    routing: Routing::Stated { default_gating: Gating::Sigmoid },
    modules: &[OUTER, INPUT_NORM, MLA, FFN_NORM, MLP, EXPERTS, SHARED_EXPERTS, ROUTER_BIAS],
    mtp: Some(MtpSupport { naming: MtpNaming::AfterLastLayer, loads_inside: false }),
    defaults: || {
        let own = json!({
            "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
            "first_k_dense_replace": 3, "routed_scaling_factor": 2.5,
            "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
            "num_nextn_predict_layers": 1, "n_routed_experts": 256,
        });
        common::merged((DEEPSEEK_V2.defaults)(), own)
    },
    built_in: || {
        json!({
            "hidden_act": "silu", "scoring_func": "sigmoid", "rope_interleave": true,
            "partial_rotary_factor": 1,
        })
    },
    configure: |config, model| {
        model.router.groups = expert_groups(config)?;
        read_moe(config, model)?;
        read_mla(config, model)
    },
    ..DEEPSEEK_V2
};

pub const KIMI_K2: Family = Family { name: "Kimi K2", model_type: "kimi_k2", ..DEEPSEEK_V3 };

pub const GLM4_MOE_LITE: Family = Family {
    name: "GLM-4.7-Flash",
    model_type: "glm4_moe_lite",
    defaults: || {
        json!({
            "num_hidden_layers": 47, "num_attention_heads": 20, "max_position_embeddings": 202_752,
            "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
            "qk_rope_head_dim": 64, "v_head_dim": 256, "first_k_dense_replace": 1,
            "routed_scaling_factor": 1.8, "n_routed_experts": 64, "num_experts_per_tok": 4,
            "norm_topk_prob": true, "num_nextn_predict_layers": 1,
        })
    },
    configure: |config, model| {
        (DEEPSEEK_V3.configure)(config, model)?;
        read_mlp_layer_types(config, model)
    },
    ..DEEPSEEK_V3
};

pub const GLM4_MOE: Family = Family {
    name: "GLM-4 MoE",
    model_type: "glm4_moe",
    architecture: "glm4moe",
    norm_placement: PRE_WITH_POST_ATTENTION_NORM,
    qk_norm: QkNorm::PerHeadIfStored,
    routing: Routing::Stated { default_gating: Gating::Sigmoid },
    modules: &[
        OUTER,
        INPUT_NORM,
        ATTENTION,
        QK_NORMS,
        POST_ATTENTION_NORM,
        MLP,
        EXPERTS,
        SHARED_EXPERTS,
        ROUTER_BIAS,
    ],
    row_layouts: &[RowLayout::GateThenUp],
    mtp: Some(MtpSupport { naming: MtpNaming::AfterLastLayer, loads_inside: true }),
    biases: QKV_BIASES,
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
        model.router.groups = expert_groups(config)?;
        read_moe(config, model)
    },
    ..DECODER
};

fn read_moe(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.use_experts(config.need("first_k_dense_replace")?, config.need("num_experts_per_tok")?);
    model.router.scale = config.scale("routed_scaling_factor")?;
    model.router.normalizes = config.is_on("norm_topk_prob")?;
    Ok(())
}

/// The published config has `first_k_dense_replace`. transformers saves this list, and goes by it.
fn read_mlp_layer_types(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let Some(types) = config.get::<Vec<&str>>("mlp_layer_types")? else { return Ok(()) };
    let layers = model.layers.len();
    if types.len() < layers {
        return Err(format!("it has {} mlp_layer_types for {layers} layers", types.len()));
    }
    for (layer, kind) in model.layers.iter_mut().zip(types) {
        layer.has_experts = kind == "sparse";
        layer.is_dense = !layer.has_experts;
    }
    if !model.layers.is_sorted_by_key(|layer| layer.has_experts) {
        let obstacle = "its mlp_layer_types have a dense layer after a sparse one, and llama.cpp needs the dense ones first";
        model.conversion_obstacles.push(obstacle.into());
    }
    Ok(())
}

/// Reads the groups that limit a token's choice of experts. None if a token may choose from every
/// group.
pub fn expert_groups(config: &Config) -> Result<Option<ExpertGroups>, Problem> {
    let count = config.get("n_group")?.unwrap_or(1);
    let used = config.get("topk_group")?.unwrap_or(count);
    if used >= count {
        return Ok(None);
    }
    if used == 0 {
        return Err("its topk_group is 0".into());
    }
    let experts: usize = config.need("n_routed_experts")?;
    if !experts.is_multiple_of(count) || experts / count < 2 {
        return Err(format!(
            "its {experts} experts do not divide into {count} groups of two or more"
        ));
    }
    Ok(Some(ExpertGroups { count, used }))
}

fn read_mla(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let size = |key| checked_size(key, config.need(key)?);
    let latent = Latent {
        query_rank: config.get("q_lora_rank")?.unwrap_or(0),
        kv_rank: size("kv_lora_rank")?,
        rope_len: size("qk_rope_head_dim")?,
        value_len: size("v_head_dim")?,
    };
    let layers = model.layers.len();
    if latent.query_rank > 0 && LITE_LAYERS.contains(&layers) {
        let obstacle = format!("llama.cpp ignores q_lora_rank in a model of {layers} layers");
        model.conversion_obstacles.push(obstacle);
    }
    let queries = model.heads().queries;
    model.set_heads(Heads::new(queries, queries, size("qk_nope_head_dim")? + latent.rope_len)?);
    model.latent = Some(latent);
    Ok(())
}
