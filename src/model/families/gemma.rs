//! Gemma 2, 3 and 4. Sliding and full attention take turns, and each branch has a norm at both ends.

use serde_json::json;

use super::llama::{ATTENTION, ENDS, MLP, QK_NORMS};
use super::qwen::QWEN2;
use super::{Activation, Family, Names, Norm};
use crate::container::Problem;
use crate::container::checkpoint::setting::{Object, setting_of};
use crate::container::gguf::Value;
use crate::model::config::Config;
use crate::model::{Heads, Hyperparameters, Mixer, Role};

const NORMS: Names = &[
    (Role::AttentionPostNorm, "post_attention_layernorm"),
    (Role::FfnNorm, "pre_feedforward_layernorm"),
    (Role::FfnPostNorm, "post_feedforward_layernorm"),
];

const GEMMA4_PARTS: Names = &[
    (Role::PerLayerEmbedding, "embed_tokens_per_layer"),
    (Role::PerLayerInput, "per_layer_model_projection"),
    (Role::PerLayerInputNorm, "per_layer_projection_norm"),
    (Role::PerLayerGate, "per_layer_input_gate"),
    (Role::PerLayerOutput, "per_layer_projection"),
    (Role::PerLayerOutputNorm, "post_per_layer_input_norm"),
    (Role::LayerScale, "layer_scalar"),
    (Role::Router, "router.proj"),
    (Role::RouterScale, "router.scale"),
    (Role::ExpertsNorm, "pre_feedforward_layernorm_2"),
    (Role::ExpertGateUp, "experts.gate_up_proj"),
    (Role::ExpertDown, "experts.down_proj"),
    (Role::ExpertScale, "router.per_expert_scale"),
    (Role::ExpertsPostNorm, "post_feedforward_layernorm_2"),
    (Role::DensePostNorm, "post_feedforward_layernorm_1"),
];

pub const GEMMA2: Family = Family {
    name: "Gemma 2",
    model_type: "gemma2",
    architecture: "gemma2",
    is_plain: false,
    norm: Norm::RmsFromZero,
    activation: Activation::Gelu,
    modules: &[ENDS, ATTENTION, NORMS, MLP],
    ties_output: true,
    defaults: || {
        json!({
            "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "max_position_embeddings": 8192, "rms_norm_eps": 1e-6,
            "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
        })
    },
    built_in: || {
        json!({
            "hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": false,
            "partial_rotary_factor": 1,
        })
    },
    configure: |config, model| {
        for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
            model.set(key, Value::f32(config.need::<f64>(key)? as f32));
        }
        alternate(config, model, 2)?;
        scale_attention(config, model, 46)
    },
    ..QWEN2
};

pub const GEMMA3: Family = Family {
    name: "Gemma 3",
    model_type: "gemma3_text",
    architecture: "gemma3",
    modules: &[ENDS, ATTENTION, QK_NORMS, NORMS, MLP],
    ties_output: false,
    defaults: || {
        super::merged(
            (GEMMA2.defaults)(),
            json!({
                "max_position_embeddings": 131_072, "final_logit_softcapping": null,
                "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
            }),
        )
    },
    configure: |config, model| {
        cap_logits(config, model)?;
        alternate(config, model, config.need("sliding_window_pattern")?)?;
        scale_attention(config, model, 62)
    },
    ..GEMMA2
};

pub const GEMMA4: Family = Family {
    name: "Gemma 4",
    model_type: "gemma4_text",
    architecture: "gemma4",
    norm: Norm::Rms,
    modules: &[ENDS, ATTENTION, QK_NORMS, NORMS, MLP, GEMMA4_PARTS],
    ties_output: false,
    biases: &[],
    rope_types: &["proportional"],
    defaults: || {
        super::merged(
            (GEMMA3.defaults)(),
            json!({
                "num_hidden_layers": 30, "global_head_dim": 512, "sliding_window": 512,
                "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0,
                "rope_parameters": {
                    "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25 },
                },
            }),
        )
    },
    built_in: || {
        json!({
            "hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": [false, "vision"],
        })
    },
    configure: gemma4,
    ..GEMMA2
};

/// Every `period`-th layer is a full one, unless the config lists the layers.
pub fn alternate(
    config: &Config,
    model: &mut Hyperparameters,
    period: usize,
) -> Result<(), Problem> {
    slide(config, model, period)?;
    if model.layers.iter().all(|layer| layer.mixer == Mixer::Sliding) {
        return Err("no layer of full attention".into());
    }
    model.set("attention.sliding_window_pattern", Value::count(model.period()?));
    Ok(())
}

fn slide(config: &Config, model: &mut Hyperparameters, period: usize) -> Result<(), Problem> {
    let mixers = config.mixers(model.layers.len(), Mixer::Sliding, period)?;
    model.layers.iter_mut().zip(mixers).for_each(|(layer, mixer)| layer.mixer = mixer);
    let window = Some(config.need("sliding_window")?).filter(|&tokens| tokens > 0);
    model.set("attention.sliding_window", Value::count(window.ok_or("a sliding_window of 0")?));
    Ok(())
}

fn cap_logits(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let cap = config.get::<f64>("final_logit_softcapping")?.unwrap_or(0.0);
    model.set("final_logit_softcapping", Value::f32(cap as f32));
    Ok(())
}

/// llama.cpp scales the queries by the length of a head, except in the 27B model, which it knows by
/// its number of layers.
fn scale_attention(
    config: &Config,
    model: &mut Hyperparameters,
    layers_of_27b: usize,
) -> Result<(), Problem> {
    let (heads, stated) = (model.heads(), config.need::<usize>("query_pre_attn_scalar")?);
    let built_in = match model.layers.len() == layers_of_27b {
        true => config.need::<usize>("hidden_size")? / heads.queries,
        false => heads.len,
    };
    if stated == 0 {
        return Err("a query_pre_attn_scalar of 0".into());
    } else if stated != built_in {
        model.score_factor = Some((built_in as f32 / stated as f32).sqrt());
    }
    Ok(())
}

fn gemma4(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    cap_logits(config, model)?;
    slide(config, model, 6)?;
    let (sliding, count) = (model.heads(), model.layers.len());
    model.layers[count - 1].mixer = Mixer::Full;
    let keys_are_values = config.is_on("attention_k_eq_v")?;
    let full = full_heads(config, sliding, keys_are_values)?;
    let shared: usize = config.need("num_kv_shared_layers")?;
    let has_experts = config.is_on("enable_moe_block")?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        (layer.shares_kv, layer.has_experts) = (count - index <= shared, has_experts);
        if layer.mixer == Mixer::Full {
            (layer.heads, layer.keys_are_values) = (full, keys_are_values);
        }
    }
    // llama.cpp has the later layers reuse the last two that have keys, in this order.
    let last_two = model.layers.iter().rev().skip(shared).take(2).map(|layer| layer.mixer);
    if shared > 0 && !last_two.eq([Mixer::Full, Mixer::Sliding]) {
        return Err("shared keys that do not follow a sliding and a full layer".into());
    }
    if has_experts {
        model.experts_used = config.need("num_experts_per_tok")?;
    }
    model.per_layer_width = config.get("hidden_size_per_layer_input")?.unwrap_or(0);

    let slides = Value::bools(model.layers.iter().map(|layer| layer.mixer == Mixer::Sliding));
    model.set("attention.sliding_window_pattern", slides);
    model.set("attention.shared_kv_layers", Value::count(shared));
    model.set("attention.key_length_swa", Value::count(sliding.len));
    model.set("attention.value_length_swa", Value::count(sliding.len));
    model.set("embedding_length_per_layer_input", Value::count(model.per_layer_width));
    Ok(())
}

/// The hub's configs give them as `global_*`, and transformers saves them in `per_layer_config`.
fn full_heads(config: &Config, sliding: Heads, keys_are_values: bool) -> Result<Heads, Problem> {
    let by_layer = config.get::<&Object>("per_layer_config")?;
    let (len, keys) = match by_layer.map(|layers| layers.values().find_map(|it| it.as_object())) {
        Some(Some(own)) => (setting_of(own, "head_dim")?, setting_of(own, "num_key_value_heads")?),
        Some(None) => (None, None),
        None => {
            let keys = config.get("num_global_key_value_heads")?.filter(|_| keys_are_values);
            (config.get("global_head_dim")?, keys)
        }
    };
    Heads::new(sliding.queries, keys.unwrap_or(sliding.keys), len.unwrap_or(sliding.len))
}
