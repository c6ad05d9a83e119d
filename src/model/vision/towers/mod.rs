//! Each kind of tower, described once.

mod gemma4;
mod glm;
mod pixtral;
mod qwen;
mod siglip;

use super::blueprint::TowerFamily;
use super::names::is_vision_tensor;
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::container::checkpoint::json::Json;

const ALL: &[&TowerFamily] = &[
    &qwen::QWEN3_5,
    &qwen::QWEN3_VL,
    &qwen::QWEN2_5_VL,
    &siglip::GEMMA3,
    &gemma4::GEMMA4,
    &pixtral::MISTRAL3,
    &siglip::SMOLVLM,
    &siglip::LFM2_VL,
    &glm::GLM_OCR,
];

/// Whether a checkpoint has the weights of a vision tower, of any kind. Its config does not tell,
/// since a fine-tune of the text model alone often keeps the `vision_config`.
pub fn has_tower(checkpoint: &Checkpoint) -> bool {
    checkpoint.tensors.iter().any(|tensor| is_vision_tensor(&tensor.name))
}

pub fn tower_family(checkpoint: &Checkpoint) -> Result<&'static TowerFamily, Problem> {
    let model_type = checkpoint.config.get("model_type").and_then(Json::as_str).unwrap_or_default();
    let family = ALL.iter().find(|family| family.model_types.contains(&model_type));
    family.copied().ok_or_else(|| format!("requant does not know the tower of '{model_type}'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_list_every_tower() {
        let page = include_str!("../../../../docs/inputs.md");
        let table = page.lines().skip_while(|line| !line.starts_with("| Tower |"));
        let rows: Vec<_> = table.skip(2).take_while(|line| line.starts_with('|')).collect();
        assert_eq!(rows.len(), ALL.len());
        for (row, TowerFamily { name, model_types, projector_type, .. }) in rows.iter().zip(ALL) {
            let start = format!("| {name} | `{}` | `{projector_type}` |", model_types.join("`, `"));
            assert!(row.starts_with(&start), "{row}");
        }
    }
}
