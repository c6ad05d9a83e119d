//! What many families share: the usual decoder, Llama's names for its modules, and some settings.

use serde_json::{Value, json};

use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Biases, Family, LmHead, ModuleNames};
use crate::model::hyperparameters::{Hyperparameters, Mixer};
use crate::model::role::Role;
use crate::model::structure::{
    AttentionKind, AttentionMask, Classifier, Ffn, ForwardScaling, LayerPattern, Norm,
    NormPlacement, Positions, QkNorm, Routing,
};

/// A dense pre-norm decoder with RMSNorm, RoPE, GQA and SwiGLU. A family states how it differs.
pub const DECODER: Family = Family {
    name: "",
    model_type: "",
    architecture: "",
    fits: |_| true,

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
    classifier: Classifier::None,

    stack: "layers",
    modules: &[OUTER, INPUT_NORM, ATTENTION, FFN_NORM, MLP],
    row_layouts: &[],
    mtp: None,

    biases: Biases::NONE,
    lm_head: LmHead::Optional,
    allows_any_head_dim: true,
    allows_ffn_width_by_layer: false,
    rope_types: &[],
    reads_yarn_keys: false,
    has_rope_switch: false,
    strips_after_special_tokens: false,

    epsilon_key: "rms_norm_eps",
    defaults: || json!({}),
    built_in: || json!({ "hidden_act": "silu", "partial_rotary_factor": 1 }),
    count_layers: |config| config.need("num_hidden_layers"),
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

/// `post_attention_layernorm` in the families where GGUF calls it `post_attention_norm`, and not
/// `ffn_norm`.
pub const POST_ATTENTION_NORM: ModuleNames =
    &[(Role::AttentionPostNorm, "post_attention_layernorm")];

/// Pre-norm in which the norm before the FFN is GGUF's `post_attention_norm`.
pub const PRE_WITH_POST_ATTENTION_NORM: NormPlacement =
    NormPlacement::Pre { ffn_norm: Role::AttentionPostNorm };

pub const MLP: ModuleNames =
    &[(Role::Gate, "mlp.gate_proj"), (Role::Up, "mlp.up_proj"), (Role::Down, "mlp.down_proj")];

/// The router and the experts in both spellings: a module for each expert, or fused as in
/// transformers 5.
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

/// Returns the settings of `base` together with those of `own`, which win where both have a key.
pub fn merged(mut base: Value, own: Value) -> Value {
    for (key, value) in own.as_object().into_iter().flatten() {
        base[key] = value.clone();
    }
    base
}

/// Notes the `sliding_window` of a family where transformers applies it to every layer, and
/// llama.cpp to none.
pub fn read_ignored_window(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.ignored_window = config.get("sliding_window")?;
    Ok(())
}

/// Gives every layer sliding-window attention except each `period`-th, unless the config has
/// `layer_types`.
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

/// Like [`read_sliding_layers`], for an architecture whose GGUF file can state a period but no list
/// of layers.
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

/// Reads how M-RoPE shares its pairs among time, height and width.
pub fn read_mrope_sections(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    match config.rope_setting::<Vec<usize>>("mrope_section")? {
        Some(sections) if matches!(sections[..], [time, height, _, ..] if time > 0 && height > 0) =>
        {
            model.mrope_sections = Some(sections);
            Ok(())
        }
        _ => Err("its mrope_section is not three counts of pairs".into()),
    }
}

/// Gives every layer experts in place of a dense FFN.
pub fn read_experts(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.use_experts(0, config.need("num_experts_per_tok")?);
    Ok(())
}
