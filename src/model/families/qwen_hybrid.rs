//! Qwen3-Next and Qwen3.5. Most layers have Gated DeltaNet, and the rest have gated attention.

use serde_json::{Value, json};

use super::common::{
    self, ATTENTION, DECODER, EXPERTS, INPUT_NORM, MLP, OUTER, POST_ATTENTION_NORM,
    PRE_WITH_POST_ATTENTION_NORM, QK_NORMS,
};
use super::qwen::SHARED_EXPERT;
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Family, ModuleNames};
use crate::model::hyperparameters::{DeltaHeads, Hyperparameters, Mixer};
use crate::model::mtp::{MtpNaming, MtpSupport};
use crate::model::role::Role;
use crate::model::structure::{AttentionKind, LayerPattern, Norm, QkNorm, Routing, RowLayout};

const DELTA_NET: ModuleNames = &[
    (Role::Convolution, "linear_attn.conv1d"),
    (Role::TimeStep, "linear_attn.dt_bias"),
    (Role::Decay, "linear_attn.A_log"),
    (Role::DeltaNorm, "linear_attn.norm"),
    (Role::DeltaOutput, "linear_attn.out_proj"),
];

const FUSED_INPUTS: ModuleNames = &[
    (Role::DeltaQkv, "linear_attn.in_proj_qkvz"),
    (Role::DeltaGate, "linear_attn.in_proj_qkvz"),
    (Role::BetaAlpha, "linear_attn.in_proj_ba"),
];

const SEPARATE_INPUTS: ModuleNames = &[
    (Role::DeltaQkv, "linear_attn.in_proj_qkv"),
    (Role::DeltaGate, "linear_attn.in_proj_z"),
    (Role::Beta, "linear_attn.in_proj_b"),
    (Role::Alpha, "linear_attn.in_proj_a"),
];

const HYBRID: Family = Family {
    norm: Norm::RmsOnePlus,
    norm_placement: PRE_WITH_POST_ATTENTION_NORM,
    attention: AttentionKind::Gated,
    qk_norm: QkNorm::PerHead,
    layer_pattern: LayerPattern::DeltaNet,
    mtp: Some(MtpSupport { naming: MtpNaming::OwnStack, loads_inside: true }),
    built_in: || json!({ "hidden_act": "silu", "norm_topk_prob": true }),
    ..DECODER
};

pub const QWEN3_NEXT: Family = Family {
    name: "Qwen3-Next",
    model_type: "qwen3_next",
    architecture: "qwen3next",
    routing: Routing::NormalizedSoftmax,
    modules: &[
        OUTER,
        INPUT_NORM,
        ATTENTION,
        QK_NORMS,
        DELTA_NET,
        FUSED_INPUTS,
        POST_ATTENTION_NORM,
        EXPERTS,
        SHARED_EXPERT,
    ],
    row_layouts: &[RowLayout::QkvzByKeyHead, RowLayout::GateThenUp],
    mtp: Some(MtpSupport { naming: MtpNaming::OwnStack, loads_inside: false }),
    defaults: || {
        defaults(
            json!({ "num_hidden_layers": 48, "num_key_value_heads": 2, "num_experts_per_tok": 10 }),
        )
    },
    configure: |config, model| {
        read_delta_net(config, model)?;
        common::read_experts(config, model)
    },
    ..HYBRID
};

pub const QWEN3_5: Family = Family {
    name: "Qwen3.5",
    model_type: "qwen3_5_text",
    architecture: "qwen35",
    modules: &[
        OUTER,
        INPUT_NORM,
        ATTENTION,
        QK_NORMS,
        DELTA_NET,
        SEPARATE_INPUTS,
        POST_ATTENTION_NORM,
        MLP,
    ],
    row_layouts: &[RowLayout::GroupedValueHeads],
    defaults: || defaults(json!({ "num_hidden_layers": 32, "num_key_value_heads": 4 })),
    configure: configure_qwen3_5,
    ..HYBRID
};

pub const QWEN3_5_MOE: Family = Family {
    name: "Qwen3.5-MoE",
    model_type: "qwen3_5_moe_text",
    architecture: "qwen35moe",
    routing: Routing::NormalizedSoftmax,
    modules: &[
        OUTER,
        INPUT_NORM,
        ATTENTION,
        QK_NORMS,
        DELTA_NET,
        SEPARATE_INPUTS,
        POST_ATTENTION_NORM,
        EXPERTS,
        SHARED_EXPERT,
    ],
    row_layouts: &[RowLayout::GroupedValueHeads, RowLayout::GateThenUp],
    defaults: || {
        defaults(
            json!({ "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts_per_tok": 8 }),
        )
    },
    configure: |config, model| {
        configure_qwen3_5(config, model)?;
        common::read_experts(config, model)
    },
    ..HYBRID
};

fn defaults(own: Value) -> Value {
    let shared = json!({
        "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "mrope_section": [11, 11, 10],
    });
    common::merged(shared, own)
}

fn configure_qwen3_5(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    common::read_mrope_sections(config, model)?;
    read_delta_net(config, model)
}

fn read_delta_net(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let period = config.need("full_attention_interval")?;
    model.set_mixers(config.mixers(model.layers.len(), Mixer::DeltaNet, period)?);
    model.require_period_for_gguf();

    let keys = config.need("linear_num_key_heads")?;
    let values = config.need("linear_num_value_heads")?;
    let len = config.need("linear_key_head_dim")?;
    if config.need::<usize>("linear_value_head_dim")? != len {
        return Err("llama.cpp needs linear_value_head_dim to equal linear_key_head_dim".into());
    }
    model.delta_heads = Some(DeltaHeads::new(keys, values, len)?);
    Ok(())
}
