//! Mistral's `params.json`, and the `config.json` that describes the same model to transformers.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::container::Problem;

/// Keys that it does not list are settings of Mistral's training code, and change no result.
#[derive(Deserialize)]
pub struct Params {
    dim: u32,
    n_layers: u16,
    n_heads: u32,
    n_kv_heads: Option<u32>,
    pub head_dim: u32,
    hidden_dim: u32,
    norm_eps: f64,
    vocab_size: u32,
    rope_theta: Option<f64>,
    max_position_embeddings: Option<u64>,
    max_seq_len: Option<u64>,
    sliding_window: Option<SlidingWindow>,
    tied_embeddings: Option<bool>,
    yarn: Option<Yarn>,
    llama_4_scaling: Option<Llama4Scaling>,
    moe: Option<Moe>,
    quantization: Option<Quantization>,
    /// As in transformers, for compressed-tensors.
    quantization_config: Option<Value>,
    pub vision_encoder: Option<VisionEncoder>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "sliding_window is neither a count nor a list of counts")]
enum SlidingWindow {
    InAllLayers(u64),
    /// The pattern repeats, and null means full attention.
    ByLayer(Vec<Option<u64>>),
}

#[derive(Deserialize)]
struct Yarn {
    factor: f64,
    original_max_position_embeddings: u64,
    /// The paper's β and α, which transformers calls `beta_fast` and `beta_slow`.
    beta: f64,
    alpha: f64,
    /// Whether Q and K are multiplied by 1 + 0.1 ln(factor).
    apply_scale: Option<bool>,
}

/// Q is multiplied by 1 + β ln(1 + ⌊position / original context⌋).
#[derive(Deserialize)]
struct Llama4Scaling {
    beta: f64,
    original_max_position_embeddings: u64,
}

#[derive(Deserialize)]
struct Moe {
    num_experts: u32,
    num_experts_per_tok: u32,
}

#[derive(Deserialize)]
struct Quantization {
    qformat_weight: String,
}

/// Pixtral's tower.
#[derive(Deserialize)]
pub struct VisionEncoder {
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_channels: u32,
    image_size: u32,
    max_image_size: Option<u32>,
    patch_size: u32,
    rope_theta: f64,
    image_token_id: Option<u32>,
    adapter_bias: Option<bool>,
    mm_projector_id: Option<String>,
    spatial_merge_size: Option<u32>,
    add_pre_mm_projector_layer_norm: Option<bool>,
}

/// The keys that give a model a structure which transformers' Mistral classes lack.
const OTHER_STRUCTURES: [(&str, &str); 4] = [
    ("kv_lora_rank", "MLA"),
    ("multimodal", "an audio encoder"),
    ("kv_sharing", "layers that share their KV cache"),
    ("ragged_attention", "ragged attention"),
];

impl Params {
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let damaged = |error| format!("its params.json is not that of a Mistral model: {error}");
        let document: Value = serde_json::from_str(text).map_err(damaged)?;
        if let Some((key, what)) = OTHER_STRUCTURES.iter().find(|(key, _)| !document[key].is_null())
        {
            return Err(unread(&format!("{what} ({key})")));
        }
        if document["causal"] == false {
            return Err(unread("bidirectional attention (causal)"));
        }
        serde_json::from_value(document).map_err(damaged)
    }

    pub fn to_config(&self) -> Result<Value, Problem> {
        let text = self.text_config()?;
        let mut config = match &self.vision_encoder {
            Some(encoder) => encoder.config_around(text)?,
            None => text,
        };
        config["tie_word_embeddings"] = self.tied_embeddings.unwrap_or(false).into();
        if let Some(quantization) = self.quantization_config()? {
            config["quantization_config"] = quantization;
        }
        Ok(config)
    }

    fn text_config(&self) -> Result<Value, Problem> {
        // Only Ministral 3's class has YaRN without its scale, and Llama 4's scaling of Q.
        let is_ministral3 = self.llama_4_scaling.is_some()
            || self.yarn.as_ref().is_some_and(|yarn| yarn.apply_scale == Some(false));
        let (model_type, class) = match (&self.moe, is_ministral3) {
            (None, false) => ("mistral", "MistralForCausalLM"),
            (None, true) => ("ministral3", "Ministral3ForCausalLM"),
            (Some(_), false) => ("mixtral", "MixtralForCausalLM"),
            (Some(_), true) => return Err(unread("both experts and Ministral 3's RoPE")),
        };
        let mut config = json!({
            "architectures": [class],
            "model_type": model_type,
            "vocab_size": self.vocab_size,
            "hidden_size": self.dim,
            "intermediate_size": self.hidden_dim,
            "num_hidden_layers": self.n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads.unwrap_or(self.n_heads),
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": self.norm_eps,
            "tie_word_embeddings": self.tied_embeddings.unwrap_or(false),
            "bos_token_id": 1,
            "eos_token_id": 2,
        });
        if let Some(context) = self.max_position_embeddings.or(self.max_seq_len) {
            config["max_position_embeddings"] = context.into();
        }
        if let Some(Moe { num_experts, num_experts_per_tok }) = self.moe {
            config["num_local_experts"] = num_experts.into();
            config["num_experts_per_tok"] = num_experts_per_tok.into();
        }
        self.add_rope(&mut config, is_ministral3)?;
        self.add_sliding_window(&mut config)?;
        Ok(config)
    }

    fn add_rope(&self, config: &mut Value, is_ministral3: bool) -> Result<(), Problem> {
        // Only the first Mistral 7B and Mixtral state no base, and only the former has a window.
        let usual_base = if self.sliding_window.is_some() { 1e4 } else { 1e6 };
        let base = self.rope_theta.unwrap_or(usual_base);
        if self.yarn.is_none() && !is_ministral3 {
            config["rope_theta"] = base.into();
            return Ok(());
        }
        let mut rope = json!({ "rope_type": "default", "rope_theta": base });
        if let Some(yarn) = &self.yarn {
            rope["rope_type"] = "yarn".into();
            rope["factor"] = yarn.factor.into();
            rope["original_max_position_embeddings"] = yarn.original_max_position_embeddings.into();
            rope["beta_fast"] = yarn.beta.into();
            rope["beta_slow"] = yarn.alpha.into();
            if yarn.apply_scale == Some(false) {
                // transformers scales by the ratio of two terms, which these make equal.
                rope["mscale"] = 1.0.into();
                rope["mscale_all_dim"] = 1.0.into();
                rope["llama_4_scaling_beta"] = 0.0.into();
            }
        }
        if let Some(scaling) = &self.llama_4_scaling {
            let context = &mut rope["original_max_position_embeddings"];
            if !context.is_null() && *context != scaling.original_max_position_embeddings {
                return Err(unread(
                    "one original context for yarn and another for llama_4_scaling",
                ));
            }
            *context = scaling.original_max_position_embeddings.into();
            rope["llama_4_scaling_beta"] = scaling.beta.into();
        }
        config["rope_parameters"] = rope;
        Ok(())
    }

    fn add_sliding_window(&self, config: &mut Value) -> Result<(), Problem> {
        // A missing key would mean transformers' default of 4096.
        config["sliding_window"] = match &self.sliding_window {
            None => Value::Null,
            Some(SlidingWindow::InAllLayers(window)) => (*window).into(),
            Some(SlidingWindow::ByLayer(pattern)) => {
                let window = pattern.iter().flatten().next();
                if pattern.is_empty() || pattern.iter().flatten().any(|own| Some(own) != window) {
                    return Err(unread("sliding windows of several lengths"));
                }
                let layers = pattern.iter().cycle().take(self.n_layers.into());
                let layer_type = |window: &Option<u64>| match window {
                    Some(_) => "sliding_attention",
                    None => "full_attention",
                };
                config["layer_types"] = layers.map(layer_type).collect();
                json!(window)
            }
        };
        Ok(())
    }

    fn quantization_config(&self) -> Result<Option<Value>, Problem> {
        let Some(Quantization { qformat_weight }) = &self.quantization else {
            return Ok(self.quantization_config.clone());
        };
        if qformat_weight != "fp8_e4m3" {
            return Err(unread(&format!("weights in '{qformat_weight}'")));
        }
        Ok(Some(json!({
            "quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null,
        })))
    }
}

impl VisionEncoder {
    pub fn head_dim(&self) -> u32 {
        self.hidden_size.checked_div(self.num_attention_heads).unwrap_or(0)
    }

    /// The configs of transformers' processor, by their file names. Mistral's own library has CLIP's
    /// mean and deviation built in.
    pub fn processor_files(&self) -> Value {
        json!({
            "preprocessor_config.json": {
                "processor_class": "PixtralProcessor",
                "image_processor_type": "PixtralImageProcessor",
                "image_mean": [0.48145466, 0.4578275, 0.40821073],
                "image_std": [0.26862954, 0.26130258, 0.27577711],
                "patch_size": self.patch_size,
                "size": { "longest_edge": self.max_image_size.unwrap_or(self.image_size) },
            },
            "processor_config.json": {
                "processor_class": "PixtralProcessor",
                "patch_size": self.patch_size,
                "spatial_merge_size": self.spatial_merge_size.unwrap_or(1),
            },
        })
    }

    /// transformers has a class for the projector that norms and merges patches, as Mistral Small
    /// 3.1's does. Pixtral 12B's does neither, and is a LLaVA there.
    fn config_around(&self, text_config: Value) -> Result<Value, Problem> {
        let merges = self.mm_projector_id.as_deref() == Some("patch_merge");
        let mut config = match (merges, self.add_pre_mm_projector_layer_norm == Some(true)) {
            (true, true) => json!({
                "architectures": ["Mistral3ForConditionalGeneration"],
                "model_type": "mistral3",
                "spatial_merge_size": self.spatial_merge_size.unwrap_or(1),
            }),
            (false, false) => json!({
                "architectures": ["LlavaForConditionalGeneration"],
                "model_type": "llava",
                "vision_feature_select_strategy": "full",
            }),
            _ => return Err(unread("a projector with only one of a norm and a patch merger")),
        };
        config["image_token_index"] = self.image_token_id.unwrap_or(10).into();
        config["multimodal_projector_bias"] = self.adapter_bias.unwrap_or(true).into();
        config["projector_hidden_act"] = "gelu".into();
        config["vision_feature_layer"] = (-1).into();
        config["text_config"] = text_config;
        config["vision_config"] = json!({
            "model_type": "pixtral",
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_hidden_layers,
            "num_attention_heads": self.num_attention_heads,
            "head_dim": self.head_dim(),
            "hidden_act": "silu",
            "num_channels": self.num_channels,
            "image_size": self.image_size,
            "patch_size": self.patch_size,
            "rope_theta": self.rope_theta,
        });
        Ok(config)
    }
}

fn unread(feature: &str) -> Problem {
    format!("its params.json has {feature}, which requant does not read in Mistral's format")
}
