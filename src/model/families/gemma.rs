//! Gemma 1 to 4. From Gemma 2 on, sliding-window and full attention alternate, and both attention
//! and the FFN have a norm before and after them.

use serde_json::json;

use super::common::{
    self, ATTENTION, DECODER, INPUT_NORM, MLP, OUTER, POST_ATTENTION_NORM, QK_NORMS, QKV_BIASES,
};
use crate::container::Problem;
use crate::container::checkpoint::json::{Json, Object};
use crate::container::checkpoint::setting::setting_of;
use crate::model::config::Config;
use crate::model::family::{Biases, Family, LmHead, ModuleNames};
use crate::model::hyperparameters::{Heads, Hyperparameters, Mixer};
use crate::model::role::Role;
use crate::model::structure::{
    AttentionKind, AttentionMask, EmbeddingScale, Ffn, ForwardScaling, LayerPattern, Norm,
    NormPlacement, QkNorm, Routing, ScoreScale, Softcap,
};

const FFN_NORMS: ModuleNames = &[
    (Role::FfnNorm, "pre_feedforward_layernorm"),
    (Role::FfnPostNorm, "post_feedforward_layernorm"),
];

const GEMMA4_EXTRAS: ModuleNames = &[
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
    (Role::ExpertGate, "experts.#.gate_proj"),
    (Role::ExpertUp, "experts.#.up_proj"),
    (Role::ExpertDown, "experts.#.down_proj"),
    (Role::ExpertScale, "router.per_expert_scale"),
    (Role::ExpertsPostNorm, "post_feedforward_layernorm_2"),
    (Role::DensePostNorm, "post_feedforward_layernorm_1"),
];

/// EmbeddingGemma has no LM head. Its Dense modules are in folders of their own, whose tensors get
/// these names when they are read.
const EMBEDDER_OUTER: ModuleNames = &[
    (Role::Embedding, "embed_tokens"),
    (Role::FinalNorm, "norm"),
    (Role::FirstDense, "2_Dense.linear"),
    (Role::SecondDense, "3_Dense.linear"),
];

/// Every n-th layer has full attention. Gemma 4 has Gemma 3's period.
const GEMMA2_PERIOD: usize = 2;
const GEMMA3_PERIOD: usize = 6;

const GEMMA2_27B_LAYERS: usize = 46;
const GEMMA3_27B_LAYERS: usize = 62;

pub const GEMMA: Family = Family {
    name: "Gemma",
    model_type: "gemma",
    architecture: "gemma",
    norm: Norm::RmsOnePlus,
    ffn: Ffn::GeGlu,
    scaling: ForwardScaling { embedding: EmbeddingScale::SqrtWidth, ..ForwardScaling::USUAL },
    lm_head: LmHead::Tied,
    defaults: || {
        json!({
            "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 16,
            "head_dim": 256, "max_position_embeddings": 8192, "rms_norm_eps": 1e-6,
            "tie_word_embeddings": true,
        })
    },
    // The first configs say `gelu`, by which transformers understands the tanh approximation here.
    built_in: || {
        json!({
            "hidden_act": ["gelu_pytorch_tanh", "gelu"], "use_bidirectional_attention": false,
            "partial_rotary_factor": 1,
        })
    },
    ..DECODER
};

pub const GEMMA2: Family = Family {
    name: "Gemma 2",
    model_type: "gemma2",
    architecture: "gemma2",
    norm: Norm::RmsOnePlus,
    norm_placement: NormPlacement::Sandwich,
    layer_pattern: LayerPattern::Sliding { period: GEMMA2_PERIOD, has_own_rope: false },
    ffn: Ffn::GeGlu,
    scaling: ForwardScaling {
        scores: ScoreScale::HeadDimExceptAt { layers: GEMMA2_27B_LAYERS },
        embedding: EmbeddingScale::SqrtWidth,
        softcap: Softcap::ScoresAndLogits,
        ..ForwardScaling::USUAL
    },
    modules: &[OUTER, INPUT_NORM, ATTENTION, POST_ATTENTION_NORM, FFN_NORMS, MLP],
    biases: QKV_BIASES,
    lm_head: LmHead::Tied,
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
        model.scales.score_softcap = Some(config.scale("attn_logit_softcapping")?);
        model.scales.logit_softcap = Some(config.scale("final_logit_softcapping")?);
        common::read_periodic_sliding_layers(config, model, GEMMA2_PERIOD)?;
        read_query_scalar(config, model, Some(GEMMA2_27B_LAYERS))
    },
    ..DECODER
};

pub const GEMMA3: Family = Family {
    name: "Gemma 3",
    model_type: "gemma3_text",
    architecture: "gemma3",
    fits: |config| !is_bidirectional(config),
    qk_norm: QkNorm::PerHead,
    layer_pattern: LayerPattern::Sliding { period: GEMMA3_PERIOD, has_own_rope: true },
    scaling: ForwardScaling {
        scores: ScoreScale::HeadDimExceptAt { layers: GEMMA3_27B_LAYERS },
        softcap: Softcap::Logits,
        ..GEMMA2.scaling
    },
    modules: &[OUTER, INPUT_NORM, ATTENTION, QK_NORMS, POST_ATTENTION_NORM, FFN_NORMS, MLP],
    lm_head: LmHead::Optional,
    defaults: || {
        let own = json!({
            "max_position_embeddings": 131_072, "final_logit_softcapping": null,
            "sliding_window_pattern": GEMMA3_PERIOD, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        });
        common::merged((GEMMA2.defaults)(), own)
    },
    configure: |config, model| {
        read_logit_softcap(config, model)?;
        let period = config.need("sliding_window_pattern")?;
        common::read_periodic_sliding_layers(config, model, period)?;
        read_query_scalar(config, model, Some(GEMMA3_27B_LAYERS))
    },
    ..GEMMA2
};

/// A Gemma 3 with `use_bidirectional_attention`.
pub const EMBEDDING_GEMMA: Family = Family {
    name: "EmbeddingGemma",
    architecture: "gemma-embedding",
    fits: is_bidirectional,
    mask: AttentionMask::Bidirectional,
    scaling: ForwardScaling { embedding: EmbeddingScale::SqrtWidth, ..ForwardScaling::USUAL },
    modules: &[
        EMBEDDER_OUTER,
        INPUT_NORM,
        ATTENTION,
        QK_NORMS,
        POST_ATTENTION_NORM,
        FFN_NORMS,
        MLP,
    ],
    built_in: || json!({ "hidden_activation": "gelu_pytorch_tanh", "partial_rotary_factor": 1 }),
    configure: |config, model| {
        let period = config.need("sliding_window_pattern")?;
        common::read_periodic_sliding_layers(config, model, period)?;
        read_query_scalar(config, model, None)
    },
    ..GEMMA3
};

fn is_bidirectional(config: &Config) -> bool {
    config.is_on("use_bidirectional_attention") == Ok(true)
}

pub const GEMMA4: Family = Family {
    name: "Gemma 4",
    model_type: "gemma4_text",
    architecture: "gemma4",
    fits: |_| true,
    norm: Norm::Rms,
    attention: AttentionKind::SharedKv,
    layer_pattern: LayerPattern::SlidingByList { period: GEMMA3_PERIOD },
    routing: Routing::BesideDense,
    scaling: ForwardScaling { scores: ScoreScale::One, ..GEMMA3.scaling },
    modules: &[
        OUTER,
        INPUT_NORM,
        ATTENTION,
        QK_NORMS,
        POST_ATTENTION_NORM,
        FFN_NORMS,
        MLP,
        GEMMA4_EXTRAS,
    ],
    biases: Biases::NONE,
    allows_ffn_width_by_layer: true,
    rope_types: &["proportional"],
    defaults: || {
        let own = json!({
            "num_hidden_layers": 30, "global_head_dim": 512, "sliding_window": 512,
            "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0,
            "rope_parameters": {
                "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25 },
            },
        });
        common::merged((GEMMA3.defaults)(), own)
    },
    built_in: || {
        json!({
            "hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": [false, "vision"],
        })
    },
    configure: configure_gemma4,
    ..GEMMA3
};

/// The text model of Gemma 4 12B, which has neither per-layer embeddings nor experts.
pub const GEMMA4_UNIFIED: Family = Family {
    name: "Gemma 4 Unified",
    model_type: "gemma4_unified_text",
    defaults: || {
        let own = json!({
            "max_position_embeddings": 262_144, "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        });
        common::merged((GEMMA4.defaults)(), own)
    },
    ..GEMMA4
};

fn read_logit_softcap(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let cap = config.get::<f64>("final_logit_softcapping")?;
    model.scales.logit_softcap = cap.map(|cap| cap as f32).filter(|&cap| cap > 0.0);
    Ok(())
}

/// transformers divides the attention scores by √`query_pre_attn_scalar`, which GGUF has no key
/// for. Where llama.cpp would divide by another number, a correction makes up the difference.
fn read_query_scalar(
    config: &Config,
    model: &mut Hyperparameters,
    layers_of_27b: Option<usize>,
) -> Result<(), Problem> {
    let stated: usize = config.need("query_pre_attn_scalar")?;
    if stated == 0 {
        return Err("its query_pre_attn_scalar is 0".into());
    }
    let heads = model.heads();
    let built_in = if Some(model.layers.len()) == layers_of_27b {
        config.need::<usize>("hidden_size")? / heads.queries
    } else {
        heads.len
    };
    if stated != built_in {
        model.scales.score_correction = Some((built_in as f32 / stated as f32).sqrt());
    }
    Ok(())
}

fn configure_gemma4(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    read_logit_softcap(config, model)?;
    common::read_sliding_layers(config, model, GEMMA3_PERIOD)?;
    let count = model.layers.len();
    // transformers gives the last layer full attention, whatever the config says.
    model.layers[count - 1].mixer = Mixer::Full;

    let keys_are_values = config.is_on("attention_k_eq_v")?;
    let full_heads = full_attention_heads(config, model.heads(), keys_are_values)?;
    let sharing_layers: usize = config.need("num_kv_shared_layers")?;
    let has_experts = config.is_on("enable_moe_block")?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.shares_kv = count - index <= sharing_layers;
        layer.has_experts = has_experts;
        if layer.mixer == Mixer::Full {
            layer.heads = full_heads;
            layer.keys_are_values = keys_are_values;
        }
    }
    let lenders = model.layers.iter().rev().skip(sharing_layers).take(2).map(|layer| layer.mixer);
    if sharing_layers > 0 && !lenders.eq([Mixer::Full, Mixer::Sliding]) {
        return Err(
            "llama.cpp needs a sliding and then a full layer just before those that share their KV"
                .into(),
        );
    }
    if has_experts {
        model.experts_used = config.need("num_experts_per_tok")?;
    }
    model.per_layer_width = config.get("hidden_size_per_layer_input")?.unwrap_or(0);
    Ok(())
}

/// Reads the head sizes of the full-attention layers. Published configs give them as `global_*`,
/// and transformers saves them in `per_layer_config`.
fn full_attention_heads(
    config: &Config,
    sliding: Heads,
    keys_are_values: bool,
) -> Result<Heads, Problem> {
    let mut len = None;
    let mut keys = None;
    if let Some(by_layer) = config.get::<&Object>("per_layer_config")? {
        if let Some(own) = by_layer.values().find_map(Json::as_object) {
            len = setting_of(own, "head_dim")?;
            keys = setting_of(own, "num_key_value_heads")?;
        }
    } else {
        len = config.get("global_head_dim")?;
        if keys_are_values {
            keys = config.get("num_global_key_value_heads")?;
        }
    }
    Heads::new(sliding.queries, keys.unwrap_or(sliding.keys), len.unwrap_or(sliding.len))
}
