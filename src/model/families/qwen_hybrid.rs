//! Qwen3-Next and Qwen3.5. Most layers have Gated DeltaNet in the place of attention, and where they
//! have attention, each head of the query matrix also gives a gate for its output.

use serde_json::json;

use super::llama::{ATTENTION, ENDS, EXPERTS, MLP, POST_ATTENTION_NORM, QK_NORMS};
use super::qwen::{QWEN2, SHARED_EXPERT};
use super::{Family, Layout, Names, Norm};
use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::config::Config;
use crate::model::{Heads, Hyperparameters, Mixer, Role};

const DELTA_NET: Names = &[
    (Role::Convolution, "linear_attn.conv1d"),
    (Role::TimeStep, "linear_attn.dt_bias"),
    (Role::Decay, "linear_attn.A_log"),
    (Role::DeltaNorm, "linear_attn.norm"),
    (Role::DeltaOutput, "linear_attn.out_proj"),
];

const FUSED_INPUTS: Names = &[
    (Role::DeltaQkv, "linear_attn.in_proj_qkvz"),
    (Role::DeltaGate, "linear_attn.in_proj_qkvz"),
    (Role::BetaAlpha, "linear_attn.in_proj_ba"),
];

const INPUTS: Names = &[
    (Role::DeltaQkv, "linear_attn.in_proj_qkv"),
    (Role::DeltaGate, "linear_attn.in_proj_z"),
    (Role::Beta, "linear_attn.in_proj_b"),
    (Role::Alpha, "linear_attn.in_proj_a"),
];

pub const QWEN3_NEXT: Family = Family {
    name: "Qwen3-Next",
    model_type: "qwen3_next",
    architecture: "qwen3next",
    is_plain: false,
    norm: Norm::RmsFromZero,
    modules: &[
        ENDS,
        ATTENTION,
        QK_NORMS,
        DELTA_NET,
        FUSED_INPUTS,
        POST_ATTENTION_NORM,
        EXPERTS,
        SHARED_EXPERT,
    ],
    layout: Layout::QkvzByHead,
    biases: &[],
    defaults: || {
        defaults(
            json!({ "num_hidden_layers": 48, "num_key_value_heads": 2, "num_experts_per_tok": 10 }),
        )
    },
    built_in: || json!({ "hidden_act": "silu", "norm_topk_prob": true }),
    configure,
    ..QWEN2
};

pub const QWEN3_5: Family = Family {
    name: "Qwen3.5",
    model_type: "qwen3_5_text",
    architecture: "qwen35",
    modules: &[ENDS, ATTENTION, QK_NORMS, DELTA_NET, INPUTS, POST_ATTENTION_NORM, MLP],
    layout: Layout::ValuesByKey,
    defaults: || defaults(json!({ "num_hidden_layers": 32, "num_key_value_heads": 4 })),
    ..QWEN3_NEXT
};

pub const QWEN3_5_MOE: Family = Family {
    name: "Qwen3.5-MoE",
    model_type: "qwen3_5_moe_text",
    architecture: "qwen35moe",
    modules: &[
        ENDS,
        ATTENTION,
        QK_NORMS,
        DELTA_NET,
        INPUTS,
        POST_ATTENTION_NORM,
        EXPERTS,
        SHARED_EXPERT,
    ],
    defaults: || {
        defaults(
            json!({ "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts_per_tok": 8 }),
        )
    },
    ..QWEN3_5
};

fn defaults(own: serde_json::Value) -> serde_json::Value {
    let shared = json!({
        "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    super::merged(shared, own)
}

fn configure(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let interval = config.need("full_attention_interval")?;
    let mixers = config.mixers(model.layers.len(), Mixer::DeltaNet, interval)?;
    model.layers.iter_mut().zip(mixers).for_each(|(layer, mixer)| layer.mixer = mixer);
    if config.family.has(Role::Router) {
        model.use_experts(0, config.need("num_experts_per_tok")?);
    }

    let (values, keys) =
        (config.need("linear_num_value_heads")?, config.need("linear_num_key_heads")?);
    let len = config.need("linear_key_head_dim")?;
    if config.need::<usize>("linear_value_head_dim")? != len {
        return Err("a linear_value_head_dim that is not its linear_key_head_dim".into());
    }
    model.delta_heads = Some(Heads::new(values, keys, len)?);
    model.set("full_attention_interval", Value::count(model.period()?));
    model.set("ssm.state_size", Value::count(len));
    model.set("ssm.group_count", Value::count(keys));
    model.set("ssm.time_step_rank", Value::count(values));
    model.set("ssm.inner_size", Value::count(values * len));
    if config.family.layout == Layout::ValuesByKey {
        // How RoPE's pairs are shared among time, height and width. For text all three are equal.
        let stated = config.rope_setting::<Vec<usize>>("mrope_section")?;
        let sections = stated.unwrap_or(vec![11, 11, 10]);
        let section = |index: usize| sections.get(index).map_or(0, |&it| it as i32);
        model.set("rope.dimension_sections", Value::i32s((0..4).map(section)));
    }
    Ok(())
}
