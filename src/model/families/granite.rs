//! IBM's Granite: Llama with four multipliers.

use super::llama::{ATTENTION, ENDS, FFN_NORM, LLAMA};
use super::{Family, Names};
use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::config::Config;
use crate::model::{Hyperparameters, Role};

const GRANITE_EXPERTS: Names = &[
    (Role::Router, "block_sparse_moe.router.layer"),
    (Role::ExpertGate, "block_sparse_moe.input_linear"),
    (Role::ExpertUp, "block_sparse_moe.input_linear"),
    (Role::ExpertDown, "block_sparse_moe.output_linear"),
    (Role::Router, "block_sparse_moe.router"),
    (Role::ExpertGate, "block_sparse_moe.experts.gate_up_proj"),
    (Role::ExpertUp, "block_sparse_moe.experts.gate_up_proj"),
    (Role::ExpertDown, "block_sparse_moe.experts.down_proj"),
];

pub const GRANITE: Family = Family {
    name: "Granite",
    model_type: "granite",
    architecture: "granite",
    is_plain: false,
    configure: multipliers,
    ..LLAMA
};

pub const GRANITE_MOE: Family = Family {
    name: "Granite MoE",
    model_type: "granitemoe",
    architecture: "granitemoe",
    modules: &[ENDS, ATTENTION, FFN_NORM, GRANITE_EXPERTS],
    configure: |config, model| {
        model.use_experts(0, config.get("num_experts_per_tok")?.unwrap_or(2));
        multipliers(config, model)
    },
    ..GRANITE
};

fn multipliers(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    for (setting, key) in [
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ] {
        model.set(key, Value::f32(config.get::<f64>(setting)?.unwrap_or(1.0) as f32));
    }
    Ok(())
}
