//! Puts a checkpoint's layer for multi-token prediction (MTP) into the converted model, or into a
//! companion that llama.cpp takes as a draft model.

use super::conversion::Conversion;
use super::hyperparameters;
use super::limits::check_biases;
use super::tensors::tensors_of;
use crate::container::Fault;
use crate::container::checkpoint::Checkpoint;
use crate::container::gguf::Gguf;
use crate::error::terms::MTP;
use crate::error::{Error, Result};
use crate::export::gguf::companion::Companion;
use crate::model::import::{has_mtp_tensors, with_mtp_layer};
use crate::model::source::dequantize;
use crate::model::{LayerName, Transformer};
use crate::recipe::{ConversionOptions, Mtp};

/// `model` is the one that `conversion` was made from. It runs rightly without an MTP layer, so a
/// layer that cannot be converted fails the job only if an option has asked for it.
pub fn add_to(
    conversion: &mut Conversion,
    checkpoint: &Checkpoint,
    model: Transformer,
    options: &ConversionOptions,
) -> Result<()> {
    let family = model.family;
    let is_requested = options.mtp.is_some();
    if options.mtp == Some(Mtp::None) {
        return Ok(());
    }
    if !has_mtp_tensors(checkpoint, family) {
        if !is_requested {
            return Ok(());
        }
        let problem = format!(
            "it has no layer for multi-token prediction, which {MTP} asks for; transformers drops that layer from a fine-tune"
        );
        return Err(Error::input(&checkpoint.path, problem));
    }
    let mtp_layer = model.layers.len();
    let model = match import(model, checkpoint) {
        Ok(model) => model,
        Err(fault) if is_requested => {
            let explain = |cause| {
                format!("its layer for multi-token prediction cannot be converted: {cause}")
            };
            return Err(fault.within(explain).in_file(&checkpoint.path));
        }
        Err(fault) => {
            let warning = format!("the layer for multi-token prediction is left out: {fault}");
            conversion.warnings.push(warning);
            return Ok(());
        }
    };

    let without = &conversion.model;
    let mut whole = Gguf {
        path: without.path.clone(),
        name: without.name.clone(),
        shards: without.shards.clone(),
        metadata: without.metadata.clone(),
        alignment: without.alignment,
        tensors: tensors_of(&checkpoint.shards, &model),
    };
    // The warnings were given for the model without the layer.
    hyperparameters::add_to(&mut whole.metadata, &model, &mut Vec::new());

    let loads_inside = family.mtp.is_some_and(|support| support.loads_inside);
    let place = options.mtp.unwrap_or(if loads_inside { Mtp::Inside } else { Mtp::Separate });
    let name = family.name;
    if place == Mtp::Inside {
        if !loads_inside {
            conversion.warnings.push(format!(
                "with its layer for multi-token prediction inside, {name} takes a llama.cpp after build 9222"
            ));
        }
        conversion.model = whole;
        return Ok(());
    }
    if !is_requested {
        conversion.warnings.push(format!(
            "llama.cpp's build 9222 does not load {name} with its layer for multi-token prediction, so that layer gets a file of its own, for later builds; {MTP} inside or none changes that"
        ));
    }
    // A draft model has the MTP layer, the embedding, the last norm and the head.
    whole
        .tensors
        .retain(|tensor| LayerName::in_gguf(&tensor.name()).is_none_or(|it| it == mtp_layer));
    let file_type = options.mtp_file_type;
    conversion.companions.push(Companion { kind: "mtp", model: whole, file_type, is_requested });
    Ok(())
}

/// Adds the MTP layer to a model that has been imported from `checkpoint`.
pub fn import(model: Transformer, checkpoint: &Checkpoint) -> Result<Transformer, Fault> {
    // The import of the model has refused any quantized weight that the user does not allow.
    let model = with_mtp_layer(model, &dequantize(checkpoint, true)?)?;
    check_biases(&model)?;
    Ok(model)
}
