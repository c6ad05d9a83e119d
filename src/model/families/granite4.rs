//! IBM's Granite 4. One `model_type` covers dense and MoE models, with or without Mamba-2 layers.
//! Those without are stored in GGUF as Granite 3, whose KV cache llama.cpp can shift and reuse.

use serde_json::json;

use super::common::{self, ATTENTION, FFN_NORM, INPUT_NORM, OUTER};
use super::granite::{EXPERTS, GRANITE, read_multipliers};
use super::time_step::check_time_step_limit;
use crate::container::Problem;
use crate::model::config::{Config, FULL_ATTENTION};
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::hyperparameters::{Hyperparameters, MambaHeads, Mixer, checked_size};
use crate::model::role::Role;
use crate::model::structure::{LayerPattern, Routing, RowLayout};

const MAMBA: ModuleNames = &[
    (Role::MambaInput, "mamba.in_proj"),
    (Role::MambaConvolution, "mamba.conv1d"),
    (Role::MambaTimeStep, "mamba.dt_bias"),
    (Role::MambaDecay, "mamba.A_log"),
    (Role::MambaSkip, "mamba.D"),
    (Role::MambaNorm, "mamba.norm"),
    (Role::MambaOutput, "mamba.out_proj"),
];

/// In a model with no experts, `shared_mlp` is the whole FFN.
const MLP: ModuleNames = &[
    (Role::Gate, "shared_mlp.input_linear"),
    (Role::Up, "shared_mlp.input_linear"),
    (Role::Down, "shared_mlp.output_linear"),
];

const SHARED_EXPERT: ModuleNames = &[
    (Role::SharedGate, "shared_mlp.input_linear"),
    (Role::SharedUp, "shared_mlp.input_linear"),
    (Role::SharedDown, "shared_mlp.output_linear"),
];

pub const GRANITE4: Family = Family {
    name: "Granite 4",
    model_type: "granitemoehybrid",
    fits: |config| !has_mamba(config) && !has_experts(config),
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, MLP],
    row_layouts: &[RowLayout::GateThenUp, RowLayout::MlpGateThenUp, RowLayout::FlatMambaVectors],
    biases: Biases::ByConfig(&[
        Role::Query,
        Role::Key,
        Role::Value,
        Role::AttentionOutput,
        Role::MambaConvolution,
    ]),
    defaults: || {
        let own = json!({
            "hidden_size": 4096, "num_local_experts": 8, "num_experts_per_tok": 2,
            "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_expand": 2,
        });
        common::merged((GRANITE.defaults)(), own)
    },
    configure,
    ..GRANITE
};

pub const GRANITE4_MOE: Family = Family {
    name: "Granite 4 MoE",
    architecture: "granitemoe",
    fits: |config| !has_mamba(config) && has_experts(config),
    routing: Routing::NormalizedSoftmax,
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, EXPERTS, SHARED_EXPERT],
    ..GRANITE4
};

pub const GRANITE4_H: Family = Family {
    name: "Granite 4 H",
    architecture: "granitehybrid",
    fits: has_mamba,
    layer_pattern: LayerPattern::Mamba2,
    modules: &[OUTER, INPUT_NORM, ATTENTION, MAMBA, FFN_NORM, MLP, EXPERTS, SHARED_EXPERT],
    ..GRANITE4_MOE
};

/// Without `layer_types`, every layer has Mamba-2.
fn has_mamba(config: &Config) -> bool {
    match config.get::<Vec<&str>>("layer_types") {
        Ok(Some(types)) => !types.iter().all(|name| matches!(*name, "attention" | FULL_ATTENTION)),
        _ => true,
    }
}

fn has_experts(config: &Config) -> bool {
    !matches!(config.get::<usize>("num_local_experts"), Ok(None | Some(0)))
}

fn configure(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    read_multipliers(config, model)?;
    model.is_rope_off = config.get("position_embedding_type")? != Some("rope");
    // A period of 0 gives no layer attention.
    model.set_mixers(config.mixers(model.layers.len(), Mixer::Mamba2, 0)?);
    if has_experts(config) {
        common::read_experts(config, model)?;
    }
    if has_mamba(config) {
        read_mamba(config, model)?;
    }
    Ok(())
}

fn read_mamba(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    check_time_step_limit(config)?;
    let size = |key| checked_size(key, config.need(key)?);
    let expansion = size("mamba_expand")?;
    if expansion != 2 {
        let obstacle = format!("its mamba_expand is {expansion}, and llama.cpp needs 2");
        model.conversion_obstacles.push(obstacle);
    }
    model.mamba_heads = Some(MambaHeads::new(
        expansion * size("hidden_size")?,
        size("mamba_n_heads")?,
        size("mamba_n_groups")?,
        size("mamba_d_state")?,
    )?);
    Ok(())
}
