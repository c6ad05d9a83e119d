//! Each architecture, described once. Conversion, calibration and checkpoints all read these.

mod bert;
mod cohere;
mod common;
mod deepseek;
mod gemma;
mod glm_ocr;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite4;
mod lfm2;
mod llama;
mod minimax;
mod ministral3;
mod modern_bert;
mod nemotron_h;
mod neox;
mod nomic_bert;
mod olmo2;
mod phi3;
mod qwen;
mod qwen_hybrid;
mod qwen_vl;
mod smollm3;
mod starcoder2;
mod time_step;

use super::family::Family;
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
pub use common::GELU;
pub use qwen_vl::DEEPSTACK_BLOCKS;

/// Every known family. Where several share a GGUF architecture, the first of them is the default
/// for it.
pub const ALL: &[&Family] = &[
    &llama::LLAMA,
    &llama::MISTRAL,
    &llama::MIXTRAL,
    &ministral3::MINISTRAL3,
    &smollm3::SMOLLM3,
    &qwen::QWEN2,
    &qwen::QWEN2_MOE,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen_vl::QWEN2_5_VL,
    &qwen_vl::QWEN3_VL,
    &qwen_vl::QWEN3_VL_MOE,
    &qwen_hybrid::QWEN3_NEXT,
    &qwen_hybrid::QWEN3_5,
    &qwen_hybrid::QWEN3_5_MOE,
    &gemma::GEMMA,
    &gemma::GEMMA2,
    &gemma::GEMMA3,
    &gemma::GEMMA4,
    &gemma::GEMMA4_UNIFIED,
    &phi3::PHI3,
    &granite::GRANITE,
    &granite::GRANITE_MOE,
    &granite4::GRANITE4,
    &granite4::GRANITE4_MOE,
    &granite4::GRANITE4_H,
    &nemotron_h::NEMOTRON_H,
    &nemotron_h::NEMOTRON_H_MOE,
    &lfm2::LFM2,
    &lfm2::LFM2_MOE,
    &olmo2::OLMO2,
    &olmo2::OLMO3,
    &cohere::COHERE,
    &deepseek::DEEPSEEK_V2,
    &deepseek::DEEPSEEK_V3,
    &deepseek::KIMI_K2,
    &deepseek::GLM4_MOE,
    &deepseek::GLM4_MOE_LITE,
    &glm_ocr::GLM_OCR,
    &minimax::MINIMAX_M2,
    &gpt_oss::GPT_OSS,
    &gpt2::GPT2,
    &gpt2::STARCODER,
    &starcoder2::STARCODER2,
    &neox::BLOOM,
    &neox::GPT_NEOX,
    &bert::BERT,
    &bert::ROBERTA,
    &bert::XLM_ROBERTA,
    &nomic_bert::NOMIC_BERT,
    &modern_bert::MODERN_BERT,
    &gemma::EMBEDDING_GEMMA,
];

/// Pairs of a multimodal `model_type` and that of its text model, for the configs on the hub that do
/// not state the latter.
const TEXT_MODELS: [(&str, &str); 3] =
    [("qwen2_5_vl", "qwen2_5_vl_text"), ("idefics3", "llama"), ("smolvlm", "llama")];

/// The family of a checkpoint's text model.
pub fn of_checkpoint(model: &Checkpoint) -> Result<&'static Family, Problem> {
    model.check_format()?;
    let model_type: Option<&str> = model.setting("model_type")?;
    let model_type = model_type.ok_or("it has no config.json with a model_type")?;
    let text_model = TEXT_MODELS.iter().find(|(outer, _)| *outer == model_type);
    let model_type = text_model.map_or(model_type, |(_, text)| text);
    let mut of_type = ALL.iter().filter(|family| family.model_type == model_type);
    let family = of_type.find(|family| (family.fits)(&family.config(model)));
    family.copied().ok_or_else(|| unknown_architecture(model_type))
}

/// The families that GGUF stores under this `general.architecture`.
pub fn with_architecture(architecture: &str) -> Vec<&'static Family> {
    ALL.iter().copied().filter(|family| family.architecture == architecture).collect()
}

pub(super) fn unknown_architecture(name: &str) -> Problem {
    format!("the architecture '{name}' is not supported")
}

/// Lists the names of the families that pass `test`, as "a, b and c".
pub fn list(test: impl Fn(&Family) -> bool) -> String {
    let passing = ALL.iter().filter(|family| test(family));
    let mut names: Vec<_> = passing.map(|family| family.name).collect();
    let last = names.pop().unwrap_or_default();
    format!("{} and {last}", names.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::role::{Half, Role};
    use crate::model::structure::{AttentionKind, Classifier, Ffn, LayerPattern, QkNorm, Routing};

    #[test]
    fn the_docs_list_every_family() {
        let page = include_str!("../../../docs/inputs.md");
        let table = page.lines().skip_while(|line| !line.starts_with("| Family |"));
        let rows: Vec<_> = table.skip(2).take_while(|line| line.starts_with('|')).collect();
        assert_eq!(rows.len(), ALL.len());
        for (row, Family { name, model_type, architecture, .. }) in rows.iter().zip(ALL) {
            let start = format!("| {name} | `{model_type}` | `{architecture}` |");
            assert!(row.starts_with(&start), "{row}");
        }
    }

    /// The forward pass indexes a layer by the roles that these enums imply.
    #[test]
    fn a_family_names_the_modules_that_its_structure_needs() {
        for family in ALL {
            let name = family.name;
            for half in Half::BOTH {
                let placement = family.norm_placement;
                let mut norms = placement.before(half).into_iter().chain(placement.after(half));
                assert!(norms.all(|norm| family.has(norm)), "{name}");
            }
            let has_gate = [Role::Gate, Role::GateUp, Role::ExpertGate].map(|it| family.has(it));
            let needs_gate = !matches!(family.ffn, Ffn::Gelu | Ffn::SquaredRelu);
            assert_eq!(has_gate.contains(&true), needs_gate, "{name}");
            assert_eq!(family.has(Role::Router), family.routing != Routing::None, "{name}");
            assert_eq!(family.has(Role::QueryNorm), family.qk_norm != QkNorm::None, "{name}");
            assert_eq!(family.has(Role::KvA), family.attention == AttentionKind::Latent, "{name}");
            let can_rank = family.classifier != Classifier::None;
            assert_eq!(family.has(Role::ClassifierOutput), can_rank, "{name}");
            let has_delta_net = family.layer_pattern == LayerPattern::DeltaNet;
            assert_eq!(family.has(Role::DeltaQkv), has_delta_net, "{name}");
            assert_eq!(family.has(Role::MambaInput), family.layer_pattern.has_mamba(), "{name}");
        }
    }
}
