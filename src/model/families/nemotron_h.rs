//! NVIDIA's Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is one norm and one of Mamba-2,
//! attention, a dense FFN or experts, and a checkpoint calls each of these `mixer`.

use serde_json::json;

use super::common::{self, DECODER};
use super::deepseek::expert_groups;
use super::time_step::check_time_step_limit;
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::hyperparameters::{Hyperparameters, MambaHeads, Mixer, checked_size};
use crate::model::role::Role;
use crate::model::structure::{
    Ffn, Gating, LayerPattern, NormPlacement, Positions, Routing, RowLayout,
};

const OUTER: ModuleNames =
    &[(Role::Embedding, "embeddings"), (Role::FinalNorm, "norm_f"), (Role::Output, "lm_head")];

const NORM: ModuleNames = &[(Role::AttentionNorm, "norm")];

const ATTENTION: ModuleNames = &[
    (Role::Query, "mixer.q_proj"),
    (Role::Key, "mixer.k_proj"),
    (Role::Value, "mixer.v_proj"),
    (Role::AttentionOutput, "mixer.o_proj"),
];

const MAMBA: ModuleNames = &[
    (Role::MambaInput, "mixer.in_proj"),
    (Role::MambaConvolution, "mixer.conv1d"),
    (Role::MambaTimeStep, "mixer.dt_bias"),
    (Role::MambaDecay, "mixer.A_log"),
    (Role::MambaSkip, "mixer.D"),
    (Role::MambaNorm, "mixer.norm"),
    (Role::MambaOutput, "mixer.out_proj"),
];

const MLP: ModuleNames = &[(Role::Up, "mixer.up_proj"), (Role::Down, "mixer.down_proj")];

/// The experts are in both spellings: a module for each expert, or stacked as in transformers 5.
const EXPERTS: ModuleNames = &[
    (Role::Router, "mixer.gate"),
    (Role::RouterBias, "mixer.gate.e_score_correction_bias"),
    (Role::LatentDown, "mixer.fc1_latent_proj"),
    (Role::ExpertUp, "mixer.experts.#.up_proj"),
    (Role::ExpertDown, "mixer.experts.#.down_proj"),
    (Role::ExpertUp, "mixer.experts.up_proj"),
    (Role::ExpertDown, "mixer.experts.down_proj"),
    (Role::LatentUp, "mixer.fc2_latent_proj"),
    (Role::SharedUp, "mixer.shared_experts.up_proj"),
    (Role::SharedDown, "mixer.shared_experts.down_proj"),
];

pub const NEMOTRON_H: Family = Family {
    name: "Nemotron-H",
    model_type: "nemotron_h",
    architecture: "nemotron_h",
    fits: |config| !has_experts(config),
    norm_placement: NormPlacement::Pre { ffn_norm: Role::AttentionNorm },
    positions: Positions::None,
    layer_pattern: LayerPattern::Mamba2OrFfn,
    ffn: Ffn::SquaredRelu,
    modules: &[OUTER, NORM, ATTENTION, MAMBA, MLP],
    row_layouts: &[RowLayout::FlatMambaVectors],
    biases: Biases::ByConfig(&[Role::Up, Role::Down, Role::MambaConvolution]),
    allows_ffn_width_by_layer: true,
    epsilon_key: "layer_norm_epsilon",
    defaults: || {
        json!({
            "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
            "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
            "hybrid_override_pattern": "ME*-",
            "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128,
        })
    },
    built_in: || json!({ "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu" }),
    count_layers: |config| Ok(layer_types(config)?.len()),
    configure: read_layers,
    ..DECODER
};

pub const NEMOTRON_H_MOE: Family = Family {
    name: "Nemotron-H MoE",
    architecture: "nemotron_h_moe",
    fits: has_experts,
    routing: Routing::Stated { default_gating: Gating::Sigmoid },
    modules: &[OUTER, NORM, ATTENTION, MAMBA, MLP, EXPERTS],
    defaults: || {
        let own = json!({
            "n_routed_experts": 8, "num_experts_per_tok": 2, "routed_scaling_factor": 1,
            "norm_topk_prob": true, "topk_group": 1,
        });
        common::merged((NEMOTRON_H.defaults)(), own)
    },
    configure: |config, model| {
        read_layers(config, model)?;
        read_moe(config, model)
    },
    ..NEMOTRON_H
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum LayerType {
    Mamba2,
    Attention,
    Dense,
    Experts,
}

/// Reads the list that transformers 5 saves, or else the letters that the hub's models have.
fn layer_types(config: &Config) -> Result<Vec<LayerType>, Problem> {
    let of_name = |name| match name {
        "mamba" | "linear_attention" => Ok(LayerType::Mamba2),
        "attention" | "full_attention" => Ok(LayerType::Attention),
        "mlp" => Ok(LayerType::Dense),
        "moe" => Ok(LayerType::Experts),
        _ => Err(format!("its layers_block_type has '{name}', which the architecture lacks")),
    };
    let of_letter = |letter| match letter {
        'M' => Ok(LayerType::Mamba2),
        '*' => Ok(LayerType::Attention),
        '-' => Ok(LayerType::Dense),
        'E' => Ok(LayerType::Experts),
        _ => Err(format!("its hybrid_override_pattern has '{letter}', which is none of M*-E")),
    };
    match config.get::<Vec<&str>>("layer_types")? {
        Some(names) => names.into_iter().map(of_name).collect(),
        None => config.need::<&str>("hybrid_override_pattern")?.chars().map(of_letter).collect(),
    }
}

/// Every config that transformers saves has the settings of experts, so only the layers tell.
fn has_experts(config: &Config) -> bool {
    layer_types(config).is_ok_and(|types| types.contains(&LayerType::Experts))
}

fn read_layers(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    for (layer, layer_type) in model.layers.iter_mut().zip(layer_types(config)?) {
        layer.mixer = match layer_type {
            LayerType::Mamba2 => Mixer::Mamba2,
            LayerType::Attention => Mixer::Full,
            LayerType::Dense | LayerType::Experts => Mixer::None,
        };
        layer.is_dense = layer_type == LayerType::Dense;
        layer.has_experts = layer_type == LayerType::Experts;
    }

    check_time_step_limit(config)?;
    let size = |key| checked_size(key, config.need(key)?);
    let heads = size("mamba_num_heads")?;
    model.mamba_heads = Some(MambaHeads::new(
        heads * size("mamba_head_dim")?,
        heads,
        size("n_groups")?,
        size("ssm_state_size")?,
    )?);
    Ok(())
}

fn read_moe(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.experts_used = config.need("num_experts_per_tok")?;
    model.expert_latent_width = config.get("moe_latent_size")?;
    model.router.groups = expert_groups(config)?;
    model.router.scale = config.scale("routed_scaling_factor")?;
    model.router.normalizes = config.is_on("norm_topk_prob")?;
    if model.layers.iter().any(|layer| layer.is_dense) {
        let obstacle = "it has both dense FFNs and experts, and llama.cpp takes only one kind";
        model.conversion_obstacles.push(obstacle.into());
    }
    Ok(())
}
