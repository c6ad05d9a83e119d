//! Adds the companions of a converted model, such as its mmproj, to the plan of the model itself.

use std::path::Path;

use super::chosen_name::holds_another_model;
use super::plan::Plan;
use crate::calibrate::Measuring;
use crate::container::Container;
use crate::error::Result;
use crate::export::gguf::Companion;
use crate::export::paths::{is_folder, with_type};
use crate::io::check_takes_several_files;
use crate::progress::OnProgress;

/// Puts the companion beside each model of the plan. `output` is what the models' paths were made
/// from.
pub fn add_to(
    plan: &mut Plan,
    companion: Companion,
    output: &Path,
    on_progress: OnProgress,
) -> Result<()> {
    let mut models = plan.outputs().to_vec();
    models.retain(|output| output.companion.is_none());
    // The paths whose names are not protected, since the user is replacing the model beside them.
    let mut replaced = Vec::new();
    let mut paths = Vec::new();
    for model in models {
        if let Err(refusal) = check_takes_several_files(&model.path) {
            if companion.is_requested {
                return Err(refusal);
            }
            let kind = companion.kind;
            plan.warn([format!("there is no {kind}, since the output is a pipe or a device")]);
            continue;
        }
        let path = companion.path(output, &model.type_name);
        let is_named = !is_folder(&with_type(output, &model.type_name));
        if is_named && model.path.is_file() {
            replaced.push(path.clone());
        }
        if !paths.contains(&path) {
            plan.add(companion.plan(&path, Measuring { gpu: None, on_progress })?);
            paths.push(path);
        }
    }

    // A preview of a download has no weights by which to know an earlier output.
    let has_weights = !companion.model.shards.iter().any(|shard| shard.is_hollow());
    let source = Container::Gguf(companion.model);
    for path in paths {
        if has_weights && !replaced.contains(&path) && holds_another_model(&path, &source) {
            plan.refuse_to_replace(&path);
        }
    }
    Ok(())
}
