//! IBM's Granite: Llama with four multipliers.

use serde_json::json;

use super::common::{self, ATTENTION, FFN_NORM, INPUT_NORM, OUTER};
use super::llama::LLAMA;
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Family, ModuleNames};
use crate::model::hyperparameters::Hyperparameters;
use crate::model::role::Role;
use crate::model::structure::{
    EmbeddingScale, ForwardScaling, LogitScale, Routing, RowLayout, ScoreScale,
};

/// The router and the experts in three spellings: that of the hub's models, that of transformers 5,
/// and the module for each expert that requant writes in a quantized checkpoint.
pub const EXPERTS: ModuleNames = &[
    (Role::Router, "block_sparse_moe.router.layer"),
    (Role::ExpertGate, "block_sparse_moe.input_linear"),
    (Role::ExpertUp, "block_sparse_moe.input_linear"),
    (Role::ExpertDown, "block_sparse_moe.output_linear"),
    (Role::Router, "block_sparse_moe.router"),
    (Role::ExpertGate, "block_sparse_moe.experts.gate_up_proj"),
    (Role::ExpertUp, "block_sparse_moe.experts.gate_up_proj"),
    (Role::ExpertDown, "block_sparse_moe.experts.down_proj"),
    (Role::ExpertGate, "block_sparse_moe.experts.#.gate_proj"),
    (Role::ExpertUp, "block_sparse_moe.experts.#.up_proj"),
    (Role::ExpertDown, "block_sparse_moe.experts.#.down_proj"),
];

pub const GRANITE: Family = Family {
    name: "Granite",
    model_type: "granite",
    architecture: "granite",
    scaling: ForwardScaling {
        scores: ScoreScale::Stated,
        embedding: EmbeddingScale::Stated,
        has_residual_scale: true,
        logits: LogitScale::StatedDivisor,
        ..ForwardScaling::USUAL
    },
    has_rope_switch: true,
    defaults: || {
        let own = json!({
            "attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1,
            "logits_scaling": 1,
        });
        common::merged((LLAMA.defaults)(), own)
    },
    configure: read_multipliers,
    ..LLAMA
};

pub const GRANITE_MOE: Family = Family {
    name: "Granite MoE",
    model_type: "granitemoe",
    architecture: "granitemoe",
    routing: Routing::NormalizedSoftmax,
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, EXPERTS],
    row_layouts: &[RowLayout::GateThenUp],
    defaults: || common::merged((GRANITE.defaults)(), json!({ "num_experts_per_tok": 2 })),
    configure: |config, model| {
        common::read_experts(config, model)?;
        read_multipliers(config, model)
    },
    ..GRANITE
};

pub fn read_multipliers(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.scales.scores = Some(config.scale("attention_multiplier")?);
    model.scales.embedding = Some(config.scale("embedding_multiplier")?);
    model.scales.residual = Some(config.scale("residual_multiplier")?);
    model.scales.logits = Some(config.scale("logits_scaling")?);
    Ok(())
}
