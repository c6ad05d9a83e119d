//! How each model class of mlx-lm 0.32 differs from transformers': its `sanitize`, its
//! `quant_predicate`, and what its `ModelArgs` demands.

use serde_json::{Value, json};

use super::settings::{
    lack_of_bias, lack_of_fixed_ffn, lack_of_no_bias, lack_of_usual_long_rope, layer_types,
    period_of, qwen_experts,
};
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::container::checkpoint::setting::setting_of;
use crate::model::config::{FULL_ATTENTION, SLIDING_ATTENTION};
use crate::model::families;
use crate::model::hyperparameters::{LayerShape, Mixer, RopeScaling};
use crate::model::role::Role;
use crate::model::transformer::Transformer;

/// Pairs of a part of a name in transformers, and the same in mlx-lm.
pub(super) type Renames = &'static [(&'static str, &'static str)];

/// What mlx-lm does with the text model of one `model_type`.
pub struct TextClass {
    /// The `model_type`s of the text model, as requant's families have them.
    model_types: &'static [&'static str],
    /// What comes before a [bare name](crate::model::bare_name), and before that of the LM head.
    pub(super) prefix: &'static str,
    pub(super) head_prefix: &'static str,
    /// Other spellings that transformers has saved, each with the usual one.
    pub(super) spellings: Renames,
    pub(super) renames: Renames,
    /// The module that holds a layer's stacked experts, in place of `experts`.
    pub(super) stack: &'static str,
    pub(super) head: Head,
    /// The endings of the modules that get eight bits, whatever the type.
    pub eight_bits: &'static [&'static str],
    /// Whether the router is a bare matrix, which MLX cannot quantize.
    pub has_bare_router: bool,
    /// Whether norms hold their gain, where transformers has the gain minus one.
    pub(super) adds_one_to_norms: bool,
    /// Whether MLA's `kv_b_proj` is split into two stacks of heads, `embed_q` and `unembed_out`.
    pub(super) splits_kv_b: bool,
    /// Whether it reads `rope_scaling`.
    pub(super) scales_rope: bool,
    /// Whether it reads RoPE from `rope_parameters` alone.
    pub(super) reads_rope_parameters: bool,
    /// Whether it lets a sliding-window layer see the whole context.
    pub(super) ignores_window: bool,
    /// What it needs of a model and this one lacks, if anything.
    pub(super) lack: fn(&Transformer) -> Option<&'static str>,
    /// The settings that it reads in place of transformers', or that transformers may leave out.
    pub(super) settings: fn(&Transformer) -> Value,
}

/// Where the LM head's weights come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Head {
    /// From the embedding if `tie_word_embeddings` is set.
    ByConfig,
    Tied,
    Own,
}

const USUAL: TextClass = TextClass {
    model_types: &[],
    prefix: "model.",
    head_prefix: "",
    spellings: &[],
    renames: &[],
    stack: "switch_mlp",
    head: Head::ByConfig,
    eight_bits: &[],
    has_bare_router: false,
    adds_one_to_norms: false,
    splits_kv_b: false,
    scales_rope: true,
    reads_rope_parameters: false,
    ignores_window: false,
    lack: |_| None,
    settings: |_| json!({}),
};

const NUMBERED_PROJECTIONS: Renames =
    &[(".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")];

const MIXTRAL: TextClass = TextClass {
    model_types: &["mixtral"],
    spellings: &[(".mlp.", ".block_sparse_moe."), (".router.", ".gate.")],
    renames: NUMBERED_PROJECTIONS,
    scales_rope: false,
    ..USUAL
};

const QWEN3_NEXT: TextClass = TextClass {
    model_types: &["qwen3_next"],
    eight_bits: &["mlp.gate", "shared_expert_gate"],
    adds_one_to_norms: true,
    settings: |model| {
        let mut settings =
            if model.find(Role::Router).is_some() { qwen_experts(model) } else { json!({}) };
        settings["full_attention_interval"] = period_of(model).into();
        settings
    },
    ..USUAL
};

const GRANITE_ROUTER: Renames = &[(".router.weight", ".router.layer.weight")];

const DEEPSEEK: TextClass = TextClass { head: Head::Own, has_bare_router: true, ..USUAL };

const LFM2: TextClass = TextClass {
    model_types: &["lfm2"],
    head: Head::Tied,
    scales_rope: false,
    settings: |model| json!({ "block_dim": model.width() }),
    ..USUAL
};

const TEXT_CLASSES: &[TextClass] = &[
    TextClass {
        model_types: &["llama", "mistral", "smollm3", "qwen2", "qwen2_5_vl_text", "olmo2", "olmo3"],
        ..USUAL
    },
    TextClass { model_types: &["ministral3"], reads_rope_parameters: true, ..USUAL },
    TextClass { model_types: &["qwen3", "qwen3_vl_text"], lack: lack_of_no_bias, ..USUAL },
    TextClass { model_types: &["phi3"], lack: lack_of_usual_long_rope, ..USUAL },
    TextClass {
        model_types: &["gemma3_text"],
        lack: |model| {
            if model.hyperparameters.scales.logit_softcap.is_some() {
                Some("no final_logit_softcapping")
            } else {
                (period_of(model) > model.layers.len()).then_some("a layer with full attention")
            }
        },
        settings: |model| json!({ "sliding_window_pattern": period_of(model) }),
        ..USUAL
    },
    MIXTRAL,
    TextClass {
        model_types: &["minimax_m2"],
        eight_bits: &["block_sparse_moe.gate"],
        settings: |model| {
            let rotary_dim = model.hyperparameters.rope.as_ref().map(|rope| rope.len);
            json!({ "shared_intermediate_size": 0, "rotary_dim": rotary_dim })
        },
        ..MIXTRAL
    },
    TextClass { model_types: &["qwen2_moe"], head: Head::Own, scales_rope: false, ..USUAL },
    TextClass {
        model_types: &["qwen3_moe", "qwen3_vl_moe_text"],
        eight_bits: &["mlp.gate"],
        scales_rope: false,
        lack: lack_of_no_bias,
        settings: qwen_experts,
        ..USUAL
    },
    QWEN3_NEXT,
    TextClass {
        model_types: &["qwen3_5_text", "qwen3_5_moe_text"],
        reads_rope_parameters: true,
        ..QWEN3_NEXT
    },
    TextClass {
        model_types: &["gemma", "gemma2", "cohere"],
        ignores_window: true,
        head: Head::Tied,
        scales_rope: false,
        ..USUAL
    },
    TextClass {
        model_types: &["gemma4_text", "gemma4_unified_text"],
        stack: "experts.switch_glu",
        eight_bits: &["router.proj"],
        settings: |model| {
            let full = model.hyperparameters.heads();
            json!({
                "global_head_dim": full.len,
                "num_global_key_value_heads": full.keys,
                "layer_types": layer_types(model, FULL_ATTENTION, SLIDING_ATTENTION),
            })
        },
        ..USUAL
    },
    TextClass {
        model_types: &["granite"],
        eight_bits: &["self_attn.o_proj", "mlp.down_proj", "lm_head"],
        ..USUAL
    },
    TextClass {
        model_types: &["granitemoe"],
        spellings: GRANITE_ROUTER,
        // mlx-lm's `mlp.down_proj` also matches its own `switch_mlp.down_proj`.
        eight_bits: &["router.layer", "self_attn.o_proj", "mlp.down_proj", "lm_head"],
        ..USUAL
    },
    TextClass {
        model_types: &["granitemoehybrid"],
        spellings: GRANITE_ROUTER,
        eight_bits: &["router.layer"],
        scales_rope: false,
        // Its gated norm runs over all groups together.
        lack: |model| {
            (model.hyperparameters.mamba_heads?.groups > 1).then_some("a mamba_n_groups of 1")
        },
        settings: |model| {
            let mut settings = json!({
                "layer_types": layer_types(model, "attention", "mamba"),
                "position_embedding_type": if model.hyperparameters.is_rope_off { "nope" } else { "rope" },
            });
            // With no experts it takes the shared FFN for an ordinary one.
            if let Some(up) = model.find(Role::Up) {
                settings["intermediate_size"] = up.weights.rows.into();
            }
            settings
        },
        ..USUAL
    },
    TextClass {
        model_types: &["nemotron_h"],
        prefix: "backbone.",
        spellings: &[(".embedding.", ".embeddings.")],
        renames: &[
            (".switch_mlp.up_proj.", ".switch_mlp.fc1."),
            (".switch_mlp.down_proj.", ".switch_mlp.fc2."),
        ],
        settings: |model| {
            let letter = |layer: &LayerShape| match layer.mixer {
                Mixer::Mamba2 => 'M',
                Mixer::Full => '*',
                _ if layer.has_experts => 'E',
                _ => '-',
            };
            let pattern: String = model.hyperparameters.layers.iter().map(letter).collect();
            json!({ "hybrid_override_pattern": pattern })
        },
        ..DEEPSEEK
    },
    LFM2,
    TextClass {
        model_types: &["lfm2_moe"],
        renames: NUMBERED_PROJECTIONS,
        eight_bits: &["feed_forward.gate"],
        ..LFM2
    },
    TextClass { model_types: &["glm4_moe"], scales_rope: false, ..DEEPSEEK },
    TextClass {
        model_types: &["deepseek_v2"],
        lack: |model| match model.hyperparameters.rope.as_ref()?.scaling {
            RopeScaling::None | RopeScaling::Yarn(_) => None,
            _ => Some("YaRN, or RoPE with no scaling"),
        },
        // It always applies YaRN, which with a factor of 1 changes nothing.
        settings: |model| match model.hyperparameters.rope.as_ref().map(|rope| &rope.scaling) {
            Some(RopeScaling::None) => {
                json!({ "rope_scaling": { "type": "yarn", "factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0 } })
            }
            _ => json!({}),
        },
        ..DEEPSEEK
    },
    TextClass {
        model_types: &["deepseek_v3", "kimi_k2", "glm4_moe_lite"],
        splits_kv_b: true,
        ..DEEPSEEK
    },
    TextClass {
        model_types: &["gpt_oss"],
        stack: "experts",
        head: Head::Own,
        eight_bits: &["router"],
        ..USUAL
    },
    TextClass {
        model_types: &["gpt2"],
        head: Head::Tied,
        lack: lack_of_fixed_ffn,
        settings: |model| json!({ "n_ctx": model.hyperparameters.context }),
        ..USUAL
    },
    TextClass {
        model_types: &["gpt_bigcode"],
        prefix: "transformer.",
        settings: |model| json!({ "n_inner": model.find(Role::Up).map(|up| up.weights.rows) }),
        ..USUAL
    },
    TextClass { model_types: &["starcoder2"], lack: lack_of_bias, scales_rope: false, ..USUAL },
    TextClass {
        model_types: &["gpt_neox"],
        head_prefix: "model.",
        spellings: &[(".lm_head.", ".embed_out.")],
        renames: &[(".layers.", ".h.")],
        lack: |model| lack_of_fixed_ffn(model).or(lack_of_bias(model)),
        head: Head::Own,
        scales_rope: false,
        ..USUAL
    },
];

/// The `model_type`s around a text model, each with mlx-lm's name for it. mlx-lm runs only the text
/// model, which it calls `language_model`. It has no class for Qwen3.5's text model alone.
const WRAPPERS: Renames = &[
    ("mistral3", "mistral3"),
    ("qwen2_5_vl", "qwen2_5_vl"),
    ("qwen2_5_vl_text", "qwen2_5_vl"),
    ("qwen3_vl", "qwen3_vl"),
    ("qwen3_vl_text", "qwen3_vl"),
    ("qwen3_vl_moe", "qwen3_vl_moe"),
    ("qwen3_vl_moe_text", "qwen3_vl_moe"),
    ("qwen3_5", "qwen3_5"),
    ("qwen3_5_text", "qwen3_5"),
    ("qwen3_5_moe", "qwen3_5_moe"),
    ("qwen3_5_moe_text", "qwen3_5_moe"),
    ("gemma3", "gemma3"),
    ("gemma4", "gemma4"),
    ("gemma4_unified", "gemma4_unified"),
    ("gemma4_unified_text", "gemma4_unified"),
    ("kimi_k25", "kimi_k25"),
    ("lfm2_vl", "lfm2-vl"),
    ("lfm2-vl", "lfm2-vl"),
];

/// The class that mlx-lm loads a checkpoint with.
#[derive(Clone, Copy)]
pub struct MlxClass {
    pub text: &'static TextClass,
    /// The `model_type` of the wrapper around the text model, if it has one.
    pub(super) wrapper: Option<&'static str>,
}

impl MlxClass {
    pub fn of(model: &Checkpoint) -> Result<Self, Problem> {
        let outer: Option<&str> = setting_of(&model.config, "model_type")?;
        let outer = outer.ok_or("MLX needs a config.json with a model_type, and it has none")?;
        let unknown = || {
            let known = families::list(|family| text_class(family.model_type).is_some());
            format!("requant cannot write the model_type '{outer}' for MLX; it writes {known}")
        };
        let model_type = families::of_checkpoint(model).map_err(|_| unknown())?.model_type;
        let text = text_class(model_type).ok_or_else(unknown)?;
        let wrapper = WRAPPERS.iter().find(|(own, _)| *own == outer).map(|&(_, name)| name);
        if wrapper.is_none() && outer != model_type {
            return Err(unknown());
        }
        Ok(Self { text, wrapper })
    }
}

fn text_class(model_type: &str) -> Option<&'static TextClass> {
    TEXT_CLASSES.iter().find(|class| class.model_types.contains(&model_type))
}
