//! What many families share: the usual decoder, Llama's names for its modules, and some settings.

use serde_json::{Value, json};

use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Biases, Family, LmHead, ModuleNames};
use crate::model::hyperparameters::{Hyperparameters, Mixer};
use crate::model::role::Role;
use crate::model::structure::{
    AttentionKind, AttentionMask, Ffn, ForwardScaling, LayerPattern, Norm, NormPlacement,
    Positions, QkNorm, Routing,
};

/// A dense pre-norm decoder with RMSNorm, RoPE, GQA and SwiGLU. A family states how it differs.
pub const DECODER: Family = Family {
    name: "",
    model_type: "",
    architecture: "",

    norm: Norm::Rms,
    norm_placement: NormPlacement::PRE,
    positions: Positions::NEOX_ROPE,
    mask: AttentionMask::Causal,
    attention: AttentionKind::GroupedQuery,
    qk_norm: QkNorm::None,
    layer_pattern: LayerPattern::Full,
    ffn: Ffn::SwiGlu,
    routing: Routing::None,
    scaling: ForwardScaling::USUAL,

    stack: "layers",
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, MLP],
    row_layouts: &[],

    biases: Biases::NONE,
    lm_head: LmHead::Optional,
    allows_any_head_dim: true,
    allows_ffn_width_by_layer: false,
    rope_types: &[],
    strips_after_special_tokens: false,

    epsilon_key: "rms_norm_eps",
    defaults: || json!({}),
    built_in: || json!({ "hidden_act": "silu", "partial_rotary_factor": 1 }),
    configure: |_, _| Ok(()),
};

pub const OUTER: ModuleNames =
    &[(Role::Embedding, "embed_tokens"), (Role::FinalNorm, "norm"), (Role::Output, "lm_head")];

pub const INPUT_NORM: ModuleNames = &[(Role::AttentionNorm, "input_layernorm")];

pub const ATTENTION: ModuleNames = &[
    (Role::Query, "self_attn.q_proj"),
    (Role::Key, "self_attn.k_proj"),
    (Role::Value, "self_attn.v_proj"),
    (Role::AttentionOutput, "self_attn.o_proj"),
];

pub const QK_NORMS: ModuleNames =
    &[(Role::QueryNorm, "self_attn.q_norm"), (Role::KeyNorm, "self_attn.k_norm")];

pub const FFN_NORM: ModuleNames = &[(Role::FfnNorm, "post_attention_layernorm")];

/// The same tensor, where GGUF calls it `post_attention_norm`.
pub const POST_ATTENTION_NORM: ModuleNames =
    &[(Role::AttentionPostNorm, "post_attention_layernorm")];

/// Pre-norm, with that tensor before the FFN.
pub const PRE_WITH_POST_ATTENTION_NORM: NormPlacement =
    NormPlacement::Pre { ffn_norm: Role::AttentionPostNorm };

pub const MLP: ModuleNames =
    &[(Role::Gate, "mlp.gate_proj"), (Role::Up, "mlp.up_proj"), (Role::Down, "mlp.down_proj")];

/// One module for each expert, or all of them fused, as transformers 5 holds them.
pub const EXPERTS: ModuleNames = &[
    (Role::Router, "mlp.gate"),
    (Role::ExpertGate, "mlp.experts.#.gate_proj"),
    (Role::ExpertUp, "mlp.experts.#.up_proj"),
    (Role::ExpertDown, "mlp.experts.#.down_proj"),
    (Role::ExpertGate, "mlp.experts.gate_up_proj"),
    (Role::ExpertUp, "mlp.experts.gate_up_proj"),
    (Role::ExpertDown, "mlp.experts.down_proj"),
];

pub const QKV_BIASES: Biases = Biases::Optional(&[Role::Query, Role::Key, Role::Value]);

/// The values of `hidden_act` that pass for GELU. llama.cpp has only the tanh approximation, which
/// is within 0.001 of the exact function.
pub const GELU: [&str; 4] = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"];

/// The settings of `base`, with `own` added or in their place.
pub fn merged(mut base: Value, own: Value) -> Value {
    for (key, value) in own.as_object().into_iter().flatten() {
        base[key] = value.clone();
    }
    base
}

/// For a family whose `sliding_window` applies to every layer in transformers, and to none in
/// llama.cpp.
pub fn read_ignored_window(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.ignored_window = config.get("sliding_window")?;
    Ok(())
}

/// Gives every layer sliding-window attention but each `period`-th, unless the config lists them.
pub fn read_sliding_layers(
    config: &Config,
    model: &mut Hyperparameters,
    period: usize,
) -> Result<(), Problem> {
    model.set_mixers(config.mixers(model.layers.len(), Mixer::Sliding, period)?);
    model.swa_window = match config.need("sliding_window")? {
        0 => return Err("its sliding_window is 0".into()),
        tokens => Some(tokens),
    };
    Ok(())
}

/// The same, for an architecture whose GGUF file can state only a period.
pub fn read_periodic_sliding_layers(
    config: &Config,
    model: &mut Hyperparameters,
    period: usize,
) -> Result<(), Problem> {
    read_sliding_layers(config, model, period)?;
    if model.layers.iter().all(|layer| layer.mixer == Mixer::Sliding) {
        let obstacle = "it has no layer of full attention, and llama.cpp needs one";
        model.conversion_obstacles.push(obstacle.into());
    }
    model.require_period_for_gguf();
    Ok(())
}

/// For a family with MoE in every layer.
pub fn read_experts(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.use_experts(0, config.need("num_experts_per_tok")?);
    Ok(())
}
