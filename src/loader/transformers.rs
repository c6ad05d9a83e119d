//! Hugging Face transformers, which has a quantizer for compressed-tensors and one for bitsandbytes.

use super::assignment::{Quantized, QuantizedModel};
use super::interface::{Answer, Loader, Obstacle};
use crate::container::Problem;
use crate::container::checkpoint::Tensor;
use crate::error::terms::{EXCLUDE, TENSOR_TYPES};
use crate::format::{Code, Minifloat, Scaling};
use crate::model::anatomy::{Anatomy, ExpertNames, ends_with_any, experts_of, module_of};

const NAME: &str = "transformers";

/// The model types where transformers reads each layer's `weight` as it initialises the layer. A
/// layer with packed weights has no such tensor.
#[rustfmt::skip]
const READS_WEIGHTS: &[&str] = &[
    "dinov3_vit", "falcon", "falcon_mamba", "gpt_bigcode", "ijepa", "longt5", "mamba", "mamba2",
    "modernbert", "modernbert-decoder", "modernvbert", "mt5", "nanochat", "pop2piano", "pvt_v2",
    "rwkv", "siglip", "siglip2", "siglip_vision_model", "swiftformer", "switch_transformers", "t5",
    "umt5", "xlstm",
];

/// The model types where transformers concatenates some float tensors on loading, and decodes those
/// with the experts' format. That fails if the experts' format is a packed one.
const CONCATENATES_FLOATS: &[&str] =
    &["glm5_next", "kimi_linear", "minimax_m3_vl", "olmo_hybrid", "ovis2_5"];

/// The model types whose experts transformers cannot fuse when the file has a module for each.
#[rustfmt::skip]
const CANNOT_FUSE_EXPERTS: &[&str] = &[
    "gemma4_text", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared", "hy_v4",
    "inkling_text", "jetmoe", "lara_mini", "minimax_m3_vl_text", "mistral4", "qwen3_vl_moe",
];

/// In a quantized model of these types each expert is a module, even if the experts stay float.
const KEEPS_EXPERTS_APART: &[&str] = &["llama4_text"];

const WITHOUT_COMPRESSED_TENSORS: &[&str] =
    &["ctrl", "dinov2", "dinov2_with_registers", "hrm_text", "hy_v4", "qianfan_ocr"];

/// The model types where bitsandbytes replaces no layer, or where the replaced layers fail as they
/// run.
const WITHOUT_BITSANDBYTES: &[&str] = &["ergo", "falcon"];

/// The modules that have to stay float, because transformers splits them on loading, or because the
/// model's code reads their `weight` directly.
fn float_modules(model_type: &str) -> &'static [&'static str] {
    match model_type {
        "deepseek_v4" => &["wo_a", "compressor.wkv", "compressor.wgate"],
        "gte" => &["qkv_proj", "up_gate_proj"],
        "hrm_text" => &["gqkv_proj", "gate_up_proj"],
        "ibert" => &["query", "key", "value", "dense"],
        "jina_embeddings_v3" | "nomic_bert" => &["Wqkv"],
        "lara_mini" => &["linear_attn.in_proj"],
        "minimax_m3_vl" => &["shared_experts.gate_proj", "shared_experts.up_proj"],
        "param2moe" | "sarvam_moe" => &["query_key_value"],
        _ => &[],
    }
}

/// The modules that transformers does not replace with bitsandbytes' layers, mostly to keep them in
/// F32.
fn unreplaced_modules(model_type: &str) -> &'static [&'static str] {
    match model_type {
        "longt5" | "mt5" | "pop2piano" | "switch_transformers" | "t5" | "umt5" => &["wo"],
        "rwkv" => &["feed_forward.value"],
        "wavlm" => &["q_proj", "k_proj", "v_proj", "out_proj"],
        "falcon_mamba" | "jamba" | "mamba" => &["dt_proj"],
        _ => &[],
    }
}

/// Returns why a weight has to stay float under every quantizer of transformers, if it does.
pub fn obstacle(anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle> {
    let module = module_of(tensor)?;
    let is_float = anatomy.model_types().any(|own| ends_with_any(module, float_modules(own)));
    is_float.then_some(Obstacle::OnlyFloatIn(NAME))
}

/// Whether transformers can load this model from a file that has a module for each expert.
pub fn reads_separate_experts(anatomy: &Anatomy) -> bool {
    // transformers can fuse the experts of the multimodal MiniMax-M3, although it cannot for its
    // text model alone.
    !anatomy.is_any_of(CANNOT_FUSE_EXPERTS) || anatomy.expert_names() == ExpertNames::Mixtral
}

/// Whether transformers keeps a module for each expert when this model is quantized. In other
/// models it fuses the experts on loading.
pub fn keeps_experts_apart(anatomy: &Anatomy) -> bool {
    anatomy.is_any_of(KEEPS_EXPERTS_APART)
}

fn objection_to_float_experts(model: &QuantizedModel) -> Option<Problem> {
    if reads_separate_experts(model.anatomy) {
        return None;
    }
    let mut float_experts = model.separate_experts().filter(|expert| expert.to.is_none());
    float_experts.find(|expert| expert.matrix_module().is_some())?;
    Some(format!(
        "{NAME} reads the experts of this type of model only as fused tensors, and the source has \
         a module for each; start from the original weights"
    ))
}

fn answer_with(objection: Option<Problem>, anatomy: &Anatomy) -> Answer {
    match objection {
        _ if anatomy.is_diffusion => Answer::Declines,
        Some(objection) => Answer::Objects(objection),
        None => Answer::loads_if_tested(anatomy),
    }
}

/// transformers' `Bnb4BitHfQuantizer`.
pub struct Bnb4BitQuantizer;

impl Loader for Bnb4BitQuantizer {
    fn name(&self) -> &'static str {
        NAME
    }

    fn answer(&self, model: &QuantizedModel) -> Answer {
        let objection = if model.anatomy.is_any_of(WITHOUT_BITSANDBYTES) {
            Some(format!(
                "{NAME} does not run this type of model with bitsandbytes; choose FP8_DYNAMIC"
            ))
        } else {
            objection_to_float_experts(model)
        };
        answer_with(objection, model.anatomy)
    }
}

impl Bnb4BitQuantizer {
    /// This quantizer replaces only `nn.Linear` modules, so fused experts have to stay float.
    pub fn obstacle(anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle> {
        if experts_of(tensor).is_some() && !keeps_experts_apart(anatomy) {
            return Some(Obstacle::UnreadExperts);
        }
        let module = module_of(tensor)?;
        let is_unreplaced = |model_type| {
            ends_with_any(module, unreplaced_modules(model_type))
                || (model_type == "blip-2" && module.starts_with("qformer."))
        };
        anatomy.model_types().any(is_unreplaced).then_some(Obstacle::OnlyFloatIn(NAME))
    }
}

/// transformers' `CompressedTensorsHfQuantizer`.
pub struct CompressedTensorsQuantizer;

impl Loader for CompressedTensorsQuantizer {
    fn name(&self) -> &'static str {
        NAME
    }

    fn answer(&self, model: &QuantizedModel) -> Answer {
        answer_with(Self::objection(model), model.anatomy)
    }
}

impl CompressedTensorsQuantizer {
    /// Whether the config needs a dummy FP8 group for the experts. transformers decodes every
    /// tensor that it fuses or concatenates with the experts' config group, even one that the
    /// config ignores. Float tensors survive that only if the group is FP8.
    pub fn needs_decoy_for_experts(model: &QuantizedModel) -> bool {
        let joins_tensors = model.separate_experts().next().is_some()
            || model.anatomy.is_any_of(CONCATENATES_FLOATS);
        joins_tensors && model.separate_experts().all(|expert| expert.to.is_none())
    }

    fn objection(model: &QuantizedModel) -> Option<Problem> {
        let anatomy = model.anatomy;
        if anatomy.is_conv1d {
            return Some(format!(
                "{NAME} loads quantized Conv1D modules only as nf4 or fp4, and vLLM only in a \
                 packed type such as W8A16"
            ));
        }
        if let Some(objection) = objection_to_float_experts(model) {
            return Some(objection);
        }
        if anatomy.is_any_of(WITHOUT_COMPRESSED_TENSORS) {
            return Some(format!("{NAME} loads this type of model only as nf4 or fp4"));
        }
        // The usual vision tower, SigLIP, also reads each layer's `weight` as it initialises the
        // layer.
        let reads_weights = anatomy.is_any_of(READS_WEIGHTS);
        let is_read = |tensor: &Tensor| reads_weights || anatomy.is_in_tower(&tensor.name);
        if model.quantized().any(|(tensor, to)| to.is_packed() && is_read(tensor)) {
            return Some(format!(
                "{NAME} reads the `weight` of these layers as it initialises them, and a packed \
                 type has none; choose FP8_DYNAMIC or W8A8"
            ));
        }
        Self::objection_to_quantized_experts(model)
    }

    fn objection_to_quantized_experts(model: &QuantizedModel) -> Option<Problem> {
        let anatomy = model.anatomy;
        if keeps_experts_apart(anatomy) {
            return None;
        }
        let first = model.expert_formats().flatten().next()?;
        let is_like_first = |to: Option<Quantized>| to.is_some_and(|to| to.format == first.format);
        let objection = if !reads_separate_experts(anatomy) {
            format!("{NAME} reads no quantized experts in this type of model")
        } else if !model.expert_formats().all(is_like_first) {
            format!("{NAME} reads quantized experts only if all have one format")
        } else if first.is_packed() && anatomy.is_any_of(CONCATENATES_FLOATS) {
            format!("{NAME} reads the experts of this type of model only as FP8 per channel")
        } else if !Self::decodes_experts(first) {
            format!(
                "{NAME} reads quantized experts only as symmetric W4A16 or W8A16, FP8 per channel, \
                 MXFP4 or MXFP6; {TENSOR_TYPES} experts=FP8_DYNAMIC gives them such a type"
            )
        } else {
            return None;
        };
        Some(format!("{objection}; {EXCLUDE} experts keeps them float"))
    }

    /// Whether transformers decodes experts of this format correctly when it fuses them on loading.
    fn decodes_experts(Quantized { format, .. }: Quantized) -> bool {
        matches!(
            (format.code, format.scaling),
            (Code::Int { symmetric: true, packed: true, .. }, _)
                | (Code::Float(Minifloat::E4M3), Scaling::Row)
                | (Code::Float(Minifloat::E2M1 | Minifloat::E2M3), Scaling::Mx)
        )
    }
}
