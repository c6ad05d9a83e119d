//! Adds a checkpoint's [layer for multi-token prediction](crate::model::mtp) to its model.

use super::assemble::{TensorPool, take_modules};
use super::checkpoint::{restate, settle_bias};
use super::checkpoint_tensors::CheckpointTensors;
use super::faults::stray;
use super::mtp_tensors::MtpTensors;
use super::shapes::Sizes;
use crate::container::Fault;
use crate::container::checkpoint::Checkpoint;
use crate::model::family::Family;
use crate::model::hyperparameters::{LayerShape, Mixer};
use crate::model::transformer::Transformer;

pub fn has_mtp_tensors(checkpoint: &Checkpoint, family: &Family) -> bool {
    let mtp = MtpTensors::of(checkpoint, family);
    mtp.is_ok_and(|mtp| checkpoint.tensors.iter().any(|tensor| mtp.contains(&tensor.name)))
}

/// Makes the MTP layer the last of the model's layers, as it is in GGUF. `model` is what was
/// imported from `checkpoint`. The result can be converted, but must not be run.
pub fn with_mtp_layer(
    mut model: Transformer,
    checkpoint: &Checkpoint,
) -> Result<Transformer, Fault> {
    let family = model.family;
    let support = family.mtp.ok_or_else(|| format!("llama.cpp has none for {}", family.name))?;
    let config = family.config(checkpoint);
    let index = model.layers.len();
    let shapes = &mut model.hyperparameters.layers;
    shapes.push(LayerShape { mixer: Mixer::Full, is_mtp: true, ..shapes[index - 1] });

    // The other layers set the sizes that this one has to have, such as the number of experts.
    let mut sizes = Sizes::new(family, &model.hyperparameters);
    model.modules().try_for_each(|module| sizes.check(module))?;
    let mut tensors = CheckpointTensors::of_mtp_layer(checkpoint, family, support.naming)?;
    let mut layer =
        take_modules(family, &model.hyperparameters, Some(index), &mut tensors, &mut sizes)?;
    if let Some(name) = tensors.left_over() {
        return Err(stray(name));
    }
    for module in layer.iter_mut() {
        settle_bias(module, family, &config)?;
        restate(module, family)?;
    }
    model.layers.push(layer);
    Ok(model)
}
