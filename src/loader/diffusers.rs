//! Hugging Face diffusers, with its quantizer for bitsandbytes.
//!
//! It replaces every linear layer that the config's skip list does not name, and compares the
//! entries as plain text: `proj_out` skips every module whose name ends in that, and everything
//! inside those modules.

use super::assignment::{Assignment, QuantizedModel};
use super::interface::{Answer, Loader, Obstacle};
use crate::container::Problem;
use crate::container::checkpoint::Tensor;
use crate::error::terms::EXCLUDE;
use crate::model::anatomy::{Anatomy, ends_with_any, leaf_of, module_of};

const NAME: &str = "diffusers";

pub struct Diffusers;

impl Loader for Diffusers {
    fn name(&self) -> &'static str {
        NAME
    }

    fn answer(&self, model: &QuantizedModel) -> Answer {
        if model.anatomy.is_diffusion {
            Answer::loads_if_tested(model.anatomy)
        } else {
            Answer::Declines
        }
    }
}

/// The modules that diffusers keeps in F32 in a model of this class.
fn unreplaced_modules(class: &str) -> &'static [&'static str] {
    match class {
        "WanTransformer3DModel" => &["time_embedder.linear_1", "time_embedder.linear_2"],
        _ => &[],
    }
}

pub fn obstacle(anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle> {
    let is_unreplaced = ends_with_any(module_of(tensor)?, unreplaced_modules(anatomy.model_type?));
    is_unreplaced.then_some(Obstacle::OnlyFloatIn(NAME))
}

/// The warning for a diffusers model in a layout that diffusers has no quantizer for.
pub fn warning_of_unread_layout(layout: &str) -> String {
    format!(
        "{NAME} cannot load the {layout} layout; it loads nf4, fp4, int8-convrot and fp8-scaled"
    )
}

/// Returns the index of a quantized module that diffusers would also skip if `module` were on the
/// skip list. FLUX, for example, has a `proj_out` at the top and another in every block.
pub fn namesake_of(module: &str, assignments: &[Assignment]) -> Option<usize> {
    assignments.iter().position(|other| {
        other.to.is_some() && module_of(other.tensor).map(leaf_of) == Some(module)
    })
}

/// Returns the entries for the config's skip list, which name exactly the modules that stay float.
pub fn modules_to_skip(model: &QuantizedModel) -> Result<Vec<String>, Problem> {
    let quantized: Vec<_> = model.quantized().filter_map(|(tensor, _)| module_of(tensor)).collect();
    let floats = model.assignments.iter().filter(|assignment| assignment.to.is_none());
    let mut skipped = Vec::new();
    for kept in floats.filter_map(Assignment::matrix_module) {
        let as_parent = format!("{kept}.");
        let is_skipped_too = |other: &&&str| leaf_of(other) == kept || other.contains(&as_parent);
        if let Some(other) = quantized.iter().find(is_skipped_too) {
            let pattern = regress::escape(kept);
            return Err(format!(
                "{NAME} cannot skip '{kept}' without skipping '{other}'; add {EXCLUDE} '{pattern}\\b'"
            ));
        }
        skipped.push(kept.into());
    }
    Ok(skipped)
}
